//! Layer norms and RMS norms: spelt out in operators, or wrapped in a composite.

use std::collections::HashSet;

use super::operands::{REACH, has_weights, nearest_source};
use crate::model::ir::{Graph, Links, Node, NodeId, ValueId};
use crate::model::schema::BuiltinOperator as Op;

/// A division by the root of a mean of squares.
pub struct Norm {
    pub square: NodeId,
    pub mean: NodeId,
    pub root: NodeId,
}

/// The norms that are spelt out.
pub fn norms(graph: &Graph, links: &Links) -> Vec<Norm> {
    let is_root = |node: &Node| matches!(node.code, Op::RSQRT | Op::SQRT | Op::POW);
    let is_mean = |node: &Node| matches!(node.code, Op::MEAN | Op::SUM);
    let is_square = |node: &Node| match node.code {
        Op::MUL => node.input(0) == node.input(1),
        code => matches!(code, Op::SQUARE | Op::SQUARED_DIFFERENCE | Op::POW),
    };
    let norm = |(root, _): (NodeId, &Node)| {
        let mean = nearest_source(graph, links, root, is_mean)?;
        Some(Norm { square: nearest_source(graph, links, mean, is_square)?, mean, root })
    };
    graph.nodes().filter(|(_, node)| is_root(node)).filter_map(norm).collect()
}

/// The last node of each norm's own: its root, or its composite. Converters also wrap attention in
/// composites, which is as hard on int8.
pub fn norm_ends(graph: &Graph, links: &Links) -> HashSet<NodeId> {
    let composites = graph.nodes().filter(|(_, node)| node.code == Op::STABLEHLO_COMPOSITE);
    let roots = norms(graph, links).into_iter().map(|norm| norm.root);
    roots.chain(composites.map(|(at, _)| at)).collect()
}

/// Whether a value is the result of one of the norms with these `ends`, perhaps with a gain and an
/// offset.
pub fn is_normalized(graph: &Graph, links: &Links, ends: &HashSet<NodeId>, value: ValueId) -> bool {
    let mut level = HashSet::from([value]);
    for _ in 0..REACH {
        let sources = level.iter().filter_map(|&value| links.producer(value));
        let sources = Vec::from_iter(sources.filter(|&at| !has_weights(graph, &graph[at])));
        if sources.iter().any(|at| ends.contains(at)) {
            return true;
        }
        level = sources.iter().flat_map(|&at| graph[at].operands()).collect();
    }
    false
}
