//! Yardsticks: the memory's read bandwidth, and cuBLASLt.
//!
//! cuBLASLt picks its algorithm by row count, so it is not row-invariant and serves no request.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublaslt::result as lt;
use cudarc::cublaslt::result::CublasError;
use cudarc::cublaslt::sys::{self, cudaDataType};

use super::driver::Memory;
use super::launch::arguments;
use super::program::Program;
use super::rows::Rows;
use super::{Cuda, library};
use crate::{Device, DeviceError, Dtype, HostMatrix, Queue};

/// Bytes a second that the GPU reads, at the best of several grids. `bytes` should be far more than
/// its cache holds.
pub fn bandwidth(cuda: &Cuda, bytes: usize) -> Result<f64, DeviceError> {
    let kernel = cuda.device.kernel(Program::read())?;
    let stream_context = &mut *cuda.stream_context.lock();
    let memory = Memory::new(&cuda.device.context, bytes)?;
    let sink = stream_context.zeroed(4)?;
    // Random bytes, as weights are: zeros take less power, and can be faster.
    stream_context.write(&memory, 0..bytes, |_, buffer| fastrand::fill(buffer))?;
    let mut best = f64::INFINITY;
    for resident in [2, 4, 8, 32] {
        const READS: usize = 8;
        stream_context.wait(0)?;
        let start = stream_context.time;
        let blocks = resident * cuda.gpu().multiprocessors;
        for _ in 0..READS {
            let grid = [blocks, kernel.threads as usize];
            stream_context.record(&kernel, grid, arguments![&memory, bytes / 16, &sink]);
        }
        stream_context.wait(0)?;
        best = best.min((stream_context.time - start).as_secs_f64() / READS as f64);
    }
    Ok(bytes as f64 / best)
}

/// cuBLASLt's version, such as 130100, if it is installed.
pub fn cublaslt_version() -> Option<usize> {
    // The binding asks the loader by name, and gets a library that is loaded already under that name.
    std::mem::forget(library::candidates("cublasLt").next());
    // SAFETY: the first call loads NVIDIA's library if there is one, and the second needs no more.
    unsafe { sys::is_culib_present().then(|| sys::cublasLtGetVersion()) }
}

/// cuBLASLt's GEMM with one bfloat16 weight.
pub struct CublasLtGemm<'a> {
    cuda: &'a Cuda,
    handle: sys::cublasLtHandle_t,
    operation: sys::cublasLtMatmulDesc_t,
    preference: sys::cublasLtMatmulPreference_t,
    /// Of the weight, the rows and the result.
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    algorithms: Vec<sys::cublasLtMatmulAlgo_t>,
    weight: Arc<Memory>,
    x: Arc<Memory>,
    out: Rows,
}

fn refusal(error: CublasError) -> DeviceError {
    DeviceError::Unavailable(format!("cuBLASLt failed: {:?}", error.0))
}

impl<'a> CublasLtGemm<'a> {
    /// Prepares the product of the operands `x` with `weight`, which may come in parts.
    pub fn new(cuda: &'a Cuda, x: &Rows, weight: &[HostMatrix<'_>]) -> Result<Self, DeviceError> {
        assert!(x.dtype == Dtype::Bf16 && weight[0].format == crate::Format::BF16);
        if cublaslt_version().is_none() {
            return Err(DeviceError::Unavailable("cuBLASLt was not found".into()));
        }
        let bytes = Vec::from_iter(weight.iter().map(|part| part.bytes)).concat();
        let outputs = bytes.len() / (x.width * Dtype::Bf16.bytes());
        let weight = Memory::new(&cuda.device.context, bytes.len())?;
        // As a server on cuBLASLt would have it, which is less to write than fp32.
        let mut out = cuda.operands(x.len, outputs, Dtype::Bf16)?;
        out.resize(x.len, outputs);
        cuda.stream_context.lock().write_bytes(&weight, &bytes)?;
        // This also leaves the context current, which is how cuBLASLt learns its device.
        cuda.wait(0)?;
        let mut gemm = Self {
            cuda,
            handle: null_mut(),
            operation: null_mut(),
            preference: null_mut(),
            layouts: [null_mut(); 3],
            algorithms: Vec::new(),
            weight,
            x: Arc::clone(&x.memory),
            out,
        };
        gemm.describe(x).map_err(refusal)?;
        Ok(gemm)
    }

    /// In cuBLASLt's column-major terms, the result is the transposed weight times the rows.
    fn describe(&mut self, x: &Rows) -> Result<(), CublasError> {
        let inputs = x.width;
        let outputs = self.out.width;
        let shapes = [
            [inputs, outputs, inputs],
            [inputs, x.len, x.stride()],
            [outputs, x.len, self.out.stride()],
        ];
        for (layout, [height, width, stride]) in self.layouts.iter_mut().zip(shapes) {
            let dtype = cudaDataType::CUDA_R_16BF;
            *layout = lt::create_matrix_layout(dtype, height as u64, width as u64, stride as i64)?;
        }
        self.handle = lt::create_handle()?;
        let compute = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        self.operation = lt::create_matmul_desc(compute, cudaDataType::CUDA_R_32F)?;
        self.preference = lt::create_matmul_pref()?;

        let transposed = 1i32;
        let room = self.cuda.workspace.bytes as u64;
        let transposes = sys::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
        let limit =
            sys::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
        let [weight, x, out] = self.layouts;
        // SAFETY: all descriptors are alive, each attribute has the size given, and the results are
        // plain numbers with room for as many as are asked for.
        unsafe {
            lt::set_matmul_desc_attribute(
                self.operation,
                transposes,
                (&raw const transposed).cast(),
                4,
            )?;
            lt::set_matmul_pref_attribute(self.preference, limit, (&raw const room).cast(), 8)?;
            let mut results = [std::mem::zeroed(); 4];
            let mut count = 0;
            sys::cublasLtMatmulAlgoGetHeuristic(
                self.handle,
                self.operation,
                weight,
                x,
                out,
                out,
                self.preference,
                results.len() as i32,
                results.as_mut_ptr(),
                &mut count,
            )
            .result()?;
            self.algorithms = results[..count as usize].iter().map(|result| result.algo).collect();
        }
        Ok(())
    }

    /// How many algorithms cuBLASLt suggests.
    pub fn algorithms(&self) -> usize {
        self.algorithms.len()
    }

    /// Submits the GEMM `repeats` times with one of those algorithms, as one piece.
    pub fn submit(&self, algorithm: usize, repeats: usize) -> Result<(), DeviceError> {
        let address =
            |memory: &Memory| std::ptr::without_provenance_mut::<c_void>(memory.at(0, 0) as usize);
        let [weight, x, out] = self.layouts;
        let workspace = &self.cuda.workspace;
        let one = 1f32;
        let zero = 0f32;
        self.cuda.stream_context.lock().timed(|stream_context| {
            // SAFETY: the layouts describe this memory, which outlives the work: `drop` waits for it.
            let multiply = |_| unsafe {
                lt::matmul(
                    self.handle,
                    self.operation,
                    (&raw const one).cast(),
                    (&raw const zero).cast(),
                    address(&self.weight),
                    weight,
                    address(&self.x),
                    x,
                    address(&self.out.memory),
                    out,
                    address(&self.out.memory),
                    out,
                    &self.algorithms[algorithm],
                    address(workspace),
                    workspace.bytes,
                    stream_context.stream.raw.0.cast(),
                )
            };
            (0..repeats).try_for_each(multiply).map_err(refusal)
        })
    }

    /// The last result.
    pub fn result(&self) -> Result<Vec<f32>, DeviceError> {
        self.out.download(&mut self.cuda.stream_context.lock())
    }
}

impl Drop for CublasLtGemm<'_> {
    fn drop(&mut self) {
        let _ = self.cuda.wait(0);
        // SAFETY: each was made by cuBLASLt unless it is null, and is destroyed once.
        unsafe {
            for layout in self.layouts.into_iter().filter(|layout| !layout.is_null()) {
                let _ = lt::destroy_matrix_layout(layout);
            }
            let _ = (!self.preference.is_null()).then(|| lt::destroy_matmul_pref(self.preference));
            let _ = (!self.operation.is_null()).then(|| lt::destroy_matmul_desc(self.operation));
            let _ = (!self.handle.is_null()).then(|| lt::destroy_handle(self.handle));
        }
    }
}
