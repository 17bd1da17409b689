//! Calibration as a job of its own, and the use of what it saved.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::fmt::{self, Display};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::distinct::distinct_groups;
use crate::commands::recipe::calibration_ranges;
use crate::data::Data;
use crate::data::feed::Feed;
use crate::model::ir::Model;
use crate::model::tensor::{Store, map_file};
use crate::quantizer::calibrate::file::{StatisticsFile, fingerprint};
use crate::quantizer::calibrate::{Calibrator, Profile, Request, Statistics};
use crate::quantizer::rewrite::{Simplification, legalize, simplify};
use crate::runtime::target::TargetProfile;
use crate::support::error::{Context, Result, ensure};
use crate::support::output::{check_output_path, write_atomically};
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
    /// The files that were read.
    #[serde(skip)]
    inputs: Vec<PathBuf>,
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
    let mut calibrator =
        Calibrator::new(&model, Request { histograms: true, ..Request::default() });
    let mut notices = Vec::new();
    let mut samples = 0;
    let mut distinct = 0;
    progress.begin("Calibrating", feeds.iter().map(Feed::len).sum());
    for feed in &feeds {
        notices.extend_from_slice(feed.notices());
        let (feed, outliers) = feed.with_loud_marked();
        let strays = feed.strays(&outliers);
        let outcome = if strays.is_empty() { "" } else { "; calibrating without" };
        notices.extend(outliers.iter().map(|found| format!("{}{outcome}", found.finding)));
        let kept =
            Vec::from_iter((0..feed.len()).filter(|index| strays.binary_search(index).is_err()));
        calibrator.run(&feed, &kept, &[], progress)?;
        samples += kept.len();
        distinct += distinct_groups(&model, &feed, &kept)?.len();
    }
    let mut inputs = data.files()?;
    inputs.extend(file.path().map(Path::to_owned));
    let statistics = calibrator.statistics;
    let file =
        StatisticsFile::new(fingerprint(file.bytes()), &model, &statistics, samples, distinct);
    Ok(Calibration { samples, tensors: statistics.len(), notices, file, inputs })
}

impl Calibration {
    /// Writes the statistics file, whole or not at all.
    ///
    /// # Errors
    ///
    /// If it cannot be written, or would replace a file that was read.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        check_output_path(&path, &self.inputs)?;
        write_atomically(path, |file| file.write_all(&serde_json::to_vec(&self.file)?))
    }
}

impl Display for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Statistics of {} tensors over {} samples", self.tensors, self.samples)
    }
}

/// Several files of statistics, merged.
#[derive(Default)]
pub(super) struct SavedStatistics {
    pub statistics: Statistics,
    /// The samples behind them, and the distinct ones among those. Zero if no file says.
    pub samples: usize,
    pub distinct: usize,
}

/// Merges saved statistics, ours or litert-quantizer's, for `model`, which was imported from `bytes`.
pub(super) fn load(paths: &[PathBuf], model: &Model, bytes: &[u8]) -> Result<SavedStatistics> {
    let mut saved = SavedStatistics::default();
    let fingerprint = LazyCell::new(|| fingerprint(bytes));
    for path in paths {
        let json = map_file(path)?;
        let merged = match StatisticsFile::parse(&json) {
            Ok(Some(file)) => {
                saved.samples = saved.samples.saturating_add(file.samples);
                saved.distinct =
                    saved.distinct.saturating_add(file.distinct.unwrap_or(file.samples));
                file.merge_into(&mut saved.statistics, model, &fingerprint)
            }
            Ok(None) => merge_ranges(&mut saved.statistics, model, &json),
            // Python writes numbers that are not JSON.
            Err(error) => merge_ranges(&mut saved.statistics, model, &json).map_err(|_| error),
        };
        merged.at(|| path.display())?;
    }
    Ok(saved)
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
