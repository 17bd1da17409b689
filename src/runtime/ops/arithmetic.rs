//! Arithmetic on two tensors that broadcast, and ADD_N.

use num_complex::Complex32;

use super::elementwise::{
    BOTH, Domain, Ends, broadcast_rank, code_pairs, combine, float_blocks, float_pairs,
    integer_pairs, share_parameters,
};
use super::{
    Compute, Descriptor, Kernel, Operands, Scales, Site, Version, Violation, activation_bounds,
    activation_codes, single, v,
};
use crate::model::numeric::fixed_point::{Multiplier, doubling_high_mul};
use crate::model::numeric::{Affine, Range};
use crate::model::schema::{BuiltinOperator as Op, BuiltinOptions, TensorType};
use crate::runtime::kernels::fixed_math::{Rescale, long_rounding_shift, reciprocal};
use crate::runtime::kernels::lanes::{self, larger, smaller};
use crate::runtime::ops::class::{Class, Commutes, NoiseGain};
use crate::runtime::ops::violation::{fails_if, miscomputes_if};
use crate::runtime::target::{Backends as B, Rounding};
use crate::support::error::{Result, ensure};

const fn binary(code: Op, prepare: fn(&Site) -> Result<Kernel>) -> Descriptor {
    Descriptor::new(code, prepare).data(BOTH).micro_types(&[TensorType::INT32])
}

const fn sum(code: Op, prepare: fn(&Site) -> Result<Kernel>, int16: Version) -> Descriptor {
    binary(code, prepare)
        .float(B::CPU)
        .int8(B::ALL, v(2, 1, 14))
        .int16(B::ALL, int16)
        .least_output_scale(|scales, compute| {
            MARGIN * common_scale(scales) / (1 << headroom(compute.dtype())) as f32
        })
        .violations(|site| {
            let refused = |shifts: [i32; 2]| !shifts.contains(&0) || shifts[0].min(shifts[1]) < 0;
            let reason = "`pot_scale_int16` selects a kernel that refuses these scales";
            fails_if(power_of_two_shifts(site).is_some_and(refused), B::LITERT, reason)
        })
}

const fn extremum(code: Op, prepare: fn(&Site) -> Result<Kernel>) -> Descriptor {
    binary(code, prepare)
        .scales(Scales::Selected)
        .micro_types(&[TensorType::INT32, TensorType::INT64])
        .float(B::CPU)
        .int8(B::ALL, v(2, 1, 14))
        .int16(B::ALL, v(4, 2, 3))
}

pub const OPERATORS: &[Descriptor] = &[
    sum(Op::ADD, add, v(3, 2, 4))
        .class(Class::TAKES_ACTIVATION)
        .noise_gain(NoiseGain::Unit)
        .commutes(Commutes::All),
    sum(Op::SUB, subtract, v(5, 2, 4))
        .class(Class::TAKES_ACTIVATION)
        .noise_gain(NoiseGain::Unit)
        .commutes(Commutes::All)
        .form_version(|site| if broadcast_rank(site) > 4 { v(3, 2, 3) } else { Version::FIRST }),
    binary(Op::MUL, multiply)
        .class(Class::TAKES_ACTIVATION)
        .noise_gain(NoiseGain::Product)
        .commutes(Commutes::OneFactor)
        .float(B::CPU)
        .int8(B::ALL, v(2, 1, 14))
        .int16(B::ALL, v(4, 2, 3))
        // The product of two codes is shifted left within 32 bits.
        .least_output_scale(|scales, compute| {
            let spare_bits = if compute == Compute::Int16 { 0 } else { 15 };
            MARGIN * scales.iter().product::<f32>() / (1 << spare_bits) as f32
        })
        .form_version(|site| match product_ratio(site) {
            Ok(1.0..) => v(3, 1, 15),
            _ => Version::FIRST,
        }),
    binary(Op::DIV, divide).float(B::CPU).fragile("a small divisor magnifies its rounding error"),
    binary(Op::SQUARED_DIFFERENCE, squared_difference)
        .float(B::CPU)
        .int8(B::ALL, v(2, 2, 5))
        .int16(B::MICRO.union(B::ETHOS_U), v(2, 2, 5))
        .least_output_scale(|scales, compute| {
            MARGIN * (common_scale(scales) / (1 << square_headroom(compute.dtype())) as f32).powi(2)
        })
        .fragile("squares span too wide a range"),
    extremum(Op::MAXIMUM, maximum).commutes(Commutes::All),
    extremum(Op::MINIMUM, minimum).commutes(Commutes::All),
    binary(Op::POW, power).fragile("powers span too wide a range"),
    binary(Op::FLOOR_DIV, floor_divide).float(B::CPU).micro_types(&[]),
    binary(Op::FLOOR_MOD, floor_modulo).float(B::CPU).micro_types(&[]),
    binary(Op::ATAN2, |site| float_pairs(site, libm::atan2f)),
    Descriptor::new(Op::ADD_N, add_all)
        .data(Operands::All)
        .micro_types(&[])
        .float(B::CPU)
        .int8(B::MICRO, Version::FIRST)
        .refusals(|site, _| Accumulator::refusals(site, Operands::All, site.node.inputs.len())),
    binary(Op::STABLEHLO_ADD, add),
    binary(Op::STABLEHLO_MULTIPLY, multiply),
    binary(Op::STABLEHLO_MAXIMUM, maximum),
    binary(Op::STABLEHLO_MINIMUM, minimum),
];

/// Keeps a scale clear of the limit at which a runtime aborts.
const MARGIN: f32 = 1.01;

/// The scale that terms are brought to before they are added.
fn common_scale(scales: &[f32]) -> f32 {
    2.0 * scales.iter().copied().fold(0.0, f32::max)
}

/// The fraction bits that a term of a sum is given.
fn headroom(dtype: TensorType) -> u32 {
    if dtype == TensorType::INT16 { 15 } else { 20 }
}

/// The fraction bits that a term of a squared difference is given.
fn square_headroom(dtype: TensorType) -> u32 {
    if dtype == TensorType::INT16 { 0 } else { 7 }
}

/// Brings the codes of one input to the common scale.
#[derive(Clone, Copy)]
pub(super) struct Term {
    zero_point: i32,
    headroom: u32,
    multiplier: Multiplier,
}

impl Term {
    /// A term for each of the first `count` inputs, and the real value of one step of them all.
    fn aligned(site: &Site, count: usize, headroom: u32) -> Result<(Vec<Self>, f64)> {
        let inputs = (0..count).map(|i| site.input_affine(i)).collect::<Result<Vec<_>>>()?;
        let common = 2.0 * inputs.iter().map(|input| f64::from(input.scale)).fold(0.0, f64::max);
        let term = |&Affine { scale, zero_point }| {
            let multiplier = Multiplier::new(f64::from(scale) / common);
            Self { zero_point, headroom, multiplier }
        };
        Ok((inputs.iter().map(term).collect(), common / f64::from(1 << headroom)))
    }

    #[inline(always)]
    fn of(self, code: i32) -> i32 {
        self.multiplier.apply(code.wrapping_sub(self.zero_point).wrapping_shl(self.headroom))
    }

    pub fn add_to(self, sum: i32, code: i32) -> i32 {
        sum.saturating_add(self.of(code))
    }
}

/// How TFLite Micro adds many codes.
pub(super) struct Accumulator {
    pub terms: Vec<Term>,
    pub rescale: Rescale,
}

impl Accumulator {
    pub fn new(site: &Site, inputs: usize) -> Result<Self> {
        let ends = Ends::of(site)?;
        let dtype = site.input(0)?.dtype;
        let (terms, step) = Term::aligned(site, inputs, headroom(dtype))?;
        Ok(Self { terms, rescale: ends.rescale(step / f64::from(ends.output.scale)) })
    }

    pub fn refusals(site: &Site, data: Operands, terms: usize) -> Vec<Violation> {
        let symmetric = site.input_affine(0).is_ok_and(|affine| affine.zero_point == 0);
        let fit = symmetric && share_parameters(site, data);
        [
            miscomputes_if(!fit, B::MICRO, "its inputs need one scale, and zero point 0"),
            miscomputes_if(terms > 32, B::MICRO, "its 32-bit sum can overflow past 32 terms"),
        ]
        .concat()
    }
}

/// The node's parameters, with the output's codes cut to what its fused activation leaves.
fn activated(site: &Site) -> Result<Ends> {
    let ends = Ends::of(site)?;
    Ok(Ends { codes: activation_codes(site.node.activation(), ends.output, ends.codes)?, ..ends })
}

/// The kernel for floats or plain integers, with the fused activation.
fn unquantized(
    site: &Site,
    float: impl Fn(f32, f32) -> f32 + Copy + Send + Sync + 'static,
    integer: fn(i64, i64) -> Option<i64>,
) -> Result<Kernel> {
    let bounds @ Range { min, max } = activation_bounds(site.node.activation())?;
    match Domain::of(site)? {
        Domain::Float => float_pairs(site, move |a, b| bounds.clamp(float(a, b))),
        _ => integer_pairs(site, move |a, b| Some(integer(a, b)?.clamp(min as i64, max as i64))),
    }
}

fn is_quantized(site: &Site) -> bool {
    matches!(Domain::of(site), Ok(Domain::Quantized))
}

fn add(site: &Site) -> Result<Kernel> {
    if is_quantized(site) {
        return quantized_sum(site, 1);
    }
    unquantized(site, |a, b| a + b, |a, b| Some(a.wrapping_add(b)))
}

fn subtract(site: &Site) -> Result<Kernel> {
    if is_quantized(site) {
        return quantized_sum(site, -1);
    }
    unquantized(site, |a, b| a - b, |a, b| Some(a.wrapping_sub(b)))
}

/// How far each input is shifted right, if LiteRT takes its old int16 kernel for this node.
fn power_of_two_shifts(site: &Site) -> Option<[i32; 2]> {
    let asked = match &site.node.options {
        BuiltinOptions::AddOptions(options) => options.pot_scale_int16,
        BuiltinOptions::SubOptions(options) => options.pot_scale_int16,
        _ => false,
    };
    let exponent = |affine: Result<Affine>| {
        let log = libm::log2f(affine.ok()?.scale);
        ((log - log.round()).abs() < 1e-3).then_some(log.round() as i32)
    };
    let output = exponent(site.output_affine(0))?;
    let shifts =
        [output - exponent(site.input_affine(0))?, output - exponent(site.input_affine(1))?];
    (asked && site.input(0).ok()?.dtype == TensorType::INT16).then_some(shifts)
}

fn quantized_sum(site: &Site, sign: i32) -> Result<Kernel> {
    let ends = activated(site)?;
    let (terms, step) = Term::aligned(site, 2, headroom(site.input(0)?.dtype))?;
    let ([first, second], ratio) = match power_of_two_shifts(site) {
        // That kernel rounds each term to the output's scale before it adds them.
        Some(shifts @ [0..32, 0..32]) if site.rounding == Rounding::Reference => {
            let multiplier = |shift: i32| Multiplier { mantissa: 1 << 30, exponent: -shift };
            let term =
                |i: usize| Term { headroom: 1, multiplier: multiplier(shifts[i]), ..terms[i] };
            ([term(0), term(1)], 1.0)
        }
        _ => ([terms[0], terms[1]], step / f64::from(ends.output.scale)),
    };
    let rescale = ends.rescale(ratio);
    code_pairs(
        site,
        #[inline(always)]
        move |a, b| rescale.apply(first.of(a).wrapping_add(second.of(b).wrapping_mul(sign))),
    )
}

fn squared_difference(site: &Site) -> Result<Kernel> {
    if !is_quantized(site) {
        return unquantized(
            site,
            |a, b| (a - b) * (a - b),
            |a, b| Some(a.wrapping_sub(b).wrapping_pow(2)),
        );
    }
    let ends = Ends::of(site)?;
    let (terms, step) = Term::aligned(site, 2, square_headroom(site.input(0)?.dtype))?;
    let first = terms[0];
    let second = terms[1];
    let rescale = ends.rescale(step * step / f64::from(ends.output.scale));
    code_pairs(
        site,
        #[inline(always)]
        move |a, b| {
            let difference = first.of(a).wrapping_sub(second.of(b));
            rescale.apply(difference.wrapping_mul(difference))
        },
    )
}

/// The scale of a product of two inputs over that of the output, in the runtime's precision.
pub(super) fn product_ratio(site: &Site) -> Result<f64> {
    let Ends { input, output, .. } = Ends::of(site)?;
    let other = site.input_affine(1)?;
    Ok(match site.rounding {
        Rounding::Reference => f64::from(input.scale * other.scale / output.scale),
        Rounding::Micro => {
            f64::from(input.scale) * f64::from(other.scale) / f64::from(output.scale)
        }
    })
}

fn multiply(site: &Site) -> Result<Kernel> {
    if site.input(0)?.dtype == TensorType::COMPLEX64 {
        return single(|inputs, pool| {
            combine::<Complex32>(inputs, pool, &mut |a, b| {
                a.iter_mut().zip(b).for_each(|(a, b)| *a *= b);
            })
        });
    }
    if !is_quantized(site) {
        return unquantized(site, |a, b| a * b, |a, b| Some(a.wrapping_mul(b)));
    }
    let first = site.input_affine(0)?.zero_point;
    let second = site.input_affine(1)?.zero_point;
    let rescale = activated(site)?.rescale(product_ratio(site)?);
    code_pairs(
        site,
        #[inline(always)]
        move |a, b| rescale.apply(a.wrapping_sub(first).wrapping_mul(b.wrapping_sub(second))),
    )
}

fn divide(site: &Site) -> Result<Kernel> {
    if !is_quantized(site) {
        return unquantized(site, |a, b| a / b, i64::checked_div);
    }
    let Ends { input, output, codes } = activated(site)?;
    let divisor = site.input_affine(1)?;
    let ratio = Multiplier::new((input.scale / (divisor.scale * output.scale)).into());
    code_pairs(site, move |a, b| {
        let steps = quotient(a - input.zero_point, b.wrapping_sub(divisor.zero_point), ratio);
        codes.clamp(steps.saturating_add(output.zero_point))
    })
}

/// `ratio * a / b`. Division by zero saturates, where the runtimes fail.
fn quotient(a: i32, b: i32, ratio: Multiplier) -> i32 {
    if b == 0 {
        return a.signum() * i32::MAX;
    }
    let a = a * b.signum();
    let b = b.unsigned_abs();
    let spare_bits = (a ^ (a >> 31)).leading_zeros() - 1;
    let unscaled = doubling_high_mul(a << spare_bits, reciprocal(b.into()));
    let shift = (b.ilog2() + spare_bits) as i32 - ratio.exponent;
    long_rounding_shift(doubling_high_mul(unscaled, ratio.mantissa), shift)
}

fn maximum(site: &Site) -> Result<Kernel> {
    if is_quantized(site) {
        return code_pairs(site, i32::max);
    }
    unquantized(site, larger, |a, b| Some(a.max(b)))
}

fn minimum(site: &Site) -> Result<Kernel> {
    if is_quantized(site) {
        return code_pairs(site, i32::min);
    }
    unquantized(site, smaller, |a, b| Some(a.min(b)))
}

fn power(site: &Site) -> Result<Kernel> {
    if Domain::of(site)? != Domain::Float {
        return integer_pairs(site, |a, b| Some(a.wrapping_pow(b.try_into().ok()?)));
    }
    // Converters write the squares of norms and the cubes of GELU this way.
    let update = |bases: &mut [f32], exponents: &[f32]| {
        let all = |exponent| exponents.iter().fold(true, |all, &x| all & (x == exponent));
        if all(2.0) {
            lanes::update(bases, |x| x * x);
        } else if all(3.0) {
            lanes::update(bases, |x| x * x * x);
        } else {
            bases.iter_mut().zip(exponents).for_each(|(x, &y)| *x = libm::powf(*x, y));
        }
    };
    float_blocks(site, Box::new(update))
}

fn floor_divide(site: &Site) -> Result<Kernel> {
    let integer = |a: i64, b| Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0)));
    unquantized(site, |a, b| (f64::from(a) / f64::from(b)).floor() as f32, integer)
}

fn floor_modulo(site: &Site) -> Result<Kernel> {
    /// Gives a truncated remainder the sign of the divisor.
    fn floored<T: Copy + Default + PartialOrd + std::ops::Add<Output = T>>(rest: T, b: T) -> T {
        let zero = T::default();
        if rest != zero && (rest < zero) != (b < zero) { rest + b } else { rest }
    }
    unquantized(site, |a, b| floored(a % b, b), |a, b| Some(floored(a.checked_rem(b)?, b)))
}

fn add_all(site: &Site) -> Result<Kernel> {
    let domain = Domain::of(site)?;
    let quantized = match domain {
        Domain::Quantized => Some(Accumulator::new(site, site.node.inputs.len())?),
        _ => None,
    };
    let inner = single(move |inputs, pool| {
        let first = inputs.get(0)?;
        let mut sum = pool.zeros(first.dtype(), first.shape())?;
        for (position, input) in inputs.all()?.into_iter().enumerate() {
            ensure!(input.shape() == sum.shape(), "cannot add {input:?} to {sum:?}");
            if let Some(Accumulator { terms, .. }) = &quantized {
                let sums = sum.cast_mut::<i32>().iter_mut().zip(input.cast());
                sums.for_each(|(sum, &x)| *sum = terms[position].add_to(*sum, x));
            } else if domain == Domain::Float {
                lanes::update_with(sum.cast_mut(), input.cast(), |a: f32, b: f32| a + b);
            } else {
                let sums = sum.cast_mut::<i64>().iter_mut().zip(input.cast());
                sums.for_each(|(sum, &x)| *sum = sum.wrapping_add(x));
            }
        }
        if let Some(Accumulator { rescale, .. }) = &quantized {
            sum.cast_mut().iter_mut().for_each(|sum| *sum = rescale.apply(*sum));
        }
        Ok(sum)
    });
    domain.serve(site, Operands::All, inner)
}
