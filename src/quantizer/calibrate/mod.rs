//! Runs the float model on the user's samples, and records what later stages need of each value.

mod bins;
pub mod file;
mod histogram;
mod profile;
mod scan;
mod trace;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

pub use histogram::Histogram;
pub use profile::{Moments, Profile};

pub use trace::{Subsample, Trace, Traces};

use crate::data::feed::Feed;
use crate::model::ir::{GraphId, Model, NodeKey, ValueId, ValueKey};
use crate::model::numeric::Range;
use crate::model::numeric::masks::FILL;
use crate::model::schema::{ActivationFunctionType as Activation, BuiltinOperator};
use crate::model::tensor::Tensor;
use crate::runtime::interpreter::{Observer, Program, runnable};
use crate::runtime::kernels::lanes;
use crate::runtime::ops::{LayerView, activation_bounds};
use crate::runtime::target::Rounding;
use crate::support::error::{Context, Result};
use crate::support::progress::Progress;
use scan::Scan;

/// The numbers that may set a range.
pub const BOUNDED: Range = Range { min: -FILL, max: FILL };

/// The profile of every value that some sample reached.
pub type Statistics = BTreeMap<ValueKey, Profile>;

/// The moments of `len` channels over all of `values` together, if samples reached any.
pub fn pooled_moments(
    statistics: &Statistics,
    values: impl IntoIterator<Item = ValueKey>,
    len: usize,
) -> Option<Vec<Moments>> {
    let values = BTreeSet::from_iter(values);
    let mut profiles =
        values.iter().filter_map(|key| statistics.get(key)).filter(|profile| profile.rows > 0.0);
    let mut pooled = Cow::Borrowed(profiles.next()?);
    for profile in profiles {
        pooled.to_mut().merge(profile);
    }
    Some(pooled.moments(len))
}

/// What to record.
#[derive(Default)]
pub struct Request {
    /// The values to profile; all float values if none.
    pub values: Option<HashSet<ValueKey>>,
    pub histograms: bool,
    /// The layers to trace.
    pub layers: BTreeMap<NodeKey, Subsample>,
}

/// Gathers statistics over any number of feeds. After a rewrite, a new one starts afresh.
pub struct Calibrator {
    program: Program,
    request: Request,
    taps: HashMap<ValueKey, Tap>,
    /// The inputs of softmaxes.
    scores: HashSet<ValueKey>,
    pub statistics: Statistics,
    pub traces: Traces,
}

/// A traced layer, which runs without its activation so that its bare output can be seen.
struct Tap {
    layer: NodeKey,
    rows: usize,
    activation: Range,
}

impl Calibrator {
    pub fn new(model: &Model, request: Request) -> Self {
        let mut unfused = model.clone();
        let mut taps = HashMap::new();
        for &layer @ (graph, node) in request.layers.keys() {
            let stored = &model[graph][node];
            if let (Some(view), Ok(activation)) =
                (LayerView::of(&model[graph], stored), activation_bounds(stored.activation()))
            {
                unfused[graph][node].set_activation(Activation::NONE);
                taps.insert((graph, view.output), Tap { layer, rows: view.rows, activation });
            }
        }
        let program = Program::new(&runnable(&unfused), Rounding::Reference);
        let scores = model.graphs().flat_map(|(id, graph)| {
            let softmaxes = graph.nodes().filter(|(_, node)| node.code == BuiltinOperator::SOFTMAX);
            softmaxes.filter_map(move |(_, node)| Some((id, node.input(0)?)))
        });
        let scores = scores.collect();
        Self {
            program,
            request,
            taps,
            scores,
            statistics: Statistics::new(),
            traces: Traces::new(),
        }
    }

    /// Runs the samples at `indices`. Layers are traced on those in `traced`, which is sorted.
    pub fn run(
        &mut self,
        feed: &Feed,
        indices: &[usize],
        traced: &[usize],
        progress: &dyn Progress,
    ) -> Result<()> {
        let Self { program, request, taps, scores, statistics, traces } = self;
        let graph = feed.entry.graph;
        program.for_each_sample(
            graph,
            indices.len(),
            |worker, at| {
                let index = indices[at];
                let inputs = feed.sample(indices[at])?;
                let traced = traced.binary_search(&index).is_ok().then_some(index);
                let mut recorder =
                    Recorder { request, taps, scores, traced, record: Record::default() };
                let outputs = program
                    .run(worker, graph, inputs, &mut recorder)
                    .at(|| feed.describe(index))?;
                outputs.into_iter().for_each(|output| worker.pool.recycle(output));
                Ok(recorder.record)
            },
            |at, record| {
                for (key, scan) in record.scans.iter().filter(|(_, scan)| scan.rows > 0) {
                    statistics.entry(*key).or_default().add(scan);
                }
                for (key, histogram) in &record.histograms {
                    if let Some(profile) = statistics.get_mut(key) {
                        profile.histogram.get_or_insert_default().merge(histogram);
                    }
                }
                for (layer, rows) in record.rows {
                    traces.entry(layer).or_default().insert(indices[at], rows);
                }
                progress.step()
            },
        )
    }
}

/// What one sample showed.
#[derive(Default)]
struct Record {
    scans: HashMap<ValueKey, Scan>,
    histograms: HashMap<ValueKey, Histogram>,
    rows: Vec<(NodeKey, Vec<f32>)>,
}

struct Recorder<'a> {
    request: &'a Request,
    taps: &'a HashMap<ValueKey, Tap>,
    scores: &'a HashSet<ValueKey>,
    /// The sample's index, if it is traced.
    traced: Option<usize>,
    record: Record,
}

impl Observer for Recorder<'_> {
    fn value(&mut self, graph: GraphId, value: ValueId, tensor: &mut Tensor) -> Result<()> {
        let key = (graph, value);
        if let Some(&Tap { layer, rows, activation }) = self.taps.get(&key) {
            if let Some(sample) = self.traced {
                let outputs: &[f32] = tensor.values()?;
                let positions = self.request.layers[&layer].positions(sample, outputs.len() / rows);
                let picked = Vec::from_iter(positions.map(|at| &outputs[at * rows..][..rows]));
                self.record.rows.push((layer, picked.concat()));
            }
            if activation != Range::ALL {
                lanes::update(tensor.cast_mut(), move |x| activation.clamp(x));
            }
        }
        if let Ok(values) = tensor.values::<f32>()
            && self.request.values.as_ref().is_none_or(|wanted| wanted.contains(&key))
        {
            let scan = self.record.scans.entry(key).or_default();
            scan.add(tensor.shape(), values);
            if self.scores.contains(&key) {
                scan.add_scores(tensor.shape(), values);
            }
            if self.request.histograms {
                self.record.histograms.entry(key).or_default().add(values, scan.channels);
            }
        }
        Ok(())
    }
}
