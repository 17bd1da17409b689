//! Finds the values whose channels can be rescaled together without changing the model.

use std::collections::HashSet;

use super::{Equalizer, Users, channels};
use crate::model::ir::{Graph, Node, NodeKey, ValueId, ValueKey};
use crate::model::numeric::masks::is_fill;
use crate::model::schema::{
    ActivationFunctionType as Activation, BuiltinOperator as Op, ConcatenationOptions,
};
use crate::quantizer::analysis::{real_inputs, real_outputs};
use crate::quantizer::calibrate::Profile;
use crate::quantizer::rewrite::edit::floats;
use crate::runtime::ops::{self, Commutes};
use crate::support::partition::Partition;

/// Values that share factors. A narrower one, which is padded later, takes the first of them.
pub struct Group {
    pub values: Vec<ValueKey>,
    pub readers: Vec<NodeKey>,
    pub writers: Vec<NodeKey>,
}

impl Equalizer<'_> {
    /// `free` holds the users of each weight that may change.
    pub fn groups(&self, free: &[Users]) -> Vec<Group> {
        let mut partition = Partition::default();
        let mut fixed = HashSet::new();
        for (id, graph) in self.model.graphs() {
            let mut own = Vec::from_iter(graph.inputs.iter().chain(&graph.outputs).copied());
            for (at, node) in graph.nodes() {
                own.extend(self.link((id, at), node, &mut partition));
            }
            fixed.extend(own.into_iter().map(|value| (id, value)));
        }
        // A shared weight takes one set of factors for its rows, and one for its columns.
        for pair in free.iter().flat_map(|users| users.windows(2)) {
            let [((a, _), first), ((b, _), second)] = [pair[0], pair[1]];
            partition.join((a, first.input), (b, second.input));
            partition.join((a, first.output), (b, second.output));
        }
        let links = Vec::from_iter(self.model.graphs.iter().map(Graph::links));
        let is_free = |&key @ (id, value): &ValueKey| {
            let is_profiled = |profile: &Profile| {
                profile.blocks > 0.0 && profile.channels().len() == channels(self.model, key)
            };
            !fixed.contains(&key)
                && !self.policy.ranges.contains_key(&key)
                && links[id.index()].producer(value).is_some()
                && self.statistics.get(&key).is_some_and(is_profiled)
        };
        let group = |values: Vec<ValueKey>| {
            let mut group = Group { values, readers: Vec::new(), writers: Vec::new() };
            for &(id, value) in &group.values {
                let links = &links[id.index()];
                group.readers.extend(links.readers(value).iter().map(|&at| (id, at)));
                group.writers.extend(links.producer(value).map(|at| (id, at)));
            }
            group.readers.retain(|key| self.layers.contains_key(key));
            group.writers.retain(|key| self.layers.contains_key(key));
            group
        };
        let classes = partition.classes().into_iter();
        classes.filter(|values| values.iter().all(is_free)).map(group).collect()
    }

    /// Joins the values that a node passes factors between, and returns those that it fixes.
    fn link(
        &self,
        key @ (id, _): NodeKey,
        node: &Node,
        partition: &mut Partition<ValueKey>,
    ) -> Vec<ValueId> {
        let graph = &self.model[id];
        let commutes = matches!(node.activation(), Activation::NONE | Activation::RELU);
        if let Some(view) = self.layers.get(&key) {
            partition.join((id, view.output), (id, view.output));
            let passes = commutes || (self.through_relu6 && node.activation() == Activation::RELU6);
            let mut fixed = Vec::new();
            if !passes || channels(self.model, (id, view.output)) != view.rows {
                fixed.push(view.output);
            }
            if channels(self.model, (id, view.input)) != view.input_channels() {
                fixed.push(view.input);
            }
            return fixed;
        }
        let joined = if commutes { commuting_inputs(graph, node) } else { Vec::new() };
        let (&[output], [_, ..]) = (&node.outputs[..], &joined[..]) else {
            return node.operands().chain(real_outputs(graph, node)).collect();
        };
        joined.iter().for_each(|&input| partition.join((id, output), (id, input)));
        node.operands().filter(|input| !joined.contains(input)).collect()
    }
}

/// The inputs whose channels, if all were scaled alike, would scale the output's in the same way.
fn commuting_inputs(graph: &Graph, node: &Node) -> Vec<ValueId> {
    let inputs = Vec::from_iter(real_inputs(graph, node).into_iter().map(|(_, input)| input));
    let (&[output], Some(&first)) = (&node.outputs[..], inputs.first()) else { return Vec::new() };
    let rank = graph[first].shape.len() as i64;
    let width = graph[output].shape.last();
    let integers =
        |position| node.input(position).and_then(|input| graph[input].tensor().ok()?.to_i64().ok());
    let is_last = |axis: i64| axis == -1 || axis == rank - 1;
    let joined = match ops::descriptor(node).map_or(Commutes::None, |known| known.commutes) {
        Commutes::All => inputs,
        Commutes::Concatenation if !is_last(node.options::<ConcatenationOptions>().axis.into()) => {
            inputs
        }
        Commutes::OneFactor if inputs.len() == 2 && first != inputs[1] => {
            let size = |input: &&ValueId| (!graph[**input].is_constant(), graph[**input].len());
            inputs.iter().rev().max_by_key(size).into_iter().copied().collect()
        }
        Commutes::Reduction if integers(1).is_some_and(|axes| !axes.into_iter().any(is_last)) => {
            inputs
        }
        Commutes::Padding => {
            let fill = node.input(2).map_or(Some(vec![0.0]), |fill| floats(graph, fill));
            let is_neutral = fill.is_some_and(|fill| fill.iter().all(|&x| x == 0.0 || is_fill(x)));
            let appends = |pads: Vec<i64>| matches!(pads[..], [.., 0, after] if after == 0 || node.code == Op::PAD);
            return Vec::from_iter(
                (is_neutral && integers(1).is_some_and(appends)).then_some(first),
            );
        }
        Commutes::First => vec![first],
        _ => Vec::new(),
    };
    let fits = joined
        .iter()
        .all(|&input| !graph[input].is_constant() && graph[input].shape.last() == width);
    if fits { joined } else { Vec::new() }
}
