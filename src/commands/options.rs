//! What users can ask of the main job: defined once, for the command line, Rust and Python.

use std::path::PathBuf;
use std::str::FromStr;

use serde::Deserialize;

use crate::model::numeric::Range;
use crate::model::schema::TensorType;
use crate::runtime::ops::WeightType;
use crate::runtime::target::Target;
use crate::support::error::{Error, Result, ensure, invalid};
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

    /// Use statistics alone: no layer-by-layer refit and no search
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

/// The types of a model's real-valued inputs and outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Io {
    /// FLOAT32, INT8, UINT8 or INT16.
    pub inputs: TensorType,
    /// FLOAT32, INT8, UINT8 or INT16.
    pub outputs: TensorType,
}

/// A named way to find an activation's range.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub enum RangeMethod {
    /// The extremes.
    MinMax,
    /// The range that holds this percentage of the values, at each end.
    Percentile(f64),
    /// The least squared error.
    Mse,
    /// The least divergence between the histograms before and after.
    Entropy,
}

/// A range that the user sets.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct NamedRange {
    /// The tensor's name, or its name in a signature.
    pub tensor: String,
    /// The real numbers that its codes must cover.
    pub range: Range,
}

impl Io {
    pub(crate) const fn both(dtype: TensorType) -> Self {
        Self { inputs: dtype, outputs: dtype }
    }
}

impl FromStr for Io {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = |name: &str| match name.trim() {
            "float" | "float32" => Ok(TensorType::FLOAT32),
            "int8" => Ok(TensorType::INT8),
            "uint8" => Ok(TensorType::UINT8),
            "int16" => Ok(TensorType::INT16),
            other => Err(invalid!("`{other}` is not float, int8, uint8 or int16")),
        };
        let (inputs, outputs) = text.split_once(',').unwrap_or((text, text));
        Ok(Self { inputs: parse(inputs)?, outputs: parse(outputs)? })
    }
}

impl FromStr for RangeMethod {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("percentile:")) {
            ("minmax", _) => Ok(Self::MinMax),
            ("mse", _) => Ok(Self::Mse),
            ("entropy", _) => Ok(Self::Entropy),
            ("percentile", _) => Ok(Self::Percentile(99.99)),
            (_, Some(share)) => (share.parse().ok())
                .filter(|share| (50.0..=100.0).contains(share))
                .map(Self::Percentile)
                .ok_or_else(|| invalid!("the percentile `{share}` is not between 50 and 100")),
            _ => Err(invalid!("`{text}` is not minmax, percentile[:P], mse or entropy")),
        }
    }
}

impl FromStr for NamedRange {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || {
            let (tensor, ends) = text.rsplit_once('=')?;
            let (min, max) = ends.split_once(',')?;
            let range = Range { min: min.trim().parse().ok()?, max: max.trim().parse().ok()? };
            (range.width() > 0.0 && range.width().is_finite())
                .then(|| Self { tensor: tensor.to_owned(), range })
        };
        parse().ok_or_else(|| invalid!("`{text}` is not TENSOR=MIN,MAX with MIN below MAX"))
    }
}

macro_rules! parsed_from_strings {
    ($($type:ty),*) => {$(
        impl TryFrom<String> for $type {
            type Error = Error;

            fn try_from(text: String) -> Result<Self> {
                text.parse()
            }
        }
    )*};
}

parsed_from_strings!(Io, RangeMethod, NamedRange);

impl Options {
    pub(crate) fn is_integer_only(&self) -> bool {
        self.integer_only || self.target != Target::Litert
    }

    /// Whether the user asked for activations with fixed scales.
    pub(crate) fn is_static(&self) -> bool {
        self.is_integer_only() || matches!(self.activations, Activations::Int8 | Activations::Int16)
    }

    pub(crate) fn has_budget(&self) -> bool {
        self.has_error_budget() || self.max_size.is_some()
    }

    pub(crate) fn has_error_budget(&self) -> bool {
        self.min_sqnr.is_some() || self.max_drop.is_some()
    }

    /// Refuses options that contradict each other.
    pub(crate) fn validate(&self) -> Result<()> {
        use {Activations as A, WeightType as W};
        let floats = matches!(self.activations, A::Dynamic | A::Float);
        let blocks = self.block_size.is_some();
        let fp16 = self.weights == Some(W::Fp16);
        let sub_byte = matches!(self.weights, Some(W::Int2 | W::Int4));
        let shapes_layers = self.weights.is_some() || self.activations != A::Auto;
        let conflicts = [
            (blocks && self.per_tensor, "--block-size and --per-tensor exclude each other"),
            (blocks && self.weights != Some(W::Int4), "--block-size needs --weights int4"),
            (
                blocks && (self.is_static() || self.activations == A::Float),
                "runtimes compute blocks only with --activations dynamic",
            ),
            (
                floats && self.is_integer_only(),
                "an integer-only model, as micro and ethos-u need, cannot have float activations",
            ),
            (
                fp16 && (self.is_static() || self.activations == A::Dynamic),
                "fp16 weights go only with float activations, on --target litert",
            ),
            (
                sub_byte && self.target == Target::EthosU,
                "Vela cannot compile weights of fewer than 8 bits; use --weights int8",
            ),
            (
                self.weights == Some(W::Int2) && self.target == Target::Micro,
                "TFLite Micro has no int2 kernels; use --weights int4",
            ),
            (
                self.integer_only && !self.keep_float.is_empty(),
                "--keep-float and --integer-only exclude each other",
            ),
            (
                self.recipe.is_some() && (shapes_layers || self.per_tensor || self.has_budget()),
                "a recipe fixes each layer's form: drop --weights, --activations, --per-tensor and \
                 any budget",
            ),
            (
                self.has_error_budget() && !self.statistics.is_empty(),
                "--min-sqnr and --max-drop need samples to measure on, which statistics lack",
            ),
        ];
        if let Some((_, conflict)) = conflicts.iter().find(|(holds, _)| *holds) {
            return Err(invalid!("{conflict}"));
        }
        ensure!(
            self.block_size.is_none_or(|size| size > 0 && size % 2 == 0),
            "the block size must be even, and XNNPACK takes only multiples of 32"
        );
        ensure!(self.min_sqnr.is_none_or(f64::is_finite), "--min-sqnr must be a number");
        ensure!(
            self.max_drop.is_none_or(|points| (0.0..=100.0).contains(&points)),
            "--max-drop must be between 0 and 100 points"
        );
        Ok(())
    }
}
