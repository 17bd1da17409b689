//! Dense row-major tensors of any element type.
//!
//! Storage is untyped, so that buffers can be reused across types and data can be moved without a
//! copy of the code for each type. It is always aligned for its elements and exactly as long as the
//! shape needs. A tensor made from a file is a view of that file.

mod element;
mod pool;
mod sparse;
mod store;

use std::borrow::Cow;

use bytemuck::Pod;
use bytes::Bytes;
use half::{bf16, f16, slice::HalfFloatSliceExt};
use ndarray::{ArrayD, ArrayViewD};
use smallvec::SmallVec;

pub use element::Element;
pub use pool::Pool;
pub use store::{Store, map_file, streamed};

use crate::model::numeric::packing;
use crate::model::schema::TensorType;
use crate::support::error::{Result, ensure, invalid, unsupported};

/// The length of each axis.
pub type Shape = SmallVec<[usize; 6]>;

/// The number of elements, or `usize::MAX` if that overflows, even where another axis is empty.
pub fn element_count(shape: &[usize]) -> usize {
    let nonzero = shape.iter().try_fold(1_usize, |count, &axis| count.checked_mul(axis.max(1)));
    nonzero.map_or(usize::MAX, |count| if shape.contains(&0) { 0 } else { count })
}

/// An array of numbers with a shape.
#[derive(Clone)]
pub struct Tensor {
    dtype: TensorType,
    shape: Shape,
    storage: Storage,
}

#[derive(Clone)]
enum Storage {
    /// The first `len` bytes count.
    Owned {
        buffer: pool::Buffer,
        len: usize,
    },
    Shared(Bytes),
}

impl Tensor {
    /// A copy of `values`, which must be as many as `shape` holds.
    pub fn new<T: Element>(shape: &[usize], values: &[T]) -> Result<Self> {
        ensure!(
            values.len() == element_count(shape),
            "{} values cannot fill the shape {shape:?}",
            values.len()
        );
        let mut tensor = Pool::default().tensor(T::TYPE, shape)?;
        tensor.bytes_mut().copy_from_slice(bytemuck::cast_slice(values));
        Ok(tensor)
    }

    /// A copy of `array`, in any memory order.
    pub fn from_array<T: Element>(array: ArrayViewD<T>) -> Result<Self> {
        let standard = array.as_standard_layout();
        Self::new(array.shape(), standard.as_slice().expect("standard layout"))
    }

    /// A view of the start of `bytes`; a copy only if they are misaligned.
    pub(crate) fn shared(dtype: TensorType, shape: &[usize], bytes: &Bytes) -> Result<Self> {
        let len = dtype.bytes_for(shape)?;
        ensure!(
            len <= bytes.len(),
            "{dtype} {shape:?} needs {len} bytes, but {} are stored",
            bytes.len()
        );
        let storage = if len > 0 && bytes.as_ptr().addr().is_multiple_of(dtype.alignment()) {
            Storage::Shared(bytes.slice(..len))
        } else {
            Storage::Owned { buffer: pool::Buffer::copy_of(&bytes[..len]), len }
        };
        Ok(Self { dtype, shape: shape.into(), storage })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> TensorType {
        self.dtype
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        element_count(&self.shape)
    }

    /// Whether some axis has length zero.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The elements as stored, in the machine's byte order.
    pub fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Owned { buffer, len } => &buffer.as_ref()[..*len],
            Storage::Shared(bytes) => bytes,
        }
    }

    /// The elements, if they are of type `T`.
    pub fn values<T: Element>(&self) -> Result<&[T]> {
        ensure!(self.dtype == T::TYPE, "expected {} values, found {}", T::TYPE, self.dtype);
        Ok(self.cast())
    }

    /// The elements as an array, if they are of type `T`.
    pub fn view<T: Element>(&self) -> Result<ArrayViewD<'_, T>> {
        ArrayViewD::from_shape(&self.shape[..], self.values()?).map_err(|error| invalid!("{error}"))
    }

    /// The elements as `f32`, whatever their numeric type. Quantized codes stay codes.
    pub fn to_array(&self) -> Result<ArrayD<f32>> {
        ArrayD::from_shape_vec(&self.shape[..], self.to_f32()?.into_owned())
            .map_err(|error| invalid!("{error}"))
    }

    /// The memory that dropping the tensor is sure to free.
    pub(crate) fn owned_bytes(&self) -> usize {
        if let Storage::Owned { len, .. } = self.storage { len } else { 0 }
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        if let Storage::Shared(bytes) = &self.storage {
            self.storage =
                Storage::Owned { buffer: pool::Buffer::copy_of(bytes), len: bytes.len() };
        }
        match &mut self.storage {
            Storage::Owned { buffer, len } => &mut buffer.as_mut()[..*len],
            Storage::Shared(_) => unreachable!("the storage was just made owned"),
        }
    }

    /// The storage as `T`, which must be no wider than the elements: `u8` for BOOL, say, or `u32`
    /// to move any 4-byte type.
    pub(crate) fn cast<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self.bytes())
    }

    /// See [`Self::cast`].
    pub(crate) fn cast_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.bytes_mut())
    }

    pub(crate) fn reshaped(mut self, shape: &[usize]) -> Result<Self> {
        ensure!(element_count(shape) == self.len(), "cannot reshape {:?} to {shape:?}", self.shape);
        self.shape = shape.into();
        Ok(self)
    }

    pub(crate) fn into_bytes(self) -> Bytes {
        match self.storage {
            Storage::Owned { buffer, len } => Bytes::from_owner(buffer).slice(..len),
            Storage::Shared(bytes) => bytes,
        }
    }

    /// Whether the elements are read-only, and so stay as they are while any clone lives.
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.storage, Storage::Shared(_))
    }

    /// The same tensor, with clones that cost nothing.
    pub(crate) fn into_shared(self) -> Self {
        if self.is_empty() {
            return self;
        }
        Self {
            dtype: self.dtype,
            shape: self.shape.clone(),
            storage: Storage::Shared(self.into_bytes()),
        }
    }

    /// int8, int4 or int2 elements, one to a byte.
    pub(crate) fn to_i8(&self) -> Result<Cow<'_, [i8]>> {
        let bits = match self.dtype {
            TensorType::INT4 => 4,
            TensorType::INT2 => 2,
            _ => return self.values().map(Cow::Borrowed),
        };
        let mut codes = vec![0; self.len()];
        packing::unpack(self.bytes(), bits, &mut codes);
        Ok(codes.into())
    }

    /// Integer or boolean elements, widened: for shapes, axes and indices.
    pub(crate) fn to_i64(&self) -> Result<Vec<i64>> {
        fn widen<T: Copy + Into<i64>>(values: &[T]) -> Vec<i64> {
            values.iter().map(|&x| x.into()).collect()
        }
        Ok(match self.dtype {
            TensorType::INT64 | TensorType::UINT64 => self.cast().to_vec(),
            TensorType::INT32 => widen::<i32>(self.cast()),
            TensorType::UINT32 => widen::<u32>(self.cast()),
            TensorType::INT16 => widen::<i16>(self.cast()),
            TensorType::UINT16 => widen::<u16>(self.cast()),
            TensorType::UINT8 | TensorType::BOOL => widen::<u8>(self.cast()),
            TensorType::INT8 | TensorType::INT4 | TensorType::INT2 => widen(&self.to_i8()?),
            other => return Err(unsupported!("expected integers, found {other}")),
        })
    }

    /// Numeric elements as `f32`, with no scale applied.
    pub(crate) fn to_f32(&self) -> Result<Cow<'_, [f32]>> {
        Ok(match self.dtype {
            TensorType::FLOAT32 => Cow::Borrowed(self.cast()),
            TensorType::FLOAT16 => self.cast::<f16>().to_f32_vec().into(),
            TensorType::BFLOAT16 => self.cast::<bf16>().to_f32_vec().into(),
            TensorType::FLOAT64 => self.cast::<f64>().iter().map(|&x| x as f32).collect(),
            TensorType::INT8 | TensorType::INT4 | TensorType::INT2 => {
                self.to_i8()?.iter().map(|&x| f32::from(x)).collect()
            }
            _ => self.to_i64()?.into_iter().map(|x| x as f32).collect(),
        })
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, &self.shape, self.bytes()) == (other.dtype, &other.shape, other.bytes())
    }
}

impl std::fmt::Debug for Tensor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {:?}", self.dtype, self.shape)
    }
}
