//! Cells that compute in integers, bit for bit as the runtimes do.
//!
//! Data are int8 or int16 codes less their zero point, held as `i16`.

use super::{Cell, CodeMatrix, Gates, Step, q15, remember};
use crate::model::numeric::Codes;
use crate::model::numeric::fixed_point::{Multiplier, rounding_shift};
use crate::runtime::kernels::fixed_math::inverse_sqrt;
use crate::runtime::kernels::simd::vectorized;
use crate::runtime::kernels::tables::Sigmoid;

/// The fraction bits of what goes into a gate's activation.
pub const GATE_FRACTION: u32 = 12;

/// The scale of numbers that have `fraction` fraction bits.
pub fn step_of(fraction: u32) -> f32 {
    ((1 << fraction) as f32).recip()
}

#[inline(always)]
fn saturate(x: i32) -> i16 {
    Codes::INT16.clamp(x) as i16
}

/// A product with a matrix, plus a bias, in the scale of its result.
pub struct Dense {
    pub weights: CodeMatrix,
    pub bias: Vec<i64>,
    pub multiplier: Multiplier,
    /// Whether sums have 64 bits, as they do for int16 data.
    pub wide: bool,
}

impl Dense {
    /// Replaces each output by `combine` of it and its row's result.
    #[inline(always)]
    fn apply(&self, vector: &[i16], outputs: &mut [i16], combine: impl Fn(i32, i32) -> i32) {
        let outputs = outputs.iter_mut().zip(&self.bias);
        self.weights.products(vector, outputs, |(output, bias), product| {
            let sum = product.wrapping_add(*bias);
            let result = match self.wide {
                true => self.multiplier.apply_wide(sum),
                false => self.multiplier.apply(sum as i32),
            };
            *output = saturate(combine((*output).into(), result));
        });
    }
}

pub struct Peephole {
    pub weights: Vec<i16>,
    pub multiplier: Multiplier,
}

/// A layer norm. Normalized values have 10 fraction bits.
pub struct Norm {
    pub gains: Vec<i16>,
    pub bias: Vec<i64>,
    pub multiplier: Multiplier,
    /// Stands in for a variance that rounds to zero.
    pub least_variance: i32,
}

impl Norm {
    fn apply(&self, values: &mut [i16]) {
        let count = values.len() as i64;
        let wide = values.iter().map(|&x| i64::from(x));
        let mean = wide.clone().sum::<i64>() * 1024 / count;
        let mean_square = wide.map(|x| x * x).sum::<i64>() * ((1 << 20) / count);
        let variance = ((mean_square - mean * mean) / (1 << 20)) as i32;
        let variance = if variance < 1 { self.least_variance } else { variance };
        let inverse = inverse_sqrt(variance as u64, 0);
        for ((x, &gain), &bias) in values.iter_mut().zip(&self.gains).zip(&self.bias) {
            let normal = inverse.apply(1024 * i32::from(*x) - mean as i32);
            let scaled = normal.wrapping_mul(gain.into()).wrapping_add(bias as i32);
            *x = saturate(self.multiplier.apply(rounding_shift(scaled, 10)));
        }
    }
}

pub struct Gate {
    pub input: Dense,
    pub feedback: Dense,
    pub peephole: Option<Peephole>,
    pub norm: Option<Norm>,
}

pub struct Lstm {
    pub gates: Gates<Gate>,
    /// From 9 to 15.
    pub memory_fraction: u32,
    pub memory_codes: Codes,
    /// From the product of the output gate and the activated memory.
    pub hidden: Rescaling,
    pub projection: Option<(Dense, Codes)>,
    /// TFLite Micro has tables for activations, and rounds and saturates in other places.
    pub micro: bool,
}

pub struct Rescaling {
    pub multiplier: Multiplier,
    pub codes: Codes,
}

impl Rescaling {
    #[inline(always)]
    fn apply(&self, x: i32) -> i16 {
        self.codes.clamp(self.multiplier.apply(x)) as i16
    }
}

impl Lstm {
    /// What goes into the activation of `gate`.
    fn excite(&self, gate: &Gate, step: &Step<i16>, values: &mut [i16]) {
        let most = if self.micro { Codes::INT16 } else { Codes::signed(31) };
        vectorized(
            #[inline(always)]
            || {
                gate.input.apply(step.input, values, |_, result| result);
                gate.feedback.apply(step.hidden, values, |sum, result| sum + most.clamp(result));
            },
        );
        if let Some(Peephole { weights, multiplier }) = &gate.peephole {
            for ((x, &weight), &memory) in values.iter_mut().zip(weights).zip(&*step.memory) {
                let term = multiplier.apply(i32::from(weight) * i32::from(memory));
                *x = saturate(term.saturating_add((*x).into()));
            }
        }
        if let Some(norm) = &gate.norm {
            norm.apply(values);
        }
    }

    fn open(&self, gate: &Gate, step: &Step<i16>, values: &mut [i16]) {
        self.excite(gate, step, values);
        let table = Sigmoid::new(step_of(GATE_FRACTION));
        match self.micro {
            true => map(values, |x| table.logistic(x)),
            false => map(values, q15::logistic),
        }
    }

    fn tanh(&self, values: &mut [i16], fraction: u32) {
        let table = Sigmoid::new(step_of(fraction));
        match self.micro {
            true => map(values, |x| table.tanh(x)),
            false => map(values, |x| q15::tanh(x, fraction)),
        }
    }

    /// `a * b / 2^bits`, for at least 15 bits.
    #[inline(always)]
    fn product(&self, a: i16, b: i16, bits: u32) -> i16 {
        let product = i32::from(a) * i32::from(b);
        match self.micro {
            true => saturate(rounding_shift((product + 1) >> 1, bits - 1)),
            false => rounding_shift(product, bits) as i16,
        }
    }
}

#[inline(always)]
fn map(values: &mut [i16], function: impl Fn(i32) -> i32) {
    vectorized(
        #[inline(always)]
        || values.iter_mut().for_each(|x| *x = function((*x).into()) as i16),
    );
}

impl Cell<i16> for Lstm {
    fn step(&self, step: Step<i16>) {
        let mut scratch = std::mem::take(step.scratch);
        scratch.resize(3 * step.memory.len(), 0);
        let (gate, rest) = scratch.split_at_mut(step.memory.len());
        let (admitted, values) = rest.split_at_mut(step.memory.len());

        self.open(&self.gates.forget, &step, gate);
        match &self.gates.input {
            Some(input) => self.open(input, &step, admitted),
            None => admitted.iter_mut().zip(&*gate).for_each(|(x, kept)| *x = i16::MAX - kept),
        }
        self.excite(&self.gates.candidate, &step, values);
        self.tanh(values, GATE_FRACTION);
        for (i, memory) in step.memory.iter_mut().enumerate() {
            let kept = self.product(gate[i], *memory, 15);
            let added = self.product(admitted[i], values[i], 30 - self.memory_fraction);
            *memory = self.memory_codes.clamp(i32::from(kept) + i32::from(added)) as i16;
        }

        // The output gate's peephole sees the new memory.
        self.open(&self.gates.output, &step, gate);
        values.copy_from_slice(step.memory);
        self.tanh(values, self.memory_fraction);
        for (x, &shown) in values.iter_mut().zip(&*gate) {
            *x = self.hidden.apply(i32::from(*x) * i32::from(shown));
        }
        match &self.projection {
            Some((dense, codes)) => dense.apply(values, step.hidden, |_, x| codes.clamp(x)),
            None => step.hidden.copy_from_slice(values),
        }
        *step.scratch = scratch;
    }
}

/// Filters that each remember the last `depth` values of one feature. An output sums `rank` of them.
pub struct Svdf {
    pub features: Dense,
    pub memory_codes: Codes,
    pub time: Vec<i16>,
    pub depth: usize,
    pub rank: usize,
    pub bias: Vec<i64>,
    pub output: Rescaling,
}

impl Cell<i16> for Svdf {
    fn step(&self, step: Step<i16>) {
        step.scratch.resize(self.time.len() / self.depth, 0);
        self.features.apply(step.input, step.scratch, |_, x| self.memory_codes.clamp(x));
        remember(step.memory, self.depth, step.scratch.iter().copied());
        let span = self.rank * self.depth;
        let units = self.time.chunks(span).zip(step.memory.chunks(span)).zip(&self.bias);
        for (output, ((weights, memory), &bias)) in step.hidden.iter_mut().zip(units) {
            let terms = weights.iter().zip(memory).map(|(&w, &x)| i32::from(w) * i32::from(x));
            *output = self.output.apply(terms.fold(bias as i32, i32::wrapping_add));
        }
    }
}
