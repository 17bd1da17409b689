//! What a search is after, and how far a candidate is from it.

use crate::measure::{Estimate, Evaluation, FLOOR_DB, NO_BOUND_DB};
use crate::model::numeric::decibels;
use crate::support::size::ByteSize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// The forms stay as planned.
    None,
    /// The fewest changes that reach the default floor.
    Floor,
    /// A few more bytes for the worst layers of a model with few bits.
    SpendOnWorst,
    /// The smallest model within a budget on its error.
    Error(Budget),
    /// The most accurate model of at most this size.
    Size(ByteSize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    pub min_sqnr: Option<f64>,
    pub max_drop: Option<f64>,
}

/// The least accuracy that a model must have.
#[derive(Clone, Copy)]
pub enum Demand {
    /// An SQNR that nobody was promised, so that a cautious estimate will do.
    Floor(f64),
    /// A promise, which the bounds must keep.
    Budget(Budget),
}

impl Demand {
    pub const DEFAULT: Self = Self::Floor(FLOOR_DB);

    /// About how many decibels of error are too many. The demand is met at zero or less.
    pub fn shortfall(self, evaluation: &Evaluation) -> f64 {
        let worst = self.worst(evaluation).map_or(f64::MIN, |estimate| self.shortfall_of(estimate));
        if let Self::Budget(Budget { max_drop: Some(most), .. }) = self
            && let Ok(drop) = evaluation.accuracy_drop()
        {
            // Flipped samples grow with the error's amplitude.
            return worst.max(2.0 * decibels(drop.bound, most));
        }
        worst
    }

    /// The figure that is furthest from its SQNR.
    pub fn worst(self, evaluation: &Evaluation) -> Option<&Estimate> {
        evaluation
            .estimates
            .iter()
            .max_by(|a, b| self.shortfall_of(a).total_cmp(&self.shortfall_of(b)))
    }

    pub fn shortfall_of(self, estimate: &Estimate) -> f64 {
        match self {
            Self::Floor(least) => estimate.figure.needed_db(least) - estimate.cautious_db,
            Self::Budget(Budget { min_sqnr: Some(least), .. }) => {
                estimate.figure.needed_db(least) - estimate.bound_db.unwrap_or(NO_BOUND_DB)
            }
            Self::Budget(_) => f64::MIN,
        }
    }
}
