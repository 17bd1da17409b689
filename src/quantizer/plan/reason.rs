//! Why an operator does not get the form that the others get.

use std::fmt::{self, Display};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    KeptByUser,
    Recipe,
    /// The user asked for float activations.
    Requested,
    NoSamples,
    /// The samples are too few, too alike or wrongly scaled.
    UntrustedSamples,
    NotReached,
    Unknown,
    /// It depends on an operator of this kind, which cannot be run.
    BehindUnknown(String),
    NoKernel,
    /// The target lacks it in any form.
    Absent,
    Refused(String),
    Fragile(&'static str),
    ControlFlow,
    Norm,
    Attention,
    /// A layer beside a norm or attention.
    Transformer,
    Mask,
    FrontEnd,
    Tail,
    LoopState,
    AmongFloats,
    /// Measuring showed that it needs more precision.
    Promoted,
}

impl Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KeptByUser => "kept by --keep-float",
            Self::Recipe => "the recipe says so",
            Self::Requested => "float activations were asked for",
            Self::NoSamples => "there are no samples to set its ranges",
            Self::UntrustedSamples => "the samples do not show its ranges",
            Self::NotReached => "no sample reached it",
            Self::Unknown => "an unknown operator, which is passed through",
            Self::BehindUnknown(kind) => {
                return write!(f, "it lies behind {kind}, which cannot be run to calibrate it");
            }
            Self::NoKernel => "the target has no integer kernel for it",
            Self::Absent => "the target has no kernel for it",
            Self::Refused(reason) => reason,
            Self::Fragile(reason) => reason,
            Self::ControlFlow => "it passes values to subgraphs or variables",
            Self::Norm => "it is part of a norm, or of the stream around one",
            Self::Attention => "it is part of attention",
            Self::Transformer => "it lies beside a norm or attention, where channels differ widely",
            Self::Mask => "it carries a mask, which would take up the whole range",
            Self::FrontEnd => "it leads to a logarithm, which needs the small values",
            Self::Tail => "it ends the model, where int8 would only lose resolution",
            Self::LoopState => "it updates the state of a loop, where rounding errors add up",
            Self::AmongFloats => "its neighbours are float",
            Self::Promoted => "it was measured to cause much of the error",
        })
    }
}
