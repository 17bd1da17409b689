//! The checks between the stages. Each refuses a job that could not end in what was asked for.

use std::collections::{BTreeMap, HashSet};

use super::coverage::{Coverage, Doubt};
use super::samples::Samples;
use super::settings::Settings;
use super::summary::unsampled_outputs;
use crate::commands::inspect::{Breach, breaches};
use crate::data::feed::Feed;
use crate::measure::{Evaluator, Unmeasured, samples_to_show_drop};
use crate::model::ir::Model;
use crate::quantizer::plan::{
    CalibratedModel, Forms, Policy, Promotions, Reason, has_blocks, has_integers,
};
use crate::quantizer::search::{Budget, Candidate, Demand};
use crate::runtime::ops::{self, Effect};
use crate::runtime::target::{Backends, TargetProfile};
use crate::support::error::{Error, ErrorKind, Result, ensure, invalid, unsupported};
use crate::support::size::ByteSize;
use crate::support::table::shortened;

/// The custom operators that NPU compilers leave in place of a whole network.
const COMPILED: [&str; 3] = ["DISPATCH_OP", "edgetpu-custom-op", "ethos-u"];
/// The violations that a refusal names.
const MOST_NAMED: usize = 5;

pub fn check_data(settings: &Settings, feeds: &[Feed]) -> Result<()> {
    ensure!(
        feeds.is_empty() || settings.statistics.is_empty(),
        "give either --calibration or --statistics, not both"
    );
    let Some(budget) = settings.budget() else { return Ok(()) };
    ensure!(
        !feeds.is_empty(),
        "--min-sqnr and --max-drop need --calibration samples to measure on"
    );
    ensure!(
        budget.max_drop.is_none() || feeds.iter().any(|feed| feed.label(0).is_some()),
        "--max-drop needs the samples' classes: give --labels, or sort images into class folders"
    );
    Ok(())
}

/// Refuses a model whose weights are out of reach.
pub fn check_original(model: &Model) -> Result<()> {
    let mut kinds = model
        .graphs
        .iter()
        .flat_map(|graph| graph.nodes())
        .filter_map(|(_, node)| node.custom_code.as_deref());
    if let Some(kind) = kinds.find(|kind| COMPILED.contains(kind)) {
        return Err(unsupported!(
            "it was compiled for an NPU, as its `{kind}` shows; quantize the model that it was compiled from, and compile that"
        ));
    }
    let mut values = model.graphs.iter().flat_map(|graph| graph.values());
    if values
        .any(|(_, value)| value.rarities.as_ref().is_some_and(|rare| rare.external_buffer != 0))
    {
        let file = model.external_buffer_groups.first().and_then(|group| group.name.as_deref());
        return Err(unsupported!(
            "its weights are in another file, `{}`; export the model with its weights inside",
            file.unwrap_or("?")
        ));
    }
    Ok(())
}

/// Refuses a budget that these samples are too few to show.
pub fn check_samples_for_budget(settings: &Settings, samples: &Samples) -> Result<()> {
    let Some(Budget { max_drop, .. }) = settings.budget() else { return Ok(()) };
    for split in &samples.splits {
        ensure!(
            !split.held_back.is_empty(),
            "a budget needs at least {} distinct samples to measure on, and there are {}",
            settings.tuning.least_samples,
            split.distinct
        );
        let lone =
            split.outliers.iter().find(|found| !found.loud.is_empty() && !found.are_raw_pixels);
        let measures_loud =
            split.held_back.iter().filter(|&&index| split.feed.is_loud(index)).count() > 1;
        if let Some(found) = lone
            && !measures_loud
        {
            return Err(missed(format_args!(
                "{}; so few cannot show that the budget holds on them, so add more or remove them",
                found.finding
            )));
        }
    }
    if let Some(points) = max_drop {
        let labelled = samples.splits.iter().filter(|split| split.feed.label(0).is_some());
        let held_back = labelled.map(|split| split.held_back.len()).min().unwrap_or(0);
        ensure!(points > 0.0, "no number of samples can show a drop of 0; give --max-drop above 0");
        let needed = samples_to_show_drop(points);
        ensure!(
            held_back >= needed,
            "only {held_back} labelled samples can be held back, which cannot show a drop of at most {points} points; give {} or more, or raise --max-drop",
            needed.saturating_mul(4) / 3 + 2
        );
    }
    Ok(())
}

/// Refuses a plan that lacks the ranges it needs.
pub fn check_calibrated(
    calibrated: &CalibratedModel,
    policy: &Policy,
    settings: &Settings,
    coverage: &Coverage,
) -> Result<()> {
    if let (Some(_), Some(Doubt::Unit(finding))) = (settings.budget(), &coverage.doubt) {
        return Err(invalid!("a budget cannot be measured on these samples: {finding}"));
    }
    check_plan(&calibrated.model, policy, &calibrated.planner(policy).forms(&Promotions::new()))
}

/// Refuses a budget on something that would not be measured.
pub fn check_budget_applies(
    settings: &Settings,
    original: &Model,
    evaluator: Option<&Evaluator>,
) -> Result<()> {
    let (Some(budget), Some(evaluator)) = (settings.budget(), evaluator) else { return Ok(()) };
    let own = evaluator.evaluate_reference();
    if budget.min_sqnr.is_some() {
        let feeds = Vec::from_iter(evaluator.sets.iter().map(|set| set.reference.feed.clone()));
        let unsampled = unsampled_outputs(original, &feeds);
        if let Some(Unmeasured { name, reason }) = own.unmeasured.iter().chain(&unsampled).next() {
            return Err(invalid!(
                "--min-sqnr cannot be held, as `{}` cannot be measured: {reason}",
                shortened(name)
            ));
        }
        ensure!(
            !own.estimates.is_empty(),
            "--min-sqnr does not apply: no output is a real number, or chosen from such"
        );
    }
    if budget.max_drop.is_some() {
        own.accuracy_drop().map_err(|misfit| invalid!("--max-drop does not apply: {misfit}"))?;
    }
    Ok(())
}

pub fn check_budget_met(settings: &Settings, found: &Candidate) -> Result<()> {
    if let (Some(budget), Some(evaluation)) = (settings.budget(), &found.evaluation) {
        let demand = Demand::Budget(budget);
        let mut findings = Vec::new();
        if let Some(worst) =
            demand.worst(evaluation).filter(|worst| demand.shortfall_of(worst) > 0.0)
        {
            let bound =
                worst.bound_db.map_or("with too few samples for a bound".to_owned(), |bound| {
                    format!("or {bound:.1} at the lower bound")
                });
            let centred = worst
                .figure
                .centred_db()
                .map_or(String::new(), |centred| format!(", and {centred:.1} without its mean"));
            findings.push(format!(
                "`{}` at {:.1} dB, {bound}{centred}",
                shortened(&worst.figure.name),
                worst.figure.sqnr_db
            ));
        }
        if let (Some(most), Ok(drop)) = (budget.max_drop, evaluation.accuracy_drop())
            && drop.bound > most
        {
            findings.push(format!(
                "a drop of {:.1} points, or {:.1} at the upper bound",
                drop.measured, drop.bound
            ));
        }
        if !findings.is_empty() {
            return Err(missed(format_args!(
                "the budget cannot be met: the best model has {}",
                findings.join("; and ")
            )));
        }
    }
    let size = ByteSize::from(found.file.len());
    match settings.max_size {
        Some(most) if size > most => Err(missed(format_args!(
            "the smallest model found takes {size} ({} bytes), more than {most}",
            size.0
        ))),
        _ => Ok(()),
    }
}

fn missed(finding: std::fmt::Arguments) -> Error {
    Error::new(ErrorKind::BudgetMissed, format_args!("{finding}; nothing was written"))
}

/// Refuses a file that the target fails on or miscomputes. Returns a warning for each such fault that
/// the original has too, where the target is what runs the original.
pub fn check_contract(
    original: &Model,
    written: &Model,
    forms: &Forms,
    target: &TargetProfile,
) -> Result<Vec<String>> {
    let mut needed = target.kernels | target.accelerator;
    if has_blocks(forms) {
        // The summary says so.
        needed.remove(Backends::REFERENCE);
    }
    let mut faults = breaches(written);
    faults.retain(|breach| breach.effect != Effect::FallsBack && breach.hurts.intersects(needed));
    let mut known = HashSet::new();
    if target.runs_originals && !faults.is_empty() {
        known.extend(
            breaches(original).into_iter().map(|breach| (breach.operator, breach.hurts & needed)),
        );
    }
    let (inherited, new): (Vec<_>, Vec<_>) = faults
        .into_iter()
        .partition(|breach| known.contains(&(breach.operator.clone(), breach.hurts & needed)));
    let describe = |breach: &Breach| {
        let backends = (breach.hurts & needed).names().join(", ");
        format!(
            "{} `{}` on {backends}: {}",
            breach.operator,
            shortened(&breach.name),
            breach.reason
        )
    };
    if new.is_empty() {
        return Ok(inherited
            .iter()
            .map(|breach| format!("{}, as in the original", describe(breach)))
            .collect());
    }
    let named = Vec::from_iter(new.iter().take(MOST_NAMED).map(describe)).join("; ");
    let more = if new.len() > MOST_NAMED {
        format!("; and {} more", new.len() - MOST_NAMED)
    } else {
        String::new()
    };
    Err(unsupported!(
        "{} would not run the result rightly, so nothing was written: {named}{more}",
        target.name
    ))
}

/// Refuses a plan that is not what the user asked for, naming each operator at fault.
pub fn check_plan(model: &Model, policy: &Policy, forms: &Forms) -> Result<()> {
    let is_integer_only = policy.mode.is_integer_only();
    let lacks_samples = forms.values().any(|choice| choice.reason == Some(Reason::NoSamples));
    let wants_integers = policy.mode.is_static()
        || policy.fixed.values().any(|choice| choice.form.compute.is_integer());
    ensure!(
        !(wants_integers && lacks_samples) || (has_integers(forms) && !is_integer_only),
        "integer activations need ranges: give --calibration samples or --statistics"
    );
    if !is_integer_only {
        return Ok(());
    }
    let mut faults = BTreeMap::<(String, Reason), Vec<String>>::new();
    for (id, graph) in model.graphs() {
        for (at, node) in graph.nodes() {
            let is_absent = ops::descriptor(node).is_some_and(|descriptor| {
                !(descriptor.float | descriptor.int8).intersects(policy.target.kernels)
            });
            let in_float = forms.get(&(id, at)).filter(|choice| !choice.form.compute.is_integer());
            let unasked = in_float
                .and_then(|choice| choice.reason.clone())
                .filter(|reason| *reason != Reason::KeptByUser);
            let reason = if is_absent { Some(Reason::Absent) } else { unasked };
            if let Some(reason) = reason {
                faults
                    .entry((node.kind(), reason))
                    .or_default()
                    .push(format!("`{}`", shortened(graph.name_of(node))));
            }
        }
    }
    let fault = |((kind, reason), names): ((String, Reason), Vec<String>)| {
        format!("{kind} {} ({reason})", names.join(", "))
    };
    match Vec::from_iter(faults.into_iter().map(fault)) {
        faults if faults.is_empty() => Ok(()),
        faults => Err(unsupported!(
            "these operators cannot run in integers on this target: {}",
            faults.join("; ")
        )),
    }
}
