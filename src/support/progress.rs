//! How a long job tells its caller where it is, and learns that it should stop.

use crate::support::error::{Error, ErrorKind, Result};

/// Follows a job. Methods may be called from any thread.
pub trait Progress: Sync {
    /// A stage of `steps` steps begins.
    fn begin(&self, _stage: &str, _steps: usize) {}

    /// One step of the current stage is done.
    fn advance(&self) {}

    /// Whether the job should end now, with [`ErrorKind::Cancelled`].
    fn cancelled(&self) -> bool {
        false
    }
}

/// Follows nothing and never cancels.
impl Progress for () {}

impl dyn Progress + '_ {
    /// Counts a step, and fails if the caller wants to stop.
    pub(crate) fn step(&self) -> Result<()> {
        self.advance();
        if self.cancelled() { Err(Error::new(ErrorKind::Cancelled, "interrupted")) } else { Ok(()) }
    }
}
