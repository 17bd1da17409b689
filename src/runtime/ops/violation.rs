//! The rules of the runtimes that a node can break, and what then happens.

use serde::Serialize;

use crate::runtime::target::Backends;

#[derive(Clone, Debug, PartialEq)]
pub struct Violation {
    pub hurts: Backends,
    pub effect: Effect,
    pub reason: String,
}

/// What a back end does with an operator that breaks one of its rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Effect {
    /// It has no correct kernel, and mostly refuses the file or crashes.
    Fails,
    /// It is known to give wrong numbers without an error.
    Miscomputes,
    /// An accelerator leaves the operator to the CPU, which only costs time.
    FallsBack,
}

impl Violation {
    pub fn fails(hurts: Backends, reason: impl Into<String>) -> Self {
        Self { hurts, effect: Effect::Fails, reason: reason.into() }
    }

    /// The rules whose flag says that they are broken.
    pub fn among<const N: usize>(effect: Effect, rules: [(bool, Backends, &str); N]) -> Vec<Self> {
        let broken = rules.into_iter().filter(|&(broken, ..)| broken);
        broken.map(|(_, hurts, reason)| Self { hurts, effect, reason: reason.into() }).collect()
    }
}

pub fn fails_if(broken: bool, hurts: Backends, reason: &str) -> Vec<Violation> {
    Violation::among(Effect::Fails, [(broken, hurts, reason)])
}

pub fn miscomputes_if(broken: bool, hurts: Backends, reason: &str) -> Vec<Violation> {
    Violation::among(Effect::Miscomputes, [(broken, hurts, reason)])
}

pub fn falls_back_if(broken: bool, hurts: Backends, reason: &str) -> Vec<Violation> {
    Violation::among(Effect::FallsBack, [(broken, hurts, reason)])
}
