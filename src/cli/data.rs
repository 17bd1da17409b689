//! The options that say how samples are read, shared by every job that takes data.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use tflite_quantize::{Data, ImageOptions};

#[derive(clap::Args)]
#[command(next_help_heading = "Reading samples")]
pub struct DataArgs {
    /// Use only N samples, spread evenly over the data
    #[arg(long, value_name = "N")]
    samples: Option<NonZeroUsize>,
    /// The class of each sample: an .npy file, or text with one number to a line
    #[arg(long, value_name = "PATH")]
    labels: Option<PathBuf>,
    #[command(flatten)]
    images: ImageOptions,
}

impl DataArgs {
    /// The data at `sources`, each of the form `[INPUT=]PATH`.
    pub fn data(&self, sources: &[impl AsRef<Path>]) -> Data {
        let mut data = Data::new().images(self.images.clone());
        for source in sources.iter().map(AsRef::as_ref) {
            // A path may itself hold `=`.
            data = match source.to_str().and_then(|text| text.split_once('=')) {
                Some((input, path)) if !source.exists() => data.path_for(input, path),
                _ => data.path(source),
            };
        }
        if let Some(count) = self.samples {
            data = data.limit(count.get());
        }
        if let Some(path) = &self.labels {
            data = data.labels_path(path);
        }
        data
    }
}
