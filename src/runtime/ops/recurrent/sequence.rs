//! Runs cells over time, forwards and backwards, and hands their state back to the interpreter.

use std::sync::OnceLock;

use super::operands::{Declared, Weights, centred};
use crate::model::ir::Value;
use crate::model::schema::TensorType;
use crate::model::tensor::{Element, Pool, Shape, Tensor};
use crate::runtime::kernels::recurrent::{Cell, Step};
use crate::runtime::ops::movement::join::concatenate;
use crate::runtime::ops::site::sound_affine;
use crate::runtime::ops::{Inputs, Kernel, Outputs, Site, kernel};
use crate::support::error::{Result, ensure, invalid};

/// A cell, and the operands that it works on.
pub struct Direction<T> {
    pub cell: Box<dyn Cell<T>>,
    pub input: Port,
    pub extra: Option<Port>,
    /// The width of the output.
    pub width: usize,
    /// The position of the state that holds the last output.
    pub hidden: Option<usize>,
    pub memory: Option<Port>,
}

/// An input, and how many of its values belong to one step of one sequence.
#[derive(Clone, Copy)]
pub struct Port {
    pub position: usize,
    pub width: usize,
}

/// What cells compute in.
pub trait Number: Element + Default {
    fn load(tensor: &Tensor, value: &Value) -> Result<Vec<Self>>;
    fn store(tensor: Tensor, value: &Value, pool: &mut Pool) -> Result<Tensor>;
}

impl Number for f32 {
    fn load(tensor: &Tensor, _: &Value) -> Result<Vec<Self>> {
        Ok(tensor.values()?.to_vec())
    }

    fn store(tensor: Tensor, _: &Value, _: &mut Pool) -> Result<Tensor> {
        Ok(tensor)
    }
}

impl Number for i16 {
    fn load(tensor: &Tensor, value: &Value) -> Result<Vec<Self>> {
        centred(tensor, sound_affine(value)?.zero_point)
    }

    fn store(mut tensor: Tensor, value: &Value, pool: &mut Pool) -> Result<Tensor> {
        let zero_point = sound_affine(value)?.zero_point as i16;
        tensor.cast_mut::<i16>().iter_mut().for_each(|x| *x = x.wrapping_add(zero_point));
        if value.dtype != TensorType::INT8 {
            return Ok(tensor);
        }
        let mut narrow = pool.tensor(TensorType::INT8, tensor.shape())?;
        narrow
            .cast_mut::<i8>()
            .iter_mut()
            .zip(tensor.cast::<i16>())
            .for_each(|(a, &b)| *a = b as i8);
        pool.recycle(tensor);
        Ok(narrow)
    }
}

/// The kernel of a node whose weights make one direction, or a forward and a backward one.
pub fn prepare<T: Number>(
    site: &Site,
    build: fn(&Weights) -> Result<Vec<Direction<T>>>,
    data_positions: &[usize],
) -> Result<Kernel> {
    let is_fixed = |position: usize| {
        let value = site.optional_input(position);
        data_positions.contains(&position) || value.is_none_or(|v| v.is_constant() || v.is_variable)
    };
    let fixed_weights = (0..site.node.inputs.len()).all(is_fixed);
    let node = Declared::new(site)?;
    let cache = OnceLock::new();
    kernel(move |inputs, pool| {
        let build = || build(&Weights { node: &node, inputs });
        match fixed_weights {
            true => {
                run(cache.get_or_init(build).as_ref().map_err(Clone::clone)?, &node, inputs, pool)
            }
            false => run(&build()?, &node, inputs, pool),
        }
    })
}

/// How the rows of an input, one for each step of each sequence, are ordered.
#[derive(Clone, Copy)]
struct Timeline {
    sequences: usize,
    steps: usize,
    time_major: bool,
}

impl Timeline {
    fn new(shape: &[usize], time_major: bool) -> Result<Self> {
        let (sequences, steps) = match *shape {
            [sequences, _] => (sequences, 1),
            [steps, sequences, _] if time_major => (sequences, steps),
            [sequences, steps, _] => (sequences, steps),
            _ => return Err(invalid!("its input has the shape {shape:?}, not 2 or 3 axes")),
        };
        Ok(Self { sequences, steps, time_major })
    }

    fn rows(self) -> usize {
        self.sequences.saturating_mul(self.steps)
    }

    fn row(self, sequence: usize, step: usize) -> usize {
        if self.time_major {
            step * self.sequences + sequence
        } else {
            sequence * self.steps + step
        }
    }
}

/// The values of an operand, as rows.
struct Rows<T> {
    values: Vec<T>,
    width: usize,
}

impl<T: Number> Rows<T> {
    /// Rows of no width if there is no such operand.
    fn load(port: Option<Port>, rows: usize, node: &Declared, inputs: &Inputs) -> Result<Self> {
        let Some(Port { position, width }) = port else {
            return Ok(Self { values: Vec::new(), width: 0 });
        };
        let tensor = inputs.get(position)?;
        ensure!(
            rows.checked_mul(width) == Some(tensor.len()),
            "input {position} is {tensor:?}, not {rows} rows of {width}"
        );
        Ok(Self { values: T::load(tensor, node.input(position)?)?, width })
    }

    fn row(&mut self, row: usize) -> &mut [T] {
        &mut self.values[row * self.width..][..self.width]
    }
}

/// What one direction leaves behind.
struct Pass {
    output: Tensor,
    /// For each state, its new contents and every value that it took.
    states: Vec<(Tensor, Tensor)>,
}

fn run<T: Number>(
    directions: &[Direction<T>],
    node: &Declared,
    inputs: &Inputs,
    pool: &mut Pool,
) -> Result<Outputs> {
    let mut outputs = Outputs::new();
    let mut states = Vec::new();
    let mut histories = Vec::new();
    for (index, direction) in directions.iter().enumerate() {
        let pass = direction.run(index == 1, node, inputs, pool)?;
        outputs.push(pass.output);
        for (state, history) in pass.states {
            states.push(state);
            histories.push(history);
        }
    }
    if let ([forward, backward], true) = (&outputs[..], node.options.merge_outputs) {
        let last = forward.shape().len() - 1;
        outputs = [concatenate(&[forward, backward], last, pool)?].into();
    }
    outputs.extend(states.into_iter().chain(histories));
    Ok(outputs)
}

impl<T: Number> Direction<T> {
    fn run(
        &self,
        backwards: bool,
        node: &Declared,
        inputs: &Inputs,
        pool: &mut Pool,
    ) -> Result<Pass> {
        let mut shape = Shape::from(inputs.get(self.input.position)?.shape());
        let time = Timeline::new(&shape, node.options.time_major)?;
        let load = |port, rows| Rows::<T>::load(port, rows, node, inputs);
        let mut input = load(Some(self.input), time.rows())?;
        let mut extra = load(self.extra, time.rows())?;
        let hidden_port = self.hidden.map(|position| Port { position, width: self.width });
        let mut hidden = load(hidden_port, time.sequences)?;
        let mut memory = load(self.memory, time.sequences)?;

        *shape.last_mut().expect("a timeline has axes") = self.width;
        let mut output = pool.tensor(T::TYPE, &shape)?;
        let mut history = pool.tensor(T::TYPE, &[time.rows(), memory.width])?;
        let outputs = output.cast_mut::<T>();
        let memories = history.cast_mut::<T>();
        let mut scratch = Vec::new();
        for sequence in 0..time.sequences {
            for step in 0..time.steps {
                let row = time.row(sequence, if backwards { time.steps - 1 - step } else { step });
                let result = &mut outputs[row * self.width..][..self.width];
                let carried = hidden.row(sequence);
                result[..carried.len()].copy_from_slice(carried);
                let memory = memory.row(sequence);
                let input = &*input.row(row);
                let extra = &*extra.row(row);
                self.cell.step(Step {
                    input,
                    extra,
                    hidden: result,
                    memory,
                    scratch: &mut scratch,
                });
                carried.copy_from_slice(&result[..carried.len()]);
                memories[row * memory.len()..][..memory.len()].copy_from_slice(memory);
            }
        }

        let mut states = Vec::new();
        for (port, rows, history) in
            [(hidden_port, hidden, pool.copy(&output)?), (self.memory, memory, history)]
        {
            let Some(Port { position, .. }) = port else { continue };
            let value = node.input(position)?;
            ensure!(value.is_variable, "input {position} holds state, but is not a variable");
            let state = Tensor::new(inputs.get(position)?.shape(), &rows.values)?;
            states.push((T::store(state, value, pool)?, T::store(history, value, pool)?));
        }
        // The output has the codes of the state that repeats it.
        let like = self.hidden.map_or(Ok(&node.output), |position| node.input(position))?;
        Ok(Pass { output: T::store(output, like, pool)?, states })
    }
}

/// The ports of one direction of a bidirectional operator, whose second input is at `second`.
/// Where there are no weights for that input, it takes the first one's place going backwards.
pub fn ports(
    weights: &Weights,
    backwards: bool,
    second: usize,
    [input_weights, extra_weights]: [usize; 2],
) -> Result<(Port, Option<Port>)> {
    let port = |position, matrix| Ok(Port { position, width: weights.size(matrix)?[1] });
    let extra = weights.optional(Some(extra_weights), |matrix| port(second, matrix))?;
    let replaced = backwards && extra.is_none() && weights.has(second);
    Ok((port(if replaced { second } else { 0 }, input_weights)?, extra))
}
