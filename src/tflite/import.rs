//! From bytes to a verified model. Weights stay views of the file.

use std::sync::Arc;

use bytes::Bytes;

use super::attachments;
use crate::model::ir::{
    Details, Graph, GraphId, Metadata, Model, Node, Port, Quantization, Rarities, Signature, Value,
    ValueId,
};
use crate::model::schema::{self, BuiltinOperator, BuiltinOptions2, QuantizationDetails};
use crate::support::error::{Context, Result, ensure, invalid, unsupported};
use crate::support::limits;

pub fn import(file: &Bytes) -> Result<Model> {
    let (stored, end) = schema::decode(file)?;
    if stored.version != 3 {
        return Err(unsupported!(
            "the file has schema version {}; only version 3 exists today",
            stored.version
        ));
    }
    let count =
        |size: fn(&schema::SubGraph) -> usize| stored.subgraphs.iter().map(size).sum::<usize>();
    ensure!(
        count(|graph| graph.tensors.len()).max(count(|graph| graph.operators.len()))
            <= limits::GRAPH_SIZE,
        "the model is past the limit of {} tensors or operators",
        limits::GRAPH_SIZE
    );
    let mut importer = Importer { file, end, codes: &stored.operator_codes, buffers: Vec::new() };
    for buffer in &stored.buffers {
        let data = importer.inline_or_outside(
            &buffer.data.clone().unwrap_or_default(),
            buffer.offset,
            buffer.size,
        )?;
        importer.buffers.push(data);
    }
    let mut model = Model {
        description: stored.description,
        external_buffers: stored.external_buffers,
        external_buffer_groups: stored.external_buffer_groups,
        ..Model::default()
    };
    for (index, graph) in stored.subgraphs.into_iter().enumerate() {
        model.graphs.push(importer.graph(graph).at(|| format!("subgraph {index}"))?);
    }
    for definition in stored.signature_defs {
        model.signatures.push(signature(definition, &model)?);
    }
    for entry in stored.metadata {
        let data = importer.buffer(entry.buffer as usize)?;
        model.metadata.push(Metadata { name: entry.name.unwrap_or_default(), data });
    }
    for index in stored.metadata_buffer {
        model.unnamed_metadata.push(importer.buffer(index as usize)?);
    }
    model.attachments = attachments::detach(file, importer.end)?;
    model.verify()?;
    Ok(model)
}

struct Importer<'a> {
    file: &'a Bytes,
    /// The end of the last byte that belongs to the model.
    end: usize,
    codes: &'a [schema::OperatorCode],
    buffers: Vec<Bytes>,
}

impl Importer<'_> {
    fn inline_or_outside(&mut self, inline: &Bytes, offset: u64, size: u64) -> Result<Bytes> {
        // Writers use offset 1 as a placeholder.
        if !inline.is_empty() || offset <= 1 {
            return Ok(inline.clone());
        }
        let end = offset.saturating_add(size);
        let len = self.file.len();
        ensure!(
            end <= len as u64,
            "the file is truncated: it has {len} bytes, but holds data up to byte {end}"
        );
        self.end = self.end.max(end as usize);
        Ok(self.file.slice(offset as usize..end as usize))
    }

    fn buffer(&self, index: usize) -> Result<Bytes> {
        let missing = || invalid!("buffer {index} is named, but there are {}", self.buffers.len());
        self.buffers.get(index).cloned().or((index == 0).then(Bytes::new)).ok_or_else(missing)
    }

    fn graph(&mut self, stored: schema::SubGraph) -> Result<Graph> {
        let count = stored.tensors.len();
        let mut graph = Graph::default();
        graph.name = stored.name;
        graph.debug_metadata_index = present(stored.debug_metadata_index);
        graph.inputs = value_ids(&stored.inputs, count)?;
        graph.outputs = value_ids(&stored.outputs, count)?;
        for (index, tensor) in stored.tensors.into_iter().enumerate() {
            graph.add_value(self.value(tensor, count).at(|| format!("tensor {index}"))?);
        }
        for (index, operator) in stored.operators.into_iter().enumerate() {
            graph.push(self.node(operator, count).at(|| format!("operator {index}"))?);
        }
        Ok(graph)
    }

    fn value(&self, tensor: schema::Tensor, count: usize) -> Result<Value> {
        let shape =
            tensor.shape.iter().map(|&axis| usize::try_from(axis)).collect::<Result<_, _>>();
        let rarities = Rarities {
            sparsity: tensor.sparsity,
            variants: tensor.variant_tensors,
            external_buffer: tensor.external_buffer,
        };
        let quantization =
            tensor.quantization.map(|stored| quantization(stored, count)).transpose()?;
        Ok(Value {
            name: tensor.name.unwrap_or_default().into(),
            dtype: tensor.r#type,
            shape: shape
                .map_err(|_| invalid!("its shape {:?} has a negative axis", tensor.shape))?,
            shape_signature: tensor.shape_signature,
            has_rank: tensor.has_rank,
            quantization: quantization.filter(|q| *q != Quantization::default()).map(Arc::new),
            data: Some(self.buffer(tensor.buffer as usize)?).filter(|data| !data.is_empty()),
            is_variable: tensor.is_variable,
            rarities: (rarities != Rarities::default()).then(|| Arc::new(rarities)),
        })
    }

    fn node(&mut self, operator: schema::Operator, count: usize) -> Result<Node> {
        let index = operator.opcode_index as usize;
        let code = self
            .codes
            .get(index)
            .ok_or_else(|| invalid!("its operator code {index} does not exist"))?;
        let input =
            |&index: &i32| present(index).map(|index| value_id(index.into(), count)).transpose();
        let options_2 = operator.builtin_options_2;
        Ok(Node {
            code: code.builtin_code.max(BuiltinOperator(code.deprecated_builtin_code.into())),
            custom_code: code.custom_code.as_deref().map(Arc::from),
            version: code.version,
            inputs: operator.inputs.iter().map(input).collect::<Result<_>>()?,
            outputs: value_ids(&operator.outputs, count)?,
            intermediates: value_ids(&operator.intermediates, count)?,
            options: operator.builtin_options,
            options_2: (options_2 != BuiltinOptions2::None).then(|| Arc::new(options_2)),
            custom_options: self.inline_or_outside(
                &operator.custom_options,
                operator.large_custom_options_offset,
                operator.large_custom_options_size,
            )?,
            custom_options_format: operator.custom_options_format,
            mutating_variable_inputs: operator.mutating_variable_inputs,
            debug_metadata_index: present(operator.debug_metadata_index),
        })
    }
}

fn quantization(stored: schema::QuantizationParameters, count: usize) -> Result<Quantization> {
    let id = |index: i32| value_id(index.into(), count);
    let details = match stored.details {
        QuantizationDetails::None => Details::None,
        QuantizationDetails::CustomQuantization(custom) => Details::Custom(custom.custom),
        QuantizationDetails::BlockwiseQuantization(blocks) => Details::Blockwise {
            scales: id(blocks.scales)?,
            zero_points: present(blocks.zero_points).map(id).transpose()?,
            block_size: blocks.block_size.max(0) as usize,
            block_shape: blocks.block_shape,
        },
        QuantizationDetails::MultiAxisQuantization(axes) => Details::MultiAxis {
            scales: id(axes.scales)?,
            zero_points: present(axes.zero_points).map(id).transpose()?,
            block_size: axes.block_size,
            axes: axes.quantized_dimensions,
        },
    };
    let axis = stored.quantized_dimension;
    let axis = usize::try_from(axis).map_err(|_| invalid!("it is quantized along axis {axis}"))?;
    Ok(Quantization {
        scales: stored.scale,
        zero_points: stored.zero_point,
        axis,
        details,
        min: stored.min,
        max: stored.max,
    })
}

fn signature(stored: schema::SignatureDef, model: &Model) -> Result<Signature> {
    let key = stored.signature_key.unwrap_or_default();
    let index = stored.subgraph_index as usize;
    ensure!(
        index < model.graphs.len(),
        "the signature `{key}` names subgraph {index}, which does not exist"
    );
    let ports = |maps: Vec<schema::TensorMap>| {
        let port = |map: schema::TensorMap| {
            let value = value_id(map.tensor_index.into(), model.graphs[index].value_count())?;
            Ok(Port { name: map.name.unwrap_or_default(), value })
        };
        maps.into_iter()
            .map(port)
            .collect::<Result<Vec<_>>>()
            .at(|| format!("the signature `{key}`"))
    };
    Ok(Signature {
        graph: GraphId::new(index),
        inputs: ports(stored.inputs)?,
        outputs: ports(stored.outputs)?,
        key,
    })
}

fn present(index: i32) -> Option<i32> {
    (index != -1).then_some(index)
}

fn value_id(index: i64, count: usize) -> Result<ValueId> {
    ensure!((0..count as i64).contains(&index), "tensor {index} is named, but there are {count}");
    Ok(ValueId::new(index as usize))
}

fn value_ids(indices: &[i32], count: usize) -> Result<Vec<ValueId>> {
    indices.iter().map(|&index| value_id(index.into(), count)).collect()
}
