//! Orders the ways to raise precision by the error that each removes for what it costs.
//!
//! Each rung includes those below it, so a search for any goal has only a height to find.

use std::collections::HashMap;

use super::noise::{Kind, NoiseSource};
use crate::model::ir::{Model, NodeKey};
use crate::quantizer::plan::{Forms, Planner, Policy, Promotions, weight_bytes};
use crate::runtime::ops::{Compute, Form, Granularity, LayerView, WeightType};

/// What any change to an operator costs, as a share of the model, for the conversions it may add.
const NODE_COST: f64 = 5e-4;
/// Beyond this many rungs, several moves are made for each look at the gains.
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

pub struct PromotionOrder {
    rungs: Vec<Vec<(NodeKey, Form)>>,
    /// The estimated noise at each height, from none of the rungs to all.
    pub noise: Vec<f64>,
}

struct Climber<'a> {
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
        model: &Model,
        planner: &Planner,
        policy: &Policy,
        forms: &Forms,
        sources: &[NoiseSource],
        terms: Terms,
    ) -> Self {
        let mut climber = Climber::new(model, planner, policy, forms, sources, terms);
        let mut noise: f64 = sources.iter().map(|source| source.noise).sum();
        let mut ladder = Self { rungs: Vec::new(), noise: vec![noise] };
        let mut spare = terms.bytes;
        loop {
            let allowed = |step: &Move, noise: f64, spare: f64| {
                step.gain > 0.0
                    && step.bytes <= spare
                    && (step.slowdown == 0.0 || step.gain >= terms.least_gain * noise)
            };
            let moves = sources.iter().map(|source| (source, climber.raise(source)));
            let moves = moves.filter(|(_, step)| allowed(step, noise, spare));
            let mut ranked = Vec::from_iter(
                moves.map(|(source, step)| (step.gain / climber.cost(&step), source)),
            );
            if ranked.is_empty() {
                return ladder;
            }
            ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
            for (_, source) in ranked.into_iter().take(sources.len().div_ceil(MOST_ROUNDS)) {
                let step = climber.raise(source);
                if allowed(&step, noise, spare) {
                    noise = (noise - step.gain).max(0.0);
                    spare = spare - step.bytes;
                    climber.forms.extend(step.changes.iter().copied());
                    ladder.rungs.push(step.changes);
                    ladder.noise.push(noise);
                }
            }
        }
    }

    pub fn top(&self) -> usize {
        self.rungs.len()
    }

    pub fn promotions(&self, height: usize) -> Promotions {
        let mut promotions = Promotions::new();
        promotions.extend(self.rungs[..height].iter().flatten().copied());
        promotions
    }
}

impl<'a> Climber<'a> {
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
        let form = self.forms[&node];
        let floats = self.policy.may_promote_to_float();
        let wanted = match (kind, form.compute, form.weights) {
            _ if self.policy.fixed.contains_key(&node) => return None,
            (Kind::Weights, _, Some((WeightType::Int8, _))) if floats => Form {
                compute: Compute::Float,
                weights: Some((WeightType::Fp16, Granularity::Tensor)),
            },
            (Kind::Weights, compute, Some((dtype, granularity))) if dtype < WeightType::Int8 => {
                let dtype =
                    if dtype == WeightType::Int2 { WeightType::Int4 } else { WeightType::Int8 };
                let granularity = if let Granularity::Block(_) = granularity {
                    Granularity::Channel
                } else {
                    self.policy.granularity
                };
                Form { compute, weights: Some((dtype, granularity)) }
            }
            (Kind::Weights, ..)
            | (_, Compute::Float, _)
            | (Kind::Activation(..), Compute::Dynamic, _) => return None,
            _ if floats => Form { compute: Compute::Float, ..form },
            (_, Compute::Int8, _) if self.policy.may_promote_to_int16() => {
                Form { compute: Compute::Int16, ..form }
            }
            _ => return None,
        };
        let next = self.planner.settle(node, wanted).ok().filter(|&next| next != form)?;
        let is_too_wide = wanted.weights.is_some_and(|(dtype, _)| dtype > self.terms.weights)
            && matches!(kind, Kind::Weights);
        (!is_too_wide && (next.compute == form.compute || self.terms.speed.is_some()))
            .then_some(next)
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
            NODE_COST * step.changes.len() as f64
        } else {
            0.0
        };
        step.bytes.max(0.0) / self.total_bytes
            + self.terms.speed.unwrap_or(0.0) * step.slowdown
            + conversions
    }
}
