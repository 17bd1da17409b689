//! Sorts samples into groups of near-duplicates, so that they count for what they really show.

use rayon::prelude::*;

use crate::data::feed::{Feed, Fingerprint};
use crate::model::ir::{GraphId, Model, ValueId};
use crate::model::tensor::Tensor;
use crate::runtime::interpreter::{Program, Worker, has_resources, prune, runnable};
use crate::runtime::ops;
use crate::runtime::target::Rounding;
use crate::support::error::{Context, Result};
use crate::support::sampling::stratified;

/// The pairs of neighbours that are looked at first. If they are all unlike each other, so are
/// nearly all samples, and the rest need not be read.
const SPOT_CHECKS: usize = 16;
/// The latest groups that a sample is compared with, so that time stays linear.
const MOST_COMPARED: usize = 512;
/// A longer vector is a signal, not a row of a table.
const MOST_FEATURES: usize = 4096;

/// The groups among `indices`, in the order of their first members.
pub fn distinct_groups(model: &Model, feed: &Feed, indices: &[usize]) -> Result<Vec<Vec<usize>>> {
    let apart = || indices.iter().map(|&index| vec![index]).collect();
    // With state, equal inputs still show something new.
    if has_resources(model, feed.entry.graph) {
        return Ok(apart());
    }
    let reader = Reader { feed, first_layer: first_layer(model, feed.entry.graph) };
    let pairs = Vec::from_iter(indices.chunks(2));
    let spots =
        Vec::from_iter(stratified(pairs.len(), SPOT_CHECKS, 0).flat_map(|at| pairs[at]).copied());
    if reader.groups(&spots)?.len() == spots.len() { Ok(apart()) } else { reader.groups(indices) }
}

struct Reader<'a> {
    feed: &'a Feed,
    first_layer: Option<Program>,
}

impl Reader<'_> {
    fn groups(&self, indices: &[usize]) -> Result<Vec<Vec<usize>>> {
        let mut groups = Vec::<Vec<usize>>::new();
        let mut leaders = Vec::<Vec<Fingerprint>>::new();
        for batch in indices.chunks(MOST_COMPARED) {
            let read = |worker: &mut Worker, &index: &usize| self.fingerprints(worker, index);
            let prints: Vec<_> = batch.par_iter().map_init(Worker::default, read).collect();
            for (&index, prints) in batch.iter().zip(prints) {
                let prints = prints?;
                let is_near =
                    |&group: &usize| leaders[group].iter().zip(&prints).all(|(a, b)| a.is_near(b));
                if let Some(group) = (0..groups.len()).rev().take(MOST_COMPARED).find(is_near) {
                    groups[group].push(index);
                } else {
                    groups.push(vec![index]);
                    leaders.push(prints);
                }
            }
        }
        Ok(groups)
    }

    fn fingerprints(&self, worker: &mut Worker, index: usize) -> Result<Vec<Fingerprint>> {
        let mut tensors: Vec<Tensor> = self.feed.sample(index)?;
        if let Some(program) = &self.first_layer {
            let outputs = program.run(worker, self.feed.entry.graph, tensors.clone(), &mut ());
            tensors.extend(outputs.at(|| self.feed.describe(index))?);
        }
        Ok(tensors.iter().map(Fingerprint::of).collect())
    }
}

/// The model up to its first layer, if it takes rows of a table. Their columns may be in any unit,
/// so that only the model knows which differences are large.
fn first_layer(model: &Model, id: GraphId) -> Option<Program> {
    let is_row = |&input: &ValueId| {
        let input = &model[id][input];
        input.is_float() && input.len() <= MOST_FEATURES && input.shape.contains(&input.len())
    };
    if !model[id].inputs.iter().any(is_row) {
        return None;
    }
    let mut model = runnable(model);
    let graph = &mut model[id];
    let (_, layer) = graph
        .nodes()
        .find(|(_, node)| ops::descriptor(node).is_some_and(|known| known.layer.is_some()))?;
    graph.outputs = layer.outputs.clone();
    prune(graph);
    Some(Program::new(&model, Rounding::Reference))
}
