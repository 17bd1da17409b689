//! What the user asked for, in terms of one model.

use std::collections::BTreeMap;

use fancy_regex::Regex;

use super::{Choice, Reason};
use crate::commands::options::{Activations, Io, NamedRange, Options, RangeMethod};
use crate::model::ir::{Model, NodeKey, ValueKey};
use crate::model::numeric::Range;
use crate::runtime::ops::{Compute, Form, Granularity, WeightType};
use crate::runtime::target::TargetProfile;
use crate::support::error::{Result, ensure, invalid};

#[derive(Clone)]
pub struct Policy {
    pub target: &'static TargetProfile,
    pub activations: Activations,
    pub integer_only: bool,
    pub weights: WeightType,
    pub granularity: Granularity,
    pub io: Io,
    pub method: Option<RangeMethod>,
    /// Nodes whose form the user chose.
    pub fixed: BTreeMap<NodeKey, Choice>,
    /// Ranges that the user chose.
    pub ranges: BTreeMap<ValueKey, Range>,
    /// Factors by which some values need more range than they were seen to take.
    pub headroom: BTreeMap<ValueKey, f32>,
}

impl Policy {
    /// `model` is the simplified `source`.
    pub fn new(options: &Options, source: &Model, model: &Model) -> Result<Self> {
        let searches_down = options.has_budget() && options.target.profile().least_weight_bits <= 4;
        let weights = if searches_down { WeightType::Int4 } else { WeightType::Int8 };
        let weights = options.weights.unwrap_or(weights);
        let borders = options.target.profile().borders;
        Ok(Self {
            target: options.target.profile(),
            activations: match weights {
                WeightType::Fp16 => Activations::Float,
                _ if options.block_size.is_some() => Activations::Dynamic,
                _ => options.activations,
            },
            integer_only: options.is_integer_only(),
            weights,
            granularity: match options.block_size {
                Some(size) => Granularity::Block(size),
                None if options.per_tensor => Granularity::Tensor,
                None => Granularity::Channel,
            },
            io: options.io.unwrap_or(Io::both(borders)),
            method: options.ranges,
            fixed: kept_float(&options.keep_float, [source, model])?,
            ranges: named_ranges(&options.range, model)?,
            headroom: BTreeMap::new(),
        })
    }

    /// The arithmetic of an operator that nothing speaks against.
    pub fn compute(&self) -> Compute {
        match self.activations {
            Activations::Auto | Activations::Int8 => Compute::Int8,
            Activations::Int16 => Compute::Int16,
            Activations::Dynamic => Compute::Dynamic,
            Activations::Float => Compute::Float,
        }
    }

    /// Whether operators that could run in integers may be left in float for accuracy.
    pub fn allows_float(&self) -> bool {
        self.activations == Activations::Auto && !self.integer_only
    }

    pub fn may_promote_to_float(&self) -> bool {
        !self.integer_only && !matches!(self.activations, Activations::Int8 | Activations::Int16)
    }

    pub fn may_promote_to_int16(&self) -> bool {
        self.activations == Activations::Auto
    }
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
