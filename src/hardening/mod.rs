//! Damaged input must end in an error: never in a panic, a hang or runaway memory.
//!
//! The functions here take any bytes as far into the library as they will go. The targets in
//! `fuzz/` call them, and so does the seeded mutation test.

#[cfg(test)]
mod campaign;
#[cfg(test)]
mod mutate;
#[cfg(test)]
mod refusals;

use std::hint::black_box;

use bytes::Bytes;
use serde_json::Value as Json;

use crate::error::{Result, ensure, invalid};
use crate::ir::Port;
use crate::tflite::{self, Bundle};
use crate::{CheckOptions, Data, ModelFile, Recipe, Report, Rounding, RunOptions, check, inspect};

/// Users bring their own samples, so a damaged input shape is refused, not filled with noise.
const MOST_INPUT_ELEMENTS: usize = 1 << 18;

/// Reads a model, describes it, writes it back, runs it, and compares it with itself.
pub fn model(bytes: &[u8]) -> Result<()> {
    let file = ModelFile::from_bytes(Bytes::copy_from_slice(bytes));
    let model = file.import()?;
    black_box((inspect(&file)?.to_string(), Report::new(&file, &file)?.to_html()));
    if let Ok(exported) = tflite::export(&model) {
        tflite::import(&exported).expect("what was exported can be imported");
    }
    for entry in model.entries() {
        let is_small = |port: &Port| model[entry.graph][port.value].len() <= MOST_INPUT_ELEMENTS;
        ensure!(entry.inputs.iter().all(is_small), "an input is too large to fill with noise");
    }
    // The bytes choose the options, so that a finding can be repeated from its file alone.
    let (data, choice) = (Data::random(1, 0), xxhash_rust::xxh3::xxh3_64(bytes));
    let kernels = if choice.is_multiple_of(2) { Rounding::Reference } else { Rounding::Micro };
    let options = RunOptions { kernels };
    crate::run(&file, &data, &options, &(), |_, _| Ok(()))?;
    if choice.is_multiple_of(9) {
        let options = CheckOptions { layers: true, run: options, ..CheckOptions::default() };
        black_box(check(&file, &file, &data, &options, &())?.to_string());
    }
    Ok(())
}

/// Reads a bundle, writes it back, and tries its models.
pub fn bundle(bytes: &[u8]) -> Result<()> {
    let bundle = Bundle::parse(&Bytes::copy_from_slice(bytes))?;
    black_box(bundle.pieces());
    let mut models = bundle.sections.iter().filter(|section| section.is_model);
    models.try_for_each(|section| model(&section.bytes))
}

/// Reads a recipe, writes it back, and applies it to a model.
pub fn recipe(bytes: &[u8]) -> Result<()> {
    let text = str::from_utf8(bytes).map_err(|error| invalid!("{error}"))?;
    if let Ok(Json::Object(sections)) = serde_json::from_str(text) {
        ensure!(!sections.values().any(Json::is_string), "a section could name any file");
    }
    let recipe = Recipe::from_json(text)?;
    Recipe::from_json(&recipe.to_json()).expect("what was written can be read");
    let digits = ModelFile::from_bytes(&include_bytes!("../../models/digits/model.tflite")[..]);
    recipe.for_section(Some("default")).unwrap_or(&recipe).resolve(&digits.import()?).map(drop)
}

/// Reads the statistics that litert-quantizer saves.
pub fn ranges(bytes: &[u8]) -> Result<()> {
    crate::recipe::calibration_ranges(bytes).map(drop)
}
