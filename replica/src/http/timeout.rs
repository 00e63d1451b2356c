//! How long a connection may stall or idle.
//!
//! A proxy stops reading while its own client does, for as long as its settings allow, and then closes
//! the connection itself. So a proxy's connection has no deadline. That includes idling, since the end
//! of an answer may still be in a buffer, which the kernel soon discards once the socket is closed.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use hyper::rt::{Sleep, Timer};
use hyper_util::rt::TokioTimer;

/// One connection's timer. It never fires while the peer is a proxy.
#[derive(Clone, Default)]
pub struct ClientTimer {
    is_proxy: Arc<AtomicBool>,
}

impl ClientTimer {
    /// Records whether the latest request came from a proxy.
    pub fn set_proxy(&self, is_proxy: bool) {
        self.is_proxy.store(is_proxy, Relaxed);
    }
}

impl Timer for ClientTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        TokioTimer::new().sleep(if self.is_proxy.load(Relaxed) { Duration::MAX } else { duration })
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        self.sleep(deadline.saturating_duration_since(Instant::now()))
    }
}
