//! The part of a strided copy that swaps two axes, in tiles that stay in cache.

use super::strided::Walk;

/// Copies elements of `N` bytes, where `outer` is dense in the source and `inner` in the target.
pub(super) fn transpose<const N: usize>(
    source: &[u8],
    target: &mut [u8],
    start: (usize, usize),
    outer: Walk,
    inner: Walk,
) {
    const TILE: usize = 32;
    for (first, start) in inner.offsets(start).enumerate().step_by(TILE) {
        let inner = Walk { len: TILE.min(inner.len - first), ..inner };
        for (from, to) in outer.offsets(start) {
            let row = &mut target[to..].as_chunks_mut::<N>().0[..inner.len];
            for (element, (from, _)) in row.iter_mut().zip(inner.offsets((from, 0))) {
                element.copy_from_slice(&source[from..][..N]);
            }
        }
    }
}
