//! Runs one signature of both models, sample by sample, keeping only sums.

use std::sync::{Mutex, PoisonError};

use super::gains::GainFit;
use super::layers::Pairing;
use super::scores::{Check, SampleScore};
use crate::data::feed::pair_ports;
use crate::measure::metrics::Deviation;
use crate::measure::{Harness, Observed, Scorer, Tally, Truth, Unmeasured};
use crate::model::tensor::Tensor;
use crate::runtime::interpreter::{Observer, Worker, has_resources};
use crate::support::error::{Result, unsupported};
use crate::support::progress::Progress;
use crate::support::sampling::spread;
use crate::tflite::ModelFile;

const WORST_SAMPLES: usize = 10;
const GAIN_SAMPLES: usize = 16;

/// One of the two models, with the file that its errors name.
#[derive(Clone, Copy)]
pub struct Side<'a> {
    pub file: &'a ModelFile,
    pub harness: &'a Harness,
}

impl Side<'_> {
    fn prepare(&self) -> Result<()> {
        if let Some(Unmeasured { name, reason }) = self.harness.unmeasured.first() {
            return Err(self.file.blame(unsupported!(
                "`{name}` cannot be compared: {reason}, as there is no kernel for it"
            )));
        }
        self.harness.program.prepare(self.harness.id()).map_err(|error| self.file.blame(error))
    }

    fn run(
        &self,
        worker: &mut Worker,
        index: usize,
        inputs: Vec<Tensor>,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Option<Observed>>> {
        self.harness.run(worker, index, inputs, observer).map_err(|error| self.file.blame(error))
    }

    fn has_resources(&self) -> bool {
        has_resources(self.harness.program.model(), self.harness.id())
    }
}

pub struct Pair<'a> {
    reference: Side<'a>,
    candidate: Side<'a>,
    layers: Option<Pairing<'a>>,
}

/// What one sample adds.
struct Measured {
    expected: Vec<Observed>,
    tallies: Vec<Option<Tally>>,
    /// Own and accumulated.
    layers: Vec<[Deviation; 2]>,
}

impl<'a> Pair<'a> {
    pub fn new(reference: Side<'a>, candidate: Side<'a>, by_layer: bool) -> Result<Self> {
        reference.prepare()?;
        candidate.prepare()?;
        let ours = &reference.harness.feed.entry.inputs;
        let theirs = &candidate.harness.feed.entry.inputs;
        let sources = pair_ports(theirs, ours).into_iter().flatten();
        let inputs = theirs.iter().zip(sources).map(|(port, at)| (port.value, ours[at].value));
        let graph = |side: Side<'a>| (side.harness.id(), side.harness.graph());
        let layers = by_layer.then(|| Pairing::new(graph(reference), graph(candidate), inputs));
        Ok(Self { reference, candidate, layers })
    }

    /// The inputs of one sample for the reference and for the candidate. It is decoded once.
    fn inputs(&self, index: usize) -> Result<[Vec<Tensor>; 2]> {
        let stored = self.reference.harness.feed.stored(index)?;
        let ours = self.reference.harness.feed.converted(index, &stored)?;
        let theirs = self.candidate.harness.feed.converted(index, &stored);
        Ok([ours, theirs.map_err(|error| self.candidate.file.blame(error))?])
    }

    /// Looks for layers whose channels were rescaled, and returns how many there are.
    fn fit_gains(&mut self) -> Result<usize> {
        let Some(pairing) = &self.layers else { return Ok(0) };
        let mut fits = vec![GainFit::default(); pairing.len()];
        let [first, second] = &mut <[Worker; 2]>::default();
        for index in spread(self.reference.harness.feed.len(), GAIN_SAMPLES) {
            let [ours, theirs] = self.inputs(index)?;
            let mut recorder = pairing.recorder();
            self.reference.run(first, index, ours, &mut recorder)?;
            self.candidate.run(second, index, theirs, &mut recorder.fitter(&mut fits))?;
        }
        Ok(self.layers.as_mut().map_or(0, |pairing| pairing.rescale(&fits)))
    }

    /// Adds each sample to the scorers of the compared values, and the layers and the worst samples
    /// to `check`.
    pub fn compare(
        mut self,
        scorers: &mut [Scorer],
        check: &mut Check,
        progress: &dyn Progress,
    ) -> Result<()> {
        if let count @ 1.. = self.fit_gains()? {
            check.notices.push(format!(
                "the channels of {count} inner tensors were rescaled, as equalizing does; they are \
                 compared after fitting a gain to each channel"
            ));
        }
        let reference = self.reference.harness;

        let mut layers =
            vec![[Deviation::default(); 2]; self.layers.as_ref().map_or(0, Pairing::len)];
        let fold = |index, sample: Measured| {
            self.note_if_among_worst(&mut check.worst_samples, index, &sample.tallies);
            for ((scorer, tally), expected) in
                scorers.iter_mut().zip(&sample.tallies).zip(&sample.expected)
            {
                if let Some(tally) = tally {
                    scorer.add(tally, expected.values.cast());
                }
            }
            let totals = layers.as_flattened_mut().iter_mut();
            totals.zip(sample.layers.as_flattened()).for_each(|(all, &one)| *all += one);
            progress.step()
        };
        // Each model keeps its state in a worker of its own. If either carries state between
        // samples, there is one thread, and so one set of workers.
        let spare = Mutex::new(Vec::<[Worker; 2]>::new());
        let spare = || spare.lock().unwrap_or_else(PoisonError::into_inner);
        let work = |worker: &mut Worker, index| {
            let mut others = spare().pop().unwrap_or_default();
            let measured = self.measure(worker, &mut others, index);
            spare().push(others);
            measured
        };
        let driver =
            if self.candidate.has_resources() { self.candidate.harness } else { reference };
        driver.program.for_each_sample(driver.id(), reference.feed.len(), work, fold)?;
        check.layers.extend(self.layers.iter().flat_map(|pairing| pairing.finish(&layers)));
        Ok(())
    }

    fn note_if_among_worst(
        &self,
        worst: &mut Vec<SampleScore>,
        index: usize,
        tallies: &[Option<Tally>],
    ) {
        let Harness { feed, compared, .. } = self.reference.harness;
        let outputs = compared.iter().zip(tallies).filter(|(value, _)| value.port.is_some());
        let outputs = outputs.filter_map(|(value, tally)| Some((value, tally.as_ref()?)));
        let scored = outputs.map(|(value, tally)| (tally.deviation.sqnr_db(), value, tally));
        let Some((sqnr_db, value, tally)) = scored.min_by(|a, b| a.0.total_cmp(&b.0)) else {
            return;
        };
        let rank = worst.partition_point(|other| other.sqnr_db <= sqnr_db);
        if sqnr_db < 99.0 && rank < WORST_SAMPLES {
            let score = SampleScore {
                index: feed.source_index(index),
                source: feed.describe(index),
                output: value.name.clone(),
                sqnr_db,
                label: feed.label(index),
                picks: tally.picks,
            };
            worst.insert(rank, score);
            worst.truncate(WORST_SAMPLES);
        }
    }

    fn measure(
        &self,
        first: &mut Worker,
        [second, third]: &mut [Worker; 2],
        index: usize,
    ) -> Result<Measured> {
        let Self { reference, candidate, .. } = self;
        let [ours, theirs] = self.inputs(index)?;
        let truth = Truth::of(&reference.harness.feed, index, &ours);
        let expected;
        let found;
        let mut layers = Vec::new();
        if let Some(pairing) = &self.layers {
            let mut recorder = pairing.recorder();
            expected = reference.run(first, index, ours, &mut recorder)?;
            let mut own = recorder.comparer(true);
            candidate.run(third, index, theirs.clone(), &mut own)?;
            let mut accumulated = recorder.comparer(false);
            found = candidate.run(second, index, theirs, &mut accumulated)?;
            layers
                .extend(own.deviations.into_iter().zip(accumulated.deviations).map(<[_; 2]>::from));
        } else {
            expected = reference.run(first, index, ours, &mut ())?;
            found = candidate.run(second, index, theirs, &mut ())?;
        }
        let expected = Vec::from_iter(expected.into_iter().flatten());
        let tallies = reference.harness.tally(candidate.harness, &expected, found, &truth)?;
        Ok(Measured { expected, tallies, layers })
    }
}
