//! The kernel of any layer that applies one matrix of weights.

use std::sync::OnceLock;

use super::numerics::{Matrix, Numerics, Prepared};
use crate::model::ir::Value;
use crate::model::tensor::{Pool, Shape, Tensor, element_count};
use crate::runtime::kernels::filter::Geometry;
use crate::runtime::ops::{Inputs, Layer, Site};
use crate::support::error::{Result, ensure, invalid};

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
    /// The geometry that the file's shapes give. Weights are packed for it wherever it serves, so
    /// that results do not depend on which sample comes first.
    declared: Option<Geometry>,
    kept: OnceLock<Result<Kept>>,
}

/// Weights that are packed once.
struct Kept {
    prepared: Prepared,
    /// Where the weights and bias are not constants, the read-only tensors that they came in. A
    /// DEQUANTIZE of a constant gives the same one on each call.
    sources: Option<Vec<Tensor>>,
}

impl Product {
    pub fn new(
        site: &Site,
        layer: Layer,
        pose: impl Fn(&Shapes) -> Result<Problem> + Send + Sync + 'static,
    ) -> Result<Self> {
        let numerics = Numerics::of(site, &layer)?;
        let pose = Box::new(pose);
        let mut product = Self { layer, numerics, pose, declared: None, kept: OnceLock::new() };
        let input = site.input(layer.input)?;
        let weights = site.input(layer.weights)?;
        let wanted = if layer.input == 0 { None } else { site.constant(0)? };
        // Shapes that fail here may only be placeholders for those that arrive.
        let Ok(problem) = product.pose(&input.shape, &weights.shape, wanted.as_ref()) else {
            return Ok(product);
        };
        product.declared = Some(problem.geometry);
        let bias = super::numerics::bias(site, &layer);
        if weights.is_constant() && bias.is_none_or(Value::is_constant) {
            let bias = bias.map(Value::tensor).transpose()?;
            let prepared = product.prepare(&problem, &weights.tensor()?, bias.as_ref())?;
            product.kept = Ok(Kept { prepared, sources: None }).into();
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
        let wanted = if self.layer.input == 0 { None } else { inputs.optional(0) };
        let problem = self.pose(input.shape(), weights.shape(), wanted)?;
        let mut output = pool.tensor(self.numerics.output, &problem.output)?;
        if output.is_empty() {
            return Ok(output);
        }
        let bias = self.layer.bias.and_then(|position| inputs.optional(position));
        let fresh;
        let prepared = match self.kept(&problem, weights, bias)? {
            Some(prepared) => prepared,
            None => {
                fresh = self.prepare(&problem, weights, bias)?;
                &fresh
            }
        };
        prepared.run(&problem.geometry, input.bytes(), output.bytes_mut(), pool)?;
        Ok(output)
    }

    fn pose(&self, input: &[usize], weights: &[usize], wanted: Option<&Tensor>) -> Result<Problem> {
        ensure!(!weights.contains(&0), "its weights have the empty shape {weights:?}");
        ensure!(element_count(input).max(element_count(weights)) < usize::MAX, "it is too large");
        (self.pose)(&Shapes { input, weights, wanted })
    }

    fn declared_for(&self, problem: &Problem) -> Option<Geometry> {
        self.declared.filter(|declared| declared.shares_filters_with(&problem.geometry))
    }

    fn kept(
        &self,
        problem: &Problem,
        weights: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Option<&Prepared>> {
        let operands = || std::iter::once(weights).chain(bias);
        let may_last = self.kept.get().is_some() || operands().all(Tensor::is_shared);
        if !may_last || self.declared_for(problem).is_none() {
            return Ok(None);
        }
        let keep = || {
            let prepared = self.prepare(problem, weights, bias)?;
            Ok(Kept { prepared, sources: Some(operands().cloned().collect()) })
        };
        let Kept { prepared, sources } =
            self.kept.get_or_init(keep).as_ref().map_err(Clone::clone)?;
        let is_same = |(a, b): (&Tensor, &Tensor)| {
            std::ptr::eq(a.bytes(), b.bytes()) && a.shape() == b.shape()
        };
        Ok(sources.iter().flatten().zip(operands()).all(is_same).then_some(prepared))
    }

    fn prepare(
        &self,
        problem: &Problem,
        tensor: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Prepared> {
        let geometry = self.declared_for(problem).unwrap_or(problem.geometry);
        let outputs = geometry.outputs;
        let by_output = problem.by_output;
        let matrix = Matrix { tensor, first: 0, depth: tensor.len() / outputs, outputs, by_output };
        self.numerics.prepare(&geometry, matrix, bias)
    }
}

/// The axes of an operand that must have exactly `N`.
pub fn axes<const N: usize>(what: &str, shape: &[usize]) -> Result<[usize; N]> {
    shape.try_into().map_err(|_| invalid!("its {what} has the shape {shape:?}, not {N} axes"))
}
