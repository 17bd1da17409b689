//! Divides the user's samples between calibrating and measuring, and makes some up if there are none.
//!
//! A figure is worth stating only if its samples are unlike those that shaped the file. So
//! near-duplicates stay on one side, and rare loud samples are shared out by themselves.

use std::collections::HashMap;

use super::coverage::Coverage;
use super::settings::Settings;
use super::summary::Basis;
use crate::commands::distinct::distinct_groups;
use crate::data::feed::{Feed, Outliers, synthetic};
use crate::measure::samples_to_show_drop;
use crate::model::ir::Model;
use crate::quantizer::plan::{Mode, Policy};
use crate::quantizer::search::Budget;
use crate::runtime::interpreter::has_resources;
use crate::support::error::Result;
use crate::support::sampling::stratified;

/// Larger models are not probed: running them would take several times their size in memory.
const MOST_PROBED_WEIGHTS: usize = 24 << 20;
/// What the reference's outputs on the held-back samples may take, in elements.
const MOST_KEPT_OUTPUTS: usize = 64 << 20;
const LEAST_HELD_BACK: usize = 4;

/// One split for each entry that has samples.
pub struct Samples {
    pub splits: Vec<Split>,
}

/// Sorted indices into a feed.
pub struct Split {
    pub feed: Feed,
    pub calibration: Vec<usize>,
    /// One for each group of near-duplicates among those.
    pub representatives: Vec<usize>,
    pub held_back: Vec<usize>,
    /// The number of such groups, on both sides.
    pub distinct: usize,
    /// Loud samples that are taken for mistakes, and set no range.
    pub strays: Vec<usize>,
    pub outliers: Vec<Outliers>,
}

impl Samples {
    pub fn divide(model: &Model, feeds: &[Feed], settings: &Settings) -> Result<Self> {
        let splits = feeds.iter().map(|feed| Split::new(model, feed, settings));
        Ok(Self { splits: splits.collect::<Result<_>>()? })
    }

    pub fn basis(&self, coverage: &Coverage) -> Basis {
        if self.splits.is_empty() {
            Basis::Synthetic
        } else if coverage.doubt.is_some() {
            Basis::Calibration
        } else {
            Basis::HeldBack
        }
    }

    pub fn calibration_feeds(&self) -> Vec<Feed> {
        self.splits.iter().map(|split| split.feed.subset(&split.calibration)).collect()
    }

    /// The samples that candidates are compared on: those that calibrate, if none were held back.
    pub fn measured_feeds(&self) -> Vec<Feed> {
        let measured = |split: &Split| match split.held_back[..] {
            [] => split.feed.subset(&split.representatives),
            _ => split.feed.subset(&split.held_back),
        };
        self.splits.iter().map(measured).collect()
    }

    pub fn stray_feeds(&self) -> Vec<Feed> {
        let splits = self.splits.iter().filter(|split| !split.strays.is_empty());
        splits.map(|split| split.feed.subset(&split.strays)).collect()
    }

    /// One for each input that has outliers.
    pub fn warnings(&self, policy: &Policy) -> Vec<String> {
        let remedy = if policy.mode == Mode::Mixed {
            "use --activations dynamic"
        } else {
            "add more like it"
        };
        let mut warnings = Vec::new();
        for split in &self.splits {
            for Outliers { finding, loud, .. } in &split.outliers {
                warnings.push(if loud.is_empty() || split.strays.is_empty() {
                    format!("{finding}; such samples are taken for real, and if they are mistakes, mend them")
                } else {
                    format!("{finding}; it sets no range, so if such inputs are real, {remedy}")
                });
            }
        }
        warnings
    }
}

impl Split {
    fn new(model: &Model, feed: &Feed, settings: &Settings) -> Result<Self> {
        let (feed, outliers) = feed.with_loud_marked();
        let strays = feed.strays(&outliers);
        let kept =
            Vec::from_iter((0..feed.len()).filter(|index| strays.binary_search(index).is_err()));
        let groups = distinct_groups(model, &feed, &kept)?;
        let distinct = groups.len();
        let count = if distinct < settings.tuning.least_samples {
            0
        } else {
            held_back_count(model, &feed, distinct, settings)
        };
        let is_held_back = if has_resources(model, feed.entry.graph) {
            // State runs from each sample to the next.
            Vec::from_iter((0..distinct).map(|group| group >= distinct - count))
        } else {
            held_back_groups(&feed, &groups, count)
        };
        let mut split = Self {
            feed,
            calibration: Vec::new(),
            representatives: Vec::new(),
            held_back: Vec::new(),
            distinct,
            strays,
            outliers,
        };
        for (group, is_held_back) in groups.iter().zip(is_held_back) {
            if is_held_back {
                split.held_back.push(group[0]);
            } else {
                split.representatives.push(group[0]);
                split.calibration.extend(group);
            }
        }
        split.calibration.sort_unstable();
        Ok(split)
    }
}

/// A budget needs a tighter bound than the default does, and so more samples.
fn held_back_count(model: &Model, feed: &Feed, distinct: usize, settings: &Settings) -> usize {
    let wanted = match settings.budget() {
        Some(Budget { max_drop: Some(points), .. }) => {
            let needed = samples_to_show_drop(points);
            (distinct / 2).min(1024).max(needed.saturating_mul(2).min(distinct * 3 / 4))
        }
        Some(_) => (distinct / 3).min(256),
        None => (distinct / 6).min(64),
    };
    let graph = &model[feed.entry.graph];
    let elements =
        graph.outputs.iter().fold(1, |sum: usize, &output| sum.saturating_add(graph[output].len()));
    wanted.min(MOST_KEPT_OUTPUTS / elements).max(LEAST_HELD_BACK.min(distinct / 3))
}

/// Marks about `count` groups. The loud ones get their share, and two if they can spare as many.
fn held_back_groups(feed: &Feed, groups: &[Vec<usize>], count: usize) -> Vec<bool> {
    let mut is_held_back = vec![false; groups.len()];
    if count == 0 {
        return is_held_back;
    }
    let (loud, usual): (Vec<_>, Vec<_>) =
        (0..groups.len()).partition(|&group| feed.is_loud(groups[group][0]));
    let of_loud = (loud.len() * count / groups.len()).max(2).min(loud.len().saturating_sub(1));
    let of_usual = count.saturating_sub(of_loud).max(2).min(usual.len().saturating_sub(1));
    for (stratum, count) in [(loud, of_loud), (usual, of_usual)] {
        stratified(stratum.len(), count, 0).for_each(|at| is_held_back[stratum[at]] = true);
    }
    is_held_back
}

/// Synthetic samples for each entry that can have some, if the model is small enough to run.
pub fn probes(model: &Model, settings: &Settings) -> Result<Vec<Feed>> {
    let graphs = model.graphs.iter().flat_map(|graph| graph.values());
    let constants = HashMap::<_, _>::from_iter(
        graphs.filter_map(|(_, value)| Some((value.buffer_key()?, value.len()))),
    );
    if constants.values().sum::<usize>() > MOST_PROBED_WEIGHTS || !settings.statistics.is_empty() {
        return Ok(Vec::new());
    }
    let feeds =
        model.entries().into_iter().map(|entry| synthetic(model, entry, settings.tuning.probes));
    feeds.filter_map(Result::transpose).collect()
}
