//! How an input holds a picture, and how pixel bytes become its values.

use super::{ImageOptions, Normalization, Slot};
use crate::model::schema::TensorType;
use crate::model::tensor::{Pool, Tensor};
use crate::runtime::kernels::simd::vectorized;
use crate::support::error::{Result, ensure, invalid};

/// The picture in one sample of an input.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Frame {
    /// Height and width.
    pub size: [usize; 2],
    /// Grey, RGB or RGBA.
    pub channels: usize,
    /// Whether channels come first.
    pub planar: bool,
    /// The axis of the height, if the model leaves the size to each picture.
    pub free_axis: Option<usize>,
}

impl Frame {
    /// None if one sample of `slot` cannot be a single picture.
    pub fn of(slot: &Slot) -> Option<Self> {
        let fixed = |axis| !slot.is_open(axis);
        let (axis, size, channels, planar) = match slot.shape[..] {
            [1, h, w, c @ (1 | 3 | 4)] if fixed(3) => (1, [h, w], c, false),
            [1, c @ (1 | 3 | 4), h, w] => (2, [h, w], c, true),
            [h @ (2..), w, c @ (1 | 3 | 4)] => (0, [h, w], c, false),
            [c @ (1 | 3), h @ (2..), w @ (2..)] => (1, [h, w], c, true),
            // Dense networks take a square of grey pixels in one row.
            [1, len @ (16..)] if len.isqrt().pow(2) == len && fixed(1) => {
                (0, [len.isqrt(); 2], 1, false)
            }
            _ => return None,
        };
        let is_free = size == [1, 1] && slot.is_open(axis) && slot.is_open(axis + 1);
        let frame = Self { size, channels, planar, free_axis: is_free.then_some(axis) };
        (is_free || size.iter().all(|&side| side > 1)).then_some(frame)
    }

    /// The frame of an input that is to be given image files.
    pub fn for_images(slot: &Slot, images: &ImageOptions) -> Result<Self> {
        let frame = Self::of(slot).ok_or_else(|| invalid!("{slot}, which is not an image"))?;
        // A guess would ruin the model without any sign.
        ensure!(
            slot.takes_bytes() || slot.normalization(images).is_some(),
            "the model does not say which pixel values `{}` expects; give --normalize 0..1, -1..1, \
             0..255, imagenet or MEAN/STD, as in training",
            slot.name
        );
        Ok(frame)
    }

    /// `pixels`, which are bytes in this frame's layout, as float32.
    pub fn normalize(&self, pixels: &Tensor, by: Normalization) -> Result<Tensor> {
        /// A multiple of every channel count and every vector width.
        const PERIOD: usize = 48;
        let mut values = Pool::default().tensor(TensorType::FLOAT32, pixels.shape())?;
        let run = if self.planar { pixels.len() / self.channels } else { pixels.len() }.max(1);
        let runs = pixels.bytes().chunks(run).zip(values.cast_mut::<f32>().chunks_mut(run));
        for (plane, (bytes, values)) in runs.enumerate() {
            // Alpha is treated as the channel before it.
            let channel = |at: usize| if self.planar { plane } else { at % self.channels }.min(2);
            let [mean, std]: [[f32; PERIOD]; 2] =
                [by.mean, by.std].map(|each| std::array::from_fn(|at| each[channel(at)]));
            vectorized(
                #[inline(always)]
                || {
                    for (bytes, values) in bytes.chunks(PERIOD).zip(values.chunks_mut(PERIOD)) {
                        for (at, (&byte, value)) in bytes.iter().zip(values).enumerate() {
                            *value = (f32::from(byte) - mean[at]) / std[at];
                        }
                    }
                },
            );
        }
        Ok(values)
    }
}

impl Slot {
    /// Whether the input takes pixel bytes as they are, unless the user says otherwise.
    fn takes_bytes(&self) -> bool {
        self.dtype == TensorType::UINT8 || !self.is_real()
    }

    /// What is done to pixel bytes, going by the user and then by the model's metadata.
    pub fn normalization(&self, images: &ImageOptions) -> Option<Normalization> {
        if self.takes_bytes() { images.normalize } else { images.normalize.or(self.normalization) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(shape: &[usize], open: &[usize]) -> Option<Frame> {
        Frame::of(&Slot { shape: shape.into(), open: open.to_vec(), ..Slot::default() })
    }

    #[test]
    fn layouts_are_told_apart() {
        let cases: [(&[usize], _); 7] = [
            (&[1, 6, 8, 3], Some(([6, 8], 3, false))),
            (&[1, 3, 6, 8], Some(([6, 8], 3, true))),
            (&[1, 6, 8], Some(([6, 8], 1, true))),
            (&[1, 784], Some(([28, 28], 1, false))),
            (&[4, 6, 8, 3], None),
            (&[1, 6, 8, 16], None),
            (&[1, 640], None),
        ];
        for (shape, expected) in cases {
            assert_eq!(frame(shape, &[]).map(|f| (f.size, f.channels, f.planar)), expected);
        }
        assert_eq!(frame(&[1, 3, 1, 1], &[2, 3]).unwrap().free_axis, Some(2));
    }

    #[test]
    fn each_channel_has_its_own_mean() {
        let by = Normalization::new(&[1.0, 2.0, 3.0], &[2.0]).unwrap();
        let pixels = Tensor::new(&[75], &[5_u8; 75]).unwrap();
        let values = |shape| frame(shape, &[]).unwrap().normalize(&pixels, by).unwrap();
        assert_eq!(values(&[1, 5, 5, 3]).cast::<f32>(), [2.0, 1.5, 1.0].repeat(25));
        assert_eq!(values(&[1, 3, 5, 5]).cast::<f32>(), [[2.0; 25], [1.5; 25], [1.0; 25]].concat());
    }
}
