//! The three LSTM operators: one step, a sequence, and a sequence in both directions.

use super::lower::{self, Lowering};
use super::operands::Weights;
use super::sequence::{self, Direction, Port};
use super::{Options, has_type, hybrid_version, is_hybrid, lstm_integer};
use crate::model::numeric::Range;
use crate::model::schema::{
    ActivationFunctionType, BuiltinOperator as Op, LSTMKernelType, LSTMOptions, TensorType,
};
use crate::runtime::kernels::recurrent::Gates;
use crate::runtime::kernels::recurrent::float::{Activation, Feedback, Gate, Lstm, Projection};
use crate::runtime::ops::violation::{Effect, miscomputes_if};
use crate::runtime::ops::{Compute, Descriptor, Kernel, Site, Violation, v};
use crate::runtime::target::Backends;
use crate::support::error::{Result, ensure, unsupported};

const EMBEDDED: Backends = Backends::MICRO.union(Backends::ETHOS_U);

pub const OPERATORS: &[Descriptor] = &[
    lstm(Op::LSTM)
        .int8(Backends::LITERT, v(1, 2, 2))
        .form_version(|site| hybrid_version(site, v(3, 1, 14), v(4, 2, 3))),
    // LiteRT cannot even load a file with the version that is meant for int16.
    lstm(Op::UNIDIRECTIONAL_SEQUENCE_LSTM)
        .float(Backends::CPU)
        .int8(Backends::ALL, v(1, 2, 4))
        .int16(Backends::MICRO, v(1, 2, 13))
        .form_version(|site| hybrid_version(site, v(2, 1, 14), v(3, 2, 3))),
    Descriptor::new(Op::BIDIRECTIONAL_SEQUENCE_LSTM, bidirectional)
        .refusals(|site, _| lower::refusals(site, &[0, SECOND_INPUT]))
        .violations(bidirectional_violations)
        .lower_state(|graph, node, compute, _| {
            let weights =
                [FORWARD, BACKWARD].iter().flat_map(Positions::weights).collect::<Vec<_>>();
            Lowering::new(graph, node).hybrid(compute, weights)
        })
        .form_version(|site| hybrid_version(site, v(2, 1, 14), v(3, 2, 3))),
];

const fn lstm(code: Op) -> Descriptor {
    Descriptor::new(code, unidirectional).refusals(refusals).violations(violations).lower_state(
        |graph, node, compute, ranges| match compute.is_integer() {
            true => lstm_integer::lower(Lowering::new(graph, node), ranges),
            false => Lowering::new(graph, node).hybrid(compute, ONLY.weights()),
        },
    )
}

/// Where the operands of one direction are. Gates are numbered input, forget, candidate, output.
pub(super) struct Positions {
    first: usize,
    pub hidden: usize,
    norms: Option<usize>,
    extras: Option<usize>,
}

pub(super) const ONLY: Positions =
    Positions { first: 1, hidden: 18, norms: Some(20), extras: None };
const FORWARD: Positions = Positions { first: 1, hidden: 35, norms: None, extras: Some(40) };
const BACKWARD: Positions = Positions { first: 18, hidden: 37, norms: None, extras: Some(44) };
const SECOND_INPUT: usize = 39;

impl Positions {
    pub fn input(&self, gate: usize) -> usize {
        self.first + gate
    }

    pub fn feedback(&self, gate: usize) -> usize {
        self.first + 4 + gate
    }

    pub fn peephole(&self, gate: usize) -> Option<usize> {
        [Some(8), Some(9), None, Some(10)][gate].map(|offset| self.first + offset)
    }

    pub fn bias(&self, gate: usize) -> usize {
        self.first + 11 + gate
    }

    pub fn norm(&self, gate: usize) -> Option<usize> {
        self.norms.map(|first| first + gate)
    }

    fn extra(&self, gate: usize) -> Option<usize> {
        self.extras.map(|first| first + gate)
    }

    pub fn projection(&self) -> usize {
        self.first + 15
    }

    pub fn projection_bias(&self) -> usize {
        self.first + 16
    }

    pub fn memory(&self) -> usize {
        self.hidden + 1
    }

    /// All that the hybrid form stores as int8.
    fn weights(&self) -> impl Iterator<Item = usize> {
        let extras = (0..4).filter_map(|gate| self.extra(gate));
        (self.input(0)..self.bias(0)).chain([self.projection()]).chain(extras)
    }

    /// The widths of the input, the memory and the output.
    pub fn widths(&self, weights: &Weights) -> Result<[usize; 3]> {
        let [cells, inputs] = weights.size(self.input(1))?;
        let projection = weights.optional(Some(self.projection()), |at| weights.size(at))?;
        Ok([inputs, cells, projection.map_or(cells, |[outputs, _]| outputs)])
    }
}

fn unidirectional(site: &Site) -> Result<Kernel> {
    if site.options::<LSTMOptions>().kernel_type != LSTMKernelType::FULL {
        return Err(unsupported!("the basic LSTM kernel cannot be run; convert the model again"));
    }
    if !has_type(site, 0, TensorType::FLOAT32) {
        ensure!(site.node.intermediates.len() != 12, "an LSTM with 8-bit gates cannot be run");
        return sequence::prepare(
            site,
            |weights| Ok(vec![lstm_integer::direction(weights)?]),
            &[0],
        );
    }
    sequence::prepare(site, |weights| Ok(vec![direction(weights, &ONLY, false)?]), &[0])
}

fn bidirectional(site: &Site) -> Result<Kernel> {
    let both =
        |w: &Weights| Ok(vec![direction(w, &FORWARD, false)?, direction(w, &BACKWARD, true)?]);
    sequence::prepare(site, both, &[0, SECOND_INPUT])
}

fn direction(weights: &Weights, at: &Positions, backwards: bool) -> Result<Direction<f32>> {
    let [inputs, cells, outputs] = at.widths(weights)?;
    let options = weights.node.options;
    let (input, extra) = match at.extra(1) {
        Some(extra) => sequence::ports(weights, backwards, SECOND_INPUT, [at.input(1), extra])?,
        None => (Port { position: 0, width: inputs }, None),
    };
    let vector = |position| weights.reals(position, &[cells]);
    let gate = |gate: usize| -> Result<Gate> {
        let feedback = match weights.inputs.get(at.feedback(gate))?.shape() {
            [_] => Feedback::Diagonal(vector(at.feedback(gate))?),
            _ => Feedback::Full(weights.matrix(at.feedback(gate), [cells, outputs])?),
        };
        let extra = at.extra(gate).zip(extra);
        Ok(Gate {
            input: weights.matrix(at.input(gate), [cells, inputs])?,
            extra: extra.map(|(at, port)| weights.matrix(at, [cells, port.width])).transpose()?,
            feedback,
            peephole: weights.optional(at.peephole(gate), vector)?,
            norm: weights.optional(at.norm(gate), vector)?,
            bias: vector(at.bias(gate))?,
            activation: if gate == 2 { options.activation()? } else { Activation::Logistic },
        })
    };
    let projection = |position| {
        Ok(Projection {
            weights: weights.matrix(position, [outputs, cells])?,
            bias: weights.real_bias(at.projection_bias(), outputs)?,
            bounds: clip(options.projection_clip),
        })
    };
    let cell = Box::new(Lstm {
        gates: Gates::build(!weights.has(at.input(0)), gate)?,
        memory_bounds: clip(options.cell_clip),
        projection: weights.optional(Some(at.projection()), projection)?,
    });
    let memory = Some(Port { position: at.memory(), width: cells });
    Ok(Direction { cell, input, extra, width: outputs, hidden: Some(at.hidden), memory })
}

pub(super) fn clip(most: f32) -> Range {
    if most > 0.0 { Range { min: -most, max: most } } else { Range::ALL }
}

fn has(site: &Site, position: Option<usize>) -> bool {
    position.and_then(|position| site.optional_input(position)).is_some_and(|v| v.len() > 0)
}

/// What the node has that some back ends lack in the given form.
fn limits(site: &Site, compute: Compute) -> Vec<Violation> {
    let integer_only = if compute.is_integer() { Backends::ALL } else { EMBEDDED };
    let diagonal = site.optional_input(ONLY.feedback(1)).is_some_and(|v| v.shape.len() == 1);
    let projects = has(site, Some(ONLY.projection()));
    let tanh = Options::of(site).activation == ActivationFunctionType::TANH;
    Violation::among(
        Effect::Fails,
        [
            (compute == Compute::Dynamic, EMBEDDED, "it has integer weights and float data"),
            (!has(site, Some(ONLY.input(0))), EMBEDDED, "its input and forget gates are coupled"),
            (has(site, ONLY.peephole(1)), EMBEDDED, "it has peepholes"),
            (projects, EMBEDDED, "it has a projection"),
            // LiteRT's integer kernel takes the width of the output for that of the peepholes.
            (
                projects && has(site, ONLY.peephole(1)),
                integer_only,
                "it has peepholes and a projection",
            ),
            (has(site, ONLY.norm(1)), EMBEDDED, "it has layer norms"),
            (diagonal, integer_only, "its recurrent weights are diagonal"),
            (!tanh, integer_only, "its activation is not TANH"),
        ],
    )
}

fn refusals(site: &Site, compute: Compute) -> Vec<Violation> {
    let mut refusals = [limits(site, compute), lower::refusals(site, &[0])].concat();
    if compute.is_integer() && has(site, ONLY.norm(1)) {
        refusals
            .push(Violation::fails(Backends::ALL, "the inputs of its layer norms have no ranges"));
    }
    if site.options::<LSTMOptions>().kernel_type != LSTMKernelType::FULL {
        refusals.push(Violation::fails(Backends::ALL, "it uses the basic kernel"));
    }
    refusals
}

fn violations(site: &Site) -> Vec<Violation> {
    let mut violations = lower::violations(site);
    violations.extend(match (has_type(site, 0, TensorType::FLOAT32), is_hybrid(site)) {
        (true, false) => limits(site, Compute::Float),
        (true, true) => limits(site, Compute::Dynamic),
        (false, _) => [limits(site, Compute::Int8), lstm_integer::violations(site)].concat(),
    });
    violations
}

/// LiteRT looks for each sequence's state as far apart as the rows of the merged output.
fn bidirectional_violations(site: &Site) -> Vec<Violation> {
    let Options { merge_outputs, time_major, .. } = Options::of(site);
    let batched = site.optional_input(0).is_some_and(|input| input.shape.first() > Some(&1));
    let misplaced = merge_outputs && !time_major && batched;
    let reason = "it merges its outputs for several sequences that are not time-major";
    [lower::violations(site), miscomputes_if(misplaced, Backends::LITERT, reason)].concat()
}
