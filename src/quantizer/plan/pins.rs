//! Parameters that are already in the file, from training or from an earlier quantizer.

use super::{Encoding, Policy};
use crate::model::ir::{Graph, Links, Model, ValueId};
use crate::model::numeric::masks::is_fill;
use crate::model::numeric::{Codes, Range};
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::quantizer::analysis::{real_inputs, real_outputs};
use crate::quantizer::calibrate::{Profile, Statistics};
use crate::runtime::ops::{self, Scales};

/// The parameters of the integer value that a float one is made from, or is made into.
pub fn pin(graph: &Graph, links: &Links, value: ValueId) -> Option<Encoding> {
    let producer =
        links.producer(value).map(|id| &graph[id]).filter(|node| node.code == Op::DEQUANTIZE);
    let reader =
        links.sole_reader(value).map(|id| &graph[id]).filter(|node| node.code == Op::QUANTIZE);
    let codes = producer
        .and_then(|node| node.input(0))
        .or(reader.and_then(|node| node.outputs.first().copied()));
    let codes = &graph[codes?];
    let encoding = Encoding { dtype: codes.dtype, affine: codes.affine()? };
    let usable = matches!(codes.dtype, TensorType::INT8 | TensorType::UINT8 | TensorType::INT16);
    (usable
        && !codes.is_constant()
        && encoding.affine.scale.is_normal()
        && encoding.affine.scale > 0.0)
        .then_some(encoding)
}

/// Adds the ranges that are known without samples: from the file, from the user, and from
/// operators that only select among known values.
pub fn complete(statistics: &mut Statistics, model: &Model, policy: &Policy) {
    for (&key, &range) in &policy.ranges {
        statistics.entry(key).or_insert_with(|| Profile::of_range(range));
    }
    for (id, graph) in model.graphs() {
        let links = graph.links();
        for (value, _) in graph.values() {
            if let Some(pinned) = pin(graph, &links, value) {
                statistics.entry((id, value)).or_insert_with(|| Profile::of_range(pinned.range()));
            }
        }
        for (_, node) in graph.nodes() {
            if real_outputs(graph, node).all(|output| statistics.contains_key(&(id, output))) {
                continue;
            }
            let known = |(_, input): (usize, ValueId)| match graph[input].is_constant() {
                // Lookups have float output, and reading a whole table is not free.
                true => (node.code != Op::EMBEDDING_LOOKUP || policy.mode.is_integer_only())
                    .then(|| constant_range(graph, input)),
                false => statistics.get(&(id, input)).map(Profile::range),
            };
            let range = match ops::descriptor(node).map(|descriptor| descriptor.scales) {
                Some(Scales::Fixed { int8, .. }) => Some(int8.range(Codes::INT8)),
                Some(Scales::Selected | Scales::Averaged) => {
                    let ranges: Option<Vec<_>> =
                        real_inputs(graph, node).into_iter().map(known).collect();
                    ranges.and_then(|ranges| ranges.into_iter().reduce(Range::union))
                }
                _ => None,
            };
            let Some(range) = range else { continue };
            for output in real_outputs(graph, node) {
                statistics.entry((id, output)).or_insert_with(|| Profile::of_range(range));
            }
        }
    }
}

/// The range of a float constant, without fill values that stand for infinity.
pub fn constant_range(graph: &Graph, id: ValueId) -> Range {
    let Ok(tensor) = graph[id].tensor() else { return Range::ZERO };
    let Ok(values) = tensor.values::<f32>() else { return Range::ZERO };
    Range::of(values.iter().copied().filter(|&x| !is_fill(x)))
}
