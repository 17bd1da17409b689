//! From a float model and its plan to the model that is written.

mod insert;
mod requantize;

use std::collections::{HashMap, HashSet};

use crate::model::ir::{Graph, GraphId, Model, NodeId, ValueId};
use crate::model::numeric::Affine;
use crate::model::schema::{
    ActivationFunctionType as Activation, BuiltinOperator as Op, BuiltinOptions, Conv2DOptions,
    FullyConnectedOptions, TensorType,
};
use crate::quantizer::calibrate::{Profile, Statistics};
use crate::quantizer::plan::{Encodings, Forms};
use crate::quantizer::rewrite::edit::{BufferKey, node, set_input, sibling, vector};
use crate::quantizer::weights::Parameters;
use crate::runtime::ops::{self, Compute, Form, Granularity, LayerKind, LayerView, WeightType};
use crate::runtime::target::TargetProfile;
use crate::support::error::{Context, Result};
use insert::insert_pairs;
use requantize::requantize;

#[derive(Clone, Copy)]
pub struct Lowering<'a> {
    pub target: &'static TargetProfile,
    pub forms: &'a Forms,
    pub encodings: &'a Encodings,
    pub parameters: &'a Parameters,
    pub statistics: &'a Statistics,
}

impl Lowering<'_> {
    /// Every node that remains keeps its id.
    pub fn apply(&self, float: &Model) -> Result<Model> {
        let mut model = float.clone();
        for (id, source) in float.graphs() {
            let graph = &mut model[id];
            insert_pairs(graph, id, self.encodings)?;
            self.absorb_pairs(graph, id);
            let mut stored = HashMap::new();
            graph.rewrite(|graph, at| match self.forms.get(&(id, at)) {
                Some(choice) => {
                    let view = LayerView::of(source, &source[at]);
                    self.store_parameters(graph, (id, at), choice.form, &mut stored);
                    self.adapt(graph, (id, at), choice.form, view)
                        .at(|| source.describe(&source[at]))
                }
                None => Ok(true),
            })?;
            requantize(graph)?;
            tidy_values(graph);
        }
        Ok(model)
    }

    /// Connects each integer node to the codes on the far side of its conversions.
    fn absorb_pairs(&self, graph: &mut Graph, id: GraphId) {
        let links = graph.links();
        let mut absorbed = HashSet::new();
        let integer = self
            .forms
            .iter()
            .filter(|((owner, _), choice)| *owner == id && choice.form.compute.is_integer());
        for (&(_, at), _) in integer {
            for position in (0..graph[at].inputs.len())
                .filter(|&p| self.encodings.read.contains_key(&((id, at), p)))
            {
                let dequantize = graph[at].input(position).and_then(|input| links.producer(input));
                graph[at].inputs[position] =
                    dequantize.and_then(|dequantize| graph[dequantize].input(0));
            }
            for position in 0..graph[at].outputs.len() {
                let output = graph[at].outputs[position];
                if graph[output].is_float()
                    && let Some(quantize) = links.sole_reader(output)
                {
                    graph[at].outputs[position] = graph[quantize].outputs[0];
                    absorbed.insert(quantize);
                }
            }
        }
        graph.order.retain(|at| !absorbed.contains(at));
    }

    /// `stored` has the large constants that the graph already holds, and whether they are expanded.
    fn store_parameters(
        &self,
        graph: &mut Graph,
        key @ (_, at): (GraphId, NodeId),
        form: Form,
        stored: &mut HashMap<(BufferKey, bool), ValueId>,
    ) {
        for (position, constant) in self.parameters.get(&key).into_iter().flatten() {
            let buffer = constant.value.buffer_key();
            let is_float = constant.value.is_float();
            let mut value =
                *stored.entry((buffer, false)).or_insert_with(|| constant.clone().add_to(graph));
            if form.compute == Compute::Float && !is_float {
                value = *stored.entry((buffer, true)).or_insert_with(|| {
                    let real = sibling(graph, value, "");
                    graph.push(node(Op::DEQUANTIZE, &[value], real));
                    real
                });
            }
            set_input(&mut graph[at], *position, value);
        }
    }

    /// Gives a node what its new form needs besides types. Returns whether it keeps its place.
    fn adapt(
        &self,
        graph: &mut Graph,
        (id, at): (GraphId, NodeId),
        form: Form,
        view: Option<LayerView>,
    ) -> Result<bool> {
        if graph[at].code == Op::CAST && form.compute.is_integer() {
            cast_to_codes(graph, at);
            return Ok(false);
        }
        let lower_state = ops::descriptor(&graph[at]).and_then(|descriptor| descriptor.lower_state);
        if let Some(lower_state) = lower_state
            && form.compute != Compute::Float
        {
            lower_state(graph, at, form.compute, &|state| {
                self.statistics.get(&(id, state)).map(Profile::range)
            })?;
        }
        let Some(view) = view else {
            adapt_options(graph, at, form.compute);
            return Ok(true);
        };
        if matches!(view.kind(), LayerKind::Conv | LayerKind::Depthwise)
            && graph[at].input(2).is_none()
        {
            let zeros = vector(graph, view.weights, "_bias", &vec![0.0_f32; view.rows])?;
            set_input(&mut graph[at], 2, zeros);
        }
        let is_sub_byte = form.weights.is_some_and(|(dtype, _)| dtype < WeightType::Int8);
        if self.target.prefers_dense_layers && is_sub_byte && form.compute == Compute::Int8 {
            pointwise_as_dense(graph, at, &view);
        }
        adapt_options(graph, at, form.compute);
        Ok(!matches!(form.weights, Some((_, Granularity::Block(_))))
            || !split_activation(graph, at))
    }
}

fn adapt_options(graph: &mut Graph, at: NodeId, compute: Compute) {
    let node = &mut graph[at];
    if node.options == BuiltinOptions::default() {
        node.options =
            crate::quantizer::rewrite::edit::node(node.code, &[], ValueId::new(0)).options;
    }
    match (&mut node.options, compute) {
        (BuiltinOptions::AddOptions(options), Compute::Int16) => options.pot_scale_int16 = false,
        (BuiltinOptions::SubOptions(options), Compute::Int16) => options.pot_scale_int16 = false,
        (BuiltinOptions::FullyConnectedOptions(options), Compute::Dynamic) => {
            options.asymmetric_quantize_inputs = true
        }
        (BuiltinOptions::BatchMatMulOptions(options), Compute::Dynamic) => {
            options.asymmetric_quantize_inputs = true
        }
        (BuiltinOptions::FullyConnectedOptions(options), _) => {
            options.quantized_bias_type = TensorType::FLOAT32
        }
        (BuiltinOptions::Conv2DOptions(options), _) => {
            options.quantized_bias_type = TensorType::FLOAT32
        }
        (BuiltinOptions::TransposeConvOptions(options), _) => {
            options.quantized_bias_type = TensorType::FLOAT32
        }
        _ => {}
    }
}

/// CAST ignores scales, so it writes codes with a scale of 1, and a QUANTIZE takes it from there.
fn cast_to_codes(graph: &mut Graph, at: NodeId) {
    let output = graph[at].outputs[0];
    let whole = graph[output].sibling("_whole", TensorType::INT32).quantized(Affine::new(1.0, 0));
    let whole = graph.add_value(whole);
    graph[at].outputs[0] = whole;
    graph[at].options = BuiltinOptions::default();
    graph.order.push(at);
    graph.push(node(Op::QUANTIZE, &[whole], output));
}

/// XNNPACK takes int4 weights in dense layers only.
fn pointwise_as_dense(graph: &mut Graph, at: NodeId, view: &LayerView) {
    let Conv2DOptions { stride_w, stride_h, fused_activation_function, .. } = graph[at].options();
    let is_pointwise = graph[at].code == Op::CONV_2D
        && (view.taps, view.groups, stride_w, stride_h) == (1, 1, 1, 1);
    if is_pointwise && let Some(weights) = graph[at].input(1) {
        let matrix = crate::model::ir::Value {
            shape: [view.rows, view.depth][..].into(),
            ..graph[weights].clone()
        };
        graph[at].inputs[1] = Some(graph.add_value(matrix));
        graph[at].code = Op::FULLY_CONNECTED;
        graph[at].version = 1;
        let options = FullyConnectedOptions {
            fused_activation_function,
            keep_num_dims: true,
            ..Default::default()
        };
        graph[at].options = options.into();
    }
}

/// LiteRT's builtin blockwise kernel ignores a fused activation. Returns whether there was one.
fn split_activation(graph: &mut Graph, at: NodeId) -> bool {
    let code = match graph[at].activation() {
        Activation::RELU => Op::RELU,
        Activation::RELU6 => Op::RELU6,
        Activation::RELU_N1_TO_1 => Op::RELU_N1_TO_1,
        Activation::TANH => Op::TANH,
        _ => return false,
    };
    let output = graph[at].outputs[0];
    let bare = sibling(graph, output, "_linear");
    graph[at].outputs[0] = bare;
    graph[at].set_activation(Activation::NONE);
    graph.order.push(at);
    graph.push(node(code, &[bare], output));
    true
}

/// Drops the scales of float constants, and tells conversions from the values that they convert.
/// Borders and the results of real operators keep their names.
fn tidy_values(graph: &mut Graph) {
    let constants = Vec::from_iter(
        graph.values().filter(|(_, v)| v.is_float() && v.is_constant()).map(|(id, _)| id),
    );
    constants.into_iter().for_each(|id| graph[id].quantization = None);
    let links = graph.links();
    let mut taken = HashSet::new();
    for at in graph.order.clone() {
        let (Op::QUANTIZE | Op::DEQUANTIZE, Some(input), &[output]) =
            (graph[at].code, graph[at].input(0), &graph[at].outputs[..])
        else {
            continue;
        };
        let renamed = if links.is_output(output) { input } else { output };
        let is_border = links.is_output(renamed) || graph.inputs.contains(&renamed);
        let is_namesake =
            graph[input].name == graph[output].name || taken.contains(&graph[output].name);
        if is_namesake && !is_border {
            taken.insert(graph[renamed].name.clone());
            let mut name = format!(
                "{}_{}",
                graph[renamed].name,
                graph[renamed].dtype.to_string().to_lowercase()
            );
            while !taken.insert(name.as_str().into()) {
                name.push('_');
            }
            graph[renamed].name = name.into();
        }
    }
}
