//! The main job on a `.litertlm` bundle: one job for each model in it.

use bytes::Bytes;

use super::job::Job;
use super::settings::Settings;
use super::{Quantized, QuantizedModel, Summary};
use crate::commands::recipe::Recipe;
use crate::data::Data;
use crate::data::feed::Feed;
use crate::model::ir::Model;
use crate::support::error::{Context, Result, ensure};
use crate::support::progress::Progress;
use crate::tflite::{Bundle, ModelFile, SECTION_ALIGNMENT};

/// A model of the bundle that is to be quantized.
struct Member<'a> {
    /// The position of its section.
    position: usize,
    name: String,
    file: ModelFile,
    original: Model,
    feeds: Result<Vec<Feed>>,
    recipe: Option<&'a Recipe>,
}

/// Samples go to each model that they fit.
pub fn quantize_bundle(
    file: &ModelFile,
    data: &Data,
    settings: &Settings,
    recipe: Option<&Recipe>,
    progress: &dyn Progress,
) -> Result<Quantized> {
    let mut bundle = Bundle::parse(file.bytes())?;
    let members = members(&bundle, data, recipe)?;
    ensure!(
        !members.is_empty(),
        "the bundle holds no TFLite model, or none that the recipe is for"
    );
    if let Err(misfit) = &members[0].feeds
        && members.iter().all(|member| member.feeds.is_err())
    {
        return Err(misfit.clone());
    }
    ensure!(
        members.len() == 1 || settings.max_size.is_none(),
        "--max-size cannot be shared out among the bundle's {} models",
        members.len()
    );
    let mut summary = Summary { original_bytes: file.bytes().len().into(), ..Summary::default() };
    let mut models = Vec::new();
    for Member { position, name, file: own, original, feeds, recipe } in members {
        let feeds = feeds.unwrap_or_else(|error| {
            summary.notices.push(format!(
                "the samples do not fit `{name}`, so it is quantized without: {error}"
            ));
            Vec::new()
        });
        let others = file.bytes().len() - own.bytes().len() + SECTION_ALIGNMENT;
        let settings = &settings.sharing_file_with(others as u64);
        let job =
            Job { file: &own, original: &original, feeds: &feeds, settings, recipe, progress };
        let mut outcome = job.run().at(|| &name)?;
        summary.absorb(std::mem::take(&mut outcome.summary));
        bundle.sections[position].bytes = outcome.candidate.file.clone();
        models.push(QuantizedModel { section: Some(name), original, outcome });
    }
    let pieces = bundle.pieces();
    summary.bytes = pieces.iter().map(Bytes::len).sum::<usize>().into();
    Ok(Quantized { summary, original: file.clone(), inputs: Vec::new(), pieces, models })
}

fn members<'a>(
    bundle: &Bundle,
    data: &Data,
    recipe: Option<&'a Recipe>,
) -> Result<Vec<Member<'a>>> {
    let mut members = Vec::new();
    for (position, section) in bundle.sections.iter().enumerate() {
        let own_recipe =
            recipe.and_then(|recipe| recipe.for_section(section.model_type.as_deref()));
        if !section.is_model || (recipe.is_some() && own_recipe.is_none()) {
            continue;
        }
        let name = section.model_type.clone().unwrap_or_else(|| format!("section {position}"));
        let file = ModelFile::from_bytes(section.bytes.clone());
        let original = file.import().at(|| &name)?;
        let feeds = if data.is_empty() { Ok(Vec::new()) } else { data.feeds(&original) };
        members.push(Member { position, name, file, original, feeds, recipe: own_recipe });
    }
    Ok(members)
}
