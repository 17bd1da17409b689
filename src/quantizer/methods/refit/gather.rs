//! Sums a layer's normal equations over the samples, a batch of patches at a time.

use ndarray::ArrayView2;
use rayon::prelude::*;

use super::patches::Patches;
use super::sums::Sums;
use crate::model::numeric::Affine;
use crate::model::tensor::Tensor;
use crate::quantizer::calibrate::{Statistics, Subsample, Trace};
use crate::quantizer::weights::PlannedLayer;
use crate::runtime::ops::Site;
use crate::support::error::{Result, invalid};

/// The numbers that are gathered before their products are summed.
const BATCH: usize = 1 << 20;
/// The rows without which summing is not worth a pass over the sums.
const LEAST_BATCH_ROWS: usize = 512;

pub struct Gathering<'a> {
    pub layer: &'a PlannedLayer<'a>,
    pub subsample: Subsample,
    /// None if there are no outputs to aim at.
    pub trace: Option<&'a Trace>,
    pub statistics: &'a Statistics,
}

struct Sample<'a> {
    index: usize,
    patches: Patches<'a>,
    /// The positions that are read, and the outputs wanted there.
    count: usize,
    outputs: &'a [f32],
}

impl<'a> Gathering<'a> {
    /// `inputs` are the layer's in the quantized network, by sample.
    pub fn sums(
        &self,
        inputs: impl Iterator<Item = (usize, &'a Tensor)>,
        affine: Option<Affine>,
    ) -> Result<Sums> {
        let layer = self.layer;
        let view = &self.layer.view;
        let gains = self.gains();
        let site = Site::new(layer.graph, &layer.graph[layer.key.1]);
        let mut samples = Vec::new();
        for (index, input) in inputs {
            let patches = Patches::new(&site, view, input, affine)?;
            let outputs =
                self.trace.and_then(|trace| trace.get(&index)).map_or(&[][..], Vec::as_slice);
            let count = self.subsample.per_sample.min(patches.positions);
            // Shapes that depend on the data may differ between the two networks.
            if count > 0 && outputs.len() == count * gains.len() {
                samples.push(Sample { index, patches, count, outputs });
            }
        }
        let width = view.taps * view.input_channels();
        let rows = (BATCH / width).max(if view.groups == 1 { LEAST_BATCH_ROWS } else { 1 });
        let mut sums = Sums::new(view, self.trace.is_some());
        let mut inputs = Vec::new();
        let mut outputs = Vec::new();
        for batch in samples
            .chunks(rows.div_ceil(samples.iter().map(|sample| sample.count).max().unwrap_or(1)))
        {
            let count: usize = batch.iter().map(|sample| sample.count).sum();
            inputs.resize(count * width, 0.0);
            outputs.resize(count * gains.len(), 0.0);
            let mut free_inputs = &mut inputs[..];
            let mut free_outputs = &mut outputs[..];
            let parts = Vec::from_iter(batch.iter().map(|sample| {
                free_inputs
                    .split_off_mut(..sample.count * width)
                    .zip(free_outputs.split_off_mut(..sample.outputs.len()))
            }));
            batch.par_iter().zip(parts).for_each(|(sample, parts)| {
                let (inputs, outputs) = parts.expect("the buffers hold the whole batch");
                let patches = &sample.patches;
                patches.read(
                    self.subsample.positions(sample.index, patches.positions),
                    inputs,
                    width,
                );
                for (row, traced) in
                    outputs.chunks_mut(view.rows).zip(sample.outputs.chunks(view.rows))
                {
                    row.iter_mut()
                        .zip(traced)
                        .zip(&gains)
                        .for_each(|((to, output), gain)| *to = output * gain);
                }
            });
            let view = |all, width| {
                ArrayView2::from_shape((count, width), all).map_err(|error| invalid!("{error}"))
            };
            sums.add(view(&inputs, width)?, view(&outputs, gains.len())?);
        }
        Ok(sums)
    }

    /// What equalization has multiplied the outputs by since they were traced.
    fn gains(&self) -> Vec<f32> {
        let view = &self.layer.view;
        let profile = self.statistics.get(&(self.layer.key.0, view.output));
        let rows = 0..if self.trace.is_some() { view.rows } else { 0 };
        rows.map(|row| profile.map_or(1.0, |profile| profile.gain(row))).collect()
    }
}
