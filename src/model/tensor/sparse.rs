//! Expands sparse constants.
//!
//! A sparse tensor is a tree with one level for each axis, and one more for each axis that is cut
//! into blocks. A level lists either all of its positions or some; the leaves are the stored values.

use super::{Pool, Tensor, element_count};
use crate::model::schema::{
    DimensionMetadata, DimensionType, SparseIndexVector, SparsityParameters, TensorType,
};
use crate::support::error::{Result, ensure, invalid};

struct Level {
    len: usize,
    /// The elements between neighbouring positions, in the dense tensor.
    stride: usize,
    listed: Option<Listed>,
}

/// The positions under parent `p` are `positions[starts[p]..starts[p + 1]]`.
struct Listed {
    starts: Vec<usize>,
    positions: Vec<usize>,
}

impl Tensor {
    /// The dense tensor that `values` and `sparsity` describe. What they leave out is the code 0.
    pub(crate) fn densified(
        dtype: TensorType,
        shape: &[usize],
        sparsity: &SparsityParameters,
        values: &[u8],
    ) -> Result<Self> {
        let size = dtype.bytes_for(&[8])? / 8;
        ensure!(size > 0, "{dtype} values cannot be sparse");
        let levels = levels(shape, sparsity)?;
        let mut dense = Pool::default().zeros(dtype, shape)?;
        if dense.is_empty() {
            return Ok(dense);
        }
        let target = dense.bytes_mut();
        let mut values = values.chunks_exact(size);
        visit(&levels, 0, 0, &mut |offset| {
            let value =
                values.next().ok_or_else(|| invalid!("it lists more values than it has"))?;
            target[offset * size..][..size].copy_from_slice(value);
            Ok(())
        })?;
        Ok(dense)
    }
}

fn levels(shape: &[usize], sparsity: &SparsityParameters) -> Result<Vec<Level>> {
    let SparsityParameters { traversal_order: order, block_map, dim_metadata } = sparsity;
    let rank = shape.len();
    let count = shape.len() + block_map.len();
    ensure!(
        count <= 2 * rank
            && (order.len(), dim_metadata.len()) == (count, count)
            && (0..count as i32).all(|axis| order.contains(&axis)),
        "its sparse levels {order:?} do not match the shape {shape:?}"
    );
    let mut stored: Vec<_> = order.iter().zip(dim_metadata).collect();
    stored.sort_by_key(|&(axis, _)| axis);
    let mut axes: Vec<_> =
        (0..rank).map(|axis| (shape[axis], element_count(&shape[axis + 1..]))).collect();
    for (&axis, (_, block)) in block_map.iter().zip(&stored[rank..]) {
        let axis = axis as usize;
        let block = block.dense_size as usize;
        ensure!(
            axis < rank && block > 0 && axes[axis].0.is_multiple_of(block),
            "its sparse blocks do not divide the shape {shape:?}"
        );
        let (len, stride) = axes[axis];
        axes[axis] = (len / block, stride.saturating_mul(block));
        axes.push((block, stride));
    }
    let level = |(&axis, metadata): (&i32, &DimensionMetadata)| {
        let (len, stride) = axes[axis as usize];
        let is_listed = metadata.format != DimensionType::DENSE;
        Ok(Level { len, stride, listed: is_listed.then(|| listed(metadata, len)).transpose()? })
    };
    order.iter().zip(dim_metadata).map(level).collect()
}

fn listed(metadata: &DimensionMetadata, len: usize) -> Result<Listed> {
    let widen = |vector: &SparseIndexVector| -> Vec<usize> {
        match vector {
            SparseIndexVector::Int32Vector(v) => v.values.iter().map(|&x| x as usize).collect(),
            SparseIndexVector::Uint16Vector(v) => v.values.iter().map(|&x| x.into()).collect(),
            SparseIndexVector::Uint8Vector(v) => v.values.iter().map(|&x| x.into()).collect(),
            SparseIndexVector::None => Vec::new(),
        }
    };
    let starts = widen(&metadata.array_segments);
    let positions = widen(&metadata.array_indices);
    ensure!(
        starts.is_sorted()
            && starts.last() <= Some(&positions.len())
            && positions.iter().all(|&position| position < len),
        "its sparse indices lie outside an axis of length {len}"
    );
    Ok(Listed { starts, positions })
}

/// Calls `leaf` with the dense offset of each value under the node numbered `parent`.
fn visit(
    levels: &[Level],
    parent: usize,
    offset: usize,
    leaf: &mut dyn FnMut(usize) -> Result<()>,
) -> Result<()> {
    let Some((level, below)) = levels.split_first() else { return leaf(offset) };
    let mut descend = |child, position| visit(below, child, offset + position * level.stride, leaf);
    match &level.listed {
        None => (0..level.len).try_for_each(|at| descend(parent * level.len + at, at)),
        Some(Listed { starts, positions }) => match starts.get(parent..) {
            Some(&[start, end, ..]) => (start..end).try_for_each(|at| descend(at, positions[at])),
            _ => Err(invalid!("it has too few sparse segments")),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::schema::Int32Vector;

    /// A 2 x 4 matrix in blocks of 1 x 2.
    fn expand(starts: &[i32], positions: &[i32], values: &[u8]) -> Result<Tensor> {
        let vector = |v: &[i32]| SparseIndexVector::Int32Vector(Int32Vector { values: v.into() });
        let dense = |dense_size| DimensionMetadata { dense_size, ..Default::default() };
        let listed = DimensionMetadata {
            format: DimensionType::SPARSE_CSR,
            dense_size: 0,
            array_segments: vector(starts),
            array_indices: vector(positions),
        };
        let sparsity = SparsityParameters {
            traversal_order: vec![0, 1, 2],
            block_map: vec![1],
            dim_metadata: vec![dense(2), listed, dense(2)],
        };
        Tensor::densified(TensorType::UINT8, &[2, 4], &sparsity, values)
    }

    #[test]
    fn blocks_land_in_their_places() {
        let dense = expand(&[0, 1, 2], &[1, 0], &[1, 2, 3, 4]).unwrap();
        assert_eq!(dense.bytes(), [0, 0, 1, 2, 3, 4, 0, 0]);
    }

    #[test]
    fn damaged_indices_are_errors() {
        assert!(expand(&[0, 1, 2], &[1, 2], &[1; 4]).is_err());
        assert!(expand(&[0, 1, 2], &[1, -1], &[1; 4]).is_err());
        assert!(expand(&[0, 2, 1], &[1, 0], &[1; 4]).is_err());
        assert!(expand(&[0, 1, 3], &[1, 0], &[1; 4]).is_err());
        assert!(expand(&[0, 1], &[1, 0], &[1; 4]).is_err());
        assert!(expand(&[0, 1, 2], &[1, 0], &[1; 3]).is_err());
    }
}
