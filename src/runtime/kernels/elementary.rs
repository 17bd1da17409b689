//! Elementary functions without branches or calls, so that loops over them vectorize.
//!
//! They are accurate to about 1e-6, pass NaN on, and take the right limits at the infinities. They
//! use no fused multiply-add, so every CPU gives the same bits.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::lanes::{larger, smaller};

/// Adding this to a number below 2^22 leaves the nearest integer in the low bits of the sum.
const ROUNDER: f32 = (3 << 22) as f32;

/// The integer nearest to `x`, with ties away from zero, for `|x|` below 2^22. `as i32` would not
/// vectorize, as it saturates.
#[inline(always)]
pub fn round_small(x: f32) -> i32 {
    ((x.round() + ROUNDER).to_bits() as i32).wrapping_sub(ROUNDER.to_bits() as i32)
}

/// The polynomial with the given coefficients, highest power first.
#[inline(always)]
fn polynomial<const N: usize>(x: f32, coefficients: [f32; N]) -> f32 {
    let mut sum = coefficients[0];
    for coefficient in &coefficients[1..] {
        sum = sum * x + coefficient;
    }
    sum
}

/// Splits `exp(x)` as `2 * half_power * (1 + excess)`. Half the power stays finite up to x = 89.
#[inline(always)]
fn exp_parts(x: f32) -> (f32, f32) {
    // The first part of ln 2 is so short that its multiples are exact.
    const LN_2_PARTS: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    const TAYLOR: [f32; 6] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0];
    let rounded = x * LOG2_E + ROUNDER;
    let power = rounded - ROUNDER;
    let rest = x - power * LN_2_PARTS[0] - power * LN_2_PARTS[1];
    (f32::from_bits(rounded.to_bits().wrapping_add(126) << 23), rest * polynomial(rest, TAYLOR))
}

/// Results near the subnormal range are zero, as subnormal numbers slow down what reads them.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const LEAST: f32 = -86.5;
    let (half_power, excess) = exp_parts(smaller(larger(x, LEAST), 89.0));
    if x < LEAST { 0.0 } else { half_power * (2.0 + 2.0 * excess) }
}

/// `exp(x) - 1` for `x` up to zero, accurate near zero too.
#[inline(always)]
pub fn exp_m1(x: f32) -> f32 {
    let (half_power, excess) = exp_parts(larger(x, -20.0));
    let power = 2.0 * half_power;
    power * excess + (power - 1.0)
}

#[inline(always)]
pub fn logistic(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let excess = exp_m1(-2.0 * x.abs());
    (excess / (excess + 2.0)).copysign(x)
}

/// `x` times the normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
#[inline(always)]
pub fn gelu(x: f32) -> f32 {
    const ERFC: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let t = 1.0 / (1.0 + 0.327_591_1 * FRAC_1_SQRT_2 * x.abs());
    let tail = 0.5 * t * polynomial(t, ERFC) * exp(-0.5 * x * x);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// The argument of tanh in the usual approximation of [`gelu`].
#[inline(always)]
pub fn gelu_tanh_argument(x: f32) -> f32 {
    FRAC_2_SQRT_PI * FRAC_1_SQRT_2 * (x + 0.044_715 * x * x * x)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(name: &str, fast: fn(f32) -> f32, exact: fn(f64) -> f64, slack: f64) {
        let mut random = fastrand::Rng::with_seed(1);
        let spread =
            (0..20_000).map(|_| (random.f32() - 0.5) * (random.f32() * 20.0 - 12.0).exp2());
        for x in spread.chain([0.0, 88.7, 89.0, f32::MAX, f32::MIN, f32::INFINITY]) {
            let found = f64::from(fast(x));
            let expected = f64::from(exact(x.into()) as f32);
            let close = (found - expected).abs() <= 1e-6 * expected.abs() + slack;
            assert!(found == expected || close, "{name}({x}) is {found}, not {expected}");
        }
        assert!(fast(f32::NAN).is_nan());
    }

    #[test]
    fn functions_are_accurate_to_a_millionth() {
        check("exp", exp, f64::exp, 1e-37);
        check("logistic", logistic, |x| 1.0 / (1.0 + (-x).exp()), 1e-37);
        check("tanh", tanh, f64::tanh, 0.0);
        check("gelu", gelu, |x| 0.5 * x * libm::erfc(-x / 2_f64.sqrt()), 3e-7);
    }
}
