//! The map between real numbers and integer codes: `real = scale * (code - zero_point)`.

use serde::{Deserialize, Serialize};

/// The integers that a type can store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Codes {
    pub min: i32,
    pub max: i32,
}

impl Codes {
    pub const UINT8: Self = Self { min: 0, max: 255 };
    pub const INT8: Self = Self::signed(8);
    pub const INT16: Self = Self::signed(16);

    pub const fn signed(bits: u32) -> Self {
        Self { min: i32::MIN >> (32 - bits), max: i32::MAX >> (32 - bits) }
    }

    /// Without the lowest code, which several weight kernels get wrong.
    pub const fn narrow(self) -> Self {
        Self { min: -self.max, max: self.max }
    }

    #[inline(always)]
    pub fn clamp(self, code: i32) -> i32 {
        code.max(self.min).min(self.max)
    }
}

/// An interval of real numbers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    /// The lower end.
    pub min: f32,
    /// The upper end.
    pub max: f32,
}

impl Range {
    pub(crate) const ALL: Self = Self { min: f32::NEG_INFINITY, max: f32::INFINITY };
    pub(crate) const ZERO: Self = Self { min: 0.0, max: 0.0 };

    /// The smallest range that holds zero and every finite value.
    pub(crate) fn of(values: impl IntoIterator<Item = f32>) -> Self {
        let finite = values.into_iter().filter(|x| x.is_finite());
        finite.fold(Self::ZERO, |range, x| range.union(Self { min: x, max: x }))
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self { min: self.min.min(other.min), max: self.max.max(other.max) }
    }

    /// The range with both ends moved into `bounds`.
    pub(crate) fn within(self, bounds: Self) -> Self {
        Self { min: bounds.clamp(self.min), max: bounds.clamp(self.max) }
    }

    #[inline(always)]
    pub(crate) fn clamp(self, x: f32) -> f32 {
        let x = if x < self.min { self.min } else { x };
        if x > self.max { self.max } else { x }
    }

    pub(crate) fn magnitude(self) -> f32 {
        self.max.max(-self.min)
    }

    pub(crate) fn width(self) -> f32 {
        self.max - self.min
    }
}

/// The scale and zero point of one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Affine {
    /// The real value of one step.
    pub scale: f32,
    /// The code of the real number zero.
    pub zero_point: i32,
}

impl Affine {
    /// Products of two scales must stay normal numbers.
    pub(crate) const LEAST_SCALE: f32 = 1e-15;

    pub(crate) const fn new(scale: f32, zero_point: i32) -> Self {
        Self { scale, zero_point }
    }

    /// Spreads the codes over `range`, widened so that zero is exact.
    pub(crate) fn asymmetric(range: Range, codes: Codes) -> Self {
        let Range { min, max } = range.union(Range::ZERO);
        let steps = f64::from(codes.max) - f64::from(codes.min);
        let scale = (((f64::from(max) - f64::from(min)) / steps) as f32).max(Self::LEAST_SCALE);
        Self { scale, zero_point: codes.clamp((codes.min as f32 - min / scale).round() as i32) }
    }

    pub(crate) fn symmetric(range: Range, codes: Codes) -> Self {
        Self::new((range.magnitude() / codes.max as f32).max(Self::LEAST_SCALE), 0)
    }

    /// The real numbers that the codes cover.
    pub(crate) fn range(self, codes: Codes) -> Range {
        Range { min: self.dequantize(codes.min), max: self.dequantize(codes.max) }
    }

    /// Rounds ties away from zero, as the reference QUANTIZE does.
    #[inline(always)]
    pub(crate) fn quantize(self, x: f32, codes: Codes) -> i32 {
        codes.clamp(((x / self.scale).round() as i32).saturating_add(self.zero_point))
    }

    #[inline(always)]
    pub(crate) fn dequantize(self, code: i32) -> f32 {
        self.scale * code.wrapping_sub(self.zero_point) as f32
    }
}
