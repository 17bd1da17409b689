//! Convolution as a matrix product whose rows are read in place from the padded image.

use fearless_simd::Level;
use ndarray::{ArrayView2, Axis, s};

use super::{Ends, Geometry, Sink};
use crate::model::tensor::{Element, Pool, Tensor};
use crate::runtime::kernels::gemm::{Arithmetic, Packed, Rows, Start, TILE_ROWS, Target};
use crate::runtime::kernels::window::Slide;
use crate::support::error::Result;

pub struct Conv<A: Arithmetic> {
    groups: Vec<Packed<A>>,
    /// The taps along the width that are adjacent in memory, and so form one segment of a row.
    joined: usize,
    /// The words in a segment.
    steps: usize,
    ends: Ends<A>,
    /// The sum of each output channel's weights, if the inputs can have a zero point.
    totals: Vec<A::Sum>,
}

impl<A: Arithmetic> Conv<A> {
    pub fn new(
        level: Level,
        geometry: &Geometry,
        weights: ArrayView2<A::Weight>,
        ends: Ends<A>,
    ) -> Result<Self> {
        let pool = &mut Pool::default();
        let channels = weights.nrows() / geometry.taps();
        let across = geometry.slides[2];
        let is_joined = channels == geometry.inputs && across.dilation == 1;
        let joined = if is_joined { across.taps } else { 1 };
        let length = joined * channels;
        let segments = geometry.taps() / joined;
        let steps = length.div_ceil(A::STEP);

        // Zero weights fill the last word of each segment.
        let mut spaced;
        let mut weights = weights.view();
        if segments > 1 && !length.is_multiple_of(A::STEP) {
            spaced = ndarray::Array2::from_elem(
                (weights.ncols(), segments * steps * A::STEP),
                bytemuck::Zeroable::zeroed(),
            );
            for (index, segment) in weights.axis_chunks_iter(Axis(0), length).enumerate() {
                let first = index * steps * A::STEP;
                spaced.slice_mut(s![.., first..first + length]).assign(&segment.t());
            }
            weights = spaced.t();
        }
        let groups = weights
            .axis_chunks_iter(Axis(1), geometry.outputs / (geometry.inputs / channels))
            .map(|group| Packed::new(level, group, pool))
            .collect::<Result<Vec<_>>>()?;
        let totals =
            if A::STEP > 1 { groups.iter().flat_map(Packed::totals).collect() } else { Vec::new() };
        Ok(Self { groups, joined, steps, ends, totals })
    }

    pub fn totals(&self) -> &[A::Sum] {
        &self.totals
    }

    pub fn run(
        &self,
        geometry: &Geometry,
        images: &[A::Input],
        zero: A::Input,
        sink: &mut Sink<A::Sum>,
        pool: &mut Pool,
    ) -> Result<()> {
        let Geometry { batch, slides, inputs, outputs, .. } = *geometry;
        let pixels = batch * geometry.pixels(true);
        if pixels == 0 {
            return Ok(());
        }
        let extents = slides.map(|slide| slide.reach().max(slide.pad + slide.input));
        let is_ready = extents == slides.map(|slide| slide.input)
            && images.len() >= batch * geometry.input_len() + A::STEP - 1;
        let padded = (!is_ready).then(|| pad(geometry, extents, images, zero, pool)).transpose()?;
        let data = padded.as_ref().map_or(images, Tensor::cast);

        let pitches = [extents[1] * extents[2] * inputs, extents[2] * inputs, inputs];
        let segments = self.segments(&slides, pitches);
        let mut corners = Corners::new(&slides, pitches, extents[0] * pitches[0]);
        let discounted: Vec<_> = (self.ends.bias.iter().zip(&self.totals))
            .map(|(&bias, &total)| A::discount(bias, zero, total))
            .collect();
        let bias = if self.totals.is_empty() { &self.ends.bias } else { &discounted };

        let block = self.block_rows(pixels, outputs, segments.len());
        let mut spare = pool.tensor(A::Sum::TYPE, &[block, outputs])?;
        let mut starts = vec![0; block];
        for first in (0..pixels).step_by(block) {
            let starts = &mut starts[..block.min(pixels - first)];
            corners.fill(starts);
            sink.emit(first * outputs, starts.len() * outputs, &mut spare, |sums| {
                for (index, group) in self.groups.iter().enumerate() {
                    let data = &data[index * inputs / self.groups.len()..];
                    let column = index * group.columns();
                    let target = Target {
                        sums: &mut sums[column..],
                        stride: outputs,
                        start: Start::Bias(&bias[column..]),
                        bounds: self.ends.bounds,
                    };
                    let rows =
                        Rows { segments: &segments, ..Rows::contiguous(data, starts, self.steps) };
                    group.multiply(&rows, target);
                }
            });
        }
        pool.recycle(spare);
        if let Some(padded) = padded {
            pool.recycle(padded);
        }
        Ok(())
    }

    /// The offset of each segment from the corner of its window.
    fn segments(&self, slides: &[Slide; 3], pitches: [usize; 3]) -> Vec<usize> {
        let taps = [slides[0].taps, slides[1].taps, slides[2].taps / self.joined];
        let offset = |axis: usize, tap: usize| tap * slides[axis].dilation * pitches[axis];
        let taps = ndarray::indices(taps).into_iter();
        taps.map(|(z, y, x)| offset(0, z) + offset(1, y) + offset(2, x)).collect()
    }

    /// The rows to take at a time. Few weights stay in the nearest cache, and then the sums should
    /// too. Many weights are fetched again for each block, so blocks should be few.
    fn block_rows(&self, pixels: usize, outputs: usize, segments: usize) -> usize {
        const NEAR_WORDS: usize = 6 << 10;
        const FAR_WORDS: usize = 64 << 10;
        let weights = segments * self.steps * outputs;
        let most = if weights <= FAR_WORDS { NEAR_WORDS / outputs } else { 256 }.max(2 * TILE_ROWS);
        pixels.div_ceil(pixels.div_ceil(most)).next_multiple_of(TILE_ROWS).min(pixels)
    }
}

/// Copies images into a border of `zero`, with a word to spare at the end.
pub fn pad<T: Element>(
    geometry: &Geometry,
    extents: [usize; 3],
    images: &[T],
    zero: T,
    pool: &mut Pool,
) -> Result<Tensor> {
    let Geometry { batch, slides: [deep, down, across], inputs, .. } = *geometry;
    let len =
        crate::model::tensor::element_count(&[batch, extents[0], extents[1], extents[2], inputs]);
    let mut padded = pool.tensor(T::TYPE, &[len.saturating_add(4)])?;
    let to = padded.cast_mut();
    let row = across.input * inputs;
    let mut done = 0;
    let rows = ndarray::indices([batch, deep.input, down.input]).into_iter();
    for ((image, z, y), from) in rows.zip(images.chunks(row.max(1))) {
        let line = (image * extents[0] + deep.pad + z) * extents[1] + down.pad + y;
        let at = (line * extents[2] + across.pad) * inputs;
        to[done..at].fill(zero);
        done = at + row;
        to[at..done].copy_from_slice(&from[..row]);
    }
    to[done..].fill(zero);
    Ok(padded)
}

/// The offset of each window in turn, over a batch of padded images.
struct Corners {
    /// For the image, the depth, the height and the width.
    position: [usize; 4],
    counts: [usize; 4],
    pitches: [usize; 4],
}

impl Corners {
    fn new(slides: &[Slide; 3], pitches: [usize; 3], image: usize) -> Self {
        // A stride that is never taken may be absurd.
        let pitch = |axis: usize| slides[axis].stride.min(slides[axis].reach()) * pitches[axis];
        Self {
            position: [0; 4],
            counts: [usize::MAX, slides[0].output, slides[1].output, slides[2].output],
            pitches: [image, pitch(0), pitch(1), pitch(2)],
        }
    }

    fn fill(&mut self, mut starts: &mut [usize]) {
        while !starts.is_empty() {
            let len = starts.len().min(self.counts[3] - self.position[3]);
            let first: usize = self.position.iter().zip(self.pitches).map(|(at, by)| at * by).sum();
            let (run, rest) = starts.split_at_mut(len);
            run.iter_mut().enumerate().for_each(|(x, start)| *start = first + x * self.pitches[3]);
            starts = rest;
            self.position[3] += len;
            for axis in (1..4).rev() {
                if self.position[axis] == self.counts[axis] {
                    self.position[axis] = 0;
                    self.position[axis - 1] += 1;
                }
            }
        }
    }
}
