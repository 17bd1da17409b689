//! What operators with weights have in common.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::Site;
use crate::model::schema::{
    Conv2DOptions, DepthwiseConv2DOptions, Padding, TensorType, TransposeConvOptions,
};
use crate::runtime::kernels::window::Slide;
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure};

/// The arithmetic that an operator is done in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Compute {
    /// int8 in and out, with scales fixed by calibration.
    Int8,
    /// int16 in and out, with scales fixed by calibration.
    Int16,
    /// Float in and out; the kernel quantizes its input on each call.
    Dynamic,
    /// Float throughout.
    Float,
}

impl Compute {
    /// The type of the activations.
    pub(crate) fn dtype(self) -> TensorType {
        match self {
            Self::Int8 => TensorType::INT8,
            Self::Int16 => TensorType::INT16,
            Self::Dynamic | Self::Float => TensorType::FLOAT32,
        }
    }

    pub(crate) fn is_integer(self) -> bool {
        matches!(self, Self::Int8 | Self::Int16)
    }
}

/// As `--activations` spells it.
impl Display for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Int8 => "int8",
            Self::Int16 => "int16",
            Self::Dynamic => "dynamic",
            Self::Float => "float",
        })
    }
}

/// How many weights share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Granularity {
    /// All of a tensor.
    Tensor,
    /// Those of one output channel.
    Channel,
    /// A run of this many within an output channel.
    Block(usize),
}

/// The type that weights are stored in.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum WeightType {
    /// 2-bit integers.
    Int2,
    /// 4-bit integers.
    Int4,
    /// 8-bit integers.
    #[default]
    Int8,
    /// Half-precision floats.
    Fp16,
}

impl WeightType {
    pub(crate) fn dtype(self) -> TensorType {
        match self {
            Self::Int2 => TensorType::INT2,
            Self::Int4 => TensorType::INT4,
            Self::Int8 => TensorType::INT8,
            Self::Fp16 => TensorType::FLOAT16,
        }
    }

    /// This type, or the narrowest that has `bits` if this one has fewer.
    pub(crate) fn at_least(self, bits: u32) -> Self {
        let wide_enough =
            [Self::Int2, Self::Int4, Self::Int8].into_iter().find(|dtype| dtype.bits() >= bits);
        self.max(wide_enough.unwrap_or(Self::Fp16))
    }

    pub(crate) fn bits(self) -> u32 {
        match self {
            Self::Int2 => 2,
            Self::Int4 => 4,
            Self::Int8 => 8,
            Self::Fp16 => 16,
        }
    }
}

/// As `--weights` spells it.
impl Display for WeightType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if *self == Self::Fp16 { "fp" } else { "int" }, self.bits())
    }
}

/// What becomes of one operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub compute: Compute,
    /// `None` leaves any weights in float32. Under [`Compute::Float`], others get a DEQUANTIZE.
    pub weights: Option<(WeightType, Granularity)>,
}

impl Form {
    pub const FLOAT: Self = Self { compute: Compute::Float, weights: None };
    pub const FP16: Self =
        Self { compute: Compute::Float, weights: Some((WeightType::Fp16, Granularity::Tensor)) };
}

/// A way for a kernel to take integer weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LayerForm {
    pub compute: Compute,
    pub bits: u32,
    pub granularity: Granularity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LayerKind {
    /// Weights `[O, I]`.
    Dense,
    /// Weights `[O, H, W, I / groups]`.
    Conv,
    /// Weights `[1, H, W, O]`.
    Depthwise,
    /// Weights `[O, H, W, I]`.
    Transposed,
    /// Weights `[.., K, N]`, or `[.., N, K]` with `adj_y`.
    MatMul,
    /// Rows that are looked up.
    Table,
}

/// The roles of an operator's inputs, where the one at `weights` is a constant.
#[derive(Clone, Copy)]
pub struct Layer {
    pub kind: LayerKind,
    pub input: usize,
    pub weights: usize,
    pub bias: Option<usize>,
    /// Who computes this float node correctly once it has the given form, which is never
    /// [`Compute::Float`]. Weights are symmetric and narrow, and a bias is present.
    pub runs: fn(&Site, LayerForm) -> Backends,
}

impl Layer {
    /// The axis of the weights that runs over output channels.
    pub fn channel_axis(&self, site: &Site) -> usize {
        let rank = site.optional_input(self.weights).map_or(0, |weights| weights.shape.len());
        match self.kind {
            LayerKind::Depthwise => 3,
            LayerKind::MatMul => {
                let adjoint = site.options::<crate::model::schema::BatchMatMulOptions>().adj_y;
                rank.saturating_sub(1 + usize::from(adjoint))
            }
            _ => 0,
        }
    }
}

impl LayerKind {
    /// How a convolution's window moves over an image of `[height, width]`. The image of a
    /// transposed convolution is its output.
    pub fn slides(self, site: &Site, image: [usize; 2]) -> Result<[Slide; 2]> {
        let filter = &site.input(1)?.shape;
        ensure!(filter.len() == 4, "its filter has the shape {filter:?}, not 4 axes");
        self.stepping(site).slides(image, [filter[1], filter[2]])
    }

    pub fn stepping(self, site: &Site) -> Stepping<2> {
        let (padding, strides, dilations) = match self {
            Self::Depthwise => {
                let o: DepthwiseConv2DOptions = site.options();
                (o.padding, [o.stride_h, o.stride_w], [o.dilation_h_factor, o.dilation_w_factor])
            }
            Self::Transposed => {
                let o: TransposeConvOptions = site.options();
                (o.padding, [o.stride_h, o.stride_w], [1, 1])
            }
            _ => {
                let o: Conv2DOptions = site.options();
                (o.padding, [o.stride_h, o.stride_w], [o.dilation_h_factor, o.dilation_w_factor])
            }
        };
        Stepping { padding, strides, dilations }
    }
}

/// The options that move a window along `N` axes.
#[derive(Clone, Copy)]
pub struct Stepping<const N: usize> {
    pub padding: Padding,
    pub strides: [i32; N],
    pub dilations: [i32; N],
}

impl<const N: usize> Stepping<N> {
    pub fn slides(&self, image: [usize; N], taps: [usize; N]) -> Result<[Slide; N]> {
        let mut slides = image.map(Slide::pointwise);
        for (axis, slide) in slides.iter_mut().enumerate() {
            let stride = self.strides[axis];
            let dilation = self.dilations[axis];
            *slide = Slide::new(
                image[axis],
                taps[axis],
                stride,
                dilation,
                self.padding == Padding::SAME,
            )?;
        }
        Ok(slides)
    }
}
