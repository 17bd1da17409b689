//! Moves scale between the input channels of dynamic dense layers and their weights.
//!
//! With int8 weights, a few large channels after a norm make the input's rounding coarse, so they
//! are shrunk. With fewer bits the weights' rounding dominates, and the columns that meet large
//! inputs are enlarged to be rounded more finely. Either way the input is divided by a factor for
//! each channel, in a constant gain if one is at hand and otherwise in a new MUL.

use std::collections::HashSet;
use std::collections::hash_map::{Entry, HashMap};

use ndarray::{Array1, Axis};
use rayon::prelude::*;

use crate::model::ir::{Graph, GraphId, Links, Model, NodeId, NodeKey, ValueId, ValueKey};
use crate::model::schema::{ActivationFunctionType as Activation, BuiltinOperator as Op};
use crate::model::tensor::Store;
use crate::quantizer::analysis::{WeightId, Weights, is_normalized, norm_ends};
use crate::quantizer::calibrate::{Statistics, pooled_moments};
use crate::quantizer::plan::Forms;
use crate::quantizer::rewrite::edit::{
    apply, floats, is_on_a_grid, revised, scaled_weights, set_input, vector,
};
use crate::quantizer::tuning::Tuning;
use crate::runtime::kernels::lanes::larger;
use crate::runtime::ops::{Compute, LayerKind, LayerView, WeightType};
use crate::support::error::Result;
use crate::support::partition::Partition;

/// Layers that share an input or weights must take the same factors.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Member {
    Layer(NodeKey),
    Input(ValueKey),
    Weights(WeightId),
}

#[derive(Clone, Copy)]
struct Layer {
    key: NodeKey,
    view: LayerView,
    weight: WeightId,
}

/// Returns how many layers changed.
pub fn smooth(
    model: &mut Model,
    statistics: &mut Statistics,
    forms: &Forms,
    tuning: &Tuning,
    store: &Store,
) -> Result<usize> {
    let mut partition = Partition::default();
    let mut layers = HashMap::new();
    for (weight, users) in Weights::of(model).iter() {
        for &(key, view) in users {
            partition.join(Member::Layer(key), Member::Input((key.0, view.input)));
            partition.join(Member::Layer(key), Member::Weights(weight));
            layers.insert(key, Layer { key, view, weight });
        }
    }
    let links = Vec::from_iter(model.graphs.iter().map(Graph::links));
    let norms =
        model.graphs.iter().zip(&links).map(|(graph, links)| norm_ends(graph, links)).collect();
    let smoother = Smoother { model, links: &links, norms, statistics, forms, tuning };
    let prepare = |members: &Vec<Member>| {
        let layer = |member: &Member| match member {
            Member::Layer(key) => Some(layers[key]),
            _ => None,
        };
        let layers = Vec::from_iter(members.iter().filter_map(layer));
        let Some(factors) = smoother.factors(&layers)? else { return Ok(None) };
        let mut scaled = HashMap::new();
        for Layer { key: (id, _), view, weight } in &layers {
            if let Entry::Vacant(slot) = scaled.entry(*weight) {
                slot.insert(scaled_weights(
                    &smoother.model[*id],
                    view,
                    None,
                    Some(&factors),
                    store,
                )?);
            }
        }
        let with_weights = |layer: &Layer| (*layer, scaled[&layer.weight].clone());
        Ok(Some((Vec::from_iter(layers.iter().map(with_weights)), factors)))
    };
    let groups: Vec<Result<_>> = partition.classes().par_iter().map(prepare).collect();
    let mut pending = HashMap::new();
    for group in groups {
        let Some((layers, factors)) = group? else { continue };
        let gains = Vec::from_iter(factors.iter().map(|factor| factor.recip()));
        for (Layer { key: (id, at), view, .. }, weights) in layers {
            let weights = model[id].add_value(weights);
            set_input(&mut model[id][at], view.layer.weights, weights);
            pending.insert((id, at), gains.clone());
        }
    }
    for (index, graph) in model.graphs.iter_mut().enumerate() {
        scale_inputs(graph, GraphId::new(index), &links[index], &pending, statistics)?;
    }
    Ok(pending.len())
}

struct Smoother<'a> {
    model: &'a Model,
    /// For each graph.
    links: &'a [Links],
    norms: Vec<HashSet<NodeId>>,
    statistics: &'a Statistics,
    forms: &'a Forms,
    tuning: &'a Tuning,
}

impl Smoother<'_> {
    /// What to multiply the columns of these layers by, if they are to be smoothed.
    fn factors(&self, layers: &[Layer]) -> Result<Option<Vec<f32>>> {
        let Layer { key: key @ (id, _), view, .. } = layers[0];
        let width = view.depth;
        if !layers.iter().all(|layer| self.is_free(layer, width)) {
            return Ok(None);
        }
        let is_sub_byte =
            self.forms[&key].form.weights.is_some_and(|(dtype, _)| dtype < WeightType::Int8);
        let follows_norm = is_normalized(
            &self.model[id],
            &self.links[id.index()],
            &self.norms[id.index()],
            view.input,
        );
        if !is_sub_byte && !follows_norm {
            return Ok(None);
        }
        let inputs = layers.iter().map(|layer| (layer.key.0, layer.view.input));
        let inputs = inputs.filter(|key| {
            self.statistics.get(key).is_some_and(|profile| profile.channels().len() == width)
        });
        let Some(moments) = pooled_moments(self.statistics, inputs, width) else { return Ok(None) };

        // With few bits the sizes are energies, and otherwise peaks.
        let mut columns = Array1::<f32>::zeros(width);
        let mut counted = HashSet::new();
        for layer in layers.iter().filter(|layer| counted.insert(layer.weight)) {
            let tensor = self.model[layer.key.0][layer.view.weights].tensor()?;
            for row in layer.view.matrix(&tensor)?.axis_iter(Axis(0)) {
                if is_sub_byte {
                    columns.zip_mut_with(&row, |sum, w| *sum += w * w);
                } else {
                    columns.zip_mut_with(&row, |peak, w| *peak = larger(*peak, w.abs()));
                }
            }
        }
        let inputs = Vec::from_iter(
            moments.iter().map(|m| if is_sub_byte { m.mean_square } else { m.peak }),
        );
        let exponent = if is_sub_byte {
            self.tuning.sub_byte_smoothing_strength / 2.0
        } else {
            self.tuning.smoothing_strength
        };
        // A channel that was all but silent must not be enlarged without bound.
        let floor = if is_sub_byte { 1e-4 } else { 0.05 };
        let [inputs, columns] = [inputs, columns.to_vec()].map(|sizes| {
            let least = floor * median(&sizes);
            Vec::from_iter(sizes.into_iter().map(|size| size.max(least)))
        });
        let factors = Vec::from_iter(
            inputs.iter().zip(columns).map(|(input, column)| (input / column).powf(exponent)),
        );
        let middle = median(&factors);
        Ok(factors.iter().map(|factor| Some(factor / middle).filter(|f| f.is_normal())).collect())
    }

    fn is_free(&self, Layer { key, view, .. }: &Layer, width: usize) -> bool {
        let graph = &self.model[key.0];
        view.kind() == LayerKind::Dense
            && self.forms.get(key).is_some_and(|choice| choice.form.compute == Compute::Dynamic)
            && view.depth == width
            && graph[view.input].shape.last() == Some(&width)
            && !graph[view.input].is_constant()
            && !is_on_a_grid(&graph[view.weights])
    }
}

fn median(values: &[f32]) -> f32 {
    *values.to_vec().select_nth_unstable_by(values.len() / 2, f32::total_cmp).1
}

/// Multiplies the input of each pending layer by its gains.
fn scale_inputs(
    graph: &mut Graph,
    id: GraphId,
    links: &Links,
    pending: &HashMap<NodeKey, Vec<f32>>,
    statistics: &mut Statistics,
) -> Result<()> {
    let mut scaled = HashMap::new();
    graph.rewrite(|graph, at| {
        let (Some(gains), Some(input)) = (pending.get(&(id, at)), graph[at].input(0)) else {
            return Ok(true);
        };
        if let Entry::Vacant(slot) = scaled.entry(input) {
            let is_ours = |reader: &NodeId| pending.contains_key(&(id, *reader));
            let is_private = links.readers(input).iter().all(is_ours) && !links.is_output(input);
            let mut result = input;
            if !(is_private && fold_into_gain(graph, links, input, gains)?) {
                let constant = vector(graph, input, "_smoothing", gains)?;
                result = apply(graph, Op::MUL, &[input, constant], input, "_smoothed");
            }
            if let Some(mut profile) = statistics.get(&(id, input)).cloned() {
                profile.scale(gains);
                statistics.insert((id, result), profile);
            }
            slot.insert(result);
        }
        graph[at].inputs[0] = Some(scaled[&input]);
        Ok(true)
    })
}

/// Returns whether `value` is a product with a constant for each channel, which now has the gains.
fn fold_into_gain(graph: &mut Graph, links: &Links, value: ValueId, gains: &[f32]) -> Result<bool> {
    let is_product =
        |at: &NodeId| graph[*at].code == Op::MUL && graph[*at].activation() == Activation::NONE;
    let Some(product) = links.producer(value).filter(is_product) else { return Ok(false) };
    for position in 0..2 {
        let is_per_channel = |c: &ValueId| {
            graph[*c].len() == gains.len() && graph[*c].shape.last() == Some(&gains.len())
        };
        if let Some(constant) = graph[product].input(position).filter(is_per_channel)
            && let Some(old) = floats(graph, constant)
        {
            let new = revised(
                graph,
                constant,
                &Vec::from_iter(old.iter().zip(gains).map(|(a, b)| a * b)),
            )?;
            set_input(&mut graph[product], position, new);
            return Ok(true);
        }
    }
    Ok(false)
}
