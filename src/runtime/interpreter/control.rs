//! The operators that call subgraphs or keep state in resource variables.

use std::collections::{HashMap, HashSet};

use smallvec::smallvec;

use super::{Observer, Program, Worker};
use crate::model::ir::{Graph, GraphId, Node};
use crate::model::schema::{BuiltinOperator as Op, TensorType, VarHandleOptions};
use crate::model::tensor::{Pool, Tensor};
use crate::runtime::ops::{Inputs, Outputs, stablehlo_scatter};
use crate::support::error::{Result, ensure, invalid};

#[derive(Default)]
pub struct Resources {
    handles: HashMap<(Option<String>, Option<String>), u32>,
    contents: HashMap<u32, Tensor>,
    initialized: HashSet<GraphId>,
}

pub fn handles(node: &Node) -> bool {
    matches!(
        node.code,
        Op::IF
            | Op::WHILE
            | Op::CALL_ONCE
            | Op::VAR_HANDLE
            | Op::READ_VARIABLE
            | Op::ASSIGN_VARIABLE
            | Op::STABLEHLO_COMPOSITE
            | Op::STABLEHLO_CASE
            | Op::STABLEHLO_SCATTER
            | Op::STABLEHLO_REDUCE_WINDOW
    )
}

pub fn reads_state(node: &Node) -> bool {
    node.code == Op::READ_VARIABLE
}

impl Program {
    pub(super) fn run_control(
        &self,
        worker: &mut Worker,
        graph: &Graph,
        node: &Node,
        inputs: &mut Inputs,
        observer: &mut dyn Observer,
    ) -> Result<Outputs> {
        let callees = node.callees();
        let results = match (node.code, &callees[..]) {
            (Op::IF, &[then, otherwise]) => {
                let branch = if scalar(inputs.get(0)?)? != 0 { then } else { otherwise };
                let arguments = take_from(1, inputs, &mut worker.pool)?;
                self.call(worker, branch, arguments, observer)?
            }
            (Op::STABLEHLO_CASE, &[.., last]) => {
                let branch = callees.get(scalar(inputs.get(0)?)? as usize).copied().unwrap_or(last);
                let arguments = take_from(1, inputs, &mut worker.pool)?;
                self.call(worker, branch, arguments, observer)?
            }
            (Op::WHILE, &[condition, body]) => {
                let mut state = take_from(0, inputs, &mut worker.pool)?;
                loop {
                    let copies = state
                        .iter()
                        .map(|tensor| worker.pool.copy(tensor))
                        .collect::<Result<_>>()?;
                    let verdict = self.call(worker, condition, copies, observer)?;
                    if scalar(
                        verdict.first().ok_or_else(|| invalid!("its condition has no output"))?,
                    )? == 0
                    {
                        break state;
                    }
                    state = self.call(worker, body, state, observer)?;
                }
            }
            (Op::STABLEHLO_COMPOSITE, &[decomposition]) => {
                let arguments = take_from(0, inputs, &mut worker.pool)?;
                self.call(worker, decomposition, arguments, observer)?
            }
            (Op::STABLEHLO_REDUCE_WINDOW, &[body]) => {
                self.reduce_window(worker, node, body, inputs)?
            }
            (Op::STABLEHLO_SCATTER, &[body]) => {
                vec![stablehlo_scatter(node, &self.model[body], inputs, &mut worker.pool)?]
            }
            (Op::CALL_ONCE, &[init]) => match worker.resources.initialized.insert(init) {
                true => self.call(worker, init, Vec::new(), observer)?,
                false => Vec::new(),
            },
            (Op::VAR_HANDLE | Op::READ_VARIABLE | Op::ASSIGN_VARIABLE, _) => {
                return worker.resources.run(graph, node, inputs, &mut worker.pool);
            }
            _ => return Err(invalid!("its options do not name its subgraphs")),
        };
        Ok(results.into())
    }
}

impl Resources {
    fn run(
        &mut self,
        graph: &Graph,
        node: &Node,
        inputs: &mut Inputs,
        pool: &mut Pool,
    ) -> Result<Outputs> {
        if node.code == Op::VAR_HANDLE {
            let VarHandleOptions { container, shared_name } = node.options();
            let next = self.handles.len() as u32;
            let dtype =
                node.outputs.first().map_or(TensorType::RESOURCE, |&output| graph[output].dtype);
            ensure!(dtype.bits() == Some(32), "a handle cannot be {dtype}");
            let mut handle = pool.tensor(dtype, &[])?;
            handle.cast_mut()[0] = *self.handles.entry((container, shared_name)).or_insert(next);
            return Ok(smallvec![handle]);
        }
        let handle = inputs
            .get(0)?
            .bytes()
            .try_into()
            .map_err(|_| invalid!("its first input is not a handle"))?;
        let handle = u32::from_ne_bytes(handle);
        if node.code == Op::ASSIGN_VARIABLE {
            if let Some(old) = self.contents.insert(handle, inputs.take(1, pool)?) {
                pool.recycle(old);
            }
            return Ok(smallvec![]);
        }
        let contents = self
            .contents
            .get(&handle)
            .ok_or_else(|| invalid!("it reads a variable that was never assigned"))?;
        Ok(smallvec![pool.copy(contents)?])
    }
}

fn take_from(first: usize, inputs: &mut Inputs, pool: &mut Pool) -> Result<Vec<Tensor>> {
    (first..inputs.len()).map(|position| inputs.take(position, pool)).collect()
}

fn scalar(tensor: &Tensor) -> Result<i64> {
    ensure!(tensor.len() == 1, "its condition has the shape {:?}", tensor.shape());
    Ok(tensor.to_i64()?[0])
}
