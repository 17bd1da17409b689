//! What the summary, budgets and gates state is true, and nothing is stated that was not measured.

use super::faults::{boxes_and_scores, loud_events};
use super::net::{Net, perceptron, signed};
use super::*;
use crate::model::ir::ValueId;
use crate::model::schema::{ArgMaxOptions, TensorType as T};
use crate::{Basis, ByteSize, ErrorKind};

fn min_sqnr(least: f64) -> Options {
    Options { min_sqnr: Some(least), ..auto() }
}

fn gated(min_sqnr: Option<f64>, min_agreement: Option<f64>) -> CheckOptions {
    let mut options = CheckOptions::default();
    options.gates.min_sqnr = min_sqnr;
    options.gates.min_agreement = min_agreement;
    options
}

fn stated(written: &Written) -> Vec<String> {
    let measurement = written.quantized.summary.measurement.as_ref().unwrap();
    measurement.outputs.iter().map(|output| output.name.clone()).collect()
}

fn unknown_operator(net: &mut Net, x: ValueId) -> ValueId {
    let y = net.op(Op::CUSTOM, &[x]);
    net.last().custom_code = Some("Mystery".into());
    y
}

#[test]
fn a_temperature_is_no_mask() {
    let (mut net, x) = Net::with_input(&[1, 32]);
    let logits = net.dense(x, 8);
    for position in [1, 2] {
        let constant = net.last().input(position).unwrap();
        net.edit(constant, |_, value| value / 1000.0);
    }
    let sharpened = net.op_scalar(Op::MUL, logits, 1000.0);
    let offsets = net.noise(&[8], 1.0);
    let shifted = net.op(Op::ADD, &[sharpened, offsets]);
    let y = net.op(Op::SOFTMAX, &[shifted]);
    Case::new(net.model(&[y])).quantize(&micro()).reaches(28.0);
}

#[test]
fn a_budget_looks_at_all_that_a_gate_does() {
    let (mut net, x) = Net::with_input(&[1, 12]);
    let hidden = net.dense_relu(x, 32);
    let y = net.dense(hidden, 3);
    let weights = net.last().input(1).unwrap();
    net.edit(weights, |at, weight| if at < 32 { 900.0 * weight } else { weight });
    let mixed_units = Case::new(net.model(&[y]));
    for (case, hidden) in [(boxes_and_scores(), "y0, part 2"), (mixed_units, "y0, channels 1 to 2")]
    {
        let ruined = case.quantize(&integer_only()).quantized.to_file();
        let gate = gated(Some(20.0), None);
        let missed = check(&case.file, &ruined, &case.data(2, 200), &gate, &()).unwrap();

        assert!(missed.sqnr_db > 20.0, "{missed}");
        assert!(missed.missed().any(|gate| gate.subject == hidden), "{missed}");
        let met = case.quantize(&min_sqnr(20.0));
        assert!(stated(&met).contains(&hidden.to_owned()));
        let found = check(&case.file, &met.quantized.to_file(), &case.data(2, 200), &gate, &());
        assert!(found.unwrap().passed);
        let coarse = Options { io: "int8".parse().ok(), integer_only: true, ..min_sqnr(20.0) };
        case.refuses(&case.data(1, 64), &coarse, hidden);
    }
}

#[test]
fn a_constant_does_not_pass_for_an_output_that_is_mostly_its_mean() {
    let model = |gain: f32| {
        let (mut net, x) = Net::with_input(&[1, 16]);
        let varying = net.dense(x, 8);
        let scaled = net.op_scalar(Op::MUL, varying, gain);
        let y = net.op_scalar(Op::ADD, scaled, 50.0);
        Case::new(net.model(&[y]))
    };
    let check = model(1.0).check(&model(0.0).file, &gated(Some(30.0), None));
    assert!(check.sqnr_db > 30.0);
    assert_eq!(Vec::from_iter(check.missed().map(|gate| &gate.subject)), ["y0, without its mean"]);
}

#[test]
fn an_output_behind_an_unknown_operator_gets_no_figure_and_keeps_its_bits() {
    let (mut net, x) = Net::with_input(&[1, 64]);
    let before = net.dense(x, 96);
    let mystery = unknown_operator(&mut net, before);
    let lost = net.dense(mystery, 64);
    let seen = net.dense(x, 128);
    let case = Case::new(net.model(&[lost, seen]));
    assert_eq!(
        stated(&case.quantize(&auto()).says("it lies behind Mystery, which cannot be run")),
        ["y1"]
    );
    case.refuses(&case.data(1, 64), &min_sqnr(10.0), "`y0` cannot be measured");
    let most = case.quantize(&auto()).quantized.summary.bytes.0 - 3000;
    let small = case.quantize(&Options { max_size: Some(ByteSize(most)), ..auto() });
    let stored = small.model.graphs[0].values().map(|(_, value)| value);
    let weights = stored.filter(|value| value.is_constant() && value.shape.len() == 2);
    let mut types = Vec::from_iter(weights.map(|value| (value.shape[0], value.dtype)));
    types.sort_by_key(|&(rows, _)| rows);
    assert_eq!(types, [(64, T::INT8), (96, T::INT8), (128, T::INT4)]);
}

#[test]
fn a_signature_without_samples_gets_no_figure_and_no_budget() {
    let graph = |name, seed| {
        let mut net = Net::new(seed);
        let x = net.input(name, T::FLOAT32, &[1, 32]);
        let y = net.dense(x, 32);
        net.finish(&[y])
    };
    let case = Case::new(signed(vec![graph("a", 1), graph("b", 2)], &["first", "second"]));
    let (name, samples) = case.arrays(1, 64).swap_remove(0);
    let data = Data::new().array(name, samples);
    assert_eq!(stated(&case.quantize_on(&data, &auto()).says("has no samples")), ["first/y0"]);
    case.refuses(&data, &min_sqnr(10.0), "`second/y0` cannot be measured");
}

#[test]
fn a_choice_is_judged_by_its_scores() {
    let (mut net, x) = Net::with_input(&[1, 32]);
    let scores = net.dense(x, 10);
    let axis = net.ints(&[1]);
    net.typed(Op::ARG_MAX, &[scores, axis], T::INT32, &[1]);
    let best = net.with(ArgMaxOptions { output_type: T::INT32 });
    let case = Case::new(net.model(&[best]));
    for options in [auto(), min_sqnr(30.0), micro()] {
        assert_eq!(
            stated(&case.quantize(&options).says("follows from a choice")),
            ["FULLY_CONNECTED_0"]
        );
    }
}

#[test]
fn probes_and_narrow_samples_support_no_figure() {
    let case = Case::new(perceptron());
    let frames = Case::new(perceptron()).one_scene(100);
    for (data, basis) in [
        (Data::new(), Basis::Synthetic),
        (case.data(1, 3), Basis::Calibration),
        (frames, Basis::Calibration),
    ] {
        let written = case.quantize_on(&data, &auto()).reaches(35.0);
        let measurement = written.quantized.summary.measurement.as_ref().unwrap();
        assert_eq!((measurement.basis, measurement.outputs.len()), (basis, 0));
        assert_eq!(written.types(Op::FULLY_CONNECTED, 0), [T::FLOAT32; 2]);
    }
    case.refuses(&case.one_scene(100), &min_sqnr(20.0), "distinct samples");
}

#[test]
fn narrow_samples_do_better_than_their_extremes() {
    let case = Case::new(perceptron());
    let extremes = Options { ranges: "minmax".parse().ok(), ..micro() };
    for data in [case.data(1, 1), case.data(1, 4), case.one_scene(100), case.data(1, 12)] {
        let [ours, plain] =
            [&micro(), &extremes].map(|options| case.quantize_on(&data, options).check().sqnr_db);
        assert!(ours > plain, "{ours:.1} dB, where the extremes give {plain:.1}");
    }
}

#[test]
fn the_columns_of_a_table_in_large_units_do_not_make_its_rows_alike() {
    let (mut net, x) = Net::with_input(&[1, 20]);
    let first = |value: f32, others: f32| {
        Vec::from_iter((0..20).map(|at| if at == 0 { value } else { others }))
    };
    let offsets = net.constant(&[20], &first(-1e5, 0.0));
    let centred = net.op(Op::ADD, &[x, offsets]);
    let y = net.dense(centred, 32);
    let case = Case::new(net.model(&[y]));
    let mut rng = Rng::with_seed(1);
    let rows =
        Vec::from_iter((0..40 * 20).map(|at| rng.f32() + if at % 20 == 0 { 1e5 } else { 0.0 }));
    let data = Data::new().array("x", Tensor::new(&[40, 1, 20], &rows).unwrap());
    assert_eq!(stated(&case.quantize_on(&data, &auto())), ["y0"]);
}

#[test]
fn rare_loud_events_are_served_and_measured_beside_the_rest() {
    let case = loud_events();
    for options in [auto(), min_sqnr(25.0)] {
        let written = case.quantize(&options);
        assert_eq!(stated(&written), ["y0", "y0, usual samples", "y0, loud samples"]);
        assert!(case.check(&written.quantized.to_file(), &gated(Some(20.0), None)).passed);
    }
    let lone = Case::new(perceptron())
        .drawing("x", |rng, sample| rng.f32() * if sample == 5 { 90.0 } else { 1.0 });
    assert_eq!(stated(&lone.quantize(&auto())), ["y0", "y0, on the samples that set no range"]);
    let refusal = lone.attempt(&lone.data(1, 64), &min_sqnr(20.0)).err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::BudgetMissed);
}

/// Two heads of different widths. The second is negated if `is_wrong`.
fn two_heads(is_wrong: bool) -> Model {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let first = net.dense(x, 4);
    let first = net.op(Op::SOFTMAX, &[first]);
    let second = net.dense(x, 10);
    let second = net.op_scalar(Op::MUL, second, if is_wrong { -1.0 } else { 1.0 });
    net.model(&[first, second])
}

#[test]
fn check_is_not_fooled() {
    let case = Case::new(two_heads(false));
    let passes = |other: Model, options: &CheckOptions| {
        check(&case.file, &Case::new(other).file, &case.data(2, 16), options, &())
            .is_ok_and(|found| found.passed)
    };
    let sqnr = gated(Some(30.0), None);
    let agreement = gated(None, Some(99.0));
    assert!(passes(two_heads(false), &sqnr) && passes(two_heads(false), &agreement));
    assert!(!passes(two_heads(true), &agreement));

    let mut swapped = two_heads(false);
    swapped.graphs[0].outputs.reverse();
    assert!(!passes(swapped, &sqnr));

    let reshaped = |shape: &[usize]| {
        let (mut net, x) = Net::with_input(&[1, 6]);
        let y = net.reshape(x, shape);
        Case::new(net.model(&[y]))
    };
    let rows = reshaped(&[2, 3]);
    let error =
        check(&rows.file, &reshaped(&[3, 2]).file, &rows.data(2, 4), &sqnr, &()).unwrap_err();
    assert!(error.to_string().contains("[2, 3] in one and [3, 2] in the other"), "{error}");

    let (mut net, x) = Net::with_input(&[1, 6]);
    let y = net.op(Op::LOG, &[x]);
    let nan = Case::new(net.model(&[y]));
    assert!(!nan.check(&nan.file, &sqnr).passed && !nan.check(&nan.file, &agreement).passed);
}

#[test]
fn a_drop_is_judged_on_the_head_that_the_labels_fit() {
    let case = Case::new(two_heads(false));
    let mut picks = Vec::new();
    let note = |name: &str, output: Tensor| {
        if name == "y1" {
            picks.push(crate::measure::metrics::argmax(output.values()?));
        }
        Ok(())
    };
    crate::run(&case.file, &case.data(1, 400), &crate::RunOptions::default(), &(), note).unwrap();
    let labelled = |shift: usize| case.data(1, 400).labels(picks.iter().map(|pick| pick + shift));
    let max_drop = |points| Options { max_drop: Some(points), ..auto() };

    let written = case.quantize_on(&labelled(0), &max_drop(3.0));
    let mut gates = CheckOptions::default();
    gates.gates.max_drop = Some(3.0);
    let found = check(&case.file, &written.quantized.to_file(), &labelled(0), &gates, &()).unwrap();
    assert!(found.passed && found.gates.len() == 1 && found.gates[0].subject == "y1");

    case.refuses(&labelled(1), &max_drop(3.0), "off by one");
    case.refuses(&labelled(0), &max_drop(0.1), "cannot show a drop");
    let error = check(&case.file, &case.file, &labelled(1), &gates, &()).unwrap_err();
    assert!(error.to_string().contains("off by one"), "{error}");
}
