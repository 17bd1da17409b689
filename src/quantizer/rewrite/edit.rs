//! Small edits that several passes make.

use std::collections::HashMap;

use crate::model::ir::{Graph, Node, Value, ValueId};
use crate::model::schema::{
    AddOptions, BuiltinOperator as Op, BuiltinOptions, MulOptions, SubOptions, TensorType,
};
use crate::model::tensor::{Element, Store, Tensor};
use crate::runtime::ops::LayerView;
use crate::support::error::Result;

/// What [`Value::buffer_key`] returns.
pub type BufferKey = Option<(usize, usize)>;

/// A node with the options that runtimes expect of its kind, all at their defaults.
pub fn node(code: Op, inputs: &[ValueId], output: ValueId) -> Node {
    let options = match code {
        Op::ADD => AddOptions::default().into(),
        Op::SUB => SubOptions::default().into(),
        Op::MUL => MulOptions::default().into(),
        _ => BuiltinOptions::default(),
    };
    Node::new(code, inputs, &[output]).with(options)
}

/// A new float value with the shape of `like`, named after it.
pub fn sibling(graph: &mut Graph, like: ValueId, suffix: &str) -> ValueId {
    graph.add_value(graph[like].sibling(suffix, TensorType::FLOAT32))
}

/// Appends an operator whose output is a [`sibling`] of `like`, and returns that output.
pub fn apply(
    graph: &mut Graph,
    code: Op,
    inputs: &[ValueId],
    like: ValueId,
    suffix: &str,
) -> ValueId {
    let output = sibling(graph, like, suffix);
    graph.push(node(code, inputs, output));
    output
}

/// A new constant of one axis, named after `owner`.
pub fn vector<T: Element>(
    graph: &mut Graph,
    owner: ValueId,
    suffix: &str,
    values: &[T],
) -> Result<ValueId> {
    let name = format!("{}{suffix}", graph[owner].name);
    Ok(graph.add_value(Value::constant(name, Tensor::new(&[values.len()], values)?)))
}

/// A new float constant without axes, named after `owner`.
pub fn scalar(graph: &mut Graph, owner: ValueId, suffix: &str, value: f32) -> Result<ValueId> {
    let name = format!("{}{suffix}", graph[owner].name);
    Ok(graph.add_value(Value::constant(name, Tensor::new(&[], &[value])?)))
}

/// A new constant with the name and shape of `old`, which other nodes may still read.
pub fn revised(graph: &mut Graph, old: ValueId, values: &[f32]) -> Result<ValueId> {
    let tensor = Tensor::new(&graph[old].shape, values)?;
    Ok(graph.add_value(Value::constant(graph[old].name.clone(), tensor)))
}

/// The contents of a float constant.
pub fn floats(graph: &Graph, id: ValueId) -> Option<Vec<f32>> {
    Some(graph[id].tensor().ok()?.values().ok()?.to_vec())
}

/// A layer's weights with each multiplied by the factor of its row and that of its input channel.
pub fn scaled_weights(
    graph: &Graph,
    view: &LayerView,
    rows: Option<&[f32]>,
    channels: Option<&[f32]>,
    store: &Store,
) -> Result<Value> {
    let source = &graph[view.weights];
    let tensor = graph[view.weights].tensor()?;
    let mut weights = view.matrix(&tensor)?.into_owned().into_raw_vec_and_offset().0;
    for (row, weights) in weights.chunks_mut(view.columns()).enumerate() {
        let gain = rows.map_or(1.0, |rows| rows[row]);
        match channels.map(|channels| &channels[view.channels_of(row)]) {
            Some(factors) => weights.chunks_mut(view.depth).for_each(|tap| {
                tap.iter_mut().zip(factors).for_each(|(weight, factor)| *weight *= gain * factor);
            }),
            None => weights.iter_mut().for_each(|weight| *weight *= gain),
        }
    }
    let weights = view.stored_order(&source.shape, weights);
    let data = Some(store.keep(4 * weights.len(), [bytemuck::cast_slice::<f32, u8>(&weights)])?);
    Ok(Value { data, ..Value::new(source.name.clone(), source.dtype, &source.shape) })
}

/// Whether a float constant still has the scales that it was trained or stored with.
pub fn is_on_a_grid(weights: &Value) -> bool {
    weights.quantization.as_ref().is_some_and(|quantization| !quantization.scales.is_empty())
}

/// Sets an input, which may lie past those that the node lists.
pub fn set_input(node: &mut Node, position: usize, value: ValueId) {
    node.inputs.resize(node.inputs.len().max(position + 1), None);
    node.inputs[position] = Some(value);
}

/// Makes every node read, and write, the replacement of each value that has one.
pub fn rename(graph: &mut Graph, replacements: &HashMap<ValueId, ValueId>) {
    for id in graph.order.clone() {
        let node = &mut graph[id];
        for value in node.inputs.iter_mut().flatten().chain(&mut node.outputs) {
            *value = replacements.get(value).copied().unwrap_or(*value);
        }
    }
}
