//! The fixed-point primitives of the reference kernels, bit for bit.

/// `a * b / 2^31`, with ties going up.
#[inline(always)]
pub fn doubling_high_mul(a: i32, b: i32) -> i32 {
    ((i64::from(a) * i64::from(b) + (1 << 30)) >> 31).min(i32::MAX.into()) as i32
}

/// `x / 2^bits` for `bits` up to 31, with ties going away from zero.
#[inline(always)]
pub fn rounding_shift(x: i32, bits: u32) -> i32 {
    let mask = ((1_u32 << bits) - 1) as i32;
    (x >> bits) + i32::from((x & mask) > (mask >> 1) + i32::from(x < 0))
}

/// A real ratio as `mantissa * 2^(exponent - 31)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Multiplier {
    pub mantissa: i32,
    pub exponent: i32,
}

impl Multiplier {
    pub fn new(ratio: f64) -> Self {
        let (fraction, mut exponent) = libm::frexp(ratio);
        let mut mantissa = (fraction * f64::from(1_u32 << 31)).round() as i64;
        if mantissa == 1 << 31 {
            mantissa /= 2;
            exponent += 1;
        }
        if exponent < -31 || !ratio.is_finite() {
            return Self::default();
        }
        Self { mantissa: mantissa as i32, exponent: exponent.min(31) }
    }

    /// Rounds twice, as LiteRT and TFLite Micro do. The left shift wraps, as theirs does.
    #[inline(always)]
    pub fn apply(self, x: i32) -> i32 {
        let shifted = x.wrapping_shl(self.exponent.max(0) as u32);
        rounding_shift(
            doubling_high_mul(shifted, self.mantissa),
            (-self.exponent).clamp(0, 31) as u32,
        )
    }

    /// The mantissa cut to 16 bits.
    #[inline(always)]
    pub fn short_mantissa(self) -> i32 {
        ((i64::from(self.mantissa) + (1 << 15)) >> 16).min(32767) as i32
    }

    /// The form for the 64-bit accumulators of int16 layers.
    #[inline(always)]
    pub fn apply_wide(self, x: i64) -> i32 {
        let shift = (15 - self.exponent).max(1);
        (x.wrapping_mul(self.short_mantissa().into()).wrapping_add(1 << (shift - 1)) >> shift)
            as i32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shifts_round_ties_away_from_zero() {
        assert_eq!([5, -5, 6, -6, 7].map(|x| rounding_shift(x, 2)), [1, -1, 2, -2, 2]);
    }

    #[test]
    fn multipliers_stay_within_a_step_of_the_real_product() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let ratio = (random.f64() * 20.0 - 17.0).exp2();
            let x = random.i32(-100_000..100_000);
            let error = f64::from(Multiplier::new(ratio).apply(x)) - ratio * f64::from(x);
            assert!(error.abs() <= 0.76, "{x} * {ratio} is off by {error}");
        }
    }
}
