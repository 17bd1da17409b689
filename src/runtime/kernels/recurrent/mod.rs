//! One time step of each recurrent cell, for one sequence.
//!
//! Whoever builds a cell checks that its parts agree in size, and that none is empty.

pub mod float;
pub mod integer;
mod matrix;
mod q15;

pub use matrix::{CodeMatrix, InputRounding, Matrix};

/// What one step of one sequence reads and updates.
pub struct Step<'a, T> {
    pub input: &'a [T],
    /// A second input, for cells that have weights for one.
    pub extra: &'a [T],
    /// The output of the last step, and then of this one.
    pub hidden: &'a mut [T],
    /// State that is not output.
    pub memory: &'a mut [T],
    pub scratch: &'a mut Vec<T>,
}

pub trait Cell<T>: Send + Sync {
    fn step(&self, step: Step<T>);
}

/// The gates of an LSTM. Without an input gate, it lets in what the forget gate lets out.
pub struct Gates<G> {
    pub input: Option<G>,
    pub forget: G,
    pub candidate: G,
    pub output: G,
}

impl<G> Gates<G> {
    /// Builds each gate from its number, in the order of the fields.
    pub fn build<E>(coupled: bool, gate: impl Fn(usize) -> Result<G, E>) -> Result<Self, E> {
        let input = (!coupled).then(|| gate(0)).transpose()?;
        Ok(Self { input, forget: gate(1)?, candidate: gate(2)?, output: gate(3)? })
    }
}

/// Moves each run of `depth` values one place towards its start, and ends it with a new value.
fn remember<T: Copy>(memory: &mut [T], depth: usize, newest: impl Iterator<Item = T>) {
    memory.copy_within(1.., 0);
    memory.chunks_exact_mut(depth).zip(newest).for_each(|(run, value)| run[depth - 1] = value);
}
