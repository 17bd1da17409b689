//! Shortens every chain of conversions to one operator, where one will do.
//!
//! A DEQUANTIZE and the QUANTIZE after it cancel if their parameters agree, and otherwise become one
//! requantizing step. Equal conversions are made once, and those of constants are made now.

use std::collections::HashMap;

use crate::model::ir::{Graph, Value, ValueId};
use crate::model::numeric::Affine;
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::model::tensor::{Pool, Tensor};
use crate::quantizer::rewrite::edit::{node, rename};
use crate::runtime::interpreter::prune;
use crate::runtime::kernels::lanes;
use crate::support::error::Result;

pub fn requantize(graph: &mut Graph) -> Result<()> {
    let links = graph.links();
    // The codes behind each dequantized value, and the value that stands in for a dropped one.
    let mut codes_of = HashMap::new();
    let mut replaced = HashMap::<ValueId, ValueId>::new();
    let mut made = HashMap::new();
    graph.rewrite(|graph, at| {
        let (code, Some(mut input), &[output]) =
            (graph[at].code, graph[at].input(0), &graph[at].outputs[..])
        else {
            return Ok(true);
        };
        input = replaced.get(&input).copied().unwrap_or(input);
        if code == Op::DEQUANTIZE && is_activation(&graph[input]) && !graph[input].is_constant() {
            codes_of.insert(output, input);
        }
        if code != Op::QUANTIZE || !is_activation(&graph[output]) {
            return Ok(true);
        }
        let Some(wanted) = graph[output].affine() else { return Ok(true) };
        let dtype = graph[output].dtype;
        input = codes_of.get(&input).copied().unwrap_or(input);
        input = by_way_of_int8(graph, input, output).unwrap_or(input);
        graph[at].inputs[0] = Some(input);
        let conversion = (input, dtype, wanted.scale.to_bits(), wanted.zero_point);
        let is_identity = graph[input].dtype == dtype && graph[input].affine() == Some(wanted);
        match if is_identity { Some(input) } else { made.get(&conversion).copied() } {
            Some(same) if !links.is_output(output) => replaced.insert(output, same),
            // An output keeps its id, so its producer writes there instead.
            Some(same)
                if links.producer(same).is_some()
                    && !links.is_output(same)
                    && !graph[same].is_constant()
                    && !replaced.contains_key(&same) =>
            {
                replaced.insert(same, output)
            }
            _ if graph[input].is_constant() && graph[input].is_float() => {
                let codes = quantized(&graph[input].tensor()?, dtype, wanted)?;
                graph[output].data = Some(codes.into_bytes());
                made.insert(conversion, output)
            }
            _ => {
                made.insert(conversion, output);
                return Ok(true);
            }
        };
        Ok::<_, crate::support::error::Error>(false)
    })?;
    let last = |value: &ValueId| replaced.get(value).copied().unwrap_or(*value);
    rename(graph, &replaced.iter().map(|(&old, new)| (old, last(new))).collect());
    prune(graph);
    Ok(())
}

/// No runtime converts between int16 and uint8 in one step. Returns the int8 value between them.
fn by_way_of_int8(graph: &mut Graph, input: ValueId, output: ValueId) -> Option<ValueId> {
    let unsigned = match (graph[input].dtype, graph[output].dtype) {
        (TensorType::UINT8, TensorType::INT16) => &graph[input],
        (TensorType::INT16, TensorType::UINT8) => &graph[output],
        _ => return None,
    };
    let Affine { scale, zero_point } = unsigned.affine()?;
    let signed =
        unsigned.sibling("", TensorType::INT8).quantized(Affine::new(scale, zero_point - 128));
    let signed = graph.add_value(signed);
    graph.push(node(Op::QUANTIZE, &[input], signed));
    Some(signed)
}

fn is_activation(value: &Value) -> bool {
    matches!(value.dtype, TensorType::INT8 | TensorType::UINT8 | TensorType::INT16)
        && value.affine().is_some()
}

/// Infinities, as in fill values, become the extreme codes.
fn quantized(reals: &Tensor, dtype: TensorType, affine: Affine) -> Result<Tensor> {
    let mut tensor = Pool::default().tensor(dtype, reals.shape())?;
    let reals = reals.values::<f32>()?;
    let codes = dtype.codes().unwrap_or(crate::model::numeric::Codes::INT8);
    match dtype {
        TensorType::INT16 => {
            lanes::map(reals, tensor.cast_mut(), |x| affine.quantize(x, codes) as i16)
        }
        _ => lanes::map(reals, tensor.cast_mut(), |x| affine.quantize(x, codes) as u8),
    }
    Ok(tensor)
}
