//! `.litertlm` bundles: models, a tokenizer and settings in one file.
//!
//! A bundle is a prefix of 32 bytes, a flatbuffer that lists the sections, and the sections, each on
//! a 16 KiB boundary. Writing keeps that flatbuffer and overwrites only the places that it gives, so
//! whatever else it holds survives.

use bytes::Bytes;

use crate::model::schema::{Element, Field, Fields, Reader};
use crate::support::error::{Context, Result, ensure, invalid, unsupported};
use crate::support::limits;

const MAGIC: &[u8] = b"LITERTLM";
const MAJOR_VERSION: u32 = 1;
const MAJOR_VERSION_AT: usize = 8;
const HEADER_END_AT: usize = 24;
const HEADER_AT: usize = 32;
pub const ALIGNMENT: usize = 16 << 10;
/// The section type of a TFLite model.
const MODEL: u8 = 3;
/// The union tag of a value that is text.
const TEXT: u8 = 9;

#[derive(Clone)]
pub struct Bundle {
    /// The prefix and the flatbuffer.
    head: Bytes,
    pub sections: Vec<Section>,
}

#[derive(Clone)]
pub struct Section {
    /// A view of the file. Put other bytes here to replace the section.
    pub bytes: Bytes,
    pub is_model: bool,
    /// What a model is for, such as `tf_lite_prefill_decode`.
    pub model_type: Option<String>,
    /// Where the head says that the section begins, and where that it ends.
    places: [usize; 2],
}

impl Bundle {
    pub fn is_one(file: &[u8]) -> bool {
        file.starts_with(MAGIC)
    }

    pub fn parse(file: &Bytes) -> Result<Self> {
        ensure!(Self::is_one(file), "not a .litertlm bundle: it does not start with LITERTLM");
        let (version, head_len): (u32, u64) = Reader::with(file, |reader| {
            Ok((Element::read(reader, MAJOR_VERSION_AT)?, Element::read(reader, HEADER_END_AT)?))
        })?;
        if version != MAJOR_VERSION {
            return Err(unsupported!("the bundle has version {version}, not {MAJOR_VERSION}"));
        }
        let header = part(file, [HEADER_AT as u64, head_len]).at(|| "the bundle's header")?;
        let sections = Reader::with(&header, |reader| sections(reader, file))?;
        let head = file.slice(..HEADER_AT + header.len());
        let total = sections.iter().map(|section| section.bytes.len() as u128).sum::<u128>();
        ensure!(total <= (file.len() - head.len()) as u128, "the bundle's sections overlap");
        Ok(Self { head, sections })
    }

    /// The file, as runs of bytes to write one after another. No section is copied.
    pub fn pieces(&self) -> Vec<Bytes> {
        static PADDING: [u8; ALIGNMENT] = [0; ALIGNMENT];
        let mut head = self.head.to_vec();
        let mut rest = Vec::new();
        let mut end = self.head.len();
        for Section { bytes, places, .. } in &self.sections {
            let begin = end.next_multiple_of(ALIGNMENT);
            rest.extend([Bytes::from_static(&PADDING[..begin - end]), bytes.clone()]);
            end = begin + bytes.len();
            for (&place, offset) in places.iter().zip([begin, end]) {
                head[place..][..8].copy_from_slice(&(offset as u64).to_le_bytes());
            }
        }
        [vec![head.into()], rest].concat()
    }
}

fn part(file: &Bytes, [begin, end]: [u64; 2]) -> Result<Bytes> {
    let len = file.len();
    ensure!(
        begin <= end && end <= len as u64,
        "it lies from byte {begin} to {end} of a file of {len}, which is truncated or damaged"
    );
    Ok(file.slice(begin as usize..end as usize))
}

fn child(reader: &mut Reader, parent: &Fields, slot: u16) -> Result<Fields> {
    reader.table(required(parent, slot)?, "", u16::MAX)
}

fn required(fields: &Fields, slot: u16) -> Result<usize> {
    fields.position(slot).ok_or_else(|| invalid!("the bundle's header lacks a field"))
}

fn sections(reader: &mut Reader, file: &Bytes) -> Result<Vec<Section>> {
    let root = reader.table(0, "", u16::MAX)?;
    let listing = child(reader, &root, 1)?;
    let entries = reader.tables(&listing, 0)?;
    ensure!(
        entries.len() <= limits::SECTIONS,
        "the bundle has {} sections, more than {}",
        entries.len(),
        limits::SECTIONS
    );
    let numbered = entries.iter().enumerate();
    numbered
        .map(|(at, entry)| section(reader, entry, file).at(|| format!("section {at}")))
        .collect()
}

/// An entry's slots hold its metadata, its beginning, its end and its type.
fn section(reader: &mut Reader, entry: &Fields, file: &Bytes) -> Result<Section> {
    let mut model_type = None;
    for item in reader.tables(entry, 0)? {
        let key: Option<String> = Field::read(reader, &item, 0)?;
        if key.as_deref() == Some("model_type") && Field::read(reader, &item, 1)? == Some(TEXT) {
            let value = child(reader, &item, 2)?;
            model_type = Field::read(reader, &value, 0)?;
        }
    }
    let begin = required(entry, 1)?;
    let end = required(entry, 2)?;
    Ok(Section {
        bytes: part(file, [Element::read(reader, begin)?, Element::read(reader, end)?])?,
        is_model: Field::read(reader, entry, 3)? == Some(MODEL),
        model_type,
        places: [HEADER_AT + begin, HEADER_AT + end],
    })
}

#[cfg(test)]
mod tests {
    use flatbuffers::{FlatBufferBuilder, field_index_to_field_offset as slot};

    use super::*;

    /// A model for embedding, and a tokenizer.
    fn sample() -> Bytes {
        let mut builder = FlatBufferBuilder::new();
        macro_rules! table {
            ($($slot:literal: $value:expr),*) => {{
                let start = builder.start_table();
                $(builder.push_slot_always(slot($slot), $value);)*
                builder.end_table(start)
            }};
        }
        let key = builder.create_string("model_type");
        let text = builder.create_string("embedder");
        let value = table!(0: text);
        let item = table!(0: key, 1: TEXT, 2: value);
        let items = builder.create_vector(&[item]);
        let at = ALIGNMENT as u64;
        let entries = [
            table!(0: items, 1: at, 2: at + 5, 3: MODEL),
            table!(1: 2 * at, 2: 2 * at + 6, 3: 4_u8),
        ];
        let entries = builder.create_vector(&entries);
        let listing = table!(0: entries);
        let root = table!(1: listing);
        builder.finish_minimal(root);
        let header = builder.finished_data();
        let end = ((HEADER_AT + header.len()) as u64).to_le_bytes();
        let mut file = [MAGIC, &[1, 0, 0, 0], &[0; 12], &end, header].concat();
        for contents in ["model", "tokens"] {
            file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
            file.extend(contents.bytes());
        }
        file.into()
    }

    #[test]
    fn an_unchanged_bundle_keeps_its_bytes() {
        assert_eq!(Bundle::parse(&sample()).unwrap().pieces().concat(), sample());
    }

    #[test]
    fn a_replaced_section_moves_those_after_it() {
        let mut bundle = Bundle::parse(&sample()).unwrap();
        bundle.sections[0].bytes = vec![7; ALIGNMENT + 1].into();
        let file = Bytes::from(bundle.pieces().concat());
        let [model, tokens] = &Bundle::parse(&file).unwrap().sections[..] else { panic!() };
        assert_eq!((model.is_model, model.model_type.as_deref()), (true, Some("embedder")));
        assert_eq!(model.bytes, bundle.sections[0].bytes);
        assert_eq!((tokens.is_model, &tokens.bytes[..]), (false, &b"tokens"[..]));
        assert_eq!(tokens.bytes.as_ptr(), file[3 * ALIGNMENT..].as_ptr());
    }

    #[test]
    fn damage_gives_an_error_or_a_bundle_that_can_be_written() {
        let file = sample();
        let mut random = fastrand::Rng::with_seed(1);
        let head = Bundle::parse(&file).unwrap().head.len();
        for len in (0..head).chain([file.len() - 1]) {
            assert!(Bundle::parse(&file.slice(..len)).is_err(), "{len}");
        }
        for _ in 0..2000 {
            let mut damaged = file.to_vec();
            damaged[random.usize(..head)] = random.u8(..);
            if let Ok(bundle) = Bundle::parse(&damaged.into()) {
                assert!(bundle.pieces().concat().len() <= 2 * file.len());
            }
        }
    }
}
