//! What each operator stores and computes, going by the shapes in the file.

use std::collections::HashSet;

use super::{LayerCost, type_name};
use crate::model::ir::{Graph, Model, Node, Value, ValueId};
use crate::model::schema::{BatchMatMulOptions, BuiltinOperator as Op};
use crate::runtime::ops::{self, LayerKind, Site};
use crate::support::size::ByteSize;

/// Each operator of each graph, apart from those that only unpack weights: their constants count
/// for the layer that reads them. Bytes that several layers share count for the first.
pub fn layers(model: &Model) -> Vec<LayerCost> {
    let mut layers = Vec::new();
    let mut counted = HashSet::new();
    for graph in &model.graphs {
        let stored = stored_constants(graph);
        for (_, node) in graph.nodes() {
            if node.outputs.first().is_some_and(|output| stored[output.index()].is_some()) {
                continue;
            }
            let constants = node.operands().filter_map(|id| Some(&graph[stored[id.index()]?]));
            let constants: Vec<_> = constants.collect();
            let weights = constants.iter().copied().filter(|value| is_real(value));
            let weights =
                weights.filter(|value| value.shape.len() > 1).max_by_key(|value| value.len());
            let mut bytes = 0;
            for value in constants {
                let scales = value.quantization.iter().flat_map(|q| q.parameter_values());
                let buffers =
                    scales.map(|id| &graph[id]).chain([value]).filter_map(Value::buffer_key);
                bytes +=
                    buffers.filter(|&key| counted.insert(key)).map(|(_, len)| len).sum::<usize>();
            }
            layers.push(LayerCost {
                name: graph.name_of(node).to_owned(),
                operator: node.kind(),
                activations: activations(graph, node),
                weights: weights.map(|value| type_name(value.dtype)),
                bytes: bytes.into(),
                macs: macs(&Site::new(graph, node)).unwrap_or(0),
            });
        }
    }
    layers
}

fn is_real(value: &Value) -> bool {
    value.dtype.is_float() || value.is_quantized()
}

/// For each value, the constant that it is or is unpacked from.
fn stored_constants(graph: &Graph) -> Vec<Option<ValueId>> {
    let mut stored: Vec<_> = graph.values().map(|(id, v)| v.is_constant().then_some(id)).collect();
    for (_, node) in graph.nodes() {
        if let (Op::DEQUANTIZE | Op::DENSIFY, Some(input), [output]) =
            (node.code, node.input(0), &node.outputs[..])
        {
            stored[output.index()] = stored[input.index()];
        }
    }
    stored
}

fn activations(graph: &Graph, node: &Node) -> String {
    let Some(output) = node.outputs.first().map(|&id| &graph[id]) else { return String::new() };
    let has_codes = node.operands().any(|id| graph[id].is_constant() && graph[id].is_quantized());
    if output.is_float() && has_codes { "dynamic".to_owned() } else { type_name(output.dtype) }
}

/// The multiply-accumulates of a layer, for one call.
fn macs(site: &Site) -> Option<u64> {
    let output = site.output(0).ok()?;
    let filter = site.optional_input(1);
    let per = |value: &Value, axis: usize| value.len().checked_div(*value.shape.get(axis)?);
    let kind = ops::descriptor(site.node).and_then(|descriptor| descriptor.layer).map(|l| l.kind);
    let (count, each) = match (kind, site.node.code) {
        (Some(LayerKind::Dense | LayerKind::Conv), _) => (output.len(), per(filter?, 0)?),
        (Some(LayerKind::Depthwise), _) => (output.len(), per(filter?, 3)?),
        (Some(LayerKind::Transposed), _) => (site.optional_input(2)?.len(), per(filter?, 3)?),
        (Some(LayerKind::MatMul), _) => {
            let from_end = usize::from(!site.options::<BatchMatMulOptions>().adj_y);
            (output.len(), *filter?.shape.iter().nth_back(from_end)?)
        }
        (_, Op::CONV_3D) => (output.len(), per(filter?, 4)?),
        (_, Op::CONV_3D_TRANSPOSE) => (site.optional_input(2)?.len(), per(filter?, 4)?),
        _ => {
            // A recurrent operator applies each of its matrices once a step.
            let operands = || site.node.operands().map(|id| &site.graph[id]);
            operands().find(|value| value.is_variable)?;
            let matrices = operands().skip(1).filter(|v| !v.is_variable && v.shape.len() == 2);
            let input = site.optional_input(0)?;
            (per(input, input.shape.len().checked_sub(1)?)?, matrices.map(Value::len).sum())
        }
    };
    Some((count as u64).saturating_mul(each as u64))
}

/// The most bytes of activations and state that are alive at once, in the file's order.
pub fn peak_activations(graph: &Graph) -> ByteSize {
    let stored = stored_constants(graph);
    let bytes = |id: ValueId| match stored[id.index()] {
        Some(_) => 0,
        None => graph[id].dtype.bytes_for(&graph[id].shape).unwrap_or(0) as u64,
    };
    // Going backwards, a value comes alive at its last reader and dies at its writer.
    let state = graph.values().filter(|(_, value)| value.is_variable).map(|(id, _)| id);
    let mut alive: HashSet<_> = graph.outputs.iter().copied().chain(state).collect();
    let mut total: u64 = alive.iter().map(|&id| bytes(id)).sum();
    let mut peak = total;
    for (_, node) in graph.nodes().rev() {
        let touched = node.operands().chain(node.outputs.iter().copied());
        total += touched.filter(|&id| alive.insert(id)).map(bytes).sum::<u64>();
        peak = peak.max(total);
        total -= node.outputs.iter().copied().filter(|id| alive.remove(id)).map(bytes).sum::<u64>();
    }
    ByteSize(peak)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::schema::TensorType as T;
    use crate::model::tensor::Tensor;

    #[test]
    fn unpacked_and_shared_weights_count_once() {
        let mut graph = Graph::default();
        let halves = Tensor::new(&[3, 5], &[half::f16::ONE; 15]).unwrap();
        let stored = graph.add_value(Value::constant("stored", halves));
        let [weights, input, first, second] = [[3, 5], [2, 5], [2, 3], [2, 3]]
            .map(|shape| graph.add_value(Value::new("", T::FLOAT32, &shape)));
        graph.push(Node::new(Op::DEQUANTIZE, &[stored], &[weights]));
        graph.push(Node::new(Op::FULLY_CONNECTED, &[input, weights], &[first]));
        graph.push(Node::new(Op::FULLY_CONNECTED, &[input, weights], &[second]));
        graph.outputs = vec![first, second];
        assert_eq!(peak_activations(&graph), ByteSize(4 * (10 + 6 + 6)));
        let layers = layers(&Model { graphs: vec![graph], ..Model::default() });
        let costs: Vec<_> = layers.iter().map(|layer| (layer.bytes.0, layer.macs)).collect();
        assert_eq!(costs, [(30, 30), (0, 30)]);
        assert_eq!(layers[0].weights.as_deref(), Some("float16"));
    }
}
