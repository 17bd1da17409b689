//! Numerical loops over slices. Nothing here knows graphs or TFLite's operators.

pub mod linalg;
pub mod simd;
pub mod strided;
mod transpose;
pub mod window;
