//! Dense linear algebra for fitting weights. Results do not depend on the thread count.

use ndarray::{ArrayView2, ArrayViewMut2, s};

/// `c += alpha * a * b`. `a` and `b` may be transposed views; the rows of `c` are contiguous.
pub fn multiply_add(mut c: ArrayViewMut2<f32>, alpha: f32, a: ArrayView2<f32>, b: ArrayView2<f32>) {
    ndarray::linalg::general_mat_mul(alpha, &a, &b, 1.0, &mut c);
}

/// Adds `xᵀx` to the lower triangle of `h`. The rest of `h` is left unspecified.
pub fn gram(h: ArrayViewMut2<f32>, x: ArrayView2<f32>) {
    multiply_add(h, 1.0, x.t(), x);
}

/// [`gram`] for int8 rows, summed exactly before they are added.
pub fn gram_i8(h: ArrayViewMut2<f32>, x: ArrayView2<i8>) {
    gram(h, x.mapv(f32::from).view());
}

/// Replaces the lower triangle of `h` by `L`, where `h = L Lᵀ`. The rest of `h` is not read, and
/// is left unspecified. Returns false if `h` is not positive definite.
pub fn cholesky(mut h: ArrayViewMut2<f32>) -> bool {
    for i in 0..h.nrows() {
        for j in 0..=i {
            let rest = h[[i, j]] - h.slice(s![i, ..j]).dot(&h.slice(s![j, ..j]));
            if i == j && !(rest > 0.0 && rest.is_finite()) {
                return false;
            }
            h[[i, j]] = if i == j { rest.sqrt() } else { rest / h[[j, j]] };
        }
    }
    true
}

/// Replaces `b` by `b (L Lᵀ)⁻¹`, reading only the lower triangle of `l`.
pub fn solve_rows(l: ArrayView2<f32>, mut b: ArrayViewMut2<f32>) {
    for mut row in b.rows_mut() {
        for i in 0..row.len() {
            row[i] = (row[i] - l.slice(s![i, ..i]).dot(&row.slice(s![..i]))) / l[[i, i]];
        }
        for i in (0..row.len()).rev() {
            row[i] /= l[[i, i]];
            let solved = row[i];
            row.slice_mut(s![..i]).scaled_add(-solved, &l.slice(s![i, ..i]));
        }
    }
}
