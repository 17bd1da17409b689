//! Operators that give the same bytes another shape or type. They copy only if the input lives on.

use super::{axis, integers, length, moving, scalar};
use crate::model::schema::{BuiltinOperator as Op, ReshapeOptions, SqueezeOptions, TensorType};
use crate::model::tensor::{Shape, element_count};
use crate::runtime::ops::class::{Class, Commutes};
use crate::runtime::ops::{Descriptor, Kernel, Site, Version, single, v};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure};

const fn reshaping(code: Op, prepare: fn(&Site) -> Result<Kernel>, version: Version) -> Descriptor {
    moving(code, prepare).int8(Backends::ALL, version).int16(Backends::ALL, version)
}

pub const OPERATORS: &[Descriptor] = &[
    reshaping(Op::RESHAPE, reshape, v(1, 1, 5)).class(Class::RESHAPES).commutes(Commutes::First),
    reshaping(Op::SQUEEZE, squeeze, v(1, 1, 6)).class(Class::RESHAPES).commutes(Commutes::First),
    reshaping(Op::EXPAND_DIMS, expand_dims, v(1, 1, 10))
        .class(Class::RESHAPES)
        .commutes(Commutes::First),
    Descriptor::new(Op::BITCAST, bitcast),
    // A sparse constant is already dense when a kernel gets it.
    moving(Op::DENSIFY, |_| single(|inputs, pool| inputs.take(0, pool)))
        .float(Backends::LITERT)
        .int8(Backends::LITERT, v(1, 2, 2)),
];

fn reshape(site: &Site) -> Result<Kernel> {
    let from_options: Vec<i64> = match &site.options::<ReshapeOptions>().new_shape[..] {
        // Old converters wrote a scalar's shape this way.
        [0] => Vec::new(),
        // TFLite Micro needs no new shape, as it goes by that of the output.
        [] => site.output(0)?.shape.iter().map(|&len| len as i64).collect(),
        lengths => lengths.iter().map(|&len| len.into()).collect(),
    };
    single(move |inputs, pool| {
        let count = inputs.get(0)?.len();
        let shape = match inputs.optional(1).filter(|shape| shape.shape().len() == 1) {
            Some(shape) => resolve(&integers(shape)?, count)?,
            None => resolve(&from_options, count)?,
        };
        inputs.take(0, pool)?.reshaped(&shape)
    })
}

/// Replaces a -1 in `wanted` by the length that makes room for `count` elements.
fn resolve(wanted: &[i64], count: usize) -> Result<Shape> {
    let free = wanted.iter().position(|&len| len == -1);
    let known = |(axis, &len)| if Some(axis) == free { Ok(1) } else { length(len) };
    let mut shape: Shape = wanted.iter().enumerate().map(known).collect::<Result<_>>()?;
    if let Some(free) = free {
        shape[free] = count.checked_div(element_count(&shape)).unwrap_or(0);
    }
    Ok(shape)
}

fn squeeze(site: &Site) -> Result<Kernel> {
    let named = site.options::<SqueezeOptions>().squeeze_dims;
    single(move |inputs, pool| {
        let old = inputs.get(0)?.shape();
        let axes: Shape = named.iter().map(|&a| axis(a, old.len())).collect::<Result<_>>()?;
        ensure!(axes.iter().all(|&a| old[a] == 1), "cannot squeeze the axes {named:?} of {old:?}");
        let stays = |&a: &usize| old[a] != 1 || !(axes.is_empty() || axes.contains(&a));
        let shape: Shape = (0..old.len()).filter(stays).map(|a| old[a]).collect();
        inputs.take(0, pool)?.reshaped(&shape)
    })
}

fn expand_dims(_: &Site) -> Result<Kernel> {
    single(|inputs, pool| {
        let mut shape = Shape::from(inputs.get(0)?.shape());
        shape.insert(axis(scalar(inputs.get(1)?)?, shape.len() + 1)?, 1);
        inputs.take(0, pool)?.reshaped(&shape)
    })
}

/// A narrower type adds a last axis, and a wider one uses it up.
fn bitcast(site: &Site) -> Result<Kernel> {
    let dtype = site.output(0)?.dtype;
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let old = super::element_size(input.dtype())?;
        let new = super::element_size(dtype)?;
        let mut shape = Shape::from(input.shape());
        if old > new {
            shape.push(old / new);
        }
        ensure!(
            dtype != TensorType::BOOL && (old >= new || shape.pop() == Some(new / old)),
            "{input:?} cannot be read as {dtype}"
        );
        let mut output = pool.tensor(dtype, &shape)?;
        output.bytes_mut().copy_from_slice(input.bytes());
        Ok(output)
    })
}
