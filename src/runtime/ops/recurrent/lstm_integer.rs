//! The integer LSTM: int8 or int16 data, int8 weights, and 16-bit gates and memory.

use super::lower::Lowering;
use super::lstm::{ONLY as AT, clip};
use super::operands::{Weights, centred_codes};
use super::sequence::{Direction, Port};
use crate::model::ir::{Value, ValueId};
use crate::model::numeric::fixed_point::Multiplier;
use crate::model::numeric::{Affine, Codes, Range};
use crate::model::schema::{BuiltinOptions, TensorType};
use crate::runtime::kernels::recurrent::Gates;
use crate::runtime::kernels::recurrent::integer::{
    GATE_FRACTION, Gate, Lstm, Norm, Peephole, Rescaling, step_of,
};
use crate::runtime::ops::violation::Effect;
use crate::runtime::ops::{Site, Violation};
use crate::runtime::target::{Backends, Rounding};
use crate::support::error::{Result, invalid};

/// The fraction bits that the memory may have.
const FRACTIONS: std::ops::RangeInclusive<u32> = 9..=15;
/// The intermediate that describes the hidden values before any projection.
const UNPROJECTED: usize = 4;

fn memory_fraction(scale: f32) -> Option<u32> {
    FRACTIONS.into_iter().find(|&fraction| (scale / step_of(fraction)).log2().abs() < 1e-3)
}

/// The codes that a clip at `most` leaves. The runtimes truncate, and ignore the zero point.
fn clipped(most: f32, scale: f32, codes: Codes) -> Codes {
    let most = codes.clamp((most / scale) as i32);
    if most > 0 { Codes { min: -most, max: most } } else { codes }
}

pub(super) fn direction(weights: &Weights) -> Result<Direction<i16>> {
    let node = weights.node;
    let [inputs, cells, outputs] = AT.widths(weights)?;
    let hidden = node.affine(AT.hidden)?;
    let memory_scale = node.scale(AT.memory())?;
    let memory_fraction = memory_fraction(memory_scale).ok_or_else(|| {
        invalid!(
            "its cell state has the scale {memory_scale}, not a power of two from 2^-15 to 2^-9"
        )
    })?;
    // Only TFLite Micro has a kernel for int16 data.
    let micro = node.rounding == Rounding::Micro || node.output.dtype == TensorType::INT16;
    let mut unprojected = hidden;
    let mut codes = centred_codes(node.input(AT.hidden)?)?;
    let mut projection = None;
    if weights.has(AT.projection()) {
        let centre = |codes: Codes, Affine { zero_point, .. }| Codes {
            min: codes.min.saturating_sub(zero_point),
            max: codes.max.saturating_sub(zero_point),
        };
        unprojected = node.intermediate(UNPROJECTED)?;
        codes = centre(Codes::INT8, unprojected);
        let matrix = (AT.projection(), [outputs, cells]);
        let scales = [unprojected.scale, hidden.scale];
        projection = Some((
            weights.dense(matrix, Some(AT.projection_bias()), scales)?,
            centre(clipped(node.options.projection_clip, hidden.scale, Codes::INT8), hidden),
        ));
    }
    let ratio = f64::from(step_of(30)) / f64::from(unprojected.scale);
    let ratio = if micro { ratio } else { (ratio as f32).into() };
    let cell = Box::new(Lstm {
        gates: Gates::build(!weights.has(AT.input(0)), |index| gate(weights, index))?,
        memory_fraction,
        memory_codes: clipped(node.options.cell_clip, memory_scale, Codes::INT16),
        hidden: Rescaling { multiplier: Multiplier::new(ratio), codes },
        projection,
        micro,
    });
    Ok(Direction {
        cell,
        input: Port { position: 0, width: inputs },
        extra: None,
        width: outputs,
        hidden: Some(AT.hidden),
        memory: Some(Port { position: AT.memory(), width: cells }),
    })
}

fn gate(weights: &Weights, index: usize) -> Result<Gate> {
    let node = weights.node;
    let [inputs, cells, outputs] = AT.widths(weights)?;
    let norm = weights.optional(AT.norm(index), |position| {
        let scale = node.scale(position)?;
        Ok(Norm {
            gains: weights.codes(position, &[cells])?,
            bias: weights.bias_codes(Some(AT.bias(index)), cells)?,
            multiplier: Multiplier::new((scale / step_of(GATE_FRACTION)).into()),
            least_variance: ((10_000.0 * scale) as i32).max(1),
        })
    })?;
    let (scale, bias) = match norm {
        Some(_) => (node.intermediate(index)?.scale, None),
        None => (step_of(GATE_FRACTION), Some(AT.bias(index))),
    };
    let peephole = weights.optional(AT.peephole(index), |position| {
        let ratio = node.scale(AT.memory())? * node.scale(position)? / scale;
        let multiplier = Multiplier::new(ratio.into());
        Ok(Peephole { weights: weights.codes(position, &[cells])?, multiplier })
    })?;
    let input = (AT.input(index), [cells, inputs]);
    let feedback = (AT.feedback(index), [cells, outputs]);
    Ok(Gate {
        input: weights.dense(input, bias, [node.scale(0)?, scale])?,
        feedback: weights.dense(feedback, None, [node.scale(AT.hidden)?, scale])?,
        peephole,
        norm,
    })
}

/// Turns a float LSTM whose input and output are already integers into the integer form.
pub(super) fn lower(
    mut lowering: Lowering,
    ranges: &dyn Fn(ValueId) -> Option<Range>,
) -> Result<()> {
    let site = lowering.site();
    let input = site.input_affine(0)?;
    let output = site.output_affine(0)?;
    let dtype = site.output(0)?.dtype;
    let cell_clip = super::Options::of(&site).cell_clip;
    let bias_type = if dtype == TensorType::INT16 { TensorType::INT64 } else { TensorType::INT32 };
    for gate in 0..4 {
        lowering.dense(AT.input(gate), AT.bias(gate), input.scale, bias_type)?;
        lowering.weights(AT.feedback(gate), TensorType::INT8, 0.0)?;
        if let Some(position) = AT.peephole(gate) {
            lowering.weights(position, TensorType::INT16, 0.0)?;
        }
    }

    // A gate times a tanh lies between -1 and 1.
    let unit = Affine::new(1.0 / 128.0, 0);
    let projects = lowering.dense(AT.projection(), AT.projection_bias(), unit.scale, bias_type)?;
    let name = format!("{}/hidden", lowering.site().output(0)?.name);
    let hidden = Value::new(name, dtype, &[0]).quantized(if projects { unit } else { output });
    // Only a layer norm would read the intermediates of the gates.
    let unread =
        Value::new("", TensorType::INT16, &[0]).quantized(Affine::new(step_of(GATE_FRACTION), 0));
    lowering.intermediates([unread.clone(), unread.clone(), unread.clone(), unread, hidden]);
    // The runtimes misplace this clip unless the zero point is 0, and the codes already end there.
    match lowering.options() {
        BuiltinOptions::LSTMOptions(options) => options.proj_clip = 0.0,
        BuiltinOptions::UnidirectionalSequenceLSTMOptions(options) => options.proj_clip = 0.0,
        _ => {}
    }

    // Sixteen bits can spare one, for sequences that run longer than those of the samples.
    let seen = lowering.site().node.input(AT.memory()).and_then(ranges).unwrap_or(Range::ALL);
    let most = clip(cell_clip).clamp(2.0 * seen.magnitude());
    let fraction = FRACTIONS.rev().find(|&fraction| most <= 32768.0 * step_of(fraction));
    let memory = Affine::new(step_of(fraction.unwrap_or(*FRACTIONS.start())), 0);
    lowering.state(AT.hidden, dtype, output)?;
    lowering.state(AT.memory(), TensorType::INT16, memory)
}

pub(super) fn violations(site: &Site) -> Vec<Violation> {
    let affine = |position| site.optional_input(position).and_then(Value::affine);
    let hidden = affine(AT.hidden);
    let intermediates = &site.node.intermediates;
    if intermediates.len() == 12 {
        return Vec::new();
    }
    let sound_memory = affine(AT.memory())
        .is_some_and(|memory| memory.zero_point == 0 && memory_fraction(memory.scale).is_some());
    let unprojected = intermediates.get(UNPROJECTED).map(|&id| site.graph[id].affine());
    let projects = site.optional_input(AT.projection()).is_some();
    Violation::among(
        Effect::Fails,
        [
            (
                !sound_memory,
                Backends::ALL,
                "its cell state needs a scale from 2^-15 to 2^-9, a power of two",
            ),
            (
                site.output(0).ok().and_then(Value::affine) != hidden,
                Backends::ALL,
                "its output and its hidden state differ in scale or zero point",
            ),
            (intermediates.len() != 5, Backends::LITERT, "it does not have five intermediates"),
            (
                !projects && unprojected.is_some_and(|unprojected| unprojected != hidden),
                Backends::LITERT,
                "its last intermediate and its hidden state differ in scale or zero point",
            ),
        ],
    )
}
