//! Values that plain int8 ruins.

use super::net::{Net, perceptron};
use super::*;
use crate::model::schema::{BatchMatMulOptions, TensorType as T};

pub fn boxes_and_scores() -> Case {
    let (mut net, x) = Net::with_input(&[1, 12, 16]);
    let hidden = net.dense_relu(x, 32);
    let offsets = net.dense(hidden, 4);
    let logits = net.dense(hidden, 3);
    let boxes = net.op_scalar(Op::MUL, offsets, 500.0);
    let scores = net.op(Op::LOGISTIC, &[logits]);
    let y = net.concat(&[boxes, scores]);
    Case::new(net.model(&[y]))
}

/// One sample in eight is a hundred times louder.
pub fn loud_events() -> Case {
    Case::new(perceptron()).drawing("x", |rng, sample| {
        (2.0 * rng.f32() - 1.0) * if sample % 8 == 3 { 100.0 } else { 1.0 }
    })
}

#[test]
fn scores_survive_beside_boxes_in_pixels() {
    let check = boxes_and_scores().quantize(&auto()).reaches(30.0).check();
    let scores = check.outputs[0].channels.as_ref().unwrap().small.as_ref().unwrap();
    assert!(scores.indices == [4, 5, 6] && scores.sqnr_db > 30.0, "{scores:?}");
}

/// Self-attention over eight tokens, with `mask` turning the input `keep` into an offset.
fn attention(
    keep: T,
    mask: impl Fn(&mut Net, crate::model::ir::ValueId) -> crate::model::ir::ValueId,
) -> Case {
    let (mut net, x) = Net::with_input(&[1, 8, 16]);
    let keep = net.input("keep", keep, &[1, 1, 8]);
    let [queries, keys, values] = [(); 3].map(|()| net.dense(x, 16));
    net.shaped(Op::BATCH_MATMUL, &[queries, keys], &[1, 8, 8]);
    let scores = net.with(BatchMatMulOptions { adj_y: true, ..Default::default() });
    let offset = mask(&mut net, keep);
    let masked = net.op(Op::ADD, &[scores, offset]);
    let shares = net.op(Op::SOFTMAX, &[masked]);
    let mixed = net.shaped(Op::BATCH_MATMUL, &[shares, values], &[1, 8, 16]);
    let y = net.dense(mixed, 16);
    Case::new(net.model(&[y])).drawing("keep", |rng, _| f32::from(rng.u8(..5) > 0))
}

#[test]
fn a_mask_does_not_take_up_the_range_of_the_scores() {
    let by_arithmetic = |net: &mut Net, keep| {
        let hidden = net.op_scalar(Op::SUB, keep, 1.0);
        net.op_scalar(Op::MUL, hidden, 1e9)
    };
    let by_cast = |net: &mut Net, keep| {
        let keep = net.op(Op::CAST, &[keep]);
        by_arithmetic(net, keep)
    };
    let by_choice = |net: &mut Net, keep| {
        let zero = net.ints(&[0]);
        let kept = net.typed(Op::GREATER, &[keep, zero], T::BOOL, &[1, 1, 8]);
        let open = net.scalar(0.0);
        let shut = net.scalar(f32::MIN);
        net.op(Op::SELECT_V2, &[kept, open, shut])
    };
    for case in [
        attention(T::FLOAT32, by_arithmetic),
        attention(T::INT32, by_cast),
        attention(T::INT32, by_choice),
    ] {
        case.quantize(&auto()).reaches(30.0);
        let file = case.quantize(&integer_only()).all_integer().reaches(24.0).quantized.to_file();
        let check = case.check(&file, &CheckOptions { layers: true, ..CheckOptions::default() });
        assert!(check.layers.iter().all(|layer| layer.own_sqnr_db > 20.0), "{:?}", check.layers);
        case.quantize(&micro()).all_integer().reaches(24.0);
    }
}

#[test]
fn an_infinite_fill_does_not_widen_the_range() {
    let (mut net, x) = Net::with_input(&[1, 6, 6, 4]);
    let features = net.conv(x, 8, 3, 1);
    let margins = net.constant(&[4, 2], &[0, 0, 1, 1, 1, 1, 0, 0]);
    let fill = net.scalar(f32::NEG_INFINITY);
    let padded = net.shaped(Op::PADV2, &[features, margins, fill], &[1, 8, 8, 8]);
    let pooled = net.pool(Op::MAX_POOL_2D, padded, 2);
    let y = net.conv(pooled, 8, 1, 1);
    let case = Case::new(net.model(&[y]));
    for options in [auto(), micro()] {
        let written = case.quantize(&options).all_integer().reaches(30.0);
        assert_eq!(written.operands(Op::PADV2, 2)[0].tensor().unwrap().bytes(), [0x80]);
    }
}

#[test]
fn channels_with_tiny_weights_keep_their_bias() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let [weights, bias] = net.parameters(16, 8);
    net.edit(weights, |at, weight| weight * [1e-9, 1e-30, 0.0, 1.0][at / 16 % 4]);
    net.edit(bias, |_, _| 0.7);
    let y = net.dense_with(x, [weights, bias]);
    let case = Case::new(net.model(&[y]));
    for options in [auto(), Options { fast: true, ..auto() }, activations(Activations::Int16)] {
        case.quantize(&options).all_integer().reaches(35.0);
    }
}

#[test]
fn a_tensor_that_is_always_zero_gets_a_usable_scale_and_a_warning() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let silent = net.input("silent", T::FLOAT32, &[1, 16]);
    let [weights, bias] = net.parameters(16, 16);
    net.edit(bias, |_, _| -50.0);
    let negative = net.dense_with(x, [weights, bias]);
    let dead = net.op(Op::RELU, &[negative]);
    let outputs = [dead, silent, x].map(|input| net.dense(input, 8));
    let case = Case::new(net.model(&outputs)).drawing("silent", |_, _| 0.0);
    let written = case.quantize(&integer_only()).reaches(30.0);
    written.says("`silent` was zero in every sample").says("`RELU_0` was zero");
}

/// The channels between two layers differ in range by `spread`, which the second layer undoes.
pub fn imbalanced(activation: Op, spread: f32) -> Case {
    let (mut net, x) = Net::with_input(&[1, 6, 6, 8]);
    let gain = |channel: usize| if channel.is_multiple_of(4) { spread } else { 1.0 };
    let wide = net.conv(x, 8, 1, 1);
    let weights = net.last().input(1).unwrap();
    net.edit(weights, |at, weight| weight * gain(at / 8));
    let active = net.op(activation, &[wide]);
    let even = net.depthwise(active, 1, 1);
    let weights = net.last().input(1).unwrap();
    net.edit(weights, |at, weight| weight / gain(at % 8));
    let y = net.conv(even, 8, 1, 1);
    Case::new(net.model(&[y]))
}

#[test]
fn uneven_channels_are_equalized_or_promoted() {
    imbalanced(Op::RELU, 100.0).quantize(&integer_only()).all_integer().reaches(25.0);
    imbalanced(Op::HARD_SWISH, 100.0).quantize(&auto()).reaches(20.0);
}

#[test]
fn equalized_layers_are_compared_in_their_own_units() {
    let case = imbalanced(Op::RELU, 20.0);
    let file = case.quantize(&integer_only()).quantized.to_file();
    let check = case.check(&file, &CheckOptions { layers: true, ..CheckOptions::default() });
    assert_eq!(check.layers.len(), 4);
    for layer in &check.layers {
        assert!(layer.own_sqnr_db > 30.0 && layer.accumulated_sqnr_db > 25.0, "{layer:?}");
    }
    assert!(check.notices.iter().any(|notice| notice.contains("rescaled")), "{:?}", check.notices);
}

#[test]
fn a_sample_in_other_units_is_named_and_sets_no_range() {
    let case = Case::new(perceptron()).drawing("x", |rng, sample| match sample {
        21 => 255.0 * rng.f32(),
        _ => 2.0 * rng.f32() - 1.0,
    });
    case.quantize(&auto()).all_integer().reaches(30.0).says("sample 21");
}

#[test]
fn a_norm_holds_for_tokens_of_any_size() {
    let (mut net, x) = Net::with_input(&[1, 4, 32]);
    let sizes = net.constant(&[4, 1], &[0.2_f32, 0.5, 1.5, 4.0]);
    let hidden = net.dense(x, 32);
    let uneven = net.op(Op::MUL, &[hidden, sizes]);
    let unit = net.norm(uneven);
    let y = net.dense(unit, 16);
    let case = Case::new(net.model(&[y]));
    case.quantize(&auto()).reaches(30.0).says("part of a norm");
    case.quantize(&integer_only()).all_integer().reaches(28.0);
    case.quantize(&micro()).all_integer().reaches(28.0);
}

#[test]
fn what_leads_to_a_logarithm_stays_float() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let decades = net.constant(&[16], &Vec::from_iter((0..16).map(|at| 0.6_f32.powi(at))));
    let bands = net.op(Op::MUL, &[x, decades]);
    let powers = net.op(Op::SQUARE, &[bands]);
    let floored = net.op_scalar(Op::ADD, powers, 1e-9);
    let levels = net.op(Op::LOG, &[floored]);
    let y = net.dense(levels, 16);
    let case = Case::new(net.model(&[y]));
    let written = case.quantize(&auto()).reaches(30.0).says("leads to a logarithm");
    assert_eq!(written.types(Op::FULLY_CONNECTED, 0), [T::INT8]);
}

#[test]
fn a_shared_range_does_not_clip_what_another_reader_needs() {
    let (mut net, x) = Net::with_input(&[1, 32]);
    let loud = net.input("loud", T::FLOAT32, &[1, 32]);
    let parameters = net.parameters(32, 24);
    let towers = [x, loud].map(|input| net.dense_with(input, parameters));
    let outputs = [Op::MAXIMUM, Op::SUB].map(|code| net.op(code, &towers));
    let case = Case::new(net.model(&outputs)).drawing("loud", |rng, _| 16.0 * rng.f32() - 8.0);
    let written = case.quantize(&integer_only()).all_integer().reaches(28.0);
    assert_eq!((written.copies(32 * 24), written.copies(24)), (1, 2));
}
