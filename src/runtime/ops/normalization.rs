//! Operators that normalize along the last axis.

use super::activation::{PROBABILITY, Q7, Q15};
use super::elementwise::{Domain, Ends, FIRST, in_place};
use super::{Compute, Descriptor, Kernel, Scales, Site, Violation, v};
use crate::model::numeric::{Affine, Codes};
use crate::model::schema::{
    BuiltinOperator as Op, LocalResponseNormalizationOptions, SoftmaxOptions, TensorType,
};
use crate::model::tensor::Element;
use crate::runtime::kernels::fixed_math::{Rescale, inverse_sqrt};
use crate::runtime::kernels::lanes::{self, fold, larger};
use crate::runtime::kernels::softmax::{self, Softmax8, Softmax16};
use crate::runtime::kernels::tables::Precision;
use crate::runtime::ops::class::{Class, NoiseGain};
use crate::runtime::ops::violation::{fails_if, falls_back_if, miscomputes_if};
use crate::runtime::target::{Backends as B, Rounding};
use crate::support::error::{Result, ensure, invalid};

const LOG_PROBABILITY: Affine = Affine::new(1.0 / 16.0, 127);
const FIXED_POINT: B = B::REFERENCE.union(B::MICRO);

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::SOFTMAX, softmax)
        .class(Class::ACTIVATION.union(Class::RANKS))
        .noise_gain(NoiseGain::Sigmoid)
        .scales(Scales::Fixed { int8: PROBABILITY, int16: Q15 })
        .float(B::CPU)
        .int8(B::ALL, v(2, 1, 14))
        .int16(B::ALL, v(3, 2, 3))
        .refusals(softmax_refusals)
        .violations(|site| {
            let beta = site.options::<SoftmaxOptions>().beta;
            let flat = |input: Affine| beta * input.scale <= 1.0 / (1 << 26) as f32;
            let narrow = site.input(0).is_ok_and(|input| input.dtype != TensorType::INT16);
            let reason = "beta times the input scale must exceed 2^-26";
            fails_if(narrow && site.input_affine(0).is_ok_and(flat), FIXED_POINT, reason)
        }),
    Descriptor::new(Op::LOG_SOFTMAX, log_softmax)
        .class(Class::RANKS)
        .scales(Scales::Fixed { int8: LOG_PROBABILITY, int16: LOG_PROBABILITY })
        .float(B::CPU)
        .int8(B::CPU, v(2, 1, 14))
        .refusals(|site, _| {
            miscomputes_if(
                row_length(site) >= 4096,
                FIXED_POINT,
                "its sum overflows from 4096 classes",
            )
        }),
    Descriptor::new(Op::L2_NORMALIZATION, l2_normalization)
        .scales(Scales::Fixed { int8: Q7, int16: Q15 })
        .float(B::CPU)
        .int8(B::CPU, v(2, 1, 14))
        .refusals(|site, _| {
            let rank = site.input(0).map_or(0, |input| input.shape.len());
            fails_if(rank > 4, B::ALL, "it has more than 4 axes")
        }),
    // The reference kernel leaves out the last channel of each window.
    Descriptor::new(Op::LOCAL_RESPONSE_NORMALIZATION, local_response_normalization)
        .float(B::BUILTIN.union(B::XNNPACK)),
];

fn row_length(site: &Site) -> usize {
    site.optional_input(0).and_then(|input| input.shape.last().copied()).unwrap_or(1)
}

fn softmax_refusals(site: &Site, compute: Compute) -> Vec<Violation> {
    let classes = row_length(site);
    let len = site.input(0).map_or(0, |input| input.len());
    let aborts = compute == Compute::Int8 && classes >= 512;
    [
        fails_if(aborts, FIXED_POINT, "the int8 kernel can abort on 512 or more classes"),
        miscomputes_if(classes > 65536, B::CPU, "its sum overflows past 65536 classes"),
        falls_back_if(len / classes.max(1) >= 65536, B::ETHOS_U, "it has 65536 rows or more"),
    ]
    .concat()
}

/// A kernel that lets `update` rewrite the input, given the length of its rows.
fn by_rows<T: Element>(
    site: &Site,
    update: impl Fn(&mut [T], usize) + Send + Sync + 'static,
) -> Result<Kernel> {
    let inner = in_place(move |values, shape| {
        update(values, *shape.last().ok_or_else(|| invalid!("the input is a scalar"))?);
        Ok(())
    });
    Domain::of(site)?.serve(site, FIRST, inner)
}

/// The parameters of a node that has only an 8-bit quantized form.
fn narrow_ends(site: &Site) -> Result<Ends> {
    let input = site.input(0)?.dtype;
    let output = site.output(0)?.dtype;
    ensure!(input.bits() == Some(8) && input == output, "it has no form from {input} to {output}");
    Ends::of(site)
}

fn softmax(site: &Site) -> Result<Kernel> {
    let beta = site.options::<SoftmaxOptions>().beta;
    if Domain::of(site)? != Domain::Quantized {
        return by_rows(site, move |values, width| softmax::softmax(values, width, beta));
    }
    let Ends { input, codes, .. } = Ends::of(site)?;
    ensure!(beta >= 0.0 && codes.max <= 32767, "it has no quantized form for this beta and type");
    if site.input(0)?.dtype != TensorType::INT16 {
        let kernel = Softmax8::new(f64::from(beta) * f64::from(input.scale));
        return by_rows(site, move |values, width| kernel.probabilities(values, width, codes));
    }
    let kernel = match site.rounding {
        Rounding::Reference => Softmax16::new((beta * input.scale).into(), Precision::Double),
        Rounding::Micro => {
            Softmax16::new(f64::from(beta) * f64::from(input.scale), Precision::Single)
        }
    };
    by_rows(site, move |values, width| kernel.probabilities(values, width))
}

fn log_softmax(site: &Site) -> Result<Kernel> {
    if Domain::of(site)? != Domain::Quantized {
        return by_rows(site, softmax::log_softmax);
    }
    let Ends { input, codes, .. } = narrow_ends(site)?;
    let kernel = Softmax8::new(input.scale.into());
    by_rows(site, move |values, width| kernel.log_probabilities(values, width, codes))
}

fn sum_of_squares(values: &[f32]) -> f32 {
    fold(values, 0.0, |x| x * x, |a, b| a + b)
}

fn l2_normalization(site: &Site) -> Result<Kernel> {
    const LEAST_NORM: f32 = 1e-6;
    if Domain::of(site)? != Domain::Quantized {
        return by_rows(site, |values: &mut [f32], width| {
            for row in values.chunks_exact_mut(width) {
                let norm = larger(sum_of_squares(row).sqrt(), LEAST_NORM);
                lanes::update(row, move |x| x / norm);
            }
        });
    }
    let Ends { input, output, codes } = narrow_ends(site)?;
    // The uint8 kernel applies the gain of 128 to the codes, which rounds differently.
    let early_bits = if codes == Codes::UINT8 { 7 } else { 0 };
    by_rows(site, move |values: &mut [i32], width| {
        values.iter_mut().for_each(|x| *x -= input.zero_point);
        for row in values.chunks_exact_mut(width) {
            let squares = row.iter().map(|&x| (x * x) as u64).sum();
            let inverse_norm = inverse_sqrt(squares, 7 - early_bits);
            let rescale = Rescale::new(inverse_norm, output.zero_point, codes);
            lanes::update(row, move |x| rescale.apply(x << early_bits));
        }
    })
}

fn local_response_normalization(site: &Site) -> Result<Kernel> {
    /// The work for each element grows with the radius.
    const LARGEST_RADIUS: i32 = 1024;
    let LocalResponseNormalizationOptions { radius, bias, alpha, beta } = site.options();
    ensure!((0..=LARGEST_RADIUS).contains(&radius), "the radius {radius} is out of range");
    let radius = radius as usize;
    by_rows(site, move |values: &mut [f32], width| {
        let mut original = vec![0.0; width];
        for row in values.chunks_exact_mut(width) {
            original.copy_from_slice(row);
            for (i, x) in row.iter_mut().enumerate() {
                let window = &original[i.saturating_sub(radius)..width.min(i + radius + 1)];
                *x *= libm::powf(bias + alpha * sum_of_squares(window), -beta);
            }
        }
    })
}
