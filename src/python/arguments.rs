//! Models and samples as `_arguments.py` hands them over. Memory is borrowed, not copied.

use std::path::PathBuf;

use bytes::Bytes;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;

use super::job::interruptible;
use super::keywords::{self, Keywords};
use crate::data::{Item, labels};
use crate::support::error::{Result, invalid};
use crate::{Data, InputKey, ModelFile, Progress, Tensor, TensorType};

/// Contiguous memory that a Python object exports.
struct Exported(PyUntypedBuffer);

impl AsRef<[u8]> for Exported {
    fn as_ref(&self) -> &[u8] {
        match self.0.len_bytes() {
            0 => &[],
            // SAFETY: the buffer is contiguous, and its owner can neither free nor move it while it
            // is exported. As with NumPy's own routines, callers must not write to it meanwhile.
            len => unsafe { std::slice::from_raw_parts(self.0.buf_ptr().cast(), len) },
        }
    }
}

fn borrowed(object: &Bound<'_, PyAny>) -> PyResult<Bytes> {
    let buffer = PyUntypedBuffer::get(object)?;
    match buffer.is_c_contiguous() {
        true => Ok(Bytes::from_owner(Exported(buffer))),
        false => Err(PyBufferError::new_err("the buffer is not contiguous")),
    }
}

#[derive(FromPyObject)]
enum Contents {
    Memory(#[pyo3(from_py_with = borrowed)] Bytes),
    Path(PathBuf),
}

/// A file, and the section to use if it is a bundle.
#[derive(FromPyObject)]
pub struct Model(Contents, Option<String>);

impl Model {
    pub fn open(self) -> Result<ModelFile> {
        let file = match self.0 {
            Contents::Memory(bytes) => ModelFile::from_bytes(bytes),
            Contents::Path(path) => ModelFile::open(path)?,
        };
        Ok(file.section(self.1))
    }
}

/// NumPy's name for the type, the shape, and the elements.
#[derive(FromPyObject)]
struct Array(String, Vec<usize>, #[pyo3(from_py_with = borrowed)] Bytes);

impl Array {
    fn tensor(&self) -> Result<Tensor> {
        let Self(dtype, shape, elements) = self;
        let named = TensorType::NAMED.iter().find(|(name, _)| name.eq_ignore_ascii_case(dtype));
        let named = named.ok_or_else(|| invalid!("no TFLite tensor holds {dtype} values"))?;
        Tensor::shared(named.1, shape, elements)
    }
}

#[derive(FromPyObject)]
enum Source {
    Path(PathBuf),
    Stacked(Array),
    Samples(Vec<Array>),
}

#[derive(FromPyObject)]
enum Key {
    Name(String),
    Position(usize),
}

/// All that a job takes beside its models.
#[derive(FromPyObject)]
pub struct Request {
    sources: Vec<(Option<Key>, Source)>,
    labels: Option<Source>,
    samples: Option<usize>,
    /// Zero for one on each core.
    pub threads: usize,
    /// The other keyword arguments, as a JSON object.
    options: String,
}

impl Request {
    /// Runs `job` on the data and the options of this request.
    pub fn run<O: Keywords + Sync, T: Send>(
        self,
        py: Python<'_>,
        job: impl FnOnce(&Data, &O, &dyn Progress) -> Result<T> + Send,
    ) -> PyResult<T> {
        let (options, images) = keywords::parse(&self.options)?;
        let threads = self.threads;
        let data = self.into_data()?.images(images);
        interruptible(py, threads, |progress| job(&data, &options, progress))
    }

    fn into_data(self) -> Result<Data> {
        let mut data = Data::new();
        for (key, source) in self.sources {
            let key = match key {
                None => InputKey::Auto,
                Some(Key::Name(name)) => name.into(),
                Some(Key::Position(position)) => position.into(),
            };
            data = match source {
                Source::Path(path) => data.path_for(key, path),
                Source::Stacked(array) => data.array(key, array.tensor()?),
                Source::Samples(arrays) => {
                    data.samples(key, arrays.iter().map(Array::tensor).collect::<Result<Vec<_>>>()?)
                }
            };
        }
        if let Some(count) = self.samples {
            data = data.limit(count);
        }
        Ok(match self.labels {
            None => data,
            Some(Source::Path(path)) => data.labels_path(path),
            Some(Source::Stacked(array)) => {
                data.labels(labels::read(&Item::Stacked(array.tensor()?))?)
            }
            Some(Source::Samples(_)) => return Err(invalid!("the labels must be one array")),
        })
    }
}
