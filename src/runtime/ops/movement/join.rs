//! Operators that join tensors along an axis, or cut one apart.

use super::{axis, length, moving, per_axis, read, scalar, whole, write};
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::schema::{
    ActivationFunctionType, BuiltinOperator as Op, ConcatenationOptions, PackOptions, TensorType,
    UnpackOptions,
};
use crate::model::tensor::{Pool, Shape, Tensor};
use crate::runtime::kernels::strided::Layout;
use crate::runtime::ops::class::{Commutes, NoiseGain};
use crate::runtime::ops::{Descriptor, Kernel, Operand, Operands, Outputs, Site, Violation};
use crate::runtime::ops::{activation_bounds, kernel, single, v};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure};

pub const OPERATORS: &[Descriptor] = &[
    moving(Op::CONCATENATION, concatenation)
        .noise_gain(NoiseGain::Sum)
        .commutes(Commutes::Concatenation)
        .data(Operands::All)
        .int8(Backends::ALL, v(2, 1, 14))
        .int16(Backends::ALL, v(3, 2, 3))
        .refusals(|site, _| concatenation_limits(site))
        .violations(concatenation_limits),
    moving(Op::PACK, pack)
        .noise_gain(NoiseGain::Sum)
        .data(Operands::All)
        .int8(Backends::ALL, v(2, 1, 14))
        .int16(Backends::ALL, v(3, 2, 3)),
    moving(Op::UNPACK, unpack).int8(Backends::ALL, v(2, 1, 14)).int16(Backends::ALL, v(4, 2, 3)),
    moving(Op::SPLIT, split)
        .data(Operands::At(&[1]))
        .int8(Backends::ALL, v(2, 1, 14))
        .int16(Backends::ALL, v(4, 2, 3)),
    moving(Op::SPLIT_V, split_v).int8(Backends::ALL, v(2, 2, 3)).int16(Backends::ALL, v(1, 1, 13)),
];

fn concatenation_limits(site: &Site) -> Vec<Violation> {
    let mut violations = Vec::new();
    if site.node.inputs.len() > 10 {
        violations.push(Violation::fails(Backends::MICRO, "it has more than 10 inputs"));
    }
    if site.node.activation() != ActivationFunctionType::NONE {
        violations.push(Violation::fails(Backends::CPU, "it has a fused activation"));
    }
    violations
}

fn concatenation(site: &Site) -> Result<Kernel> {
    let options: ConcatenationOptions = site.options();
    let bounds = activation_bounds(options.fused_activation_function)?;
    let rescalings = uint8_rescalings(site)?;
    single(move |inputs, pool| {
        for (position, table) in &rescalings {
            let mut part = inputs.take(*position, pool)?;
            part.bytes_mut().iter_mut().for_each(|code| *code = table[usize::from(*code)]);
            inputs.0[*position] = Operand::Owned(part);
        }
        let along = axis(options.axis, inputs.get(0)?.shape().len())?;
        let mut output = concatenate(&inputs.all()?, along, pool)?;
        if bounds != Range::ALL && output.dtype() == TensorType::FLOAT32 {
            output.cast_mut::<f32>().iter_mut().for_each(|x| *x = bounds.clamp(*x));
        }
        Ok(output)
    })
}

/// The new codes of each input that needs them. Only uint8 may mix scales.
fn uint8_rescalings(site: &Site) -> Result<Vec<(usize, [u8; 256])>> {
    let output = site.output(0)?;
    let (TensorType::UINT8, Some(to)) = (output.dtype, output.affine()) else {
        return Ok(Vec::new());
    };
    let table = |from: Affine| {
        let ratio = from.scale * to.scale.recip();
        let offset = -(from.zero_point as f32) * ratio;
        std::array::from_fn(|code| {
            let steps = (code as f32 * ratio + offset).round() as i32;
            Codes::UINT8.clamp(steps.saturating_add(to.zero_point)) as u8
        })
    };
    let rescaling = |position| {
        let from = site.optional_input(position)?.affine()?;
        (from != to).then(|| (position, table(from)))
    };
    Ok((0..site.node.inputs.len()).filter_map(rescaling).collect())
}

fn pack(site: &Site) -> Result<Kernel> {
    let options: PackOptions = site.options();
    single(move |inputs, pool| {
        let along = axis(options.axis, inputs.get(0)?.shape().len() + 1)?;
        let view = |part: &Tensor| whole(part).repeated(along.min(part.shape().len()), 1);
        join(&inputs.all()?, along, view, pool)
    })
}

/// There is a first part, and it has the axis `along`.
pub(in crate::runtime::ops) fn concatenate(
    parts: &[&Tensor],
    along: usize,
    pool: &mut Pool,
) -> Result<Tensor> {
    join(parts, along, whole, pool)
}

/// Lays the views of `parts` end to end. There is a first part, and its view has the axis `along`.
fn join(
    parts: &[&Tensor],
    along: usize,
    view: impl Fn(&Tensor) -> Layout,
    pool: &mut Pool,
) -> Result<Tensor> {
    let views: Vec<Layout> = parts.iter().map(|part| view(part)).collect();
    let len = |view: &Layout| view.shape().get(along).copied().unwrap_or(0);
    let mut shape = Shape::from(views[0].shape());
    shape[along] = views.iter().map(len).sum();
    let mut output = pool.tensor(parts[0].dtype(), &shape)?;
    let mut start = 0;
    for (part, view) in parts.iter().zip(&views) {
        write(part, view, &mut output, &Layout::dense(&shape).narrowed(along, start, len(view))?)?;
        start += len(view);
    }
    Ok(output)
}

fn unpack(site: &Site) -> Result<Kernel> {
    let options = site.options::<UnpackOptions>();
    let count = site.node.outputs.len();
    kernel(move |inputs, pool| {
        let input = inputs.get(0)?;
        let mut shape = Shape::from(input.shape());
        let along = axis(options.axis, shape.len())?;
        shape.remove(along);
        cut(input, along, &vec![1; count], pool)?.into_iter().map(|t| t.reshaped(&shape)).collect()
    })
}

fn split(site: &Site) -> Result<Kernel> {
    let count = site.node.outputs.len();
    kernel(move |inputs, pool| {
        let input = inputs.get(1)?;
        let along = axis(scalar(inputs.get(0)?)?, input.shape().len())?;
        cut(input, along, &vec![input.shape()[along] / count.max(1); count], pool)
    })
}

/// A size of -1 takes what the others leave.
fn split_v(site: &Site) -> Result<Kernel> {
    let count = site.node.outputs.len();
    kernel(move |inputs, pool| {
        let input = inputs.get(0)?;
        let sizes = per_axis(inputs.get(1)?, count)?;
        let along = axis(scalar(inputs.get(2)?)?, input.shape().len())?;
        let known = |&size: &i64| if size == -1 { Ok(0) } else { length(size) };
        let mut lengths: Vec<usize> = sizes.iter().map(known).collect::<Result<_>>()?;
        if let Some(free) = sizes.iter().position(|&size| size == -1) {
            lengths[free] = input.shape()[along].saturating_sub(lengths.iter().sum());
        }
        cut(input, along, &lengths, pool)
    })
}

fn cut(input: &Tensor, along: usize, lengths: &[usize], pool: &mut Pool) -> Result<Outputs> {
    let len = input.shape()[along];
    let total = lengths.iter().sum::<usize>();
    ensure!(total == len, "its {} parts come to {total} of an axis of {len}", lengths.len());
    let mut end = 0;
    let part = |&len: &usize| {
        end += len;
        read(input, &whole(input).narrowed(along, end - len, len)?, pool)
    };
    lengths.iter().map(part).collect()
}
