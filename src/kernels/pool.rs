//! Pooling, in two passes: down the window's rows as flat runs, then across its columns.

use super::simd::vectorized;
use super::window::Slide;
use crate::error::Result;
use crate::tensor::{Element, Pool};

/// A reduction of the part of a window that lies inside the image.
pub trait Reduction<T> {
    type Total: Element;
    const EMPTY: Self::Total;

    fn lift(x: T) -> Self::Total;
    fn join(a: Self::Total, b: Self::Total) -> Self::Total;
    /// The result for a window of `count` elements, which is not zero.
    fn finish(&self, total: Self::Total, count: usize) -> T;
}

/// Pools `[batch, height, width, channels]` images into `out`, which is not empty.
pub fn reduce_windows<T: Copy, R: Reduction<T>>(
    reduction: &R,
    ([down, across], channels): ([Slide; 2], usize),
    images: &[T],
    out: &mut [T],
    pool: &mut Pool,
) -> Result<()> {
    let row_len = across.input * channels;
    let mut scratch = pool.tensor(R::Total::TYPE, &[row_len + channels])?;
    let (columns, totals) = scratch.cast_mut::<R::Total>().split_at_mut(row_len);
    let inside = |slide: &Slide, output: usize| {
        let (taps, corner) = (slide.taps_inside(output), output * slide.stride);
        corner + taps.start - slide.pad..corner + taps.end - slide.pad
    };
    let windows = Vec::from_iter((0..across.output).map(|x| inside(&across, x)));
    vectorized(
        #[inline(always)]
        || {
            for (row, out) in out.chunks_mut(across.output * channels).enumerate() {
                let image = &images[row / down.output * down.input * row_len..];
                let lines = inside(&down, row % down.output);
                columns.fill(R::EMPTY);
                for line in image[lines.start * row_len..lines.end * row_len].chunks(row_len) {
                    for (total, &x) in columns.iter_mut().zip(line) {
                        *total = R::join(*total, R::lift(x));
                    }
                }
                for (window, out) in windows.iter().zip(out.chunks_mut(channels)) {
                    let pixels = &columns[window.start * channels..window.end * channels];
                    totals.copy_from_slice(&pixels[..channels]);
                    for pixel in pixels[channels..].chunks(channels) {
                        for (total, &x) in totals.iter_mut().zip(pixel) {
                            *total = R::join(*total, x);
                        }
                    }
                    let count = lines.len() * window.len();
                    for (out, &total) in out.iter_mut().zip(&*totals) {
                        *out = reduction.finish(total, count);
                    }
                }
            }
        },
    );
    pool.recycle(scratch);
    Ok(())
}
