//! Many samples on all threads, with results that do not depend on how many threads there are.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use super::{Program, Worker, has_resources};
use crate::model::ir::GraphId;
use crate::support::error::Result;

impl Program {
    /// Calls `work` for each of `count` samples of `graph`, and `fold` on the results in order.
    ///
    /// Fused recurrent operators start each sample afresh. Resource variables carry over, so a
    /// model that has them runs on one worker.
    pub fn for_each_sample<T: Send>(
        &self,
        graph: GraphId,
        count: usize,
        work: impl Fn(&mut Worker, usize) -> Result<T> + Sync,
        fold: impl FnMut(usize, T) -> Result<()> + Send,
    ) -> Result<()> {
        self.prepare(graph)?;
        let next = AtomicUsize::new(0);
        let queue = Mutex::new(Queue { waiting: BTreeMap::new(), due: 0, fold, outcome: Ok(()) });
        let drain = || {
            let mut worker = Worker::default();
            while let index = next.fetch_add(1, Ordering::Relaxed)
                && index < count
            {
                worker.reset_variable_tensors();
                let result = work(&mut worker, index);
                if !queue.lock().unwrap_or_else(PoisonError::into_inner).offer(index, result) {
                    return;
                }
            }
        };
        if has_resources(self.model(), graph) {
            drain();
        } else {
            rayon::broadcast(|_| drain());
        }
        queue.into_inner().unwrap_or_else(PoisonError::into_inner).outcome
    }
}

/// Holds results that came early until their turn.
struct Queue<T, F> {
    waiting: BTreeMap<usize, Result<T>>,
    due: usize,
    fold: F,
    outcome: Result<()>,
}

impl<T, F: FnMut(usize, T) -> Result<()>> Queue<T, F> {
    /// Returns whether to go on.
    fn offer(&mut self, index: usize, result: Result<T>) -> bool {
        self.waiting.insert(index, result);
        while self.outcome.is_ok()
            && let Some(result) = self.waiting.remove(&self.due)
        {
            self.outcome = result.and_then(|result| (self.fold)(self.due, result));
            self.due += 1;
        }
        self.outcome.is_ok()
    }
}
