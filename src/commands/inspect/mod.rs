//! What is in a file, what it costs, and where it can run. Nothing is executed.

mod contract;
mod cost;
mod text;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Serialize, Serializer};

pub(crate) use contract::breaches;
pub(crate) use cost::layers;

use crate::model::ir::{Graph, Port};
use crate::model::schema::TensorType;
use crate::runtime::ops::{self, Effect, Violation};
use crate::runtime::target::Backends;
use crate::support::error::Result;
use crate::support::size::ByteSize;
use crate::tflite::ModelFile;

/// A description of one file. Its text lists the largest layers; format it with `{:#}` for all.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// The size of the file.
    pub bytes: ByteSize,
    /// The multiply-accumulates of all layers, with each subgraph counted once.
    pub macs: u64,
    /// The most activations that any subgraph has alive at once, without a kernel's scratch space.
    pub peak_activation_bytes: ByteSize,
    /// The oldest runtime that the file says it loads on.
    pub min_runtime_version: Option<String>,
    /// The ways to call the model. A file without signatures has one, with an empty key.
    pub signatures: Vec<Signature>,
    /// The operators by type and precision, the commonest first.
    pub operators: Vec<OperatorCount>,
    /// Each operator in execution order, apart from those that only unpack weights.
    pub layers: Vec<LayerCost>,
    /// What some back end refuses or computes wrongly.
    pub breaches: Vec<Breach>,
    /// The operators of which nothing is known, so that they may breach anything.
    pub unknown_operators: Vec<String>,
    /// The back ends that no breach hurts.
    pub runs_on: Vec<&'static str>,
    /// What the user should know about how the file was read.
    pub notices: Vec<String>,
}

/// One way to call a model.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Signature {
    /// Its name.
    pub key: String,
    /// Its inputs, in the graph's order.
    pub inputs: Vec<Border>,
    /// Its outputs, in the graph's order.
    pub outputs: Vec<Border>,
}

/// An input or an output.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Border {
    /// The name in the signature.
    pub name: String,
    /// The type of the elements.
    pub dtype: String,
    /// The length of each axis; -1 where it may vary.
    pub shape: Vec<i64>,
    /// The real value of one step, if it is quantized.
    pub scale: Option<f32>,
    /// The code for zero, if it is quantized.
    pub zero_point: Option<i32>,
}

/// The operators of one type and precision.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct OperatorCount {
    /// Their type.
    pub operator: String,
    /// See [`LayerCost::activations`].
    pub activations: String,
    /// See [`LayerCost::weights`].
    pub weights: Option<String>,
    /// How many there are.
    pub count: usize,
    /// The constants of them all.
    pub bytes: ByteSize,
    /// The multiply-accumulates of them all.
    pub macs: u64,
}

/// What one operator stores and computes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LayerCost {
    /// The name of its first output.
    pub name: String,
    /// Its type.
    pub operator: String,
    /// The type of its output, or `dynamic` for floats that meet integer weights.
    pub activations: String,
    /// The type that its weights are stored in.
    pub weights: Option<String>,
    /// Its constants, apart from those that an earlier operator shares.
    pub bytes: ByteSize,
    /// Its multiply-accumulates, at the shapes stored in the file.
    pub macs: u64,
}

/// A rule of the runtimes that an operator breaks.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Breach {
    /// The operator's type, or `the file`.
    pub operator: String,
    /// The name of its first output.
    pub name: String,
    #[serde(serialize_with = "by_name")]
    pub(crate) hurts: Backends,
    /// What those back ends then do.
    pub effect: Effect,
    /// What is wrong.
    pub reason: String,
}

impl Breach {
    fn new(operator: impl Into<String>, name: &str, violation: Violation) -> Self {
        let Violation { hurts, effect, reason } = violation;
        Self { operator: operator.into(), name: name.to_owned(), hurts, effect, reason }
    }

    /// The back ends whose rule is broken.
    pub fn hurts(&self) -> Vec<&'static str> {
        self.hurts.names()
    }
}

fn by_name<S: Serializer>(backends: &Backends, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(backends.names())
}

/// Describes a file from any tool.
///
/// # Errors
///
/// If the file is not a valid model.
pub fn inspect(file: &ModelFile) -> Result<Inspection> {
    let (model, chosen) = file.import_chosen()?;
    let layers = layers(&model);
    let breaches = breaches(&model);
    let signatures = model.entries().into_iter().map(|entry| {
        let borders =
            |ports: &[Port]| ports.iter().map(|p| border(&model[entry.graph], p)).collect();
        Signature {
            inputs: borders(&entry.inputs),
            outputs: borders(&entry.outputs),
            key: entry.key,
        }
    });
    let nodes = model.graphs.iter().flat_map(Graph::nodes).map(|(_, node)| node);
    let unknown: BTreeSet<_> =
        nodes.filter(|n| ops::descriptor(n).is_none()).map(|n| n.kind()).collect();
    let version = model.metadata("min_runtime_version").map(|text| String::from_utf8_lossy(text));
    Ok(Inspection {
        bytes: file.bytes().len().into(),
        macs: layers.iter().fold(0, |sum, layer| sum.saturating_add(layer.macs)),
        peak_activation_bytes: model
            .graphs
            .iter()
            .map(cost::peak_activations)
            .max()
            .unwrap_or_default(),
        min_runtime_version: version.map(|text| text.trim_end_matches('\0').to_owned()),
        signatures: signatures.collect(),
        operators: counts(&layers),
        runs_on: (!breaches.iter().map(|breach| breach.hurts).collect::<Backends>()).names(),
        unknown_operators: unknown.into_iter().collect(),
        layers,
        breaches,
        notices: chosen.notice.into_iter().collect(),
    })
}

fn type_name(dtype: TensorType) -> String {
    dtype.to_string().to_lowercase()
}

fn border(graph: &Graph, port: &Port) -> Border {
    let value = &graph[port.value];
    let len = |(axis, &len): (usize, &usize)| match value.shape_signature.get(axis) {
        Some(-1) => -1,
        _ => len as i64,
    };
    Border {
        name: port.name.clone(),
        dtype: type_name(value.dtype),
        shape: value.shape.iter().enumerate().map(len).collect(),
        scale: value.affine().map(|affine| affine.scale),
        zero_point: value.affine().map(|affine| affine.zero_point),
    }
}

fn counts(layers: &[LayerCost]) -> Vec<OperatorCount> {
    let mut counts = BTreeMap::new();
    for LayerCost { operator, activations, weights, bytes, macs, .. } in layers {
        let all = counts.entry((operator, activations, weights)).or_insert_with(|| OperatorCount {
            operator: operator.clone(),
            activations: activations.clone(),
            weights: weights.clone(),
            count: 0,
            bytes: ByteSize(0),
            macs: 0,
        });
        all.count += 1;
        all.bytes.0 += bytes.0;
        all.macs = all.macs.saturating_add(*macs);
    }
    let mut counts: Vec<_> = counts.into_values().collect();
    counts.sort_by_key(|all| std::cmp::Reverse(all.count));
    counts
}
