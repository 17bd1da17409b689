//! One pass over a tensor that is still in cache.
//!
//! A tensor is read as rows of channels. Besides sums, the pass keeps each channel's extremes in
//! every block of rows. Those describe the tails, where ranges are decided, at a small part of the
//! cost of a histogram, and unlike a subsample they miss no outlier.

use serde::{Deserialize, Serialize};

use crate::model::numeric::masks::{FILL, is_fill};
use crate::runtime::kernels::lanes::{larger, smaller};
use crate::runtime::kernels::simd::vectorized;

/// A longer last axis is not one of channels.
const MOST_CHANNELS: usize = 8192;
const LEAST_BLOCK_ROWS: usize = 64;
/// The blocks of one large tensor.
const BLOCKS: usize = 16;
/// The blocks that one sample may keep of a tensor in a loop.
const MOST_BLOCKS: usize = 256;
const LANES: usize = 16;

/// What one sample showed of one value.
#[derive(Default)]
pub struct Scan {
    pub channels: usize,
    pub rows: usize,
    /// One for each channel.
    pub totals: Columns,
    /// One for each channel of each block.
    pub minima: Vec<f32>,
    pub maxima: Vec<f32>,
    /// Whether some elements were infinite, or as good as, and were read as zero.
    pub unbounded: bool,
    pub softmax_bounds: Option<SoftmaxBounds>,
}

/// Where the rows of a softmax's input are decided. Far outside, scores can be clipped.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SoftmaxBounds {
    /// The least of the rows' best scores.
    pub weakest_winner: f32,
    /// The greatest of their second-best scores.
    pub strongest_loser: f32,
}

impl SoftmaxBounds {
    pub fn merge(into: &mut Option<Self>, other: Option<Self>) {
        *into = [*into, other].into_iter().flatten().reduce(|a, b| Self {
            weakest_winner: a.weakest_winner.min(b.weakest_winner),
            strongest_loser: a.strongest_loser.max(b.strongest_loser),
        });
    }
}

/// A figure of each kind for each column.
#[derive(Default)]
pub struct Columns {
    pub min: Vec<f32>,
    pub max: Vec<f32>,
    pub sum: Vec<f32>,
    pub squares: Vec<f32>,
    pub nonzero: Vec<f32>,
}

impl Scan {
    pub fn add_scores(&mut self, shape: &[usize], scores: &[f32]) {
        for row in scores.chunks(shape.last().map_or(1, |&width| width.max(1))) {
            let podium = |(best, second), &x| (larger(best, x), larger(second, smaller(best, x)));
            let (best, second) = row.iter().fold((-FILL, -FILL), podium);
            let [weakest_winner, strongest_loser] = [best, second].map(|x| x.min(FILL));
            SoftmaxBounds::merge(
                &mut self.softmax_bounds,
                Some(SoftmaxBounds { weakest_winner, strongest_loser }),
            );
        }
    }

    pub fn add(&mut self, shape: &[usize], values: &[f32]) {
        let channels = shape.last().copied().filter(|&len| len <= MOST_CHANNELS).unwrap_or(1);
        if values.is_empty() {
            return;
        } else if self.rows == 0 {
            self.channels = channels;
            self.totals = Columns::empty(channels);
        } else if self.channels != channels {
            self.rows *= self.channels;
            self.channels = 1;
            self.totals = self.totals.folded(1);
        }
        let rows = values.len() / self.channels;
        let block_rows = rows.div_ceil((rows / LEAST_BLOCK_ROWS).clamp(1, BLOCKS));
        self.rows += rows;
        let mut columns = Columns::default();
        for block in values.chunks(block_rows.next_multiple_of(LANES) * self.channels) {
            columns.measure(block, self.channels);
            if !columns.is_bounded() {
                let bounded = |&x: &f32| if is_fill(x) { 0.0 } else { x };
                columns.measure(&Vec::from_iter(block.iter().map(bounded)), self.channels);
                self.unbounded = true;
            }
            self.totals.merge(&columns);
            if self.maxima.len() < MOST_BLOCKS * self.channels {
                self.minima.extend(&columns.min);
                self.maxima.extend(&columns.max);
            }
        }
    }
}

impl Columns {
    fn empty(width: usize) -> Self {
        let mut columns = Self::default();
        columns.reset(width);
        columns
    }

    fn reset(&mut self, width: usize) {
        let starts = [f32::INFINITY, f32::NEG_INFINITY, 0.0, 0.0, 0.0];
        let Self { min, max, sum, squares, nonzero } = self;
        for (figures, start) in [min, max, sum, squares, nonzero].into_iter().zip(starts) {
            figures.clear();
            figures.resize(width, start);
        }
    }

    fn measure(&mut self, block: &[f32], width: usize) {
        if width >= LANES {
            self.reset(width);
            return vectorized(
                #[inline(always)]
                || self.measure_wide(block),
            );
        }
        // Several narrow rows side by side fill the lanes.
        let (whole, rest) = block.split_at(block.len() - block.len() % (width * LANES));
        self.reset(width);
        if !whole.is_empty() {
            self.measure(whole, width * LANES);
            *self = self.folded(width);
        }
        for (column, &x) in (0..width).cycle().zip(rest) {
            self.include(column, [x, x, x, x * x, f32::from(x != 0.0)]);
        }
    }

    #[inline(always)]
    fn measure_wide(&mut self, block: &[f32]) {
        let width = self.min.len();
        // The last tile may overlap the one before it, and then writes the same figures again.
        for start in (0..width).step_by(LANES).map(|start| start.min(width - LANES)) {
            let mut min = [f32::INFINITY; LANES];
            let mut max = [f32::NEG_INFINITY; LANES];
            let [mut sum, mut squares, mut nonzero] = [[0.0; LANES]; 3];
            for row in block.chunks_exact(width) {
                let row = &row[start..start + LANES];
                for lane in 0..LANES {
                    let x = row[lane];
                    min[lane] = smaller(min[lane], x);
                    max[lane] = larger(max[lane], x);
                    sum[lane] += x;
                    squares[lane] += x * x;
                    nonzero[lane] += if x != 0.0 { 1.0 } else { 0.0 };
                }
            }
            self.min[start..start + LANES].copy_from_slice(&min);
            self.max[start..start + LANES].copy_from_slice(&max);
            self.sum[start..start + LANES].copy_from_slice(&sum);
            self.squares[start..start + LANES].copy_from_slice(&squares);
            self.nonzero[start..start + LANES].copy_from_slice(&nonzero);
        }
    }

    fn is_bounded(&self) -> bool {
        vectorized(
            #[inline(always)]
            || self.squares.iter().fold(true, |all, &sum| all & (sum < FILL * FILL)),
        )
    }

    fn include(&mut self, column: usize, [min, max, sum, squares, nonzero]: [f32; 5]) {
        self.min[column] = smaller(self.min[column], min);
        self.max[column] = larger(self.max[column], max);
        self.sum[column] += sum;
        self.squares[column] += squares;
        self.nonzero[column] += nonzero;
    }

    fn merge(&mut self, other: &Self) {
        use crate::runtime::kernels::lanes::update_with;
        update_with(&mut self.min, &other.min, smaller);
        update_with(&mut self.max, &other.max, larger);
        update_with(&mut self.sum, &other.sum, |a, b| a + b);
        update_with(&mut self.squares, &other.squares, |a, b| a + b);
        update_with(&mut self.nonzero, &other.nonzero, |a, b| a + b);
    }

    /// The figures of columns that lie `width` apart, combined.
    fn folded(&self, width: usize) -> Self {
        let mut folded = Self::empty(width);
        for (at, column) in (0..self.min.len()).zip((0..width).cycle()) {
            let Self { min, max, sum, squares, nonzero } = self;
            folded.include(column, [min[at], max[at], sum[at], squares[at], nonzero[at]]);
        }
        folded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_plain_loops() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..60 {
            let rows = rng.usize(1..400);
            let channels = rng.usize(1..50);
            let values = Vec::from_iter((0..rows * channels).map(|_| rng.i32(-5..6) as f32));
            let mut scan = Scan::default();
            scan.add(&[rows, channels], &values);
            for channel in 0..channels {
                let column = || values[channel..].iter().step_by(channels).copied();
                assert_eq!(scan.totals.max[channel], column().fold(f32::MIN, f32::max));
                assert_eq!(scan.totals.min[channel], column().fold(f32::MAX, f32::min));
                assert_eq!(scan.totals.sum[channel], column().sum::<f32>());
                assert_eq!(scan.totals.squares[channel], column().map(|x| x * x).sum::<f32>());
                let nonzero = column().filter(|&x| x != 0.0).count();
                assert_eq!(scan.totals.nonzero[channel], nonzero as f32);
            }
        }
    }

    #[test]
    fn fill_values_set_no_range() {
        let mut scan = Scan::default();
        scan.add(&[4, 1], &[f32::NEG_INFINITY, 2.0, f32::MIN, -1.0]);
        assert!(scan.unbounded);
        assert_eq!((scan.totals.min[0], scan.totals.max[0]), (-1.0, 2.0));
    }
}
