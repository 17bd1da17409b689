//! The stages that turn a float model into a quantized one. `commands::quantize` calls them in order.

pub mod analysis;
pub mod calibrate;
pub mod lower;
pub mod methods;
pub mod plan;
pub mod request;
pub mod rewrite;
pub mod search;
pub mod tuning;
pub mod weights;
