//! NumPy's broadcasting, as a series of blocks in which every operand is a plain slice.
//!
//! An operand that repeats within a block is written out to a small tile, which is kept while
//! later blocks repeat it. An operator therefore needs just one loop, over slices of equal length,
//! and that loop is long even where the last axis is short.

use std::ops::Range;

use bytemuck::Pod;
use smallvec::{SmallVec, smallvec};

use crate::model::tensor::Shape;
use crate::support::error::{Result, ensure};

/// The most elements in a block. Three operands of this length fit the first-level cache.
pub const BLOCK: usize = 2048;
const MOST_OPERANDS: usize = 3;

type Offsets = [usize; MOST_OPERANDS];

/// Neighbouring axes of the result along which the same operands repeat, merged into one.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub len: usize,
    /// Zero for an operand that repeats.
    pub strides: Offsets,
}

/// The merged axes of `result`, outermost first. There is at least one.
pub(super) fn merged_axes(result: &[usize], operands: &[&[usize]]) -> SmallVec<[Axis; 4]> {
    let mut axes = SmallVec::<[Axis; 4]>::new();
    let mut steps = [1_usize; MOST_OPERANDS];
    for (from_end, &len) in result.iter().rev().enumerate().filter(|&(_, &len)| len != 1) {
        let mut strides = [0; MOST_OPERANDS];
        for ((shape, stride), step) in operands.iter().zip(&mut strides).zip(&mut steps) {
            if shape.iter().rev().nth(from_end) == Some(&len) {
                *stride = std::mem::replace(step, step.saturating_mul(len));
            }
        }
        match axes.last_mut() {
            Some(inner) if inner.strides.map(|s| s == 0) == strides.map(|s| s == 0) => {
                inner.len = inner.len.saturating_mul(len);
            }
            _ => axes.push(Axis { len, strides }),
        }
    }
    if axes.is_empty() {
        axes.push(Axis { len: 1, strides: [1; MOST_OPERANDS] });
    }
    axes.reverse();
    axes
}

/// Where each operand stands at each index of `axes`, in row-major order.
pub(super) fn offsets(axes: &[Axis]) -> impl Iterator<Item = Offsets> {
    let count = axes.iter().fold(1_usize, |count, axis| count.saturating_mul(axis.len));
    (0..count).map(move |mut index| {
        let mut offsets = [0; MOST_OPERANDS];
        for axis in axes.iter().rev() {
            for (offset, stride) in offsets.iter_mut().zip(axis.strides) {
                *offset += index % axis.len * stride;
            }
            index /= axis.len;
        }
        offsets
    })
}

/// How up to three operands line up.
pub struct Broadcast {
    shape: Shape,
    axes: SmallVec<[Axis; 4]>,
    /// A block spans the axes after this one, and `rows` steps of it.
    cut: usize,
    rows: usize,
    row_len: usize,
}

/// A stretch of the result.
pub struct Block {
    pub range: Range<usize>,
    offsets: Offsets,
}

impl Broadcast {
    pub fn new(operands: &[&[usize]]) -> Result<Self> {
        let rank = operands.iter().map(|shape| shape.len()).max().unwrap_or(0);
        let mut shape: Shape = smallvec![1; rank];
        for operand in operands {
            for (common, &len) in shape.iter_mut().rev().zip(operand.iter().rev()) {
                ensure!(
                    len == *common || len == 1 || *common == 1,
                    "the shapes {operands:?} do not broadcast"
                );
                *common = if len == 1 { *common } else { len };
            }
        }
        let axes = merged_axes(if shape.contains(&0) { &[0] } else { &shape }, operands);
        let mut cut = axes.len() - 1;
        let mut row_len = 1;
        while cut > 0 && axes[cut].len <= BLOCK / row_len {
            row_len *= axes[cut].len;
            cut -= 1;
        }
        Ok(Self { shape, axes, cut, rows: BLOCK / row_len, row_len })
    }

    /// The shape of the result.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Blocks that cover the result, in order.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let Axis { len, strides } = self.axes[self.cut];
        offsets(&self.axes[..self.cut]).enumerate().flat_map(move |(outer, base)| {
            (0..len).step_by(self.rows).map(move |row| {
                let position = |row| (outer * len + row) * self.row_len;
                Block {
                    range: position(row)..position(len.min(row + self.rows)),
                    offsets: std::array::from_fn(|i| base[i] + row * strides[i]),
                }
            })
        })
    }

    /// Reads `values`, the elements of the operand at `index`.
    pub fn reader<'a, T: Pod>(&'a self, index: usize, values: &'a [T]) -> Reader<'a, T> {
        let axes = &self.axes[self.cut..];
        let repeats = axes.iter().any(|axis| axis.strides[index] == 0);
        Reader { values, index, axes, repeats, tile: Vec::new(), tile_offset: 0 }
    }
}

/// One operand, stretched to the shape of the result.
pub struct Reader<'a, T> {
    values: &'a [T],
    index: usize,
    axes: &'a [Axis],
    repeats: bool,
    tile: Vec<T>,
    tile_offset: usize,
}

impl<T: Pod> Reader<'_, T> {
    pub fn read(&mut self, block: &Block) -> &[T] {
        let offset = block.offsets[self.index];
        let len = block.range.len();
        if !self.repeats {
            return &self.values[offset..offset + len];
        }
        if self.tile_offset != offset || self.tile.len() < len {
            self.tile.resize(len, T::zeroed());
            self.tile_offset = offset;
            expand(&self.values[offset..], self.axes, self.index, &mut self.tile);
        }
        &self.tile[..len]
    }
}

/// Fills `tile`, which may end before the first of `axes` does.
fn expand<T: Copy>(values: &[T], axes: &[Axis], index: usize, tile: &mut [T]) {
    match axes {
        [axis] if axis.strides[index] == 0 => tile.fill(values[0]),
        [] | [_] => tile.copy_from_slice(&values[..tile.len()]),
        [outer, inner @ ..] => {
            let rows = tile.chunks_exact_mut(inner.iter().map(|axis| axis.len).product());
            for (step, row) in rows.enumerate() {
                expand(&values[step * outer.strides[index]..], inner, index, row);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use ndarray::ArrayViewD;

    use super::*;

    #[test]
    fn readers_agree_with_ndarray() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..400 {
            let mut full: Vec<usize> = (0..random.usize(..5)).map(|_| random.usize(..6)).collect();
            full.insert(random.usize(..=full.len()), [1, 7, 300, 2500][random.usize(..4)]);
            let shapes: [Vec<usize>; 3] = std::array::from_fn(|_| {
                let axes = &full[random.usize(..=full.len()) / 2..];
                axes.iter().map(|&len| if random.bool() { len } else { 1 }).collect()
            });
            let broadcast = Broadcast::new(&shapes.each_ref().map(Vec::as_slice)).unwrap();
            for (index, shape) in shapes.iter().enumerate() {
                let values: Vec<usize> = (0..shape.iter().product()).collect();
                let mut reader = broadcast.reader(index, &values);
                let mut read = Vec::new();
                for block in broadcast.blocks() {
                    assert_eq!(block.range.start, read.len());
                    read.extend_from_slice(reader.read(&block));
                }
                let array = ArrayViewD::from_shape(&shape[..], &values).unwrap();
                assert!(array.broadcast(broadcast.shape()).unwrap().iter().eq(&read), "{shapes:?}");
            }
        }
    }
}
