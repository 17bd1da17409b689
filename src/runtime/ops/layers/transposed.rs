//! TRANSPOSE_CONV, CONV_3D_TRANSPOSE and MediaPipe's transposed convolution.

use super::conv::volume_stepping;
use super::numerics::{Matrix, Numerics};
use super::product::{Problem, Product, Shapes, axes};
use super::{CONV, TRANSPOSED};
use crate::model::ir::{Graph, Node, NodeId, Value};
use crate::model::schema::{BuiltinOperator, Padding, TransposeConvOptions};
use crate::model::tensor::{Shape, Tensor};
use crate::runtime::kernels::filter::Geometry;
use crate::runtime::kernels::window::Slide;
use crate::runtime::ops::layer::Stepping;
use crate::runtime::ops::{Kernel, LayerKind, Site, single};
use crate::support::error::{Result, ensure, invalid};

pub const MEDIAPIPE_NAME: &str = "Convolution2DTransposeBias";

pub fn transpose_conv(site: &Site) -> Result<Kernel> {
    let stepping = LayerKind::Transposed.stepping(site);
    let product = Product::new(site, TRANSPOSED, move |shapes| {
        planar(&stepping, shapes, axes("output", &wanted_shape(shapes.wanted)?)?)
    })?;
    single(move |inputs, pool| product.run(inputs, pool))
}

fn wanted_shape(tensor: Option<&Tensor>) -> Result<Shape> {
    let sizes = tensor.ok_or_else(|| invalid!("input 0 is missing"))?.to_i64()?;
    let size = |&size: &i64| u32::try_from(size).map(|size| size as usize);
    let shape: Result<Shape, _> = sizes.iter().map(size).collect();
    shape.map_err(|_| invalid!("it asks for an output of shape {sizes:?}"))
}

fn planar(stepping: &Stepping<2>, shapes: &Shapes, wanted: [usize; 4]) -> Result<Problem> {
    let [batch, height, width, inputs] = axes("input", shapes.input)?;
    let [outputs, rows, columns, channels] = axes("filter", shapes.weights)?;
    ensure!(
        (channels, outputs) == (inputs, wanted[3]),
        "a filter of shape {:?} cannot turn {inputs} channels into {}",
        shapes.weights,
        wanted[3]
    );
    let [down, across] = stepping.slides([wanted[1], wanted[2]], [rows, columns])?;
    // The input need not be as large as the output implies.
    let slides =
        [Slide::pointwise(1), Slide { output: height, ..down }, Slide { output: width, ..across }];
    Ok(Problem {
        geometry: Geometry { batch, slides, inputs, outputs, transposed: true },
        by_output: true,
        output: Shape::from_slice(&[batch, wanted[1], wanted[2], outputs]),
    })
}

pub fn conv_3d_transpose(site: &Site) -> Result<Kernel> {
    let stepping = volume_stepping(site)?;
    let numerics = Numerics::of(site, &TRANSPOSED)?;
    single(move |operands, pool| {
        let filter = operands.get(1)?;
        let input = operands.get(2)?;
        let [batch, depth, height, width, inputs] = axes("input", input.shape())?;
        let [layers, rows, columns, outputs, channels] = axes("filter", filter.shape())?;
        let [_, deep, high, wide, _] = axes("output", &wanted_shape(operands.optional(0))?)?;
        ensure!(
            channels == inputs && !filter.is_empty(),
            "a filter of shape {:?} does not fit {inputs} input channels",
            filter.shape()
        );
        let mut slides = stepping.slides([deep, high, wide], [layers, rows, columns])?;
        slides.iter_mut().zip([depth, height, width]).for_each(|(slide, len)| slide.output = len);
        let geometry = Geometry { batch, slides, inputs, outputs, transposed: true };
        let mut output = pool.tensor(numerics.output, &[batch, deep, high, wide, outputs])?;
        if !output.is_empty() {
            let tensor =
                &Tensor::from_array(filter.view::<f32>()?.permuted_axes(vec![3, 0, 1, 2, 4]))?;
            let depth = tensor.len() / outputs;
            let matrix = Matrix { tensor, first: 0, depth, outputs, by_output: true };
            let prepared = numerics.prepare(&geometry, matrix, operands.optional(3))?;
            prepared.run(&geometry, input.bytes(), output.bytes_mut(), pool)?;
        }
        Ok(output)
    })
}

/// MediaPipe's options are a C struct: the padding, then the strides across and down.
fn mediapipe_options(node: &Node) -> Result<TransposeConvOptions> {
    let &[padding, stride_w, stride_h, ..] = node.custom_options.as_chunks().0 else {
        return Err(invalid!("its options are {} bytes long, not 12", node.custom_options.len()));
    };
    let padding = match i32::from_le_bytes(padding) {
        1 => Padding::SAME,
        2 => Padding::VALID,
        other => return Err(invalid!("its padding {other} is unknown")),
    };
    let stride_w = i32::from_le_bytes(stride_w);
    let stride_h = i32::from_le_bytes(stride_h);
    Ok(TransposeConvOptions { padding, stride_w, stride_h, ..Default::default() })
}

pub fn transpose_conv_bias(site: &Site) -> Result<Kernel> {
    let TransposeConvOptions { padding, stride_w, stride_h, .. } = mediapipe_options(site.node)?;
    let stepping = Stepping { padding, strides: [stride_h, stride_w], dilations: [1, 1] };
    let wanted = axes("output", &site.output(0)?.shape)?;
    let product = Product::new(site, CONV, move |shapes| planar(&stepping, shapes, wanted))?;
    single(move |inputs, pool| product.run(inputs, pool))
}

/// Turns MediaPipe's transposed convolution into the builtin one, which can be quantized. Returns
/// whether the node was one, with a fixed output shape.
pub fn replace_transpose_conv_bias(graph: &mut Graph, id: NodeId) -> Result<bool> {
    let node = &graph[id];
    if node.code != BuiltinOperator::CUSTOM {
        return Ok(false);
    }
    let (&[Some(input), Some(weights), Some(bias)], &[output], Some(MEDIAPIPE_NAME)) =
        (&node.inputs[..], &node.outputs[..], node.custom_code.as_deref())
    else {
        return Ok(false);
    };
    if !graph[output].has_static_shape() {
        return Ok(false);
    }
    let options = mediapipe_options(node)?;
    let sizes = Vec::from_iter(graph[output].shape.iter().map(|&size| size as i32));
    let name = format!("{}_shape", graph[output].name);
    let shape = graph.add_value(Value::constant(name, Tensor::new(&[sizes.len()], &sizes)?));
    let operands = [shape, weights, input, bias];
    graph[id] = Node::new(BuiltinOperator::TRANSPOSE_CONV, &operands, &[output]).with(options);
    Ok(true)
}
