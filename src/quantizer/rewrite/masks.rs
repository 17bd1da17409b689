//! Narrows attention masks, for models whose scores must be integers.
//!
//! A mask of -1e9 would take up all of a range, where one a little below the scores silences a
//! softmax just as well.

use super::edit::{floats, revised, set_input};
use super::observe::runnable;
use crate::data::feed::Feed;
use crate::model::ir::{GraphId, Model, NodeKey, ValueId, ValueKey};
use crate::model::numeric::Range;
use crate::model::schema::BuiltinOperator as Op;
use crate::model::tensor::Tensor;
use crate::quantizer::calibrate::spread;
use crate::quantizer::plan::{has_weights, real_inputs};
use crate::runtime::interpreter::{Observer, Program, Worker};
use crate::runtime::target::Rounding;
use crate::support::error::{Context, Result};

/// Constants from this magnitude on are masks, if they lead to a softmax.
const MASK: f32 = 1e3;
/// A score this far below its row's best has no weight in any integer type.
const SILENT: f32 = 12.0;
const PROBES: usize = 8;

/// The operands that hold mask values, and the inputs of the softmaxes that they reach.
fn find(model: &Model) -> (Vec<(NodeKey, usize, ValueId)>, Vec<ValueKey>) {
    let mut masks = Vec::new();
    let mut scores = Vec::new();
    for (id, graph) in model.graphs() {
        let mut is_score = vec![false; graph.value_count()];
        for (at, node) in graph.nodes().rev() {
            let passes = !has_weights(graph, node) && node.code != Op::BATCH_MATMUL;
            if node.code == Op::SOFTMAX {
                scores.extend(node.input(0).map(|input| (id, input)));
            } else if !passes || !node.outputs.iter().any(|output| is_score[output.index()]) {
                continue;
            }
            for (position, input) in real_inputs(graph, node) {
                is_score[input.index()] = true;
                if floats(graph, input).is_some_and(|values| values.iter().any(|x| x.abs() >= MASK))
                {
                    masks.push(((id, at), position, input));
                }
            }
        }
    }
    (masks, scores)
}

pub fn has_masks(model: &Model) -> bool {
    !find(model).0.is_empty()
}

pub fn narrow_masks(model: &mut Model, feeds: &[Feed]) -> Result<()> {
    let (masks, scores) = find(model);
    if masks.is_empty() {
        return Ok(());
    }
    let program = Program::new(&runnable(model), Rounding::Reference);
    let mut observer = Scores { values: scores, span: Range::ZERO };
    for feed in feeds {
        let mut worker = Worker::default();
        for index in spread(feed.len(), PROBES) {
            program
                .run(&mut worker, feed.entry.graph, feed.sample(index)?, &mut observer)
                .at(|| feed.describe(index))?;
        }
    }
    let depth = observer.span.width() + SILENT;
    for ((id, at), position, constant) in masks {
        let narrow = |x: f32| if x.abs() >= MASK { depth.copysign(x) } else { x };
        let values = Vec::from_iter(floats(&model[id], constant).into_iter().flatten().map(narrow));
        let narrowed = revised(&mut model[id], constant, &values)?;
        set_input(&mut model[id][at], position, narrowed);
    }
    Ok(())
}

/// Finds how far apart the best scores of rows lie.
struct Scores {
    values: Vec<ValueKey>,
    span: Range,
}

impl Observer for Scores {
    fn value(&mut self, graph: GraphId, value: ValueId, tensor: &mut Tensor) -> Result<()> {
        if let (Ok(scores), Some(&width)) = (tensor.values::<f32>(), tensor.shape().last())
            && self.values.contains(&(graph, value))
        {
            let best =
                scores.chunks(width.max(1)).map(|row| row.iter().copied().fold(f32::MIN, f32::max));
            self.span = self.span.union(Range::of(best.filter(|score| score.abs() < MASK / 2.0)));
        }
        Ok(())
    }
}
