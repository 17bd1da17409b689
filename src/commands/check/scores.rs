//! What a check found.

use serde::Serialize;

use crate::support::size::ByteSize;

/// How a candidate model differs from a reference. Decibels are held within ±99.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Check {
    /// Whether every gate was met.
    pub passed: bool,
    /// The SQNR of the worst output. Integer outputs count only if there are no others.
    pub sqnr_db: f64,
    /// The number of samples, of the signature that has the most.
    pub samples: usize,
    /// The size of the reference file.
    pub reference_bytes: ByteSize,
    /// The size of the candidate file.
    pub candidate_bytes: ByteSize,
    /// Each output of each signature that the data covers.
    pub outputs: Vec<OutputScore>,
    /// The samples with the lowest SQNR, the worst first.
    pub worst_samples: Vec<SampleScore>,
    /// Each layer in execution order, if they were asked for.
    pub layers: Vec<LayerScore>,
    /// The verdict on each threshold.
    pub gates: Vec<Gate>,
    /// What the user should know about the data and the files.
    pub notices: Vec<String>,
}

/// What an output holds, judging by the reference's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum OutputKind {
    /// A language model's logits for each position.
    Tokens,
    /// Rows that sum to one.
    Probabilities,
    /// Indices, counts or booleans.
    Integers,
    /// Any other real numbers.
    Values,
}

/// The error of one output over all samples.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OutputScore {
    /// The name in the signature, as `SIGNATURE/OUTPUT` where the model has several.
    pub name: String,
    /// What the output holds.
    pub kind: OutputKind,
    /// The power of the reference over that of the error.
    pub sqnr_db: f64,
    /// The same with the reference's mean over the samples removed: a constant scores 0 at best.
    pub centered_sqnr_db: Option<f64>,
    /// The cosine of the angle between the two models' values.
    pub cosine: f64,
    /// The largest difference in any element.
    pub largest_error: f32,
    /// The percentage of rows with the same top-1 choice, or of equal integers.
    pub agreement: Option<f64>,
    /// The mean KL divergence of a row in nats, for probabilities and tokens.
    pub kl: Option<f64>,
    /// Top-1 accuracy, if there are labels and this output chooses among them.
    pub accuracy: Option<Accuracy>,
    /// Perplexity on the input tokens, for a language model.
    pub perplexity: Option<Perplexity>,
    /// The channels scored apart.
    pub channels: Option<Channels>,
}

/// Percentages of samples that were classified as labelled.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Accuracy {
    /// By the reference.
    pub reference: f64,
    /// By the candidate.
    pub candidate: f64,
}

/// The exponential of the mean loss in predicting each next token.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Perplexity {
    /// Of the reference.
    pub reference: f64,
    /// Of the candidate.
    pub candidate: f64,
}

/// The channels of one output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Channels {
    /// The axis that they lie along.
    pub axis: usize,
    /// How many there are.
    pub count: usize,
    /// Those with the lowest SQNR, the worst first.
    pub worst: Vec<ChannelScore>,
    /// Those in a far smaller unit than the rest, such as scores beside boxes in pixels.
    pub small: Option<SmallChannels>,
}

/// The error of one channel.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct ChannelScore {
    /// Its position along the axis.
    pub index: usize,
    /// Its SQNR.
    pub sqnr_db: f64,
}

/// The error of some channels together. The SQNR gate applies to it too.
#[derive(Clone, Debug, Serialize)]
pub struct SmallChannels {
    /// Their positions along the axis, in order.
    pub indices: Vec<usize>,
    /// Their SQNR.
    pub sqnr_db: f64,
}

/// The error of one sample, in its worst output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SampleScore {
    /// Its position in the data.
    pub index: usize,
    /// Its file, and its position in that.
    pub source: String,
    /// The name of the output.
    pub output: String,
    /// The SQNR of that output.
    pub sqnr_db: f64,
    /// The sample's label.
    pub label: Option<usize>,
    /// The classes that the reference and the candidate chose.
    pub picks: Option<[usize; 2]>,
}

/// The error at one layer of the candidate.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerScore {
    /// The name of its output in the reference.
    pub name: String,
    /// Its operator.
    pub operator: String,
    /// The type of its output.
    pub dtype: String,
    /// Its SQNR when it is given the reference's inputs.
    pub own_sqnr_db: f64,
    /// Its SQNR in an ordinary run.
    pub accumulated_sqnr_db: f64,
}

/// The verdict on one threshold.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Gate {
    /// The option that set it, such as `min-sqnr`.
    pub name: &'static str,
    /// What was measured: an output, some of its channels, or the file.
    pub subject: String,
    /// The measured figure.
    pub value: f64,
    /// The threshold.
    pub limit: f64,
    /// The unit of both.
    pub unit: &'static str,
    /// Whether the figure is within the threshold.
    pub passed: bool,
}

impl Check {
    /// The layers that add the most error, the worst first.
    pub fn culprits(&self) -> Vec<&LayerScore> {
        let mut layers: Vec<_> = self.layers.iter().filter(|l| l.own_sqnr_db < 99.0).collect();
        layers.sort_by(|a, b| a.own_sqnr_db.total_cmp(&b.own_sqnr_db));
        layers
    }

    /// The gates that were not met.
    pub fn missed(&self) -> impl Iterator<Item = &Gate> {
        self.gates.iter().filter(|gate| !gate.passed)
    }
}
