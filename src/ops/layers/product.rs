//! The kernel of any layer that applies one matrix of weights.

use super::numerics::{Matrix, Numerics, Prepared};
use crate::error::{Result, ensure, invalid};
use crate::kernels::filter::Geometry;
use crate::ops::{Inputs, Layer, Site};
use crate::tensor::{Pool, Shape, Tensor};

/// What a layer's options make of the shapes of its operands.
pub struct Problem {
    pub geometry: Geometry,
    /// Whether the weights of one output are adjacent.
    pub by_output: bool,
    pub output: Shape,
}

/// The shapes of a layer's operands. The weights are not empty.
pub struct Shapes<'a> {
    pub input: &'a [usize],
    pub weights: &'a [usize],
    /// For a transposed convolution, the tensor that gives the shape of its output.
    pub wanted: Option<&'a Tensor>,
}

type Pose = Box<dyn Fn(&Shapes) -> Result<Problem> + Send + Sync>;

pub struct Product {
    layer: Layer,
    numerics: Numerics,
    pose: Pose,
    /// Constant weights, and the geometry that the file's shapes give.
    constant: Option<(Geometry, Prepared)>,
}

impl Product {
    pub fn new(
        site: &Site,
        layer: Layer,
        pose: impl Fn(&Shapes) -> Result<Problem> + Send + Sync + 'static,
    ) -> Result<Self> {
        let numerics = Numerics::of(site, &layer)?;
        let mut product = Self { layer, numerics, pose: Box::new(pose), constant: None };
        let bias = super::numerics::bias(site, &layer);
        if let Some(weights) = site.constant(layer.weights)?
            && bias.is_none_or(|bias| bias.is_constant())
        {
            // Shapes that fail here may only be placeholders for those that arrive.
            let wanted = if layer.input == 0 { None } else { site.constant(0)? };
            if let Ok(problem) =
                product.pose(&site.input(layer.input)?.shape, &weights, wanted.as_ref())
            {
                let bias = bias.map(|bias| bias.tensor()).transpose()?;
                let prepared = product.prepare(&problem, &weights, bias.as_ref())?;
                product.constant = Some((problem.geometry, prepared));
            }
        }
        Ok(product)
    }

    pub fn run(&self, inputs: &Inputs, pool: &mut Pool) -> Result<Tensor> {
        self.run_on(inputs.get(self.layer.input)?, inputs.get(self.layer.weights)?, inputs, pool)
    }

    /// [`Self::run`], with operands that stand in for those of `inputs`.
    pub fn run_on(
        &self,
        input: &Tensor,
        weights: &Tensor,
        inputs: &Inputs,
        pool: &mut Pool,
    ) -> Result<Tensor> {
        let wanted = inputs.optional(0).filter(|_| self.layer.input != 0);
        let problem = self.pose(input.shape(), weights, wanted)?;
        let mut output = pool.tensor(self.numerics.output, &problem.output)?;
        if output.is_empty() {
            return Ok(output);
        }
        let fresh;
        let prepared = match &self.constant {
            Some((geometry, prepared)) if geometry.shares_filters_with(&problem.geometry) => {
                prepared
            }
            _ => {
                let bias = self.layer.bias.and_then(|position| inputs.optional(position));
                fresh = self.prepare(&problem, weights, bias)?;
                &fresh
            }
        };
        prepared.run(&problem.geometry, input.bytes(), output.bytes_mut(), pool)?;
        Ok(output)
    }

    fn pose(&self, input: &[usize], weights: &Tensor, wanted: Option<&Tensor>) -> Result<Problem> {
        ensure!(!weights.is_empty(), "its weights have the empty shape {:?}", weights.shape());
        ensure!(crate::tensor::element_count(input) < usize::MAX, "its input is too large");
        (self.pose)(&Shapes { input, weights: weights.shape(), wanted })
    }

    fn prepare(
        &self,
        problem: &Problem,
        tensor: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Prepared> {
        let Problem { geometry: geometry @ Geometry { outputs, .. }, by_output, .. } = *problem;
        let matrix = Matrix { tensor, first: 0, depth: tensor.len() / outputs, outputs, by_output };
        self.numerics.prepare(&geometry, matrix, bias)
    }
}

/// The axes of an operand that must have exactly `N`.
pub fn axes<const N: usize>(what: &str, shape: &[usize]) -> Result<[usize; N]> {
    shape.try_into().map_err(|_| invalid!("its {what} has the shape {shape:?}, not {N} axes"))
}
