//! A bound on the bytes of all bodies held in memory at once.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A body above each size leaves a part of the budget free, so that it cannot shut out smaller ones.
const SIZE_AND_PART: [(usize, usize); 2] = [(1 << 20, 8), (64 << 10, 16)];

#[derive(Default)]
pub struct Budget {
    used: AtomicUsize,
}

/// A share of the budget, returned on drop.
pub struct Reservation<'a> {
    budget: &'a Budget,
    limit: usize,
    bytes: usize,
}

impl Budget {
    /// An empty share that may grow while all shares together stay within `limit`.
    pub fn share(&self, limit: usize) -> Reservation<'_> {
        Reservation { budget: self, limit, bytes: 0 }
    }
}

impl Reservation<'_> {
    /// Grows to `bytes` if there is room, for a body that will have `expected` bytes or more.
    pub fn grow_to(&mut self, bytes: usize, expected: usize) -> bool {
        let total = |used| self.total_with(bytes, expected, used);
        let is_granted = self.budget.used.try_update(Relaxed, Relaxed, total).is_ok();
        if is_granted {
            self.bytes = self.bytes.max(bytes);
        }
        is_granted
    }

    /// Whether there is room for `bytes` at present. Nothing is set aside.
    pub fn could_grow_to(&self, bytes: usize) -> bool {
        self.total_with(bytes, bytes, self.budget.used.load(Relaxed)).is_some()
    }

    fn total_with(&self, bytes: usize, expected: usize, used: usize) -> Option<usize> {
        let class = SIZE_AND_PART.iter().find(|(size, _)| bytes.max(expected) > *size);
        // A body that is alone may take the spare part too, or it could never be sent.
        let spare = class.filter(|_| used != self.bytes).map_or(0, |(_, part)| self.limit / part);
        let total = used.checked_add(bytes.saturating_sub(self.bytes))?;
        (total <= self.limit - spare).then_some(total)
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn large_bodies_leave_room_for_small_ones() {
        let budget = Budget::default();
        let mut shares = [(); 4].map(|()| budget.share(16 * MIB));
        let [first, second, medium, small] = &mut shares;
        assert!(first.grow_to(12 * MIB, 0));
        assert!(!second.grow_to(3 * MIB, 0));
        assert!(second.grow_to(2 * MIB, 0));
        assert!(!medium.grow_to(1, 2 * MIB) && medium.grow_to(MIB, 0));
        assert!(!small.could_grow_to(MIB) && small.grow_to(64 << 10, 0));
        drop(shares);
        assert!(!budget.share(16 * MIB).grow_to(16 * MIB + 1, 0));
        assert!(budget.share(16 * MIB).grow_to(16 * MIB, 0));
    }
}
