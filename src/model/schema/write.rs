//! Encoding. Children are written before their parents, as flatbuffers demands.

use std::collections::HashMap;

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, Push, PushAlignment, WIPOffset, field_index_to_field_offset};

use super::read::Element;
use super::{IDENTIFIER, Model};

/// Encodes a model whose inline data is below 2 GiB. The result is aligned as its buffers are.
pub fn encode(model: &Model) -> Bytes {
    let data: usize = model.buffers.iter().flat_map(|buffer| &buffer.data).map(Bytes::len).sum();
    // Untouched pages cost nothing, whereas growing would copy every weight.
    let capacity = (data + data / 2 + (1 << 20)).min(i32::MAX as usize) & !15;
    let builder = FlatBufferBuilder::from_vec(vec![0; capacity]);
    let mut writer = Writer { builder, vectors: HashMap::new() };
    if let Staged::Offset(root) = model.stage(&mut writer) {
        writer.builder.finish(WIPOffset::<()>::new(root), Some(IDENTIFIER));
    }
    let (buffer, start) = writer.builder.collapse();
    Bytes::from(buffer).slice(start..)
}

/// A value that is ready to be put in its table or vector.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Staged {
    Absent,
    U8(u8),
    U16(u16),
    U32(u32),
    U64(u64),
    Offset(u32),
    Union(u8, u32),
}

impl Staged {
    pub fn tagged(self, tag: u8) -> Self {
        if let Self::Offset(table) = self { Self::Union(tag, table) } else { Self::Absent }
    }
}

pub struct Writer {
    builder: FlatBufferBuilder<'static>,
    /// Equal vectors are stored once. Per-channel zero points alone are 16 bytes a channel.
    vectors: HashMap<Vec<Staged>, u32>,
}

impl Writer {
    pub fn table(&mut self, fields: &[Option<(u16, Staged)>]) -> Staged {
        let builder = &mut self.builder;
        let start = builder.start_table();
        // Narrow fields go together, so that little padding is needed.
        for narrow in [false, true] {
            for &(slot, value) in fields.iter().flatten() {
                let at = field_index_to_field_offset(slot);
                match (value, narrow) {
                    (Staged::U8(x) | Staged::Union(x, _), true) => builder.push_slot_always(at, x),
                    (Staged::U16(x), true) => builder.push_slot_always(at, x),
                    (Staged::U32(x), false) => builder.push_slot_always(at, x),
                    (Staged::U64(x), false) => builder.push_slot_always(at, x),
                    (Staged::Offset(x), false) => {
                        builder.push_slot_always(at, WIPOffset::<()>::new(x))
                    }
                    (Staged::Union(_, x), false) => {
                        let at = field_index_to_field_offset(slot + 1);
                        builder.push_slot_always(at, WIPOffset::<()>::new(x));
                    }
                    _ => {}
                }
            }
        }
        Staged::Offset(builder.end_table(start).value())
    }

    pub fn vector(&mut self, elements: Vec<Staged>) -> Staged {
        let builder = &mut self.builder;
        let offset = self.vectors.entry(elements).or_insert_with_key(|elements| {
            macro_rules! write_as {
                ($variant:ident, $wrap:expr) => {{
                    let unwrap = |e: &Staged| if let Staged::$variant(x) = *e { x } else { 0 };
                    builder.create_vector_from_iter(elements.iter().map(unwrap).map($wrap)).value()
                }};
            }
            match elements.first() {
                Some(Staged::U8(_)) => write_as!(U8, u8::from),
                Some(Staged::U16(_)) => write_as!(U16, u16::from),
                Some(Staged::U32(_)) => write_as!(U32, u32::from),
                Some(Staged::Offset(_)) => write_as!(Offset, WIPOffset::<()>::new),
                // An empty vector may stand for one of any type, so it takes the widest alignment.
                _ => write_as!(U64, u64::from),
            }
        });
        Staged::Offset(*offset)
    }

    pub fn string(&mut self, text: &str) -> Staged {
        Staged::Offset(self.builder.create_string(text).value())
    }

    /// Kernels read weights in place, and expect them on a 16-byte boundary.
    pub fn aligned_bytes(&mut self, bytes: &[u8]) -> Staged {
        self.builder.push(Boundary);
        for _ in bytes.len()..bytes.len().next_multiple_of(16) {
            self.builder.push(0_u8);
        }
        Staged::Offset(self.builder.create_vector(bytes).value())
    }
}

/// Takes no room, but makes the builder pad to 16 bytes.
struct Boundary;

impl Push for Boundary {
    type Output = Self;

    // SAFETY: nothing is written; only the trait makes this function unsafe.
    unsafe fn push(&self, _: &mut [u8], _: usize) {}

    fn alignment() -> PushAlignment {
        PushAlignment::new(16)
    }
}
