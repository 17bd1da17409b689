//! When each tensor of a graph dies, so that its buffer can be reused at once.

use std::collections::HashSet;
use std::sync::OnceLock;

use crate::model::ir::{Graph, NodeId, Value, ValueId};
use crate::model::schema::TensorType;
use crate::model::tensor::{Pool, Tensor};
use crate::runtime::ops::Kernel;
use crate::support::error::{Result, unsupported};
use crate::support::limits;

pub struct Schedule {
    pub steps: Vec<Step>,
    /// For each output of the graph, whether no later output is the same value.
    pub last_mention: Vec<bool>,
    /// The most bytes of any tensor, if the inputs have the shapes that the file declares.
    pub ceiling: Option<usize>,
    constants: Vec<OnceLock<Result<Tensor>>>,
}

pub struct Step {
    pub node: NodeId,
    pub kernel: OnceLock<Result<Kernel>>,
    /// Inputs, with their positions, that the kernel may write over.
    pub moved: Vec<(usize, ValueId)>,
    /// Inputs and outputs that no later node reads.
    pub dead: Vec<ValueId>,
    pub variables: Vec<ValueId>,
}

impl Schedule {
    pub fn new(graph: &Graph) -> Self {
        let mut needed = vec![false; graph.value_count()];
        let mut need = |value: ValueId| !std::mem::replace(&mut needed[value.index()], true);
        let mut last_mention: Vec<bool> =
            graph.outputs.iter().rev().map(|&output| need(output)).collect();
        last_mention.reverse();
        let mut steps = Vec::with_capacity(graph.order.len());
        for (id, node) in graph.nodes().rev() {
            let mut dead: Vec<_> =
                node.outputs.iter().copied().filter(|&output| need(output)).collect();
            let mut moved = Vec::new();
            let mut repeated = HashSet::new();
            for (position, input) in node.inputs.iter().enumerate() {
                match *input {
                    Some(input) if graph[input].is_variable || graph[input].is_constant() => {}
                    Some(input) if need(input) => moved.push((position, input)),
                    Some(input) => drop(repeated.insert(input)),
                    None => {}
                }
            }
            dead.extend(moved.iter().map(|&(_, input)| input));
            moved.retain(|(_, input)| !repeated.contains(input));
            let variables = node.operands().filter(|&input| graph[input].is_variable).collect();
            steps.push(Step { node: id, kernel: OnceLock::new(), moved, dead, variables });
        }
        steps.reverse();
        let constants = graph.values().map(|_| OnceLock::new()).collect();
        Self { steps, last_mention, ceiling: ceiling(graph), constants }
    }

    pub fn unprepare(&mut self, graph: &Graph, positions: std::ops::Range<usize>) {
        for step in &mut self.steps[positions] {
            step.kernel.take();
            graph[step.node]
                .operands()
                .for_each(|input| drop(self.constants[input.index()].take()));
        }
    }

    /// The contents of a value that no node has written.
    pub fn constant(&self, graph: &Graph, id: ValueId) -> Result<&Tensor> {
        self.constants[id.index()]
            .get_or_init(|| initial(&graph[id]))
            .as_ref()
            .map_err(Clone::clone)
    }
}

/// One damaged number in a padding or a shape can ask for gigabytes, and hours of work on them.
/// Declared shapes show that up, unless they are left open for more than the size of the batch.
fn ceiling(graph: &Graph) -> Option<usize> {
    let is_batched = graph.inputs.iter().any(|&input| !graph[input].has_static_shape());
    let bytes = |(_, value): (_, &Value)| {
        let is_open = value.shape_signature.iter().skip(is_batched.into()).any(|&axis| axis == -1);
        (!is_open).then(|| value.len().saturating_mul(size_of::<f32>() * limits::GROWTH))
    };
    graph.values().map(bytes).try_fold(limits::UNDECLARED_BYTES, |most, b| Some(most.max(b?)))
}

fn initial(value: &Value) -> Result<Tensor> {
    if value.is_constant() {
        return value.tensor().map(Tensor::into_shared);
    }
    if !value.is_variable && value.len() > 0 {
        return Err(unsupported!("the contents of `{}` are in another file", value.name));
    }
    let mut state = Pool::default().zeros(value.dtype, &value.shape)?;
    if let (TensorType::INT8, Some(affine)) = (value.dtype, value.affine()) {
        state.cast_mut::<i8>().fill(affine.zero_point as i8);
    }
    Ok(state)
}
