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

mod commands;
mod data;
mod measure;
mod model;
mod quantizer;
mod runtime;
mod support;
#[cfg(any(test, fuzzing))]
mod testing;
mod tflite;

// The wheel carries the command line, which names this crate as it does from `main.rs`.
#[cfg(feature = "python")]
extern crate self as tflite_quantize;
#[cfg(feature = "python")]
mod cli;
#[cfg(feature = "python")]
mod python;

pub use commands::calibrate::{Calibration, calibrate};
pub use commands::check::{Check, CheckOptions, Gate, Gates, LayerScore, SampleScore, check};
pub use commands::inspect::{
    Border, Breach, Inspection, LayerCost, OperatorCount, Signature, inspect,
};
pub use commands::options::{Activations, Options};
pub use commands::quantize::{Basis, Measurement, OutputError, Quantized, Summary, quantize};
pub use commands::recipe::Recipe;
pub use commands::report::{FloatOperator, Report, TensorHistogram};
pub use commands::run::{RunOptions, RunOutput, RunSummary, run, run_to_npz};
pub use data::{Data, ImageOptions, InputKey, Normalization, Resize};
pub use measure::{
    Accuracy, ChannelScore, Channels, OutputKind, OutputScore, Perplexity, SmallChannels,
    Unmeasured,
};
pub use model::numeric::{Affine, Range};
pub use model::schema::TensorType;
pub use model::tensor::{Element, Tensor};
pub use quantizer::methods::{MethodReport, MethodStatus};
pub use quantizer::request::{Io, NamedRange, RangeMethod};
pub use runtime::ops::{Effect, WeightType};
pub use runtime::target::{Rounding, Target};
pub use support::error::{Error, ErrorKind, Printable, Result};
pub use support::output::{check_output_path, write_atomically};
pub use support::progress::Progress;
pub use support::size::ByteSize;
#[cfg(any(test, fuzzing))]
pub use testing::hardening;
pub use tflite::ModelFile;
