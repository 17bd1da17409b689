//! Numerical loops over slices. Nothing here knows graphs or TFLite's operators.

pub mod filter;
pub mod gemm;
pub mod linalg;
pub mod pool;
pub mod simd;
pub mod strided;
mod transpose;
pub mod window;
