//! Builds and measures one candidate file after another.

use std::sync::OnceLock;

use bytes::Bytes;

use super::gauge::{Gauge, Reading};
use crate::calibrate::Statistics;
use crate::error::Result;
use crate::ir::Model;
use crate::passes::Lowering;
use crate::plan::{Encodings, Forms, Importance, Planner, Policy, Promotions};
use crate::progress::Progress;
use crate::refit::{Targets, refit};
use crate::tensor::Store;
use crate::tflite;
use crate::weights::{Parameters, round_to_nearest};

/// A float model with what is known of its values.
pub struct Subject {
    pub model: Model,
    pub statistics: Statistics,
    /// The statistics cover only the inputs of layers, as the plan needs no ranges.
    pub is_sketched: bool,
    importance: OnceLock<Result<Importance>>,
}

impl Subject {
    pub fn new(model: Model, statistics: Statistics, is_sketched: bool) -> Self {
        Self { model, statistics, is_sketched, importance: OnceLock::new() }
    }

    /// Whether any real sample was run, as opposed to ranges being known otherwise.
    pub fn has_samples(&self) -> bool {
        self.statistics.values().any(|profile| profile.rows > 0.0)
    }

    pub fn planner<'a>(&'a self, policy: &'a Policy) -> Planner<'a> {
        Planner::new(&self.model, policy, Some(&self.statistics).filter(|_| !self.is_sketched))
    }

    pub fn importance(&self) -> Result<&Importance> {
        self.importance
            .get_or_init(|| Importance::new(&self.model, &self.statistics))
            .as_ref()
            .map_err(Clone::clone)
    }
}

#[derive(Clone, Copy)]
pub struct Workshop<'a> {
    pub policy: &'a Policy,
    pub gauge: Option<&'a Gauge>,
    pub targets: &'a Targets,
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
    pub reading: Option<Reading>,
}

impl Candidate {
    pub fn loss(&self) -> f64 {
        self.reading.as_ref().map_or(0.0, Reading::loss)
    }
}

impl Workshop<'_> {
    /// Plans, and rounds to nearest.
    pub fn draft(&self, subject: &Subject, promotions: &Promotions) -> Result<Draft> {
        let Subject { model, statistics, .. } = subject;
        let forms = subject.planner(self.policy).forms(promotions);
        let (unneeded, has_integers) =
            (Importance::default(), forms.values().any(|choice| choice.form.compute.is_integer()));
        let importance = if has_integers { subject.importance()? } else { &unneeded };
        let encodings = Encodings::new(model, self.policy, &forms, statistics, importance)?;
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

    pub fn refitted(&self, subject: &Subject, draft: &Draft) -> Result<Draft> {
        let parameters = refit(
            &subject.model,
            &self.lowering(subject, draft),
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

    pub fn export(&self, subject: &Subject, draft: &Draft) -> Result<Bytes> {
        tflite::export(&self.lowering(subject, draft).apply(&subject.model)?)
    }

    /// Exports and measures.
    pub fn finish(&self, subject: &Subject, draft: Draft) -> Result<Candidate> {
        let file = self.export(subject, &draft)?;
        let reading = self.gauge.map(|gauge| gauge.read(&file, self.progress)).transpose()?;
        Ok(Candidate { draft, file, reading })
    }

    pub fn quick(&self, subject: &Subject, promotions: &Promotions) -> Result<Candidate> {
        self.finish(subject, self.draft(subject, promotions)?)
    }

    fn lowering<'a>(&self, subject: &'a Subject, draft: &'a Draft) -> Lowering<'a> {
        let Draft { forms, encodings, parameters, .. } = draft;
        Lowering {
            target: self.policy.target,
            forms,
            encodings,
            parameters,
            statistics: &subject.statistics,
        }
    }
}
