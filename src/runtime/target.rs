//! The runtimes that a file may be meant for.

use serde::{Deserialize, Serialize};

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
    pub const ALL: Self = Self::all();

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

impl Target {
    /// The back ends that must run every operator. What Vela leaves falls to TFLite Micro.
    pub(crate) fn backends(self) -> Backends {
        match self {
            Self::Litert => Backends::LITERT,
            Self::Micro | Self::EthosU => Backends::MICRO,
        }
    }

    pub(crate) fn rounding(self) -> Rounding {
        if self == Self::Litert { Rounding::Reference } else { Rounding::Micro }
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
