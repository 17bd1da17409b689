//! Recognises, from the graph alone, what int8 activations are known to ruin.

use std::collections::HashSet;

use super::Reason;
use crate::model::ir::{Graph, Links, Node, NodeId};
use crate::model::schema::{ActivationFunctionType as Activation, BuiltinOperator as Op};
use crate::quantizer::analysis::{has_weights, nearest_source, norm_ends, real_outputs};
use crate::runtime::interpreter::is_control_flow;
use crate::runtime::ops::{self, Class, LayerKind, LayerView, Scales};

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
                    continue;
                }
                if open(&self.graph[other]) {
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
        let roots = Vec::from_iter(norm_ends(graph, links));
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

    /// For each node, whether no layer lies between it and the graph's outputs.
    fn tail(&self) -> Vec<bool> {
        let mut is_tail = vec![false; self.graph.node_count()];
        for (id, node) in self.graph.nodes().rev() {
            let readers = self.neighbours(id, Direction::Downstream);
            is_tail[id.index()] = !has_weights(self.graph, node)
                && !is_control_flow(node)
                && readers.iter().all(|reader| is_tail[reader.index()]);
        }
        is_tail
    }

    /// What follows the last layers of a loop's body. It updates state that crosses in float anyway,
    /// and a small step that is rounded away on each turn never adds up as it should.
    pub fn mark_state_updates(&mut self) {
        let is_tail = self.tail();
        let nodes =
            Vec::from_iter(self.graph.order.iter().copied().filter(|id| is_tail[id.index()]));
        self.mark(&nodes, &Reason::LoopState);
    }

    /// What follows the last layers, if it joins values that may differ in units, or has a fixed
    /// output scale. The model's outputs are float, so this adds no conversion.
    pub fn mark_tail(&mut self) {
        let graph = self.graph;
        let is_tail = self.tail();
        let is_seed = |&(id, node): &(NodeId, &Node)| {
            let is_fixed =
                ops::descriptor(node).is_some_and(|d| matches!(d.scales, Scales::Fixed { .. }));
            is_tail[id.index()] && (is_fixed || node.code == Op::CONCATENATION)
        };
        let seeds = Vec::from_iter(graph.nodes().filter(is_seed).map(|(id, _)| id));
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
