//! A float model with what is known of its values.

use std::sync::OnceLock;

use super::pins::complete;
use super::{KnownRanges, Planner, Policy, RangeRule, Sensitivity};
use crate::model::ir::Model;
use crate::quantizer::calibrate::Statistics;
use crate::quantizer::tuning::Tuning;
use crate::support::error::Result;

#[derive(Clone)]
pub struct CalibratedModel {
    pub model: Model,
    pub statistics: Statistics,
    pub rule: RangeRule,
    ranges: RangeSource,
    sensitivity: OnceLock<Result<Sensitivity>>,
}

/// Where the planner learns which values have a range.
#[derive(Clone)]
enum RangeSource {
    Statistics,
    /// The plan has no integer values, so the statistics cover only the inputs of layers.
    Unneeded,
    /// The samples are not trusted with ranges. These come from the file and from the user.
    Given(Statistics),
}

impl CalibratedModel {
    /// Adds the ranges that are known without samples to `statistics`.
    pub fn new(model: Model, mut statistics: Statistics, rule: RangeRule, policy: &Policy) -> Self {
        complete(&mut statistics, &model, policy);
        Self {
            model,
            statistics,
            rule,
            ranges: RangeSource::Statistics,
            sensitivity: OnceLock::new(),
        }
    }

    pub fn needing_no_ranges(self) -> Self {
        Self { ranges: RangeSource::Unneeded, ..self }
    }

    pub fn distrusting_ranges(self, policy: &Policy) -> Self {
        let mut given = Statistics::new();
        complete(&mut given, &self.model, policy);
        Self { ranges: RangeSource::Given(given), ..self }
    }

    /// The same after a rewrite, with the statistics that follow from it.
    pub fn rewritten(&self, model: Model, statistics: Statistics) -> Self {
        Self {
            model,
            statistics,
            rule: self.rule,
            ranges: self.ranges.clone(),
            sensitivity: OnceLock::new(),
        }
    }

    pub fn with_rule(&self, rule: RangeRule) -> Self {
        Self { rule, ..self.clone() }
    }

    /// Whether any real sample was run, as opposed to ranges being known otherwise.
    pub fn has_samples(&self) -> bool {
        self.statistics.values().any(|profile| profile.rows > 0.0)
    }

    pub fn planner<'a>(&'a self, policy: &'a Policy) -> Planner<'a> {
        let known = match &self.ranges {
            RangeSource::Unneeded => KnownRanges::Assumed,
            RangeSource::Given(given) => KnownRanges::DespiteSamples(given),
            RangeSource::Statistics if self.has_samples() => KnownRanges::Sampled(&self.statistics),
            RangeSource::Statistics => KnownRanges::WithoutSamples(&self.statistics),
        };
        Planner::new(&self.model, policy, known)
    }

    pub fn sensitivity(&self, tuning: &Tuning) -> Result<&Sensitivity> {
        let compute = || Sensitivity::new(&self.model, &self.statistics, tuning);
        self.sensitivity.get_or_init(compute).as_ref().map_err(Clone::clone)
    }
}
