//! Fits one weight to the moments of what its users really read.

use ndarray::{Array1, Array2, ArrayView2, ArrayViewMut2, Axis, Slice};
use rayon::prelude::*;

use super::sums::{Means, PooledMoments, Products};
use crate::model::ir::NodeKey;
use crate::model::tensor::Store;
use crate::quantizer::tuning::Tuning;
use crate::quantizer::weights::{Grid, Hessian, Parameters, PlannedLayer, Rounded};
use crate::runtime::ops::{Compute, Granularity, WeightType};
use crate::support::error::Result;

/// The factored moments of a weight.
pub struct Equations {
    /// One for each group of the layer.
    hessians: Vec<Hessian>,
    /// For each group, the products of wanted outputs and inputs. Empty if no outputs are known.
    crosses: Vec<Array2<f32>>,
    /// For each user that was gathered, and each group.
    means: Vec<Vec<Means>>,
}

impl Equations {
    /// None if nothing was gathered, or the sums are not finite.
    pub fn new(users: &[PlannedLayer], moments: PooledMoments, tuning: &Tuning) -> Option<Self> {
        let PooledMoments { count, products, means } = moments;
        let layer = &users[0];
        // The fewer the rows for each column, the less the products of different columns are trusted.
        let scarcity = tuning.scarcity_damping * layer.view.columns() as f32 / count as f32;
        let reads_tokens = layer.grid.dtype < WeightType::Int8 && layer.compute == Compute::Dynamic;
        let general = if reads_tokens { tuning.token_damping } else { tuning.damping };
        let step = layer.ends.map_or(0.0, |[input, _]| input.scale);
        let factor = |Products { inputs, cross }: Products| {
            let least = general * inputs.diag().mean()?.max(0.0) + 1e-3 * step * step + 1e-20;
            let damping = inputs.diag().iter().map(|h| scarcity * h.max(0.0) + least).collect();
            Some((Hessian::new(inputs.view(), damping)?, cross))
        };
        let factored: Vec<_> = products.into_par_iter().map(factor).collect::<Option<_>>()?;
        let (hessians, crosses) = factored.into_iter().unzip();
        (count > 0).then_some(Self { hessians, crosses, means })
    }

    /// The constants of every user; none if no sound ones were found. `gathered` are the users
    /// whose moments these equations hold.
    pub fn solve(
        &self,
        users: &[PlannedLayer],
        gathered: &[NodeKey],
        tuning: &Tuning,
        store: &Store,
    ) -> Result<Option<Parameters>> {
        let layer = &users[0];
        let tensor = layer.source().tensor()?;
        let mut weights = layer.view.matrix(&tensor)?;
        let means_of = |user: &PlannedLayer| {
            Some(&self.means[gathered.iter().position(|&key| key == user.key)?][..])
        };

        // Until the weights are rounded, each bias holds its layer's mean output.
        let mut biases = Vec::new();
        let mut least_scales = vec![0.0_f32; layer.view.rows];
        for user in users {
            let old = user.constant_bias()?;
            let mean = means_of(user)
                .map_or_else(|| old.clone(), |means| mean_outputs(weights.view(), &old, means));
            // The new bias lies near the old one, or near the mean output if the weights are tiny.
            let sizes = Vec::from_iter(old.iter().zip(&mean).map(|(a, b)| a.abs().max(b.abs())));
            for (all, one) in least_scales.iter_mut().zip(user.least_scales(&sizes)) {
                *all = all.max(one);
            }
            biases.push(mean);
        }
        let rows = layer.view.rows / layer.view.groups;
        for (group, (hessian, cross)) in self.hessians.iter().zip(&self.crosses).enumerate() {
            if !cross.is_empty() {
                let own =
                    weights.slice_axis_mut(Axis(0), Slice::from(group * rows..(group + 1) * rows));
                hessian.refit(own, cross.view(), tuning.refit_step);
            }
        }

        let mut scales = self.scales(layer, weights.view(), &least_scales);
        let codes = self.round(layer, weights.view(), &mut scales, tuning);
        for (user, bias) in users.iter().zip(&mut biases) {
            if let Some(means) = means_of(user) {
                subtract_mean_products(bias, layer, &codes, &scales, means);
            }
            if !bias.iter().all(|b| b.is_finite()) || !user.accepts(&scales, bias) {
                return Ok(None);
            }
        }
        let packed = layer.pack(codes);
        let rounded = Rounded::new(store.keep(packed.len(), [packed])?, scales, layer.grid, store)?;
        let constants = |(user, bias): (&PlannedLayer, Vec<f32>)| {
            Ok((user.key, user.parameters(&rounded, &bias)?))
        };
        users.iter().zip(biases).map(constants).collect::<Result<_>>().map(Some)
    }

    /// The scales that suit nearest rounding, with one or more for every row.
    fn scales(&self, layer: &PlannedLayer, weights: ArrayView2<f32>, least: &[f32]) -> Vec<f32> {
        const BAND: usize = 64;
        let PlannedLayer { view, grid, .. } = layer;
        let weights = weights.as_slice().expect("standard layout");
        if grid.granularity == Granularity::Tensor {
            let least = least.iter().copied().fold(0.0, f32::max);
            return vec![grid.tensor_scale(weights, &self.hessians[0].emphasis, least); view.rows];
        }
        let rows = view.rows / view.groups;
        let groups = weights.par_chunks(rows * view.columns()).zip(least.par_chunks(rows));
        let bands = groups.zip(&self.hessians).flat_map(|((weights, least), hessian)| {
            let bands = weights.par_chunks(BAND * view.columns()).zip(least.par_chunks(BAND));
            bands.map(|(weights, least)| grid.scales(weights, &hessian.emphasis, least))
        });
        bands.collect::<Vec<_>>().concat()
    }

    /// The codes of all groups, in the order of the matrix. Scales may be revised.
    fn round(
        &self,
        layer: &PlannedLayer,
        weights: ArrayView2<f32>,
        scales: &mut [f32],
        tuning: &Tuning,
    ) -> Vec<i8> {
        let rows = layer.view.rows / layer.view.groups;
        let per_row = scales.len() / layer.view.rows;
        let round = |((group, hessian), scales): ((usize, &Hessian), &mut [f32])| {
            let weights = weights.slice(ndarray::s![group * rows..(group + 1) * rows, ..]);
            let scales = ArrayViewMut2::from_shape((rows, per_row), scales)
                .expect("each row has as many scales");
            round_group(hessian, weights, scales, layer.grid, tuning.gptq_scale_step)
        };
        let groups =
            self.hessians.par_iter().enumerate().zip(scales.par_chunks_mut(rows * per_row));
        groups.map(round).collect::<Vec<_>>().concat()
    }
}

/// The mean outputs that a layer should have: those of the float network if they are known.
fn mean_outputs(weights: ArrayView2<f32>, bias: &[f32], means: &[Means]) -> Vec<f32> {
    let rows = bias.len() / means.len();
    let groups = weights.axis_chunks_iter(Axis(0), rows).zip(bias.chunks(rows)).zip(means);
    let of_group = |((weights, bias), means): ((ArrayView2<f32>, &[f32]), &Means)| {
        if means.outputs.is_empty() {
            Array1::from(bias.to_vec()) + weights.dot(&means.inputs)
        } else {
            means.outputs.clone()
        }
    };
    groups.flat_map(of_group).collect()
}

/// Takes from each row's mean output what the rounded weights give for the mean input.
fn subtract_mean_products(
    outputs: &mut [f32],
    layer: &PlannedLayer,
    codes: &[i8],
    scales: &[f32],
    means: &[Means],
) {
    let columns = layer.view.columns();
    let run = layer.grid.run(columns);
    let rows_in_group = outputs.len() / means.len();
    let rows = codes.chunks(columns).zip(scales.chunks(scales.len() / outputs.len()));
    for (row, (codes, scales)) in rows.enumerate() {
        let means = means[row / rows_in_group].inputs.as_slice().expect("standard layout");
        for ((codes, means), scale) in codes.chunks(run).zip(means.chunks(run)).zip(scales) {
            let products = codes.iter().zip(means).map(|(&code, mean)| f32::from(code) * mean);
            outputs[row] -= scale * products.sum::<f32>();
        }
    }
}

/// Rounds by GPTQ. With few bits, each row keeps the best of several scales, `step` apart.
fn round_group(
    hessian: &Hessian,
    weights: ArrayView2<f32>,
    mut scales: ArrayViewMut2<f32>,
    grid: Grid,
    step: f32,
) -> Vec<i8> {
    let (mut codes, mut losses) = hessian.round(weights, scales.view(), grid);
    if grid.dtype >= WeightType::Int8 || grid.granularity != Granularity::Channel {
        return codes;
    }
    let first = scales.to_owned();
    let columns = weights.ncols();
    for factor in [1.0 + step, 1.0 - step, 1.0 + 2.0 * step] {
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
    codes
}
