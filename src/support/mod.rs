//! Plumbing that knows nothing of models.

pub mod error;
pub mod limits;
pub mod output;
pub mod partition;
pub mod progress;
pub mod sampling;
pub mod size;
pub mod table;
