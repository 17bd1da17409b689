//! What users can ask of the main job: defined once, for the command line, Rust and Python.

use std::path::PathBuf;

use serde::Deserialize;

use crate::quantizer::request::{Io, NamedRange, RangeMethod};
use crate::runtime::ops::WeightType;
use crate::runtime::target::Target;
use crate::support::size::ByteSize;

/// How to quantize. The default gives a model that works, with or without samples.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// The type of the weights [default: int8, or what a budget calls for]
    #[cfg_attr(feature = "cli", arg(long, value_enum, help_heading = "Precision"))]
    pub weights: Option<WeightType>,
    /// The type of the activations
    #[cfg_attr(
        feature = "cli",
        arg(long, value_enum, default_value_t, help_heading = "Precision")
    )]
    pub activations: Activations,
    /// One scale for each N int4 weights, in dense layers and tables
    #[cfg_attr(feature = "cli", arg(long, value_name = "N", help_heading = "Precision"))]
    pub block_size: Option<usize>,
    /// One scale for each weight tensor, not for each channel
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Precision"))]
    pub per_tensor: bool,
    /// Leave operators whose output's name matches in float32; may be repeated
    #[cfg_attr(feature = "cli", arg(long, value_name = "REGEX", help_heading = "Precision"))]
    pub keep_float: Vec<String>,
    /// Take each layer's form from a litert-quantizer recipe
    #[cfg_attr(feature = "cli", arg(long, value_name = "NAME|FILE", help_heading = "Precision"))]
    pub recipe: Option<String>,

    /// Write only forms that this runtime computes correctly
    #[cfg_attr(feature = "cli", arg(long, value_enum, default_value_t, help_heading = "Target"))]
    pub target: Target,
    /// No float operator between the borders, or an error that names each one
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Target"))]
    pub integer_only: bool,
    /// The type of inputs and outputs: float, int8, uint8 or int16 [default: float on litert]
    #[cfg_attr(feature = "cli", arg(long, value_name = "TYPE|IN,OUT", help_heading = "Target"))]
    pub io: Option<Io>,

    /// Find the smallest model whose outputs all reach this signal-to-noise ratio
    #[cfg_attr(feature = "cli", arg(long, value_name = "DB", help_heading = "Budgets"))]
    pub min_sqnr: Option<f64>,
    /// Find the smallest model that loses at most this much accuracy; needs labels
    #[cfg_attr(feature = "cli", arg(long, value_name = "POINTS", help_heading = "Budgets"))]
    pub max_drop: Option<f64>,
    /// Find the most accurate model that fits, such as 2.5MB
    #[cfg_attr(feature = "cli", arg(long, value_name = "BYTES", help_heading = "Budgets"))]
    pub max_size: Option<ByteSize>,

    /// Use statistics alone: no refit, and no search unless a budget asks for one
    #[cfg_attr(feature = "cli", arg(long, help_heading = "Method"))]
    pub fast: bool,
    /// How activation ranges are found: minmax, percentile:P, mse or entropy [default: chosen]
    #[cfg_attr(feature = "cli", arg(long, value_name = "METHOD", help_heading = "Method"))]
    pub ranges: Option<RangeMethod>,
    /// Set one tensor's range; may be repeated
    #[cfg_attr(feature = "cli", arg(long, value_name = "TENSOR=MIN,MAX", help_heading = "Method"))]
    pub range: Vec<NamedRange>,
    /// Saved statistics to use in place of samples; may be repeated, to merge shards
    #[cfg_attr(feature = "cli", arg(long, value_name = "STATS", help_heading = "Method"))]
    pub statistics: Vec<PathBuf>,
    /// Overrides of the tuned numbers, as `NAME=VALUE`, for ablations. The names are not stable.
    #[doc(hidden)]
    #[cfg_attr(feature = "cli", arg(long, hide = true))]
    pub tune: Vec<String>,
}

/// What operators compute in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Activations {
    /// With samples, int8 wherever it holds; without, dynamic.
    #[default]
    Auto,
    /// int8 wherever the target has a kernel.
    Int8,
    /// int16 wherever the target has a kernel.
    Int16,
    /// Float, which each layer quantizes as it runs.
    Dynamic,
    /// Float: only the weights shrink.
    Float,
}
