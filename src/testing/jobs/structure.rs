//! Signatures, subgraphs, state and shared constants.

use super::net::{Net, perceptron, signed};
use super::*;
use crate::model::ir::{Metadata, Model, ValueId};
use crate::model::schema::{TensorType as T, *};
use crate::{RunOptions, Tensor, run};

#[test]
fn every_kind_of_convolution_has_a_scale_for_each_output_channel() {
    let (mut net, x) = Net::with_input(&[1, 6, 6, 8]);
    let grouped = net.conv(x, 12, 3, 2);
    let dilated = net.depthwise(grouped, 2, 2);
    let y = net.transposed_conv(dilated, 5);
    let case = Case::new(net.model(&[y]));
    let written = case.quantize(&auto()).all_integer().reaches(28.0);
    for (code, axis, count) in
        [(Op::CONV_2D, 0, 12), (Op::DEPTHWISE_CONV_2D, 3, 24), (Op::TRANSPOSE_CONV, 0, 5)]
    {
        let quantization = written.operands(code, 1)[0].quantization.clone().unwrap();
        assert_eq!((quantization.axis, quantization.scales.len()), (axis, count));
    }
}

#[test]
fn prefill_and_decode_store_their_weights_once() {
    // One seed gives both graphs the same weights.
    let graph = |tokens, gain| {
        let (mut net, x) = Net::with_input(&[1, tokens, 64]);
        let scaled = net.op_scalar(Op::MUL, x, gain);
        let hidden = net.dense_relu(scaled, 96);
        let unit = net.norm(hidden);
        let y = net.dense(unit, 80);
        net.finish(&[y])
    };
    let case = Case::new(signed(vec![graph(6, 1.0), graph(1, 4.0)], &["prefill", "decode"]));
    let blocks = Options { block_size: Some(32), ..weights(WeightType::Int4) };
    for (options, floor) in [(auto(), 30.0), (integer_only(), 25.0), (blocks, 15.0)] {
        let written = case.quantize(&options).reaches(floor);
        assert_eq!([64 * 96, 96 * 80].map(|len| written.copies(len)), [1, 1], "{options:?}");
    }
    assert_eq!(case.quantize_without_data(&auto()).reaches(30.0).copies(64 * 96), 1);
}

#[test]
fn a_tied_table_is_stored_once_and_integer_borders_stay() {
    let mut net = Net::new(3);
    let ids = net.input("ids", T::INT32, &[1, 5]);
    let [table, bias] = net.parameters(64, 100);
    let rows = net.shaped(Op::GATHER, &[table, ids], &[1, 5, 64]);
    let hidden = net.dense(rows, 64);
    let logits = net.dense_with(hidden, [table, bias]);
    let axis = net.ints(&[2]);
    net.typed(Op::ARG_MAX, &[logits, axis], T::INT32, &[1, 5]);
    let best = net.with(ArgMaxOptions { output_type: T::INT32 });
    let case = Case::new(net.model(&[logits, best])).drawing("ids", |rng, _| rng.u8(..100).into());
    let int4 = Options { activations: Activations::Dynamic, ..weights(WeightType::Int4) };
    for (written, floor) in [
        (case.quantize(&auto()), 28.0),
        (case.quantize_without_data(&auto()), 28.0),
        (case.quantize_without_data(&int4), 14.0),
        (case.quantize_without_data(&activations(Activations::Float)), 28.0),
    ] {
        let graph = &written.model.graphs[0];
        assert_eq!([graph.inputs[0], graph.outputs[1]].map(|id| graph[id].dtype), [T::INT32; 2]);
        assert!(written.check().outputs[0].sqnr_db > floor);
        assert_eq!(written.copies(6400), 1, "{}", written.quantized.summary);
    }
    let written = case.quantize(&integer_only()).all_integer();
    assert!(written.check().outputs[0].sqnr_db > 28.0);
}

#[test]
fn a_loop_is_calibrated_over_all_its_turns() {
    let inside = |seed| {
        let mut net = Net::new(seed);
        let inputs = [net.input("turn", T::INT32, &[1]), net.input("state", T::FLOAT32, &[1, 16])];
        (net, inputs)
    };
    let (mut condition, [turn, _]) = inside(1);
    let turns = condition.ints(&[4]);
    let goes_on = condition.typed(Op::LESS, &[turn, turns], T::BOOL, &[1]);
    let (mut body, [turn, state]) = inside(2);
    let one = body.ints(&[1]);
    let change = body.dense(state, 16);
    let next =
        [body.typed(Op::ADD, &[turn, one], T::INT32, &[1]), body.op(Op::ADD, &[state, change])];
    let (mut net, x) = Net::with_input(&[1, 16]);
    let start = [net.ints(&[0]), net.dense(x, 16)];
    let end = net.call(Op::WHILE, &start, &start);
    net.with(WhileOptions { cond_subgraph_index: 1, body_subgraph_index: 2 });
    let y = net.dense(end[1], 8);
    let graphs = vec![net.finish(&[y]), condition.finish(&[goes_on]), body.finish(&next)];
    let case = Case::new(signed(graphs, &["main"]));
    assert_eq!(case.quantize(&auto()).reaches(24.0).types(Op::FULLY_CONNECTED, 0), [T::INT8; 3]);
    case.quantize(&integer_only()).all_integer().reaches(18.0);
    case.quantize(&micro()).all_integer().reaches(18.0);
    case.quantize(&Options { activations: Activations::Int16, ..integer_only() })
        .all_integer()
        .reaches(35.0);
}

/// Takes its first branch if the input `choice` is above 3.
fn branching() -> Case {
    let branch = |seed| {
        let mut net = Net::new(seed);
        let x = net.input("inner", T::FLOAT32, &[1, 16]);
        let y = net.dense(x, 16);
        net.finish(&[y])
    };
    let (mut net, x) = Net::with_input(&[1, 16]);
    let choice = net.input("choice", T::INT32, &[1]);
    let bound = net.ints(&[3]);
    let is_first = net.typed(Op::GREATER, &[choice, bound], T::BOOL, &[1]);
    let hidden = net.dense(x, 16);
    net.call(Op::IF, &[is_first, hidden], &[hidden]);
    let y = net.with(IfOptions { then_subgraph_index: 1, else_subgraph_index: 2 });
    Case::new(signed(vec![net.finish(&[y]), branch(1), branch(2)], &["main"]))
}

#[test]
fn both_branches_become_integers() {
    branching().quantize(&integer_only()).all_integer().reaches(28.0);
    branching().quantize(&micro()).all_integer().reaches(28.0);
}

#[test]
fn a_branch_that_no_sample_takes_stays_float() {
    let case = branching();
    let one_sided = branching().drawing("choice", |_, _| 7.0).data(1, 32);
    let written = case.quantize_on(&one_sided, &auto()).reaches(28.0).says("no sample reached");
    assert_eq!(written.types(Op::FULLY_CONNECTED, 0), [T::INT8, T::INT8, T::FLOAT32]);
    case.refuses(&one_sided, &integer_only(), "no sample reached it");
}

#[test]
fn a_variable_has_one_type_at_every_access() {
    let handle = |net: &mut Net| {
        net.typed(Op::VAR_HANDLE, &[], T::RESOURCE, &[]);
        net.with(VarHandleOptions { container: Some("".into()), shared_name: Some("sum".into()) })
    };
    let mut setup = Net::new(1);
    let assignment = [handle(&mut setup), setup.constant(&[1, 16], &[0.5_f32; 16])];
    setup.call(Op::ASSIGN_VARIABLE, &assignment, &[]);
    let (mut net, x) = Net::with_input(&[1, 16]);
    net.call(Op::CALL_ONCE, &[], &[]);
    net.last().options = CallOnceOptions { init_subgraph_index: 1 }.into();
    let variable = handle(&mut net);
    let old = net.shaped(Op::READ_VARIABLE, &[variable], &[1, 16]);
    let faded = net.op_scalar(Op::MUL, old, 0.7);
    let fresh = net.dense(x, 16);
    let new = net.op(Op::ADD, &[faded, fresh]);
    net.call(Op::ASSIGN_VARIABLE, &[variable, new], &[]);
    let y = net.dense(new, 8);
    let case = Case::new(signed(vec![net.finish(&[y]), setup.finish(&[])], &["main"]));
    assert_eq!(case.quantize(&auto()).reaches(28.0).types(Op::ASSIGN_VARIABLE, 1), [T::FLOAT32; 2]);
    for options in [integer_only(), micro()] {
        let written = case.quantize(&options).all_integer().reaches(28.0);
        let [first, second] = written.operands(Op::ASSIGN_VARIABLE, 1)[..] else { panic!() };
        assert_eq!(first.affine(), second.affine());
    }
}

#[test]
fn a_fused_lstm_becomes_int8() {
    let (mut net, x) = Net::with_input(&[1, 6, 8]);
    let mut inputs = vec![None; 24];
    inputs[0] = Some(x);
    for gate in 0..4 {
        inputs[1 + gate] = Some(net.weights(&[12, 8], 8));
        inputs[5 + gate] = Some(net.weights(&[12, 12], 12));
        inputs[12 + gate] = Some(net.noise(&[12], 0.2));
    }
    for (position, name) in [(18, "hidden"), (19, "cell")] {
        let state = Value { is_variable: true, ..Value::new(name, T::FLOAT32, &[1, 12]) };
        inputs[position] = Some(net.graph.add_value(state));
    }
    net.shaped(Op::UNIDIRECTIONAL_SEQUENCE_LSTM, &[], &[1, 6, 12]);
    net.last().inputs = inputs;
    let y = net.with(UnidirectionalSequenceLSTMOptions {
        fused_activation_function: ActivationFunctionType::TANH,
        ..Default::default()
    });
    let case = Case::new(net.model(&[y]));
    case.quantize(&auto()).all_integer().reaches(28.0);
    case.quantize(&micro()).all_integer().reaches(28.0);
    let hybrid = case.quantize_without_data(&auto()).reaches(28.0);
    assert_eq!(hybrid.types(Op::UNIDIRECTIONAL_SEQUENCE_LSTM, 1), [T::INT8]);
}

#[test]
fn an_open_batch_stays_open() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let hidden = net.dense_relu(x, 16);
    net.typed(Op::SHAPE, &[x], T::INT32, &[2]);
    let shape = net.with(ShapeOptions { out_type: T::INT32 });
    let same = net.op(Op::RESHAPE, &[hidden, shape]);
    let y = net.dense(same, 16);
    let is_open = |(_, value): &(ValueId, &Value)| value.is_float() && !value.is_constant();
    let open = Vec::from_iter(net.graph.values().filter(is_open).map(|(id, _)| id));
    open.into_iter().for_each(|id| net.graph[id].shape_signature = vec![-1, 16]);
    let case = Case::new(net.model(&[y]));
    let file = case.quantize(&integer_only()).all_integer().reaches(28.0).quantized.to_file();
    let four = Data::new().samples("x", [Tensor::new(&[4, 16], &[0.5_f32; 64]).unwrap()]);
    let mut shapes = Vec::new();
    let note = |_: &str, output: Tensor| {
        shapes.push(output.shape().to_vec());
        Ok(())
    };
    run(&file, &four, &RunOptions::default(), &(), note).unwrap();
    assert_eq!(shapes, [[4, 16]]);
}

#[test]
fn a_composite_is_kept_unless_integers_are_demanded() {
    const EMPTY_FLEXBUFFER_MAP: &[u8] = &[0, 0, 1, 0, 0, 36, 1];
    let (mut body, inner) = Net::with_input(&[1, 4, 32]);
    let unit = body.norm(inner);
    let (mut net, x) = Net::with_input(&[1, 4, 32]);
    let mut hidden = net.dense(x, 32);
    for _ in 0..2 {
        let normalized = net.call(Op::STABLEHLO_COMPOSITE, &[hidden], &[hidden])[0];
        let options = StableHLOCompositeOptions {
            name: Some("example.norm".into()),
            decomposition_subgraph_index: 1,
            composite_attributes: EMPTY_FLEXBUFFER_MAP.into(),
            ..Default::default()
        };
        net.last().options_2 = Some(BuiltinOptions2::StableHLOCompositeOptions(options).into());
        hidden = net.dense(normalized, 32);
    }
    let case = Case::new(signed(vec![net.finish(&[hidden]), body.finish(&[unit])], &["main"]));
    let kept = case.quantize(&auto()).reaches(30.0);
    assert_eq!(kept.types(Op::STABLEHLO_COMPOSITE, 0), [T::FLOAT32; 2]);
    assert_eq!(case.quantize(&integer_only()).all_integer().reaches(25.0).model.graphs.len(), 1);
}

#[test]
fn names_may_repeat_and_signatures_may_be_missing() {
    let mut model = Model { signatures: Vec::new(), ..perceptron() };
    let graph = &mut model.graphs[0];
    for index in 0..graph.value_count() {
        graph[ValueId::new(index)].name = "scope/same:0".into();
    }
    let case = Case::new(model);
    assert!(case.quantize(&auto()).all_integer().reaches(30.0).model.signatures.is_empty());
}

#[test]
fn metadata_and_attached_labels_are_kept() {
    let mut archive = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    archive.start_file("labels.txt", zip::write::SimpleFileOptions::default()).unwrap();
    let entry = |name: &str| Metadata { name: name.into(), data: vec![1, 2, 3, 4].into() };
    let case = Case::new(Model {
        metadata: vec![entry("author"), entry("OfflineMemoryAllocation")],
        attachments: Some(archive.finish().unwrap().into_inner().into()),
        ..perceptron()
    });
    let written = case.quantize(&auto());
    assert_eq!(written.model.metadata("author").unwrap()[..], [1, 2, 3, 4]);
    assert!(written.model.metadata("OfflineMemoryAllocation").is_none());
    let file = std::io::Cursor::new(written.quantized.to_file().bytes().clone());
    assert!(zip::ZipArchive::new(file).unwrap().by_name("labels.txt").is_ok());
}

#[test]
fn an_unknown_operator_is_passed_through() {
    let (mut net, x) = Net::with_input(&[1, 64]);
    let before = net.dense(x, 64);
    let mystery = net.op(Op::CUSTOM, &[before]);
    net.last().custom_code = Some("Mystery".into());
    net.last().custom_options = vec![9].into();
    let y = net.dense(mystery, 128);
    let case = Case::new(net.model(&[y]));
    let written = case.quantize(&auto()).says("it lies behind Mystery");
    assert_eq!(written.types(Op::FULLY_CONNECTED, 0), [T::INT8, T::FLOAT32]);
    assert_eq!(written.types(Op::FULLY_CONNECTED, 1), [T::INT8; 2]);
    let (graph, custom) = written.nodes().find(|(_, node)| node.code == Op::CUSTOM).unwrap();
    assert!(custom.custom_options[..] == [9] && graph[custom.input(0).unwrap()].is_float());
    assert_eq!(case.quantize_without_data(&auto()).types(Op::FULLY_CONNECTED, 1), [T::INT8; 2]);
    case.refuses(&case.data(1, 8), &integer_only(), "Mystery");
}

#[test]
fn outputs_may_be_inputs_constants_or_each_other() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let hidden = net.dense(x, 16);
    let fixed = net.noise(&[1, 8], 1.0);
    let y = net.dense(hidden, 8);
    let copy = net.reshape(hidden, &[16]);
    let case = Case::new(net.model(&[y, hidden, copy, x, fixed, y]));
    for io in ["float", "int8", "uint8", "int16"] {
        case.quantize(&Options { io: io.parse().ok(), ..integer_only() }).reaches(30.0);
    }
}
