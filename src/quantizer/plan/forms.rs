//! Gives each operator that touches floats a form, with the reason if it is not the usual one.

use std::collections::{BTreeMap, HashSet};

use super::pins::pin;
use super::structure::Marks;
use super::support::{LEAST_STORED, settle};
use super::{Mode, Policy, Reason, weight_bytes};
use crate::model::ir::{Graph, GraphId, Links, Model, Node, NodeId, NodeKey, ValueId};
use crate::model::numeric::masks::is_mask;
use crate::model::schema::{BuiltinOperator as Op, TensorType};
use crate::quantizer::analysis::{has_weights, norms, real_inputs, real_outputs};
use crate::quantizer::calibrate::Statistics;
use crate::runtime::interpreter::is_control_flow;
use crate::runtime::ops::{
    self, Compute, Form, Granularity, LayerKind, LayerView, Scales, Site, WeightType,
};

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

/// Whether any operator has integer activations.
pub fn has_integers(forms: &Forms) -> bool {
    forms.values().any(|choice| choice.form.compute.is_integer())
}

/// Whether any weights are in blocks, which LiteRT's reference kernels compute wrongly.
pub fn has_blocks(forms: &Forms) -> bool {
    forms.values().any(|choice| matches!(choice.form.weights, Some((_, Granularity::Block(_)))))
}
/// Forms that a search wants in place of the planned ones.
pub type Promotions = BTreeMap<NodeKey, Form>;

/// Which values have a range, and why the others have none.
#[derive(Clone, Copy)]
pub enum KnownRanges<'a> {
    /// Before calibration, every value is assumed to get one.
    Assumed,
    Sampled(&'a Statistics),
    /// Those that the file and the user give, as there are no samples.
    WithoutSamples(&'a Statistics),
    /// The same, as the samples are not trusted.
    DespiteSamples(&'a Statistics),
}

impl<'a> KnownRanges<'a> {
    fn statistics(self) -> Option<&'a Statistics> {
        match self {
            Self::Assumed => None,
            Self::Sampled(known) | Self::WithoutSamples(known) | Self::DespiteSamples(known) => {
                Some(known)
            }
        }
    }
}

pub struct Planner<'a> {
    model: &'a Model,
    policy: &'a Policy,
    known: KnownRanges<'a>,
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
    pub fn new(model: &'a Model, policy: &'a Policy, known: KnownRanges<'a>) -> Self {
        let mut planner = Self { model, policy, known, graphs: Vec::new() };
        let entries = HashSet::<_>::from_iter(model.entries().into_iter().map(|entry| entry.graph));
        let loops =
            model.graphs.iter().flat_map(Graph::nodes).filter(|(_, node)| node.code == Op::WHILE);
        let bodies = HashSet::<_>::from_iter(loops.filter_map(|(_, node)| node.callees().pop()));
        let survey =
            |(id, graph)| planner.survey(id, graph, entries.contains(&id), bodies.contains(&id));
        planner.graphs = model.graphs().map(survey).collect();
        planner
    }

    fn survey(&self, id: GraphId, graph: &Graph, is_entry: bool, is_loop_body: bool) -> Survey {
        let links = graph.links();
        let mut marks = Marks::new(graph, &links);
        if self.policy.mode == Mode::Mixed {
            marks.mark_transformer_blocks();
            marks.mark_front_ends();
            marks.mark_fragile();
            marks.mark_up_to_layers(&self.masked_softmaxes(id, graph), &Reason::Mask);
            if is_loop_body {
                marks.mark_state_updates();
            }
            if is_entry && self.policy.io.outputs == TensorType::FLOAT32 {
                marks.mark_tail();
            }
        } else if self.policy.mode == Mode::IntegerOnly(None) {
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
            let profile =
                self.known.statistics().and_then(|statistics| statistics.get(&(id, input)));
            profile.is_some_and(|profile| profile.unbounded || is_mask(profile.range().min))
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
            if self.policy.mode == Mode::Mixed {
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
                let ties = policy.mode.is_integer_only() && wanted.compute == policy.mode.compute();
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
        let is_known = match self.known.statistics() {
            Some(statistics) => values.all(|value| statistics.contains_key(&(id, value))),
            None => behind.is_none(),
        };
        if is_known {
            return Ok(());
        }
        Err(match (self.known, behind) {
            (KnownRanges::WithoutSamples(_), _) => Reason::NoSamples,
            (KnownRanges::DespiteSamples(_), _) => Reason::UntrustedSamples,
            (_, Some(unknown)) => Reason::BehindUnknown(graph[unknown].kind()),
            (_, None) => Reason::NotReached,
        })
    }

    /// The user's choice comes first, and then the mode's.
    fn choose(&self, key: NodeKey, earlier: &Forms) -> Choice {
        if let Some(fixed) = self.policy.fixed.get(&key) {
            return match self.settle(key, fixed.form) {
                Ok(form) => Choice { form, ..fixed.clone() },
                Err(reason) => self.in_float(key, reason),
            };
        }
        match self.policy.mode {
            Mode::WeightOnly | Mode::Dynamic => self.in_float(key, Reason::Requested),
            Mode::Mixed | Mode::Static(_) => self.choose_beside_floats(key, earlier),
            Mode::IntegerOnly(_) => self.choose_among_integers(key),
        }
    }

    /// The mode's integer form, unless something speaks for float.
    fn choose_beside_floats(&self, key @ (id, at): NodeKey, earlier: &Forms) -> Choice {
        let integer = self.integer(key, self.policy.mode.compute());
        if let Err(reason @ (Reason::NoSamples | Reason::UntrustedSamples | Reason::Unknown)) =
            integer
        {
            return self.in_float(key, reason);
        }
        // With float output, each row of a table has a scale of its own.
        if self.model[id][at].code == Op::EMBEDDING_LOOKUP {
            return Choice { reason: None, ..self.in_float(key, Reason::NoKernel) };
        }
        if let Some(mark) = self.mark(key) {
            return self.in_float(key, mark);
        }
        let may_wait = self.policy.mode == Mode::Mixed && !self.is_trained(key);
        match integer {
            Ok(_) if may_wait && self.follows_floats(key, earlier) => {
                self.in_float(key, Reason::AmongFloats)
            }
            Ok(form) => Choice { form, reason: None },
            Err(reason) => self.in_float(key, reason),
        }
    }

    /// The mode's integer form, or the other one. A node that has neither is refused later.
    fn choose_among_integers(&self, key: NodeKey) -> Choice {
        if let Some(mark) = self.mark(key)
            && let Ok(form) = self.integer(key, Compute::Int16)
        {
            return Choice::because(form, mark);
        }
        let compute = self.policy.mode.compute();
        let reason = match self.integer(key, compute) {
            Ok(form) => return Choice { form, reason: None },
            Err(reason) => reason,
        };
        let other = if compute == Compute::Int8 { Compute::Int16 } else { Compute::Int8 };
        match self.integer(key, other) {
            Ok(form) => Choice::because(form, reason),
            Err(_) => self.in_float(key, reason),
        }
    }

    fn integer(&self, key: NodeKey, compute: Compute) -> Result<Form, Reason> {
        self.settle(key, Form { compute, weights: Some(self.weights(key)) })
    }

    /// What speaks against int8 for a node, unless it was trained for that.
    fn mark(&self, key @ (id, at): NodeKey) -> Option<Reason> {
        if self.is_trained(key) { None } else { self.graphs[id.index()].marks[at.index()].clone() }
    }

    fn is_trained(&self, (id, at): NodeKey) -> bool {
        let graph = &self.model[id];
        let links = &self.graphs[id.index()].links;
        real_outputs(graph, &graph[at]).any(|output| pin(graph, links, output).is_some())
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
                || (view.kind() == LayerKind::Conv && view.depth <= policy.tuning.delicate_depth)
        });
        let keeps_8_bits = is_delicate || policy.unmeasured.contains(&(id, at));
        (policy.weights.at_least(if keeps_8_bits { 8 } else { 0 }), policy.granularity)
    }

    /// The form of a node whose activations stay float.
    fn in_float(&self, key @ (id, at): NodeKey, reason: Reason) -> Choice {
        let graph = &self.model[id];
        let policy = self.policy;
        let node = &graph[at];
        let float = |weights| Form { compute: Compute::Float, weights: Some(weights) };

        let least = if policy.weights == WeightType::Fp16 {
            LEAST_STORED
        } else {
            policy.tuning.small_layer
        };
        let is_large = |input: ValueId| {
            graph[input].is_constant() && graph[input].is_float() && graph[input].len() > least
        };
        let dynamic = Form { compute: Compute::Dynamic, weights: Some(self.weights(key)) };
        let is_weight_only = policy.mode == Mode::WeightOnly;
        let wanted = match LayerView::of(graph, node) {
            Some(_) if is_weight_only => vec![float(self.weights(key))],
            Some(_) if reason == Reason::FrontEnd => vec![Form::FP16],
            // The hybrid depthwise kernel is both slow and coarse.
            Some(view) if view.kind() == LayerKind::Depthwise => vec![Form::FP16],
            Some(_) => vec![dynamic, float(self.weights(key))],
            None if has_weights(graph, node) && !is_weight_only => vec![dynamic, Form::FP16],
            None if node.operands().any(is_large) && !is_control_flow(node) => vec![Form::FP16],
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
        let mut allowance = total as f64 * self.policy.tuning.small_layer_allowance;
        let mut small = Vec::from_iter(layers.iter().filter(|(key, view)| {
            view.weight_count() < self.policy.tuning.small_layer
                && forms[key].form.compute == Compute::Dynamic
                && !self.policy.fixed.contains_key(key)
        }));
        small.sort_by_key(|(_, view)| view.weight_count());

        for (key, view) in small {
            let (Some(choice), Ok(form)) = (forms.get_mut(key), self.settle(*key, Form::FP16))
            else {
                continue;
            };
            let cost = weight_bytes(view, form) as f64 - weight_bytes(view, choice.form) as f64;
            if cost <= allowance {
                allowance -= cost.max(0.0);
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
