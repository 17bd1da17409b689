//! Every filter against plain loops, on every instruction set that this CPU has.

use fastrand::Rng;
use ndarray::{Array2, ShapeBuilder, indices};

use super::*;
use crate::model::numeric::Range;
use crate::model::numeric::fixed_point::Multiplier;
use crate::model::schema::TensorType;
use crate::runtime::kernels::gemm::Float;

fn levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let middle = best.as_avx2().map(Level::Avx2);
    #[cfg(not(target_arch = "x86_64"))]
    let middle = None;
    [best, Level::baseline()].into_iter().chain(middle).collect()
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A geometry with some output, and the depth of its weights.
fn problem(rng: &mut Rng) -> (Geometry, usize) {
    let sizes = [1, 2, 3, 8, 16, 19, 42, 70];
    let mut inputs = pick(rng, &sizes);
    let mut outputs = pick(rng, &sizes);
    let kind = rng.usize(..6);
    let same = rng.bool();
    let mut slide = |len| {
        let taps = rng.usize(1..5);
        let stride = rng.i32(1..4);
        let dilation = pick(rng, &[1, 1, 2]);
        Slide::new(rng.usize(1..len), taps, stride, dilation, same).unwrap()
    };
    let mut slides = [if kind == 0 { slide(4) } else { Slide::pointwise(1) }, slide(9), slide(18)];
    let mut channels = inputs;
    match kind {
        1 if rng.usize(..3) == 0 => (channels, inputs, outputs) = (1, 400, 400),
        1 => (channels, outputs) = (1, inputs * pick(rng, &[1, 1, 3])),
        2 => (inputs, outputs) = (2 * inputs, 2 * outputs),
        3 => slides = Geometry::dense(rng.usize(1..300), inputs, outputs).slides,
        _ => {}
    }
    let geometry =
        Geometry { batch: rng.usize(1..3), slides, inputs, outputs, transposed: kind == 4 };
    match geometry.output_len() {
        0 => problem(rng),
        _ => (geometry, geometry.taps() * channels),
    }
}

fn matrix<T>(rng: &mut Rng, shape: (usize, usize), draw: impl Fn(&mut Rng) -> T) -> Array2<T> {
    Array2::from_shape_simple_fn(shape.set_f(rng.bool()), || draw(rng))
}

fn vector<T>(rng: &mut Rng, len: usize, draw: impl Fn(&mut Rng) -> T) -> Vec<T> {
    (0..len).map(|_| draw(rng)).collect()
}

/// The sums, which are exact for integers.
fn plain(geometry: &Geometry, images: &[f64], weights: &Array2<f64>) -> Vec<f64> {
    let Geometry { batch, slides: [a, b, c], inputs, outputs, transposed } = *geometry;
    let channels = weights.nrows() / geometry.taps();
    let mut sums = vec![0.0; batch * geometry.output_len()];
    for (window, (n, z, y, x)) in
        indices([batch, a.output, b.output, c.output]).into_iter().enumerate()
    {
        for (tap, (i, j, k)) in indices([a.taps, b.taps, c.taps]).into_iter().enumerate() {
            let (Some(z), Some(y), Some(x)) = (a.source(z, i), b.source(y, j), c.source(x, k))
            else {
                continue;
            };
            let pixel = ((n * a.input + z) * b.input + y) * c.input + x;
            let (from, to) = if transposed { (window, pixel) } else { (pixel, window) };
            for output in 0..outputs {
                let first = from * inputs + output / (outputs * channels / inputs) * channels;
                let terms = (0..channels)
                    .map(|i| images[first + i] * weights[[tap * channels + i, output]]);
                sums[to * outputs + output] += terms.sum::<f64>();
            }
        }
    }
    sums
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&x| x.into()).collect()
}

/// Compares `found` with `sums` after a bias and a clamp.
fn assert_close(found: &[f32], sums: &[f64], bias: &[f32], bounds: Range, tolerance: f32) {
    assert_eq!(found.len(), sums.len());
    for (at, ((found, &sum), bias)) in found.iter().zip(sums).zip(bias.iter().cycle()).enumerate() {
        let expected = bounds.clamp(sum as f32 + bias);
        assert!((found - expected).abs() <= tolerance, "{found} for {expected} at {at}");
    }
}

const BOUNDS: Range = Range { min: -1.5, max: 6.0 };

fn unit(rng: &mut Rng) -> f32 {
    rng.f32() - 0.5
}

#[test]
fn float_filters_match_plain_loops() {
    let rng = &mut Rng::with_seed(1);
    for _ in 0..300 {
        let (geometry, depth) = problem(rng);
        let weights = matrix(rng, (depth, geometry.outputs), unit);
        let images = vector(rng, geometry.batch * geometry.input_len(), unit);
        let bias = vector(rng, geometry.outputs, unit);
        let sums = plain(&geometry, &widen(&images), &weights.mapv(f64::from));
        for level in levels() {
            let ends = Ends { bias: bias.clone(), bounds: [BOUNDS.min, BOUNDS.max] };
            let filter = Filter::<Float>::new(level, &geometry, weights.view(), ends).unwrap();
            let mut out = vec![f32::NAN; sums.len()];
            filter
                .run(&geometry, &images, 0.0, Sink::Store(&mut out), &mut Pool::default())
                .unwrap();
            assert_close(&out, &sums, &bias, BOUNDS, 1e-4);
        }
    }
}

#[test]
fn winograd_filters_match_plain_loops() {
    let rng = &mut Rng::with_seed(2);
    for (size, inputs, outputs, same) in
        [([14, 17], 32, 40, true), ([21, 38], 19, 16, false), ([1, 2], 16, 35, true)]
    {
        let [down, across] = size.map(|len| Slide::new(len, 3, 1, 1, same).unwrap());
        let slides = [Slide::pointwise(1), down, across];
        let geometry = Geometry { batch: 2, slides, inputs, outputs, transposed: false };
        let weights = matrix(rng, (9 * inputs, outputs), unit);
        let images = vector(rng, geometry.batch * geometry.input_len(), unit);
        let bias = vector(rng, outputs, unit);
        let sums = plain(&geometry, &widen(&images), &weights.mapv(f64::from));
        for level in levels() {
            let ends = Ends { bias: bias.clone(), bounds: [BOUNDS.min, BOUNDS.max] };
            let filter = WinogradFilter::new(level, weights.view(), ends).unwrap();
            let mut out = vec![f32::NAN; sums.len()];
            filter.run(&geometry, &images, &mut out, &mut Pool::default()).unwrap();
            assert_close(&out, &sums, &bias, BOUNDS, 1e-4);
        }
    }
}

#[test]
fn unpacked_filters_match_plain_loops() {
    let rng = &mut Rng::with_seed(3);
    for (rows, inputs, outputs) in
        [(1, 70, 100), (3, 16, 5), (7, 16, 5), (17, 33, 49), (300, 40, 70)]
    {
        let weights = vector(rng, outputs * inputs, unit);
        let values = vector(rng, rows * inputs, unit);
        let real = Array2::from_shape_vec((inputs, outputs).f(), widen(&weights)).unwrap();
        let sums = plain(&Geometry::dense(rows, inputs, outputs), &widen(&values), &real);
        let bias = vector(rng, outputs, unit);
        for level in levels() {
            let weights = Tensor::new(&[outputs, inputs], &weights).unwrap();
            let ends = Ends { bias: bias.clone(), bounds: [BOUNDS.min, BOUNDS.max] };
            let mut out = vec![f32::NAN; sums.len()];
            UnpackedFilter { level, weights, ends }
                .run(&values, &mut out, &mut Pool::default())
                .unwrap();
            assert_close(&out, &sums, &bias, BOUNDS, 1e-4);
        }
    }
}

#[test]
fn integer_filters_are_exact() {
    use TensorType as T;
    let rng = &mut Rng::with_seed(4);
    for _ in 0..300 {
        let (geometry, depth) = problem(rng);
        let (dtype, reach, rule) = pick(
            rng,
            &[
                (T::INT8, 128, Rule::Twice),
                (T::INT8, 128, Rule::Real),
                (T::UINT8, 256, Rule::Twice),
                (T::INT16, 128, Rule::Wide),
                (T::INT16, 32768, Rule::Real),
            ],
        );
        let codes = dtype.codes().unwrap();
        let outputs = geometry.outputs;
        let code = |rng: &mut Rng| rng.i32(codes.min..=codes.max);
        let input_zero = code(rng);
        let output_zero = code(rng) / 2;
        let weights = matrix(rng, (depth, outputs), |rng| rng.i32(-reach..reach));
        let images = vector(rng, geometry.batch * geometry.input_len(), code);
        let bias = vector(rng, outputs, |rng| rng.i64(-9999..9999));
        let ratios = vector(rng, outputs, |rng| {
            (rng.f64() + 0.1) / f64::from(reach) / (depth as f64).sqrt()
        });

        let centered = Vec::from_iter(images.iter().map(|x| f64::from(x - input_zero)));
        let sums = plain(&geometry, &centered, &weights.mapv(f64::from));
        let expected =
            sums.iter().zip(bias.iter().zip(&ratios).cycle()).map(|(&sum, (bias, &ratio))| {
                let sum = sum as i64 + bias;
                codes.clamp(
                    output_zero
                        + match rule {
                            Rule::Twice => Multiplier::new(ratio).apply(sum as i32),
                            Rule::Wide => Multiplier::new(ratio).apply_wide(sum),
                            Rule::Real => (sum as f64 * ratio).round() as i32,
                        },
                )
            });
        let store = |codes: Vec<i32>| {
            let mut tensor = Pool::default().tensor(dtype, &[codes.len()]).unwrap();
            let bytes = codes
                .iter()
                .flat_map(|code| code.to_le_bytes().into_iter().take(dtype.bits().unwrap() / 8));
            tensor.bytes_mut().iter_mut().zip(bytes).for_each(|(to, byte)| *to = byte);
            tensor
        };
        let expected = store(expected.collect());
        let images = store(images);
        let digits = IntegerFilter::digits(weights);
        let digits = Vec::from_iter(digits.iter().map(|digit| digit.view()));
        for level in levels() {
            let output = (dtype, Requantizer::new(rule, &ratios, outputs, output_zero, codes));
            let filter =
                IntegerFilter::new(level, &geometry, &digits, &bias, (dtype, input_zero), output);
            let mut out = store(vec![0; expected.len()]);
            filter
                .unwrap()
                .run(&geometry, images.bytes(), out.bytes_mut(), &mut Pool::default())
                .unwrap();
            assert!(out == expected, "{dtype} by {rule:?} on {level:?} differs for {geometry:?}");
        }
    }
}

/// Values that each run of `len` quantizes without error.
fn representable(rng: &mut Rng, runs: usize, len: usize, asymmetric: bool) -> Vec<f32> {
    let run = |_| {
        let scale = rng.f32() / 99.0 + 1e-3;
        let low = if asymmetric { -rng.i32(0..256) } else { -127 };
        let high = if asymmetric { low + 255 } else { 127 };
        let codes = [high, low].into_iter().chain(vector(rng, len, |rng| rng.i32(low..=high)));
        Vec::from_iter(codes.take(len).map(|code| code as f32 * scale))
    };
    (0..runs).flat_map(run).collect()
}

#[test]
fn dynamic_filters_match_plain_loops() {
    let rng = &mut Rng::with_seed(5);
    for _ in 0..150 {
        let (geometry, depth) = problem(rng);
        let per_row =
            geometry == Geometry::dense(geometry.slides[2].input, depth, geometry.outputs);
        let input = InputScales { per_row, asymmetric: rng.bool() };
        let len = if per_row { depth } else { geometry.input_len().max(1) };
        let images =
            representable(rng, geometry.batch * geometry.input_len() / len, len, input.asymmetric);
        let weights = matrix(rng, (depth, geometry.outputs), |rng| rng.i8(..));
        let scales = vector(rng, geometry.outputs, |rng| rng.f32() / 999.0);
        let bias = vector(rng, geometry.outputs, unit);
        let real = weights.mapv(f64::from) * ndarray::Array1::from(widen(&scales));
        let sums = plain(&geometry, &widen(&images), &real);
        for level in levels() {
            let filter = DynamicFilter::new(
                level,
                &geometry,
                (weights.view(), &scales),
                &bias,
                BOUNDS,
                input,
            );
            let mut out = vec![f32::NAN; sums.len()];
            filter.unwrap().run(&geometry, &images, &mut out, &mut Pool::default()).unwrap();
            assert_close(&out, &sums, &bias, BOUNDS, 1e-4);
        }
    }
}

#[test]
fn blockwise_filters_match_plain_loops() {
    let rng = &mut Rng::with_seed(6);
    for (rows, blocks, size, outputs) in [(1, 1, 4, 1), (5, 3, 32, 70), (101, 2, 16, 147)] {
        let inputs = blocks * size;
        let asymmetric = rng.bool();
        let codes = matrix(rng, (inputs, outputs), |rng| rng.i8(-8..8));
        let scales = matrix(rng, (blocks, outputs), |rng| rng.f32() / 20.0);
        let values = representable(rng, rows, inputs, asymmetric);
        let bias = vector(rng, outputs, unit);
        let real = Array2::from_shape_fn(codes.dim(), |(i, o)| {
            f64::from(codes[[i, o]]) * f64::from(scales[[i / size, o]])
        });
        let sums = plain(&Geometry::dense(rows, inputs, outputs), &widen(&values), &real);
        for level in levels() {
            let filter = BlockwiseFilter::new(
                level,
                (codes.view(), scales.view()),
                bias.clone(),
                BOUNDS,
                asymmetric,
            );
            let mut out = vec![f32::NAN; sums.len()];
            filter.unwrap().run(&values, &mut out, &mut Pool::default()).unwrap();
            assert_close(&out, &sums, &bias, BOUNDS, 1e-4);
        }
    }
}
