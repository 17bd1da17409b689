//! The arithmetic of quantization, free of graphs and files.

mod affine;
pub mod fixed_point;
pub mod masks;
pub mod packing;

pub use affine::{Affine, Codes, Range};

/// The ratio of two powers in decibels, held within ±99 so that it is always a number.
pub fn decibels(signal: f64, noise: f64) -> f64 {
    if noise == 0.0 {
        return 99.0;
    }
    let ratio = 10.0 * (signal / noise).log10();
    if ratio.is_nan() { -99.0 } else { ratio.clamp(-99.0, 99.0) }
}
