//! How a stream moves from one of Plimsoll's replicas to another.
//!
//! A replica that is asked to ([`header::RESUMABLE`](crate::header::RESUMABLE)) follows each group
//! of events with a resume point, which is a comment. The proxy relays a group only once its point
//! has come, and folds the points into a [`ResumeState`], from which any replica can write the rest.
//! Only replicas know what the state means.

/// The version of the framing here, and of what replicas put in it.
pub const VERSION: &str = "1";

/// Tells the proxy that the replica is shutting down, and would like the stream moved. It comes
/// between groups, and the replica goes on writing the stream for as long as it is read.
pub const DRAINING_EVENT: &[u8] = b":draining\n\n";

const POINT_PREFIX: &[u8] = b":r ";
const SEPARATOR: u8 = b' ';

/// Both parts are printable ASCII without spaces, and may be empty.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ResumePoint<'a> {
    /// Appended to the state's log.
    pub log: &'a [u8],
    /// Replaces the state's digest, unless it is empty.
    pub digest: &'a [u8],
}

impl<'a> ResumePoint<'a> {
    /// `None` unless the whole `event` is a resume point.
    #[inline]
    pub fn parse(event: &'a [u8]) -> Option<Self> {
        Self::split(event.strip_prefix(POINT_PREFIX)?.strip_suffix(b"\n\n")?)
    }

    /// Reads what [`ResumeState::to_bytes`] wrote.
    #[inline]
    pub fn split(bytes: &'a [u8]) -> Option<Self> {
        let at = bytes.iter().rposition(|&byte| byte == SEPARATOR)?;
        Some(Self { log: &bytes[..at], digest: &bytes[at + 1..] })
    }

    #[inline]
    pub fn write(self, out: &mut Vec<u8>) {
        for part in [POINT_PREFIX, self.log, &[SEPARATOR], self.digest, b"\n\n"] {
            out.extend_from_slice(part);
        }
    }
}

/// All of a stream's resume points so far, folded into one.
#[derive(Debug, Default, Clone)]
pub struct ResumeState {
    log: Vec<u8>,
    digest: Vec<u8>,
}

impl ResumeState {
    #[inline]
    pub fn push(&mut self, point: ResumePoint) {
        if self.log.capacity() - self.log.len() < point.log.len() {
            // Doubling could leave half of a long stream's log unused.
            self.log.reserve_exact(point.log.len() + self.log.len() / 4 + 64);
        }
        self.log.extend_from_slice(point.log);
        if !point.digest.is_empty() {
            self.digest.clear();
            self.digest.extend_from_slice(point.digest);
        }
    }

    pub fn log_bytes(&self) -> usize {
        self.log.len()
    }

    /// What goes before the request's body, under [`header::RESUME`](crate::header::RESUME).
    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.log[..], &[SEPARATOR], &self.digest].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sse;

    #[test]
    fn points_fold_into_the_whole_log_and_the_last_digest() {
        let mut stream = Vec::new();
        for (log, digest) in [("ab", "1"), ("c", "2"), ("", "")] {
            ResumePoint { log: log.as_bytes(), digest: digest.as_bytes() }.write(&mut stream);
        }
        let mut state = ResumeState::default();
        sse::events(&stream).for_each(|event| state.push(ResumePoint::parse(event).unwrap()));
        let whole = ResumePoint { log: b"abc", digest: b"2" };
        assert_eq!(ResumePoint::split(&state.to_bytes()), Some(whole));
    }

    #[test]
    fn a_log_has_little_spare_room() {
        let mut state = ResumeState::default();
        for tokens in 1..100_000 {
            state.push(ResumePoint { log: b"abcd", digest: b"" });
            assert!(state.log.capacity() <= 5 * tokens + 64, "{tokens}");
        }
    }
}
