//! Measures each source of error by itself: the float model is run with only that rounding.

use rayon::prelude::*;

use super::candidate::Draft;
use super::noise::{Kind, NoiseSource};
use crate::measure::{Estimate, Evaluation, Evaluator, Harness, Observed, Role};
use crate::model::ir::{Graph, GraphId, Model, ValueId};
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::tensor::Tensor;
use crate::runtime::interpreter::{Frame, Worker, is_control_flow};
use crate::runtime::kernels::lanes;
use crate::runtime::ops::{LayerKind, LayerView};
use crate::support::error::Result;
use crate::support::progress::Progress;
use crate::support::sampling::spread_over;

/// What moving one activation costs, in multiplications.
const ELEMENT_COST: f64 = 20.0;
const LEAST_SAMPLES: usize = 2;
const MOST_SAMPLES: usize = 16;

pub struct Trials<'a> {
    /// The float model that the draft was made from.
    pub model: &'a Model,
    pub draft: &'a Draft,
    /// That of the draft, which says what counts and which samples are worst.
    pub evaluation: &'a Evaluation,
    /// The multiplications that the trials of one signature may take.
    pub allowance: f64,
    pub progress: &'a dyn Progress,
}

impl Trials<'_> {
    /// Replaces the estimated noise of each source that can be tried. A source that several
    /// signatures share gets the sum of what it does in each.
    pub fn measure(&self, evaluator: &Evaluator, sources: &mut [NoiseSource]) -> Result<()> {
        let mut measured = vec![None; sources.len()];
        for (set, samples) in evaluator.sets.iter().enumerate() {
            for (index, noise) in self.measure_set(set, &samples.reference, sources)? {
                *measured[index].get_or_insert(0.0) += noise;
            }
        }
        for (source, noise) in sources.iter_mut().zip(measured) {
            source.noise = noise.unwrap_or(source.noise);
        }
        Ok(())
    }

    /// The index and noise of each source in one signature. None if that is not affordable.
    fn measure_set(
        &self,
        set: usize,
        reference: &Harness,
        sources: &[NoiseSource],
    ) -> Result<Vec<(usize, f64)>> {
        let exact = reference.for_candidate(self.model)?;
        let graph = exact.graph();
        // A trial resumes from a copy of the tensors, which leaves out state.
        let has_state = graph.nodes().any(|(_, node)| {
            is_control_flow(node) || node.operands().any(|input| graph[input].is_variable)
        });
        let starts = starts(exact.id(), graph, sources);
        let affordable = (self.allowance / cost(graph, &starts)) as usize;
        if has_state || affordable == 0 {
            return Ok(Vec::new());
        }
        let count = affordable.clamp(LEAST_SAMPLES, MOST_SAMPLES);
        let samples = weighted_samples(&self.evaluation.worst_samples[set], count);
        let rounded = reference.for_candidate(&with_rounded_weights(self.model, self.draft)?)?;
        exact.program.prepare(exact.id())?;
        rounded.program.prepare(exact.id())?;
        let counts =
            |estimate: &&Estimate| estimate.set == set && estimate.figure.role != Role::Chosen;
        let estimates = self.evaluation.estimates.iter().filter(counts).collect();
        let runner = Runner {
            reference,
            exact,
            rounded,
            estimates,
            sources,
            starts: &starts,
            progress: self.progress,
        };
        self.progress
            .begin("Ranking layers", samples.len() * starts.iter().map(Vec::len).sum::<usize>());
        let noises: Vec<_> =
            samples.par_iter().with_max_len(1).map(|&(sample, _)| runner.run(sample)).collect();
        let noises = noises.into_iter().collect::<Result<Vec<_>>>()?;
        let total = |&index: &usize| {
            let weighted =
                noises.iter().zip(&samples).map(|(noise, (_, weight))| noise[index] * weight);
            (index, weighted.sum::<f64>().min(1e6))
        };
        Ok(starts.iter().flatten().map(total).collect())
    }
}

/// For each position in the graph's order, the sources that first act there.
fn starts(id: GraphId, graph: &Graph, sources: &[NoiseSource]) -> Vec<Vec<usize>> {
    let mut positions = vec![None; graph.node_count()];
    for (position, at) in graph.order.iter().enumerate() {
        positions[at.index()] = Some(position);
    }
    let links = graph.links();
    let mut starts = vec![Vec::new(); graph.order.len()];
    for (index, source) in sources.iter().enumerate() {
        let first = match source.kind {
            Kind::Activation((owner, value), _) if owner == id => {
                links.readers(value).first().and_then(|at| positions[at.index()])
            }
            Kind::Activation(..) => None,
            Kind::Weights | Kind::DynamicInput(_) => {
                let own = source.nodes.iter().filter(|(owner, _)| *owner == id);
                own.filter_map(|(_, at)| positions[at.index()]).min()
            }
        };
        if let Some(position) = first {
            starts[position].push(index);
        }
    }
    starts
}

/// The multiplications of all trials on one sample. Each runs from its start to the end.
fn cost(graph: &Graph, starts: &[Vec<usize>]) -> f64 {
    let mut rest = 0.0;
    let mut cost = 0.0;
    for ((_, node), starting) in graph.nodes().rev().zip(starts.iter().rev()) {
        let elements: usize = node.outputs.iter().map(|&output| graph[output].len()).sum();
        rest += LayerView::of(graph, node).map_or(0.0, |view| view.macs(graph));
        rest += ELEMENT_COST * elements as f64;
        cost += rest * starting.len() as f64;
    }
    cost
}

/// A few samples often hold most of the error. They count once, and the others stand for many.
fn weighted_samples(worst_first: &[usize], count: usize) -> Vec<(usize, f64)> {
    let count = count.min(worst_first.len());
    let (worst, rest) = worst_first.split_at(count / 2);
    let typical = spread_over(rest, count - worst.len());
    let weight = rest.len() as f64 / typical.len() as f64;
    let typical = typical.into_iter().map(|sample| (sample, weight));
    worst.iter().map(|&sample| (sample, 1.0)).chain(typical).collect()
}

/// The float model with the numbers that the draft's weights and biases stand for.
fn with_rounded_weights(model: &Model, draft: &Draft) -> Result<Model> {
    let mut rounded = model.clone();
    for (&(id, at), parameters) in &draft.parameters {
        for (position, packed) in parameters {
            if let Some(operand) = model[id][at].input(*position) {
                rounded[id][operand].data = Some(packed.real()?.into_bytes());
            }
        }
    }
    Ok(rounded)
}

struct Runner<'a> {
    reference: &'a Harness,
    exact: Harness,
    rounded: Harness,
    estimates: Vec<&'a Estimate>,
    sources: &'a [NoiseSource],
    starts: &'a [Vec<usize>],
    progress: &'a dyn Progress,
}

impl Runner<'_> {
    /// The noise of each source on one sample, relative to the signal of all.
    fn run(&self, sample: usize) -> Result<Vec<f64>> {
        let Harness { program, feed, .. } = &self.exact;
        let inputs = feed.sample(sample)?;
        let worker = &mut Worker::default();
        let expected = self.exact.run(worker, sample, inputs.clone(), &mut ())?;
        let mut frame = program.enter(self.exact.id(), inputs, &mut ())?;
        let mut noises = vec![0.0; self.sources.len()];
        for (position, starting) in self.starts.iter().enumerate() {
            for &index in starting {
                let found = self.trial(worker, frame.clone(), position, &self.sources[index])?;
                for estimate in &self.estimates {
                    if let (Some(want), Some(got)) =
                        (&expected[estimate.value], &found[estimate.value])
                    {
                        let compared = &self.reference.compared[estimate.value];
                        noises[index] += estimate.figure.relative_noise(
                            compared,
                            want,
                            got,
                            feed.is_loud(sample),
                        );
                    }
                }
                self.progress.step()?;
            }
            program.step(worker, &mut frame, position, &mut ())?;
        }
        Ok(noises)
    }

    fn trial(
        &self,
        worker: &mut Worker,
        mut frame: Frame,
        start: usize,
        source: &NoiseSource,
    ) -> Result<Vec<Option<Observed>>> {
        let graph = self.exact.graph();

        match source.kind {
            Kind::Activation((_, value), encoding) => {
                round(reals(&mut frame, value), encoding.affine, encoding.codes())
            }
            Kind::DynamicInput((_, value)) => {
                // A dense layer has a scale for each row, and any other one for its whole input.
                let view = LayerView::of(graph, &graph[graph.order[start]]);
                let dense = view.filter(|view| view.kind() == LayerKind::Dense);
                for run in
                    reals(&mut frame, value).chunks_mut(dense.map_or(usize::MAX, |view| view.depth))
                {
                    let affine = Affine::asymmetric(Range::of(run.iter().copied()), Codes::INT8);
                    round(run, affine, Codes::INT8);
                }
            }
            Kind::Weights => {}
        }
        for (position, &at) in graph.order.iter().enumerate().skip(start) {
            let is_rounded = matches!(source.kind, Kind::Weights)
                && source.nodes.contains(&(self.exact.id(), at));
            let harness = if is_rounded { &self.rounded } else { &self.exact };
            harness.program.step(worker, &mut frame, position, &mut ())?;
        }
        self.exact.observed(self.exact.program.leave(worker, frame)?)
    }
}

fn reals(frame: &mut Frame, value: ValueId) -> &mut [f32] {
    frame.get_mut(value).map_or(&mut [], Tensor::cast_mut)
}

fn round(values: &mut [f32], affine: Affine, codes: Codes) {
    let range = affine.range(codes);
    let scale = affine.scale;
    lanes::update(values, move |x| (range.clamp(x) / scale).round_ties_even() * scale);
}
