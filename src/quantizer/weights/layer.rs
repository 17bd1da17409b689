//! One layer with integer weights: the bounds on its scales, and its constants as stored.

use std::borrow::Cow;

use bytes::Bytes;
use half::f16;
use half::vec::HalfFloatVecExt;

use super::{Grid, PackedConstant};
use crate::model::ir::{Graph, Model, NodeKey, Quantization, Value};
use crate::model::numeric::{Affine, packing};
use crate::model::schema::TensorType;
use crate::model::tensor::{Store, Tensor};
use crate::quantizer::analysis::Weights;
use crate::quantizer::calibrate::{Moments, Statistics, pooled_moments};
use crate::quantizer::plan::{Encodings, Forms};
use crate::runtime::kernels::lanes::peak;
use crate::runtime::ops::{Compute, Form, Granularity, LayerKind, LayerView, Site, WeightType};
use crate::support::error::Result;

/// Leaves an int32 accumulator room for the products beside the bias.
const MOST_INT32_BIAS: f32 = (1 << 29) as f32;
/// Ethos-U holds 40 bits of an int64 bias.
const MOST_INT64_BIAS: f32 = (1_u64 << 37) as f32;
/// Fixed-point multipliers below this lose their bits.
const LEAST_MULTIPLIER: f32 = 1e-9;
/// The int16 kernels overflow from here on, and XNNPACK refuses twice as much.
const MOST_MULTIPLIER: f32 = 128.0;

#[derive(Clone, Copy)]
pub struct PlannedLayer<'a> {
    pub key: NodeKey,
    pub graph: &'a Graph,
    pub view: LayerView,
    pub compute: Compute,
    pub grid: Grid,
    /// The parameters of an integer layer's input and output.
    pub ends: Option<[Affine; 2]>,
}

/// Packed codes in the order of the file, and their scales row by row.
#[derive(Clone)]
pub struct Rounded {
    data: Bytes,
    scales: Scales,
}

#[derive(Clone)]
enum Scales {
    Listed(Vec<f32>),
    /// As float16, with the block size.
    Blocks(Bytes, usize),
}

impl Rounded {
    /// `scales` has at least one for every row.
    pub fn new(data: Bytes, mut scales: Vec<f32>, grid: Grid, store: &Store) -> Result<Self> {
        let scales = match grid.granularity {
            Granularity::Block(size) => {
                let halves = Vec::<f16>::from_f32_slice(&scales);
                Scales::Blocks(
                    store.keep(2 * halves.len(), [bytemuck::cast_slice::<f16, u8>(&halves)])?,
                    size,
                )
            }
            Granularity::Tensor => Scales::Listed(scales.drain(..1).collect()),
            Granularity::Channel => Scales::Listed(scales),
        };
        Ok(Self { data, scales })
    }
}

impl<'a> PlannedLayer<'a> {
    /// The users of each weight that becomes integers. Those that need another grid are listed apart.
    pub fn by_weight(model: &'a Model, forms: &Forms, encodings: &Encodings) -> Vec<Vec<Self>> {
        let planned = |&(key @ (id, _), view): &(NodeKey, LayerView)| {
            let Form { compute, weights } = forms.get(&key)?.form;
            let (dtype, granularity) = weights.filter(|(dtype, _)| *dtype != WeightType::Fp16)?;
            let read = encodings.read.get(&(key, view.layer.input));
            let written = encodings.written.get(&(id, view.output));
            let ends = read.zip(written).map(|(input, output)| [input.affine, output.affine]);
            Some(Self {
                key,
                graph: &model[id],
                view,
                compute,
                grid: Grid::new(dtype, granularity),
                ends,
            })
        };
        let mut all = Vec::new();
        for (_, users) in Weights::of(model).iter() {
            let mut users = Vec::from_iter(users.iter().filter_map(planned));
            while let Some(grid) = users.first().map(|user| user.grid) {
                all.push(users.extract_if(.., |user| user.grid == grid).collect());
            }
        }
        all
    }

    pub fn source(&self) -> &'a Value {
        &self.graph[self.view.weights]
    }

    /// Whether the layer has a bias, or gains one that costs it nothing in speed.
    pub fn takes_bias(&self) -> bool {
        self.view.is_affine(self.graph)
            && (self.view.bias.is_some()
                || self.compute.is_integer()
                || self.view.kind() != LayerKind::Dense)
    }

    /// The bias that the layer's constants start from: zeros if it takes none.
    pub fn constant_bias(&self) -> Result<Vec<f32>> {
        if self.takes_bias() {
            self.view.bias_values(self.graph)
        } else {
            Ok(vec![0.0; self.view.rows])
        }
    }

    /// For each row, the least scale at which the kernel's integers hold this bias.
    pub fn least_scales(&self, bias: &[f32]) -> Vec<f32> {
        let Some([input, output]) = self.ends else { return vec![0.0; self.view.rows] };
        let most = if self.compute == Compute::Int16 { MOST_INT64_BIAS } else { MOST_INT32_BIAS };
        bias.iter()
            .map(|b| (b.abs() / most).max(LEAST_MULTIPLIER * output.scale) / input.scale)
            .collect()
    }

    /// Whether the kernels hold this bias and these scales, of which each row has at least one.
    pub fn accepts(&self, scales: &[f32], bias: &[f32]) -> bool {
        let most = self
            .ends
            .map_or(f32::MAX, |[input, output]| MOST_MULTIPLIER * output.scale / input.scale);
        scales.iter().all(|&scale| scale < most)
            && scales.iter().zip(self.least_scales(bias)).all(|(&scale, least)| scale > least / 2.0)
    }

    /// The scales of weights that already lie on this grid, as after training for it.
    pub fn trained_scales(&self) -> Option<Vec<f32>> {
        let trained = self.source().quantization.as_deref()?;
        let rows = self.view.rows;
        let scales = match (self.grid.granularity, &trained.scales[..]) {
            (Granularity::Tensor, &[scale]) => vec![scale],
            (Granularity::Channel, &[scale]) => vec![scale; rows],
            (Granularity::Channel, all) if all.len() == rows && trained.axis == self.view.axis => {
                all.to_vec()
            }
            _ => return None,
        };
        let tensor = self.source().tensor().ok()?;
        let matrix = self.view.matrix(&tensor).ok()?;
        let most = self.grid.codes.max as f32 + 0.5;
        let mut pairs = matrix.as_slice()?.chunks(self.view.columns()).zip(scales.iter().cycle());
        let fits = pairs.all(|(row, scale)| scale.is_normal() && peak(row) < most * scale);
        (fits && trained.zero_points.iter().all(|&zero| zero == 0)).then_some(scales)
    }

    /// The moments of each input channel over some users of one weight, if samples reached any.
    pub fn input_moments(users: &[Self], statistics: &Statistics) -> Option<Vec<Moments>> {
        let affine = users.iter().filter(|user| user.view.is_affine(user.graph));
        let inputs = affine.map(|user| (user.key.0, user.view.input));
        pooled_moments(statistics, inputs, users.first()?.view.input_channels())
    }

    /// For each tap, the share of positions at which it reads the input and not padding.
    pub fn tap_shares(&self) -> Vec<f32> {
        let site = Site::new(self.graph, &self.graph[self.key.1]);
        let kind = self.view.kind();
        let image = if kind == LayerKind::Transposed { self.view.output } else { self.view.input };
        let slides = match self.graph[image].shape[..] {
            [_, height, width, _] if self.view.taps > 1 || kind == LayerKind::Transposed => {
                kind.slides(&site, [height, width]).ok()
            }
            _ => None,
        };
        let Some([down, across]) = slides.map(|slides| {
            slides.map(|slide| {
                let positions =
                    if kind == LayerKind::Transposed { slide.input } else { slide.output };
                let inside = |tap| (0..slide.output).filter_map(|at| slide.source(at, tap)).count();
                Vec::from_iter(
                    (0..slide.taps).map(|tap| inside(tap) as f32 / positions.max(1) as f32),
                )
            })
        }) else {
            return vec![1.0; self.view.taps];
        };
        down.iter().flat_map(|y| across.iter().map(move |x| x * y)).collect()
    }

    /// Codes in the order of the matrix, made ready for the file.
    pub fn pack(&self, codes: Vec<i8>) -> Vec<u8> {
        pack(&self.view.stored_order(&self.source().shape, codes), self.grid.dtype)
    }

    pub fn weights(&self, rounded: &Rounded) -> Result<PackedConstant> {
        let source = self.source();
        let plain = Value::new(source.name.clone(), self.grid.dtype.dtype(), &source.shape);
        let value = Value { data: Some(rounded.data.clone()), ..plain };
        Ok(match &rounded.scales {
            Scales::Listed(scales) => {
                let axis = if scales.len() > 1 { self.view.axis } else { 0 };
                value.quantized(Quantization::symmetric(scales.clone(), axis)).into()
            }
            Scales::Blocks(data, size) => {
                let name = format!("{}_scales", source.name);
                let shape = [self.view.rows, self.view.columns() / size];
                let scales = Value {
                    data: Some(data.clone()),
                    ..Value::new(name, TensorType::FLOAT16, &shape)
                };
                PackedConstant { value, blocks: Some((scales, *size)) }
            }
        })
    }

    /// The layer's constants by position.
    pub fn parameters(
        &self,
        rounded: &Rounded,
        bias: &[f32],
    ) -> Result<Vec<(usize, PackedConstant)>> {
        let mut parameters = vec![(self.view.layer.weights, self.weights(rounded)?)];
        if let Some(position) = self.view.layer.bias
            && self.takes_bias()
        {
            parameters.push((position, self.bias(bias, &rounded.scales)?.into()));
        }
        Ok(parameters)
    }

    fn bias(&self, bias: &[f32], weight_scales: &Scales) -> Result<Value> {
        let name: Cow<str> = match self.view.bias {
            Some(bias) => (*self.graph[bias].name).into(),
            None => format!("{}_bias", self.source().name).into(),
        };
        let (Some([input, _]), Scales::Listed(weight_scales)) = (self.ends, weight_scales) else {
            return Ok(Value::constant(name, Tensor::new(&[bias.len()], bias)?));
        };
        let scales = Vec::from_iter(weight_scales.iter().map(|scale| scale * input.scale));
        let steps = bias
            .iter()
            .zip(scales.iter().cycle())
            .map(|(&b, &s)| (f64::from(b) / f64::from(s)).round());
        let tensor = match self.compute {
            Compute::Int16 => Tensor::new(&[bias.len()], &Vec::from_iter(steps.map(|x| x as i64))),
            _ => Tensor::new(&[bias.len()], &Vec::from_iter(steps.map(|x| x as i32))),
        };
        Ok(Value::constant(name, tensor?).quantized(Quantization::symmetric(scales, 0)))
    }
}

pub fn pack(codes: &[i8], dtype: WeightType) -> Vec<u8> {
    let bits = dtype.bits() as usize;
    let mut packed = vec![0; (codes.len() * bits).div_ceil(8)];
    crate::runtime::kernels::simd::vectorized(
        #[inline(always)]
        || packing::pack(codes, bits, &mut packed),
    );
    packed
}
