//! How far a candidate is from its reference: the one definition of each figure.
//!
//! The search, the summary, `check` and the report all measure here, and know a candidate only as a
//! model that was read from a file. A [`Harness`] runs a model and yields the values to compare, a
//! [`Tally`] holds the sums for one sample, and a [`Scorer`] turns those into [`Figure`]s.

mod bounds;
mod channels;
mod compared;
mod evaluator;
mod figure;
mod harness;
mod labels;
pub mod metrics;
mod scorer;
mod scores;
mod slice;
mod tally;

pub use bounds::NO_BOUND_DB;
pub use compared::{Role, Unmeasured};
pub use evaluator::{Estimate, Evaluation, Evaluator};
pub use figure::{CENTRED_FLOOR_DB, FLOOR_DB, Figure, Region};
pub use harness::{Harness, Observed};
pub use labels::{fitting_labels, samples_to_show_drop};
pub use scorer::Scorer;
pub use scores::{
    Accuracy, ChannelScore, Channels, OutputKind, OutputScore, Perplexity, SmallChannels,
};
pub use tally::{Tally, Truth};
