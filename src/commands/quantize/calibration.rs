//! The stage that learns a float model's values, from samples or from saved statistics.
//!
//! It depends only on its arguments, so it can run again on a model that was rewritten.

use super::coverage::{Coverage, Doubt};
use super::job::Job;
use super::samples::{Samples, Split};
use crate::commands::calibrate::{SavedStatistics, load};
use crate::model::ir::Model;
use crate::model::schema::TensorType;
use crate::quantizer::calibrate::{Calibrator, Request, Statistics};
use crate::quantizer::methods::refit::{RefitData, Scope};
use crate::quantizer::plan::{
    CalibratedModel, Forms, KnownRanges, Mode, Planner, Policy, Promotions, has_integers,
};
use crate::quantizer::request::{Io, RangeMethod};
use crate::runtime::ops::LayerView;
use crate::support::error::Result;
use crate::support::sampling::spread_over;

pub struct Calibrated {
    pub calibrated: CalibratedModel,
    pub refit_data: RefitData,
    pub coverage: Coverage,
}

pub fn calibrate(
    job: &Job,
    model: Model,
    policy: &Policy,
    samples: &Samples,
) -> Result<Calibrated> {
    let tuning = &policy.tuning;
    let mut refit_data = RefitData::default();
    let mut is_sketch = false;
    let mut statistics;
    let coverage;
    if let Some(scarcest) = samples.splits.iter().min_by_key(|split| split.distinct) {
        let forms = Planner::new(&model, policy, KnownRanges::Assumed).forms(&Promotions::new());
        is_sketch = !needs_ranges(&forms, policy);
        (statistics, refit_data) = run_samples(job, &model, &forms, samples, is_sketch)?;
        coverage =
            Coverage::new(scarcest.feed.len(), scarcest.distinct, &model, &statistics, tuning);
    } else {
        let saved: SavedStatistics = load(&job.settings.statistics, &model, job.file.bytes())?;
        statistics = saved.statistics;
        coverage = Coverage::new(saved.samples, saved.distinct, &model, &statistics, tuning);
    }
    let rule = coverage.range_rule(job.settings.range_method, tuning);
    let distrusts_ranges =
        coverage.doubt.is_some() && policy.mode == Mode::Mixed && rule.method.is_none();
    if (is_sketch || distrusts_ranges) && matches!(coverage.doubt, Some(Doubt::Unit(_))) {
        // Means in another unit would correct the biases by far too much.
        statistics.clear();
    }
    let mut calibrated = CalibratedModel::new(model, statistics, rule, policy);
    if is_sketch {
        calibrated = calibrated.needing_no_ranges();
    } else if distrusts_ranges {
        calibrated = calibrated.distrusting_ranges(policy);
    }
    Ok(Calibrated { calibrated, refit_data, coverage })
}

fn needs_ranges(forms: &Forms, policy: &Policy) -> bool {
    policy.io != Io::both(TensorType::FLOAT32) || has_integers(forms)
}

/// A sketch covers only the inputs of layers, on a few samples.
fn run_samples(
    job: &Job,
    model: &Model,
    forms: &Forms,
    samples: &Samples,
    is_sketch: bool,
) -> Result<(Statistics, RefitData)> {
    let Job { settings, progress, .. } = *job;
    let mut scopes = Vec::new();
    if settings.methods.refit.is_ok() {
        let scope = |split: &Split| {
            Scope::new(model, forms, &split.feed, &split.representatives, &settings.tuning)
        };
        scopes.extend(samples.splits.iter().map(scope));
    }
    let in_scope = scopes.iter().flat_map(|scope| scope.layers.clone());
    let request = Request {
        values: is_sketch
            .then(|| LayerView::all(model).map(|((id, _), view)| (id, view.input)).collect()),
        histograms: matches!(
            settings.range_method,
            Some(RangeMethod::Percentile(_) | RangeMethod::Entropy)
        ),
        layers: in_scope.filter(|(key, _)| forms[key].form.compute.is_integer()).collect(),
    };
    let indices = |split: &Split| {
        if is_sketch {
            spread_over(&split.representatives, settings.tuning.sketch_samples)
        } else {
            split.calibration.clone()
        }
    };
    let indices = Vec::from_iter(samples.splits.iter().map(indices));
    progress.begin("Calibrating", indices.iter().map(Vec::len).sum());
    let mut calibrator = Calibrator::new(model, request);
    for (at, split) in samples.splits.iter().enumerate() {
        let traced = scopes.get(at).map_or(&[][..], |scope| &scope.samples);
        calibrator.run(&split.feed, &indices[at], traced, progress)?;
    }
    Ok((calibrator.statistics, RefitData { scopes, traces: calibrator.traces }))
}
