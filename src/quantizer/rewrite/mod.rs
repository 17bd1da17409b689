//! Rewrites from one float model to another. Every node and value that survives keeps its id.
//!
//! They keep what a model computes, up to float rounding, with two exceptions that are too small to
//! see in integers: a narrowed mask, and GELU written with a logistic.

pub mod edit;
mod fold;
mod fuse;
mod legalize;
mod masks;

mod simplify;

pub use legalize::legalize;
pub use masks::{has_masks, narrow_masks};

pub use simplify::{Simplification, simplify};
