//! Decides the form of every operator and the parameters of every integer value, and edits nothing.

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

pub use encodings::{Encoding, Encodings};
pub use forms::{Choice, Forms, Planner, Promotions};
pub use pins::complete;
pub use policy::Policy;
pub use reason::Reason;
pub use sensitivity::Sensitivity;
pub use structure::{LEAST_TABLE, Norm, has_weights, is_normalized, norms};
pub use support::{LEAST_STORED, real_inputs, real_outputs, weight_bytes};
