//! Run-time CPU dispatch for loops that the compiler vectorizes by itself.

use fearless_simd::{Level, dispatch};

/// Runs `body`, compiled for the best instruction set of this CPU. Only code that is inlined into
/// it gains, so mark the closure and what it calls `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    dispatch!(Level::new(), _simd => body())
}
