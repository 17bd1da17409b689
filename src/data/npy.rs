//! NumPy's `.npy` format, and `.npz`, which is a zip archive of such files.
//!
//! Headers are read by hand: a general parser of Python literals would recurse on hostile input.

use std::io::{self, Cursor, Read, Write};

use bytes::Bytes;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::array::{Array, Spool};
use crate::model::schema::TensorType as T;
use crate::model::tensor::Shape;
use crate::support::error::{Error, Result, ensure, invalid, unsupported};
use crate::support::limits;

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// Far more than the header of any array of plain numbers.
const LONGEST_HEADER: u64 = 4096;

#[rustfmt::skip]
const TYPES: [(&str, T); 13] = [
    ("f2", T::FLOAT16), ("f4", T::FLOAT32), ("f8", T::FLOAT64), ("c8", T::COMPLEX64),
    ("i1", T::INT8), ("i2", T::INT16), ("i4", T::INT32), ("i8", T::INT64),
    ("u1", T::UINT8), ("u2", T::UINT16), ("u4", T::UINT32), ("u8", T::UINT64), ("b1", T::BOOL),
];

struct Header {
    dtype: T,
    shape: Shape,
    fortran: bool,
    big_endian: bool,
    /// Where the elements start.
    end: usize,
}

impl Header {
    /// Reads the header from the start of a file of `size` bytes.
    fn parse(start: &[u8], size: u64) -> Result<Self> {
        let damaged = || invalid!("not a NumPy array: the header is missing or damaged");
        let (at, len) = match start.strip_prefix(MAGIC) {
            Some(&[1, _, a, b, ..]) => (10, u32::from_le_bytes([a, b, 0, 0])),
            Some(&[2 | 3, _, a, b, c, d, ..]) => (12, u32::from_le_bytes([a, b, c, d])),
            _ => return Err(damaged()),
        };
        let text = String::from_utf8_lossy(start[at..].get(..len as usize).ok_or_else(damaged)?);
        let field = |key: &str| {
            let value = text.split_once(key).and_then(|(_, rest)| rest.split_once(':'));
            value.map(|(_, value)| value.trim_start()).ok_or_else(damaged)
        };
        ensure!(
            !field("descr")?.starts_with('['),
            "it holds records, not a plain array of numbers"
        );
        let descr = field("descr")?.split(['\'', '"']).nth(1).ok_or_else(damaged)?;
        let code = descr.trim_start_matches(['<', '>', '|', '=']);
        ensure!(code != "O", "it holds pickled Python objects; save plain arrays of numbers");
        let known = TYPES.iter().find(|(name, _)| *name == code);
        let (axes, _) = field("shape")?.split_once(')').ok_or_else(damaged)?;
        let axes = axes.split(['(', ',', ' ', 'L']).filter(|axis| !axis.is_empty());
        let header = Self {
            dtype: known.ok_or_else(|| unsupported!("its type `{descr}` is not a number"))?.1,
            shape: axes.map(str::parse).collect::<Result<_, _>>().map_err(|_| damaged())?,
            fortran: field("fortran_order")?.starts_with("True"),
            big_endian: descr.starts_with('>'),
            end: at + len as usize,
        };
        let Self { dtype, shape, end, .. } = &header;
        ensure!(shape.len() <= limits::RANK, "it is past the limit of {} axes", limits::RANK);
        ensure!(
            (dtype.bytes_for(shape)? + end) as u64 <= size,
            "the file is truncated: {size} bytes cannot hold {dtype} {shape:?}"
        );
        Ok(header)
    }

    /// The array, given a way to load the whole file.
    fn array(self, file: impl FnOnce() -> Result<Bytes> + Send + 'static) -> Array {
        let elements = move || file().map(|file| file.slice(self.end.min(file.len())..));
        let mut array = Array::lazy(self.dtype, &self.shape, elements);
        array.fortran = self.fortran;
        array.big_endian = self.big_endian;
        array
    }
}

pub(super) fn read(file: Bytes) -> Result<Array> {
    Ok(Header::parse(&file, file.len() as u64)?.array(|| Ok(file)))
}

fn damaged(error: impl std::fmt::Display) -> Error {
    invalid!("the .npz archive is truncated or damaged: {error}")
}

/// The position and the name of each array in an `.npz` file.
pub(super) fn members(file: &[u8]) -> Result<Vec<(usize, String)>> {
    let archive = ZipArchive::new(Cursor::new(file)).map_err(damaged)?;
    let array = |index| {
        let name = archive.name_for_index(index)?.ok()?;
        Some((index, name.strip_suffix(".npy")?.to_owned()))
    };
    let members: Vec<_> = (0..archive.len()).filter_map(array).collect();
    ensure!(!members.is_empty(), "the archive holds no .npy arrays; if it holds files, unpack it");
    Ok(members)
}

/// A stored member is a view of the file. A compressed one is unzipped once, into a [`Spool`].
pub(super) fn read_member(file: Bytes, index: usize) -> Result<Array> {
    let mut archive = ZipArchive::new(Cursor::new(file.clone())).map_err(damaged)?;
    let member = archive.by_index(index).map_err(damaged)?;
    let size = member.size();
    if let (CompressionMethod::Stored, Some(start)) = (member.compression(), member.data_start()) {
        let end = start.checked_add(size).filter(|&end| end <= file.len() as u64);
        let end = end.ok_or_else(|| damaged("an array runs past its end"))?;
        return read(file.slice(start as usize..end as usize));
    }
    ensure!(
        size <= limits::UNZIPPED_BYTES,
        "it is past the limit of {} GiB unzipped; save it uncompressed, or in several files",
        limits::UNZIPPED_BYTES >> 30
    );
    let mut start = Vec::new();
    member.take(LONGEST_HEADER).read_to_end(&mut start).map_err(damaged)?;
    Ok(Header::parse(&start, size)?.array(move || {
        let mut spool = Spool::default();
        // Asking for one byte more makes the reader reach the end, where it checks the checksum.
        io::copy(&mut archive.by_index(index).map_err(damaged)?.take(size + 1), &mut spool)?;
        spool.into_bytes()
    }))
}

/// The header of a row-major, little-endian array.
pub fn header(dtype: T, shape: &[usize]) -> Result<Vec<u8>> {
    let code = TYPES.iter().find(|(_, known)| *known == dtype);
    let code = code.ok_or_else(|| unsupported!("NumPy has no type for {dtype}"))?.0;
    let axes: String = shape.iter().map(|axis| format!("{axis},")).collect();
    let text = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({axes}), }}");
    let len = (text.len() + 11).next_multiple_of(64) - 10;
    let text = format!("{text:0$}\n", len - 1);
    Ok([MAGIC, &[1, 0], &(len as u16).to_le_bytes(), text.as_bytes()].concat())
}

/// Writes an uncompressed `.npz` file. Each array has a name, a [`header`] and its elements.
pub fn write_archive(out: impl Write, arrays: &[(String, Vec<u8>, Bytes)]) -> io::Result<()> {
    let mut archive = ZipWriter::new_stream(io::BufWriter::new(out));
    for (name, header, elements) in arrays {
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::Stored)
            .large_file(elements.len() >= 1 << 31);
        archive.start_file(format!("{name}.npy"), options)?;
        archive.write_all(header)?;
        archive.write_all(elements)?;
    }
    archive.finish()?.flush()
}
