//! Run-time CPU dispatch.

use fearless_simd::Level;

/// Evaluates `$body` with `$simd` bound to the token of `$level`, compiled for that instruction set.
///
/// x86-64 gets AVX-512, AVX2 and the baseline. A fourth copy of every kernel, for SSE4.2, would
/// lengthen each build for the sake of CPUs from before 2013.
#[cfg(target_arch = "x86_64")]
macro_rules! dispatch {
    (@with $token:ident, $simd:pat => $body:expr) => {{
        let $simd = $token;
        fearless_simd::Simd::vectorize($token, #[inline(always)] || $body)
    }};
    ($level:expr, $simd:pat => $body:expr) => {
        match $level {
            fearless_simd::Level::Avx512(token) => dispatch!(@with token, $simd => $body),
            fearless_simd::Level::Avx2(token) => dispatch!(@with token, $simd => $body),
            level => {
                let token = level.as_sse2().expect("every x86-64 CPU has SSE2");
                dispatch!(@with token, $simd => $body)
            }
        }
    };
}
#[cfg(target_arch = "x86_64")]
pub(crate) use dispatch;
#[cfg(not(target_arch = "x86_64"))]
pub(crate) use fearless_simd::dispatch;

/// Runs `body`, compiled for the best instruction set of this CPU. Only code that is inlined into
/// it gains, so mark the closure and what it calls `#[inline(always)]`.
#[inline(always)]
pub fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    dispatch!(Level::new(), _ => body())
}

/// Starts to bring a cache line near, where the CPU has a hint for that.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch is a hint, and no address makes it fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
}
