//! Operators that make a tensor from shapes and a few numbers.

use super::{
    axis, element_size, filled, integer_tensor, length, lengths, moving, same_type, scalar,
};
use crate::model::schema::{BuiltinOperator as Op, OneHotOptions, TensorType};
use crate::model::tensor::{Pool, Shape, Tensor, element_count};
use crate::runtime::ops::{Descriptor, Kernel, Operands, Site, single, v};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure};

const NO_DATA: Operands = Operands::At(&[]);

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::SHAPE, shape)
        .float(Backends::CPU)
        .int8(Backends::ALL, v(1, 1, 10))
        .int16(Backends::ALL, v(1, 1, 10)),
    Descriptor::new(Op::RANK, rank)
        .int8(Backends::LITERT, v(1, 1, 14))
        .int16(Backends::LITERT, v(1, 1, 14)),
    Descriptor::new(Op::BROADCAST_ARGS, broadcast_args).data(NO_DATA).float(Backends::CPU),
    Descriptor::new(Op::RANGE, range).data(NO_DATA),
    // Runtimes that take an integer tensor write the code 0, whatever the zero point.
    Descriptor::new(Op::ZEROS_LIKE, zeros_like).float(Backends::CPU),
    moving(Op::FILL, fill)
        .data(Operands::At(&[1]))
        .int8(Backends::CPU, v(3, 2, 5))
        .int16(Backends::LITERT, v(3, 2, 5)),
    moving(Op::ONE_HOT, one_hot)
        .data(Operands::At(&[2, 3]))
        .float(Backends::LITERT)
        .int8(Backends::LITERT, v(1, 1, 11)),
];

fn shape_tensor(dtype: TensorType, shape: &[usize], pool: &mut Pool) -> Result<Tensor> {
    integer_tensor(dtype, &[shape.len()], shape.iter().map(|&len| len as i64), pool)
}

fn shape(site: &Site) -> Result<Kernel> {
    let dtype = site.output(0)?.dtype;
    single(move |inputs, pool| shape_tensor(dtype, inputs.get(0)?.shape(), pool))
}

fn rank(_: &Site) -> Result<Kernel> {
    single(|inputs, _| Tensor::new(&[], &[inputs.get(0)?.shape().len() as i32]))
}

fn broadcast_args(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let a = lengths(inputs.get(0)?)?;
        let b = lengths(inputs.get(1)?)?;
        let (mut shape, other) = if a.len() > b.len() { (a.clone(), &b) } else { (b.clone(), &a) };
        for (len, &other) in shape.iter_mut().rev().zip(other.iter().rev()) {
            ensure!(*len == other || *len == 1 || other == 1, "cannot broadcast {a:?} with {b:?}");
            *len = if *len == 1 { other } else { *len };
        }
        shape_tensor(inputs.get(0)?.dtype(), &shape, pool)
    })
}

fn range(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let [start, limit, step] = [inputs.get(0)?, inputs.get(1)?, inputs.get(2)?];
        if start.dtype() == TensorType::FLOAT32 {
            return float_range([real(start)?, real(limit)?, real(step)?], pool);
        }
        let dtype = start.dtype();
        let start = scalar(start)?;
        let limit = scalar(limit)?;
        let step = scalar(step)?;
        ensure!(
            step != 0 && (start == limit || (start < limit) == (step > 0)),
            "steps of {step} do not lead from {start} to {limit}"
        );
        let count = limit.abs_diff(start).div_ceil(step.unsigned_abs()) as usize;
        let values = std::iter::successors(Some(start), |value| value.checked_add(step));
        integer_tensor(dtype, &[count], values, pool)
    })
}

pub(in crate::runtime::ops) fn real(tensor: &Tensor) -> Result<f32> {
    ensure!(tensor.len() == 1, "expected one number, found {tensor:?}");
    Ok(tensor.values::<f32>()?[0])
}

/// Each value is the last plus the step, with LiteRT's rounding errors.
fn float_range([start, limit, step]: [f32; 3], pool: &mut Pool) -> Result<Tensor> {
    let count = ((limit - start) / step).ceil();
    ensure!(step != 0.0 && count >= 0.0, "steps of {step} do not lead from {start} to {limit}");
    let mut output = pool.tensor(TensorType::FLOAT32, &[count as usize])?;
    let mut next = start;
    for value in output.cast_mut::<f32>() {
        *value = next;
        next += step;
    }
    Ok(output)
}

fn zeros_like(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| pool.zeros(inputs.get(0)?.dtype(), inputs.get(0)?.shape()))
}

fn fill(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| filled(inputs.get(1)?, &lengths(inputs.get(0)?)?, pool))
}

/// An index outside the depth leaves its whole vector off.
fn one_hot(site: &Site) -> Result<Kernel> {
    let options: OneHotOptions = site.options();
    single(move |inputs, pool| {
        let indices = inputs.get(0)?;
        let depth = length(scalar(inputs.get(1)?)?)?;
        let on = inputs.get(2)?;
        let off = inputs.get(3)?;
        same_type(on, off)?;
        ensure!(on.len() == 1, "its on value is {on:?}, not one element");
        let mut shape = Shape::from(indices.shape());
        let along = axis(options.axis, shape.len() + 1)?;
        let inner = element_count(&shape[along..]);
        let size = element_size(on.dtype())?;
        shape.insert(along, depth);
        let mut output = filled(off, &shape, pool)?;
        for (at, index) in indices.to_i64()?.into_iter().enumerate() {
            if (0..depth as i64).contains(&index) {
                let element = (at / inner * depth + index as usize) * inner + at % inner;
                output.bytes_mut()[element * size..][..size].copy_from_slice(on.bytes());
            }
        }
        Ok(output)
    })
}
