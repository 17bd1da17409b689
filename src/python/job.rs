//! Long work without the GIL, which Ctrl-C can still end.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use pyo3::prelude::*;

use crate::{Error, ErrorKind, Progress, Result};

const SIGNAL_INTERVAL: Duration = Duration::from_millis(50);
/// That of a main thread, on which the command line runs the same jobs.
const STACK_BYTES: usize = 8 << 20;

#[derive(Default)]
struct Cancellation(AtomicBool);

impl Progress for Cancellation {
    fn cancelled(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// Runs `job` on `threads` threads, or on one for each core if that is zero.
///
/// Python runs signal handlers only on its main thread, so the caller's thread stays free to poll
/// them. Each job has a pool of its own, as a global one would not survive a `fork`.
pub fn interruptible<T: Send>(
    py: Python<'_>,
    threads: usize,
    job: impl FnOnce(&dyn Progress) -> Result<T> + Send,
) -> PyResult<T> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(STACK_BYTES).build();
    let pool =
        pool.map_err(|error| Error::new(ErrorKind::Io, error).at("cannot start the threads"))?;
    let cancellation = &Cancellation::default();
    py.detach(|| {
        pool.in_place_scope(|scope| {
            let (sender, receiver) = mpsc::channel();
            scope.spawn(move |_| drop(sender.send(job(cancellation))));
            loop {
                match receiver.recv_timeout(SIGNAL_INTERVAL) {
                    Ok(outcome) => return Ok(outcome?),
                    Err(RecvTimeoutError::Timeout) => Python::attach(|py| py.check_signals())
                        .inspect_err(|_| cancellation.0.store(true, Relaxed))?,
                    // The scope resumes the job's panic in place of this.
                    Err(stopped) => return Err(Error::new(ErrorKind::Cancelled, stopped).into()),
                }
            }
        })
    })
}
