//! Compiles the kernels with NVRTC for one card and head size, and keeps the result on disk.

use std::ffi::{CStr, CString, c_char};
use std::path::Path;

use anyhow::{Context, Result, bail};
use cudarc::nvrtc::{result, sys};

use super::cache;

/// A file of CUDA C.
#[derive(Clone, Copy)]
pub struct Source {
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! sources {
    ($($name:literal),*) => {
        [$(Source { name: $name, text: include_str!(concat!("../kernels/", $name)) }),*]
    };
}

const HEADERS: [Source; 5] =
    sources!("adjust.cuh", "common.cuh", "partial.cuh", "ptx.cuh", "softmax.cuh");
pub const UNITS: [Source; 5] =
    sources!("rows.cu", "matvec.cu", "decode.cu", "prefill.cu", "sample.cu");
pub const MATVEC: Source = UNITS[1];

/// What kernels are specialised for.
#[derive(Debug, Clone, Copy)]
pub struct Target {
    pub architecture: u32,
    pub head_size: usize,
    pub encoder: bool,
}

impl Target {
    fn options(self) -> Vec<String> {
        vec![
            // A real architecture gives machine code, so the driver has nothing left to compile.
            format!("--gpu-architecture=sm_{}", self.architecture),
            format!("-DHEAD_DIM={}", self.head_size),
            format!("-DENCODER={}", u8::from(self.encoder)),
            "--std=c++17".to_owned(),
            // Lets compute-sanitizer and profilers name source lines.
            "--generate-line-info".to_owned(),
        ]
    }
}

/// The major and minor version of the NVRTC that was loaded.
pub fn nvrtc_version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are to live integers.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result()?;
    Ok((major, minor))
}

/// The name of a cache entry that depends on the unit's source, on NVRTC, and on `settings`.
pub fn entry_name(prefix: &str, unit: Source, settings: &str) -> Result<String> {
    let settings = format!("{:?} {settings}", nvrtc_version()?);
    let sources = HEADERS.iter().chain([&unit]).map(|source| source.text);
    Ok(cache::name(prefix, sources.chain([settings.as_str()])))
}

/// The unit's machine code, from the cache in `folder` if it is there.
pub fn cubin(unit: Source, target: Target, folder: Option<&Path>) -> Result<Vec<u8>> {
    let options = target.options();
    let name = entry_name(unit.name, unit, &format!("{options:?}"))?;
    let path = folder.map(|folder| folder.join(name));
    if let Some(cubin) = path.as_deref().and_then(cache::read) {
        return Ok(cubin);
    }
    let (cubin, _) = compile(unit, &options)?;
    if let Some(path) = path {
        cache::write(&path, &cubin);
    }
    Ok(cubin)
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours.
        let _ = unsafe { sys::nvrtcDestroyProgram(&mut self.0) };
    }
}

/// Returns the machine code and the compiler's log.
fn compile(unit: Source, options: &[String]) -> Result<(Vec<u8>, String)> {
    let c_string = |text: &str| CString::new(text).expect("kernel sources hold no NUL");
    let (text, name) = (c_string(unit.text), c_string(unit.name));
    let texts = HEADERS.map(|header| c_string(header.text));
    let names = HEADERS.map(|header| c_string(header.name));
    let pointers = |strings: &[CString]| -> Vec<*const c_char> {
        strings.iter().map(|string| string.as_ptr()).collect()
    };
    // SAFETY: every string outlives the program, and the output has the size that NVRTC asked for.
    unsafe {
        let mut handle = std::ptr::null_mut();
        sys::nvrtcCreateProgram(
            &mut handle,
            text.as_ptr(),
            name.as_ptr(),
            HEADERS.len() as i32,
            pointers(&texts).as_ptr(),
            pointers(&names).as_ptr(),
        )
        .result()?;
        let program = Program(handle);
        let compiled = result::compile_program(program.0, options);
        let log = result::get_program_log(program.0)?;
        let log = CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned();
        if let Err(error) = compiled {
            let (major, minor) = nvrtc_version()?;
            bail!(
                "NVRTC {major}.{minor} cannot compile {} with {options:?}: {error}\n{log}",
                unit.name
            );
        }
        let mut bytes = 0;
        sys::nvrtcGetCUBINSize(program.0, &mut bytes).result()?;
        let mut cubin = vec![0_u8; bytes];
        sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast())
            .result()
            .context("NVRTC made no machine code")?;
        Ok((cubin, log))
    }
}

#[cfg(test)]
mod tests;
