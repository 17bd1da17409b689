//! Builds and measures one candidate file after another.

use std::sync::OnceLock;

use bytes::Bytes;

use super::evaluator::{Evaluation, Evaluator};
use crate::model::ir::Model;
use crate::model::tensor::Store;
use crate::quantizer::calibrate::Statistics;
use crate::quantizer::lower::Lowering;
use crate::quantizer::methods::refit::{RefitData, refit};
use crate::quantizer::plan::{Encodings, Forms, Planner, Policy, Promotions, Sensitivity};
use crate::quantizer::weights::{Parameters, round_to_nearest};
use crate::support::error::Result;
use crate::support::progress::Progress;
use crate::tflite;

/// A float model with what is known of its values.
pub struct CalibratedModel {
    pub model: Model,
    pub statistics: Statistics,
    /// The statistics cover only the inputs of layers, as the plan needs no ranges.
    pub is_sketched: bool,
    sensitivity: OnceLock<Result<Sensitivity>>,
}

impl CalibratedModel {
    pub fn new(model: Model, statistics: Statistics, is_sketched: bool) -> Self {
        Self { model, statistics, is_sketched, sensitivity: OnceLock::new() }
    }

    /// Whether any real sample was run, as opposed to ranges being known otherwise.
    pub fn has_samples(&self) -> bool {
        self.statistics.values().any(|profile| profile.rows > 0.0)
    }

    pub fn planner<'a>(&'a self, policy: &'a Policy) -> Planner<'a> {
        Planner::new(&self.model, policy, Some(&self.statistics).filter(|_| !self.is_sketched))
    }

    pub fn sensitivity(&self) -> Result<&Sensitivity> {
        self.sensitivity
            .get_or_init(|| Sensitivity::new(&self.model, &self.statistics))
            .as_ref()
            .map_err(Clone::clone)
    }
}

#[derive(Clone, Copy)]
pub struct CandidateBuilder<'a> {
    pub policy: &'a Policy,
    pub evaluator: Option<&'a Evaluator>,
    pub targets: &'a RefitData,
    pub progress: &'a dyn Progress,
}

/// A plan with its weights.
#[derive(Clone)]
pub struct Draft {
    pub forms: Forms,
    pub encodings: Encodings,
    pub parameters: Parameters,
    pub is_refitted: bool,
}

/// A draft as a file.
#[derive(Clone)]
pub struct Candidate {
    pub draft: Draft,
    pub file: Bytes,
    pub evaluation: Option<Evaluation>,
}

impl Candidate {
    pub fn loss(&self) -> f64 {
        self.evaluation.as_ref().map_or(0.0, Evaluation::loss)
    }
}

impl CandidateBuilder<'_> {
    /// Plans, and rounds to nearest.
    pub fn draft(&self, calibrated: &CalibratedModel, promotions: &Promotions) -> Result<Draft> {
        let CalibratedModel { model, statistics, .. } = calibrated;
        let forms = calibrated.planner(self.policy).forms(promotions);
        let unneeded = Sensitivity::default();
        let has_integers = forms.values().any(|choice| choice.form.compute.is_integer());
        let sensitivity = if has_integers { calibrated.sensitivity()? } else { &unneeded };
        let encodings = Encodings::new(model, self.policy, &forms, statistics, sensitivity)?;
        let parameters = round_to_nearest(
            model,
            &forms,
            &encodings,
            statistics,
            &Store::default(),
            self.progress,
        )?;
        Ok(Draft { forms, encodings, parameters, is_refitted: false })
    }

    pub fn can_refit(&self) -> bool {
        self.targets.scopes.iter().any(|scope| !scope.layers.is_empty())
    }

    pub fn refitted(&self, calibrated: &CalibratedModel, draft: &Draft) -> Result<Draft> {
        let parameters = refit(
            &calibrated.model,
            &self.lowering(calibrated, draft),
            self.targets,
            &Store::default(),
            self.progress,
        )?;
        Ok(Draft {
            forms: draft.forms.clone(),
            encodings: draft.encodings.clone(),
            parameters,
            is_refitted: true,
        })
    }

    pub fn export(&self, calibrated: &CalibratedModel, draft: &Draft) -> Result<Bytes> {
        tflite::export(&self.lowering(calibrated, draft).apply(&calibrated.model)?)
    }

    /// Exports and measures.
    pub fn finish(&self, calibrated: &CalibratedModel, draft: Draft) -> Result<Candidate> {
        let file = self.export(calibrated, &draft)?;
        let evaluation =
            self.evaluator.map(|evaluator| evaluator.read(&file, self.progress)).transpose()?;
        Ok(Candidate { draft, file, evaluation })
    }

    pub fn quick(
        &self,
        calibrated: &CalibratedModel,
        promotions: &Promotions,
    ) -> Result<Candidate> {
        self.finish(calibrated, self.draft(calibrated, promotions)?)
    }

    fn lowering<'a>(&self, calibrated: &'a CalibratedModel, draft: &'a Draft) -> Lowering<'a> {
        let Draft { forms, encodings, parameters, .. } = draft;
        Lowering {
            target: self.policy.target,
            forms,
            encodings,
            parameters,
            statistics: &calibrated.statistics,
        }
    }
}
