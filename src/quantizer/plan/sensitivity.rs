//! How much noise in each channel of each value matters, estimated without gradients.
//!
//! A channel's sensitivity is the relative error at the model's outputs for one unit of noise
//! variance in it. Noise is taken to be independent between elements, so one backward pass over
//! squared weights and the calibrated moments gives all of them.

use std::collections::BTreeMap;

use crate::model::ir::{Graph, GraphId, Model, Node, ValueId, ValueKey};
use crate::model::schema::ActivationFunctionType as Activation;
use crate::quantizer::analysis::{real_inputs, real_outputs};
use crate::quantizer::calibrate::{Moments, Statistics};
use crate::quantizer::tuning::Tuning;
use crate::runtime::kernels::simd::vectorized;
use crate::runtime::ops::{self, LayerKind, LayerView, NoiseGain, Scales};
use crate::support::error::Result;

#[derive(Clone, Default)]
pub struct Sensitivity {
    channels: BTreeMap<ValueKey, Vec<f32>>,
    least_passing: f32,
}

struct BackwardPass<'a> {
    id: GraphId,
    graph: &'a Graph,
    statistics: &'a Statistics,
}

impl Sensitivity {
    pub fn new(model: &Model, statistics: &Statistics, tuning: &Tuning) -> Result<Self> {
        let mut sensitivity =
            Self { channels: BTreeMap::new(), least_passing: tuning.least_passing };
        for (id, graph) in model.graphs() {
            let pass = BackwardPass { id, graph, statistics };
            graph.outputs.iter().for_each(|&output| sensitivity.add_end(&pass, output));
            for (_, node) in graph.nodes().rev() {
                sensitivity.step(&pass, node)?;
            }
        }
        Ok(sensitivity)
    }

    /// One for each channel of the value's profile. Empty if the value matters to nothing.
    pub fn of(&self, key: ValueKey) -> &[f32] {
        self.channels.get(&key).map_or(&[], Vec::as_slice)
    }

    /// The sensitivity of `len` channels of a node's output before its fused activation.
    pub fn before_activation(
        &self,
        key: ValueKey,
        node: &Node,
        statistics: &Statistics,
        len: usize,
    ) -> Vec<f32> {
        let mut sensitivity = resampled(self.of(key), len);
        if ops::final_activation(node) != Activation::NONE {
            let moments =
                statistics.get(&key).map(|profile| profile.moments(len)).unwrap_or_default();
            sensitivity
                .iter_mut()
                .zip(moments)
                .for_each(|(g, m)| *g *= m.nonzero.max(self.least_passing));
        }
        sensitivity
    }

    fn add(&mut self, pass: &BackwardPass, value: ValueId, amounts: &[f32]) {
        let len = pass.channels(value);
        let total = self.channels.entry((pass.id, value)).or_insert_with(|| vec![0.0; len]);
        total
            .iter_mut()
            .zip(resampled(amounts, len))
            .for_each(|(sum, g)| *sum = (*sum + g).min(1e30));
    }

    /// Counts a value as an output.
    fn add_end(&mut self, pass: &BackwardPass, value: ValueId) {
        if pass.graph[value].is_float() {
            self.add(pass, value, &[1.0 / pass.power(value)]);
        }
    }

    fn step(&mut self, pass: &BackwardPass, node: &Node) -> Result<()> {
        let graph = pass.graph;
        let inputs = Vec::from_iter(real_inputs(graph, node).into_iter().map(|(_, input)| input));
        let computed = inputs.iter().copied().filter(|&input| !graph[input].is_constant());
        if real_outputs(graph, node).next().is_none() {
            computed.clone().for_each(|input| self.add_end(pass, input));
        }
        for output in real_outputs(graph, node) {
            let key = (pass.id, output);
            if let Some(view) = LayerView::of(graph, node).filter(|w| w.kind() != LayerKind::Table)
            {
                let after = self.before_activation(key, node, pass.statistics, view.rows);
                self.add(pass, view.input, &through_layer(graph, &view, &after)?);
                continue;
            }
            let after = self.before_activation(key, node, pass.statistics, pass.channels(output));
            for input in computed.clone() {
                let other = inputs.iter().copied().find(|&other| other != input).unwrap_or(input);
                let gains = pass.gains(node, input, other, output);
                let before = Vec::from_iter(
                    after.iter().zip(gains.iter().cycle()).map(|(g, gain)| g * gain),
                );
                self.add(pass, input, &before);
            }
        }
        Ok(())
    }
}

impl BackwardPass<'_> {
    fn channels(&self, value: ValueId) -> usize {
        match self.statistics.get(&(self.id, value)) {
            Some(profile) => profile.channels().len(),
            None => self.graph[value].shape.last().map_or(1, |&len| len.clamp(1, 1 << 16)),
        }
    }

    fn moments(&self, value: ValueId, len: usize) -> Vec<Moments> {
        let constant = self.graph[value].tensor().ok();
        let constant = constant.as_ref().and_then(|tensor| tensor.values::<f32>().ok());
        match (constant, self.statistics.get(&(self.id, value))) {
            (Some(values), _) => {
                let mean_square =
                    values.iter().map(|x| x * x).sum::<f32>() / values.len().max(1) as f32;
                let of = |at: usize| {
                    if values.len() == len { values[at] * values[at] } else { mean_square }
                };
                (0..len).map(|at| Moments { mean_square: of(at), ..Moments::UNKNOWN }).collect()
            }
            (None, Some(profile)) => profile.moments(len),
            (None, None) => vec![Moments::UNKNOWN; len],
        }
    }

    fn power(&self, value: ValueId) -> f32 {
        self.moments(value, 1)[0].mean_square.clamp(1e-12, 1e12)
    }

    /// The noise variance in the output's channels, for one unit in `input`.
    fn gains(&self, node: &Node, input: ValueId, other: ValueId, output: ValueId) -> Vec<f32> {
        let len = self.channels(output);
        let each =
            |value, f: fn(Moments) -> f32| self.moments(value, len).into_iter().map(f).collect();
        let shrinkage =
            (self.graph[output].len() as f32 / self.graph[input].len().max(1) as f32).max(1e-9);
        let selects = ops::descriptor(node)
            .is_some_and(|d| matches!(d.scales, Scales::Selected | Scales::Averaged));
        match ops::descriptor(node).map_or(NoiseGain::ByScales, |known| known.noise_gain) {
            NoiseGain::Unit => vec![1.0],
            NoiseGain::Product => each(other, |m| m.mean_square.min(1e12)),
            NoiseGain::Average => vec![shrinkage],
            NoiseGain::Sum => vec![1.0 / shrinkage],
            NoiseGain::Sigmoid => each(output, |m| (m.mean - m.mean_square).max(1e-4) / 8.0),
            NoiseGain::Tanh => each(output, |m| (1.0 - m.mean_square).max(0.1).powi(2)),
            NoiseGain::Rectifier => {
                let pairs = self.moments(output, len).into_iter().zip(self.moments(input, len));
                pairs
                    .map(|(y, x)| (y.mean_square / x.mean_square.max(1e-12)).clamp(0.03, 1.0))
                    .collect()
            }
            NoiseGain::ByScales if selects => vec![1.0],
            NoiseGain::ByScales => vec![self.power(output) / self.power(input)],
        }
    }
}

fn through_layer(graph: &Graph, view: &LayerView, after: &[f32]) -> Result<Vec<f32>> {
    let tensor = graph[view.weights].tensor()?;
    let matrix = view.matrix(&tensor)?;
    let mut before = vec![0.0; view.input_channels()];
    let weights = matrix.as_slice().expect("standard layout");
    vectorized(
        #[inline(always)]
        || {
            for (row, (weights, &g)) in weights.chunks(view.columns()).zip(after).enumerate() {
                let before = &mut before[view.channels_of(row)];
                for tap in weights.chunks(view.depth) {
                    before.iter_mut().zip(tap).for_each(|(sum, w)| *sum += g * w * w);
                }
            }
        },
    );
    Ok(before)
}

/// The same total sensitivity over `len` channels.
fn resampled(sensitivity: &[f32], len: usize) -> Vec<f32> {
    match sensitivity.len() {
        same if same == len => sensitivity.to_vec(),
        more if more > 0 && more % len == 0 => {
            (0..len).map(|channel| sensitivity[channel..].iter().step_by(len).sum()).collect()
        }
        _ => vec![sensitivity.iter().sum::<f32>() / len as f32; len],
    }
}
