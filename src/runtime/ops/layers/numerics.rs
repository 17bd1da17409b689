//! The forms of a layer: which arithmetic its types call for, and whose rounding.

use std::borrow::Cow;

use bytemuck::{cast_slice, cast_slice_mut};
use fearless_simd::Level;
use ndarray::{Array2, ArrayView2, Axis, ShapeBuilder};

use super::clamp_of;
use crate::model::ir::{Details, Value};
use crate::model::numeric::{Codes, Range};
use crate::model::schema::{
    BatchMatMulOptions, BuiltinOptions, FullyConnectedOptions, TensorType as Type,
};
use crate::model::tensor::{Pool, Tensor};
use crate::runtime::kernels::filter::{
    BlockwiseFilter, DynamicFilter, Ends, Filter, Geometry, InputScales, IntegerFilter,
    Requantizer, Rule, Sink, UnpackedFilter, WinogradFilter,
};
use crate::runtime::kernels::gemm::Float;
use crate::runtime::ops::{Layer, LayerKind, Site};
use crate::runtime::target::Rounding;
use crate::support::error::{Result, ensure, invalid, unsupported};

/// One `[depth, outputs]` matrix among the elements of a tensor.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub tensor: &'a Tensor,
    pub first: usize,
    pub depth: usize,
    pub outputs: usize,
    /// Whether the weights of one output are adjacent.
    pub by_output: bool,
}

impl Matrix<'_> {
    fn view<'v, T>(&self, values: &'v [T]) -> Result<ArrayView2<'v, T>> {
        let shape = (self.depth, self.outputs).set_f(self.by_output);
        ArrayView2::from_shape(shape, &values[self.first..]).map_err(|error| invalid!("{error}"))
    }
}

/// All that a layer's kernel takes from the types and scales in the file.
pub struct Numerics {
    pub input: Type,
    pub output: Type,
    is_dense: bool,
    bounds: Range,
    form: Form,
}

enum Form {
    /// With the real values of quantized weights that no hybrid kernel takes.
    Float(Option<Tensor>),
    Dynamic {
        scales: Vec<f32>,
        input: InputScales,
    },
    Blockwise {
        scales: Tensor,
        asymmetric: bool,
    },
    Integer(Integer),
}

struct Integer {
    ratios: Vec<f64>,
    rule: Rule,
    input_zero: i32,
    weight_zeros: Vec<i64>,
    output_zero: i32,
    codes: Codes,
}

/// Weights and bias, ready to run.
pub enum Prepared {
    Float(Filter<Float>),
    Unpacked(UnpackedFilter),
    Winograd(WinogradFilter),
    Dynamic(DynamicFilter),
    Blockwise(BlockwiseFilter),
    Integer(IntegerFilter),
}

impl Numerics {
    pub fn of(site: &Site, layer: &Layer) -> Result<Self> {
        let input = site.input(layer.input)?.dtype;
        let weights = site.input(layer.weights)?;
        let form = match input {
            Type::FLOAT32 if !weights.is_quantized() => Form::Float(None),
            Type::FLOAT32 => dynamic(site, layer)?,
            Type::INT8 | Type::UINT8 | Type::INT16 => Form::Integer(Integer::of(site, layer)?),
            other => return Err(unsupported!("there is no kernel for {other} inputs")),
        };
        let output = if input == Type::FLOAT32 { input } else { site.output(0)?.dtype };
        Ok(Self {
            input,
            output,
            is_dense: layer.kind == LayerKind::Dense,
            bounds: clamp_of(site),
            form,
        })
    }

    pub fn prepare(
        &self,
        geometry: &Geometry,
        weights: Matrix,
        bias: Option<&Tensor>,
    ) -> Result<Prepared> {
        let level = Level::new();
        let outputs = geometry.outputs;
        let scales = match &self.form {
            Form::Dynamic { scales, .. } => scales.len(),
            Form::Integer(form) => form.ratios.len(),
            _ => 1,
        };
        ensure!(scales == 1 || scales == outputs, "it has {scales} scales for {outputs} channels");
        let count = bias.map_or(outputs, Tensor::len);
        ensure!(count == outputs, "its bias has {count} values for {outputs} channels");
        let real_bias = || bias.map_or(Ok(vec![0.0; outputs]), |b| b.to_f32().map(Cow::into_owned));
        Ok(match &self.form {
            Form::Float(real) => {
                let ends = Ends { bias: real_bias()?, bounds: [self.bounds.min, self.bounds.max] };
                let tensor = real.as_ref().unwrap_or(weights.tensor);
                let is_plain = tensor.dtype() == Type::FLOAT32
                    && weights.by_output
                    && tensor.len() == weights.depth * outputs;
                let rows = geometry.dense_rows(weights.depth);
                let suits = self.is_dense || rows.is_some_and(|n| n <= UnpackedFilter::FEW_ROWS);
                if is_plain && suits && tensor.len() >= UnpackedFilter::LEAST_WEIGHTS {
                    return Ok(Prepared::Unpacked(UnpackedFilter {
                        level,
                        weights: tensor.clone(),
                        ends,
                    }));
                }
                let values = tensor.to_f32()?;
                let weights = weights.view(&values)?;
                match WinogradFilter::pays(geometry, weights.nrows()) {
                    true => Prepared::Winograd(WinogradFilter::new(level, weights, ends)?),
                    false => Prepared::Float(Filter::new(level, geometry, weights, ends)?),
                }
            }
            Form::Dynamic { scales, input } => {
                // The first hybrid files labelled their signed weights as uint8.
                let codes = match weights.tensor.dtype() {
                    Type::UINT8 => Cow::Borrowed(weights.tensor.cast()),
                    _ => weights.tensor.to_i8()?,
                };
                let weights = (weights.view(&codes)?, &scales[..]);
                let bias = real_bias()?;
                let filter =
                    DynamicFilter::new(level, geometry, weights, &bias, self.bounds, *input);
                Prepared::Dynamic(filter?)
            }
            Form::Blockwise { scales, asymmetric } => {
                let codes = weights.tensor.to_i8()?;
                let blocks = scales.len() / outputs;
                let scales = Matrix { depth: blocks, ..weights }.view(scales.cast())?;
                let weights = (weights.view(&codes)?, scales);
                Prepared::Blockwise(BlockwiseFilter::new(
                    level,
                    weights,
                    real_bias()?,
                    self.bounds,
                    *asymmetric,
                )?)
            }
            Form::Integer(form) => {
                let bias = bias.map_or(Ok(vec![0; outputs]), Tensor::to_i64)?;
                let (codes, wide);
                let digits = if form.has_byte_weights(weights.tensor.dtype()) {
                    codes = weights.tensor.to_i8()?;
                    vec![weights.view(&codes)?]
                } else {
                    wide = IntegerFilter::digits(form.centered(weights)?);
                    wide.iter().map(|digit| digit.view()).collect()
                };
                let Integer { rule, ref ratios, output_zero, codes, input_zero, .. } = *form;
                let output =
                    (self.output, Requantizer::new(rule, ratios, outputs, output_zero, codes));
                let input = (self.input, input_zero);
                Prepared::Integer(IntegerFilter::new(
                    level, geometry, &digits, &bias, input, output,
                )?)
            }
        })
    }
}

impl Prepared {
    /// `input` and `out` are the bytes of tensors, and `out` is not empty.
    pub fn run(
        &self,
        geometry: &Geometry,
        input: &[u8],
        out: &mut [u8],
        pool: &mut Pool,
    ) -> Result<()> {
        match self {
            Self::Float(filter) => {
                filter.run(geometry, cast_slice(input), 0.0, Sink::Store(cast_slice_mut(out)), pool)
            }
            Self::Dynamic(filter) => {
                filter.run(geometry, cast_slice(input), cast_slice_mut(out), pool)
            }
            Self::Winograd(filter) => {
                filter.run(geometry, cast_slice(input), cast_slice_mut(out), pool)
            }
            Self::Unpacked(filter) => filter.run(cast_slice(input), cast_slice_mut(out), pool),
            Self::Blockwise(filter) => filter.run(cast_slice(input), cast_slice_mut(out), pool),
            Self::Integer(filter) => filter.run(geometry, input, out, pool),
        }
    }
}

/// The scales and zero points of weights that have one of each, or one for each output channel.
pub fn channel_parameters<'a>(site: &Site<'a>, layer: &Layer) -> Option<(&'a [f32], &'a [i64])> {
    let weights = site.optional_input(layer.weights)?;
    let quantization = weights.quantization.as_ref().filter(|q| q.details == Details::None)?;
    let count = quantization.scales.len();
    let axis = layer.channel_axis(site);
    let per_channel = quantization.axis == axis && weights.shape.get(axis) == Some(&count);
    let fits = (count == 1 || count > 1 && per_channel) && quantization.zero_points.len() == count;
    fits.then_some((&quantization.scales, &quantization.zero_points))
}

fn dynamic(site: &Site, layer: &Layer) -> Result<Form> {
    let weights = site.input(layer.weights)?;
    if let Some(scales) = block_scales(site, layer)? {
        let asymmetric = site.options::<FullyConnectedOptions>().asymmetric_quantize_inputs;
        return Ok(Form::Blockwise { scales, asymmetric });
    }
    let is_narrow = weights.dtype.bits().is_some_and(|bits| bits <= 8);
    let Some((scales, _)) = channel_parameters(site, layer)
        .filter(|(_, zeros)| is_narrow && zeros.iter().all(|&zero| zero == 0))
    else {
        let id = site.node.input(layer.weights).filter(|&id| site.graph[id].is_constant());
        let id = id.ok_or_else(|| unsupported!("its computed weights are not symmetric"))?;
        return Ok(Form::Float(Some(site.graph.real_constant(id)?)));
    };
    let asymmetric = match layer.kind {
        LayerKind::Dense => site.options::<FullyConnectedOptions>().asymmetric_quantize_inputs,
        LayerKind::MatMul => site.options::<BatchMatMulOptions>().asymmetric_quantize_inputs,
        LayerKind::Conv => is_grouped(site) || scales.iter().any(|&scale| scale != scales[0]),
        _ => true,
    };
    let per_row = matches!(layer.kind, LayerKind::Dense | LayerKind::MatMul);
    Ok(Form::Dynamic { scales: scales.to_vec(), input: InputScales { per_row, asymmetric } })
}

/// The scales of a dense layer's constant weights, if they are in blocks that have a kernel.
fn block_scales(site: &Site, layer: &Layer) -> Result<Option<Tensor>> {
    let weights = site.input(layer.weights)?;
    let details = weights.quantization.as_ref().map(|quantization| &quantization.details);
    let (
        LayerKind::Dense,
        &[_, inputs],
        Some(&Details::Blockwise { scales, zero_points: None, block_size, .. }),
    ) = (layer.kind, &weights.shape[..], details)
    else {
        return Ok(None);
    };
    let scales = site.graph.real_constant(scales)?;
    ensure!(
        inputs.is_multiple_of(block_size)
            && scales.len().saturating_mul(block_size) == weights.len(),
        "{} scales for blocks of {block_size} do not fit weights of shape {:?}",
        scales.len(),
        weights.shape
    );
    let is_narrow = matches!(weights.dtype, Type::INT4 | Type::INT2);
    Ok((is_narrow && weights.is_constant() && BlockwiseFilter::takes(block_size)).then_some(scales))
}

/// Whether a CONV_2D's filter sees only some of the input channels.
pub fn is_grouped(site: &Site) -> bool {
    let channels = |position| site.optional_input(position).and_then(|value| value.shape.last());
    channels(0) != channels(1)
}

/// The `quantized_bias_type` option, which is FLOAT32 where it is unset.
pub fn declared_bias_type(site: &Site) -> Type {
    match &site.node.options {
        BuiltinOptions::FullyConnectedOptions(options) => options.quantized_bias_type,
        BuiltinOptions::Conv2DOptions(options) => options.quantized_bias_type,
        BuiltinOptions::TransposeConvOptions(options) => options.quantized_bias_type,
        _ => Type::FLOAT32,
    }
}

pub fn bias<'a>(site: &Site<'a>, layer: &Layer) -> Option<&'a Value> {
    site.optional_input(layer.bias?)
}

impl Integer {
    fn of(site: &Site, layer: &Layer) -> Result<Self> {
        let input = site.input_affine(layer.input)?;
        let output = site.output_affine(0)?;
        let dtype = site.input(layer.input)?.dtype;
        let output_type = site.output(0)?.dtype;
        let (Some(all), Some(8 | 16)) = (output_type.codes(), output_type.bits()) else {
            return Err(unsupported!("there is no kernel for {output_type} outputs"));
        };
        let (scales, zeros) = channel_parameters(site, layer).ok_or_else(|| {
            unsupported!("its weights need one scale, or one for each output channel")
        })?;
        let is_sound = |scale: &f32| scale.is_finite() && *scale >= 0.0;
        ensure!(scales.iter().all(is_sound), "its weights have a negative or infinite scale");
        ensure!(
            zeros.iter().all(|&zero| i16::try_from(zero).is_ok()),
            "its weights have a zero point outside their type"
        );

        let bias_type = bias(site, layer).map_or(declared_bias_type(site), |bias| bias.dtype);
        let is_dense = layer.kind == LayerKind::Dense;
        let rule = if site.input(layer.weights)?.dtype == Type::INT16 {
            Rule::Wide
        } else if is_dense && site.rounding == Rounding::Reference {
            Rule::Real
        } else if dtype == Type::INT16 && bias_type != Type::INT32 {
            Rule::Wide
        } else {
            Rule::Twice
        };
        // The kernels that predate per-channel scales multiply the two in single precision.
        let is_single = rule != Rule::Real
            && (layer.kind == LayerKind::MatMul
                || dtype == Type::UINT8
                || is_dense && scales.len() == 1);
        let ratio = |&scale: &f32| {
            let product = f64::from(input.scale) * f64::from(scale);
            (if is_single { f64::from(product as f32) } else { product }) / f64::from(output.scale)
        };
        let Range { min, max } = clamp_of(site);
        Ok(Self {
            ratios: scales.iter().map(ratio).collect(),
            rule,
            input_zero: input.zero_point,
            weight_zeros: zeros.to_vec(),
            output_zero: output.zero_point,
            codes: Codes { min: output.quantize(min, all), max: output.quantize(max, all) },
        })
    }

    fn has_byte_weights(&self, dtype: Type) -> bool {
        matches!(dtype, Type::INT8 | Type::INT4 | Type::INT2)
            && self.weight_zeros.iter().all(|&zero| zero == 0)
    }

    /// The weights less their zero points.
    fn centered(&self, weights: Matrix) -> Result<Array2<i32>> {
        let mut codes = match weights.tensor.dtype() {
            Type::UINT8 => weights.view::<u8>(weights.tensor.cast())?.mapv(i32::from),
            Type::INT16 => weights.view::<i16>(weights.tensor.cast())?.mapv(i32::from),
            _ => weights.view(&weights.tensor.to_i8()?)?.mapv(i32::from),
        };
        match self.weight_zeros[..] {
            [zero] => codes -= zero as i32,
            ref zeros => {
                let channels = codes.axis_iter_mut(Axis(1)).zip(zeros);
                channels.for_each(|(mut channel, &zero)| channel -= zero as i32);
            }
        }
        Ok(codes)
    }
}
