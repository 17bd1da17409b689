//! Rewrites of the graph. All but lowering keep what a model computes, up to float rounding, and
//! every node and value that survives a pass keeps its id.

pub mod edit;
mod fold;
mod fuse;
mod legalize;
mod masks;
mod observe;
mod simplify;

pub use fold::expand_stored_weights;
pub use legalize::legalize;
pub use masks::{has_masks, narrow_masks};
pub use observe::{Probe, Role, observed, runnable};
pub use simplify::{Simplification, simplify};
