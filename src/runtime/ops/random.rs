//! Operators that draw random numbers.
//!
//! Every call draws what LiteRT's first call draws for the node's seeds. Results then do not depend
//! on the order of samples, and a float and a quantized model see the same noise.

use std::f32::consts::TAU;

use smallvec::smallvec;

use super::movement::{integer_tensor, length, lengths, scalar};
use super::{Descriptor, Kernel, Operands, Site, kernel, single};
use crate::model::schema::{
    BuiltinOperator as Op, BuiltinOptions2, RandomOptions, RngAlgorithm, TensorType,
};
use crate::support::error::{Result, ensure, invalid};

const NO_DATA: Operands = Operands::At(&[]);

pub const OPERATORS: &[Descriptor] = &[
    Descriptor::new(Op::RANDOM_UNIFORM, |site| floats(site, |pair| pair.map(unit)))
        .data(NO_DATA)
        .impure(),
    Descriptor::new(Op::RANDOM_STANDARD_NORMAL, |site| floats(site, normal)).data(NO_DATA).impure(),
    Descriptor::new(Op::MULTINOMIAL, multinomial).impure(),
    Descriptor::new(Op::STABLEHLO_RNG_BIT_GENERATOR, bits).data(NO_DATA),
];

/// Philox-4x32-10, of Salmon, Moraes, Dror and Shaw (2011).
fn philox(key: u64, counter: u128) -> [u32; 4] {
    let mut key = [key as u32, (key >> 32) as u32];
    let mut words = [0, 32, 64, 96].map(|shift| (counter >> shift) as u32);
    for _ in 0..10 {
        let [a, b] = [u64::from(words[0]) * 0xD251_1F53, u64::from(words[2]) * 0xCD9E_8D57];
        let mix = |product: u64, word: u32, key: u32| (product >> 32) as u32 ^ word ^ key;
        words = [mix(b, words[1], key[0]), b as u32, mix(a, words[3], key[1]), a as u32];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    words
}

/// Threefry-2x32-20, from the same paper.
fn threefry(key: u64, counter: u64) -> [u32; 2] {
    const ROTATIONS: [[u32; 4]; 2] = [[13, 15, 26, 6], [17, 29, 16, 24]];
    let low = key as u32;
    let high = (key >> 32) as u32;
    let keys = [low, high, low ^ high ^ 0x1BD1_1BDA];
    let mut a = low.wrapping_add(counter as u32);
    let mut b = high.wrapping_add((counter >> 32) as u32);
    for group in 1..=5 {
        for rotation in ROTATIONS[(group - 1) % 2] {
            a = a.wrapping_add(b);
            b = b.rotate_left(rotation) ^ a;
        }
        a = a.wrapping_add(keys[group % 3]);
        b = b.wrapping_add(keys[(group + 1) % 3]).wrapping_add(group as u32);
    }
    [a, b]
}

/// Pairs of random words, from the stream that the seeds choose.
fn pairs(seeds: &RandomOptions) -> impl Iterator<Item = [u32; 2]> + use<> {
    // LiteRT keeps 32 bits of each seed.
    let [key, stream] = [seeds.seed, seeds.seed2].map(|seed| seed as i32 as u64);
    let stream = u128::from(stream) << 64;
    let blocks = (0..).map(move |block| philox(key, stream | block));
    blocks.flat_map(|[a, b, c, d]| [[a, b], [c, d]])
}

/// A number from 0 up to 1.
fn unit(word: u32) -> f32 {
    f32::from_bits(1_f32.to_bits() | word & 0x7f_ffff) - 1.0
}

/// The Box-Muller transform.
fn normal([radius, angle]: [u32; 2]) -> [f32; 2] {
    let radius = (-2.0 * libm::logf(unit(radius).max(1e-7))).sqrt();
    let (sine, cosine) = libm::sincosf(TAU * unit(angle));
    [radius * sine, radius * cosine]
}

fn floats(site: &Site, draw: fn([u32; 2]) -> [f32; 2]) -> Result<Kernel> {
    let seeds: RandomOptions = site.options();
    single(move |inputs, pool| {
        let mut output = pool.tensor(TensorType::FLOAT32, &lengths(inputs.get(0)?)?)?;
        let drawn = pairs(&seeds).flat_map(draw);
        output.cast_mut().iter_mut().zip(drawn).for_each(|(x, drawn)| *x = drawn);
        Ok(output)
    })
}

fn multinomial(site: &Site) -> Result<Kernel> {
    let seeds = site.options::<RandomOptions>();
    let dtype = site.output(0)?.dtype;
    single(move |inputs, pool| {
        let logits = inputs.get(0)?;
        let count = length(scalar(inputs.get(1)?)?)?;
        let &[rows, classes @ (1..)] = logits.shape() else {
            return Err(invalid!("its logits are {logits:?}, not rows of classes"));
        };
        let totals: Vec<_> = logits.values()?.chunks(classes).flat_map(running_totals).collect();
        let totals = totals.chunks(classes).flat_map(|row| std::iter::repeat_n(row, count));
        let draws = totals.zip(pairs(&seeds)).map(|(totals, [high, low])| {
            let mantissa = u64::from(high & 0xf_ffff) << 32 | u64::from(low);
            let point = (f64::from_bits(1_f64.to_bits() | mantissa) - 1.0) * totals[classes - 1];
            totals.partition_point(|&total| total <= point) as i64
        });
        integer_tensor(dtype, &[rows, count], draws, pool)
    })
}

/// The sums of the first so many odds. A logit that is not finite has none.
fn running_totals(logits: &[f32]) -> Vec<f64> {
    let most = logits.iter().copied().filter(|x| x.is_finite()).fold(f32::MIN, f32::max);
    let add = |total: &mut f64, &x: &f32| {
        *total += if x.is_finite() { libm::exp(f64::from(x) - f64::from(most)) } else { 0.0 };
        Some(*total)
    };
    logits.iter().scan(0.0, add).collect()
}

/// The state is a key, a counter that comes back advanced, and perhaps that counter's upper half.
fn bits(site: &Site) -> Result<Kernel> {
    let is_threefry = matches!(
        site.node.options_2.as_deref(),
        Some(BuiltinOptions2::StablehloRngBitGeneratorOptions(options))
            if options.algorithm == RngAlgorithm::THREEFRY
    );
    let result = site.output(1)?.clone();
    ensure!(matches!(result.dtype.bits(), Some(32 | 64)), "it cannot draw {}", result.dtype);
    kernel(move |inputs, pool| {
        let mut state = inputs.take(0, pool)?;
        let mut output = pool.tensor(result.dtype, &result.shape)?;
        let &[key, mut counter, ref rest @ ..] = state.values::<u64>()? else {
            return Err(invalid!("its state is {state:?}, not a key and a counter"));
        };
        let upper = u128::from(*rest.first().unwrap_or(&key)) << 64;
        for words in output.cast_mut::<u32>().chunks_mut(if is_threefry { 2 } else { 4 }) {
            match is_threefry {
                true => words.copy_from_slice(&threefry(key, counter)[..words.len()]),
                false => {
                    words.copy_from_slice(&philox(key, upper | u128::from(counter))[..words.len()])
                }
            }
            counter = counter.wrapping_add(1);
        }
        state.cast_mut()[1] = counter;
        Ok(smallvec![state, output])
    })
}
