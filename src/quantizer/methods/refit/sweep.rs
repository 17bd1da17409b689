//! The samples of one signature on their way through the quantized network, from layer to layer.

use std::collections::{HashMap, VecDeque};

use rayon::prelude::*;

use super::gather::Gathering;
use super::scope::{self, Scope};
use super::sums::Sums;
use crate::data::feed::Feed;
use crate::model::ir::{Model, Node, Value, ValueId};
use crate::model::tensor::Store;
use crate::quantizer::calibrate::{Statistics, Subsample, Trace};
use crate::quantizer::lower::Lowering;
use crate::quantizer::weights::{PackedConstant, PlannedLayer};
use crate::runtime::interpreter::{Frame, Program, Worker, expand_stored_weights, runnable};
use crate::runtime::ops::Compute;
use crate::support::error::{Context, Result, invalid};

pub struct Sweep<'a> {
    program: Program,
    feed: Feed,
    /// Each sample's index, and its tensors once it has begun.
    frames: Vec<(usize, Option<Frame>)>,
    /// The position in the graph's order that all samples have reached.
    position: usize,
    stops: VecDeque<Stop<'a>>,
}

/// A layer to be fitted.
#[derive(Clone, Copy)]
pub struct Stop<'a> {
    pub layer: &'a PlannedLayer<'a>,
    /// The index of its weight.
    pub weight: usize,
    /// What it reads in the quantized network.
    pub input: ValueId,
    position: usize,
    subsample: Subsample,
}

impl<'a> Sweep<'a> {
    /// `weights` holds the users of each.
    pub fn new(
        float: &Model,
        lowering: &Lowering,
        scope: &Scope,
        weights: &'a [Vec<PlannedLayer<'a>>],
        store: &Store,
    ) -> Result<Self> {
        let id = scope.feed.entry.graph;
        let mut model = runnable(&lowering.apply(float)?);
        for graph in model.reachable(id) {
            expand_stored_weights(&mut model[graph], store)?;
        }
        let mut layers = HashMap::new();
        for (weight, users) in weights.iter().enumerate() {
            layers.extend(users.iter().map(|user| (user.key, (weight, user))));
        }
        let stop = |(position, (at, node)): (usize, (_, &Node))| {
            let &(weight, layer) = layers.get(&(id, at))?;
            let input = node.input(layer.view.layer.input)?;
            Some(Stop { layer, weight, input, position, subsample: *scope.layers.get(&(id, at))? })
        };
        // Layers that were promoted since the scope was set hold wider activations.
        let samples = scope::affordable(float, lowering.forms, id, &scope.samples, usize::MAX);
        Ok(Self {
            stops: model[id].nodes().enumerate().filter_map(stop).collect(),
            program: Program::new(&model, lowering.target.rounding),
            feed: scope.feed.for_model(&model)?,
            frames: samples.into_iter().map(|sample| (sample, None)).collect(),
            position: 0,
        })
    }

    pub fn stops(&self) -> impl Iterator<Item = &Stop<'a>> {
        self.stops.iter()
    }

    pub fn next_weight(&self) -> Option<usize> {
        Some(self.stops.front()?.weight)
    }

    /// Runs every sample up to the next stop, and returns that.
    pub fn advance(&mut self) -> Result<Stop<'a>> {
        let stop = self.stops.pop_front().ok_or_else(|| invalid!("no layer is left to refit"))?;
        let Self { program, feed, frames, .. } = self;
        let steps = self.position..stop.position;
        let run = |worker: &mut Worker, (sample, slot): &mut (usize, Option<Frame>)| {
            let frame = match slot {
                Some(frame) => frame,
                None => {
                    slot.insert(program.enter(feed.entry.graph, feed.sample(*sample)?, &mut ())?)
                }
            };
            worker.reset_variable_tensors();
            let step = |position| program.step(worker, frame, position, &mut ());
            steps.clone().try_for_each(step).at(|| feed.describe(*sample))
        };
        let results: Vec<Result<()>> =
            frames.par_iter_mut().map_init(Worker::default, run).collect();
        results.into_iter().collect::<Result<()>>()?;
        program.unprepare(feed.entry.graph, steps);
        self.position = stop.position;
        Ok(stop)
    }

    /// The normal equations of the layer that is next to run.
    pub fn sums(
        &self,
        stop: &Stop,
        trace: Option<&Trace>,
        statistics: &Statistics,
    ) -> Result<Sums> {
        let Stop { layer, input, subsample, .. } = *stop;
        let inputs = self
            .frames
            .iter()
            .filter_map(|(sample, frame)| Some((*sample, frame.as_ref()?.get(input)?)));
        let affine = self.program.model()[layer.key.0][input].affine();
        let sums = Gathering { layer, subsample, trace, statistics }.sums(inputs, affine);
        sums.at(|| layer.graph.describe(&layer.graph[layer.key.1]))
    }

    /// Gives the layer that is next to run new constants.
    pub fn install(&mut self, stop: &Stop, parameters: &[(usize, PackedConstant)]) -> Result<()> {
        let (id, at) = stop.layer.key;
        let graph = self.program.unprepare(id, stop.position..stop.position + 1);
        for (position, packed) in parameters {
            let operand = graph[at]
                .input(*position)
                .ok_or_else(|| invalid!("input {position} is missing"))?;
            let value = match stop.layer.compute {
                Compute::Float => Value::constant("", packed.real()?),
                _ => packed.clone().into_value(graph),
            };
            graph[operand] = Value { shape: graph[operand].shape.clone(), ..value };
        }
        Ok(())
    }
}
