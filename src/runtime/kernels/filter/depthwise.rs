//! Depthwise convolution, along flat rows.
//!
//! Each input row is copied once into a ring: widened, padded, and with its pixels dealt into one
//! plane for each phase of the stride. A tap then reads consecutive memory, however few channels
//! there are, against weights that repeat every few pixels. Long rows of floats whose pixels are
//! whole vectors need none of that, and are read where they lie.

use std::ops::Range;

use bytemuck::Zeroable;
use fearless_simd::Level;
use fearless_simd::prelude::*;
use ndarray::ArrayView2;

use super::{Ends, Geometry, Sink};
use crate::model::tensor::{Element, Pool, Tensor};
use crate::runtime::kernels::gemm::{
    Arithmetic, Lanes, MOST_LANES, clamp, lanes, load, overlapping, store,
};
use crate::runtime::kernels::simd::dispatch;
use crate::runtime::kernels::window::Slide;
use crate::support::error::Result;

/// The periods that share one load of the weights.
const UNROLL: usize = 4;
/// The elements in a row from which copying it costs more than treating its edges apart.
const LONG_ROW: usize = 2048;

pub struct Depthwise<A: Arithmetic> {
    level: Level,
    /// For each vector of a period: the bias, then each tap's weights.
    table: Tensor,
    /// A whole number of pixels. Its last vector may run on into the next period.
    period: usize,
    bounds: [A::Sum; 2],
}

/// Where one tap reads for the first period of a run.
#[derive(Clone, Copy)]
struct Tap {
    offset: usize,
    /// Its place in the window, row by row.
    index: usize,
}

/// The inputs of `count` periods of output, which lie `pitch` apart.
struct Run<'a, T> {
    data: &'a [T],
    taps: &'a [Tap],
    pitch: usize,
    count: usize,
}

impl<A: Arithmetic> Depthwise<A> {
    pub fn new(level: Level, weights: ArrayView2<A::Weight>, ends: Ends<A>) -> Result<Self> {
        let lanes = lanes(level);
        let (taps, channels) = weights.dim();
        let wastes_little = |period: &usize| period.next_multiple_of(lanes) - period <= period / 8;
        let period = (channels..).step_by(channels).find(wastes_little).unwrap_or(channels);
        let shape = [period.div_ceil(lanes), 1 + taps, lanes];
        let mut table = Pool::default().tensor(A::Sum::TYPE, &shape)?;
        let mut line = ends.bias;
        for row in 0..=taps {
            if row > 0 {
                line.clear();
                line.extend(weights.row(row - 1).iter().map(|&weight| A::Sum::from(weight)));
            }
            while line.len() < shape[0] * lanes {
                line.extend_from_within(..channels);
            }
            let vectors = table.cast_mut().chunks_mut(lanes).skip(row).step_by(1 + taps);
            vectors.zip(line.chunks(lanes)).for_each(|(to, from)| to.copy_from_slice(from));
        }
        Ok(Self { level, table, period, bounds: ends.bounds })
    }

    pub fn run(
        &self,
        geometry: &Geometry,
        images: &[A::Input],
        zero: A::Input,
        sink: &mut Sink<A::Sum>,
        pool: &mut Pool,
    ) -> Result<()> {
        let Geometry { slides: [.., across], inputs, outputs, .. } = *geometry;
        let is_whole = inputs == outputs && inputs.is_multiple_of(self.table.shape()[2]);
        if A::STEP == 1 && is_whole && across.input * inputs >= LONG_ROW {
            return self.run_in_place(geometry, bytemuck::cast_slice(images), sink, pool);
        }
        self.run_through_ring(geometry, images, zero, sink, pool)
    }

    fn run_in_place(
        &self,
        geometry: &Geometry,
        images: &[A::Sum],
        sink: &mut Sink<A::Sum>,
        pool: &mut Pool,
    ) -> Result<()> {
        let Geometry { batch, slides: [_, down, across], inputs, .. } = *geometry;
        let row_len = across.output * inputs;
        let pitch = across.stride.min(across.input) * inputs;
        let mut spare = pool.tensor(A::Sum::TYPE, &[row_len])?;
        // Runs of pixels that have the same taps inside the image.
        let windows = Vec::from_iter((0..across.output).map(|x| (x, across.taps_inside(x))));
        let spans = Vec::from_iter(windows.chunk_by(|a, b| a.1 == b.1));
        let mut taps = Vec::new();
        for row in 0..batch * down.output {
            let top = row / down.output * down.input;
            let y = row % down.output;
            sink.emit(row * row_len, row_len, &mut spare, |sums| {
                for span in &spans {
                    let x = span[0].0;
                    taps.clear();
                    for i in 0..down.taps {
                        let Some(line) = down.source(y, i) else { continue };
                        taps.extend((0..across.taps).filter_map(|j| {
                            let pixel = (top + line) * across.input + across.source(x, j)?;
                            Some(Tap { offset: pixel * inputs, index: i * across.taps + j })
                        }));
                    }
                    let run = Run { data: images, taps: &taps, pitch, count: span.len() };
                    self.sum(&run, &mut sums[x * inputs..]);
                }
            });
        }
        pool.recycle(spare);
        Ok(())
    }

    fn run_through_ring(
        &self,
        geometry: &Geometry,
        images: &[A::Input],
        zero: A::Input,
        sink: &mut Sink<A::Sum>,
        pool: &mut Pool,
    ) -> Result<()> {
        let Geometry { batch, slides: [_, down, mut across], inputs, outputs, .. } = *geometry;
        if across.output == 1 {
            across.stride = 1;
        }
        let row_len = across.output * outputs;
        let periods = row_len.div_ceil(self.period);
        let room = periods * self.period + MOST_LANES;
        let extent = across.reach().max(across.pad + across.input).div_ceil(across.stride);
        let plane = (extent - across.output).saturating_mul(outputs).saturating_add(room);
        let plane = plane.min(usize::MAX / 2).next_multiple_of(MOST_LANES);

        // One more slot stays zero, for the rows above and below the image.
        let slots = down.span().min(down.input);
        let mut ring = pool.zeros(A::Sum::TYPE, &[slots + 1, across.stride, plane])?;
        let mut spare = pool.tensor(A::Sum::TYPE, &[room])?;
        let slot_len = across.stride * plane;
        let layout = Planes { across, plane, inputs, outputs };
        let columns = Vec::from_iter((0..across.taps).map(|x| layout.offset(x * across.dilation)));
        let mut held = vec![usize::MAX; slots];
        let mut taps = Vec::new();
        for row in 0..batch * down.output {
            taps.clear();
            for tap in 0..down.taps {
                let mut slot = slots;
                if let Some(y) = down.source(row % down.output, tap) {
                    let line = row / down.output * down.input + y;
                    slot = y % slots;
                    if std::mem::replace(&mut held[slot], line) != line {
                        let from = &images[line * across.input * inputs..][..across.input * inputs];
                        let to = &mut ring.cast_mut()[slot * slot_len..];
                        dispatch!(self.level, _ => layout.deal::<A>(from, zero, to));
                    }
                }
                let places = columns.iter().zip(tap * across.taps..);
                taps.extend(places.map(|(at, index)| Tap { offset: slot * slot_len + at, index }));
            }
            let run = Run { data: ring.cast(), taps: &taps, pitch: self.period, count: periods };
            sink.emit(row * row_len, row_len, &mut spare, |sums| self.sum(&run, sums));
        }
        pool.recycle(ring);
        pool.recycle(spare);
        Ok(())
    }

    /// Fills the start of `sums`, in whole vectors.
    fn sum(&self, run: &Run<A::Sum>, sums: &mut [A::Sum]) {
        let &[vectors, rows, lanes] = self.table.shape() else { unreachable!("it has three axes") };
        let reach = |pitch: usize| (run.count - 1) * pitch + vectors * lanes;
        let is_inside = |tap: &Tap| tap.offset + reach(run.pitch) <= run.data.len();
        assert!(run.taps.iter().all(|tap| is_inside(tap) && 1 + tap.index < rows));
        assert!(reach(self.period) <= sums.len());
        let unrolled = run.count - run.count % UNROLL;
        // SAFETY: the assertions above are the conditions of these calls.
        dispatch!(self.level, simd => unsafe {
            self.sum_periods::<_, UNROLL>(simd, run, 0..unrolled, sums);
            self.sum_periods::<_, 1>(simd, run, unrolled..run.count, sums);
        });
    }

    /// Sums `periods`, `N` at a time.
    ///
    /// # Safety
    /// Every vector of these periods must lie within `sums`, and for each tap within the run's
    /// data. The table must have each tap.
    #[inline(always)]
    unsafe fn sum_periods<S: Simd, const N: usize>(
        &self,
        simd: S,
        &Run { data, taps, pitch, .. }: &Run<A::Sum>,
        periods: Range<usize>,
        sums: &mut [A::Sum],
    ) {
        let lanes = Lanes::<A, S>::LEN;
        let period = self.period;
        let bounds = self.bounds;
        let table = self.table.cast::<A::Sum>();
        let rows = self.table.shape()[1];
        let vectors = self.table.shape()[0];
        let out = sums.as_mut_ptr();
        for first in periods.step_by(N) {
            // A vector that runs on into the next period is right there too.
            for vector in 0..vectors {
                // SAFETY: the caller's promise.
                unsafe {
                    let table = table.as_ptr().add(vector * rows * lanes);
                    let mut totals: [Lanes<A, S>; N] = [load(simd, table); N];
                    for tap in taps {
                        let weights = load(simd, table.add((1 + tap.index) * lanes));
                        let from = data.as_ptr().add(tap.offset + first * pitch + vector * lanes);
                        for (index, total) in totals.iter_mut().enumerate() {
                            let x = load(simd, from.add(index * pitch));
                            *total = A::mul_add::<S>(*total, x, weights);
                        }
                    }
                    for (index, &total) in totals.iter().enumerate() {
                        let to = out.add((first + index) * period + vector * lanes);
                        store(clamp(total, bounds), to);
                    }
                }
            }
        }
    }
}

/// The layout of one row in the ring.
struct Planes {
    across: Slide,
    plane: usize,
    inputs: usize,
    outputs: usize,
}

impl Planes {
    /// Where pixel `x` of the padded row lies.
    #[inline(always)]
    fn offset(&self, x: usize) -> usize {
        x % self.across.stride * self.plane + x / self.across.stride * self.outputs
    }

    #[inline(always)]
    fn deal<A: Arithmetic>(&self, row: &[A::Input], zero: A::Input, to: &mut [A::Sum]) {
        let Self { across: Slide { stride, pad, input: width, .. }, inputs, outputs, .. } = *self;
        if stride == 1 && inputs == outputs {
            return center::<A>(row, zero, &mut to[pad * outputs..][..row.len()]);
        }
        for phase in 0..stride.min(width) {
            let to = to[self.offset(pad + phase)..].chunks_mut(outputs);
            for (to, from) in to.zip(row[phase * inputs..].chunks(stride * inputs)) {
                if inputs == outputs {
                    center::<A>(&from[..inputs], zero, to);
                } else {
                    let copies = to.chunks_mut(outputs / inputs);
                    copies.zip(from).for_each(|(to, &x)| to.fill(A::center(x, zero)));
                }
            }
        }
    }
}

/// Copies in runs of a fixed length, as a pixel is too short for a loop with a remainder.
#[inline(always)]
fn center<A: Arithmetic>(from: &[A::Input], zero: A::Input, to: &mut [A::Sum]) {
    #[inline(always)]
    fn by<A: Arithmetic, const N: usize>(from: &[A::Input], zero: A::Input, to: &mut [A::Sum]) {
        for at in overlapping(from.len(), N) {
            let mut run = [A::Sum::zeroed(); N];
            run.iter_mut().zip(&from[at..at + N]).for_each(|(to, &x)| *to = A::center(x, zero));
            to[at..at + N].copy_from_slice(&run);
        }
    }
    match from.len() {
        16.. => by::<A, 16>(from, zero, to),
        4.. => by::<A, 4>(from, zero, to),
        _ => by::<A, 1>(from, zero, to),
    }
}
