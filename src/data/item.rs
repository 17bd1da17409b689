//! One file, array or tensor that holds samples, before it is read.

use std::fmt::{self, Display};
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use super::array::Array;
use super::{ImageOptions, Slot, npy, rows, sound};
use crate::model::tensor::{Tensor, map_file};
use crate::support::error::{Result, ensure};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Format {
    Table,
    Raw,
    Sound,
    NumPy,
    Image,
}

impl Format {
    pub const KNOWN: &str = ".npy, .npz, JPEG, PNG, WebP, BMP, WAV, .bin, CSV or TSV";

    pub fn by_extension(path: &Path) -> Option<Self> {
        Some(match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "npy" | "npz" => Self::NumPy,
            "jpg" | "jpeg" | "jpe" | "jfif" | "png" | "webp" | "bmp" => Self::Image,
            "wav" | "wave" => Self::Sound,
            "bin" | "raw" => Self::Raw,
            "csv" | "tsv" => Self::Table,
            _ => return None,
        })
    }

    /// For pipes, and other files without a telling name.
    pub fn by_contents(bytes: &[u8]) -> Option<Self> {
        let starts = |magic: &[u8]| bytes.starts_with(magic);
        let riff = if starts(b"RIFF") { bytes.get(8..12) } else { None };
        let is_text = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
        if starts(npy::MAGIC) || starts(b"PK") {
            Some(Self::NumPy)
        } else if starts(b"\xff\xd8\xff") || starts(b"\x89PNG") || riff == Some(b"WEBP") {
            Some(Self::Image)
        } else if riff == Some(b"WAVE") {
            Some(Self::Sound)
        } else {
            bytes.iter().take(1024).all(is_text).then_some(Self::Table)
        }
    }
}

#[derive(Clone, Debug)]
pub enum Item {
    Stacked(Tensor),
    /// Exactly one sample, with its place among those given.
    Sample(usize, Tensor),
    File(File),
}

#[derive(Clone, Debug)]
pub struct File {
    pub path: Arc<Path>,
    pub format: Format,
    /// The contents of a file that the user named, which may be a pipe. Those in folders are
    /// mapped on demand, as a process can map only so many.
    pub held: Option<Bytes>,
    /// The position and the name of an array in an `.npz` file.
    pub member: Option<(usize, String)>,
}

impl File {
    pub fn bytes(&self) -> Result<Bytes> {
        self.held.clone().map_or_else(|| map_file(&self.path), Ok)
    }

    /// The array in an `.npy` file or `.npz` member.
    pub(super) fn numpy(&self, bytes: Bytes) -> Result<Array> {
        match self.member {
            Some((index, _)) => npy::read_member(bytes, index),
            None => npy::read(bytes),
        }
    }
}

impl Item {
    /// The name of the array in its archive, or else of the file without its extension.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::File(File { member: Some((_, name)), .. }) => Some(name),
            Self::File(file) => file.path.file_stem()?.to_str(),
            _ => None,
        }
    }

    pub fn format(&self) -> Option<Format> {
        if let Self::File(file) = self { Some(file.format) } else { None }
    }

    pub fn is_array(&self) -> bool {
        matches!(self.format(), None | Some(Format::NumPy))
    }

    /// Reads the item. Formats that do not state a shape and a type take those of `slot`.
    pub(super) fn open(&self, slot: &Slot, images: &ImageOptions) -> Result<Array> {
        let file = match self {
            Self::Stacked(tensor) | Self::Sample(_, tensor) => {
                return Ok(Array::of(tensor.clone()));
            }
            Self::File(file) => file,
        };
        let bytes = file.bytes()?;
        match file.format {
            Format::NumPy => file.numpy(bytes),
            Format::Image => image(&bytes, slot, images).map(Array::of),
            Format::Sound => sound::read(bytes, slot),
            Format::Raw => raw(bytes, slot),
            Format::Table => rows::read(&bytes, slot),
        }
        .map_err(|error| error.at(self))
    }
}

#[cfg(feature = "images")]
fn image(file: &[u8], slot: &Slot, images: &ImageOptions) -> Result<Tensor> {
    super::picture::read(file, slot, super::pixels::Frame::for_images(slot, images)?, images)
}

#[cfg(not(feature = "images"))]
fn image(_: &[u8], _: &Slot, _: &ImageOptions) -> Result<Tensor> {
    Err(crate::support::error::unsupported!("reading images needs the crate's `images` feature"))
}

/// Whole samples in the input's own type, with nothing between them.
fn raw(file: Bytes, slot: &Slot) -> Result<Array> {
    let dtype = slot.dtype;
    let size = file.len();
    let each = slot.dtype.bytes_for(&slot.shape)?;
    ensure!(
        size > 0 && size.is_multiple_of(each),
        "it has {size} bytes, but {slot} of {dtype}, which is {each} bytes a sample; save data of \
         another type as .npy"
    );
    let mut array = Array::lazy(dtype, &[&[size / each], &slot.shape[..]].concat(), || Ok(file));
    array.notice = Some(format!("read as little-endian {dtype}, the input's own type"));
    Ok(array)
}

impl Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stacked(_) => write!(f, "the array in memory"),
            Self::Sample(index, _) => write!(f, "sample {index}"),
            Self::File(File { path, member: None, .. }) => write!(f, "{}", path.display()),
            Self::File(File { path, member: Some((_, name)), .. }) => {
                write!(f, "{}[{name}]", path.display())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use super::*;
    use crate::model::schema::TensorType;

    /// A small file of each format that a parser of ours reads.
    fn specimens() -> Vec<(Format, Vec<u8>)> {
        let header = npy::header(TensorType::FLOAT32, &[2, 4]).unwrap();
        let elements = [0; 32];
        let mut archive = Vec::new();
        let mut wav = Cursor::new(Vec::new());
        let arrays = [("x".to_owned(), header.clone(), elements.to_vec().into())];
        npy::write_archive(&mut archive, &arrays).unwrap();
        let sample_format = hound::SampleFormat::Int;
        let spec =
            hound::WavSpec { channels: 2, sample_rate: 8000, bits_per_sample: 16, sample_format };
        let mut writer = hound::WavWriter::new(&mut wav, spec).unwrap();
        (0..16_i16).for_each(|x| writer.write_sample(x).unwrap());
        writer.finalize().unwrap();
        vec![
            (Format::NumPy, [&header[..], &elements].concat()),
            (Format::NumPy, archive),
            (Format::Sound, wav.into_inner()),
            (Format::Table, "t;a;b;c;d;label\r\n0;1,5;\"2\";3;4;é\n1;5;6;7;8;up\n".into()),
        ]
    }

    #[test]
    fn damaged_files_fail_without_a_panic() {
        let slot = Slot { shape: [1, 4][..].into(), sample_rate: Some(16_000), ..Slot::default() };
        let mut random = fastrand::Rng::with_seed(0);
        for (format, specimen) in specimens() {
            let read = |bytes: Vec<u8>| {
                let member = specimen.starts_with(b"PK").then(|| (0, String::new()));
                let file =
                    File { path: Path::new("").into(), format, held: Some(bytes.into()), member };
                Item::File(file).open(&slot, &ImageOptions::default())?.whole()
            };
            read(specimen.clone()).unwrap();
            let refusals = (0..3000).filter(|_| {
                let mut bytes = specimen.clone();
                for _ in 0..random.usize(1..4) {
                    let choices = [0, 0xff, b'9', b';', b'\n', random.u8(..)];
                    bytes[random.usize(..specimen.len())] = choices[random.usize(..choices.len())];
                }
                bytes.truncate(random.usize(..4 * specimen.len()));
                read(bytes).is_err()
            });
            assert!(refusals.count() > 0, "{format:?}");
        }
    }
}
