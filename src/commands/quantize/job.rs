//! The stages of the main job, in order, for one model.

use super::calibration::{self, Calibrated};
use super::prepare::{Prepared, prepare};
use super::samples::{Samples, probes};
use super::settings::Settings;
use super::summary::{Basis, Measurement, Summary};
use super::{refusal, unheeded, warnings};
use crate::commands::recipe::Recipe;
use crate::data::feed::Feed;
use crate::measure::{Evaluation, Evaluator};
use crate::model::ir::Model;
use crate::quantizer::plan::{CalibratedModel, Policy};

use crate::quantizer::rewrite::narrow_masks;
use crate::quantizer::search::{Candidate, CandidateBuilder, Found, search};
use crate::support::error::{ErrorKind, Result};
use crate::support::progress::Progress;
use crate::tflite::{self, ModelFile};

pub struct Job<'a> {
    pub file: &'a ModelFile,
    /// The model in `file`, which every figure is measured against.
    pub original: &'a Model,
    /// Empty without data.
    pub feeds: &'a [Feed],
    pub settings: &'a Settings,
    pub recipe: Option<&'a Recipe>,
    pub progress: &'a dyn Progress,
}

/// A finished model with how it came about.
pub struct Outcome {
    pub calibrated: CalibratedModel,
    pub candidate: Candidate,
    pub policy: Policy,
    /// The user's samples that candidates were run on.
    pub measured: Vec<Feed>,
    pub summary: Summary,
}

impl Job<'_> {
    pub fn run(&self) -> Result<Outcome> {
        let Self { file, original, feeds, settings, progress, .. } = *self;
        let blame = |error| file.blame(error);
        refusal::check_data(settings, feeds)?;
        refusal::check_original(original).map_err(blame)?;
        let Prepared { mut model, policy, notices } = prepare(self).map_err(blame)?;

        let samples = Samples::divide(original, feeds, settings)?;
        refusal::check_samples_for_budget(settings, &samples)?;
        if policy.mode.is_static() {
            narrow_masks(&mut model, &samples.calibration_feeds())?;
        }
        let Calibrated { calibrated, refit_data, coverage } =
            calibration::calibrate(self, model, &policy, &samples)?;
        refusal::check_calibrated(&calibrated, &policy, settings, &coverage)?;

        let basis = samples.basis(&coverage);
        let measured = samples.measured_feeds();
        let evaluator = self.evaluator(&measured, basis)?;
        refusal::check_budget_applies(settings, original, evaluator.as_ref())?;
        let builder = CandidateBuilder {
            policy: &policy,
            evaluator: evaluator.as_ref(),
            refit_data: &refit_data,
            progress,
        };
        let methods = coverage.restrict(settings.methods, &policy);
        let Found { calibrated, candidate, methods } =
            search(&builder, calibrated, &methods, settings.goal)?;
        refusal::check_budget_met(settings, &candidate)?;
        let written = tflite::import(&candidate.file)?;
        let inherited =
            refusal::check_contract(original, &written, &candidate.draft.forms, settings.target)?;

        let mut summary = Summary::of_forms(file.bytes().len(), &calibrated.model, &candidate);
        summary.methods = methods;
        summary.notices.extend(notices);
        summary.notices.extend(feeds.iter().flat_map(Feed::notices).cloned());
        summary.warnings.extend(samples.warnings(&policy));
        summary.warnings.extend(coverage.warning());
        summary.warnings.extend(unheeded::options(
            self,
            &calibrated.model,
            &policy,
            &candidate.draft,
        ));
        summary.warnings.extend(warnings::guessed_ranges(
            &calibrated,
            &policy,
            &candidate.draft.forms,
        ));
        summary.warnings.extend(inherited);
        if let Some(evaluation) = &candidate.evaluation {
            let strays = self.evaluate_strays(&samples, &written)?;
            summary.measurement =
                Some(Measurement::new(original, feeds, basis, evaluation, strays));
            summary.warnings.extend(warnings::poor_accuracy(evaluation, basis, settings, &policy));
            summary.notices.extend(warnings::misfit_labels(evaluation, feeds));
        }
        Ok(Outcome { calibrated, candidate, policy, measured, summary })
    }

    /// What candidates are measured on: the user's samples, or else synthetic probes.
    fn evaluator(&self, measured: &[Feed], basis: Basis) -> Result<Option<Evaluator>> {
        let Self { original, settings, progress, .. } = *self;
        // An output that follows from a choice counts only if the user asks for its SQNR.
        let keeps_choices = settings.budget().is_some_and(|budget| budget.min_sqnr.is_some());
        let evaluator = |feeds: &[Feed]| {
            Evaluator::new(original, feeds, settings.target.rounding, keeps_choices, progress)
        };
        match basis {
            Basis::HeldBack => evaluator(measured).map(Some),
            Basis::Calibration => Ok(Some(evaluator(measured)?.without_centring())),
            Basis::Synthetic => match &probes(original, settings)?[..] {
                [] => Ok(None),
                probes => match evaluator(probes) {
                    Ok(evaluator) => Ok(Some(evaluator.without_centring())),
                    Err(error) if error.kind() == ErrorKind::Cancelled => Err(error),
                    // What was made up may be no valid input for this model.
                    Err(_) => Ok(None),
                },
            },
        }
    }

    /// Samples that set no range are measured all the same, but apart.
    fn evaluate_strays(&self, samples: &Samples, written: &Model) -> Result<Option<Evaluation>> {
        let strays = samples.stray_feeds();
        if strays.is_empty() {
            return Ok(None);
        }
        let evaluator = Evaluator::new(
            self.original,
            &strays,
            self.settings.target.rounding,
            false,
            self.progress,
        )?;
        evaluator.without_centring().evaluate(written, self.progress).map(Some)
    }
}
