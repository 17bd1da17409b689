//! Recognises, from the graph alone, what int8 activations are known to ruin.

use std::collections::HashSet;

use super::{Reason, real_inputs, real_outputs};
use crate::model::ir::{Graph, Links, Node, NodeId, ValueId};
use crate::model::schema::{ActivationFunctionType as Activation, BuiltinOperator as Op};
use crate::runtime::interpreter::is_control_flow;
use crate::runtime::ops::{self, Class, LayerKind, LayerView, Scales};

/// The steps that may lie between two operators of a pattern.
const REACH: usize = 6;
/// The elements from which a constant that is gathered from counts as weights.
pub const LEAST_TABLE: usize = 1024;

/// A division by the root of a mean of squares.
pub struct Norm {
    pub square: NodeId,
    pub mean: NodeId,
    pub root: NodeId,
}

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

/// Whether a value is the result of a norm, perhaps with a gain and an offset.
pub fn is_normalized(graph: &Graph, links: &Links, value: ValueId) -> bool {
    let mut level = vec![value];
    for _ in 0..REACH {
        let sources = level.iter().filter_map(|&value| links.producer(value)).map(|id| &graph[id]);
        let sources = Vec::from_iter(sources.filter(|node| !has_weights(graph, node)).take(16));
        if sources
            .iter()
            .any(|node| matches!(node.code, Op::RSQRT | Op::SQRT | Op::STABLEHLO_COMPOSITE))
        {
            return true;
        }
        level = sources.iter().flat_map(|node| node.operands()).collect();
    }
    false
}

/// The first node that is `wanted` on the way back from `start`, along first computed inputs.
fn nearest_source(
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

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Upstream,
    Downstream,
}

/// A reason against int8, for each node that has one.
pub struct Marks<'a> {
    graph: &'a Graph,
    links: &'a Links,
    pub reasons: Vec<Option<Reason>>,
}

impl<'a> Marks<'a> {
    pub fn new(graph: &'a Graph, links: &'a Links) -> Self {
        Self { graph, links, reasons: vec![None; graph.node_count()] }
    }

    /// The nodes next to `id` along float values.
    fn neighbours(&self, id: NodeId, direction: Direction) -> Vec<NodeId> {
        let graph = self.graph;
        let node = &self.graph[id];
        match direction {
            Direction::Upstream => {
                let inputs = node.operands().filter(|&input| graph[input].is_float());
                inputs.filter_map(|input| self.links.producer(input)).collect()
            }
            Direction::Downstream => real_outputs(graph, node)
                .flat_map(|output| self.links.readers(output))
                .copied()
                .collect(),
        }
    }

    /// The nodes that `seeds` reach through those that are `open`, and the closed ones that stop them.
    fn region(
        &self,
        seeds: &[NodeId],
        direction: Direction,
        open: impl Fn(&Node) -> bool,
    ) -> [Vec<NodeId>; 2] {
        let mut seen = vec![false; self.graph.node_count()];
        let mut next = seeds.to_vec();
        let mut inside = seeds.to_vec();
        let mut border = Vec::new();
        seeds.iter().for_each(|seed| seen[seed.index()] = true);
        while let Some(id) = next.pop() {
            for other in self.neighbours(id, direction) {
                if std::mem::replace(&mut seen[other.index()], true) {
                } else if open(&self.graph[other]) {
                    inside.push(other);
                    next.push(other);
                } else {
                    border.push(other);
                }
            }
        }
        [inside, border]
    }

    fn mark(&mut self, nodes: &[NodeId], reason: &Reason) {
        for id in nodes {
            self.reasons[id.index()].get_or_insert_with(|| reason.clone());
        }
    }

    /// Marks all between `seeds` and the layers around them, and returns those layers.
    pub fn mark_up_to_layers(&mut self, seeds: &[NodeId], reason: &Reason) -> Vec<NodeId> {
        let graph = self.graph;
        let open = |node: &Node| !has_weights(graph, node);
        let [before, writers] = self.region(seeds, Direction::Upstream, open);
        let [after, readers] = self.region(seeds, Direction::Downstream, open);
        // Branches that pass the seeds by, such as the centring in a norm.
        let [mut beside, _] = self.region(&before, Direction::Downstream, open);
        let [sources, _] = self.region(&after, Direction::Upstream, open);
        let sources = HashSet::<_>::from_iter(sources);
        beside.retain(|id| sources.contains(id));
        self.mark(&[before, beside, after].concat(), reason);
        [writers, readers].concat()
    }

    /// Norms and attention. A static layer beside them would have to round its input and output
    /// with one scale for all tokens and channels, which outliers dominate.
    pub fn mark_transformer_blocks(&mut self) {
        let graph = self.graph;
        let links = self.links;
        let is_product = |node: &Node| node.code == Op::BATCH_MATMUL && !has_weights(graph, node);
        let attends = |(id, _): (NodeId, &Node)| {
            nearest_source(graph, links, id, |node| node.code == Op::SOFTMAX)
        };
        let attention =
            Vec::from_iter(graph.nodes().filter(|(_, node)| is_product(node)).filter_map(attends));
        let mut roots = Vec::from_iter(norms(graph, links).iter().map(|norm| norm.root));
        // Converters wrap norms and attention in composites.
        let composites = graph.nodes().filter(|(_, node)| node.code == Op::STABLEHLO_COMPOSITE);
        roots.extend(composites.map(|(id, _)| id));
        let mut layers = self.mark_up_to_layers(&roots, &Reason::Norm);
        layers.extend(self.mark_up_to_layers(&attention, &Reason::Attention));
        layers.retain(|&id| match LayerView::of(graph, &graph[id]).map(|view| view.kind()) {
            Some(LayerKind::Dense | LayerKind::MatMul) => true,
            Some(LayerKind::Conv) => !attention.is_empty(),
            _ => false,
        });
        self.mark(&layers, &Reason::Transformer);
    }

    /// What leads to a logarithm. If no activation lies on the way, all of it is signal processing.
    pub fn mark_front_ends(&mut self) {
        let graph = self.graph;
        let is_activation = |node: &Node| {
            (has_weights(graph, node) && node.activation() != Activation::NONE)
                || ops::is(node, Class::ACTIVATION)
        };
        let logs = Vec::from_iter(
            graph.nodes().filter(|(_, node)| node.code == Op::LOG).map(|(id, _)| id),
        );
        let [mut cone, activations] =
            self.region(&logs, Direction::Upstream, |node| !is_activation(node));
        if !activations.is_empty() {
            [cone, _] = self.region(&logs, Direction::Upstream, |node| !has_weights(graph, node));
        }
        self.mark(&cone, &Reason::FrontEnd);
    }

    /// What follows the last layers, if it joins values that may differ in units, or has a fixed
    /// output scale. The model's outputs are float, so this adds no conversion.
    pub fn mark_tail(&mut self) {
        let graph = self.graph;
        let mut is_tail = vec![false; graph.node_count()];
        let mut seeds = Vec::new();
        for (id, node) in graph.nodes().rev() {
            let readers = self.neighbours(id, Direction::Downstream);
            is_tail[id.index()] = !has_weights(graph, node)
                && !is_control_flow(node)
                && readers.iter().all(|reader| is_tail[reader.index()]);
            let is_fixed =
                ops::descriptor(node).is_some_and(|d| matches!(d.scales, Scales::Fixed { .. }));
            if is_tail[id.index()] && (is_fixed || node.code == Op::CONCATENATION) {
                seeds.push(id);
            }
        }
        for direction in [Direction::Upstream, Direction::Downstream] {
            let [mut nodes, _] = self.region(&seeds, direction, |node| !has_weights(graph, node));
            nodes.retain(|id| is_tail[id.index()]);
            self.mark(&nodes, &Reason::Tail);
        }
    }

    /// The reciprocals that stand in for divisions, whose values span the square of a range.
    pub fn mark_divisions(&mut self) {
        let graph = self.graph;
        let links = self.links;
        let is_size = |input| links.producer(input).is_some_and(|id| graph[id].code == Op::ABS);
        let is_root = |node: &Node| node.code == Op::RSQRT && node.operands().any(is_size);
        let roots =
            Vec::from_iter(graph.nodes().filter(|(_, node)| is_root(node)).map(|(id, _)| id));
        self.mark_up_to_layers(&roots, &Reason::Fragile("it is part of a division"));
    }

    pub fn mark_fragile(&mut self) {
        for (id, node) in self.graph.nodes() {
            if let Some(reason) = ops::descriptor(node).and_then(|descriptor| descriptor.fragile) {
                self.mark(&[id], &Reason::Fragile(reason));
            }
        }
    }
}
