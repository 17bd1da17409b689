//! The two kinds of product that every layer is built from.

use fearless_simd::prelude::*;
use fearless_simd::{Bytes as _, SimdElement};

use crate::model::tensor::Element;

/// Multiplies inputs by weights and adds them up, one 32-bit word of each to a lane.
pub trait Arithmetic: 'static {
    type Input: Element;
    type Weight: Element;
    type Sum: Element + SimdElement + From<Self::Weight>;
    type Vector<S: Simd>: SimdBase<S, Element = Self::Sum>;

    /// The inputs, or weights, in one word.
    const STEP: usize = size_of::<Self::Sum>() / size_of::<Self::Input>();
    const ONE: Self::Input;
    /// Bounds that clamp nothing.
    const UNBOUNDED: [Self::Sum; 2];

    /// `input - zero`.
    fn center(input: Self::Input, zero: Self::Input) -> Self::Sum;

    /// `bias - zero * total`.
    fn discount(bias: Self::Sum, zero: Self::Input, total: Self::Sum) -> Self::Sum;

    /// Adds to each lane the dot product of a word of inputs and a word of weights.
    fn dot<S: Simd>(sums: Lanes<Self, S>, x: Lanes<Self, S>, w: Lanes<Self, S>) -> Lanes<Self, S>;

    /// `sums + x * w`, with one centered input and one weight to a lane.
    fn mul_add<S: Simd>(
        sums: Lanes<Self, S>,
        x: Lanes<Self, S>,
        w: Lanes<Self, S>,
    ) -> Lanes<Self, S>;
}

pub type Lanes<A, S> = <A as Arithmetic>::Vector<S>;

/// Single precision. Its zero is always 0.
pub struct Float;

impl Arithmetic for Float {
    type Input = f32;
    type Weight = f32;
    type Sum = f32;
    type Vector<S: Simd> = S::f32s;

    const ONE: f32 = 1.0;
    const UNBOUNDED: [f32; 2] = [f32::NEG_INFINITY, f32::INFINITY];

    #[inline(always)]
    fn center(input: f32, _: f32) -> f32 {
        input
    }

    #[inline(always)]
    fn discount(bias: f32, _: f32, _: f32) -> f32 {
        bias
    }

    #[inline(always)]
    fn dot<S: Simd>(sums: S::f32s, x: S::f32s, w: S::f32s) -> S::f32s {
        x.mul_add(w, sums)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(sums: S::f32s, x: S::f32s, w: S::f32s) -> S::f32s {
        x.mul_add(w, sums)
    }
}

/// Unsigned bytes times signed bytes. Nothing saturates, and sums wrap at 32 bits.
pub struct Bytes;

impl Arithmetic for Bytes {
    type Input = u8;
    type Weight = i8;
    type Sum = i32;
    type Vector<S: Simd> = S::i32s;

    const ONE: u8 = 1;
    const UNBOUNDED: [i32; 2] = [i32::MIN, i32::MAX];

    #[inline(always)]
    fn center(input: u8, zero: u8) -> i32 {
        i32::from(input) - i32::from(zero)
    }

    #[inline(always)]
    fn discount(bias: i32, zero: u8, total: i32) -> i32 {
        bias.wrapping_sub(total.wrapping_mul(zero.into()))
    }

    #[inline(always)]
    fn dot<S: Simd>(sums: S::i32s, x: S::i32s, w: S::i32s) -> S::i32s {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx512) = sums.token().level().as_avx512() {
            let dot = vnni(avx512, sums.as_slice(), x.as_slice(), w.as_slice());
            return S::i32s::from_slice(sums.token(), &dot);
        }
        // The even bytes and the odd bytes, each widened in place.
        let x: S::u16s = x.bitcast();
        let w: S::i16s = w.bitcast();
        let even = (x & 0xff).cast_signed().pairwise_dot_product((w << 8) >> 8);
        let odd = (x >> 8).cast_signed().pairwise_dot_product(w >> 8);
        sums + even + odd
    }

    #[inline(always)]
    fn mul_add<S: Simd>(sums: S::i32s, x: S::i32s, w: S::i32s) -> S::i32s {
        // Both fit 16 bits, whose product is the cheaper one. The high halves must add nothing.
        let x: S::i16s = x.bitcast();
        let w: S::i16s = (w & 0xffff).bitcast();
        sums + x.pairwise_dot_product(w)
    }
}

impl Bytes {
    /// [`Arithmetic::dot`] for weights of up to 7 bits, where a pair of products fits 16 bits.
    #[inline(always)]
    pub fn narrow_dot<S: Simd>(sums: S::i32s, x: S::i32s, w: S::i32s) -> S::i32s {
        #[cfg(target_arch = "x86_64")]
        if let fearless_simd::Level::Avx2(avx2) = sums.token().level() {
            let dot = paired_products(avx2, x.as_slice(), w.as_slice());
            return sums + S::i16s::from_slice(sums.token(), &dot).pairwise_dot_product(1);
        }
        Self::dot::<S>(sums, x, w)
    }
}

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn paired_products(avx2: Avx2, x: &[i32], w: &[i32]) -> [i16; 16] {
        use fearless_simd::{i16x16, i32x8};
        let pairs = std::arch::x86_64::_mm256_maddubs_epi16(
            i32x8::from_slice(avx2, x).into(),
            i32x8::from_slice(avx2, w).into(),
        );
        i16x16::simd_from(avx2, pairs).into()
    }
);

#[cfg(target_arch = "x86_64")]
fearless_simd::kernel!(
    #[inline(always)]
    fn vnni(avx512: Avx512, sums: &[i32], x: &[i32], w: &[i32]) -> [i32; 16] {
        use fearless_simd::i32x16;
        let dot = std::arch::x86_64::_mm512_dpbusd_epi32(
            i32x16::from_slice(avx512, sums).into(),
            i32x16::from_slice(avx512, x).into(),
            i32x16::from_slice(avx512, w).into(),
        );
        i32x16::simd_from(avx512, dot).into()
    }
);

/// # Safety
/// A whole vector must be readable at `from`.
#[inline(always)]
pub unsafe fn load<S: Simd, V: SimdBase<S>>(simd: S, from: *const V::Element) -> V {
    // SAFETY: the caller's promise.
    V::from_slice(simd, unsafe { std::slice::from_raw_parts(from, V::LEN) })
}

/// # Safety
/// A whole vector must be writable at `to`.
#[inline(always)]
pub unsafe fn store<S: Simd, V: SimdBase<S>>(vector: V, to: *mut V::Element) {
    // SAFETY: the caller's promise.
    vector.store_slice(unsafe { std::slice::from_raw_parts_mut(to, V::LEN) });
}

/// Clamps in the operand order that lets a NaN through.
#[inline(always)]
pub fn clamp<S: Simd, V: SimdBase<S>>(vector: V, [min, max]: [V::Element; 2]) -> V {
    let simd = vector.token();
    V::splat(simd, max).min(V::splat(simd, min).max(vector))
}
