//! 3x3 convolution in float with a quarter of the multiplications, by Winograd's F(4x4, 3x3).
//!
//! A 6x6 patch of the image and the filter are both taken as polynomials, and evaluated at 0, ±1,
//! ±2 and infinity along each axis. Each of those 36 points is then one matrix product over the
//! channels, and interpolating them gives a tile of 4x4 outputs.

use fearless_simd::Level;
use fearless_simd::prelude::*;
use ndarray::{ArrayView2, ShapeBuilder};

use super::{Ends, Geometry};
use crate::model::schema::TensorType;
use crate::model::tensor::Pool;
use crate::runtime::kernels::gemm::{
    Float, MOST_LANES, Packed, Rows, Start, TILE_ROWS, Target, clamp, overlapping,
};
use crate::runtime::kernels::simd::dispatch;
use crate::runtime::kernels::window::Slide;
use crate::support::error::{Result, invalid};

const TILE: usize = 4;
const PATCH: usize = TILE + 2;
const POINTS: usize = PATCH * PATCH;

pub struct WinogradFilter {
    level: Level,
    /// `[POINTS * inputs, outputs]`.
    weights: Packed<Float>,
    ends: Ends<Float>,
}

/// The image that a tile is in, and its first row and column there.
type Corner = (usize, usize, usize);

impl WinogradFilter {
    /// Whether this is the faster way for weights of the given depth. They grow fourfold, so the
    /// larger they are, the more tiles must share the cost of fetching them.
    pub fn pays(geometry: &Geometry, depth: usize) -> bool {
        let Geometry { batch, slides: [deep, down, across], inputs, outputs, .. } = *geometry;
        let is_plain = |slide: Slide| (slide.taps, slide.stride, slide.dilation) == (3, 1, 1);
        let least_pixels = if inputs.max(outputs) <= 64 { 64 } else { 160 };
        !geometry.transposed
            && deep == Slide::pointwise(1)
            && is_plain(down)
            && is_plain(across)
            && depth == 9 * inputs
            && inputs.min(outputs) >= MOST_LANES
            && down.output.min(across.output) >= TILE
            && batch * down.output * across.output >= least_pixels
    }

    /// `weights` are `[9 * inputs, outputs]`, with at least [`MOST_LANES`] channels in and out.
    pub fn new(level: Level, weights: ArrayView2<f32>, ends: Ends<Float>) -> Result<Self> {
        let inputs = weights.nrows() / 9;
        let outputs = weights.ncols();
        let filters = weights.t();
        let filters = filters.as_standard_layout();
        let filters = filters.as_slice().expect("standard layout");
        let mut points = Pool::default().tensor(TensorType::FLOAT32, &[outputs, POINTS, inputs])?;
        let filters = filters.chunks(9 * inputs);
        for (filter, points) in filters.zip(points.cast_mut().chunks_mut(POINTS * inputs)) {
            dispatch!(level, simd => evaluate_filter(simd, filter, points));
        }
        let points = ArrayView2::from_shape((POINTS * inputs, outputs).f(), points.cast());
        let points = points.map_err(|error| invalid!("{error}"))?;
        Ok(Self { level, weights: Packed::new(level, points, &mut Pool::default())?, ends })
    }

    pub fn run(
        &self,
        geometry: &Geometry,
        images: &[f32],
        out: &mut [f32],
        pool: &mut Pool,
    ) -> Result<()> {
        let Geometry { batch, slides: [_, down, across], inputs, outputs, .. } = *geometry;
        let tiles = [batch, down.output.div_ceil(TILE), across.output.div_ceil(TILE)];
        let corners = ndarray::indices(tiles).into_iter();
        let corners = Vec::from_iter(corners.map(|(image, y, x)| (image, y * TILE, x * TILE)));
        // One more vector keeps the rows of a product from falling into the same cache set.
        let [patch_len, tile_len] = [inputs, outputs].map(|len| POINTS * len + MOST_LANES);
        let mut patches = pool.tensor(TensorType::FLOAT32, &[TILE_ROWS, patch_len])?;
        let mut products = pool.tensor(TensorType::FLOAT32, &[TILE_ROWS, tile_len])?;
        let starts: [usize; TILE_ROWS] = std::array::from_fn(|row| row * patch_len);
        let zeros = vec![0.0; inputs];
        for corners in corners.chunks(TILE_ROWS) {
            for (&corner, patch) in corners.iter().zip(patches.cast_mut().chunks_mut(patch_len)) {
                let pixels = patch_pixels(geometry, images, corner, &zeros);
                dispatch!(self.level, simd => evaluate_patch(simd, &pixels, patch));
            }
            for point in 0..POINTS {
                let data = &patches.cast()[point * inputs..];
                let starts = &starts[..corners.len()];
                let rows = Rows::contiguous(data, starts, inputs);
                let sums = &mut products.cast_mut()[point * outputs..];
                let target = Target::new(sums, tile_len, Start::Zero);
                self.weights.multiply_from(point * inputs, &rows, target);
            }
            for (&corner, tile) in corners.iter().zip(products.cast().chunks(tile_len)) {
                dispatch!(self.level, simd => self.interpolate_tile(simd, geometry, tile, corner, out));
            }
        }
        pool.recycle(patches);
        pool.recycle(products);
        Ok(())
    }

    /// Writes as much of a tile as lies within the output.
    #[inline(always)]
    fn interpolate_tile<S: Simd>(
        &self,
        simd: S,
        geometry: &Geometry,
        points: &[f32],
        (image, top, left): Corner,
        out: &mut [f32],
    ) {
        let Geometry { slides: [_, down, across], outputs, .. } = *geometry;
        let lanes = S::f32s::LEN;
        for channel in overlapping(outputs, lanes) {
            let bias = S::f32s::from_slice(simd, &self.ends.bias[channel..][..lanes]);
            let mut columns = [[bias; TILE]; PATCH];
            for (x, column) in columns.iter_mut().enumerate() {
                let mut values = [bias; PATCH];
                for (y, value) in values.iter_mut().enumerate() {
                    let at = (y * PATCH + x) * outputs + channel;
                    *value = S::f32s::from_slice(simd, &points[at..at + lanes]);
                }
                *column = interpolate::<S>(values);
            }
            for y in 0..TILE.min(down.output - top) {
                let [a, b, c, d, e, f] = &columns;
                let row = interpolate::<S>([a[y], b[y], c[y], d[y], e[y], f[y]]);
                let first = (image * down.output + top + y) * across.output + left;
                for (x, sum) in row.into_iter().enumerate() {
                    if left + x < across.output {
                        let at = (first + x) * outputs + channel;
                        clamp(sum + bias, self.ends.bounds).store_slice(&mut out[at..at + lanes]);
                    }
                }
            }
        }
    }
}

/// The channels of each pixel in a patch, with `zeros` for those in the padding.
fn patch_pixels<'a>(
    geometry: &Geometry,
    images: &'a [f32],
    (image, top, left): Corner,
    zeros: &'a [f32],
) -> [[&'a [f32]; PATCH]; PATCH] {
    let Geometry { slides: [_, down, across], inputs, .. } = *geometry;
    let mut pixels = [[zeros; PATCH]; PATCH];
    for (y, row) in pixels.iter_mut().enumerate() {
        let Some(y) = down.source(top, y) else { continue };
        for (x, pixel) in row.iter_mut().enumerate() {
            if let Some(x) = across.source(left, x) {
                let at = ((image * down.input + y) * across.input + x) * inputs;
                *pixel = &images[at..at + inputs];
            }
        }
    }
    pixels
}

#[inline(always)]
fn evaluate_patch<S: Simd>(simd: S, pixels: &[[&[f32]; PATCH]; PATCH], points: &mut [f32]) {
    let inputs = pixels[0][0].len();
    let lanes = S::f32s::LEN;
    let zero = S::f32s::splat(simd, 0.0);
    for channel in overlapping(inputs, lanes) {
        let mut rows = [[zero; PATCH]; PATCH];
        for (row, pixels) in rows.iter_mut().zip(pixels) {
            let mut values = [zero; PATCH];
            for (value, pixel) in values.iter_mut().zip(pixels) {
                *value = S::f32s::from_slice(simd, &pixel[channel..channel + lanes]);
            }
            *row = evaluate::<S>(values);
        }
        for x in 0..PATCH {
            let [a, b, c, d, e, f] = &rows;
            let column = evaluate::<S>([a[x], b[x], c[x], d[x], e[x], f[x]]);
            store_column::<S>(column, &mut points[x * inputs + channel..], inputs);
        }
    }
}

/// From the nine taps of one output channel to its points.
#[inline(always)]
fn evaluate_filter<S: Simd>(simd: S, taps: &[f32], points: &mut [f32]) {
    let inputs = taps.len() / 9;
    let lanes = S::f32s::LEN;
    let zero = S::f32s::splat(simd, 0.0);
    for channel in overlapping(inputs, lanes) {
        let mut rows = [[zero; PATCH]; 3];
        for (y, row) in rows.iter_mut().enumerate() {
            let mut values = [zero; 3];
            for (x, value) in values.iter_mut().enumerate() {
                *value =
                    S::f32s::from_slice(simd, &taps[(3 * y + x) * inputs + channel..][..lanes]);
            }
            *row = evaluate_taps::<S>(values);
        }
        for x in 0..PATCH {
            let column = evaluate_taps::<S>([rows[0][x], rows[1][x], rows[2][x]]);
            store_column::<S>(column, &mut points[x * inputs + channel..], inputs);
        }
    }
}

#[inline(always)]
fn store_column<S: Simd>(column: [S::f32s; PATCH], points: &mut [f32], channels: usize) {
    for (y, value) in column.into_iter().enumerate() {
        value.store_slice(&mut points[y * PATCH * channels..][..S::f32s::LEN]);
    }
}

/// From three taps along one axis to the points. They also bear the divisors of the interpolation.
#[inline(always)]
fn evaluate_taps<S: Simd>([a, b, c]: [S::f32s; 3]) -> [S::f32s; PATCH] {
    let even_1 = a + c;
    let even_2 = c.mul_add(4.0, a);
    [
        a * 0.25,
        (even_1 + b) / -6.0,
        (even_1 - b) / -6.0,
        b.mul_add(2.0, even_2) / 24.0,
        b.mul_add(-2.0, even_2) / 24.0,
        c,
    ]
}

/// From six pixels along one axis to the points.
#[inline(always)]
fn evaluate<S: Simd>([a, b, c, d, e, f]: [S::f32s; PATCH]) -> [S::f32s; PATCH] {
    let even_1 = c.mul_add(-4.0, e);
    let odd_1 = b.mul_add(-4.0, d);
    let even_2 = e - c;
    let odd_2 = d - b;
    [
        (a - c).mul_add(4.0, even_2),
        even_1 + odd_1,
        even_1 - odd_1,
        odd_2.mul_add(2.0, even_2),
        odd_2.mul_add(-2.0, even_2),
        odd_2.mul_add(-4.0, f - d),
    ]
}

/// From the points along one axis to four outputs.
#[inline(always)]
fn interpolate<S: Simd>([a, b, c, d, e, f]: [S::f32s; PATCH]) -> [S::f32s; TILE] {
    let even_1 = b + c;
    let odd_1 = b - c;
    let even_2 = d + e;
    let odd_2 = d - e;
    [
        a + even_1 + even_2,
        odd_2.mul_add(2.0, odd_1),
        even_2.mul_add(4.0, even_1),
        odd_2.mul_add(8.0, odd_1) + f,
    ]
}
