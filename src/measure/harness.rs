//! One entry of a model, made ready to give the values that are compared.

use super::compared::{self, Compared, Logits, Role, Unmeasured};
use super::tally::{Tally, Truth};
use crate::data::feed::{Feed, pair_ports};
use crate::model::ir::{Graph, GraphId, Model, ValueId};
use crate::model::numeric::Range;
use crate::model::schema::TensorType;
use crate::model::tensor::{Pool, Store, Tensor};
use crate::runtime::interpreter::{
    Observer, Program, Worker, expand_stored_weights, prune, runnable,
};
use crate::runtime::target::Rounding;
use crate::support::error::{Context, Result, ensure, invalid};

pub struct Harness {
    /// Its graph returns the compared values. Nodes and values keep their ids.
    pub program: Program,
    pub feed: Feed,
    pub compared: Vec<Compared>,
    /// The outputs that lie behind an operator without a kernel.
    pub unmeasured: Vec<Unmeasured>,
    /// The outputs that were left out as they follow from a choice.
    pub chosen: Vec<String>,
    /// For each of the reference's compared values, the position of its counterpart in `compared`.
    counterparts: Vec<Option<usize>>,
    rounding: Rounding,
    keeps_choices: bool,
}

/// A compared value on one sample, as real numbers.
#[derive(Clone)]
pub struct Observed {
    pub values: Tensor,
    pub logits: Option<Tensor>,
    /// The logits that the model can represent.
    pub logit_range: Range,
}

impl Harness {
    /// Runs `model` up to any operator that has no kernel. Without `keeps_choices` it also stops
    /// before the final choices.
    pub fn new(
        model: &Model,
        feed: &Feed,
        rounding: Rounding,
        keeps_choices: bool,
    ) -> Result<Self> {
        let feed = feed.for_model(model)?;
        let id = feed.entry.graph;
        let (mut compared, unmeasured) = compared::find(model, &feed.entry);
        let left_out =
            compared.extract_if(.., |value| value.role == Role::Chosen && !keeps_choices);
        let chosen = left_out.map(|value| value.name).collect();
        let mut model = runnable(model);
        let logits = compared.iter().filter_map(|value| Some(value.logits?.value));
        model[id].outputs = compared.iter().map(|value| value.value).chain(logits).collect();
        prune(&mut model[id]);
        let store = Store::default();
        for graph in model.reachable(id) {
            expand_stored_weights(&mut model[graph], &store)?;
        }
        Ok(Self {
            program: Program::new(&model, rounding),
            counterparts: (0..compared.len()).map(Some).collect(),
            feed,
            compared,
            unmeasured,
            chosen,
            rounding,
            keeps_choices,
        })
    }

    /// The same for a model with the same interface, whose results come in this one's order.
    pub fn for_candidate(&self, model: &Model) -> Result<Self> {
        let mut other = Self::new(model, &self.feed, self.rounding, self.keeps_choices)?;
        let ours = &self.feed.entry.outputs;
        let theirs = &other.feed.entry.outputs;
        let ports = pair_ports(ours, theirs)
            .ok_or_else(|| invalid!("it has {} outputs, not {}", theirs.len(), ours.len()))?;
        let mut taken = vec![false; other.compared.len()];
        let mut by_port = vec![None; theirs.len()];
        for (at, value) in other.compared.iter().enumerate() {
            if let Some(port) = value.port {
                by_port[port] = Some(at);
            }
        }
        let mut counterparts = Vec::new();
        for wanted in &self.compared {
            let found = match wanted.port {
                Some(port) => by_port[ports[port]],
                None => self.inner_counterpart(wanted, &other, &taken),
            };
            if let Some(at) = found {
                taken[at] = true;
            }
            counterparts.push(found);
        }
        other.counterparts = counterparts;
        Ok(other)
    }

    /// Names may change, but the operators that read these values keep their order.
    fn inner_counterpart(&self, wanted: &Compared, other: &Self, taken: &[bool]) -> Option<usize> {
        let shape = &self.graph()[wanted.value].shape;
        let fits = |&at: &usize| {
            let found = &other.compared[at];
            !taken[at] && found.role == wanted.role && other.graph()[found.value].shape == *shape
        };
        let mut fitting = (0..taken.len()).filter(fits);
        let namesake = fitting.clone().find(|&at| other.compared[at].name == wanted.name);
        namesake.or_else(|| fitting.next())
    }

    pub fn id(&self) -> GraphId {
        self.feed.entry.graph
    }

    pub fn graph(&self) -> &Graph {
        &self.program.model()[self.id()]
    }

    /// Runs the sample at `index`, whose inputs are given. None stands for a missing counterpart.
    pub fn run(
        &self,
        worker: &mut Worker,
        index: usize,
        inputs: Vec<Tensor>,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Option<Observed>>> {
        worker.reset_variable_tensors();
        let outputs = self.program.run(worker, self.id(), inputs, observer);
        outputs.and_then(|outputs| self.observed(outputs)).at(|| self.feed.describe(index))
    }

    /// What [`Self::run`] returns, given the outputs of the program.
    pub fn observed(&self, mut outputs: Vec<Tensor>) -> Result<Vec<Option<Observed>>> {
        let graph = self.graph();
        let mut all_logits = outputs.split_off(self.compared.len()).into_iter();
        let mut observed = Vec::new();
        for (compared, values) in self.compared.iter().zip(outputs) {
            let mut logits = None;
            let mut logit_range = Range::ALL;
            if let Some(Logits { value, .. }) = compared.logits {
                logits = all_logits.next().map(|codes| graph.real(value, codes)).transpose()?;
                logit_range = representable(graph, value);
            }
            let values = graph.real(compared.value, values)?;
            observed.push(Some(Observed { values, logits, logit_range }));
        }
        Ok(self.counterparts.iter().map(|&at| observed[at?].take()).collect())
    }

    /// Compares the results of one sample. None stands for a value that the candidate lacks.
    pub fn tally(
        &self,
        candidate: &Self,
        expected: &[Observed],
        found: Vec<Option<Observed>>,
        truth: &Truth,
    ) -> Result<Vec<Option<Tally>>> {
        let tally = |(at, (want, got)): (usize, (&Observed, Option<Observed>))| {
            let Some(mut got) = got else { return Ok(None) };
            self.align(candidate, at, &want.values, &mut got.values)?;
            Ok(Some(Tally::measure(&self.compared[at], want, &got, truth)))
        };
        expected.iter().zip(found).enumerate().map(tally).collect()
    }

    /// Gives `got`, the candidate's result for the compared value `at`, the length of `want`. Only
    /// an output whose shape depends on its values may differ, such as a list of detections.
    fn align(&self, candidate: &Self, at: usize, want: &Tensor, got: &mut Tensor) -> Result<()> {
        if want.shape() == got.shape() {
            return Ok(());
        }
        let ours = &self.graph()[self.compared[at].value];
        let theirs =
            candidate.counterparts[at].map(|at| &candidate.graph()[candidate.compared[at].value]);
        ensure!(
            theirs.is_some_and(|theirs| theirs.shape == ours.shape),
            "the models differ: the output `{}` has the shape {:?} in one and {:?} in the other",
            self.compared[at].name,
            want.shape(),
            got.shape()
        );
        let mut padded = Pool::default().zeros(TensorType::FLOAT32, want.shape())?;
        padded.cast_mut::<f32>().iter_mut().zip(got.cast()).for_each(|(slot, &x)| *slot = x);
        *got = padded;
        Ok(())
    }
}

fn representable(graph: &Graph, value: ValueId) -> Range {
    match (graph[value].affine(), graph[value].dtype.codes()) {
        (Some(affine), Some(codes)) => affine.range(codes),
        _ => Range::ALL,
    }
}
