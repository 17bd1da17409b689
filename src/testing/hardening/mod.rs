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
use fastrand::Rng;
use serde_json::Value as Json;
use xxhash_rust::xxh3::xxh3_64;

use crate::model::ir::Port;
use crate::support::error::{Result, ensure, invalid};
use crate::tflite::{self, Bundle};
use crate::{
    Activations, CheckOptions, Data, ModelFile, Options, Recipe, Report, Rounding, RunOptions,
    Target, WeightType, check, inspect,
};

/// Users bring their own samples, so a damaged input shape is refused, not filled with noise.
const MOST_INPUT_ELEMENTS: usize = 1 << 18;

/// Reads a model, describes it, writes it back and runs it. Some are also quantized or checked.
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
    let data = Data::random(1, 0);
    let mut random = Rng::with_seed(xxh3_64(bytes));
    if random.u8(..3) == 0 {
        // The target may refuse a model that runs.
        drop(quantize_somehow(&file, &mut random));
    }
    let kernels = if random.bool() { Rounding::Reference } else { Rounding::Micro };
    let options = RunOptions { kernels };
    crate::run(&file, &data, &options, &(), |_, _| Ok(()))?;
    if random.u8(..9) == 0 {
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
    recipe.for_section(Some("default")).unwrap_or(&recipe).resolve(&digits().import()?).map(drop)
}

/// Reads statistics, ours or litert-quantizer's, and quantizes a model with them.
pub fn statistics(bytes: &[u8]) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, bytes)?;
    let options = Options { statistics: vec![file.path().to_owned()], ..Options::default() };
    quantize(&digits(), &Data::new(), &options)
}

fn digits() -> ModelFile {
    ModelFile::from_bytes(&include_bytes!("../../../models/digits/model.tflite")[..])
}

fn quantize(file: &ModelFile, data: &Data, options: &Options) -> Result<()> {
    let quantized = crate::quantize(file, data, options, &())?;
    quantized.to_file().import().expect("what was quantized can be imported");
    black_box(quantized.summary.to_string());
    Ok(())
}

/// Quantizes in one of the ways that take different paths through the library.
fn quantize_somehow(file: &ModelFile, random: &mut Rng) -> Result<()> {
    let mut data = Data::random(4, 0);
    let mut options = Options::default();
    match random.u8(..8) {
        0 => {}
        1 => data = Data::new(),
        2 => (options.fast, options.activations) = (true, Activations::Int16),
        3 => (options.fast, options.target) = (true, Target::Micro),
        4 => (options.fast, options.integer_only) = (true, true),
        5 => (data, options.weights) = (Data::new(), Some(WeightType::Fp16)),
        6 => options.weights = Some(WeightType::Int4),
        _ => options.fast = true,
    }
    quantize(file, &data, &options)
}
