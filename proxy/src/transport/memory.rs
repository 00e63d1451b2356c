//! The limit on the bytes of all request and response bodies held in memory at once.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// Pairs of a size and a divisor. A body above the size must leave `limit / divisor` free, so that
/// large bodies cannot shut out small ones.
const HEADROOM: [(usize, usize); 2] = [(1 << 20, 8), (64 << 10, 16)];

#[derive(Default)]
pub struct BodyMemory {
    used: AtomicUsize,
}

/// One body's part of the memory, returned on drop.
pub struct Reservation<'a> {
    memory: &'a BodyMemory,
    limit: usize,
    bytes: usize,
}

impl BodyMemory {
    /// An empty reservation, which may grow while all of them together stay within `limit`.
    pub fn reserve(&self, limit: usize) -> Reservation<'_> {
        Reservation { memory: self, limit, bytes: 0 }
    }
}

impl Reservation<'_> {
    /// Grows to `bytes` if there is room, for a body that will have `expected` bytes or more.
    pub fn grow_to(&mut self, bytes: usize, expected: usize) -> bool {
        let total = |used| self.total_with(bytes, expected, used);
        let is_granted = self.memory.used.try_update(Relaxed, Relaxed, total).is_ok();
        if is_granted {
            self.bytes = self.bytes.max(bytes);
        }
        is_granted
    }

    /// Whether there is room for `bytes` at present. Nothing is set aside.
    pub fn could_grow_to(&self, bytes: usize) -> bool {
        self.total_with(bytes, bytes, self.memory.used.load(Relaxed)).is_some()
    }

    fn total_with(&self, bytes: usize, expected: usize, used: usize) -> Option<usize> {
        let class = HEADROOM.iter().find(|(size, _)| bytes.max(expected) > *size);
        // A body that is alone may take the headroom too, or it could never be sent.
        let headroom =
            class.filter(|_| used != self.bytes).map_or(0, |(_, divisor)| self.limit / divisor);
        let total = used.checked_add(bytes.saturating_sub(self.bytes))?;
        (total <= self.limit - headroom).then_some(total)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.memory.used.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_bodies_leave_room_for_small_ones() {
        let memory = BodyMemory::default();
        let mut reservations = [(); 4].map(|()| memory.reserve(16 * MIB));
        let [first, second, medium, small] = &mut reservations;
        assert!(first.grow_to(12 * MIB, 0));
        assert!(!second.grow_to(3 * MIB, 0));
        assert!(second.grow_to(2 * MIB, 0));
        assert!(!medium.grow_to(1, 2 * MIB) && medium.grow_to(MIB, 0));
        assert!(!small.could_grow_to(MIB) && small.grow_to(64 << 10, 0));
        drop(reservations);
        assert!(!memory.reserve(16 * MIB).grow_to(16 * MIB + 1, 0));
        assert!(memory.reserve(16 * MIB).grow_to(16 * MIB, 0));
    }
}
