//! Operators that find elements by their values, and say where they are.

use std::cmp::Reverse;
use std::collections::HashMap;

use smallvec::smallvec;

use super::movement::{element_size, integer_tensor, length, scalar};
use super::{Descriptor, Kernel, Scales, Site, kernel, single, v};
use crate::model::schema::{BucketizeOptions, BuiltinOperator as Op, TensorType};
use crate::model::tensor::{Pool, Shape, Tensor, element_count};
use crate::runtime::kernels::strided::gather_runs;
use crate::runtime::ops::class::Class;
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure};

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::TOPK_V2, top_k)
        .class(Class::RANKS.union(Class::CHOOSES))
        .scales(Scales::Selected)
        .int8(Backends::LITERT, v(2, 1, 14))
        .int16(Backends::LITERT, v(3, 2, 13)),
    Descriptor::new(Op::UNIQUE, unique)
        .scales(Scales::Selected)
        .int8(Backends::LITERT, v(1, 1, 14))
        .int16(Backends::LITERT, v(1, 1, 14))
        .fragile("rounding ties values that are close"),
    Descriptor::new(Op::WHERE, nonzero),
    Descriptor::new(Op::BUCKETIZE, bucketize),
];

/// Integers that are ordered, equal and zero where the elements are.
fn keys(tensor: &Tensor) -> Result<Vec<i64>> {
    let key = |x: &f32| i64::from(x.abs().to_bits()) * if *x < 0.0 { -1 } else { 1 };
    match tensor.dtype() {
        TensorType::FLOAT32 | TensorType::FLOAT16 | TensorType::BFLOAT16 => {
            Ok(tensor.to_f32()?.iter().map(key).collect())
        }
        _ => tensor.to_i64(),
    }
}

/// The elements of `source` at `positions`, which are as many as `shape` holds.
fn picked(
    source: &Tensor,
    positions: &[usize],
    shape: &[usize],
    pool: &mut Pool,
) -> Result<Tensor> {
    let mut output = pool.tensor(source.dtype(), shape)?;
    gather_runs(element_size(source.dtype())?, source.bytes(), positions, output.bytes_mut());
    Ok(output)
}

/// Among equals, the first comes first.
fn top_k(site: &Site) -> Result<Kernel> {
    let index_type = site.output(1)?.dtype;
    kernel(move |inputs, pool| {
        let input = inputs.get(0)?;
        let count = length(scalar(inputs.get(1)?)?)?;
        let mut shape = Shape::from(input.shape());
        let row = shape.pop().unwrap_or(0);
        ensure!(!input.shape().is_empty() && count <= row, "{input:?} has no top {count}");
        shape.push(count);
        let mut best = Vec::new();
        let mut ranked = Vec::new();
        for (index, keys) in keys(input)?.chunks(row.max(1)).enumerate() {
            ranked.clear();
            ranked.extend(keys.iter().copied().map(Reverse).zip(index * row..));
            if count < row {
                ranked.select_nth_unstable(count);
            }
            ranked[..count].sort_unstable();
            best.extend(ranked[..count].iter().map(|&(_, position)| position));
        }
        let columns = best.iter().map(|position| (position % row) as i64);
        let indices = integer_tensor(index_type, &shape, columns, pool)?;
        Ok(smallvec![picked(input, &best, &shape, pool)?, indices])
    })
}

fn unique(site: &Site) -> Result<Kernel> {
    let index_type = site.output(1)?.dtype;
    kernel(move |inputs, pool| {
        let input = inputs.get(0)?;
        let mut numbers = HashMap::new();
        let mut firsts = Vec::new();
        let number = |(position, key)| {
            *numbers.entry(key).or_insert_with(|| {
                firsts.push(position);
                firsts.len() as i64 - 1
            })
        };
        let indices = keys(input)?.into_iter().enumerate().map(number);
        let indices = integer_tensor(index_type, input.shape(), indices, pool)?;
        Ok(smallvec![picked(input, &firsts, &[firsts.len()], pool)?, indices])
    })
}

/// The coordinates of each element that is not zero.
fn nonzero(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let shape = inputs.get(0)?.shape();
        let keys = keys(inputs.get(0)?)?;
        let found = (0..keys.len()).filter(|&position| keys[position] != 0);
        let coordinates = found.clone().flat_map(|position| {
            let along =
                move |axis: usize| position / element_count(&shape[axis + 1..]) % shape[axis];
            (0..shape.len()).map(move |axis| along(axis) as i64)
        });
        integer_tensor(TensorType::INT64, &[found.count(), shape.len()], coordinates, pool)
    })
}

fn bucketize(site: &Site) -> Result<Kernel> {
    let BucketizeOptions { boundaries } = site.options();
    ensure!(boundaries.is_sorted(), "its boundaries are not in order");
    single(move |inputs, pool| {
        let shape = inputs.get(0)?.shape();
        let values = inputs.get(0)?.to_f32()?;
        let bucket = |x: &f32| boundaries.partition_point(|boundary| boundary <= x) as i64;
        integer_tensor(TensorType::INT32, shape, values.iter().map(bucket), pool)
    })
}
