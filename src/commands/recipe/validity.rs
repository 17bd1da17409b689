//! Which configurations litert-quantizer accepts for which operator.
//!
//! This decides what a `*` rule reaches, so it follows that tool rather than what runtimes can do.

use super::rule::{ANY, Algorithm, Config, Kind, Rule};
use crate::model::ir::Node;
use crate::model::schema::BuiltinOperator as Op;
use crate::runtime::ops::{Compute, Form, Granularity, WeightType};

/// What a rule can be about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operation {
    Builtin(Op),
    Input,
    Output,
}

const RENAMED: [(&str, Operation); 4] = [
    ("INPUT", Operation::Input),
    ("OUTPUT", Operation::Output),
    ("CONV_2D_TRANSPOSE", Operation::Builtin(Op::TRANSPOSE_CONV)),
    ("CUSTOM_OP", Operation::Builtin(Op::CUSTOM)),
];

const DENSE: Op = Op::FULLY_CONNECTED;
const TABLE: Op = Op::EMBEDDING_LOOKUP;
const LAYERS: &[Op] =
    &[DENSE, Op::CONV_2D, Op::DEPTHWISE_CONV_2D, Op::TRANSPOSE_CONV, Op::BATCH_MATMUL, TABLE];

#[rustfmt::skip]
const INT8_AND_INT16: &[Op] = &[
    Op::ADD, Op::AVERAGE_POOL_2D, Op::BROADCAST_TO, Op::CONCATENATION, Op::DIV,
    Op::DYNAMIC_UPDATE_SLICE, Op::EQUAL, Op::GATHER, Op::GATHER_ND, Op::GELU, Op::LOGISTIC,
    Op::MAXIMUM, Op::MAX_POOL_2D, Op::MEAN, Op::MIRROR_PAD, Op::MUL, Op::NOT_EQUAL, Op::PACK,
    Op::PAD, Op::PADV2, Op::REDUCE_MIN, Op::RELU, Op::RESHAPE, Op::RESIZE_BILINEAR,
    Op::RESIZE_NEAREST_NEIGHBOR, Op::RSQRT, Op::SELECT, Op::SELECT_V2, Op::SLICE, Op::SOFTMAX,
    Op::SPLIT, Op::SQRT, Op::STABLEHLO_COMPOSITE, Op::STRIDED_SLICE, Op::SUB, Op::SUM, Op::TANH,
    Op::TRANSPOSE, Op::UNPACK,
];
const INT8_ONLY: &[Op] = &[Op::HARD_SWISH, Op::SPACE_TO_DEPTH, Op::SQUARED_DIFFERENCE];

impl Operation {
    pub fn of(node: &Node) -> Self {
        Self::Builtin(node.code)
    }

    pub fn named(name: &str) -> Option<Self> {
        let builtins = Op::NAMED.iter().map(|&(name, code)| (name, Self::Builtin(code)));
        RENAMED.into_iter().chain(builtins).find(|named| named.0 == name).map(|named| named.1)
    }

    pub fn name(self) -> String {
        match (RENAMED.iter().find(|named| named.1 == self), self) {
            (None, Self::Builtin(code)) => code.to_string(),
            (named, _) => named.map_or(ANY, |named| named.0).to_owned(),
        }
    }

    /// Whether litert-quantizer knows it, so that `*` stands for it.
    pub fn is_listed(self) -> bool {
        let Self::Builtin(code) = self else { return true };
        [LAYERS, INT8_AND_INT16, INT8_ONLY].iter().any(|list| list.contains(&code))
    }
}

impl Rule {
    /// Whether the rule can decide on `operation`, which its own operation covers.
    pub fn is_valid_for(&self, operation: Operation) -> bool {
        let Some(config) = &self.op_config else { return true };
        let Ok(Form { compute, weights: Some(weights) }) = config.form() else { return false };
        let code = match operation {
            _ if config.skip_checks || !operation.is_listed() => return true,
            Operation::Builtin(code) => Some(code),
            Operation::Input | Operation::Output => None,
        };
        let is_half = weights.0 == WeightType::Fp16;
        self.algorithm_key.serves(code)
            && is_half == (self.algorithm_key == Algorithm::FloatCasting)
            && (is_half || accepts(code, config, compute, weights))
    }
}

impl Algorithm {
    fn serves(self, code: Option<Op>) -> bool {
        let among = |codes: &[Op]| code.is_some_and(|code| codes.contains(&code));
        match self {
            Self::None | Self::MinMax | Self::Octav => true,
            Self::Mse | Self::FloatCasting => among(LAYERS) && !among(&[Op::BATCH_MATMUL]),
            Self::Gptq | Self::Oscar => among(&[DENSE]),
            Self::Hadamard | Self::DecomposedHadamard => among(&[DENSE, TABLE]),
            Self::Recovery => among(&[DENSE, Op::CONV_2D, TABLE]),
        }
    }
}

/// Whether integer weights are accepted for an operator, or for a border if `code` is none.
fn accepts(
    code: Option<Op>,
    config: &Config,
    compute: Compute,
    (stored, granularity): (WeightType, Granularity),
) -> bool {
    use {Compute::*, WeightType as W};
    let among = |codes: &[Op]| code.is_some_and(|code| codes.contains(&code));
    let sound_activations = config.activations.as_ref().is_none_or(|numbers| {
        let sound = match numbers.dtype {
            Kind::Uint => code.is_none() && !numbers.symmetric,
            _ => numbers.symmetric || compute == Int8,
        };
        sound && numbers.granularity().is_ok_and(|found| found == Granularity::Tensor)
    });
    let sound_weights = config.weights.symmetric || compute == Float || !among(LAYERS);
    let listed = match (compute, stored, granularity) {
        (Dynamic, W::Int4, Granularity::Block(_)) => among(&[DENSE, TABLE]),
        (Dynamic, W::Int2, Granularity::Block(_)) => among(&[DENSE]),
        (_, _, Granularity::Block(_)) => false,
        (Dynamic | Float, W::Int8, _) => among(LAYERS),
        (Dynamic, ..) => among(&[DENSE, Op::CONV_2D, TABLE]),
        (Float, W::Int4, _) => among(&[DENSE, Op::CONV_2D, Op::BATCH_MATMUL, TABLE]),
        // An operator without weights takes any that are not in blocks.
        (Int8 | Int16, ..) if !among(LAYERS) => compute == Int8 || !among(INT8_ONLY),
        (Int8 | Int16, W::Int8, _) => !among(&[TABLE]),
        (Int8 | Int16, W::Int4, _) => among(&[DENSE, Op::CONV_2D]),
        _ => false,
    };
    sound_activations && sound_weights && listed && config.explicit_dequantize == (compute == Float)
}
