//! Moves scale between the input channels of dynamic dense layers and their weights.
//!
//! With int8 weights, a few large channels after a norm make the input's rounding coarse, so they
//! are shrunk. With fewer bits the weights' rounding dominates, and the columns that meet large
//! inputs are enlarged to be rounded more finely. Either way the input is divided by a factor for
//! each channel, in a constant gain if one is at hand and otherwise in a new MUL.

use std::collections::hash_map::{Entry, HashMap};

use ndarray::{Array1, Axis};
use rayon::prelude::*;

use crate::model::ir::{Graph, GraphId, Links, Model, NodeId, NodeKey, ValueId, ValueKey};
use crate::model::schema::{ActivationFunctionType as Activation, BuiltinOperator as Op};
use crate::model::tensor::Store;
use crate::quantizer::calibrate::Statistics;
use crate::quantizer::plan::{Forms, is_normalized};
use crate::quantizer::rewrite::edit::{
    BufferKey, apply, floats, is_on_a_grid, revised, scaled_weights, set_input, vector,
};
use crate::runtime::kernels::lanes::larger;
use crate::runtime::ops::{Compute, LayerKind, LayerView, WeightType};
use crate::support::error::Result;
use crate::support::partition::Partition;

const SUB_BYTE_EXPONENT: f32 = 0.3;

/// Layers that share an input or weights must take the same factors.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Member {
    Layer(NodeKey),
    Input(ValueKey),
    Weights(BufferKey),
}

/// Returns whether anything changed.
pub fn smooth(
    model: &mut Model,
    statistics: &mut Statistics,
    forms: &Forms,
    store: &Store,
) -> Result<bool> {
    let views = HashMap::<NodeKey, LayerView>::from_iter(LayerView::all(model));
    let mut partition = Partition::default();
    for (key @ (id, _), view) in LayerView::all(model) {
        partition.join(Member::Layer(key), Member::Input((id, view.input)));
        partition.join(Member::Layer(key), Member::Weights(model[id][view.weights].buffer_key()));
    }
    let links = Vec::from_iter(model.graphs.iter().map(Graph::links));
    let prepare = |members: &Vec<Member>| {
        let layer = |member: &Member| match *member {
            Member::Layer(key) => Some((key, views[&key])),
            _ => None,
        };
        let layers = Vec::from_iter(members.iter().filter_map(layer));
        let Some(factors) = factors(model, &links, statistics, forms, &layers)? else {
            return Ok(None);
        };
        let mut scaled = HashMap::new();
        for ((id, _), view) in &layers {
            if let Entry::Vacant(slot) = scaled.entry(model[*id][view.weights].buffer_key()) {
                slot.insert(scaled_weights(&model[*id], view, None, Some(&factors), store)?);
            }
        }
        let weights = |&(key @ (id, _), view): &(NodeKey, LayerView)| {
            (key, view, scaled[&model[id][view.weights].buffer_key()].clone())
        };
        Ok(Some((Vec::from_iter(layers.iter().map(weights)), factors)))
    };
    let groups: Vec<Result<_>> = partition.classes().par_iter().map(prepare).collect();
    let mut pending = HashMap::new();
    for group in groups {
        let Some((layers, factors)) = group? else { continue };
        let gains = Vec::from_iter(factors.iter().map(|factor| factor.recip()));
        for ((id, at), view, weights) in layers {
            let weights = model[id].add_value(weights);
            set_input(&mut model[id][at], view.layer.weights, weights);
            pending.insert((id, at), gains.clone());
        }
    }
    for (index, graph) in model.graphs.iter_mut().enumerate() {
        scale_inputs(graph, GraphId::new(index), &links[index], &pending, statistics)?;
    }
    Ok(!pending.is_empty())
}

/// What to multiply the columns of these layers by, if they are to be smoothed.
fn factors(
    model: &Model,
    links: &[Links],
    statistics: &Statistics,
    forms: &Forms,
    layers: &[(NodeKey, LayerView)],
) -> Result<Option<Vec<f32>>> {
    let width = layers[0].1.depth;
    let is_free = |(key @ (id, _), view): &(NodeKey, LayerView)| {
        let graph = &model[*id];
        view.kind() == LayerKind::Dense
            && forms.get(key).is_some_and(|choice| choice.form.compute == Compute::Dynamic)
            && (view.depth, graph[view.input].shape.last()) == (width, Some(&width))
            && !graph[view.input].is_constant()
            && !is_on_a_grid(&graph[view.weights])
    };
    let profiled = layers.iter().find_map(|&(key @ (id, _), view)| {
        let profile = statistics
            .get(&(id, view.input))
            .filter(|p| p.rows > 0.0 && p.channels().len() == width)?;
        Some((key, view, profile.moments(width)))
    });
    let Some((key @ (id, _), first, moments)) = profiled.filter(|_| layers.iter().all(is_free))
    else {
        return Ok(None);
    };
    let is_sub_byte = forms[&key].form.weights.is_some_and(|(dtype, _)| dtype < WeightType::Int8);
    if !is_sub_byte && !is_normalized(&model[id], &links[id.index()], first.input) {
        return Ok(None);
    }
    let mut columns = Array1::<f32>::zeros(width);
    for (_, view) in layers.iter().filter(|((owner, _), _)| *owner == id) {
        let tensor = model[id][view.weights].tensor()?;
        for row in view.matrix(&tensor)?.axis_iter(Axis(0)) {
            match is_sub_byte {
                true => columns.zip_mut_with(&row, |sum, w| *sum += w * w),
                false => columns.zip_mut_with(&row, |peak, w| *peak = larger(*peak, w.abs())),
            }
        }
    }
    let inputs =
        Vec::from_iter(moments.iter().map(|m| if is_sub_byte { m.mean_square } else { m.peak }));
    let (floor, exponent) = if is_sub_byte { (1e-4, SUB_BYTE_EXPONENT / 2.0) } else { (0.05, 0.5) };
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
