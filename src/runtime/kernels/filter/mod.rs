//! Weights that slide over images: dense layers and every kind of convolution.
//!
//! Images are `[batch, depth, height, width, channels]`. A [`Filter`] gives raw sums, in either
//! [`Arithmetic`], and hands them on in blocks while they are still in cache.

mod blockwise;
mod conv;
mod depthwise;
mod dynamic;
mod integer;
mod requantize;
#[cfg(test)]
mod tests;
mod transposed;
mod unpacked;
mod winograd;

use fearless_simd::Level;
use ndarray::ArrayView2;

pub use blockwise::BlockwiseFilter;
pub use dynamic::{DynamicFilter, InputScales};
pub use integer::IntegerFilter;
pub use requantize::{Requantizer, Rule};
pub use unpacked::UnpackedFilter;
pub use winograd::WinogradFilter;

use super::gemm::Arithmetic;
use super::window::Slide;
use crate::model::tensor::{Element, Pool, Tensor};
use crate::support::error::Result;
use conv::Conv;
use depthwise::Depthwise;
use transposed::Transposed;

/// The sizes of one call. None of them is zero, apart from the batch and the images' axes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Geometry {
    pub batch: usize,
    pub slides: [Slide; 3],
    /// Channels in.
    pub inputs: usize,
    /// Channels out.
    pub outputs: usize,
    /// Whether data flows from the slides' outputs to their inputs.
    pub transposed: bool,
}

impl Geometry {
    /// A dense layer: one image that is `rows` pixels wide, under a window of one pixel.
    pub fn dense(rows: usize, inputs: usize, outputs: usize) -> Self {
        let slides = [1, 1, rows].map(Slide::pointwise);
        Self { batch: 1, slides, inputs, outputs, transposed: false }
    }

    /// Whether a filter made for this geometry also serves `other`, of the same layer.
    pub fn shares_filters_with(&self, other: &Self) -> bool {
        let key =
            |it: &Self| (it.inputs, it.outputs, it.slides[0], it.slides.map(|slide| slide.taps));
        key(self) == key(other)
    }

    /// The rows of a dense layer that does the same with weights of the given depth, if one does.
    pub fn dense_rows(&self, depth: usize) -> Option<usize> {
        let is_pointwise = |slide: &Slide| *slide == Slide::pointwise(slide.input);
        let is_dense = depth == self.inputs && self.slides.iter().all(is_pointwise);
        (is_dense && !self.transposed).then(|| self.batch * self.pixels(true))
    }

    pub fn taps(&self) -> usize {
        self.slides.iter().map(|slide| slide.taps).product()
    }

    /// The elements of one image that comes in.
    pub fn input_len(&self) -> usize {
        self.pixels(self.transposed) * self.inputs
    }

    /// The elements of one image that goes out.
    pub fn output_len(&self) -> usize {
        self.pixels(!self.transposed) * self.outputs
    }

    fn pixels(&self, outputs: bool) -> usize {
        self.slides.iter().map(|slide| if outputs { slide.output } else { slide.input }).product()
    }
}

/// What every sum starts from and ends within.
pub struct Ends<A: Arithmetic> {
    /// One for each output channel.
    pub bias: Vec<A::Sum>,
    pub bounds: [A::Sum; 2],
}

impl<A: Arithmetic> Ends<A> {
    pub fn none(outputs: usize) -> Self {
        Self { bias: vec![bytemuck::Zeroable::zeroed(); outputs], bounds: A::UNBOUNDED }
    }
}

/// Where sums go.
pub enum Sink<'a, T> {
    /// Straight into the whole output.
    Store(&'a mut [T]),
    /// To a function, in blocks of whole pixels, each with its offset in the output.
    Finish(&'a mut dyn FnMut(usize, &[T])),
}

impl<T: Element> Sink<'_, T> {
    /// Has `fill` compute `len` sums from offset `at`. It gets as many as `spare` holds, and may
    /// spoil those past `len`, so blocks must come in order.
    fn emit(&mut self, at: usize, len: usize, spare: &mut Tensor, fill: impl FnOnce(&mut [T])) {
        let spare = spare.cast_mut();
        if let Self::Store(output) = self
            && let Some(block) = output.get_mut(at..at + spare.len())
        {
            return fill(block);
        }
        fill(spare);
        match self {
            Self::Store(output) => output[at..at + len].copy_from_slice(&spare[..len]),
            Self::Finish(finish) => finish(at, &spare[..len]),
        }
    }
}

/// Weights, packed for one way of sliding.
pub enum Filter<A: Arithmetic> {
    Conv(Conv<A>),
    Depthwise(Depthwise<A>),
    Transposed(Transposed<A>),
}

impl<A: Arithmetic> Filter<A> {
    /// `weights` are `[taps * inputs / groups, outputs]`, with the channel running fastest down a
    /// column. The groups must divide the outputs, and a transposed filter has just one.
    pub fn new(
        level: Level,
        geometry: &Geometry,
        weights: ArrayView2<A::Weight>,
        ends: Ends<A>,
    ) -> Result<Self> {
        let is_flat = geometry.slides[0] == Slide::pointwise(1);
        Ok(if geometry.transposed {
            Self::Transposed(Transposed::new(level, geometry, weights, ends)?)
        } else if is_flat && geometry.inputs > 1 && weights.nrows() == geometry.taps() {
            Self::Depthwise(Depthwise::new(level, weights, ends)?)
        } else {
            Self::Conv(Conv::new(level, geometry, weights, ends)?)
        })
    }

    /// Sums the weights times `images - zero`. Only the batch and the size of the images may differ
    /// from the geometry that the filter was made for.
    pub fn run(
        &self,
        geometry: &Geometry,
        images: &[A::Input],
        zero: A::Input,
        mut sink: Sink<A::Sum>,
        pool: &mut Pool,
    ) -> Result<()> {
        match self {
            Self::Conv(conv) => conv.run(geometry, images, zero, &mut sink, pool),
            Self::Depthwise(depthwise) => depthwise.run(geometry, images, zero, &mut sink, pool),
            Self::Transposed(transposed) => transposed.run(geometry, images, zero, &mut sink, pool),
        }
    }
}

/// `values` over and over, as a table for a flat run of pixels: long enough to be worth a loop, and
/// where that is cheap, a whole number of vectors.
fn periodic<T: Copy>(values: impl Iterator<Item = T> + Clone, channels: usize) -> Vec<T> {
    const WORTH_A_LOOP: usize = 256;
    let fills = |pixels: &usize| (pixels * channels).is_multiple_of(64) || channels >= WORTH_A_LOOP;
    let pixels = (WORTH_A_LOOP.div_ceil(channels)..).find(fills).unwrap_or(1);
    Vec::from_iter(values.cycle().take(channels)).repeat(pixels)
}
