//! The contents of one file as a block of numbers, from which samples are cut.

use std::io::{BufWriter, Write};
use std::sync::LazyLock;

use bytes::Bytes;
use memmap2::Mmap;
use tempfile::{SpooledData, SpooledTempFile};

use crate::model::schema::TensorType;
use crate::model::tensor::{Pool, Shape, Tensor, element_count, streamed};
use crate::support::error::{Result, ensure};

type Load = Box<dyn FnOnce() -> Result<Bytes> + Send>;

pub struct Array {
    pub dtype: TensorType,
    pub shape: Shape,
    /// The first axis varies fastest.
    pub fortran: bool,
    pub big_endian: bool,
    /// What the user should know about how the file was read.
    pub notice: Option<String>,
    /// The class of each sample, if the file gives them.
    pub classes: Vec<String>,
    contents: LazyLock<Result<Bytes>, Load>,
}

impl Array {
    /// An array that is loaded when the first sample is cut, as counting samples must stay cheap.
    pub fn lazy(
        dtype: TensorType,
        shape: &[usize],
        load: impl FnOnce() -> Result<Bytes> + Send + 'static,
    ) -> Self {
        let contents = LazyLock::new(Box::new(load) as Load);
        Self {
            dtype,
            shape: shape.into(),
            fortran: false,
            big_endian: false,
            notice: None,
            classes: Vec::new(),
            contents,
        }
    }

    pub fn of(tensor: Tensor) -> Self {
        Self::lazy(tensor.dtype(), &Shape::from(tensor.shape()), || Ok(tensor.into_bytes()))
    }

    pub fn whole(&self) -> Result<Tensor> {
        self.piece(0, &self.shape)
    }

    /// Piece `index` of the row-major elements, cut into pieces of the given shape.
    pub fn piece(&self, index: usize, shape: &[usize]) -> Result<Tensor> {
        let bytes = self.contents.as_ref().map_err(Clone::clone)?;
        let width = self.dtype.bytes_for(&[])?;
        let count = element_count(shape);
        let first = index.saturating_mul(count);
        ensure!(
            self.dtype.bytes_for(&self.shape)? <= bytes.len()
                && first.saturating_add(count) <= element_count(&self.shape),
            "the file is truncated, or has changed since it was opened"
        );
        let mut piece = match self.fortran {
            false if count == element_count(&self.shape) => {
                Tensor::shared(self.dtype, shape, bytes)?
            }
            false => Tensor::shared(
                self.dtype,
                shape,
                &streamed(bytes.slice(first * width..(first + count) * width)),
            )?,
            true => {
                let mut piece = Pool::default().tensor(self.dtype, shape)?;
                for (at, element) in piece.bytes_mut().chunks_exact_mut(width).enumerate() {
                    element
                        .copy_from_slice(&bytes[self.column_major(first + at) * width..][..width]);
                }
                piece
            }
        };
        if self.big_endian {
            let word = if self.dtype == TensorType::COMPLEX64 { 4 } else { width };
            piece.bytes_mut().chunks_exact_mut(word).for_each(<[u8]>::reverse);
        }
        Ok(piece)
    }

    fn column_major(&self, mut row_major: usize) -> usize {
        self.shape.iter().rev().fold(0, |position, &axis| {
            let coordinate = row_major % axis;
            row_major /= axis;
            position * axis + coordinate
        })
    }
}

/// Bytes that stay in memory while they are few, and move to a nameless file when they grow.
pub struct Spool(BufWriter<SpooledTempFile>);

impl Default for Spool {
    fn default() -> Self {
        Self(BufWriter::with_capacity(1 << 16, SpooledTempFile::new(2 << 20)))
    }
}

impl Spool {
    pub fn into_bytes(self) -> Result<Bytes> {
        Ok(match self.0.into_inner().map_err(|error| error.into_error())?.into_inner() {
            SpooledData::InMemory(cursor) => cursor.into_inner().into(),
            // SAFETY: the file has no name, and this was the only handle that could write to it.
            SpooledData::OnDisk(file) => Bytes::from_owner(unsafe { Mmap::map(&file)? }),
        })
    }
}

impl Write for Spool {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.write(bytes).map_err(|error| {
            let folder = std::env::temp_dir();
            let message = format!("a temporary file in {}: {error}", folder.display());
            std::io::Error::new(error.kind(), message)
        })
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.0.flush()
    }
}
