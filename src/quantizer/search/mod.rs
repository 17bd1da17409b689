//! Chooses among methods and precisions by measuring the files that they give.

mod candidate;
mod evaluator;
mod goal;
mod noise;
mod promotions;
mod trials;

pub use candidate::{CalibratedModel, Candidate, CandidateBuilder};
pub use evaluator::{Evaluation, Evaluator};
pub use goal::{CENTRED_FLOOR_DB, FLOOR_DB, Goal};

use crate::model::tensor::Store;
use crate::quantizer::methods::{equalize, smooth};
use crate::quantizer::plan::{Promotions, weight_bytes};
use crate::runtime::ops::{Compute, LayerKind, LayerView, WeightType};
use crate::support::error::Result;
use candidate::Draft;
use noise::{Kind, NoiseSource};
use promotions::{PromotionOrder, Terms};

/// The share by which promotions may grow int4 weights.
const INT4_ALLOWANCE: f64 = 0.1;
/// The share by which they may grow a file on the evidence of synthetic probes.
const PROBED_ALLOWANCE: f64 = 0.2;
/// Rebalancing and refitting mostly help, so they are dropped only for a loss that is this many times
/// larger, which is beyond the noise of measuring.
pub const BENEFIT_OF_DOUBT: f64 = 1.25;
/// The share of the weights' error that GPTQ typically leaves.
const REFIT_RESIDUE: f64 = 0.4;
/// A model that misses its goal is preferred to the plain one only if it gains this much.
const WORTHWHILE_DB: f64 = 3.0;

/// How hard a search tries.
struct Effort {
    /// See [`Terms::speed`].
    speed: f64,
    /// A factor on what ranking the layers may cost.
    trials: f64,
    /// The refitted heights that are tried once one meets the goal, and the surplus that ends the trying.
    tries: usize,
    close_db: f64,
    /// The most that a refit may gain. A model that misses by more is not refitted.
    refit_db: f64,
    /// What the weights may grow by.
    bytes: f64,
}

/// The subject with its channels rebalanced, if that applies to it. With `is_blind`, only what
/// seldom harms is done.
pub fn rebalanced(
    builder: &CandidateBuilder,
    calibrated: &CalibratedModel,
    is_blind: bool,
) -> Result<Option<CalibratedModel>> {
    let policy = builder.policy;
    let store = Store::default();
    if !calibrated.has_samples() {
        return Ok(None);
    }
    let mut model = calibrated.model.clone();
    let mut statistics = calibrated.statistics.clone();
    let forms = calibrated.planner(policy).forms(&Promotions::new());
    let mut kinds = LayerView::all(&model)
        .filter(|(key, _)| forms[key].form.compute.is_integer())
        .map(|(_, view)| view.kind());
    // Named range methods read histograms of the values as they were.
    let equalizes =
        policy.method.is_none() && kinds.any(|kind| !is_blind || kind == LayerKind::Depthwise);
    drop(kinds);
    let mut changed = equalizes
        && equalize(
            &mut model,
            &mut statistics,
            calibrated.sensitivity()?,
            &forms,
            policy,
            !is_blind,
            &store,
        )?;
    if forms.values().any(|choice| choice.form.compute == Compute::Dynamic) {
        changed |= smooth(&mut model, &mut statistics, &forms, &store)?;
    }
    Ok(changed.then(|| CalibratedModel::new(model, statistics, calibrated.is_sketched)))
}

pub struct Search<'a> {
    pub builder: CandidateBuilder<'a>,
    pub calibrated: &'a CalibratedModel,
}

impl Search<'_> {
    /// Raises the precision of the fewest places that bring `base` up to the floor.
    pub fn reach_floor(&self, base: Candidate) -> Result<Candidate> {
        // Noise can be far harder on a model than its real inputs are.
        let bytes = if self.calibrated.has_samples() {
            f64::MAX
        } else {
            PROBED_ALLOWANCE * base.file.len() as f64
        };
        self.climb(
            base,
            Goal::Floor,
            Effort { speed: 0.25, trials: 1.0, tries: 3, close_db: 2.0, refit_db: 5.0, bytes },
        )
    }

    /// The smallest model that meets the goal, or else the one that comes closest.
    pub fn meet_budget(&self, base: Candidate, goal: Goal) -> Result<Candidate> {
        self.climb(
            base,
            goal,
            Effort {
                speed: 0.1,
                trials: 4.0,
                tries: 6,
                close_db: 0.5,
                refit_db: f64::MAX,
                bytes: f64::MAX,
            },
        )
    }

    /// The most accurate model of at most `bytes`, or else the smallest.
    pub fn fill(&self, base: Candidate, bytes: u64) -> Result<Candidate> {
        let Self { builder, calibrated } = self;
        let mut spare = bytes as f64 - base.file.len() as f64;
        let sources = if spare > 0.0 { self.sources(&base, 4.0)? } else { Vec::new() };
        while spare > 0.0 {
            let terms = Terms {
                speed: Some(0.1),
                weights: WeightType::Fp16,
                bytes: spare,
                least_gain: 0.1,
            };
            let ladder = self.ladder_of(&base.draft, &sources, terms);
            let draft = builder.draft(calibrated, &ladder.promotions(ladder.top()))?;
            // A refit changes the length only where buffers happen to be equal.
            let excess = builder.export(calibrated, &draft)?.len() as f64 - bytes as f64;
            if excess <= 0.0 {
                let quick = builder.finish(calibrated, draft)?;
                return self.polish_if(quick, |refitted| refitted.file.len() as u64 <= bytes);
            }
            spare -= excess.max(spare / 50.0).max(64.0);
        }
        self.polish_if(base, |refitted| refitted.file.len() as u64 <= bytes)
    }

    /// Gives the worst layers of a model with few bits more of them, for a few more bytes.
    pub fn promote_worst(&self, base: Candidate) -> Result<Candidate> {
        let Self { builder, calibrated } = self;
        let layers = LayerView::all(&calibrated.model)
            .map(|(key, view)| weight_bytes(&view, base.draft.forms[&key].form));
        let bytes = INT4_ALLOWANCE * layers.sum::<usize>().min(base.file.len()) as f64;
        let terms = Terms { speed: None, weights: WeightType::Int8, bytes, least_gain: 0.0 };
        let ladder = self.ladder(&base, terms, 1.0)?;
        self.polish_if(builder.quick(calibrated, &ladder.promotions(ladder.top()))?, |_| true)
    }

    /// The candidate refitted, unless that measures worse or is not `acceptable`.
    pub fn polish_if(
        &self,
        candidate: Candidate,
        acceptable: impl Fn(&Candidate) -> bool,
    ) -> Result<Candidate> {
        let Self { builder, calibrated } = self;
        if !builder.can_refit() || candidate.draft.is_refitted {
            return Ok(candidate);
        }
        let refitted =
            builder.finish(calibrated, builder.refitted(calibrated, &candidate.draft)?)?;
        Ok(if refitted.loss() <= candidate.loss() * BENEFIT_OF_DOUBT && acceptable(&refitted) {
            refitted
        } else {
            candidate
        })
    }

    fn polish(&self, candidate: Candidate, goal: Goal) -> Result<Candidate> {
        let is_met = shortfall(&candidate, goal) <= 0.0;
        self.polish_if(candidate, |refitted| !is_met || shortfall(refitted, goal) <= 0.0)
    }

    fn sources(&self, base: &Candidate, allowance: f64) -> Result<Vec<NoiseSource>> {
        let draft = &base.draft;
        let mut sources = noise::sources(self.calibrated, draft)?;
        // Without statistics there are no estimates worth having.
        let allowance = if self.calibrated.has_samples() { allowance } else { allowance.max(4.0) };
        let parts = self.builder.evaluator.iter().flat_map(|evaluator| &evaluator.parts);
        for (part, worst) in
            parts.zip(base.evaluation.iter().flat_map(|evaluation| &evaluation.worst_samples))
        {
            trials::measure(
                &mut sources,
                self.calibrated,
                draft,
                part,
                worst,
                allowance,
                self.builder.progress,
            )?;
        }
        let weights = sources.iter_mut().filter(|source| matches!(source.kind, Kind::Weights));
        weights
            .filter(|_| self.builder.can_refit())
            .for_each(|source| source.noise *= REFIT_RESIDUE);
        Ok(sources)
    }

    fn ladder(&self, base: &Candidate, terms: Terms, allowance: f64) -> Result<PromotionOrder> {
        Ok(self.ladder_of(&base.draft, &self.sources(base, allowance)?, terms))
    }

    fn ladder_of(&self, draft: &Draft, sources: &[NoiseSource], terms: Terms) -> PromotionOrder {
        let policy = self.builder.policy;
        PromotionOrder::new(
            &self.calibrated.model,
            &self.calibrated.planner(policy),
            policy,
            &draft.forms,
            sources,
            terms,
        )
    }

    /// The lowest height of the ladder found to meet the goal. Each guess takes the error to fall
    /// as the ladder's estimates do, from the last height that was measured.
    fn climb(&self, base: Candidate, goal: Goal, effort: Effort) -> Result<Candidate> {
        let Self { builder, calibrated } = self;
        let mut refits = true;
        // Returns the shortfall to expect once the candidate is refitted, too.
        let mut finish = |candidate: Candidate| -> Result<(Candidate, f64)> {
            let missing = shortfall(&candidate, goal);
            if !refits || missing > effort.refit_db {
                return Ok((
                    candidate,
                    if refits { missing - effort.refit_db / 2.0 } else { missing },
                ));
            }
            let candidate = self.polish(candidate, goal)?;
            refits = candidate.draft.is_refitted;
            let missing = shortfall(&candidate, goal);
            Ok((candidate, missing))
        };
        let nearest = base.clone();
        let (base, mut missing) = finish(base)?;
        if missing <= 0.0 {
            return Ok(base);
        }
        let terms = Terms {
            speed: Some(effort.speed),
            weights: WeightType::Fp16,
            bytes: effort.bytes,
            least_gain: 0.0,
        };
        let ladder = self.ladder(&nearest, terms, effort.trials)?;
        let mut low = 0;
        let mut height = 0;
        let mut high = ladder.top() + 1;
        let mut best = None;
        let mut tries = 0.0;
        let mut misses = 0.0;
        while high - low > 1
            && tries < effort.tries as f64
            && !(-effort.close_db..=0.0).contains(&missing)
        {
            // Aim further with each miss, as the estimates are evidently too hopeful.
            let aim = missing
                + effort.close_db / 2.0
                + if best.is_none() { misses * misses / 2.0 } else { 0.0 };
            let wanted = ladder.noise[height] * 10_f64.powf(-aim / 10.0);
            // Once the goal is bracketed, a guess must at least shrink the bracket by a quarter.
            let inset = if best.is_some() { (high - low).div_ceil(4) } else { 1 };
            height = ladder
                .noise
                .partition_point(|&noise| noise > wanted)
                .clamp(low + inset, high - inset);
            let candidate;
            (candidate, missing) = finish(builder.quick(calibrated, &ladder.promotions(height))?)?;
            let cost = if candidate.draft.is_refitted { 1.0 } else { 0.4 };
            if missing <= 0.0 || height == ladder.top() {
                high = height;
                best = Some(candidate);
            }
            if missing > 0.0 {
                low = height;
                misses = misses + 1.0;
            }
            tries += if best.is_some() { cost } else { 0.0 };
        }
        let enough = (shortfall(&base, goal) - WORTHWHILE_DB).max(0.0);
        match best.filter(|best| shortfall(best, goal) <= enough) {
            Some(best) => Ok(best),
            None => self.polish(base, goal),
        }
    }
}

pub fn shortfall(candidate: &Candidate, goal: Goal) -> f64 {
    candidate.evaluation.as_ref().map_or(f64::MIN, |evaluation| goal.shortfall(evaluation))
}
