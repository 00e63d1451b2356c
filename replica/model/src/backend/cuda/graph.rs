//! CUDA graphs, captured from the stream.

use std::rc::Rc;

use anyhow::{Context, Result};
use cudarc::driver::{result, sys};

use super::gpu::Gpu;

/// A recorded run of launches, arguments included.
pub struct Graph {
    executable: sys::CUgraphExec,
    gpu: Rc<Gpu>,
}

impl Graph {
    /// Records what `launches` would run. It must not allocate, free or wait.
    pub fn capture(gpu: &Rc<Gpu>, launches: impl FnOnce() -> Result<()>) -> Result<Self> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the stream is live, and the capture is ended whatever `launches` returns.
        let executable = unsafe {
            result::stream::begin_capture(gpu.stream_for_copy(), mode)?;
            let launched = launches();
            let graph = result::stream::end_capture(gpu.stream_for_copy());
            launched?;
            let graph = graph?;
            let mut executable = std::ptr::null_mut();
            let status = sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0);
            result::graph::destroy(graph)?;
            status.result()?;
            executable
        };
        let graph = Self { executable, gpu: gpu.clone() };
        // Uploading the graph here spares its first launch that wait.
        // SAFETY: both handles are live.
        unsafe { result::graph::upload(executable, gpu.stream_for_copy()) }?;
        Ok(graph)
    }

    pub fn launch(&self) -> Result<()> {
        // SAFETY: the buffers that the graph names belong to the model that replays it.
        unsafe { result::graph::launch(self.executable, self.gpu.stream_for_copy()) }
            .context("cannot launch a graph")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and the driver lets a launch in flight finish.
        let _ = unsafe { result::graph::exec_destroy(self.executable) };
    }
}
