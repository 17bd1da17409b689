//! Raises the precision of some operators, as far as a goal asks, and refits the result.

use super::bisect::{Bisection, Patience};
use super::candidate::{Candidate, CandidateBuilder};
use super::goal::{Budget, Demand, Goal};
use super::noise::{self, Kind, NoiseSource};
use super::promotions::{PromotionOrder, Terms};
use super::trials::Trials;
use crate::quantizer::methods::{MethodReport, Permit};
use crate::quantizer::plan::{CalibratedModel, Reason, weight_bytes};
use crate::quantizer::tuning::Tuning;
use crate::runtime::ops::{LayerView, WeightType};
use crate::support::error::Result;
use crate::support::size::ByteSize;

/// What a candidate costs to build if it is not refitted, against one that is.
const ROUNDED_COST: f64 = 0.4;
/// A budget is worth this many times the trial runs of the default.
const BUDGET_TRIALS: f64 = 4.0;

pub struct PrecisionSearch<'a> {
    builder: &'a CandidateBuilder<'a>,
    calibrated: &'a CalibratedModel,
    tuning: &'a Tuning,
    may_refit: Permit,
    /// Set once a refit has lost, after which none is tried.
    refit_is_worse: bool,
}

/// How hard a search for some accuracy tries.
struct Effort {
    terms: Terms,
    /// A factor on what the trial runs may cost.
    trials: f64,
    patience: Patience,
    /// A model that misses by more than this is not worth a refit.
    refit_db: f64,
}

impl<'a> PrecisionSearch<'a> {
    pub fn new(
        builder: &'a CandidateBuilder,
        calibrated: &'a CalibratedModel,
        permit: Permit,
    ) -> Self {
        let may_refit = permit.and(builder.refit_data.has_layers());
        Self {
            builder,
            calibrated,
            tuning: &builder.policy.tuning,
            may_refit,
            refit_is_worse: false,
        }
    }

    /// Raises the precision of the fewest places that bring `base` up to the floor.
    pub fn reach_floor(&mut self, base: Candidate) -> Result<Candidate> {
        let mut terms = Terms::unlimited(self.tuning.floor_speed_cost);
        if !self.calibrated.has_samples() {
            // Synthetic probes can be far harder on a model than its real inputs are.
            terms.bytes = self.tuning.probed_allowance * base.file.len() as f64;
        }
        let patience = Patience { cost: 3.0, close_db: 2.0 };
        let effort = Effort { terms, trials: 1.0, patience, refit_db: self.tuning.floor_refit_db };
        self.fewest_promotions(base, Demand::DEFAULT, effort)
    }

    /// The smallest model that meets the budget, or else the one that comes closest.
    pub fn smallest_within(&mut self, base: Candidate, budget: Budget) -> Result<Candidate> {
        let effort = Effort {
            terms: Terms::unlimited(self.tuning.budget_speed_cost),
            trials: BUDGET_TRIALS,
            patience: Patience { cost: 6.0, close_db: 0.5 },
            refit_db: f64::MAX,
        };
        self.fewest_promotions(base, Demand::Budget(budget), effort)
    }

    /// The most accurate model of at most `size`, or else the smallest.
    pub fn best_within(&mut self, base: Candidate, size: ByteSize) -> Result<Candidate> {
        let fits = |refitted: &Candidate| ByteSize::from(refitted.file.len()) <= size;
        let mut spare = size.0 as f64 - base.file.len() as f64;
        if spare <= 0.0 {
            return self.refit(base, fits);
        }
        let sources = self.noise_sources(&base, BUDGET_TRIALS)?;
        while spare > 0.0 {
            let unlimited = Terms::unlimited(self.tuning.budget_speed_cost);
            let terms = Terms { bytes: spare, least_gain: self.tuning.least_gain, ..unlimited };
            let order = self.order(&base, &sources, terms);
            let draft = self.builder.draft(self.calibrated, &order.all())?;
            // A refit changes the length only where buffers happen to be equal.
            let file = self.builder.export(self.calibrated, &draft)?;
            let excess = file.len() as f64 - size.0 as f64;
            if excess <= 0.0 {
                return self.refit(self.builder.measured(draft, file)?, fits);
            }
            spare -= excess.max(spare / 50.0).max(64.0);
        }
        self.refit(base, fits)
    }

    /// Gives the worst layers of a model with few bits more of them, for a few more bytes.
    pub fn promote_worst(&mut self, base: Candidate) -> Result<Candidate> {
        let layers = LayerView::all(&self.calibrated.model);
        let weights: usize =
            layers.map(|(key, view)| weight_bytes(&view, base.draft.forms[&key].form)).sum();
        let bytes = self.tuning.int4_allowance * weights.min(base.file.len()) as f64;
        let terms = Terms { speed: None, weights: WeightType::Int8, bytes, least_gain: 0.0 };
        let order = self.order(&base, &self.noise_sources(&base, 1.0)?, terms);
        self.refit(self.builder.build_rounded(self.calibrated, &order.all())?, |_| true)
    }

    /// The candidate refitted, unless that measures clearly worse or is not `acceptable`.
    pub fn refit(
        &mut self,
        rounded: Candidate,
        acceptable: impl Fn(&Candidate) -> bool,
    ) -> Result<Candidate> {
        if !self.refits() || rounded.draft.refitted.is_some() {
            return Ok(rounded);
        }
        let refitted = self.builder.build_refitted(self.calibrated, &rounded.draft)?;
        self.refit_is_worse = refitted.loss() > rounded.loss() * self.tuning.benefit_of_doubt;
        Ok(if self.refit_is_worse || !acceptable(&refitted) { rounded } else { refitted })
    }

    fn refits(&self) -> bool {
        self.may_refit.is_ok() && !self.refit_is_worse
    }

    /// Refits, unless that loses a demand which was met.
    fn refit_keeping(&mut self, rounded: Candidate, demand: Demand) -> Result<Candidate> {
        let was_met = rounded.shortfall(demand) <= 0.0;
        self.refit(rounded, |refitted| !was_met || refitted.shortfall(demand) <= 0.0)
    }

    /// Refits a candidate that is near enough to `demand`. Also returns its shortfall, or the one to
    /// expect after a refit.
    fn finish(
        &mut self,
        rounded: Candidate,
        demand: Demand,
        effort: &Effort,
    ) -> Result<(Candidate, f64)> {
        let shortfall = rounded.shortfall(demand);
        if self.refits() && shortfall > effort.refit_db {
            return Ok((rounded, shortfall - effort.refit_db / 2.0));
        }
        let candidate = self.refit_keeping(rounded, demand)?;
        let shortfall = candidate.shortfall(demand);
        Ok((candidate, shortfall))
    }

    fn fewest_promotions(
        &mut self,
        rounded: Candidate,
        demand: Demand,
        effort: Effort,
    ) -> Result<Candidate> {
        let (base, shortfall) = self.finish(rounded.clone(), demand, &effort)?;
        if shortfall <= 0.0 {
            return Ok(base);
        }
        let order =
            self.order(&rounded, &self.noise_sources(&rounded, effort.trials)?, effort.terms);
        let mut bisection = Bisection::new(&order.noise, shortfall, effort.patience);
        let mut best = None;
        while let Some(count) = bisection.guess() {
            let promoted = self.builder.build_rounded(self.calibrated, &order.first(count))?;
            let (candidate, shortfall) = self.finish(promoted, demand, &effort)?;
            let cost = if candidate.draft.refitted.is_some() { 1.0 } else { ROUNDED_COST };
            if bisection.record(count, shortfall, cost) {
                best = Some(candidate);
            }
        }
        let worthwhile = (base.shortfall(demand) - self.tuning.worthwhile_db).max(0.0);
        match best {
            Some(best) if best.shortfall(demand) <= worthwhile => Ok(best),
            _ => self.refit_keeping(base, demand),
        }
    }

    /// The sources of a candidate's error, measured by trial runs as far as `effort` affords.
    fn noise_sources(&self, base: &Candidate, effort: f64) -> Result<Vec<NoiseSource>> {
        let mut sources = noise::sources(self.calibrated, &base.draft, self.tuning)?;
        if let (Some(evaluator), Some(evaluation)) = (self.builder.evaluator, &base.evaluation) {
            // Without statistics there are no estimates worth having.
            let effort = if self.calibrated.has_samples() { effort } else { BUDGET_TRIALS };
            let trials = Trials {
                model: &self.calibrated.model,
                draft: &base.draft,
                evaluation,
                allowance: effort * self.tuning.trial_allowance,
                progress: self.builder.progress,
            };
            trials.measure(evaluator, &mut sources)?;
        }
        if self.may_refit.is_ok() {
            for source in sources.iter_mut().filter(|source| matches!(source.kind, Kind::Weights)) {
                source.noise *= self.tuning.refit_residue;
            }
        }
        Ok(sources)
    }

    fn order(&self, base: &Candidate, sources: &[NoiseSource], terms: Terms) -> PromotionOrder {
        PromotionOrder::new(self.calibrated, self.builder.policy, &base.draft.forms, sources, terms)
    }

    /// What became of the refit and of mixed precision, in the candidate that was chosen.
    pub fn reports(&self, chosen: &Candidate, goal: Goal) -> [MethodReport; 2] {
        let forms = &chosen.draft.forms;
        let has_integer_weights =
            |key| forms[&key].form.weights.is_some_and(|(dtype, _)| dtype != WeightType::Fp16);
        let layers = LayerView::all(&self.calibrated.model)
            .filter(|&(key, _)| has_integer_weights(key))
            .count();
        let refit = match (self.may_refit, chosen.draft.refitted) {
            (Err(why), _) => MethodReport::skipped("refit", why),
            (_, Some(0)) => MethodReport::skipped("refit", "no layer's weights can be fitted"),
            (_, Some(count)) => {
                MethodReport::applied("refit", format!("{count} of {layers} layers"))
            }
            (_, None) => MethodReport::measured_worse("refit", "rounding to nearest did better"),
        };
        const MIXED: &str = "mixed precision";
        let promoted =
            forms.values().filter(|choice| choice.reason == Some(Reason::Promoted)).count();
        let mixed = match goal {
            _ if promoted > 0 => {
                MethodReport::applied(MIXED, format!("{promoted} operators were raised"))
            }
            Goal::None => MethodReport::skipped(MIXED, "the options fix every form"),
            Goal::Floor | Goal::SpendOnWorst if chosen.evaluation.is_none() => {
                MethodReport::skipped(MIXED, "there is nothing to measure on")
            }
            Goal::Floor if chosen.shortfall(Demand::DEFAULT) > 0.0 => {
                MethodReport::measured_worse(MIXED, "it gained too little for its cost")
            }
            _ => MethodReport::skipped(MIXED, "the goal called for none"),
        };
        [refit, mixed]
    }
}
