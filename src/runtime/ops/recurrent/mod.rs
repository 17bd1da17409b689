//! The fused recurrent operators: LSTM, RNN and SVDF, in float, hybrid and integer forms.
//!
//! Each family says where its operands are and how they make a cell. [`sequence`] runs cells over
//! time, and [`lower`] has what quantizing their weights and state takes.

mod lower;
pub mod lstm;
mod lstm_integer;
mod operands;
pub mod rnn;
mod sequence;
pub mod svdf;
#[cfg(test)]
mod tests;

use super::{Site, Version, activation_bounds};
use crate::model::schema::{ActivationFunctionType, BuiltinOptions, TensorType};
use crate::runtime::kernels::recurrent::float::Activation;
use crate::support::error::Result;

/// The options of any recurrent operator.
#[derive(Clone, Copy, Default)]
struct Options {
    activation: ActivationFunctionType,
    asymmetric: bool,
    time_major: bool,
    merge_outputs: bool,
    cell_clip: f32,
    projection_clip: f32,
    rank: i32,
}

impl Options {
    fn of(site: &Site) -> Self {
        use BuiltinOptions as B;
        macro_rules! read {
            ($table:ident $(, $ours:ident: $theirs:ident)*) => {
                Self {
                    activation: $table.fused_activation_function,
                    asymmetric: $table.asymmetric_quantize_inputs,
                    $($ours: $table.$theirs,)*
                    ..Self::default()
                }
            };
        }
        match &site.node.options {
            B::LSTMOptions(o) => read!(o, cell_clip: cell_clip, projection_clip: proj_clip),
            B::UnidirectionalSequenceLSTMOptions(o) => {
                read!(o, cell_clip: cell_clip, projection_clip: proj_clip, time_major: time_major)
            }
            B::BidirectionalSequenceLSTMOptions(o) => read!(
                o, cell_clip: cell_clip, projection_clip: proj_clip, time_major: time_major,
                merge_outputs: merge_outputs
            ),
            B::RNNOptions(o) => read!(o),
            B::SequenceRNNOptions(o) => read!(o, time_major: time_major),
            B::BidirectionalSequenceRNNOptions(o) => {
                read!(o, time_major: time_major, merge_outputs: merge_outputs)
            }
            B::SVDFOptions(o) => read!(o, rank: rank),
            _ => Self::default(),
        }
    }

    fn activation(self) -> Result<Activation> {
        match self.activation {
            ActivationFunctionType::TANH => Ok(Activation::Tanh),
            other => activation_bounds(other).map(Activation::Clamp),
        }
    }
}

fn has_type(site: &Site, position: usize, dtype: TensorType) -> bool {
    site.optional_input(position).is_some_and(|value| value.dtype == dtype)
}

/// Whether float data meet integer weights. In every family, input 2 holds weights.
fn is_hybrid(site: &Site) -> bool {
    has_type(site, 0, TensorType::FLOAT32) && !has_type(site, 2, TensorType::FLOAT32)
}

fn hybrid_version(site: &Site, symmetric: Version, asymmetric: Version) -> Version {
    match (is_hybrid(site), Options::of(site).asymmetric) {
        (false, _) => Version::FIRST,
        (true, false) => symmetric,
        (true, true) => asymmetric,
    }
}
