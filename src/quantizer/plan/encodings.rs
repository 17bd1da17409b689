//! The type, scale and zero point at every port of an integer operator.
//!
//! A value is written with the parameters that suit it, and a reader that needs others gets them
//! by requantizing. Only a sole reader may impose its range on the producer.

use std::collections::{BTreeMap, HashMap};

use super::pins::{constant_range, pin};
use super::ties::{End, tied_ranges};
use super::{CalibratedModel, Forms, Policy, RangeRule, Sensitivity, has_integers};
use crate::model::ir::{Graph, GraphId, Links, Node, NodeId, NodeKey, ValueId, ValueKey};
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::schema::{BuiltinOperator as Op, SoftmaxOptions, TensorType};
use crate::quantizer::analysis::{real_inputs, real_outputs};
use crate::quantizer::calibrate::{Profile, Statistics};
use crate::runtime::interpreter::is_control_flow;
use crate::runtime::kernels::lanes;
use crate::runtime::ops::{self, Class, Compute, Form, LayerView, Scales, activation_bounds};
use crate::support::error::{Result, invalid};

/// XNNPACK refuses a layer's multiplier from 256 on. The rest is room for a refit.
const MOST_MULTIPLIER: f32 = 16.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Encoding {
    pub dtype: TensorType,
    pub affine: Affine,
}

impl Encoding {
    pub fn covering(range: Range, dtype: TensorType) -> Self {
        // Any scale holds a constant zero; an ordinary one keeps the next layer's bias exact.
        let range = if range.width() > 1e-12 { range } else { Range { min: 0.0, max: 1.0 } };
        let affine = match dtype {
            TensorType::INT16 => Affine::symmetric(range, Codes::INT16),
            TensorType::UINT8 => Affine::asymmetric(range, Codes::UINT8),
            _ => Affine::asymmetric(range, Codes::INT8),
        };
        Self { dtype, affine }
    }

    pub fn codes(self) -> Codes {
        self.dtype.codes().unwrap_or(Codes::INT8)
    }

    pub fn range(self) -> Range {
        self.affine.range(self.codes())
    }

    /// The same real numbers in another type.
    fn retyped(self, dtype: TensorType) -> Self {
        let shifted = |by| Self {
            dtype,
            affine: Affine::new(self.affine.scale, self.affine.zero_point + by),
        };
        match (self.dtype, dtype) {
            (from, to) if from == to => self,
            (TensorType::INT8, TensorType::UINT8) => shifted(128),
            (TensorType::UINT8, TensorType::INT8) => shifted(-128),
            _ => Self::covering(self.range(), dtype),
        }
    }

    fn with_least_scale(self, least: f32) -> Self {
        Self { affine: Affine::new(self.affine.scale.max(least), self.affine.zero_point), ..self }
    }
}

#[derive(Clone, Default)]
pub struct Encodings {
    /// The outputs of integer nodes.
    pub written: BTreeMap<ValueKey, Encoding>,
    /// The data inputs of integer nodes, by position.
    pub read: BTreeMap<(NodeKey, usize), Encoding>,
    /// The inputs and outputs of graphs that become integers.
    pub borders: BTreeMap<ValueKey, Encoding>,
}

impl Encodings {
    pub fn new(calibrated: &CalibratedModel, policy: &Policy, forms: &Forms) -> Result<Self> {
        let CalibratedModel { model, statistics, rule, .. } = calibrated;
        let unneeded = Sensitivity::default();
        let sensitivity =
            if has_integers(forms) { calibrated.sensitivity(&policy.tuning)? } else { &unneeded };
        let mut encodings = Self::default();
        // State that is clipped stays wrong, so it gets room and is never cut.
        let unclipped = RangeRule { clips: false, ..*rule };
        let range_of = |profile: &Profile| {
            unclipped.range(profile, &[], Range::ALL, &policy.tuning).union(profile.range())
        };
        for (end, range) in tied_ranges(model, forms, statistics, range_of) {
            let encoding = Encoding::covering(range, policy.mode.compute().dtype());
            match end {
                End::Read(node, position) => encodings.read.insert((node, position), encoding),
                End::Written(key) => encodings.written.insert(key, encoding),
                End::Border(key) => encodings.borders.insert(key, encoding),
                End::Variable(..) => None,
            };
        }
        let entries = Vec::from_iter(model.entries().into_iter().map(|entry| entry.graph));
        for (id, graph) in model.graphs() {
            let links = graph.links();
            let imposed = HashMap::new();
            let encodings = &mut encodings;
            let mut encoder = Encoder {
                id,
                graph,
                links,
                policy,
                forms,
                statistics,
                sensitivity,
                rule: *rule,
                imposed,
                encodings,
            };
            encoder.impose_ranges();
            graph.order.iter().try_for_each(|&at| encoder.encode(at))?;
            if entries.contains(&id) {
                encoder.encode_borders()?;
            }
        }
        Ok(encodings)
    }
}

struct Encoder<'a> {
    id: GraphId,
    graph: &'a Graph,
    links: Links,
    policy: &'a Policy,
    forms: &'a Forms,
    statistics: &'a Statistics,
    sensitivity: &'a Sensitivity,
    rule: RangeRule,
    /// The encodings that sole readers want of values.
    imposed: HashMap<ValueId, Encoding>,
    encodings: &'a mut Encodings,
}

impl Encoder<'_> {
    fn integer_form(&self, at: NodeId) -> Option<Form> {
        self.forms
            .get(&(self.id, at))
            .map(|choice| choice.form)
            .filter(|form| form.compute.is_integer())
    }

    /// Passes each range backwards through the operators that only select, where clipping the
    /// input is the same as clipping the output.
    fn impose_ranges(&mut self) {
        for (&(id, value), &encoding) in &self.encodings.borders {
            if id == self.id && self.links.readers(value).is_empty() {
                self.imposed.insert(value, encoding);
            }
        }
        for (at, node) in self.graph.nodes().rev() {
            let Some(form) = self.integer_form(at) else { continue };
            let inputs = real_inputs(self.graph, node);
            let dtype = form.compute.dtype();
            for &(position, input) in &inputs {
                if self.links.sole_reader(input) == Some(at)
                    && !self.is_state(input)
                    && let Some(wanted) = self.wanted_by(at, position, input, dtype)
                {
                    self.imposed.insert(input, wanted);
                }
            }
        }
    }

    /// The encoding that a node would like one of its inputs to be written in.
    fn wanted_by(
        &self,
        at: NodeId,
        position: usize,
        input: ValueId,
        dtype: TensorType,
    ) -> Option<Encoding> {
        let node = &self.graph[at];
        if is_control_flow(node) {
            return self.encodings.read.get(&((self.id, at), position)).copied();
        }
        // XNNPACK is much faster where this operand has no zero point.
        if node.code == Op::BATCH_MATMUL && position == 1 && dtype == TensorType::INT8 {
            let affine = Affine::symmetric(self.own(input, dtype).range(), Codes::INT8);
            return Some(Encoding { dtype, affine });
        }
        let &[output] = &node.outputs[..] else { return None };
        if scales(node) != Scales::Selected || !self.graph[output].is_float() {
            return None;
        }
        let narrows = self.graph[output].len() < self.graph[input].len() || is_clamp(node);
        let is_decided = self.decided(output, dtype).is_some();
        let joins = real_inputs(self.graph, node).len() > 1;
        (narrows || is_decided || joins).then(|| self.own(output, dtype))
    }

    /// The encoding that the file, the user or a reader has settled for a value.
    fn decided(&self, value: ValueId, dtype: TensorType) -> Option<Encoding> {
        let by_user = self
            .policy
            .ranges
            .get(&(self.id, value))
            .map(|&range| Encoding::covering(range, dtype));
        let imposed = self.imposed.get(&value).copied().filter(|imposed| imposed.dtype == dtype);
        by_user
            .or(pin(self.graph, &self.links, value).map(|pinned| pinned.retyped(dtype)))
            .or(imposed)
    }

    /// The best encoding for a value, whoever writes it.
    fn own(&self, value: ValueId, dtype: TensorType) -> Encoding {
        self.decided(value, dtype).unwrap_or_else(|| {
            let range = match self.statistics.get(&(self.id, value)) {
                None => constant_range(self.graph, value),
                Some(profile) if dtype == TensorType::INT16 => self.int16_range(value, profile),
                Some(profile) => self.int8_range(value, profile),
            };
            Encoding::covering(range, dtype)
        })
    }

    fn int16_range(&self, value: ValueId, profile: &Profile) -> Range {
        let usual = self.policy.tuning.int16_headroom * self.rule.room.powf(0.25) as f32;
        let factor = self.policy.headroom.get(&(self.id, value)).copied().unwrap_or(usual);
        let Range { min, max } = profile.range();
        Range { min: min * factor, max: max * factor }
    }

    fn int8_range(&self, value: ValueId, profile: &Profile) -> Range {
        let tuning = &self.policy.tuning;
        let domain = self.domain(value).within(self.possible(value));
        let range = self.rule.range(profile, self.sensitivity.of((self.id, value)), domain, tuning);
        let extremes = profile.range().within(domain);
        let is_input = self.links.producer(value).is_none();
        if self.rule.method.is_some() {
            range
        } else if is_input && range.width() > tuning.input_shrinkage * extremes.width() {
            range.union(extremes)
        } else if self.is_ranked(value) {
            Range { max: range.max.max(extremes.max), ..range }
        } else {
            range
        }
    }

    /// The values that the producer's activation lets through.
    fn possible(&self, value: ValueId) -> Range {
        let activation =
            self.links.producer(value).map(|at| ops::final_activation(&self.graph[at]));
        activation.and_then(|activation| activation_bounds(activation).ok()).unwrap_or(Range::ALL)
    }

    /// The values beyond which all readers give the same result.
    fn domain(&self, value: ValueId) -> Range {
        if self.links.is_output(value) || self.is_state(value) {
            return Range::ALL;
        }
        let of = |&reader: &NodeId| {
            let reader = &self.graph[reader];
            if reader.code == Op::SOFTMAX {
                return self.deciding_scores(value, reader).unwrap_or(Range::ALL);
            }
            ops::descriptor(reader).map_or(Range::ALL, |descriptor| descriptor.domain)
        };
        self.links.readers(value).iter().map(of).reduce(Range::union).unwrap_or(Range::ALL)
    }

    /// The scores that have weight in a softmax, if enough rows were seen to tell.
    fn deciding_scores(&self, value: ValueId, softmax: &Node) -> Option<Range> {
        let profile = self.statistics.get(&(self.id, value)).filter(|profile| {
            profile.rows >= self.policy.tuning.softmax_rows * self.rule.redundancy
        })?;
        let softmax_bounds = profile.softmax_bounds?;
        let beta = softmax.options::<SoftmaxOptions>().beta;
        let margin = (self.policy.tuning.softmax_margin
            + (*self.graph[value].shape.last()? as f32).ln())
            / beta;
        let scores = Range {
            min: softmax_bounds.weakest_winner - margin,
            max: softmax_bounds.strongest_loser.max(softmax_bounds.weakest_winner) + margin,
        };
        (beta > 0.0 && self.rule.clips && self.rule.method.is_none())
            .then(|| scores.union(Range::ZERO))
    }

    /// Whether the value is also the state of the recurrent operator that writes it.
    fn is_state(&self, value: ValueId) -> bool {
        let producer = self.links.producer(value).and_then(|at| ops::descriptor(&self.graph[at]));
        producer.is_some_and(|descriptor| descriptor.lower_state.is_some())
    }

    /// Whether the largest elements may be picked from the value, so that clipping would tie them.
    fn is_ranked(&self, value: ValueId) -> bool {
        let ranks = |&reader: &NodeId| ops::is(&self.graph[reader], Class::RANKS);
        self.links.is_output(value) || self.links.readers(value).iter().any(ranks)
    }

    /// The encoding in which a value reaches a reader that takes any.
    fn arriving(&self, value: ValueId, dtype: TensorType) -> Encoding {
        let key = (self.id, value);
        let border = match self.links.producer(value) {
            Some(_) => None,
            None => self.encodings.borders.get(&key),
        };
        match self.encodings.written.get(&key).or(border) {
            Some(&written) if written.dtype == dtype || dtype == TensorType::INT16 => {
                written.retyped(dtype)
            }
            _ => self.own(value, dtype),
        }
    }

    fn encode(&mut self, at: NodeId) -> Result<()> {
        let graph = self.graph;
        let node = &self.graph[at];
        let Some(form) = self.integer_form(at) else { return Ok(()) };
        if is_control_flow(node) {
            return Ok(());
        }
        let inputs = real_inputs(graph, node);
        let dtype = form.compute.dtype();
        let mut read = Vec::from_iter(inputs.iter().map(|&(position, input)| {
            let is_slope = node.code == Op::PRELU && position == 1;
            self.arriving(input, if is_slope { TensorType::INT8 } else { dtype })
        }));
        let written = match (scales(node), real_outputs(graph, node).next()) {
            (Scales::Fixed { int8, int16 }, _) => Some(Encoding {
                dtype,
                affine: if form.compute == Compute::Int8 { int8 } else { int16 },
            }),
            (Scales::Free, Some(_)) => None,
            (_, Some(output)) if read.is_empty() || read.iter().any(|other| *other != read[0]) => {
                let shared = self.own(output, dtype);
                read.fill(shared);
                Some(shared)
            }
            _ => {
                // Comparisons of int16 go by the codes.
                let all = read.iter().map(|encoding| encoding.range()).reduce(Range::union);
                if let Some(all) = all
                    && read.iter().any(|other| *other != read[0])
                {
                    read.fill(Encoding::covering(all, dtype));
                }
                read.first().copied()
            }
        };
        for output in real_outputs(graph, node) {
            let encoding = match written {
                Some(encoding) => encoding,
                None => {
                    self.own(output, dtype).with_least_scale(self.least_scale(node, form, &read)?)
                }
            };
            self.encodings.written.insert((self.id, output), encoding);
        }
        for ((position, _), encoding) in inputs.into_iter().zip(read) {
            self.encodings.read.insert(((self.id, at), position), encoding);
        }
        Ok(())
    }

    fn least_scale(&self, node: &Node, form: Form, read: &[Encoding]) -> Result<f32> {
        let scales = Vec::from_iter(read.iter().map(|encoding| encoding.affine.scale));
        if let (Some(view), Some((dtype, _)), &[input]) =
            (LayerView::of(self.graph, node), form.weights, &scales[..])
        {
            let peak = lanes::peak(self.graph[view.weights].tensor()?.values()?);
            return Ok(input * peak / Codes::signed(dtype.bits()).max as f32 / MOST_MULTIPLIER);
        }
        Ok(ops::descriptor(node)
            .map_or(0.0, |descriptor| (descriptor.least_output_scale)(&scales, form.compute)))
    }

    fn encode_borders(&mut self) -> Result<()> {
        let graph = self.graph;
        let io = self.policy.io;
        let borders = graph.inputs.iter().map(|&value| (value, io.inputs));
        for (value, dtype) in borders.chain(graph.outputs.iter().map(|&value| (value, io.outputs)))
        {
            if dtype == TensorType::FLOAT32 || !graph[value].is_float() {
                continue;
            }
            if !self.statistics.contains_key(&(self.id, value)) && !graph[value].is_constant() {
                let name = &graph[value].name;
                return Err(invalid!(
                    "`{name}` has no range, so it cannot be {dtype}; give --calibration samples that reach it, or --range"
                ));
            }
            let inner = if dtype == TensorType::UINT8 { TensorType::INT8 } else { dtype };
            let encoding = self.arriving(value, inner).retyped(dtype);
            self.encodings.borders.entry((self.id, value)).or_insert(encoding);
        }
        Ok(())
    }
}

/// TFLite Micro does not rescale in all clamps, and a finer output scale would gain nothing.
fn is_clamp(node: &Node) -> bool {
    ops::descriptor(node).is_some_and(|descriptor| descriptor.clamp.is_some())
}

fn scales(node: &Node) -> Scales {
    match ops::descriptor(node) {
        Some(descriptor) if !is_clamp(node) => descriptor.scales,
        _ => Scales::Selected,
    }
}
