//! The real numbers that a tensor stands for.

use super::{Details, Graph, ValueId};
use crate::model::schema::TensorType;
use crate::model::tensor::{Pool, Tensor};
use crate::support::error::{Result, ensure, unsupported};

impl Graph {
    /// The contents of the constant `id`, as float32.
    pub fn real_constant(&self, id: ValueId) -> Result<Tensor> {
        self.real(id, self[id].tensor()?)
    }

    /// `tensor`, which holds the contents of `id`, as float32 with any quantization undone.
    pub fn real(&self, id: ValueId, tensor: Tensor) -> Result<Tensor> {
        if tensor.dtype() == TensorType::FLOAT32 {
            return Ok(tensor);
        }
        let value = &self[id];
        let mut real = Pool::default().tensor(TensorType::FLOAT32, tensor.shape())?;
        real.cast_mut().copy_from_slice(&tensor.to_f32()?);
        let Some(quantization) = value.coding() else {
            return Ok(real);
        };
        let (run, scales, zero_points): (usize, Vec<f32>, Vec<f32>) = match quantization.details {
            Details::None => {
                let shape = tensor.shape();
                let count = quantization.scales.len();
                ensure!(
                    count == 1 || shape.get(quantization.axis) == Some(&count),
                    "`{}` has the wrong number of scales",
                    value.name
                );
                let run =
                    shape.iter().skip(if count == 1 { 0 } else { quantization.axis + 1 }).product();
                (
                    run,
                    quantization.scales.clone(),
                    quantization.zero_points.iter().map(|&z| z as f32).collect(),
                )
            }
            Details::Blockwise { scales, zero_points, block_size, .. } => {
                let stored =
                    |id: ValueId| Ok(self[id].tensor()?.to_f32()?.into_owned()) as Result<Vec<f32>>;
                (block_size, stored(scales)?, zero_points.map_or(Ok(vec![0.0]), stored)?)
            }
            _ => {
                return Err(unsupported!(
                    "`{}` has a kind of quantization that no CPU kernel reads",
                    value.name
                ));
            }
        };
        let parameters = scales.iter().cycle().zip(zero_points.iter().cycle());
        for (run, (scale, zero_point)) in
            real.cast_mut::<f32>().chunks_mut(run.max(1)).zip(parameters)
        {
            run.iter_mut().for_each(|x| *x = scale * (*x - zero_point));
        }
        Ok(real)
    }
}
