//! Element types and their sizes.

use bytemuck::Pod;
use half::{bf16, f16};
use num_complex::Complex32;

use super::element_count;
use crate::model::numeric::Codes;
use crate::model::schema::TensorType;
use crate::support::error::{Result, unsupported};

/// A Rust type that a [`Tensor`](super::Tensor) can hold.
pub trait Element: Pod + Send + Sync {
    /// The file format's name for the type.
    const TYPE: TensorType;
}

macro_rules! elements {
    ($($type:ty => $name:ident),*) => {
        $(impl Element for $type { const TYPE: TensorType = TensorType::$name; })*
    };
}

elements!(
    f32 => FLOAT32, f64 => FLOAT64, f16 => FLOAT16, bf16 => BFLOAT16, Complex32 => COMPLEX64,
    i8 => INT8, i16 => INT16, i32 => INT32, i64 => INT64,
    u8 => UINT8, u16 => UINT16, u32 => UINT32, u64 => UINT64
);

impl TensorType {
    /// The bits of one element; none for strings, variants and unknown types.
    pub(crate) fn bits(self) -> Option<usize> {
        Some(match self {
            Self::INT2 => 2,
            Self::INT4 | Self::UINT4 => 4,
            Self::INT8 | Self::UINT8 | Self::BOOL | Self::FLOAT8_E4M3FN | Self::FLOAT8_E5M2 => 8,
            Self::INT16 | Self::UINT16 | Self::FLOAT16 | Self::BFLOAT16 => 16,
            Self::INT32 | Self::UINT32 | Self::FLOAT32 | Self::RESOURCE => 32,
            Self::INT64 | Self::UINT64 | Self::FLOAT64 | Self::COMPLEX64 => 64,
            Self::COMPLEX128 => 128,
            _ => return None,
        })
    }

    pub(crate) fn is_float(self) -> bool {
        matches!(self, Self::FLOAT16 | Self::BFLOAT16 | Self::FLOAT32 | Self::FLOAT64)
    }

    pub(super) fn alignment(self) -> usize {
        self.bits().map_or(1, |bits| bits.div_ceil(8))
    }

    /// The bytes of a tensor of this type; `usize::MAX / 8` or more if that overflows.
    pub(crate) fn bytes_for(self, shape: &[usize]) -> Result<usize> {
        let bits = self.bits().ok_or_else(|| unsupported!("{self} tensors cannot be computed"))?;
        Ok(element_count(shape).saturating_mul(bits).div_ceil(8))
    }

    /// The codes of a type that quantized tensors use.
    pub(crate) fn codes(self) -> Option<Codes> {
        match self {
            Self::UINT8 => Some(Codes::UINT8),
            Self::INT2 | Self::INT4 | Self::INT8 | Self::INT16 | Self::INT32 => {
                Some(Codes::signed(self.bits()? as u32))
            }
            _ => None,
        }
    }
}
