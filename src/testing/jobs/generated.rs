//! Any valid graph, under any valid options, gives a file that its target runs well.

use super::net::Net;
use super::*;
use crate::ByteSize;
use crate::commands::quantize::settings::Settings;
use crate::model::ir::ValueId;
use crate::model::schema::{BatchMatMulOptions, ResizeBilinearOptions};

/// `QUANTIZE_SEEDS` asks for a longer search.
const SEEDS: u64 = 150;

/// Adds an operator, or a small pattern, that reads some of `earlier`.
fn grow(net: &mut Net, earlier: &[ValueId]) -> ValueId {
    let x = earlier[earlier.len() - 1 - net.rng.usize(..earlier.len().min(2))];
    let alike = Vec::from_iter(earlier.iter().filter(|&&id| net.shape(id) == net.shape(x)));
    let other = *net.rng.choice(alike).unwrap();
    let side = net.shape(x)[1];
    let width = net.width(x);
    let rows = 8 << net.rng.usize(..3);
    let any = |net: &mut Net, codes: &[Op]| *net.rng.choice(codes).unwrap();
    match net.rng.usize(..24) {
        0 => net.conv(x, rows, 3, 1),
        1 => net.conv(x, rows, 1, 1),
        2 => net.depthwise(x, 1, 1),
        3 => net.dense(x, rows),
        4 if side < 8 => net.transposed_conv(x, 8),
        5 if side > 1 => {
            let code = any(net, &[Op::MAX_POOL_2D, Op::AVERAGE_POOL_2D]);
            net.pool(code, x, 2)
        }
        6 if other != x => {
            let code = any(net, &[Op::ADD, Op::SUB, Op::MUL, Op::MAXIMUM, Op::MINIMUM]);
            net.op(code, &[x, other])
        }
        7 => {
            let code = any(net, &[Op::ADD, Op::SUB, Op::MUL]);
            let constant = net.noise(&[width], 1.0);
            net.op(code, &[x, constant])
        }
        8 if width <= 32 => net.concat(&[x, other]),
        9 => net.reshape(x, &net.shape(x)),
        10 => net.norm(x),
        11 => {
            let slopes = net.noise(&[1, 1, width], 0.5);
            net.op(Op::PRELU, &[x, slopes])
        }
        12 => {
            let code = any(net, &[Op::SQUARE, Op::NEG, Op::ABS, Op::GELU, Op::SOFTMAX]);
            net.op(code, &[x])
        }
        13 if side < 8 => {
            let margins = net.constant(&[4, 2], &[0, 0, 1, 1, 1, 1, 0, 0]);
            net.shaped(Op::PAD, &[x, margins], &[1, side + 2, side + 2, width])
        }
        14 => {
            let order = net.ints(&[0, 2, 1, 3]);
            net.op(Op::TRANSPOSE, &[x, order])
        }
        15 if width >= 16 => {
            let start = net.ints(&[0, 0, 0, 4]);
            let size = net.ints(&[-1, -1, -1, 8]);
            net.shaped(Op::SLICE, &[x, start, size], &net.widened(x, 8))
        }
        16 => {
            let code = any(net, &[Op::MEAN, Op::SUM]);
            let reduced = net.reduce(code, x);
            net.op(Op::ADD, &[x, reduced])
        }
        17 => {
            net.shaped(Op::BATCH_MATMUL, &[x, other], &net.widened(x, side));
            let scores = net.with(BatchMatMulOptions { adj_y: true, ..Default::default() });
            net.shaped(Op::BATCH_MATMUL, &[scores, other], &net.shape(x))
        }
        18 => {
            let is_larger = net.typed(Op::GREATER, &[x, other], TensorType::BOOL, &net.shape(x));
            net.op(Op::SELECT_V2, &[is_larger, x, other])
        }
        19 => {
            let gate = net.op(Op::LOGISTIC, &[other]);
            let divisor = net.op_scalar(Op::ADD, gate, 0.5);
            net.op(Op::DIV, &[x, divisor])
        }
        20 if side < 8 => {
            let size = net.ints(&[2 * side as i32; 2]);
            net.shaped(Op::RESIZE_BILINEAR, &[x, size], &[1, 2 * side, 2 * side, width]);
            net.with(ResizeBilinearOptions::default())
        }
        _ => {
            let code = any(net, &[Op::RELU, Op::RELU6, Op::TANH, Op::LOGISTIC, Op::HARD_SWISH]);
            net.op(code, &[x])
        }
    }
}

fn model(seed: u64) -> Model {
    let mut net = Net::new(seed);
    let x = net.input("x", TensorType::FLOAT32, &[1, 4, 4, 8]);
    let mut values = vec![net.conv(x, 8, 1, 1), x];
    for _ in 0..net.rng.usize(2..9) {
        values.push(grow(&mut net, &values));
    }
    let last = values.pop().unwrap();
    let mut second = net.rng.choice(&values[2..]).copied();
    second.take_if(|_| !net.rng.bool());
    net.model(&Vec::from_iter([last].into_iter().chain(second)))
}

fn options(rng: &mut Rng) -> Options {
    use {Activations as A, WeightType as W};
    let draw = |_| Options {
        weights: rng.choice([None, None, None, Some(W::Int4), Some(W::Fp16)]).unwrap(),
        activations: rng
            .choice([A::Auto, A::Auto, A::Int8, A::Int16, A::Dynamic, A::Float])
            .unwrap(),
        block_size: rng.bool().then_some(32),
        per_tensor: rng.u8(..5) == 0,
        target: rng.choice([Target::Litert, Target::Litert, Target::Micro]).unwrap(),
        integer_only: rng.u8(..3) == 0,
        io: rng.choice(["", "", "float", "int8", "uint8", "int16"]).unwrap().parse().ok(),
        fast: rng.bool(),
        // Any size marks a budget, which `judge` then sets.
        max_size: (rng.u8(..8) == 0).then_some(ByteSize(0)),
        ranges: rng.choice(["", "", "", "minmax", "mse", "percentile"]).unwrap().parse().ok(),
        ..auto()
    };
    (0..).map(draw).find(|options| Settings::new(options).is_ok()).unwrap()
}

fn judge(case: &Case, options: &Options) -> Result<(), String> {
    let attempt = |options: &Options| {
        case.attempt(&case.data(1, 24), options).map_err(|error| error.to_string())
    };
    let mut options = options.clone();
    if options.max_size.take().is_some() {
        // What the same job takes without a budget, and a little more for what the search adds.
        options.max_size = Some(ByteSize(attempt(&options)?.quantized.summary.bytes.0 + 256));
    }
    let options = &options;
    let written = attempt(options)?;
    let breaches = written.breaches(options);
    let sqnr_db = written.check().sqnr_db;
    let floor = if options.weights == Some(WeightType::Int4) { 8.0 } else { 15.0 };
    if !breaches.is_empty() || sqnr_db < floor {
        return Err(format!("{sqnr_db:.1} dB, {breaches:?}"));
    }
    if Settings::new(options).unwrap().mode.is_integer_only() {
        written.all_integer();
    }
    Ok(())
}

#[test]
fn generated_models_stay_near_their_originals() {
    let fault = |seed| {
        let case = Case::new(model(seed));
        let options = options(&mut Rng::with_seed(!seed));
        let fault = judge(&case, &options).err()?;
        let kinds = Vec::from_iter(case.source.graphs[0].nodes().map(|(_, node)| node.kind()));
        Some(format!("seed {seed}: {fault}\n  {}\n  {options:?}", kinds.join(" ")))
    };
    let seeds = std::env::var("QUANTIZE_SEEDS").map_or(SEEDS, |count| count.parse().unwrap());
    let faults = Vec::from_iter((0..seeds).filter_map(fault));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_summary_agrees_with_check_against_the_original() {
    let mut bounds = 0;
    let mut broken = Vec::new();
    for seed in 0..SEEDS {
        let case = Case::new(model(seed));
        let options = Options { max_size: None, ..options(&mut Rng::with_seed(!seed)) };
        let written = case.attempt(&case.data(1, 48), &options).unwrap();
        let stated = &written.quantized.summary.measurement.as_ref().unwrap().outputs;
        // The report holds a check of the two files on the held-back samples.
        let Some(same_samples) = written.quantized.report(&()).unwrap().check else {
            assert!(stated.is_empty(), "seed {seed}: {stated:?}");
            continue;
        };
        let mut on_target = CheckOptions::default();
        on_target.run.kernels = options.target.profile().rounding;
        let others =
            check(&case.file, &written.quantized.to_file(), &case.data(2, 200), &on_target, &())
                .unwrap();
        for (same, other) in same_samples.outputs.iter().zip(&others.outputs) {
            let figure = stated.iter().find(|figure| figure.name == same.name).unwrap();
            assert!(
                (figure.sqnr_db - same.sqnr_db).abs() < 1e-6,
                "seed {seed}: {figure:?} {same:?}"
            );
            bounds += 1;
            if other.sqnr_db < figure.lower_bound_db {
                broken.push((seed, figure.lower_bound_db, other.sqnr_db));
            }
        }
    }
    assert!(bounds >= SEEDS as usize / 2);
    assert!(broken.len() * 10 <= bounds, "{} of {bounds} bounds failed: {broken:?}", broken.len());
}
