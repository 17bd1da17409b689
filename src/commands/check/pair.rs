//! Runs one signature of both models, sample by sample, keeping only sums.

use std::sync::{Mutex, PoisonError};

use super::gains::GainFit;
use super::layers::Pairing;
use super::metrics::Deviation;
use super::outputs::{Scorer, Tally, Truth};
use super::scores::{Check, SampleScore};
use crate::data::feed::{Feed, pair_ports, qualified_name};
use crate::model::ir::{Graph, GraphId, Value};
use crate::model::schema::TensorType;
use crate::model::tensor::{Pool, Tensor};
use crate::quantizer::calibrate::spread;
use crate::runtime::interpreter::{Observer, Program, Worker};
use crate::support::error::{Context, Result, ensure, invalid};
use crate::support::progress::Progress;
use crate::tflite::ModelFile;

const WORST_SAMPLES: usize = 10;
const GAIN_SAMPLES: usize = 16;

/// One of the two models, with the samples as it takes them.
pub struct Side<'a> {
    file: &'a ModelFile,
    program: &'a Program,
    feed: Feed,
}

impl<'a> Side<'a> {
    pub fn new(file: &'a ModelFile, program: &'a Program, feed: &Feed) -> Result<Self> {
        let feed = feed.for_model(program.model()).map_err(|error| file.blame(error))?;
        program.prepare(feed.entry.graph).map_err(|error| file.blame(error))?;
        Ok(Self { file, program, feed })
    }

    fn graph(&self) -> (GraphId, &'a Graph) {
        (self.feed.entry.graph, &self.program.model()[self.feed.entry.graph])
    }

    fn output(&self, position: usize) -> &'a Value {
        &self.graph().1[self.feed.entry.outputs[position].value]
    }

    /// The outputs of one sample, as real numbers.
    fn run(
        &self,
        worker: &mut Worker,
        index: usize,
        inputs: Vec<Tensor>,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Tensor>> {
        let (id, graph) = self.graph();
        let real = |(&value, tensor)| graph.real(value, tensor);
        worker.reset_variable_tensors();
        self.program
            .run(worker, id, inputs, observer)
            .and_then(|outputs| graph.outputs.iter().zip(outputs).map(real).collect())
            .at(|| self.feed.describe(index))
            .map_err(|error| self.file.blame(error))
    }
}

pub struct Pair<'a> {
    reference: Side<'a>,
    candidate: Side<'a>,
    /// The candidate's position of each output of the reference.
    outputs: Vec<usize>,
    layers: Option<Pairing<'a>>,
}

/// What one sample adds.
struct Measured {
    outputs: Vec<(Tally, Tensor)>,
    /// Own and accumulated.
    layers: Vec<[Deviation; 2]>,
}

impl<'a> Pair<'a> {
    pub fn new([reference, candidate]: [Side<'a>; 2], by_layer: bool) -> Result<Self> {
        let ours = &reference.feed.entry;
        let theirs = &candidate.feed.entry;
        let outputs = pair_ports(&ours.outputs, &theirs.outputs).ok_or_else(|| {
            let found = theirs.outputs.len();
            let expected = ours.outputs.len();
            candidate.file.blame(invalid!("it has {found} outputs, not {expected}"))
        })?;
        let sources = pair_ports(&theirs.inputs, &ours.inputs).unwrap_or_default();
        let inputs =
            theirs.inputs.iter().zip(sources).map(|(port, at)| (port.value, ours.inputs[at].value));
        let layers = by_layer.then(|| Pairing::new(reference.graph(), candidate.graph(), inputs));
        Ok(Self { reference, candidate, outputs, layers })
    }

    /// Looks for layers whose channels were rescaled, and returns how many there are.
    fn fit_gains(&mut self) -> Result<usize> {
        let Self { reference, candidate, layers: Some(pairing), .. } = self else { return Ok(0) };
        let mut fits = vec![GainFit::default(); pairing.len()];
        let [first, second] = &mut <[Worker; 2]>::default();
        for index in spread(reference.feed.len(), GAIN_SAMPLES) {
            let stored = reference.feed.stored(index)?;
            let mut recorder = pairing.recorder();
            reference.run(
                first,
                index,
                reference.feed.converted(index, &stored)?,
                &mut recorder,
            )?;
            let inputs =
                candidate.feed.converted(index, &stored).map_err(|e| candidate.file.blame(e))?;
            candidate.run(second, index, inputs, &mut recorder.fitter(&mut fits))?;
        }
        Ok(pairing.rescale(&fits))
    }

    /// Adds this signature's scores to `check`.
    pub fn compare(mut self, check: &mut Check, progress: &dyn Progress) -> Result<()> {
        if let count @ 1.. = self.fit_gains()? {
            check.notices.push(format!(
                "the channels of {count} inner tensors were rescaled, as equalizing does; they are \
                 compared after fitting a gain to each channel"
            ));
        }
        let Side { feed, program, .. } = &self.reference;
        let name =
            |at: usize| qualified_name(program.model(), &feed.entry, &feed.entry.outputs[at]);
        let mut scorers: Vec<_> = self.outputs.iter().map(|_| Scorer::default()).collect();
        let mut layers =
            vec![[Deviation::default(); 2]; self.layers.as_ref().map_or(0, Pairing::len)];
        let fold = |index, sample: Measured| {
            let scores = sample.outputs.iter().map(|(tally, _)| tally.deviation.sqnr_db());
            let worst = scores.enumerate().min_by(|a, b| a.1.total_cmp(&b.1));
            if let Some((output, sqnr_db)) = worst.filter(|&(_, sqnr_db)| sqnr_db < 99.0)
                && let rank = check.worst_samples.partition_point(|other| other.sqnr_db <= sqnr_db)
                && rank < WORST_SAMPLES
            {
                let score = SampleScore {
                    index: feed.source_index(index),
                    source: feed.describe(index),
                    output: name(output),
                    sqnr_db,
                    label: feed.label(index),
                    picks: sample.outputs[output].0.picks,
                };
                check.worst_samples.insert(rank, score);
                check.worst_samples.truncate(WORST_SAMPLES);
            }
            for (scorer, (tally, reference)) in scorers.iter_mut().zip(sample.outputs) {
                scorer.add(tally, &reference);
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
        let is_stateful = self.candidate.program.has_resources(self.candidate.graph().0);
        let driver = if is_stateful { &self.candidate } else { &self.reference };
        driver.program.for_each_sample(driver.graph().0, feed.len(), work, fold)?;
        check.outputs.extend(scorers.into_iter().enumerate().map(|(at, s)| s.finish(name(at))));
        check.layers.extend(self.layers.iter().flat_map(|pairing| pairing.finish(&layers)));
        Ok(())
    }

    fn measure(
        &self,
        first: &mut Worker,
        [second, third]: &mut [Worker; 2],
        index: usize,
    ) -> Result<Measured> {
        let Self { reference, candidate, .. } = self;
        let stored = reference.feed.stored(index)?;
        let inputs = reference.feed.converted(index, &stored)?;
        let converted =
            candidate.feed.converted(index, &stored).map_err(|e| candidate.file.blame(e))?;
        let truth = Truth { label: reference.feed.label(index), tokens: tokens(&inputs) };
        let (wanted, got, layers) = match &self.layers {
            None => {
                let wanted = reference.run(first, index, inputs, &mut ())?;
                (wanted, candidate.run(second, index, converted, &mut ())?, Vec::new())
            }
            Some(pairing) => {
                let mut recorder = pairing.recorder();
                let wanted = reference.run(first, index, inputs, &mut recorder)?;
                let mut own = recorder.comparer(true);
                let mut accumulated = recorder.comparer(false);
                candidate.run(third, index, converted.clone(), &mut own)?;
                let got = candidate.run(second, index, converted, &mut accumulated)?;
                let layers = own.deviations.into_iter().zip(accumulated.deviations);
                (wanted, got, layers.map(Into::into).collect())
            }
        };
        let output = |(position, want): (usize, Tensor)| {
            let value = reference.output(position);
            let got = &got[self.outputs[position]];
            let padded = (want.len() != got.len()).then(|| self.padded(position, &want, got));
            let padded = padded.transpose()?;
            let is_integer = !value.is_quantized() && !value.dtype.is_float();
            Ok((Tally::measure(&want, padded.as_ref().unwrap_or(got), is_integer, &truth), want))
        };
        Ok(Measured {
            outputs: wanted.into_iter().enumerate().map(output).collect::<Result<_>>()?,
            layers,
        })
    }

    /// `got` cut or padded with zeros to the length of `want`, for an output whose length depends
    /// on its values, such as a list of detections.
    fn padded(&self, position: usize, want: &Tensor, got: &Tensor) -> Result<Tensor> {
        let ours = self.reference.output(position);
        let theirs = self.candidate.output(self.outputs[position]);
        ensure!(
            ours.shape == theirs.shape,
            "the models differ: the output `{}` has the shape {:?} in one and {:?} in the other",
            self.reference.feed.entry.outputs[position].name,
            want.shape(),
            got.shape()
        );
        let mut padded = Pool::default().zeros(TensorType::FLOAT32, want.shape())?;
        padded.cast_mut::<f32>().iter_mut().zip(got.cast()).for_each(|(slot, &x)| *slot = x);
        Ok(padded)
    }
}

/// The input that is likeliest to hold token ids: masks and positions have smaller values.
fn tokens(inputs: &[Tensor]) -> Option<(Vec<usize>, Vec<i64>)> {
    let sequences = inputs.iter().filter(|input| {
        input.shape().len() == 2 && matches!(input.dtype(), TensorType::INT32 | TensorType::INT64)
    });
    let sequences =
        sequences.filter_map(|input| Some((input.shape().to_vec(), input.to_i64().ok()?)));
    sequences.max_by_key(|(_, ids)| ids.iter().copied().max())
}
