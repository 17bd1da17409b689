//! Dense layers between floats, whose integer weights have a scale for each block of a row.

use fearless_simd::Level;
use ndarray::{ArrayView2, Axis};

use super::dynamic::quantize;
use crate::error::Result;
use crate::kernels::gemm::{Arithmetic, Bytes, Packed, Rows, Start, TILE_ROWS, Target};
use crate::kernels::simd::vectorized;
use crate::numeric::Range;
use crate::schema::TensorType;
use crate::tensor::Pool;

/// The output channels, and the rows, whose sums stay in the nearest cache from block to block.
const WIDTH: usize = 64;
const HEIGHT: usize = 2 * TILE_ROWS;

pub struct BlockwiseFilter {
    strips: Vec<Strip>,
    inputs: usize,
    /// The words in a block.
    steps: usize,
    bias: Vec<f32>,
    bounds: Range,
    asymmetric: bool,
}

/// Up to [`WIDTH`] output channels.
struct Strip {
    codes: Packed<Bytes>,
    /// For each block.
    scales: Vec<[f32; WIDTH]>,
    /// The sum of each channel's real weights.
    totals: [f32; WIDTH],
}

impl BlockwiseFilter {
    /// Whether blocks of this size can be summed on their own.
    pub fn takes(block_size: usize) -> bool {
        block_size > 0 && block_size.is_multiple_of(Bytes::STEP)
    }

    /// `codes` are `[inputs, outputs]` and `scales` are `[blocks, outputs]`.
    pub fn new(
        level: Level,
        (codes, scales): (ArrayView2<i8>, ArrayView2<f32>),
        bias: Vec<f32>,
        bounds: Range,
        asymmetric: bool,
    ) -> Result<Self> {
        let (inputs, steps) = (codes.nrows(), codes.nrows() / scales.nrows() / Bytes::STEP);
        let ones = vec![1; inputs];
        let strip = |(codes, given): (ArrayView2<i8>, ArrayView2<f32>)| {
            let mut scales = vec![[0.0; WIDTH]; given.nrows()];
            given.indexed_iter().for_each(|((block, lane), &scale)| scales[block][lane] = scale);
            let codes = Packed::new(level, codes, &mut Pool::default())?;
            let (mut strip, mut totals) =
                (Strip { codes, scales, totals: [0.0; WIDTH] }, [[0.0; WIDTH]]);
            strip.multiply(&ones, &[0], steps, &mut [[0; WIDTH]], &mut totals);
            strip.totals = totals[0];
            Ok(strip)
        };
        let strips =
            codes.axis_chunks_iter(Axis(1), WIDTH).zip(scales.axis_chunks_iter(Axis(1), WIDTH));
        let strips = strips.map(strip).collect::<Result<_>>()?;
        Ok(Self { strips, inputs, steps, bias, bounds, asymmetric })
    }

    pub fn run(&self, values: &[f32], out: &mut [f32], pool: &mut Pool) -> Result<()> {
        let mut codes = pool.tensor(TensorType::UINT8, &[values.len()])?;
        let rows = quantize(values, self.inputs, self.asymmetric, codes.cast_mut());
        let starts = Vec::from_iter((0..rows.len()).map(|row| row * self.inputs));
        let mut scratch = pool.tensor(TensorType::INT32, &[2, HEIGHT, WIDTH])?;
        let (sums, totals) = scratch.cast_mut::<[i32; WIDTH]>().split_at_mut(HEIGHT);
        let (outputs, bounds) = (self.bias.len(), self.bounds);
        for (index, (strip, bias)) in self.strips.iter().zip(self.bias.chunks(WIDTH)).enumerate() {
            let bands = starts.chunks(HEIGHT).zip(rows.chunks(HEIGHT));
            for ((starts, rows), out) in bands.zip(out.chunks_mut(HEIGHT * outputs)) {
                let totals = bytemuck::cast_slice_mut(&mut totals[..rows.len()]);
                strip.multiply(codes.cast(), starts, self.steps, sums, totals);
                let lines = out.chunks_mut(outputs).zip(&*totals).zip(rows);
                vectorized(
                    #[inline(always)]
                    || {
                        for ((out, totals), &(scale, zero)) in lines {
                            let channels = totals.iter().zip(&strip.totals).zip(bias);
                            for (out, ((sum, all), bias)) in
                                out[index * WIDTH..].iter_mut().zip(channels)
                            {
                                *out = bounds.clamp((sum - f32::from(zero) * all) * scale + bias);
                            }
                        }
                    },
                );
            }
        }
        pool.recycle(scratch);
        pool.recycle(codes);
        Ok(())
    }
}

impl Strip {
    /// Sets `totals` to the rows at `starts` times the real weights. `sums` is scratch.
    fn multiply(
        &self,
        data: &[u8],
        starts: &[usize],
        steps: usize,
        sums: &mut [[i32; WIDTH]],
        totals: &mut [[f32; WIDTH]],
    ) {
        totals.fill([0.0; WIDTH]);
        for (block, scales) in self.scales.iter().enumerate() {
            let rows = Rows { data, starts, segments: &[block * steps * Bytes::STEP], steps };
            let target = Target::new(sums.as_flattened_mut(), WIDTH, Start::Zero);
            self.codes.multiply_from(block * steps, &rows, target);
            vectorized(
                #[inline(always)]
                || add_scaled(totals, sums, scales),
            );
        }
    }
}

#[inline(always)]
fn add_scaled(totals: &mut [[f32; WIDTH]], sums: &[[i32; WIDTH]], scales: &[f32; WIDTH]) {
    for (totals, sums) in totals.iter_mut().zip(sums) {
        for ((total, &sum), scale) in totals.iter_mut().zip(sums).zip(scales) {
            *total += sum as f32 * scale;
        }
    }
}
