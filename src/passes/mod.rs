//! Rewrites of the graph. All but lowering keep what a model computes, up to float rounding, and
//! every node and value that survives a pass keeps its id.

mod edit;
mod equalize;
mod fold;
mod fuse;
mod insert;
mod legalize;
mod lower;
mod masks;
mod observe;
mod requantize;
mod simplify;
mod smooth;

pub use equalize::equalize;
pub use fold::expand_stored_weights;
pub use legalize::legalize;
pub use lower::Lowering;
pub use masks::{has_masks, narrow_masks};
pub use observe::{Probe, Role, observed, runnable};
pub use simplify::{Simplification, simplify};
pub use smooth::smooth;
