//! Which back ends compute each form of each layer correctly, and the version that it needs.

use super::numerics::{bias, declared_bias_type, is_grouped};
use crate::model::ir::Value;
use crate::model::schema::{
    ActivationFunctionType as Activation, BatchMatMulOptions, FullyConnectedOptions,
    TensorType as Type,
};
use crate::model::tensor::element_count;
use crate::runtime::ops::violation::{fails_if, falls_back_if};
use crate::runtime::ops::{
    Compute, Granularity, Layer, LayerForm, LayerKind, Site, Version, Violation, activation_bounds,
    v,
};
use crate::runtime::target::Backends;
use Compute::{Dynamic, Int8, Int16};
use Granularity::{Block, Channel, Tensor};

pub fn layer_of(site: &Site) -> Option<Layer> {
    crate::runtime::ops::descriptor(site.node)?.layer
}

fn weights_shape<'a>(site: &Site<'a>) -> &'a [usize] {
    site.optional_input(1).map_or(&[], |weights| &weights.shape)
}

fn only_if(condition: bool, backends: Backends) -> Backends {
    if condition { backends } else { Backends::NONE }
}

/// Whether LiteRT's builtin hybrid FULLY_CONNECTED takes its special path for int4 weights.
pub fn has_int4_path(site: &Site) -> bool {
    matches!(*weights_shape(site), [outputs, inputs] if outputs >= 4 && inputs >= 32 && inputs % 2 == 0)
}

pub fn dense(site: &Site, form: LayerForm) -> Backends {
    let activation = site.node.activation();
    let has_shape = site.optional_input(0).is_none_or(Value::has_shape);
    match (form.compute, form.bits, form.granularity) {
        // XNNPACK takes an input without a stored shape for a scalar, and fails to quantize that.
        (Dynamic, ..) if !has_shape => Backends::NONE,
        (Dynamic, 4, Block(size)) => {
            let divides = weights_shape(site).last().is_some_and(|len| len.is_multiple_of(size));
            // The builtin kernel drops the activation. XNNPACK leaves it the blocks it cannot take.
            let builtin = has_int4_path(site) && size % 2 == 0 && activation == Activation::NONE;
            let xnnpack = size % 32 == 0 && activation_bounds(activation).is_ok();
            only_if(divides && builtin, Backends::BUILTIN | Backends::XNNPACK)
                | only_if(divides && xnnpack, Backends::XNNPACK)
        }
        (_, _, Block(_)) => Backends::NONE,
        (Int8 | Int16, ..) if activation_bounds(activation).is_err() => Backends::NONE,
        (Int8 | Int16, 8, _) => Backends::ALL,
        (Int8, 4, Tensor) => Backends::CPU,
        (Int8 | Int16 | Dynamic, 8 | 4 | 2, _) | (Int16, 16, _) => Backends::LITERT,
        _ => Backends::NONE,
    }
}

pub fn conv(site: &Site, form: LayerForm) -> Backends {
    let channels = site.optional_input(0).and_then(|input| input.shape.last());
    let is_grouped = channels.is_some() && channels != weights_shape(site).last();
    match (form.compute, form.bits, form.granularity) {
        // Only the per-channel hybrid kernel has groups.
        (Dynamic, 8 | 4, Tensor) if is_grouped => Backends::XNNPACK,
        (_, _, Block(_)) => Backends::NONE,
        (Int8 | Int16, 8, _) => Backends::ALL,
        (Int8, 4, _) => Backends::CPU,
        (Int16 | Dynamic, 8 | 4, _) => Backends::LITERT,
        _ => Backends::NONE,
    }
}

pub fn depthwise(_: &Site, form: LayerForm) -> Backends {
    match (form.compute, form.bits, form.granularity) {
        (Int8 | Int16, 8, Tensor | Channel) => Backends::ALL,
        (Int8, 4, Tensor | Channel) => Backends::CPU,
        (Dynamic, 8, Channel) => Backends::LITERT,
        _ => Backends::NONE,
    }
}

pub fn transposed(_: &Site, form: LayerForm) -> Backends {
    match (form.compute, form.bits, form.granularity) {
        (Int8 | Int16, 8, Tensor | Channel) => Backends::ALL,
        (Dynamic, 8, Tensor | Channel) => Backends::LITERT,
        _ => Backends::NONE,
    }
}

pub fn matmul(_: &Site, form: LayerForm) -> Backends {
    match (form.compute, form.bits, form.granularity) {
        (Int8, 8, Tensor) | (Int16, 16, Tensor) => Backends::ALL,
        (Int16, 8, Tensor) | (Dynamic, 8, Tensor | Channel) => Backends::LITERT,
        _ => Backends::NONE,
    }
}

pub fn table(site: &Site, form: LayerForm) -> Backends {
    let shape = weights_shape(site);
    let row = element_count(shape.get(1..).unwrap_or_default());
    let fills_bytes = |len: usize| (len % 8 * form.bits as usize).is_multiple_of(8);
    match (form.compute, form.bits, form.granularity) {
        (Int8 | Dynamic, 8, Tensor) => Backends::CPU,
        (Dynamic, 8 | 4 | 2, Tensor | Channel) => only_if(fills_bytes(row), Backends::LITERT),
        (Dynamic, 4 | 2, Block(size)) => {
            let fits = shape.len() == 2 && row.is_multiple_of(size) && fills_bytes(size);
            only_if(fits, Backends::LITERT)
        }
        _ => Backends::NONE,
    }
}

/// The limits on shapes and options that hold for every integer form.
pub fn refusals(site: &Site, compute: Compute) -> Vec<Violation> {
    let (Some(layer), Int8 | Int16) = (layer_of(site), compute) else { return Vec::new() };
    let stride = layer.kind.stepping(site).strides.into_iter().max().unwrap_or(1);
    let falls_back = |broken: bool, reason: &str| falls_back_if(broken, Backends::ETHOS_U, reason);
    let mut violations = match layer.kind {
        LayerKind::Dense => {
            let is_clamp = activation_bounds(site.node.activation()).is_ok();
            fails_if(!is_clamp, Backends::ALL, "its fused activation is not a clamp")
        }
        LayerKind::Depthwise => falls_back(stride > 3, "its stride is above 3"),
        LayerKind::Transposed => falls_back(stride > 2, "its stride is above 2"),
        LayerKind::MatMul => {
            falls_back(compute == Int16, "only Ethos-U85 multiplies int16 matrices")
        }
        LayerKind::Conv | LayerKind::Table => Vec::new(),
    };
    if layer.bias.is_some() {
        let mut parameters =
            site.optional_input(layer.weights).into_iter().chain(bias(site, &layer));
        let is_computed = parameters.any(|value| !value.is_constant());
        violations.extend(falls_back(is_computed, "its weights or bias are computed"));
    }
    violations
}

/// The version that a layer's weights and options call for.
pub fn version(site: &Site) -> Version {
    let (Some(layer), Some(weights)) = (layer_of(site), site.optional_input(1)) else {
        return Version::FIRST;
    };
    let input = site.optional_input(layer.input).map_or(Type::FLOAT32, |input| input.dtype);
    let hybrid = input == Type::FLOAT32 && weights.is_quantized();
    let per_channel = weights.is_quantized() && weights.affine().is_none();
    let int4 = weights.dtype == Type::INT4;
    let int2 = weights.dtype == Type::INT2;
    let bias_type = input == Type::INT16 && declared_bias_type(site) != Type::FLOAT32;
    let needs: &[(bool, Version)] = match layer.kind {
        LayerKind::Dense => {
            let options: FullyConnectedOptions = site.options();
            &[
                (hybrid, v(3, 1, 14)),
                (options.keep_num_dims, v(5, 2, 0)),
                (site.node.inputs.len() == 2, v(6, 2, 1)),
                (weights.sparsity().is_some(), v(8, 2, 3)),
                (hybrid && options.asymmetric_quantize_inputs, v(9, 2, 3)),
                (int4, v(10, 2, 11)),
                (bias_type, v(11, 2, 15)),
                (hybrid && per_channel, v(12, 2, 17)),
                (int4 && input == Type::INT16, v(13, 2, 18)),
                (int2, v(14, 2, 21)),
            ]
        }
        LayerKind::Conv => &[
            (hybrid, v(2, 1, 14)),
            (hybrid && per_channel, v(5, 2, 4)),
            (is_grouped(site), v(6, 2, 9)),
            (int4, v(7, 2, 11)),
            (bias_type, v(8, 2, 15)),
        ],
        LayerKind::Depthwise => &[
            (layer.kind.stepping(site).dilations != [1, 1], v(2, 1, 12)),
            (hybrid, v(4, 2, 2)),
            (hybrid && per_channel, v(6, 2, 3)),
            // This is version 7, but the reference resolver runs it and knows none above 6.
            (int4, v(6, 2, 11)),
        ],
        LayerKind::Transposed => &[
            (true, v(1, 1, 9)),
            (bias(site, &layer).is_some(), v(3, 2, 3)),
            (site.node.activation() != Activation::NONE, v(4, 2, 13)),
            (bias_type, v(5, 2, 15)),
        ],
        LayerKind::MatMul => &[
            (true, v(1, 2, 3)),
            (hybrid && site.options::<BatchMatMulOptions>().asymmetric_quantize_inputs, v(4, 2, 5)),
        ],
        LayerKind::Table => {
            &[(true, v(1, 1, 13)), (int4 || per_channel, v(4, 2, 18)), (int2, v(5, 2, 21))]
        }
    };
    needs.iter().filter(|need| need.0).map(|need| need.1).max().unwrap_or(Version::FIRST)
}
