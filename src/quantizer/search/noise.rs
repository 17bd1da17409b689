//! The places where a plan makes error, each with an estimate of its share at the outputs.

use std::collections::HashMap;

use ndarray::{Array1, ArrayView1, s};

use super::candidate::Draft;
use crate::model::ir::{NodeKey, ValueKey};
use crate::model::numeric::Codes;
use crate::quantizer::analysis::{real_inputs, real_outputs};
use crate::quantizer::plan::{CalibratedModel, Encoding, Sensitivity};
use crate::quantizer::tuning::Tuning;
use crate::quantizer::weights::PlannedLayer;
use crate::runtime::ops::{self, Compute, Form, LayerKind, LayerView, Scales, WeightType};
use crate::support::error::Result;
use crate::support::partition::Partition;

pub struct NoiseSource {
    pub kind: Kind,
    /// The nodes that must all be raised to silence it.
    pub nodes: Vec<NodeKey>,
    /// The relative error at the outputs, with the forms of the draft.
    pub noise: f64,
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// The rounding of a value, and of those that are only rearrangements of it.
    Activation(ValueKey, Encoding),
    /// The rounding of weights that these nodes share.
    Weights,
    /// The rounding that a dynamic layer does to its input.
    DynamicInput(ValueKey),
}

impl NoiseSource {
    /// How much noise the source makes where its nodes have the forms `form`, up to a constant.
    pub fn level(&self, form: impl Fn(NodeKey) -> Form) -> f64 {
        let level = |form: Form| match (self.kind, form.compute, form.weights) {
            (Kind::Activation(..), Compute::Int8, _)
            | (Kind::DynamicInput(_), Compute::Dynamic, _) => 1.0,
            (Kind::Activation(..), Compute::Int16, _) => 1e-4,
            (Kind::Weights, _, Some((WeightType::Fp16, _))) => 1e-8,
            (Kind::Weights, _, Some((dtype, _))) => {
                f64::from(Codes::signed(dtype.bits()).max).powi(-2)
            }
            _ => 0.0,
        };
        self.nodes.iter().map(|&node| level(form(node))).fold(0.0, f64::max)
    }
}

/// The sources of a draft, with noise estimated from the statistics. Without any, layers count alike.
pub fn sources(
    calibrated: &CalibratedModel,
    draft: &Draft,
    tuning: &Tuning,
) -> Result<Vec<NoiseSource>> {
    let unneeded = Sensitivity::default();
    let is_needed = calibrated.has_samples() || !draft.encodings.written.is_empty();
    let sensitivity = if is_needed { calibrated.sensitivity(tuning)? } else { &unneeded };
    let mut sources = activations(calibrated, sensitivity, draft);
    for users in PlannedLayer::by_weight(&calibrated.model, &draft.forms, &draft.encodings) {
        let noises = users
            .iter()
            .map(|user| layer_noise(calibrated, sensitivity, draft, user))
            .collect::<Result<Vec<_>>>()?;
        let nodes = users.iter().map(|user| user.key).collect();
        sources.push(NoiseSource {
            kind: Kind::Weights,
            nodes,
            noise: noises.iter().map(|noise| noise.0).sum(),
        });
        for (user, (_, noise)) in users.iter().zip(noises) {
            if user.compute == Compute::Dynamic && user.view.kind() != LayerKind::Table {
                let kind = Kind::DynamicInput((user.key.0, user.view.input));
                sources.push(NoiseSource { kind, nodes: vec![user.key], noise });
            }
        }
    }
    Ok(sources)
}

fn activations(
    calibrated: &CalibratedModel,
    sensitivity: &Sensitivity,
    draft: &Draft,
) -> Vec<NoiseSource> {
    let mut classes = Partition::default();
    let mut touching = HashMap::<ValueKey, Vec<NodeKey>>::new();
    let mut encodings = HashMap::new();
    for (&key @ (id, at), _) in
        draft.forms.iter().filter(|(_, choice)| choice.form.compute.is_integer())
    {
        let graph = &calibrated.model[id];
        let node = &calibrated.model[id][at];
        let inputs =
            real_inputs(graph, node).into_iter().filter(|&(_, input)| !graph[input].is_constant());
        let read =
            inputs.map(|(position, input)| (input, draft.encodings.read.get(&(key, position))));
        let written = real_outputs(graph, node)
            .map(|output| (output, draft.encodings.written.get(&(id, output))));
        let ports = Vec::from_iter(read.chain(written));
        let selects =
            ops::descriptor(node).is_some_and(|descriptor| descriptor.scales == Scales::Selected);
        let is_unary = real_inputs(graph, node)
            .iter()
            .filter(|(_, input)| !graph[*input].is_constant())
            .count()
            == 1;
        for &(value, encoding) in &ports {
            classes.join((id, value), (id, if selects && is_unary { ports[0].0 } else { value }));
            touching.entry((id, value)).or_default().push(key);
            encodings.entry((id, value)).or_insert((touching.len(), encoding));
        }
    }
    let mut sources = Vec::new();
    for class in classes.classes() {
        let Some((key, &(_, Some(&encoding)))) =
            class.iter().map(|key| (*key, &encodings[key])).min_by_key(|(_, seen)| seen.0)
        else {
            continue;
        };
        let mut nodes = Vec::from_iter(class.iter().flat_map(|key| &touching[key]).copied());
        nodes.sort();
        nodes.dedup();
        let sensitivity = sensitivity.of(key);
        let moments = calibrated
            .statistics
            .get(&key)
            .map(|profile| profile.moments(sensitivity.len()))
            .unwrap_or_default();
        let weight: f32 = sensitivity.iter().zip(moments).map(|(g, m)| g * m.nonzero).sum();
        let noise = f64::from(weight) * f64::from(encoding.affine.scale).powi(2) / 12.0;
        sources.push(NoiseSource { kind: Kind::Activation(key, encoding), nodes, noise });
    }
    sources
}

/// The noise from a layer's weights, and from rounding its input on each call.
fn layer_noise(
    calibrated: &CalibratedModel,
    sensitivity: &Sensitivity,
    draft: &Draft,
    layer: &PlannedLayer,
) -> Result<(f64, f64)> {
    let LayerView { depth, rows, output, input, .. } = layer.view;
    let (id, at) = layer.key;
    let steps = f64::from(layer.grid.codes.max);
    let Some(moments) = PlannedLayer::input_moments(&[*layer], &calibrated.statistics) else {
        return Ok((steps.powi(-2), 1e-5));
    };

    let after =
        sensitivity.before_activation((id, output), &layer.graph[at], &calibrated.statistics, rows);
    let variances = Array1::from_iter(moments.iter().map(|m| m.variance()));
    let exact = layer.source().tensor()?;
    let rounded = draft.parameters[&layer.key][0].1.real()?;
    let squares = (&layer.view.matrix(&exact)? - &layer.view.matrix(&rounded)?)
        .mapv_into(|error| error * error);
    let row = |(row, squares): (usize, ArrayView1<f32>)| {
        let variances = variances.slice(s![layer.view.channels_of(row)]);
        f64::from(
            after[row]
                * squares
                    .exact_chunks(depth)
                    .into_iter()
                    .map(|tap| tap.dot(&variances))
                    .sum::<f32>(),
        )
    };
    let weights = squares.rows().into_iter().enumerate().map(row).sum();
    // One row's range is about half of that of all samples.
    let step = f64::from(moments.iter().map(|m| m.peak).fold(0.0, f32::max)) / 255.0;
    Ok((weights, f64::from(sensitivity.of((id, input)).iter().sum::<f32>()) * step * step / 12.0))
}
