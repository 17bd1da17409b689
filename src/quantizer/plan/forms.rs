//! Gives each operator that touches floats a form, with the reason if it is not the usual one.

use std::collections::BTreeMap;

use super::pins::pin;
use super::structure::{Marks, has_weights, norms};
use super::support::{LEAST_STORED, settle};
use super::{Policy, Reason, real_inputs, real_outputs, weight_bytes};
use crate::commands::options::Activations;
use crate::model::ir::{Graph, GraphId, Links, Model, Node, NodeId, NodeKey, ValueId};
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::quantizer::calibrate::Statistics;
use crate::runtime::interpreter::is_control_flow;
use crate::runtime::ops::{
    self, Compute, Form, Granularity, LayerKind, LayerView, Scales, Site, WeightType,
};

/// Layers with fewer weights hold few of a model's bytes and much of its error.
const SMALL_LAYER: usize = 4096;
/// The share by which fp16 for small layers may grow the weights.
const SMALL_LAYER_ALLOWANCE: f64 = 0.03;
/// A softmax input that reaches below this is masked.
const MASKED: f32 = -1e3;

#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub form: Form,
    pub reason: Option<Reason>,
}

impl Choice {
    pub fn because(form: Form, reason: Reason) -> Self {
        Self { form, reason: Some(reason) }
    }
}

pub type Forms = BTreeMap<NodeKey, Choice>;
/// Forms that a search wants in place of the planned ones.
pub type Promotions = BTreeMap<NodeKey, Form>;

pub struct Planner<'a> {
    model: &'a Model,
    policy: &'a Policy,
    /// None before calibration, when every value is assumed to get a range.
    statistics: Option<&'a Statistics>,
    graphs: Vec<Survey>,
}

/// What is known of one graph, whatever the forms.
struct Survey {
    links: Links,
    marks: Vec<Option<Reason>>,
    /// For each node, the operator before it that cannot be run, if there is one.
    behind: Vec<Option<NodeId>>,
}

impl<'a> Planner<'a> {
    pub fn new(model: &'a Model, policy: &'a Policy, statistics: Option<&'a Statistics>) -> Self {
        let mut planner = Self { model, policy, statistics, graphs: Vec::new() };
        planner.graphs = model.graphs().map(|(id, graph)| planner.survey(id, graph)).collect();
        planner
    }

    fn survey(&self, id: GraphId, graph: &Graph) -> Survey {
        let links = graph.links();
        let mut marks = Marks::new(graph, &links);
        if self.policy.allows_float() {
            marks.mark_transformer_blocks();
            marks.mark_front_ends();
            marks.mark_fragile();
            marks.mark_up_to_layers(&self.masked_softmaxes(id, graph), &Reason::Mask);
            let is_entry = self.model.entries().iter().any(|entry| entry.graph == id);
            if is_entry && self.policy.io.outputs == TensorType::FLOAT32 {
                marks.mark_tail();
            }
        } else if self.policy.activations == Activations::Auto {
            let roots = Vec::from_iter(norms(graph, &links).iter().map(|norm| norm.root));
            marks.mark_up_to_layers(&roots, &Reason::Norm);
            marks.mark_divisions();
        }
        let marks = marks.reasons;
        let mut behind = vec![None; graph.node_count()];
        for (at, node) in graph.nodes() {
            let source = |input| {
                let producer: NodeId = links.producer(input)?;
                behind[producer.index()]
                    .or(ops::descriptor(&graph[producer]).is_none().then_some(producer))
            };
            behind[at.index()] = node.operands().find_map(source);
        }
        Survey { links, marks, behind }
    }

    fn masked_softmaxes(&self, id: GraphId, graph: &Graph) -> Vec<NodeId> {
        let is_masked = |input: ValueId| {
            let profile = self.statistics.and_then(|statistics| statistics.get(&(id, input)));
            profile.is_some_and(|profile| profile.unbounded || profile.range().min < MASKED)
        };
        let softmaxes =
            graph.nodes().filter(|(_, node)| matches!(node.code, Op::SOFTMAX | Op::LOG_SOFTMAX));
        softmaxes.filter(|(_, node)| node.operands().any(is_masked)).map(|(at, _)| at).collect()
    }

    pub fn forms(&self, promotions: &Promotions) -> Forms {
        let mut forms = Forms::new();
        for (id, graph) in self.model.graphs() {
            for (at, _) in graph.nodes().filter(|(_, node)| is_real(graph, node)) {
                let promoted =
                    promotions.get(&(id, at)).and_then(|&form| self.settle((id, at), form).ok());
                let choice = match promoted {
                    Some(form) => Choice::because(form, Reason::Promoted),
                    None => self.choose((id, at), &forms),
                };
                forms.insert((id, at), choice);
            }
            if self.policy.allows_float() {
                self.drop_idle_integers(id, &mut forms);
            }
        }
        self.spare_small_layers(&mut forms);
        forms
    }

    /// The nearest form to `wanted` that the target runs.
    pub fn settle(&self, (id, at): NodeKey, wanted: Form) -> Result<Form, Reason> {
        let graph = &self.model[id];
        let policy = self.policy;
        let node = &graph[at];
        if wanted.compute.is_integer() {
            if is_control_flow(node) {
                let ties = policy.integer_only && wanted.compute == policy.compute();
                let ties = ties && node.code != Op::STABLEHLO_COMPOSITE;
                return ties.then_some(Form { weights: None, ..wanted }).ok_or(Reason::ControlFlow);
            }
            ops::descriptor(node).ok_or(Reason::Unknown)?;
            self.check_ranges((id, at))?;
        }
        settle(&Site::new(graph, node), policy.target, wanted)
    }

    fn check_ranges(&self, (id, at): NodeKey) -> Result<(), Reason> {
        let graph = &self.model[id];
        let node = &self.model[id][at];
        let inputs = real_inputs(graph, node).into_iter().map(|(_, input)| input);
        let mut values =
            inputs.chain(real_outputs(graph, node)).filter(|&value| !graph[value].is_constant());
        let behind = self.graphs[id.index()].behind[at.index()];
        let is_known = match self.statistics {
            Some(statistics) => values.all(|value| statistics.contains_key(&(id, value))),
            None => behind.is_none(),
        };
        let sampled =
            || self.statistics.is_none_or(|all| all.values().any(|profile| profile.rows > 0.0));
        match behind {
            _ if is_known => Ok(()),
            _ if !sampled() => Err(Reason::NoSamples),
            Some(unknown) => Err(Reason::BehindUnknown(graph[unknown].kind())),
            None => Err(Reason::NotReached),
        }
    }

    fn choose(&self, key @ (id, at): NodeKey, earlier: &Forms) -> Choice {
        let graph = &self.model[id];
        let survey = &self.graphs[id.index()];
        let policy = self.policy;
        if let Some(fixed) = policy.fixed.get(&key) {
            return match self.settle(key, fixed.form) {
                Ok(form) => Choice { form, ..fixed.clone() },
                Err(reason) => self.in_float(key, reason),
            };
        }
        let node = &graph[at];
        let compute = policy.compute();
        if !compute.is_integer() {
            return self.in_float(key, Reason::Requested);
        }
        let integer =
            |compute| self.settle(key, Form { compute, weights: Some(self.weights(key)) });
        let pinned = |value| pin(graph, &survey.links, value).is_some();
        let is_trained = real_outputs(graph, node).any(pinned);
        let mark = survey.marks[at.index()].clone().filter(|_| !is_trained);
        let is_table = node.code == Op::EMBEDDING_LOOKUP && !policy.integer_only;
        match (integer(compute), mark) {
            (Err(reason @ (Reason::NoSamples | Reason::Unknown)), _) => self.in_float(key, reason),
            _ if is_table => Choice { reason: None, ..self.in_float(key, Reason::NoKernel) },
            (_, Some(mark)) if policy.allows_float() => self.in_float(key, mark),
            (_, Some(mark)) if let Ok(form) = integer(Compute::Int16) => {
                Choice::because(form, mark)
            }
            (Ok(_), _)
                if policy.allows_float() && !is_trained && self.follows_floats(key, earlier) =>
            {
                self.in_float(key, Reason::AmongFloats)
            }
            (Ok(form), _) => Choice { form, reason: None },
            (Err(reason), _) => {
                let other = if compute == Compute::Int8 { Compute::Int16 } else { Compute::Int8 };
                match integer(other).ok().filter(|_| policy.integer_only) {
                    Some(form) => Choice::because(form, reason),
                    None => self.in_float(key, reason),
                }
            }
        }
    }

    /// Whether the node has no weights and all its data is at hand in float, so that rounding can
    /// wait. Moving the graph's inputs is cheaper in integers, and as exact.
    fn follows_floats(&self, (id, at): NodeKey, earlier: &Forms) -> bool {
        let graph = &self.model[id];
        let links = &self.graphs[id.index()].links;
        let node = &graph[at];
        let moves =
            ops::descriptor(node).is_some_and(|descriptor| descriptor.scales == Scales::Selected);
        let is_float = |(_, input): (usize, ValueId)| match links.producer(input) {
            Some(source) => {
                earlier.get(&(id, source)).is_some_and(|choice| !choice.form.compute.is_integer())
            }
            None if graph[input].is_constant() => true,
            None => !moves && self.policy.io.inputs == TensorType::FLOAT32,
        };
        !has_weights(graph, node) && real_inputs(graph, node).into_iter().all(is_float)
    }

    /// The weights that the policy gives a layer. Depthwise and first layers hold too few weights
    /// for int4 to be worth its error.
    fn weights(&self, (id, at): NodeKey) -> (WeightType, Granularity) {
        let graph = &self.model[id];
        let policy = self.policy;
        let is_delicate = LayerView::of(graph, &graph[at]).is_some_and(|view| {
            view.kind() == LayerKind::Depthwise
                || (view.kind() == LayerKind::Conv && view.depth <= 4)
        });
        (
            if is_delicate { policy.weights.max(WeightType::Int8) } else { policy.weights },
            policy.granularity,
        )
    }

    /// The form of a node whose activations stay float.
    fn in_float(&self, key @ (id, at): NodeKey, reason: Reason) -> Choice {
        let graph = &self.model[id];
        let policy = self.policy;
        let node = &graph[at];
        let float = |weights| Form { compute: Compute::Float, weights: Some(weights) };
        let fp16 = float((WeightType::Fp16, Granularity::Tensor));
        let least = if policy.weights == WeightType::Fp16 { LEAST_STORED } else { SMALL_LAYER };
        let is_large = |input: ValueId| {
            graph[input].is_constant() && graph[input].is_float() && graph[input].len() > least
        };
        let dynamic = Form { compute: Compute::Dynamic, weights: Some(self.weights(key)) };
        let is_weight_only = policy.activations == Activations::Float;
        let wanted = match LayerView::of(graph, node) {
            Some(_) if is_weight_only => vec![float(self.weights(key))],
            Some(_) if reason == Reason::FrontEnd => vec![fp16],
            // The hybrid depthwise kernel is both slow and coarse.
            Some(view) if view.kind() == LayerKind::Depthwise => vec![fp16],
            Some(_) => vec![dynamic, float(self.weights(key))],
            None if has_weights(graph, node) && !is_weight_only => vec![dynamic, fp16],
            None if node.operands().any(is_large) && !is_control_flow(node) => vec![fp16],
            None => vec![],
        };
        let form = wanted.into_iter().find_map(|form| self.settle(key, form).ok());
        Choice::because(form.unwrap_or(Form::FLOAT), reason)
    }

    /// Returns to float each integer operator that only leads to float ones and follows no layer.
    fn drop_idle_integers(&self, id: GraphId, forms: &mut Forms) {
        let graph = &self.model[id];
        let links = &self.graphs[id.index()].links;
        let is_integer =
            |forms: &Forms, at| forms.get(&(id, at)).is_some_and(|c| c.form.compute.is_integer());
        let mut useful = vec![false; graph.node_count()];
        let anchors = |at: NodeId, node: &Node| {
            let mut values = node.operands().chain(node.outputs.iter().copied());
            has_weights(graph, node)
                || self.policy.fixed.contains_key(&(id, at))
                || values.any(|value| pin(graph, links, value).is_some())
        };
        for (at, node) in graph.nodes().filter(|&(at, _)| is_integer(forms, at)) {
            let mut sources = node.operands().filter_map(|input| links.producer(input));
            useful[at.index()] = anchors(at, node) || sources.any(|source| useful[source.index()]);
        }
        for (at, node) in graph.nodes().rev() {
            if is_integer(forms, at) {
                let mut readers = node.outputs.iter().flat_map(|&output| links.readers(output));
                useful[at.index()] |= readers.any(|reader| useful[reader.index()]);
                if !useful[at.index()] {
                    forms.insert((id, at), self.in_float((id, at), Reason::AmongFloats));
                }
            }
        }
    }

    /// Gives the smallest dynamic layers fp16 weights, as far as that costs little.
    fn spare_small_layers(&self, forms: &mut Forms) {
        let layers =
            Vec::from_iter(LayerView::all(self.model).filter(|(key, _)| forms.contains_key(key)));
        let total: usize =
            layers.iter().map(|(key, view)| weight_bytes(view, forms[key].form)).sum();
        let mut allowance = total as f64 * SMALL_LAYER_ALLOWANCE;
        let mut small = Vec::from_iter(layers.iter().filter(|(key, view)| {
            view.weight_count() < SMALL_LAYER
                && forms[key].form.compute == Compute::Dynamic
                && !self.policy.fixed.contains_key(key)
        }));
        small.sort_by_key(|(_, view)| view.weight_count());
        let fp16 = Form {
            compute: Compute::Float,
            weights: Some((WeightType::Fp16, Granularity::Tensor)),
        };
        for (key, view) in small {
            let (Some(choice), Ok(form)) = (forms.get_mut(key), self.settle(*key, fp16)) else {
                continue;
            };
            let cost = weight_bytes(view, form) as f64 - weight_bytes(view, choice.form) as f64;
            if cost <= allowance {
                allowance = allowance - cost.max(0.0);
                choice.form = form;
            }
        }
    }
}

/// Whether the node computes with floats, as opposed to converting them or reading their shape.
fn is_real(graph: &Graph, node: &Node) -> bool {
    let converts = matches!(node.code, Op::QUANTIZE | Op::DEQUANTIZE);
    !converts
        && (real_outputs(graph, node).next().is_some() || !real_inputs(graph, node).is_empty())
}
