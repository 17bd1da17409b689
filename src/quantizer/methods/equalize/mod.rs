//! Evens out the channels of activations, which must share one scale: cross-layer equalization.
//!
//! Values joined by operators that commute with a positive factor on each channel form a group. The
//! layers that write the group divide by the factors and those that read it multiply by them, so
//! the model's function stays. Even activations mean uneven weights in the readers, so each group
//! takes the factors with the least estimated error of both kinds.

mod factors;
mod groups;

use std::collections::{BTreeMap, HashMap};

use rayon::prelude::*;

use crate::model::ir::{Model, NodeKey, ValueKey};
use crate::model::tensor::Store;
use crate::quantizer::analysis::Weights;
use crate::quantizer::calibrate::Statistics;
use crate::quantizer::plan::{CalibratedModel, Forms, Policy, Sensitivity};
use crate::quantizer::rewrite::edit::{is_on_a_grid, revised, scaled_weights, set_input};
use crate::runtime::ops::LayerView;
use crate::support::error::Result;

/// Rescales `model` and its `statistics`, which start as copies of those in `calibrated`. Returns
/// how many layers changed.
///
/// With `through_relu6`, the function stays only for inputs like those that were calibrated on.
pub fn equalize(
    model: &mut Model,
    statistics: &mut Statistics,
    calibrated: &CalibratedModel,
    forms: &Forms,
    policy: &Policy,
    through_relu6: bool,
) -> Result<usize> {
    let weights = Weights::of(model);
    let can_change = |&(key @ (id, _), view): &(NodeKey, LayerView)| {
        view.is_affine(&model[id])
            && forms.get(&key).is_some_and(|choice| choice.form.compute.is_integer())
            && !is_on_a_grid(&model[id][view.weights])
    };
    let free = Vec::from_iter(
        weights.iter().map(|(_, users)| users).filter(|users| users.iter().all(can_change)),
    );
    let equalizer = Equalizer {
        model: &calibrated.model,
        statistics: &calibrated.statistics,
        sensitivity: calibrated.sensitivity(&policy.tuning)?,

        forms,
        policy,
        through_relu6,
        layers: free.iter().copied().flatten().copied().collect(),
    };
    let groups = equalizer.groups(&free);
    let chosen: Vec<_> = groups.par_iter().map(|group| equalizer.factors(group)).collect();
    let mut factors = HashMap::new();
    for (group, chosen) in groups.iter().zip(chosen) {
        let Some(chosen) = chosen? else { continue };
        for &value in &group.values {
            let own = chosen[..channels(model, value)].to_vec();
            statistics.entry(value).and_modify(|profile| profile.scale(&reciprocals(&own)));
            factors.insert(value, own);
        }
    }
    apply(model, &free, &factors)
}

fn channels(model: &Model, (graph, value): ValueKey) -> usize {
    model[graph][value].shape.last().copied().unwrap_or(1)
}

fn reciprocals(factors: &[f32]) -> Vec<f32> {
    factors.iter().map(|factor| factor.recip()).collect()
}

/// The layers that read one weight.
type Users<'a> = &'a [(NodeKey, LayerView)];

/// All users of a weight have the same factors at their inputs, and at their outputs.
fn apply(
    model: &mut Model,
    free: &[Users],
    factors: &HashMap<ValueKey, Vec<f32>>,
) -> Result<usize> {
    let store = Store::default();
    let scale = |users: &Users| {
        let ((id, _), view) = users[0];
        let rows = factors.get(&(id, view.output)).map(|factors| reciprocals(factors));
        let columns = factors.get(&(id, view.input)).map(Vec::as_slice);
        let changes = rows.is_some() || columns.is_some();
        changes.then(|| (scaled_weights(&model[id], &view, rows.as_deref(), columns, &store), rows))
    };
    let scaled: Vec<_> = free.par_iter().map(scale).collect();
    let mut changed = 0;
    for (users, scaled) in free.iter().zip(scaled) {
        let Some((weights, rows)) = scaled else { continue };
        let weights = weights?;
        for &((id, at), view) in *users {
            let graph = &mut model[id];
            let weights = graph.add_value(weights.clone());
            set_input(&mut graph[at], view.layer.weights, weights);
            if let (Some(bias), Some(position), Some(rows)) = (view.bias, view.layer.bias, &rows) {
                let values = view.bias_values(graph)?;
                let values =
                    Vec::from_iter(values.iter().zip(rows).map(|(bias, gain)| bias * gain));
                let bias = revised(graph, bias, &values)?;
                set_input(&mut graph[at], position, bias);
            }
        }
        changed += users.len();
    }
    Ok(changed)
}

struct Equalizer<'a> {
    model: &'a Model,
    statistics: &'a Statistics,
    sensitivity: &'a Sensitivity,

    forms: &'a Forms,
    policy: &'a Policy,
    through_relu6: bool,
    /// The layers whose weights may change.
    layers: BTreeMap<NodeKey, LayerView>,
}
