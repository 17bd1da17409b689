//! One SQNR that a floor, a budget or a gate applies to. All of them look at the same ones.

use super::compared::{Compared, Role};
use super::harness::Observed;
use super::metrics::{Deviation, logit_divergence};
use super::slice::Slice;

/// What every figure must reach by default.
pub const FLOOR_DB: f64 = 20.0;
/// What it must reach without its mean over the samples, which a constant would match.
pub const CENTRED_FLOOR_DB: f64 = 6.0;

#[derive(Clone, Debug)]
pub struct Figure {
    /// The value's name, and after a comma what of it is meant.
    pub name: String,
    pub role: Role,
    pub region: Region,
    /// The energy of the reference over all samples.
    pub signal: f64,
    pub sqnr_db: f64,
    /// How much of the signal, in decibels, is only its mean over the samples.
    pub mean_db: Option<f64>,
}

/// What of a value a figure covers. The whole can hide each of the others.
#[derive(Clone, Debug, PartialEq)]
pub enum Region {
    Whole,
    /// An operand of a final concatenation, by its position.
    Part(usize, Slice),
    /// Channels in a far smaller unit than the rest.
    SmallChannels(Vec<usize>, Slice),
    /// Where some samples are far louder than the rest: those, or the rest.
    Samples {
        loud: bool,
    },
}

impl Figure {
    pub fn centred_db(&self) -> Option<f64> {
        self.mean_db.map(|mean| self.sqnr_db - mean)
    }

    /// The centred figure that goes with a demand for `least_db`.
    pub fn least_centred_db(least_db: f64) -> f64 {
        CENTRED_FLOOR_DB - (FLOOR_DB - least_db).max(0.0)
    }

    /// The SQNR at which this figure meets `least_db`, and its centred one the demand that goes with it.
    pub fn needed_db(&self, least_db: f64) -> f64 {
        least_db.max(Self::least_centred_db(least_db) + self.mean_db.unwrap_or(0.0))
    }

    /// What one sample adds to this figure's relative error. Where the figure is mostly a mean, its
    /// noise counts as the floor counts it.
    pub fn relative_noise(
        &self,
        compared: &Compared,
        want: &Observed,
        got: &Observed,
        is_loud: bool,
    ) -> f64 {
        if self.signal <= 0.0 || want.values.shape() != got.values.shape() {
            return 0.0;
        }
        let [wanted, found] = [want, got].map(|observed| observed.values.cast::<f32>());
        let noise = match (&self.region, &want.logits, &got.logits) {
            (Region::Samples { loud }, ..) if *loud != is_loud => 0.0,
            (Region::Part(_, slice) | Region::SmallChannels(_, slice), ..) => {
                slice.deviation(wanted, found).noise
            }
            // The squared error of probabilities is about half their divergence, which is steadier.
            (_, Some(want), Some(got))
                if compared.logits.is_some_and(|logits| logits.is_softmax) =>
            {
                let width = want.shape().last().map_or(1, |&len| len.max(1));
                let rows = want.cast().chunks(width).zip(got.cast().chunks(width));
                0.5 * rows.map(|(want, got)| logit_divergence(want, got).0).sum::<f64>()
            }
            _ => Deviation::between(wanted, found).noise,
        };
        noise / self.signal * 10_f64.powf((self.needed_db(FLOOR_DB) - FLOOR_DB) / 10.0)
    }
}
