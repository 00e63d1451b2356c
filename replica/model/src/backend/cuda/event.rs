//! CUDA events, for waiting and for timing.

use std::rc::Rc;

use anyhow::{Context, Result};
use cudarc::driver::{result, sys};

use super::gpu::Gpu;

/// A point in the stream that the host can wait for.
pub struct GpuEvent {
    event: sys::CUevent,
    gpu: Rc<Gpu>,
}

impl GpuEvent {
    pub fn new(gpu: &Rc<Gpu>) -> Result<Self> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        Ok(Self { event, gpu: gpu.clone() })
    }

    /// Recorded at once, with the time at which the stream reaches it.
    pub fn timestamp(gpu: &Rc<Gpu>) -> Result<Self> {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT)?;
        let event = Self { event, gpu: gpu.clone() };
        event.record()?;
        Ok(event)
    }

    /// The time between two timestamps. Waits until the stream has reached this one.
    pub fn milliseconds_since(&self, earlier: &Self) -> Result<f32> {
        type ElapsedTimeFn =
            unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        self.wait()?;
        let mut milliseconds = 0.0;
        // SAFETY: that is its signature in cuda.h, and both handles are live.
        unsafe {
            // cudarc calls the second version, which drivers before CUDA 12.8 lack.
            let elapsed = sys::culib().get::<ElapsedTimeFn>(b"cuEventElapsedTime")?;
            elapsed(&mut milliseconds, earlier.event, self.event).result()?;
        }
        Ok(milliseconds)
    }

    pub fn record(&self) -> Result<()> {
        // SAFETY: both handles are live.
        Ok(unsafe { result::event::record(self.event, self.gpu.stream_for_copy()) }?)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { result::event::synchronize(self.event) }.context("the GPU failed")
    }
}

impl Drop for GpuEvent {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the driver keeps it until pending work has passed it.
        let _ = unsafe { result::event::destroy(self.event) };
    }
}
