//! Bounds on untrusted input, each well above what real models need. `docs/limits.md` lists them.
//!
//! Fuzzing builds lower a few, so that no time goes to files that are valid but costly.

/// Axes of one tensor.
pub const RANK: usize = 16;
/// Elements of one constant.
pub const CONSTANT_ELEMENTS: usize = 1 << 34;
/// Bytes of one tensor that the interpreter computes.
pub const TENSOR_BYTES: usize = if cfg!(fuzzing) { 1 << 20 } else { 4 << 30 };
/// Bytes of the computed tensors that one call of a graph holds at once.
pub const LIVE_BYTES: usize = 4 * TENSOR_BYTES;
/// How many times the largest tensor that a graph declares a computed one may be, where the file
/// fixes all shapes. The excess is for scratch in wider types.
pub const GROWTH: usize = 16;
/// Bytes of a tensor that is allowed whatever the graph declares.
pub const UNDECLARED_BYTES: usize = 32 << 20;
/// Points of one Fourier transform, along one axis.
pub const FOURIER_LENGTH: usize = 1 << 24;
/// Tensors in a model, and operators in a model.
pub const GRAPH_SIZE: usize = 2_000_000;
/// Sections of one `.litertlm` bundle.
pub const SECTIONS: usize = 4096;
/// Subgraphs calling subgraphs.
pub const NESTING: usize = 64;
/// Subgraph calls, and so loop iterations, for one sample.
pub const CALLS: usize = if cfg!(fuzzing) { 100 } else { 1_000_000 };
/// Bytes of a file that comes through a pipe, and so cannot be mapped.
pub const PIPED_BYTES: u64 = 4 << 30;
/// Bytes of one array in an `.npz` file, once unzipped.
pub const UNZIPPED_BYTES: u64 = 32 << 30;
/// Pixels of one image.
#[cfg(feature = "images")]
pub const IMAGE_PIXELS: u64 = 250_000_000;
/// Files in one folder of samples, with its subfolders.
pub const FOLDER_FILES: usize = 5_000_000;
