//! JPEG, PNG, WebP and BMP files as pixel bytes in an input's layout.
//!
//! The steps follow Pillow, with which most models were trained: resizing is bicubic without aliasing,
//! alpha is dropped, and grey has the weights of BT.601.

use std::io::Cursor;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::{U8x3, U8x4};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer};
use image::metadata::Orientation;
use image::{DynamicImage, ImageBuffer, ImageDecoder, ImageReader, Limits};

use super::pixels::Frame;
use super::{ImageOptions, Resize, Slot};
use crate::model::schema::TensorType;
use crate::model::tensor::{Pool, Tensor};
use crate::support::error::{Error, Result, ensure, invalid};
use crate::support::limits;

pub fn read(file: &[u8], slot: &Slot, frame: Frame, options: &ImageOptions) -> Result<Tensor> {
    let (image, orientation) = decode(file)?;
    // Turning waits until the picture is small, so sizes are swapped until then.
    let turned = |[height, width]: [usize; 2]| {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        match orientation {
            Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH => [width, height],
            _ => [height, width],
        }
    };
    let mut shape = slot.shape.clone();
    let mut frame = frame;
    if let Some(axis) = frame.free_axis {
        frame.size = turned(size_of_image(&image));
        shape[axis..axis + 2].copy_from_slice(&frame.size);
    }
    let mut pixels = Pool::default().zeros(TensorType::UINT8, &shape)?;
    let mut image = resized(image, turned(frame.size), frame.channels == 4, options.resize)?;
    image.apply_orientation(orientation);
    paste(&image, frame, options.bgr, pixels.bytes_mut());
    Ok(pixels)
}

fn damaged(error: impl std::fmt::Display) -> Error {
    invalid!("the image cannot be decoded: {}", error.to_string().trim())
}

fn decode(file: &[u8]) -> Result<(DynamicImage, Orientation)> {
    let mut reader = ImageReader::new(Cursor::new(file)).with_guessed_format()?;
    ensure!(reader.format().is_some(), "it is not a JPEG, PNG, WebP or BMP image");
    // The decoder would paint the missing part grey.
    ensure!(!is_truncated_jpeg(file), "the image is truncated");
    let mut bounds = Limits::default();
    // A pixel has up to four channels of 16 bits.
    bounds.max_alloc = Some(8 * limits::IMAGE_PIXELS);
    reader.limits(bounds);
    let mut decoder = reader.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    ensure!(
        (1..=limits::IMAGE_PIXELS).contains(&(u64::from(width) * u64::from(height))),
        "the image is {width} by {height}; the limit is {} pixels",
        limits::IMAGE_PIXELS
    );
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    Ok((DynamicImage::from_decoder(decoder).map_err(damaged)?, orientation))
}

/// Whether no end marker follows the headers, which may hold a whole thumbnail.
fn is_truncated_jpeg(file: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let Some(mut rest) = file.strip_prefix(b"\xff\xd8") else { return false };
    while let &[0xff, marker @ 0xc0..=0xfe, high, low, ..] = rest
        && marker != START_OF_SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|marker| marker == b"\xff\xd9")
}

fn size_of_image(image: &DynamicImage) -> [usize; 2] {
    [image.height() as usize, image.width() as usize]
}

/// The image in RGB or RGBA, at the size `wanted`, or within it for a letterbox.
fn resized(
    image: DynamicImage,
    wanted: [usize; 2],
    alpha: bool,
    how: Resize,
) -> Result<DynamicImage> {
    let from = size_of_image(&image);
    let [height, width] = from.map(|x| x as f64);
    let [rows, columns] = wanted.map(|x| x as f64);
    let filter = ResizeAlg::Convolution(FilterType::CatmullRom);
    let mut options = ResizeOptions::new().resize_alg(filter).use_alpha(false);
    let mut to = wanted;
    match how {
        Resize::Stretch => {}
        Resize::Crop(fraction) => {
            let step = fraction * (height / rows).min(width / columns);
            let tall = (step * rows).min(height);
            let wide = (step * columns).min(width);
            options = options.crop((width - wide) / 2.0, (height - tall) / 2.0, wide, tall);
        }
        Resize::Letterbox => {
            let zoom = (rows / height).min(columns / width);
            to = [height, width].map(|side| ((side * zoom).round() as usize).max(1));
        }
    }
    let rows = to[0] as u32;
    let columns = to[1] as u32;
    let resized = if alpha {
        let bytes = resample::<U8x4>(&image.into_rgba8(), from, to, &options)?;
        ImageBuffer::from_raw(columns, rows, bytes).map(DynamicImage::ImageRgba8)
    } else {
        let bytes = resample::<U8x3>(&image.into_rgb8(), from, to, &options)?;
        ImageBuffer::from_raw(columns, rows, bytes).map(DynamicImage::ImageRgb8)
    };
    resized.ok_or_else(|| invalid!("the image cannot be resized to {columns} by {rows}"))
}

fn resample<P: PixelTrait>(
    bytes: &[u8],
    from: [usize; 2],
    to: [usize; 2],
    options: &ResizeOptions,
) -> Result<Vec<u8>> {
    let mut result = vec![0; to[0] * to[1] * size_of::<P>()];
    let source = TypedImageRef::<P>::from_buffer(from[1] as u32, from[0] as u32, bytes);
    let target = TypedImage::<P>::from_buffer(to[1] as u32, to[0] as u32, &mut result);
    Resizer::new()
        .resize_typed(&source.map_err(damaged)?, &mut target.map_err(damaged)?, options)
        .map_err(damaged)?;
    Ok(result)
}

/// Writes `image` to the middle of the frame.
fn paste(image: &DynamicImage, frame: Frame, bgr: bool, pixels: &mut [u8]) {
    let Frame { size: [height, width], channels, planar, .. } = frame;
    let [rows, columns] = size_of_image(image);
    let depth = channels.max(3);
    let (pixel_step, channel_step) = if planar { (1, height * width) } else { (channels, 1) };
    let corner = (height - rows) / 2 * width + (width - columns) / 2;
    for (y, row) in image.as_bytes().chunks_exact(columns * depth).enumerate() {
        for channel in 0..channels {
            let start = (corner + y * width) * pixel_step + channel * channel_step;
            let pairs = pixels[start..].chunks_mut(pixel_step).zip(row.chunks_exact(depth));
            let source = if bgr && channel < 3 { 2 - channel } else { channel };
            match channels {
                1 => pairs.for_each(|(to, from)| to[0] = grey(from)),
                _ => pairs.for_each(|(to, from)| to[0] = from[source]),
            }
        }
    }
}

fn grey(rgb: &[u8]) -> u8 {
    let weighted = rgb.iter().zip([299, 587, 114]).map(|(&x, weight)| u32::from(x) * weight);
    ((weighted.sum::<u32>() + 500) / 1000) as u8
}

#[cfg(test)]
mod tests {
    use image::codecs::png::PngEncoder;
    use image::{ExtendedColorType as Color, ImageEncoder};

    use super::*;

    fn png(bytes: &[u8], [height, width]: [u32; 2], color: Color, orientation: u8) -> Vec<u8> {
        let exif = [b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0", &[orientation][..], &[0; 7]];
        let mut file = Vec::new();
        let mut encoder = PngEncoder::new(&mut file);
        encoder.set_exif_metadata(exif.concat()).unwrap();
        encoder.write_image(bytes, width, height, color).unwrap();
        file
    }

    fn pixels(file: &[u8], shape: &[usize], resize: Resize, bgr: bool) -> Vec<u8> {
        let slot = Slot { shape: shape.into(), ..Slot::default() };
        let options = ImageOptions { resize, bgr, normalize: None };
        read(file, &slot, Frame::of(&slot).unwrap(), &options).unwrap().bytes().to_vec()
    }

    #[test]
    fn channels_go_where_the_input_has_them() {
        let file = png(&[10, 20, 30, 0].repeat(25), [5, 5], Color::Rgba8, 1);
        let read = |shape, bgr| pixels(&file, shape, Resize::Stretch, bgr);
        assert_eq!(read(&[1, 2, 2, 3], false), [10, 20, 30].repeat(4));
        assert_eq!(read(&[1, 3, 2, 2], true), [[30; 4], [20; 4], [10; 4]].concat());
        assert_eq!(read(&[1, 2, 2, 4], true), [30, 20, 10, 0].repeat(4));
        assert_eq!(read(&[1, 2, 2, 1], false), [18; 4]);
    }

    #[test]
    fn sixteen_bits_are_scaled() {
        let file = png(&[0x40; 8], [2, 2], Color::L16, 1);
        assert_eq!(pixels(&file, &[1, 2, 2, 3], Resize::Stretch, false), [0x40; 12]);
    }

    #[test]
    fn exif_turns_the_picture() {
        let file = png(&[1, 2, 3, 4, 5, 6], [2, 3], Color::L8, 6);
        assert_eq!(pixels(&file, &[1, 3, 2, 1], Resize::Stretch, false), [4, 1, 5, 2, 6, 3]);
    }

    #[test]
    fn crops_and_letterboxes_are_centred() {
        let file = png(&[1, 2, 3, 4, 5, 6, 7, 8], [2, 4], Color::L8, 1);
        assert_eq!(pixels(&file, &[1, 2, 2, 1], Resize::Crop(1.0), false), [2, 3, 6, 7]);
        let boxed = pixels(&file, &[1, 4, 4, 1], Resize::Letterbox, false);
        assert_eq!(boxed, [[0; 4], [1, 2, 3, 4], [5, 6, 7, 8], [0; 4]].concat());
    }
}
