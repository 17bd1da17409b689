//! The float outputs of layers, before their activations, at a spread of positions.
//!
//! They are what the refit aims at. Positions follow from the sample's number, so the quantized
//! network can be read at the same ones later.

use std::collections::BTreeMap;

use crate::model::ir::NodeKey;
use crate::support::sampling::stratified;

/// Which positions of a layer's output are used.
#[derive(Clone, Copy, Debug)]
pub struct Subsample {
    pub per_sample: usize,
}

impl Subsample {
    /// One position from each of equal stretches of `0..positions`, in rising order.
    pub fn positions(self, sample: usize, positions: usize) -> impl Iterator<Item = usize> {
        stratified(positions, self.per_sample, sample as u64)
    }
}

/// For each sample by its index in the feed, the rows at the positions of the layer's spread.
pub type Trace = BTreeMap<usize, Vec<f32>>;
pub type Traces = BTreeMap<NodeKey, Trace>;
