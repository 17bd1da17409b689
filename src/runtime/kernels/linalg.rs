//! Dense linear algebra for fitting weights. Results do not depend on the thread count.
//!
//! Factoring and solving halve their problem until it is small, which leaves nearly all the work
//! to one blocked product.

use fearless_simd::Level;
use ndarray::{ArrayView2, ArrayViewMut2, Axis, s};
use rayon::prelude::*;

use super::gemm::{self, Float, Packed, Rows, Start, Target, pack_vector, transpose};
use super::simd::dispatch;
use crate::model::tensor::{Element, Pool};

/// The rows, and the columns, of the result that are worked on at a time.
const BLOCK: usize = 64;
/// The depth that is summed before it is added to the result.
const STEPS: usize = 512;
/// The size of triangle that plain loops handle.
const SMALL: usize = 32;
/// The multiplications that are worth waking another thread for.
const PARALLEL_WORK: usize = 1 << 23;

const WITHIN_LIMITS: &str = "a block is far below the limit on tensors";
const CONTIGUOUS: &str = "the rows of a result are contiguous";

/// `c += alpha * a * b`. `a` and `b` may be transposed views; the rows of `c` are contiguous.
pub fn multiply_add(c: ArrayViewMut2<f32>, alpha: f32, a: ArrayView2<f32>, b: ArrayView2<f32>) {
    accumulate(c, alpha, a, b, Part::All);
}

/// Adds `xᵀx` to the lower triangle of `h`. The rest of `h` is left unspecified.
pub fn gram(h: ArrayViewMut2<f32>, x: ArrayView2<f32>) {
    accumulate(h, 1.0, x.t(), x, Part::Lower);
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    All,
    Lower,
}

fn accumulate(
    mut c: ArrayViewMut2<f32>,
    alpha: f32,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
    part: Part,
) {
    assert_eq!((c.dim(), a.ncols()), ((a.nrows(), b.ncols()), b.nrows()));
    let level = Level::new();
    // One for each panel, which then lands on the same pages at every depth.
    let mut pools = Vec::from_iter((0..b.ncols().div_ceil(BLOCK)).map(|_| Pool::default()));
    for (a, b) in a.axis_chunks_iter(Axis(1), STEPS).zip(b.axis_chunks_iter(Axis(0), STEPS)) {
        let parallel = c.len() * a.ncols() >= PARALLEL_WORK;
        let panels =
            map(b.axis_chunks_iter(Axis(1), BLOCK).zip(&mut pools), parallel, |(b, pool)| {
                Packed::<Float>::new(level, b, pool).expect(WITHIN_LIMITS)
            });
        let bands = c.axis_chunks_iter_mut(Axis(0), BLOCK).zip(a.axis_chunks_iter(Axis(0), BLOCK));
        map(bands.enumerate(), parallel, |(band, (c, a))| {
            let count = if part == Part::Lower { band + 1 } else { panels.len() };
            accumulate_band(level, c, alpha, a, &panels[..count]);
        });
        panels.into_iter().zip(&mut pools).for_each(|(panel, pool)| panel.recycle(pool));
    }
}

/// Adds `alpha * a` times each of `panels` to a block of `c`.
fn accumulate_band(
    level: Level,
    mut c: ArrayViewMut2<f32>,
    alpha: f32,
    a: ArrayView2<f32>,
    panels: &[Packed<Float>],
) {
    // The rows lie side by side, a vector of them at a time. Those of a Gram matrix, which come
    // transposed, then need only be copied.
    let lanes = gemm::lanes(level);
    let steps = a.ncols();
    let shape = [a.nrows().div_ceil(lanes), steps, lanes];
    let mut words = Pool::default().zeros(f32::TYPE, &shape).expect(WITHIN_LIMITS);
    let groups = a.axis_chunks_iter(Axis(0), lanes).zip(words.cast_mut().chunks_mut(steps * lanes));
    for (group, words) in groups {
        dispatch!(level, simd => pack_vector::<Float, _>(simd, group.t(), words, lanes));
    }
    let start = |row: usize| row / lanes * steps * lanes + row % lanes;
    let starts = Vec::from_iter((0..a.nrows()).map(start));
    let rows = Rows { pitch: lanes, ..Rows::contiguous(words.cast(), &starts, steps) };

    let mut sums = Pool::default().tensor(f32::TYPE, &[BLOCK, BLOCK]).expect(WITHIN_LIMITS);
    let sums = sums.cast_mut();
    let blocks = c.axis_chunks_iter_mut(Axis(1), BLOCK);
    for (index, (mut c, panel)) in blocks.zip(panels).enumerate() {
        let next = panels.get(index + 1).map_or(&[][..], |next| next.words());
        panel.multiply_fetching(
            &rows,
            Target::new(sums, BLOCK, Start::Bias(&[0.0; BLOCK][..c.ncols()])),
            next,
        );
        dispatch!(level, _ => {
            let alpha = { alpha };
            for (c, sums) in c.rows_mut().into_iter().zip(sums.chunks(BLOCK)) {
                let c = c.into_slice().expect(CONTIGUOUS);
                c.iter_mut().zip(sums).for_each(|(c, &sum)| *c += alpha * sum);
            }
        });
    }
}

fn map<T: Send, R: Send>(
    items: impl Iterator<Item = T>,
    parallel: bool,
    work: impl Fn(T) -> R + Sync + Send,
) -> Vec<R> {
    match parallel {
        true => Vec::from_iter(items).into_par_iter().with_max_len(1).map(work).collect(),
        false => items.map(work).collect(),
    }
}

/// Where to cut a triangle of size `len`, which is more than [`SMALL`].
fn middle(len: usize) -> usize {
    (len / 2).next_multiple_of(if len > 2 * BLOCK { BLOCK } else { SMALL })
}

/// Replaces the lower triangle of `h` by `L`, where `h = L Lᵀ`. The rest of `h` does not matter,
/// and is left unspecified. Returns false if `h` is not positive definite.
pub fn cholesky(h: ArrayViewMut2<f32>) -> bool {
    if h.nrows() <= SMALL {
        return small_cholesky(h);
    }
    let cut = middle(h.nrows());
    let (top, bottom) = h.split_at(Axis(0), cut);
    let mut first = top.slice_move(s![.., ..cut]);
    let (mut below, mut second) = bottom.split_at(Axis(1), cut);
    if !cholesky(first.view_mut()) {
        return false;
    }
    divide_by_transpose(first.view(), below.view_mut());
    accumulate(second.view_mut(), -1.0, below.view(), below.t(), Part::Lower);
    cholesky(second)
}

fn small_cholesky(mut h: ArrayViewMut2<f32>) -> bool {
    let mut columns = [[0.0; SMALL]; SMALL];
    for j in 0..h.nrows() {
        let mut column = [0.0; SMALL];
        column[j..].iter_mut().zip(h.slice(s![j.., j])).for_each(|(to, &x)| *to = x);
        for earlier in &columns[..j] {
            column.iter_mut().zip(earlier).for_each(|(x, l)| *x -= l * earlier[j]);
        }
        if !(column[j] > 0.0 && column[j].is_finite()) {
            return false;
        }
        let root = column[j].sqrt();
        columns[j] = column.map(|x| x / root);
        h.slice_mut(s![j.., j]).iter_mut().zip(&columns[j][j..]).for_each(|(to, &x)| *to = x);
    }
    true
}

/// Replaces `b` by `b (L Lᵀ)⁻¹`, reading only the lower triangle of `l`. The rows of `b` are
/// contiguous.
pub fn solve_rows(l: ArrayView2<f32>, mut b: ArrayViewMut2<f32>) {
    divide_by_transpose(l, b.view_mut());
    divide(l, b);
}

/// Replaces `b` by `b L⁻ᵀ`.
fn divide_by_transpose(l: ArrayView2<f32>, b: ArrayViewMut2<f32>) {
    if l.nrows() <= SMALL {
        return substitute(l, b, Direction::Forward);
    }
    let cut = middle(l.nrows());
    let (mut left, mut right) = b.split_at(Axis(1), cut);
    divide_by_transpose(l.slice(s![..cut, ..cut]), left.view_mut());
    multiply_add(right.view_mut(), -1.0, left.view(), l.slice(s![cut.., ..cut]).t());
    divide_by_transpose(l.slice(s![cut.., cut..]), right);
}

/// Replaces `b` by `b L⁻¹`.
fn divide(l: ArrayView2<f32>, b: ArrayViewMut2<f32>) {
    if l.nrows() <= SMALL {
        // Read from its far corner, the transpose is a lower triangle again.
        return substitute(l.t().slice(s![..;-1, ..;-1]), b, Direction::Backward);
    }
    let cut = middle(l.nrows());
    let (mut left, mut right) = b.split_at(Axis(1), cut);
    divide(l.slice(s![cut.., cut..]), right.view_mut());
    multiply_add(left.view_mut(), -1.0, right.view(), l.slice(s![cut.., ..cut]));
    divide(l.slice(s![..cut, ..cut]), left);
}

/// The order in which the columns of a result are solved for.
#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Backward,
}

/// [`divide_by_transpose`] for a small triangle, with one row of `b` in each lane.
fn substitute(l: ArrayView2<f32>, mut b: ArrayViewMut2<f32>, direction: Direction) {
    let level = Level::new();
    let size = l.nrows();
    let column_of = |j: usize| if direction == Direction::Forward { j } else { size - 1 - j };
    let mut rows = [0.0; BLOCK * SMALL];
    let mut columns = [[0.0; BLOCK]; SMALL];
    for mut band in b.axis_chunks_iter_mut(Axis(0), BLOCK) {
        for (to, row) in rows.chunks_mut(SMALL).zip(band.rows()) {
            to[..size].copy_from_slice(row.to_slice().expect(CONTIGUOUS));
        }
        transpose(level, [BLOCK, SMALL], (&rows, SMALL), (columns.as_flattened_mut(), BLOCK));
        dispatch!(level, _ => {
                    for j in 0..size {
                        let mut column = columns[column_of(j)];
                        for k in 0..j {
        let earlier = &columns[column_of(k)];
        let factor = l[[j, k]];
                            column.iter_mut().zip(earlier).for_each(|(x, y)| *x -= factor * y);
                        }
                        let pivot = l[[j, j]];
                        columns[column_of(j)].iter_mut().zip(column).for_each(|(to, x)| *to = x / pivot);
                    }
                });
        transpose(level, [SMALL, BLOCK], (columns.as_flattened(), BLOCK), (&mut rows, SMALL));
        for (from, row) in rows.chunks(SMALL).zip(band.rows_mut()) {
            row.into_slice().expect(CONTIGUOUS).copy_from_slice(&from[..size]);
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use ndarray::{Array2, ShapeBuilder};

    use super::*;

    fn random(rng: &mut Rng, rows: usize, columns: usize) -> Array2<f32> {
        Array2::from_shape_simple_fn((rows, columns).set_f(rng.bool()), || rng.f32() - 0.5)
    }

    fn assert_close(found: &Array2<f32>, expected: &Array2<f32>, part: Part, tolerance: f32) {
        for ((i, j), x) in expected.indexed_iter().filter(|((i, j), _)| part == Part::All || j <= i)
        {
            let y = found[[i, j]];
            assert!((x - y).abs() <= tolerance, "{y} for {x} at {i}, {j} of {:?}", found.dim());
        }
    }

    #[test]
    fn products_match_plain_ones_in_every_layout() {
        let rng = &mut Rng::with_seed(1);
        let sizes = [0, 1, 5, 16, 33, 70, 131];
        for _ in 0..60 {
            let [m, n] = [(); 2].map(|()| sizes[rng.usize(..sizes.len())]);
            let k = [0, 1, 19, 64, 600][rng.usize(..5)];
            let a = random(rng, m, k);
            let b = random(rng, k, n);
            let mut wide = Array2::ones((m, n + 3));
            multiply_add(wide.slice_mut(s![.., 1..=n]), -2.0, a.view(), b.view());
            let mut expected = Array2::ones(wide.dim());
            expected.slice_mut(s![.., 1..=n]).scaled_add(-2.0, &a.dot(&b));
            assert_close(&wide, &expected, Part::All, 1e-4);
        }
    }

    #[test]
    fn grams_of_small_integers_are_exact() {
        let rng = &mut Rng::with_seed(2);
        for (rows, width) in [(1, 1), (7, 9), (501, 27), (2300, 70), (130, 200)] {
            let x = Array2::from_shape_simple_fn((rows, width), || rng.i8(..));
            let mut found = Array2::zeros((width, width));
            let real = x.mapv(f32::from);
            let exact = x.mapv(f64::from).t().dot(&x.mapv(f64::from)).mapv(|sum| sum as f32);
            gram(found.view_mut(), real.view());
            assert_close(&found, &exact, Part::Lower, 0.0);
        }
    }

    #[test]
    fn factors_solve_their_system() {
        let rng = &mut Rng::with_seed(3);
        for size in [1, 7, 32, 33, 100, 301] {
            let x = random(rng, 2 * size, size);
            let solution = random(rng, 70, size);
            let h = x.t().dot(&x) + Array2::<f32>::eye(size);
            let mut l =
                Array2::from_shape_fn(h.dim(), |(i, j)| if j > i { f32::NAN } else { h[[i, j]] });
            assert!(cholesky(l.view_mut()));
            let mut found = solution.dot(&h).as_standard_layout().into_owned();
            solve_rows(l.view(), found.view_mut());
            assert_close(&found, &solution, Part::All, 1e-4);

            l.assign(&h);
            l[[size - 1, size - 1]] = -1.0;
            assert!(!cholesky(l.view_mut()));
        }
    }
}
