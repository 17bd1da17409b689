//! What the main job tells its user.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::Serialize;

use crate::commands::options::{Activations, Options};
use crate::commands::report::FloatOperator;
use crate::quantizer::plan::Reason;
use crate::quantizer::rewrite::Role;
use crate::quantizer::search::{
    CENTRED_FLOOR_DB, CalibratedModel, Candidate, Evaluation, FLOOR_DB, Goal,
};
use crate::runtime::ops::{Compute, Form, Granularity, LayerView, WeightType};
use crate::runtime::target::Backends;
use crate::support::error::{Printable, Result};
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
    /// Each output, or the scores that it is chosen from.
    pub outputs: Vec<OutputError>,
    /// The points of accuracy lost, if the samples have labels.
    pub accuracy_drop: Option<f64>,
}

/// The samples behind a measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    /// Samples that calibration did not see.
    HeldBack,
    /// The calibration samples, as there were too few to spare any.
    Calibration,
    /// Noise, which gives only an estimate.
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
    /// What that ratio is at least, with 90% confidence.
    pub lower_bound_db: f64,
    /// The ratio with the mean over the samples removed from the signal.
    pub centered_sqnr_db: Option<f64>,
}

impl Summary {
    pub(super) fn new(original_bytes: usize) -> Self {
        Self { original_bytes: original_bytes.into(), ..Self::default() }
    }

    /// `floor` is the goal that the model should have reached unasked.
    pub(super) fn describe(
        &mut self,
        calibrated: &CalibratedModel,
        candidate: &Candidate,
        basis: Basis,
        floor: Option<Goal>,
        options: &Options,
    ) -> Result<()> {
        self.bytes = candidate.file.len().into();
        for (&(id, at), choice) in &candidate.draft.forms {
            let graph = &calibrated.model[id];
            let node = &calibrated.model[id][at];
            *self.forms.entry(form_name(choice.form)).or_default() += 1;
            if let Some(reason) =
                choice.reason.as_ref().filter(|_| !choice.form.compute.is_integer())
            {
                let name = graph.name_of(node).to_owned();
                let operator = node.kind();
                self.float_operators.push(FloatOperator {
                    name,
                    operator,
                    reason: reason.to_string(),
                });
            }
            let input = LayerView::of(graph, node)
                .map(|view| view.input)
                .filter(|_| choice.form.compute.is_integer());
            let is_zero = |input: &_| {
                calibrated
                    .statistics
                    .get(&(id, *input))
                    .is_some_and(|profile| profile.range().width() == 0.0)
            };
            self.warnings.extend(input.filter(is_zero).map(|input| {
                format!(
                    "`{}` was zero in every sample, so its range is a guess; set it with --range",
                    shortened(&graph[input].name)
                )
            }));
        }
        self.warnings.dedup();
        let has = |wanted: fn(&crate::quantizer::plan::Choice) -> bool| {
            candidate.draft.forms.values().any(wanted)
        };
        let has_blocks =
            has(|choice| matches!(choice.form.weights, Some((_, Granularity::Block(_)))));
        if has_blocks {
            self.notices.push("blockwise layers run on XNNPACK and LiteRT's builtin kernels; its reference kernels compute them wrongly".to_owned());
        }
        if has(|choice| choice.reason == Some(Reason::NotReached)) {
            self.notices.push(
                "no sample reached some operators, so their activations stay float".to_owned(),
            );
        }
        let needed = options.target.profile().kernels
            - if has_blocks { Backends::REFERENCE } else { Backends::NONE };
        let breaches = crate::commands::inspect::breaches(&crate::tflite::import(&candidate.file)?);
        self.warnings.extend(breaches.iter().filter(|breach| breach.hurts.intersects(needed)).map(
            |breach| {
                format!("{} `{}`: {}", breach.operator, shortened(&breach.name), breach.reason)
            },
        ));
        if let Some(evaluation) = &candidate.evaluation {
            self.warnings
                .extend(floor.and_then(|floor| under_floor(evaluation, floor, basis, options)));
            self.measurement = Some(Measurement::new(evaluation, basis));
        }
        Ok(())
    }

    /// Adds another model of the same bundle.
    pub(super) fn absorb(&mut self, other: Self) {
        other
            .forms
            .into_iter()
            .for_each(|(form, count)| *self.forms.entry(form).or_default() += count);
        self.float_operators.extend(other.float_operators);
        self.notices.extend(
            other
                .notices
                .into_iter()
                .filter(|notice| !self.notices.contains(notice))
                .collect::<Vec<_>>(),
        );
        self.warnings.extend(other.warnings);
        match (&mut self.measurement, other.measurement) {
            (Some(ours), Some(theirs)) if ours.basis == theirs.basis => {
                ours.outputs.extend(theirs.outputs)
            }
            (ours, Some(theirs))
                if ours.as_ref().is_none_or(|ours| ours.basis == Basis::Synthetic) =>
            {
                *ours = Some(theirs)
            }
            _ => {}
        }
    }
}

fn form_name(form: Form) -> String {
    let compute = match form.compute {
        Compute::Int8 => "int8",
        Compute::Int16 => "int16",
        Compute::Dynamic => "dynamic range",
        Compute::Float => "float",
    };
    match form.weights {
        None => compute.to_owned(),
        Some((WeightType::Fp16, _)) => format!("{compute} with fp16 weights"),
        Some((dtype, Granularity::Block(size))) => {
            format!("{compute} with int{} weights in blocks of {size}", dtype.bits())
        }
        Some((dtype, _)) => format!("{compute} with int{} weights", dtype.bits()),
    }
}

fn under_floor(
    evaluation: &Evaluation,
    floor: Goal,
    basis: Basis,
    options: &Options,
) -> Option<String> {
    let score = floor.worst(evaluation).filter(|_| floor.shortfall(evaluation) > 0.0)?;
    let name = shortened(&score.probe.name);
    let sqnr = score.sqnr_db.value;
    let bound = score.sqnr_db.value - score.sqnr_db.margin;
    let finding = match score.mean_db.filter(|_| bound >= FLOOR_DB) {
        Some(mean) => format!(
            "`{name}` reaches only {:.1} dB without its mean over the samples, where {CENTRED_FLOOR_DB} is safe",
            sqnr - mean
        ),
        None => format!(
            "`{name}` reaches only {sqnr:.1} dB ({bound:.1} at the lower bound), where {FLOOR_DB} is safe"
        ),
    };
    let remedy = match options.activations {
        _ if basis == Basis::Synthetic => {
            "this is an estimate on noise, so give --calibration samples"
        }
        _ if options.fast => "run without --fast",
        _ if options.recipe.is_some() => {
            "run without the recipe, or give the worst layers more bits in it"
        }
        Activations::Int8 => "try --activations auto or int16",
        _ if options.is_integer_only() => "try --min-sqnr 20, which mixes in int16",
        _ => "`quantize check --layers` finds the cause",
    };
    Some(format!("{finding}; {remedy}"))
}

impl Measurement {
    fn new(evaluation: &Evaluation, basis: Basis) -> Self {
        let outputs =
            evaluation.scores.iter().filter(|score| score.probe.role != Role::Logits).map(
                |score| OutputError {
                    name: score.probe.name.clone(),
                    sqnr_db: score.sqnr_db.value,
                    lower_bound_db: score.sqnr_db.value - score.sqnr_db.margin,
                    centered_sqnr_db: score.mean_db.map(|mean| score.sqnr_db.value - mean),
                },
            );
        Self {
            basis,
            samples: evaluation.samples,
            outputs: outputs.collect(),
            accuracy_drop: evaluation.accuracy_drop.map(|drop| drop.value),
        }
    }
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
        let Some(Measurement { basis, samples, outputs, accuracy_drop }) = &self.measurement else {
            return writeln!(
                f,
                "Error      not measured, as there were no samples to run; use `quantize check`"
            );
        };
        let heading = match basis {
            Basis::HeldBack => format!("measured on {samples} held-back samples"),
            Basis::Calibration => {
                format!(
                    "measured on {samples} calibration samples, as there were too few to hold any back"
                )
            }
            Basis::Synthetic => format!("an estimate from {samples} synthetic probes"),
        };
        let outputs = outputs
            .iter()
            .map(|output| format!("{:.1} dB SQNR  {}", output.sqnr_db, shortened(&output.name)));
        let drop = accuracy_drop.map(|drop| format!("{:+.1} points of accuracy", 0.0 - drop));
        section(f, "Error", [heading].into_iter().chain(outputs).chain(drop))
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
