//! Filters from integers to integers, exact to the last bit.
//!
//! Everything is a product of bytes. Wider operands, such as int16 inputs or weights less their
//! zero point, are cut into base-256 digits, with one pass for each pair of digits.

use fearless_simd::Level;
use ndarray::{Array2, ArrayView2};

use super::{Ends, Filter, Geometry, Sink, periodic};
use crate::error::Result;
use crate::kernels::gemm::Bytes;
use crate::kernels::simd::vectorized;
use crate::numeric::Codes;
use crate::numeric::fixed_point::Multiplier;
use crate::schema::TensorType;
use crate::tensor::Pool;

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

/// Turns sums into output codes.
pub struct Requantizer {
    tables: Tables,
    zero_point: i32,
    codes: Codes,
}

/// The parameters of each channel, repeated by [`periodic`].
enum Tables {
    Twice { mantissas: Vec<i32>, exponents: Vec<i32> },
    Wide(Vec<Multiplier>),
    Real(Vec<f64>),
}

impl Requantizer {
    /// `ratios` has one entry, or one for each of the `channels`.
    pub fn new(rule: Rule, ratios: &[f64], channels: usize, zero_point: i32, codes: Codes) -> Self {
        let multipliers = || Vec::from_iter(ratios.iter().map(|&ratio| Multiplier::new(ratio)));
        let tables = match rule {
            Rule::Twice => {
                let multipliers = multipliers();
                Tables::Twice {
                    mantissas: periodic(multipliers.iter().map(|m| m.mantissa), channels),
                    exponents: periodic(multipliers.iter().map(|m| m.exponent), channels),
                }
            }
            Rule::Wide => Tables::Wide(periodic(multipliers().into_iter(), channels)),
            Rule::Real => Tables::Real(periodic(ratios.iter().copied(), channels)),
        };
        Self { tables, zero_point, codes }
    }

    /// `sums` start at the first channel.
    fn apply<S: Copy + Into<i64>, T>(&self, sums: &[S], out: &mut [T], narrow: impl Fn(i32) -> T) {
        let zero_point = self.zero_point;
        let steps = Codes { min: self.codes.min - zero_point, max: self.codes.max - zero_point };
        let code = |step: i32| narrow(steps.clamp(step).wrapping_add(zero_point));
        vectorized(
            #[inline(always)]
            || match &self.tables {
                Tables::Twice { mantissas, exponents } => {
                    let period = mantissas.len();
                    for (out, sums) in out.chunks_mut(period).zip(sums.chunks(period)) {
                        let table = mantissas.iter().zip(exponents);
                        for ((out, &sum), (&m, &e)) in out.iter_mut().zip(sums).zip(table) {
                            *out = code(round_twice(sum.into() as i32, m, e));
                        }
                    }
                }
                Tables::Wide(table) => {
                    for (out, sums) in out.chunks_mut(table.len()).zip(sums.chunks(table.len())) {
                        for ((out, &sum), multiplier) in out.iter_mut().zip(sums).zip(table) {
                            *out = code(multiplier.apply_wide(sum.into()));
                        }
                    }
                }
                Tables::Real(table) => {
                    for (out, sums) in out.chunks_mut(table.len()).zip(sums.chunks(table.len())) {
                        for ((out, &sum), ratio) in out.iter_mut().zip(sums).zip(table) {
                            *out = code(round_real(sum.into() as f64 * ratio));
                        }
                    }
                }
            },
        );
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

pub struct IntegerFilter {
    /// One filter for each digit of the weights, the lowest first.
    digits: Vec<Filter<Bytes>>,
    /// Repeated by [`periodic`]. It is empty if a single pass does all, with the bias in the filter.
    bias: Vec<i64>,
    input: (TensorType, i32),
    output: TensorType,
    requantizer: Requantizer,
}

impl IntegerFilter {
    /// Cuts weights into signed bytes, the lowest first.
    pub fn digits(mut weights: Array2<i32>) -> Vec<Array2<i8>> {
        let mut digits = Vec::new();
        loop {
            digits.push(weights.mapv(|weight| weight as i8));
            weights.mapv_inplace(|weight| (weight + 128) >> 8);
            if weights.fold(0, |any, weight| any | weight) == 0 {
                return digits;
            }
        }
    }

    /// `input` is a type and its zero point. Types are int8, uint8 or int16.
    pub fn new(
        level: Level,
        geometry: &Geometry,
        digits: &[ArrayView2<i8>],
        bias: &[i64],
        input: (TensorType, i32),
        (output, requantizer): (TensorType, Requantizer),
    ) -> Result<Self> {
        let one_pass = digits.len() == 1 && ![input.0, output].contains(&TensorType::INT16);
        let filter = |&digit| {
            let mut ends = Ends::none(geometry.outputs);
            if one_pass {
                ends.bias = bias.iter().map(|&bias| bias as i32).collect();
            }
            Filter::new(level, geometry, digit, ends)
        };
        let digits = digits.iter().map(filter).collect::<Result<_>>()?;
        let bias = if one_pass { Vec::new() } else { periodic(bias.iter().copied(), bias.len()) };
        Ok(Self { digits, bias, input, output, requantizer })
    }

    /// `images` and `out` are the bytes of tensors.
    pub fn run(
        &self,
        geometry: &Geometry,
        images: &[u8],
        out: &mut [u8],
        pool: &mut Pool,
    ) -> Result<()> {
        // A word to spare saves the filter a copy.
        let len = geometry.batch * geometry.input_len();
        let mut plane = pool.tensor(TensorType::UINT8, &[len + 4])?;
        if self.bias.is_empty() {
            let zero = self.input_digit(images, 0, plane.cast_mut());
            let finish = &mut |at: usize, sums: &[i32]| {
                self.requantizer.apply(sums, &mut out[at..at + sums.len()], |code| code as u8);
            };
            self.digits[0].run(geometry, plane.cast(), zero, Sink::Finish(finish), pool)?;
            pool.recycle(plane);
            return Ok(());
        }

        let mut totals =
            pool.tensor(TensorType::INT64, &[geometry.batch, geometry.output_len()])?;
        let sums: &mut [i64] = totals.cast_mut();
        for sums in sums.chunks_mut(self.bias.len()) {
            sums.copy_from_slice(&self.bias[..sums.len()]);
        }
        for place in 0..if self.input.0 == TensorType::INT16 { 2 } else { 1 } {
            let zero = self.input_digit(images, place, plane.cast_mut());
            for (shift, filter) in (8 * place..).step_by(8).zip(&self.digits) {
                let add = &mut |at: usize, part: &[i32]| {
                    let pairs = sums[at..].iter_mut().zip(part);
                    vectorized(
                        #[inline(always)]
                        || {
                            pairs.for_each(|(sum, &x)| {
                                *sum = sum.wrapping_add(i64::from(x) << shift)
                            })
                        },
                    );
                };
                filter.run(geometry, plane.cast(), zero, Sink::Finish(add), pool)?;
            }
        }
        match self.output {
            TensorType::INT16 => {
                self.requantizer.apply(sums, bytemuck::cast_slice_mut(out), |code| code as i16)
            }
            _ => self.requantizer.apply(sums, out, |code| code as u8),
        }
        pool.recycle(totals);
        pool.recycle(plane);
        Ok(())
    }

    /// Writes one byte of each input, counted from the type's lowest code, and returns that byte of
    /// the zero point.
    fn input_digit(&self, images: &[u8], place: u32, plane: &mut [u8]) -> u8 {
        let (dtype, zero_point) = self.input;
        vectorized(
            #[inline(always)]
            || {
                if dtype == TensorType::INT16 {
                    let digit = |code: i16| ((code as u16 ^ 0x8000) >> (8 * place)) as u8;
                    let codes = bytemuck::cast_slice(images);
                    plane.iter_mut().zip(codes).for_each(|(to, &code)| *to = digit(code));
                    return digit(zero_point as i16);
                }
                let flip = if dtype == TensorType::INT8 { 0x80 } else { 0 };
                plane.iter_mut().zip(images).for_each(|(to, code)| *to = code ^ flip);
                zero_point as u8 ^ flip
            },
        )
    }
}
