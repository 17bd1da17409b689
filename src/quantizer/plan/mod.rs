//! Decides the form of every operator and the parameters of every integer value, and edits nothing.

mod calibrated;
mod encodings;
mod forms;
mod pins;
mod policy;
mod ranges;
mod reason;
mod sensitivity;
mod structure;
mod support;
mod ties;

pub use calibrated::CalibratedModel;
pub use encodings::{Encoding, Encodings};
pub use forms::{Choice, Forms, KnownRanges, Planner, Promotions, has_blocks, has_integers};
pub use policy::{Mode, Policy};
pub use ranges::RangeRule;
pub use reason::Reason;
pub use sensitivity::Sensitivity;
pub use support::{LEAST_STORED, weight_bytes};
