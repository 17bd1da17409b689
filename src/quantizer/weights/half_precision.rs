//! Constants as fp16.

use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::model::ir::Value;
use crate::model::schema::TensorType;
use crate::model::tensor::Store;
use crate::runtime::kernels::lanes::peak;
use crate::support::error::Result;

/// Below this peak, too many elements would be subnormal.
const LEAST_PEAK: f32 = 1e-3;
const PIECE: usize = 1 << 18;

/// None if the numbers are out of fp16's reach.
pub fn halved(source: &Value, store: &Store) -> Result<Option<Value>> {
    let tensor = source.tensor()?;
    let values: &[f32] = tensor.values()?;
    if !(LEAST_PEAK..=f16::MAX.to_f32()).contains(&peak(values)) {
        return Ok(None);
    }
    let pieces = values.chunks(PIECE).map(|piece| {
        let mut halves = vec![f16::ZERO; piece.len()];
        halves.convert_from_f32_slice(piece);
        bytemuck::cast_slice(&halves).to_vec() as Vec<u8>
    });
    let data = Some(store.keep(2 * values.len(), pieces)?);
    Ok(Some(Value { data, ..Value::new(source.name.clone(), TensorType::FLOAT16, &source.shape) }))
}
