//! SVDF: a bank of filters, each the product of one over features and one over time.

use super::lower::{self, Lowering};
use super::operands::{Weights, centred_codes};
use super::sequence::{self, Direction, Port};
use super::{Options, has_type, hybrid_version, is_hybrid};
use crate::model::ir::ValueId;
use crate::model::numeric::fixed_point::Multiplier;
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::schema::{
    ActivationFunctionType as Activation, BuiltinOperator as Op, TensorType,
};
use crate::runtime::kernels::recurrent::{Cell, float, integer};
use crate::runtime::ops::site::sound_affine;
use crate::runtime::ops::violation::Effect;
use crate::runtime::ops::{Compute, Descriptor, Kernel, Site, Violation, v};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure, invalid};

const FEATURES: usize = 1;
const TIME: usize = 2;
const BIAS: usize = 3;
const MEMORY: usize = 4;

pub const OPERATORS: &[Descriptor] = &[Descriptor::new(Op::SVDF, prepare)
    .float(Backends::CPU)
    .int8(Backends::CPU, v(3, 2, 2))
    .form_version(|site| hybrid_version(site, v(2, 1, 14), v(4, 2, 3)))
    .refusals(|site, compute| [limits(site, compute), lower::refusals(site, &[0])].concat())
    .violations(violations)
    .lower_state(|graph, node, compute, ranges| match compute.is_integer() {
        true => lower_integer(Lowering::new(graph, node), ranges),
        false => Lowering::new(graph, node).hybrid(compute, [FEATURES, TIME]),
    })];

/// Integer kernels apply no activation. The output's range does a RELU's work.
fn limits(site: &Site, compute: Compute) -> Vec<Violation> {
    let integer = compute.is_integer();
    let activation = Options::of(site).activation;
    Violation::among(
        Effect::Fails,
        [
            (compute == Compute::Dynamic, Backends::MICRO, "it has integer weights and float data"),
            (
                integer && activation != Activation::RELU,
                Backends::LITERT,
                "its activation is not RELU",
            ),
            (integer && activation == Activation::TANH, Backends::MICRO, "its activation is TANH"),
        ],
    )
}

fn violations(site: &Site) -> Vec<Violation> {
    let compute = match (has_type(site, 0, TensorType::FLOAT32), is_hybrid(site)) {
        (true, false) => Compute::Float,
        (true, true) => Compute::Dynamic,
        (false, _) => Compute::Int8,
    };
    let narrow = (has_type(site, MEMORY, TensorType::INT8), Backends::LITERT, "its state is int8");
    [limits(site, compute), lower::violations(site), Violation::among(Effect::Fails, [narrow])]
        .concat()
}

fn prepare(site: &Site) -> Result<Kernel> {
    match has_type(site, 0, TensorType::FLOAT32) {
        true => sequence::prepare(site, float_direction, &[0]),
        false => sequence::prepare(site, integer_direction, &[0]),
    }
}

struct Sizes {
    inputs: usize,
    filters: usize,
    depth: usize,
    rank: usize,
    units: usize,
}

impl Sizes {
    fn of(weights: &Weights) -> Result<Self> {
        let [filters, inputs] = weights.size(FEATURES)?;
        let [_, depth] = weights.size(TIME)?;
        let rank = weights.node.options.rank.max(0) as usize;
        ensure!(
            filters.is_multiple_of(rank),
            "{filters} filters do not divide by a rank of {rank}"
        );
        Ok(Self { inputs, filters, depth, rank, units: filters / rank })
    }

    fn directions<T>(&self, cell: impl Cell<T> + 'static) -> Vec<Direction<T>> {
        vec![Direction {
            cell: Box::new(cell),
            input: Port { position: 0, width: self.inputs },
            extra: None,
            width: self.units,
            hidden: None,
            memory: Some(Port { position: MEMORY, width: self.filters * self.depth }),
        }]
    }
}

fn float_direction(weights: &Weights) -> Result<Vec<Direction<f32>>> {
    let sizes @ Sizes { inputs, filters, depth, rank, units } = Sizes::of(weights)?;
    Ok(sizes.directions(float::Svdf {
        features: weights.matrix(FEATURES, [filters, inputs])?,
        time: weights.reals(TIME, &[filters, depth])?,
        depth,
        rank,
        bias: weights.real_bias(BIAS, units)?,
        activation: weights.node.options.activation()?,
    }))
}

fn integer_direction(weights: &Weights) -> Result<Vec<Direction<i16>>> {
    let sizes @ Sizes { inputs, filters, depth, rank, units } = Sizes::of(weights)?;
    let node = weights.node;
    let memory_scale = weights.node.scale(MEMORY)?;
    let ratio = memory_scale * node.scale(TIME)? / sound_affine(&node.output)?.scale;
    let multiplier = Multiplier::new(ratio.into());
    Ok(sizes.directions(integer::Svdf {
        features: weights.dense(
            (FEATURES, [filters, inputs]),
            None,
            [node.scale(0)?, memory_scale],
        )?,
        memory_codes: centred_codes(node.input(MEMORY)?)?,
        time: weights.codes(TIME, &[filters, depth])?,
        depth,
        rank,
        bias: weights.bias_codes(Some(BIAS), units)?,
        output: integer::Rescaling { multiplier, codes: centred_codes(&node.output)? },
    }))
}

fn lower_integer(mut lowering: Lowering, ranges: &dyn Fn(ValueId) -> Option<Range>) -> Result<()> {
    let site = lowering.site();
    let seen = site.node.input(MEMORY).and_then(ranges);
    let seen = seen.ok_or_else(|| invalid!("the range of its state is not known"))?;
    // Sixteen bits can spare one, for values beyond those of the samples.
    let memory = Affine::symmetric(seen, Codes::signed(15));

    // An output sums in 32 bits: half of them for its products with the memory, half for its bias.
    let time = lowering.reals(TIME)?.unwrap_or_default();
    let depth = site.input(TIME)?.shape.last().copied().unwrap_or(1);
    let span = depth.saturating_mul(Options::of(&site).rank.max(1) as usize).max(1);
    let weight =
        time.chunks(span).map(|unit| unit.iter().map(|w| w.abs()).sum()).fold(0.0, f32::max);
    let least = (weight / 32768.0).max(lowering.least_scale(BIAS, memory.scale)?);

    lowering.weights(FEATURES, TensorType::INT8, 0.0)?;
    if let Some(scale) = lowering.weights(TIME, TensorType::INT16, least)? {
        lowering.bias(BIAS, TensorType::INT32, memory.scale * scale)?;
    }
    lowering.state(MEMORY, TensorType::INT16, memory)
}
