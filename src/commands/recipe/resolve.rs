//! From rules to the form of each operator of a model, and back.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::matching::{Ranking, Subject, exactly, node_scope, scope};
use super::rule::{ANY, Algorithm, Numbers, Rule};
use super::validity::Operation;
use crate::model::ir::{Graph, GraphId, Model, Node, NodeId, ValueId};
use crate::model::schema::{BuiltinOperator as Op, BuiltinOptions2, TensorType};
use crate::runtime::ops::{
    self, Compute, Descriptor, Form, Granularity, Layer, LayerForm, LayerKind, Site, WeightType,
};
use crate::support::error::Result;

/// The composites whose insides litert-quantizer quantizes.
const OPEN_COMPOSITES: [&str; 3] = ["odml.npu_call", "odml.rms_norm", "odml.l2_norm"];

/// What a recipe asks of one model.
#[derive(Debug)]
pub struct Resolution {
    /// An entry for every node. Some back end has a kernel for each form that is given to weights.
    pub forms: HashMap<(GraphId, NodeId), Form>,
    /// The types of the model's inputs, and of its outputs.
    pub io: [TensorType; 2],
    /// Where the result will differ from what the recipe's author may expect.
    pub notices: Vec<String>,
}

struct Resolver<'a> {
    ranking: Ranking<'a>,
    notices: BTreeSet<String>,
}

/// With `is_users`, rules that have no effect are reported.
pub fn resolve(rules: &[Rule], model: &Model, is_users: bool) -> Result<Resolution> {
    let mut resolver = Resolver { ranking: Ranking::new(rules)?, notices: BTreeSet::new() };
    let sheltered = resolver.sheltered(model)?;
    let mut forms = HashMap::new();
    let mut unlisted = BTreeSet::new();
    for (id, graph) in model.graphs() {
        let fixed = fixed_values(graph);
        for (node_id, node) in graph.nodes() {
            let subject = subject(graph, (id, node_id), sheltered.contains(&id));
            let form = match resolver.ranking.winner(&subject)? {
                Some(rule) => resolver.form(rule, &Site::new(graph, node), &fixed)?,
                None => Form::FLOAT,
            };
            if form == Form::FLOAT && !subject.operation.is_listed() && has_int8_form(graph, node) {
                unlisted.insert(subject.operation.name());
            }
            forms.insert((id, node_id), form);
        }
    }
    let is_static_wildcard = |rule: &Rule| {
        rule.operation == ANY && rule.op_config.as_ref().is_some_and(|c| c.activations.is_some())
    };
    if !unlisted.is_empty() && rules.iter().any(is_static_wildcard) {
        let names = Vec::from_iter(unlisted).join(", ");
        resolver.notices.insert(format!(
            "`*` leaves {names} in float, as in litert-quantizer; a rule that names them does not"
        ));
    }
    let io = resolver.io(model)?;
    let mut notices = if is_users { idle_rules(&resolver.ranking) } else { Vec::new() };
    notices.extend(resolver.notices);
    Ok(Resolution { forms, io, notices })
}

fn subject(graph: &Graph, (graph_id, id): (GraphId, NodeId), is_sheltered: bool) -> Subject {
    let operation = Operation::of(&graph[id]);
    let scope = node_scope(graph, &graph[id]);
    Subject { operation, scope, position: Some([graph_id.index(), id.index()]), is_sheltered }
}

fn has_int8_form(graph: &Graph, node: &Node) -> bool {
    node.outputs.iter().any(|&id| graph[id].is_float())
        && ops::descriptor(node).is_some_and(|descriptor| !descriptor.int8.is_empty())
        && !matches!(node.code, Op::DEQUANTIZE | Op::DENSIFY)
}

/// The constants, and what is computed from constants alone.
fn fixed_values(graph: &Graph) -> HashSet<ValueId> {
    let constants = graph.values().filter(|(_, value)| value.is_constant());
    let mut fixed: HashSet<_> = constants.map(|(id, _)| id).collect();
    for (_, node) in graph.nodes() {
        let is_pure = ops::descriptor(node).is_some_and(|descriptor| !descriptor.impure);
        if is_pure && node.operands().all(|id| fixed.contains(&id)) {
            fixed.extend(&node.outputs);
        }
    }
    fixed
}

/// What becomes of `form` on an operator that is not a layer with constant weights.
fn beside_layers(node: &Node, descriptor: &Descriptor, form: Form) -> Form {
    let weights = match (form.compute, form.weights) {
        _ if !node.callees().is_empty() => return Form::FLOAT,
        (Compute::Float, Some((WeightType::Fp16, _))) => form.weights,
        (Compute::Float, _) => None,
        _ if descriptor.lower_state.is_some() => Some((WeightType::Int8, Granularity::Tensor)),
        (Compute::Dynamic, _) => return Form::FLOAT,
        (Compute::Int8 | Compute::Int16, _) => None,
    };
    Form { weights, ..form }
}

fn idle_rules(ranking: &Ranking) -> Vec<String> {
    let mut notices = Vec::new();
    for [old, new] in &ranking.replaced {
        notices.push(format!("rule {old} has no effect: rule {new} has its regex and replaces it"));
    }
    for member in &ranking.members {
        let number = member.number;
        let Rule { regex, operation, .. } = member.rule;
        for key in member.rule.unknown_keys() {
            notices.push(format!("rule {number} has the unknown key `{key}`, which is ignored"));
        }
        if !member.has_applied {
            let hint = match regex.ends_with('$') && !regex.ends_with(";$") {
                true => "; names are matched with a `;` after each",
                false => "",
            };
            notices
                .push(format!("rule {number} (`{regex}`, {operation}) applies to nothing{hint}"));
        }
    }
    notices
}

impl Resolver<'_> {
    /// The subgraphs of the composites that are not quantized.
    fn sheltered(&mut self, model: &Model) -> Result<HashSet<GraphId>> {
        let mut sheltered = HashSet::new();
        for (id, graph) in model.graphs() {
            for (node_id, node) in graph.nodes() {
                let Some(BuiltinOptions2::StableHLOCompositeOptions(options)) =
                    node.options_2.as_deref()
                else {
                    continue;
                };
                let is_open = OPEN_COMPOSITES.contains(&options.name.as_deref().unwrap_or(""));
                let rule = self.ranking.winner(&subject(graph, (id, node_id), !is_open))?;
                if rule.is_none_or(|rule| rule.op_config.is_none()) {
                    sheltered.extend(node.callees());
                }
            }
        }
        Ok(sheltered)
    }

    fn io(&mut self, model: &Model) -> Result<[TensorType; 2]> {
        let mut types = Vec::new();
        for entry in model.entries() {
            let graph = &model[entry.graph];
            let mut border = |operation, values: &[ValueId]| {
                let scope = scope(graph, values.iter().copied());
                let subject = Subject { operation, scope, position: None, is_sheltered: false };
                let config =
                    self.ranking.winner(&subject)?.and_then(|rule| rule.op_config.as_ref());
                config.map_or(Ok(TensorType::FLOAT32), |config| config.dtype())
            };
            types.push([
                border(Operation::Input, &graph.inputs)?,
                border(Operation::Output, &graph.outputs)?,
            ]);
        }
        if types.iter().any(|pair| *pair != types[0]) {
            self.notices
                .insert("all signatures get the input and output types of the first".into());
        }
        Ok(types.first().copied().unwrap_or([TensorType::FLOAT32; 2]))
    }

    fn form(&mut self, rule: &Rule, site: &Site, fixed: &HashSet<ValueId>) -> Result<Form> {
        let (Some(config), Some(descriptor)) = (&rule.op_config, ops::descriptor(site.node)) else {
            return Ok(Form::FLOAT);
        };
        let mut form = config.form()?;
        if form.compute == Compute::Int8 && config.activations.as_ref().is_some_and(|a| a.symmetric)
        {
            self.notices.insert("int8 activations get a zero point, to use all their codes".into());
        }
        let weights = descriptor.layer.and_then(|layer| site.node.input(layer.weights));
        let Some((layer, weights)) = descriptor.layer.zip(weights.filter(|id| fixed.contains(id)))
        else {
            return Ok(beside_layers(site.node, descriptor, form));
        };
        let has_floor = !matches!(layer.kind, LayerKind::MatMul | LayerKind::Table)
            && rule.algorithm_key != Algorithm::FloatCasting;
        if has_floor && site.graph[weights].len() < config.min_weight_elements {
            return Ok(Form::FLOAT);
        }
        if !matches!(rule.algorithm_key, Algorithm::MinMax | Algorithm::FloatCasting) {
            let name = rule.algorithm_key;
            self.notices
                .insert(format!("{name} is served by this tool's own choice of scales and codes"));
        }
        if !config.weights.symmetric {
            self.notices.insert("weights are symmetric, although the recipe asks otherwise".into());
        }
        form.weights =
            form.weights.map(|weights| self.runnable(site, layer, form.compute, weights));
        Ok(form)
    }

    /// The same weights, with another granularity if no back end computes theirs correctly.
    fn runnable(
        &mut self,
        site: &Site,
        layer: Layer,
        compute: Compute,
        (stored, asked): (WeightType, Granularity),
    ) -> (WeightType, Granularity) {
        let runs = |&granularity: &Granularity| match compute {
            Compute::Float => !matches!(granularity, Granularity::Block(_)),
            _ => !(layer.runs)(site, LayerForm { compute, bits: stored.bits(), granularity })
                .is_empty(),
        };
        let given = [asked, Granularity::Channel, Granularity::Tensor].into_iter().find(runs);
        if let Some(given) = given.filter(|&given| given != asked) {
            let unit = if given == Granularity::Channel { "channel" } else { "tensor" };
            self.notices.insert(format!(
                "{} gets one scale per {unit} where no runtime computes the recipe's granularity",
                site.node.kind()
            ));
        }
        (stored, given.unwrap_or(asked))
    }
}

/// Rules that resolve to `form` of each node, and to the types `io`.
pub fn rules_for(
    model: &Model,
    form: impl Fn(GraphId, NodeId) -> Form,
    io: [TensorType; 2],
) -> Vec<Rule> {
    let border = |(operation, dtype): (Operation, TensorType)| {
        let compute = Form { compute: Compute::Int8, weights: None };
        let form = if dtype == TensorType::FLOAT32 { Form::FLOAT } else { compute };
        let rule = Rule::new(".*", &operation.name(), form);
        rule.configured(|config| config.activations = Numbers::activations(dtype))
    };
    let mut rules: Vec<_> =
        [Operation::Input, Operation::Output].into_iter().zip(io).map(border).collect();

    let nodes = model.graphs().flat_map(|(id, graph)| {
        graph.nodes().map(move |(node, _)| (id, node, subject(graph, (id, node), false)))
    });
    let nodes: Vec<_> = nodes.map(|(graph, node, subject)| (subject, form(graph, node))).collect();
    let mut namesakes = HashMap::<_, HashSet<Form>>::new();
    for (subject, form) in &nodes {
        namesakes.entry((subject.operation, &subject.scope)).or_default().insert(*form);
    }
    let mut written = HashSet::new();
    for (subject, form) in nodes.iter().filter(|(_, form)| *form != Form::FLOAT) {
        let key = (subject.operation, &subject.scope);
        let position = if namesakes[&key].len() > 1 { subject.position } else { None };
        if written.insert((key, position)) {
            let mut rule = Rule::new(&exactly(&subject.scope), &subject.operation.name(), *form);
            rule.position = position;
            rules.push(rule.configured(|config| config.skip_checks = true));
        }
    }
    rules
}
