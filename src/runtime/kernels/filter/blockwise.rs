//! Dense layers between floats, whose integer weights have a scale for each block of a row.
//!
//! Output channels go in strips of a few vectors. A tile sums one block in integer registers, and
//! adds that, scaled, to as many float registers.

use fearless_simd::prelude::*;
use fearless_simd::{Level, SimdCvtFloat};
use ndarray::{ArrayView2, Axis};

use super::dynamic::quantize;
use crate::model::numeric::Range;
use crate::model::schema::TensorType;
use crate::model::tensor::{Pool, Tensor};
use crate::runtime::kernels::gemm::{
    Arithmetic, Bytes, MOST_LANES, has_many_registers, lanes, load, pack_vector,
};
use crate::runtime::kernels::simd::dispatch;
use crate::support::error::Result;

/// The vectors of a strip.
const VECTORS: usize = 2;
/// Room for the output channels of a strip.
type Line = [f32; VECTORS * MOST_LANES];

pub struct BlockwiseFilter {
    level: Level,
    /// `[strips, blocks, steps, width]` words of weights.
    words: Tensor,
    /// `[strips, blocks, width]`.
    scales: Tensor,
    /// The sum of each channel's real weights.
    totals: Vec<f32>,
    bias: Vec<f32>,
    bounds: Range,
    asymmetric: bool,
}

impl BlockwiseFilter {
    /// Whether blocks of this size can be summed on their own.
    pub fn takes(block_size: usize) -> bool {
        block_size > 0 && block_size.is_multiple_of(Bytes::STEP)
    }

    /// `codes` are `[inputs, outputs]`, of up to 4 bits, and `scales` are `[blocks, outputs]`.
    pub fn new(
        level: Level,
        (codes, given): (ArrayView2<i8>, ArrayView2<f32>),
        bias: Vec<f32>,
        bounds: Range,
        asymmetric: bool,
    ) -> Result<Self> {
        let (inputs, outputs) = codes.dim();
        let blocks = given.nrows();
        let lanes = lanes(level);
        let width = VECTORS * lanes;
        let steps = inputs / Bytes::STEP;
        let pool = &mut Pool::default();
        let strips = outputs.div_ceil(width);
        let mut words = pool.zeros(TensorType::INT32, &[strips, blocks, steps / blocks, width])?;
        for (vector, codes) in codes.axis_chunks_iter(Axis(1), lanes).enumerate() {
            let first = vector / VECTORS * steps * width + vector % VECTORS * lanes;
            let words = &mut words.cast_mut()[first..];
            dispatch!(level, simd => pack_vector::<Bytes, _>(simd, codes, words, width));
        }
        let mut scales = pool.zeros(TensorType::FLOAT32, &[strips, blocks, width])?;
        for (channel, given) in given.columns().into_iter().enumerate() {
            let first = channel / width * blocks * width + channel % width;
            let places = scales.cast_mut::<f32>()[first..].iter_mut().step_by(width);
            places.zip(given).for_each(|(to, &scale)| *to = scale);
        }

        let mut filter =
            Self { level, words, scales, totals: Vec::new(), bias, bounds, asymmetric };
        let ones = vec![1; inputs];
        let mut total = [Line::default()];
        for strip in 0..strips {
            filter.multiply(strip, &ones, &mut total);
            filter.totals.extend(&total[0][..width]);
        }
        Ok(filter)
    }

    pub fn run(&self, values: &[f32], out: &mut [f32], pool: &mut Pool) -> Result<()> {
        /// The rows whose sums stay in the nearest cache until they are scaled.
        const HEIGHT: usize = 48;
        let outputs = self.bias.len();
        let width = self.words.shape()[3];
        let inputs = values.len() / (out.len() / outputs);
        let mut codes = pool.tensor(TensorType::UINT8, &[values.len()])?;
        let rows = quantize(values, inputs, self.asymmetric, codes.cast_mut());
        let mut sums = [Line::default(); HEIGHT];
        let strips = self.bias.chunks(width).zip(self.totals.chunks(width));
        for (strip, (bias, totals)) in strips.enumerate() {
            let bands = codes.cast().chunks(HEIGHT * inputs).zip(rows.chunks(HEIGHT));
            for ((codes, rows), out) in bands.zip(out.chunks_mut(HEIGHT * outputs)) {
                self.multiply(strip, codes, &mut sums[..rows.len()]);
                dispatch!(self.level, _ => {
                    let bounds = self.bounds;
                    for ((out, sums), &(scale, zero)) in out.chunks_mut(outputs).zip(&sums).zip(rows) {
                        let channels = sums.iter().zip(totals).zip(bias);
                        for (out, ((sum, all), bias)) in out[strip * width..].iter_mut().zip(channels) {
                            *out = bounds.clamp((sum - f32::from(zero) * all) * scale + bias);
                        }
                    }
                });
            }
        }
        pool.recycle(codes);
        Ok(())
    }

    /// Sets each of `sums` to a row of `codes` times the real weights of a strip.
    fn multiply(&self, strip: usize, codes: &[u8], sums: &mut [Line]) {
        let tall = dispatch!(self.level, simd => match has_many_registers(simd) {
            true => self.tiles::<_, 6>(simd, strip, codes, sums, 0),
            false => self.tiles::<_, 4>(simd, strip, codes, sums, 0),
        });
        dispatch!(self.level, simd => self.tiles::<_, 1>(simd, strip, codes, sums, tall));
    }

    /// Fills `sums` from `row` on with whole tiles of `R` rows, and returns where they end.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    fn tiles<S: Simd, const R: usize>(
        &self,
        simd: S,
        strip: usize,
        codes: &[u8],
        sums: &mut [Line],
        mut row: usize,
    ) -> usize {
        let (lanes, &[strips, blocks, steps, width]) = (S::i32s::LEN, self.words.shape()) else {
            unreachable!("the weights have four axes")
        };
        let inputs = blocks * steps * Bytes::STEP;
        assert!(strip < strips && width == VECTORS * lanes && sums.len() * inputs <= codes.len());
        let words = &self.words.cast::<i32>()[strip * blocks * steps * width..];
        let scales = &self.scales.cast::<f32>()[strip * blocks * width..][..blocks * width];
        while row + R <= sums.len() {
            let mut totals = [[S::f32s::splat(simd, 0.0); VECTORS]; R];
            let mut words = words.as_ptr();
            let mut codes = codes[row * inputs..].as_ptr();
            for scales in scales.chunks_exact(VECTORS * lanes) {
                let mut block = [[S::i32s::splat(simd, 0); VECTORS]; R];
                for _ in 0..steps {
                    // SAFETY: by the assertion, the strip and each row of the tile have a word for
                    // every step of every block.
                    unsafe {
                        for r in 0..R {
                            let word = codes.add(r * inputs).cast::<i32>().read_unaligned();
                            for v in 0..VECTORS {
                                let x = S::i32s::splat(simd, word);
                                let w = words.add(v * lanes);
                                block[r][v] = Bytes::narrow_dot::<S>(block[r][v], x, load(simd, w));
                            }
                        }
                        words = words.add(VECTORS * lanes);
                        codes = codes.add(Bytes::STEP);
                    }
                }
                for v in 0..VECTORS {
                    let scale = S::f32s::from_slice(simd, &scales[v * lanes..][..lanes]);
                    for r in 0..R {
                        totals[r][v] =
                            S::f32s::float_from(block[r][v]).mul_add(scale, totals[r][v]);
                    }
                }
            }
            for r in 0..R {
                for v in 0..VECTORS {
                    totals[r][v].store_slice(&mut sums[row + r][v * lanes..][..lanes]);
                }
            }
            row += R;
        }
        row
    }
}
