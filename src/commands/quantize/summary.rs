//! What the main job tells its user.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::Serialize;

use crate::commands::report::FloatOperator;
use crate::data::feed::{Feed, qualified_name};
use crate::measure::{Estimate, Evaluation, NO_BOUND_DB, Role, Unmeasured};
use crate::model::ir::Model;
use crate::quantizer::methods::MethodReport;
use crate::quantizer::plan::{Reason, has_blocks};
use crate::quantizer::search::Candidate;
use crate::runtime::ops::{Compute, Form, Granularity};
use crate::support::error::Printable;
use crate::support::size::ByteSize;
use crate::support::table::shortened;

/// The size, forms and measured error of a quantized model.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// The size of the original file.
    pub original_bytes: ByteSize,
    /// The size of the new one.
    pub bytes: ByteSize,
    /// How many operators have each form, such as "int8 with int4 weights".
    pub forms: BTreeMap<String, usize>,
    /// Every operator whose activations stay float, with the reason.
    pub float_operators: Vec<FloatOperator>,
    /// The error of the exported bytes. None if there was nothing to measure on.
    pub measurement: Option<Measurement>,
    /// Each method, with whether it was applied.
    pub methods: Vec<MethodReport>,
    /// What is worth knowing.
    pub notices: Vec<String>,
    /// What casts doubt on the result.
    pub warnings: Vec<String>,
}

/// The error of a quantized model against the float one.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Measurement {
    /// What was run.
    pub basis: Basis,
    /// How many samples.
    pub samples: usize,
    /// Each output or the scores that it is chosen from, and each part of one that a larger could
    /// hide. Empty unless the samples were held back, as no others support a figure.
    pub outputs: Vec<OutputError>,
    /// The outputs that have no figure.
    pub unmeasured: Vec<Unmeasured>,
    /// The points of accuracy lost, if the samples have labels that fit the original.
    pub accuracy_drop: Option<f64>,
    /// What that loss is at most, 9 times in 10.
    pub accuracy_drop_bound: Option<f64>,
}

/// The samples behind a measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    /// Samples that calibration did not see.
    HeldBack,
    /// Samples that are too few, too alike or wrongly scaled. They only steer the search.
    Calibration,
    /// Made-up inputs, which only steer the search.
    Synthetic,
}

/// The error of one output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputError {
    /// Its name.
    pub name: String,
    /// The ratio of its signal to its error.
    pub sqnr_db: f64,
    /// What that ratio is at least on other such samples, 9 times in 10. -99 if too few can tell.
    pub lower_bound_db: f64,
    /// The ratio with the mean over the samples removed from the signal.
    pub centered_sqnr_db: Option<f64>,
}

impl Summary {
    /// The sizes and the forms of `candidate`, which was made from `model`.
    pub(super) fn of_forms(original_bytes: usize, model: &Model, candidate: &Candidate) -> Self {
        let mut summary = Self {
            original_bytes: original_bytes.into(),
            bytes: candidate.file.len().into(),
            ..Self::default()
        };
        let forms = &candidate.draft.forms;
        for (&(id, at), choice) in forms {
            *summary.forms.entry(form_name(choice.form)).or_default() += 1;
            if let Some(reason) = &choice.reason
                && !choice.form.compute.is_integer()
            {
                let node = &model[id][at];
                summary.float_operators.push(FloatOperator {
                    name: model[id].name_of(node).to_owned(),
                    operator: node.kind(),
                    reason: reason.to_string(),
                });
            }
        }
        if has_blocks(forms) {
            summary.notices.push("blockwise layers run on XNNPACK and LiteRT's builtin kernels; its reference kernels compute them wrongly".to_owned());
        }
        if forms.values().any(|choice| choice.reason == Some(Reason::NotReached)) {
            summary.notices.push(
                "no sample reached some operators, so their activations stay float".to_owned(),
            );
        }
        summary
    }

    /// Adds another model of the same bundle.
    pub(super) fn absorb(&mut self, mut other: Self) {
        for (form, count) in other.forms {
            *self.forms.entry(form).or_default() += count;
        }
        self.float_operators.extend(other.float_operators);
        self.methods.extend(other.methods);
        other.notices.retain(|notice| !self.notices.contains(notice));
        self.notices.extend(other.notices);
        self.warnings.extend(other.warnings);
        match (&mut self.measurement, other.measurement) {
            (Some(ours), Some(mut theirs)) => {
                if theirs.basis == Basis::HeldBack && ours.basis != Basis::HeldBack {
                    std::mem::swap(ours, &mut theirs);
                }
                ours.outputs.extend(theirs.outputs);
                ours.unmeasured.extend(theirs.unmeasured);
            }
            (ours @ None, theirs) => *ours = theirs,
            (Some(_), None) => {}
        }
    }
}

fn form_name(form: Form) -> String {
    let compute = match form.compute {
        Compute::Dynamic => "dynamic range".to_owned(),
        other => other.to_string(),
    };
    match form.weights {
        None => compute,
        Some((dtype, Granularity::Block(size))) => {
            format!("{compute} with {dtype} weights in blocks of {size}")
        }
        Some((dtype, _)) => format!("{compute} with {dtype} weights"),
    }
}

impl Measurement {
    /// `strays` is the evaluation on the samples that set no range, if there are any.
    pub(super) fn new(
        original: &Model,
        feeds: &[Feed],
        basis: Basis,
        evaluation: &Evaluation,
        strays: Option<Evaluation>,
    ) -> Self {
        let mut measurement = Self {
            basis,
            samples: evaluation.samples,
            outputs: Vec::new(),
            unmeasured: Vec::new(),
            accuracy_drop: None,
            accuracy_drop_bound: None,
        };
        if basis != Basis::HeldBack {
            measurement.unmeasured = unsampled_outputs(original, &[]);
            measurement
                .unmeasured
                .iter_mut()
                .for_each(|output| output.reason = basis.describe(evaluation.samples));
            return measurement;
        }
        let is_stated = |estimate: &&Estimate| estimate.figure.role != Role::Upstream;
        measurement
            .outputs
            .extend(evaluation.estimates.iter().filter(is_stated).map(OutputError::new));
        for estimate in strays.iter().flat_map(|strays| &strays.estimates).filter(is_stated) {
            let name = format!("{}, on the samples that set no range", estimate.figure.name);
            measurement.outputs.push(OutputError { name, ..OutputError::new(estimate) });
        }
        let chosen = |name: &String| Unmeasured {
            name: name.clone(),
            reason: "it follows from a choice, whose scores are measured in its place".to_owned(),
        };
        measurement.unmeasured.extend(evaluation.chosen.iter().map(chosen));
        measurement.unmeasured.extend_from_slice(&evaluation.unmeasured);
        measurement.unmeasured.extend(unsampled_outputs(original, feeds));
        if let Ok(drop) = evaluation.accuracy_drop() {
            measurement.accuracy_drop = Some(drop.measured);
            measurement.accuracy_drop_bound = Some(drop.bound);
        }
        measurement
    }

    fn lines(&self) -> Vec<String> {
        let heading = self.basis.describe(self.samples);
        if self.basis != Basis::HeldBack {
            return vec![format!("not measured: {heading}")];
        }
        let mut lines = vec![heading];
        for OutputError { name, sqnr_db, lower_bound_db, .. } in &self.outputs {
            let bound = if *lower_bound_db > NO_BOUND_DB {
                format!("at least {lower_bound_db:.1}")
            } else {
                "no bound".to_owned()
            };
            lines.push(format!("{sqnr_db:.1} dB SQNR, {bound}  {}", shortened(name)));
        }
        if let (Some(drop), Some(bound)) = (self.accuracy_drop, self.accuracy_drop_bound) {
            lines.push(format!("{:+.1} points of accuracy, at worst -{bound:.1}", 0.0 - drop));
        }
        for Unmeasured { name, reason } in &self.unmeasured {
            lines.push(format!("no figure for {}: {reason}", shortened(name)));
        }
        lines
    }
}

impl Basis {
    fn describe(self, samples: usize) -> String {
        match self {
            Self::HeldBack => {
                format!("measured on {samples} held-back samples; each bound holds 9 times in 10")
            }
            Self::Calibration => {
                "these samples cannot show it; use `quantize check` on others".to_owned()
            }
            Self::Synthetic => {
                "synthetic probes cannot show it; use `quantize check` on real inputs".to_owned()
            }
        }
    }
}

impl OutputError {
    fn new(estimate: &Estimate) -> Self {
        Self {
            name: estimate.figure.name.clone(),
            sqnr_db: estimate.figure.sqnr_db,
            lower_bound_db: estimate.bound_db.unwrap_or(NO_BOUND_DB),
            centered_sqnr_db: estimate.figure.centred_db(),
        }
    }
}

/// The outputs of the signatures that none of `feeds` is for.
pub(super) fn unsampled_outputs(model: &Model, feeds: &[Feed]) -> Vec<Unmeasured> {
    let mut outputs = Vec::new();
    for entry in
        model.entries().iter().filter(|entry| feeds.iter().all(|feed| feed.entry.key != entry.key))
    {
        outputs.extend(entry.outputs.iter().map(|port| Unmeasured {
            name: qualified_name(model, entry, port),
            reason: "its signature has no samples".to_owned(),
        }));
    }
    outputs
}

impl Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let share = 100.0 * self.bytes.0 as f64 / self.original_bytes.0.max(1) as f64;
        writeln!(f, "Size       {} -> {} ({share:.0}%)", self.original_bytes, self.bytes)?;
        let mut forms = Vec::from_iter(&self.forms);
        forms.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        section(f, "Operators", forms.iter().map(|(form, count)| format!("{count} {form}")))?;
        let mut reasons = BTreeMap::<&str, BTreeMap<&str, usize>>::new();
        for FloatOperator { operator, reason, .. } in &self.float_operators {
            *reasons.entry(reason).or_default().entry(operator).or_default() += 1;
        }
        section(
            f,
            "In float",
            reasons.into_iter().map(|(reason, kinds)| {
                format!(
                    "{}: {reason}",
                    Vec::from_iter(kinds.iter().map(|(kind, count)| format!("{count} {kind}")))
                        .join(", ")
                )
            }),
        )?;
        let lines = match &self.measurement {
            Some(measurement) => measurement.lines(),
            None => vec![
                "not measured, as there were no samples to run; use `quantize check`".to_owned(),
            ],
        };
        section(f, "Error", lines.into_iter())
    }
}

fn section(
    f: &mut fmt::Formatter<'_>,
    heading: &str,
    lines: impl Iterator<Item = String>,
) -> fmt::Result {
    let headings = [heading].into_iter().chain(std::iter::repeat(""));
    headings
        .zip(lines)
        .try_for_each(|(heading, line)| writeln!(f, "{heading:<11}{}", Printable(&line)))
}
