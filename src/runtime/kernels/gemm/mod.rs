//! Matrix products with weights that were packed beforehand.
//!
//! The left operand is read where it lies, through a list of offsets, so a convolution needs no
//! copy of its patches. Columns go in vectors and vectors in panels. Where the columns do not fill
//! the last vector, it overlaps the one before, so that no store is partial. Each sum adds its
//! terms in order of depth, whichever tile it falls in.

mod arithmetic;
mod pack;
mod tile;

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;
use fearless_simd::Level;
use fearless_simd::prelude::*;
use ndarray::{ArrayView2, s};

pub use arithmetic::{Arithmetic, Bytes, Float, Lanes, clamp, load, store};
pub use pack::{overlapping, pack_vector, transpose};
pub use tile::has_many_registers;

use crate::model::tensor::{Element, Pool, Tensor};
use crate::runtime::kernels::simd::dispatch;
use crate::support::error::Result;
use tile::Panel;

/// The 32-bit lanes of the widest vector of any instruction set.
pub const MOST_LANES: usize = 16;
/// The vectors in the widest panel.
const MOST_VECTORS: usize = 4;
/// A number of rows that every height of tile divides.
pub const TILE_ROWS: usize = 24;

/// The 32-bit lanes of a vector.
pub fn lanes(level: Level) -> usize {
    fn of<S: Simd>(_: S) -> usize {
        S::f32s::LEN
    }
    dispatch!(level, simd => of(simd))
}

/// The left operand. Each row is a series of equally long segments of `data`.
pub struct Rows<'a, A: Arithmetic> {
    pub data: &'a [A::Input],
    pub starts: &'a [usize],
    /// Where each segment begins, from the start of its row.
    pub segments: &'a [usize],
    /// The words in a segment.
    pub steps: usize,
    /// The inputs from one word of a segment to the next.
    pub pitch: usize,
}

impl<'a, A: Arithmetic> Rows<'a, A> {
    /// Rows that are each one run of `steps` adjacent words.
    pub fn contiguous(data: &'a [A::Input], starts: &'a [usize], steps: usize) -> Self {
        Self { data, starts, segments: &[0], steps, pitch: A::STEP }
    }
}

/// What sums begin as.
#[derive(Clone, Copy)]
pub enum Start<'a, T> {
    Zero,
    /// One number for each column.
    Bias(&'a [T]),
}

/// Where a product goes.
pub struct Target<'a, A: Arithmetic> {
    pub sums: &'a mut [A::Sum],
    /// The distance between rows.
    pub stride: usize,
    pub start: Start<'a, A::Sum>,
    pub bounds: [A::Sum; 2],
}

impl<'a, A: Arithmetic> Target<'a, A> {
    pub fn new(sums: &'a mut [A::Sum], stride: usize, start: Start<'a, A::Sum>) -> Self {
        Self { sums, stride, start, bounds: A::UNBOUNDED }
    }
}

/// The right operand, packed for one instruction set.
pub struct Packed<A> {
    level: Level,
    words: Tensor,
    columns: usize,
    steps: usize,
    /// The first column of each vector.
    vectors: Vec<usize>,
    panel_vectors: usize,
    arithmetic: PhantomData<fn() -> A>,
}

impl<A: Arithmetic> Packed<A> {
    /// Packs `[depth, columns]` weights. It is fastest if either axis is contiguous.
    pub fn new(level: Level, weights: ArrayView2<A::Weight>, pool: &mut Pool) -> Result<Self> {
        let lanes = lanes(level);
        let (depth, columns) = weights.dim();
        let steps = depth.div_ceil(A::STEP);
        let vectors = Vec::from_iter(overlapping(columns, lanes));
        let shape = [vectors.len(), steps, lanes];
        let has_gaps = columns < lanes || depth % A::STEP != 0;
        let allocate = if has_gaps { Pool::zeros } else { Pool::tensor };
        let mut words = allocate(pool, A::Sum::TYPE, &shape)?;
        let panel_vectors =
            if dispatch!(level, simd => has_many_registers(simd)) { MOST_VECTORS } else { 2 };
        for panel in panels(vectors.len(), panel_vectors) {
            if steps == 0 {
                break;
            }
            let words = &mut words.cast_mut()[panel.start * steps * lanes..];
            for (index, &first) in vectors[panel.clone()].iter().enumerate() {
                let weights = weights.slice(s![.., first..columns.min(first + lanes)]);
                let words = &mut words[index * lanes..];
                let stride = panel.len() * lanes;
                dispatch!(level, simd => pack_vector::<A, _>(simd, weights, words, stride));
            }
        }
        Ok(Self { level, words, columns, steps, vectors, panel_vectors, arithmetic: PhantomData })
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// What a product reads, for another to fetch ahead.
    pub fn words(&self) -> &[A::Sum] {
        self.words.cast()
    }

    pub fn recycle(self, pool: &mut Pool) {
        pool.recycle(self.words);
    }

    /// The sum of each column.
    pub fn totals(&self) -> Vec<A::Sum> {
        let ones = vec![A::ONE; self.steps * A::STEP];
        let mut totals = vec![A::Sum::zeroed(); self.columns];
        let rows = Rows::contiguous(&ones, &[0], self.steps);
        self.multiply(&rows, Target::new(&mut totals, self.columns, Start::Zero));
        totals
    }

    /// Writes `rows` times the weights to `target`.
    pub fn multiply(&self, rows: &Rows<A>, target: Target<A>) {
        self.multiply_from(0, rows, target);
    }

    /// [`Self::multiply`], by the weights from `first_step` on.
    pub fn multiply_from(&self, first_step: usize, rows: &Rows<A>, target: Target<A>) {
        self.multiply_any(first_step, rows, target, None);
    }

    /// [`Self::multiply`] for weights that are in cache, while it fetches what is needed `next`.
    pub fn multiply_fetching(&self, rows: &Rows<A>, target: Target<A>, next: &[A::Sum]) {
        self.multiply_any(0, rows, target, Some(next));
    }

    fn multiply_any(
        &self,
        first_step: usize,
        rows: &Rows<A>,
        target: Target<A>,
        next: Option<&[A::Sum]>,
    ) {
        let lanes = self.words.shape()[2];
        if self.columns >= lanes {
            return self.multiply_vectors(first_step, rows, target, next);
        }
        // Less than a vector of columns goes by way of a buffer that is wide enough.
        let width = self.columns;
        let stride = target.stride;
        let mut buffer = [A::Sum::zeroed(); TILE_ROWS * MOST_LANES];
        let mut bias = [A::Sum::zeroed(); MOST_LANES];
        if let Start::Bias(given) = target.start {
            bias[..width].copy_from_slice(&given[..width]);
        }
        for (block, starts) in rows.starts.chunks(TILE_ROWS).enumerate() {
            let wide = Target {
                sums: &mut buffer,
                stride: lanes,
                start: Start::Bias(&bias),
                bounds: target.bounds,
            };
            self.multiply_vectors(first_step, &Rows { starts, ..*rows }, wide, None);
            let sums = target.sums[block * TILE_ROWS * stride..].chunks_mut(stride);
            for (to, from) in sums.zip(buffer.chunks(lanes)).take(starts.len()) {
                to[..width].copy_from_slice(&from[..width]);
            }
        }
    }

    fn multiply_vectors(
        &self,
        first_step: usize,
        rows: &Rows<A>,
        mut target: Target<A>,
        wanted: Option<&[A::Sum]>,
    ) {
        let (Some(start), Some(segment)) = (rows.starts.iter().max(), rows.segments.iter().max())
        else {
            return;
        };
        let lanes = self.words.shape()[2];
        let steps = rows.segments.len().saturating_mul(rows.steps);
        let width = self.columns.max(lanes);
        // A sum that wrapped could pass for a small one, so these saturate.
        assert!(steps > 0 && first_step.saturating_add(steps) <= self.steps);
        let last_step = (rows.steps - 1).saturating_mul(rows.pitch);
        let last_read = start.saturating_add(*segment).saturating_add(last_step);
        assert!(last_read.saturating_add(A::STEP) <= rows.data.len());
        let last_row = (rows.starts.len() - 1).saturating_mul(target.stride);
        assert!(last_row.saturating_add(width) <= target.sums.len());
        assert!(!matches!(target.start, Start::Bias(bias) if bias.len() < width));
        for vectors in panels(self.vectors.len(), self.panel_vectors) {
            let rest = &self.words.cast()[vectors.start * self.steps * lanes..];
            let step = vectors.len() * lanes;
            let (words, next) = rest[first_step * step..].split_at(steps * step);
            let next = wanted.map_or(&next[..next.len().min(words.len())], |wanted| {
                let share = wanted.len() / self.vectors.len();
                &wanted[vectors.start * share..vectors.end * share]
            });
            let panel = Panel { words, next, columns: &self.vectors[vectors] };
            // SAFETY: the assertions above are the conditions of this call.
            dispatch!(self.level, simd => unsafe { tile::multiply(simd, rows, &panel, &mut target) });
        }
    }
}

/// Cuts `vectors` into nearly equal panels, as a narrow one would make poor use of the inputs.
fn panels(vectors: usize, widest: usize) -> impl Iterator<Item = Range<usize>> {
    let count = vectors.div_ceil(widest);
    (0..count).map(move |panel| panel * vectors / count..(panel + 1) * vectors / count)
}
