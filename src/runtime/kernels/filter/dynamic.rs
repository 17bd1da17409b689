//! Filters with integer weights between floats, which quantize their input on each call.

use fearless_simd::Level;
use ndarray::ArrayView2;

use super::{Ends, Filter, Geometry, Sink, periodic};
use crate::model::numeric::Range;
use crate::model::schema::TensorType;
use crate::model::tensor::Pool;
use crate::runtime::kernels::gemm::{Bytes, MOST_LANES};
use crate::runtime::kernels::simd::vectorized;
use crate::support::error::Result;

/// How the input's scales are chosen.
#[derive(Clone, Copy, Debug)]
pub struct InputScales {
    /// One for each row of a dense layer, as opposed to one for each image.
    pub per_row: bool,
    pub asymmetric: bool,
}

pub struct DynamicFilter {
    filter: Filter<Bytes>,
    input: InputScales,
    /// This and `bias` are repeated by [`periodic`].
    scales: Vec<f32>,
    bias: Vec<f32>,
    bounds: Range,
}

impl DynamicFilter {
    /// `scales` has one entry, or one for each output channel.
    pub fn new(
        level: Level,
        geometry: &Geometry,
        (weights, scales): (ArrayView2<i8>, &[f32]),
        bias: &[f32],
        bounds: Range,
        input: InputScales,
    ) -> Result<Self> {
        let channels = geometry.outputs;
        Ok(Self {
            filter: Filter::new(level, geometry, weights, Ends::none(channels))?,
            scales: periodic(scales.iter().copied(), channels),
            bias: periodic(bias.iter().copied(), channels),
            input,
            bounds,
        })
    }

    pub fn run(
        &self,
        geometry: &Geometry,
        images: &[f32],
        out: &mut [f32],
        pool: &mut Pool,
    ) -> Result<()> {
        // A word to spare saves the filter a copy.
        let mut codes = pool.tensor(TensorType::UINT8, &[images.len() + 4])?;
        match &self.filter {
            Filter::Conv(conv) if self.input.per_row => {
                let width = geometry.outputs;
                let rows =
                    quantize(images, geometry.inputs, self.input.asymmetric, codes.cast_mut());
                let finish = &mut |at: usize, sums: &[i32]| {
                    let pairs = out[at..].chunks_mut(width).zip(sums.chunks(width));
                    vectorized(
                        #[inline(always)]
                        || {
                            for ((out, sums), &(scale, zero)) in pairs.zip(&rows[at / width..]) {
                                let sums = sums.iter().zip(conv.totals()).map(|(&sum, total)| {
                                    sum.wrapping_sub(total.wrapping_mul(zero.into()))
                                });
                                self.rescale(sums, scale, out);
                            }
                        },
                    );
                };
                self.filter.run(geometry, codes.cast(), 0, Sink::Finish(finish), pool)?;
            }
            filter => {
                let one = Geometry { batch: 1, ..*geometry };
                let len = geometry.input_len();
                for (index, out) in out.chunks_mut(geometry.output_len()).enumerate() {
                    let image = &images[index * len..][..len];
                    let (scale, zero) = vectorized(
                        #[inline(always)]
                        || quantize_run(image, self.input.asymmetric, codes.cast_mut()),
                    );
                    let finish = &mut |at: usize, sums: &[i32]| {
                        let period = self.scales.len();
                        vectorized(
                            #[inline(always)]
                            || {
                                for (out, sums) in
                                    out[at..].chunks_mut(period).zip(sums.chunks(period))
                                {
                                    self.rescale(sums.iter().copied(), scale, out);
                                }
                            },
                        );
                    };
                    filter.run(&one, codes.cast(), zero, Sink::Finish(finish), pool)?;
                }
            }
        }
        pool.recycle(codes);
        Ok(())
    }

    #[inline(always)]
    fn rescale(&self, sums: impl Iterator<Item = i32>, input_scale: f32, out: &mut [f32]) {
        let table = self.scales.iter().zip(&self.bias);
        let bounds = self.bounds;
        for ((out, sum), (scale, bias)) in out.iter_mut().zip(sums).zip(table) {
            *out = bounds.clamp(sum as f32 * (input_scale * scale) + bias);
        }
    }
}

/// Quantizes each row of `width` values on its own, and returns their scales and zero points.
pub fn quantize(
    values: &[f32],
    width: usize,
    asymmetric: bool,
    codes: &mut [u8],
) -> Vec<(f32, u8)> {
    let mut rows = Vec::with_capacity(values.len() / width);
    vectorized(
        #[inline(always)]
        || {
            for (values, codes) in values.chunks(width).zip(codes.chunks_mut(width)) {
                rows.push(quantize_run(values, asymmetric, codes));
            }
        },
    );
    rows
}

/// Quantizes as LiteRT's hybrid kernels do, but with 128 added to each code.
#[inline(always)]
fn quantize_run(values: &[f32], asymmetric: bool, codes: &mut [u8]) -> (f32, u8) {
    const LOW_BITS_ARE_UNITS: f32 = (3 << 22) as f32 + 128.0;
    let range = range(values);
    let (scale, inverse, zero) = if range == Range::ZERO {
        (1.0, 1.0, 0.0)
    } else if asymmetric {
        let scale = (f64::from(range.max) - f64::from(range.min)) / 255.0;
        let zero = (-128.0 - f64::from(range.min) / scale).round();
        (scale as f32, 1.0 / scale as f32, zero as f32)
    } else {
        (range.magnitude() / 127.0, 127.0 / range.magnitude(), 0.0)
    };
    let code = |x: f32| (x.clamp(-128.0, 127.0) + LOW_BITS_ARE_UNITS).to_bits() as u8;
    for (to, x) in codes.iter_mut().zip(values) {
        *to = code(zero + (x * inverse).round());
    }
    (scale, code(zero))
}

/// The least range that holds zero and `values`, found in independent lanes.
#[inline(always)]
fn range(values: &[f32]) -> Range {
    let mut low = [0.0; MOST_LANES];
    let mut high = [0.0; MOST_LANES];
    let (whole, rest) = values.as_chunks::<MOST_LANES>();
    let least = |a: f32, b: f32| if b < a { b } else { a };
    let most = |a: f32, b: f32| if b > a { b } else { a };
    for chunk in whole {
        for ((low, high), &x) in low.iter_mut().zip(&mut high).zip(chunk) {
            *low = least(*low, x);
            *high = most(*high, x);
        }
    }
    Range {
        min: low.iter().chain(rest).copied().fold(0.0, least),
        max: high.iter().chain(rest).copied().fold(0.0, most),
    }
}
