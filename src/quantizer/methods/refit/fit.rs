//! Fits one layer to the moments of what it really reads.

use ndarray::{Array1, Array2, ArrayView2, ArrayViewMut2, Axis};
use rayon::prelude::*;

use super::sums::{GroupMoments, Sums};
use crate::model::tensor::Store;
use crate::quantizer::weights::{Grid, Hessian, PlannedLayer, Rounded};
use crate::runtime::ops::{Compute, Granularity, WeightType};
use crate::support::error::Result;

/// What GPTQ tries of the scales that suit nearest rounding, as it spreads weights outwards.
const SCALE_FACTORS: [f32; 3] = [1.1, 0.9, 1.2];

/// The share of the way to the least-squares fit that weights move. The full fit gives up signal to
/// suppress noise that later layers would have averaged away.
const REFIT_STEP: f32 = 0.5;

/// The factored moments of each group of a layer.
pub struct Equations(Vec<(Hessian, GroupMoments)>);

impl Equations {
    /// None if the sums are not finite.
    pub fn new(layer: &PlannedLayer, sums: Sums, centred: bool) -> Option<Self> {
        // The fewer the rows for each column, the less the products of different columns are trusted.
        let scarcity = 0.5 * layer.view.columns() as f32 / sums.count as f32;
        let is_sub_byte = layer.grid.dtype < WeightType::Int8;
        // Rare tokens meet directions that calibration did not, and large errors must not hide there.
        let general = if is_sub_byte && layer.compute == Compute::Dynamic { 0.05 } else { 0.01 };
        let step = layer.ends.map_or(0.0, |[input, _]| input.scale);
        let factor = |mut moments: GroupMoments| {
            let inputs = std::mem::take(&mut moments.inputs);
            let least = general * inputs.diag().mean()?.max(0.0) + 1e-3 * step * step + 1e-20;
            let damping = inputs.diag().iter().map(|h| scarcity * h.max(0.0) + least).collect();
            Some((Hessian::new(inputs.view(), damping)?, moments))
        };
        sums.into_moments(centred).into_par_iter().map(factor).collect::<Option<_>>().map(Self)
    }

    /// The layer's weights and bias; none if no sound ones were found.
    pub fn solve(
        &self,
        layer: &PlannedLayer,
        store: &Store,
    ) -> Result<Option<(Rounded, Vec<f32>)>> {
        let view = &layer.view;
        let grid = layer.grid;
        let tensor = layer.source().tensor()?;
        let mut weights = view.matrix(&tensor)?;
        let rows = view.rows / view.groups;
        let mut bias = Array1::from(view.bias_values(layer.graph)?);
        for (group, (hessian, moments)) in self.0.iter().enumerate() {
            let own = ndarray::Slice::from(group * rows..(group + 1) * rows);
            // Until the weights are rounded, the bias holds the mean output.
            let mut bias = bias.slice_axis_mut(Axis(0), own);
            if moments.cross.is_empty() {
                bias += &weights.slice_axis(Axis(0), own).dot(&moments.input_means);
            } else {
                hessian.refit(
                    weights.slice_axis_mut(Axis(0), own),
                    moments.cross.view(),
                    REFIT_STEP,
                );
                bias.assign(&moments.output_means);
            }
        }
        let mut scales = self.scales(layer, weights.view(), &bias)?;
        let per_row = scales.len() / view.rows;
        let codes: Vec<Vec<i8>> =
            (self.0.par_iter().enumerate().zip(scales.par_chunks_mut(rows * per_row)))
                .map(|((group, (hessian, _)), scales)| {
                    let weights = weights.slice(ndarray::s![group * rows..(group + 1) * rows, ..]);
                    let scales = ArrayViewMut2::from_shape((rows, per_row), scales)
                        .expect("each row has as many scales");
                    round(hessian, weights, scales, grid)
                })
                .collect();
        let codes = codes.concat();
        let run = grid.run(view.columns());
        let rounded = codes.chunks(view.columns()).zip(scales.chunks(per_row));
        for (row, (codes, scales)) in rounded.enumerate().filter(|_| layer.takes_bias()) {
            let means = self.0[row / rows].1.input_means.as_slice().expect("standard layout");
            for ((codes, means), scale) in codes.chunks(run).zip(means.chunks(run)).zip(scales) {
                bias[row] -= scale
                    * codes
                        .iter()
                        .zip(means)
                        .map(|(&code, mean)| f32::from(code) * mean)
                        .sum::<f32>();
            }
        }
        let bias = bias.to_vec();
        if !bias.iter().all(|b| b.is_finite()) || !layer.accepts(&scales, &bias) {
            return Ok(None);
        }
        let packed = layer.pack(codes);
        Ok(Some((Rounded::new(store.keep(packed.len(), [packed])?, scales, grid, store)?, bias)))
    }

    /// The scales that suit nearest rounding, with one or more for every row.
    fn scales(
        &self,
        layer: &PlannedLayer,
        weights: ArrayView2<f32>,
        means: &Array1<f32>,
    ) -> Result<Vec<f32>> {
        const BAND: usize = 64;
        let view = &layer.view;
        let grid = layer.grid;
        let weights = weights.as_slice().expect("standard layout");
        // The new bias lies near the old one, or near the mean output if the weights are tiny.
        let bias = view.bias_values(layer.graph)?;
        let least = layer.least_scales(&Vec::from_iter(
            bias.iter().zip(means).map(|(b, mean)| b.abs().max(mean.abs())),
        ));
        if grid.granularity == Granularity::Tensor {
            let least = least.iter().copied().fold(0.0, f32::max);
            return Ok(vec![grid.tensor_scale(weights, &self.0[0].0.emphasis, least); view.rows]);
        }
        let rows = view.rows / view.groups;
        let groups = self
            .0
            .par_iter()
            .zip(weights.par_chunks(rows * view.columns()).zip(least.par_chunks(rows)));
        let bands = groups.flat_map(|((hessian, _), (weights, least))| {
            let bands = weights.par_chunks(BAND * view.columns()).zip(least.par_chunks(BAND));
            bands.map(|(weights, least)| grid.scales(weights, &hessian.emphasis, least))
        });
        Ok(bands.collect::<Vec<_>>().concat())
    }
}

/// Rounds by GPTQ. With few bits, each row keeps the best of several scales.
fn round(
    hessian: &Hessian,
    weights: ArrayView2<f32>,
    mut scales: ArrayViewMut2<f32>,
    grid: Grid,
) -> Vec<i8> {
    let (mut codes, mut losses) = hessian.round(weights, scales.view(), grid);
    if grid.dtype < WeightType::Int8 && grid.granularity == Granularity::Channel {
        let first = scales.to_owned();
        let columns = weights.ncols();
        for factor in SCALE_FACTORS {
            let tried: Array2<f32> = &first * factor;
            let (other_codes, other_losses) = hessian.round(weights, tried.view(), grid);
            for (row, loss) in other_losses.into_iter().enumerate() {
                if loss < losses[row] {
                    losses[row] = loss;
                    scales[[row, 0]] = tried[[row, 0]];
                    codes[row * columns..][..columns]
                        .copy_from_slice(&other_codes[row * columns..][..columns]);
                }
            }
        }
    }
    codes
}
