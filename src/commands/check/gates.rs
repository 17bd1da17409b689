//! Thresholds, and the figures that each applies to.

use serde::{Deserialize, Serialize};

use super::scores::Gate;
use crate::measure::{Accuracy, Figure, OutputKind, Scorer, fitting_labels};
use crate::support::error::{Result, ensure, invalid};
use crate::support::size::ByteSize;

/// What a candidate must meet.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[cfg_attr(feature = "cli", command(next_help_heading = "Gates (exit status 1 if missed)"))]
#[serde(default, deny_unknown_fields)]
pub struct Gates {
    /// Least SQNR of every output, and of each part that a larger one could hide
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

    /// `signatures` holds the compared values of each, and `moved` the borders that changed places.
    pub(super) fn judge(
        &self,
        signatures: &[Vec<Scorer>],
        moved: &[String],
        size: ByteSize,
    ) -> Result<Vec<Gate>> {
        let scorers = Vec::from_iter(signatures.iter().flatten());
        let mut gates = Vec::new();
        if let Some(limit) = self.min_sqnr {
            let figures = measurable(&scorers).into_iter().flat_map(Scorer::figures);
            gates.extend(figures.flat_map(|figure| sqnr_gates(&figure, limit)));
        }
        if let Some(limit) = self.min_agreement {
            let choosers = Vec::from_iter(signatures.iter().flat_map(|scorers| choosers(scorers)));
            ensure!(
                !choosers.is_empty(),
                "--min-agreement does not apply: no output makes a choice"
            );
            for (name, agreement) in choosers {
                gates.push(Gate::at_least("min-agreement", name, agreement, limit, "%"));
            }
        }
        if let Some(limit) = self.max_drop {
            let labelled = labelled(&scorers)
                .map_err(|misfit| invalid!("--max-drop does not apply: {misfit}"))?;
            for (name, Accuracy { reference, candidate }) in labelled {
                gates.push(Gate::at_most("max-drop", name, reference - candidate, limit, "points"));
            }
        }
        // Callers that go by index would get other values than were measured.
        if !gates.is_empty()
            && let Some(name) = moved.first()
        {
            gates.push(Gate::at_most(Gate::SAME_ORDER, name, moved.len() as f64, 0.0, "borders"));
        }
        if let Some(ByteSize(limit)) = self.max_size {
            gates.push(Gate::at_most("max-size", "the file", size.0 as f64, limit as f64, "bytes"));
        }
        Ok(gates)
    }
}

impl Gate {
    /// The gate that comes with any on accuracy.
    pub(super) const SAME_ORDER: &str = "same-order";

    fn at_least(
        name: &'static str,
        subject: &str,
        value: f64,
        limit: f64,
        unit: &'static str,
    ) -> Self {
        Self {
            name,
            subject: subject.to_owned(),
            value,
            limit,
            unit,
            passed: value >= limit - SLACK,
        }
    }

    fn at_most(
        name: &'static str,
        subject: &str,
        value: f64,
        limit: f64,
        unit: &'static str,
    ) -> Self {
        Self { passed: value <= limit + SLACK, ..Self::at_least(name, subject, value, limit, unit) }
    }
}

/// The centred figure is listed only where it asks for more than the plain one.
fn sqnr_gates(figure: &Figure, limit: f64) -> Vec<Gate> {
    let mut gates = vec![Gate::at_least("min-sqnr", &figure.name, figure.sqnr_db, limit, "dB")];
    if figure.needed_db(limit) > limit
        && let Some(centred) = figure.centred_db()
    {
        let subject = format!("{}, without its mean", figure.name);
        gates.push(Gate::at_least(
            "min-sqnr",
            &subject,
            centred,
            Figure::least_centred_db(limit),
            "dB",
        ));
    }
    gates
}

/// The values whose SQNR means something: that of indices does only for want of other outputs.
pub fn measurable<'a>(scorers: &[&'a Scorer<'a>]) -> Vec<&'a Scorer<'a>> {
    let is_real_output =
        |scorer: &&Scorer| scorer.compared.port.is_some() && !scorer.compared.is_integer;
    let any_real = scorers.iter().any(is_real_output);
    scorers.iter().copied().filter(|scorer| !scorer.compared.is_integer || !any_real).collect()
}

/// The name and agreement of each output of a signature that makes choices. A language model's other
/// outputs are its state.
fn choosers<'a>(scorers: &'a [Scorer]) -> Vec<(&'a str, f64)> {
    let predicts_tokens = |scorer: &Scorer| scorer.total().kind == Some(OutputKind::Tokens);
    let is_language_model = scorers.iter().any(predicts_tokens);
    let outputs = scorers.iter().filter(|scorer| scorer.compared.port.is_some());
    let outputs = outputs.filter(|scorer| !is_language_model || predicts_tokens(scorer));
    outputs.filter_map(|scorer| Some((&*scorer.compared.name, scorer.score().agreement?))).collect()
}

/// The name and accuracy of each output that the labels fit, or else why they fit none.
pub fn labelled<'a>(scorers: &[&'a Scorer]) -> Result<Vec<(&'a str, Accuracy)>, String> {
    let outputs = scorers.iter().filter(|scorer| scorer.compared.port.is_some());
    let fitting = fitting_labels(outputs.map(|scorer| (&*scorer.compared.name, scorer.labels())))?;
    Ok(fitting.into_iter().filter_map(|(name, labels)| Some((name, labels.accuracy()?))).collect())
}
