//! Post-training quantization and regression checks for TFLite/LiteRT models.

#![allow(dead_code, unused_imports)]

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
