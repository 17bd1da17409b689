//! Evens out the channels of activations, which must share one scale.
//!
//! Values joined by operators that commute with a positive factor on each channel form a group. The
//! layers that write the group divide by the factors and those that read it multiply by them, so
//! the model's function stays. Even activations mean uneven weights in the readers, so each group
//! takes the factors with the least estimated error of both kinds.

mod factors;
mod groups;

use std::collections::{BTreeMap, HashMap};

use rayon::prelude::*;

use crate::model::ir::{Graph, GraphId, Model, Node, NodeId, ValueId};
use crate::model::tensor::Store;
use crate::quantizer::calibrate::Statistics;
use crate::quantizer::plan::{Forms, Policy, Sensitivity};
use crate::quantizer::rewrite::edit::{is_on_a_grid, revised, scaled_weights, set_input};
use crate::runtime::ops::LayerView;
use crate::support::error::Result;

/// Returns whether anything changed. With `through_relu6`, the model's function stays only for inputs
/// like those that it was calibrated on.
pub fn equalize(
    model: &mut Model,
    statistics: &mut Statistics,
    sensitivity: &Sensitivity,
    forms: &Forms,
    policy: &Policy,
    through_relu6: bool,
    store: &Store,
) -> Result<bool> {
    let mut uses = HashMap::<_, usize>::new();
    LayerView::all(model)
        .for_each(|((id, _), w)| *uses.entry(model[id][w.weights].buffer_key()).or_default() += 1);
    let mut changed = false;
    for id in (0..model.graphs.len()).map(GraphId::new) {
        let graph = &model[id];
        let is_free = |(at, node): (NodeId, &Node)| {
            let view = LayerView::of(graph, node).filter(|view| view.is_affine(graph))?;
            let weights = &graph[view.weights];
            let form = forms.get(&(id, at))?.form;
            (form.compute.is_integer()
                && uses[&weights.buffer_key()] == 1
                && !is_on_a_grid(weights))
            .then_some((at, view))
        };
        let layers = graph.nodes().filter_map(is_free).collect();
        let equalizer =
            Equalizer { id, graph, statistics, sensitivity, forms, policy, through_relu6, layers };
        let groups = equalizer.groups();
        let chosen: Vec<_> = groups.par_iter().map(|group| equalizer.factors(group)).collect();
        let layers = equalizer.layers;
        let mut factors = HashMap::new();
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

type Layers = BTreeMap<NodeId, LayerView>;

fn apply(
    graph: &mut Graph,
    layers: &Layers,
    factors: &HashMap<ValueId, Vec<f32>>,
    store: &Store,
) -> Result<()> {
    let scale = |(&at, view): (&NodeId, &LayerView)| {
        let rows = factors.get(&view.output).map(|r| reciprocals(r));
        let columns = factors.get(&view.input);
        (rows.is_some() || columns.is_some()).then(|| {
            let weights =
                scaled_weights(graph, view, rows.as_deref(), columns.map(Vec::as_slice), store);
            (at, *view, weights, rows)
        })
    };
    for (at, view, weights, rows) in layers.par_iter().filter_map(scale).collect::<Vec<_>>() {
        let weights = graph.add_value(weights?);
        set_input(&mut graph[at], view.layer.weights, weights);
        if let (Some(bias), Some(position), Some(rows)) = (view.bias, view.layer.bias, rows) {
            let scaled =
                Vec::from_iter(view.bias_values(graph)?.iter().zip(rows).map(|(b, gain)| b * gain));
            let bias = revised(graph, bias, &scaled)?;
            set_input(&mut graph[at], position, bias);
        }
    }
    Ok(())
}

struct Equalizer<'a> {
    id: GraphId,
    graph: &'a Graph,
    statistics: &'a Statistics,
    sensitivity: &'a Sensitivity,
    forms: &'a Forms,
    policy: &'a Policy,
    through_relu6: bool,
    /// The layers whose weights may change.
    layers: Layers,
}
