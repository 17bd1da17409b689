//! The scores of one output, as users see them.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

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

impl Display for SmallChannels {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.indices[..] {
            [only] => write!(f, "the values of channel {only}"),
            [first, .., last] if last - first < self.indices.len() => {
                write!(f, "channels {first} to {last}")
            }
            _ => write!(f, "{} channels", self.indices.len()),
        }
    }
}
