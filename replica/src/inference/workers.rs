//! Keeps long computations off the threads that serve `/load` and write streams.

use std::num::NonZero;
use std::sync::Arc;

use tokio::sync::Semaphore;

/// Runs at most one job for each core, which also bounds the memory that jobs take together.
pub struct BlockingWorkers(Arc<Semaphore>);

impl BlockingWorkers {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self(Arc::new(Semaphore::new(cores)))
    }

    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> T {
        // The job keeps the permit, since it runs on if its request is dropped.
        let permit = self.0.clone().acquire_owned().await;
        let running = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            job()
        });
        running.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
    }

    /// Like [`Self::run`] for a long job. A short one runs at once, on the calling thread.
    pub async fn run_if<T: Send + 'static>(
        &self,
        is_long: bool,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        if is_long { self.run(job).await } else { job() }
    }
}
