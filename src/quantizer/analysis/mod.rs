//! What can be told from a float graph alone. Each idea has its one definition here.

mod masks;
mod norms;
mod operands;
mod weights;

pub use masks::{MaskOperand, masks};
pub use norms::{Norm, is_normalized, norm_ends, norms};
pub use operands::{LEAST_TABLE, has_weights, nearest_source, real_inputs, real_outputs};
pub use weights::{WeightId, Weights};
