//! A node in its surroundings, as descriptors see it.

use crate::model::ir::{Graph, Node, Value};
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::schema::{ActivationFunctionType as Activation, OptionsTable};
use crate::model::tensor::Tensor;
use crate::runtime::target::Rounding;
use crate::support::error::{Result, ensure, invalid, unsupported};

#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub graph: &'a Graph,
    pub node: &'a Node,
    pub rounding: Rounding,
}

impl<'a> Site<'a> {
    pub fn new(graph: &'a Graph, node: &'a Node) -> Self {
        Self { graph, node, rounding: Rounding::Reference }
    }

    pub fn optional_input(&self, position: usize) -> Option<&'a Value> {
        self.node.input(position).map(|id| &self.graph[id])
    }

    pub fn input(&self, position: usize) -> Result<&'a Value> {
        self.optional_input(position).ok_or_else(|| invalid!("input {position} is missing"))
    }

    pub fn output(&self, position: usize) -> Result<&'a Value> {
        let id = self
            .node
            .outputs
            .get(position)
            .ok_or_else(|| invalid!("output {position} is missing"))?;
        Ok(&self.graph[*id])
    }

    /// The contents of an input, if it is there and is a constant.
    pub fn constant(&self, position: usize) -> Result<Option<Tensor>> {
        self.optional_input(position)
            .filter(|value| value.is_constant())
            .map(Value::tensor)
            .transpose()
    }

    pub fn options<T: OptionsTable>(&self) -> T {
        self.node.options()
    }

    pub fn input_affine(&self, position: usize) -> Result<Affine> {
        sound_affine(self.input(position)?)
    }

    pub fn output_affine(&self, position: usize) -> Result<Affine> {
        sound_affine(self.output(position)?)
    }
}

pub(super) fn sound_affine(value: &Value) -> Result<Affine> {
    let affine = value
        .affine()
        .ok_or_else(|| invalid!("`{}` needs one scale and zero point", value.name))?;
    let Affine { scale, zero_point } = affine;
    let fits = value.dtype.codes().is_none_or(|codes| codes.clamp(zero_point) == zero_point);
    ensure!(
        scale.is_finite() && scale > 0.0 && fits,
        "`{}` is {} with scale {scale} and zero point {zero_point}",
        value.name,
        value.dtype
    );
    Ok(affine)
}

/// The interval that a fused activation clamps to.
pub fn activation_bounds(activation: Activation) -> Result<Range> {
    Ok(match activation {
        Activation::NONE => Range::ALL,
        Activation::RELU => Range { min: 0.0, max: f32::INFINITY },
        Activation::RELU6 => Range { min: 0.0, max: 6.0 },
        Activation::RELU_N1_TO_1 => Range { min: -1.0, max: 1.0 },
        other => return Err(unsupported!("the fused activation {other} is not a clamp")),
    })
}

/// The codes that a fused activation leaves of `codes`.
pub fn activation_codes(activation: Activation, output: Affine, codes: Codes) -> Result<Codes> {
    let Range { min, max } = activation_bounds(activation)?;
    Ok(Codes { min: output.quantize(min, codes), max: output.quantize(max, codes) })
}
