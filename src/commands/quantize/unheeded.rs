//! Finds what was asked for and is not in the file, so that nothing else is done in silence.

use super::job::Job;
use crate::model::ir::{Model, NodeKey, ValueKey};
use crate::model::schema::TensorType;
use crate::quantizer::analysis::has_weights;
use crate::quantizer::plan::{Policy, Reason};
use crate::quantizer::request::Io;
use crate::quantizer::search::Draft;
use crate::runtime::ops::{self, Compute, Form, Granularity, WeightType};

/// A warning for each option that the draft of `model` does not follow.
pub fn options(job: &Job, model: &Model, policy: &Policy, draft: &Draft) -> Vec<String> {
    let Job { settings, original, .. } = *job;
    let is_layer = |&(id, at): &NodeKey| has_weights(&model[id], &model[id][at]);
    let layers = Vec::from_iter(
        draft.forms.iter().filter(|(key, _)| is_layer(key)).map(|(_, choice)| choice),
    );
    if layers.is_empty() && has_integer_weights(original) {
        return vec!["the model is already quantized, so its weights stay as they are; start from the float model".to_owned()];
    }
    let target = settings.target.name;
    let weights = Vec::from_iter(layers.iter().filter_map(|choice| choice.form.weights));
    let uses = |compute| draft.forms.values().any(|choice| choice.form.compute == compute);
    let is_raised = layers.iter().any(|choice| choice.reason == Some(Reason::Promoted));
    let no_such_layer =
        format!("no layer of this model can have that on {target}, with these activations");

    let mut idle = Vec::<(String, &str)>::new();
    if let Some(asked) = settings.asked.weights
        && !is_raised
        && draft
            .forms
            .values()
            .all(|choice| choice.form.weights.is_none_or(|(dtype, _)| dtype != asked))
    {
        idle.push((format!("--weights {asked}"), &no_such_layer));
    }
    if !is_raised
        && weights.iter().all(|&(_, granularity)| !is_alike(granularity, settings.granularity))
    {
        match settings.granularity {
            Granularity::Block(size) => idle.push((
                format!("--block-size {size}"),
                "no dense layer or table has rows that it divides",
            )),
            Granularity::Tensor => idle.push(("--per-tensor".to_owned(), &no_such_layer)),
            Granularity::Channel => {}
        }
    }
    if let Some(asked) = settings.asked.activations.filter(|&asked| !uses(asked)) {
        idle.push((format!("--activations {asked}"), "no operator has that form"));
    }
    if settings.range_method.is_some() && !uses(Compute::Int8) {
        idle.push(("--ranges".to_owned(), "no activation is int8"));
    }
    if !policy.ranges.keys().all(|&key| has_codes(model, draft, key)) {
        idle.push(("a --range".to_owned(), "its tensor stays float"));
    }
    if settings.asked.io.is_some_and(|io| io != Io::both(TensorType::FLOAT32))
        && draft.encodings.borders.is_empty()
    {
        idle.push(("--io".to_owned(), "no such input or output is float"));
    }
    let mut warnings = Vec::from_iter(
        idle.into_iter().map(|(option, why)| format!("{option} changed nothing: {why}")),
    );
    if warnings.is_empty() {
        warnings.extend(substitutes(job, model, policy, draft));
    }
    warnings
}

fn is_alike(a: Granularity, b: Granularity) -> bool {
    std::mem::discriminant(&a) == std::mem::discriminant(&b)
}

/// A warning for each way in which some layers got another form than the one named for them.
fn substitutes(job: &Job, model: &Model, policy: &Policy, draft: &Draft) -> Vec<String> {
    let mut against_recipe = 0;
    let mut without_int2 = 0;
    let mut per_channel = 0;
    for (key @ &(id, at), choice) in &draft.forms {
        let Form { weights: Some((dtype, granularity)), .. } = choice.form else { continue };
        if !has_weights(&model[id], &model[id][at]) || choice.reason == Some(Reason::Promoted) {
            continue;
        }
        if let Some(fixed) = policy.fixed.get(key) {
            against_recipe += usize::from(
                fixed
                    .form
                    .weights
                    .is_some_and(|(named, _)| named < dtype && dtype != WeightType::Fp16),
            );
        } else {
            without_int2 +=
                usize::from(policy.weights == WeightType::Int2 && dtype == WeightType::Int4);
            per_channel += usize::from(
                policy.granularity == Granularity::Tensor && granularity == Granularity::Channel,
            );
        }
    }
    let target = job.settings.target.name;
    let findings = [
        (against_recipe, "get more bits than the recipe names, up to 8 bits"),
        (without_int2, "get int4 weights in place of int2"),
        (per_channel, "keep a scale for each channel"),
    ];
    let found = findings.into_iter().filter(|&(count, _)| count > 0);
    found
        .map(|(count, what)| {
            format!("{count} layers {what}, as {target} cannot run them otherwise")
        })
        .collect()
}

/// Whether some integer operator or border holds the value.
fn has_codes(model: &Model, draft: &Draft, key @ (id, value): ValueKey) -> bool {
    let encodings = &draft.encodings;
    let reads = |&((owner, at), position): &(NodeKey, usize)| {
        owner == id && model[id][at].input(position) == Some(value)
    };
    encodings.written.contains_key(&key)
        || encodings.borders.contains_key(&key)
        || encodings.read.keys().any(reads)
}

fn has_integer_weights(model: &Model) -> bool {
    model.graphs.iter().any(|graph| {
        graph.nodes().any(|(_, node)| {
            let reads_codes = node
                .operands()
                .any(|input| graph[input].is_constant() && graph[input].is_quantized());
            reads_codes && ops::descriptor(node).is_some()
        })
    })
}
