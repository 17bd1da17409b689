//! Reductions over any set of axes, in one pass through the input.
//!
//! A reduction is a broadcast in reverse: the result is the operand that repeats.

use smallvec::SmallVec;

use super::broadcast::{Axis, merged_axes, offsets};
use super::lanes;
use super::simd::vectorized;

pub struct Reduction {
    axes: SmallVec<[Axis; 4]>,
}

impl Reduction {
    /// `kept` is `shape` with 1 for each reduced axis.
    pub fn new(shape: &[usize], kept: &[usize]) -> Self {
        Self { axes: merged_axes(shape, &[kept]) }
    }

    /// For each input element, the position of the result that it goes into.
    pub fn targets(&self) -> impl Iterator<Item = usize> {
        offsets(&self.axes).map(|offsets| offsets[0])
    }

    /// Combines `lift` of the values with the associative `merge`.
    pub fn fold<T: Copy, A: Copy>(
        &self,
        values: &[T],
        results: &mut [A],
        identity: A,
        lift: impl Fn(T) -> A + Copy,
        merge: impl Fn(A, A) -> A + Copy,
    ) {
        results.fill(identity);
        if values.is_empty() {
            return;
        }
        // Merged axes alternate, so a plane of the last two is reduced along rows or columns.
        let (outer, plane) = self.axes.split_at(self.axes.len().saturating_sub(2));
        let row = plane[plane.len() - 1];
        let planes = values.chunks_exact(plane.iter().map(|axis| axis.len).product());
        for (plane, [start, ..]) in planes.zip(offsets(outer)) {
            let rows = plane.chunks_exact(row.len);
            let results = &mut results[start..];
            vectorized(
                #[inline(always)]
                move || {
                    if row.strides[0] == 0 {
                        for (result, row) in results.iter_mut().zip(rows) {
                            *result = merge(*result, lanes::fold(row, identity, lift, merge));
                        }
                    } else {
                        for row in rows {
                            for (result, &value) in results.iter_mut().zip(row) {
                                *result = merge(*result, lift(value));
                            }
                        }
                    }
                },
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{ArrayD, Axis};

    use super::*;

    #[test]
    fn sums_agree_with_ndarray() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..400 {
            let lengths = [0, 1, 2, 3, 3, 5, 19];
            let shape: Vec<_> =
                (0..random.usize(..6)).map(|_| lengths[random.usize(..7)]).collect();
            let array = ArrayD::from_shape_simple_fn(shape.clone(), || random.i32(-99..99));
            let mut expected = array.clone();
            for axis in (0..shape.len()).filter(|_| random.bool()).map(Axis) {
                expected = expected.sum_axis(axis).insert_axis(axis);
            }
            let mut sums = vec![7; expected.len()];
            let reduction = Reduction::new(&shape, expected.shape());
            reduction.fold(array.as_slice().unwrap(), &mut sums, 0, |x| x, |a, b| a + b);
            assert!(expected.iter().eq(&sums), "{shape:?} to {:?}", expected.shape());
        }
    }
}
