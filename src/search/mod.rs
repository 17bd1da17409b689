//! Chooses among methods and precisions by measuring the files that they give.

mod gauge;
mod goal;
mod ladder;
mod sources;
mod trials;
mod workshop;

pub use gauge::{Gauge, Reading};
pub use goal::{CENTRED_FLOOR_DB, FLOOR_DB, Goal};
pub use workshop::{Candidate, Subject, Workshop};

use crate::error::Result;
use crate::ops::{Compute, LayerKind, WeightType, Wiring};
use crate::passes::{equalize, smooth};
use crate::plan::{Promotions, weight_bytes};
use crate::tensor::Store;
use ladder::{Ladder, Terms};
use sources::Kind;
use workshop::Draft;

/// The share by which promotions may grow int4 weights.
const INT4_ALLOWANCE: f64 = 0.1;
/// A refit may gain this much at int8, so a model that misses by less is refitted first.
const REFIT_REACH_DB: f64 = 1.5;
/// The share of the weights' error that GPTQ typically leaves.
const REFIT_RESIDUE: f64 = 0.4;
/// The heights that are tried once one meets the goal, and the surplus that ends the trying.
const MOST_TRIES: usize = 4;
const CLOSE_DB: f64 = 0.7;

/// The subject with its channels rebalanced, if that applies to it. With `is_blind`, only what
/// seldom harms is done.
pub fn rebalanced(
    workshop: &Workshop,
    subject: &Subject,
    is_blind: bool,
) -> Result<Option<Subject>> {
    let (policy, store) = (workshop.policy, Store::default());
    if subject.statistics.values().all(|profile| profile.rows == 0.0) {
        return Ok(None);
    }
    let (mut model, mut statistics) = (subject.model.clone(), subject.statistics.clone());
    let forms = subject.planner(policy).forms(&Promotions::new());
    let mut kinds = Wiring::all(&model)
        .filter(|(key, _)| forms[key].form.compute.is_integer())
        .map(|(_, wiring)| wiring.kind());
    // Named range methods read histograms of the values as they were.
    let equalizes =
        policy.method.is_none() && kinds.any(|kind| !is_blind || kind == LayerKind::Depthwise);
    drop(kinds);
    let mut changed = equalizes
        && equalize(&mut model, &mut statistics, subject.importance()?, &forms, policy, &store)?;
    if forms.values().any(|choice| choice.form.compute == Compute::Dynamic) {
        changed |= smooth(&mut model, &mut statistics, &forms, &store)?;
    }
    Ok(changed.then(|| Subject::new(model, statistics, subject.is_sketched)))
}

pub struct Search<'a> {
    pub workshop: Workshop<'a>,
    pub subject: &'a Subject,
}

impl Search<'_> {
    /// Raises the precision of the fewest places that bring `base` up to the floor.
    pub fn reach_floor(&self, mut base: Candidate, goal: Goal) -> Result<Candidate> {
        let Self { workshop, subject } = self;
        if shortfall(&base, goal) <= REFIT_REACH_DB {
            base = self.polish(base, goal)?;
        }
        if shortfall(&base, goal) <= 0.0 {
            return Ok(base);
        }
        let terms = Terms {
            speed: Some(0.25),
            weights: WeightType::Fp16,
            bytes: f64::MAX,
            least_gain: 0.0,
        };
        let nearest = workshop.draft(subject, &Promotions::new())?;
        let ladder = self.ladder(&nearest, terms, 1.0)?;
        let found =
            self.climb(&ladder, &base, goal, |promotions| workshop.quick(subject, promotions))?;
        // Where nothing helps, as with an output that is only noise, the small model is as good.
        match found
            .filter(|found| shortfall(found, goal) <= (shortfall(&base, goal) - 3.0).max(0.0))
        {
            Some(found) => self.polish(found, goal),
            None => self.polish(base, goal),
        }
    }

    /// The smallest model that meets the goal, or else the one that comes closest.
    pub fn meet_budget(&self, base: Candidate, goal: Goal) -> Result<Candidate> {
        let Self { workshop, subject } = self;
        let terms =
            Terms { speed: Some(0.1), weights: WeightType::Fp16, bytes: f64::MAX, least_gain: 0.0 };
        let base = self.polish(base, goal)?;
        if shortfall(&base, goal) <= 0.0 {
            return Ok(base);
        }
        let ladder = self.ladder(&workshop.draft(subject, &Promotions::new())?, terms, 4.0)?;
        let found = self.climb(&ladder, &base, goal, |promotions| {
            self.polish(workshop.quick(subject, promotions)?, goal)
        })?;
        Ok(found.filter(|found| shortfall(found, goal) < shortfall(&base, goal)).unwrap_or(base))
    }

    /// The most accurate model of at most `bytes`, or else the smallest.
    pub fn fill(&self, base: Candidate, bytes: u64) -> Result<Candidate> {
        let Self { workshop, subject } = self;
        let mut spare = bytes as f64 - base.file.len() as f64;
        let sources = if spare > 0.0 { self.sources(&base.draft, 4.0)? } else { Vec::new() };
        while spare > 0.0 {
            let terms = Terms {
                speed: Some(0.1),
                weights: WeightType::Fp16,
                bytes: spare,
                least_gain: 0.1,
            };
            let ladder = self.ladder_of(&base.draft, &sources, terms);
            let draft = workshop.draft(subject, &ladder.promotions(ladder.top()))?;
            // A refit changes the length only where buffers happen to be equal.
            let excess = workshop.export(subject, &draft)?.len() as f64 - bytes as f64;
            if excess <= 0.0 {
                let quick = workshop.finish(subject, draft)?;
                return self.polish_if(quick, |refitted| refitted.file.len() as u64 <= bytes);
            }
            spare -= excess.max(spare / 50.0).max(64.0);
        }
        self.polish_if(base, |refitted| refitted.file.len() as u64 <= bytes)
    }

    /// Gives the worst layers of a model with few bits more of them, for a few more bytes.
    pub fn promote_worst(&self, base: Candidate) -> Result<Candidate> {
        let Self { workshop, subject } = self;
        let layers = Wiring::all(&subject.model)
            .map(|(key, wiring)| weight_bytes(&wiring, base.draft.forms[&key].form));
        let bytes = INT4_ALLOWANCE * layers.sum::<usize>().min(base.file.len()) as f64;
        let terms = Terms { speed: None, weights: WeightType::Int8, bytes, least_gain: 0.0 };
        let ladder = self.ladder(&base.draft, terms, 0.0)?;
        self.polish_if(workshop.quick(subject, &ladder.promotions(ladder.top()))?, |_| true)
    }

    /// The candidate refitted, unless that measures worse or is not `acceptable`.
    pub fn polish_if(
        &self,
        candidate: Candidate,
        acceptable: impl Fn(&Candidate) -> bool,
    ) -> Result<Candidate> {
        let Self { workshop, subject } = self;
        if !workshop.can_refit() || candidate.draft.is_refitted {
            return Ok(candidate);
        }
        let refitted = workshop.finish(subject, workshop.refitted(subject, &candidate.draft)?)?;
        Ok(if refitted.loss() <= candidate.loss() && acceptable(&refitted) {
            refitted
        } else {
            candidate
        })
    }

    fn polish(&self, candidate: Candidate, goal: Goal) -> Result<Candidate> {
        let is_met = shortfall(&candidate, goal) <= 0.0;
        self.polish_if(candidate, |refitted| !is_met || shortfall(refitted, goal) <= 0.0)
    }

    fn sources(&self, draft: &Draft, allowance: f64) -> Result<Vec<sources::Source>> {
        let mut sources = sources::sources(self.subject, draft)?;
        // Without statistics there are no estimates worth having.
        let allowance =
            if self.subject.statistics.is_empty() { allowance.max(4.0) } else { allowance };
        for part in self.workshop.gauge.iter().flat_map(|gauge| &gauge.parts) {
            trials::measure(
                &mut sources,
                self.subject,
                draft,
                part,
                allowance,
                self.workshop.progress,
            )?;
        }
        let weights = sources.iter_mut().filter(|source| matches!(source.kind, Kind::Weights));
        weights
            .filter(|_| self.workshop.can_refit())
            .for_each(|source| source.noise *= REFIT_RESIDUE);
        Ok(sources)
    }

    fn ladder(&self, draft: &Draft, terms: Terms, allowance: f64) -> Result<Ladder> {
        Ok(self.ladder_of(draft, &self.sources(draft, allowance)?, terms))
    }

    fn ladder_of(&self, draft: &Draft, sources: &[sources::Source], terms: Terms) -> Ladder {
        let policy = self.workshop.policy;
        Ladder::new(
            &self.subject.model,
            &self.subject.planner(policy),
            policy,
            &draft.forms,
            sources,
            terms,
        )
    }

    /// The lowest height found that meets the goal, or else the top. Each guess takes the error to
    /// fall as the ladder's estimates do.
    fn climb(
        &self,
        ladder: &Ladder,
        base: &Candidate,
        goal: Goal,
        build: impl Fn(&Promotions) -> Result<Candidate>,
    ) -> Result<Option<Candidate>> {
        let (mut low, mut high, mut best) = (0, ladder.top() + 1, None);
        let (mut height, mut missing, mut tries, mut misses) = (0, shortfall(base, goal), 0, 0);
        while high - low > 1 && tries < MOST_TRIES && !(-CLOSE_DB..=0.0).contains(&missing) {
            // Aim further with each miss, as the estimates are evidently too hopeful.
            let aim = missing
                + CLOSE_DB / 2.0
                + if best.is_none() { f64::from(misses).powi(2) / 2.0 } else { 0.0 };
            let wanted = ladder.noise[height] * 10_f64.powf(-aim / 10.0);
            height = ladder.noise.partition_point(|&noise| noise > wanted).clamp(low + 1, high - 1);
            let candidate = build(&ladder.promotions(height))?;
            missing = shortfall(&candidate, goal);
            if missing <= 0.0 || height == ladder.top() {
                (high, best) = (height, Some(candidate));
            }
            if missing > 0.0 {
                (low, misses) = (height.min(high), misses + 1);
            }
            tries += usize::from(best.is_some());
        }
        Ok(best)
    }
}

pub fn shortfall(candidate: &Candidate, goal: Goal) -> f64 {
    candidate.reading.as_ref().map_or(f64::MIN, |reading| goal.shortfall(reading))
}
