//! Resizing NHWC images, with the sample positions of LiteRT's reference kernels.

use super::simd::vectorized;

/// How the pixels along one axis of the output lie on the input. Both lengths are positive.
#[derive(Clone, Copy)]
pub struct Sampling {
    pub from: usize,
    pub to: usize,
    pub align_corners: bool,
    pub half_pixel_centers: bool,
}

/// The two neighbours of a position, and the weight of the second.
#[derive(Clone, Copy)]
pub struct Tap<W> {
    low: usize,
    high: usize,
    weight: W,
}

impl Sampling {
    /// The weights of [`Self::fixed_tap`] are in steps of one over this.
    pub const ONE: i64 = 1024;

    fn spans(self) -> (usize, usize) {
        let ends = usize::from(self.align_corners && self.to > 1);
        (self.from - ends, self.to - ends)
    }

    fn offset(self) -> f32 {
        if self.half_pixel_centers { 0.5 } else { 0.0 }
    }

    fn position(self, index: usize) -> f32 {
        let (from, to) = self.spans();
        (index as f32 + self.offset()) * (from as f32 / to as f32)
    }

    fn pixel(self, index: i64) -> usize {
        (index.max(0) as usize).min(self.from - 1)
    }

    pub fn nearest(self, index: usize) -> usize {
        let position = self.position(index);
        self.pixel(if self.align_corners { position.round() } else { position } as i64)
    }

    pub fn tap(self, index: usize) -> Tap<f32> {
        let position = self.position(index) - self.offset();
        let low = self.pixel(position as i64);
        let high = self.pixel(position.ceil() as i64);
        Tap { low, high, weight: position - low as f32 }
    }

    pub fn fixed_tap(self, index: usize) -> Tap<i64> {
        let (from, to) = self.spans();
        let step = (Self::ONE * from as i64 + to as i64 / 2) / to as i64;
        let start = if self.half_pixel_centers { step / 2 - Self::ONE / 2 } else { 0 };
        let position = start + index as i64 * step;
        let [low, high] = [0, Self::ONE - 1].map(|up| self.pixel((position + up) / Self::ONE));
        Tap { low, high, weight: position - Self::ONE * low as i64 }
    }
}

/// Copies the nearest pixel, of `pixel` bytes. Neither image may be empty.
pub fn nearest(input: &[u8], output: &mut [u8], pixel: usize, [rows, columns]: [Sampling; 2]) {
    let from_row = columns.from * pixel;
    let to_row = columns.to * pixel;
    let images = input.chunks_exact(rows.from * from_row);
    for (image, resized) in images.zip(output.chunks_exact_mut(rows.to * to_row)) {
        for y in 0..rows.to {
            if y > 0 && rows.nearest(y) == rows.nearest(y - 1) {
                resized.copy_within((y - 1) * to_row..y * to_row, y * to_row);
                continue;
            }
            let row = &image[rows.nearest(y) * from_row..];
            for (x, target) in resized[y * to_row..][..to_row].chunks_exact_mut(pixel).enumerate() {
                target.copy_from_slice(&row[columns.nearest(x) * pixel..][..pixel]);
            }
        }
    }
}

/// Writes `blend([top left, bottom left, top right, bottom right], down, right)` to each element.
/// Neither image may be empty.
pub fn bilinear<T: Copy, W: Copy>(
    input: &[T],
    output: &mut [T],
    channels: usize,
    [rows, columns]: [Sampling; 2],
    tap: fn(Sampling, usize) -> Tap<W>,
    blend: impl Fn([T; 4], W, W) -> T + Copy,
) {
    /// Taps are worked out for this many columns at a time, which bounds their memory.
    const STRIP: usize = 1024;
    let from_row = columns.from * channels;
    let to_row = columns.to * channels;
    for start in (0..columns.to).step_by(STRIP) {
        let taps: Vec<_> = (start..columns.to).take(STRIP).map(|x| tap(columns, x)).collect();
        for (index, resized) in output.chunks_exact_mut(to_row).enumerate() {
            let first_row = index / rows.to * rows.from;
            let y = tap(rows, index % rows.to);
            let [top, bottom] = [y.low, y.high].map(|row| &input[(first_row + row) * from_row..]);
            let targets = resized[start * channels..].chunks_exact_mut(channels).zip(&taps);
            vectorized(
                #[inline(always)]
                move || {
                    for (target, x) in targets {
                        let left = x.low * channels;
                        let right = x.high * channels;
                        let a = &top[left..][..channels];
                        let b = &bottom[left..][..channels];
                        let c = &top[right..][..channels];
                        let d = &bottom[right..][..channels];
                        for (i, target) in target[..channels].iter_mut().enumerate() {
                            *target = blend([a[i], b[i], c[i], d[i]], y.weight, x.weight);
                        }
                    }
                },
            );
        }
    }
}
