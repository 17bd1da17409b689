//! Brings a model to the one form of each thing that later stages know.

use std::collections::HashMap;

use bytes::Bytes;
use ndarray::ArrayView2;

use super::edit::{BufferKey, floats, node, revised, vector};
use super::fold::{Folder, trained_affine};
use super::fuse::fuse;
use crate::model::ir::{Graph, GraphId, Model, Node, NodeId, Value};
use crate::model::schema::{
    ActivationFunctionType as Activation, BatchMatMulOptions, BuiltinOperator as Op,
    FullyConnectedOptions, GatherOptions, MulOptions, Padding, Pool2DOptions, ReducerOptions,
    TensorType,
};
use crate::model::tensor::Store;
use crate::quantizer::analysis::{LEAST_TABLE, Weights};
use crate::runtime::interpreter::prune;
use crate::runtime::ops::{LayerView, replace_transpose_conv_bias};
use crate::support::error::{Result, invalid};

/// Entries that describe the float model's memory or arithmetic.
const STALE_METADATA: [&str; 2] = ["OfflineMemoryAllocation", "reduced_precision_support"];

#[derive(Clone, Copy)]
pub struct Simplification {
    /// Integer weights of fewer bits than this are left as they are.
    pub least_bits: usize,
    /// Whether tables may be read with float output, which lets each row have its own scale.
    pub float_lookups: bool,
}

pub fn simplify(model: &mut Model, how: Simplification, store: &Store) -> Result<()> {
    model.metadata.retain(|entry| !STALE_METADATA.contains(&entry.name.as_str()));
    let mut folder = Folder::new(store, how.least_bits);
    let mut transposes = HashMap::new();
    for graph in &mut model.graphs {
        folder.fold(graph)?;
        graph.rewrite(|graph, id| {
            match graph[id].code {
                Op::CUSTOM => drop(replace_transpose_conv_bias(graph, id)?),
                Op::AVERAGE_POOL_2D => global_pool_as_mean(graph, id)?,
                Op::BATCH_MATMUL => matmul_as_dense(graph, id, store, &mut transposes)?,
                Op::GATHER if how.float_lookups => return gather_as_lookup(graph, id),
                Op::DIV => division_as_product(graph, id)?,
                Op::FAKE_QUANT => fake_quant_as_pair(graph, id),
                _ => {}
            }
            Ok::<_, crate::support::error::Error>(true)
        })?;
        prune(graph);
    }
    let weights = Weights::of(model);
    for (index, graph) in model.graphs.iter_mut().enumerate() {
        fuse(graph, |at| weights.is_shared((GraphId::new(index), at)), store)?;
    }
    Ok(())
}

/// Unlike a pool, MEAN has its own output scale, and averages span a narrow range.
fn global_pool_as_mean(graph: &mut Graph, id: NodeId) -> Result<()> {
    let (&[Some(input)], &[output]) = (&graph[id].inputs[..], &graph[id].outputs[..]) else {
        return Ok(());
    };
    let options: Pool2DOptions = graph[id].options();
    let image = &graph[input];
    let window = [options.filter_height, options.filter_width];
    let is_global = image.shape.len() == 4
        && image.shape[1..3] == window.map(|len| len as usize)
        && !image.shape_signature.iter().skip(1).any(|&len| len == -1)
        && (options.padding == Padding::VALID || graph[output].shape.get(1..3) == Some(&[1, 1]));
    if is_global && image.is_float() && options.fused_activation_function == Activation::NONE {
        let axes = vector(graph, output, "_axes", &[1_i32, 2])?;
        graph[id] = node(Op::MEAN, &[input, axes], output).with(ReducerOptions { keep_dims: true });
    }
    Ok(())
}

/// Only FULLY_CONNECTED has a scale for each channel, a bias, and int4.
fn matmul_as_dense(
    graph: &mut Graph,
    id: NodeId,
    store: &Store,
    transposes: &mut HashMap<(BufferKey, usize), (Bytes, Value)>,
) -> Result<()> {
    let BatchMatMulOptions { adj_x, adj_y, .. } = graph[id].options();
    let Some(view) = LayerView::of(graph, &graph[id]) else { return Ok(()) };
    let stored = &graph[view.weights];
    let rank = graph[view.weights].shape.len();
    let is_one_matrix = stored.shape[..rank - 2].iter().all(|&len| len == 1);
    if adj_x || !is_one_matrix || rank > graph[view.input].shape.len() {
        return Ok(());
    }
    let key = (stored.buffer_key(), view.rows);
    let data = match (adj_y, transposes.get(&key)) {
        (true, _) => stored.data.clone(),
        (false, Some((data, _))) => Some(data.clone()),
        (false, None) => {
            let tensor = stored.tensor()?;
            let columns = ArrayView2::from_shape((view.depth, view.rows), tensor.values()?);
            let columns = columns.map_err(|error| invalid!("{error}"))?;
            let bands = columns.axis_chunks_iter(ndarray::Axis(1), 64).map(|band| {
                let rows: Vec<f32> = band.t().iter().copied().collect();
                bytemuck::cast_slice::<f32, u8>(&rows).to_vec()
            });
            let data = store.keep(tensor.bytes().len(), bands)?;
            // The source is held too, as its address is the key.
            transposes.insert(key, (data.clone(), stored.clone()));
            Some(data)
        }
    };
    let scales =
        stored.quantization.as_deref().filter(|q| q.axis == view.axis || q.scales.len() == 1);
    let quantization =
        scales.map(|q| crate::model::ir::Quantization { axis: 0, ..q.clone() }.into());
    let matrix = Value::new(stored.name.clone(), stored.dtype, &[view.rows, view.depth]);
    let weights = graph.add_value(Value { data, quantization, ..matrix });
    let options = FullyConnectedOptions { keep_num_dims: true, ..Default::default() };
    graph[id] = node(Op::FULLY_CONNECTED, &[view.input, weights], view.output).with(options);
    graph[id].inputs.push(None);
    Ok(())
}

/// Returns whether the node keeps its place.
fn gather_as_lookup(graph: &mut Graph, id: NodeId) -> Result<bool> {
    let (&[Some(table), Some(mut ids)], &[output]) =
        (&graph[id].inputs[..], &graph[id].outputs[..])
    else {
        return Ok(true);
    };
    let GatherOptions { axis, batch_dims } = graph[id].options();
    let stored = graph[table].clone();
    let result = graph[output].clone();
    let open_axes = result.shape_signature.iter().filter(|&&len| len == -1).count();
    let is_table = stored.is_constant() && stored.is_float() && stored.len() >= LEAST_TABLE;
    if !is_table || stored.shape.len() != 2 || (axis, batch_dims) != (0, 0) || open_axes > 1 {
        return Ok(true);
    }
    // The rows would be given a shape that is not theirs.
    if !result.has_shape() {
        return Ok(true);
    }
    if graph[ids].dtype != TensorType::INT32 {
        let narrow = graph.add_value(graph[ids].sibling("_int32", TensorType::INT32));
        graph.push(node(Op::CAST, &[ids], narrow));
        ids = narrow;
    }
    if graph[ids].shape.len() == 1 {
        graph[id] = node(Op::EMBEDDING_LOOKUP, &[ids, table], output);
        return Ok(true);
    }
    let count = graph[ids].len();
    let mut flat = |suffix: &str, dtype, shape: &[usize]| {
        let mut value = Value::new(format!("{}{suffix}", result.name), dtype, shape);
        if open_axes > 0 {
            value.shape_signature = shape.iter().map(|&len| len as i32).collect();
            value.shape_signature[0] = -1;
        }
        graph.add_value(value)
    };
    let list = flat("_ids", TensorType::INT32, &[count]);
    let rows = flat("_rows", TensorType::FLOAT32, &[count, stored.shape[1]]);
    let sizes = match open_axes {
        0 => result.shape.iter().map(|&len| len as i32).collect(),
        _ => result.shape_signature.clone(),
    };
    let any_length = vector(graph, list, "_shape", &[-1_i32])?;
    let shape = vector(graph, output, "_shape", &sizes)?;
    graph.push(node(Op::RESHAPE, &[ids, any_length], list));
    // The lookup keeps the node's id, by which recipes know it.
    graph[id] = node(Op::EMBEDDING_LOOKUP, &[list, table], rows);
    graph.order.push(id);
    graph.push(node(Op::RESHAPE, &[rows, shape], output));
    Ok(false)
}

fn division_as_product(graph: &mut Graph, id: NodeId) -> Result<()> {
    let (&[Some(dividend), Some(divisor)], &[output]) =
        (&graph[id].inputs[..], &graph[id].outputs[..])
    else {
        return Ok(());
    };
    let inverse = floats(graph, divisor).map(|all| Vec::from_iter(all.iter().map(|x| x.recip())));
    if let Some(inverse) = inverse.filter(|all| all.iter().all(|x| x.is_normal())) {
        let factor = revised(graph, divisor, &inverse)?;
        let options = MulOptions { fused_activation_function: graph[id].activation() };
        graph[id] = node(Op::MUL, &[dividend, factor], output).with(options);
    }
    Ok(())
}

fn fake_quant_as_pair(graph: &mut Graph, id: NodeId) {
    let Node { inputs, outputs, .. } = &graph[id];
    if let (&[Some(input)], &[output], Some(affine)) =
        (&inputs[..], &outputs[..], trained_affine(&graph[id]))
    {
        let codes = graph.add_value(graph[output].sibling("", TensorType::INT8).quantized(affine));
        graph.push(node(Op::QUANTIZE, &[input], codes));
        graph[id] = node(Op::DEQUANTIZE, &[codes], output);
    }
}
