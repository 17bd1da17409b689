//! The main job: from a file and its samples to a quantized file.

mod bundle;
mod calibration;
mod coverage;
mod job;
mod page;
mod prepare;
mod refusal;
mod samples;
pub(crate) mod settings;
mod summary;
mod unheeded;
mod warnings;

use std::io::Write;
use std::path::{Path, PathBuf};

use bytes::Bytes;

pub use summary::{Basis, Measurement, OutputError, Summary};

use crate::commands::options::Options;
use crate::commands::recipe::Recipe;
use crate::data::Data;
use crate::model::ir::Model;
use crate::runtime::ops::Form;
use crate::support::error::Result;
use crate::support::output::{check_output_path, write_atomically};
use crate::support::progress::Progress;

use crate::tflite::Bundle;
use crate::tflite::ModelFile;
use bundle::quantize_bundle;
use job::{Job, Outcome};
use settings::Settings;

/// A quantized model, or a bundle with quantized models.
pub struct Quantized {
    /// Its size, forms and measured error.
    pub summary: Summary,
    original: ModelFile,
    /// The files that the job read.
    inputs: Vec<PathBuf>,
    /// The file, in runs.
    pieces: Vec<Bytes>,
    models: Vec<QuantizedModel>,
}

/// One model that was quantized.
struct QuantizedModel {
    /// Its type, if it lies in a bundle.
    section: Option<String>,
    original: Model,
    outcome: Outcome,
}

/// Quantizes a `.tflite` model, or the models in a `.litertlm` bundle.
///
/// `data` may be empty, and activations then stay float.
///
/// ```
/// use tflite_quantize::{Data, ModelFile, Options, quantize};
///
/// let model = ModelFile::open("models/digits/model.tflite")?;
/// let samples = Data::new().path("models/digits/calibration.npz");
/// let small = quantize(&model, &samples, &Options::default(), &())?;
/// assert!(small.summary.bytes.0 < small.summary.original_bytes.0 / 2);
/// # Ok::<(), tflite_quantize::Error>(())
/// ```
///
/// # Errors
///
/// If the model, the data or the options are wrong, the target cannot run the model, a budget
/// cannot be met, or `progress` cancels.
pub fn quantize(
    file: &ModelFile,
    data: &Data,
    options: &Options,
    progress: &dyn Progress,
) -> Result<Quantized> {
    let settings = &Settings::new(options)?;
    let recipe = settings.recipe.as_ref().map(Recipe::load).transpose()?;
    let recipe = recipe.as_ref();
    let mut quantized = if Bundle::is_one(file.bytes()) {
        quantize_bundle(file, data, settings, recipe, progress)
            .map_err(|error| file.blame(error))?
    } else {
        quantize_model(file, data, settings, recipe, progress)?
    };
    quantized.inputs = data.files()?;
    quantized.inputs.extend(file.path().map(Path::to_owned));
    quantized.inputs.extend(settings.recipe.iter().map(PathBuf::from));
    quantized.inputs.extend_from_slice(&settings.statistics);
    Ok(quantized)
}

fn quantize_model(
    file: &ModelFile,
    data: &Data,
    settings: &Settings,
    recipe: Option<&Recipe>,
    progress: &dyn Progress,
) -> Result<Quantized> {
    let original = file.import()?;
    let feeds = if data.is_empty() { Vec::new() } else { data.feeds(&original)? };
    let mut outcome =
        Job { file, original: &original, feeds: &feeds, settings, recipe, progress }.run()?;
    Ok(Quantized {
        summary: std::mem::take(&mut outcome.summary),
        original: file.clone(),
        inputs: Vec::new(),
        pieces: vec![outcome.candidate.file.clone()],
        models: vec![QuantizedModel { section: None, original, outcome }],
    })
}

impl Quantized {
    /// The new file, to run, check or inspect.
    pub fn to_file(&self) -> ModelFile {
        match &self.pieces[..] {
            [whole] => ModelFile::from_bytes(whole.clone()),
            pieces => ModelFile::from_bytes(pieces.concat()),
        }
    }

    /// Writes the new file, whole or not at all.
    ///
    /// # Errors
    ///
    /// If it cannot be written, or would replace a file that the job read.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_output_path(&path)?;
        write_atomically(path, |file| {
            self.pieces.iter().try_for_each(|piece| file.write_all(piece))
        })
    }

    pub(crate) fn check_output_path(&self, path: impl AsRef<Path>) -> Result<()> {
        check_output_path(path, &self.inputs)
    }

    /// The recipe that gives every operator the form that it has here.
    pub fn recipe(&self) -> Recipe {
        let of = |QuantizedModel { original, outcome, .. }: &QuantizedModel| {
            let form = |id, at| {
                outcome
                    .candidate
                    .draft
                    .forms
                    .get(&(id, at))
                    .map_or(Form::FLOAT, |choice| choice.form)
            };
            Recipe::from_forms(
                original,
                form,
                [outcome.policy.io.inputs, outcome.policy.io.outputs],
            )
        };
        match &self.models[..] {
            [model @ QuantizedModel { section: None, .. }] => of(model),
            models => Recipe::from_sections(
                models.iter().filter_map(|model| Some((model.section.clone()?, of(model)))),
            ),
        }
    }
}
