//! What a node reads and writes, as quantization sees it.

use crate::model::ir::{Graph, Links, Node, NodeId, ValueId};
use crate::model::schema::BuiltinOperator as Op;
use crate::runtime::interpreter::is_control_flow;
use crate::runtime::ops::{self, LayerKind, LayerView};

/// The steps that may lie between two operators of a pattern.
pub const REACH: usize = 6;
/// The elements from which a constant that is gathered from counts as weights.
pub const LEAST_TABLE: usize = 1024;

/// The position and value of each float operand that an integer form would quantize as data.
pub fn real_inputs(graph: &Graph, node: &Node) -> Vec<(usize, ValueId)> {
    let descriptor = if is_control_flow(node) { None } else { ops::descriptor(node) };
    let operands = node.inputs.iter().enumerate().filter_map(|(at, input)| Some((at, (*input)?)));
    let weights = LayerView::of(graph, node).filter(|view| view.kind() != LayerKind::Table);
    operands
        .filter(|&(at, _)| descriptor.is_none_or(|descriptor| descriptor.data.contains(at)))
        .filter(|&(at, _)| weights.is_none_or(|view| view.layer.weights != at))
        .filter(|&(_, input)| graph[input].is_float())
        .collect()
}

pub fn real_outputs<'a>(graph: &'a Graph, node: &'a Node) -> impl Iterator<Item = ValueId> + 'a {
    node.outputs.iter().copied().filter(|&output| graph[output].is_float())
}

/// The first node that is `wanted` on the way back from `start`, along first computed inputs.
pub fn nearest_source(
    graph: &Graph,
    links: &Links,
    start: NodeId,
    wanted: impl Fn(&Node) -> bool,
) -> Option<NodeId> {
    let back = |&id: &NodeId| {
        let source = graph[id].operands().find_map(|input| links.producer(input))?;
        (!has_weights(graph, &graph[source])).then_some(source)
    };
    std::iter::successors(back(&start), back).take(REACH).find(|&id| wanted(&graph[id]))
}

/// Whether the node is a layer, a recurrent operator, or a read from a large table.
pub fn has_weights(graph: &Graph, node: &Node) -> bool {
    let is_table = |(_, input): &(usize, ValueId)| {
        graph[*input].is_constant() && graph[*input].len() >= LEAST_TABLE
    };
    LayerView::of(graph, node).is_some()
        || ops::descriptor(node).is_some_and(|descriptor| descriptor.lower_state.is_some())
        || (matches!(node.code, Op::GATHER | Op::GATHER_ND)
            && real_inputs(graph, node).iter().any(is_table))
}
