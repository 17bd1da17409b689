//! Cuts a model down to what can be run, and makes that cheap to run.

use super::{is_control_flow, prepare};
use crate::model::ir::{Entry, Graph, GraphId, Model, Node, NodeId, ValueId};
use crate::model::schema::BuiltinOperator as Op;
use crate::model::tensor::Store;
use crate::runtime::ops::{self, Site};
use crate::support::error::{ErrorKind, Result};

/// Some nodes of a graph, with all that depends on them.
pub struct Cut {
    /// For each value that is cut off, the marked node that it depends on.
    causes: Vec<Option<NodeId>>,
    /// The nodes that are left, in order.
    rest: Vec<NodeId>,
    /// The real values that are left, and that nodes of the cut read.
    pub border: Vec<ValueId>,
}

impl Cut {
    pub fn new(graph: &Graph, is_marked: impl Fn(NodeId) -> bool) -> Self {
        let mut cut =
            Self { causes: vec![None; graph.value_count()], rest: Vec::new(), border: Vec::new() };
        let mut is_on_border = vec![false; graph.value_count()];
        for (at, node) in graph.nodes() {
            let inherited = node.operands().find_map(|input| cut.cause(input));
            let Some(cause) = inherited.or(is_marked(at).then_some(at)) else {
                cut.rest.push(at);
                continue;
            };
            for input in node.operands() {
                let is_left = cut.cause(input).is_none() && !graph[input].is_constant();
                if is_left && graph[input].is_real() && !is_on_border[input.index()] {
                    is_on_border[input.index()] = true;
                    cut.border.push(input);
                }
            }
            for output in &node.outputs {
                cut.causes[output.index()] = Some(cause);
            }
        }
        cut
    }

    pub fn cause(&self, value: ValueId) -> Option<NodeId> {
        self.causes[value.index()]
    }
}

/// The operators of a graph that have no kernel here, or call a graph with one that has none.
pub fn unrunnable(model: &Model, id: GraphId) -> Cut {
    let mut has_gap = vec![false; model.graphs.len()];
    for inner in model.reachable(id).into_iter().skip(1) {
        let graph = &model[inner];
        has_gap[inner.index()] = graph.nodes().any(|(_, node)| lacks_kernel(graph, node));
    }
    let any_gap = has_gap.contains(&true);
    let graph = &model[id];
    Cut::new(graph, |at| {
        let mut called = graph[at].callees().into_iter().flat_map(|callee| model.reachable(callee));
        lacks_kernel(graph, &graph[at]) || (any_gap && called.any(|id| has_gap[id.index()]))
    })
}

/// The model without what is [`unrunnable`]. What that reads is returned in place of lost outputs.
pub fn runnable(model: &Model) -> Model {
    let mut rest = model.clone();
    for Entry { graph: id, .. } in model.entries() {
        let cut = unrunnable(model, id);
        let graph = &mut rest[id];
        graph.outputs.retain(|&output| cut.cause(output).is_none());
        graph.outputs.extend(cut.border);
        graph.order = cut.rest;
    }
    rest
}

fn lacks_kernel(graph: &Graph, node: &Node) -> bool {
    match ops::descriptor(node) {
        None => true,
        // Preparing these packs or expands their weights.
        Some(descriptor) if descriptor.layer.is_some() || node.code == Op::DEQUANTIZE => false,
        Some(_) if is_control_flow(node) => false,
        Some(_) => prepare(&Site::new(graph, node))
            .is_err_and(|error| error.kind() == ErrorKind::Unsupported),
    }
}

/// Runs each DEQUANTIZE of a constant now, as runtimes do when they load a model.
pub fn expand_stored_weights(graph: &mut Graph, store: &Store) -> Result<()> {
    graph.rewrite(|graph, id| {
        let (Op::DEQUANTIZE, Some(input), &[output]) =
            (graph[id].code, graph[id].input(0), &graph[id].outputs[..])
        else {
            return Ok(true);
        };
        if graph[input].is_constant() && graph[output].is_float() {
            let real = graph.real_constant(input)?;
            graph[output].shape = real.shape().into();
            graph[output].data = Some(store.keep(real.bytes().len(), [real.bytes()])?);
        }
        Ok(!graph[output].is_constant())
    })
}

/// Drops the nodes that nothing depends on.
pub fn prune(graph: &mut Graph) {
    let mut needed = vec![false; graph.value_count()];
    graph.outputs.iter().for_each(|output| needed[output.index()] = true);
    let mut order = Vec::with_capacity(graph.order.len());
    for (id, node) in graph.nodes().rev() {
        if has_effects(graph, node) || node.outputs.iter().any(|output| needed[output.index()]) {
            node.operands().for_each(|input| needed[input.index()] = true);
            order.push(id);
        }
    }
    order.reverse();
    graph.order = order;
}

/// Whether running the node may do more than write its outputs.
pub fn has_effects(graph: &Graph, node: &Node) -> bool {
    ops::descriptor(node).is_none_or(|descriptor| descriptor.impure)
        || !node.callees().is_empty()
        || node.operands().any(|input| graph[input].is_variable)
}
