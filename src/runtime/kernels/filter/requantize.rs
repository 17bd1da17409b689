//! From the sums of an integer layer to its output codes.

use fearless_simd::Level;
use fearless_simd::prelude::*;

use super::periodic;
use crate::model::numeric::Codes;
use crate::model::numeric::fixed_point::Multiplier;
use crate::runtime::kernels::simd::dispatch;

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

/// What output codes are stored in. Each keeps its low bits, so `u8` serves for int8 as well.
pub trait Code: Sized {
    fn narrow(code: i32) -> Self;
    /// `out` is as long as the vector.
    fn store<S: Simd>(codes: S::i32s, out: &mut [Self]);
}

impl Code for u8 {
    #[inline(always)]
    fn narrow(code: i32) -> u8 {
        code as u8
    }

    #[inline(always)]
    fn store<S: Simd>(codes: S::i32s, out: &mut [u8]) {
        let halves = codes.narrow(codes);
        out.copy_from_slice(&halves.narrow(halves).cast_unsigned().as_slice()[..S::i32s::LEN]);
    }
}

impl Code for i16 {
    #[inline(always)]
    fn narrow(code: i32) -> i16 {
        code as i16
    }

    #[inline(always)]
    fn store<S: Simd>(codes: S::i32s, out: &mut [i16]) {
        out.copy_from_slice(&codes.narrow(codes).as_slice()[..S::i32s::LEN]);
    }
}

pub struct Requantizer {
    tables: Tables,
    zero_point: i32,
    codes: Codes,
}

/// The parameters of each channel, repeated by [`periodic`].
enum Tables {
    Twice(Multipliers),
    Wide(Multipliers),
    Real(Vec<f64>),
}

struct Multipliers {
    mantissas: Vec<i32>,
    exponents: Vec<i32>,
}

impl Multipliers {
    fn new(ratios: &[f64], channels: usize) -> Self {
        let all = Vec::from_iter(ratios.iter().map(|&ratio| Multiplier::new(ratio)));
        Self {
            mantissas: periodic(all.iter().map(|multiplier| multiplier.mantissa), channels),
            exponents: periodic(all.iter().map(|multiplier| multiplier.exponent), channels),
        }
    }

    #[inline(always)]
    fn iter_from(&self, first: usize) -> impl Iterator<Item = Multiplier> {
        let pairs = self.mantissas[first..].iter().zip(&self.exponents[first..]);
        pairs.map(|(&mantissa, &exponent)| Multiplier { mantissa, exponent })
    }
}

impl Requantizer {
    /// `ratios` has one entry, or one for each of the `channels`.
    pub fn new(rule: Rule, ratios: &[f64], channels: usize, zero_point: i32, codes: Codes) -> Self {
        let tables = match rule {
            Rule::Twice => Tables::Twice(Multipliers::new(ratios, channels)),
            Rule::Wide => Tables::Wide(Multipliers::new(ratios, channels)),
            Rule::Real => Tables::Real(periodic(ratios.iter().copied(), channels)),
        };
        Self { tables, zero_point, codes }
    }

    /// `sums` start at the first channel.
    pub fn apply<N: Copy + Into<i64>, T: Code>(&self, level: Level, sums: &[N], out: &mut [T]) {
        let period = match &self.tables {
            Tables::Twice(table) | Tables::Wide(table) => table.mantissas.len(),
            Tables::Real(table) => table.len(),
        };
        dispatch!(level, simd => {
            for (sums, out) in sums.chunks(period).zip(out.chunks_mut(period)) {
                self.apply_period(simd, sums, out);
            }
        });
    }

    #[inline(always)]
    fn apply_period<S: Simd, N: Copy + Into<i64>, T: Code>(
        &self,
        simd: S,
        sums: &[N],
        out: &mut [T],
    ) {
        // Local copies cannot alias `out`, so they stay in registers.
        let Self { zero_point, codes: Codes { min, max }, .. } = *self;
        let steps = Codes { min: min - zero_point, max: max - zero_point };
        let code = move |step: i32| T::narrow(steps.clamp(step).wrapping_add(zero_point));
        match &self.tables {
            Tables::Twice(table) => {
                let lanes = S::i32s::LEN;
                let whole = sums.len() - sums.len() % lanes;
                let vectors = sums.chunks_exact(lanes).zip(out.chunks_exact_mut(lanes));
                let multipliers =
                    table.mantissas.chunks_exact(lanes).zip(table.exponents.chunks_exact(lanes));
                for ((sums, out), (mantissas, exponents)) in vectors.zip(multipliers) {
                    let scaled = round_twice::<S>(
                        S::i32s::from_fn(simd, |lane| sums[lane].into() as i32),
                        S::i32s::from_slice(simd, mantissas),
                        S::i32s::from_slice(simd, exponents),
                    );
                    T::store::<S>(scaled.max(steps.min).min(steps.max) + zero_point, out);
                }
                let rest = out[whole..].iter_mut().zip(&sums[whole..]);
                for ((out, &sum), multiplier) in rest.zip(table.iter_from(whole)) {
                    *out = code(multiplier.apply(sum.into() as i32));
                }
            }
            Tables::Wide(table) => {
                for ((out, &sum), multiplier) in out.iter_mut().zip(sums).zip(table.iter_from(0)) {
                    *out = code(multiplier.apply_wide(sum.into()));
                }
            }
            Tables::Real(ratios) => {
                for ((out, &sum), ratio) in out.iter_mut().zip(sums).zip(ratios) {
                    *out = code(round_real(sum.into() as f64 * ratio));
                }
            }
        }
    }
}

/// [`Multiplier::apply`] without the cases that a mantissa from a finite ratio rules out.
#[inline(always)]
fn round_twice<S: Simd>(sums: S::i32s, mantissas: S::i32s, exponents: S::i32s) -> S::i32s {
    let left = exponents.max(0);
    let right = (left - exponents).cast_unsigned();
    // The even lanes and the odd lanes, each multiplied to 64 bits in place.
    let x: S::i64s = (sums << left).bitcast();
    let m: S::i64s = mantissas.bitcast();
    let even = ((x << 32) >> 32) * ((m << 32) >> 32) + (1 << 30);
    let odd = (x >> 32) * (m >> 32) + (1 << 30);
    let even = even.cast_unsigned() >> 31 & u64::from(u32::MAX);
    let high: S::i32s = (even | odd.cast_unsigned() << 1 & !u64::from(u32::MAX)).bitcast();

    let half = S::u32s::splat(sums.token(), 1) << right >> 1;
    let size = ((high.unsigned_abs() + half) >> right).cast_signed();
    high.simd_lt(0).select(-size, size)
}

/// `x.round() as i32` within the range of any output, in a form that vectorizes.
#[inline(always)]
fn round_real(x: f64) -> i32 {
    const LOW_BITS_ARE_UNITS: f64 = (3_u64 << 51) as f64;
    (x.round().clamp(-1e9, 1e9) + LOW_BITS_ARE_UNITS).to_bits() as i32
}
