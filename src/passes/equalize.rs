//! Evens out the channels of activations, which must share one scale.
//!
//! Values joined by operators that commute with a positive factor on each channel form a group. The
//! layers that write the group divide by the factors and those that read it multiply by them, so
//! the model's function stays. Even activations mean uneven weights in the readers, so each group
//! takes the factors with the least estimated error of both kinds.

use std::collections::{HashMap, HashSet};

use ndarray::Array2;
use rayon::prelude::*;

use super::edit::{floats, is_on_a_grid, revised, scaled_weights, set_input};
use crate::calibrate::{Profile, Statistics};
use crate::error::Result;
use crate::ir::{Graph, GraphId, Model, Node, NodeId, ValueId};
use crate::kernels::lanes::{fold, larger};
use crate::kernels::simd::vectorized;
use crate::numeric::Range;
use crate::ops::{Compute, Granularity, WeightType, Wiring};
use crate::partition::Partition;
use crate::plan::{Forms, Importance, Policy, real_inputs, real_outputs};
use crate::schema::{
    ActivationFunctionType as Activation, BuiltinOperator as Op, ConcatenationOptions,
};
use crate::tensor::Store;

const ACTIVATION_EXPONENTS: [f32; 5] = [0.0, 0.25, 0.5, 0.75, 1.0];
const WEIGHT_EXPONENTS: [f32; 3] = [0.0, 0.25, 0.5];
/// No channel is taken to be smaller than this share of the largest: it may be larger unseen.
const LEAST_SHARE: f32 = 1.0 / 32.0;
/// Weight errors repeat at every position, so they count for more than their variance.
const WEIGHT_ERROR_FACTOR: f32 = 4.0;
/// How far past its largest value a channel is taken to go.
const RELU6_HEADROOM: f32 = 1.5;

/// Returns whether anything changed. With `through_relu6`, the model's function stays only for inputs
/// like those that it was calibrated on.
pub fn equalize(
    model: &mut Model,
    statistics: &mut Statistics,
    importance: &Importance,
    forms: &Forms,
    policy: &Policy,
    through_relu6: bool,
    store: &Store,
) -> Result<bool> {
    let mut uses = HashMap::<_, usize>::new();
    Wiring::all(model)
        .for_each(|((id, _), w)| *uses.entry(model[id][w.weights].buffer_key()).or_default() += 1);
    let mut changed = false;
    for id in (0..model.graphs.len()).map(GraphId::new) {
        let graph = &model[id];
        let is_free = |(at, node): (NodeId, &Node)| {
            let wiring = Wiring::of(graph, node).filter(|wiring| wiring.is_affine(graph))?;
            let (weights, form) = (&graph[wiring.weights], forms.get(&(id, at))?.form);
            (form.compute.is_integer()
                && uses[&weights.buffer_key()] == 1
                && !is_on_a_grid(weights))
            .then_some((at, wiring))
        };
        let layers = graph.nodes().filter_map(is_free).collect();
        let equalizer =
            Equalizer { id, graph, statistics, importance, forms, policy, through_relu6, layers };
        let groups = equalizer.groups();
        let chosen: Vec<_> = groups.par_iter().map(|group| equalizer.factors(group)).collect();
        let (layers, mut factors) = (equalizer.layers, HashMap::new());
        for (group, chosen) in groups.iter().zip(chosen) {
            let Some(chosen) = chosen? else { continue };
            for &value in &group.values {
                let own = chosen[..channels(&model[id], value)].to_vec();
                statistics
                    .entry((id, value))
                    .and_modify(|profile| profile.scale(&reciprocals(&own)));
                factors.insert(value, own);
            }
        }
        changed |= !factors.is_empty();
        apply(&mut model[id], &layers, &factors, store)?;
    }
    Ok(changed)
}

fn channels(graph: &Graph, value: ValueId) -> usize {
    graph[value].shape.last().copied().unwrap_or(1)
}

fn reciprocals(factors: &[f32]) -> Vec<f32> {
    factors.iter().map(|factor| factor.recip()).collect()
}

type Layers = std::collections::BTreeMap<NodeId, Wiring>;

fn apply(
    graph: &mut Graph,
    layers: &Layers,
    factors: &HashMap<ValueId, Vec<f32>>,
    store: &Store,
) -> Result<()> {
    let scale = |(&at, wiring): (&NodeId, &Wiring)| {
        let (rows, columns) =
            (factors.get(&wiring.output).map(|r| reciprocals(r)), factors.get(&wiring.input));
        (rows.is_some() || columns.is_some()).then(|| {
            let weights =
                scaled_weights(graph, wiring, rows.as_deref(), columns.map(Vec::as_slice), store);
            (at, *wiring, weights, rows)
        })
    };
    for (at, wiring, weights, rows) in layers.par_iter().filter_map(scale).collect::<Vec<_>>() {
        let weights = graph.add_value(weights?);
        set_input(&mut graph[at], wiring.layer.weights, weights);
        if let (Some(bias), Some(position), Some(rows)) = (wiring.bias, wiring.layer.bias, rows) {
            let scaled = Vec::from_iter(
                wiring.bias_values(graph)?.iter().zip(rows).map(|(b, gain)| b * gain),
            );
            let bias = revised(graph, bias, &scaled)?;
            set_input(&mut graph[at], position, bias);
        }
    }
    Ok(())
}

/// Values that share factors. A narrower one, which is padded later, takes the first of them.
struct Group {
    values: Vec<ValueId>,
    readers: Vec<NodeId>,
    writers: Vec<NodeId>,
}

struct Equalizer<'a> {
    id: GraphId,
    graph: &'a Graph,
    statistics: &'a Statistics,
    importance: &'a Importance,
    forms: &'a Forms,
    policy: &'a Policy,
    through_relu6: bool,
    /// The layers whose weights may change.
    layers: Layers,
}

/// What decides the rounding error of one layer's weights.
struct Weights {
    /// The largest magnitude for each row and input channel of its group.
    peaks: Array2<f32>,
    wiring: Wiring,
    importance: Vec<f32>,
    variances: Vec<f32>,
    steps: f32,
    has_one_scale: bool,
    reads: bool,
    writes: bool,
}

impl Equalizer<'_> {
    fn groups(&self) -> Vec<Group> {
        let (graph, links) = (self.graph, self.graph.links());
        let mut partition = Partition::default();
        let mut fixed: HashSet<ValueId> =
            graph.inputs.iter().chain(&graph.outputs).copied().collect();
        for (at, node) in graph.nodes() {
            let passes = matches!(node.activation(), Activation::NONE | Activation::RELU);
            let joined = if passes { commuting_inputs(graph, node) } else { Vec::new() };
            if let Some(wiring) = self.layers.get(&at) {
                partition.join(wiring.output, wiring.output);
                let passes =
                    passes || (self.through_relu6 && node.activation() == Activation::RELU6);
                fixed.extend(
                    (!passes || channels(graph, wiring.output) != wiring.rows)
                        .then_some(wiring.output),
                );
                fixed.extend(
                    (channels(graph, wiring.input) != wiring.input_channels())
                        .then_some(wiring.input),
                );
            } else if let (&[output], false) = (&node.outputs[..], joined.is_empty()) {
                joined.iter().for_each(|&input| partition.join(output, input));
                fixed.extend(node.operands().filter(|input| !joined.contains(input)));
            } else {
                fixed.extend(node.operands().chain(real_outputs(graph, node)));
            }
        }
        let is_free = |&value: &ValueId| {
            let profile = self.statistics.get(&(self.id, value));
            !fixed.contains(&value)
                && !self.policy.ranges.contains_key(&(self.id, value))
                && links.producer(value).is_some()
                && profile
                    .is_some_and(|p| p.blocks > 0.0 && p.channels().len() == channels(graph, value))
        };
        let group = |values: Vec<ValueId>| {
            let is_layer = |at: &NodeId| self.layers.contains_key(at);
            let readers = values
                .iter()
                .flat_map(|&value| links.readers(value))
                .copied()
                .filter(is_layer)
                .collect();
            let writers =
                values.iter().filter_map(|&value| links.producer(value)).filter(is_layer).collect();
            Group { values, readers, writers }
        };
        partition
            .classes()
            .into_iter()
            .filter(|values| values.iter().all(is_free))
            .map(group)
            .collect()
    }

    fn profile(&self, value: ValueId) -> &Profile {
        &self.statistics[&(self.id, value)]
    }

    /// What to divide the group's channels by, if that gains anything.
    fn factors(&self, group: &Group) -> Result<Option<Vec<f32>>> {
        let width =
            group.values.iter().map(|&value| channels(self.graph, value)).max().unwrap_or(0);
        let mut layers = [&group.readers[..], &group.writers[..]].concat();
        layers.sort();
        layers.dedup();
        let weights = layers.iter().filter_map(|&at| self.weights(at, group).transpose());
        let weights = weights.collect::<Result<Vec<_>>>()?;
        let mut spans = vec![LEAST_SHARE; width];
        for &value in &group.values {
            raise_to_shares(&mut spans, &typical_peaks(self.profile(value)));
        }
        let mut loads = vec![LEAST_SHARE; width];
        for layer in weights.iter().filter(|layer| layer.reads && layer.wiring.groups == 1) {
            raise_to_shares(&mut loads, &layer.column_loads());
        }
        let reach = self.reach_of_relu6(group, width);
        let mut best = None;
        for alpha in ACTIVATION_EXPONENTS {
            for beta in WEIGHT_EXPONENTS {
                let factors = Vec::from_iter(
                    spans.iter().zip(&loads).map(|(a, w)| a.powf(alpha) / w.powf(beta)),
                );
                let factors = keeping_relu6(factors, &reach);
                let activations: f32 =
                    group.values.iter().map(|&value| self.rounding_error(value, &factors)).sum();
                let error =
                    activations + weights.iter().map(|layer| layer.error(&factors)).sum::<f32>();
                if best.as_ref().is_none_or(|&(least, _)| error < least) {
                    best = Some((error, (alpha + beta > 0.0).then_some(factors)));
                }
            }
        }
        Ok(best.and_then(|(_, factors)| factors))
    }

    /// For each channel, the share of the way to 6 that it may go in a RELU6 of the group.
    fn reach_of_relu6(&self, group: &Group, width: usize) -> Vec<f32> {
        let mut reach = vec![0.0; width];
        for at in
            group.writers.iter().filter(|&&at| self.graph[at].activation() == Activation::RELU6)
        {
            let channels = self.profile(self.layers[at].output).channels();
            reach.iter_mut().zip(channels).for_each(|(reach, c)| {
                *reach = larger(*reach, (RELU6_HEADROOM * c.max / 6.0).clamp(LEAST_SHARE, 1.0))
            });
        }
        reach
    }

    fn rounding_error(&self, value: ValueId, factors: &[f32]) -> f32 {
        let (profile, importance) = (self.profile(value), self.importance.of((self.id, value)));
        let range = Range::of(
            profile.channels().iter().zip(factors).flat_map(|(c, r)| [c.min / r, c.max / r]),
        );
        let moments = profile.moments(profile.channels().len());
        let weight: f32 = importance
            .iter()
            .zip(moments)
            .zip(factors)
            .map(|((g, m), r)| g * m.nonzero * r * r)
            .sum();
        let steps = if self.policy.compute() == Compute::Int16 { 32767.0 } else { 255.0 };
        (range.width() / steps).powi(2) * weight
    }

    /// None if the factors cannot change the layer's error, as its own scales absorb them.
    fn weights(&self, at: NodeId, group: &Group) -> Result<Option<Weights>> {
        let (wiring, node) = (self.layers[&at], &self.graph[at]);
        let (dtype, granularity) = self.forms[&(self.id, at)]
            .form
            .weights
            .unwrap_or((WeightType::Int8, Granularity::Channel));
        let (reads, writes) = (group.readers.contains(&at), group.writers.contains(&at));
        let has_one_scale = granularity == Granularity::Tensor;
        let Some(input) = self.statistics.get(&(self.id, wiring.input)) else { return Ok(None) };
        if !has_one_scale && (!reads || wiring.depth == 1) {
            return Ok(None);
        }
        let (tensor, mut peaks) =
            (self.graph[wiring.weights].tensor()?, Array2::zeros((wiring.rows, wiring.depth)));
        for (mut peaks, row) in peaks.rows_mut().into_iter().zip(wiring.matrix(&tensor)?.rows()) {
            row.exact_chunks(wiring.depth)
                .into_iter()
                .for_each(|tap| peaks.zip_mut_with(&tap, |p, w| *p = larger(*p, w.abs())));
        }
        Ok(Some(Weights {
            peaks,
            wiring,
            importance: self.importance.before_activation(
                (self.id, wiring.output),
                node,
                self.statistics,
                wiring.rows,
            ),
            variances: input
                .moments(wiring.input_channels())
                .iter()
                .map(|m| m.variance())
                .collect(),
            // int4 scales clip, which makes their steps finer.
            steps: if dtype == WeightType::Int8 { 127.0 } else { 9.0 },
            has_one_scale,
            reads,
            writes,
        }))
    }
}

impl Weights {
    /// How near each input channel comes to setting the rows' scales.
    fn column_loads(&self) -> Vec<f32> {
        let mut loads = ndarray::Array1::<f32>::zeros(self.wiring.depth);
        for row in self.peaks.rows() {
            let inverse = row.fold(f32::MIN_POSITIVE, |a, &b| larger(a, b)).recip();
            loads.zip_mut_with(&row, |load, peak| *load += (peak * inverse).powi(2));
        }
        loads.iter().map(|load| load.sqrt()).collect()
    }

    fn error(&self, factors: &[f32]) -> f32 {
        let (wiring, ones) =
            (&self.wiring, vec![1.0; self.wiring.rows.max(self.wiring.input_channels())]);
        let [columns, rows] =
            [self.reads, self.writes].map(|applies| if applies { factors } else { &ones });
        let (mut scaled, mut steps) = (vec![0.0; wiring.depth], Vec::with_capacity(wiring.rows));
        vectorized(
            #[inline(always)]
            || {
                for (row, peaks) in
                    self.peaks.as_slice().unwrap_or_default().chunks(wiring.depth).enumerate()
                {
                    let pairs = peaks.iter().zip(&columns[wiring.channels_of(row)]);
                    scaled
                        .iter_mut()
                        .zip(pairs)
                        .for_each(|(to, (peak, factor))| *to = peak * factor);
                    steps.push(fold(&scaled, 0.0, |x| x, larger) / rows[row] / self.steps);
                }
            },
        );
        if self.has_one_scale {
            let step = steps.iter().copied().fold(0.0, larger);
            steps.fill(step);
        }
        let variances =
            Vec::from_iter(self.variances.iter().zip(columns).map(|(v, r)| v / (r * r)));
        let energies =
            Vec::from_iter(variances.chunks(wiring.depth).map(|group| group.iter().sum::<f32>()));
        let error = |row: usize| {
            self.importance[row]
                * (rows[row] * steps[row]).powi(2)
                * energies[wiring.channels_of(row).start / wiring.depth]
        };
        WEIGHT_ERROR_FACTOR * wiring.taps as f32 * (0..wiring.rows).map(error).sum::<f32>()
    }
}

/// RELU6 does not commute with scaling, so channels that may reach 6 stay as they are, and no other
/// is enlarged to reach it.
fn keeping_relu6(factors: Vec<f32>, reach: &[f32]) -> Vec<f32> {
    if reach.iter().all(|&share| share == 0.0) {
        return factors;
    }
    let mut clipped =
        Vec::from_iter(factors.iter().zip(reach).filter(|pair| *pair.1 == 1.0).map(|pair| *pair.0));
    clipped.sort_by(f32::total_cmp);
    let unit = clipped
        .get(clipped.len() / 2)
        .copied()
        .unwrap_or_else(|| factors.iter().copied().fold(0.0, larger));
    factors.iter().zip(reach).map(|(factor, &share)| (factor / unit).clamp(share, 1.0)).collect()
}

/// Each channel's 8-norm: near its peak, but steadier from sample to sample.
fn typical_peaks(profile: &Profile) -> Vec<f32> {
    let norm = |channel: usize| {
        let extremes = profile.tail(channel, true).chain(profile.tail(channel, false));
        extremes
            .map(|(magnitude, count)| f64::from(magnitude).powi(8) * f64::from(count))
            .sum::<f64>()
            .powf(0.125) as f32
    };
    (0..profile.channels().len()).map(norm).collect()
}

/// Raises each of `shares` to the matching size's share of the largest.
fn raise_to_shares(shares: &mut [f32], sizes: &[f32]) {
    let largest = sizes.iter().copied().fold(f32::MIN_POSITIVE, larger);
    shares.iter_mut().zip(sizes).for_each(|(share, size)| *share = larger(*share, size / largest));
}

/// The inputs whose channels, if all were scaled alike, would scale the output's in the same way.
fn commuting_inputs(graph: &Graph, node: &Node) -> Vec<ValueId> {
    let inputs = Vec::from_iter(real_inputs(graph, node).into_iter().map(|(_, input)| input));
    let (&[output], Some(&first)) = (&node.outputs[..], inputs.first()) else { return Vec::new() };
    let (rank, width) = (graph[first].shape.len() as i64, channels(graph, output));
    let integers =
        |position| node.input(position).and_then(|input| graph[input].tensor().ok()?.to_i64().ok());
    let is_last = |axis: i64| axis == -1 || axis == rank - 1;
    let joined = match node.code {
        Op::ADD | Op::SUB | Op::MAXIMUM | Op::MINIMUM => inputs,
        Op::CONCATENATION if !is_last(node.options::<ConcatenationOptions>().axis.into()) => inputs,
        Op::MUL if inputs.len() == 2 && first != inputs[1] => {
            let size = |input: &&ValueId| (!graph[**input].is_constant(), graph[**input].len());
            inputs.iter().rev().max_by_key(size).into_iter().copied().collect()
        }
        Op::MEAN | Op::SUM | Op::REDUCE_MAX
            if integers(1).is_some_and(|axes| !axes.into_iter().any(is_last)) =>
        {
            inputs
        }
        Op::PAD | Op::PADV2 | Op::MIRROR_PAD => {
            let fill = node.input(2).map_or(Some(vec![0.0]), |fill| floats(graph, fill));
            let is_neutral =
                fill.is_some_and(|fill| fill.iter().all(|x| *x == 0.0 || x.abs() > 1e30));
            let appends = |pads: Vec<i64>| matches!(pads[..], [.., 0, after] if after == 0 || node.code == Op::PAD);
            return Vec::from_iter(
                (is_neutral && integers(1).is_some_and(appends)).then_some(first),
            );
        }
        Op::RELU
        | Op::LEAKY_RELU
        | Op::PRELU
        | Op::MAX_POOL_2D
        | Op::AVERAGE_POOL_2D
        | Op::RESHAPE
        | Op::SQUEEZE
        | Op::EXPAND_DIMS
        | Op::RESIZE_BILINEAR
        | Op::RESIZE_NEAREST_NEIGHBOR
        | Op::SPACE_TO_BATCH_ND
        | Op::BATCH_TO_SPACE_ND => vec![first],
        _ => Vec::new(),
    };
    let fits =
        joined.iter().all(|&input| !graph[input].is_constant() && channels(graph, input) == width);
    if fits { joined } else { Vec::new() }
}
