//! Measures one candidate after another against the user's own model, which is run only once.

use super::bounds::{self, Energies};
use super::compared::{Role, Unmeasured};
use super::figure::Figure;
use super::harness::{Harness, Observed};
use super::labels::{LabelTally, fitting_labels};
use super::scorer::Scorer;
use super::scores::OutputKind;
use super::tally::{Tally, Truth};
use crate::data::feed::Feed;
use crate::model::ir::Model;
use crate::model::tensor::{Store, Tensor};
use crate::runtime::interpreter::Worker;
use crate::runtime::target::Rounding;
use crate::support::error::Result;
use crate::support::progress::Progress;

pub struct Evaluator {
    pub sets: Vec<SampleSet>,
    /// Whether the samples vary as real inputs do, so that their mean tells something.
    is_centred: bool,
}

/// Samples of one entry, with what the reference makes of them.
pub struct SampleSet {
    pub reference: Harness,
    /// For each sample, each compared value.
    expected: Vec<Vec<Observed>>,
}

#[derive(Clone, Debug, Default)]
pub struct Evaluation {
    pub estimates: Vec<Estimate>,
    pub unmeasured: Vec<Unmeasured>,
    /// The outputs that have no figure, as those of the scores that they are chosen from stand in.
    pub chosen: Vec<String>,
    pub samples: usize,
    /// One figure by which to rank candidates, lower being better.
    pub loss: f64,
    /// How each output fares against the labels.
    labelled: Vec<(String, LabelTally)>,
    /// For each set, its samples by falling share of the error.
    pub worst_samples: Vec<Vec<usize>>,
}

/// A figure, with what it says of samples that were not run.
#[derive(Clone, Debug)]
pub struct Estimate {
    pub figure: Figure,
    /// The position of its set, and of its value among those compared there.
    pub set: usize,
    pub value: usize,
    /// The figure less the noise of sampling.
    pub cautious_db: f64,
    /// What it is at least, 9 times in 10. None if the samples are too few to tell.
    pub bound_db: Option<f64>,
}

/// Points of accuracy lost.
#[derive(Clone, Copy, Debug)]
pub struct AccuracyDrop {
    pub measured: f64,
    /// What it is at most, 9 times in 10.
    pub bound: f64,
}

impl Evaluation {
    /// That of the worst output which the labels fit, or else why they fit none.
    pub fn accuracy_drop(&self) -> Result<AccuracyDrop, String> {
        let mut worst = AccuracyDrop { measured: f64::MIN, bound: 0.0 };
        for (_, labels) in
            fitting_labels(self.labelled.iter().map(|(name, labels)| (&**name, *labels)))?
        {
            if let Some(accuracy) = labels.accuracy() {
                worst.measured = worst.measured.max(accuracy.reference - accuracy.candidate);
                worst.bound = worst.bound.max(labels.greatest_drop());
            }
        }
        Ok(worst)
    }
}

impl Evaluator {
    /// `original` is the model as the user gave it, so that no fault of a rewrite can hide.
    pub fn new(
        original: &Model,
        feeds: &[Feed],
        rounding: Rounding,
        keeps_choices: bool,
        progress: &dyn Progress,
    ) -> Result<Self> {
        progress.begin("Measuring", feeds.iter().map(Feed::len).sum());
        let store = Store::default();
        let set = |feed| {
            SampleSet::new(Harness::new(original, feed, rounding, keeps_choices)?, &store, progress)
        };
        Ok(Self { sets: feeds.iter().map(set).collect::<Result<_>>()?, is_centred: true })
    }

    pub fn without_centring(self) -> Self {
        Self { is_centred: false, ..self }
    }

    /// The reference against itself, which shows what can be measured at all. Nothing is run.
    pub fn evaluate_reference(&self) -> Evaluation {
        let mut evaluation = Evaluation::default();
        for (at, set) in self.sets.iter().enumerate() {
            let Harness { feed, compared, .. } = &set.reference;
            let tallies = |(index, sample): (usize, &Vec<Observed>)| {
                let truth = Truth { label: feed.label(index), ..Truth::default() };
                let tally = |(value, own)| Some(Tally::measure(value, own, own, &truth));
                compared.iter().zip(sample).map(tally).collect()
            };
            evaluation.add(at, set, &Vec::from_iter(set.expected.iter().enumerate().map(tallies)));
        }
        evaluation
    }

    pub fn evaluate(&self, candidate: &Model, progress: &dyn Progress) -> Result<Evaluation> {
        let samples = self.sets.iter().map(|set| set.expected.len()).sum();
        progress.begin("Measuring", samples);
        let mut evaluation = Evaluation { samples, ..Evaluation::default() };
        for (at, set) in self.sets.iter().enumerate() {
            let tallies = set.tallies(candidate, progress)?;
            evaluation.add(at, set, &tallies);
        }
        if !self.is_centred {
            evaluation.estimates.iter_mut().for_each(|estimate| estimate.figure.mean_db = None);
        }
        Ok(evaluation)
    }
}

impl SampleSet {
    fn new(mut reference: Harness, store: &Store, progress: &dyn Progress) -> Result<Self> {
        let keep = |tensor: &Tensor| {
            let bytes = store.keep(tensor.bytes().len(), [tensor.bytes()])?;
            Tensor::shared(tensor.dtype(), tensor.shape(), &bytes)
        };
        let run = |worker: &mut Worker, index| {
            let results = reference.run(worker, index, reference.feed.sample(index)?, &mut ())?;
            let kept = |found: Observed| Ok(Observed { values: keep(&found.values)?, ..found });
            results.into_iter().flatten().map(kept).collect()
        };
        let mut expected = Vec::new();
        reference.program.for_each_sample(
            reference.id(),
            reference.feed.len(),
            run,
            |_, sample| {
                expected.push(sample);
                progress.step()
            },
        )?;
        reference.program.release_kernels();
        Ok(Self { reference, expected })
    }

    /// For each sample, the tally of each compared value that the candidate has too.
    fn tallies(
        &self,
        candidate: &Model,
        progress: &dyn Progress,
    ) -> Result<Vec<Vec<Option<Tally>>>> {
        let Self { reference, expected } = self;
        let candidate = reference.for_candidate(candidate)?;
        let run = |worker: &mut Worker, index: usize| {
            let inputs = candidate.feed.sample(index)?;
            let truth = Truth::of(&reference.feed, index, &inputs);
            let found = candidate.run(worker, index, inputs, &mut ())?;
            reference.tally(&candidate, &expected[index], found, &truth)
        };
        let mut tallies = Vec::new();
        candidate.program.for_each_sample(candidate.id(), expected.len(), run, |_, sample| {
            tallies.push(sample);
            progress.step()
        })?;
        Ok(tallies)
    }
}

impl Evaluation {
    fn add(&mut self, position: usize, set: &SampleSet, tallies: &[Vec<Option<Tally>>]) {
        self.unmeasured.extend_from_slice(&set.reference.unmeasured);
        self.chosen.extend_from_slice(&set.reference.chosen);
        let mut blame = vec![0.0; tallies.len()];
        for (value, compared) in set.reference.compared.iter().enumerate() {
            let samples = Vec::from_iter(tallies.iter().filter_map(|all| all[value].as_ref()));
            let mut scorer = Scorer::new(compared);
            for (tally, expected) in samples.iter().zip(&set.expected) {
                scorer.add(tally, expected[value].values.cast());
            }
            if let Some(reason) = obstacle(&scorer) {
                if compared.role != Role::Upstream {
                    self.unmeasured
                        .push(Unmeasured { name: compared.name.clone(), reason: reason.into() });
                }
                continue;
            }
            if compared.role != Role::Upstream {
                self.labelled.push((compared.name.clone(), scorer.labels()));
            }
            if compared.is_integer {
                if compared.role == Role::Chosen {
                    self.chosen.push(compared.name.clone());
                }
                continue;
            }
            let figures = scorer.figures();
            if compared.role != Role::Chosen {
                self.loss += loss(scorer.total(), &figures);
            }
            for figure in figures {
                let mut energies = Vec::new();
                for (tally, blame) in samples.iter().zip(&mut blame) {
                    if let Some(deviation) = tally.within(&figure.region) {
                        *blame += deviation.noise / figure.signal.max(f64::MIN_POSITIVE);
                        energies.push(Energies::from(deviation));
                    }
                }
                let close_calls = samples.iter().filter_map(|tally| tally.close_call.get());
                let close_call = close_calls.fold(0.0, f64::max);
                self.estimates.push(Estimate {
                    set: position,
                    value,
                    cautious_db: figure.sqnr_db - bounds::sampling_margin_db(&energies),
                    bound_db: bounds::least_sqnr_db(&energies, close_call),
                    figure,
                });
            }
        }
        let mut order = Vec::from_iter(0..tallies.len());
        order.sort_by(|&a, &b| blame[b].total_cmp(&blame[a]));
        self.worst_samples.push(order);
    }
}

/// Why a value has no figure, if so.
fn obstacle(scorer: &Scorer) -> Option<&'static str> {
    if scorer.is_empty() {
        Some("it has no counterpart in the new file")
    } else if scorer.total().reference_has_nan {
        Some("the original gives NaN")
    } else {
        None
    }
}

/// The relative error. Where only differences near the top of a row matter, KL divergence is steadier.
fn loss(total: &Tally, figures: &[Figure]) -> f64 {
    let divergence = match total.kind {
        Some(OutputKind::Tokens) => total.divergence.get(),
        _ => total.logit_divergence.get(),
    };
    let relative_error = |figure: &Figure| 10_f64.powf(-figure.sqnr_db / 10.0);
    match divergence {
        Some(divergence) if divergence.is_finite() => divergence,
        _ => figures.iter().map(relative_error).sum(),
    }
}
