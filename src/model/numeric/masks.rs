//! Numbers that are not data, and so must set no range.
//!
//! A *mask* is added to scores, or put in their place, to silence them in a softmax. Exporters use
//! anything from -1e4 to minus infinity. A *fill* stands for infinity anywhere, as in the padding
//! before a max pool.

/// The least magnitude of a mask. No score that matters comes near it.
pub const MASK: f32 = 1e3;
/// The least magnitude of a fill. Its square still is a float.
pub const FILL: f32 = 1e15;

pub fn is_mask(x: f32) -> bool {
    x <= -MASK
}

#[inline(always)]
pub fn is_fill(x: f32) -> bool {
    x.is_nan() || x.abs() >= FILL
}
