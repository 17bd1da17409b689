//! The invariants that later stages index by. They are checked at import and at export.

use super::{Details, Graph, GraphId, Model, Value};
use crate::support::error::{Context, Result, ensure};
use crate::support::limits;

impl Model {
    pub fn verify(&self) -> Result<()> {
        ensure!(!self.graphs.is_empty(), "the model has no subgraph");
        for (id, graph) in self.graphs() {
            graph.verify(self.graphs.len()).at(|| format!("subgraph {}", id.index()))?;
        }
        let mut heights = vec![None; self.graphs.len()];
        self.graphs().try_for_each(|(id, _)| self.call_height(id, 0, &mut heights).map(drop))
    }

    /// The longest chain of calls below `graph`. A cycle shows as a chain past the limit.
    fn call_height(
        &self,
        graph: GraphId,
        depth: usize,
        heights: &mut [Option<usize>],
    ) -> Result<usize> {
        ensure!(
            depth + heights[graph.index()].unwrap_or(0) <= limits::NESTING,
            "subgraphs call each other in a cycle, or more than {} deep",
            limits::NESTING
        );
        if let Some(height) = heights[graph.index()] {
            return Ok(height);
        }
        let mut height = 0;
        for callee in self[graph].nodes().flat_map(|(_, node)| node.callees()) {
            height = height.max(1 + self.call_height(callee, depth + 1, heights)?);
        }
        heights[graph.index()] = Some(height);
        Ok(height)
    }
}

impl Graph {
    fn verify(&self, graph_count: usize) -> Result<()> {
        for ((_, value), _) in self.values().zip(self.live_values()).filter(|(_, live)| *live) {
            self.verify_value(value).at(|| format!("tensor `{}`", value.name))?;
        }
        let mut defined: Vec<bool> =
            self.values().map(|(_, value)| needs_no_producer(value)).collect();
        self.inputs.iter().for_each(|input| defined[input.index()] = true);
        let mut is_read = vec![false; defined.len()];
        for (_, node) in self.nodes() {
            let mut check = || {
                for input in node.operands() {
                    is_read[input.index()] = true;
                    ensure!(
                        defined[input.index()],
                        "it reads `{}` before anything writes it",
                        self[input].name
                    );
                }
                for &output in &node.outputs {
                    let value = &self[output];
                    let is_blank = value.is_variable || (value.len() == 0 && !value.is_constant());
                    // Writing what was already read could close a cycle.
                    let rewritable = is_blank && !is_read[output.index()];
                    let fresh = !std::mem::replace(&mut defined[output.index()], true);
                    ensure!(
                        fresh || rewritable,
                        "it writes `{}`, which already has a value",
                        value.name
                    );
                }
                let exists = |callee: &GraphId| callee.index() < graph_count;
                ensure!(
                    node.callees().iter().all(exists),
                    "it calls a subgraph that does not exist"
                );
                Ok(())
            };
            check().at(|| self.describe(node))?;
        }
        for &output in &self.outputs {
            ensure!(defined[output.index()], "nothing writes the output `{}`", self[output].name);
        }
        Ok(())
    }

    fn verify_value(&self, value: &Value) -> Result<()> {
        let shape = &value.shape;
        ensure!(
            shape.len() <= limits::RANK,
            "it has {} axes; the limit is {}",
            shape.len(),
            limits::RANK
        );
        ensure!(
            value.len() <= limits::CONSTANT_ELEMENTS,
            "its shape {shape:?} is past the limit of {} elements",
            limits::CONSTANT_ELEMENTS
        );
        if let (Some(data), None, Ok(needed)) =
            (&value.data, value.sparsity(), value.dtype.bytes_for(shape))
        {
            ensure!(
                needed <= data.len(),
                "{} {shape:?} needs {needed} bytes, but {} are stored",
                value.dtype,
                data.len()
            );
        }
        let Some(quantization) = &value.quantization else { return Ok(()) };
        let scales = quantization.scales.len();
        let axis = quantization.axis;
        let zero_points = quantization.zero_points.len();
        ensure!(
            scales == 0 || scales == zero_points,
            "it has {scales} scales and {zero_points} zero points"
        );
        ensure!(
            scales <= 1 || shape.get(axis) == Some(&scales),
            "it has {scales} scales for axis {axis} of the shape {shape:?}"
        );
        if let Details::Blockwise { scales, block_size, .. } = quantization.details {
            let fits = block_size > 0 && shape.last().is_some_and(|width| width % block_size == 0);
            ensure!(
                fits && self[scales].is_constant()
                    && self[scales].len() == value.len() / block_size,
                "its scales do not match blocks of {block_size} in the shape {shape:?}"
            );
        }
        Ok(())
    }
}

/// An empty constant has no bytes to store, so it looks like an activation.
fn needs_no_producer(value: &Value) -> bool {
    let external = value.rarities.as_ref().is_some_and(|rare| rare.external_buffer != 0);
    value.is_constant() || value.is_variable || value.len() == 0 || external
}
