//! Chooses among methods and precisions by measuring the files that they give.
//!
//! [`search`] first settles which float model to quantize, plain or rebalanced, and by which rule
//! its ranges are set. It then raises precision as far as the [`Goal`] asks, and refits the result.

mod balance;
mod bisect;
mod candidate;
mod goal;
mod noise;
mod precision;
mod promotions;
mod trials;

pub use candidate::{Candidate, CandidateBuilder, Draft};
pub use goal::{Budget, Demand, Goal};

use crate::quantizer::methods::{MethodReport, Methods};
use crate::quantizer::plan::CalibratedModel;
use crate::support::error::Result;
use precision::PrecisionSearch;

/// The best file that was found, which may still miss its goal.
pub struct Found {
    /// The float model that it was made from.
    pub calibrated: CalibratedModel,
    pub candidate: Candidate,
    pub methods: Vec<MethodReport>,
}

pub fn search(
    builder: &CandidateBuilder,
    plain: CalibratedModel,
    methods: &Methods,
    goal: Goal,
) -> Result<Found> {
    let Found { calibrated, candidate: base, methods: mut reports } =
        balance::balance(builder, plain, methods)?;
    let mut search = PrecisionSearch::new(builder, &calibrated, methods.refit);
    let candidate = match goal {
        Goal::Error(budget) => search.smallest_within(base, budget)?,
        Goal::Size(bytes) => search.best_within(base, bytes)?,
        Goal::Floor if builder.evaluator.is_some() => search.reach_floor(base)?,
        Goal::SpendOnWorst if builder.evaluator.is_some() => search.promote_worst(base)?,
        Goal::Floor | Goal::SpendOnWorst | Goal::None => search.refit(base, |_| true)?,
    };
    reports.extend(search.reports(&candidate, goal));
    Ok(Found { calibrated, candidate, methods: reports })
}
