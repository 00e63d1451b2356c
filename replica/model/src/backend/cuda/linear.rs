//! Projections: our own kernel while reading the weights is the limit, cuBLASLt above that,
//! unless [`tuning`](super::tuning) has found a quicker way.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::blas::{Blas, Shape};
use super::gpu::{Gpu, arguments};
use super::kernels::Kernels;
use super::matrix::{BLOCK_ROWS, Matrix};
use super::memory::Memory;
use crate::backend::Activation;

const MAX_MATVEC_TOKENS: usize = 16;

/// Mirrors the enum in matvec.cu.
#[derive(Clone, Copy, PartialEq)]
enum Epilogue {
    Plain,
    Gelu,
    SiluGate,
    Logits,
}

/// A way to do a projection. They differ only in the order of their additions.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Method {
    Matvec,
    /// By its rank among cuBLASLt's candidates.
    Blas(usize),
}

pub type Choices = HashMap<Shape, Method>;

/// One product's operands.
#[derive(Clone, Copy)]
pub struct Product<'a> {
    pub output: &'a Memory,
    pub input: &'a Memory,
    pub matrix: &'a Matrix,
    pub tokens: usize,
    /// Whether the output is logits: f32, in rows of `matrix.height`. Otherwise it is bf16, after
    /// the matrix's bias and activation.
    pub f32_output: bool,
}

impl Product<'_> {
    fn shape(&self) -> Shape {
        let Self { tokens, f32_output, matrix: &Matrix { height, width, .. }, .. } = *self;
        Shape { tokens, height, width, has_bias: self.matrix.bias.is_some(), f32_output }
    }

    fn bias(&self) -> u64 {
        self.matrix.bias.as_ref().map_or(0, |bias| bias.address)
    }

    fn epilogue(&self) -> Epilogue {
        match self.matrix.activation {
            _ if self.f32_output => Epilogue::Logits,
            Activation::None => Epilogue::Plain,
            Activation::Gelu => Epilogue::Gelu,
            Activation::SiluGate => Epilogue::SiluGate,
        }
    }
}

pub struct Linear {
    choices: Choices,
    blas: Blas,
    /// cuBLASLt's gate and up products, on their way to `activate`.
    gate_up: Option<Memory>,
    kernels: Rc<Kernels>,
    gpu: Rc<Gpu>,
}

impl Linear {
    /// `gate_up_values` is the size of the largest gated product, if the model has one.
    pub fn new(
        gpu: &Rc<Gpu>,
        kernels: &Rc<Kernels>,
        gate_up_values: Option<usize>,
        choices: Choices,
    ) -> Result<Self> {
        Ok(Self {
            choices,
            blas: Blas::new(gpu)?,
            gate_up: gate_up_values
                .map(|values| Memory::uninitialized(gpu, values * 2))
                .transpose()?,
            kernels: kernels.clone(),
            gpu: gpu.clone(),
        })
    }

    pub fn multiply(&mut self, product: Product) -> Result<()> {
        let method = self.choices.get(&product.shape()).copied().unwrap_or(Method::Matvec);
        self.multiply_by(method, product)
    }

    /// Every method for the product. The first is the one taken when none has been chosen.
    pub fn methods(&mut self, product: Product) -> Result<Vec<Method>> {
        let matvec = self.suits_matvec(product.tokens).then_some(Method::Matvec);
        let candidates = self.blas.candidates(product.shape(), product.bias())?;
        Ok(matvec.into_iter().chain((0..candidates).map(Method::Blas)).collect())
    }

    fn suits_matvec(&self, tokens: usize) -> bool {
        tokens <= MAX_MATVEC_TOKENS && !self.gpu.switches.no_matvec
    }

    /// Where `matvec` does not suit, cuBLASLt's first candidate takes its place.
    pub fn multiply_by(&mut self, method: Method, product: Product) -> Result<()> {
        let (shape, bias, epilogue) = (product.shape(), product.bias(), product.epilogue());
        let Shape { tokens, height, width, .. } = shape;
        let (output, input) = (product.output.address, product.input.address);
        let weights = product.matrix.weights.address;
        if method == Method::Matvec && self.suits_matvec(tokens) {
            let kernel = if tokens <= 8 { &self.kernels.matvec8 } else { &self.kernels.matvec16 };
            let arguments =
                arguments![output, input, weights, bias, tokens, height, width, epilogue as usize];
            return self.gpu.launch(kernel, height / BLOCK_ROWS, arguments);
        }

        let gated = epilogue == Epilogue::SiluGate;
        let sums = match &self.gate_up {
            Some(gate_up) if gated => gate_up.address,
            _ => output,
        };
        let candidate = if let Method::Blas(rank) = method { rank } else { 0 };
        self.blas.multiply(shape, candidate, sums, input, weights, bias)?;
        // cuBLASLt's own GELU is the tanh approximation, which is not BERT's.
        if gated || epilogue == Epilogue::Gelu {
            let (kernel, columns) =
                (&self.kernels.activate, if gated { height / 2 } else { height });
            let blocks = tokens * columns.div_ceil(8 * kernel.threads);
            self.gpu.launch(
                kernel,
                blocks,
                arguments![output, sums, columns, usize::from(gated)],
            )?;
        }
        Ok(())
    }
}
