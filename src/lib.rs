//! Post-training quantization and regression checks for TFLite/LiteRT models.

#![allow(dead_code, unused_imports)]

mod error;
mod limits;
mod progress;

mod numeric;
mod schema;

mod tensor;

mod ir;
mod kernels;

mod ops;
mod target;

mod interpreter;
mod tflite;

pub use error::{Error, ErrorKind, Printable, Result};
pub use numeric::{Affine, Range};
pub use progress::Progress;
pub use schema::TensorType;
pub use target::{Rounding, Target};
pub use tensor::{Element, Tensor};
