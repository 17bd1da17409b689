//! Regression checks: runs two files on the same samples, and measures how they differ.
//!
//! It reads only the files, so it works on any tool's output and knows nothing of our plans.

mod gains;
mod gates;
mod layers;
mod pair;
mod scores;
mod text;

use serde::{Deserialize, Serialize};

pub use gates::Gates;
pub use scores::{Check, Gate, LayerScore, SampleScore};

use crate::commands::run::RunOptions;
use crate::data::Data;
use crate::data::feed::{Feed, pair_ports};
use crate::measure::{Harness, Scorer};
use crate::model::ir::{Model, Port, Value};
use crate::model::schema::{BuiltinOperator, FullyConnectedOptions};

use crate::support::error::{Result, ensure};
use crate::support::progress::Progress;
use crate::tflite::ModelFile;
use pair::{Pair, Side};

/// How to compare two models, and what the candidate must meet.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::Args))]
#[serde(default)]
pub struct CheckOptions {
    /// Also measure each layer's own and accumulated error, and rank the culprits
    #[cfg_attr(feature = "cli", arg(long))]
    pub layers: bool,
    /// How both models are run.
    #[cfg_attr(feature = "cli", command(flatten))]
    #[serde(flatten)]
    pub run: RunOptions,
    /// The thresholds.
    #[cfg_attr(feature = "cli", command(flatten))]
    #[serde(flatten)]
    pub gates: Gates,
}

/// Compares `candidate` with `reference`, which is usually the float model that it was made from.
/// A missed gate is no error: see [`Check::passed`].
///
/// # Errors
///
/// If there is no data, a file cannot be read or run, the models' interfaces differ, or a gate does
/// not apply to them.
pub fn check(
    reference: &ModelFile,
    candidate: &ModelFile,
    data: &Data,
    options: &CheckOptions,
    progress: &dyn Progress,
) -> Result<Check> {
    ensure!(
        !data.is_empty(),
        "a check needs data: give --data, or --random N for a smoke test that proves little"
    );
    let mut check =
        check_feeds(reference, candidate, |model| data.feeds(model), options, progress)?;
    let caveat = "random inputs show that the models run, not how accurate they are";
    check.notices.extend(data.random.map(|_| caveat.to_owned()));
    Ok(check)
}

/// [`check`] on the samples that `feeds` has for the reference.
pub(crate) fn check_feeds(
    reference: &ModelFile,
    candidate: &ModelFile,
    feeds: impl FnOnce(&Model) -> Result<Vec<Feed>>,
    options: &CheckOptions,
    progress: &dyn Progress,
) -> Result<Check> {
    let (original, chosen) = reference.import_chosen()?;
    // Quantizing can change which of a bundle's models is the largest.
    let (quantized, _) = candidate.or_section(chosen.name).import_chosen()?;
    let mut check = Check {
        reference_bytes: reference.bytes().len().into(),
        candidate_bytes: candidate.bytes().len().into(),
        notices: chosen.notice.into_iter().collect(),
        ..Check::default()
    };
    let feeds = feeds(&original)?;
    let has_labels = feeds.iter().any(|feed| feed.label(0).is_some());
    options.gates.validate(has_labels)?;
    let mut harnesses = Vec::new();
    for feed in feeds {
        check.notices.extend_from_slice(feed.notices());
        let (feed, outliers) = feed.with_loud_marked();
        check.notices.extend(outliers.into_iter().map(|found| found.finding));
        check.samples = check.samples.max(feed.len());
        let ours = Harness::new(&original, &feed, options.run.kernels, true);
        harnesses.push(ours.map_err(|error| reference.blame(error))?);
    }

    progress.begin("Checking", harnesses.iter().map(|ours| ours.feed.len()).sum());
    let mut signatures = Vec::new();
    let mut moved = Vec::new();
    for ours in &harnesses {
        let theirs = ours.for_candidate(&quantized).map_err(|error| candidate.blame(error))?;
        let entries = [&ours.feed.entry, &theirs.feed.entry];
        moved.extend(moved_ports(&entries[0].inputs, &entries[1].inputs));
        moved.extend(moved_ports(&entries[0].outputs, &entries[1].outputs));
        let mut scorers = Vec::from_iter(ours.compared.iter().map(Scorer::new));
        let pair = Pair::new(
            Side { file: reference, harness: ours },
            Side { file: candidate, harness: &theirs },
            options.layers,
        )?;
        pair.compare(&mut scorers, &mut check, progress)?;
        scorers.retain(|scorer| !scorer.is_empty());
        signatures.push(scorers);
    }
    let scorers = Vec::from_iter(signatures.iter().flatten());
    let outputs = scorers.iter().filter(|scorer| scorer.compared.port.is_some());
    check.outputs = outputs.map(|scorer| scorer.score()).collect();
    let measurable =
        gates::measurable(&scorers).into_iter().filter(|scorer| scorer.compared.port.is_some());
    check.sqnr_db =
        measurable.map(|scorer| scorer.total().deviation.sqnr_db()).fold(99.0, f64::min);
    check.gates = options.gates.judge(&signatures, &moved, check.candidate_bytes)?;
    check.passed = check.missed().count() == 0;

    if let Some(name) = moved.first() {
        check.notices.push(format!("`{name}` has another position in the second model, which breaks callers that go by index"));
    }
    for scorer in scorers.iter().filter(|scorer| scorer.total().reference_has_nan) {
        check.notices.push(format!(
            "the reference gives NaN in `{}`, which matches nothing",
            scorer.compared.name
        ));
    }
    if has_labels && let Err(misfit) = gates::labelled(&scorers) {
        check.notices.push(misfit);
    }
    if has_symmetric_dynamic_layers(&original) || has_symmetric_dynamic_layers(&quantized) {
        check.notices.push("some dynamic-range layers quantize their inputs symmetrically; XNNPACK never does, and \
             is often a few dB more accurate than these figures".to_owned());
    }
    if harnesses.len() < original.entries().len() {
        check.notices.push("the data covers only some of the model's signatures".to_owned());
    }
    if options.layers && check.layers.is_empty() {
        check.notices.push("the two models have no layers in common".to_owned());
    }
    Ok(check)
}

/// The names of the ports that keep their name in `theirs`, but not their position.
fn moved_ports(ours: &[Port], theirs: &[Port]) -> Vec<String> {
    let positions = pair_ports(ours, theirs).into_iter().flatten().enumerate();
    positions.filter(|(from, to)| from != to).map(|(from, _)| ours[from].name.clone()).collect()
}

fn has_symmetric_dynamic_layers(model: &Model) -> bool {
    model.graphs.iter().any(|graph| {
        graph.nodes().any(|(_, node)| {
            let input = |position| node.input(position).map(|id| &graph[id]);
            node.code == BuiltinOperator::FULLY_CONNECTED
                && input(0).is_some_and(Value::is_float)
                && input(1).is_some_and(Value::is_quantized)
                && !node.options::<FullyConnectedOptions>().asymmetric_quantize_inputs
        })
    })
}
