//! The web page about a finished job.

use super::job::Outcome;
use super::{Basis, Quantized, QuantizedModel};
use crate::commands::check::{CheckOptions, check_feeds};
use crate::commands::report::{Report, TensorHistogram};
use crate::commands::run::RunOptions;
use crate::quantizer::calibrate::{Calibrator, Request};

use crate::support::error::{Result, unsupported};
use crate::support::progress::Progress;

const BINS: usize = 64;

impl Quantized {
    /// A report, with the error of each layer on the samples that the summary was measured on.
    ///
    /// # Errors
    ///
    /// If the samples can no longer be read, or the file is a bundle.
    pub fn report(&self, progress: &dyn Progress) -> Result<Report> {
        let [model @ QuantizedModel { section: None, .. }] = &self.models[..] else {
            return Err(unsupported!("a report covers one model, not a bundle"));
        };
        let file = self.to_file();
        let summary = &self.summary;
        let mut report = Report::new(&self.original, &file)?;
        report.warnings.clone_from(&summary.warnings);
        report.methods.clone_from(&summary.methods);
        report.float_operators.clone_from(&summary.float_operators);
        // `check` refuses a model that it cannot run to its end.
        let is_held_back =
            summary.measurement.as_ref().is_some_and(|measured| measured.basis == Basis::HeldBack);
        let runs = model
            .outcome
            .candidate
            .evaluation
            .as_ref()
            .is_some_and(|evaluation| evaluation.unmeasured.is_empty());
        if is_held_back && runs {
            let run = RunOptions { kernels: model.outcome.policy.target.rounding };
            let options = CheckOptions { layers: true, run, ..CheckOptions::default() };
            report.check = Some(check_feeds(
                &self.original,
                &file,
                |_| Ok(model.outcome.measured.clone()),
                &options,
                progress,
            )?);
        }
        report.histograms = histograms(&model.outcome, progress)?;
        Ok(report)
    }
}

fn histograms(outcome: &Outcome, progress: &dyn Progress) -> Result<Vec<TensorHistogram>> {
    let model = &outcome.calibrated.model;
    let written = &outcome.candidate.draft.encodings.written;
    if written.is_empty() {
        return Ok(Vec::new());
    }
    let request = Request {
        values: Some(written.keys().copied().collect()),
        histograms: true,
        ..Request::default()
    };
    let mut calibrator = Calibrator::new(model, request);
    progress.begin("Counting", outcome.measured.iter().map(|feed| feed.len()).sum());
    for feed in &outcome.measured {
        calibrator.run(feed, &Vec::from_iter(0..feed.len()), &[], progress)?;
    }
    let values = model.graphs().flat_map(|(id, graph)| {
        graph.nodes().flat_map(|(_, node)| &node.outputs).map(move |&value| (id, value))
    });
    let histogram = |key @ (id, value)| {
        let profile = calibrator.statistics.get(&key)?;
        let chosen = written.get(&key)?.range();
        let span = profile.range().union(chosen);
        let counts = profile.histogram.as_ref()?.linear(span, BINS);
        Some(TensorHistogram::new(
            &*model[id][value].name,
            [span.min, span.max],
            &counts,
            [chosen.min, chosen.max],
        ))
    };
    Ok(values.filter_map(histogram).collect())
}
