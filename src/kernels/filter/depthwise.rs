//! Depthwise convolution, along flat rows.
//!
//! Each input row is copied once into a ring: widened, padded, and with its pixels dealt into one
//! plane for each phase of the stride. A tap then reads consecutive memory, however few channels
//! there are, against weights that repeat every few pixels.

use bytemuck::Zeroable;
use fearless_simd::Level;
use fearless_simd::prelude::*;
use ndarray::ArrayView2;

use super::{Ends, Geometry, Sink};
use crate::error::Result;
use crate::kernels::gemm::{Arithmetic, Lanes, MOST_LANES, clamp, lanes, load, overlapping, store};
use crate::kernels::simd::dispatch;
use crate::kernels::window::Slide;
use crate::tensor::{Element, Pool, Tensor};

/// The periods that share one load of the weights.
const UNROLL: usize = 4;

pub struct Depthwise<A: Arithmetic> {
    level: Level,
    /// For each vector of a period: the bias, then each tap's weights.
    table: Tensor,
    /// A whole number of pixels. Its last vector may run on into the next period.
    period: usize,
    bounds: [A::Sum; 2],
}

impl<A: Arithmetic> Depthwise<A> {
    pub fn new(level: Level, weights: ArrayView2<A::Weight>, ends: Ends<A>) -> Result<Self> {
        let (lanes, (taps, channels)) = (lanes(level), weights.dim());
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
        let Geometry { batch, slides: [_, down, mut across], inputs, outputs, .. } = *geometry;
        if across.output == 1 {
            across.stride = 1;
        }
        let row_len = across.output * outputs;
        let periods = row_len.div_ceil(self.period).next_multiple_of(UNROLL);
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
        let (mut held, mut taps) = (vec![usize::MAX; slots], Vec::new());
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
                taps.extend(columns.iter().map(|column| slot * slot_len + column));
            }
            sink.emit(row * row_len, row_len, &mut spare, |sums| {
                dispatch!(self.level, simd => self.sum_row(simd, ring.cast(), &taps, sums));
            });
        }
        pool.recycle(ring);
        pool.recycle(spare);
        Ok(())
    }

    /// Fills `sums`, which hold a multiple of [`UNROLL`] periods and one vector more.
    #[inline(always)]
    fn sum_row<S: Simd>(&self, simd: S, ring: &[A::Sum], taps: &[usize], sums: &mut [A::Sum]) {
        let (lanes, period, bounds) = (Lanes::<A, S>::LEN, self.period, self.bounds);
        let len = sums.len() - MOST_LANES;
        assert!(len.is_multiple_of(UNROLL * period) && self.table.shape()[1] == 1 + taps.len());
        assert!(taps.iter().all(|tap| tap + sums.len() <= ring.len()));
        let (table, vectors) = (self.table.cast::<A::Sum>().as_ptr(), self.table.shape()[0]);
        for first in (0..len).step_by(UNROLL * period) {
            let mut table = table;
            for at in (0..vectors).map(|vector| first + vector * lanes) {
                // SAFETY: a vector starts within its period, so it ends within `sums`, and by the
                // assertions within `ring`. The table has a bias and each tap for each vector.
                unsafe {
                    let mut totals: [Lanes<A, S>; UNROLL] = [load(simd, table); UNROLL];
                    table = table.add(lanes);
                    for &tap in taps {
                        let (weights, from) = (load(simd, table), ring.as_ptr().add(tap + at));
                        table = table.add(lanes);
                        for (index, total) in totals.iter_mut().enumerate() {
                            let x = load(simd, from.add(index * period));
                            *total = A::mul_add::<S>(*total, x, weights);
                        }
                    }
                    for (index, &total) in totals.iter().enumerate() {
                        let to = sums.as_mut_ptr().add(at + index * period);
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
