//! How much noise in each channel of each value matters, estimated without gradients.
//!
//! A channel's importance is the relative error at the model's outputs for one unit of noise
//! variance in it. Noise is taken to be independent between elements, so one backward sweep over
//! squared weights and the calibrated moments gives all of them.

use std::collections::BTreeMap;

use super::{real_inputs, real_outputs};
use crate::calibrate::{Moments, Statistics};
use crate::error::Result;
use crate::ir::{Graph, GraphId, Model, Node, ValueId, ValueKey};
use crate::kernels::simd::vectorized;
use crate::ops::{self, LayerKind, Scales, Wiring};
use crate::schema::{ActivationFunctionType as Activation, BuiltinOperator as Op};

/// The least share of a channel that is taken to pass an activation.
const LEAST_PASSING: f32 = 0.01;

#[derive(Default)]
pub struct Importance(BTreeMap<ValueKey, Vec<f32>>);

struct Sweep<'a> {
    id: GraphId,
    graph: &'a Graph,
    statistics: &'a Statistics,
}

impl Importance {
    pub fn new(model: &Model, statistics: &Statistics) -> Result<Self> {
        let mut importance = Self::default();
        for (id, graph) in model.graphs() {
            let sweep = Sweep { id, graph, statistics };
            graph.outputs.iter().for_each(|&output| importance.add_end(&sweep, output));
            for (_, node) in graph.nodes().rev() {
                importance.step(&sweep, node)?;
            }
        }
        Ok(importance)
    }

    /// One for each channel of the value's profile. Empty if the value matters to nothing.
    pub fn of(&self, key: ValueKey) -> &[f32] {
        self.0.get(&key).map_or(&[], Vec::as_slice)
    }

    /// The importance of `len` channels of a node's output before its fused activation.
    pub fn before_activation(
        &self,
        key: ValueKey,
        node: &Node,
        statistics: &Statistics,
        len: usize,
    ) -> Vec<f32> {
        let mut importance = resampled(self.of(key), len);
        if node.activation() != Activation::NONE || matches!(node.code, Op::RELU | Op::RELU6) {
            let moments =
                statistics.get(&key).map(|profile| profile.moments(len)).unwrap_or_default();
            importance
                .iter_mut()
                .zip(moments)
                .for_each(|(g, m)| *g *= m.nonzero.max(LEAST_PASSING));
        }
        importance
    }

    fn add(&mut self, sweep: &Sweep, value: ValueId, amounts: &[f32]) {
        let len = sweep.channels(value);
        let total = self.0.entry((sweep.id, value)).or_insert_with(|| vec![0.0; len]);
        total
            .iter_mut()
            .zip(resampled(amounts, len))
            .for_each(|(sum, g)| *sum = (*sum + g).min(1e30));
    }

    /// Counts a value as an output.
    fn add_end(&mut self, sweep: &Sweep, value: ValueId) {
        if sweep.graph[value].is_float() {
            self.add(sweep, value, &[1.0 / sweep.power(value)]);
        }
    }

    fn step(&mut self, sweep: &Sweep, node: &Node) -> Result<()> {
        let graph = sweep.graph;
        let inputs = Vec::from_iter(real_inputs(graph, node).into_iter().map(|(_, input)| input));
        let computed = inputs.iter().copied().filter(|&input| !graph[input].is_constant());
        if real_outputs(graph, node).next().is_none() {
            computed.clone().for_each(|input| self.add_end(sweep, input));
        }
        for output in real_outputs(graph, node) {
            let key = (sweep.id, output);
            if let Some(wiring) = Wiring::of(graph, node).filter(|w| w.kind() != LayerKind::Table) {
                let after = self.before_activation(key, node, sweep.statistics, wiring.rows);
                self.add(sweep, wiring.input, &through_layer(graph, &wiring, &after)?);
                continue;
            }
            let after = self.before_activation(key, node, sweep.statistics, sweep.channels(output));
            for input in computed.clone() {
                let other = inputs.iter().copied().find(|&other| other != input).unwrap_or(input);
                let gains = sweep.gains(node, input, other, output);
                let before = Vec::from_iter(
                    after.iter().zip(gains.iter().cycle()).map(|(g, gain)| g * gain),
                );
                self.add(sweep, input, &before);
            }
        }
        Ok(())
    }
}

impl Sweep<'_> {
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
        match node.code {
            Op::ADD | Op::SUB | Op::RELU | Op::RELU6 => vec![1.0],
            Op::MUL => each(other, |m| m.mean_square.min(1e12)),
            Op::MEAN | Op::AVERAGE_POOL_2D => vec![shrinkage],
            Op::SUM | Op::CONCATENATION | Op::PACK => vec![1.0 / shrinkage],
            Op::LOGISTIC | Op::SOFTMAX => {
                each(output, |m| (m.mean - m.mean_square).max(1e-4) / 8.0)
            }
            Op::TANH => each(output, |m| (1.0 - m.mean_square).max(0.1).powi(2)),
            Op::HARD_SWISH | Op::GELU | Op::ELU | Op::LEAKY_RELU | Op::PRELU => {
                let pairs = self.moments(output, len).into_iter().zip(self.moments(input, len));
                pairs
                    .map(|(y, x)| (y.mean_square / x.mean_square.max(1e-12)).clamp(0.03, 1.0))
                    .collect()
            }
            _ if selects => vec![1.0],
            // Other operators are taken to keep the relative error.
            _ => vec![self.power(output) / self.power(input)],
        }
    }
}

fn through_layer(graph: &Graph, wiring: &Wiring, after: &[f32]) -> Result<Vec<f32>> {
    let tensor = graph[wiring.weights].tensor()?;
    let (matrix, mut before) = (wiring.matrix(&tensor)?, vec![0.0; wiring.input_channels()]);
    let weights = matrix.as_slice().unwrap_or_default();
    vectorized(
        #[inline(always)]
        || {
            for (row, (weights, &g)) in weights.chunks(wiring.columns()).zip(after).enumerate() {
                let before = &mut before[wiring.channels_of(row)];
                for tap in weights.chunks(wiring.depth) {
                    before.iter_mut().zip(tap).for_each(|(sum, w)| *sum += g * w * w);
                }
            }
        },
    );
    Ok(before)
}

/// The same total importance over `len` channels.
fn resampled(importance: &[f32], len: usize) -> Vec<f32> {
    match importance.len() {
        same if same == len => importance.to_vec(),
        more if more > 0 && more % len == 0 => {
            (0..len).map(|channel| importance[channel..].iter().step_by(len).sum()).collect()
        }
        _ => vec![importance.iter().sum::<f32>() / len as f32; len],
    }
}
