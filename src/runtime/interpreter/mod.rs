//! Runs models, float and integer alike.
//!
//! A [`Program`] holds what all threads share: prepared kernels and the lifetimes of tensors. A
//! [`Worker`] holds what one thread changes: its buffers, and the model's state between samples.

mod control;
mod reduce_window;
mod runnable;
mod samples;
mod schedule;

use std::collections::HashMap;

use rayon::prelude::*;

use crate::model::ir::{Graph, GraphId, Model, Node, NodeId, Value, ValueId};
use crate::model::tensor::{Pool, Tensor};
use crate::runtime::ops::{self, Inputs, Kernel, Operand, Outputs, Site};
use crate::runtime::target::Rounding;
use crate::support::error::{Context, Result, ensure, invalid, unsupported};
use crate::support::limits;
pub use runnable::{Cut, expand_stored_weights, has_effects, prune, runnable, unrunnable};
use schedule::{Schedule, Step};

/// Sees tensors while they are still in cache.
pub trait Observer {
    /// A node is about to run on these inputs.
    fn before(&mut self, _graph: GraphId, _node: NodeId, _inputs: &Inputs) -> Result<()> {
        Ok(())
    }

    /// A graph was given this input, or a node wrote this output or state. Changes flow on.
    fn value(&mut self, _graph: GraphId, _value: ValueId, _tensor: &mut Tensor) -> Result<()> {
        Ok(())
    }
}

impl Observer for () {}

pub struct Program {
    model: Model,
    rounding: Rounding,
    schedules: Vec<Schedule>,
}

#[derive(Default)]
pub struct Worker {
    pub pool: Pool,
    variables: HashMap<(GraphId, ValueId), Tensor>,
    resources: control::Resources,
    calls: usize,
}

impl Worker {
    /// Forgets the state of fused recurrent operators, but not resource variables.
    pub fn reset_variable_tensors(&mut self) {
        self.variables.clear();
    }
}

/// The tensors of one call of one graph, by value id.
#[derive(Clone)]
pub struct Frame {
    graph: GraphId,
    slots: Vec<Option<Tensor>>,
    /// No less than the bytes in `slots`: what was last counted, and all that was written since.
    held: usize,
    ceiling: Option<usize>,
}

impl Frame {
    pub fn get(&self, value: ValueId) -> Option<&Tensor> {
        self.slots[value.index()].as_ref()
    }

    fn put(&mut self, value: ValueId, tensor: Tensor) -> Result<()> {
        self.held += tensor.owned_bytes();
        self.slots[value.index()] = Some(tensor);
        if self.held > limits::LIVE_BYTES {
            self.held = self.slots.iter().flatten().map(Tensor::owned_bytes).sum();
        }
        ensure!(
            self.held <= limits::LIVE_BYTES,
            "the tensors in use are past the limit of {} GiB; try a smaller batch",
            limits::LIVE_BYTES >> 30
        );
        Ok(())
    }

    pub fn get_mut(&mut self, value: ValueId) -> Option<&mut Tensor> {
        self.slots[value.index()].as_mut()
    }
}

impl Program {
    /// Cheap: kernels are prepared when they are first needed.
    pub fn new(model: &Model, rounding: Rounding) -> Self {
        Self {
            model: model.clone(),
            rounding,
            schedules: model.graphs.iter().map(Schedule::new).collect(),
        }
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    /// Prepares, on all threads, every kernel that `root` can reach. Fails on the first operator
    /// that cannot be run.
    pub fn prepare(&self, root: GraphId) -> Result<()> {
        for graph in self.model.reachable(root) {
            let steps = self.schedules[graph.index()].steps.par_iter();
            let results: Vec<_> = steps
                .filter(|step| !control::handles(&self.model[graph][step.node]))
                .map(|step| self.kernel(graph, step).map(drop).at(|| self.place(graph, step)))
                .collect();
            results.into_iter().collect::<Result<()>>()?;
        }
        Ok(())
    }

    /// Drops what was prepared for the nodes at `positions`, and returns the graph, in which their
    /// constants may now be given new contents.
    pub fn unprepare(&mut self, graph: GraphId, positions: std::ops::Range<usize>) -> &mut Graph {
        self.schedules[graph.index()].unprepare(&self.model[graph], positions);
        &mut self.model[graph]
    }

    /// Frees all that was prepared, such as packed weights.
    pub fn release_kernels(&mut self) {
        self.schedules = self.model.graphs.iter().map(Schedule::new).collect();
    }

    /// Runs one sample. Inputs and outputs are in the graph's order.
    pub fn run(
        &self,
        worker: &mut Worker,
        graph: GraphId,
        inputs: Vec<Tensor>,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Tensor>> {
        worker.calls = 0;
        self.call(worker, graph, inputs, observer)
    }

    fn call(
        &self,
        worker: &mut Worker,
        graph: GraphId,
        inputs: Vec<Tensor>,
        observer: &mut dyn Observer,
    ) -> Result<Vec<Tensor>> {
        worker.calls += 1;
        ensure!(
            worker.calls <= limits::CALLS,
            "one sample takes more than {} loop iterations and calls",
            limits::CALLS
        );
        let mut frame = self.enter(graph, inputs, observer)?;
        for position in 0..self.model[graph].order.len() {
            self.step(worker, &mut frame, position, observer)?;
        }
        self.leave(worker, frame)
    }

    /// Begins a call that the caller advances with [`Self::step`].
    pub fn enter(
        &self,
        graph: GraphId,
        inputs: Vec<Tensor>,
        observer: &mut dyn Observer,
    ) -> Result<Frame> {
        let ids = &self.model[graph].inputs;
        ensure!(
            inputs.len() == ids.len(),
            "subgraph {} takes {} inputs, not {}",
            graph.index(),
            ids.len(),
            inputs.len()
        );
        let as_declared =
            ids.iter().zip(&inputs).all(|(&id, x)| self.model[graph][id].shape[..] == *x.shape());
        let mut frame = Frame {
            graph,
            slots: vec![None; self.model[graph].value_count()],
            held: 0,
            ceiling: if as_declared { self.schedules[graph.index()].ceiling } else { None },
        };
        for (&id, mut tensor) in ids.iter().zip(inputs) {
            check_type(&self.model[graph][id], &tensor)?;
            observer.value(graph, id, &mut tensor)?;
            frame.put(id, tensor)?;
        }
        Ok(frame)
    }

    /// Runs the node at `position` of the graph's order. The frame may come from another program,
    /// if its graph has the same values and order.
    pub fn step(
        &self,
        worker: &mut Worker,
        frame: &mut Frame,
        position: usize,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let step = &self.schedules[frame.graph.index()].steps[position];
        let outer = std::mem::replace(&mut worker.pool.ceiling, frame.ceiling);
        let outcome = self.run_step(worker, frame, step, observer);
        worker.pool.ceiling = outer;
        outcome.at(|| self.place(frame.graph, step))
    }

    /// Ends a call, and returns the graph's outputs.
    pub fn leave(&self, worker: &mut Worker, mut frame: Frame) -> Result<Vec<Tensor>> {
        let graph = &self.model[frame.graph];
        let schedule = &self.schedules[frame.graph.index()];
        let output = |(&id, &last): (&ValueId, &bool)| {
            let slot = &mut frame.slots[id.index()];
            let computed = if last { slot.take() } else { slot.clone() };
            let state = || worker.variables.get(&(frame.graph, id)).cloned();
            computed.or_else(state).map_or_else(|| schedule.constant(graph, id).cloned(), Ok)
        };
        graph.outputs.iter().zip(&schedule.last_mention).map(output).collect()
    }

    fn run_step(
        &self,
        worker: &mut Worker,
        frame: &mut Frame,
        step: &Step,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let id = frame.graph;
        let graph = &self.model[frame.graph];
        let schedule = &self.schedules[frame.graph.index()];
        let node = &graph[step.node];
        for &state in &step.variables {
            frame.slots[state.index()] = worker.variables.remove(&(id, state));
        }
        let mut inputs = Inputs(node.inputs.iter().map(|_| Operand::Absent).collect());
        for &(position, value) in &step.moved {
            inputs.0[position] =
                frame.slots[value.index()].take().map_or(Operand::Absent, Operand::Owned);
        }
        for (operand, value) in inputs.0.iter_mut().zip(&node.inputs) {
            if let (Operand::Absent, &Some(value)) = (&*operand, value) {
                let computed = frame.slots[value.index()].as_ref();
                *operand = Operand::Borrowed(
                    computed.map_or_else(|| schedule.constant(graph, value), Ok)?,
                );
            }
        }
        observer.before(id, step.node, &inputs)?;
        let results = match control::handles(node) {
            true => self.run_control(worker, graph, node, &mut inputs, observer)?,
            false => self.kernel(id, step)?(&mut inputs, &mut worker.pool)?,
        };
        inputs.recycle(&mut worker.pool);
        self.store(worker, frame, step, results, observer)?;
        for value in &step.dead {
            if let Some(tensor) = frame.slots[value.index()].take() {
                worker.pool.recycle(tensor);
            }
        }
        Ok(())
    }

    fn store(
        &self,
        worker: &mut Worker,
        frame: &mut Frame,
        step: &Step,
        results: Outputs,
        observer: &mut dyn Observer,
    ) -> Result<()> {
        let id = frame.graph;
        let graph = &self.model[frame.graph];
        let outputs = &graph[step.node].outputs;
        ensure!(
            results.len() >= outputs.len(),
            "it lists {} outputs, but has {}",
            outputs.len(),
            results.len()
        );
        let mut results = results.into_iter();
        for (&output, mut tensor) in outputs.iter().zip(&mut results) {
            check_type(&graph[output], &tensor)?;
            observer.value(id, output, &mut tensor)?;
            frame.put(output, tensor)?;
        }
        // An operator that only reads a variable returns no new state for it.
        let states: Vec<_> = step
            .variables
            .iter()
            .map(|state| results.next().or(frame.slots[state.index()].take()))
            .collect();
        for (&state, tensor) in step.variables.iter().zip(states) {
            let Some(mut tensor) = tensor else { continue };
            check_type(&graph[state], &tensor)?;
            observer.value(id, state, results.next().as_mut().unwrap_or(&mut tensor))?;
            worker.variables.insert((id, state), tensor);
        }
        Ok(())
    }

    fn kernel<'a>(&self, graph: GraphId, step: &'a Step) -> Result<&'a Kernel> {
        let graph = &self.model[graph];
        let site = Site { graph, node: &graph[step.node], rounding: self.rounding };
        step.kernel.get_or_init(|| prepare(&site)).as_ref().map_err(Clone::clone)
    }

    fn place(&self, graph: GraphId, step: &Step) -> String {
        self.model[graph].describe(&self.model[graph][step.node])
    }
}

/// The kernel of one node that is not control flow.
pub fn prepare(site: &Site) -> Result<Kernel> {
    let descriptor = ops::descriptor(site.node)
        .ok_or_else(|| unsupported!("there is no kernel for this operator"))?;
    (descriptor.prepare)(site)
}

/// Whether a call of `root` can depend on earlier calls, through resource variables.
pub fn has_resources(model: &Model, root: GraphId) -> bool {
    let mut nodes = model.reachable(root).into_iter().flat_map(|graph| model[graph].nodes());
    nodes.any(|(_, node)| control::reads_state(node))
}

/// Whether the interpreter runs the node itself, so that it has no kernel.
pub fn is_control_flow(node: &Node) -> bool {
    control::handles(node)
}

fn check_type(value: &Value, tensor: &Tensor) -> Result<()> {
    if value.dtype == tensor.dtype() {
        return Ok(());
    }
    Err(invalid!(
        "`{}` is declared {}, but gets {} values",
        value.name,
        value.dtype,
        tensor.dtype()
    ))
}
