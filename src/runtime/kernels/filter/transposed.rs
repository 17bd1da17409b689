//! Transposed convolution, as an ordinary one with a set of channels for each phase of the stride.
//!
//! Output position `o` lies in cell `(o + pad) / stride`, at phase `(o + pad) % stride`. All phases
//! of a cell read the same few inputs, each through its own taps.

use fearless_simd::Level;
use ndarray::{ArrayView2, ArrayViewMut2, indices, s};

use super::conv::Conv;
use super::{Ends, Geometry, Sink};
use crate::model::tensor::{Element, Pool, element_count};
use crate::runtime::kernels::gemm::Arithmetic;
use crate::runtime::kernels::window::Slide;
use crate::support::error::{Result, ensure, invalid};

/// How many times its size a filter may grow, as zeros fill the phases that no tap reaches.
const MOST_SPREAD: usize = 1024;

pub struct Transposed<A: Arithmetic>(Conv<A>);

/// The ordinary convolution that gives one pixel for each cell.
fn cells(geometry: &Geometry) -> Geometry {
    let slides = geometry.slides.map(|slide| {
        let taps = slide.span().div_ceil(slide.stride);
        let output = (slide.input + slide.pad).div_ceil(slide.stride);
        Slide { input: slide.output, output, taps, stride: 1, dilation: 1, pad: taps - 1 }
    });
    let [deep, down, across] = geometry.slides.map(|slide| slide.stride);
    let outputs = element_count(&[deep, down, across, geometry.outputs]);
    Geometry { slides, outputs, transposed: false, ..*geometry }
}

/// The place of `position` in a row-major box of `extents`.
fn flatten(position: [usize; 3], extents: [usize; 3]) -> usize {
    (position[0] * extents[1] + position[1]) * extents[2] + position[2]
}

impl<A: Arithmetic> Transposed<A> {
    pub fn new(
        level: Level,
        geometry: &Geometry,
        weights: ArrayView2<A::Weight>,
        ends: Ends<A>,
    ) -> Result<Self> {
        let Geometry { slides, inputs, outputs, .. } = *geometry;
        let cells = cells(geometry);
        let window = cells.slides.map(|s| s.taps);
        let strides = slides.map(|s| s.stride);
        let shape = [cells.outputs, window[0], window[1], window[2], inputs];
        ensure!(
            element_count(&shape) <= weights.len().max(1 << 10).saturating_mul(MOST_SPREAD),
            "its strides {strides:?} or its dilations are far too long for its filter"
        );
        let mut spread = Pool::default().zeros(A::Weight::TYPE, &shape)?;
        let shape = (cells.outputs, cells.taps() * inputs);
        let mut spread =
            ArrayViewMut2::from_shape(shape, spread.cast_mut()).map_err(|e| invalid!("{e}"))?;
        for (index, tap) in indices(slides.map(|slide| slide.taps)).into_iter().enumerate() {
            let reach = |axis: usize| <[usize; 3]>::from(tap)[axis] * slides[axis].dilation;
            let phase = flatten([0, 1, 2].map(|axis| reach(axis) % strides[axis]), strides);
            let place = [0, 1, 2].map(|axis| window[axis] - 1 - reach(axis) / strides[axis]);
            let column = phase * outputs;
            let row = flatten(place, window) * inputs;
            let weights = weights.slice(s![index * inputs..(index + 1) * inputs, ..]);
            spread.slice_mut(s![column..column + outputs, row..row + inputs]).assign(&weights.t());
        }
        let ends = Ends { bias: ends.bias.repeat(cells.outputs / outputs), ..ends };
        Conv::new(level, &cells, spread.t(), ends).map(Self)
    }

    pub fn run(
        &self,
        geometry: &Geometry,
        images: &[A::Input],
        zero: A::Input,
        sink: &mut Sink<A::Sum>,
        pool: &mut Pool,
    ) -> Result<()> {
        let Geometry { batch, slides, outputs, .. } = *geometry;
        let cells = cells(geometry);
        let grid = cells.slides.map(|s| s.output);
        let strides = slides.map(|s| s.stride);
        let mut sums =
            pool.tensor(A::Sum::TYPE, &[batch, grid[0], grid[1], grid[2], cells.outputs])?;
        self.0.run(&cells, images, zero, &mut Sink::Store(sums.cast_mut()), pool)?;

        // The phases along the width are adjacent, so each cell gives one run of an output row.
        let [deep, down, across] = slides;
        let run = across.stride * outputs;
        let row_len = across.input * outputs;
        let mut spare = pool.tensor(A::Sum::TYPE, &[row_len])?;
        let rows = indices([batch, deep.input, down.input]).into_iter();
        for (row, (image, z, y)) in rows.enumerate() {
            let z = z + deep.pad;
            let y = y + down.pad;
            let cell = flatten([image * grid[0] + z / deep.stride, y / down.stride, 0], grid);
            let phase = flatten([z % deep.stride, y % down.stride, 0], strides);
            let first = (cell + across.pad / across.stride) * cells.outputs + phase * outputs;
            sink.emit(row * row_len, row_len, &mut spare, |mut to| {
                let mut skip = across.pad % across.stride * outputs;
                for cell in sums.cast()[first..].chunks(cells.outputs) {
                    let len = (run - skip).min(to.len());
                    let (filled, rest) = to.split_at_mut(len);
                    filled.copy_from_slice(&cell[skip..skip + len]);
                    to = rest;
                    skip = 0;
                    if to.is_empty() {
                        break;
                    }
                }
            });
        }
        pool.recycle(sums);
        pool.recycle(spare);
        Ok(())
    }
}
