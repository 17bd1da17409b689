//! The part of a strided copy that swaps two axes.

use super::strided::Walk;

/// Copies elements of `N` bytes, where `outer` is dense in the source and `inner` in the target.
pub(super) fn transpose<const N: usize>(
    source: &[u8],
    target: &mut [u8],
    mut start: (usize, usize),
    outer: Walk,
    mut inner: Walk,
) {
    while inner.len > 0 {
        let rows = match inner.len {
            16.. => interleave::<N, 16>(source, target, start, outer, inner),
            8.. => interleave::<N, 8>(source, target, start, outer, inner),
            4.. => interleave::<N, 4>(source, target, start, outer, inner),
            // The planes of a colour image.
            3 => interleave::<N, 3>(source, target, start, outer, inner),
            _ => interleave::<N, 1>(source, target, start, outer, inner),
        };
        start = (start.0.wrapping_add(inner.from.wrapping_mul(rows)), start.1 + rows * N);
        inner.len -= rows;
    }
}

/// Copies the first `ROWS` rows of the source, and returns that number. With a constant count the
/// loop unrolls and checks no bounds, and both sides are walked a cache line at a time.
fn interleave<const N: usize, const ROWS: usize>(
    source: &[u8],
    target: &mut [u8],
    start: (usize, usize),
    outer: Walk,
    inner: Walk,
) -> usize {
    let rows: [&[[u8; N]]; ROWS] = std::array::from_fn(|row| {
        &source[start.0.wrapping_add(inner.from.wrapping_mul(row))..].as_chunks().0[..outer.len]
    });
    for column in 0..outer.len {
        let to = start.1.wrapping_add(outer.to.wrapping_mul(column));
        let elements = target[to..][..N * ROWS].as_chunks_mut().0;
        elements.iter_mut().zip(&rows).for_each(|(element, row)| *element = row[column]);
    }
    ROWS
}
