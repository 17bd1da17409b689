//! When each tensor of a graph dies, so that its buffer can be reused at once.

use std::collections::HashSet;
use std::sync::OnceLock;

use crate::error::{Result, unsupported};
use crate::ir::{Graph, NodeId, Value, ValueId};
use crate::ops::Kernel;
use crate::schema::TensorType;
use crate::tensor::{Pool, Tensor};

pub struct Schedule {
    pub steps: Vec<Step>,
    /// For each output of the graph, whether no later output is the same value.
    pub last_mention: Vec<bool>,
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
            let (mut moved, mut repeated) = (Vec::new(), HashSet::new());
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
        Self { steps, last_mention, constants: graph.values().map(|_| OnceLock::new()).collect() }
    }

    /// The contents of a value that no node has written.
    pub fn constant(&self, graph: &Graph, id: ValueId) -> Result<&Tensor> {
        self.constants[id.index()]
            .get_or_init(|| initial(&graph[id]))
            .as_ref()
            .map_err(Clone::clone)
    }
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
