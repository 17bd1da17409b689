//! Regression checks: runs two files on the same samples, and measures how they differ.
//!
//! It reads only the files, so it works on any tool's output and knows nothing of our plans.

mod channels;
mod gains;
mod gates;
mod layers;
pub(crate) mod metrics;
mod outputs;
mod pair;
mod scores;
mod text;

use serde::{Deserialize, Serialize};

pub use gates::Gates;
pub use scores::{
    Accuracy, ChannelScore, Channels, Check, Gate, LayerScore, OutputKind, OutputScore, Perplexity,
    SampleScore, SmallChannels,
};

use crate::commands::run::RunOptions;
use crate::data::Data;
use crate::data::feed::Feed;
use crate::model::ir::{Model, Value};
use crate::model::schema::{BuiltinOperator, FullyConnectedOptions};
use crate::runtime::interpreter::Program;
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
    let models = [original, candidate.or_section(chosen.name).import_chosen()?.0];
    let feeds = feeds(&models[0])?;
    let has_labels = feeds.iter().any(|feed| feed.label(0).is_some());
    options.gates.validate(has_labels)?;
    let programs = models.each_ref().map(|model| Program::new(model, options.run.kernels));
    let mut check = Check {
        reference_bytes: reference.bytes().len().into(),
        candidate_bytes: candidate.bytes().len().into(),
        notices: chosen.notice.into_iter().collect(),
        ..Check::default()
    };
    let mut signatures = Vec::new();
    progress.begin("Checking", feeds.iter().map(|feed| feed.len()).sum());
    for feed in &feeds {
        let sides =
            [Side::new(reference, &programs[0], feed)?, Side::new(candidate, &programs[1], feed)?];
        let first = check.outputs.len();
        Pair::new(sides, options.layers)?.compare(&mut check, progress)?;
        signatures.push(first..check.outputs.len());
        check.samples = check.samples.max(feed.len());
        check.notices.extend(feed.notices());
    }
    let choosers = signatures.into_iter().filter_map(|range| gates::chooser(&check.outputs[range]));
    check.gates = options.gates.judge(&check, &choosers.collect::<Vec<_>>())?;
    check.passed = check.missed().count() == 0;
    check.sqnr_db = gates::measurable(&check.outputs).map(|o| o.sqnr_db).fold(99.0, f64::min);

    let unchecked = models[0].entries().len() - feeds.len();
    let best_accuracy =
        check.outputs.iter().filter_map(|o| o.accuracy).map(|a| a.reference).reduce(f64::max);
    let notices = [
        (
            models.iter().any(has_symmetric_dynamic_layers),
            "some dynamic-range layers quantize their inputs symmetrically; XNNPACK never does, and \
             is often a few dB more accurate than these figures",
        ),
        (unchecked > 0, "the data covers only some of the model's signatures"),
        (has_labels && best_accuracy.is_none(), "no output has the labels' classes"),
        (
            best_accuracy.is_some_and(|accuracy| accuracy < 10.0),
            "even the reference is rarely right: check the labels' numbering and the preprocessing",
        ),
        (options.layers && check.layers.is_empty(), "the two models have no layers in common"),
    ];
    check.notices.extend(notices.iter().filter(|(due, _)| *due).map(|(_, text)| text.to_string()));
    Ok(check)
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
