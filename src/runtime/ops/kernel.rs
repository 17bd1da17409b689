//! The contract between an operator and the interpreter.

use smallvec::{SmallVec, smallvec};

use crate::model::tensor::{Pool, Tensor};
use crate::support::error::{Result, invalid};

/// An operator ready to run: weights packed and multipliers derived.
///
/// It works out its output shapes from the tensors that it is given, and checks them first: they
/// come from an untrusted file. It returns the node's outputs, then the new contents of each
/// `is_variable` input. After those it may return, for each such input, every value that the state
/// took during the call; calibration then sees that in place of the final state.
pub type Kernel = Box<dyn Fn(&mut Inputs, &mut Pool) -> Result<Outputs> + Send + Sync>;

pub type Outputs = SmallVec<[Tensor; 1]>;

pub fn kernel(
    run: impl Fn(&mut Inputs, &mut Pool) -> Result<Outputs> + Send + Sync + 'static,
) -> Result<Kernel> {
    Ok(Box::new(run))
}

/// A kernel with one output.
pub fn single(
    run: impl Fn(&mut Inputs, &mut Pool) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Kernel> {
    kernel(move |inputs, pool| Ok(smallvec![run(inputs, pool)?]))
}

pub enum Operand<'a> {
    Absent,
    Borrowed(&'a Tensor),
    /// Nothing reads it after this node.
    Owned(Tensor),
}

/// A node's inputs by position, constants included.
pub struct Inputs<'a>(pub SmallVec<[Operand<'a>; 4]>);

impl Inputs<'_> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn optional(&self, position: usize) -> Option<&Tensor> {
        match self.0.get(position)? {
            Operand::Absent => None,
            Operand::Borrowed(tensor) => Some(tensor),
            Operand::Owned(tensor) => Some(tensor),
        }
    }

    pub fn get(&self, position: usize) -> Result<&Tensor> {
        self.optional(position).ok_or_else(|| invalid!("input {position} is missing"))
    }

    /// Every input, none of which may be missing.
    pub fn all(&self) -> Result<Vec<&Tensor>> {
        (0..self.len()).map(|position| self.get(position)).collect()
    }

    /// Whether [`Self::take`] would cost nothing.
    pub fn is_owned(&self, position: usize) -> bool {
        matches!(self.0.get(position), Some(Operand::Owned(_)))
    }

    /// An input to write over: itself if this is its last use, and otherwise a copy.
    pub fn take(&mut self, position: usize, pool: &mut Pool) -> Result<Tensor> {
        if self.is_owned(position)
            && let Operand::Owned(tensor) =
                std::mem::replace(&mut self.0[position], Operand::Absent)
        {
            return Ok(tensor);
        }
        pool.copy(self.get(position)?)
    }

    pub fn recycle(self, pool: &mut Pool) {
        for operand in self.0 {
            if let Operand::Owned(tensor) = operand {
                pool.recycle(tensor);
            }
        }
    }
}
