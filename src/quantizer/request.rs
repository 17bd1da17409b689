//! The values of options that the stages read as users give them.

use std::str::FromStr;

use serde::Deserialize;

use crate::model::numeric::Range;
use crate::model::schema::TensorType;
use crate::support::error::{Error, Result, invalid};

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
