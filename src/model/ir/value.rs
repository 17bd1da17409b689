//! What flows along an edge: a tensor's type, and its contents if it is a constant.

use std::sync::Arc;

use bytes::Bytes;

use super::ValueId;
use crate::model::numeric::Affine;
use crate::model::schema::{SparsityParameters, TensorType, VariantSubType};
use crate::model::tensor::{Shape, Tensor, element_count};
use crate::support::error::{Context, Result, invalid};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Value {
    pub name: Arc<str>,
    pub dtype: TensorType,
    /// The shape as stored. Axes that `shape_signature` marks with -1 may differ at run time.
    pub shape: Shape,
    pub shape_signature: Vec<i32>,
    pub has_rank: bool,
    pub quantization: Option<Arc<Quantization>>,
    /// The bytes of a constant. Values that share a buffer have the same pointer here.
    pub data: Option<Bytes>,
    /// Recurrent state, which its operator updates in place.
    pub is_variable: bool,
    pub rarities: Option<Arc<Rarities>>,
}

/// What few tensors have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rarities {
    pub sparsity: Option<SparsityParameters>,
    pub variants: Vec<VariantSubType>,
    pub external_buffer: u32,
}

/// How codes map to real numbers: one scale, one for each slice along `axis`, or by `details`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quantization {
    pub scales: Vec<f32>,
    pub zero_points: Vec<i64>,
    pub axis: usize,
    pub details: Details,
    /// Ranges that a converter recorded. No runtime reads them.
    pub min: Vec<f32>,
    pub max: Vec<f32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Details {
    #[default]
    None,
    Custom(Bytes),
    /// One scale for each run of `block_size` elements along the last axis.
    Blockwise {
        scales: ValueId,
        zero_points: Option<ValueId>,
        block_size: usize,
        block_shape: Vec<i32>,
    },
    MultiAxis {
        scales: ValueId,
        zero_points: Option<ValueId>,
        block_size: i32,
        axes: Vec<i32>,
    },
}

impl Quantization {
    pub fn symmetric(scales: Vec<f32>, axis: usize) -> Self {
        Self { zero_points: vec![0; scales.len()], scales, axis, ..Self::default() }
    }

    /// The tensors that hold scales and zero points. No operator lists them.
    pub fn parameter_values(&self) -> impl Iterator<Item = ValueId> {
        let values = match self.details {
            Details::Blockwise { scales, zero_points, .. }
            | Details::MultiAxis { scales, zero_points, .. } => [Some(scales), zero_points],
            _ => [None, None],
        };
        values.into_iter().flatten()
    }
}

impl From<Affine> for Quantization {
    fn from(affine: Affine) -> Self {
        let zero_points = vec![affine.zero_point.into()];
        Self { scales: vec![affine.scale], zero_points, ..Self::default() }
    }
}

impl Value {
    pub fn new(name: impl Into<Arc<str>>, dtype: TensorType, shape: &[usize]) -> Self {
        Self { name: name.into(), dtype, shape: shape.into(), has_rank: true, ..Self::default() }
    }

    pub fn constant(name: impl Into<Arc<str>>, tensor: Tensor) -> Self {
        let value = Self::new(name, tensor.dtype(), tensor.shape());
        Self { data: Some(tensor.into_bytes()), ..value }
    }

    /// An activation with this value's shape, named after it.
    pub fn sibling(&self, suffix: &str, dtype: TensorType) -> Self {
        Self {
            shape_signature: self.shape_signature.clone(),
            has_rank: self.has_rank,
            ..Self::new(format!("{}{suffix}", self.name), dtype, &self.shape)
        }
    }

    pub fn quantized(self, quantization: impl Into<Quantization>) -> Self {
        Self { quantization: Some(Arc::new(quantization.into())), ..self }
    }

    pub fn len(&self) -> usize {
        element_count(&self.shape)
    }

    pub fn is_constant(&self) -> bool {
        self.data.is_some()
    }

    pub fn is_float(&self) -> bool {
        self.dtype == TensorType::FLOAT32
    }

    /// Whether the elements are codes that stand for real numbers.
    pub fn is_quantized(&self) -> bool {
        let has_scales = |q: &Arc<Quantization>| !q.scales.is_empty() || q.details != Details::None;
        (self.dtype.codes().is_some() || self.dtype == TensorType::INT64)
            && self.quantization.as_ref().is_some_and(has_scales)
    }

    /// Whether the elements are real numbers, as floats or as codes.
    pub fn is_real(&self) -> bool {
        self.is_float() || self.is_quantized()
    }

    /// Whether the file gives the shape. Converters store none for a result of unknown rank, and old
    /// ones do not tell that from a scalar's.
    pub fn has_shape(&self) -> bool {
        self.has_rank || self.is_constant() || !self.shape.is_empty()
    }

    pub fn has_static_shape(&self) -> bool {
        self.has_shape() && !self.shape_signature.contains(&-1)
    }

    pub fn sparsity(&self) -> Option<&SparsityParameters> {
        self.rarities.as_ref()?.sparsity.as_ref()
    }

    /// How the elements map to real numbers, if they are codes. Float weights may carry scales too.
    pub fn coding(&self) -> Option<&Quantization> {
        if self.is_quantized() { self.quantization.as_deref() } else { None }
    }

    /// The scale and zero point of a value that is quantized as a whole.
    pub fn affine(&self) -> Option<Affine> {
        let quantization = self.coding()?;
        match (&quantization.scales[..], &quantization.zero_points[..]) {
            (&[scale], &[zero_point]) => Some(Affine::new(scale, zero_point as i32)),
            _ => None,
        }
    }

    /// The contents of a constant, as a view of the file where that is possible.
    pub fn tensor(&self) -> Result<Tensor> {
        let place = || format!("tensor `{}`", self.name);
        let data = self.data.as_ref().ok_or_else(|| invalid!("it is not a constant")).at(place)?;
        match self.sparsity() {
            Some(sparsity) => Tensor::densified(self.dtype, &self.shape, sparsity, data),
            None => Tensor::shared(self.dtype, &self.shape, data),
        }
        .at(place)
    }

    /// Equal for constants that read the same bytes, in whichever graph.
    pub fn buffer_key(&self) -> Option<(usize, usize)> {
        self.data.as_ref().map(|data| (data.as_ptr().addr(), data.len()))
    }
}
