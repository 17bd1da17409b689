//! Softmax and its logarithm over rows, in float and in the runtimes' fixed point.

use super::broadcast::BLOCK;
use super::elementary::exp;
use super::fixed_math::{Rescale, exp_of_negative, logarithm, long_rounding_shift, reciprocal};
use super::lanes::{self, fold, larger};
use super::simd::vectorized;
use super::tables::{Interpolated, Precision};
use crate::model::numeric::Codes;
use crate::model::numeric::fixed_point::{Multiplier, doubling_high_mul, rounding_shift};

/// `width` must be positive.
pub fn softmax(values: &mut [f32], width: usize, beta: f32) {
    vectorized(
        #[inline(always)]
        move || {
            // The exponentials of several rows make one long loop, however short the rows are.
            for rows in values.chunks_mut((BLOCK / width).max(1) * width) {
                for row in rows.chunks_exact_mut(width) {
                    let peak = fold(row, f32::MIN, |x| x, larger);
                    row.iter_mut().for_each(|x| *x -= peak);
                }
                for x in rows.iter_mut() {
                    *x = exp(*x * beta);
                }
                for row in rows.chunks_exact_mut(width) {
                    let share = 1.0 / fold(row, 0.0, |x| x, |a, b| a + b);
                    row.iter_mut().for_each(|x| *x *= share);
                }
            }
        },
    );
}

/// `width` must be positive.
pub fn log_softmax(values: &mut [f32], width: usize) {
    vectorized(
        #[inline(always)]
        move || {
            for row in values.chunks_exact_mut(width) {
                let peak = fold(row, f32::MIN, |x| x, larger);
                row.iter_mut().for_each(|x| *x -= peak);
                let log_sum = libm::logf(fold(row, 0.0, exp, |a, b| a + b));
                row.iter_mut().for_each(|x| *x -= log_sum);
            }
        },
    );
}

/// Softmax of 8-bit codes, which lie at most 255 steps below the largest of their row.
pub struct Softmax8 {
    /// For each such distance, the logit in Q5.26, or `i32::MIN` where it is out of range.
    logits: [i32; 256],
    /// The exponentials of `logits`, in Q0.31.
    exponentials: [i32; 256],
}

impl Softmax8 {
    /// `step` is the input scale times beta.
    pub fn new(step: f64) -> Self {
        let multiplier = Multiplier::new((step * f64::from(1 << 26)).min(i32::MAX.into()));
        let radius = (31 << 26) >> multiplier.exponent.max(0);
        let logits = std::array::from_fn(|distance| match distance as i32 {
            distance if distance <= radius => multiplier.apply(-distance),
            _ => i32::MIN,
        });
        Self { logits, exponentials: logits.map(exp_of_negative) }
    }

    /// Turns codes into `table[distance]`, and returns the sum of exponentials in Q.19.
    #[inline(always)]
    fn look_up(&self, row: &mut [i32], table: &[i32; 256]) -> u64 {
        let peak = fold(row, i32::MIN, |x| x, i32::max);
        let mut sum = 0;
        for x in row {
            let distance = usize::from(peak.wrapping_sub(*x) as u8);
            sum += (self.exponentials[distance] as u64 + (1 << 11)) >> 12;
            *x = table[distance];
        }
        sum
    }

    /// Turns codes into probabilities that span `output`.
    pub fn probabilities(&self, values: &mut [i32], width: usize, output: Codes) {
        let output_bits = (output.max - output.min + 1).ilog2() as i32;
        vectorized(
            #[inline(always)]
            move || {
                for row in values.chunks_exact_mut(width) {
                    let sum = self.look_up(row, &self.exponentials).max(1 << 19);
                    let share = reciprocal(sum);
                    let shift = sum.ilog2() as i32 + 12 - output_bits;
                    for x in row {
                        let steps = long_rounding_shift(doubling_high_mul(share, *x), shift);
                        *x = output.clamp(steps.wrapping_add(output.min));
                    }
                }
            },
        );
    }

    /// Turns codes into log-probabilities, in steps of 1/16 down from the top of `output`.
    pub fn log_probabilities(&self, values: &mut [i32], width: usize, output: Codes) {
        for row in values.chunks_exact_mut(width) {
            let log_sum = logarithm(self.look_up(row, &self.logits));
            for x in row {
                *x = output.clamp(rounding_shift(x.saturating_sub(log_sum), 22) + output.max);
            }
        }
    }
}

/// Softmax from int16 codes to Q0.15.
pub struct Softmax16 {
    to_exponent: Rescale,
    /// exp(x) over [-10, 0].
    exponential: Interpolated,
    /// 1 / (1 + x) over [0, 1].
    inverse: Interpolated,
}

impl Softmax16 {
    /// `step` is the input scale times beta.
    pub fn new(step: f64, precision: Precision) -> Self {
        let exponent_scale = 10.0 / 65535.0;
        let scale = 2.0 / 65535.0;
        let inverse = |x: f64| match precision {
            Precision::Single => f64::from(1.0 / (1.0 + x as f32)),
            Precision::Double => 1.0 / (1.0 + x),
        };
        Self {
            to_exponent: Rescale::new(Multiplier::new(step / exponent_scale), 32767, Codes::INT16),
            exponential: Interpolated::new(precision, (exponent_scale, 32767), scale, &libm::exp),
            inverse: Interpolated::new(precision, (1.0 / 65535.0, -32768), scale, &inverse),
        }
    }

    pub fn probabilities(&self, values: &mut [i32], width: usize) {
        for row in values.chunks_exact_mut(width) {
            let peak = fold(row, i32::MIN, |x| x, i32::max);
            let to_exponent = self.to_exponent;
            lanes::update(row, move |x| to_exponent.apply(x.wrapping_sub(peak)));
            let mut sum = 0;
            for x in row.iter_mut() {
                *x = self.exponential.at(*x);
                sum += i64::from(*x);
            }
            let top_bit = sum.max(2).ilog2();
            let mantissa = (((sum << 17) >> top_bit) + 1) >> 1;
            let share = i64::from(self.inverse.at(mantissa as i32 - 98304));
            let half = 1 << (top_bit - 1);
            lanes::update(row, move |x| {
                ((i64::from(x) * share + half) >> top_bit).min(32767) as i32
            });
        }
    }
}
