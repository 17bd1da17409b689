//! Values that cross into subgraphs and variables as raw bytes, and so must share parameters.

use std::collections::BTreeMap;

use super::Forms;
use super::pins::constant_range;
use crate::model::ir::{Model, NodeKey, ValueKey};
use crate::model::numeric::Range;
use crate::model::schema::{BuiltinOperator as Op, VarHandleOptions};
use crate::quantizer::calibrate::{Profile, Statistics};
use crate::runtime::interpreter::is_control_flow;
use crate::support::partition::Partition;

/// Where a tied value is seen.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    /// An input of a node, by position.
    Read(NodeKey, usize),
    /// An output of a node.
    Written(ValueKey),
    /// An input or output of a subgraph.
    Border(ValueKey),
    Variable(Option<String>, Option<String>),
}

/// The range that each end of the integer control operators must cover.
pub fn tied_ranges(
    model: &Model,
    forms: &Forms,
    statistics: &Statistics,
    range_of: impl Fn(&Profile) -> Range,
) -> BTreeMap<End, Range> {
    let mut groups = Partition::default();
    let mut join = |ours: &[End], theirs: &[End]| {
        ours.iter().zip(theirs).for_each(|(a, b)| groups.join(a.clone(), b.clone()));
    };
    for (id, graph) in model.graphs() {
        let links = graph.links();
        for (at, node) in graph.nodes().filter(|(_, node)| is_control_flow(node)) {
            if !forms.get(&(id, at)).is_some_and(|choice| choice.form.compute.is_integer()) {
                continue;
            }
            let skipped = usize::from(!matches!(node.code, Op::WHILE | Op::STABLEHLO_WHILE));
            let reads = Vec::from_iter(
                (skipped..node.inputs.len()).map(|position| End::Read((id, at), position)),
            );
            let written =
                Vec::from_iter(node.outputs.iter().map(|&output| End::Written((id, output))));
            let handle = node.input(0).and_then(|handle| links.producer(handle));
            let VarHandleOptions { container, shared_name } =
                handle.map(|handle| graph[handle].options()).unwrap_or_default();
            if matches!(node.code, Op::READ_VARIABLE | Op::ASSIGN_VARIABLE) {
                join(
                    &[&reads[..], &written[..]].concat(),
                    &[End::Variable(container, shared_name)],
                );
            }
            for (position, callee) in node.callees().into_iter().enumerate() {
                let borders = |values: &[_]| {
                    Vec::from_iter(values.iter().map(|&value| End::Border((callee, value))))
                };
                join(&reads, &borders(&model[callee].inputs));
                // The first subgraph of a loop is its condition.
                if skipped == 1 || position == 1 {
                    join(&written, &borders(&model[callee].outputs));
                }
            }
            if skipped == 0 {
                join(&reads, &written);
            }
        }
    }
    let value_at = |end: &End| match *end {
        End::Read((id, at), position) => Some((id, model[id][at].input(position)?)),
        End::Written(key) | End::Border(key) => Some(key),
        End::Variable(..) => None,
    };
    let mut ranges = BTreeMap::new();
    for ends in groups.classes() {
        let is_float = |&(_, (id, value)): &(&End, ValueKey)| model[id][value].is_float();
        let values = ends.iter().filter_map(|end| Some((end, value_at(end)?))).filter(is_float);
        let seen = |(_, key @ (id, value)): (&End, ValueKey)| {
            statistics.get(&key).map_or_else(|| constant_range(&model[id], value), &range_of)
        };
        let range = values.clone().map(seen).fold(Range::ZERO, Range::union);
        ranges.extend(values.map(|(end, _)| (end.clone(), range)));
    }
    ranges
}
