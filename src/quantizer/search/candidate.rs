//! Builds and measures one candidate file after another.

use bytes::Bytes;

use super::goal::Demand;
use crate::measure::{Evaluation, Evaluator};
use crate::model::tensor::Store;
use crate::quantizer::lower::Lowering;
use crate::quantizer::methods::refit::{RefitData, refit};
use crate::quantizer::plan::{CalibratedModel, Encodings, Forms, Policy, Promotions};
use crate::quantizer::weights::{Parameters, round_to_nearest};
use crate::support::error::Result;
use crate::support::progress::Progress;
use crate::tflite;

pub struct CandidateBuilder<'a> {
    pub policy: &'a Policy,
    /// None if there is nothing to measure on.
    pub evaluator: Option<&'a Evaluator>,
    pub refit_data: &'a RefitData,
    pub progress: &'a dyn Progress,
}

/// A plan with its weights.
#[derive(Clone)]
pub struct Draft {
    pub forms: Forms,
    pub encodings: Encodings,
    pub parameters: Parameters,
    /// The layers that were refitted. None if the refit has not run.
    pub refitted: Option<usize>,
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
        self.evaluation.as_ref().map_or(0.0, |evaluation| evaluation.loss)
    }

    pub fn shortfall(&self, demand: Demand) -> f64 {
        self.evaluation.as_ref().map_or(f64::MIN, |evaluation| demand.shortfall(evaluation))
    }
}

impl CandidateBuilder<'_> {
    /// Plans, and rounds to nearest.
    pub fn draft(&self, calibrated: &CalibratedModel, promotions: &Promotions) -> Result<Draft> {
        let CalibratedModel { model, statistics, .. } = calibrated;
        let forms = calibrated.planner(self.policy).forms(promotions);
        let encodings = Encodings::new(calibrated, self.policy, &forms)?;
        let parameters = round_to_nearest(
            model,
            &forms,
            &encodings,
            statistics,
            &Store::default(),
            self.progress,
        )?;
        Ok(Draft { forms, encodings, parameters, refitted: None })
    }

    pub fn export(&self, calibrated: &CalibratedModel, draft: &Draft) -> Result<Bytes> {
        tflite::export(&self.lowering(calibrated, draft).apply(&calibrated.model)?)
    }

    /// Measures `file`, which is the draft exported, and knows nothing else of it.
    pub fn measured(&self, draft: Draft, file: Bytes) -> Result<Candidate> {
        let evaluate =
            |evaluator: &Evaluator| evaluator.evaluate(&tflite::import(&file)?, self.progress);
        let evaluation = self.evaluator.map(evaluate).transpose()?;
        Ok(Candidate { draft, file, evaluation })
    }

    pub fn build_rounded(
        &self,
        calibrated: &CalibratedModel,
        promotions: &Promotions,
    ) -> Result<Candidate> {
        let draft = self.draft(calibrated, promotions)?;
        let file = self.export(calibrated, &draft)?;
        self.measured(draft, file)
    }

    pub fn build_refitted(
        &self,
        calibrated: &CalibratedModel,
        rounded: &Draft,
    ) -> Result<Candidate> {
        let lowering = self.lowering(calibrated, rounded);
        let (parameters, layers) = refit(
            &calibrated.model,
            &lowering,
            self.refit_data,
            &self.policy.tuning,
            self.progress,
        )?;
        let draft = Draft {
            forms: rounded.forms.clone(),
            encodings: rounded.encodings.clone(),
            parameters,
            refitted: Some(layers),
        };
        let file = self.export(calibrated, &draft)?;
        self.measured(draft, file)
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
