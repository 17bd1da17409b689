//! Which layers are refitted, on which samples, and at how many positions.
//!
//! This is settled before calibration, which must record the outputs that the refit aims at.

use std::collections::BTreeMap;

use crate::data::feed::Feed;
use crate::model::ir::{Graph, GraphId, Model, NodeKey};
use crate::quantizer::calibrate::Subsample;
use crate::quantizer::plan::Forms;
use crate::quantizer::tuning::Tuning;
use crate::runtime::interpreter::has_resources;
use crate::runtime::ops::{LayerKind, LayerView, WeightType};
use crate::support::sampling::spread_over;

/// The bytes of activations that a sweep may hold, and of float outputs that it may aim at.
const ACTIVATION_BYTES: usize = 320 << 20;
const TRACE_BYTES: f64 = (256 << 20) as f64;
const LEAST_SAMPLES: usize = 8;
const MOST_SAMPLES: usize = 256;
/// Dynamic layers are transformers' mostly, whose samples hold many rows each.
const MOST_DYNAMIC_SAMPLES: usize = 64;
/// The moments of wider layers would take gigabytes.
const MOST_COLUMNS: usize = 16384;

pub struct Scope {
    pub feed: Feed,
    /// Sorted indices into the feed.
    pub samples: Vec<usize>,
    pub layers: BTreeMap<NodeKey, Subsample>,
    /// Whether state runs from sample to sample, which then cannot advance together.
    pub has_state: bool,
}

impl Scope {
    /// `candidates` are the samples that are not held back.
    pub fn new(
        model: &Model,
        forms: &Forms,
        feed: &Feed,
        candidates: &[usize],
        tuning: &Tuning,
    ) -> Self {
        let id = feed.entry.graph;
        let graph = &model[feed.entry.graph];
        let has_state = has_resources(model, id);
        let fitted = |(key, view): (NodeKey, LayerView)| {
            let (dtype, _) = forms.get(&key)?.form.weights?;
            let fits = key.0 == id
                && !has_state
                && dtype != WeightType::Fp16
                && view.columns() <= MOST_COLUMNS;
            (fits && view.is_affine(graph)).then_some((key, view, dtype))
        };
        let mut layers = Vec::from_iter(LayerView::all(model).filter_map(fitted));
        let is_static = |key: &NodeKey| forms[key].form.compute.is_integer();
        let most = if layers.iter().any(|layer| is_static(&layer.0)) {
            MOST_SAMPLES
        } else {
            MOST_DYNAMIC_SAMPLES
        };
        let samples = affordable(model, forms, id, candidates, most);

        let rows = |view: &LayerView, dtype| wanted_rows(graph, view, dtype, samples.len());
        let cost = |&(_, view, dtype): &(NodeKey, LayerView, WeightType)| {
            let [n, k, o] =
                [rows(&view, dtype), view.columns(), view.rows].map(|count| count as f64);
            if dtype < WeightType::Int8 {
                0.0
            } else {
                view.groups as f64 * k * k * (n / 2.0 + k / 6.0) + o * k * (n + 1.5 * k)
            }
        };
        let pass = layers.iter().map(|(_, view, _)| view.macs(graph)).sum::<f64>()
            * candidates.len().min(MOST_SAMPLES) as f64;
        let mut allowance = tuning.int8_refit_allowance.max(tuning.int8_refit_share * pass);
        layers.sort_by(|a, b| cost(a).total_cmp(&cost(b)));
        layers.retain(|layer| {
            allowance -= cost(layer);
            allowance >= 0.0
        });

        let traced = layers.iter().filter(|layer| is_static(&layer.0));
        let share = TRACE_BYTES
            / traced
                .map(|(_, view, dtype)| (4 * view.rows * rows(view, *dtype)) as f64)
                .sum::<f64>();
        let spread = |(key, view, dtype): (NodeKey, LayerView, WeightType)| {
            let rows =
                rows(&view, dtype) as f64 * if is_static(&key) { share.min(1.0) } else { 1.0 };
            (key, Subsample { per_sample: (rows / samples.len() as f64).ceil().max(1.0) as usize })
        };
        Self {
            layers: layers.into_iter().map(spread).collect(),
            feed: feed.clone(),
            samples,
            has_state,
        }
    }
}

/// A spread of at most `most` of `samples`, whose activations fit in memory together.
pub fn affordable(
    model: &Model,
    forms: &Forms,
    id: GraphId,
    samples: &[usize],
    most: usize,
) -> Vec<usize> {
    let bytes = |(key, view): (NodeKey, LayerView)| {
        let dtype = forms.get(&key)?.form.compute.dtype();
        dtype.bytes_for(&model[id][view.input].shape).ok()
    };
    // Something else is mostly alive beside a layer's input.
    let cut = LayerView::all(model)
        .filter(|(key, _)| key.0 == id)
        .filter_map(bytes)
        .max()
        .unwrap_or(0)
        .saturating_mul(3)
        / 2;
    let count = (ACTIVATION_BYTES / cut.max(1)).max(LEAST_SAMPLES).min(most);
    spread_over(samples, count)
}

/// The patches that estimate a layer's moments well enough, or as many as there are.
fn wanted_rows(graph: &Graph, view: &LayerView, dtype: WeightType, samples: usize) -> usize {
    let least =
        if dtype < WeightType::Int8 && view.kind() != LayerKind::Depthwise { 8192 } else { 2048 };
    let wanted = least.max(12 * view.columns());
    match graph[view.output].has_static_shape() {
        true => wanted.min(view.positions(graph).saturating_mul(samples)),
        false => wanted,
    }
}
