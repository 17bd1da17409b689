//! Measures exported files against the float model, on samples that calibration did not use.

use bytes::Bytes;

use crate::commands::check::metrics::{Deviation, SampleMean, argmax, logit_divergence};
use crate::data::feed::Feed;
use crate::model::ir::{Entry, Model};
use crate::model::numeric::decibels;
use crate::model::tensor::Store;
use crate::quantizer::rewrite::{Probe, Role, expand_stored_weights, observed, runnable};
use crate::runtime::interpreter::Program;
use crate::runtime::target::Rounding;
use crate::support::error::{Context, Result, ensure};
use crate::support::progress::Progress;
use crate::tflite;

/// The numbers that are kept of one value over all samples. Larger values are thinned by rows.
const KEPT: usize = 16 << 20;
/// Standard errors for a one-sided 90% bound.
const CONFIDENCE: f64 = 1.28;
/// Rows of at least this many logits, from integer inputs, are taken to predict tokens.
const LEAST_VOCABULARY: usize = 4096;

pub struct Evaluator {
    pub parts: Vec<Part>,
    rounding: Rounding,
}

/// One entry of the model.
pub struct Part {
    pub feed: Feed,
    pub probes: Vec<Baseline>,
    /// For each sample, each probe's values.
    expected: Vec<Vec<Rows>>,
}

pub struct Baseline {
    pub probe: Probe,
    /// The energy over all samples, and what is left of it without their mean.
    pub signal: f64,
    pub centred: Option<f64>,
    /// Its rows go through a softmax, so that only the differences near their top matter.
    is_logits: bool,
}

struct Rows {
    values: Vec<f32>,
    width: usize,
}

#[derive(Clone, Debug)]
pub struct Evaluation {
    pub scores: Vec<Score>,
    pub samples: usize,
    pub accuracy_drop: Option<Estimate>,
    /// For each entry, its samples by falling share of the error.
    pub worst_samples: Vec<Vec<usize>>,
}

#[derive(Clone, Debug)]
pub struct Score {
    pub probe: Probe,
    pub sqnr_db: Estimate,
    /// How much of the signal, in decibels, is only its mean over the samples.
    pub mean_db: Option<f64>,
    /// The relative error, or for logits the KL divergence.
    loss: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub value: f64,
    /// How much worse the truth may be.
    pub margin: f64,
}

impl Evaluation {
    /// One figure by which to rank models, lower being better.
    pub fn loss(&self) -> f64 {
        self.scores
            .iter()
            .filter(|score| score.probe.role != Role::Probabilities)
            .map(|score| score.loss)
            .sum()
    }
}

impl Evaluator {
    pub fn new(
        float: &Model,
        feeds: Vec<Feed>,
        rounding: Rounding,
        progress: &dyn Progress,
    ) -> Result<Self> {
        progress.begin("Measuring", feeds.iter().map(Feed::len).sum());
        let part = |feed: Feed| {
            let mut model = runnable(float);
            let mut expected = Vec::new();
            let probes = observed(&mut model, &feed.entry);
            run(&model, &feed, rounding, progress, |_, rows| rows, |rows| expected.push(rows))?;
            let graph = &model[feed.entry.graph];
            let reads_ids = graph.inputs.iter().any(|&input| !graph[input].is_float());
            let baseline = |(at, probe): (usize, Probe)| {
                let mut mean = SampleMean::default();
                let mut signal = 0.0;
                for Rows { values, .. } in expected.iter().map(|sample: &Vec<Rows>| &sample[at]) {
                    mean.push(values);
                    signal += Deviation::between(values, values).signal;
                }
                let shape = &graph[graph.outputs[at]].shape;
                let predicts_tokens = reads_ids && shape.len() == 3 && shape[2] >= LEAST_VOCABULARY;
                let is_logits = predicts_tokens || probe.role == Role::Logits;
                Baseline { probe, signal, centred: mean.centered(signal), is_logits }
            };
            let probes = probes.into_iter().enumerate().map(baseline).collect();
            Ok(Part { feed, probes, expected })
        };
        Ok(Self { parts: feeds.into_iter().map(part).collect::<Result<_>>()?, rounding })
    }

    /// For synthetic samples, which vary in ways that tell nothing.
    pub fn without_centring(mut self) -> Self {
        self.parts
            .iter_mut()
            .flat_map(|part| &mut part.probes)
            .for_each(|baseline| baseline.centred = None);
        self
    }

    /// Reads a file back, and knows nothing of how it was made.
    pub fn read(&self, file: &Bytes, progress: &dyn Progress) -> Result<Evaluation> {
        let mut quantized = tflite::import(file)?;
        let store = Store::default();
        quantized.graphs.iter_mut().try_for_each(|graph| expand_stored_weights(graph, &store))?;
        let samples = self.parts.iter().map(|part| part.feed.len()).sum();
        progress.begin("Measuring", samples);
        let mut scores = Vec::new();
        let mut changes = Vec::new();
        let mut worst_samples = Vec::new();
        for part in &self.parts {
            let feed = part.feed.for_model(&quantized)?;
            let mut model = runnable(&quantized);
            let count = observed(&mut model, &feed.entry).len();
            ensure!(
                count == part.probes.len(),
                "the quantized model has {count} values to compare, not {}",
                part.probes.len()
            );
            let mut errors = Vec::<Vec<(Deviation, f64)>>::new();
            let compare = |sample, found: Vec<Rows>| {
                (part.compare(sample, &found), part.lost_label(sample, &found))
            };
            run(&model, &feed, self.rounding, progress, compare, |(sample, lost)| {
                errors.push(sample);
                changes.extend(lost);
            })?;
            let blame = |sample: usize| {
                let shares = errors[sample]
                    .iter()
                    .zip(&part.probes)
                    .filter(|(_, baseline)| baseline.probe.role != Role::Logits);
                shares
                    .map(|((deviation, _), baseline)| deviation.noise / baseline.signal)
                    .sum::<f64>()
            };
            let mut order = Vec::from_iter(0..errors.len());
            order.sort_by(|&a, &b| blame(b).total_cmp(&blame(a)));
            worst_samples.push(order);
            scores.extend(part.probes.iter().enumerate().map(|(at, baseline)| {
                baseline.score(&Vec::from_iter(errors.iter().map(|sample| sample[at])))
            }));
        }
        let count = changes.len() as f64;
        let accuracy_drop = (count > 0.0).then(|| Estimate {
            value: 100.0 * changes.iter().sum::<f64>() / count,
            margin: 100.0 * changes.iter().map(|change| change * change).sum::<f64>().sqrt()
                / count,
        });
        Ok(Evaluation { scores, samples, accuracy_drop, worst_samples })
    }
}

impl Part {
    /// For each probe, its deviation and any KL divergence.
    fn compare(&self, sample: usize, found: &[Rows]) -> Vec<(Deviation, f64)> {
        let compare = |((want, got), baseline): ((&Rows, &Rows), &Baseline)| {
            if want.values.len() != got.values.len() {
                return (
                    Deviation::between(&want.values, &vec![0.0; want.values.len()]),
                    f64::MAX.sqrt(),
                );
            }
            let rows = want.values.chunks(want.width).zip(got.values.chunks(want.width));
            let rows = rows.filter(|_| baseline.is_logits);
            let divergence: f64 = rows.map(|(want, got)| logit_divergence(want, got).0).sum();
            let rows = (want.values.len() / want.width).max(1);
            (Deviation::between(&want.values, &got.values), divergence / rows as f64)
        };
        self.expected[sample].iter().zip(found).zip(&self.probes).map(compare).collect()
    }

    /// 1 if only the float model gets a labelled sample right, -1 if only the other does.
    fn lost_label(&self, sample: usize, found: &[Rows]) -> Option<f64> {
        let label = self.feed.label(sample)?;
        let is_right = |rows: &Rows| match rows.values[..] {
            [probability] => usize::from(probability > 0.5) == label,
            _ => argmax(&rows.values) == label,
        };
        let classes = self.expected[sample]
            .iter()
            .position(|rows| rows.values.len() == rows.width && label < rows.width.max(2))?;
        Some(
            f64::from(is_right(&self.expected[sample][classes]))
                - f64::from(is_right(&found[classes])),
        )
    }
}

impl Baseline {
    fn score(&self, samples: &[(Deviation, f64)]) -> Score {
        let noise: f64 = samples.iter().map(|(deviation, _)| deviation.noise).sum();
        let count = samples.len() as f64;
        // The standard error of the logarithm of a ratio of two sums.
        let share = |(deviation, _): &(Deviation, f64)| {
            (deviation.noise / noise - deviation.signal / self.signal).powi(2)
        };
        let spread = (samples.iter().map(share).sum::<f64>() * count / (count - 1.0)).sqrt();
        let margin =
            decibels(1.0 + CONFIDENCE * if spread.is_finite() { spread } else { 0.0 }, 1.0);
        let sqnr_db = decibels(self.signal, noise);
        Score {
            probe: self.probe.clone(),
            sqnr_db: Estimate { value: sqnr_db, margin },
            mean_db: self.centred.map(|centred| decibels(self.signal, centred)),
            loss: match self.is_logits {
                true => samples.iter().map(|(_, divergence)| divergence).sum::<f64>() / count,
                false => 10_f64.powf(-sqnr_db / 10.0),
            },
        }
    }
}

/// Runs every sample, hands the real values of its outputs to `work`, and its results to `keep`.
fn run<T: Send>(
    model: &Model,
    feed: &Feed,
    rounding: Rounding,
    progress: &dyn Progress,
    work: impl Fn(usize, Vec<Rows>) -> T + Sync,
    mut keep: impl FnMut(T) + Send,
) -> Result<()> {
    let Entry { graph: id, .. } = &feed.entry;
    let program = Program::new(model, rounding);
    let graph = &model[*id];
    program.for_each_sample(
        *id,
        feed.len(),
        |worker, sample| {
            let outputs = program
                .run(worker, *id, feed.sample(sample)?, &mut ())
                .at(|| feed.describe(sample))?;
            let thin = |(&value, tensor)| {
                let real = graph.real(value, tensor)?;
                let values = real.values::<f32>()?;
                let width = real.shape().last().map_or(1, |&width| width.max(1));
                let rows =
                    values.chunks(width).step_by((values.len() * feed.len()).div_ceil(KEPT).max(1));
                let kept = Rows { values: Vec::from_iter(rows).concat(), width };
                worker.pool.recycle(real);
                Ok(kept)
            };
            Ok(work(sample, graph.outputs.iter().zip(outputs).map(thin).collect::<Result<_>>()?))
        },
        |_, result| {
            keep(result);
            progress.step()
        },
    )
}
