//! The fixed-point functions inside the integer operators of LiteRT and TFLite Micro, bit for bit.
//!
//! `Qm.n` is a number with `m` integer bits and `n` fraction bits.

use crate::model::numeric::Codes;
use crate::model::numeric::fixed_point::{Multiplier, doubling_high_mul as mul, rounding_shift};

const SQRT_HALF: i32 = 1_518_500_250;

fn saturating_shl(x: i32, bits: u32) -> i32 {
    (i64::from(x) << bits.min(32)).clamp(i32::MIN.into(), i32::MAX.into()) as i32
}

/// [`rounding_shift`] for any distance. Runtimes abort or return garbage past 31 bits.
#[inline(always)]
pub fn long_rounding_shift(x: i32, bits: i32) -> i32 {
    match bits {
        ..0 => saturating_shl(x, bits.unsigned_abs()),
        0..32 => rounding_shift(x, bits as u32),
        32.. => 0,
    }
}

/// The last step of an integer operator: multiply, add the zero point, and clamp. It saturates
/// where the runtimes' left shift overflows.
#[derive(Clone, Copy)]
pub struct Rescale {
    multiplier: Multiplier,
    largest_input: i32,
    zero_point: i32,
    steps: Codes,
}

impl Rescale {
    pub fn new(multiplier: Multiplier, zero_point: i32, codes: Codes) -> Self {
        let multiplier = Multiplier { exponent: multiplier.exponent.min(30), ..multiplier };
        let [min, max] = [codes.min, codes.max].map(|code| code.saturating_sub(zero_point));
        let largest_input = i32::MAX >> multiplier.exponent.max(0);
        Self { multiplier, largest_input, zero_point, steps: Codes { min, max } }
    }

    #[inline(always)]
    pub fn apply(self, x: i32) -> i32 {
        let x = x.max(self.largest_input.wrapping_neg()).min(self.largest_input);
        self.steps.clamp(self.multiplier.apply(x)).wrapping_add(self.zero_point)
    }
}

/// `exp(x)` in Q0.31, for `x <= 0` in Q5.26.
pub fn exp_of_negative(x: i32) -> i32 {
    const QUARTER: i32 = 1 << 24;
    const THIRD: i32 = 715_827_883;
    const EXP_MINUS_EIGHTH: i32 = 1_895_147_668;
    /// exp(-1/4), exp(-1/2), and so on to exp(-16).
    const FACTORS: [i32; 7] =
        [1_672_461_947, 1_302_514_674, 790_015_084, 290_630_308, 39_332_535, 720_401, 242];
    if x >= 0 {
        return i32::MAX;
    }
    // A Taylor series around -1/8 covers the last quarter; whole quarters are factors.
    let fraction = (x & (QUARTER - 1)) - QUARTER;
    let t = 32 * fraction + (1 << 28);
    let square = mul(t, t);
    let higher = mul(rounding_shift(mul(square, square), 2) + mul(square, t), THIRD);
    let series = EXP_MINUS_EIGHTH + mul(EXP_MINUS_EIGHTH, t + rounding_shift(higher + square, 1));
    let quarters = fraction.wrapping_sub(x) / QUARTER;
    let factors = FACTORS.iter().enumerate().filter(|(bit, _)| quarters >> bit & 1 == 1);
    factors.fold(series, |product, (_, &factor)| mul(product, factor))
}

/// `1 / m` in Q0.31, where `m` is the positive `x` scaled by a power of two into [1, 2).
pub fn reciprocal(x: u64) -> i32 {
    let half = (x.wrapping_shl(x.leading_zeros()) >> 33) as i32;
    // Newton's method in Q2.29, from the line 48/17 - 32/17 * half.
    let mut y = 1_515_870_810 + mul(half, -1_010_580_540);
    for _ in 0..3 {
        y = y.wrapping_add(saturating_shl(mul(y, (1 << 29) - mul(half, y)), 2));
    }
    saturating_shl(y, 1)
}

/// `1 / sqrt(x)`, times `2^gain`.
pub fn inverse_sqrt(mut x: u64, gain: i32) -> Multiplier {
    if x <= 1 {
        return Multiplier { mantissa: i32::MAX, exponent: gain };
    }
    let mut exponent = -11;
    while x >= 1 << 29 {
        x /= 4;
        exponent -= 1;
    }
    let pairs = ((x as u32).leading_zeros() - 1) / 2 - 1;
    exponent += pairs as i32;
    let half = rounding_shift(((x as i32) << (2 * pairs)) >> 1, 1);
    // Newton's method in Q3.28.
    let mut y = 1 << 28;
    for _ in 0..5 {
        let cube = saturating_shl(mul(mul(y, y), y), 6);
        y = saturating_shl(mul(3 << 27, y) - mul(half, cube), 3);
    }
    Multiplier { mantissa: mul(y, SQRT_HALF) << exponent.max(0), exponent: exponent.min(0) + gain }
}

/// `ln(x)` in Q5.26, for `x >= 1` with 19 fraction bits.
pub fn logarithm(x: u64) -> i32 {
    const LN_2: i32 = 1_488_522_236;
    const FOURTH_ROOT_OF_HALF: i32 = 1_805_811_301;
    /// The coefficients of a rational approximation around that root.
    const FIT: [i32; 4] = [117_049_297, 1_057_819_769, 127_690_142, 638_450_708];
    let excess = 33_u32.saturating_sub(x.leading_zeros());
    let x = (x >> excess).max(1 << 19) as i32;
    // x = r * 2^power, with r in [sqrt(1/2), 1) and the power, in Q6.25, a multiple of a half.
    let zeros = x.leading_zeros();
    let lower_zeros = mul(x, SQRT_HALF).leading_zeros();
    let octaves = |zeros: u32| (12 + excess as i32 - zeros as i32) << 25;
    let power = (octaves(zeros) + (1 << 23)).max(octaves(lower_zeros - 1) - (1 << 23));
    let r =
        saturating_shl(mul(x << (zeros - 1), SQRT_HALF), 1).min(saturating_shl(x, lower_zeros - 1));

    let mean = ((i64::from(r) + i64::from(FOURTH_ROOT_OF_HALF) + 1) / 2) as i32;
    let q = 2 * (r - FOURTH_ROOT_OF_HALF);
    let square = mul(q, q);
    let numerator = mul(q, r) + mul(mul(q, square), FIT[0]);
    let denominator = mul(mean, FIT[1] + q + mul(FIT[2], square)) + mul(FIT[3], q);
    let inverse = reciprocal((1 << 31) + denominator.max(0) as u64);
    saturating_shl(mul(power, LN_2) + mul(rounding_shift(numerator, 6), inverse), 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn functions_follow_their_real_counterparts() {
        let real = |x: i32, bits: i32| f64::from(x) / 2_f64.powi(bits);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let x = random.i32(..0) >> random.u32(..12);
            assert!((real(exp_of_negative(x), 31) - real(x, 26).exp()).abs() < 1e-6, "exp {x}");

            let x = (19.0 + 20.0 * random.f64()).exp2() as u64;
            let mantissa = x as f64 / 2_f64.powi(x.ilog2() as i32);
            assert!((real(reciprocal(x), 31) * mantissa - 1.0).abs() < 1e-7, "1 / {x}");
            let ln = (x as f64 / 2_f64.powi(19)).ln();
            assert!((real(logarithm(x), 26) - ln).abs() < 1e-6, "ln {x}");
            let Multiplier { mantissa, exponent } = inverse_sqrt(x >> 8, 0);
            let product = real(mantissa, 31 - exponent) * ((x >> 8) as f64).sqrt();
            assert!((product - 1.0).abs() < 1e-4, "rsqrt {x}");
        }
    }
}
