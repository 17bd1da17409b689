//! What a model is made of: numbers, tensors, the file format's types, and the graph.

pub mod ir;
pub mod numeric;
pub mod schema;
pub mod tensor;
