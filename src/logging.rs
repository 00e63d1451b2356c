//! Logs go to standard error: text on a terminal, JSON lines anywhere else.

use std::io::{self, BufWriter, IsTerminal, Stderr, stderr};
use std::time::Duration;

use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::EnvFilter;

/// Libraries stay quiet by default, because what they log can hold a request's headers.
const DEFAULT_FILTER: &str = "plimsoll=info";
/// Past this backlog lines are dropped: a stalled log reader must not stall requests.
const BACKLOG_LINES: usize = 16_384;
/// A pipe keeps a write of up to this size whole, so lines from several processes never mix.
const BATCH_BYTES: usize = 4096;
const BATCH_TIME: Duration = Duration::from_millis(5);

/// Dropping the guard writes out the backlog.
pub fn init() -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(BACKLOG_LINES)
        .finish(Batches(BufWriter::with_capacity(BATCH_BYTES, stderr())));
    let filter =
        EnvFilter::try_from_env("PLIMSOLL_LOG").unwrap_or_else(|_| EnvFilter::new(DEFAULT_FILTER));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(writer);
    if stderr().is_terminal() {
        logs.with_target(false).init();
    } else {
        logs.json().flatten_event(true).init();
    }
    guard
}

/// A writer that sleeps after each flush, since waking the log's thread for every line costs more than the line.
struct Batches(BufWriter<Stderr>);

impl io::Write for Batches {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        let flushed = self.0.flush();
        std::thread::sleep(BATCH_TIME);
        flushed
    }
}
