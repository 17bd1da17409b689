//! What casts doubt on a finished model. Each warning names a remedy, which a test follows.

use std::collections::BTreeSet;

use super::settings::Settings;
use super::summary::Basis;
use crate::data::feed::Feed;
use crate::measure::{CENTRED_FLOOR_DB, Estimate, Evaluation, FLOOR_DB, Figure, Region};
use crate::model::ir::ValueKey;
use crate::model::schema::TensorType;
use crate::quantizer::plan::{CalibratedModel, Forms, Mode, Policy};
use crate::quantizer::search::{Demand, Goal};
use crate::runtime::ops::{Compute, LayerView, WeightType};
use crate::support::table::shortened;

/// Weights of few bits are asked for at some loss. Under this they give more noise than signal.
const SUB_BYTE_FLOOR_DB: f64 = CENTRED_FLOOR_DB;

/// One for each input of an integer layer that the samples left without a range.
pub fn guessed_ranges(calibrated: &CalibratedModel, policy: &Policy, forms: &Forms) -> Vec<String> {
    let layers =
        LayerView::all(&calibrated.model).filter(|(key, _)| forms[key].form.compute.is_integer());
    let mut inputs = BTreeSet::from_iter(layers.map(|((id, _), view)| (id, view.input)));
    inputs.retain(|key| {
        let is_zero =
            calibrated.statistics.get(key).is_some_and(|seen| seen.range().width() == 0.0);
        is_zero && !policy.ranges.contains_key(key)
    });
    let warning = |(id, input): ValueKey| {
        let name = shortened(&calibrated.model[id][input].name);
        format!("`{name}` was zero in every sample, so its range is a guess; set it with --range")
    };
    inputs.into_iter().map(warning).collect()
}

/// The worst figure, if it is under the floor. A budget is a floor of the user's own.
pub fn poor_accuracy(
    evaluation: &Evaluation,
    basis: Basis,
    settings: &Settings,
    policy: &Policy,
) -> Option<String> {
    if settings.budget().is_some() {
        return None;
    }
    let floor = if policy.weights < WeightType::Int8 { SUB_BYTE_FLOOR_DB } else { FLOOR_DB };
    let demand = Demand::Floor(floor);
    let worst = demand.worst(evaluation).filter(|worst| demand.shortfall_of(worst) > 0.0)?;
    let Estimate { figure, cautious_db, .. } = worst;
    let name = shortened(&figure.name);
    let remedy = remedy(figure, settings, policy);
    Some(match (basis, figure.centred_db()) {
        (Basis::Synthetic, _) => {
            let is_fast = settings.methods.refit.is_err();
            format!(
                "`{name}` misses the floor on synthetic probes, and may on real inputs; give --calibration samples{}",
                if is_fast { ", without --fast" } else { "" }
            )
        }
        (Basis::Calibration, _) => {
            format!("`{name}` misses the floor on the very samples that calibrated it; {remedy}")
        }
        (Basis::HeldBack, Some(centred)) if *cautious_db >= floor => format!(
            "`{name}` reaches only {centred:.1} dB without its mean over the samples, where {} is safe; {remedy}",
            Figure::least_centred_db(floor)
        ),
        (Basis::HeldBack, _) => format!(
            "`{name}` reaches only {:.1} dB, or {cautious_db:.1} within the noise of sampling, where {floor} is safe; {remedy}",
            figure.sqnr_db
        ),
    })
}

fn remedy(figure: &Figure, settings: &Settings, policy: &Policy) -> String {
    let has_coarse_outputs = matches!(policy.io.outputs, TensorType::INT8 | TensorType::UINT8);
    let has_coarse_inputs = matches!(policy.io.inputs, TensorType::INT8 | TensorType::UINT8);
    // One scale at a border cannot serve two units, or two levels of loudness.
    let borders = match figure.region {
        Region::Samples { .. } if has_coarse_inputs || has_coarse_outputs => {
            Some("int16".to_owned())
        }
        Region::Part(..) | Region::SmallChannels(..) if has_coarse_outputs => {
            let inputs = policy.io.inputs.to_string().to_lowercase();
            Some(format!("{inputs},int16"))
        }
        _ => None,
    };
    let borders = borders.map_or(String::new(), |types| format!(" --io {types}"));
    if settings.recipe.is_some() {
        return "run without the recipe".to_owned();
    }
    if matches!(settings.goal, Goal::Size(_)) {
        return "raise --max-size".to_owned();
    }
    if policy.weights < WeightType::Int8 {
        return "use --weights int8".to_owned();
    }
    match policy.mode {
        Mode::IntegerOnly(None | Some(Compute::Int8)) => {
            format!("use --activations int16{borders}")
        }
        Mode::IntegerOnly(_) if borders.is_empty() => {
            "allow float operators, on --target litert".to_owned()
        }
        _ if !borders.is_empty() => format!("use{borders}"),
        Mode::Static(_) => "use --activations auto".to_owned(),
        _ if settings.goal == Goal::None && policy.weights == WeightType::Int8 => {
            "run without --fast".to_owned()
        }
        _ => "use --weights fp16".to_owned(),
    }
}

/// Why no accuracy is stated, although the samples have labels.
pub fn misfit_labels(evaluation: &Evaluation, feeds: &[Feed]) -> Option<String> {
    if feeds.iter().all(|feed| feed.label(0).is_none()) {
        return None;
    }
    Some(format!("accuracy was not measured: {}", evaluation.accuracy_drop().err()?))
}
