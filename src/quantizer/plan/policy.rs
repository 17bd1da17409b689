//! What is asked of one model, in the terms that planning needs.

use std::collections::{BTreeMap, BTreeSet};

use super::Choice;
use crate::model::ir::{NodeKey, ValueKey};
use crate::model::numeric::Range;
use crate::quantizer::request::Io;
use crate::quantizer::tuning::Tuning;
use crate::runtime::ops::{Compute, Granularity, WeightType};
use crate::runtime::target::TargetProfile;

/// What operators compute in, and how far they may depart from that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// Float, on weights that are stored in fewer bits.
    WeightOnly,
    /// Float, which each layer quantizes as it runs.
    Dynamic,
    /// int8 wherever its ranges are known and it holds, and dynamic elsewhere.
    Mixed,
    /// This integer type wherever there is a kernel, and float elsewhere.
    Static(Compute),
    /// No float: this integer type, or if none is given, int8 with int16 where that needs it.
    IntegerOnly(Option<Compute>),
}

impl Mode {
    /// The arithmetic of an operator that nothing speaks against.
    pub fn compute(self) -> Compute {
        match self {
            Self::WeightOnly => Compute::Float,
            Self::Dynamic => Compute::Dynamic,
            Self::Mixed | Self::IntegerOnly(None) => Compute::Int8,
            Self::Static(compute) | Self::IntegerOnly(Some(compute)) => compute,
        }
    }

    /// Whether activations must have fixed scales, whatever that costs.
    pub fn is_static(self) -> bool {
        matches!(self, Self::Static(_) | Self::IntegerOnly(_))
    }

    pub fn is_integer_only(self) -> bool {
        matches!(self, Self::IntegerOnly(_))
    }

    /// The arithmetic that an operator may be raised to, where its own is too coarse.
    pub fn finer(self) -> Option<Compute> {
        match self {
            Self::WeightOnly | Self::Dynamic | Self::Mixed => Some(Compute::Float),
            Self::IntegerOnly(None) => Some(Compute::Int16),
            Self::Static(_) | Self::IntegerOnly(Some(_)) => None,
        }
    }
}

#[derive(Clone)]
pub struct Policy {
    pub target: &'static TargetProfile,
    pub mode: Mode,
    pub weights: WeightType,
    pub granularity: Granularity,
    pub io: Io,
    pub tuning: Tuning,
    /// Nodes whose form the user chose.
    pub fixed: BTreeMap<NodeKey, Choice>,
    /// Layers that get at least 8 bits, as no measurement would show what fewer do.
    pub unmeasured: BTreeSet<NodeKey>,
    /// Ranges that the user chose.
    pub ranges: BTreeMap<ValueKey, Range>,
    /// Factors by which some values need more range than they were seen to take.
    pub headroom: BTreeMap<ValueKey, f32>,
}
