//! Pooling, in two passes: down the window's rows as flat runs, then across its columns.

use super::simd::vectorized;
use super::window::Slide;
use crate::model::tensor::{Element, Pool};
use crate::support::error::Result;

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
        let taps = slide.taps_inside(output);
        let corner = output * slide.stride;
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives the sum and the count in one number.
    struct Census;

    impl Reduction<i32> for Census {
        type Total = i32;
        const EMPTY: i32 = 0;

        fn lift(x: i32) -> i32 {
            x
        }

        fn join(a: i32, b: i32) -> i32 {
            a + b
        }

        fn finish(&self, total: i32, count: usize) -> i32 {
            100 * total + count as i32
        }
    }

    #[test]
    fn windows_hold_what_plain_loops_visit() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let batch = rng.usize(1..3);
            let channels = rng.usize(1..20);
            let same = rng.bool();
            let [down, across] = [(); 2].map(|()| {
                let len = rng.usize(1..12);
                let taps = rng.usize(1..6);
                Slide::new(len, if same { taps } else { taps.min(len) }, rng.i32(1..5), 1, same)
                    .unwrap()
            });
            let shape = (batch, down.input, across.input, channels);
            let images = ndarray::Array4::from_shape_simple_fn(shape, || rng.i32(0..100));
            let shape = (batch, down.output, across.output, channels);
            let expected = ndarray::Array4::from_shape_fn(shape, |(n, y, x, c)| {
                let taps = ndarray::indices([down.taps, across.taps]).into_iter();
                let pixel = |(i, j)| Some(images[[n, down.source(y, i)?, across.source(x, j)?, c]]);
                taps.filter_map(pixel).map(|value| 100 * value + 1).sum()
            });
            let mut found = vec![0; expected.len()];
            let images = images.as_slice().unwrap();
            let geometry = ([down, across], channels);
            reduce_windows(&Census, geometry, images, &mut found, &mut Pool::default()).unwrap();
            assert_eq!(Some(&found[..]), expected.as_slice());
        }
    }
}
