//! Buffers that one worker reuses, so that running a sample touches no fresh pages.

use bytemuck::{Pod, Zeroable};

use super::{Storage, Tensor};
use crate::model::schema::TensorType;
use crate::support::error::{Result, ensure, invalid};
use crate::support::limits;

const LINE: usize = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; LINE]);

#[derive(Clone)]
pub(super) struct Buffer(Vec<CacheLine>);

impl Buffer {
    pub(super) fn zeroed(len: usize) -> Self {
        Self(bytemuck::zeroed_vec(len.div_ceil(LINE)))
    }

    pub(super) fn copy_of(bytes: &[u8]) -> Self {
        let mut buffer = Self::zeroed(bytes.len());
        buffer.as_mut()[..bytes.len()].copy_from_slice(bytes);
        buffer
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// Free buffers, the most recently used last.
#[derive(Default)]
pub struct Pool {
    free: Vec<Buffer>,
    /// The most bytes that a tensor can plausibly need, where that is known.
    pub ceiling: Option<usize>,
}

impl Pool {
    /// Tensors that come from elsewhere would otherwise pile up here.
    const MOST_BUFFERS: usize = 64;

    /// A tensor on a cache-line boundary, whose contents are left over from earlier use.
    pub fn tensor(&mut self, dtype: TensorType, shape: &[usize]) -> Result<Tensor> {
        let len = dtype.bytes_for(shape)?;
        ensure!(
            len <= limits::TENSOR_BYTES
                && shape.len() <= limits::RANK
                // An empty tensor takes no bytes, but kernels still multiply its lengths.
                && shape.iter().all(|&axis| axis <= limits::TENSOR_BYTES),
            "a tensor of shape {shape:?} is past the limit of {} GiB or {} axes",
            limits::TENSOR_BYTES >> 30,
            limits::RANK
        );
        ensure!(
            self.ceiling.is_none_or(|ceiling| len <= ceiling),
            "it needs a tensor of shape {shape:?}, far larger than any that the file declares; \
             the file may be damaged"
        );
        let lines = len.div_ceil(LINE);
        // The last one that fits is the likeliest to be in cache.
        let fits = |buffer: &Buffer| (lines..=4 * lines).contains(&buffer.0.len());
        let buffer = match self.free.iter().rposition(fits) {
            Some(index) => self.free.remove(index),
            None => Buffer(
                bytemuck::try_zeroed_vec(lines)
                    .map_err(|()| invalid!("out of memory for a tensor of shape {shape:?}"))?,
            ),
        };
        Ok(Tensor { dtype, shape: shape.into(), storage: Storage::Owned { buffer, len } })
    }

    pub fn zeros(&mut self, dtype: TensorType, shape: &[usize]) -> Result<Tensor> {
        let mut tensor = self.tensor(dtype, shape)?;
        tensor.bytes_mut().fill(0);
        Ok(tensor)
    }

    /// A copy of `source`, or another view of it if it is shared.
    pub fn copy(&mut self, source: &Tensor) -> Result<Tensor> {
        if let Storage::Shared(_) = source.storage {
            return Ok(source.clone());
        }
        let mut tensor = self.tensor(source.dtype, &source.shape)?;
        tensor.bytes_mut().copy_from_slice(source.bytes());
        Ok(tensor)
    }

    pub fn recycle(&mut self, tensor: Tensor) {
        if let Storage::Owned { buffer, .. } = tensor.storage {
            if self.free.len() == Self::MOST_BUFFERS {
                self.free.remove(0);
            }
            self.free.push(buffer);
        }
    }
}
