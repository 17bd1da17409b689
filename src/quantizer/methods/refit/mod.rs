//! One pass through the quantized network that fits each layer to the inputs that it really gets.
//!
//! All samples advance together, a layer at a time. A static layer is first refitted from those
//! inputs to the float network's outputs, which undoes part of the error made before it. Every
//! layer is then rounded by GPTQ, and runs with its new weights. Only one layer's moments, and one
//! cut through the network for each sample, are in memory at a time.

mod fit;
mod gather;
mod patches;
mod scope;
mod sums;

use std::collections::{BTreeMap, HashSet};

use rayon::prelude::*;

pub use scope::Scope;

use crate::model::ir::{Graph, Model, NodeId, NodeKey, Value, ValueId};
use crate::model::tensor::Store;
use crate::quantizer::calibrate::{Statistics, Subsample, Trace, Traces};
use crate::quantizer::lower::Lowering;
use crate::quantizer::rewrite::{expand_stored_weights, runnable};
use crate::quantizer::weights::{PackedConstant, Parameters, PlannedLayer};
use crate::runtime::interpreter::{Frame, Program, Worker};
use crate::runtime::ops::{Compute, LayerKind};
use crate::support::error::{Context, Result, invalid};
use crate::support::progress::Progress;
use fit::Equations;
use gather::Gathering;

/// What calibration prepared for the refit.
#[derive(Default)]
pub struct RefitData {
    pub scopes: Vec<Scope>,
    pub traces: Traces,
}

/// Better parameters than those of `lowering`, for the layers in scope.
pub fn refit(
    float: &Model,
    lowering: &Lowering,
    targets: &RefitData,
    store: &Store,
    progress: &dyn Progress,
) -> Result<Parameters> {
    let mut parameters = lowering.parameters.clone();
    let groups = PlannedLayer::groups(float, lowering.forms, lowering.encodings);
    // Weights with several static users would suit only one of them.
    let is_free = |users: &&Vec<PlannedLayer>| {
        (users.len() == 1 || users.iter().all(|user| !user.compute.is_integer()))
            && users[0].trained_scales().is_none()
    };
    let users = groups
        .iter()
        .filter(is_free)
        .flat_map(|users| users.iter().map(move |user| (user.key, (user, &users[..]))));
    let layers = BTreeMap::from_iter(users);
    let mut done = HashSet::new();
    progress.begin("Refitting", targets.scopes.iter().map(|scope| scope.layers.len()).sum());
    for scope in &targets.scopes {
        let id = scope.feed.entry.graph;
        let mut model = runnable(&Lowering { parameters: &parameters, ..*lowering }.apply(float)?);
        model.graphs.iter_mut().try_for_each(|graph| expand_stored_weights(graph, store))?;
        let order = model[id].order.clone();
        let feed = scope.feed.for_model(&model)?;
        let program = Program::new(&model, lowering.target.rounding);
        if program.has_resources(id) {
            continue;
        }
        // Layers that were promoted since the scope was set hold wider activations.
        let samples = scope::affordable(float, lowering.forms, id, &scope.samples, usize::MAX);
        let frames = samples.into_iter().map(|sample| (sample, None)).collect();
        let mut sweep = Sweep { program, feed, frames, position: 0, shared: None };
        for (position, &at) in order.iter().enumerate() {
            let (Some(&spread), Some(&(layer, users))) =
                (scope.layers.get(&(id, at)), layers.get(&(id, at)))
            else {
                continue;
            };
            progress.step()?;
            if !done.insert(users[0].key) {
                continue;
            }
            sweep.advance(position)?;
            let trace = targets.traces.get(&layer.key).filter(|_| users.len() == 1);
            let centred = layer.takes_bias() && users.len() == 1;
            let equations = sweep.equations(layer, spread, trace, centred, lowering.statistics);
            let Some(equations) = equations.at(|| layer.graph.describe(&layer.graph[at]))? else {
                continue;
            };
            let Some((rounded, bias)) = equations.solve(layer, store)? else { continue };
            for user in users {
                let own = if centred || user.view.kind() == LayerKind::Table {
                    bias.clone()
                } else {
                    user.view.bias_values(user.graph)?
                };
                parameters.insert(user.key, user.parameters(&rounded, &own)?);
            }
            install(
                sweep.program.unprepare(id, position..position + 1),
                at,
                layer.compute,
                &parameters[&layer.key],
            )?;
        }
    }
    Ok(parameters)
}

/// Gives the constants of a lowered node new contents.
fn install(
    graph: &mut Graph,
    at: NodeId,
    compute: Compute,
    parameters: &[(usize, PackedConstant)],
) -> Result<()> {
    for (position, stored) in parameters {
        let operand =
            graph[at].input(*position).ok_or_else(|| invalid!("input {position} is missing"))?;
        let value = match compute {
            Compute::Float => Value::constant("", stored.real()?),
            _ => stored.clone().into_value(graph),
        };
        graph[operand] = Value { shape: graph[operand].shape.clone(), ..value };
    }
    Ok(())
}

struct Sweep {
    program: Program,
    feed: crate::data::feed::Feed,
    /// Each sample's index, and its tensors once it has begun.
    frames: Vec<(usize, Option<Frame>)>,
    /// The position in the graph's order that all samples have reached.
    position: usize,
    /// The last equations, with the dense layers' input that they would also serve.
    shared: Option<(Option<SharedInput>, Equations)>,
}

/// A value, the width of the rows that it is read in, and whether their moments are centred.
type SharedInput = (ValueId, usize, bool);

impl Sweep {
    fn advance(&mut self, end: usize) -> Result<()> {
        let program = &self.program;
        let feed = &self.feed;
        let steps = self.position..end;
        let run = |worker: &mut Worker, (sample, slot): &mut (usize, Option<Frame>)| {
            let frame = match slot {
                Some(frame) => frame,
                None => {
                    slot.insert(program.enter(feed.entry.graph, feed.sample(*sample)?, &mut ())?)
                }
            };
            worker.reset_variable_tensors();
            steps
                .clone()
                .try_for_each(|position| program.step(worker, frame, position, &mut ()))
                .at(|| feed.describe(*sample))
        };
        let results: Vec<Result<()>> =
            self.frames.par_iter_mut().map_init(Worker::default, run).collect();
        self.program.unprepare(self.feed.entry.graph, steps);
        self.position = end;
        results.into_iter().collect()
    }

    /// The equations of the layer that is next to run.
    fn equations(
        &mut self,
        layer: &PlannedLayer,
        spread: Subsample,
        trace: Option<&Trace>,
        centred: bool,
        statistics: &Statistics,
    ) -> Result<Option<&Equations>> {
        let (id, at): NodeKey = layer.key;
        let input = self.program.model()[id][at]
            .input(layer.view.layer.input)
            .ok_or_else(|| invalid!("it has no input"))?;
        let is_plain = trace.is_none() && layer.view.kind() == LayerKind::Dense;
        let key = is_plain.then_some((input, layer.view.depth, centred));
        if key.is_none() || self.shared.as_ref().is_none_or(|(known, _)| *known != key) {
            self.shared = None;
            let inputs = self
                .frames
                .iter()
                .filter_map(|(sample, frame)| Some((*sample, frame.as_ref()?.get(input)?)));
            let affine = self.program.model()[id][input].affine();
            let sums = Gathering { layer, spread, trace, statistics }.sums(inputs, affine)?;
            self.shared = (sums.count > 1)
                .then(|| Equations::new(layer, sums, centred))
                .flatten()
                .map(|found| (key, found));
        }
        Ok(self.shared.as_ref().map(|(_, equations)| equations))
    }
}
