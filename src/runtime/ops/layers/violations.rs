//! The rules of the runtimes that a layer from any tool may break.

use super::numerics::{bias, channel_parameters, declared_bias_type};
use super::support::{has_int4_path, layer_of};
use crate::model::ir::{Details, Quantization, Value};
use crate::model::schema::TensorType as Type;
use crate::runtime::ops::violation::{falls_back_if, miscomputes_if};
use crate::runtime::ops::{Compute, Granularity, Layer, LayerForm, LayerKind, Site, Violation};
use crate::runtime::target::Backends;

pub fn violations(site: &Site) -> Vec<Violation> {
    let Some(mut audit) = Audit::of(site) else { return Vec::new() };
    audit.missing_bias();
    audit.version();
    if let Some(quantization) = audit.weights.quantization.as_deref()
        && audit.weights.is_quantized()
    {
        audit.form(quantization);
        audit.zero_points(quantization);
        if audit.activations == Type::FLOAT32 {
            audit.blocks(quantization);
            audit.lowest_code(quantization);
        } else {
            audit.bias_type();
            audit.scales();
            audit.npu_accumulator();
        }
    }
    audit.found
}

struct Audit<'a> {
    site: &'a Site<'a>,
    layer: Layer,
    weights: &'a Value,
    /// The type that the layer computes on.
    activations: Type,
    found: Vec<Violation>,
}

impl<'a> Audit<'a> {
    fn of(site: &'a Site<'a>) -> Option<Self> {
        let layer = layer_of(site)?;
        let activations = match layer.kind {
            LayerKind::Table => site.output(0).ok()?,
            _ => site.optional_input(layer.input)?,
        };
        let weights = site.optional_input(layer.weights)?;
        Some(Self { site, layer, weights, activations: activations.dtype, found: Vec::new() })
    }

    fn flag(&mut self, broken: bool, hurts: Backends, reason: impl Into<String>) {
        if broken && !hurts.is_empty() {
            self.found.push(Violation::fails(hurts, reason));
        }
    }

    fn missing_bias(&mut self) {
        let hurts = match (self.layer.kind, self.site.node.inputs.len()) {
            (LayerKind::Conv, _) => Backends::LITERT,
            (LayerKind::Depthwise, 2) => Backends::BUILTIN | Backends::XNNPACK,
            (LayerKind::Depthwise, _) => Backends::CPU,
            _ => Backends::NONE,
        };
        self.flag(bias(self.site, &self.layer).is_none(), hurts, "it has no bias");
    }

    fn version(&mut self) {
        let unknown = self.layer.kind == LayerKind::Depthwise && self.site.node.version > 6;
        self.flag(unknown, Backends::REFERENCE, "its operator version is above 6");
    }

    /// Whether there is a kernel for this combination of types and scales.
    fn form(&mut self, quantization: &Quantization) {
        let compute = match self.activations {
            Type::FLOAT32 => Compute::Dynamic,
            Type::INT8 => Compute::Int8,
            Type::INT16 => Compute::Int16,
            other => return self.flag(true, Backends::MICRO, format!("it computes on {other}")),
        };
        let (granularity, spread) = match quantization.details {
            Details::None if channel_parameters(self.site, &self.layer).is_none() => {
                let reason = "the scales of its weights do not follow the output channels";
                return self.flag(true, Backends::ALL, reason);
            }
            Details::None if quantization.scales.len() == 1 => (Granularity::Tensor, "per-tensor"),
            Details::None => (Granularity::Channel, "per-channel"),
            Details::Blockwise { block_size, .. } => (Granularity::Block(block_size), "blockwise"),
            _ => return self.flag(true, Backends::ALL, "no kernel reads its weights' scales"),
        };
        let dtype = self.weights.dtype;
        let bits = self.weights.dtype.bits().unwrap_or(0) as u32;
        let runs = (self.layer.runs)(self.site, LayerForm { compute, bits, granularity });
        // Vela leaves floats to the CPU, but weights of less than a byte crash it.
        let asked = if compute.is_integer() || bits < 8 { Backends::ALL } else { Backends::CPU };
        let reason = format!(
            "{spread} {dtype} weights with {} activations are refused or computed wrongly here",
            self.activations
        );
        let hurts = asked - runs;
        if hurts == Backends::ETHOS_U && bits >= 8 {
            self.found.extend(falls_back_if(true, hurts, &reason));
        } else {
            self.flag(true, hurts, reason);
        }
    }

    fn zero_points(&mut self, quantization: &Quantization) {
        let is_product = matches!(self.layer.kind, LayerKind::Dense | LayerKind::MatMul);
        let is_honoured = match self.activations {
            Type::UINT8 => true,
            Type::INT8 if self.layer.kind == LayerKind::Table => true,
            Type::INT8 => is_product && quantization.scales.len() == 1,
            _ => false,
        };
        let has_any = quantization.zero_points.iter().any(|&zero| zero != 0)
            || matches!(quantization.details, Details::Blockwise { zero_points: Some(_), .. });
        self.flag(has_any && !is_honoured, Backends::CPU, "its weights are not symmetric");
    }

    fn blocks(&mut self, quantization: &Quantization) {
        let Details::Blockwise { scales, .. } = quantization.details else { return };
        let scales = &self.site.graph[scales];
        let reason = format!("its block scales are {}, not {}", scales.dtype, Type::FLOAT16);
        self.flag(scales.dtype != Type::FLOAT16, Backends::LITERT, reason);
        if self.layer.kind == LayerKind::Dense {
            let reason = "its blockwise weights name an axis other than 0";
            self.flag(quantization.axis != 0, Backends::XNNPACK, reason);
            let has_zero = scales.tensor().and_then(|scales| Ok(scales.to_f32()?.contains(&0.0)));
            self.flag(has_zero.unwrap_or(false), Backends::XNNPACK, "a block has a scale of zero");
        }
    }

    /// Hybrid dense kernels move the sign of the input to the weight, which the lowest code lacks
    /// the room for.
    fn lowest_code(&mut self, quantization: &Quantization) {
        if self.layer.kind != LayerKind::Dense || quantization.details != Details::None {
            return;
        }
        let bytes = self.weights.data.as_deref().unwrap_or_default();
        match self.weights.dtype {
            Type::INT8 => {
                let hurts = Backends::REFERENCE | Backends::BUILTIN;
                self.found.extend(miscomputes_if(
                    bytes.contains(&0x80),
                    hurts,
                    "its weights use the code -128",
                ));
            }
            Type::INT4 if has_int4_path(self.site) => {
                let used = bytes.iter().any(|byte| byte & 0xf == 8 || byte >> 4 == 8);
                self.found.extend(miscomputes_if(
                    used,
                    Backends::BUILTIN,
                    "its weights use the code -8",
                ));
            }
            _ => {}
        }
    }

    fn bias_type(&mut self) {
        let dtype = bias(self.site, &self.layer).map(|bias| bias.dtype);
        if self.weights.dtype == Type::INT16 {
            let reason = "its int16 weights need an int32 bias";
            return self.flag(dtype == Some(Type::INT64), Backends::LITERT, reason);
        }
        let hurts = match (self.layer.kind, declared_bias_type(self.site) == Type::INT32) {
            (LayerKind::Dense, false) => Backends::REFERENCE,
            (LayerKind::Conv, false) => Backends::LITERT,
            (LayerKind::Transposed, true) => Backends::MICRO,
            (LayerKind::Transposed | LayerKind::Depthwise, _) => Backends::CPU,
            _ => Backends::NONE,
        };
        let reason = "its int16 activations need an int64 bias";
        self.flag(dtype == Some(Type::INT32) && self.activations == Type::INT16, hurts, reason);
    }

    fn scales(&mut self) {
        let (Ok(input), Ok(output), Some((scales, _)), Some(_)) = (
            self.site.input_affine(self.layer.input),
            self.site.output_affine(0),
            channel_parameters(self.site, &self.layer),
            self.layer.bias,
        ) else {
            return;
        };
        let product = input.scale * scales.iter().copied().fold(0.0, f32::max);
        let (limit, hurts) = match self.activations {
            Type::INT16 => (128.0, Backends::CPU),
            _ => (256.0, Backends::XNNPACK),
        };
        let ratio = product / output.scale;
        let reason = format!("it rescales its sums by {ratio:.0}, which is not below {limit}");
        self.flag(ratio >= limit, hurts, reason);

        let is_checked = self.layer.kind == LayerKind::Dense || self.activations == Type::UINT8;
        let stored = bias(self.site, &self.layer).and_then(Value::affine);
        let differs = stored.is_some_and(|bias| (product - bias.scale).abs() / output.scale > 0.02);
        let reason = "the scale of its bias is not that of the input times that of the weights";
        self.flag(is_checked && scales.len() == 1 && differs, Backends::CPU, reason);
    }

    fn npu_accumulator(&mut self) {
        const MOST_MAGNITUDE: u64 = 127 << 16;
        const BIAS_LIMIT: u64 = 1 << 39;
        let bias = bias(self.site, &self.layer).and_then(|bias| bias.tensor().ok()?.to_i64().ok());
        let too_wide = bias.iter().flatten().any(|bias| bias.unsigned_abs() >= BIAS_LIMIT);
        self.found.extend(falls_back_if(
            too_wide,
            Backends::ETHOS_U,
            "its bias needs more than 40 bits",
        ));

        let by_output =
            matches!(self.layer.kind, LayerKind::Dense | LayerKind::Conv | LayerKind::Transposed);
        if let (true, Type::INT8, Some(bytes), Some(&outputs @ 1..)) =
            (by_output, self.weights.dtype, &self.weights.data, self.weights.shape.first())
        {
            let magnitude = |&byte: &u8| u64::from((byte as i8).unsigned_abs());
            let mut channels = bytes.chunks((self.weights.len() / outputs).max(1));
            let too_heavy = channels.any(|c| c.iter().map(magnitude).sum::<u64>() > MOST_MAGNITUDE);
            let reason = format!("the weights of a channel add up to more than {MOST_MAGNITUDE}");
            self.found.extend(falls_back_if(too_heavy, Backends::ETHOS_U, &reason));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ir::{Graph, Node};
    use crate::model::numeric::Affine;
    use crate::model::schema::BuiltinOperator as Op;
    use crate::model::tensor::Tensor;
    use crate::runtime::target::Backends as B;

    /// A layer from one channel to two, whose activations and bias have a scale of 1.
    struct Example {
        code: Op,
        activations: Type,
        codes: [i8; 2],
        weights: Quantization,
        bias: Option<Type>,
    }

    fn example(code: Op, activations: Type) -> Example {
        let weights = Affine::new(1.0, 0).into();
        Example { code, activations, codes: [-127, 127], weights, bias: Some(Type::INT32) }
    }

    fn hurt_by(Example { code, activations, codes, weights, bias }: Example) -> Backends {
        let shape: &[usize] = match code {
            Op::FULLY_CONNECTED => &[2, 1],
            Op::CONV_2D => &[2, 1, 1, 1],
            _ => &[1, 1, 1, 2],
        };
        let unit =
            |dtype, len| Value::new("", dtype, &[1, 1, 1, len]).quantized(Affine::new(1.0, 0));
        let weights = Value::constant("", Tensor::new(shape, &codes).unwrap()).quantized(weights);
        let inputs = [unit(activations, 1), weights].into_iter().chain(bias.map(|t| unit(t, 2)));
        let mut graph = Graph::default();
        let inputs = Vec::from_iter(inputs.map(|value| graph.add_value(value)));
        let node = Node::new(code, &inputs, &[graph.add_value(unit(activations, 2))]);
        violations(&Site::new(&graph, &node)).iter().map(|violation| violation.hurts).collect()
    }

    #[test]
    fn each_fault_names_the_back_ends_that_it_hurts() {
        let dense = |activations| example(Op::FULLY_CONNECTED, activations);
        let conv = |activations| example(Op::CONV_2D, activations);
        let depthwise = |activations| example(Op::DEPTHWISE_CONV_2D, activations);
        let scales = |scales: &[f32], axis| Quantization::symmetric(scales.to_vec(), axis);
        let shifted = || Affine::new(1.0, 3).into();
        let cases = [
            (conv(Type::INT8), B::NONE),
            (Example { bias: None, ..conv(Type::INT8) }, B::LITERT),
            (Example { bias: None, ..depthwise(Type::INT8) }, B::BUILTIN | B::XNNPACK),
            (Example { weights: shifted(), ..conv(Type::INT8) }, B::CPU),
            (Example { weights: shifted(), ..dense(Type::INT8) }, B::NONE),
            (Example { weights: scales(&[1.0, 257.0], 0), ..conv(Type::INT8) }, B::XNNPACK),
            (Example { weights: scales(&[1.0, 1.0], 3), ..conv(Type::INT8) }, B::ALL),
            (Example { weights: scales(&[0.5], 0), ..dense(Type::INT8) }, B::CPU),
            (dense(Type::INT16), B::REFERENCE),
            (Example { bias: Some(Type::INT64), ..dense(Type::INT16) }, B::NONE),
            (dense(Type::FLOAT32), B::MICRO),
            (Example { codes: [-128, 0], ..dense(Type::FLOAT32) }, B::CPU - B::XNNPACK),
            (depthwise(Type::FLOAT32), B::CPU),
            (Example { weights: scales(&[1.0, 1.0], 3), ..depthwise(Type::FLOAT32) }, B::MICRO),
        ];
        for (index, (example, expected)) in cases.into_iter().enumerate() {
            assert_eq!(hurt_by(example), expected, "case {index}");
        }
    }
}
