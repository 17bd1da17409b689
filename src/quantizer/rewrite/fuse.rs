//! Merges activations, and constant gains and offsets, into the operator before them.
//!
//! Each merge saves a tensor that would otherwise be rounded.

use super::edit::{floats, is_on_a_grid, scaled_weights, set_input, vector};
use crate::model::ir::{Graph, Node, NodeId, ValueId};
use crate::model::numeric::masks::MASK;
use crate::model::schema::{ActivationFunctionType as Activation, BuiltinOperator as Op};
use crate::model::tensor::Store;
use crate::runtime::ops::{self, Class, LayerView};
use crate::support::error::Result;

/// `is_shared` says whether a layer's weights have other users.
pub fn fuse(graph: &mut Graph, is_shared: impl Fn(NodeId) -> bool, store: &Store) -> Result<()> {
    let links = graph.links();
    let mut merged = vec![false; graph.node_count()];
    for id in graph.order.clone() {
        while !merged[id.index()]
            && takes_activation(graph, &graph[id])
            && let output = graph[id].outputs[0]
            && let Some(reader) = links.sole_reader(output)
            && let &[result] = &graph[reader].outputs[..]
            && graph[result].is_float()
            && let Some(activation) = absorb(graph, id, reader, output, is_shared(id), store)?
        {
            graph[id].outputs[0] = result;
            graph[id].set_activation(activation);
            merged[reader.index()] = true;
        }
    }
    graph.order.retain(|id| !merged[id.index()]);
    Ok(())
}

/// Whether every runtime applies an activation that is fused into this node, and it has none yet.
fn takes_activation(graph: &Graph, node: &Node) -> bool {
    ops::is(node, Class::TAKES_ACTIVATION)
        && matches!(node.outputs[..], [output] if graph[output].is_float())
        && node.operands().all(|input| !graph[input].is_quantized())
        && node.clone().activation_mut().is_some_and(|slot| *slot == Activation::NONE)
}

/// Moves the arithmetic of `reader` into `id`, and returns the activation that is left to apply.
fn absorb(
    graph: &mut Graph,
    id: NodeId,
    reader: NodeId,
    link: ValueId,
    is_shared: bool,
    store: &Store,
) -> Result<Option<Activation>> {
    let node = graph[reader].clone();
    if matches!(node.code, Op::ADD | Op::MUL) {
        let is_absorbed = absorb_constant(graph, id, &node, link, is_shared, store)?;
        return Ok(is_absorbed.then(|| node.activation()));
    }
    Ok(ops::descriptor(&node).and_then(|descriptor| descriptor.clamp))
}

fn absorb_constant(
    graph: &mut Graph,
    id: NodeId,
    reader: &Node,
    link: ValueId,
    is_shared: bool,
    store: &Store,
) -> Result<bool> {
    let view = LayerView::of(graph, &graph[id]).filter(|view| view.is_affine(graph));
    let (Some(view), Some(other)) = (view, reader.operands().find(|&input| input != link)) else {
        return Ok(false);
    };
    let shape = &graph[other].shape;
    let len = graph[other].len();
    let per_channel = len == 1 || (len == view.rows && shape.last() == Some(&len));
    let fits = per_channel && shape.len() <= graph[link].shape.len();
    // Masks must stay where they can be seen.
    let tame = |values: &Vec<f32>| values.iter().all(|x| x.abs() < MASK);
    let (Some(constant), Some(position)) =
        (fits.then(|| floats(graph, other)).flatten().filter(tame), view.layer.bias)
    else {
        return Ok(false);
    };
    let mut bias = view.bias_values(graph)?;
    let pairs = bias.iter_mut().zip(constant.iter().cycle());
    if reader.code == Op::ADD {
        pairs.for_each(|(bias, offset)| *bias += offset);
    } else {
        // A single gain is mostly an attention scale, and a scaled copy would unshare weights.
        if len == 1 || is_shared || is_on_a_grid(&graph[view.weights]) {
            return Ok(false);
        }
        pairs.for_each(|(bias, gain)| *bias *= gain);
        let scaled = graph.add_value(scaled_weights(graph, &view, Some(&constant), None, store)?);
        set_input(&mut graph[id], view.layer.weights, scaled);
    }
    let bias = vector(graph, other, "", &bias)?;
    set_input(&mut graph[id], position, bias);
    Ok(true)
}
