//! Orders the ways to raise precision by the error that each removes for what it costs.
//!
//! Each step builds on those before it, so a search for any goal has only their count to find.

use std::collections::HashMap;

use super::noise::{Kind, NoiseSource};
use crate::model::ir::{Model, NodeKey};
use crate::quantizer::plan::{CalibratedModel, Forms, Planner, Policy, Promotions, weight_bytes};
use crate::runtime::ops::{Compute, Form, Granularity, LayerView, WeightType};

/// Beyond this many steps, several moves are made for each look at the gains.
const MOST_ROUNDS: usize = 400;

/// Which moves are allowed, and what they cost.
#[derive(Clone, Copy)]
pub struct Terms {
    /// The cost of taking all layers out of int8, against that of doubling the weights' bytes.
    /// None forbids it.
    pub speed: Option<f64>,
    /// The widest type for weights.
    pub weights: WeightType,
    /// The bytes by which the weights may grow.
    pub bytes: f64,
    /// The least share of the remaining noise for which a layer may leave int8.
    pub least_gain: f64,
}

impl Terms {
    /// Any move, at this cost of speed.
    pub fn unlimited(speed: f64) -> Self {
        Self { speed: Some(speed), weights: WeightType::Fp16, bytes: f64::MAX, least_gain: 0.0 }
    }
}

pub struct PromotionOrder {
    steps: Vec<Vec<(NodeKey, Form)>>,
    /// The estimated noise after each count of steps, from none to all.
    pub noise: Vec<f64>,
}

struct Promoter<'a> {
    planner: &'a Planner<'a>,
    policy: &'a Policy,
    terms: Terms,
    sources: &'a [NoiseSource],
    /// For each source, its noise for a level of 1.
    factors: Vec<f64>,
    touching: HashMap<NodeKey, Vec<usize>>,
    forms: HashMap<NodeKey, Form>,
    /// Each layer with its share of the model's work.
    layers: HashMap<NodeKey, (LayerView, f64)>,
    total_bytes: f64,
}

struct Move {
    changes: Vec<(NodeKey, Form)>,
    gain: f64,
    bytes: f64,
    slowdown: f64,
}

impl PromotionOrder {
    pub fn new(
        calibrated: &CalibratedModel,
        policy: &Policy,
        forms: &Forms,
        sources: &[NoiseSource],
        terms: Terms,
    ) -> Self {
        let planner = calibrated.planner(policy);
        let mut promoter =
            Promoter::new(&calibrated.model, &planner, policy, forms, sources, terms);
        let mut noise: f64 = sources.iter().map(|source| source.noise).sum();
        let mut order = Self { steps: Vec::new(), noise: vec![noise] };
        let mut spare = terms.bytes;
        loop {
            let allowed = |step: &Move, noise: f64, spare: f64| {
                step.gain > 0.0
                    && step.bytes <= spare
                    && (step.slowdown == 0.0 || step.gain >= terms.least_gain * noise)
            };
            let moves = sources.iter().map(|source| (source, promoter.raise(source)));
            let moves = moves.filter(|(_, step)| allowed(step, noise, spare));
            let mut ranked = Vec::from_iter(
                moves.map(|(source, step)| (step.gain / promoter.cost(&step), source)),
            );
            if ranked.is_empty() {
                return order;
            }
            ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
            for (_, source) in ranked.into_iter().take(sources.len().div_ceil(MOST_ROUNDS)) {
                let step = promoter.raise(source);
                if allowed(&step, noise, spare) {
                    noise = (noise - step.gain).max(0.0);
                    spare -= step.bytes;
                    promoter.forms.extend(step.changes.iter().copied());
                    order.steps.push(step.changes);
                    order.noise.push(noise);
                }
            }
        }
    }

    pub fn first(&self, count: usize) -> Promotions {
        let mut promotions = Promotions::new();
        // Unlike collecting, this keeps the last form of a node that is raised twice.
        promotions.extend(self.steps[..count].iter().flatten().copied());
        promotions
    }

    pub fn all(&self) -> Promotions {
        self.first(self.steps.len())
    }
}

impl<'a> Promoter<'a> {
    fn new(
        model: &Model,
        planner: &'a Planner,
        policy: &'a Policy,
        forms: &Forms,
        sources: &'a [NoiseSource],
        terms: Terms,
    ) -> Self {
        let forms = HashMap::<NodeKey, Form>::from_iter(
            forms.iter().map(|(&key, choice)| (key, choice.form)),
        );
        let layers = Vec::from_iter(
            LayerView::all(model).map(|(key, view)| (key, view, view.macs(&model[key.0]))),
        );
        let macs = layers.iter().map(|layer| layer.2).sum::<f64>().max(1.0);
        let total_bytes = layers
            .iter()
            .map(|(key, view, _)| weight_bytes(view, forms[key]) as f64)
            .sum::<f64>()
            .max(1.0);
        let share = |own: f64| (own / macs + 1.0 / layers.len() as f64) / 2.0;
        let layers = layers.iter().map(|&(key, view, own)| (key, (view, share(own)))).collect();
        let mut touching = HashMap::<NodeKey, Vec<usize>>::new();
        for (index, source) in sources.iter().enumerate() {
            source.nodes.iter().for_each(|&node| touching.entry(node).or_default().push(index));
        }
        let factors = sources
            .iter()
            .map(|source| source.noise / source.level(|node| forms[&node]).max(1e-30))
            .collect();
        Self { planner, policy, terms, sources, factors, touching, forms, layers, total_bytes }
    }

    /// The next form of a node that makes less of this kind of noise.
    fn next_form(&self, node: NodeKey, kind: Kind) -> Option<Form> {
        if self.policy.fixed.contains_key(&node) {
            return None;
        }
        let form = self.forms[&node];
        let wanted = match (kind, form.compute) {
            (Kind::Weights, _) => self.with_wider_weights(form)?,
            (_, Compute::Float) | (Kind::Activation(..), Compute::Dynamic) => return None,
            _ => Form { compute: self.policy.mode.finer()?, ..form },
        };
        let next = self.planner.settle(node, wanted).ok()?;
        let keeps_terms = next.compute == form.compute || self.terms.speed.is_some();
        (next != form && keeps_terms).then_some(next)
    }

    fn with_wider_weights(&self, form: Form) -> Option<Form> {
        let (dtype, granularity) = form.weights?;
        let granularity = match granularity {
            Granularity::Block(_) => Granularity::Channel,
            _ => self.policy.granularity,
        };
        let wider = match dtype {
            WeightType::Int2 => Form { weights: Some((WeightType::Int4, granularity)), ..form },
            WeightType::Int4 => Form { weights: Some((WeightType::Int8, granularity)), ..form },
            WeightType::Int8 if self.policy.mode.finer() == Some(Compute::Float) => Form::FP16,
            WeightType::Int8 | WeightType::Fp16 => return None,
        };
        wider.weights.is_some_and(|(dtype, _)| dtype <= self.terms.weights).then_some(wider)
    }

    fn raise(&self, source: &NoiseSource) -> Move {
        let changes = source
            .nodes
            .iter()
            .filter_map(|&node| Some((node, self.next_form(node, source.kind)?)));
        let changes = Vec::from_iter(changes);
        let after = |node: NodeKey| {
            changes
                .iter()
                .find(|change| change.0 == node)
                .map_or(self.forms[&node], |change| change.1)
        };
        let mut affected =
            Vec::from_iter(changes.iter().flat_map(|(node, _)| &self.touching[node]).copied());
        affected.sort_unstable();
        affected.dedup();
        let gain = |index: usize| {
            let source = &self.sources[index];
            self.factors[index] * (source.level(|node| self.forms[&node]) - source.level(after))
        };
        let gain = affected.into_iter().map(gain).sum();
        let mut bytes = 0.0;
        let mut slowdown = 0.0;
        for (node, form) in &changes {
            let (Some((view, share)), old) = (self.layers.get(node), self.forms[node]) else {
                continue;
            };
            bytes += weight_bytes(view, *form) as f64 - weight_bytes(view, old) as f64;
            slowdown += if form.compute == old.compute { 0.0 } else { *share };
        }
        if let Kind::Weights = source.kind {
            bytes /= changes.len().max(1) as f64;
        }
        Move { changes, gain, bytes, slowdown }
    }

    fn cost(&self, step: &Move) -> f64 {
        let conversions = if step.slowdown > 0.0 || step.bytes <= 0.0 {
            self.policy.tuning.node_cost * step.changes.len() as f64
        } else {
            0.0
        };
        step.bytes.max(0.0) / self.total_bytes
            + self.terms.speed.unwrap_or(0.0) * step.slowdown
            + conversions
    }
}
