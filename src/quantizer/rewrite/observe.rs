//! Cuts a model down to what can be run, and to what is worth comparing.
//!
//! Both go by structure alone, and look through conversions, so that they find the same places in
//! a float model and in any file made from it.

use super::edit::prune;
use crate::model::ir::{Entry, Graph, GraphId, Links, Model, Node, ValueId};
use crate::model::schema::BuiltinOperator as Op;
use crate::runtime::interpreter::{is_control_flow, prepare};
use crate::runtime::ops::{self, Site};
use crate::support::error::ErrorKind;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// An output, or what stands in for one that cannot be compared.
    Output,
    /// An output that is the softmax of the next probe.
    Probabilities,
    /// A steadier measure of the same error as the probe before it.
    Logits,
    /// An operand of a concatenation that ends the model, which may hide behind a larger one.
    Part,
}

#[derive(Clone, Debug)]
pub struct Probe {
    pub name: String,
    pub role: Role,
}

fn is_real(graph: &Graph, value: ValueId) -> bool {
    !graph[value].is_constant() && (graph[value].is_float() || graph[value].is_quantized())
}

/// The model without the operators that have no kernel here, or depend on one that has none. The
/// real values that those read become outputs in place of the lost ones.
pub fn runnable(model: &Model) -> Model {
    let has_gap = Vec::from_iter(
        model.graphs.iter().map(|graph| graph.nodes().any(|(_, node)| lacks_kernel(graph, node))),
    );
    let mut model = model.clone();
    let calls_gap = |model: &Model, node: &Node| {
        node.callees()
            .into_iter()
            .flat_map(|callee| model.reachable(callee))
            .any(|id| has_gap[id.index()])
    };
    if has_gap.contains(&true) {
        for Entry { graph: id, .. } in model.entries() {
            let graph = &model[id];
            let gaps = Vec::from_iter(
                graph.nodes().map(|(_, node)| lacks_kernel(graph, node) || calls_gap(&model, node)),
            );
            cut(&mut model, id, gaps);
        }
    }
    model
}

fn lacks_kernel(graph: &Graph, node: &Node) -> bool {
    match ops::descriptor(node) {
        None => true,
        // Preparing a layer packs its weights.
        Some(descriptor) if descriptor.layer.is_some() || is_control_flow(node) => false,
        Some(_) => prepare(&Site::new(graph, node))
            .is_err_and(|error| error.kind() == ErrorKind::Unsupported),
    }
}

/// Removes the nodes that are marked, by position, and all that depend on them.
fn cut(model: &mut Model, id: GraphId, marked: Vec<bool>) {
    let graph = &mut model[id];
    let mut lost = vec![false; graph.value_count()];
    let mut ends = Vec::new();
    let mut order = Vec::new();
    for ((at, node), is_marked) in graph.nodes().zip(marked) {
        if is_marked || node.operands().any(|input| lost[input.index()]) {
            ends.extend(
                node.operands().filter(|&input| !lost[input.index()] && is_real(graph, input)),
            );
            node.outputs.iter().for_each(|output| lost[output.index()] = true);
        } else {
            order.push(at);
        }
    }
    graph.outputs.retain(|output| !lost[output.index()]);
    graph.outputs.extend(ends);
    graph.order = order;
}

/// Makes the outputs of a runnable model's `entry` the values to compare, and describes them.
///
/// A choice among close scores flips with any rounding, so the scores are compared in its place.
pub fn observed(model: &mut Model, entry: &Entry) -> Vec<Probe> {
    let graph = &model[entry.graph];
    let mut feeds_layer = vec![false; graph.value_count()];
    let mut feeds_real = vec![false; graph.value_count()];
    graph.outputs.iter().for_each(|&output| feeds_real[output.index()] = is_real(graph, output));
    let mut choices = Vec::new();
    for (_, node) in graph.nodes().rev() {
        let any_output = |flags: &[bool]| node.outputs.iter().any(|output| flags[output.index()]);
        let is_layer =
            ops::descriptor(node).is_some_and(|d| d.layer.is_some()) || is_control_flow(node);
        let before_layer = is_layer || any_output(&feeds_layer);
        let before_real = any_output(&feeds_real);
        let chooses = matches!(
            node.code,
            Op::CUSTOM
                | Op::ARG_MAX
                | Op::ARG_MIN
                | Op::TOPK_V2
                | Op::NON_MAX_SUPPRESSION_V4
                | Op::NON_MAX_SUPPRESSION_V5
        );
        let discretizes = !before_real
            && node.code != Op::SHAPE
            && !node.outputs.iter().any(|&output| is_real(graph, output));
        choices.push(!before_layer && (chooses || discretizes));
        for input in node.operands() {
            feeds_layer[input.index()] |= before_layer;
            feeds_real[input.index()] |= before_real;
        }
    }
    choices.reverse();
    cut(model, entry.graph, choices);

    let graph = &model[entry.graph];
    let mut probes = Vec::new();
    let links = graph.links();
    for &output in graph.outputs.iter().filter(|&&output| is_real(graph, output)) {
        let port = entry.outputs.iter().find(|port| port.value == output);
        let name = port.map_or_else(|| graph[output].name.to_string(), |port| port.name.clone());
        let last = last_operator(graph, &links, output);
        let operands = Vec::from_iter(
            last.iter().flat_map(|node| node.operands()).filter(|&input| is_real(graph, input)),
        );
        let (own, inner) = match last.map(|node| node.code) {
            Some(Op::SOFTMAX) => (Role::Probabilities, Some(Role::Logits)),
            Some(Op::CONCATENATION) => (Role::Output, Some(Role::Part)),
            _ => (Role::Output, None),
        };
        probes.push((output, Probe { name: name.clone(), role: own }));
        if let Some(role) = inner {
            probes.extend(
                (1..)
                    .zip(operands)
                    .map(|(n, value)| (value, Probe { name: format!("{name}, part {n}"), role })),
            );
        }
    }
    let graph = &mut model[entry.graph];
    let (values, probes) = probes.into_iter().unzip();
    graph.outputs = values;
    prune(graph);
    probes
}

/// The operator that computes a value, before any conversion or rearrangement.
fn last_operator<'a>(graph: &'a Graph, links: &Links, value: ValueId) -> Option<&'a Node> {
    let producer = |value| links.producer(value).map(|at| &graph[at]);
    let mut chain = std::iter::successors(producer(value), |node| producer(node.input(0)?));
    chain.find(|node| {
        !matches!(
            node.code,
            Op::QUANTIZE | Op::DEQUANTIZE | Op::RESHAPE | Op::SQUEEZE | Op::TRANSPOSE
        )
    })
}
