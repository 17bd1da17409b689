//! Rewrites operators that have no integer kernel in terms of some that have.
//!
//! Each result keeps its value, so statistics of the rewritten model also serve the original.

use std::collections::{BTreeMap, HashMap};

use super::edit::{apply, floats, node, scalar, sibling};
use crate::model::ir::{Graph, GraphId, Links, Model, Node, NodeId, ValueId, ValueKey};
use crate::model::schema::{BuiltinOperator as Op, MulOptions};
use crate::quantizer::analysis::{Norm, norms};
use crate::runtime::interpreter::prune;
use crate::runtime::ops;
use crate::runtime::target::TargetProfile;
use crate::support::error::Result;

/// Returns the factors by which some new values need more range than they will be seen to take.
pub fn legalize(
    model: &mut Model,
    target: &TargetProfile,
    integer_only: bool,
) -> Result<BTreeMap<ValueKey, f32>> {
    inline_composites(model)?;
    let mut headroom = BTreeMap::new();
    for (index, graph) in model.graphs.iter_mut().enumerate() {
        let links = graph.links();
        graph
            .rewrite(|graph, at| rewrite(graph, &links, at, target, integer_only).map(|()| true))?;
        prune(graph);
        let mut norms = HashMap::<NodeId, Norm>::from_iter(
            norms(graph, &graph.links()).into_iter().map(|norm| (norm.root, norm)),
        );
        let links = graph.links();
        graph.rewrite(|graph, at| {
            let factors = norms
                .remove(&at)
                .map(|norm| refine(graph, &links, &norm))
                .transpose()?
                .unwrap_or_default();
            headroom.extend(
                factors.iter().map(|&(value, factor)| ((GraphId::new(index), value), factor)),
            );
            Ok::<_, crate::support::error::Error>(factors.is_empty())
        })?;
    }
    Ok(headroom)
}

fn rewrite(
    graph: &mut Graph,
    links: &Links,
    at: NodeId,
    target: &TargetProfile,
    integer_only: bool,
) -> Result<()> {
    let old = graph[at].clone();
    let (inputs, &[y]) = (Vec::from_iter(old.operands()), &old.outputs[..]) else { return Ok(()) };
    if !graph[y].is_float() {
        return Ok(());
    }
    let lacks_kernel =
        ops::descriptor(&old).is_none_or(|known| !known.int8.contains(target.kernels));
    let product = |a, b| {
        node(Op::MUL, &[a, b], y).with(MulOptions { fused_activation_function: old.activation() })
    };
    graph[at] = match (old.code, &inputs[..]) {
        (Op::SQUARE, &[x]) => product(x, x),
        (Op::POW, &[x, power])
            if floats(graph, power) == Some(vec![2.0]) && graph[x].shape == graph[y].shape =>
        {
            product(x, x)
        }
        (Op::NEG, &[x]) => product(x, scalar(graph, y, "_sign", -1.0)?),
        (Op::SQUARED_DIFFERENCE, &[a, b]) => {
            let difference = apply(graph, Op::SUB, &[a, b], y, "_difference");
            product(difference, difference)
        }
        (Op::SUM, &[x, axes])
            if graph[x].has_shape() && open_axes(graph, x) == open_axes(graph, y) =>
        {
            let mean = sibling(graph, y, "_mean");
            graph.push(node(Op::MEAN, &[x, axes], mean).with(old.options.clone()));
            let count = graph[x].len() / graph[y].len().max(1);
            product(mean, scalar(graph, y, "_count", count as f32)?)
        }
        (Op::ADD_N, &[first, ref middle @ .., last]) => {
            let sum = middle
                .iter()
                .fold(first, |sum, &term| apply(graph, Op::ADD, &[sum, term], y, "_partial"));
            node(Op::ADD, &[sum, last], y)
        }
        (Op::DIV, &[x, divisor]) => {
            match links.producer(divisor).map(|root| (graph[root].code, graph[root].input(0))) {
                Some((Op::SQRT, Some(square))) => {
                    product(x, apply(graph, Op::RSQRT, &[square], divisor, "_inverse"))
                }
                _ if integer_only => product(x, reciprocal(graph, divisor, y)),
                _ => old,
            }
        }
        (Op::RELU_0_TO_1 | Op::RELU_N1_TO_1, &[x]) if lacks_kernel => {
            let low =
                scalar(graph, y, "_low", if old.code == Op::RELU_0_TO_1 { 0.0 } else { -1.0 })?;
            let raised = apply(graph, Op::MAXIMUM, &[x, low], y, "_raised");
            node(Op::MINIMUM, &[raised, scalar(graph, y, "_high", 1.0)?], y)
        }
        // The tanh form, as a logistic. It is within 5e-4 of the exact one.
        (Op::GELU, &[x]) if lacks_kernel => {
            let square = apply(graph, Op::MUL, &[x, x], y, "_square");
            let cubic = scalar(graph, y, "_cubic", 0.071_354_8)?;
            let linear = scalar(graph, y, "_linear", 1.595_769)?;
            let bend = apply(graph, Op::MUL, &[square, cubic], y, "_bend");
            let slope = apply(graph, Op::ADD, &[bend, linear], y, "_slope");
            let argument = apply(graph, Op::MUL, &[x, slope], y, "_argument");
            product(x, apply(graph, Op::LOGISTIC, &[argument], y, "_gate"))
        }
        _ => old,
    };
    Ok(())
}

/// `1 / d` as `d / |d|^2`, as RSQRT is the only operator that divides correctly in integers. The new
/// values are named after `owner`.
fn reciprocal(graph: &mut Graph, d: ValueId, owner: ValueId) -> ValueId {
    let mut step = |code, inputs: &[ValueId], suffix: &str| {
        let output = apply(graph, code, inputs, d, "");
        graph[output].name = format!("{}{suffix}", graph[owner].name).into();
        output
    };
    let size = step(Op::ABS, &[d], "_divisor_size");
    let root = step(Op::RSQRT, &[size], "_divisor_root");
    let inverse = step(Op::MUL, &[root, root], "_inverse_size");
    let sign = step(Op::MUL, &[d, inverse], "_divisor_sign");
    step(Op::MUL, &[sign, inverse], "_reciprocal")
}

fn open_axes(graph: &Graph, value: ValueId) -> usize {
    graph[value].shape_signature.iter().filter(|&&len| len == -1).count()
}

/// Corrects a norm's factor `r = RSQRT(MEAN(d * d) + eps)` by normalizing `d * r` once more.
///
/// In real numbers the correction is 1. In int16 a small variance is rounded coarsely beside the
/// largest, while the second variance is always near 1, and so repairs the first. Returns the
/// headroom of the new values, and none if the norm has another form.
fn refine(graph: &mut Graph, links: &Links, norm: &Norm) -> Result<Vec<(ValueId, f32)>> {
    let [square, mean, root] = [norm.square, norm.mean, norm.root].map(|at| graph[at].clone());
    let shift = root.input(0).and_then(|input| links.producer(input)).map(|at| graph[at].clone());
    let (Some(shift), Op::MUL, Op::MEAN, Op::RSQRT) = (shift, square.code, mean.code, root.code)
    else {
        return Ok(Vec::new());
    };
    let (&[Some(d), _], &[Some(squares), Some(axes)], &[variance], &[factor]) =
        (&square.inputs[..], &mean.inputs[..], &mean.outputs[..], &root.outputs[..])
    else {
        return Ok(Vec::new());
    };
    let epsilon = shift.operands().find(|&input| graph[input].is_constant());
    let is_direct = square.outputs == [squares]
        && shift.code == Op::ADD
        && shift.operands().any(|input| input == variance);
    let keeps_axes = graph[variance].shape.len() == graph[d].shape.len()
        && graph[factor].shape == graph[variance].shape;
    let Some(epsilon) = epsilon else { return Ok(Vec::new()) };
    if !is_direct || !keeps_axes {
        return Ok(Vec::new());
    }

    let first = sibling(graph, factor, "_first");
    graph[norm.root].outputs[0] = first;
    graph.order.push(norm.root);
    let unit = apply(graph, Op::MUL, &[d, first], d, "_unit");
    let unit_squares = apply(graph, Op::MUL, &[unit, unit], d, "_unit_squares");
    let second = sibling(graph, variance, "_second");
    graph.push(Node {
        inputs: vec![Some(unit_squares), Some(axes)],
        outputs: vec![second],
        ..mean
    });
    let scaled = apply(graph, Op::MUL, &[first, epsilon], factor, "_epsilon");
    let share = apply(graph, Op::MUL, &[scaled, first], factor, "_share");
    let total = apply(graph, Op::ADD, &[second, share], factor, "_total");
    let correction = apply(graph, Op::RSQRT, &[total], factor, "_correction");
    graph.push(node(Op::MUL, &[first, correction], factor));
    let tight = [squares, variance, shift.outputs[0], first].map(|value| (value, 1.0));
    Ok([(unit, 2.0), (unit_squares, 2.0), (second, 4.0), (total, 4.0), (correction, 4.0)]
        .into_iter()
        .chain(tight)
        .collect())
}

/// Replaces each composite by its decomposition, and empties the subgraphs that are left unused.
fn inline_composites(model: &mut Model) -> Result<()> {
    let is_composite = |node: &Node| node.code == Op::STABLEHLO_COMPOSITE;
    let mut changed = false;
    // Each round opens one level, and the importer has bounded the nesting.
    while let source = model.clone()
        && source.graphs.iter().any(|graph| {
            graph.nodes().any(|(_, node)| is_composite(node) && fits(&source, node).is_some())
        })
    {
        changed = true;
        for graph in &mut model.graphs {
            graph.rewrite(|graph, at| {
                let call = graph[at].clone();
                if !is_composite(&call) {
                    return Ok(true);
                }
                let Some(body) = fits(&source, &call) else { return Ok(true) };
                crate::support::error::ensure!(
                    graph.node_count() < crate::support::limits::GRAPH_SIZE,
                    "its composites unfold to too many operators"
                );
                let outer = call.operands().chain(call.outputs.iter().copied());
                let mut values = HashMap::<ValueId, ValueId>::from_iter(
                    body.inputs.iter().chain(&body.outputs).copied().zip(outer),
                );
                for (_, inner) in body.nodes() {
                    let mut copy = inner.clone();
                    for value in copy
                        .inputs
                        .iter_mut()
                        .flatten()
                        .chain(&mut copy.outputs)
                        .chain(&mut copy.intermediates)
                    {
                        *value = *values
                            .entry(*value)
                            .or_insert_with(|| graph.add_value(body[*value].clone()));
                    }
                    graph.push(copy);
                }
                Ok(false)
            })?;
        }
    }
    if changed {
        let roots = model.entries().into_iter().map(|entry| entry.graph).chain([GraphId::new(0)]);
        let used =
            std::collections::BTreeSet::from_iter(roots.flat_map(|root| model.reachable(root)));
        model.graphs.truncate(used.last().map_or(1, |last| last.index() + 1));
        let unused = model
            .graphs
            .iter_mut()
            .enumerate()
            .filter(|(index, _)| !used.contains(&GraphId::new(*index)));
        unused.for_each(|(_, graph)| *graph = Graph::default());
    }
    Ok(())
}

/// The graph that a node calls, if its nodes compute each of the node's outputs once.
fn fits<'a>(model: &'a Model, call: &Node) -> Option<&'a Graph> {
    let body = &model[*call.callees().first()?];
    let links = body.links();
    let distinct = std::collections::HashSet::<_>::from_iter(&body.outputs);
    let is_plain = body
        .values()
        .all(|(_, value)| value.quantization.iter().all(|q| q.parameter_values().count() == 0));
    (is_plain
        && (body.inputs.len(), distinct.len(), body.outputs.len())
            == (call.operands().count(), call.outputs.len(), call.outputs.len())
        && body.outputs.iter().all(|&output| links.producer(output).is_some()))
    .then_some(body)
}
