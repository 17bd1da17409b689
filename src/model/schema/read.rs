//! Decoding. Every access is bounds-checked and charged to a budget, so that a small file whose
//! offsets all name one large table cannot expand without limit.

use std::fmt::Display;

use bytes::Bytes;
use flatbuffers::{Verifier, VerifierOptions};

use super::write::{Staged, Writer};
use super::{IDENTIFIER, Model};
use crate::support::error::{Error, Result, ensure, invalid, unsupported};

/// Decodes a model, and says how far into `file` its flatbuffer reaches.
pub fn decode(file: &Bytes) -> Result<(Model, usize)> {
    ensure!(
        file.get(4..8) == Some(IDENTIFIER.as_bytes()),
        "not a TFLite model: the identifier {IDENTIFIER} is missing from its first 8 bytes"
    );
    Reader::with(file, |reader| Ok((Element::read(reader, 0)?, reader.reach)))
}

/// A checked view of a flatbuffer.
pub struct Reader<'a> {
    file: &'a Bytes,
    verifier: Verifier<'a, 'a>,
    reach: usize,
}

/// Where the fields of one table lie.
pub struct Fields {
    start: usize,
    vtable: Bytes,
}

impl Fields {
    pub fn position(&self, slot: u16) -> Option<usize> {
        let entry = self.vtable.as_chunks().0.get(usize::from(slot))?;
        let offset = usize::from(u16::from_le_bytes(*entry));
        (offset != 0).then_some(self.start + offset)
    }
}

impl Reader<'_> {
    /// Runs `read` over `file`. The root table's offset is at position 0.
    pub fn with<T>(file: &Bytes, read: impl FnOnce(&mut Reader) -> Result<T>) -> Result<T> {
        // Writers share vtables and vectors, so a sound file is read more than once over.
        let budget = file.len().saturating_mul(8).min(1 << 30) + (1 << 20);
        let options = VerifierOptions { max_apparent_size: budget, ..Default::default() };
        read(&mut Reader { file, verifier: Verifier::new(&options, file), reach: 0 })
    }

    fn take(&mut self, at: usize, size: usize) -> Result<&[u8]> {
        self.verifier.range_in_buffer(at, size).map_err(|_| self.damaged(at))?;
        self.reach = self.reach.max(at + size);
        Ok(&self.file[at..at + size])
    }

    fn damaged(&self, at: usize) -> Error {
        invalid!(
            "the file is truncated or damaged: it has {} bytes, and cannot be read at byte {at}",
            self.file.len()
        )
    }

    fn follow(&mut self, at: usize) -> Result<usize> {
        Ok(at.saturating_add(<u32 as Element>::read(self, at)? as usize))
    }

    /// The start and the length of the vector whose offset is at `at`.
    fn vector(&mut self, at: usize, element_size: usize) -> Result<(usize, usize)> {
        let header = self.follow(at)?;
        let start = header.saturating_add(4);
        let count = <u32 as Element>::read(self, header)? as usize;
        let end = start.saturating_add(count.saturating_mul(element_size));
        if end > self.file.len() {
            return Err(self.damaged(end));
        }
        self.reach = self.reach.max(end);
        Ok((start, count))
    }

    /// Opens the table whose offset is at `at`, and refuses it if it uses more than `slots` slots.
    pub fn table(&mut self, at: usize, name: &str, slots: u16) -> Result<Fields> {
        let start = self.follow(at)?;
        let back = <i32 as Element>::read(self, start)?;
        let vtable =
            start.checked_add_signed(-(back as isize)).ok_or_else(|| self.damaged(start))?;
        let size = usize::from(<u16 as Element>::read(self, vtable)?).max(4);
        self.take(vtable, size)?;
        let fields = Fields { start, vtable: self.file.slice(vtable + 4..vtable + size) };
        match (slots..(size / 2) as u16).find(|&slot| fields.position(slot).is_some()) {
            Some(slot) => Err(newer(format_args!("field {slot} of {name}"))),
            None => Ok(fields),
        }
    }

    /// Opens the tables of the vector in `slot`, for a schema of which only a part is read.
    pub fn tables(&mut self, fields: &Fields, slot: u16) -> Result<Vec<Fields>> {
        let Some(at) = fields.position(slot) else { return Ok(Vec::new()) };
        let (start, count) = self.vector(at, 4)?;
        (0..count).map(|index| self.table(start + 4 * index, "", u16::MAX)).collect()
    }
}

pub(super) fn newer(what: impl Display) -> Error {
    unsupported!("the file uses {what}, which comes from a newer TFLite schema and would be lost")
}

/// What a vector can hold: a scalar, or an offset to something larger.
pub trait Element: Sized {
    const SIZE: usize;
    fn read(reader: &mut Reader, at: usize) -> Result<Self>;
    fn stage(&self, writer: &mut Writer) -> Staged;
}

/// What a table can hold.
pub trait Field: Sized {
    fn read(reader: &mut Reader, fields: &Fields, slot: u16) -> Result<Option<Self>>;
    fn stage(&self, writer: &mut Writer) -> Staged;
}

impl<T: Element> Field for T {
    fn read(reader: &mut Reader, fields: &Fields, slot: u16) -> Result<Option<Self>> {
        fields.position(slot).map(|at| T::read(reader, at)).transpose()
    }

    fn stage(&self, writer: &mut Writer) -> Staged {
        T::stage(self, writer)
    }
}

macro_rules! scalars {
    ($($type:ty => $staged:ident),*) => {$(
        impl Element for $type {
            const SIZE: usize = size_of::<Self>();

            fn read(reader: &mut Reader, at: usize) -> Result<Self> {
                reader.take(at, Self::SIZE).map(bytemuck::pod_read_unaligned).map(Self::from_le_bytes)
            }

            fn stage(&self, _: &mut Writer) -> Staged {
                Staged::$staged(bytemuck::cast(*self))
            }
        }
    )*};
}

scalars!(i8 => U8, u8 => U8, u16 => U16, i32 => U32, u32 => U32, f32 => U32, i64 => U64, u64 => U64);

impl Element for bool {
    const SIZE: usize = 1;

    fn read(reader: &mut Reader, at: usize) -> Result<Self> {
        Ok(reader.take(at, 1)?[0] != 0)
    }

    fn stage(&self, _: &mut Writer) -> Staged {
        Staged::U8(u8::from(*self))
    }
}

impl Element for String {
    const SIZE: usize = 4;

    fn read(reader: &mut Reader, at: usize) -> Result<Self> {
        let (start, count) = reader.vector(at, 1)?;
        Ok(String::from_utf8_lossy(&reader.take(start, count + 1)?[..count]).into_owned())
    }

    fn stage(&self, writer: &mut Writer) -> Staged {
        writer.string(self)
    }
}

impl Element for Bytes {
    const SIZE: usize = 4;

    fn read(reader: &mut Reader, at: usize) -> Result<Self> {
        let (start, count) = reader.vector(at, 1)?;
        Ok(reader.file.slice(start..start + count))
    }

    fn stage(&self, writer: &mut Writer) -> Staged {
        writer.aligned_bytes(self)
    }
}

impl<T: Element> Element for Option<T> {
    const SIZE: usize = T::SIZE;

    fn read(reader: &mut Reader, at: usize) -> Result<Self> {
        T::read(reader, at).map(Some)
    }

    fn stage(&self, writer: &mut Writer) -> Staged {
        self.as_ref().map_or(Staged::Absent, |value| T::stage(value, writer))
    }
}

impl<T: Element> Element for Vec<T> {
    const SIZE: usize = 4;

    fn read(reader: &mut Reader, at: usize) -> Result<Self> {
        let (start, count) = reader.vector(at, T::SIZE)?;
        (0..count).map(|index| T::read(reader, start + index * T::SIZE)).collect()
    }

    fn stage(&self, writer: &mut Writer) -> Staged {
        let elements = self.iter().map(|element| T::stage(element, writer)).collect();
        writer.vector(elements)
    }
}
