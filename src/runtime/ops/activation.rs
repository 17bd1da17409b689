//! Activation functions, as operators of their own.

use std::f32::consts::FRAC_1_SQRT_2;

use super::arithmetic::product_ratio;
use super::elementwise::{
    BOTH, Domain, Ends, broadcast_rank, code_pairs, float_pairs, floats, tabulated,
};
use super::unary::{exact, function_table};
use super::{Compute, Descriptor, Kernel, Scales, Site, Version, Violation, v};
use crate::model::numeric::fixed_point::Multiplier;
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::schema::ActivationFunctionType as Activation;
use crate::model::schema::{BuiltinOperator as Op, GeluOptions, LeakyReluOptions, TensorType};
use crate::runtime::kernels::elementary;
use crate::runtime::kernels::fixed_math::long_rounding_shift;
use crate::runtime::kernels::lanes::{larger, smaller};
use crate::runtime::kernels::tables::Sigmoid;
use crate::runtime::ops::class::{Class, Commutes, NoiseGain};
use crate::runtime::ops::violation::{fails_if, miscomputes_if};
use crate::runtime::target::{Backends as B, Rounding};
use crate::support::error::{Result, ensure};

/// The int16 output of every function whose values lie within ±1.
pub(super) const Q15: Affine = Affine::new(1.0 / 32768.0, 0);
/// The int8 output of every function whose values lie between 0 and 1.
pub(super) const PROBABILITY: Affine = Affine::new(1.0 / 256.0, -128);
/// The int8 output of every function whose values fill ±1.
pub(super) const Q7: Affine = Affine::new(1.0 / 128.0, 0);

const NOT_ON_MICRO: B = B::ALL.difference(B::MICRO);

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::RELU, |site| clamp(site, 0.0, f32::INFINITY))
        .clamp(Activation::RELU)
        .domain(Range { min: 0.0, ..Range::ALL })
        .noise_gain(NoiseGain::Unit)
        .commutes(Commutes::First)
        .float(B::CPU)
        .int8(B::ALL, v(2, 2, 1))
        .int16(B::ALL, v(3, 2, 5)),
    Descriptor::new(Op::RELU6, |site| clamp(site, 0.0, 6.0))
        .class(Class::ACTIVATION)
        .clamp(Activation::RELU6)
        .domain(Range { min: 0.0, ..Range::ALL })
        .noise_gain(NoiseGain::Unit)
        .float(B::CPU)
        .int8(B::ALL, v(2, 1, 14))
        .int16(B::ALL, v(3, 2, 5))
        .violations(|site| {
            let rescales = Ends::of(site).is_ok_and(|ends| ends.input != ends.output);
            miscomputes_if(rescales, B::MICRO, "its output needs the input's scale and zero point")
        }),
    Descriptor::new(Op::RELU_N1_TO_1, |site| clamp(site, -1.0, 1.0))
        .clamp(Activation::RELU_N1_TO_1)
        .noise_gain(NoiseGain::Unit)
        .int8(NOT_ON_MICRO, Version::FIRST),
    Descriptor::new(Op::RELU_0_TO_1, |site| clamp(site, 0.0, 1.0)).int8(NOT_ON_MICRO, v(1, 2, 10)),
    Descriptor::new(Op::LEAKY_RELU, leaky_relu)
        .class(Class::ACTIVATION)
        .noise_gain(NoiseGain::Rectifier)
        .commutes(Commutes::First)
        .float(B::CPU)
        .int8(B::ALL, v(1, 1, 13))
        .int16(B::ALL, v(2, 2, 3)),
    Descriptor::new(Op::PRELU, prelu)
        .class(Class::ACTIVATION)
        .noise_gain(NoiseGain::Rectifier)
        .commutes(Commutes::First)
        .data(BOTH)
        .float(B::CPU)
        .int8(B::ALL, v(1, 1, 8))
        .int16(B::ALL, v(1, 1, 8))
        .refusals(prelu_refusals)
        .violations(|site| {
            let aborts = broadcast_rank(site) > 4 && site.input(0).is_ok_and(|x| x.is_float());
            fails_if(aborts, B::MICRO, "the float kernel broadcasts no more than 4 axes")
        }),
    Descriptor::new(Op::ELU, elu)
        .class(Class::ACTIVATION)
        .noise_gain(NoiseGain::Rectifier)
        .float(B::CPU.difference(B::REFERENCE))
        .int8(B::ALL.difference(B::REFERENCE), v(1, 1, 14)),
    Descriptor::new(Op::GELU, gelu)
        .class(Class::ACTIVATION)
        .domain(Range { min: -4.0, ..Range::ALL })
        .noise_gain(NoiseGain::Rectifier)
        .int8(NOT_ON_MICRO, v(2, 2, 9))
        .int16(B::LITERT, v(2, 2, 9)),
    Descriptor::new(Op::HARD_SWISH, hard_swish)
        .class(Class::ACTIVATION)
        .domain(Range { min: -3.0, ..Range::ALL })
        .noise_gain(NoiseGain::Rectifier)
        .float(B::CPU)
        .int8(B::ALL, v(1, 1, 15))
        .least_output_scale(|scales, _| scales.first().map_or(0.0, |scale| scale / 127.0)),
    Descriptor::new(Op::LOGISTIC, logistic)
        .class(Class::ACTIVATION)
        .domain(Range { min: -9.0, max: 9.0 })
        .noise_gain(NoiseGain::Sigmoid)
        .scales(Scales::Fixed { int8: PROBABILITY, int16: Q15 })
        .float(B::CPU)
        .int8(B::ALL, v(2, 1, 14))
        .int16(B::ALL, v(3, 2, 3)),
    Descriptor::new(Op::TANH, tanh)
        .class(Class::ACTIVATION)
        .domain(Range { min: -4.5, max: 4.5 })
        .noise_gain(NoiseGain::Tanh)
        .scales(Scales::Fixed { int8: Q7, int16: Q15 })
        .float(B::CPU)
        .int8(B::ALL, v(2, 1, 14))
        .int16(B::ALL, v(3, 2, 3)),
];

fn clamp(site: &Site, min: f32, max: f32) -> Result<Kernel> {
    if Domain::of(site)? != Domain::Quantized {
        return floats(site, move |x| Range { min, max }.clamp(x));
    }
    let ends @ Ends { input, output, codes } = Ends::of(site)?;
    let codes = Codes { min: output.quantize(min, codes), max: output.quantize(max, codes) };
    let rescale = Ends { codes, ..ends }.rescale(input.scale / output.scale);
    tabulated(site, &|x| rescale.apply(x))
}

fn leaky_relu(site: &Site) -> Result<Kernel> {
    let alpha = site.options::<LeakyReluOptions>().alpha;
    if Domain::of(site)? != Domain::Quantized {
        return floats(site, move |x| if x > 0.0 { x } else { x * alpha });
    }
    let ends @ Ends { input, output, .. } = Ends::of(site)?;
    let [above, below] = [1.0, alpha].map(|slope| ends.rescale(input.scale * slope / output.scale));
    tabulated(site, &|x| if x >= 0 { above.apply(x) } else { below.apply(x) })
}

fn prelu_refusals(site: &Site, compute: Compute) -> Vec<Violation> {
    let wide = site.input(1).is_ok_and(|slopes| slopes.dtype == TensorType::INT16);
    let reason = "its slopes must be int8, even with int16 data";
    fails_if(compute == Compute::Int16 && wide, B::ALL, reason)
}

fn prelu(site: &Site) -> Result<Kernel> {
    if Domain::of(site)? != Domain::Quantized {
        return float_pairs(site, |x, slope| if x >= 0.0 { x } else { x * slope });
    }
    let ends @ Ends { input, output, .. } = Ends::of(site)?;
    let slopes = site.input_affine(1)?;
    let above = ends.rescale(match site.rounding {
        Rounding::Reference => f64::from(input.scale / output.scale),
        Rounding::Micro => f64::from(input.scale) / f64::from(output.scale),
    });
    let below = ends.rescale(product_ratio(site)?);
    code_pairs(
        site,
        #[inline(always)]
        move |x, slope| {
            let x = x.wrapping_sub(input.zero_point);
            let slope = slope.wrapping_sub(slopes.zero_point);
            let kept = above.apply(x);
            let leaked = below.apply(x.wrapping_mul(slope));
            if x >= 0 { kept } else { leaked }
        },
    )
}

fn elu(site: &Site) -> Result<Kernel> {
    if Domain::of(site)? == Domain::Quantized {
        return function_table(site, &|x| if x < 0.0 { exact(libm::exp, x) - 1.0 } else { x });
    }
    floats(
        site,
        #[inline(always)]
        |x| larger(x, 0.0) + elementary::exp_m1(smaller(x, 0.0)),
    )
}

fn gelu(site: &Site) -> Result<Kernel> {
    use elementary::gelu_tanh_argument as argument;
    match (Domain::of(site)?, site.options::<GeluOptions>().approximate) {
        (Domain::Quantized, false) => {
            function_table(site, &|x| 0.5 * x * exact(libm::erfc, -x * FRAC_1_SQRT_2))
        }
        (Domain::Quantized, true) => {
            function_table(site, &|x| 0.5 * x * (1.0 + exact(libm::tanh, argument(x))))
        }
        (_, false) => floats(site, elementary::gelu),
        (_, true) => floats(
            site,
            #[inline(always)]
            |x| x * elementary::logistic(2.0 * argument(x)),
        ),
    }
}

fn hard_swish(site: &Site) -> Result<Kernel> {
    if Domain::of(site)? != Domain::Quantized {
        return floats(site, |x| x * smaller(larger(x + 3.0, 0.0), 6.0) * (1.0 / 6.0));
    }
    ensure!(site.input(0)?.dtype != TensorType::INT16, "it has no int16 form");
    // All of it is 16-bit arithmetic on the input in steps of 1/128 of its scale.
    let Ends { input, output, .. } = Ends::of(site)?;
    let step = input.scale / 128.0;
    let [to_output, to_gate] =
        [output.scale, 3.0 / 32768.0].map(|s| Multiplier::new((step / s).into()));
    let scaled = |x: i32, by: Multiplier| (x * by.short_mantissa() + (1 << 14)) >> 15;
    let saturated = |x: i32, left: i32| Codes::INT16.clamp(long_rounding_shift(x, -left));
    tabulated(site, &|x| {
        let x = 128 * x;
        let gate = match to_gate.exponent {
            left @ 1.. => saturated(scaled(saturated(x, left - 1), to_gate), 1),
            left => saturated(scaled(x, to_gate), left),
        };
        let gated = ((gate + 32768) >> 1) * scaled(x, to_output) / 32768;
        saturated(gated, to_output.exponent) + output.zero_point
    })
}

fn logistic(site: &Site) -> Result<Kernel> {
    if Domain::of(site)? != Domain::Quantized {
        return floats(site, elementary::logistic);
    }
    match sigmoid(site)? {
        Some(sigmoid) => tabulated(site, &|x| sigmoid.logistic(x)),
        None => function_table(site, &|x| 1.0 / (1.0 + exact(libm::exp, -x))),
    }
}

fn tanh(site: &Site) -> Result<Kernel> {
    if Domain::of(site)? != Domain::Quantized {
        return floats(site, elementary::tanh);
    }
    match sigmoid(site)? {
        Some(sigmoid) => tabulated(site, &|x| sigmoid.tanh(x)),
        None => function_table(site, &|x| exact(libm::tanh, x)),
    }
}

/// The runtimes' int16 kernel, if the node has that form.
fn sigmoid(site: &Site) -> Result<Option<Sigmoid>> {
    let Ends { input, output, .. } = Ends::of(site)?;
    Ok((site.input(0)?.dtype == TensorType::INT16 && output == Q15)
        .then(|| Sigmoid::new(input.scale)))
}
