//! Samples as users have them: arrays, images, sound, raw bytes and tables.
//!
//! Nothing here knows graphs: a reader is told only the [`Slot`] that its samples must fill. Files
//! are listed first and read on demand, so memory does not grow with the number of samples.

mod array;
pub(crate) mod classes;
mod convert;
pub(crate) mod feed;
mod item;
pub(crate) mod labels;
mod listing;
pub(crate) mod npy;
#[cfg(feature = "images")]
mod picture;
mod pixels;
mod preprocess;
mod rows;
mod series;
mod slot;
mod sound;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub(crate) use array::Spool;
pub(crate) use item::Item;
pub(crate) use listing::Listing;
pub use preprocess::{ImageOptions, Normalization, Resize};
pub(crate) use series::{Random, Samples, Series};
pub(crate) use slot::Slot;

use crate::model::tensor::Tensor;
use crate::support::error::Result;

/// Sample inputs for a model. Nothing is read until a job needs it.
///
/// Sources for the same input follow one another.
///
/// ```
/// use tflite_quantize::Data;
///
/// let data = Data::new().path("calibration.npz").limit(100);
/// let pair = Data::new().path_for("left", "left/").path_for("right", "right/");
/// ```
#[derive(Clone, Debug, Default)]
pub struct Data {
    sources: Vec<(InputKey, Source)>,
    pub(crate) images: ImageOptions,
    pub(crate) limit: Option<usize>,
    pub(crate) labels: Option<Labels>,
    /// How many, and the seed.
    pub(crate) random: Option<(usize, u64)>,
}

/// Which of a model's inputs some samples are for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum InputKey {
    /// The inputs that the data itself names, or else the model's only input.
    #[default]
    Auto,
    /// The name in the signature, the tensor's name, or `SIGNATURE/INPUT`.
    Name(String),
    /// The position among the graph's inputs.
    Position(usize),
}

impl From<&str> for InputKey {
    fn from(name: &str) -> Self {
        Self::Name(name.to_owned())
    }
}

impl From<String> for InputKey {
    fn from(name: String) -> Self {
        Self::Name(name)
    }
}

impl From<usize> for InputKey {
    fn from(position: usize) -> Self {
        Self::Position(position)
    }
}

#[derive(Clone, Debug)]
enum Source {
    Path(PathBuf),
    Stacked(Tensor),
    Samples(Vec<Tensor>),
}

#[derive(Clone, Debug)]
pub(crate) enum Labels {
    Given(Arc<[usize]>),
    File(PathBuf),
}

impl Data {
    /// No samples.
    pub fn new() -> Self {
        Self::default()
    }

    /// Seeded noise for every input, in place of any other source: a smoke test, not a measure.
    pub fn random(count: usize, seed: u64) -> Self {
        Self { random: Some((count, seed)), ..Self::default() }
    }

    /// Adds a file or a folder.
    pub fn path(self, path: impl Into<PathBuf>) -> Self {
        self.path_for(InputKey::Auto, path)
    }

    /// Adds a file or a folder for one input.
    pub fn path_for(self, input: impl Into<InputKey>, path: impl Into<PathBuf>) -> Self {
        self.with(input.into(), Source::Path(path.into()))
    }

    /// Adds an array whose first axis runs over samples.
    pub fn array(self, input: impl Into<InputKey>, stacked: Tensor) -> Self {
        self.with(input.into(), Source::Stacked(stacked.into_shared()))
    }

    /// Adds one tensor for each sample. They may differ along the input's open axes.
    pub fn samples(
        self,
        input: impl Into<InputKey>,
        samples: impl IntoIterator<Item = Tensor>,
    ) -> Self {
        let samples = samples.into_iter().map(Tensor::into_shared).collect();
        self.with(input.into(), Source::Samples(samples))
    }

    /// Says how images become tensors.
    pub fn images(self, images: ImageOptions) -> Self {
        Self { images, ..self }
    }

    /// Uses at most `count` samples, spread evenly over all of them.
    pub fn limit(self, count: usize) -> Self {
        Self { limit: Some(count), ..self }
    }

    /// Gives the class of each sample.
    pub fn labels(self, labels: impl IntoIterator<Item = usize>) -> Self {
        Self { labels: Some(Labels::Given(labels.into_iter().collect())), ..self }
    }

    /// Reads the class of each sample from an `.npy`, `.npz` or text file.
    pub fn labels_path(self, path: impl Into<PathBuf>) -> Self {
        Self { labels: Some(Labels::File(path.into())), ..self }
    }

    /// Whether no source of samples was given.
    pub fn is_empty(&self) -> bool {
        self.sources.is_empty() && self.random.is_none()
    }

    /// Every path that was given, labels included.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        let samples = self.sources.iter().filter_map(|(_, source)| match source {
            Source::Path(path) => Some(path.as_path()),
            _ => None,
        });
        samples.chain(match &self.labels {
            Some(Labels::File(path)) => Some(path.as_path()),
            _ => None,
        })
    }

    /// Every file that a job would read, those in folders too.
    ///
    /// # Errors
    ///
    /// If a folder cannot be listed, or holds no samples.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        Ok(self.paths().map(listing::files).collect::<Result<Vec<_>>>()?.concat())
    }

    fn with(mut self, input: InputKey, source: Source) -> Self {
        self.sources.push((input, source));
        self
    }

    /// One listing for each file or tensor, in the order of the samples.
    pub(crate) fn list(&self, notices: &mut Vec<String>) -> Result<Vec<Listing>> {
        let mut listings = Vec::new();
        for (key, source) in &self.sources {
            let alone = |item| Listing { key: key.clone(), folder: None, items: vec![item] };
            match source {
                Source::Path(path) => listings.extend(listing::list(key, path, notices)?),
                Source::Stacked(tensor) => listings.push(alone(Item::Stacked(tensor.clone()))),
                Source::Samples(samples) => listings.extend(
                    samples.iter().enumerate().map(|(i, one)| alone(Item::Sample(i, one.clone()))),
                ),
            }
        }
        Ok(listings)
    }
}
