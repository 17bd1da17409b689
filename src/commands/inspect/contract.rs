//! Finds what a file, from any tool, asks of a runtime that the runtime does not do.
//!
//! Descriptors know what each operator needs. Here are the rules that hold for all of them.

use std::collections::HashMap;
use std::fmt::Display;

use super::Breach;
use crate::model::ir::{Graph, Model, Node, Value, ValueId};
use crate::model::numeric::Affine;
use crate::model::schema::{BuiltinOperator as Op, TensorType as T, VarHandleOptions};
use crate::runtime::ops::{self, Compute, Descriptor, Effect, Scales, Site, Violation};
use crate::runtime::target::Backends as B;

/// Where the reference resolver stops short of the versions that LiteRT's other kernels have.
const REFERENCE_VERSIONS: [(Op, i32); 7] = [
    (Op::ABS, 3),
    (Op::ARG_MAX, 2),
    (Op::ARG_MIN, 2),
    (Op::DEPTH_TO_SPACE, 1),
    (Op::STRIDED_SLICE, 4),
    (Op::TILE, 2),
    (Op::UNIDIRECTIONAL_SEQUENCE_LSTM, 3),
];

/// Every breach of the runtime contract, in execution order. An operator without a descriptor is
/// only held to the rules for tensors.
pub fn breaches(model: &Model) -> Vec<Breach> {
    let mut all = Vec::new();
    let mut variables = Variables::default();
    for graph in &model.graphs {
        let links = graph.links();
        for (_, node) in graph.nodes() {
            let site = Site::new(graph, node);
            let mut found = Found::default();
            found.tensors(&site);
            if let Some(descriptor) = ops::descriptor(node) {
                found.operator(&site, descriptor);
            }
            let handle = node.input(0).and_then(|handle| links.producer(handle));
            let agrees =
                calls_agree(model, &site) && variables.agree(&site, handle.map(|id| &graph[id]));
            found.add_as(
                Effect::Miscomputes,
                !agrees,
                B::CPU,
                "a value changes its scale across a subgraph or variable",
            );
            let place = |found| Breach::new(node.kind(), graph.name_of(node), found);
            all.extend(found.0.into_iter().map(place));
        }
    }
    all.extend(of_the_file(model).0.into_iter().map(|found| Breach::new("the file", "", found)));
    all
}

fn of_the_file(model: &Model) -> Found {
    let mut found = Found::default();
    let is_outside =
        model.metadata("buffer_location").is_some() || !model.external_buffers.is_empty();
    found.add(is_outside, B::MICRO, "its weights lie outside the flatbuffer");
    let plan = model.metadata("OfflineMemoryAllocation");
    let planned =
        plan.and_then(|words| words.as_chunks().0.get(2).copied()).map(u32::from_le_bytes);
    let tensors: usize = model.graphs.iter().map(Graph::value_count).sum();
    let is_stale = planned.is_some_and(|planned| planned as usize != tensors);
    found.add(is_stale, B::MICRO, "its offline memory plan is for other tensors");
    found
}

/// The breaches of one node, each once.
#[derive(Default)]
struct Found(Vec<Violation>);

impl Found {
    fn add(&mut self, broken: bool, hurts: B, reason: impl Display) {
        self.add_as(Effect::Fails, broken, hurts, reason);
    }

    fn add_as(&mut self, effect: Effect, broken: bool, hurts: B, reason: impl Display) {
        if broken && !hurts.is_empty() {
            self.extend(vec![Violation { hurts, effect, reason: reason.to_string() }]);
        }
    }

    fn extend(&mut self, violations: Vec<Violation>) {
        for violation in violations {
            if !self.0.contains(&violation) {
                self.0.push(violation);
            }
        }
    }

    fn tensors(&mut self, site: &Site) {
        for id in site.node.operands().chain(site.node.outputs.iter().copied()) {
            let value = &site.graph[id];
            let is_packed = value.dtype.bits().is_some_and(|bits| bits < 8);
            self.add(is_packed, B::ETHOS_U, "Vela crashes on tensors of fewer than 8 bits");
            self.add(value.sparsity().is_some(), B::MICRO, "it reads a sparse tensor");
            let is_open = value.shape_signature.iter().skip(1).any(|&axis| axis == -1);
            self.add_as(Effect::FallsBack, is_open, B::ETHOS_U, "its shapes are not static");
            // No kernel computes with a bias's scale, which may underflow.
            let is_bias = matches!(value.dtype, T::INT32 | T::INT64);
            if is_bias {
                continue;
            }
            let Some(quantization) = &value.quantization else { continue };
            let Some(codes) = value.dtype.codes() else { continue };
            let is_unsound = quantization.scales.iter().any(|s| !s.is_normal() || *s < 0.0);
            let hurts = if value.is_constant() { B::XNNPACK | B::ETHOS_U } else { B::ALL };
            self.add(is_unsound, hurts, "a scale is not a positive, normal number");
            let range = i64::from(codes.min)..=i64::from(codes.max);
            let is_outside = quantization.zero_points.iter().any(|zero| !range.contains(zero));
            self.add(is_outside, B::ALL, "a zero point lies outside its type");
        }
    }

    fn operator(&mut self, site: &Site, descriptor: &Descriptor) {
        let Site { graph, node, .. } = *site;
        let inputs = node.inputs.iter().enumerate().filter(|(at, _)| descriptor.data.contains(*at));
        let data: Vec<_> = inputs.filter_map(|(_, id)| Some(&graph[(*id)?])).collect();
        let compute = match data.first().filter(|value| value.is_quantized()).map(|v| v.dtype) {
            Some(T::INT8) => Compute::Int8,
            Some(T::INT16) => Compute::Int16,
            _ => Compute::Float,
        };
        self.kernels(site, descriptor, compute, &data);
        self.extend((descriptor.violations)(site));
        if compute.is_integer() {
            self.extend((descriptor.refusals)(site, compute));
            // A layer's weights have rules of their own, and DEQUANTIZE takes any parameters.
            if descriptor.layer.is_none() && node.code != Op::DEQUANTIZE {
                self.parameters(site, descriptor, compute, &data);
            }
        }
        let is_too_new = |&(code, newest): &(Op, i32)| code == node.code && node.version > newest;
        let is_too_new = REFERENCE_VERSIONS.iter().any(is_too_new);
        self.add(is_too_new, B::REFERENCE, "the resolver does not know its version");
    }

    /// Who lacks a kernel for the node's types.
    fn kernels(&mut self, site: &Site, descriptor: &Descriptor, compute: Compute, data: &[&Value]) {
        // Control flow and variables move bytes, whatever they stand for.
        let is_control = !site.node.callees().is_empty() || descriptor.impure;
        let (runs, what) = match compute {
            Compute::Int8 if !is_control => (descriptor.int8, "its int8 form"),
            Compute::Int16 if !is_control => (descriptor.int16, "its int16 form"),
            _ => (descriptor.float, "this operator"),
        };
        self.add(true, B::CPU - runs, format_args!("there is no correct kernel for {what}"));
        let is_legacy = data.iter().any(|value| value.is_quantized() && value.dtype == T::UINT8);
        // Layers judge their own types.
        let is_exempt = descriptor.layer.is_some()
            || descriptor.scales == Scales::Selected
            || matches!(site.node.code, Op::QUANTIZE | Op::DEQUANTIZE);
        self.add(is_legacy && !is_exempt, B::MICRO & runs, "there is no kernel for uint8");
        for dtype in data.iter().map(|value| value.dtype) {
            let is_usual = matches!(dtype, T::FLOAT32 | T::INT8 | T::INT16);
            let lacks = !is_usual && descriptor.micro_types.is_some_and(|t| !t.contains(&dtype));
            let name = dtype.to_string().to_lowercase();
            self.add(lacks, B::MICRO & runs, format_args!("there is no kernel for {name}"));
        }
        self.add_as(
            Effect::FallsBack,
            !is_legacy,
            B::ETHOS_U - runs,
            "the NPU leaves it to the CPU",
        );
    }

    /// What the scales and zero points of an integer operator must satisfy.
    fn parameters(
        &mut self,
        site: &Site,
        descriptor: &Descriptor,
        compute: Compute,
        data: &[&Value],
    ) {
        let outputs = site.node.outputs.iter().map(|&id| &site.graph[id]);
        let outputs: Vec<_> = outputs.filter(|value| value.dtype == compute.dtype()).collect();
        let coded = || data.iter().chain(&outputs).filter(|value| value.is_quantized());
        let affines: Vec<_> = coded().filter_map(|value| value.affine()).collect();
        self.add(coded().count() > affines.len(), B::ALL, "it takes one scale for a whole tensor");
        let mut wide = coded().filter(|value| value.dtype == T::INT16);
        let is_shifted = wide.any(|value| value.affine().is_some_and(|a| a.zero_point != 0));
        let must_centre = compute == Compute::Int16 && site.node.code != Op::QUANTIZE;
        self.add(must_centre && is_shifted, B::ALL, "int16 needs the zero point 0");
        let Some(output) = outputs.first().and_then(|value| value.affine()) else { return };
        match descriptor.scales {
            Scales::Selected | Scales::Averaged => {
                let differ = affines.iter().any(|affine| *affine != output);
                self.add_as(
                    Effect::Miscomputes,
                    differ,
                    B::ALL,
                    "it does not rescale, but its scales or zero points differ",
                );
            }
            Scales::Fixed { int8, int16 } => {
                let Affine { scale, zero_point } =
                    if compute == Compute::Int8 { int8 } else { int16 };
                let differs =
                    zero_point != output.zero_point || (output.scale / scale - 1.0).abs() > 1e-3;
                let reason =
                    format_args!("its output needs the scale {scale} and zero point {zero_point}");
                self.add(differs, B::ALL, reason);
            }
            Scales::Free => {
                let scales: Vec<_> = data.iter().filter_map(|v| Some(v.affine()?.scale)).collect();
                let least = (descriptor.least_output_scale)(&scales, compute);
                self.add(
                    output.scale < least,
                    B::CPU,
                    "its output scale is too small for its inputs",
                );
            }
        }
    }
}

/// Whether both sides of a call give the same meaning to the bytes that cross it.
fn calls_agree(model: &Model, site: &Site) -> bool {
    let Site { graph, node, .. } = *site;
    let inputs: Vec<_> = node.operands().skip(usize::from(node.code == Op::IF)).collect();
    let same = |ours: &[ValueId], callee: &Graph, theirs: &[ValueId]| {
        ours.iter().zip(theirs).all(|(&a, &b)| graph[a].affine() == callee[b].affine())
    };
    let agrees = |(position, callee): (usize, &Graph)| match node.code {
        Op::WHILE if position == 0 => same(&inputs, callee, &callee.inputs),
        Op::WHILE | Op::IF | Op::STABLEHLO_COMPOSITE => {
            same(&inputs, callee, &callee.inputs)
                && same(&node.outputs, callee, &callee.outputs)
                && (node.code != Op::WHILE || same(&inputs, callee, &callee.outputs))
        }
        _ => true,
    };
    node.callees().into_iter().map(|id| &model[id]).enumerate().all(agrees)
}

/// The parameters with which each resource variable was first seen.
#[derive(Default)]
struct Variables(HashMap<[Option<String>; 2], Option<Affine>>);

impl Variables {
    /// `handle` is the node that writes this one's first input.
    fn agree(&mut self, site: &Site, handle: Option<&Node>) -> bool {
        let value = match site.node.code {
            Op::ASSIGN_VARIABLE => site.input(1).ok(),
            Op::READ_VARIABLE => site.output(0).ok(),
            _ => None,
        };
        let Some((value, handle)) = value.zip(handle) else { return true };
        let VarHandleOptions { container, shared_name } = handle.options();
        *self.0.entry([container, shared_name]).or_insert(value.affine()) == value.affine()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ir::Quantization;
    use crate::model::tensor::Tensor;

    fn codes(dtype: T, scale: f32, zero_point: i32) -> Value {
        Value::new("x", dtype, &[1, 4]).quantized(Affine::new(scale, zero_point))
    }

    /// The CPU back ends that a model of one operator fails on.
    fn hurt(code: Op, inputs: &[Value], output: Value) -> B {
        let mut graph = Graph::default();
        let inputs: Vec<_> = inputs.iter().map(|value| graph.add_value(value.clone())).collect();
        let output = graph.add_value(output);
        graph.push(Node::new(code, &inputs, &[output]));
        let found = breaches(&Model { graphs: vec![graph], ..Model::default() });
        found.iter().map(|breach| breach.hurts).collect::<B>() & B::CPU
    }

    #[test]
    fn parameters_are_held_to_the_descriptor() {
        let int8 = |s, z| codes(T::INT8, s, z);
        let int16 = |s, z| codes(T::INT16, s, z);
        let cases = [
            (Op::MAXIMUM, vec![int8(0.5, 3); 2], int8(0.5, 3), B::NONE),
            (Op::MAXIMUM, vec![int8(0.5, 3); 2], int8(0.5, 4), B::CPU),
            (Op::LOGISTIC, vec![int8(0.1, 0)], int8(1.0 / 256.0, -128), B::NONE),
            (Op::LOGISTIC, vec![int8(0.1, 0)], int8(0.003, -128), B::CPU),
            (Op::ADD, vec![int8(1.0, 0); 2], int8(1e-7, 0), B::CPU),
            (Op::ADD, vec![int16(0.1, 0); 2], int16(0.1, 5), B::CPU),
            (Op::ADD, vec![int8(0.1, 0); 2], int8(0.0, 0), B::CPU),
            (Op::GELU, vec![int8(0.1, 0)], int8(0.1, 0), B::MICRO),
        ];
        for (code, inputs, output, expected) in cases {
            assert_eq!(hurt(code, &inputs, output), expected, "{code}");
        }
    }

    #[test]
    fn micro_has_no_hybrid_layers() {
        let weights = Value::constant("w", Tensor::new(&[4, 4], &[1_i8; 16]).unwrap());
        let weights = weights.quantized(Quantization::symmetric(vec![0.1; 4], 0));
        let real = Value::new("x", T::FLOAT32, &[1, 4]);
        assert_eq!(hurt(Op::FULLY_CONNECTED, &[real.clone(), weights], real), B::MICRO);
    }
}
