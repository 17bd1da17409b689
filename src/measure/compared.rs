//! Which values of a model are compared.
//!
//! They are its outputs, as far as those can be. A choice among close scores flips with any rounding,
//! so the scores are compared in its place. All of this goes by structure alone, and looks through
//! conversions, so that it finds the same places in a float model and in any file made from it.

use serde::Serialize;

use super::slice::Slice;
use crate::data::feed::qualified_name;
use crate::model::ir::{Entry, Graph, Links, Model, Node, ValueId};
use crate::model::schema::{BuiltinOperator as Op, ConcatenationOptions};
use crate::model::tensor::element_count;
use crate::runtime::interpreter::{Cut, is_control_flow, unrunnable};
use crate::runtime::ops::{self, Class};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Output,
    /// An output that follows from a choice, such as a class number or a list of detections.
    Chosen,
    /// What such a choice is made from.
    Scores,
    /// The last value before an operator that cannot be run. It says nothing of any output.
    Upstream,
}

#[derive(Clone, Debug)]
pub struct Compared {
    pub name: String,
    pub role: Role,
    pub value: ValueId,
    /// Its position among the outputs of its entry, if it is one.
    pub port: Option<usize>,
    pub is_integer: bool,
    pub logits: Option<Logits>,
    /// The operands of a concatenation that ends the model. One may hide behind a larger one.
    pub parts: Vec<Slice>,
}

/// The input of a softmax or a sigmoid that ends the model, whose saturation hides no error.
#[derive(Clone, Copy, Debug)]
pub struct Logits {
    pub value: ValueId,
    pub is_softmax: bool,
}

/// An output that has no figure.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Unmeasured {
    /// Its name.
    pub name: String,
    /// Why it was not measured.
    pub reason: String,
}

/// The values of `entry` that can be compared, outputs first, and the outputs that cannot be run.
pub fn find(model: &Model, entry: &Entry) -> (Vec<Compared>, Vec<Unmeasured>) {
    let graph = &model[entry.graph];
    let links = graph.links();
    let gaps = unrunnable(model, entry.graph);
    let choices = final_choices(graph);
    let describe = |name: String, role, value, port| Compared {
        name,
        role,
        value,
        port,
        is_integer: !graph[value].is_quantized() && !graph[value].dtype.is_float(),
        logits: logits(graph, &links, value),
        parts: parts(graph, &links, value).unwrap_or_default(),
    };
    let mut compared = Vec::new();
    let mut unmeasured = Vec::new();
    for (position, port) in entry.outputs.iter().enumerate() {
        let name = qualified_name(model, entry, port);
        if let Some(gap) = gaps.cause(port.value) {
            let reason = format!("it lies behind {}, which cannot be run", graph[gap].kind());
            unmeasured.push(Unmeasured { name, reason });
        } else {
            let role =
                if choices.cause(port.value).is_some() { Role::Chosen } else { Role::Output };
            compared.push(describe(name, role, port.value, Some(position)));
        }
    }
    let is_computed = |&&value: &&ValueId| {
        links.producer(value).is_some() && !links.is_output(value) && gaps.cause(value).is_none()
    };
    for (role, cut) in [(Role::Scores, &choices), (Role::Upstream, &gaps)] {
        for &value in cut.border.iter().filter(is_computed) {
            compared.push(describe(graph[value].name.to_string(), role, value, None));
        }
    }
    (compared, unmeasured)
}

/// The choices that an output follows and no layer does, and all that depends on them.
fn final_choices(graph: &Graph) -> Cut {
    let mut feeds_layer = vec![false; graph.value_count()];
    let mut feeds_real = vec![false; graph.value_count()];
    let mut feeds_output = vec![false; graph.value_count()];
    for &output in &graph.outputs {
        feeds_real[output.index()] = graph[output].is_real();
        feeds_output[output.index()] = true;
    }
    let mut is_choice = vec![false; graph.node_count()];
    for (at, node) in graph.nodes().rev() {
        let any_output = |flags: &[bool]| node.outputs.iter().any(|output| flags[output.index()]);
        let descriptor = ops::descriptor(node);
        let is_layer =
            descriptor.is_some_and(|known| known.layer.is_some()) || is_control_flow(node);
        let before_layer = is_layer || any_output(&feeds_layer);
        let before_real = any_output(&feeds_real);
        let before_output = any_output(&feeds_output);
        let discretizes = !before_real
            && descriptor.is_some()
            && node.code != Op::SHAPE
            && node.operands().any(|input| graph[input].is_real())
            && !node.outputs.iter().any(|&output| graph[output].is_real());
        is_choice[at.index()] =
            before_output && !before_layer && (discretizes || ops::is(node, Class::CHOOSES));
        for input in node.operands() {
            feeds_layer[input.index()] |= before_layer;
            feeds_real[input.index()] |= before_real;
            feeds_output[input.index()] |= before_output;
        }
    }
    Cut::new(graph, |at| is_choice[at.index()])
}

/// The operator that computes a value, and the conversions and rearrangements after it, in order.
fn last_steps<'a>(
    graph: &'a Graph,
    links: &Links,
    value: ValueId,
) -> Option<(&'a Node, Vec<&'a Node>)> {
    let mut after = Vec::new();
    let mut node = &graph[links.producer(value)?];
    while ops::is(node, Class::RESHAPES)
        || matches!(node.code, Op::QUANTIZE | Op::DEQUANTIZE | Op::TRANSPOSE)
    {
        after.push(node);
        node = &graph[links.producer(node.input(0)?)?];
    }
    after.reverse();
    Some((node, after))
}

fn logits(graph: &Graph, links: &Links, value: ValueId) -> Option<Logits> {
    let (last, _) = last_steps(graph, links, value)?;
    if !matches!(last.code, Op::SOFTMAX | Op::LOGISTIC) {
        return None;
    }
    // The codes, if there are any, tell which logits were clipped on purpose.
    let mut value = last.input(0)?;
    if let Some(source) = links.producer(value)
        && graph[source].code == Op::DEQUANTIZE
    {
        value = graph[source].input(0)?;
    }
    Some(Logits { value, is_softmax: last.code == Op::SOFTMAX })
}

/// Where each operand of a final concatenation lies in `value`.
fn parts(graph: &Graph, links: &Links, value: ValueId) -> Option<Vec<Slice>> {
    let (join, after) = last_steps(graph, links, value)?;
    if join.code != Op::CONCATENATION {
        return None;
    }
    let shape = &graph[*join.outputs.first()?].shape;
    let axis = join.options::<ConcatenationOptions>().axis.checked_rem_euclid(shape.len() as i32)?;
    let len = shape[axis as usize];
    let mut stride = element_count(&shape[axis as usize + 1..]);
    for transpose in after.iter().filter(|node| node.code == Op::TRANSPOSE) {
        let before = &graph[transpose.input(0)?].shape;
        let is_joined =
            |&at: &usize| before[at] == len && element_count(&before[at + 1..]) == stride;
        let from = (0..before.len()).find(is_joined)?;
        let order = graph[transpose.input(1)?].tensor().ok()?.to_i64().ok()?;
        let to = order.iter().position(|&axis| axis == from as i64)?;
        stride = element_count(graph[*transpose.outputs.first()?].shape.get(to + 1..)?);
    }
    let mut parts = Vec::new();
    let mut start = 0;
    for operand in join.operands() {
        let end = start + graph[operand].shape.get(axis as usize)?;
        if end > len {
            return None;
        }
        parts.push(Slice::new(len, stride, start..end));
        start = end;
    }
    (parts.len() > 1 && start == len && len * stride > 0).then_some(parts)
}
