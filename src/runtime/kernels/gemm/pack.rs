//! Copies of matrices into the order that the tiles read.

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use fearless_simd::Level;
use fearless_simd::prelude::*;
use ndarray::{ArrayView2, s};

use super::MOST_LANES;
use super::arithmetic::Arithmetic;
use crate::runtime::kernels::simd::dispatch;

/// Writes the `[depth, columns]` of `weights`, which are at most a vector wide, as one vector for
/// each step. Vectors start `stride` words apart, and `words` is zero to begin with.
#[inline(always)]
pub fn pack_vector<A: Arithmetic, S: Simd>(
    simd: S,
    weights: ArrayView2<A::Weight>,
    words: &mut [A::Sum],
    stride: usize,
) {
    let lanes = S::u32s::LEN;
    let (depth, width) = weights.dim();
    let whole = depth / A::STEP;
    let mut done = 0;
    if width == lanes && weights.strides()[0] == 1 && whole >= lanes {
        let mut columns = [&[][..]; MOST_LANES];
        for (slot, column) in columns.iter_mut().zip(weights.columns()) {
            *slot = cast_slice(column.to_slice().expect("the stride is 1"));
        }
        for step in overlapping(whole, lanes) {
            let words = cast_slice_mut(&mut words[step * stride..]);
            transpose_square(simd, |lane| &columns[lane][step * 4..], words, stride);
        }
        done = whole * A::STEP;
    } else if width == lanes && weights.strides()[1] == 1 {
        let mut rows =
            weights.rows().into_iter().map(|row| row.to_slice().expect("the stride is 1"));
        for words in words.chunks_mut(stride).take(whole) {
            let vector = &mut cast_slice_mut::<_, u32>(words)[..lanes];
            if A::STEP == 1 {
                vector.copy_from_slice(cast_slice(
                    &rows.next().expect("each whole step has its rows")[..lanes],
                ));
                continue;
            }
            let mut row = || {
                &cast_slice::<_, u8>(rows.next().expect("each whole step has its rows"))[..lanes]
            };
            let a = row();
            let b = row();
            let c = row();
            let d = row();
            let word = |lane: usize| u32::from_ne_bytes([a[lane], b[lane], c[lane], d[lane]]);
            S::u32s::from_fn(simd, word).store_slice(vector);
        }
        done = whole * A::STEP;
    }
    let packed: &mut [A::Weight] = cast_slice_mut(words);
    for (k, row) in (done..).zip(weights.slice(s![done.., ..]).rows()) {
        for (lane, &weight) in row.iter().enumerate() {
            packed[(k / A::STEP * stride + lane) * A::STEP + k % A::STEP] = weight;
        }
    }
}

/// Where runs of `width` start so as to cover `len`. The last steps back to stay inside.
#[inline(always)]
pub fn overlapping(len: usize, width: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(width).map(move |at| at.min(len.saturating_sub(width)))
}

/// Writes the transpose of the `rows` by `columns` matrix `from`. Each matrix comes with the
/// distance between its rows.
pub fn transpose(
    level: Level,
    [rows, columns]: [usize; 2],
    (from, from_stride): (&[f32], usize),
    (to, to_stride): (&mut [f32], usize),
) {
    let lanes = super::lanes(level);
    if rows < lanes || columns < lanes {
        for (row, from) in from.chunks(from_stride).take(rows).enumerate() {
            for (column, &x) in from[..columns].iter().enumerate() {
                to[column * to_stride + row] = x;
            }
        }
        return;
    }
    dispatch!(level, simd => {
        for column in overlapping(columns, lanes) {
            for row in overlapping(rows, lanes) {
                let source = |lane| cast_slice(&from[(row + lane) * from_stride + column..]);
                let to = cast_slice_mut(&mut to[column * to_stride + row..]);
                transpose_square(simd, source, to, to_stride);
            }
        }
    });
}

/// Transposes as many rows of words as a vector has lanes.
#[inline(always)]
fn transpose_square<'a, S: Simd>(
    simd: S,
    row: impl Fn(usize) -> &'a [u8],
    to: &mut [u32],
    stride: usize,
) {
    let lanes = S::u32s::LEN;
    let mut square = [S::u32s::splat(simd, Zeroable::zeroed()); MOST_LANES];
    for (lane, vector) in square[..lanes].iter_mut().enumerate() {
        *vector = S::u8s::from_slice(simd, &row(lane)[..4 * lanes]).bitcast();
    }
    // Each perfect shuffle moves one bit of the row number into the lane number.
    for _ in 0..lanes.ilog2() {
        let before = square;
        for i in 0..lanes / 2 {
            (square[2 * i], square[2 * i + 1]) = before[i].interleave(before[i + lanes / 2]);
        }
    }
    for (lane, vector) in square[..lanes].iter().enumerate() {
        vector.store_slice(&mut to[lane * stride..][..lanes]);
    }
}
