//! The dataflow graph that every stage reads and rewrites.
//!
//! Ids stay valid through edits: removing a node only takes it out of the order, and a value that
//! nothing names is simply not exported. Edits keep the ids of a graph's inputs and outputs, so
//! signatures never go stale. Clones share all weights. Nothing here knows what an operator means.

mod graph;
mod model;
mod node;
mod print;
mod real;
mod value;
mod verify;

pub use graph::{Graph, Links};
pub use model::{Entry, Metadata, Model, Port, Signature};
pub use node::Node;
pub use value::{Details, Quantization, Rarities, Value};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(u32);

        impl $name {
            pub fn new(index: usize) -> Self {
                Self(index as u32)
            }

            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                write!(f, concat!($prefix, "{}"), self.0)
            }
        }
    };
}

id!(
    /// A subgraph of a model.
    GraphId,
    "@"
);
id!(
    /// An operator of one graph. On import it is the operator's position.
    NodeId,
    "#"
);
id!(
    /// A tensor of one graph. On import it is the tensor's position.
    ValueId,
    "%"
);

/// A node of a model.
pub type NodeKey = (GraphId, NodeId);
/// A value of a model.
pub type ValueKey = (GraphId, ValueId);
