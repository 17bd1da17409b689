//! The stages of the main job, in order, for one model.

use std::collections::BTreeMap;

use super::samples::{self, Split};
use super::summary::{Basis, Summary};
use super::{refusal, statistics};
use crate::commands::options::{Activations, Io, Options, RangeMethod};
use crate::commands::recipe::Recipe;
use crate::data::feed::Feed;
use crate::model::ir::{Model, NodeKey};
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::model::tensor::Store;
use crate::quantizer::calibrate::{Calibrator, Request, Statistics, spread};
use crate::quantizer::methods::refit::{RefitData, Scope};
use crate::quantizer::plan::{Choice, Forms, Planner, Policy, Promotions, Reason, complete};
use crate::quantizer::rewrite::{
    Simplification, has_masks, legalize, narrow_masks, runnable, simplify,
};
use crate::quantizer::search::{
    BENEFIT_OF_DOUBT, CalibratedModel, Candidate, CandidateBuilder, Evaluator, Goal, Search,
    rebalanced, shortfall,
};
use crate::runtime::ops::{Compute, Form, LayerView, WeightType};
use crate::support::error::{Error, ErrorKind, Result, ensure, invalid};
use crate::support::progress::Progress;
use crate::support::size::ByteSize;
use crate::tflite::ModelFile;

/// The samples that give the moments of dynamic layers' inputs well enough.
const SKETCH_SAMPLES: usize = 16;
/// With fewer samples, those held back may well hold an extreme. They then join the calibration, if
/// the loss on them is this many times larger without.
const SCARCE_SAMPLES: usize = 64;
const CLIPPING_LOSS: f64 = 1.25;

pub struct Job<'a> {
    pub file: &'a ModelFile,
    pub source: &'a Model,
    /// Empty without data.
    pub feeds: Vec<Feed>,
    pub options: &'a Options,
    pub recipe: Option<&'a Recipe>,
    pub progress: &'a dyn Progress,
}

/// A finished model with how it came about.
pub struct Outcome {
    pub calibrated: CalibratedModel,
    pub candidate: Candidate,
    pub io: Io,
    /// The samples that it was measured on.
    pub measured: Vec<Feed>,
    pub summary: Summary,
}

/// What the samples showed.
struct Evidence {
    statistics: Statistics,
    /// With the held-back samples too, if samples are scarce.
    all_statistics: Option<Statistics>,
    is_sketched: bool,
    targets: RefitData,
    measured: Vec<Feed>,
    basis: Basis,
}

impl Job<'_> {
    pub fn run(&self) -> Result<Outcome> {
        let options = self.options;
        let mut summary = Summary::new(self.file.bytes().len());
        let (mut model, policy) =
            self.prepare(&mut summary.notices).map_err(|error| self.file.blame(error))?;
        let feeds = Vec::from_iter(
            self.feeds
                .iter()
                .map(|feed| feed.screened(&mut summary.notices, &mut summary.warnings)),
        );
        if policy.compute().is_integer() && !policy.allows_float() {
            ensure!(
                options.statistics.is_empty() || !has_masks(&model),
                "this model has an attention mask, which only samples can narrow to an integer range; use --calibration"
            );
            narrow_masks(&mut model, &feeds)?;
        }
        let Evidence { mut statistics, all_statistics, is_sketched, targets, measured, mut basis } =
            self.gather(&model, &policy, feeds)?;
        complete(&mut statistics, &model, &policy);
        let mut plain = CalibratedModel::new(model, statistics, is_sketched);
        refusal::check_plan(
            &plain.model,
            &policy,
            &plain.planner(&policy).forms(&Promotions::new()),
            options,
        )?;

        let evaluator = (!measured.is_empty()).then(|| {
            Evaluator::new(&plain.model, measured.clone(), policy.target.rounding, self.progress)
        });
        let evaluator = match evaluator.transpose() {
            // Noise may be no valid input for a model.
            Err(error) if basis == Basis::Synthetic && error.kind() != ErrorKind::Cancelled => None,
            evaluator if basis == Basis::Synthetic => evaluator?.map(Evaluator::without_centring),
            evaluator => evaluator?,
        };
        let builder = CandidateBuilder {
            policy: &policy,
            evaluator: evaluator.as_ref(),
            targets: &targets,
            progress: self.progress,
        };
        if let Some(mut statistics) = all_statistics {
            complete(&mut statistics, &plain.model, &policy);
            let informed = CalibratedModel::new(plain.model.clone(), statistics, is_sketched);
            let loss = |calibrated| {
                builder.quick(calibrated, &Promotions::new()).map(|candidate| candidate.loss())
            };
            // The held-back samples go well beyond the others' ranges, so they cannot be spared.
            if loss(&plain)? > CLIPPING_LOSS * loss(&informed)? {
                plain = informed;
                basis = Basis::Calibration;
            }
        }
        let (calibrated, base) = self.balance(&builder, plain)?;
        let candidate = self.search(&Search { builder, calibrated: &calibrated }, base)?;
        let floor = Some(Goal::Floor)
            .filter(|_| policy.weights >= WeightType::Int8 && !options.has_error_budget());
        summary.describe(&calibrated, &candidate, basis, floor, options)?;
        Ok(Outcome { calibrated, candidate, io: policy.io, measured, summary })
    }

    fn has_ranges(&self) -> bool {
        !self.feeds.is_empty() || !self.options.statistics.is_empty()
    }

    /// The simplified model and what is asked of it. Whatever cannot be done is refused here.
    fn prepare(&self, notices: &mut Vec<String>) -> Result<(Model, Policy)> {
        let options = self.options;
        let mut model = self.source.clone();
        let resolution = self.recipe.map(|recipe| recipe.resolve(&model)).transpose()?;
        let gathers_dynamically = |(&(id, at), form): (&NodeKey, &Form)| {
            model[id][at].code == Op::GATHER && form.compute == Compute::Dynamic
        };
        let how = Simplification {
            least_bits: match options.weights.unwrap_or_default() {
                _ if options.is_static() => 0,
                weights if self.has_ranges() => (weights.bits() as usize + 1).min(8),
                weights => weights.bits() as usize + 1,
            },
            float_lookups: match &resolution {
                Some(resolution) => resolution.forms.iter().any(gathers_dynamically),
                None => !options.is_integer_only(),
            },
        };
        simplify(&mut model, how, &Store::default())?;
        let headroom = if options.is_static() {
            legalize(&mut model, options.target.profile(), options.is_integer_only())?
        } else {
            BTreeMap::new()
        };
        let mut policy = Policy { headroom, ..Policy::new(options, self.source, &model)? };
        if let Some(resolution) = resolution {
            for (key, form) in resolution.forms {
                policy.fixed.entry(key).or_insert(Choice::because(form, Reason::Recipe));
            }
            let [inputs, outputs] = resolution.io;
            policy.io = options.io.unwrap_or(Io { inputs, outputs });
            policy.activations =
                if policy.integer_only { Activations::Auto } else { Activations::Dynamic };
            notices.extend(resolution.notices);
        }
        refusal::check_plan(
            &model,
            &policy,
            &Planner::new(&model, &policy, None).forms(&Promotions::new()),
            options,
        )?;
        Ok((model, policy))
    }

    fn gather(&self, model: &Model, policy: &Policy, feeds: Vec<Feed>) -> Result<Evidence> {
        let options = self.options;
        let nothing = Evidence {
            statistics: Statistics::new(),
            all_statistics: None,
            is_sketched: false,
            targets: RefitData::default(),
            measured: Vec::new(),
            basis: Basis::Synthetic,
        };
        if !options.statistics.is_empty() {
            return Ok(Evidence {
                statistics: statistics::load(&options.statistics, model, self.file.bytes())?,
                ..nothing
            });
        } else if feeds.is_empty() {
            return Ok(Evidence { measured: samples::synthetic(model)?, ..nothing });
        }
        let (ratio, most) = match (options.max_drop, options.min_sqnr) {
            (Some(_), _) => (2, 1024),
            (_, Some(_)) => (3, 256),
            _ => (6, 64),
        };
        let mut splits =
            Vec::from_iter(feeds.into_iter().map(|feed| Split::new(model, feed, ratio, most)));
        let forms = Planner::new(model, policy, None).forms(&Promotions::new());
        let scope = |split: &Split| Scope::new(model, &forms, &split.feed, &split.calibration);
        let scopes = Vec::from_iter(splits.iter().filter(|_| !options.fast).map(scope));
        let is_sketched = !needs_ranges(&forms, policy);
        for split in splits.iter_mut().filter(|_| is_sketched) {
            split.calibration = spread(split.calibration.len(), SKETCH_SAMPLES)
                .iter()
                .map(|&at| split.calibration[at])
                .collect();
        }
        let request = Request {
            values: is_sketched
                .then(|| LayerView::all(model).map(|((id, _), view)| (id, view.input)).collect()),
            histograms: matches!(
                policy.method,
                Some(RangeMethod::Percentile(_) | RangeMethod::Entropy)
            ),
            layers: (scopes.iter().flat_map(|scope| scope.layers.clone()))
                .filter(|(key, _)| forms[key].form.compute.is_integer())
                .collect(),
        };
        let mut calibrator = Calibrator::new(&runnable(model), request);
        self.progress
            .begin("Calibrating", splits.iter().map(|split| split.calibration.len()).sum());
        for (at, split) in splits.iter().enumerate() {
            let traced = scopes.get(at).map_or(&[][..], |scope| &scope.samples);
            calibrator.run(&split.feed, &split.calibration, traced, self.progress)?;
        }
        let is_scarce =
            |split: &Split| !split.held_back.is_empty() && split.feed.len() < SCARCE_SAMPLES;
        let statistics = std::mem::take(&mut calibrator.statistics);
        let mut all_statistics = None;
        if !is_sketched && !options.has_error_budget() && splits.iter().any(is_scarce) {
            calibrator.statistics.clone_from(&statistics);
            splits.iter().try_for_each(|split| {
                calibrator.run(&split.feed, &split.held_back, &[], self.progress)
            })?;
            all_statistics = Some(calibrator.statistics);
        }
        let traces = calibrator.traces;
        let measured = splits.iter().map(Split::measured).collect();
        let basis = if splits.iter().any(|split| split.held_back.is_empty()) {
            Basis::Calibration
        } else {
            Basis::HeldBack
        };
        Ok(Evidence {
            statistics,
            all_statistics,
            is_sketched,
            targets: RefitData { scopes, traces },
            measured,
            basis,
        })
    }

    /// Rebalances the channels, unless that measures worse, and builds the plain plan.
    fn balance(
        &self,
        builder: &CandidateBuilder,
        plain: CalibratedModel,
    ) -> Result<(CalibratedModel, Candidate)> {
        let is_blind = self.options.fast || builder.evaluator.is_none();
        let build = |calibrated: CalibratedModel| {
            builder.quick(&calibrated, &Promotions::new()).map(|candidate| (calibrated, candidate))
        };
        let Some(other) = rebalanced(builder, &plain, is_blind)? else { return build(plain) };
        let other = build(other)?;
        if is_blind {
            return Ok(other);
        }
        let plain = build(plain)?;
        Ok(if plain.1.loss() * BENEFIT_OF_DOUBT < other.1.loss() { plain } else { other })
    }

    fn search(&self, search: &Search, base: Candidate) -> Result<Candidate> {
        let Options { min_sqnr, max_drop, max_size, fast, block_size, .. } = self.options;
        let policy = search.builder.policy;
        let budget = Goal::Budget { min_sqnr: *min_sqnr, max_drop: *max_drop };
        let is_free = !fast && self.recipe.is_none() && base.evaluation.is_some();
        let found = match max_size {
            _ if self.options.has_error_budget() => {
                let labelled = base
                    .evaluation
                    .as_ref()
                    .is_some_and(|evaluation| evaluation.accuracy_drop.is_some());
                ensure!(
                    max_drop.is_none() || labelled,
                    "--max-drop needs an output with a score for each label"
                );
                search.meet_budget(base, budget)?
            }
            Some(ByteSize(bytes)) => search.fill(base, *bytes)?,
            None if is_free && policy.weights < WeightType::Int8 && block_size.is_none() => {
                search.promote_worst(base)?
            }
            None if is_free
                && policy.weights == WeightType::Int8
                && policy.may_promote_to_float() =>
            {
                search.reach_floor(base)?
            }
            None => search.polish_if(base, |_| true)?,
        };
        let size = ByteSize::from(found.file.len());
        let missed = |text: String| {
            Err(Error::new(ErrorKind::BudgetMissed, format_args!("{text}; nothing was written")))
        };
        match (&found.evaluation, max_size) {
            (Some(evaluation), _)
                if self.options.has_error_budget() && shortfall(&found, budget) > 0.0 =>
            {
                let sqnr = budget.worst(evaluation).filter(|_| min_sqnr.is_some()).map(|score| {
                    format!(
                        "`{}` at {:.1} dB, or {:.1} at the lower bound",
                        score.probe.name,
                        score.sqnr_db.value,
                        score.sqnr_db.value - score.sqnr_db.margin
                    )
                });
                let drop = evaluation.accuracy_drop.filter(|_| max_drop.is_some()).map(|drop| {
                    format!(
                        "a drop of {:.1} points, or {:.1} at the upper bound",
                        drop.value,
                        drop.value + drop.margin
                    )
                });
                missed(format!(
                    "the budget cannot be met: the best model has {}",
                    Vec::from_iter(sqnr.into_iter().chain(drop)).join(" and ")
                ))
            }
            (_, Some(most)) if size > *most => missed(format!(
                "the smallest model found takes {size} ({} bytes), more than {most}",
                size.0
            )),
            _ => Ok(found),
        }
    }
}

fn needs_ranges(forms: &Forms, policy: &Policy) -> bool {
    policy.io != Io::both(TensorType::FLOAT32)
        || forms.values().any(|choice| choice.form.compute.is_integer())
}

/// Refuses data that does not suit the options, before any work.
pub fn check_data(options: &Options, feeds: &[Feed]) -> Result<()> {
    if !feeds.is_empty() && !options.statistics.is_empty() {
        return Err(invalid!("give either --calibration or --statistics, not both"));
    }
    ensure!(
        !options.has_error_budget() || !feeds.is_empty(),
        "--min-sqnr and --max-drop need --calibration samples to measure on"
    );
    ensure!(
        options.max_drop.is_none() || feeds.iter().any(|feed| feed.label(0).is_some()),
        "--max-drop needs the samples' classes: give --labels, or sort images into class folders"
    );
    Ok(())
}
