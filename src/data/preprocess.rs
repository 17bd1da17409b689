//! The user's account of how a model expects its images.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::support::error::{Error, Result, invalid};

/// How images become input tensors.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
pub struct ImageOptions {
    /// Pixel values that the model expects: 0..1, -1..1, 0..255, imagenet, or MEAN/STD on the
    /// 0..255 scale, each one number or three [default: from the model's metadata]
    #[cfg_attr(feature = "cli", arg(long, value_name = "RANGE", allow_hyphen_values = true))]
    pub normalize: Option<Normalization>,
    /// How images get the input's size: stretch, crop, crop:FRACTION or letterbox
    #[cfg_attr(feature = "cli", arg(long, value_name = "HOW", default_value = "stretch"))]
    pub resize: Resize,
    /// Give the model blue, green, red in place of red, green, blue
    #[cfg_attr(feature = "cli", arg(long))]
    pub bgr: bool,
}

/// The map `(pixel - mean) / std`, for pixels in 0..255 and channels in the model's order.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Normalization {
    pub(super) mean: [f32; 3],
    pub(super) std: [f32; 3],
}

impl Normalization {
    const IMAGENET: Self = Self { mean: [123.675, 116.28, 103.53], std: [58.395, 57.12, 57.375] };

    /// Takes one number for all channels or one for each. They must be finite, and `std` positive.
    pub fn new(mean: &[f32], std: &[f32]) -> Option<Self> {
        let channels = |values: &[f32]| match *values {
            _ if !values.iter().all(|value| value.is_finite()) => None,
            [all] => Some([all; 3]),
            _ => values.try_into().ok(),
        };
        let normalization = Self { mean: channels(mean)?, std: channels(std)? };
        std.iter().all(|&std| std > 0.0).then_some(normalization)
    }
}

impl FromStr for Normalization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = |list: &str| -> Option<Vec<f32>> {
            list.split(',').map(|number| number.trim().parse().ok()).collect()
        };
        let parse = || match (text.split_once(".."), text.split_once('/')) {
            _ if text.eq_ignore_ascii_case("imagenet") => Some(Self::IMAGENET),
            (Some((low, high)), None) => {
                let low = low.parse::<f32>().ok()?;
                let high = high.parse::<f32>().ok()?;
                let std = 255.0 / (high - low);
                Self::new(&[0.0 - low * std], &[std])
            }
            (None, Some((mean, std))) => Self::new(&numbers(mean)?, &numbers(std)?),
            _ => None,
        };
        let parsed = parse().ok_or_else(|| {
            invalid!(
                "`{text}` is not 0..1, -1..1, 0..255, imagenet, or MEAN/STD such as 127.5/127.5"
            )
        })?;
        // As a statement about pixels in 0..255 this would give inputs in the hundreds or more.
        let is_fractional = text.contains('/')
            && parsed.std.iter().all(|&std| std < 1.0)
            && parsed.mean.iter().all(|&mean| mean <= 1.0);
        let scale = |values: [f32; 3]| values.map(|x| if is_fractional { 255.0 * x } else { x });
        Ok(Self { mean: scale(parsed.mean), std: scale(parsed.std) })
    }
}

impl From<Normalization> for String {
    fn from(Normalization { mean: [a, b, c], std: [x, y, z] }: Normalization) -> Self {
        format!("{a},{b},{c}/{x},{y},{z}")
    }
}

impl TryFrom<String> for Normalization {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

/// How an image gets the size of the input.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Resize {
    /// All of the image, whatever that does to its proportions.
    #[default]
    Stretch,
    /// This fraction of the largest central region with the input's proportions.
    Crop(f64),
    /// All of the image, in proportion, between black bars.
    Letterbox,
}

impl FromStr for Resize {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match (text, text.strip_prefix("crop:").map(str::parse)) {
            ("stretch", _) => Ok(Self::Stretch),
            ("letterbox", _) => Ok(Self::Letterbox),
            // 224 of 256 pixels, with which ImageNet classifiers are evaluated.
            ("crop", _) => Ok(Self::Crop(0.875)),
            (_, Some(Ok(fraction))) if fraction > 0.0 && fraction <= 1.0 => {
                Ok(Self::Crop(fraction))
            }
            _ => Err(invalid!("`{text}` is not stretch, letterbox, crop or crop:FRACTION up to 1")),
        }
    }
}

impl From<Resize> for String {
    fn from(resize: Resize) -> Self {
        match resize {
            Resize::Stretch => "stretch".to_owned(),
            Resize::Crop(fraction) => format!("crop:{fraction}"),
            Resize::Letterbox => "letterbox".to_owned(),
        }
    }
}

impl TryFrom<String> for Resize {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalizations_parse() {
        let cases = [
            ("0..1", 0.0, 255.0),
            ("-1..1", 127.5, 127.5),
            ("8/2", 8.0, 2.0),
            ("0.5/0.5", 127.5, 127.5),
        ];
        for (text, mean, std) in cases {
            assert_eq!(text.parse().ok(), Normalization::new(&[mean], &[std]), "{text}");
        }
        for text in ["1..1", "1..0", "1,2/3", "0/0", "nan/1", "auto"] {
            assert!(text.parse::<Normalization>().is_err(), "{text}");
        }
    }
}
