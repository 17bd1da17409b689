//! Post-training quantization and regression checks for TFLite/LiteRT models.
//!
//! Each command of `quantize` is one function: [`quantize`], [`check`], [`run`], [`calibrate`] and
//! [`inspect`]. They take a [`ModelFile`], [`Data`], the command's options as a struct, and a
//! [`Progress`], for which `&()` will do. They print nothing, and work on the current `rayon` pool.
//!
//! ```
//! use tflite_quantize::{CheckOptions, Data, ModelFile, Options, Target, check, quantize};
//!
//! let model = ModelFile::open("models/digits/model.tflite")?;
//! let samples = Data::new().path("models/digits/calibration.npz");
//! let options = Options { target: Target::Micro, ..Options::default() };
//! let small = quantize(&model, &samples, &options, &())?;
//!
//! let mut options = CheckOptions::default();
//! options.gates.min_sqnr = Some(20.0);
//! let test = Data::new().path("models/digits/test.npz");
//! assert!(check(&model, &small.to_file(), &test, &options, &())?.passed);
//! # Ok::<(), tflite_quantize::Error>(())
//! ```
//!
//! Samples can come from memory:
//!
//! ```
//! use tflite_quantize::{Data, ModelFile, RunOptions, Tensor, run};
//!
//! let model = ModelFile::open("models/digits/model.tflite")?;
//! let images = Data::new().array("image", Tensor::new(&[2, 8, 8, 1], &[0.5_f32; 128])?);
//! run(&model, &images, &RunOptions::default(), &(), |name, scores| {
//!     assert_eq!((name, scores.values::<f32>()?.len()), ("scores", 10));
//!     Ok(())
//! })?;
//! # Ok::<(), tflite_quantize::Error>(())
//! ```
//!
//! # Features
//!
//! Both are on by default. `cli` builds the `quantize` command, and `images` reads JPEG, PNG, WebP
//! and BMP samples.

mod error;
mod limits;
mod output;
mod partition;
mod progress;
mod size;
mod table;

mod numeric;
mod schema;

mod tensor;

mod data;
mod ir;
mod kernels;

mod ops;
mod target;

mod feed;
mod interpreter;
mod options;
mod recipe;
mod source;
mod tflite;

#[cfg(any(test, fuzzing))]
pub mod hardening;
#[cfg(test)]
mod oracle;

mod calibrate;

mod plan;
mod weights;

mod passes;
mod refit;

mod check;
mod inspect;
mod report;
mod run;

mod search;

mod pipeline;

// The wheel carries the command line, which names this crate as it does from `main.rs`.
#[cfg(feature = "python")]
extern crate self as tflite_quantize;
#[cfg(feature = "python")]
mod cli;
#[cfg(feature = "python")]
mod python;

pub use check::{
    Accuracy, ChannelScore, Channels, Check, CheckOptions, Gate, Gates, LayerScore, OutputKind,
    OutputScore, Perplexity, SampleScore, SmallChannels, check,
};
pub use data::{Data, ImageOptions, InputKey, Normalization, Resize};
pub use error::{Error, ErrorKind, Printable, Result};
pub use inspect::{Border, Breach, Inspection, LayerCost, OperatorCount, Signature, inspect};
pub use numeric::{Affine, Range};
pub use ops::WeightType;
pub use options::{Activations, Io, NamedRange, Options, RangeMethod};
pub use output::{check_output_path, write_atomically};
pub use pipeline::{
    Basis, Calibration, Measurement, OutputError, Quantized, Summary, calibrate, quantize,
};
pub use progress::Progress;
pub use recipe::Recipe;
pub use report::{FloatOperator, Report, TensorHistogram};
pub use run::{RunOptions, RunOutput, RunSummary, run, run_to_npz};
pub use schema::TensorType;
pub use size::ByteSize;
pub use source::ModelFile;
pub use target::{Rounding, Target};
pub use tensor::{Element, Tensor};
