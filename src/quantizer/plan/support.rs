//! The form nearest to a wanted one that the target computes correctly.

use super::Reason;
use crate::model::ir::{Value, ValueId};
use crate::model::schema::{
    ActivationFunctionType as Activation, BuiltinOperator as Op, TensorType,
};

use crate::runtime::ops::{
    self, Compute, Descriptor, Form, Granularity, LayerForm, LayerKind, LayerView, Site, WeightType,
};
use crate::runtime::target::{Backends, TargetProfile};

/// What a scale and a zero point take in a file.
const SCALE_BYTES: usize = 12;
/// The weights below which a DEQUANTIZE takes more bytes than it saves.
pub const LEAST_STORED: usize = 96;

/// The bytes that a layer's weights and their scales take in the given form.
pub fn weight_bytes(view: &LayerView, form: Form) -> usize {
    let count = view.weight_count();
    let Some((dtype, granularity)) = form.weights else { return 4 * count };
    if dtype == WeightType::Fp16 {
        return 2 * count;
    }
    let scales = match granularity {
        Granularity::Tensor => SCALE_BYTES,
        // An integer bias repeats the scales.
        Granularity::Channel => {
            view.rows * SCALE_BYTES * (1 + usize::from(form.compute.is_integer()))
        }
        Granularity::Block(size) => 2 * count / size,
    };
    count * dtype.bits() as usize / 8 + scales
}

/// `wanted`, with more bits or other scales for its weights if need be.
pub fn settle(site: &Site, target: &TargetProfile, wanted: Form) -> Result<Form, Reason> {
    let descriptor = ops::descriptor(site.node).ok_or(Reason::Unknown)?;
    // A back end that lacks the float operator loses nothing by lacking the integer one.
    let needed = Some(target.kernels & descriptor.float).filter(|needed| !needed.is_empty());
    let needed = needed.unwrap_or(target.kernels);
    let view = LayerView::of(site.graph, site.node);
    if wanted.compute.is_integer() {
        if casts_integers(site) {
            return Ok(Form { weights: None, ..wanted });
        }
        check_integer(site, descriptor, view, wanted.compute, needed)?;
    }

    let weights = match (view, wanted.compute, wanted.weights) {
        (_, Compute::Float, None) => None,
        (_, Compute::Float | Compute::Dynamic, _) if !target.expands_weights => {
            return Ok(Form::FLOAT);
        }
        (Some(view), Compute::Float, Some((dtype, granularity))) => {
            return Ok(weight_only(site, &view, target, dtype, granularity));
        }
        // Its rows are data, which is copied to the output.
        (Some(view), Compute::Int8, _) if view.kind() == LayerKind::Table => None,
        (Some(view), compute, Some((dtype, granularity))) => {
            let dtype = dtype.at_least(target.least_weight_bits);
            Some(layer_weights(site, &view, needed, compute, dtype, granularity)?)
        }
        (None, Compute::Float, Some(_)) => Some((WeightType::Fp16, Granularity::Tensor)),
        (None, compute, _) if descriptor.lower_state.is_some() => {
            check_refusals(site, descriptor, compute, needed)?;
            Some((WeightType::Int8, Granularity::Tensor))
        }
        (None, Compute::Int8 | Compute::Int16, _) => None,
        _ => return Err(Reason::NoKernel),
    };
    Ok(Form { compute: wanted.compute, weights })
}

/// Whether the node makes floats of integers or booleans, which are codes with a scale of 1.
fn casts_integers(site: &Site) -> bool {
    let is_whole = |input: &Value| {
        input.dtype.codes().is_some() || matches!(input.dtype, TensorType::BOOL | TensorType::INT64)
    };
    site.node.code == Op::CAST && site.input(0).is_ok_and(is_whole)
}

fn check_integer(
    site: &Site,
    descriptor: &Descriptor,
    view: Option<LayerView>,
    compute: Compute,
    needed: Backends,
) -> Result<(), Reason> {
    let runs = if compute == Compute::Int8 { descriptor.int8 } else { descriptor.int16 };
    if !runs.contains(needed) {
        return Err(Reason::NoKernel);
    }
    check_refusals(site, descriptor, compute, needed)?;
    let has_bias = descriptor.layer.is_some_and(|layer| layer.bias.is_some());
    if has_bias && !view.is_some_and(|view| view.is_affine(site.graph)) {
        return Err(Reason::Refused("its weights or bias are not float constants".to_owned()));
    }
    let packed = |input: ValueId| site.graph[input].is_quantized();
    if site.node.operands().any(packed) {
        return Err(Reason::Refused("its weights are already packed".to_owned()));
    }
    Ok(())
}

fn check_refusals(
    site: &Site,
    descriptor: &Descriptor,
    compute: Compute,
    needed: Backends,
) -> Result<(), Reason> {
    let mut refusals = (descriptor.refusals)(site, compute).into_iter();
    refusals
        .find(|breach| breach.hurts.intersects(needed))
        .map_or(Ok(()), |breach| Err(Reason::Refused(breach.reason)))
}

fn layer_weights(
    site: &Site,
    view: &LayerView,
    mut needed: Backends,
    compute: Compute,
    dtype: WeightType,
    granularity: Granularity,
) -> Result<(WeightType, Granularity), Reason> {
    use {Granularity::*, WeightType::*};
    let mut bare = site.node.clone();
    let candidates = match granularity {
        Block(_) => {
            // Lowering splits the activation off, and the reference kernels never run blocks.
            bare.set_activation(Activation::NONE);
            needed.remove(Backends::REFERENCE);
            vec![(dtype, granularity), (dtype, Block(32)), (Int8, Channel), (Int8, Tensor)]
        }
        _ => {
            let other = if granularity == Channel { Tensor } else { Channel };
            let types = [Int2, Int4, Int8].into_iter().filter(|&wider| wider >= dtype);
            types.flat_map(|dtype| [(dtype, granularity), (dtype, other)]).collect()
        }
    };
    let site = Site { node: &bare, ..*site };
    let runs = |&(dtype, granularity): &(WeightType, Granularity)| {
        let form = LayerForm { compute, bits: dtype.bits(), granularity };
        (view.layer.runs)(&site, form).contains(needed)
    };
    candidates.into_iter().find(runs).ok_or(Reason::NoKernel)
}

/// Weights behind a DEQUANTIZE, in the most exact type that is no larger than the one asked for.
fn weight_only(
    site: &Site,
    view: &LayerView,
    target: &TargetProfile,
    dtype: WeightType,
    granularity: Granularity,
) -> Form {
    let stored =
        |dtype, granularity| Form { compute: Compute::Float, weights: Some((dtype, granularity)) };
    let fp16 = stored(WeightType::Fp16, Granularity::Tensor);
    let asked = match granularity {
        Granularity::Block(_) => stored(WeightType::Int8, Granularity::Channel),
        _ => stored(dtype, granularity),
    };
    if view.weight_count() <= LEAST_STORED {
        Form::FLOAT
    } else if weight_bytes(view, fp16) <= weight_bytes(view, asked) {
        fp16
    } else if view.kind() == LayerKind::Table {
        // A lookup expands only the rows that it reads.
        let lookup = Form { compute: Compute::Dynamic, weights: Some((dtype, granularity)) };
        settle(site, target, lookup).unwrap_or(asked)
    } else {
        asked
    }
}
