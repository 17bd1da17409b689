//! The codes that weights may take, and the search for their scales.

use crate::model::numeric::{Affine, Codes};
use crate::runtime::kernels::lanes::{fold, larger, smaller};
use crate::runtime::kernels::simd::vectorized;
use crate::runtime::ops::{Granularity, WeightType};

/// The scales that are tried, one in each lane.
const CANDIDATES: usize = 32;
/// The least normal float16.
const LEAST_BLOCK_SCALE: f32 = 1.0 / 16384.0;
/// The greatest number that is both a float16 and a bfloat16.
const MOST_BLOCK_SCALE: f32 = 65280.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub dtype: WeightType,
    pub granularity: Granularity,
    pub codes: Codes,
}

impl Grid {
    pub fn new(dtype: WeightType, granularity: Granularity) -> Self {
        let all = Codes::signed(dtype.bits());
        // The lowest code corrupts some kernels for int8 and for int4 without blocks.
        let is_safe = dtype == WeightType::Int2 || matches!(granularity, Granularity::Block(_));
        Self { dtype, granularity, codes: if is_safe { all } else { all.narrow() } }
    }

    /// The weights of a row of `columns` that share a scale.
    pub fn run(self, columns: usize) -> usize {
        match self.granularity {
            Granularity::Block(size) => size,
            Granularity::Tensor | Granularity::Channel => columns,
        }
    }

    /// The nearest code to `steps`, as a float.
    #[inline(always)]
    pub fn nearest(self, steps: f32) -> f32 {
        smaller(larger(steps, self.codes.min as f32), self.codes.max as f32).round_ties_even()
    }

    /// Rounds `weights` to the nearest multiples of `scale`.
    #[inline(always)]
    pub fn encode(self, weights: &[f32], scale: f32, codes: &mut [i8]) {
        let inverse = 1.0 / scale;
        for (code, weight) in codes.iter_mut().zip(weights) {
            *code = as_code(self.nearest(weight * inverse));
        }
    }

    /// The best scales for rows of weights, each row's no less than its `least`.
    pub fn scales(self, weights: &[f32], emphasis: &[f32], least: &[f32]) -> Vec<f32> {
        let columns = emphasis.len();
        let run = self.run(emphasis.len());
        let mut scales = Vec::with_capacity(weights.len() / run);
        vectorized(
            #[inline(always)]
            || {
                for (row, &least) in weights.chunks(columns).zip(least) {
                    for (weights, emphasis) in row.chunks(run).zip(emphasis.chunks(run)) {
                        scales.push(self.scale(weights, emphasis, least));
                    }
                }
            },
        );
        scales
    }

    /// The best single scale for rows of weights.
    pub fn tensor_scale(self, weights: &[f32], emphasis: &[f32], least: f32) -> f32 {
        vectorized(
            #[inline(always)]
            || self.scale(weights, emphasis, least),
        )
    }

    /// The scale with the least squared error, in which each column counts by its `emphasis`.
    /// `weights` may span several rows. The result is not finite if some weight is not.
    #[inline(always)]
    fn scale(self, weights: &[f32], emphasis: &[f32], least: f32) -> f32 {
        let up = 1.0 / self.codes.max as f32;
        let down = 1.0 / self.codes.min as f32;
        let steps = |x: f32| (x * if x < 0.0 { down } else { up }).abs().to_bits();
        let unclipped = f32::from_bits(fold(weights, 0, steps, u32::max));
        let least = least.max(Affine::LEAST_SCALE);
        let is_block = matches!(self.granularity, Granularity::Block(_));
        if !unclipped.is_finite() {
            return unclipped;
        }
        // The shares of the unclipped scale between which the best one lies.
        let (first, last) = match self.dtype {
            WeightType::Int4 if is_block => (0.82, 1.22),
            WeightType::Int4 => (0.35, 1.0),
            WeightType::Int2 => (0.1, 1.0),
            WeightType::Int8 | WeightType::Fp16 => return unclipped.max(least),
        };
        let mut scales = [0.0; CANDIDATES];
        let mut inverses = [0.0; CANDIDATES];
        for lane in 0..CANDIDATES {
            let factor = first + (last - first) / (CANDIDATES - 1) as f32 * lane as f32;
            let scale = larger(unclipped * factor, least);
            scales[lane] = if is_block { block_scale(scale) } else { scale };
            inverses[lane] = 1.0 / scales[lane];
        }
        let mut errors = [0.0_f32; CANDIDATES];
        for row in weights.chunks(emphasis.len()) {
            for (&weight, &emphasis) in row.iter().zip(emphasis) {
                for lane in 0..CANDIDATES {
                    let steps = weight * inverses[lane];
                    let miss = steps - self.nearest(steps);
                    errors[lane] += emphasis * miss * miss;
                }
            }
        }
        // Positive floats sort as their bits do, which leaves the low ones for the lane.
        let mut best = u32::MAX;
        for lane in 0..CANDIDATES {
            let ratio = scales[lane] * inverses[0];
            let bits = (errors[lane] * ratio * ratio).to_bits();
            best = best.min(bits & !(CANDIDATES as u32 - 1) | lane as u32);
        }
        scales[best as usize % CANDIDATES]
    }
}

/// XNNPACK rounds block scales to bfloat16 and the builtin kernel does not, so use only those that
/// both read alike.
#[inline(always)]
fn block_scale(scale: f32) -> f32 {
    let scale = smaller(larger(scale, LEAST_BLOCK_SCALE), MOST_BLOCK_SCALE);
    f32::from_bits((scale.to_bits() + 0x8000) & 0xffff_0000)
}

/// A small whole float as an integer. Unlike `as`, this vectorizes.
#[inline(always)]
pub fn as_code(whole: f32) -> i8 {
    (whole + 12_582_912.0).to_bits() as i8
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::kernels::lanes::peak;

    fn error(grid: Grid, weights: &[f32], scale: f32) -> f32 {
        weights.iter().map(|w| (w - scale * grid.nearest(w / scale)).powi(2)).sum()
    }

    #[test]
    fn the_search_is_never_worse_than_the_extremes() {
        let mut rng = fastrand::Rng::with_seed(3);
        let grid = Grid::new(WeightType::Int4, Granularity::Channel);
        for _ in 0..100 {
            let weights = Vec::from_iter((0..200).map(|_| (rng.f32() - 0.5).powi(3)));
            let found = grid.scale(&weights, &[1.0; 200], 0.0);
            assert!(
                error(grid, &weights, found)
                    <= 1.0001 * error(grid, &weights, peak(&weights) / 7.0)
            );
        }
    }

    #[test]
    fn block_scales_are_exact_in_both_half_formats() {
        let grid = Grid::new(WeightType::Int4, Granularity::Block(32));
        for magnitude in [0.0, 1e-9, 0.0123, 3.0, 1e9] {
            let scale = grid.scale(&[magnitude; 32], &[1.0; 32], 0.0);
            assert!(scale > 0.0);
            assert_eq!(half::f16::from_f32(scale).to_f32(), scale);
            assert_eq!(half::bf16::from_f32(scale).to_f32(), scale);
        }
    }
}
