//! Turns float weights and biases into what a planned form stores.

mod gptq;
mod grid;
mod half_precision;
mod layer;
mod nearest;

use std::collections::BTreeMap;

pub use gptq::Hessian;
pub use grid::Grid;
pub use layer::{PlannedLayer, Rounded};
pub use nearest::round_to_nearest;

use crate::model::ir::{Details, Graph, NodeKey, Quantization, Value, ValueId};
use crate::model::tensor::Tensor;
use crate::support::error::Result;

/// A constant as it will be written.
#[derive(Clone)]
pub struct PackedConstant {
    pub value: Value,
    /// The scales of blockwise weights, which are a tensor of their own, and the block size.
    pub blocks: Option<(Value, usize)>,
}

impl From<Value> for PackedConstant {
    fn from(value: Value) -> Self {
        Self { value, blocks: None }
    }
}

/// For each node, the constants that replace some of its inputs, by position.
pub type Parameters = BTreeMap<NodeKey, Vec<(usize, PackedConstant)>>;

impl PackedConstant {
    /// The value as a member of `graph`, to which any scales are added.
    pub fn into_value(self, graph: &mut Graph) -> Value {
        let Some((scales, block_size)) = self.blocks else { return self.value };
        let scales = graph.add_value(scales);
        let details =
            Details::Blockwise { scales, zero_points: None, block_size, block_shape: Vec::new() };
        self.value.quantized(Quantization { details, ..Quantization::default() })
    }

    /// The real numbers that it stands for.
    pub fn real(&self) -> Result<Tensor> {
        let mut graph = Graph::default();
        let id = self.clone().add_to(&mut graph);
        graph.real_constant(id)
    }

    pub fn add_to(self, graph: &mut Graph) -> ValueId {
        let value = self.into_value(graph);
        graph.add_value(value)
    }
}
