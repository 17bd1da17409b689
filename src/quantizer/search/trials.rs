//! Measures each source of error by itself: the float model is run with only that rounding.

use rayon::prelude::*;

use super::candidate::{CalibratedModel, Draft};
use super::evaluator::Part;
use super::noise::{Kind, NoiseSource};
use super::{CENTRED_FLOOR_DB, FLOOR_DB};
use crate::commands::check::metrics::{Deviation, logit_divergence};
use crate::model::ir::{Model, ValueId};
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::tensor::Tensor;
use crate::quantizer::calibrate::spread;
use crate::quantizer::rewrite::{Role, observed, runnable};
use crate::runtime::interpreter::{Frame, Program, Worker, is_control_flow};
use crate::runtime::kernels::lanes;
use crate::runtime::ops::{LayerKind, LayerView};
use crate::runtime::target::Rounding;
use crate::support::error::Result;
use crate::support::progress::Progress;

/// The multiplications that all trials together may take. Past it the estimates stand.
const ALLOWANCE: f64 = 1.2e11;
/// What moving one activation costs, in multiplications.
const ELEMENT_COST: f64 = 20.0;
const LEAST_SAMPLES: usize = 2;
const MOST_SAMPLES: usize = 16;

/// Replaces the estimated noise of the sources in `part`'s graph, if that is affordable.
/// `allowance` scales what may be spent.
pub fn measure(
    sources: &mut [NoiseSource],
    calibrated: &CalibratedModel,
    draft: &Draft,
    part: &Part,
    worst_samples: &[usize],
    allowance: f64,
    progress: &dyn Progress,
) -> Result<()> {
    let id = part.feed.entry.graph;
    let mut model = runnable(&calibrated.model);
    observed(&mut model, &part.feed.entry);
    let graph = &model[id];
    // A trial resumes from a copy of the tensors, which leaves out state.
    if graph.nodes().any(|(_, node)| {
        is_control_flow(node) || node.operands().any(|input| graph[input].is_variable)
    }) {
        return Ok(());
    }
    let mut positions = vec![None; graph.node_count()];
    graph
        .order
        .iter()
        .enumerate()
        .for_each(|(position, at)| positions[at.index()] = Some(position));
    let links = graph.links();
    let mut trials = vec![Vec::new(); graph.order.len()];
    for (index, source) in sources.iter().enumerate() {
        let nodes = source.nodes.iter().filter(|node| node.0 == id).map(|node| node.1);
        let first = match source.kind {
            Kind::Activation((owner, value), _) if owner == id => {
                links.readers(value).first().copied()
            }
            Kind::Activation(..) => None,
            _ => nodes.min_by_key(|at| positions[at.index()]),
        };
        first
            .and_then(|at| positions[at.index()])
            .into_iter()
            .for_each(|position| trials[position].push(index));
    }
    let mut rest = 0.0;
    let mut cost = 0.0;
    for ((_, node), trials) in graph.nodes().rev().zip(trials.iter().rev()) {
        let elements: usize = node.outputs.iter().map(|&output| graph[output].len()).sum();
        rest += LayerView::of(graph, node).map_or(0.0, |view| view.macs(graph))
            + ELEMENT_COST * elements as f64;
        cost += rest * trials.len() as f64;
    }
    let affordable = (allowance * ALLOWANCE / cost) as usize;
    if affordable == 0 {
        return Ok(());
    }
    // A few samples often hold most of the error. They count once, and the others stand for many.
    let count = affordable.clamp(LEAST_SAMPLES, MOST_SAMPLES).min(worst_samples.len());
    let (worst, rest) = worst_samples.split_at(count / 2);
    let weight = rest.len() as f64 / (count - worst.len()) as f64;
    let typical = spread(rest.len(), count - worst.len()).into_iter().map(|at| (rest[at], weight));
    let samples = Vec::from_iter(worst.iter().map(|&sample| (sample, 1.0)).chain(typical));
    let [exact, rounded] = [&model, &with_rounded_weights(&model, draft)?]
        .map(|model| Program::new(model, Rounding::Reference));
    exact.prepare(id)?;
    rounded.prepare(id)?;
    let bench = Bench { exact, rounded, part, sources, trials: &trials, progress };
    progress.begin("Ranking layers", samples.len() * trials.iter().map(Vec::len).sum::<usize>());
    let noises: Vec<_> =
        samples.par_iter().with_max_len(1).map(|&(sample, _)| bench.run(sample)).collect();
    let noises = noises.into_iter().collect::<Result<Vec<_>>>()?;
    for &index in trials.iter().flatten() {
        let weighted =
            noises.iter().zip(&samples).map(|(noise, (_, weight))| noise[index] * weight);
        sources[index].noise = weighted.sum::<f64>().min(1e6);
    }
    Ok(())
}

/// The float model with the numbers that the draft's weights and biases stand for.
fn with_rounded_weights(model: &Model, draft: &Draft) -> Result<Model> {
    let mut rounded = model.clone();
    for (&(id, at), parameters) in &draft.parameters {
        for (position, stored) in parameters {
            if let Some(operand) = model[id][at].input(*position) {
                rounded[id][operand].data = Some(stored.real()?.into_bytes());
            }
        }
    }
    Ok(rounded)
}

struct Bench<'a> {
    exact: Program,
    rounded: Program,
    part: &'a Part,
    sources: &'a [NoiseSource],
    /// For each position, the sources that first act there.
    trials: &'a [Vec<usize>],
    progress: &'a dyn Progress,
}

impl Bench<'_> {
    /// The noise of each source on one sample, relative to the signal of all.
    fn run(&self, sample: usize) -> Result<Vec<f64>> {
        let id = self.part.feed.entry.graph;
        let inputs = self.part.feed.sample(sample)?;
        let worker = &mut Worker::default();
        let expected = self.exact.run(worker, id, inputs.clone(), &mut ())?;
        let mut frame = self.exact.enter(id, inputs, &mut ())?;
        let mut noises = vec![0.0; self.sources.len()];
        for (position, trials) in self.trials.iter().enumerate() {
            for &index in trials {
                let found = self.trial(worker, frame.clone(), position, &self.sources[index])?;
                noises[index] = self.relative_noise(&expected, &found)?;
                self.progress.step()?;
            }
            self.exact.step(worker, &mut frame, position, &mut ())?;
        }
        Ok(noises)
    }

    fn trial(
        &self,
        worker: &mut Worker,
        mut frame: Frame,
        start: usize,
        source: &NoiseSource,
    ) -> Result<Vec<Tensor>> {
        let id = self.part.feed.entry.graph;
        let graph = &self.exact.model()[self.part.feed.entry.graph];
        let mut round = |value: ValueId, run: Option<usize>, encoding: Option<(Affine, Codes)>| {
            let values: &mut [f32] = frame.get_mut(value).map_or(&mut [], Tensor::cast_mut);
            for values in values.chunks_mut(run.unwrap_or(usize::MAX)) {
                let (affine, codes) = encoding.unwrap_or_else(|| {
                    (
                        Affine::asymmetric(Range::of(values.iter().copied()), Codes::INT8),
                        Codes::INT8,
                    )
                });
                let range = affine.range(codes);
                let scale = affine.scale;
                lanes::update(values, move |x| (range.clamp(x) / scale).round_ties_even() * scale);
            }
        };
        match source.kind {
            Kind::Activation((_, value), encoding) => {
                round(value, None, Some((encoding.affine, encoding.codes())))
            }
            Kind::DynamicInput((_, value)) => {
                let view = LayerView::of(graph, &graph[graph.order[start]])
                    .filter(|view| view.kind() == LayerKind::Dense);
                round(value, view.map(|view| view.depth), None);
            }
            Kind::Weights => {}
        }
        for (position, &at) in graph.order.iter().enumerate().skip(start) {
            let is_rounded =
                matches!(source.kind, Kind::Weights) && source.nodes.contains(&(id, at));
            if is_rounded { &self.rounded } else { &self.exact }.step(
                worker,
                &mut frame,
                position,
                &mut (),
            )?;
        }
        self.exact.leave(worker, frame)
    }

    /// Where an output is mostly its mean, its noise counts as the floor counts it.
    fn relative_noise(&self, expected: &[Tensor], found: &[Tensor]) -> Result<f64> {
        let mut total = 0.0;
        let mut scale = 0.0;
        let slack = 10_f64.powf((FLOOR_DB - CENTRED_FLOOR_DB) / 10.0);
        for ((want, got), baseline) in expected.iter().zip(found).zip(&self.part.probes) {
            let signal =
                baseline.signal.min(baseline.centred.map_or(f64::MAX, |centred| centred * slack));
            let width = want.shape().last().map_or(1, |&len| len.max(1));
            let is_comparable = want.shape() == got.shape();
            let want = want.to_f32()?;
            let got = got.to_f32()?;
            match baseline.probe.role {
                _ if signal <= 0.0 || !is_comparable => {}
                // The squared error of probabilities is about half their divergence, which is steadier.
                Role::Probabilities => scale = 0.5 / signal,
                Role::Logits => {
                    let rows = want.chunks(width).zip(got.chunks(width));
                    total +=
                        scale * rows.map(|(want, got)| logit_divergence(want, got).0).sum::<f64>();
                }
                Role::Output | Role::Part => {
                    total += Deviation::between(&want, &got).noise / signal
                }
            }
        }
        Ok(total)
    }
}
