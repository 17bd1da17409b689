//! The logistic function and tanh in 16-bit fixed point, as LiteRT's integer LSTM computes them.
//!
//! Results have 15 fraction bits. Values are held in `i32`, so that loops over them vectorize.

use crate::model::numeric::Codes;
use crate::model::numeric::fixed_point::rounding_shift;

/// As near to 1 as 15 fraction bits come.
const ONE: i32 = 32767;

#[inline(always)]
fn times(a: i32, b: i32) -> i32 {
    (a * b + (1 << 14)) >> 15
}

#[inline(always)]
fn saturate(x: i32) -> i32 {
    Codes::INT16.clamp(x)
}

/// `exp(x)` for `x <= 0`, which has `fraction` fraction bits: from 8 to 14.
#[inline(always)]
fn exp(x: i32, fraction: u32) -> i32 {
    const EXP_MINUS_EIGHTH: i32 = 28918;
    const THIRD: i32 = 10923;
    /// `exp(-1/4)`, `exp(-1/2)` and so on.
    const FACTORS: [i32; 7] = [25520, 19875, 12055, 4435, 600, 11, 0];
    // A Taylor series about -1/8 covers the last quarter, and the factors the whole quarters.
    let quarter = 1 << (fraction - 2);
    let part = (x & (quarter - 1)) - quarter;
    let t = (part << (15 - fraction)) + (1 << 12);
    let square = times(t, t);
    let high_terms = times(rounding_shift(times(square, square), 2) + times(square, t), THIRD);
    let series = t + rounding_shift(high_terms + square, 1);
    let mut y = saturate(EXP_MINUS_EIGHTH + times(EXP_MINUS_EIGHTH, series));
    for (bit, factor) in FACTORS.into_iter().enumerate() {
        y = if (part - x) & (quarter << bit) != 0 { times(y, factor) } else { y };
    }
    y = if x < -32 << fraction { 0 } else { y };
    if x == 0 { ONE } else { y }
}

/// `2 / (1 + x)` with 13 fraction bits, for `x` from 0 to 1, by three of Newton's steps.
#[inline(always)]
fn two_over_one_plus(x: i32) -> i32 {
    let half = (x + ONE + 1) >> 1;
    // The best straight line: 48/17 - 32/17 * half.
    let mut y = 23130 + times(half, -15420);
    for _ in 0..3 {
        y += saturate(4 * times(y, (1 << 13) - times(half, y)));
    }
    y
}

/// `x` has 12 fraction bits.
#[inline(always)]
pub fn logistic(x: i32) -> i32 {
    let y = saturate(2 * two_over_one_plus(exp(-x.abs(), 12)));
    let y = if x < 0 { ONE - y } else { y };
    if x == 0 { 1 << 14 } else { y }
}

/// `x` has from 9 to 15 fraction bits.
#[inline(always)]
pub fn tanh(x: i32, fraction: u32) -> i32 {
    let y = saturate(4 * (two_over_one_plus(exp(-x.abs(), fraction - 1)) - (1 << 13)));
    y * x.signum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_input_lands_near_the_real_function() {
        let off = |found: i32, real: f64| (f64::from(found) - real * 32768.0).abs();
        for code in -32768..32768 {
            let real = |fraction: u32| f64::from(code) / f64::from(1 << fraction);
            assert!(off(logistic(code), 1.0 / (1.0 + (-real(12)).exp())) < 8.0, "{code}");
            for fraction in 9..=15 {
                assert!(off(tanh(code, fraction), real(fraction).tanh()) < 16.0, "{code}");
            }
        }
    }
}
