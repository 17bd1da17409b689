//! From the sums of an integer layer to its output codes.

use super::periodic;
use crate::kernels::simd::vectorized;
use crate::numeric::Codes;
use crate::numeric::fixed_point::Multiplier;

/// How a sum is scaled and rounded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// As [`Multiplier::apply`].
    Twice,
    /// As [`Multiplier::apply_wide`].
    Wide,
    /// In double precision, with ties away from zero.
    Real,
}

pub struct Requantizer {
    tables: Tables,
    zero_point: i32,
    codes: Codes,
}

/// The parameters of each channel, repeated by [`periodic`].
enum Tables {
    Twice { mantissas: Vec<i32>, exponents: Vec<i32> },
    Wide { mantissas: Vec<i32>, exponents: Vec<i32> },
    Real(Vec<f64>),
}

impl Requantizer {
    /// `ratios` has one entry, or one for each of the `channels`.
    pub fn new(rule: Rule, ratios: &[f64], channels: usize, zero_point: i32, codes: Codes) -> Self {
        let multipliers = Vec::from_iter(ratios.iter().map(|&ratio| Multiplier::new(ratio)));
        let mantissas = || periodic(multipliers.iter().map(|m| m.mantissa), channels);
        let exponents = || periodic(multipliers.iter().map(|m| m.exponent), channels);
        let tables = match rule {
            Rule::Twice => Tables::Twice { mantissas: mantissas(), exponents: exponents() },
            Rule::Wide => Tables::Wide { mantissas: mantissas(), exponents: exponents() },
            Rule::Real => Tables::Real(periodic(ratios.iter().copied(), channels)),
        };
        Self { tables, zero_point, codes }
    }

    /// `sums` start at the first channel.
    pub fn apply<S: Copy + Into<i64>, T>(
        &self,
        sums: &[S],
        out: &mut [T],
        narrow: impl Fn(i32) -> T + Copy,
    ) {
        vectorized(
            #[inline(always)]
            move || {
                // Local copies cannot alias `out`, so they stay in registers.
                let Self { zero_point, codes: Codes { min, max }, .. } = *self;
                let steps = Codes { min: min - zero_point, max: max - zero_point };
                let code = move |step: i32| narrow(steps.clamp(step).wrapping_add(zero_point));
                match &self.tables {
                    Tables::Twice { mantissas, exponents } => {
                        by_channel(
                            sums,
                            out,
                            (mantissas, exponents),
                            #[inline(always)]
                            move |sum, m, e| code(round_twice(sum.into() as i32, m, e)),
                        );
                    }
                    Tables::Wide { mantissas, exponents } => {
                        by_channel(
                            sums,
                            out,
                            (mantissas, exponents),
                            #[inline(always)]
                            move |sum, mantissa, exponent| {
                                code(Multiplier { mantissa, exponent }.apply_wide(sum.into()))
                            },
                        );
                    }
                    Tables::Real(ratios) => {
                        by_channel(
                            sums,
                            out,
                            (ratios, ratios),
                            #[inline(always)]
                            move |sum, ratio, _| code(round_real(sum.into() as f64 * ratio)),
                        );
                    }
                }
            },
        );
    }
}

/// Writes `f` of each sum and of its entries in two tables that repeat.
#[inline(always)]
fn by_channel<S: Copy, P: Copy, T>(
    sums: &[S],
    out: &mut [T],
    (firsts, seconds): (&[P], &[P]),
    f: impl Fn(S, P, P) -> T,
) {
    for (out, sums) in out.chunks_mut(firsts.len()).zip(sums.chunks(firsts.len())) {
        for at in 0..out.len().min(sums.len()).min(firsts.len()).min(seconds.len()) {
            out[at] = f(sums[at], firsts[at], seconds[at]);
        }
    }
}

/// [`Multiplier::apply`] without the cases that a mantissa from a finite ratio rules out.
#[inline(always)]
fn round_twice(sum: i32, mantissa: i32, exponent: i32) -> i32 {
    let (left, right) = (exponent.max(0) as u32, exponent.wrapping_neg().max(0) as u32);
    let product = i64::from(sum.wrapping_shl(left)).wrapping_mul(mantissa.into());
    let high = (product.wrapping_add(1 << 30) >> 31) as i32;
    let half = 1_u32.wrapping_shl(right) >> 1;
    let size = high.unsigned_abs().wrapping_add(half).wrapping_shr(right) as i32;
    if high < 0 { size.wrapping_neg() } else { size }
}

/// `x.round() as i32` within the range of any output, in a form that vectorizes.
#[inline(always)]
fn round_real(x: f64) -> i32 {
    const LOW_BITS_ARE_UNITS: f64 = (3_u64 << 51) as f64;
    (x.round().clamp(-1e9, 1e9) + LOW_BITS_ARE_UNITS).to_bits() as i32
}
