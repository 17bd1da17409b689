//! Thresholds, and the figures that each applies to.

use serde::{Deserialize, Serialize};

use super::scores::{Check, Gate, OutputKind, OutputScore};
use crate::support::error::{Result, ensure};
use crate::support::size::ByteSize;

/// What a candidate must meet.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[cfg_attr(feature = "cli", command(next_help_heading = "Gates (exit status 1 if missed)"))]
#[serde(default, deny_unknown_fields)]
pub struct Gates {
    /// Least SQNR of every output, and of any channels in a far smaller unit
    #[cfg_attr(feature = "cli", arg(long, value_name = "DB", allow_negative_numbers = true))]
    pub min_sqnr: Option<f64>,
    /// Least share of top-1 choices that are the reference's, from 0 to 100
    #[cfg_attr(feature = "cli", arg(long, value_name = "PERCENT"))]
    pub min_agreement: Option<f64>,
    /// Most accuracy that may be lost, in percentage points; needs labels
    #[cfg_attr(feature = "cli", arg(long, value_name = "POINTS", allow_negative_numbers = true))]
    pub max_drop: Option<f64>,
    /// Largest size of the file, such as 2.5MB
    #[cfg_attr(feature = "cli", arg(long, value_name = "BYTES"))]
    pub max_size: Option<ByteSize>,
}

/// Keeps a drop of exactly the limit from failing by a rounding error.
const SLACK: f64 = 1e-9;

impl Gates {
    /// Refuses thresholds that cannot be judged, before the models run.
    pub(super) fn validate(&self, has_labels: bool) -> Result<()> {
        let figures = [self.min_sqnr, self.min_agreement, self.max_drop];
        ensure!(figures.iter().flatten().all(|x| x.is_finite()), "a threshold must be a number");
        // A fraction such as 0.99 would pass almost anything.
        ensure!(
            self.min_agreement.is_none_or(|x| x == 0.0 || (x > 1.0 && x <= 100.0)),
            "--min-agreement takes a percentage above 1 and up to 100, such as 99"
        );
        ensure!(
            has_labels || self.max_drop.is_none(),
            "--max-drop needs labels: give --labels, or data in class folders"
        );
        Ok(())
    }

    /// `choosers` holds the output of each signature that makes its choice.
    pub(super) fn judge(&self, check: &Check, choosers: &[&OutputScore]) -> Result<Vec<Gate>> {
        let mut gates = Vec::new();
        let mut gate = |name: &'static str, subject: &str, value: f64, limit: f64, unit| {
            let margin = if name.starts_with("min") { value - limit } else { limit - value };
            let subject = subject.to_owned();
            let passed = margin >= -SLACK;
            gates.push(Gate { name, subject, value, limit, unit, passed });
        };
        if let Some(limit) = self.min_sqnr {
            for output in measurable(&check.outputs) {
                gate("min-sqnr", &output.name, output.sqnr_db, limit, "dB");
                if let Some(small) = output.channels.as_ref().and_then(|all| all.small.as_ref()) {
                    gate(
                        "min-sqnr",
                        &format!("{small} of {}", output.name),
                        small.sqnr_db,
                        limit,
                        "dB",
                    );
                }
            }
        }
        if let Some(limit) = self.min_agreement {
            ensure!(
                !choosers.is_empty(),
                "--min-agreement does not apply: no output makes a choice"
            );
            for output in choosers {
                gate("min-agreement", &output.name, output.agreement.unwrap_or(0.0), limit, "%");
            }
        }
        if let Some(limit) = self.max_drop {
            let scored: Vec<_> = choosers.iter().filter_map(|o| Some((o, o.accuracy?))).collect();
            ensure!(
                !scored.is_empty(),
                "--max-drop does not apply: no output has the labels' classes"
            );
            for (output, accuracy) in scored {
                gate(
                    "max-drop",
                    &output.name,
                    accuracy.reference - accuracy.candidate,
                    limit,
                    "points",
                );
            }
        }
        if let Some(ByteSize(limit)) = self.max_size {
            gate("max-size", "the file", check.candidate_bytes.0 as f64, limit as f64, "bytes");
        }
        Ok(gates)
    }
}

/// The outputs whose SQNR means something: that of indices does only for want of others.
pub fn measurable(outputs: &[OutputScore]) -> impl Iterator<Item = &OutputScore> {
    let is_real = |output: &OutputScore| output.kind != OutputKind::Integers;
    let any_real = outputs.iter().any(is_real);
    outputs.iter().filter(move |output| is_real(output) || !any_real)
}

/// The output that is a signature's decision: the likeliest to be one, and then the first.
pub fn chooser(outputs: &[OutputScore]) -> Option<&OutputScore> {
    let choices = outputs.iter().filter(|output| output.agreement.is_some());
    choices.min_by_key(|output| (output.accuracy.is_none(), output.kind))
}
