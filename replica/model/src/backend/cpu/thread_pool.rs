//! A work-stealing thread pool for loops that last microseconds.
//!
//! A loop is over when its tasks are done, not when every thread has joined it, so a thread that
//! the system has descheduled delays nobody unless it holds a task. Idle threads spin only briefly.
//! Together these keep replicas that share cores from starving each other.

use std::cell::UnsafeCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// Longer than the gaps within a step, and far shorter than a time slice.
const SPIN: Duration = Duration::from_micros(100);

/// After this long a spinning thread offers its core to any other that wants it.
const YIELD_AFTER: Duration = Duration::from_micros(3);

/// Runs one task, given the task's index and the thread's.
type LoopBody<'a> = dyn Fn(usize, usize) + Sync + 'a;

/// One thread's share of a loop, `next << 32 | end`. Its owner works from the front, so that it
/// reads memory in order, and the others steal from the back.
#[derive(Default)]
#[repr(align(128))]
struct TaskRange(AtomicU64);

impl TaskRange {
    fn claim(&self, is_owner: bool) -> Option<usize> {
        let shrink = |range: u64| {
            (range >> 32 < range & 0xffff_ffff)
                .then(|| if is_owner { range + (1 << 32) } else { range - 1 })
        };
        let range = self.0.fetch_update(AcqRel, Acquire, shrink).ok()?;
        Some(if is_owner { range >> 32 } else { (range & 0xffff_ffff) - 1 } as usize)
    }
}

/// A counter to wait on, by spinning and then by sleeping.
#[derive(Default)]
#[repr(align(128))]
struct WaitableCounter {
    value: AtomicUsize,
    sleepers: AtomicUsize,
    lock: Mutex<()>,
    changed: Condvar,
}

impl WaitableCounter {
    fn add(&self, amount: usize) {
        self.value.fetch_add(amount, SeqCst);
        if self.sleepers.load(SeqCst) > 0 {
            drop(self.lock.lock());
            self.changed.notify_all();
        }
    }

    fn wait(&self, is_ready: impl Fn(usize) -> bool) -> usize {
        let mut start = None;
        loop {
            for _ in 0..32 {
                let value = self.value.load(Acquire);
                if is_ready(value) {
                    return value;
                }
                std::hint::spin_loop();
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited > SPIN {
                let mut guard = self.lock.lock();
                self.sleepers.fetch_add(1, SeqCst);
                self.changed.wait_while(&mut guard, |()| !is_ready(self.value.load(SeqCst)));
                self.sleepers.fetch_sub(1, SeqCst);
            } else if waited > YIELD_AFTER {
                std::thread::yield_now();
            }
        }
    }
}

struct PoolState {
    /// Read only by a thread that has claimed a task, and written only while there is none.
    task: UnsafeCell<*const LoopBody<'static>>,
    ranges: Vec<TaskRange>,
    loops_started: WaitableCounter,
    tasks_done: WaitableCounter,
    panicked: AtomicBool,
    stopping: AtomicBool,
}

// SAFETY: `task` points to a `Sync` closure, and claims order its reads and writes.
unsafe impl Sync for PoolState {}
// SAFETY: as above.
unsafe impl Send for PoolState {}

impl PoolState {
    fn work(&self, thread: usize) {
        let mut done = 0;
        for owner in (thread..self.ranges.len()).chain(0..thread) {
            while let Some(index) = self.ranges[owner].claim(owner == thread) {
                // SAFETY: `run` keeps the closure alive until this task is counted as done.
                let task = unsafe { &**self.task.get() };
                if catch_unwind(AssertUnwindSafe(|| task(index, thread))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 {
            self.tasks_done.add(done);
        }
    }
}

pub struct ThreadPool {
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
}

impl ThreadPool {
    /// The caller of [`ThreadPool::run`] is thread 0 of `threads`.
    pub fn new(threads: usize) -> std::io::Result<Self> {
        let shared = Arc::new(PoolState {
            task: UnsafeCell::new(&|_, _| {}),
            ranges: (0..threads).map(|_| TaskRange::default()).collect(),
            loops_started: WaitableCounter::default(),
            tasks_done: WaitableCounter::default(),
            panicked: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        });
        let mut pool = Self { shared, workers: Vec::new() };
        for thread in 1..threads {
            let shared = pool.shared.clone();
            pool.workers.push(std::thread::Builder::new().name(format!("cpu-{thread}")).spawn(
                move || {
                    let mut seen = 0;
                    while !shared.stopping.load(Acquire) {
                        seen = shared.loops_started.wait(|started| started != seen);
                        shared.work(thread);
                    }
                },
            )?);
        }
        Ok(pool)
    }

    pub fn count(&self) -> usize {
        self.shared.ranges.len()
    }

    /// Calls `task(index, thread)` once for each index below `count`, and returns when all are
    /// done.
    pub fn run(&mut self, count: usize, task: &LoopBody) {
        let (shared, threads) = (&*self.shared, self.count());
        if count <= 1 || threads == 1 {
            return (0..count).for_each(|index| task(index, 0));
        }
        assert!(u32::try_from(count).is_ok());
        // SAFETY: no task is claimed between loops, and this function outlives those of this loop.
        unsafe {
            *shared.task.get() =
                std::mem::transmute::<*const LoopBody, *const LoopBody<'static>>(task)
        };
        let all_done = shared.tasks_done.value.load(Relaxed).wrapping_add(count);
        for (thread, range) in shared.ranges.iter().enumerate() {
            let (start, end) = (count * thread / threads, count * (thread + 1) / threads);
            range.0.store((start as u64) << 32 | end as u64, Release);
        }
        shared.loops_started.add(1);
        shared.work(0);
        shared.tasks_done.wait(|done| done == all_done);
        assert!(!shared.panicked.load(Relaxed), "a CPU kernel panicked");
    }

    /// As [`ThreadPool::run`]. All tasks run, even if one fails.
    pub fn try_run(
        &mut self,
        count: usize,
        task: &(impl Fn(usize, usize) -> anyhow::Result<()> + Sync),
    ) -> anyhow::Result<()> {
        let outcome = Mutex::new(Ok(()));
        self.run(count, &|index, thread| {
            if let Err(error) = task(index, thread) {
                *outcome.lock() = Err(error);
            }
        });
        outcome.into_inner()
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, Release);
        self.shared.loops_started.add(1);
        for worker in self.workers.drain(..) {
            worker.join().ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_with_more_threads_than_cores() {
        let mut pool = ThreadPool::new(9).unwrap();
        for round in 0..2000 {
            let runs: Vec<_> = (0..round % 37).map(|_| AtomicUsize::new(0)).collect();
            pool.run(runs.len(), &|index, _| {
                runs[index].fetch_add(1, Relaxed);
            });
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            if round % 200 == 0 {
                std::thread::sleep(3 * SPIN);
            }
        }
    }

    #[test]
    #[should_panic(expected = "a CPU kernel panicked")]
    fn a_panic_reaches_the_caller() {
        ThreadPool::new(3).unwrap().run(50, &|index, _| assert_ne!(index, 49));
    }
}
