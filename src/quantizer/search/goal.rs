//! The least accuracy that a model must have.

use super::evaluator::{Evaluation, Score};
use crate::model::numeric::decibels;
use crate::quantizer::rewrite::Role;

/// What every output must reach by default.
pub const FLOOR_DB: f64 = 20.0;
/// What it must reach without its mean over the samples, which a constant would match.
pub const CENTRED_FLOOR_DB: f64 = 6.0;

#[derive(Clone, Copy)]
pub enum Goal {
    Floor,
    Budget { min_sqnr: Option<f64>, max_drop: Option<f64> },
}

impl Goal {
    /// About how many decibels of error are too many. The goal is met at zero or less.
    pub fn shortfall(self, evaluation: &Evaluation) -> f64 {
        let worst = self.worst(evaluation).map_or(f64::MIN, |score| self.shortfall_of(score));
        match (self, evaluation.accuracy_drop) {
            (Self::Budget { max_drop: Some(most), .. }, Some(drop)) => {
                // Flipped samples grow with the error's amplitude. The offset keeps zero finite.
                worst.max(2.0 * decibels((drop.value + drop.margin).max(0.0) + 0.1, most + 0.1))
            }
            _ => worst,
        }
    }

    /// The output that is furthest from its goal.
    pub fn worst(self, evaluation: &Evaluation) -> Option<&Score> {
        let gated = evaluation.scores.iter().filter(|score| score.probe.role != Role::Logits);
        gated.max_by(|a, b| self.shortfall_of(a).total_cmp(&self.shortfall_of(b)))
    }

    fn shortfall_of(self, score: &Score) -> f64 {
        let least = match self {
            Self::Floor => FLOOR_DB.max(CENTRED_FLOOR_DB + score.mean_db.unwrap_or(0.0)),
            Self::Budget { min_sqnr: Some(least), .. } if score.probe.role != Role::Part => least,
            Self::Budget { .. } => return f64::MIN,
        };
        least - (score.sqnr_db.value - score.sqnr_db.margin)
    }
}
