//! Idle connections to upstreams: a stack for each upstream, swept once a second.
//!
//! pingora's pool costs 8.5% more CPU for a 1 KB request, because it spawns a task for each release
//! and makes a system call for each reuse.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::connection::UpstreamConnection;

/// Even with the second between sweeps, this is below the 5 s after which uvicorn closes its end.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3);

/// `U` is an upstream, which is identified by the address of its `Arc`.
pub struct ConnectionPool<U>(Mutex<HashMap<usize, IdleConnections<U>>>);

struct IdleConnections<U> {
    /// Held so that no other upstream can be allocated at the address that keys this entry.
    _upstream: Arc<U>,
    oldest_first: VecDeque<(Instant, UpstreamConnection)>,
}

impl<U> ConnectionPool<U> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// The newest connection on which the upstream has neither sent anything nor closed its end.
    pub fn take(&self, upstream: &Arc<U>) -> Option<UpstreamConnection> {
        loop {
            let (_, mut connection) =
                self.0.lock().get_mut(&key(upstream))?.oldest_first.pop_back()?;
            if connection.is_idle() {
                return Some(connection);
            }
        }
    }

    pub fn put(&self, upstream: &Arc<U>, connection: UpstreamConnection) {
        let new = || IdleConnections { _upstream: upstream.clone(), oldest_first: VecDeque::new() };
        let entry = (Instant::now(), connection);
        self.0.lock().entry(key(upstream)).or_insert_with(new).oldest_first.push_back(entry);
    }

    pub async fn sweep(&self) -> ! {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let now = Instant::now();
            // The expired connections are closed after the lock is released.
            let mut expired = Vec::new();
            self.0.lock().retain(|_, idle| {
                let count =
                    idle.oldest_first.partition_point(|(since, _)| *since + IDLE_TIMEOUT < now);
                expired.extend(idle.oldest_first.drain(..count));
                !idle.oldest_first.is_empty()
            });
        }
    }
}

fn key<U>(upstream: &Arc<U>) -> usize {
    Arc::as_ptr(upstream).addr()
}
