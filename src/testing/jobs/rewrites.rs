//! Each float rewrite gives the operators that it should, and keeps the function.

use super::net::Net;
use super::*;
use crate::model::ir::ValueId;
use crate::model::tensor::Store;
use crate::quantizer::rewrite::{Simplification, legalize, simplify};

type Build = fn(&mut Net, ValueId) -> ValueId;

/// Asserts the operators that `build` has after `pass`, and the SQNR against those before.
#[track_caller]
fn assert_rewritten(build: Build, pass: fn(&mut Model), expected: &str, floor_db: f64) {
    let (mut net, x) = Net::with_input(&[1, 4, 4, 8]);
    let y = build(&mut net, x);
    let case = Case::new(net.model(&[y]));
    let mut model = case.source.clone();
    pass(&mut model);
    let kinds = Vec::from_iter(model.graphs[0].nodes().map(|(_, node)| node.kind()));
    assert_eq!(kinds.join(" "), expected);
    let found = case.check(&Case::new(model).file, &CheckOptions::default()).sqnr_db;
    assert!(found >= floor_db, "{expected}: {found:.1} dB");
}

fn simplified(model: &mut Model) {
    simplify(model, Simplification { least_bits: 0, float_lookups: true }, &Store::default())
        .unwrap();
}

fn legalized(model: &mut Model) {
    legalize(model, Target::Micro.profile(), true).unwrap();
}

fn then(net: &mut Net, x: ValueId, codes: &[Op]) -> ValueId {
    codes.iter().fold(x, |x, &code| match code {
        Op::CONV_2D => net.conv(x, 8, 3, 1),
        Op::DEPTHWISE_CONV_2D => net.depthwise(x, 2, 1),
        Op::TRANSPOSE_CONV => net.transposed_conv(x, 6),
        Op::FULLY_CONNECTED => net.dense(x, 5),
        Op::ADD | Op::SUB | Op::MUL | Op::DIV | Op::SQUARED_DIFFERENCE => {
            let constant = net.noise(&[net.width(x)], 9.0);
            net.op(code, &[x, constant])
        }
        _ => net.op(code, &[x]),
    })
}

#[test]
fn gains_offsets_and_activations_are_fused() {
    let cases: [(Build, _); 7] = [
        (|n, x| then(n, x, &[Op::CONV_2D, Op::MUL, Op::ADD, Op::RELU6]), "CONV_2D"),
        (|n, x| then(n, x, &[Op::DEPTHWISE_CONV_2D, Op::MUL, Op::RELU]), "DEPTHWISE_CONV_2D"),
        (|n, x| then(n, x, &[Op::TRANSPOSE_CONV, Op::ADD, Op::MUL]), "TRANSPOSE_CONV"),
        (|n, x| then(n, x, &[Op::FULLY_CONNECTED, Op::DIV, Op::RELU_N1_TO_1]), "FULLY_CONNECTED"),
        (|n, x| then(n, x, &[Op::SUB, Op::RELU]), "SUB"),
        (|n, x| then(n, x, &[Op::CONV_2D, Op::RELU, Op::ADD]), "CONV_2D ADD"),
        (
            |net, x| {
                let linear = net.conv(x, 8, 1, 1);
                let active = net.op(Op::RELU, &[linear]);
                net.op(Op::SUB, &[linear, active])
            },
            "CONV_2D RELU SUB",
        ),
    ];
    cases.into_iter().for_each(|(build, kinds)| assert_rewritten(build, simplified, kinds, 99.0));
}

#[test]
fn operators_take_their_one_form() {
    let cases: [(Build, _); 3] = [
        (|net, x| net.pool(Op::AVERAGE_POOL_2D, x, 4), "MEAN"),
        (|net, x| net.pool(Op::AVERAGE_POOL_2D, x, 2), "AVERAGE_POOL_2D"),
        (
            |net, x| {
                let matrix = net.weights(&[8, 3], 8);
                let product = net.shaped(Op::BATCH_MATMUL, &[x, matrix], &[1, 4, 4, 3]);
                then(net, product, &[Op::ADD])
            },
            "FULLY_CONNECTED",
        ),
    ];
    cases.into_iter().for_each(|(build, kinds)| assert_rewritten(build, simplified, kinds, 99.0));
}

#[test]
fn operators_without_integer_kernels_are_replaced() {
    let cases: [(Build, _); 10] = [
        (|net, x| then(net, x, &[Op::DIV]), "ABS RSQRT MUL MUL MUL MUL"),
        (|net, x| net.op(Op::SQUARE, &[x]), "MUL"),
        (|net, x| net.op_scalar(Op::POW, x, 2.0), "MUL"),
        (|net, x| net.op(Op::NEG, &[x]), "MUL"),
        (|net, x| then(net, x, &[Op::SQUARED_DIFFERENCE]), "SUB MUL"),
        (|net, x| net.reduce(Op::SUM, x), "MEAN MUL"),
        (|net, x| net.op(Op::ADD_N, &[x, x, x]), "ADD ADD"),
        (|net, x| then(net, x, &[Op::MUL, Op::RELU_0_TO_1]), "MUL MAXIMUM MINIMUM"),
        (|net, x| then(net, x, &[Op::MUL, Op::RELU_N1_TO_1]), "MUL MAXIMUM MINIMUM"),
        (
            |net, x| {
                let positive = net.op_scalar(Op::ADD, x, 2.0);
                let root = net.op(Op::SQRT, &[positive]);
                net.op(Op::DIV, &[x, root])
            },
            "ADD RSQRT MUL",
        ),
    ];
    cases.into_iter().for_each(|(build, kinds)| assert_rewritten(build, legalized, kinds, 99.0));
}

#[test]
fn gelu_becomes_a_logistic() {
    let gelu: Build = |net, x| then(net, x, &[Op::MUL, Op::GELU]);
    assert_rewritten(gelu, legalized, "MUL MUL MUL ADD MUL LOGISTIC MUL", 70.0);
}

#[test]
fn a_norm_is_normalized_twice() {
    let kinds = "MEAN SUB MUL MEAN ADD RSQRT MUL MUL MEAN MUL MUL ADD RSQRT MUL SUB MUL";
    assert_rewritten(Net::norm, legalized, kinds, 99.0);
}
