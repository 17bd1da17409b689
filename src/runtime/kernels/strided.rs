//! Strided views of row-major arrays, and the one copy that moves data between them.
//!
//! Slicing, transposing, broadcasting and their kin only change a [`Layout`]. Every such change
//! is checked, so a layout never reaches outside the array that it was made for. Strides wrap,
//! which is how they run backwards.

use smallvec::SmallVec;

use super::transpose::transpose;
use crate::model::tensor::Shape;
use crate::support::error::{Result, ensure};

/// Where the elements of a view lie in an array.
#[derive(Clone, Debug)]
pub struct Layout {
    offset: usize,
    shape: Shape,
    strides: Shape,
}

impl Layout {
    /// All of a row-major array.
    pub fn dense(shape: &[usize]) -> Self {
        let mut strides = Shape::from(shape);
        let mut step = 1_usize;
        for stride in strides.iter_mut().rev() {
            (*stride, step) = (step, step.wrapping_mul(*stride));
        }
        Self { offset: 0, shape: shape.into(), strides }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// Keeps `len` positions of `axis`, `step` apart, from `start` on.
    pub fn stepped(mut self, axis: usize, start: i64, len: usize, step: i64) -> Result<Self> {
        let whole = self.shape[axis];
        let last = i128::from(start) + (len as i128 - 1) * i128::from(step);
        let inside = |position: i128| (0..whole as i128).contains(&position);
        ensure!(
            len == 0 || (inside(start.into()) && inside(last)),
            "positions {start} to {last} lie outside axis {axis}, which has length {whole}"
        );
        self.offset = self.offset.wrapping_add(self.strides[axis].wrapping_mul(start as usize));
        self.strides[axis] = self.strides[axis].wrapping_mul(step as usize);
        self.shape[axis] = len;
        Ok(self)
    }

    /// Keeps `len` neighbouring positions of `axis`, from `start` on.
    pub fn narrowed(self, axis: usize, start: usize, len: usize) -> Result<Self> {
        self.stepped(axis, start as i64, len, 1)
    }

    /// Axis `i` of the result is axis `order[i]` of this view.
    pub fn permuted(self, order: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        ensure!(
            order.len() == rank && (0..rank).all(|axis| order.contains(&axis)),
            "{order:?} is not an order of {rank} axes"
        );
        let pick = |items: &Shape| order.iter().map(|&axis| items[axis]).collect();
        Ok(Self { offset: self.offset, shape: pick(&self.shape), strides: pick(&self.strides) })
    }

    /// Adds an axis before `axis`, along which the view repeats `times` times.
    pub fn repeated(mut self, axis: usize, times: usize) -> Self {
        self.shape.insert(axis, times);
        self.strides.insert(axis, 0);
        self
    }

    /// Splits `axis` in two, of which the second has length `inner`.
    pub fn split(mut self, axis: usize, inner: usize) -> Result<Self> {
        let whole = self.shape[axis];
        ensure!(
            inner > 0 && whole.is_multiple_of(inner),
            "an axis of length {whole} does not divide by {inner}"
        );
        self.shape[axis] = inner;
        self.shape.insert(axis, whole / inner);
        self.strides.insert(axis, self.strides[axis].wrapping_mul(inner));
        Ok(self)
    }

    /// Stretches the view to `shape` by NumPy's rules.
    pub fn broadcast(self, shape: &[usize]) -> Result<Self> {
        let own = self.shape.iter().zip(&self.strides).rev();
        ensure!(
            self.shape.len() <= shape.len()
                && own.clone().zip(shape.iter().rev()).all(|((&a, _), &b)| a == b || a == 1),
            "cannot broadcast {:?} to {shape:?}",
            self.shape
        );
        let mut strides = Shape::from_elem(0, shape.len());
        for (stride, (&len, &own)) in strides.iter_mut().rev().zip(own) {
            *stride = if len == 1 { 0 } else { own };
        }
        Ok(Self { offset: self.offset, shape: shape.into(), strides })
    }
}

/// One loop of a copy, with its strides in bytes.
#[derive(Clone, Copy)]
pub(super) struct Walk {
    pub len: usize,
    pub from: usize,
    pub to: usize,
}

impl Walk {
    const ONCE: Self = Self { len: 1, from: 0, to: 0 };

    /// The offsets in source and target of each step, counted from `start`.
    #[inline(always)]
    pub fn offsets(self, start: (usize, usize)) -> impl Iterator<Item = (usize, usize)> {
        let at = |start: usize, stride: usize, i| start.wrapping_add(stride.wrapping_mul(i));
        (0..self.len).map(move |i| (at(start.0, self.from, i), at(start.1, self.to, i)))
    }
}

/// Copies elements of `size` bytes between two views of the same shape.
pub fn copy(size: usize, source: &[u8], from: &Layout, target: &mut [u8], to: &Layout) {
    debug_assert_eq!(from.shape, to.shape);
    if from.shape.contains(&0) {
        return;
    }
    let mut walks = merged_walks(size, from, to);
    // A stretch that is contiguous on both sides moves as one element.
    let run = match walks.last() {
        Some(&last) if (last.from, last.to) == (size, size) => {
            walks.pop();
            size * last.len
        }
        _ => size,
    };
    let inner = walks.pop().unwrap_or(Walk::ONCE);
    // Pairing the target's densest axis with the source's keeps both in cache.
    let across = walks.iter().position(|walk| walk.from == run && inner.to == run);
    let outer = across.map(|index| walks.remove(index)).or_else(|| walks.pop());
    let plane = Plane { run, outer: outer.unwrap_or(Walk::ONCE), inner };
    let copy_plane = match run {
        1 => Plane::copy_fixed::<1>,
        2 => Plane::copy_fixed::<2>,
        4 => Plane::copy_fixed::<4>,
        8 => Plane::copy_fixed::<8>,
        12 => Plane::copy_fixed::<12>,
        16 => Plane::copy_fixed::<16>,
        _ => Plane::copy_runs,
    };
    let start = (from.offset * size, to.offset * size);
    nest(&walks, start, &mut |start| copy_plane(plane, source, target, start));
}

/// The fewest loops that visit both views.
fn merged_walks(size: usize, from: &Layout, to: &Layout) -> SmallVec<[Walk; 6]> {
    let mut walks = SmallVec::<[Walk; 6]>::new();
    for ((&len, from), to) in from.shape.iter().zip(&from.strides).zip(&to.strides) {
        let walk = Walk { len, from: from.wrapping_mul(size), to: to.wrapping_mul(size) };
        let span = (walk.from.wrapping_mul(len), walk.to.wrapping_mul(len));
        match walks.last_mut() {
            _ if len == 1 => {}
            Some(last) if (last.from, last.to) == span => {
                *last = Walk { len: last.len * len, ..walk }
            }
            _ => walks.push(walk),
        }
    }
    walks
}

fn nest(walks: &[Walk], start: (usize, usize), visit: &mut dyn FnMut((usize, usize))) {
    match walks.split_first() {
        Some((first, rest)) => first.offsets(start).for_each(|start| nest(rest, start, visit)),
        None => visit(start),
    }
}

/// The two innermost loops of a copy, over runs of `run` bytes.
#[derive(Clone, Copy)]
struct Plane {
    run: usize,
    outer: Walk,
    inner: Walk,
}

impl Plane {
    #[inline(always)]
    fn copy_runs(self, source: &[u8], target: &mut [u8], start: (usize, usize)) {
        for start in self.outer.offsets(start) {
            for (from, to) in self.inner.offsets(start) {
                target[to..][..self.run].copy_from_slice(&source[from..][..self.run]);
            }
        }
    }

    /// Short runs, for which a call to `memcpy` would cost more than the move.
    fn copy_fixed<const N: usize>(self, source: &[u8], target: &mut [u8], start: (usize, usize)) {
        let Self { outer, inner, .. } = self;
        if (inner.from, inner.to) == (0, N) {
            for (from, to) in outer.offsets(start) {
                let element = source[from..].as_chunks::<N>().0[0];
                target[to..].as_chunks_mut().0[..inner.len].fill(element);
            }
        } else if (outer.from, inner.to) == (N, N) {
            transpose::<N>(source, target, start, outer, inner);
        } else {
            Self { run: N, ..self }.copy_runs(source, target, start);
        }
    }
}

/// Fills `target` with the runs of `source` that `picks` names. A run has `run` bytes, and not none.
pub fn gather_runs(run: usize, source: &[u8], picks: &[usize], target: &mut [u8]) {
    #[inline(always)]
    fn by(run: usize, source: &[u8], picks: &[usize], target: &mut [u8]) {
        for (target, pick) in target.chunks_exact_mut(run).zip(picks) {
            target.copy_from_slice(&source[pick * run..][..run]);
        }
    }
    match run {
        1 => by(1, source, picks, target),
        2 => by(2, source, picks, target),
        4 => by(4, source, picks, target),
        _ => by(run, source, picks, target),
    }
}

#[cfg(test)]
mod tests {
    use ndarray::{Array, Axis, Slice};

    use super::*;

    #[test]
    fn random_views_copy_what_ndarray_sees() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let rank = random.usize(0..5);
            let size = [1, 2, 4, 8][random.usize(..4)];
            let longest = if rank < 3 { 70 } else { 10 };
            let shape: Vec<usize> = (0..rank).map(|_| random.usize(1..longest)).collect();
            let array =
                Array::from_shape_simple_fn([&shape[..], &[size]].concat(), || random.u8(..));
            let mut view = array.view();
            let mut layout = Layout::dense(&shape);
            for (axis, &whole) in shape.iter().enumerate() {
                let start = if random.bool() { 0 } else { random.usize(..whole) };
                let step = [1, 1, 1, 2, -1][random.usize(..5)];
                view.slice_axis_inplace(Axis(axis), Slice::new(start as isize, None, step));
                let first = if step < 0 { whole - 1 } else { start };
                layout =
                    layout.stepped(axis, first as i64, view.shape()[axis], step as i64).unwrap();
            }
            let mut order: Vec<usize> = (0..rank).collect();
            random.shuffle(&mut order);
            let layout = layout.permuted(&order).unwrap();
            order.push(rank);
            let expected: Vec<u8> = view.permuted_axes(order).iter().copied().collect();
            let mut found = vec![0; expected.len()];
            let to = Layout::dense(layout.shape());
            copy(size, array.as_slice().unwrap(), &layout, &mut found, &to);
            assert_eq!(found, expected, "{layout:?}");
        }
    }

    #[test]
    fn views_cannot_leave_their_array() {
        let layout = || Layout::dense(&[2, 3]);
        assert!(layout().narrowed(1, 2, 2).is_err());
        assert!(layout().stepped(1, 0, 2, -1).is_err());
        assert!(layout().stepped(0, 1, 2, i64::MAX).is_err());
        assert!(layout().permuted(&[1, 1]).is_err());
        assert!(layout().split(1, 2).is_err());
        assert!(layout().broadcast(&[4, 3]).is_err());
    }
}
