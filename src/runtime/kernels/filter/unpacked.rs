//! Large dense layers in float, which read their weights where they lie.
//!
//! The operands swap roles: each output's weights are a row, and the inputs are packed on every
//! call. That costs two small transposes, and saves a private copy of the model. Too few inputs to
//! fill a vector take plain dot products.

use fearless_simd::Level;
use fearless_simd::prelude::*;
use ndarray::ArrayView2;

use super::Ends;
use crate::model::numeric::Range;
use crate::model::schema::TensorType;
use crate::model::tensor::{Pool, Tensor};
use crate::runtime::kernels::gemm::{
    Float, MOST_LANES, Packed, Rows, Start, TILE_ROWS, Target, transpose,
};
use crate::runtime::kernels::simd::{dispatch, prefetch, vectorized};
use crate::support::error::{Result, invalid};

/// The outputs, and the rows of input, to take at a time.
const OUTPUTS: usize = 2 * TILE_ROWS;
const ROWS: usize = 256;

pub struct UnpackedFilter {
    pub level: Level,
    /// `[outputs, inputs]` in float32.
    pub weights: Tensor,
    pub ends: Ends<Float>,
}

impl UnpackedFilter {
    /// The number of weights from which packing them is not worth the memory.
    pub const LEAST_WEIGHTS: usize = 1 << 18;
    /// The rows of input up to which dot products are the faster way.
    pub const FEW_ROWS: usize = 6;

    pub fn run(&self, values: &[f32], out: &mut [f32], pool: &mut Pool) -> Result<()> {
        if out.len() > Self::FEW_ROWS * self.ends.bias.len() {
            return self.multiply(values, out, pool);
        }
        dispatch!(self.level, simd => self.dot_products(simd, values, out));
        Ok(())
    }

    #[inline(always)]
    fn dot_products<S: Simd>(&self, simd: S, values: &[f32], out: &mut [f32]) {
        /// The outputs whose weights stream in side by side.
        const STREAMS: usize = 8;
        let Ends { ref bias, bounds: [min, max] } = self.ends;
        let outputs = bias.len();
        let inputs = self.weights.len() / bias.len();
        let lanes = S::f32s::LEN;
        let whole = inputs - inputs % lanes;
        let weights = self.weights.cast::<f32>();
        for first in (0..outputs).step_by(STREAMS) {
            let channels: [_; STREAMS] = std::array::from_fn(|i| (first + i).min(outputs - 1));
            let streams = channels.map(|channel| &weights[channel * inputs..][..inputs]);
            for (row, out) in values.chunks_exact(inputs).zip(out.chunks_mut(outputs)) {
                let mut sums = [S::f32s::splat(simd, 0.0); STREAMS];
                for at in (0..whole).step_by(lanes) {
                    let x = S::f32s::from_slice(simd, &row[at..at + lanes]);
                    for (sum, stream) in sums.iter_mut().zip(streams) {
                        prefetch(stream.as_ptr().wrapping_add(STREAMS * inputs + at));
                        *sum = x.mul_add(S::f32s::from_slice(simd, &stream[at..at + lanes]), *sum);
                    }
                }
                for ((sum, stream), channel) in sums.into_iter().zip(streams).zip(channels) {
                    let rest = row[whole..].iter().zip(&stream[whole..]).map(|(x, w)| x * w);
                    let sum = sum.reduce_sum() + rest.sum::<f32>() + bias[channel];
                    out[channel] = Range { min, max }.clamp(sum);
                }
            }
        }
    }

    fn multiply(&self, values: &[f32], out: &mut [f32], pool: &mut Pool) -> Result<()> {
        let Ends { ref bias, bounds: [min, max] } = self.ends;
        let outputs = bias.len();
        let inputs = self.weights.len() / bias.len();
        let starts: [usize; OUTPUTS] = std::array::from_fn(|output| output * inputs);
        let mut scratch = pool.tensor(TensorType::FLOAT32, &[OUTPUTS, ROWS])?;
        let sums = scratch.cast_mut();
        for (values, out) in values.chunks(ROWS * inputs).zip(out.chunks_mut(ROWS * outputs)) {
            let count = values.len() / inputs;
            let values =
                ArrayView2::from_shape((count, inputs), values).map_err(|e| invalid!("{e}"))?;
            let packed = Packed::<Float>::new(self.level, values.t(), pool)?;
            let stride = count.next_multiple_of(MOST_LANES);
            for (first, bias) in (0..).step_by(OUTPUTS).zip(bias.chunks(OUTPUTS)) {
                let data = &self.weights.cast()[first * inputs..];
                let rows = Rows::contiguous(data, &starts[..bias.len()], inputs);
                let next = &data[bias.len() * inputs..data.len().min(2 * OUTPUTS * inputs)];
                packed.multiply_fetching(&rows, Target::new(sums, stride, Start::Zero), next);
                vectorized(
                    #[inline(always)]
                    || {
                        for (sums, &bias) in sums.chunks_mut(stride).zip(bias) {
                            sums.iter_mut()
                                .for_each(|sum| *sum = Range { min, max }.clamp(*sum + bias));
                        }
                    },
                );
                transpose(
                    self.level,
                    [bias.len(), count],
                    (sums, stride),
                    (&mut out[first..], outputs),
                );
            }
            packed.recycle(pool);
        }
        pool.recycle(scratch);
        Ok(())
    }
}
