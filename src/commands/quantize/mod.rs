//! The main job: from a file and its samples to a quantized file.

mod job;
mod page;
mod refusal;
mod samples;
mod statistics;
mod summary;

use std::io::Write;
use std::path::Path;

use bytes::Bytes;

pub use statistics::{Calibration, calibrate};
pub use summary::{Basis, Measurement, OutputError, Summary};

use crate::commands::options::Options;
use crate::commands::recipe::Recipe;
use crate::data::Data;
use crate::model::ir::Model;
use crate::runtime::ops::Form;
use crate::support::error::{Context, Result, ensure};
use crate::support::output::write_atomically;
use crate::support::progress::Progress;
use crate::support::size::ByteSize;
use crate::tflite::ModelFile;
use crate::tflite::{Bundle, SECTION_ALIGNMENT};
use job::{Job, Outcome, check_data};

/// A quantized model, or a bundle with quantized models.
pub struct Quantized {
    /// Its size, forms and measured error.
    pub summary: Summary,
    original: ModelFile,
    /// The file, in runs.
    pieces: Vec<Bytes>,
    parts: Vec<Part>,
}

/// One model that was quantized.
struct Part {
    /// Its type, if it lies in a bundle.
    section: Option<String>,
    source: Model,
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
    options.validate()?;
    let recipe = options.recipe.as_ref().map(Recipe::load).transpose()?;
    if Bundle::is_one(file.bytes()) {
        return quantize_bundle(file, data, options, recipe.as_ref(), progress)
            .map_err(|error| file.blame(error));
    }
    let source = file.import()?;
    let feeds = if data.is_empty() { Vec::new() } else { data.feeds(&source)? };
    check_data(options, &feeds)?;
    let mut outcome =
        Job { file, source: &source, feeds, options, recipe: recipe.as_ref(), progress }.run()?;
    let summary = std::mem::take(&mut outcome.summary);
    let pieces = vec![outcome.candidate.file.clone()];
    Ok(Quantized {
        summary,
        original: file.clone(),
        pieces,
        parts: vec![Part { section: None, source, outcome }],
    })
}

/// Samples go to each model that they fit.
fn quantize_bundle(
    file: &ModelFile,
    data: &Data,
    options: &Options,
    recipe: Option<&Recipe>,
    progress: &dyn Progress,
) -> Result<Quantized> {
    let mut bundle = Bundle::parse(file.bytes())?;
    let mut summary = Summary::new(file.bytes().len());
    let mut models = Vec::new();
    let mut misfit = None;
    for (at, section) in bundle.sections.iter().enumerate().filter(|(_, section)| section.is_model)
    {
        let name = section.model_type.clone().unwrap_or_else(|| format!("section {at}"));
        let own = ModelFile::from_bytes(section.bytes.clone());
        let recipe = match recipe.map(|recipe| recipe.for_section(section.model_type.as_deref())) {
            Some(None) => continue,
            recipe => recipe.flatten(),
        };
        let source = own.import().at(|| &name)?;
        let feeds = if data.is_empty() { Ok(Vec::new()) } else { data.feeds(&source) };
        let feeds = feeds.unwrap_or_else(|error| {
            summary.notices.push(format!(
                "the samples do not fit `{name}`, so it is quantized without: {error}"
            ));
            misfit = Some(error);
            Vec::new()
        });
        models.push((at, name, own, source, feeds, recipe));
    }
    if let Some(error) = misfit.filter(|_| models.iter().all(|model| model.4.is_empty())) {
        return Err(error);
    }
    ensure!(!models.is_empty(), "the bundle holds no TFLite model, or none that the recipe is for");
    ensure!(
        models.len() == 1 || options.max_size.is_none(),
        "--max-size cannot be shared out among the bundle's {} models",
        models.len()
    );
    let mut parts = Vec::new();
    for (at, name, own, source, feeds, recipe) in models {
        check_data(options, &feeds).at(|| &name)?;
        let rest = (file.bytes().len() - own.bytes().len() + SECTION_ALIGNMENT) as u64;
        let options = &Options {
            max_size: options.max_size.map(|most| ByteSize(most.0.saturating_sub(rest))),
            ..options.clone()
        };
        let mut outcome = Job { file: &own, source: &source, feeds, options, recipe, progress }
            .run()
            .at(|| &name)?;
        summary.absorb(std::mem::take(&mut outcome.summary));
        bundle.sections[at].bytes = outcome.candidate.file.clone();
        parts.push(Part { section: Some(name), source, outcome });
    }
    let pieces = bundle.pieces();
    summary.bytes = pieces.iter().map(Bytes::len).sum::<usize>().into();
    Ok(Quantized { summary, original: file.clone(), pieces, parts })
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
    /// If it cannot be written.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        write_atomically(path, |file| {
            self.pieces.iter().try_for_each(|piece| file.write_all(piece))
        })
    }

    /// The recipe that gives every operator the form that it has here.
    pub fn recipe(&self) -> Recipe {
        let of = |Part { source, outcome, .. }: &Part| {
            let form = |id, at| {
                outcome
                    .candidate
                    .draft
                    .forms
                    .get(&(id, at))
                    .map_or(Form::FLOAT, |choice| choice.form)
            };
            Recipe::from_forms(source, form, [outcome.io.inputs, outcome.io.outputs])
        };
        match &self.parts[..] {
            [part @ Part { section: None, .. }] => of(part),
            parts => Recipe::from_sections(
                parts.iter().filter_map(|part| Some((part.section.clone()?, of(part)))),
            ),
        }
    }
}
