//! The limits of size and time on a request's body, in any version of HTTP.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::memory::{BodyMemory, Reservation};
use super::request::{ReadError, RequestBody, UploadLimits};

/// The bytes a second that an upload must average, since it holds memory that others could use.
const MIN_UPLOAD_RATE: f64 = 4096.0;
/// A buffer starts at this size at most, whatever length was announced.
const FIRST_BUFFER: usize = 256 << 10;

/// Applies the limits to one body while it arrives. Only bytes that have arrived are reserved,
/// or a client could use up the memory limit by announcing lengths.
pub struct UploadMeter<'m, 'l> {
    announced: usize,
    reservation: Reservation<'m>,
    limits: &'l UploadLimits,
    started: Instant,
}

impl<'m, 'l> UploadMeter<'m, 'l> {
    /// Refuses a body by its announced length, before the client has uploaded it.
    pub fn start(
        length: Option<usize>,
        memory: &'m BodyMemory,
        limits: &'l UploadLimits,
    ) -> Result<Self, ReadError> {
        let (announced, reservation) =
            (length.unwrap_or(0), memory.reserve(limits.max_buffered_bytes));
        let meter = Self { announced, reservation, limits, started: Instant::now() };
        meter.check_size(announced)?;
        meter.reservation.could_grow_to(announced).then_some(meter).ok_or(ReadError::MemoryFull)
    }

    /// The spare byte makes the last read of a socket short, which tells tokio that it is drained
    /// and so saves a system call.
    pub fn buffer(&self) -> Vec<u8> {
        Vec::with_capacity(FIRST_BUFFER.min(self.announced + 1))
    }

    pub fn finish(mut self, bytes: Bytes) -> Result<RequestBody<'m>, ReadError> {
        self.reserve(bytes.len())?;
        Ok(RequestBody { bytes, reservation: self.reservation })
    }

    pub fn reserve(&mut self, bytes: usize) -> Result<(), ReadError> {
        self.check_size(bytes)?;
        self.reservation.grow_to(bytes, self.announced).then_some(()).ok_or(ReadError::MemoryFull)
    }

    fn check_size(&self, bytes: usize) -> Result<(), ReadError> {
        let limit = self.limits.max_bytes;
        if bytes > limit { Err(ReadError::BodyTooLarge { limit }) } else { Ok(()) }
    }

    /// The next read must end within the timeout, less any lag behind the minimum rate.
    pub fn deadline(&self, received: usize) -> Instant {
        let earned = self.started + Duration::from_secs_f64(received as f64 / MIN_UPLOAD_RATE);
        earned.min(Instant::now()) + self.limits.read_timeout
    }
}
