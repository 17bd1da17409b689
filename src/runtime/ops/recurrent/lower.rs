//! Quantizes the weights, biases and state of a recurrent node.
//!
//! Each gets a new value, as other nodes may share the old one. Kernels read one scale for each.

use crate::model::ir::{Graph, NodeId, Value};
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::schema::{BuiltinOptions, TensorType};
use crate::model::tensor::Pool;
use crate::runtime::ops::movement::integer_tensor;
use crate::runtime::ops::violation::Effect;
use crate::runtime::ops::{Compute, Site, Violation, descriptor};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure, unsupported};

/// What keeps any recurrent node in float, given the positions of its data.
pub fn refusals(site: &Site, data: &[usize]) -> Vec<Violation> {
    let operands = (0..site.node.inputs.len()).filter(|position| !data.contains(position));
    let mut computed = false;
    let mut shared = false;
    for id in operands.filter_map(|position| site.node.input(position)) {
        let value = &site.graph[id];
        computed |= !value.is_constant() && !value.is_variable && value.len() > 0;
        if value.is_variable {
            let mentions = site.graph.nodes().flat_map(|(_, node)| node.operands());
            let borders = site.graph.inputs.iter().chain(&site.graph.outputs).copied();
            shared |= mentions.chain(borders).filter(|&other| other == id).count() > 1;
        }
    }
    Violation::among(
        Effect::Fails,
        [
            (computed, Backends::ALL, "its weights are not constants"),
            (shared, Backends::ALL, "its state is used elsewhere too"),
        ],
    )
}

/// What any recurrent node of a file can get wrong.
pub fn violations(site: &Site) -> Vec<Violation> {
    let mut operands = site.node.operands().map(|id| &site.graph[id]);
    let per_channel = operands.any(|value| value.is_quantized() && value.affine().is_none());
    Violation::among(
        Effect::Fails,
        [(per_channel, Backends::ALL, "some of its weights have more than one scale")],
    )
}

/// A node that is being rewritten. Methods that take a position do nothing if it is vacant.
pub struct Lowering<'a> {
    graph: &'a mut Graph,
    node: NodeId,
}

impl<'a> Lowering<'a> {
    pub fn new(graph: &'a mut Graph, node: NodeId) -> Self {
        Self { graph, node }
    }

    pub fn site(&self) -> Site<'_> {
        Site::new(self.graph, &self.graph[self.node])
    }

    pub fn options(&mut self) -> &mut BuiltinOptions {
        &mut self.graph[self.node].options
    }

    pub fn reals(&self, position: usize) -> Result<Option<Vec<f32>>> {
        let id = self.graph[self.node].input(position).filter(|&id| self.graph[id].len() > 0);
        let Some(id) = id else { return Ok(None) };
        let reals = self.graph.real_constant(id)?.values::<f32>()?.to_vec();
        ensure!(reals.iter().all(|x| x.is_finite()), "`{}` is not finite", self.graph[id].name);
        Ok(Some(reals))
    }

    fn replace(&mut self, position: usize, value: Value) {
        let id = self.graph.add_value(value);
        self.graph[self.node].inputs[position] = Some(id);
    }

    fn store(
        &mut self,
        position: usize,
        dtype: TensorType,
        scale: f32,
        reals: &[f32],
    ) -> Result<()> {
        let most = dtype.codes().map_or(f64::MAX, |codes| codes.max.into());
        let code = |&x: &f32| (f64::from(x) / f64::from(scale)).round().clamp(-most, most) as i64;
        let old = self.site().input(position)?;
        let codes =
            integer_tensor(dtype, &old.shape, reals.iter().map(code), &mut Pool::default())?;
        let value = Value::constant(old.name.clone(), codes).quantized(Affine::new(scale, 0));
        self.replace(position, value);
        Ok(())
    }

    /// Stores weights as int8 or int16, and returns their scale, which is at least `least`.
    pub fn weights(
        &mut self,
        position: usize,
        dtype: TensorType,
        least: f32,
    ) -> Result<Option<f32>> {
        let Some(reals) = self.reals(position)? else { return Ok(None) };
        let scale = best_scale(&reals, dtype.codes().unwrap_or(Codes::INT8).narrow()).max(least);
        self.store(position, dtype, scale, &reals)?;
        Ok(Some(scale))
    }

    pub fn bias(&mut self, position: usize, dtype: TensorType, scale: f32) -> Result<()> {
        self.reals(position)?.map_or(Ok(()), |reals| self.store(position, dtype, scale, &reals))
    }

    /// The weight scale below which the bias at `position` would take more than 30 bits.
    pub fn least_scale(&self, position: usize, input_scale: f32) -> Result<f32> {
        let bias = Range::of(self.reals(position)?.unwrap_or_default());
        Ok(bias.magnitude() / input_scale / (1 << 30) as f32)
    }

    /// Stores int8 weights with their bias, and says whether there were any.
    pub fn dense(
        &mut self,
        weights: usize,
        bias: usize,
        input_scale: f32,
        bias_type: TensorType,
    ) -> Result<bool> {
        let least = self.least_scale(bias, input_scale)?;
        let Some(scale) = self.weights(weights, TensorType::INT8, least)? else { return Ok(false) };
        self.bias(bias, bias_type, input_scale * scale)?;
        Ok(true)
    }

    pub fn state(&mut self, position: usize, dtype: TensorType, affine: Affine) -> Result<()> {
        let state = Value { dtype, ..self.site().input(position)?.clone() };
        self.replace(position, state.quantized(affine));
        Ok(())
    }

    pub fn intermediates(&mut self, values: impl IntoIterator<Item = Value>) {
        let ids = values.into_iter().map(|value| self.graph.add_value(value)).collect();
        self.graph[self.node].intermediates = ids;
    }

    /// Writes the form with float data, and int8 weights at the given positions. A node that LiteRT
    /// would compute wrongly in that form stays as it is.
    pub fn hybrid(
        mut self,
        compute: Compute,
        weights: impl IntoIterator<Item = usize>,
    ) -> Result<()> {
        use BuiltinOptions as B;
        match compute {
            Compute::Float => return Ok(()),
            Compute::Dynamic => {}
            Compute::Int8 | Compute::Int16 => return Err(unsupported!("it has no integer form")),
        }
        let refusals = descriptor(self.site().node).map(|d| (d.refusals)(&self.site(), compute));
        if refusals.iter().flatten().any(|refusal| refusal.hurts.intersects(Backends::LITERT)) {
            return Ok(());
        }
        for position in weights {
            self.weights(position, TensorType::INT8, 0.0)?;
        }
        match self.options() {
            B::LSTMOptions(o) => o.asymmetric_quantize_inputs = true,
            B::UnidirectionalSequenceLSTMOptions(o) => o.asymmetric_quantize_inputs = true,
            B::BidirectionalSequenceLSTMOptions(o) => o.asymmetric_quantize_inputs = true,
            B::RNNOptions(o) => o.asymmetric_quantize_inputs = true,
            B::SequenceRNNOptions(o) => o.asymmetric_quantize_inputs = true,
            B::BidirectionalSequenceRNNOptions(o) => o.asymmetric_quantize_inputs = true,
            B::SVDFOptions(o) => o.asymmetric_quantize_inputs = true,
            _ => {}
        }
        Ok(())
    }
}

/// The scale with the least squared error, among those that clip the largest weight by up to 6%.
fn best_scale(weights: &[f32], codes: Codes) -> f32 {
    const CANDIDATES: u16 = 32;
    let widest = Affine::symmetric(Range::of(weights.iter().copied()), codes).scale;
    let error = |scale: f32| {
        let affine = Affine::new(scale, 0);
        let off = |&w: &f32| f64::from(w - affine.dequantize(affine.quantize(w, codes)));
        weights.iter().map(|w| off(w).powi(2)).sum::<f64>()
    };
    let scales = (0..CANDIDATES).map(|index| widest * (1.0 - f32::from(index) / 512.0));
    let scored = scales.map(|scale| (error(scale), scale));
    scored.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(widest, |(_, scale)| scale)
}
