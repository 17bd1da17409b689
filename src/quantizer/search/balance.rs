//! Settles which float model is quantized, and by which rule its ranges are set.
//!
//! The first choice has every method that applies. Plainer ones replace it only if they measure
//! clearly better, so the result is never much worse than the extremes alone would give.

use super::Found;
use super::candidate::{Candidate, CandidateBuilder};
use crate::model::tensor::Store;
use crate::quantizer::methods::{MethodReport, MethodStatus, Methods, equalize, smooth};
use crate::quantizer::plan::{CalibratedModel, Forms, Policy, Promotions, RangeRule};
use crate::runtime::ops::{Compute, LayerKind, LayerView};
use crate::support::error::Result;

const NO_SAMPLES: &str = "there are no samples";

/// The model to go on with, and its plan rounded to nearest.
pub fn balance(
    builder: &CandidateBuilder,
    plain: CalibratedModel,
    methods: &Methods,
) -> Result<Found> {
    let policy = builder.policy;
    let compares = methods.compares && builder.evaluator.is_some();
    let forms = plain.planner(policy).forms(&Promotions::new());
    let mut clipping = clipping(&plain, &forms, methods);
    let (rebalanced, mut rebalancing) = rebalanced(&plain, &forms, policy, methods, compares)?;

    let first = rebalanced.as_ref().unwrap_or(&plain);
    let mut best = Choice {
        calibrated: first.clone(),
        candidate: builder.build_rounded(first, &Promotions::new())?,
    };
    let mut is_rebalanced = true;
    if compares && rebalanced.is_some() && best.yields_to(plain.clone(), builder)? {
        is_rebalanced = false;
    }
    if compares && plain.rule.is_in_doubt && clipping.status == MethodStatus::Applied {
        // Held-back samples that leave the others' ranges show up as a gain from more room.
        if best.yields_to(best.calibrated.with_rule(plain.rule.wary(&policy.tuning)), builder)? {
            clipping = MethodReport::measured_worse(
                "clipping",
                "held-back samples left the ranges, which were widened",
            );
        }
        if best.yields_to(plain.with_rule(RangeRule::EXTREMES), builder)? {
            clipping = MethodReport::measured_worse("clipping", "the extremes did better");
            is_rebalanced = false;
        }
    }
    for report in rebalancing.iter_mut().filter(|report| report.status == MethodStatus::Applied) {
        if !is_rebalanced {
            *report = MethodReport::measured_worse(report.name, "the plain model did better");
        }
    }
    let mut reports = vec![clipping, bias_correction(&plain)];
    reports.extend(rebalancing);
    Ok(Found { calibrated: best.calibrated, candidate: best.candidate, methods: reports })
}

struct Choice {
    calibrated: CalibratedModel,
    candidate: Candidate,
}

impl Choice {
    /// Takes `other` if it measures clearly better, and says whether it did.
    fn yields_to(&mut self, other: CalibratedModel, builder: &CandidateBuilder) -> Result<bool> {
        let candidate = builder.build_rounded(&other, &Promotions::new())?;
        let is_better =
            candidate.loss() * builder.policy.tuning.benefit_of_doubt < self.candidate.loss();
        if is_better {
            *self = Self { calibrated: other, candidate };
        }
        Ok(is_better)
    }
}

fn clipping(plain: &CalibratedModel, forms: &Forms, methods: &Methods) -> MethodReport {
    let count = forms.values().filter(|choice| choice.form.compute == Compute::Int8).count();
    match methods.clipping {
        Err(why) => MethodReport::skipped("clipping", why),
        Ok(()) if count == 0 => MethodReport::skipped("clipping", "no activation is int8"),
        Ok(()) if !plain.has_samples() => MethodReport::skipped("clipping", NO_SAMPLES),
        Ok(()) => MethodReport::applied("clipping", format!("the ranges of {count} operators")),
    }
}

fn bias_correction(plain: &CalibratedModel) -> MethodReport {
    if plain.has_samples() {
        MethodReport::applied("bias correction", "each layer with integer weights and a bias")
    } else {
        MethodReport::skipped("bias correction", NO_SAMPLES)
    }
}

/// The model with its channels equalized and smoothed, if either changes it, and their reports.
fn rebalanced(
    plain: &CalibratedModel,
    forms: &Forms,
    policy: &Policy,
    methods: &Methods,
    compares: bool,
) -> Result<(Option<CalibratedModel>, [MethodReport; 2])> {
    if !plain.has_samples() {
        return Ok((
            None,
            ["equalization", "smoothing"].map(|name| MethodReport::skipped(name, NO_SAMPLES)),
        ));
    }
    let layers = |wanted: fn(Compute) -> bool| {
        let layers =
            LayerView::all(&plain.model).filter(|(key, _)| wanted(forms[key].form.compute));
        Vec::from_iter(layers.map(|(_, view)| view.kind()))
    };
    let mut model = plain.model.clone();
    let mut statistics = plain.statistics.clone();

    let integer = layers(Compute::is_integer);
    let equalized = match methods.equalization {
        Err(why) => Err(why),
        Ok(()) if integer.is_empty() => Err("no layer has integer activations"),
        Ok(()) if !compares && !integer.contains(&LayerKind::Depthwise) => {
            Err("unmeasured, it is kept to models with depthwise layers")
        }
        Ok(()) => Ok(equalize(&mut model, &mut statistics, plain, forms, policy, compares)?),
    };
    let dynamic = layers(|compute| compute == Compute::Dynamic);
    let smoothed = match methods.smoothing {
        Err(why) => Err(why),
        Ok(()) if dynamic.is_empty() => Err("no layer is dynamic"),
        Ok(()) => {
            Ok(smooth(&mut model, &mut statistics, forms, &policy.tuning, &Store::default())?)
        }
    };
    let report = |name, changed: Result<usize, &str>, all: usize| match changed {
        Err(why) => MethodReport::skipped(name, why),
        Ok(0) => MethodReport::skipped(name, "it finds no layer that would gain"),
        Ok(count) => MethodReport::applied(name, format!("{count} of {all} layers")),
    };
    let reports = [
        report("equalization", equalized, integer.len()),
        report("smoothing", smoothed, dynamic.len()),
    ];
    let is_changed = reports.iter().any(|report| report.status == MethodStatus::Applied);
    Ok((is_changed.then(|| plain.rewritten(model, statistics)), reports))
}
