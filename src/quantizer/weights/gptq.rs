//! Rounds a layer's weights so that their errors cancel in its output (GPTQ).
//!
//! With `H = L Lᵀ` the second moments of the inputs, a row's output error is `|(w - q) L|²`. Columns
//! are rounded from the last to the first, each after taking on the errors made so far, which
//! leaves in every term only that column's own rounding. One factor also serves the refit, and no
//! inverse is needed.

use ndarray::{Array2, ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use super::Grid;
use super::grid::as_code;
use crate::runtime::kernels::linalg::{cholesky, multiply_add, solve_rows};
use crate::runtime::kernels::simd::vectorized;

/// The rows that one task rounds, side by side in the lanes.
const BAND: usize = 192;
/// The columns that plain loops handle.
const SMALL: usize = 32;

pub struct Hessian {
    /// The columns by rising second moment: those that matter most are rounded first.
    order: Vec<usize>,
    factor: Array2<f32>,
    damping: Vec<f32>,
    /// The damped diagonal, relative to its mean.
    pub emphasis: Vec<f32>,
}

impl Hessian {
    /// Factors the lower triangle of `moments` with `damping` added to its diagonal. None if the
    /// moments are not finite.
    pub fn new(moments: ArrayView2<f32>, mut damping: Vec<f32>) -> Option<Self> {
        let len = moments.nrows();
        let mut order = Vec::from_iter(0..len);
        order.sort_by(|&a, &b| moments[[a, a]].total_cmp(&moments[[b, b]]));
        // Rounding errors can leave nearly singular moments indefinite.
        for _ in 0..3 {
            let mut factor = Array2::zeros((len, len));
            for (i, &a) in order.iter().enumerate() {
                let entries = order[..=i].iter().map(|&b| moments[[a.max(b), a.min(b)]]);
                factor.row_mut(i).iter_mut().zip(entries).for_each(|(to, entry)| *to = entry);
                factor[[i, i]] += damping[a];
            }
            if cholesky(factor.view_mut()) {
                let diagonal = || moments.diag().into_iter().zip(&damping).map(|(h, d)| h + d);
                let mean = diagonal().sum::<f32>() / len as f32;
                let emphasis = diagonal().map(|h| h / mean).collect();
                return Some(Self { order, factor, damping, emphasis });
            }
            damping.iter_mut().for_each(|d| *d *= 10.0);
        }
        None
    }

    /// Moves `weights` by the share `step` towards the least-squares fit whose products of outputs and inputs are
    /// `cross`. The damping pulls it towards the old weights, not towards zero.
    pub fn refit(&self, mut weights: ArrayViewMut2<f32>, cross: ArrayView2<f32>, step: f32) {
        let mut sorted = Array2::from_shape_fn(weights.dim(), |(row, at)| {
            let column = self.order[at];
            cross[[row, column]] + weights[[row, column]] * self.damping[column]
        });
        solve_rows(self.factor.view(), sorted.view_mut());
        for (mut row, sorted) in weights.rows_mut().into_iter().zip(sorted.rows()) {
            self.order
                .iter()
                .zip(sorted)
                .for_each(|(&column, &weight)| row[column] += step * (weight - row[column]));
        }
    }

    /// The codes for `weights` with the given scales, and the output error of each row.
    pub fn round(
        &self,
        weights: ArrayView2<f32>,
        scales: ArrayView2<f32>,
        grid: Grid,
    ) -> (Vec<i8>, Vec<f32>) {
        let columns = weights.ncols();
        let mut codes = vec![0; weights.len()];
        let mut losses = vec![0.0; weights.nrows()];
        let round_band = |(band, (codes, losses)): (usize, (&mut [i8], &mut [f32]))| {
            let rows = s![band * BAND..band * BAND + losses.len(), ..];
            let weights = weights.slice(rows);
            let mut band = Band {
                hessian: self,
                grid,
                run: grid.run(columns),
                weights: Array2::from_shape_fn((columns, losses.len()), |(at, row)| {
                    weights[[row, self.order[at]]]
                }),
                scales: scales.slice(rows).t().as_standard_layout().into_owned(),
                carried: Array2::zeros((columns, losses.len())),
                losses,
            };
            band.round(0, columns);
            for (row, codes) in codes.chunks_mut(columns).enumerate() {
                let sorted = self.order.iter().zip(band.weights.column(row));
                sorted.for_each(|(&column, &code)| codes[column] = as_code(code));
            }
        };
        let bands = codes.par_chunks_mut(BAND * columns).zip(losses.par_chunks_mut(BAND));
        bands.enumerate().for_each(round_band);
        (codes, losses)
    }
}

/// Some rows being rounded. Its arrays have one row for each sorted column of the weights.
struct Band<'a> {
    hessian: &'a Hessian,
    grid: Grid,
    run: usize,
    /// A column's weights, and once it is rounded its codes.
    weights: Array2<f32>,
    scales: Array2<f32>,
    /// The errors that a column has taken on, and once it is rounded its own.
    carried: Array2<f32>,
    losses: &'a mut [f32],
}

impl Band<'_> {
    fn round(&mut self, start: usize, end: usize) {
        if end - start <= SMALL {
            return vectorized(
                #[inline(always)]
                || {
                    for column in (start..end).rev() {
                        self.round_column(start, column);
                    }
                },
            );
        }
        let middle = start + ((end - start) / 2).next_multiple_of(SMALL);
        self.round(middle, end);
        let (waiting, done) =
            self.carried.slice_mut(s![start..end, ..]).split_at(Axis(0), middle - start);
        multiply_add(
            waiting,
            1.0,
            self.hessian.factor.slice(s![middle..end, start..middle]).t(),
            done.view(),
        );
        self.round(start, middle);
    }

    #[inline(always)]
    fn round_column(&mut self, start: usize, at: usize) {
        let factor = &self.hessian.factor;
        let width = self.losses.len();
        let grid = self.grid;
        let (Some(carried), Some(weights), Some(scales)) =
            (self.carried.as_slice_mut(), self.weights.as_slice_mut(), self.scales.as_slice())
        else {
            unreachable!("the arrays are in standard layout");
        };
        let (waiting, errors) =
            carried[start * width..(at + 1) * width].split_at_mut((at - start) * width);
        let weights = &mut weights[at * width..][..width];
        let scales = &scales[self.hessian.order[at] / self.run * width..][..width];
        let pivot = factor[[at, at]];
        let losses = &mut self.losses[..width];
        let errors = &mut errors[..width];
        for lane in 0..width {
            let wanted = weights[lane] + errors[lane] / pivot;
            let code = grid.nearest(wanted / scales[lane]);
            let miss = (wanted - code * scales[lane]) * pivot;
            losses[lane] += miss * miss;
            errors[lane] = weights[lane] - code * scales[lane];
            weights[lane] = code;
        }
        for (offset, waiting) in waiting.chunks_exact_mut(width).enumerate() {
            let share = factor[[at, start + offset]];
            waiting.iter_mut().zip(&*errors).for_each(|(sum, error)| *sum += share * error);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::ops::{Granularity, WeightType};

    /// Correlated inputs and some weights.
    fn problem(rows: usize, columns: usize) -> (Array2<f32>, Array2<f32>) {
        let mut rng = fastrand::Rng::with_seed(4);
        let mut random = |shape| Array2::from_shape_simple_fn(shape, || rng.f32() - 0.5);
        let inputs = random((400, 12)).dot(&random((12, columns))) + random((400, columns)) * 0.2;
        (inputs.t().dot(&inputs) / 400.0, random((rows, columns)))
    }

    #[test]
    fn beats_nearest_rounding_and_knows_its_loss() {
        let (moments, weights) = problem(200, 90);
        let grid = Grid::new(WeightType::Int4, Granularity::Channel);
        let scale = 0.09;
        let hessian = Hessian::new(moments.view(), vec![1e-5; 90]).unwrap();
        let (codes, losses) =
            hessian.round(weights.view(), Array2::from_elem((200, 1), scale).view(), grid);
        let loss = |rounded: Array2<f32>| {
            let errors = &weights - &rounded;
            (errors.dot(&moments) * errors).sum()
        };
        let fitted = loss(
            Array2::from_shape_vec((200, 90), codes).unwrap().mapv(|code| f32::from(code) * scale),
        );
        assert!(fitted < loss(weights.mapv(|w| grid.nearest(w / scale) * scale)) / 3.0);
        assert!((losses.iter().sum::<f32>() / fitted - 1.0).abs() < 0.02);
    }

    #[test]
    fn the_refit_finds_the_weights_behind_the_outputs() {
        let (moments, truth) = problem(5, 70);
        let mut weights = Array2::zeros((5, 70));
        Hessian::new(moments.view(), vec![1e-7; 70]).unwrap().refit(
            weights.view_mut(),
            truth.dot(&moments).view(),
            1.0,
        );
        assert!((weights - truth).iter().all(|miss| miss.abs() < 0.01));
    }
}
