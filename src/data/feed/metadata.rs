//! What a model says about its own inputs and classes, in `TFLITE_METADATA` and attached files.
//!
//! These are hints: where they cannot be read, the user is asked as if there were none.

use std::io::{Cursor, Read};

use crate::data::{Normalization, Slot};
use crate::model::ir::{GraphId, Model};
use crate::model::schema::{Field, Fields, Reader};
use crate::support::error::Result;

// Slots and union tags of the metadata schema, whose identifier is M001.
const MODEL_SUBGRAPHS: u16 = 3;
const SUBGRAPH_INPUTS: u16 = 2;
const TENSOR_CONTENT: u16 = 3;
const TENSOR_PROCESS_UNITS: u16 = 4;
const NORMALIZATION_OPTIONS: u8 = 1;
const AUDIO_PROPERTIES: u8 = 4;

/// Far more than the names of any set of classes.
const LONGEST_LABEL_FILE: u64 = 16 << 20;

/// Fills in the normalization and the sample rate of the graph's inputs.
pub fn describe_inputs(model: &Model, graph: GraphId, slots: &mut [Slot]) {
    let Some(metadata) = model.metadata("TFLITE_METADATA") else { return };
    let read = |reader: &mut Reader| {
        let root = reader.table(0, "metadata", u16::MAX)?;
        let subgraphs = reader.tables(&root, MODEL_SUBGRAPHS)?;
        let Some(subgraph) = subgraphs.get(graph.index()) else { return Ok(()) };
        for (input, slot) in reader.tables(subgraph, SUBGRAPH_INPUTS)?.iter().zip(slots) {
            for unit in reader.tables(input, TENSOR_PROCESS_UNITS)? {
                if let Some(options) = union_member(reader, &unit, NORMALIZATION_OPTIONS)? {
                    let mut numbers = |slot| Field::read(reader, &options, slot);
                    let [mean, std]: [Vec<f32>; 2] =
                        [numbers(0)?, numbers(1)?].map(Option::unwrap_or_default);
                    slot.normalization = Normalization::new(&mean, &std);
                }
            }
            if let Some(content) = table(reader, input, TENSOR_CONTENT)?
                && let Some(audio) = union_member(reader, &content, AUDIO_PROPERTIES)?
            {
                slot.sample_rate = Field::read(reader, &audio, 0)?;
            }
        }
        Ok(())
    };
    Reader::with(metadata, read).ok();
}

fn table(reader: &mut Reader, parent: &Fields, slot: u16) -> Result<Option<Fields>> {
    parent.position(slot).map(|at| reader.table(at, "metadata", u16::MAX)).transpose()
}

/// The union in the first two slots of `parent`, if it has the given tag.
fn union_member(reader: &mut Reader, parent: &Fields, tag: u8) -> Result<Option<Fields>> {
    if Field::read(reader, parent, 0)? == Some(tag) { table(reader, parent, 1) } else { Ok(None) }
}

/// The lines of the first text file that is attached to the model.
pub fn class_names(model: &Model) -> Vec<String> {
    let read = || {
        let mut archive = zip::ZipArchive::new(Cursor::new(model.attachments.as_ref()?)).ok()?;
        let index = archive.file_names_raw().position(|name| name.ends_with(b".txt"))?;
        let mut text = String::new();
        archive.by_index(index).ok()?.take(LONGEST_LABEL_FILE).read_to_string(&mut text).ok()?;
        Some(text.lines().map(|line| line.trim().to_owned()).collect())
    };
    read().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use flatbuffers::{FlatBufferBuilder, UnionWIPOffset, WIPOffset, field_index_to_field_offset};

    use super::*;
    use crate::model::ir::Metadata;

    type Offset = WIPOffset<UnionWIPOffset>;

    fn table(builder: &mut FlatBufferBuilder, tag: Option<u8>, fields: &[(u16, Offset)]) -> Offset {
        let start = builder.start_table();
        if let Some(tag) = tag {
            builder.push_slot_always(field_index_to_field_offset(0), tag);
        }
        for &(slot, offset) in fields {
            builder.push_slot_always(field_index_to_field_offset(slot), offset);
        }
        builder.end_table(start).as_union_value()
    }

    #[test]
    fn normalization_is_read() {
        let builder = &mut FlatBufferBuilder::new();
        let [mean, std] = [100.0_f32, 50.0].map(|x| builder.create_vector(&[x]).as_union_value());
        let options = table(builder, None, &[(0, mean), (1, std)]);
        let mut inner = table(builder, Some(NORMALIZATION_OPTIONS), &[(1, options)]);
        for slot in [TENSOR_PROCESS_UNITS, SUBGRAPH_INPUTS, MODEL_SUBGRAPHS] {
            let list = builder.create_vector(&[inner]).as_union_value();
            inner = table(builder, None, &[(slot, list)]);
        }
        builder.finish(inner, Some("M001"));
        let data = builder.finished_data().to_vec().into();
        let metadata = vec![Metadata { name: "TFLITE_METADATA".into(), data }];
        let mut slots = [Slot::default()];
        describe_inputs(&Model { metadata, ..Model::default() }, GraphId::new(0), &mut slots);
        assert_eq!(slots[0].normalization, Normalization::new(&[100.0], &[50.0]));
    }
}
