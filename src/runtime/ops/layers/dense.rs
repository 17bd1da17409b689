//! FULLY_CONNECTED and BATCH_MATMUL.

use ndarray::{ArrayViewD, ArrayViewMutD, Dimension, IxDyn};

use super::numerics::{Matrix, Numerics};
use super::product::{Problem, Product, Shapes, axes};
use super::{DENSE, MATMUL};
use crate::model::schema::{
    ActivationFunctionType as Activation, BatchMatMulOptions, FullyConnectedOptions,
    FullyConnectedOptionsWeightsFormat,
};
use crate::model::tensor::{Pool, Shape, Tensor, element_count};
use crate::runtime::kernels::filter::Geometry;
use crate::runtime::ops::{Kernel, Site, single};
use crate::support::error::{Result, ensure, invalid, unsupported};

pub fn fully_connected(site: &Site) -> Result<Kernel> {
    let options: FullyConnectedOptions = site.options();
    if options.weights_format != FullyConnectedOptionsWeightsFormat::DEFAULT {
        return Err(unsupported!("there is no kernel for shuffled weights"));
    }
    // Only LiteRT's hybrid kernel applies these. Its others refuse them.
    let afterwards: Option<fn(f32) -> f32> = match options.fused_activation_function {
        Activation::TANH => Some(f32::tanh),
        Activation::SIGN_BIT => Some(|x| f32::from(x.is_sign_negative())),
        _ => None,
    };
    if afterwards.is_some() && !site.input(0)?.is_float() {
        return Err(unsupported!("the integer form cannot apply {}", site.node.activation()));
    }
    let product = Product::new(site, DENSE, move |&Shapes { input, weights, .. }| {
        let [outputs, inputs] = axes("matrix", weights)?;
        let len = element_count(input);
        ensure!(
            len.is_multiple_of(inputs) && (!options.keep_num_dims || input.last() == Some(&inputs)),
            "weights of shape {weights:?} do not fit an input of shape {input:?}"
        );
        let rows = [len / inputs];
        let leading = if options.keep_num_dims { &input[..input.len() - 1] } else { &rows };
        let output = leading.iter().copied().chain([outputs]).collect();
        Ok(Problem { geometry: Geometry::dense(rows[0], inputs, outputs), by_output: true, output })
    })?;
    single(move |inputs, pool| {
        let mut output = product.run(inputs, pool)?;
        if let Some(function) = afterwards {
            output.cast_mut().iter_mut().for_each(|x| *x = function(*x));
        }
        Ok(output)
    })
}

/// The shapes in a product of two stacks of matrices, the left one not adjoint.
struct Stacks {
    /// The leading axes of both operands, at the output's rank.
    leading: [Shape; 2],
    /// Of one product.
    geometry: Geometry,
    output: Shape,
}

impl Stacks {
    fn new(left: &[usize], right: &[usize], adjoint: bool) -> Result<Self> {
        let misfit = || invalid!("matrices of shapes {left:?} and {right:?} cannot be multiplied");
        let (a, &[rows, depth]) = left.split_last_chunk().ok_or_else(misfit)?;
        let (b, &[down, across]) = right.split_last_chunk().ok_or_else(misfit)?;
        let (inner, outputs) = if adjoint { (across, down) } else { (down, across) };
        let rank = a.len().max(b.len());
        let leading = [a, b].map(|axes| -> Shape {
            std::iter::repeat_n(1, rank - axes.len()).chain(axes.iter().copied()).collect()
        });
        let pairs = || leading[0].iter().zip(&leading[1]);
        if inner != depth || pairs().any(|(&a, &b)| a != b && a != 1 && b != 1) {
            return Err(misfit());
        }
        let output =
            pairs().map(|(&a, &b)| if a == 1 { b } else { a }).chain([rows, outputs]).collect();
        Ok(Self { leading, geometry: Geometry::dense(rows, depth, outputs), output })
    }
}

pub fn batch_matmul(site: &Site) -> Result<Kernel> {
    let BatchMatMulOptions { adj_x, adj_y, .. } = site.options();
    let right = site.input(1)?;
    // One constant matrix makes a dense layer, with weights that are packed once.
    let is_dense = right.is_constant() && right.shape.iter().rev().skip(2).all(|&axis| axis == 1);
    let pose = move |&Shapes { input, weights, .. }: &Shapes| {
        let Stacks { geometry, output, .. } = Stacks::new(input, weights, adj_y)?;
        let rows = element_count(input) / geometry.inputs;
        let geometry = Geometry::dense(rows, geometry.inputs, geometry.outputs);
        Ok(Problem { geometry, by_output: adj_y, output })
    };
    let dense = is_dense.then(|| Product::new(site, MATMUL, pose)).transpose()?;
    let numerics = Numerics::of(site, &MATMUL)?;
    single(move |inputs, pool| {
        let turned = adj_x.then(|| adjoint(inputs.get(0)?, pool)).transpose()?;
        let left = turned.as_ref().map_or(inputs.get(0), Ok)?;
        let right = inputs.get(1)?;
        let output = match &dense {
            Some(product) => product.run_on(left, right, inputs, pool),
            None => multiply_stacks(&numerics, left, right, adj_y, pool),
        };
        if let Some(turned) = turned {
            pool.recycle(turned);
        }
        output
    })
}

fn multiply_stacks(
    numerics: &Numerics,
    left: &Tensor,
    right: &Tensor,
    by_output: bool,
    pool: &mut Pool,
) -> Result<Tensor> {
    let Stacks { leading, geometry, output } = Stacks::new(left.shape(), right.shape(), by_output)?;
    let mut product = pool.tensor(numerics.output, &output)?;
    if product.is_empty() {
        return Ok(product);
    }
    let depth = geometry.inputs;
    let outputs = geometry.outputs;
    ensure!(depth > 0, "matrices of shape {:?} have nothing to sum", left.shape());
    let left_bytes = numerics.input.bytes_for(&[geometry.input_len()])?;
    let out_bytes = numerics.output.bytes_for(&[geometry.output_len()])?;
    let positions = ndarray::indices(&output[..output.len() - 2]).into_iter();
    let mut latest = None;
    for (position, out) in positions.zip(product.bytes_mut().chunks_mut(out_bytes)) {
        let [a, b] = [&leading[0], &leading[1]].map(|axes| {
            axes.iter().zip(position.slice()).fold(0, |index, (len, at)| index * len + at % len)
        });
        let prepared = match latest.take() {
            Some((index, prepared)) if index == b => prepared,
            _ => {
                let first = b * depth * outputs;
                let matrix = Matrix { tensor: right, first, depth, outputs, by_output };
                numerics.prepare(&geometry, matrix, None)?
            }
        };
        prepared.run(&geometry, &left.bytes()[a * left_bytes..][..left_bytes], out, pool)?;
        latest = Some((b, prepared));
    }
    Ok(product)
}

/// `tensor` with its last two axes swapped.
fn adjoint(tensor: &Tensor, pool: &mut Pool) -> Result<Tensor> {
    fn swap<T: bytemuck::Pod>(from: &Tensor, to: &mut Tensor) -> Result<(), ndarray::ShapeError> {
        let mut view = ArrayViewD::<T>::from_shape(from.shape(), from.cast())?;
        view.swap_axes(view.ndim() - 2, view.ndim() - 1);
        ArrayViewMutD::from_shape(IxDyn(view.shape()), to.cast_mut())?.assign(&view);
        Ok(())
    }
    let mut shape = Shape::from_slice(tensor.shape());
    let rank = tensor.shape().len();
    ensure!(rank >= 2, "its input has the shape {shape:?}, not 2 or more axes");
    shape.swap(rank - 2, rank - 1);
    let mut turned = pool.tensor(tensor.dtype(), &shape)?;
    match tensor.dtype().bits() {
        Some(32) => swap::<u32>(tensor, &mut turned),
        Some(16) => swap::<u16>(tensor, &mut turned),
        _ => swap::<u8>(tensor, &mut turned),
    }
    .map_err(|error| invalid!("{error}"))?;
    Ok(turned)
}
