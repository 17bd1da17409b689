//! Finds the values whose channels can be rescaled together without changing the model.

use std::collections::HashSet;

use super::{Equalizer, channels};
use crate::model::ir::{Graph, Node, NodeId, ValueId};
use crate::model::schema::{
    ActivationFunctionType as Activation, BuiltinOperator as Op, ConcatenationOptions,
};
use crate::quantizer::plan::{real_inputs, real_outputs};
use crate::quantizer::rewrite::edit::floats;
use crate::runtime::ops::{self, Commutes};
use crate::support::partition::Partition;

/// Values that share factors. A narrower one, which is padded later, takes the first of them.
pub struct Group {
    pub values: Vec<ValueId>,
    pub readers: Vec<NodeId>,
    pub writers: Vec<NodeId>,
}

impl Equalizer<'_> {
    pub fn groups(&self) -> Vec<Group> {
        let graph = self.graph;
        let links = self.graph.links();
        let mut partition = Partition::default();
        let mut fixed: HashSet<ValueId> =
            graph.inputs.iter().chain(&graph.outputs).copied().collect();
        for (at, node) in graph.nodes() {
            let passes = matches!(node.activation(), Activation::NONE | Activation::RELU);
            let joined = if passes { commuting_inputs(graph, node) } else { Vec::new() };
            if let Some(view) = self.layers.get(&at) {
                partition.join(view.output, view.output);
                let passes =
                    passes || (self.through_relu6 && node.activation() == Activation::RELU6);
                fixed.extend(
                    (!passes || channels(graph, view.output) != view.rows).then_some(view.output),
                );
                fixed.extend(
                    (channels(graph, view.input) != view.input_channels()).then_some(view.input),
                );
            } else if let (&[output], false) = (&node.outputs[..], joined.is_empty()) {
                joined.iter().for_each(|&input| partition.join(output, input));
                fixed.extend(node.operands().filter(|input| !joined.contains(input)));
            } else {
                fixed.extend(node.operands().chain(real_outputs(graph, node)));
            }
        }
        let is_free = |&value: &ValueId| {
            let profile = self.statistics.get(&(self.id, value));
            !fixed.contains(&value)
                && !self.policy.ranges.contains_key(&(self.id, value))
                && links.producer(value).is_some()
                && profile
                    .is_some_and(|p| p.blocks > 0.0 && p.channels().len() == channels(graph, value))
        };
        let group = |values: Vec<ValueId>| {
            let is_layer = |at: &NodeId| self.layers.contains_key(at);
            let readers = values
                .iter()
                .flat_map(|&value| links.readers(value))
                .copied()
                .filter(is_layer)
                .collect();
            let writers =
                values.iter().filter_map(|&value| links.producer(value)).filter(is_layer).collect();
            Group { values, readers, writers }
        };
        partition
            .classes()
            .into_iter()
            .filter(|values| values.iter().all(is_free))
            .map(group)
            .collect()
    }
}

/// The inputs whose channels, if all were scaled alike, would scale the output's in the same way.
fn commuting_inputs(graph: &Graph, node: &Node) -> Vec<ValueId> {
    let inputs = Vec::from_iter(real_inputs(graph, node).into_iter().map(|(_, input)| input));
    let (&[output], Some(&first)) = (&node.outputs[..], inputs.first()) else { return Vec::new() };
    let rank = graph[first].shape.len() as i64;
    let width = channels(graph, output);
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
            let is_neutral =
                fill.is_some_and(|fill| fill.iter().all(|x| *x == 0.0 || x.abs() > 1e30));
            let appends = |pads: Vec<i64>| matches!(pads[..], [.., 0, after] if after == 0 || node.code == Op::PAD);
            return Vec::from_iter(
                (is_neutral && integers(1).is_some_and(appends)).then_some(first),
            );
        }
        Commutes::First => vec![first],
        _ => Vec::new(),
    };
    let fits =
        joined.iter().all(|&input| !graph[input].is_constant() && channels(graph, input) == width);
    if fits { joined } else { Vec::new() }
}
