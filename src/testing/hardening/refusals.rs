//! Valid files that ask for more than the limits allow.

use crate::model::ir::{Graph, Model, Node, Value};
use crate::model::schema::{BuiltinOperator as Op, TensorType, WhileOptions};
use crate::model::tensor::Tensor;
use crate::tflite;

/// A graph of one operator, whose first operand is the graph's input.
fn graph(node: Node, operands: impl IntoIterator<Item = Value>, result: Value) -> Graph {
    let mut graph = Graph::default();
    let operands: Vec<_> = operands.into_iter().map(|value| graph.add_value(value)).collect();
    graph.outputs = vec![graph.add_value(result)];
    graph.inputs = vec![operands[0]];
    let inputs = operands.into_iter().map(Some).collect();
    graph.push(Node { inputs, outputs: graph.outputs.clone(), ..node });
    graph
}

fn outcome(graphs: Vec<Graph>) -> Result<(), String> {
    let run = |file: bytes::Bytes| super::model(&file);
    tflite::export(&Model { graphs, ..Model::default() }).and_then(run).map_err(|e| e.to_string())
}

fn real() -> Value {
    Value::new("x", TensorType::FLOAT32, &[1])
}

fn looping(cond_subgraph_index: i32, body_subgraph_index: i32) -> Graph {
    let options = WhileOptions { cond_subgraph_index, body_subgraph_index };
    graph(Node::new(Op::WHILE, &[], &[]).with(options), [real()], real())
}

#[test]
fn an_endless_loop_is_stopped() {
    let top = Value::constant("top", Tensor::new(&[1], &[2.0_f32]).unwrap());
    let verdict = Value::new("verdict", TensorType::BOOL, &[1]);
    let always = graph(Node::new(Op::LESS, &[], &[]), [real(), top], verdict);
    let body = graph(Node::new(Op::NEG, &[], &[]), [real()], real());
    assert!(outcome(vec![looping(1, 2), always, body]).unwrap_err().contains("loop iterations"));
}

#[test]
fn recursion_is_refused() {
    assert!(outcome(vec![looping(0, 0)]).unwrap_err().contains("cycle"));
}

#[test]
fn only_open_shapes_may_outgrow_what_the_file_declares() {
    let broadcast = |len: i32, shape_signature: Vec<i32>| {
        let shape = Value::constant("shape", Tensor::new(&[2], &[3, len]).unwrap());
        let result = Value { shape_signature, ..Value::new("y", TensorType::FLOAT32, &[3, 1]) };
        outcome(vec![graph(Node::new(Op::BROADCAST_TO, &[], &[]), [real(), shape], result)])
    };
    assert!(broadcast(3_000_000, vec![]).unwrap_err().contains("larger than any that the file"));
    assert_eq!(broadcast(3_000_000, vec![3, -1]), Ok(()));
    assert!(broadcast(i32::MAX, vec![3, -1]).unwrap_err().contains("past the limit"));
}

#[test]
fn an_empty_tensor_cannot_feed_itself() {
    let empty = Value::new("y", TensorType::FLOAT32, &[0]);
    let mut cyclic = graph(Node::new(Op::NEG, &[], &[]), [real()], empty);
    let node = cyclic.order[0];
    let output = cyclic.outputs[0];
    cyclic[node].inputs = vec![Some(output)];
    assert!(outcome(vec![cyclic]).unwrap_err().contains("already has a value"));
}
