//! How much the samples really show, and so how far the methods are trusted.

use crate::model::ir::{Entry, Graph, Model};
use crate::model::schema::ActivationFunctionType as Activation;
use crate::quantizer::calibrate::{Statistics, pooled_moments};
use crate::quantizer::methods::Methods;
use crate::quantizer::plan::{Policy, RangeRule};
use crate::quantizer::request::RangeMethod;
use crate::quantizer::tuning::Tuning;
use crate::runtime::ops::{self, Class, LayerView, WeightType};
use crate::support::table::shortened;

/// Training brings the first layer's sums to about the size of its biases, and of 1. Samples are in
/// another unit if they give this many times more than either, or less than the biases.
const MISMATCH: f32 = 25.0;
/// Pixels and sound reach at least this before they are normalized, and never do afterwards.
const RAW_PEAK: f32 = 100.0;
/// Fewer numbers are no picture or sound, and may be in any unit.
const LEAST_SIGNAL_LEN: usize = 64;

pub struct Coverage {
    /// Of the entry that has the fewest distinct ones. Zero if there are none, or no count is known.
    pub samples: usize,
    pub distinct: usize,
    pub doubt: Option<Doubt>,
}

/// Why the samples are not trusted.
pub enum Doubt {
    TooFew,
    /// What seems wrong with their scale, and the remedy.
    Unit(String),
}

impl Coverage {
    pub fn new(
        samples: usize,
        distinct: usize,
        model: &Model,
        statistics: &Statistics,
        tuning: &Tuning,
    ) -> Self {
        let misscaled =
            model.entries().iter().find_map(|entry| wrong_unit(model, entry, statistics));
        let is_few = (1..tuning.least_samples).contains(&distinct);
        let doubt = misscaled.map(Doubt::Unit).or(is_few.then_some(Doubt::TooFew));
        Self { samples, distinct, doubt }
    }

    pub fn range_rule(&self, method: Option<RangeMethod>, tuning: &Tuning) -> RangeRule {
        let rule = RangeRule {
            method,
            distinct: if self.distinct > 0 { self.distinct as f64 } else { f64::INFINITY },
            redundancy: self.samples.max(1) as f64 / self.distinct.max(1) as f64,
            is_in_doubt: method.is_none()
                && self.doubt.is_none()
                && self.distinct < tuning.scarce_samples,
            ..RangeRule::TRUSTING
        };
        if self.doubt.is_some() { rule.wary(tuning) } else { rule }
    }

    /// Turns off the methods that would fit the model to samples unlike its real inputs.
    pub fn restrict(&self, methods: Methods, policy: &Policy) -> Methods {
        let distrust = match self.doubt {
            None => return methods,
            Some(Doubt::TooFew) => Err("too few samples are distinct"),
            Some(Doubt::Unit(_)) => Err("the samples seem to be in another unit"),
        };
        // Weights of few bits gain far more than few samples can mislead, as the damping grows.
        let is_worth_the_risk =
            policy.weights < WeightType::Int8 && matches!(self.doubt, Some(Doubt::TooFew));
        let for_weights = if is_worth_the_risk { Ok(()) } else { distrust };
        Methods {
            clipping: methods.clipping.and(distrust),
            equalization: methods.equalization.and(distrust),
            smoothing: methods.smoothing.and(for_weights),
            refit: methods.refit.and(for_weights),
            compares: methods.compares,
        }
    }

    pub fn warning(&self) -> Option<String> {
        let Self { samples, distinct, .. } = *self;
        Some(match self.doubt.as_ref()? {
            Doubt::Unit(finding) => finding.clone(),
            Doubt::TooFew => {
                let finding = match samples {
                    1 => "there is only one sample".to_owned(),
                    _ if distinct == samples => format!("there are only {samples} samples"),
                    _ => format!("the {samples} samples are near-duplicates of only {distinct}"),
                };
                format!(
                    "{finding}, too few to show ranges or to measure on; give a hundred or so that vary as real inputs do"
                )
            }
        })
    }
}

/// A warning if an entry's pictures or sound seem not to be scaled as in training.
fn wrong_unit(model: &Model, entry: &Entry, statistics: &Statistics) -> Option<String> {
    let graph = &model[entry.graph];
    let [input] = &entry.inputs[..] else { return None };
    let range = statistics.get(&(entry.graph, input.value))?.range();
    let peak = range.max.max(-range.min);
    let layers = Vec::from_iter(graph.nodes().filter_map(|(_, node)| LayerView::of(graph, node)));
    let first = layers.iter().find(|view| view.is_affine(graph))?;
    let moments = pooled_moments(statistics, [(entry.graph, first.input)], first.input_channels())?;
    let tensor = graph[first.weights].tensor().ok()?;
    let mut energy = 0.0;
    for (row, weights) in first.matrix(&tensor).ok()?.rows().into_iter().enumerate() {
        let inputs = moments[first.channels_of(row)].iter().cycle();
        energy +=
            weights.iter().zip(inputs).map(|(w, input)| w * w * input.mean_square).sum::<f32>();
    }
    let sums = (energy / first.rows as f32).sqrt();
    let biases = (first.bias_values(graph).ok()?.iter().map(|b| b * b).sum::<f32>()
        / first.rows as f32)
        .sqrt();
    // A layer without a bias may be a fixed transform, which takes any unit.
    if graph[input.value].len() < LEAST_SIGNAL_LEN || biases == 0.0 {
        return None;
    }
    // A network that was trained on raw values brings them down, unless saturation does that for it.
    let last = statistics.get(&(entry.graph, layers.last()?.output))?.range();
    let stays_large = last.width() >= RAW_PEAK || saturates(graph);
    let name = shortened(&input.name);
    if (RAW_PEAK..=32768.0).contains(&peak) && sums > MISMATCH * biases.max(1.0) && stays_large {
        Some(format!(
            "`{name}` reaches {peak}, which drives the model far beyond its usual values; scale the \
             samples as in training, as with --normalize 0..1"
        ))
    } else if graph[input.value].shape.len() == 4
        && (0.5..3.0).contains(&peak)
        && sums * MISMATCH < biases
    {
        Some(format!(
            "`{name}` reaches only {peak}, which hardly moves the model; scale the samples as in \
             training, as with --normalize 0..255"
        ))
    } else {
        None
    }
}

/// Whether some activation before the end has an upper limit.
fn saturates(graph: &Graph) -> bool {
    graph.nodes().any(|(_, node)| {
        let is_last = node.outputs.iter().any(|output| graph.outputs.contains(output));
        let is_bounded = ops::is(node, Class::ACTIVATION)
            && ops::descriptor(node).is_some_and(|known| known.domain.max.is_finite());
        !is_last && (is_bounded || ops::final_activation(node) == Activation::RELU6)
    })
}
