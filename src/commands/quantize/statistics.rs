//! Calibration as a job of its own, and the use of what it saved.

use std::collections::HashMap;
use std::fmt::{self, Display};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::commands::recipe::calibration_ranges;
use crate::data::Data;
use crate::model::ir::Model;
use crate::model::tensor::{Store, map_file};
use crate::quantizer::calibrate::file::{StatisticsFile, fingerprint};
use crate::quantizer::calibrate::{Calibrator, Profile, Request, Statistics};
use crate::quantizer::rewrite::{Simplification, legalize, runnable, simplify};
use crate::runtime::target::TargetProfile;
use crate::support::error::{Context, Result, ensure};
use crate::support::output::write_atomically;
use crate::support::progress::Progress;
use crate::tflite::ModelFile;

/// The statistics of one model on some samples.
#[derive(Serialize)]
#[non_exhaustive]
pub struct Calibration {
    /// The samples that were run.
    pub samples: usize,
    /// The tensors that they reached.
    pub tensors: usize,
    /// What the user should know about the data.
    pub notices: Vec<String>,
    #[serde(skip)]
    file: StatisticsFile,
}

/// Streams samples through a float model, for [`Options::statistics`](crate::Options::statistics).
///
/// # Errors
///
/// If the model or the data cannot be read, or they do not match.
pub fn calibrate(file: &ModelFile, data: &Data, progress: &dyn Progress) -> Result<Calibration> {
    let mut model = file.import()?;
    let feeds = data.feeds(&model)?;
    // The rewrites for the strictest target keep every value of the others.
    simplify(
        &mut model,
        Simplification { least_bits: 0, float_lookups: false },
        &Store::default(),
    )?;
    legalize(&mut model, TargetProfile::STRICTEST, true)?;
    let mut notices = Vec::new();
    let mut warnings = Vec::new();
    let feeds = Vec::from_iter(feeds.iter().map(|feed| feed.screened(&mut notices, &mut warnings)));
    let samples = feeds.iter().map(|feed| feed.len()).sum();
    let mut calibrator =
        Calibrator::new(&runnable(&model), Request { histograms: true, ..Request::default() });
    progress.begin("Calibrating", samples);
    for feed in &feeds {
        calibrator.run(feed, &Vec::from_iter(0..feed.len()), &[], progress)?;
    }
    notices.extend(warnings);
    let statistics = calibrator.statistics;
    let file = StatisticsFile::new(fingerprint(file.bytes()), &model, &statistics, samples);
    Ok(Calibration { samples, tensors: statistics.len(), notices, file })
}

impl Calibration {
    /// Writes the statistics file, whole or not at all.
    ///
    /// # Errors
    ///
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path, |file| file.write_all(&serde_json::to_vec(&self.file)?))
    }
}

impl Display for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Statistics of {} tensors over {} samples", self.tensors, self.samples)
    }
}

/// Merges saved statistics, ours or litert-quantizer's, for `model`, which was imported from `bytes`.
pub fn load(paths: &[PathBuf], model: &Model, bytes: &[u8]) -> Result<Statistics> {
    let mut statistics = Statistics::new();
    let fingerprint = fingerprint(bytes);
    for path in paths {
        let json = map_file(path)?;
        let merged = match StatisticsFile::parse(&json) {
            Ok(Some(file)) => file.merge_into(&mut statistics, model, &fingerprint),
            Ok(None) => merge_ranges(&mut statistics, model, &json),
            // Python writes numbers that are not JSON.
            Err(error) => merge_ranges(&mut statistics, model, &json).map_err(|_| error),
        };
        merged.at(|| path.display())?;
    }
    Ok(statistics)
}

fn merge_ranges(statistics: &mut Statistics, model: &Model, json: &[u8]) -> Result<()> {
    let ranges = calibration_ranges(json)?;
    let mut matched = HashMap::new();
    for (id, graph) in model.graphs() {
        let computed = graph.values().filter(|(_, value)| value.is_float() && !value.is_constant());
        matched.extend(
            computed.filter_map(|(at, value)| Some(((id, at), *ranges.get(&*value.name)?))),
        );
    }
    ensure!(!matched.is_empty(), "it names no tensor of this model");
    for (key, range) in matched {
        statistics
            .entry(key)
            .or_default()
            .merge(&Profile::of_range(range.within(crate::quantizer::calibrate::BOUNDED)));
    }
    Ok(())
}
