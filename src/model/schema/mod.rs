//! The file format as plain Rust types, generated from `schema/tflite.fbs`.
//!
//! Tables are structs and unions are enums. Enums are open, so that an operator code from a newer
//! runtime survives. Byte vectors are views of the file. Decoding checks that the bytes are well
//! formed, not that they mean anything: that is the importer's job.

#[macro_use]
mod declare;
mod flex;
mod read;
mod write;

use bytes::Bytes;

pub use flex::NumberMap;
pub use read::{Element, Field, Fields, Reader, decode};
pub use write::encode;

use crate::support::error::Result;
use write::{Staged, Writer};

/// Bytes 4 to 8 of every model.
pub const IDENTIFIER: &str = "TFL3";

/// The options table of an operator.
pub trait OptionsTable: Clone + Default {
    /// The table, if that is the one which `options` holds.
    fn of(options: &BuiltinOptions) -> Option<&Self>;
}

include!(concat!(env!("OUT_DIR"), "/tflite.rs"));
