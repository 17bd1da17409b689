//! One pass through the quantized network that fits each layer to the inputs that it really gets.
//!
//! All samples advance together, a layer at a time. A static layer is first refitted from those
//! inputs to the float network's outputs, which undoes part of the error made before it. Every
//! layer is then rounded by GPTQ, and runs with its new weights. Only one layer's moments, and one
//! cut through the network for each sample, are in memory at a time.
//!
//! A shared weight is fitted once, to the moments of all its users. Signatures therefore advance in
//! step, and within one the moments wait until the last user is reached.

mod fit;
mod gather;
mod patches;
mod scope;
mod sums;
mod sweep;

use std::collections::HashMap;
use std::rc::Rc;

pub use scope::Scope;

use crate::model::ir::{Model, NodeKey, ValueKey};
use crate::model::tensor::Store;
use crate::quantizer::calibrate::Traces;
use crate::quantizer::lower::Lowering;
use crate::quantizer::methods::Permit;
use crate::quantizer::tuning::Tuning;
use crate::quantizer::weights::{Parameters, PlannedLayer};
use crate::runtime::ops::LayerKind;
use crate::support::error::Result;
use crate::support::progress::Progress;
use fit::Equations;
use sums::PooledMoments;
use sweep::{Stop, Sweep};

/// What calibration prepared for the refit.
#[derive(Default)]
pub struct RefitData {
    pub scopes: Vec<Scope>,
    pub traces: Traces,
}

impl RefitData {
    /// Whether there is anything to refit, or else why not.
    pub fn has_layers(&self) -> Permit {
        if self.scopes.iter().any(|scope| !scope.layers.is_empty()) {
            return Ok(());
        }
        Err(match self.scopes.first() {
            None => "there are no samples to run",
            Some(scope) if scope.has_state => "the model keeps state between samples",
            Some(_) => "no layer outside a subgraph has integer weights that are worth the time",
        })
    }
}

/// Better parameters than those of `lowering`, and the number of layers that have new ones.
pub fn refit(
    float: &Model,
    lowering: &Lowering,
    data: &RefitData,
    tuning: &Tuning,
    progress: &dyn Progress,
) -> Result<(Parameters, usize)> {
    let store = Store::default();
    let mut weights = PlannedLayer::by_weight(float, lowering.forms, lowering.encodings);
    weights.retain(|users| users[0].trained_scales().is_none());
    let mut sweeps = Vec::new();
    for scope in data.scopes.iter().filter(|scope| !scope.layers.is_empty()) {
        sweeps.push(Sweep::new(float, lowering, scope, &weights, &store)?);
    }
    let mut gatherer = Gatherer::new(lowering, data, tuning, &weights, &sweeps);
    progress.begin("Refitting", gatherer.unvisited.iter().sum());
    let mut parameters = lowering.parameters.clone();
    let mut refitted = 0;
    while let Some(weight) = sweeps.iter().find_map(Sweep::next_weight) {
        let mut stops = Vec::new();
        for sweep in sweeps.iter_mut().filter(|sweep| sweep.next_weight() == Some(weight)) {
            progress.step()?;
            stops.push((sweep.advance()?, sweep));
        }
        let users = &weights[weight];
        if let Some((equations, gathered)) = gatherer.equations(weight, users, &stops)?
            && let Some(fitted) = equations.solve(users, &gathered, tuning, &store)?
        {
            parameters.extend(fitted);
            refitted += users.len();
            for (stop, sweep) in stops {
                sweep.install(&stop, &parameters[&stop.layer.key])?;
            }
        }
    }
    Ok((parameters, refitted))
}

/// Collects each weight's moments from its users.
struct Gatherer<'a> {
    lowering: &'a Lowering<'a>,
    traces: &'a Traces,
    tuning: &'a Tuning,
    /// For each weight, its users in scope that no sweep has reached yet.
    unvisited: Vec<usize>,
    /// The moments of weights that have such users, with the users that they come from.
    pending: HashMap<usize, (PooledMoments, Vec<NodeKey>)>,
    /// The last equations, which also serve other dense layers that read the same values.
    last: Option<(DenseInputs, Rc<Equations>)>,
}

#[derive(PartialEq)]
struct DenseInputs {
    values: Vec<ValueKey>,
    depth: usize,
    is_centred: bool,
}

impl<'a> Gatherer<'a> {
    fn new(
        lowering: &'a Lowering,
        data: &'a RefitData,
        tuning: &'a Tuning,
        weights: &[Vec<PlannedLayer>],
        sweeps: &[Sweep],
    ) -> Self {
        let mut unvisited = vec![0; weights.len()];
        for stop in sweeps.iter().flat_map(Sweep::stops) {
            unvisited[stop.weight] += 1;
        }
        Self {
            lowering,
            traces: &data.traces,
            tuning,
            unvisited,
            pending: HashMap::new(),
            last: None,
        }
    }

    /// Adds the users at `stops`. If they were the last, returns the weight's equations and the
    /// users whose moments those hold.
    fn equations(
        &mut self,
        weight: usize,
        users: &[PlannedLayer],
        stops: &[(Stop, &mut Sweep)],
    ) -> Result<Option<(Rc<Equations>, Vec<NodeKey>)>> {
        self.unvisited[weight] -= stops.len();
        // Weights may move towards the float outputs only if those of every user are known.
        let is_traced = users.iter().all(|user| self.traces.contains_key(&user.key));
        let is_centred = users.iter().all(PlannedLayer::takes_bias);
        let is_whole = self.unvisited[weight] == 0 && !self.pending.contains_key(&weight);
        let is_plain =
            !is_traced && stops.iter().all(|(stop, _)| stop.layer.view.kind() == LayerKind::Dense);
        let inputs = (is_whole && is_plain).then(|| DenseInputs {
            values: stops.iter().map(|(stop, _)| (stop.layer.key.0, stop.input)).collect(),
            depth: users[0].view.depth,
            is_centred,
        });
        if let Some((known, equations)) = &self.last
            && Some(known) == inputs.as_ref()
        {
            return Ok(Some((
                equations.clone(),
                stops.iter().map(|(stop, _)| stop.layer.key).collect(),
            )));
        }
        self.last = None;
        let (mut moments, mut gathered) = self.pending.remove(&weight).unwrap_or_default();
        for (stop, sweep) in stops {
            let trace = if is_traced { self.traces.get(&stop.layer.key) } else { None };
            let sums = sweep.sums(stop, trace, self.lowering.statistics)?;
            if sums.count > 1 {
                moments.add(sums, is_centred);
                gathered.push(stop.layer.key);
            }
        }
        if self.unvisited[weight] > 0 {
            self.pending.insert(weight, (moments, gathered));
            return Ok(None);
        }
        let Some(equations) = Equations::new(users, moments, self.tuning).map(Rc::new) else {
            return Ok(None);
        };
        if gathered.len() == stops.len() {
            self.last = inputs.map(|inputs| (inputs, equations.clone()));
        }
        Ok(Some((equations, gathered)))
    }
}
