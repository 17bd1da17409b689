//! The first stage: rewrites the float model, and resolves the settings against it.

use std::collections::{BTreeMap, BTreeSet};

use fancy_regex::Regex;

use super::job::Job;
use super::refusal;
use crate::model::ir::{Entry, Model, NodeKey, ValueKey};
use crate::model::numeric::Range;
use crate::model::schema::BuiltinOperator as Op;
use crate::model::tensor::Store;
use crate::quantizer::analysis::Weights;
use crate::quantizer::plan::{Choice, KnownRanges, Planner, Policy, Promotions, Reason};
use crate::quantizer::request::{Io, NamedRange};
use crate::quantizer::rewrite::{Simplification, has_masks, legalize, simplify};
use crate::runtime::interpreter::unrunnable;
use crate::runtime::ops::{Compute, Form, WeightType};
use crate::support::error::{Result, ensure, invalid};

pub struct Prepared {
    pub model: Model,
    pub policy: Policy,
    pub notices: Vec<String>,
}

/// Whatever is known to be impossible before any sample is run is refused here.
pub fn prepare(job: &Job) -> Result<Prepared> {
    let Job { original, settings, .. } = *job;
    let resolution = job.recipe.map(|recipe| recipe.resolve(original)).transpose()?;
    let gathers_dynamically = |(&(id, at), form): (&NodeKey, &Form)| {
        original[id][at].code == Op::GATHER && form.compute == Compute::Dynamic
    };
    let how = Simplification {
        least_bits: least_expanded_bits(job),
        float_lookups: match &resolution {
            Some(resolution) => resolution.forms.iter().any(gathers_dynamically),
            None => !settings.mode.is_integer_only(),
        },
    };
    let mut model = original.clone();
    simplify(&mut model, how, &Store::default())?;
    let mut headroom = BTreeMap::new();
    if settings.mode.is_static() {
        headroom = legalize(&mut model, settings.target, settings.mode.is_integer_only())?;
        ensure!(
            settings.statistics.is_empty() || !has_masks(&model),
            "this model has an attention mask, which only samples can narrow to an integer range; use --calibration"
        );
    }

    let mut policy = Policy {
        target: settings.target,
        mode: settings.mode,
        weights: settings.weights,
        granularity: settings.granularity,
        io: Io::both(settings.target.borders),
        tuning: settings.tuning.clone(),
        fixed: kept_float(&settings.keep_float, [original, &model])?,
        unmeasured: BTreeSet::new(),
        ranges: named_ranges(&settings.ranges, &model)?,
        headroom,
    };
    if settings.asked.weights.is_none() && settings.weights < WeightType::Int8 {
        policy.unmeasured = unmeasured_layers(&model, job);
    }
    let mut notices = Vec::new();
    if let Some(resolution) = resolution {
        for (key, form) in resolution.forms {
            policy.fixed.entry(key).or_insert(Choice::because(form, Reason::Recipe));
        }
        let [inputs, outputs] = resolution.io;
        policy.io = Io { inputs, outputs };
        notices = resolution.notices;
    }
    policy.io = settings.asked.io.unwrap_or(policy.io);
    let forms = Planner::new(&model, &policy, KnownRanges::Assumed).forms(&Promotions::new());
    refusal::check_plan(&model, &policy, &forms)?;
    Ok(Prepared { model, policy, notices })
}

/// Integer weights in the original are expanded if they have at least this many bits: if they can
/// lose some, or can become part of a static layer.
fn least_expanded_bits(Job { settings, feeds, .. }: &Job) -> usize {
    let more_than_asked = settings.asked.weights.unwrap_or_default().bits() as usize + 1;
    if settings.mode.is_static() {
        0
    } else if feeds.is_empty() && settings.statistics.is_empty() {
        more_than_asked
    } else {
        more_than_asked.min(8)
    }
}

/// The users of each weight that leads to an output which cannot be run, or that only signatures
/// without samples use while others have some.
fn unmeasured_layers(model: &Model, job: &Job) -> BTreeSet<NodeKey> {
    let mut before_gaps = BTreeSet::new();
    for Entry { graph: id, .. } in model.entries() {
        let graph = &model[id];
        let gaps = unrunnable(model, id);
        let mut leads_there = vec![false; graph.value_count()];
        for &output in &graph.outputs {
            leads_there[output.index()] = gaps.cause(output).is_some();
        }
        for (at, node) in graph.nodes().rev() {
            if node.outputs.iter().any(|output| leads_there[output.index()]) {
                node.operands().for_each(|input| leads_there[input.index()] = true);
                before_gaps.insert((id, at));
                for callee in node.callees().into_iter().flat_map(|callee| model.reachable(callee))
                {
                    before_gaps.extend(model[callee].order.iter().map(|&at| (callee, at)));
                }
            }
        }
    }
    let sampled =
        BTreeSet::from_iter(job.feeds.iter().flat_map(|feed| model.reachable(feed.entry.graph)));
    let mut layers = BTreeSet::new();
    for (_, users) in Weights::of(model).iter() {
        let keys = users.iter().map(|&(key, _)| key);
        let is_left_out = !sampled.is_empty() && keys.clone().all(|(id, _)| !sampled.contains(&id));
        if is_left_out || keys.clone().any(|key| before_gaps.contains(&key)) {
            layers.extend(keys);
        }
    }
    layers
}

/// A layer answers to its name in the file, and to that of an activation that was fused into it.
fn kept_float(patterns: &[String], models: [&Model; 2]) -> Result<BTreeMap<NodeKey, Choice>> {
    let mut fixed = BTreeMap::new();
    for pattern in patterns {
        let blame = |error| invalid!("--keep-float `{pattern}`: {error}");
        let regex = Regex::new(pattern).map_err(blame)?;
        let mut matched = false;
        for (id, graph) in models.into_iter().flat_map(Model::graphs) {
            for (at, node) in graph.nodes() {
                if regex.is_match(graph.name_of(node)).map_err(blame)? {
                    fixed.insert((id, at), Choice::because(Form::FLOAT, Reason::KeptByUser));
                    matched = true;
                }
            }
        }
        ensure!(
            matched,
            "--keep-float `{pattern}` matches no operator; `quantize inspect` lists them"
        );
    }
    Ok(fixed)
}

fn named_ranges(named: &[NamedRange], model: &Model) -> Result<BTreeMap<ValueKey, Range>> {
    let mut ranges = BTreeMap::new();
    for NamedRange { tensor, range } in named {
        let mut keys = Vec::new();
        for (id, graph) in model.graphs() {
            let live = graph.live_values();
            let named =
                graph.values().filter(|(at, value)| live[at.index()] && *value.name == *tensor);
            keys.extend(named.map(|(at, _)| (id, at)));
        }
        for signature in &model.signatures {
            let ports = signature.inputs.iter().chain(&signature.outputs);
            keys.extend(
                ports.filter(|port| port.name == *tensor).map(|p| (signature.graph, p.value)),
            );
        }
        keys.retain(|&(graph, value)| {
            model[graph][value].is_float() && !model[graph][value].is_constant()
        });
        ensure!(!keys.is_empty(), "--range: the model has no float activation named `{tensor}`");
        ranges.extend(keys.into_iter().map(|key| (key, *range)));
    }
    Ok(ranges)
}
