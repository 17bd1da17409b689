//! Each method says that it was applied, and gains. One that broke would be dropped as measuring
//! worse, and no other test would tell.

use super::faults::imbalanced;
use super::net::{Net, perceptron, signed};
use super::*;
use crate::MethodStatus;
use crate::model::ir::ValueId;
use crate::model::tensor::Store;
use crate::quantizer::calibrate::{Calibrator, Request};
use crate::quantizer::rewrite::edit::scaled_weights;
use crate::runtime::ops::LayerView;

fn status(written: &Written, method: &str) -> MethodStatus {
    written.quantized.summary.methods.iter().find(|report| report.name == method).unwrap().status
}

#[track_caller]
fn assert_gains(method: &str, without: &Written, with: &Written, least_db: f64) {
    assert_eq!(status(with, method), MethodStatus::Applied, "{:?}", with.quantized.summary.methods);
    let gain = with.check().sqnr_db - without.check().sqnr_db;
    assert!(gain >= least_db, "{method} gains {gain:.1} dB");
}

fn fast(options: Options) -> Options {
    Options { fast: true, ..options }
}

fn tuned(assignment: &str, options: Options) -> Options {
    Options { tune: vec![assignment.to_owned()], ..options }
}

/// Mixes `x` from a few of its elements, as the features of real data are correlated.
fn correlated(net: &mut Net, x: ValueId) -> ValueId {
    let narrow = net.dense(x, 8);
    net.dense(narrow, 64)
}

#[test]
fn clipping_gains_where_a_channel_that_hardly_matters_is_large() {
    let (mut net, x) = Net::with_input(&[1, 64, 16]);
    let hidden = net.dense(x, 16);
    let first = net.last().input(1).unwrap();
    net.edit(first, |at, weight| if at < 16 { 8.0 * weight } else { weight });
    let y = net.dense(hidden, 16);
    let second = net.last().input(1).unwrap();
    net.edit(second, |at, weight| if at % 16 == 0 { weight / 2000.0 } else { weight });
    let case = Case::new(net.model(&[y]));
    let extremes = case.quantize(&fast(Options { ranges: "minmax".parse().ok(), ..auto() }));
    assert_eq!(status(&extremes, "clipping"), MethodStatus::Skipped);
    assert_gains("clipping", &extremes, &case.quantize(&fast(auto())), 6.0);
}

#[test]
fn bias_correction_gains_on_inputs_with_a_mean() {
    let case = Case::new(perceptron()).drawing("x", |rng, _| 2.0 + rng.f32());
    let options = fast(Options { activations: Activations::Float, ..weights(WeightType::Int4) });
    let without = case.quantize_without_data(&options);
    assert_eq!(status(&without, "bias correction"), MethodStatus::Skipped);
    assert_gains("bias correction", &without, &case.quantize(&options), 10.0);
}

#[test]
fn equalization_gains_on_uneven_channels() {
    let case = imbalanced(Op::RELU, 100.0);
    let without = case.quantize(&Options { ranges: "mse".parse().ok(), ..integer_only() });
    assert_eq!(status(&without, "equalization"), MethodStatus::Skipped);
    assert_gains("equalization", &without, &case.quantize(&integer_only()), 10.0);
}

#[test]
fn smoothing_gains_on_the_large_channels_after_a_norm() {
    let (mut net, x) = Net::with_input(&[1, 4, 128]);
    let unit = net.norm(x);
    let gain = |channel: usize| if channel.is_multiple_of(32) { 40.0_f32 } else { 1.0 };
    let gains = net.constant(&[128], &Vec::from_iter((0..128).map(gain)));
    let uneven = net.op(Op::MUL, &[unit, gains]);
    let y = net.dense(uneven, 64);
    let weights = net.last().input(1).unwrap();
    net.edit(weights, |at, weight| weight / gain(at % 128));
    let case = Case::new(net.model(&[y]));
    let without = case.quantize(&tuned("smoothing_strength=0", fast(auto())));
    assert_gains("smoothing", &without, &case.quantize(&fast(auto())), 8.0);
}

#[test]
fn the_refit_gains_at_int4_be_the_weight_shared_or_not() {
    let tower = |gain: f32| {
        let (mut net, x) = Net::with_input(&[1, 4, 32]);
        let scaled = net.op_scalar(Op::MUL, x, gain);
        let features = correlated(&mut net, scaled);
        let y = net.dense(features, 48);
        net.finish(&[y])
    };
    let (mut net, x) = Net::with_input(&[1, 4, 32]);
    let parameters = net.parameters(64, 48);
    let twins = [(); 2].map(|()| {
        let features = correlated(&mut net, x);
        net.dense_with(features, parameters)
    });
    let models = [
        signed(vec![tower(1.0)], &["main"]),
        signed(vec![tower(1.0), tower(3.0)], &["prefill", "decode"]),
        net.model(&twins),
    ];
    for case in models.map(Case::new) {
        for activations in [Activations::Int8, Activations::Dynamic] {
            // Only the last layer of each tower is quantized.
            let keep_float = vec!["^FULLY_CONNECTED_[0134]$".to_owned()];
            let options = tuned(
                "int4_allowance=0",
                Options { activations, keep_float, ..weights(WeightType::Int4) },
            );
            let refitted = case.quantize(&options);
            assert_gains("refit", &case.quantize(&fast(options)), &refitted, 4.0);
            assert_eq!(refitted.copies(64 * 48), 1);
        }
    }
}

#[test]
fn mixed_precision_gains_where_int8_breaks() {
    let case = imbalanced(Op::GELU, 300.0);
    let without = case.quantize(&fast(auto()));
    assert_eq!(status(&without, "mixed precision"), MethodStatus::Skipped);
    assert_gains("mixed precision", &without, &case.quantize(&auto()), 10.0);
}

#[test]
fn a_method_that_loses_is_dropped_and_says_so() {
    let case = Case::new(perceptron());
    let written = case.quantize(&tuned("refit_step=40", auto())).reaches(30.0);
    assert_eq!(status(&written, "refit"), MethodStatus::MeasuredWorse);
}

#[test]
fn shared_weights_are_equalized_and_stay_shared() {
    let graph = || imbalanced(Op::RELU, 100.0).source.graphs.remove(0);
    let case = Case::new(signed(vec![graph(), graph()], &["first", "second"]));
    let without = case.quantize(&Options { ranges: "mse".parse().ok(), ..integer_only() });
    let with = case.quantize(&integer_only());
    assert_gains("equalization", &without, &with, 10.0);
    assert_eq!([with.copies(64), with.copies(72)], [2, 1]);
}

#[test]
fn a_gain_is_not_fused_into_shared_weights() {
    let graph = |gain: f32| {
        let (mut net, x) = Net::with_input(&[1, 64]);
        let linear = net.dense(x, 80);
        let gains = net.constant(&[80], &Vec::from_iter((0..80).map(|at| gain + at as f32 / 80.0)));
        let y = net.op(Op::MUL, &[linear, gains]);
        net.finish(&[y])
    };
    let case = Case::new(signed(vec![graph(1.0), graph(2.0)], &["first", "second"]));
    assert_eq!(case.quantize(&auto()).reaches(30.0).copies(64 * 80), 1);
}

#[test]
fn calibration_runs_again_after_a_rewrite() {
    let case = Case::new(perceptron());
    let feed = case.data(1, 8).feeds(&case.source).unwrap().remove(0);
    let ((id, _), view) = LayerView::all(&case.source).last().unwrap();
    let width = |model: &Model| {
        let mut calibrator = Calibrator::new(model, Request::default());
        calibrator.run(&feed, &Vec::from_iter(0..8), &[], &()).unwrap();
        calibrator.statistics[&(id, view.output)].range().width()
    };
    let mut model = case.source.clone();
    model[id][view.weights] =
        scaled_weights(&model[id], &view, Some(&[10.0; 64]), None, &Store::default()).unwrap();
    assert!(width(&model) > 8.0 * width(&case.source));
}
