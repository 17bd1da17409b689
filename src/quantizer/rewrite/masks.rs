//! Narrows attention masks, for models whose scores must be integers.
//!
//! A mask of -1e9 would take up all of a range, where one a little below the scores silences a
//! softmax just as well.

use std::collections::HashSet;

use super::edit::{floats, revised, set_input};
use crate::data::feed::Feed;
use crate::model::ir::{GraphId, Model, ValueId, ValueKey};
use crate::model::numeric::Range;
use crate::model::numeric::masks::MASK;
use crate::model::schema::BuiltinOperator as Op;
use crate::model::tensor::Tensor;
use crate::quantizer::analysis::{MaskOperand, masks};
use crate::runtime::interpreter::{Observer, Program, Worker, runnable};
use crate::runtime::target::Rounding;
use crate::support::error::{Context, Result};
use crate::support::sampling::spread;

/// A score this far below its row's best has no weight in any integer type.
const SILENT: f32 = 12.0;
const SAMPLES: usize = 8;

pub fn has_masks(model: &Model) -> bool {
    model.graphs.iter().any(|graph| !masks(graph).is_empty())
}

pub fn narrow_masks(model: &mut Model, feeds: &[Feed]) -> Result<()> {
    if !has_masks(model) {
        return Ok(());
    }
    let depth = span_of_best_scores(model, feeds)?.width() + SILENT;
    let narrow = |x: f32| if x.abs() >= MASK { depth.min(x.abs()).copysign(x) } else { x };
    for graph in &mut model.graphs {
        for MaskOperand { node, position, constant } in masks(graph) {
            let values = Vec::from_iter(floats(graph, constant).into_iter().flatten().map(narrow));
            let narrowed = revised(graph, constant, &values)?;
            set_input(&mut graph[node], position, narrowed);
        }
    }
    Ok(())
}

/// Where the best scores of the softmaxes' rows lie, in the rows that are not masked throughout.
fn span_of_best_scores(model: &Model, feeds: &[Feed]) -> Result<Range> {
    let inputs = model.graphs().flat_map(|(id, graph)| {
        let softmaxes = graph.nodes().filter(|(_, node)| node.code == Op::SOFTMAX);
        softmaxes.filter_map(move |(_, node)| Some((id, node.input(0)?)))
    });
    let mut observer = BestScores { values: inputs.collect(), span: Range::ZERO };
    let program = Program::new(&runnable(model), Rounding::Reference);
    for feed in feeds {
        let mut worker = Worker::default();
        for index in spread(feed.len(), SAMPLES) {
            program
                .run(&mut worker, feed.entry.graph, feed.sample(index)?, &mut observer)
                .at(|| feed.describe(index))?;
        }
    }
    Ok(observer.span)
}

struct BestScores {
    values: HashSet<ValueKey>,
    span: Range,
}

impl Observer for BestScores {
    fn value(&mut self, graph: GraphId, value: ValueId, tensor: &mut Tensor) -> Result<()> {
        if let (Ok(scores), Some(&width)) = (tensor.values::<f32>(), tensor.shape().last())
            && self.values.contains(&(graph, value))
        {
            let best =
                scores.chunks(width.max(1)).map(|row| row.iter().copied().fold(f32::MIN, f32::max));
            self.span = self.span.union(Range::of(best.filter(|&score| score > -MASK / 2.0)));
        }
        Ok(())
    }
}
