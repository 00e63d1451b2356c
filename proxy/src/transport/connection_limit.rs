//! Limits client connections by the process's open-file limit. If clients used up the file
//! descriptors, every probe would fail and the whole fleet would look down.

use nix::sys::resource::{Resource, getrlimit};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnectionLoad {
    Within,
    /// The connection gets one request, which is refused if it needs an upstream.
    Over,
    /// The connection is closed unread.
    FarOver,
}

/// Where a new connection stands when `open` others are open.
pub fn check(open: usize) -> ConnectionLoad {
    let files = getrlimit(Resource::RLIMIT_NOFILE).map_or(usize::MAX, |(soft, _)| soft as usize);
    // The reserve is for probes, the admin port, and the connections being refused.
    let reserve = (files / 16).max(128).min(files / 2);
    // Each client may need an upstream connection as well.
    let limit = (files - reserve) / 2;
    match open.checked_sub(limit) {
        None => ConnectionLoad::Within,
        Some(excess) if excess < reserve / 4 => ConnectionLoad::Over,
        Some(_) => ConnectionLoad::FarOver,
    }
}
