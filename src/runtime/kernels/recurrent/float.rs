//! Cells that compute in floats. Hybrid cells are the same, with matrices that round their input.

use super::{Cell, Gates, Matrix, Step, remember};
use crate::model::numeric::Range;
use crate::runtime::kernels::elementary::{logistic, tanh};
use crate::runtime::kernels::simd::vectorized;

#[derive(Clone, Copy)]
pub enum Activation {
    Clamp(Range),
    Logistic,
    Tanh,
}

impl Activation {
    fn apply(self, values: &mut [f32]) {
        vectorized(
            #[inline(always)]
            || match self {
                Self::Clamp(bounds) => values.iter_mut().for_each(|x| *x = bounds.clamp(*x)),
                Self::Logistic => values.iter_mut().for_each(|x| *x = logistic(*x)),
                Self::Tanh => values.iter_mut().for_each(|x| *x = tanh(*x)),
            },
        );
    }
}

pub enum Feedback {
    Full(Matrix),
    Diagonal(Vec<f32>),
}

/// One gate of an LSTM, or all of a plain recurrent cell.
pub struct Gate {
    pub input: Matrix,
    pub extra: Option<Matrix>,
    pub feedback: Feedback,
    pub peephole: Option<Vec<f32>>,
    /// The gains of a layer norm, which comes before the bias.
    pub norm: Option<Vec<f32>>,
    pub bias: Vec<f32>,
    pub activation: Activation,
}

impl Gate {
    fn evaluate(&self, step: &Step<f32>, values: &mut [f32]) {
        values.fill(0.0);
        self.input.accumulate(step.input, values);
        if let Some(weights) = &self.extra {
            weights.accumulate(step.extra, values);
        }
        match &self.feedback {
            Feedback::Full(weights) => weights.accumulate(step.hidden, values),
            Feedback::Diagonal(weights) => add_products(values, weights, step.hidden),
        }
        if let Some(weights) = &self.peephole {
            add_products(values, weights, step.memory);
        }
        if let Some(gains) = &self.norm {
            let count = values.len() as f32;
            let mean = values.iter().sum::<f32>() / count;
            let variance = values.iter().map(|x| (x - mean) * (x - mean)).sum::<f32>() / count;
            let spread = (variance + 1e-8).sqrt();
            values.iter_mut().zip(gains).for_each(|(x, gain)| *x = (*x - mean) / spread * gain);
        }
        values.iter_mut().zip(&self.bias).for_each(|(x, bias)| *x += bias);
        self.activation.apply(values);
    }
}

fn add_products(sums: &mut [f32], a: &[f32], b: &[f32]) {
    sums.iter_mut().zip(a).zip(b).for_each(|((sum, a), b)| *sum += a * b);
}

impl Cell<f32> for Gate {
    fn step(&self, step: Step<f32>) {
        let mut values = std::mem::take(step.scratch);
        values.resize(step.hidden.len(), 0.0);
        self.evaluate(&step, &mut values);
        step.hidden.copy_from_slice(&values);
        *step.scratch = values;
    }
}

pub struct Lstm {
    pub gates: Gates<Gate>,
    pub memory_bounds: Range,
    pub projection: Option<Projection>,
}

pub struct Projection {
    pub weights: Matrix,
    pub bias: Vec<f32>,
    pub bounds: Range,
}

impl Cell<f32> for Lstm {
    fn step(&self, step: Step<f32>) {
        let mut scratch = std::mem::take(step.scratch);
        scratch.resize(3 * step.memory.len(), 0.0);
        let (gate, rest) = scratch.split_at_mut(step.memory.len());
        let (admitted, values) = rest.split_at_mut(step.memory.len());

        self.gates.forget.evaluate(&step, gate);
        match &self.gates.input {
            Some(input) => input.evaluate(&step, admitted),
            None => admitted.iter_mut().zip(&*gate).for_each(|(x, kept)| *x = 1.0 - kept),
        }
        self.gates.candidate.evaluate(&step, values);
        step.memory.iter_mut().zip(&*gate).for_each(|(x, kept)| *x *= kept);
        add_products(step.memory, admitted, values);
        step.memory.iter_mut().for_each(|x| *x = self.memory_bounds.clamp(*x));

        // The output gate's peephole sees the new memory.
        self.gates.output.evaluate(&step, gate);
        values.copy_from_slice(step.memory);
        self.gates.candidate.activation.apply(values);
        values.iter_mut().zip(&*gate).for_each(|(x, shown)| *x *= shown);
        match &self.projection {
            Some(Projection { weights, bias, bounds }) => {
                step.hidden.copy_from_slice(bias);
                weights.accumulate(values, step.hidden);
                Activation::Clamp(*bounds).apply(step.hidden);
            }
            None => step.hidden.copy_from_slice(values),
        }
        *step.scratch = scratch;
    }
}

/// Filters that each remember the last `depth` values of one feature. An output sums `rank` of them.
pub struct Svdf {
    pub features: Matrix,
    pub time: Vec<f32>,
    pub depth: usize,
    pub rank: usize,
    pub bias: Vec<f32>,
    pub activation: Activation,
}

impl Cell<f32> for Svdf {
    fn step(&self, step: Step<f32>) {
        step.scratch.clear();
        step.scratch.resize(self.time.len() / self.depth, 0.0);
        self.features.accumulate(step.input, step.scratch);
        remember(step.memory, self.depth, step.scratch.iter().copied());
        let span = self.rank * self.depth;
        let units = self.time.chunks(span).zip(step.memory.chunks(span)).zip(&self.bias);
        for (output, ((weights, memory), bias)) in step.hidden.iter_mut().zip(units) {
            *output = bias + weights.iter().zip(memory).map(|(w, x)| w * x).sum::<f32>();
        }
        self.activation.apply(step.hidden);
    }
}
