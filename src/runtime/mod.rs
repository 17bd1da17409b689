//! What operators compute, which runtimes compute them rightly, and an interpreter that matches those.

pub mod interpreter;
pub mod kernels;
pub mod ops;
pub mod target;
