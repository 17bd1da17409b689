//! Finds the constants that mask the scores of a softmax.
//!
//! A mask is a term: it is added to the scores, or selected in their place. A large constant that
//! multiplies the scores themselves is a temperature.

use super::{has_weights, real_inputs};
use crate::model::ir::{Graph, Node, NodeId, ValueId};
use crate::model::numeric::masks::is_mask;
use crate::model::schema::BuiltinOperator as Op;

/// An input of a node that holds mask values.
pub struct MaskOperand {
    pub node: NodeId,
    pub position: usize,
    pub constant: ValueId,
}

pub fn masks(graph: &Graph) -> Vec<MaskOperand> {
    let from_layer = values_from_layers(graph);
    // The values on the way to a softmax, and those of them that are terms of a sum or a selection.
    let mut is_score = vec![false; graph.value_count()];
    let mut is_term = vec![false; graph.value_count()];
    let mut masks = Vec::new();
    for (at, node) in graph.nodes().rev() {
        let any_output = |flags: &[bool]| node.outputs.iter().any(|output| flags[output.index()]);
        if node.code != Op::SOFTMAX && (multiplies_matrices(graph, node) || !any_output(&is_score))
        {
            continue;
        }
        let joins_terms = matches!(node.code, Op::ADD | Op::SUB | Op::SELECT | Op::SELECT_V2);
        let makes_term = any_output(&is_term) && !any_output(&from_layer);
        for (position, input) in real_inputs(graph, node) {
            is_score[input.index()] = true;
            is_term[input.index()] = joins_terms || makes_term;
            // What is added or selected must lower the scores. A factor may get its sign elsewhere.
            let can_silence = |x: f32| match (node.code, position) {
                (Op::SUB, 1) => is_mask(-x),
                _ if joins_terms => is_mask(x),
                _ => makes_term && is_mask(-x.abs()),
            };
            if let Ok(constant) = graph[input].tensor()
                && constant.cast::<f32>().iter().any(|&x| can_silence(x))
            {
                masks.push(MaskOperand { node: at, position, constant: input });
            }
        }
    }
    masks
}

fn multiplies_matrices(graph: &Graph, node: &Node) -> bool {
    has_weights(graph, node) || node.code == Op::BATCH_MATMUL
}

/// For each value, whether it is a real function of some layer's result, as no mask is.
fn values_from_layers(graph: &Graph) -> Vec<bool> {
    let mut from_layer = vec![false; graph.value_count()];
    for (_, node) in graph.nodes() {
        let depends = multiplies_matrices(graph, node)
            || node.operands().any(|input| from_layer[input.index()]);
        for &output in &node.outputs {
            from_layer[output.index()] = depends && graph[output].is_float();
        }
    }
    from_layer
}
