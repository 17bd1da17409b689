//! Each option gives the form that it names.

use super::net::{Net, perceptron};
use super::*;
use crate::model::ir::Details;
use crate::model::schema::TensorType as T;

#[test]
fn weights_and_activations_get_the_types_asked_for() {
    use {Activations as A, WeightType as W};
    let case = Case::new(perceptron());
    for (weights, activations, types, floor) in [
        (W::Int8, A::Int8, [T::INT8, T::INT8], 32.0),
        (W::Int8, A::Int16, [T::INT16, T::INT8], 40.0),
        (W::Int8, A::Dynamic, [T::FLOAT32, T::INT8], 38.0),
        (W::Int4, A::Int8, [T::INT8, T::INT4], 17.0),
        (W::Int4, A::Dynamic, [T::FLOAT32, T::INT4], 17.0),
        (W::Int2, A::Dynamic, [T::FLOAT32, T::INT2], 4.0),
    ] {
        let options = Options { weights: Some(weights), activations, fast: true, ..auto() };
        let written = case.quantize(&options).reaches(floor);
        let found = [0, 1].map(|position| written.types(Op::FULLY_CONNECTED, position));
        assert_eq!(found, types.map(|dtype| [dtype; 2]));
    }
}

#[test]
fn weight_only_forms_compute_in_float() {
    let case = Case::new(perceptron());
    for (dtype, stored, floor) in [
        (WeightType::Fp16, T::FLOAT16, 65.0),
        (WeightType::Int8, T::INT8, 42.0),
        (WeightType::Int4, T::INT4, 17.0),
    ] {
        let options = Options { activations: Activations::Float, fast: true, ..weights(dtype) };
        let written = case.quantize_without_data(&options).reaches(floor);
        assert_eq!(written.types(Op::FULLY_CONNECTED, 1), [T::FLOAT32; 2]);
        let large = written.operands(Op::DEQUANTIZE, 0).into_iter().filter(|v| v.len() > 128);
        assert_eq!(Vec::from_iter(large.map(|value| value.dtype)), [stored; 2]);
    }
}

#[test]
fn per_tensor_weights_have_one_scale() {
    let case = Case::new(perceptron());
    let written = case.quantize(&Options { per_tensor: true, ..auto() }).reaches(30.0);
    assert!(written.operands(Op::FULLY_CONNECTED, 1).iter().all(|w| w.affine().is_some()));
}

#[test]
fn a_layer_is_kept_float_by_its_own_name_or_that_of_its_activation() {
    let case = Case::new(perceptron());
    for name in ["FULLY_CONNECTED_0", "RELU_0"] {
        let written = case.quantize(&Options { keep_float: vec![name.into()], ..auto() });
        assert_eq!(written.types(Op::FULLY_CONNECTED, 1), [T::FLOAT32, T::INT8]);
    }
}

#[test]
fn blocks_fall_back_where_they_do_not_divide_a_row() {
    let (mut net, x) = Net::with_input(&[1, 128]);
    let y = [96, 100, 64].into_iter().fold(x, |x, rows| net.dense_relu(x, rows));
    let case = Case::new(net.model(&[y]));
    let options = Options { block_size: Some(64), ..weights(WeightType::Int4) };
    let written = case.quantize_without_data(&options).reaches(15.0);
    let form = |weights: &Value| match weights.quantization.as_ref().unwrap().details {
        Details::Blockwise { block_size, .. } => (weights.dtype, Some(block_size)),
        _ => (weights.dtype, None),
    };
    let found = Vec::from_iter(written.operands(Op::FULLY_CONNECTED, 1).into_iter().map(form));
    assert_eq!(found, [(T::INT4, Some(64)), (T::INT4, Some(32)), (T::INT8, None)]);
    assert_eq!(written.operands(Op::RELU, 0).len(), 2);
}

#[test]
fn borders_take_every_type_whatever_lies_inside() {
    let case = Case::new(perceptron());
    for inside in [Activations::Auto, Activations::Int16, Activations::Dynamic] {
        for io in ["float", "int8", "uint8", "int16", "uint8,float", "float,int16"] {
            let io: crate::Io = io.parse().unwrap();
            let options = Options { io: Some(io), fast: true, ..activations(inside) };
            let graph = &case.quantize(&options).reaches(30.0).model.graphs[0];
            let found = [graph.inputs[0], graph.outputs[0]].map(|id| graph[id].dtype);
            assert_eq!(found, [io.inputs, io.outputs]);
        }
    }
}

#[test]
fn integer_only_has_no_float_between_uint8_borders_and_int16() {
    let options =
        Options { io: "uint8".parse().ok(), activations: Activations::Int16, ..integer_only() };
    Case::new(perceptron()).quantize(&options).all_integer().reaches(30.0);
}

#[test]
fn a_wide_softmax_falls_to_int16() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let logits = net.dense(x, 600);
    let y = net.op(Op::SOFTMAX, &[logits]);
    let case = Case::new(net.model(&[y]));
    let written = case.quantize(&integer_only()).all_integer().reaches(25.0);
    assert_eq!(written.types(Op::SOFTMAX, 0), [T::INT16]);
}

#[test]
fn an_average_over_counted_items_needs_no_float() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let counts = net.input("counts", T::INT32, &[1, 4]);
    let counts = net.op(Op::CAST, &[counts]);
    let total = net.reduce(Op::SUM, counts);
    let hidden = net.dense(x, 16);
    let y = net.op(Op::DIV, &[hidden, total]);
    let case = Case::new(net.model(&[y])).drawing("counts", |rng, _| rng.u8(10..30).into());
    case.quantize(&integer_only()).all_integer().reaches(25.0);
    case.quantize(&micro()).all_integer().reaches(25.0);
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let hidden = net.dense(x, 16);
    let y = net.op(Op::SIN, &[hidden]);
    let case = Case::new(net.model(&[y]));
    case.refuses(&case.data(1, 8), &integer_only(), "SIN `SIN_0`");
    case.refuses(&Data::new(), &activations(Activations::Int8), "give --calibration");
    case.refuses(&Data::new(), &Options { io: "int8".parse().ok(), ..auto() }, "`x` has no range");
}

#[test]
fn threads_do_not_change_the_bytes() {
    let (mut net, x) = Net::with_input(&[1, 8, 8, 4]);
    let features = net.conv(x, 32, 3, 1);
    let active = net.op(Op::RELU, &[features]);
    let mixed = net.depthwise(active, 1, 1);
    let flat = net.reshape(mixed, &[1, 2048]);
    let y = net.dense(flat, 10);
    let case = Case::new(net.model(&[y]));
    for options in [auto(), weights(WeightType::Int4), Options { min_sqnr: Some(24.0), ..auto() }] {
        let [one, three] = [1, 3].map(|threads| {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            pool.install(|| case.quantize(&options).quantized.to_file().bytes().clone())
        });
        assert!(one == three, "{options:?}");
    }
}
