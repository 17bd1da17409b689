//! The methods that win accuracy without changing any form, and the record of what became of each.

mod equalize;
pub mod refit;
mod smooth;

use serde::Serialize;

pub use equalize::equalize;
pub use smooth::smooth;

/// Whether a method may run, or else why not.
pub type Permit = Result<(), &'static str>;

/// The methods that a job may try.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Methods {
    pub clipping: Permit,
    pub equalization: Permit,
    pub smoothing: Permit,
    pub refit: Permit,
    /// Whether equalization and smoothing are measured against the plain model. If not, only what
    /// seldom harms is done.
    pub compares: bool,
}

/// What became of one method.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct MethodReport {
    /// One of `clipping`, `bias correction`, `equalization`, `smoothing`, `refit` and `mixed precision`.
    pub name: &'static str,
    /// Whether the file has it.
    pub status: MethodStatus,
    /// How far it went, or why it did not.
    pub detail: String,
}

/// Whether a method shaped the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum MethodStatus {
    /// It did.
    Applied,
    /// It was not tried.
    Skipped,
    /// It was tried, and the file is better without.
    MeasuredWorse,
}

impl MethodReport {
    pub(crate) fn applied(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: MethodStatus::Applied, detail: detail.into() }
    }

    pub(crate) fn skipped(name: &'static str, why: impl Into<String>) -> Self {
        Self { name, status: MethodStatus::Skipped, detail: why.into() }
    }

    pub(crate) fn measured_worse(name: &'static str, detail: impl Into<String>) -> Self {
        Self { name, status: MethodStatus::MeasuredWorse, detail: detail.into() }
    }
}
