//! Damaged input must end in an error: never in a panic, a hang or runaway memory.
//!
//! The functions here take any bytes as far into the library as they will go. The targets in
//! `fuzz/` call them, and so does the seeded mutation test.

#[cfg(test)]
mod campaign;
#[cfg(test)]
mod mutate;

use bytes::Bytes;

use crate::error::{Result, ensure};
use crate::{Data, ModelFile, Rounding, RunOptions, run, tflite};

/// Users bring their own samples, so a damaged input shape is refused rather than filled with noise.
const MOST_INPUT_ELEMENTS: usize = 1 << 18;

/// Reads a model, writes it back, and runs it.
pub fn model(bytes: &[u8]) -> Result<()> {
    let file = ModelFile::from_bytes(Bytes::copy_from_slice(bytes));
    let model = file.import()?;
    if let Ok(exported) = tflite::export(&model) {
        tflite::import(&exported).expect("what was exported can be imported");
    }
    for entry in model.entries() {
        let small =
            |port: &crate::ir::Port| model[entry.graph][port.value].len() <= MOST_INPUT_ELEMENTS;
        ensure!(entry.inputs.iter().all(small), "an input is too large to fill with noise");
    }
    let kernels = if bytes.len() & 4 == 0 { Rounding::Reference } else { Rounding::Micro };
    run(&file, &Data::random(1, 0), &RunOptions { kernels }, &(), |_, _| Ok(())).map(drop)
}
