//! Logs go to standard error: text on a terminal, JSON lines anywhere else.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufWriter, IsTerminal, Stderr, stderr};
use std::time::Duration;

use serde::ser::{SerializeMap, Serializer};
use tracing::Event;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_log::NormalizeEvent;
use tracing_serde::SerdeMapVisitor;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent};
use tracing_subscriber::{EnvFilter, Registry};

/// Libraries stay quiet by default, because what they log can hold a request's headers.
const DEFAULT_FILTER: &str = "plimsoll=info";
/// Past this backlog lines are dropped: a stalled log reader must not stall requests.
const BACKLOG_LINES: usize = 16_384;
/// A pipe keeps a write of up to this size whole, so lines from several processes never mix.
const BATCH_BYTES: usize = 4096;
const BATCH_TIME: Duration = Duration::from_millis(5);

thread_local! {
    /// For a line's timestamp, and for the whole line.
    static BUFFERS: Cell<(String, Vec<u8>)> = Cell::default();
}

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
        logs.event_format(JsonLine).init();
    }
    guard
}

/// `tracing_subscriber`'s flattened JSON, serialised into one buffer. Its own formatter checks each
/// piece of a line for UTF-8 and copies it, which costs the proxy 5% of a small request.
struct JsonLine;

impl FormatEvent<Registry, DefaultFields> for JsonLine {
    fn format_event(
        &self,
        _: &FmtContext<Registry, DefaultFields>,
        mut writer: Writer,
        event: &Event,
    ) -> fmt::Result {
        // A line may be logged while the thread ends.
        let (mut timestamp, mut line) = BUFFERS.try_with(Cell::take).unwrap_or_default();
        timestamp.clear();
        line.clear();
        SystemTime.format_time(&mut Writer::new(&mut timestamp))?;
        write_json(&mut line, &timestamp, event).map_err(|_| fmt::Error)?;
        line.push(b'\n');
        writer.write_str(str::from_utf8(&line).map_err(|_| fmt::Error)?)?;
        let _ = BUFFERS.try_with(|buffers| buffers.set((timestamp, line)));
        Ok(())
    }
}

fn write_json(line: &mut Vec<u8>, timestamp: &str, event: &Event) -> serde_json::Result<()> {
    // An event from the `log` crate, as pingora's are, carries its target as a field.
    let normalized = event.normalized_metadata();
    let metadata = normalized.as_ref().unwrap_or(event.metadata());
    let mut serializer = serde_json::Serializer::new(line);
    let mut map = serializer.serialize_map(None)?;
    map.serialize_entry("timestamp", timestamp)?;
    map.serialize_entry("level", metadata.level().as_str())?;
    let mut fields = SerdeMapVisitor::new(map);
    event.record(&mut fields);
    let mut map = fields.take_serializer()?;
    map.serialize_entry("target", metadata.target())?;
    map.end()
}

/// A writer that sleeps after each flush, since waking the log's thread for every line costs more
/// than the line.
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
