//! Values that cross into subgraphs and variables as raw bytes, and so must share parameters.

use std::collections::{BTreeMap, HashMap};

use super::pins::constant_range;
use super::Forms;
use crate::calibrate::Statistics;
use crate::interpreter::is_control_flow;
use crate::ir::{Model, NodeKey, ValueKey};
use crate::numeric::Range;
use crate::schema::{BuiltinOperator as Op, VarHandleOptions};

/// Where a tied value is seen.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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
pub fn tied_ranges(model: &Model, forms: &Forms, statistics: &Statistics) -> BTreeMap<End, Range> {
    let mut groups = Groups::default();
    for (id, graph) in model.graphs() {
        let links = graph.links();
        for (at, node) in graph.nodes().filter(|(_, node)| is_control_flow(node)) {
            if !forms.get(&(id, at)).is_some_and(|choice| choice.form.compute.is_integer()) {
                continue;
            }
            let skipped = usize::from(!matches!(node.code, Op::WHILE | Op::STABLEHLO_WHILE));
            let reads = Vec::from_iter((skipped..node.inputs.len()).map(|position| End::Read((id, at), position)));
            let written = Vec::from_iter(node.outputs.iter().map(|&output| End::Written((id, output))));
            let handle = node.input(0).and_then(|handle| links.producer(handle));
            let VarHandleOptions { container, shared_name } =
                handle.map(|handle| graph[handle].options()).unwrap_or_default();
            if matches!(node.code, Op::READ_VARIABLE | Op::ASSIGN_VARIABLE) {
                groups.join(&[&reads[..], &written[..]].concat(), &[End::Variable(container, shared_name)]);
            }
            for (position, callee) in node.callees().into_iter().enumerate() {
                let borders = |values: &[_]| Vec::from_iter(values.iter().map(|&value| End::Border((callee, value))));
                groups.join(&reads, &borders(&model[callee].inputs));
                // The first subgraph of a loop is its condition.
                if skipped == 1 || position == 1 {
                    groups.join(&written, &borders(&model[callee].outputs));
                }
            }
            if skipped == 0 {
                groups.join(&reads, &written);
            }
        }
    }
    let value_at = |end: &End| match *end {
        End::Read((id, at), position) => Some((id, model[id][at].input(position)?)),
        End::Written(key) | End::Border(key) => Some(key),
        End::Variable(..) => None,
    };
    let ends = Vec::from_iter(groups.index.iter().filter_map(|(end, &at)| Some((end, value_at(end)?, groups.root(at)))));
    let mut ranges = HashMap::<usize, Range>::new();
    for &(_, key @ (id, value), root) in &ends {
        let range = statistics.get(&key).map_or_else(|| constant_range(&model[id], value), |p| p.range());
        ranges.entry(root).and_modify(|all| *all = all.union(range)).or_insert(range);
    }
    let real = ends.into_iter().filter(|&(_, (id, value), _)| model[id][value].is_float());
    real.map(|(end, _, root)| (end.clone(), ranges[&root])).collect()
}

#[derive(Default)]
struct Groups {
    index: HashMap<End, usize>,
    parents: Vec<usize>,
}

impl Groups {
    fn root(&self, mut at: usize) -> usize {
        while self.parents[at] != at {
            at = self.parents[at];
        }
        at
    }

    /// Ties the ends of two lists pair by pair.
    fn join(&mut self, ours: &[End], theirs: &[End]) {
        for pair in ours.iter().zip(theirs) {
            let [a, b] = <[&End; 2]>::from(pair).map(|end| {
                let at = *self.index.entry(end.clone()).or_insert(self.parents.len());
                self.parents.extend((at == self.parents.len()).then_some(at));
                self.root(at)
            });
            self.parents[a.max(b)] = a.min(b);
        }
    }
}
