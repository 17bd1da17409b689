//! The identity of weights, which several layers and signatures may share.
//!
//! A method that changes a weight changes it once, for all its users, and goes by the statistics of
//! them all. A copy for each user would be stored in the file.

use std::collections::HashMap;

use crate::model::ir::{Model, NodeKey};
use crate::runtime::ops::LayerView;

/// A weight of one model, numbered in the order of first use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct WeightId(usize);

/// The float weights of a model's layers, as of the call to [`Weights::of`].
pub struct Weights {
    users: Vec<Vec<(NodeKey, LayerView)>>,
    by_layer: HashMap<NodeKey, WeightId>,
}

impl Weights {
    pub fn of(model: &Model) -> Self {
        let mut weights = Self { users: Vec::new(), by_layer: HashMap::new() };
        let mut ids = HashMap::new();
        for (key @ (graph, _), view) in LayerView::all(model) {
            let stored = &model[graph][view.weights];
            let identity = (stored.buffer_key(), &stored.shape, view.axis, view.groups);
            let id = *ids.entry(identity).or_insert_with(|| {
                weights.users.push(Vec::new());
                WeightId(weights.users.len() - 1)
            });
            weights.users[id.0].push((key, view));
            weights.by_layer.insert(key, id);
        }
        weights
    }

    /// Each weight with the layers that read it, in execution order.
    pub fn iter(&self) -> impl Iterator<Item = (WeightId, &[(NodeKey, LayerView)])> {
        self.users.iter().enumerate().map(|(index, users)| (WeightId(index), &users[..]))
    }

    pub fn is_shared(&self, layer: NodeKey) -> bool {
        self.by_layer.get(&layer).is_some_and(|id| self.users[id.0].len() > 1)
    }
}
