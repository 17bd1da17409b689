//! EMBEDDING_LOOKUP. Only the rows that are asked for are read, or dequantized.

use crate::model::ir::{Details, Value};
use crate::model::schema::TensorType;
use crate::model::tensor::{Shape, Tensor, element_count};
use crate::runtime::ops::{Kernel, Site, single};
use crate::support::error::{Result, ensure, invalid, unsupported};

pub fn prepare(site: &Site) -> Result<Kernel> {
    let table = site.input(1)?;
    let dtype = site.output(0)?.dtype;
    let scales = (table.dtype != dtype).then(|| Scales::of(site, table)).transpose()?;
    let is_copy = scales.is_none() && dtype.bits().is_some_and(|bits| bits >= 8);
    if !is_copy && dtype != TensorType::FLOAT32 {
        return Err(unsupported!("there is no kernel from {} to {dtype}", table.dtype));
    }
    single(move |inputs, pool| {
        let ids = inputs.get(0)?;
        let table = inputs.get(1)?;
        let (&rows, row) =
            table.shape().split_first().ok_or_else(|| invalid!("its table is a scalar"))?;
        let shape: Shape = ids.shape().iter().chain(row).copied().collect();
        let mut output = pool.tensor(dtype, &shape)?;
        let len = element_count(row);
        let bytes = dtype.bytes_for(row)?;
        for (&id, out) in ids.to_i64()?.iter().zip(output.bytes_mut().chunks_mut(bytes.max(1))) {
            let row = usize::try_from(id).ok().filter(|&row| row < rows);
            let row = row.ok_or_else(|| invalid!("id {id} is outside a table of {rows} rows"))?;
            match &scales {
                None => out.copy_from_slice(&table.bytes()[row * bytes..][..bytes]),
                Some(scales) => {
                    scales.dequantize(table, row * len, bytemuck::cast_slice_mut(out))?
                }
            }
        }
        Ok(output)
    })
}

/// The parameters of a table. Each pair serves `run` elements in a row, and then they repeat.
struct Scales {
    scales: Vec<f32>,
    zero_points: Vec<f32>,
    run: usize,
}

impl Scales {
    fn of(site: &Site, table: &Value) -> Result<Self> {
        let Some(quantization) = table.coding() else {
            return Ok(Self { scales: vec![1.0], zero_points: vec![0.0], run: usize::MAX });
        };
        let stored = |id| site.graph.real_constant(id).map(|tensor| tensor.cast().to_vec());
        let scales = match quantization.details {
            Details::None => Self {
                scales: quantization.scales.clone(),
                zero_points: quantization.zero_points.iter().map(|&zero| zero as f32).collect(),
                run: match quantization.scales.len() {
                    1 => usize::MAX,
                    _ => {
                        element_count(table.shape.get(quantization.axis + 1..).unwrap_or_default())
                    }
                },
            },
            Details::Blockwise { scales, zero_points, block_size, .. } => Self {
                scales: stored(scales)?,
                zero_points: zero_points.map_or(Ok(vec![0.0]), stored)?,
                run: block_size,
            },
            _ => return Err(unsupported!("no CPU kernel reads its table's kind of quantization")),
        };
        ensure!(
            !scales.scales.is_empty() && !scales.zero_points.is_empty() && scales.run > 0,
            "its table lacks scales"
        );
        Ok(scales)
    }

    /// Fills `out` from element `first` of the table.
    fn dequantize(&self, table: &Tensor, first: usize, out: &mut [f32]) -> Result<()> {
        // Rows of narrow codes need not begin on a byte.
        let per_byte = (8 / table.dtype().bits().unwrap_or(8)).max(1);
        let skip = first % per_byte;
        let mut piece =
            crate::model::tensor::Pool::default().tensor(table.dtype(), &[skip + out.len()])?;
        let start = table.dtype().bytes_for(&[first - skip])?;
        let len = piece.bytes().len();
        piece.bytes_mut().copy_from_slice(&table.bytes()[start..][..len]);
        out.copy_from_slice(&piece.to_f32()?[skip..]);

        let mut at = 0;
        while at < out.len() {
            let index = (first + at) / self.run;
            let used = (first + at) % self.run;
            let scale = self.scales[index % self.scales.len()];
            let zero = self.zero_points[index % self.zero_points.len()];
            let end = at + (self.run - used).min(out.len() - at);
            out[at..end].iter_mut().for_each(|x| *x = scale * (*x - zero));
            at = end;
        }
        Ok(())
    }
}
