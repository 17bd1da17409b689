//! The runtimes that a file may be meant for.

use serde::{Deserialize, Serialize};

use crate::model::schema::TensorType;

bitflags::bitflags! {
    /// A set of back ends.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct Backends: u8 {
        /// LiteRT's reference kernels.
        const REFERENCE = 1;
        /// LiteRT's optimized kernels, without a delegate.
        const BUILTIN = 2;
        /// LiteRT by default: XNNPACK, and the optimized kernels for what it leaves.
        const XNNPACK = 4;
        /// TFLite Micro.
        const MICRO = 8;
        /// An Ethos-U NPU, through Vela.
        const ETHOS_U = 16;
    }
}

impl Backends {
    pub const NONE: Self = Self::empty();
    /// All three ways to run LiteRT on a CPU.
    pub const LITERT: Self = Self::REFERENCE.union(Self::BUILTIN).union(Self::XNNPACK);
    pub const CPU: Self = Self::LITERT.union(Self::MICRO);
    /// Listed, so that a new back end does not claim every operator.
    pub const ALL: Self = Self::CPU.union(Self::ETHOS_U);

    /// The members, as users know them.
    pub fn names(self) -> Vec<&'static str> {
        let names = ["LiteRT reference", "LiteRT builtin", "XNNPACK", "TFLite Micro", "Ethos-U"];
        Self::ALL
            .iter()
            .zip(names)
            .filter(|&(member, _)| self.contains(member))
            .map(|(_, name)| name)
            .collect()
    }
}

/// The runtime that a quantized model must compute correctly on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Target {
    /// LiteRT on a CPU: the reference kernels, the builtin kernels and XNNPACK.
    #[default]
    Litert,
    /// TFLite Micro.
    Micro,
    /// Arm's Ethos-U through Vela, with TFLite Micro for what the NPU leaves.
    EthosU,
}

/// All that the quantizer knows of a target. No other code asks which target it has.
#[derive(Debug, PartialEq)]
pub struct TargetProfile {
    /// As messages name it.
    pub name: &'static str,
    /// The back ends that must compute every operator rightly.
    pub kernels: Backends,
    /// A back end that may leave operators to those, but must not fail on them.
    pub accelerator: Backends,
    pub rounding: Rounding,
    /// Whether float files are made for it, so that its users live with the faults that theirs has.
    pub runs_originals: bool,
    /// Whether float operators are ruled out, unless the user keeps them.
    pub is_integer_only: bool,
    /// The default type of inputs and outputs.
    pub borders: TensorType,
    /// The narrowest weights that it takes.
    pub least_weight_bits: u32,
    /// Whether float operators can read weights that are stored in fewer bits.
    pub expands_weights: bool,
    /// Whether its fast path takes weights of under 8 bits in dense layers only.
    pub prefers_dense_layers: bool,
}

const LITERT: TargetProfile = TargetProfile {
    name: "LiteRT",
    kernels: Backends::LITERT,
    accelerator: Backends::NONE,
    rounding: Rounding::Reference,
    runs_originals: true,
    is_integer_only: false,
    borders: TensorType::FLOAT32,
    least_weight_bits: 2,
    expands_weights: true,
    prefers_dense_layers: true,
};

const MICRO: TargetProfile = TargetProfile {
    name: "TFLite Micro",
    kernels: Backends::MICRO,
    accelerator: Backends::NONE,
    rounding: Rounding::Micro,
    runs_originals: false,
    is_integer_only: true,
    borders: TensorType::INT8,
    least_weight_bits: 4,
    expands_weights: false,
    prefers_dense_layers: false,
};

/// What Vela leaves falls to TFLite Micro.
const ETHOS_U: TargetProfile = TargetProfile {
    name: "Ethos-U",
    accelerator: Backends::ETHOS_U,
    least_weight_bits: 8,
    ..MICRO
};

impl TargetProfile {
    /// The profile with the fewest kernels, whose rewrites include those of all others.
    pub const STRICTEST: &Self = &MICRO;
}

impl Target {
    pub(crate) fn profile(self) -> &'static TargetProfile {
        match self {
            Self::Litert => &LITERT,
            Self::Micro => &MICRO,
            Self::EthosU => &ETHOS_U,
        }
    }
}

/// Whose integer rounding the kernels reproduce, bit for bit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Rounding {
    /// LiteRT's reference kernels.
    #[default]
    Reference,
    /// TFLite Micro's portable kernels.
    Micro,
}
