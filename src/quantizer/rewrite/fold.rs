//! Computes what depends only on constants, and expands stored weights to float32.
//!
//! Weights that were integers keep their scales on the float value, so that they can be rounded
//! again without loss.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128;

use crate::model::ir::{Details, Graph, Node, NodeId, Quantization, Value, ValueId};
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::schema::{BuiltinOperator as Op, FakeQuantOptions, TensorType};
use crate::model::tensor::{Pool, Store, Tensor};
use crate::runtime::interpreter::{has_effects, is_control_flow, prepare};
use crate::runtime::ops::{self, Inputs, Operand, Outputs, Site};
use crate::support::error::Result;

/// The elements by which folding may grow a file.
const SLACK: usize = 256;

pub struct Folder<'a> {
    store: &'a Store,
    /// Integer weights of fewer bits than this are left as they are.
    least_bits: usize,
    /// Results by content, so that signatures go on sharing their weights.
    known: HashMap<u128, Bytes>,
}

impl<'a> Folder<'a> {
    pub fn new(store: &'a Store, least_bits: usize) -> Self {
        Self { store, least_bits, known: HashMap::new() }
    }

    pub fn fold(&mut self, graph: &mut Graph) -> Result<()> {
        let links = graph.links();
        graph.rewrite(|graph, id| {
            self.expand_weights(graph, id)?;
            let node = graph[id].clone();
            if node.outputs.iter().any(|&output| links.is_output(output))
                || !self.is_worth_folding(graph, &node)
            {
                return Ok(true);
            }
            // A node that fails here fails again, with its place named, if it is ever run.
            let Ok(results) = evaluate(graph, &node) else { return Ok(true) };
            let types = node.outputs.iter().map(|&output| graph[output].dtype);
            if !types.eq(results.iter().map(Tensor::dtype)) || results.iter().any(Tensor::is_empty)
            {
                return Ok(true);
            }
            let scales = inherited_scales(graph, &node);
            for (&output, tensor) in node.outputs.iter().zip(results) {
                let quantization = scales.clone().or(graph[output].quantization.clone());
                graph[output] = Value { quantization, ..self.constant(&graph[output], &tensor)? };
            }
            Ok(false)
        })
    }

    fn is_worth_folding(&self, graph: &Graph, node: &Node) -> bool {
        let constant = node.operands().all(|input| graph[input].is_constant());
        if !constant || has_effects(graph, node) || is_control_flow(node) {
            return false;
        }
        let count = |values: &mut dyn Iterator<Item = ValueId>| {
            values.fold(0_usize, |count, value| count.saturating_add(graph[value].len()))
        };
        let stays_packed = |input: ValueId| !self.expands(&graph[input]);
        !(node.code == Op::DEQUANTIZE && node.operands().any(stays_packed))
            && count(&mut node.outputs.iter().copied())
                <= count(&mut node.operands()).saturating_add(SLACK)
    }

    fn expands(&self, stored: &Value) -> bool {
        !stored.is_quantized() || stored.dtype.bits().is_some_and(|bits| bits >= self.least_bits)
    }

    /// Gives a float layer dense float32 weights, if it reads hybrid or sparse ones.
    fn expand_weights(&mut self, graph: &mut Graph, id: NodeId) -> Result<()> {
        let node = &graph[id];
        let Some(layer) = ops::descriptor(node).and_then(|descriptor| descriptor.layer) else {
            return Ok(());
        };
        let (Some(weights), Some(&output)) = (node.input(layer.weights), node.outputs.first())
        else {
            return Ok(());
        };
        let stored = &graph[weights];
        let is_plain = stored.is_float() && stored.sparsity().is_none();
        if graph[output].is_float() && stored.is_constant() && !is_plain && self.expands(stored) {
            let real = self.constant(stored, &graph.real_constant(weights)?)?;
            let expanded = graph.add_value(Value { quantization: scales_of(stored), ..real });
            graph[id].inputs[layer.weights] = Some(expanded);
        }
        Ok(())
    }

    fn constant(&mut self, like: &Value, tensor: &Tensor) -> Result<Value> {
        let bytes = tensor.bytes();
        let hash = xxh3_128(tensor.bytes());
        let data = match self.known.get(&hash) {
            Some(data) => data.clone(),
            None => self.store.keep(bytes.len(), [bytes])?,
        };
        self.known.insert(hash, data.clone());
        Ok(Value {
            data: Some(data),
            ..Value::new(like.name.clone(), tensor.dtype(), tensor.shape())
        })
    }
}

fn evaluate(graph: &Graph, node: &Node) -> Result<Outputs> {
    let operand = |input: &Option<ValueId>| {
        input.map_or(Ok(Operand::Absent), |input| graph[input].tensor().map(Operand::Owned))
    };
    let mut inputs = Inputs(node.inputs.iter().map(operand).collect::<Result<_>>()?);
    prepare(&Site::new(graph, node))?(&mut inputs, &mut Pool::default())
}

fn scales_of(stored: &Value) -> Option<Arc<Quantization>> {
    stored.quantization.clone().filter(|q| stored.is_quantized() && q.details == Details::None)
}

/// The scales of the grid that a folded node's float result lies on.
fn inherited_scales(graph: &Graph, node: &Node) -> Option<Arc<Quantization>> {
    let input = &graph[node.input(0)?];
    match node.code {
        Op::DEQUANTIZE => scales_of(input),
        Op::FAKE_QUANT => Some(Arc::new(trained_affine(node)?.into())),
        Op::RESHAPE | Op::TRANSPOSE if input.dtype == TensorType::FLOAT32 => {
            input.quantization.clone().filter(|quantization| quantization.scales.len() == 1)
        }
        _ => None,
    }
}

/// The int8 parameters that an 8-bit FAKE_QUANT stands for.
pub fn trained_affine(node: &Node) -> Option<Affine> {
    let FakeQuantOptions { min, max, num_bits, narrow_range } = node.options();
    let codes = if narrow_range { Codes::INT8.narrow() } else { Codes::INT8 };
    (num_bits == 8 && min <= 0.0 && max >= 0.0 && (max - min).is_normal())
        .then(|| Affine::asymmetric(Range { min, max }, codes))
}
