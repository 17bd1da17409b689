//! From a model to bytes. Values that nothing names are left out, and equal buffers stored once.

use std::collections::HashMap;

use bytes::Bytes;

use super::{attachments, metadata};
use crate::model::ir::{Details, Graph, GraphId, Model, Node, Port, Quantization, Value, ValueId};
use crate::model::schema::{self, QuantizationDetails};
use crate::model::tensor::Store;
use crate::runtime::ops::{self, Site};
use crate::support::error::{Result, unsupported};

/// What a flatbuffer can address, less room for the tables.
const INLINE_LIMIT: usize = (2 << 30) - (128 << 20);
const ALIGNMENT: usize = 16;

/// The file, with its buffers inline if they fit.
pub fn export(model: &Model) -> Result<Bytes> {
    export_within(model, INLINE_LIMIT)
}

/// Past `inline_limit` the buffers follow the flatbuffer, which TFLite Micro misreads.
fn export_within(model: &Model, inline_limit: usize) -> Result<Bytes> {
    model.verify()?;
    let mut exporter = Exporter { buffers: vec![Bytes::new()], ..Exporter::default() };
    let numberings: Vec<_> = model.graphs().map(|(id, _)| Numbering::new(model, id)).collect();
    let subgraphs =
        model.graphs.iter().zip(&numberings).map(|(graph, n)| exporter.graph(graph, n)).collect();
    let outside = exporter.buffers.iter().map(Bytes::len).sum::<usize>() >= inline_limit;
    let entries = metadata::updated(model, exporter.release, outside).into_iter();
    let metadata = entries
        .map(|e| schema::Metadata { buffer: exporter.buffer(&e.data), name: Some(e.name) })
        .collect();
    let metadata_buffer =
        model.unnamed_metadata.iter().map(|data| exporter.buffer(data) as i32).collect();
    let signature = |signature: &crate::model::ir::Signature| {
        let numbering = &numberings[signature.graph.index()];
        let map = |port: &Port| schema::TensorMap {
            name: Some(port.name.clone()),
            tensor_index: numbering.of(port.value) as u32,
        };
        schema::SignatureDef {
            inputs: signature.inputs.iter().map(map).collect(),
            outputs: signature.outputs.iter().map(map).collect(),
            signature_key: Some(signature.key.clone()),
            subgraph_index: signature.graph.index() as u32,
        }
    };
    // Only the first buffer, which stands for none, has no data at all.
    let buffer = |(index, data): (usize, Bytes)| schema::Buffer {
        data: (index > 0).then_some(data),
        ..Default::default()
    };
    let stored = schema::Model {
        version: 3,
        operator_codes: exporter.codes,
        subgraphs,
        description: model.description.clone(),
        buffers: exporter.buffers.into_iter().enumerate().map(buffer).collect(),
        metadata_buffer,
        metadata,
        signature_defs: model.signatures.iter().map(signature).collect(),
        external_buffer_groups: model.external_buffer_groups.clone(),
        external_buffers: model.external_buffers.clone(),
    };
    let file = if outside { encode_outside(stored)? } else { encode_inline(&stored)? };
    match &model.attachments {
        Some(archive) => attachments::append(archive, file.into()).map(Bytes::from),
        None => Ok(file),
    }
}

fn encode_inline(stored: &schema::Model) -> Result<Bytes> {
    let operators = stored.subgraphs.iter().flat_map(|graph| &graph.operators);
    let options = operators.map(|operator| operator.custom_options.len());
    if options
        .chain(stored.buffers.iter().flat_map(|buffer| &buffer.data).map(Bytes::len))
        .sum::<usize>()
        > INLINE_LIMIT + (64 << 20)
    {
        return Err(unsupported!(
            "the model's metadata and custom options do not fit in a flatbuffer"
        ));
    }
    Ok(schema::encode(stored))
}

fn encode_outside(mut stored: schema::Model) -> Result<Bytes> {
    // Runtimes read metadata from the flatbuffer only.
    let inline: Vec<usize> = stored.metadata.iter().map(|entry| entry.buffer as usize).collect();
    let mut moved = Vec::new();
    for (index, buffer) in
        stored.buffers.iter_mut().enumerate().skip(1).filter(|(i, _)| !inline.contains(i))
    {
        if let Some(data) = buffer.data.take_if(|data| !data.is_empty()) {
            buffer.offset = 1;
            buffer.size = data.len() as u64;
            moved.push((index, data));
        }
    }
    // Offsets have a fixed width, so filling them in does not change the flatbuffer's length.
    let mut end = encode_inline(&stored)?.len();
    let mut pieces = Vec::new();
    for (index, data) in moved {
        let start = end.next_multiple_of(ALIGNMENT);
        stored.buffers[index].offset = start as u64;
        pieces.push(Bytes::from_static(&[0; ALIGNMENT][..start - end]));
        end = start + data.len();
        pieces.push(data);
    }
    Store::default().keep(end, std::iter::once(encode_inline(&stored)?).chain(pieces))
}

/// The position in the file of each value that is written.
struct Numbering(Vec<Option<i32>>);

impl Numbering {
    fn new(model: &Model, graph: GraphId) -> Self {
        let mut live = model[graph].live_values();
        for signature in model.signatures.iter().filter(|signature| signature.graph == graph) {
            signature
                .inputs
                .iter()
                .chain(&signature.outputs)
                .for_each(|port| live[port.value.index()] = true);
        }
        let mut positions = 0..;
        Self(live.into_iter().map(|live| if live { positions.next() } else { None }).collect())
    }

    fn of(&self, value: impl Into<Option<ValueId>>) -> i32 {
        value.into().and_then(|value| self.0[value.index()]).unwrap_or(-1)
    }

    fn list<T: Copy + Into<Option<ValueId>>>(&self, values: &[T]) -> Vec<i32> {
        values.iter().map(|&value| self.of(value)).collect()
    }
}

#[derive(Default)]
struct Exporter {
    codes: Vec<schema::OperatorCode>,
    code_indices: HashMap<(schema::BuiltinOperator, Option<String>, i32), u32>,
    buffers: Vec<Bytes>,
    /// Buffer indices by length and a hash of some of the bytes, as weights may be gigabytes.
    similar: HashMap<(usize, u64), Vec<u32>>,
    release: [u32; 2],
}

impl Exporter {
    fn buffer(&mut self, data: &Bytes) -> u32 {
        let digest = xxhash_rust::xxh3::xxh3_64(&data[..data.len().min(1 << 14)]);
        let similar = self.similar.entry((data.len(), digest)).or_default();
        let same = |stored: &Bytes| stored.as_ptr() == data.as_ptr() || stored == data;
        similar.iter().copied().find(|&index| same(&self.buffers[index as usize])).unwrap_or_else(
            || {
                similar.push(self.buffers.len() as u32);
                self.buffers.push(data.clone());
                self.buffers.len() as u32 - 1
            },
        )
    }

    fn graph(&mut self, graph: &Graph, numbering: &Numbering) -> schema::SubGraph {
        let mut is_fed = vec![false; graph.value_count()];
        let results =
            graph.nodes().flat_map(|(_, node)| node.outputs.iter().chain(&node.intermediates));
        results.chain(&graph.inputs).for_each(|value| is_fed[value.index()] = true);
        let written = graph.values().filter(|&(id, _)| numbering.of(id) >= 0);
        schema::SubGraph {
            tensors: written
                .map(|(id, value)| self.tensor(value, is_fed[id.index()], numbering))
                .collect(),
            inputs: numbering.list(&graph.inputs),
            outputs: numbering.list(&graph.outputs),
            operators: graph
                .nodes()
                .map(|(_, node)| self.operator(graph, node, numbering))
                .collect(),
            name: graph.name.clone(),
            debug_metadata_index: graph.debug_metadata_index.unwrap_or(-1),
        }
    }

    /// `is_fed` says whether a caller or an operator gives the value its contents.
    fn tensor(&mut self, value: &Value, is_fed: bool, numbering: &Numbering) -> schema::Tensor {
        let buffer = match &value.data {
            Some(data) => self.buffer(data),
            // Without a buffer of its own, runtimes take an empty constant for an input.
            None if value.len() == 0 && !is_fed && !value.is_variable => self.buffer(&Bytes::new()),
            None => 0,
        };
        let rarities = value.rarities.as_deref().cloned().unwrap_or_default();
        schema::Tensor {
            shape: value.shape.iter().map(|&axis| axis as i32).collect(),
            r#type: value.dtype,
            buffer,
            name: Some(value.name.to_string()),
            quantization: value.quantization.as_deref().map(|q| quantization(q.clone(), numbering)),
            is_variable: value.is_variable,
            sparsity: rarities.sparsity,
            shape_signature: value.shape_signature.clone(),
            has_rank: value.has_rank,
            variant_tensors: rarities.variants,
            external_buffer: rarities.external_buffer,
        }
    }

    fn operator(&mut self, graph: &Graph, node: &Node, numbering: &Numbering) -> schema::Operator {
        let needed = ops::descriptor(node)
            .map_or(ops::Version::FIRST, |d| d.version(&Site::new(graph, node)));
        self.release = self.release.max(needed.release);
        let custom_code = node.custom_code.as_deref().map(str::to_owned);
        let version = node.version.max(needed.number);
        let opcode_index = *self
            .code_indices
            .entry((node.code, custom_code.clone(), version))
            .or_insert_with(|| {
                let deprecated_builtin_code = node.code.0.min(127) as i8;
                self.codes.push(schema::OperatorCode {
                    deprecated_builtin_code,
                    custom_code,
                    version,
                    builtin_code: node.code,
                });
                self.codes.len() as u32 - 1
            });
        schema::Operator {
            opcode_index,
            inputs: numbering.list(&node.inputs),
            outputs: numbering.list(&node.outputs),
            builtin_options: node.options.clone(),
            builtin_options_2: node.options_2.as_deref().cloned().unwrap_or_default(),
            custom_options: node.custom_options.clone(),
            custom_options_format: node.custom_options_format,
            mutating_variable_inputs: node.mutating_variable_inputs.clone(),
            intermediates: numbering.list(&node.intermediates),
            debug_metadata_index: node.debug_metadata_index.unwrap_or(-1),
            ..Default::default()
        }
    }
}

fn quantization(
    quantization: Quantization,
    numbering: &Numbering,
) -> schema::QuantizationParameters {
    let Quantization { scales, zero_points, axis, details, min, max } = quantization;
    let details = match details {
        Details::None => QuantizationDetails::None,
        Details::Custom(custom) => {
            QuantizationDetails::CustomQuantization(schema::CustomQuantization { custom })
        }
        Details::Blockwise { scales, zero_points, block_size, block_shape } => {
            QuantizationDetails::BlockwiseQuantization(schema::BlockwiseQuantization {
                scales: numbering.of(scales),
                zero_points: numbering.of(zero_points),
                block_size: block_size as i32,
                block_shape,
            })
        }
        Details::MultiAxis { scales, zero_points, block_size, axes } => {
            QuantizationDetails::MultiAxisQuantization(schema::MultiAxisQuantization {
                scales: numbering.of(scales),
                zero_points: numbering.of(zero_points),
                block_size,
                quantized_dimensions: axes,
            })
        }
    };
    schema::QuantizationParameters {
        min,
        max,
        scale: scales,
        zero_point: zero_points,
        details,
        quantized_dimension: axis as i32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tflite::import;

    fn digits() -> Model {
        import(&Bytes::from_static(include_bytes!("../../models/digits/model.tflite"))).unwrap()
    }

    #[test]
    fn a_round_trip_keeps_the_model_and_then_the_bytes() {
        let model = digits();
        let file = export(&digits()).unwrap();
        let again = import(&file).unwrap();
        assert_eq!((&again.graphs, &again.signatures), (&model.graphs, &model.signatures));
        assert_eq!(export(&again).unwrap(), file);
    }

    #[test]
    fn buffers_outside_the_flatbuffer_are_aligned_and_read_back() {
        let file = export_within(&digits(), 0).unwrap();
        let model = import(&file).unwrap();
        assert_eq!(model.graphs, digits().graphs);
        assert!(model.metadata("buffer_location").is_some());
        for data in model.graphs[0].values().filter_map(|(_, value)| value.data.as_ref()) {
            assert_eq!((data.as_ptr().addr() - file.as_ptr().addr()) % ALIGNMENT, 0);
        }
        assert!(import(&export(&model).unwrap()).unwrap().metadata("buffer_location").is_none());
    }
}
