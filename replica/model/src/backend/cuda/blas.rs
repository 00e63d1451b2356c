//! Matrix products through cuBLASLt, with one plan kept for each shape.
//!
//! cuBLASLt is column-major, so our row-major `output[tokens, height] = input[tokens, width] *
//! weights[height, width]^T` is its `D[height, tokens] = A[width, height]^T * B[width, tokens]`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t as Attribute;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t as PreferenceAttribute;
use cudarc::cublaslt::sys::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
use cudarc::cublaslt::{result, sys};
use serde::{Deserialize, Serialize};

use super::gpu::Gpu;
use super::memory::DeviceMemory;

/// The workspace that NVIDIA recommends for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;
/// How many algorithms to ask the heuristic for.
const CANDIDATES: usize = 8;
/// `CUBLAS_OP_T`, which cudarc defines only with its `cublas` feature.
const TRANSPOSE: i32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MatmulShape {
    pub tokens: usize,
    pub height: usize,
    pub width: usize,
    pub has_bias: bool,
    pub f32_output: bool,
}

/// What a shape's candidates depend on, beside the card.
pub fn settings() -> String {
    // SAFETY: it takes nothing, and opening the GPU has found the library.
    let version = unsafe { sys::cublasLtGetVersion() };
    format!("{version} {WORKSPACE_BYTES} {CANDIDATES}")
}

/// A cuBLASLt object and the function that destroys it.
struct BlasObject<T: Copy>(T, unsafe fn(T) -> Result<(), result::CublasError>);

impl<T: Copy> Drop for BlasObject<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and work in the stream does not refer to it.
        let _ = unsafe { self.1(self.0) };
    }
}

struct BlasDescription(BlasObject<sys::cublasLtMatmulDesc_t>);

impl BlasDescription {
    fn set<T>(&self, attribute: Attribute, value: T) -> Result<()> {
        let value = std::ptr::from_ref(&value).cast();
        // SAFETY: the library checks the size, and copies the value.
        unsafe { result::set_matmul_desc_attribute(self.0.0, attribute, value, size_of::<T>()) }
            .with_context(|| format!("cannot set {attribute:?}"))
    }
}

struct BlasPreference(BlasObject<sys::cublasLtMatmulPreference_t>);

impl BlasPreference {
    fn set<T>(&self, attribute: PreferenceAttribute, value: T) -> Result<()> {
        let value = std::ptr::from_ref(&value).cast();
        // SAFETY: the library checks the size, and copies the value.
        unsafe { result::set_matmul_pref_attribute(self.0.0, attribute, value, size_of::<T>()) }
            .with_context(|| format!("cannot set {attribute:?}"))
    }
}

struct BlasPlan {
    description: BlasDescription,
    weights: BlasObject<sys::cublasLtMatrixLayout_t>,
    input: BlasObject<sys::cublasLtMatrixLayout_t>,
    output: BlasObject<sys::cublasLtMatrixLayout_t>,
    /// At least one, from the quickest by the heuristic's estimate.
    candidates: Vec<sys::cublasLtMatmulAlgo_t>,
}

impl BlasPlan {
    fn new(handle: sys::cublasLtHandle_t, shape: MatmulShape, bias: u64) -> Result<Self> {
        let compute = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let description = result::create_matmul_desc(compute, CUDA_R_32F)?;
        let description = BlasDescription(BlasObject(description, result::destroy_matmul_desc));
        description.set(Attribute::CUBLASLT_MATMUL_DESC_TRANSA, TRANSPOSE)?;
        if shape.has_bias {
            let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32;
            description.set(Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
            // The heuristic reads the bias's alignment from its address.
            description.set(Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
        }
        let layout = |kind, rows: usize, columns: usize| {
            result::create_matrix_layout(kind, rows as u64, columns as u64, rows as i64)
                .map(|layout| BlasObject(layout, result::destroy_matrix_layout))
        };
        let weights = layout(CUDA_R_16BF, shape.width, shape.height)?;
        let input = layout(CUDA_R_16BF, shape.width, shape.tokens)?;
        let kind = if shape.f32_output { CUDA_R_32F } else { CUDA_R_16BF };
        let output = layout(kind, shape.height, shape.tokens)?;

        let preference =
            BlasPreference(BlasObject(result::create_matmul_pref()?, result::destroy_matmul_pref));
        preference.set(
            PreferenceAttribute::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            WORKSPACE_BYTES as u64,
        )?;
        // cuBLASLt's other ways of splitting a sum between blocks round each part to bf16.
        let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        preference.set(PreferenceAttribute::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_f32)?;
        let mut count = 0;
        // SAFETY: every object is live, zeros are a valid result, and there is room for them all.
        let results = unsafe {
            let mut results: [sys::cublasLtMatmulHeuristicResult_t; CANDIDATES] =
                std::mem::zeroed();
            sys::cublasLtMatmulAlgoGetHeuristic(
                handle,
                description.0.0,
                weights.0,
                input.0,
                output.0,
                output.0,
                preference.0.0,
                CANDIDATES as i32,
                results.as_mut_ptr(),
                &mut count,
            )
            .result()?;
            results
        };
        let usable =
            results.iter().take(count as usize).filter(|found| found.state.result().is_ok());
        let candidates: Vec<_> = usable.map(|found| found.algo).collect();
        ensure!(!candidates.is_empty(), "it offers no algorithm");
        Ok(Self { description, weights, input, output, candidates })
    }
}

pub struct Blas {
    /// The first field: dropping it waits for the stream, which must precede destroying `handle`.
    workspace: DeviceMemory,
    plans: HashMap<MatmulShape, BlasPlan>,
    handle: BlasObject<sys::cublasLtHandle_t>,
    gpu: Rc<Gpu>,
}

impl Blas {
    pub fn new(gpu: &Rc<Gpu>) -> Result<Self> {
        let handle = result::create_handle().context("cannot start cuBLASLt")?;
        Ok(Self {
            handle: BlasObject(handle, result::destroy_handle),
            workspace: DeviceMemory::uninitialized(gpu, WORKSPACE_BYTES)?,
            plans: HashMap::new(),
            gpu: gpu.clone(),
        })
    }

    /// How many algorithms [`Blas::multiply`] has for the shape.
    pub fn candidates(&mut self, shape: MatmulShape, bias: u64) -> Result<usize> {
        if let Entry::Vacant(entry) = self.plans.entry(shape) {
            let plan = BlasPlan::new(self.handle.0, shape, bias);
            entry.insert(plan.with_context(|| format!("cuBLASLt has no plan for {shape:?}"))?);
        }
        Ok(self.plans[&shape].candidates.len())
    }

    /// Every address is the start of an allocation. The bias is bf16. A `candidate` that is not
    /// on offer stands for the first.
    pub fn multiply(
        &mut self,
        shape: MatmulShape,
        candidate: usize,
        output: u64,
        input: u64,
        weights: u64,
        bias: u64,
    ) -> Result<()> {
        let candidate = if candidate < self.candidates(shape, bias)? { candidate } else { 0 };
        let plan = &self.plans[&shape];
        if shape.has_bias {
            plan.description.set(Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
        }
        let MatmulShape { tokens, height, width, .. } = shape;
        self.gpu.traced(format_args!("cuBLASLt {tokens}x{height}x{width}"), || {
            let (alpha, beta) = (1.0_f32, 0.0_f32);
            // SAFETY: the operands have the plan's shapes, and are freed only after a wait for
            // the stream. With a beta of 0 the old output is not read.
            Ok(unsafe {
                result::matmul(
                    self.handle.0,
                    plan.description.0.0,
                    std::ptr::from_ref(&alpha).cast(),
                    std::ptr::from_ref(&beta).cast(),
                    weights as *const c_void,
                    plan.weights.0,
                    input as *const c_void,
                    plan.input.0,
                    output as *const c_void,
                    plan.output.0,
                    output as *mut c_void,
                    plan.output.0,
                    &plan.candidates[candidate],
                    self.workspace.address as *mut c_void,
                    WORKSPACE_BYTES,
                    self.gpu.stream.cast(),
                )
            }?)
        })
    }
}
