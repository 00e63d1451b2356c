//! Zeroed, aligned memory that costs nothing until it is touched.

use std::marker::PhantomData;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};

/// One mapping for many grids, so that those smaller than a large page still lie on large pages.
pub struct Arena {
    map: Arc<MmapRaw>,
    used: usize,
}

impl Arena {
    /// A grid that does not fit in `bytes` gets a mapping of its own.
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes.max(1))
            .with_context(|| format!("cannot allocate {}", indicatif::HumanBytes(bytes as u64)))?;
        // Large pages save a fault and a page-table walk for every 4 KiB; all works without them.
        #[cfg(target_os = "linux")]
        map.advise(memmap2::Advice::HugePage).ok();
        Ok(Self { map: Arc::new(map.into()), used: 0 })
    }

    /// A grid in this arena whose rows follow each other with no gap.
    pub fn dense<T>(&mut self, rows: usize, width: usize) -> Result<Grid<T>> {
        self.grid(rows, width, width)
    }

    fn grid<T>(&mut self, rows: usize, width: usize, stride: usize) -> Result<Grid<T>> {
        let (offset, bytes) = (
            self.used.next_multiple_of(64),
            rows.saturating_mul(stride).saturating_mul(size_of::<T>()),
        );
        if offset.saturating_add(bytes) > self.map.len() {
            return Self::new(bytes)?.grid(rows, width, stride);
        }
        self.used = offset + bytes;
        Ok(Grid { map: self.map.clone(), offset, rows, width, stride, values: PhantomData })
    }
}

/// Rows of `T`. Threads may write to different parts at once.
pub struct Grid<T> {
    map: Arc<MmapRaw>,
    /// In bytes, from the start of `map`.
    offset: usize,
    rows: usize,
    /// The usable length of a row.
    pub width: usize,
    pub stride: usize,
    values: PhantomData<T>,
}

impl<T: Pod> Grid<T> {
    /// Rows that follow each other with no gap.
    pub fn dense(rows: usize, width: usize) -> Result<Self> {
        Self::new(rows, width, width)
    }

    /// Rows widened with zeros to a multiple of 32, and an odd number of cache lines apart so that
    /// a column does not fall into one cache set.
    pub fn padded(rows: usize, width: usize) -> Result<Self> {
        let (width, line) = (width.next_multiple_of(32), 64 / size_of::<T>());
        Self::new(rows, width, (width.div_ceil(line) | 1) * line)
    }

    fn new(rows: usize, width: usize, stride: usize) -> Result<Self> {
        Arena::new(0)?.grid(rows, width, stride)
    }

    /// The start of `row`, having checked that `count` rows from there exist.
    #[inline(always)]
    pub fn pointer(&self, row: usize, count: usize) -> *mut T {
        assert!(row + count <= self.rows);
        self.map.as_mut_ptr().wrapping_add(self.offset).cast::<T>().wrapping_add(row * self.stride)
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> &[T] {
        // SAFETY: the row is mapped, and callers of `part_mut` promise that nothing else reads it.
        unsafe { std::slice::from_raw_parts(self.pointer(row, 1), self.width) }
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> &mut [T] {
        // SAFETY: `self` is borrowed exclusively.
        unsafe { self.part_mut(row, 0, self.width) }
    }

    /// # Safety
    /// Nothing else may read or write these values while the slice lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "threads share a grid and write to different parts")]
    pub unsafe fn part_mut(&self, row: usize, start: usize, length: usize) -> &mut [T] {
        assert!(start + length <= self.width);
        // SAFETY: the part is mapped, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.pointer(row, 1).add(start), length) }
    }

    /// Moves `rows`, which ascend, to the top of the grid.
    pub fn keep_rows(&mut self, rows: &[usize]) {
        for (to, &from) in rows.iter().enumerate().filter(|&(to, &from)| to != from) {
            // SAFETY: both rows are mapped, and `self` is borrowed exclusively.
            unsafe { self.pointer(from, 1).copy_to(self.pointer(to, 1), self.width) }
        }
    }
}

/// The machine's memory, or the container's limit if that is lower.
pub fn total_bytes() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) as usize
}
