//! Mathematical functions of one tensor.

use super::elementwise::{Domain, Ends, floats, integers, tabulated};
use super::{Descriptor, Kernel, Site, v};
use crate::model::numeric::fixed_point::Multiplier;
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::runtime::kernels::elementary;
use crate::runtime::kernels::fixed_math::{Rescale, inverse_sqrt};
use crate::runtime::kernels::tables::{Interpolated, Precision};
use crate::runtime::ops::class::Class;
use crate::runtime::target::{Backends as B, Rounding};
use crate::support::error::Result;

const NOT_ON_MICRO: B = B::ALL.difference(B::MICRO);
const NOT_ON_REFERENCE: B = B::CPU.difference(B::REFERENCE);
const STEEP_AT_ZERO: &str = "it magnifies the rounding error of small values";

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::ABS, abs)
        .float(B::CPU)
        .micro_types(&[])
        .int8(B::ALL, v(2, 2, 4))
        .int16(B::ALL, v(3, 2, 5)),
    // The integer kernels of the runtimes negate the code, and ignore scales and zero points.
    Descriptor::new(Op::NEG, negate).float(B::CPU).micro_types(&[]),
    Descriptor::new(Op::SIGN, sign),
    Descriptor::new(Op::SQUARE, |site| floats(site, |x| x * x))
        .float(B::CPU)
        .fragile("squares span too wide a range"),
    Descriptor::new(Op::EXP, exp)
        .class(Class::ACTIVATION)
        .float(B::CPU)
        .int8(NOT_ON_MICRO, v(2, 2, 12))
        .int16(NOT_ON_MICRO, v(2, 2, 12))
        .fragile("exponentials span too wide a range"),
    Descriptor::new(Op::LOG, log)
        .float(B::CPU)
        .int8(NOT_ON_MICRO, v(2, 2, 15))
        .int16(NOT_ON_MICRO, v(2, 2, 15))
        .fragile(STEEP_AT_ZERO),
    Descriptor::new(Op::SQRT, sqrt)
        .float(B::CPU)
        .int8(B::LITERT, v(2, 2, 21))
        .int16(B::LITERT, v(2, 2, 21))
        .fragile(STEEP_AT_ZERO),
    Descriptor::new(Op::RSQRT, rsqrt)
        .float(B::CPU)
        .int8(B::ALL, v(2, 2, 5))
        .int16(B::CPU, v(3, 2, 15))
        .fragile(STEEP_AT_ZERO),
    Descriptor::new(Op::SIN, |site| floats(site, libm::sinf)).float(B::CPU),
    Descriptor::new(Op::COS, |site| floats(site, libm::cosf)).float(B::CPU),
    Descriptor::new(Op::FLOOR, |site| floats(site, f32::floor)).float(B::CPU),
    Descriptor::new(Op::CEIL, |site| floats(site, f32::ceil)).float(NOT_ON_REFERENCE),
    Descriptor::new(Op::ROUND, |site| floats(site, f32::round_ties_even)).float(NOT_ON_REFERENCE),
];

/// `f(x)` correctly rounded, as the C library under the runtimes nearly always has it.
pub(super) fn exact(f: fn(f64) -> f64, x: f32) -> f32 {
    f(x.into()) as f32
}

/// The table that LiteRT makes of a real function: whole for 8 bits, interpolated for 16.
pub(super) fn function_table(site: &Site, f: &dyn Fn(f32) -> f32) -> Result<Kernel> {
    let Ends { input, output, .. } = Ends::of(site)?;
    let code = |steps: i32| steps.saturating_add(output.zero_point);
    if site.input(0)?.dtype == TensorType::INT16 {
        let from = (input.scale.into(), input.zero_point);
        let to = output.scale.into();
        let table = Interpolated::new(Precision::Single, from, to, &|x| f(x as f32).into());
        return tabulated(site, &|x| code(table.at(x + input.zero_point)));
    }
    tabulated(site, &|x| code((f(input.scale * x as f32) * (1.0 / output.scale)).round() as i32))
}

/// Applies `f` to codes less their zero point, and rescales the result.
fn rescaled(site: &Site, f: fn(i32) -> i32) -> Result<Kernel> {
    let ends = Ends::of(site)?;
    let rescale = ends.rescale(ends.input.scale / ends.output.scale);
    tabulated(site, &|x| rescale.apply(f(x)))
}

fn abs(site: &Site) -> Result<Kernel> {
    match Domain::of(site)? {
        Domain::Float => floats(site, f32::abs),
        Domain::Quantized => rescaled(site, i32::abs),
        Domain::Integer => integers(site, i64::wrapping_abs),
    }
}

fn negate(site: &Site) -> Result<Kernel> {
    match Domain::of(site)? {
        Domain::Float => floats(site, |x| -x),
        Domain::Quantized => rescaled(site, |x| -x),
        Domain::Integer => integers(site, i64::wrapping_neg),
    }
}

fn sign(site: &Site) -> Result<Kernel> {
    match Domain::of(site)? {
        Domain::Integer => integers(site, i64::signum),
        _ => floats(site, |x| f32::from(x > 0.0) - f32::from(x < 0.0)),
    }
}

fn exp(site: &Site) -> Result<Kernel> {
    match Domain::of(site)? {
        Domain::Quantized => function_table(site, &|x| exact(libm::exp, x)),
        _ => floats(site, elementary::exp),
    }
}

fn log(site: &Site) -> Result<Kernel> {
    if Domain::of(site)? != Domain::Quantized {
        return floats(site, libm::logf);
    }
    let Ends { output, codes, .. } = Ends::of(site)?;
    function_table(site, &|x| if x > 0.0 { exact(libm::log, x) } else { output.range(codes).min })
}

fn sqrt(site: &Site) -> Result<Kernel> {
    if Domain::of(site)? != Domain::Quantized {
        return floats(site, f32::sqrt);
    }
    // LiteRT truncates here.
    let Ends { input, output, .. } = Ends::of(site)?;
    let steps = |x: i32| ((input.scale * x as f32).sqrt() / output.scale) as i32;
    tabulated(site, &|x| steps(x).saturating_add(output.zero_point))
}

fn rsqrt(site: &Site) -> Result<Kernel> {
    /// The fraction bits of the root, before it is rescaled.
    const BITS: i32 = 20;
    if Domain::of(site)? != Domain::Quantized {
        return floats(site, |x| 1.0 / x.sqrt());
    }
    let Ends { input, output, codes } = Ends::of(site)?;
    if site.input(0)?.dtype == TensorType::INT16 && site.rounding == Rounding::Reference {
        let top = output.range(codes).max;
        return function_table(site, &|x| if x > 0.0 { 1.0 / x.sqrt() } else { top });
    }
    let ratio = Multiplier::new(1.0 / f64::from(input.scale.sqrt() * output.scale));
    let ratio = Multiplier { exponent: ratio.exponent - BITS, ..ratio };
    let rescale = Rescale::new(ratio, output.zero_point, codes);
    tabulated(site, &|x| match x {
        1.. => rescale.apply(inverse_sqrt(x as u64, BITS).apply(1)),
        _ => codes.max,
    })
}
