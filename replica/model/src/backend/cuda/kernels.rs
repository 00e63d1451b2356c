//! The loaded kernels, with the launch shapes that their sources fix.

use std::ffi::CString;
use std::rc::Rc;

use anyhow::{Context, Result};
use cudarc::driver::{result, sys};

use super::cache;
use super::compile::{self, Target, UNITS};
use super::gpu::Gpu;
use crate::BLOCK_TOKENS;

/// Queries in one block of `prefill`.
pub const TILE_QUERIES: usize = 128;

#[derive(Clone, Copy)]
pub struct Kernel {
    pub name: &'static str,
    pub function: sys::CUfunction,
    pub threads: usize,
    pub shared_bytes: usize,
}

struct Module {
    module: sys::CUmodule,
    gpu: Rc<Gpu>,
}

impl Module {
    fn load(gpu: &Rc<Gpu>, cubin: &[u8]) -> Result<Self> {
        let (major, minor) = compile::nvrtc_version()?;
        // SAFETY: `cubin` is a whole image from NVRTC.
        let module = unsafe { result::module::load_data(cubin.as_ptr().cast()) };
        let module = module.with_context(|| {
            format!("the driver cannot load kernels from NVRTC {major}.{minor}; it must run CUDA {major} or later")
        })?;
        Ok(Self { module, gpu: gpu.clone() })
    }

    fn kernel(&self, name: &'static str, threads: usize, shared_bytes: usize) -> Result<Kernel> {
        // SAFETY: the module is loaded, and `Kernels` keeps it so.
        let function = unsafe { result::module::get_function(self.module, CString::new(name)?) }
            .with_context(|| format!("cannot find the kernel {name}"))?;
        if shared_bytes > 0 {
            // A block gets more than 48 KB only by asking.
            let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function was just found.
            unsafe {
                result::function::set_function_attribute(function, limit, shared_bytes as i32)
            }
            .with_context(|| format!("{name} cannot have {shared_bytes} bytes of shared memory"))?;
        }
        Ok(Kernel { name, function, threads, shared_bytes })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        let _ = self.gpu.synchronize();
        // SAFETY: none of its kernels is running.
        let _ = unsafe { result::module::unload(self.module) };
    }
}

pub struct Kernels {
    pub embed: Kernel,
    /// Its thread count is the most it takes; a launch uses one thread for 16 columns.
    pub add_norm: Kernel,
    pub activate: Kernel,
    pub rope: Kernel,
    pub compact: Kernel,
    pub gather: Kernel,
    pub fill_random: Kernel,
    pub matvec8: Kernel,
    pub matvec16: Kernel,
    pub decode: Kernel,
    pub prefill: Kernel,
    pub merge_tiles: Kernel,
    pub sample: Kernel,
    _modules: [Module; UNITS.len()],
}

impl Kernels {
    pub fn load(gpu: &Rc<Gpu>, head_size: usize, encoder: bool) -> Result<Rc<Self>> {
        let target = Target { architecture: gpu.architecture, head_size, encoder };
        let cache = cache::folder();
        let cache = cache.as_deref();
        let cubins = std::thread::scope(|scope| {
            let jobs = UNITS.map(|unit| scope.spawn(move || compile::cubin(unit, target, cache)));
            jobs.map(|job| job.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let [rows, matvec, decode, prefill, sample] =
            cubins.map(|cubin| Module::load(gpu, &cubin?));
        let (rows, matvec, decode, prefill, sample) = (rows?, matvec?, decode?, prefill?, sample?);

        let shared_row = (head_size + 8) * 2;
        // Four warps with two stages of keys and values each, and the queries.
        let decode_rows = (4 * 2 * 2 + 1) * BLOCK_TOKENS;
        // The queries, and four pages each of keys and values.
        let prefill_rows = TILE_QUERIES + 2 * 4 * BLOCK_TOKENS;
        Ok(Rc::new(Self {
            embed: rows.kernel("embed", 256, 0)?,
            add_norm: rows.kernel("add_norm", 1024, 0)?,
            activate: rows.kernel("activate", 256, 0)?,
            rope: rows.kernel("rope", 256, 0)?,
            compact: rows.kernel("compact", 256, 0)?,
            gather: rows.kernel("gather", 256, 0)?,
            fill_random: rows.kernel("fill_random", 256, 0)?,
            matvec8: matvec.kernel("matvec8", 256, 0)?,
            matvec16: matvec.kernel("matvec16", 256, 0)?,
            decode: decode.kernel("decode", 128, decode_rows * shared_row)?,
            prefill: prefill.kernel("prefill", 128, prefill_rows * shared_row)?,
            merge_tiles: prefill.kernel("merge_tiles", TILE_QUERIES, 0)?,
            sample: sample.kernel("sample", 1024, 0)?,
            _modules: [rows, matvec, decode, prefill, sample],
        }))
    }
}
