//! Following the advice of each warning gives a better result.

use super::faults::{boxes_and_scores, imbalanced, loud_events};
use super::net::{Net, perceptron};
use super::*;
use crate::ByteSize;
use crate::model::schema::TensorType as T;

/// The least of all that a gate on SQNR looks at, on samples that no calibration sees.
fn worst_db(written: &Written) -> f64 {
    let mut options = CheckOptions::default();
    options.gates.min_sqnr = Some(99.0);
    let check = written.case.check(&written.quantized.to_file(), &options);
    check.gates.iter().map(|gate| gate.value).fold(f64::MAX, f64::min)
}

/// Asserts that `before` is warned with `advice`, and that `after` at least halves its error.
#[track_caller]
fn assert_remedy(before: Written, advice: &str, after: Written) {
    let warnings = &before.quantized.summary.warnings;
    assert!(warnings.iter().any(|warning| warning.ends_with(advice)), "{warnings:?}");
    let [was, is] = [&before, &after].map(worst_db);
    assert!(is > was + 6.0, "{advice}: from {was:.1} dB to {is:.1}");
}

fn int16(io: &str) -> Options {
    Options { activations: Activations::Int16, io: io.parse().ok(), ..micro() }
}

#[test]
fn a_model_under_the_floor_is_mended_as_advised() {
    let uneven = imbalanced(Op::HARD_SWISH, 300.0);
    let smooth = imbalanced(Op::GELU, 300.0);
    let detector = boxes_and_scores();
    let events = loud_events();
    let io = |types: &str| Options { io: types.parse().ok(), ..auto() };
    let cases = [
        (&smooth, Options { fast: true, ..auto() }, "run without --fast", auto()),
        (&uneven, activations(Activations::Int8), "use --activations auto", auto()),
        (
            &smooth,
            Options { recipe: Some("static_wi8_ai8".into()), ..auto() },
            "run without the recipe",
            auto(),
        ),
        (
            &smooth,
            integer_only(),
            "use --activations int16",
            Options { activations: Activations::Int16, ..integer_only() },
        ),
        (&detector, micro(), "use --activations int16 --io int8,int16", int16("int8,int16")),
        (&detector, io("int8"), "use --io int8,int16", io("int8,int16")),
        (&events, micro(), "use --activations int16 --io int16", int16("int16")),
        (&uneven, int16(""), "allow float operators, on --target litert", auto()),
    ];
    for (case, before, advice, after) in cases {
        assert_remedy(case.quantize(&before), advice, case.quantize(&after));
    }
}

/// Many layers, whose errors add up.
fn deep() -> Case {
    let (mut net, x) = Net::with_input(&[1, 96]);
    let y = (0..24).fold(x, |x, _| {
        let weights = net.weights(&[96, 96], 96);
        let bias = net.noise(&[96], 0.01);
        net.dense_with(x, [weights, bias])
    });
    Case::new(net.model(&[y]))
}

#[test]
fn too_few_bits_are_mended_as_advised() {
    let case = deep();
    let int2 =
        Options { activations: Activations::Dynamic, fast: true, ..weights(WeightType::Int2) };
    assert_remedy(
        case.quantize(&int2),
        "use --weights int8",
        case.quantize(&Options { weights: Some(WeightType::Int8), ..int2.clone() }),
    );
    let within = |bytes| Options { max_size: Some(ByteSize(bytes)), ..int2.clone() };
    assert_remedy(
        case.quantize(&within(105_000)),
        "raise --max-size",
        case.quantize(&within(220_000)),
    );
}

#[test]
fn samples_mend_what_probes_find() {
    let (mut net, x) = Net::with_input(&[1, 128]);
    let gains = net.constant(
        &[128],
        &Vec::from_iter((0..128).map(|at| if at == 0 { 300.0_f32 } else { 1.0 })),
    );
    let uneven = net.op(Op::MUL, &[x, gains]);
    let y = net.dense(uneven, 128);
    let weights = net.last().input(1).unwrap();
    net.edit(weights, |at, weight| if at % 128 == 0 { weight / 300.0 } else { weight });
    let case = Case::new(net.model(&[y]));
    let fast = Options { fast: true, ..auto() };
    assert_remedy(case.quantize(&fast), "run without --fast", case.quantize(&auto()));
    assert_remedy(
        case.quantize_without_data(&fast),
        "give --calibration samples, without --fast",
        case.quantize(&auto()),
    );
}

#[test]
fn narrow_samples_are_mended_by_varied_ones() {
    let case = Case::new(perceptron());
    let quiet = Case::new(perceptron()).drawing("x", |rng, _| 0.1 * rng.f32());
    for data in [quiet.data(1, 2), quiet.one_scene(50)] {
        assert_remedy(
            case.quantize_on(&data, &micro()),
            "that vary as real inputs do",
            case.quantize(&micro()),
        );
    }
}

#[test]
fn samples_in_another_unit_are_mended_by_scaling_them() {
    let picture = |gain: f32| {
        let (mut net, x) = Net::with_input(&[1, 8, 8, 3]);
        let features = net.conv(x, 8, 3, 1);
        let weights = net.last().input(1).unwrap();
        net.edit(weights, |_, weight| weight * gain);
        let y = net.conv(features, 8, 1, 1);
        net.model(&[y])
    };
    let fractions = |model| Case::new(model).drawing("x", |rng, _| rng.f32());
    let bytes = |model| Case::new(model).drawing("x", |rng, _| 255.0 * rng.f32());
    for (case, wrong, advice) in [
        (fractions(picture(1.0)), bytes(picture(1.0)), "--normalize 0..1"),
        (bytes(picture(1.0 / 255.0)), fractions(picture(1.0)), "--normalize 0..255"),
    ] {
        let data = wrong.data(1, 32);
        assert_remedy(case.quantize_on(&data, &micro()), advice, case.quantize(&micro()));
        case.quantize_on(&data, &auto()).reaches(30.0);
        assert_eq!(case.quantize(&auto()).quantized.summary.warnings, [""; 0]);
    }
}

#[test]
fn outliers_are_mended_as_advised() {
    let loud = Case::new(perceptron()).drawing("x", |rng, _| 180.0 * rng.f32() - 90.0);
    let among_quiet = |draw: Draw| Case::new(perceptron()).drawing("x", draw).data(1, 64);
    let one =
        among_quiet(|rng, sample| (2.0 * rng.f32() - 1.0) * if sample == 5 { 90.0 } else { 1.0 });
    let several = among_quiet(|rng, sample| {
        (2.0 * rng.f32() - 1.0) * if sample % 6 == 5 { 90.0 } else { 1.0 }
    });
    assert_remedy(
        loud.quantize_on(&one, &auto()),
        "use --activations dynamic",
        loud.quantize_on(&one, &activations(Activations::Dynamic)),
    );
    assert_remedy(
        loud.quantize_on(&one, &micro()),
        "add more like it",
        loud.quantize_on(&several, &micro()),
    );
    let quiet = Case::new(perceptron());
    assert_remedy(quiet.quantize_on(&several, &micro()), "mend them", quiet.quantize(&micro()));
}

#[test]
fn a_guessed_range_is_mended_by_setting_it() {
    let (mut net, x) = Net::with_input(&[1, 16]);
    let extra = net.input("extra", T::FLOAT32, &[1, 16]);
    let outputs = [x, extra].map(|input| net.dense(input, 8));
    let case = Case::new(net.model(&outputs));
    let data = Case::new(case.source.clone()).drawing("extra", |_, _| 0.0).data(1, 64);
    let range = ["extra=-1,1", "y1=-3,3"].map(|text| text.parse().unwrap()).to_vec();
    let given = case.quantize_on(&data, &Options { range, ..integer_only() });
    assert_eq!(given.quantized.summary.warnings, [""; 0]);
    assert_remedy(case.quantize_on(&data, &integer_only()), "set it with --range", given);
}

#[test]
fn what_was_asked_and_not_done_is_said() {
    let (mut net, x) = Net::with_input(&[1, 6, 6, 32]);
    let y = net.conv(x, 32, 3, 4);
    let grouped = Case::new(net.model(&[y]));
    let dynamic = activations(Activations::Dynamic);
    let cases = [
        (
            Options { integer_only: true, ..weights(WeightType::Int2) },
            "--weights int2 changed nothing",
        ),
        (
            Options { block_size: Some(32), ..weights(WeightType::Int4) },
            "--block-size 32 changed nothing",
        ),
        (
            Options { per_tensor: true, tune: vec!["small_layer=0".into()], ..dynamic.clone() },
            "--per-tensor changed nothing",
        ),
        (Options { ranges: "entropy".parse().ok(), ..dynamic.clone() }, "--ranges changed nothing"),
        (Options { range: vec!["x=-1,1".parse().unwrap()], ..dynamic }, "--range changed nothing"),
    ];
    for (options, words) in cases {
        grouped.quantize(&options).says(words);
    }
    let quantized = Case::new(grouped.quantize(&auto()).model);
    quantized.quantize_without_data(&weights(WeightType::Int4)).says("already quantized");
}
