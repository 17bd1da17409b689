//! Numerical loops over slices. Nothing here knows graphs or TFLite's operators.

pub mod boxes;
pub mod broadcast;
pub mod dilated_window;
pub mod elementary;
pub mod filter;
pub mod fixed_math;
pub mod fourier;
pub mod gemm;
pub mod lanes;
pub mod linalg;
pub mod pool;
pub mod recurrent;
pub mod reduce;
pub mod resize;
pub mod simd;
pub mod softmax;
pub mod strided;
pub mod tables;
mod transpose;
pub mod window;
