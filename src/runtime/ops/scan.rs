//! Operators that walk along one axis: to find an extreme, or to keep a running sum.

use std::convert::identity;
use std::ops::Add;

use super::arithmetic::Accumulator;
use super::elementwise::{Domain, FIRST};
use super::reduce::resolve;
use super::{Compute, Descriptor, Inputs, Kernel, Site, Version, Violation, single, v};
use crate::model::schema::{BuiltinOperator as Op, CumsumOptions, TensorType};
use crate::model::tensor::{Element, Shape, element_count};
use crate::runtime::ops::class::Class;
use crate::runtime::ops::violation::{fails_if, falls_back_if};
use crate::runtime::target::Backends as B;
use crate::support::error::{Result, ensure};

const fn position(code: Op, int8: B) -> Descriptor {
    Descriptor::new(code, arg_extremum)
        .micro_types(&[])
        .float(B::CPU)
        .int8(int8, v(2, 1, 14))
        .violations(|site| {
            let wide = site.output(0).is_ok_and(|output| output.dtype == TensorType::INT64);
            fails_if(wide, B::MICRO, "its output must be int32")
        })
        .fragile("rounding ties values that are close")
}

pub const OPERATORS: &[Descriptor] = &[
    position(Op::ARG_MAX, B::ALL).class(Class::RANKS.union(Class::CHOOSES)).refusals(|site, _| {
        let channels = site.optional_input(0).and_then(|input| input.shape.last());
        falls_back_if(channels > Some(&127), B::ETHOS_U, "it has more than 127 channels")
    }),
    position(Op::ARG_MIN, B::CPU).class(Class::CHOOSES),
    Descriptor::new(Op::CUMSUM, cumulative_sum)
        .micro_types(&[])
        .float(B::CPU)
        .int8(B::MICRO, Version::FIRST)
        .refusals(cumulative_sum_refusals),
];

fn cumulative_sum_refusals(site: &Site, _: Compute) -> Vec<Violation> {
    let terms = || {
        let shape = &site.optional_input(0)?.shape;
        let axis = *site.constant(1).ok()??.to_i64().ok()?.first()?;
        Some(shape[resolve(axis, shape.len()).ok()?])
    };
    Accumulator::refusals(site, FIRST, terms().unwrap_or(usize::MAX))
}

/// The one axis that input 1 names, and the distance between neighbours along it.
fn single_axis(inputs: &Inputs) -> Result<(usize, usize)> {
    let shape = inputs.get(0)?.shape();
    let axes = inputs.get(1)?.to_i64()?;
    ensure!(axes.len() == 1, "it takes one axis, not {}", axes.len());
    let axis = resolve(axes[0], shape.len())?;
    Ok((axis, element_count(&shape[axis + 1..])))
}

/// The first position of the largest or smallest value.
fn arg_extremum(site: &Site) -> Result<Kernel> {
    fn find<T: Element + PartialOrd>(largest: bool) -> Result<Kernel> {
        single(move |inputs, pool| {
            let input = inputs.get(0)?;
            let (axis, stride) = single_axis(inputs)?;
            let mut shape = Shape::from(input.shape());
            let len = shape.remove(axis);
            let mut output = pool.zeros(TensorType::INT32, &shape)?;
            if input.is_empty() {
                return Ok(output);
            }
            let planes = input.values::<T>()?.chunks_exact(len * stride);
            for (plane, results) in planes.zip(output.cast_mut().chunks_exact_mut(stride)) {
                for (start, result) in results.iter_mut().enumerate() {
                    let line = plane[start..].iter().step_by(stride).zip(0_i32..=i32::MAX);
                    let better = |a: &T, b: &T| if largest { a > b } else { a < b };
                    let best = line.reduce(|best, x| if better(x.0, best.0) { x } else { best });
                    *result = best.map_or(0, |best| best.1);
                }
            }
            Ok(output)
        })
    }
    let domain = Domain::of(site)?;
    let largest = site.node.code == Op::ARG_MAX;
    let inner = match domain {
        Domain::Float => find::<f32>(largest),
        Domain::Quantized => find::<i32>(largest),
        Domain::Integer => find::<i64>(largest),
    };
    domain.serve(site, FIRST, inner)
}

fn cumulative_sum(site: &Site) -> Result<Kernel> {
    let domain = Domain::of(site)?;
    let options = site.options();
    let inner = match domain {
        Domain::Float => running(options, f32::add, identity),
        Domain::Integer => running(options, i64::wrapping_add, identity),
        Domain::Quantized => {
            let accumulator = Accumulator::new(site, 1)?;
            let term = accumulator.terms[0];
            let rescale = accumulator.rescale;
            running(options, move |sum, code| term.add_to(sum, code), move |sum| rescale.apply(sum))
        }
    };
    domain.serve(site, FIRST, inner)
}

fn running<T: Element>(
    CumsumOptions { exclusive, reverse }: CumsumOptions,
    add: impl Fn(T, T) -> T + Send + Sync + 'static,
    finish: impl Fn(T) -> T + Send + Sync + 'static,
) -> Result<Kernel> {
    single(move |inputs, pool| {
        let input = inputs.get(0)?;
        let (axis, stride) = single_axis(inputs)?;
        let values = input.values::<T>()?;
        let len = input.shape()[axis];
        let mut output = pool.tensor(T::TYPE, input.shape())?;
        let results = output.cast_mut::<T>();
        for line in 0..values.len() / len.max(1) {
            let start = line / stride * stride * len + line % stride;
            let mut sum = T::zeroed();
            for step in 0..len {
                let at = start + stride * if reverse { len - 1 - step } else { step };
                let next = add(sum, values[at]);
                results[at] = finish(if exclusive { sum } else { next });
                sum = next;
            }
        }
        Ok(output)
    })
}
