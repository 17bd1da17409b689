//! Element-by-element loops, compiled for the widest vectors of this CPU.
//!
//! The function that a loop applies must be inlined into it: mark any but the shortest
//! `#[inline(always)]`. Results do not depend on the vector width.

use super::simd::vectorized;

/// Replaces each value with `f(value)`.
pub fn update<T: Copy>(values: &mut [T], f: impl Fn(T) -> T + Copy) {
    vectorized(
        #[inline(always)]
        move || {
            // A local copy cannot alias `values`, so what it captures stays in registers.
            let f = { f };
            for value in values {
                *value = f(*value);
            }
        },
    );
}

/// Replaces each value with `f(value, other)`.
pub fn update_with<A: Copy, B: Copy>(values: &mut [A], others: &[B], f: impl Fn(A, B) -> A + Copy) {
    vectorized(
        #[inline(always)]
        move || {
            let f = { f };
            for (value, &other) in values.iter_mut().zip(others) {
                *value = f(*value, other);
            }
        },
    );
}

/// Writes `f(source)` to each target.
pub fn map<A: Copy, B: Copy>(sources: &[A], targets: &mut [B], f: impl Fn(A) -> B + Copy) {
    update_with(
        targets,
        sources,
        #[inline(always)]
        move |_, source| f(source),
    );
}

/// Combines `lift` of every value with the associative `merge`, in a fixed order. It takes on the
/// instruction set of its caller.
#[inline(always)]
pub fn fold<T: Copy, A: Copy>(
    values: &[T],
    identity: A,
    lift: impl Fn(T) -> A,
    merge: impl Fn(A, A) -> A,
) -> A {
    const LANES: usize = 16;
    let (groups, rest) = values.as_chunks::<LANES>();
    let mut total = identity;
    if !groups.is_empty() {
        let mut lanes = [identity; LANES];
        for group in groups {
            for lane in 0..LANES {
                lanes[lane] = merge(lanes[lane], lift(group[lane]));
            }
        }
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] = merge(lanes[lane], lanes[lane + half]);
            }
        }
        total = lanes[0];
    }
    for &value in rest {
        total = merge(total, lift(value));
    }
    total
}

/// The largest magnitude; not finite if some value is not.
pub fn peak(values: &[f32]) -> f32 {
    // Magnitudes order as their bits do, and integer maxima vectorize.
    vectorized(
        #[inline(always)]
        || f32::from_bits(fold(values, 0, |x| x.abs().to_bits(), u32::max)),
    )
}

/// The larger of two numbers. Unlike `f32::max`, it is one instruction.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// See [`larger`].
#[inline(always)]
pub fn smaller(a: f32, b: f32) -> f32 {
    if b < a { b } else { a }
}
