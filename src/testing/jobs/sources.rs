//! Models that are not plain float32: trained with ranges, compressed or already quantized.

use super::net::{Net, perceptron};
use super::*;
use crate::model::ir::{Model, Rarities, ValueId};
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::schema::{TensorType as T, *};

const TRAINED: [Range; 3] =
    [Range { min: -1.5, max: 1.0 }, Range { min: 0.0, max: 6.0 }, Range { min: -4.0, max: 5.0 }];

fn affine(range: Range) -> Affine {
    Affine::asymmetric(range, Codes::INT8)
}

fn fake_quant(net: &mut Net, x: ValueId, Range { min, max }: Range) -> ValueId {
    net.op(Op::FAKE_QUANT, &[x]);
    net.with(FakeQuantOptions { min, max, num_bits: 8, narrow_range: false })
}

fn pair(net: &mut Net, x: ValueId, range: Range) -> ValueId {
    let codes = net.typed(Op::QUANTIZE, &[x], T::INT8, &net.shape(x));
    net.graph[codes] = net.graph[codes].clone().quantized(affine(range));
    net.op(Op::DEQUANTIZE, &[codes])
}

/// Two layers, whose activations `round` takes to the trained ranges.
fn trained(round: fn(&mut Net, ValueId, Range) -> ValueId) -> Case {
    let (mut net, x) = Net::with_input(&[1, 32]);
    let x = round(&mut net, x, TRAINED[0]);
    let hidden = net.dense_relu(x, 32);
    let hidden = round(&mut net, hidden, TRAINED[1]);
    let flat = net.reshape(hidden, &[1, 1, 32]);
    let y = net.dense(flat, 16);
    let y = round(&mut net, y, TRAINED[2]);
    Case::new(net.model(&[y]))
}

#[test]
fn trained_ranges_are_kept_with_and_without_data() {
    for case in [trained(fake_quant), trained(pair)] {
        for data in [Data::new(), case.data(1, 32)] {
            for options in [auto(), micro()] {
                let written = case.quantize_on(&data, &options).all_integer().reaches(25.0);
                let inputs = written.operands(Op::FULLY_CONNECTED, 0);
                let (graph, last) =
                    written.nodes().filter(|(_, n)| n.code == Op::FULLY_CONNECTED).last().unwrap();
                let found = [inputs[0], inputs[1], &graph[last.outputs[0]]].map(Value::affine);
                assert_eq!(found, TRAINED.map(|range| Some(affine(range))));
            }
        }
    }
}

#[test]
fn trained_weights_keep_their_codes() {
    let (mut net, x) = Net::with_input(&[1, 32]);
    let codes = Vec::from_iter((0..32 * 16).map(|_| net.rng.i8(-90..=90)));
    let stored = net.constant(&[16, 32], &codes);
    net.graph[stored] = net.graph[stored].clone().quantized(Affine::new(0.004, 0));
    let parameters = [net.op(Op::DEQUANTIZE, &[stored]), net.noise(&[16], 0.2)];
    let y = net.dense_with(x, parameters);
    let case = Case::new(net.model(&[y]));
    let written = case.quantize(&auto()).all_integer().reaches(33.0);
    let weights = written.operands(Op::FULLY_CONNECTED, 1)[0].tensor().unwrap();
    assert_eq!(weights.values::<i8>().unwrap(), codes);
}

#[test]
fn compressed_weights_are_expanded_and_quantized() {
    let float = Case::new(perceptron());
    let blocks = Options { block_size: Some(32), ..weights(WeightType::Int4) };
    for first in [weights(WeightType::Fp16), activations(Activations::Float), auto(), blocks] {
        let compressed = Case::new(float.quantize_without_data(&first).model);
        compressed.quantize(&integer_only()).all_integer().reaches(28.0);
        if first.block_size.is_none() {
            compressed.quantize(&auto()).all_integer().reaches(28.0);
        }
    }
}

#[test]
fn a_partly_quantized_model_is_completed() {
    let float = Case::new(perceptron());
    let half = float.quantize(&Options { keep_float: vec!["CONNECTED_1".into()], ..auto() });
    assert_eq!(half.types(Op::FULLY_CONNECTED, 1), [T::INT8, T::FLOAT32]);
    let case = Case::new(half.model.clone());
    let whole = case.quantize(&auto()).all_integer().reaches(30.0);
    let first = |written: &Written| written.operands(Op::FULLY_CONNECTED, 1)[0].data.clone();
    assert_eq!(first(&whole), first(&half));
}

#[test]
fn a_quantized_model_comes_out_as_it_went_in() {
    let case = Case::new(Case::new(perceptron()).quantize(&auto()).model);
    case.quantize(&auto()).reaches(99.0);
    case.quantize(&integer_only()).reaches(99.0);
    case.quantize_without_data(&auto()).reaches(99.0);
    let bare = case.quantize(&micro()).all_integer().reaches(99.0);
    assert_eq!(bare.nodes().count(), 2);
}

#[test]
fn sparse_weights_are_expanded_and_quantized() {
    for is_densified in [false, true] {
        let (mut net, x) = Net::with_input(&[1, 16]);
        let stored = net.noise(&[8 * 4], 0.5);
        let vector = |values| SparseIndexVector::Int32Vector(Int32Vector { values });
        let columns = DimensionMetadata {
            format: DimensionType::SPARSE_CSR,
            dense_size: 0,
            array_segments: vector((0..=8).map(|row| 4 * row).collect()),
            array_indices: vector((0..32).map(|at| at % 4 * 4 + at / 8).collect()),
        };
        let sparsity = Some(SparsityParameters {
            traversal_order: vec![0, 1],
            block_map: Vec::new(),
            dim_metadata: vec![DimensionMetadata { dense_size: 8, ..Default::default() }, columns],
        });
        net.graph[stored].shape = [8, 16][..].into();
        net.graph[stored].rarities = Some(Rarities { sparsity, ..Default::default() }.into());
        let weights = if is_densified { net.op(Op::DENSIFY, &[stored]) } else { stored };
        let bias = net.noise(&[8], 0.2);
        let y = net.dense_with(x, [weights, bias]);
        Case::new(net.model(&[y])).quantize(&auto()).all_integer().reaches(33.0);
    }
}

#[test]
fn a_model_whose_weights_are_out_of_reach_is_refused() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let y = net.op(Op::CUSTOM, &[x]);
    net.last().custom_code = Some("edgetpu-custom-op".into());
    Case::new(net.model(&[y])).refuses(&Data::new(), &auto(), "compiled for an NPU");

    let (mut net, x) = Net::with_input(&[1, 16]);
    let y = net.dense(x, 8);
    let weights = net.last().input(1).unwrap();
    net.graph[weights].data = None;
    net.graph[weights].rarities =
        Some(Rarities { external_buffer: 1, ..Default::default() }.into());
    let external_buffer_groups = vec![ExternalBufferGroup { name: Some("weights.bin".into()) }];
    let case = Case::new(Model { external_buffer_groups, ..net.model(&[y]) });
    case.refuses(&Data::new(), &auto(), "another file, `weights.bin`");
}

#[test]
fn a_file_that_its_target_cannot_run_is_not_written() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let scores = net.dense(x, 8);
    let axis = net.ints(&[1]);
    net.typed(Op::ARG_MAX, &[scores, axis], T::INT64, &[1]);
    let best = net.with(ArgMaxOptions { output_type: T::INT64 });
    let case = Case::new(net.model(&[best]));
    case.quantize(&integer_only());
    case.refuses(&case.data(1, 32), &micro(), "TFLite Micro would not run the result");
}

#[test]
fn an_empty_constant_keeps_a_buffer() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let score = net.dense(x, 1);
    let y = net.reshape(score, &[]);
    let file = Case::new(net.model(&[y])).quantize_without_data(&auto()).quantized.to_file();
    let (stored, _) = decode(file.bytes()).unwrap();
    let shape = stored.subgraphs[0].tensors.iter().find(|tensor| tensor.shape == [0]).unwrap();
    assert_eq!(stored.buffers[shape.buffer as usize].data, Some(bytes::Bytes::new()));
}

#[test]
fn a_shape_that_the_file_does_not_give_is_not_trusted() {
    let mut net = Net::new(1);
    let ids = net.input("ids", T::INT32, &[1, 8]);
    let table = net.noise(&[100, 32], 1.0);
    let found = net.typed(Op::ABS, &[ids], T::INT32, &[]);
    let rows = net.shaped(Op::GATHER, &[table, found], &[]);
    for value in [found, rows] {
        net.graph[value].has_rank = false;
    }
    let axis = net.ints(&[1]);
    let y = net.shaped(Op::MEAN, &[rows, axis], &[1, 1, 32]);
    let case = Case::new(net.model(&[y]));
    let written = case.quantize_without_data(&auto()).reaches(35.0);
    assert!(written.quantized.summary.bytes.0 < 5000);
}
