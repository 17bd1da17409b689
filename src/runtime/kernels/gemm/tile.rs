//! The innermost loop: a few rows times one panel of weights, with every sum in a register.

use std::ops::Range;

use fearless_simd::prelude::*;

use super::arithmetic::{Arithmetic, Lanes, clamp, load, store};
use super::{MOST_VECTORS, Rows, Start, Target};
use crate::runtime::kernels::simd::prefetch;

/// Whether the instruction set has 32 vector registers, and not 16.
#[inline(always)]
pub fn has_many_registers<S: Simd>(_: S) -> bool {
    S::f32s::LEN == 16 || cfg!(target_arch = "aarch64")
}

/// The weights of a few vectors of columns, step by step.
pub struct Panel<'a, A: Arithmetic> {
    pub words: &'a [A::Sum],
    /// The first column of each vector.
    pub columns: &'a [usize],
    /// What the next panel reads, to be fetched meanwhile.
    pub next: &'a [A::Sum],
}

/// Multiplies every row by the panel.
///
/// # Safety
/// Each segment of each row must lie within the data, and the panel must have a step for each of
/// their words. The target and any bias must reach to the end of each vector of columns.
#[inline(always)]
pub unsafe fn multiply<A: Arithmetic, S: Simd>(
    simd: S,
    rows: &Rows<A>,
    panel: &Panel<A>,
    target: &mut Target<A>,
) {
    let count = rows.starts.len();
    let vectors = panel.columns.len();
    macro_rules! tiles {
        ($height:literal x $vectors:literal) => {{
            // A short remainder costs less in pairs than as one more tall tile.
            let rest = count % $height;
            let tall = if rest <= vectors.max(2) { count - rest } else { count };
            // SAFETY: the caller's promise.
            unsafe {
                tiles::<A, S, $height, $vectors>(simd, rows, 0..tall, panel, target);
                tiles::<A, S, 2, $vectors>(simd, rows, tall..count, panel, target);
            }
        }};
    }
    match vectors {
        1 => tiles!(8 x 1),
        2 if has_many_registers(simd) => tiles!(8 x 2),
        // Without a dot product instruction, bytes need registers to be widened in.
        2 if A::STEP > 1 => tiles!(4 x 2),
        2 => tiles!(6 x 2),
        3 if has_many_registers(simd) => tiles!(6 x 3),
        MOST_VECTORS if has_many_registers(simd) => tiles!(6 x 4),
        _ => unreachable!("panels are cut to fit the registers"),
    }
}

/// Covers `range` with tiles of `R` rows and `V` vectors. The last tile repeats the last row.
///
/// # Safety
/// As for [`multiply`].
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
unsafe fn tiles<A: Arithmetic, S: Simd, const R: usize, const V: usize>(
    simd: S,
    rows: &Rows<A>,
    range: Range<usize>,
    panel: &Panel<A>,
    target: &mut Target<A>,
) {
    if range.is_empty() {
        return;
    }
    let lanes = Lanes::<A, S>::LEN;
    let columns: [usize; V] = std::array::from_fn(|v| panel.columns[v]);
    let out = target.sums.as_mut_ptr();
    let stride = target.stride;
    let start = target.start;
    let bounds = target.bounds;
    let starts = &rows.starts[..range.end];
    let steps = rows.steps;
    let pitch = rows.pitch;
    // The tiles share the fetching, at no more than a cache line to a step.
    let pace = (size_of_val(panel.next) / panel.words.len() * V * lanes)
        .div_ceil(rows.starts.len().div_ceil(R))
        .min(64);
    let mut ahead = panel.next.as_ptr().cast::<u8>();
    // SAFETY: every address is one that the caller vouches for.
    simd.vectorize(
        #[inline(always)]
        move || unsafe {
            let zero = Lanes::<A, S>::splat(simd, bytemuck::Zeroable::zeroed());
            for first in range.step_by(R) {
                let row = |r: usize| (first + r).min(starts.len() - 1);
                let mut sums = [[zero; V]; R];
                let mut inputs = [rows.data.as_ptr(); R];
                for r in 0..R {
                    inputs[r] = inputs[r].add(starts[row(r)]);
                    for v in 0..V {
                        sums[r][v] = match start {
                            Start::Zero => zero,
                            Start::Bias(bias) => load(simd, bias.as_ptr().add(columns[v])),
                        };
                    }
                }
                let mut words = panel.words.as_ptr();
                for &segment in rows.segments {
                    for step in 0..steps {
                        let mut weights = [zero; V];
                        for v in 0..V {
                            weights[v] = load(simd, words.add(v * lanes));
                        }
                        words = words.add(V * lanes);
                        if V > 1 {
                            prefetch(ahead);
                            ahead = ahead.wrapping_add(pace);
                        }
                        for r in 0..R {
                            let word = inputs[r].add(segment + step * pitch).cast::<A::Sum>();
                            let x = Lanes::<A, S>::splat(simd, word.read_unaligned());
                            for v in 0..V {
                                sums[r][v] = A::dot::<S>(sums[r][v], x, weights[v]);
                            }
                        }
                    }
                }
                for r in 0..R {
                    for v in 0..V {
                        store(clamp(sums[r][v], bounds), out.add(row(r) * stride + columns[v]));
                    }
                }
            }
        },
    );
}
