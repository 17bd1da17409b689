//! The weights of a recurrent node, checked against the sizes that its cell needs.

use super::Options;
use crate::model::ir::Value;
use crate::model::numeric::fixed_point::Multiplier;
use crate::model::numeric::{Affine, Codes};
use crate::model::schema::TensorType;
use crate::model::tensor::Tensor;
use crate::runtime::kernels::recurrent::integer::Dense;
use crate::runtime::kernels::recurrent::{CodeMatrix, InputRounding, Matrix};
use crate::runtime::ops::site::sound_affine;
use crate::runtime::ops::{Inputs, Site};
use crate::runtime::target::Rounding;
use crate::support::error::{Result, ensure, invalid};

/// What a kernel keeps of its node. Weights may be computed, so a cell is built only once the
/// kernel has its inputs.
pub struct Declared {
    inputs: Vec<Option<Value>>,
    intermediates: Vec<Value>,
    pub output: Value,
    pub options: Options,
    pub rounding: Rounding,
}

impl Declared {
    pub fn new(site: &Site) -> Result<Self> {
        let input = |position| site.optional_input(position).cloned();
        Ok(Self {
            inputs: (0..site.node.inputs.len()).map(input).collect(),
            intermediates: site
                .node
                .intermediates
                .iter()
                .map(|&id| site.graph[id].clone())
                .collect(),
            output: site.output(0)?.clone(),
            options: Options::of(site),
            rounding: site.rounding,
        })
    }

    pub fn input(&self, position: usize) -> Result<&Value> {
        let value = self.inputs.get(position).and_then(Option::as_ref);
        value.ok_or_else(|| invalid!("input {position} is missing"))
    }

    pub fn affine(&self, position: usize) -> Result<Affine> {
        sound_affine(self.input(position)?)
    }

    pub fn scale(&self, position: usize) -> Result<f32> {
        Ok(self.affine(position)?.scale)
    }

    pub fn intermediate(&self, index: usize) -> Result<Affine> {
        let value = self.intermediates.get(index);
        sound_affine(value.ok_or_else(|| invalid!("intermediate {index} is missing"))?)
    }
}

pub struct Weights<'a, 'b> {
    pub node: &'a Declared,
    pub inputs: &'a Inputs<'b>,
}

impl Weights<'_, '_> {
    /// Old converters gave an absent operand as an empty tensor.
    pub fn has(&self, position: usize) -> bool {
        self.inputs.optional(position).is_some_and(|tensor| !tensor.is_empty())
    }

    /// `read(position)`, if there is such an operand.
    pub fn optional<T>(
        &self,
        position: Option<usize>,
        read: impl FnOnce(usize) -> Result<T>,
    ) -> Result<Option<T>> {
        position.filter(|&position| self.has(position)).map(read).transpose()
    }

    /// The rows and columns of a matrix, neither of them zero.
    pub fn size(&self, position: usize) -> Result<[usize; 2]> {
        match self.inputs.get(position)?.shape() {
            &[rows @ (1..), columns @ (1..)] => Ok([rows, columns]),
            shape => Err(invalid!("input {position} has the shape {shape:?}, not a matrix's")),
        }
    }

    fn shaped(&self, position: usize, shape: &[usize]) -> Result<&Tensor> {
        let tensor = self.inputs.get(position)?;
        ensure!(tensor.shape() == shape, "input {position} is {tensor:?}, not of shape {shape:?}");
        Ok(tensor)
    }

    pub fn reals(&self, position: usize, shape: &[usize]) -> Result<Vec<f32>> {
        let tensor = self.shaped(position, shape)?;
        // Old converters labelled the int8 weights of hybrid operators as uint8.
        if !matches!(tensor.dtype(), TensorType::INT8 | TensorType::UINT8) {
            return Ok(tensor.values()?.to_vec());
        }
        let scale = self.node.scale(position)?;
        Ok(tensor.cast::<i8>().iter().map(|&code| scale * f32::from(code)).collect())
    }

    /// A bias that may be absent.
    pub fn real_bias(&self, position: usize, len: usize) -> Result<Vec<f32>> {
        if self.has(position) { self.reals(position, &[len]) } else { Ok(vec![0.0; len]) }
    }

    pub fn matrix(&self, position: usize, size: [usize; 2]) -> Result<Matrix> {
        let rounding = match (self.inputs.get(position)?.dtype(), self.node.options.asymmetric) {
            (TensorType::FLOAT32, _) => InputRounding::None,
            (_, false) => InputRounding::Symmetric,
            (_, true) => InputRounding::Asymmetric,
        };
        Ok(Matrix::new(&self.reals(position, &size)?, size[1], rounding))
    }

    /// The codes of int8 or int16 weights.
    pub fn codes(&self, position: usize, shape: &[usize]) -> Result<Vec<i16>> {
        centred(self.shaped(position, shape)?, 0)
    }

    /// The codes of a bias, or zeros if there is none.
    pub fn bias_codes(&self, position: Option<usize>, len: usize) -> Result<Vec<i64>> {
        let codes = self.optional(position, |position| self.shaped(position, &[len])?.to_i64())?;
        Ok(codes.unwrap_or_else(|| vec![0; len]))
    }

    /// int8 weights and their bias, between data of the two scales.
    pub fn dense(
        &self,
        (position, size): (usize, [usize; 2]),
        bias: Option<usize>,
        [from, to]: [f32; 2],
    ) -> Result<Dense> {
        let codes = self.shaped(position, &size)?.values()?.to_vec();
        Ok(Dense {
            weights: CodeMatrix { codes, columns: size[1] },
            bias: self.bias_codes(bias, size[0])?,
            multiplier: Multiplier::new((from * self.node.scale(position)? / to).into()),
            wide: self.node.output.dtype == TensorType::INT16,
        })
    }
}

/// int8 or int16 codes less their zero point.
pub fn centred(tensor: &Tensor, zero_point: i32) -> Result<Vec<i16>> {
    let centre = |code: i16| code.wrapping_sub(zero_point as i16);
    Ok(match tensor.dtype() {
        TensorType::INT8 => tensor.cast::<i8>().iter().map(|&code| centre(code.into())).collect(),
        _ => tensor.values::<i16>()?.iter().map(|&code| centre(code)).collect(),
    })
}

/// The codes of `value`'s type less its zero point.
pub fn centred_codes(value: &Value) -> Result<Codes> {
    let zero_point = sound_affine(value)?.zero_point;
    let Codes { min, max } =
        if value.dtype == TensorType::INT8 { Codes::INT8 } else { Codes::INT16 };
    Ok(Codes { min: min.saturating_sub(zero_point), max: max.saturating_sub(zero_point) })
}
