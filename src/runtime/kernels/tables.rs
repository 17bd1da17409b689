//! The interpolated tables by which the runtimes compute functions of int16 codes, bit for bit.

use std::sync::LazyLock;

use crate::model::numeric::Codes;

/// The float type that a runtime builds a table in.
#[derive(Clone, Copy, PartialEq)]
pub enum Precision {
    Single,
    Double,
}

/// A function as 512 straight pieces.
pub struct Interpolated([i32; 513]);

impl Interpolated {
    /// Tabulates `f`, from codes with the given scale and zero point to symmetric codes.
    pub fn new(
        precision: Precision,
        (scale, zero_point): (f64, i32),
        output_scale: f64,
        f: &dyn Fn(f64) -> f64,
    ) -> Self {
        let fit = |x: f64| if precision == Precision::Single { f64::from(x as f32) } else { x };
        let ends =
            |scale, zero: i32| [-32768, 32767].map(|q| fit(fit(scale) * f64::from(q - zero)));
        let [first, last] = ends(scale, zero_point);
        let [bottom, top] = ends(output_scale, 0);
        let step = fit(last - first) / 512.0;
        let gain = fit(65536.0 / fit(top - bottom));
        let knot = |index: usize| fit(first + fit(index as f64 * step));
        let code = |x: f64| fit(fit(f(x)) * gain);
        Self(std::array::from_fn(|index| {
            if index == 512 {
                return Codes::INT16.clamp(code(last).round() as i32);
            }
            // Each knot moves by half the error that its piece makes at the middle.
            let value = code(knot(index)).round();
            let interpolated = (fit(code(knot(index + 1)) + value) / 2.0).round();
            let error = fit(interpolated - code(fit(knot(index) + step / 2.0)).round());
            let correction = if error.is_nan() { 0.0 } else { (error / 2.0).round() };
            Codes::INT16.clamp((value - correction) as i32)
        }))
    }

    /// The function of `code`, which is first clamped to int16.
    #[inline(always)]
    pub fn at(&self, code: i32) -> i32 {
        let code = Codes::INT16.clamp(code);
        let index = (256 + (code >> 7)) as usize;
        let left = self.0[index];
        let right = self.0[index + 1];
        left + (((right - left) * (code & 127) + 64) >> 7)
    }
}

/// The logistic function of `index / 24`, in steps of 2^-16.
static SIGMOID: LazyLock<[i64; 256]> = LazyLock::new(|| {
    /// Where the runtimes' entry is one more than the rounded value.
    const RAISED: [usize; 44] = [
        4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40,
        41, 43, 44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255,
    ];
    std::array::from_fn(|index| {
        let exact = 65536.0 / (1.0 + libm::exp(index as f64 / -24.0));
        exact.round() as i64 + i64::from(RAISED.contains(&index))
    })
});

/// The logistic function and tanh, from int16 codes to Q0.15.
#[derive(Clone, Copy)]
pub struct Sigmoid {
    /// These two bring an input code to steps of `2^-12 / 3`.
    multiplier: i64,
    shift: u32,
}

impl Sigmoid {
    pub fn new(input_scale: f32) -> Self {
        let mut multiplier = f64::from(input_scale) * 12288.0;
        let mut shift = 0;
        while multiplier <= 16383.5 && shift <= 30 {
            multiplier *= 2.0;
            shift += 1;
        }
        Self { multiplier: (multiplier as i32).into(), shift }
    }

    pub fn logistic(self, code: i32) -> i32 {
        let (negative, y) = self.interpolate(code, 9, 32767 << 10);
        ((if negative { (1 << 25) - y + 511 } else { y + 512 }) >> 10) as i32
    }

    pub fn tanh(self, code: i32) -> i32 {
        let (negative, y) = self.interpolate(code, 8, 65535 << 8);
        ((if negative { (1 << 23) - y + 127 } else { y - (1 << 23) + 128 }) >> 8) as i32
    }

    /// The sign of the rescaled code, and the table at its magnitude, which has `bits` of fraction.
    fn interpolate(self, code: i32, bits: u32, saturated: i64) -> (bool, i64) {
        let x = (i64::from(code) * self.multiplier + (1 << self.shift >> 1)) >> self.shift;
        let index = (x.abs() >> bits).min(255) as usize;
        let fraction = x.abs() & ((1 << bits) - 1);
        let y = match SIGMOID[index..] {
            [left, right, ..] => (left << bits) + fraction * (right - left),
            _ => saturated,
        };
        (x < 0, y)
    }
}
