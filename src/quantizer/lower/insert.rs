//! Places a QUANTIZE and a DEQUANTIZE wherever the plan has an integer value.
//!
//! The result is still a float graph, which computes what the integer one will.

use std::collections::HashMap;

use crate::model::ir::{Graph, GraphId, Value, ValueId};
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::quantizer::plan::{Encoding, Encodings};
use crate::quantizer::rewrite::edit::{node, rename, sibling};
use crate::support::error::Result;

pub fn insert_pairs(graph: &mut Graph, id: GraphId, encodings: &Encodings) -> Result<()> {
    graph.rewrite(|graph, at| {
        for position in 0..graph[at].inputs.len() {
            if let (Some(input), Some(&encoding)) =
                (graph[at].input(position), encodings.read.get(&((id, at), position)))
            {
                let codes = coded(graph, input, encoding);
                let rounded = sibling(graph, input, "");
                graph.push(node(Op::QUANTIZE, &[input], codes));
                graph.push(node(Op::DEQUANTIZE, &[codes], rounded));
                graph[at].inputs[position] = Some(rounded);
            }
        }
        graph.order.push(at);
        for position in 0..graph[at].outputs.len() {
            let output = graph[at].outputs[position];
            if let Some(&encoding) = encodings.written.get(&(id, output)) {
                let exact = sibling(graph, output, "");
                let codes = coded(graph, output, encoding);
                graph[at].outputs[position] = exact;
                graph.push(node(Op::QUANTIZE, &[exact], codes));
                graph.push(node(Op::DEQUANTIZE, &[codes], output));
            }
        }
        Ok::<_, crate::support::error::Error>(false)
    })?;
    retype_borders(graph, id, encodings);
    Ok(())
}

/// A new integer value that stands for `real`, and has its name.
fn coded(graph: &mut Graph, real: ValueId, encoding: Encoding) -> ValueId {
    graph.add_value(as_codes(&graph[real], encoding))
}

fn as_codes(real: &Value, encoding: Encoding) -> Value {
    real.sibling("", encoding.dtype).quantized(encoding.affine)
}

/// A border keeps its id and becomes an integer; inside, a float value takes its place.
fn retype_borders(graph: &mut Graph, id: GraphId, encodings: &Encodings) {
    let borders = encodings.borders.iter().filter(|((owner, _), _)| *owner == id);
    let mut inner = HashMap::new();
    for (&(_, border), &encoding) in borders.clone() {
        debug_assert_eq!(graph[border].dtype, TensorType::FLOAT32);
        inner.insert(border, graph.add_value(graph[border].clone()));
        graph[border] = as_codes(&graph[border], encoding);
    }
    rename(graph, &inner);
    let body = std::mem::take(&mut graph.order);
    let (inputs, outputs): (Vec<_>, Vec<_>) =
        borders.map(|(&(_, border), _)| border).partition(|border| graph.inputs.contains(border));
    for input in inputs {
        graph.push(node(Op::DEQUANTIZE, &[input], inner[&input]));
    }
    graph.order.extend(body);
    for output in outputs {
        graph.push(node(Op::QUANTIZE, &[inner[&output]], output));
    }
}
