//! The plain recurrent operators: one step, a sequence, and a sequence in both directions.

use super::lower::{self, Lowering};
use super::operands::Weights;
use super::sequence::{self, Direction};
use super::{Options, hybrid_version, is_hybrid};
use crate::model::schema::BuiltinOperator as Op;
use crate::runtime::kernels::recurrent::float::{Feedback, Gate};
use crate::runtime::ops::violation::miscomputes_if;
use crate::runtime::ops::{Compute, Descriptor, Kernel, Site, Violation, v};
use crate::runtime::target::Backends;
use crate::support::error::Result;

/// Where the operands of one direction are. The recurrent weights, the bias and the state follow
/// the input weights.
#[derive(Clone, Copy)]
struct Positions {
    weights: usize,
    extra_weights: usize,
}

const FORWARD: Positions = Positions { weights: 1, extra_weights: 10 };
const BACKWARD: Positions = Positions { weights: 5, extra_weights: 11 };
const SECOND_INPUT: usize = 9;

const fn rnn(code: Op, prepare: fn(&Site) -> Result<Kernel>) -> Descriptor {
    Descriptor::new(code, prepare)
        .refusals(|site, compute| {
            let limits = limits(site, compute == Compute::Dynamic);
            [limits, lower::refusals(site, &[0, SECOND_INPUT])].concat()
        })
        .violations(|site| [limits(site, is_hybrid(site)), lower::violations(site)].concat())
        .lower_state(|graph, node, compute, _| {
            let matrices = |at: Positions| [at.weights, at.weights + 1, at.extra_weights];
            Lowering::new(graph, node).hybrid(compute, [FORWARD, BACKWARD].map(matrices).concat())
        })
        .form_version(|site| hybrid_version(site, v(2, 1, 14), v(3, 2, 3)))
}

pub const OPERATORS: &[Descriptor] = &[
    rnn(Op::RNN, unidirectional),
    rnn(Op::UNIDIRECTIONAL_SEQUENCE_RNN, unidirectional),
    rnn(Op::BIDIRECTIONAL_SEQUENCE_RNN, bidirectional),
];

fn limits(site: &Site, hybrid: bool) -> Vec<Violation> {
    let both_ways = site.node.code == Op::BIDIRECTIONAL_SEQUENCE_RNN;
    let is_wrong = hybrid && both_ways && Options::of(site).time_major;
    miscomputes_if(is_wrong, Backends::LITERT, "it is time-major, and has integer weights")
}

fn unidirectional(site: &Site) -> Result<Kernel> {
    sequence::prepare(site, |weights| Ok(vec![direction(weights, FORWARD, false)?]), &[0])
}

fn bidirectional(site: &Site) -> Result<Kernel> {
    let both = |w: &Weights| Ok(vec![direction(w, FORWARD, false)?, direction(w, BACKWARD, true)?]);
    sequence::prepare(site, both, &[0, SECOND_INPUT])
}

fn direction(weights: &Weights, at: Positions, backwards: bool) -> Result<Direction<f32>> {
    let [units, inputs] = weights.size(at.weights)?;
    let (input, extra) =
        sequence::ports(weights, backwards, SECOND_INPUT, [at.weights, at.extra_weights])?;
    let cell = Box::new(Gate {
        input: weights.matrix(at.weights, [units, inputs])?,
        extra: extra
            .map(|port| weights.matrix(at.extra_weights, [units, port.width]))
            .transpose()?,
        feedback: Feedback::Full(weights.matrix(at.weights + 1, [units, units])?),
        peephole: None,
        norm: None,
        bias: weights.real_bias(at.weights + 2, units)?,
        activation: weights.node.options.activation()?,
    });
    Ok(Direction { cell, input, extra, width: units, hidden: Some(at.weights + 3), memory: None })
}
