//! Reductions over a set of axes.

use std::ops::Add;

use super::cast::with_code_type;
use super::elementwise::{Domain, Ends, FIRST};
use super::{Compute, Descriptor, Inputs, Kernel, Scales, Site, Violation, single, v};
use crate::model::numeric::fixed_point::Multiplier;
use crate::model::schema::{BuiltinOperator as Op, ReducerOptions, TensorType};
use crate::model::tensor::{Element, Pool, Shape, Tensor, element_count};
use crate::runtime::kernels::fixed_math::Rescale;
use crate::runtime::kernels::lanes::{larger, smaller};
use crate::runtime::kernels::reduce::Reduction;
use crate::runtime::ops::class::{Commutes, NoiseGain};
use crate::runtime::ops::violation::{falls_back_if, miscomputes_if};
use crate::runtime::target::Backends as B;
use crate::support::error::{Result, invalid};

const fn extremum(code: Op, prepare: fn(&Site) -> Result<Kernel>) -> Descriptor {
    Descriptor::new(code, prepare)
        .scales(Scales::Selected)
        .micro_types(&[])
        .float(B::CPU)
        .int8(B::CPU, v(2, 1, 14))
        .int16(B::LITERT, v(3, 2, 5))
}

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::MEAN, sum)
        .noise_gain(NoiseGain::Average)
        .commutes(Commutes::Reduction)
        .micro_types(&[])
        .float(B::CPU)
        .int8(B::ALL, v(2, 1, 14))
        .int16(B::ALL, v(3, 2, 4))
        .refusals(sum_refusals),
    // The reference kernel reads signed codes as unsigned.
    Descriptor::new(Op::SUM, sum)
        .noise_gain(NoiseGain::Sum)
        .commutes(Commutes::Reduction)
        .micro_types(&[])
        .float(B::CPU)
        .int8(B::CPU.difference(B::REFERENCE), v(2, 1, 15))
        .int16(B::CPU.difference(B::REFERENCE), v(2, 1, 15))
        .refusals(sum_refusals),
    extremum(Op::REDUCE_MAX, maximum).commutes(Commutes::Reduction),
    extremum(Op::REDUCE_MIN, minimum),
    Descriptor::new(Op::REDUCE_PROD, product)
        .int8(B::LITERT, v(2, 2, 6))
        .int16(B::LITERT, v(2, 2, 6))
        .fragile("products span too wide a range"),
    Descriptor::new(Op::REDUCE_ANY, |site| plain(site, 0, |a, b| a | b)),
    Descriptor::new(Op::REDUCE_ALL, |site| plain(site, 1, |a, b| a & b)).float(B::CPU),
];

fn sum_refusals(site: &Site, compute: Compute) -> Vec<Violation> {
    let (Ok(input), Ok(output)) = (site.input(0), site.output(0)) else { return Vec::new() };
    let count = input.len() / output.len().max(1);
    let most = if compute == Compute::Int16 { 1 << 16 } else { 1 << 23 };
    let axes = site.constant(1).ok().flatten().and_then(|axes| marked(&input.shape, &axes).ok());
    let long = axes.is_none_or(|axes| axes.iter().zip(&input.shape).any(|(&r, &n)| r && n > 4096));
    let batched = input.shape.len() >= 4 && input.shape[0] != 1;
    [
        miscomputes_if(count > most, B::ALL, "its 32-bit sum can overflow"),
        falls_back_if(long || batched, B::ETHOS_U, "it needs batch 1, and axes of at most 4096"),
    ]
    .concat()
}

pub(super) fn resolve(axis: i64, rank: usize) -> Result<usize> {
    let resolved = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok();
    resolved.filter(|&axis| axis < rank).ok_or_else(|| invalid!("rank {rank} has no axis {axis}"))
}

/// For each axis of `shape`, whether `axes` names it. The runtimes ignore the axes of a scalar.
fn marked(shape: &[usize], axes: &Tensor) -> Result<Vec<bool>> {
    let mut marked = vec![false; shape.len()];
    if shape.is_empty() {
        return Ok(marked);
    }
    for axis in axes.to_i64()? {
        marked[resolve(axis, shape.len())?] = true;
    }
    Ok(marked)
}

/// One run of a reducing operator.
struct Job<'a> {
    input: &'a Tensor,
    reduction: Reduction,
    output_shape: Shape,
    /// How many input elements go into each result.
    count: usize,
}

impl Job<'_> {
    fn fold<T: Element, A: Element>(
        &self,
        pool: &mut Pool,
        identity: A,
        lift: impl Fn(T) -> A + Copy,
        merge: impl Fn(A, A) -> A + Copy,
    ) -> Result<Tensor> {
        let mut output = pool.tensor(A::TYPE, &self.output_shape)?;
        self.reduction.fold(self.input.values()?, output.cast_mut(), identity, lift, merge);
        Ok(output)
    }
}

fn reducing(
    site: &Site,
    run: impl Fn(&Job, &mut Pool) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Kernel> {
    fn job<'a>(inputs: &'a Inputs, keep_dims: bool) -> Result<Job<'a>> {
        let input = inputs.get(0)?;
        let marked = marked(input.shape(), inputs.get(1)?)?;
        let axes = || input.shape().iter().zip(&marked);
        let kept: Shape = axes().map(|(&len, &reduced)| if reduced { 1 } else { len }).collect();
        let reduction = Reduction::new(input.shape(), &kept);
        let count = element_count(&kept);
        let remaining = axes().filter(|axis| !axis.1).map(|axis| *axis.0).collect();
        let output_shape = if keep_dims { kept } else { remaining };
        Ok(Job { input, reduction, output_shape, count: input.len() / count.max(1) })
    }
    let keep_dims = site.options::<ReducerOptions>().keep_dims;
    single(move |inputs, pool| run(&job(inputs, keep_dims)?, pool))
}

fn float(
    site: &Site,
    identity: f32,
    merge: impl Fn(f32, f32) -> f32 + Copy + Send + Sync + 'static,
) -> Result<Kernel> {
    let inner = reducing(site, move |job, pool| job.fold(pool, identity, |x| x, merge));
    Domain::Float.serve(site, FIRST, inner)
}

/// Reduces plain integers, or codes that need no rescaling.
fn plain(
    site: &Site,
    identity: i64,
    merge: impl Fn(i64, i64) -> i64 + Copy + Send + Sync + 'static,
) -> Result<Kernel> {
    let inner = reducing(site, move |job, pool| job.fold(pool, identity, |x| x, merge));
    Domain::Integer.serve(site, FIRST, inner)
}

fn maximum(site: &Site) -> Result<Kernel> {
    match (Domain::of(site)?, site.input(0)?.dtype.codes()) {
        (Domain::Float, _) => float(site, f32::MIN, larger),
        (_, codes) => plain(site, codes.map_or(i64::MIN, |codes| codes.min.into()), i64::max),
    }
}

fn minimum(site: &Site) -> Result<Kernel> {
    match (Domain::of(site)?, site.input(0)?.dtype.codes()) {
        (Domain::Float, _) => float(site, f32::MAX, smaller),
        (_, codes) => plain(site, codes.map_or(i64::MAX, |codes| codes.max.into()), i64::min),
    }
}

/// SUM and MEAN.
fn sum(site: &Site) -> Result<Kernel> {
    let domain = Domain::of(site)?;
    let is_mean = site.node.code == Op::MEAN;
    let divisor = move |job: &Job| if is_mean { job.count.max(1) } else { 1 };
    if domain == Domain::Quantized {
        let ends = Ends::of(site)?;
        let dtype = site.output(0)?.dtype;
        return reducing(site, move |job, pool| {
            quantized_sum(job, divisor(job), ends, dtype, pool)
        });
    }
    let inner = reducing(site, move |job, pool| {
        let divisor = divisor(job);
        if domain == Domain::Float {
            let mut sums = job.fold(pool, 0.0, |x: f32| x, f32::add)?;
            sums.cast_mut::<f32>().iter_mut().for_each(|sum| *sum /= divisor as f32);
            return Ok(sums);
        }
        let mut sums = job.fold(pool, 0, |x| x, i64::wrapping_add)?;
        sums.cast_mut::<i64>().iter_mut().for_each(|sum| *sum /= divisor as i64);
        Ok(sums)
    });
    domain.serve(site, FIRST, inner)
}

fn quantized_sum(
    job: &Job,
    divisor: usize,
    Ends { input, output, codes }: Ends,
    dtype: TensorType,
    pool: &mut Pool,
) -> Result<Tensor> {
    // The division is folded into the multiplier, with as many extra bits as it can take.
    let ratio = f64::from(input.scale) / f64::from(output.scale);
    let Multiplier { mantissa, exponent } = Multiplier::new(ratio);
    let bits = (divisor.ilog2() as i32).min(32).min(31 + exponent);
    let mantissa = ((i64::from(mantissa) << bits) / divisor as i64) as i32;
    let multiplier = Multiplier { mantissa, exponent: exponent - bits };
    let rescale = Rescale::new(multiplier, output.zero_point, codes);
    let code = |sum: i64| {
        let sum = sum - i64::from(input.zero_point) * job.count as i64;
        match i32::try_from(sum) {
            Ok(sum) => rescale.apply(sum),
            Err(_) => output.quantize(input.scale * sum as f32 / divisor as f32, codes),
        }
    };
    let sums = with_code_type!(job.input.dtype(), Code => {
        job.fold(pool, 0, |code: Code| code.into(), i64::wrapping_add)?
    });
    let mut results = pool.tensor(dtype, sums.shape())?;
    with_code_type!(dtype, Code => {
        let pairs = results.cast_mut::<Code>().iter_mut().zip(sums.cast());
        pairs.for_each(|(result, &sum)| *result = code(sum) as Code);
    });
    pool.recycle(sums);
    Ok(results)
}

fn product(site: &Site) -> Result<Kernel> {
    let Ends { input, output, codes } = match Domain::of(site)? {
        Domain::Float => return float(site, 1.0, |a, b| a * b),
        Domain::Integer => return plain(site, 1, i64::wrapping_mul),
        Domain::Quantized => Ends::of(site)?,
    };
    // Each factor brings its share of the rescaling, so that the product stays within 32 bits.
    let inner = reducing(site, move |job, pool| {
        const NO_FACTOR: i32 = i32::MIN;
        let root = libm::pow(output.scale.into(), 1.0 / job.count as f64);
        let share = Multiplier::new(f64::from(input.scale) / root);
        let mut results = pool.tensor(TensorType::INT32, &job.output_shape)?;
        let products = results.cast_mut::<i32>();
        products.fill(NO_FACTOR);
        for (&code, target) in job.input.values::<i32>()?.iter().zip(job.reduction.targets()) {
            let factor = code - input.zero_point;
            products[target] = match products[target] {
                NO_FACTOR => factor,
                product => share.apply_wide(i64::from(product) * i64::from(factor)),
            };
        }
        for product in products {
            *product = match *product {
                NO_FACTOR => output.quantize(1.0, codes),
                x => codes.clamp(share.apply_wide(x.into()).saturating_add(output.zero_point)),
            };
        }
        Ok(results)
    });
    Domain::Quantized.serve(site, FIRST, inner)
}
