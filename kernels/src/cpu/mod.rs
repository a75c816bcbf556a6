//! The CPU backend. Operations run before they return, on a pool of threads.

mod attention;
mod cores;
mod gemm;
mod grouped_gemm;
mod kv;
mod latent;
mod latent_attention;
mod latent_pages;
mod layout;
mod matrix;
mod numa;
mod operations;
mod panels;
mod plain;
mod pool;
pub mod probe;
mod quantize;
mod quantized;
mod recurrent;
mod routing;
mod rowwise;
mod sample;
mod simd;
mod step;
mod tile;

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_domain::Sampled;

use self::gemm::Gemm;
use self::grouped_gemm::Experts;
use self::kv::Kv;
pub use self::kv::page_bytes;
use self::matrix::Matrix;
use self::pool::Pool;
pub use self::quantize::own_scheme;
use self::routing::Routing;
pub use self::simd::Isa;
use self::simd::{Dots, Isas, Vectors};
use self::step::Step;
use crate::host::Rows;
use crate::host_collective::HostDevice;
use crate::{Device, DeviceError, Heads, HostMatrix, KvDtype, KvShape, Queue, Router, Weight};

/// The most threads that a backend takes.
pub const MAX_THREADS: usize = 1024;

/// Rows in one task of an operation that does little for each row.
const LIGHT_ROWS: usize = 16;

/// All cores of one machine, or some of them. Clones share the threads.
#[derive(Clone)]
pub struct Cpu {
    pool: Arc<Pool>,
    isa: Isa,
    vectors: Vectors,
    integers: Dots,
    kv_dtype: KvDtype,
    packed: Arc<Mutex<Vec<gemm::Line>>>,
}

impl Cpu {
    /// Starts a backend with `threads` threads that uses `isa`.
    pub fn new(threads: usize, isa: Isa) -> Result<Self, DeviceError> {
        Self::on_cores(threads, isa, None)
    }

    /// Divides its threads among the backends of `width` ranks, with at least one for each. Where the
    /// machine has several NUMA nodes, each rank keeps to its own.
    pub fn into_ranks(self, width: usize) -> Result<Vec<Self>, DeviceError> {
        if width == 1 {
            return Ok(vec![self]);
        }
        let threads = self.pool.threads();
        let nodes = numa::nodes(Path::new("/sys/devices/system/node"), &cores::allowed());
        let of_rank = |rank: usize| {
            let cores = numa::cores_of_rank(&nodes, rank, width);
            let backend = Self::on_cores((threads + width - 1 - rank) / width, self.isa, cores)?;
            Ok(backend.with_kv_dtype(self.kv_dtype))
        };
        (0..width).map(of_rank).collect()
    }

    fn on_cores(threads: usize, isa: Isa, cores: Option<Vec<usize>>) -> Result<Self, DeviceError> {
        let vectors = isa.vectors().ok_or_else(|| {
            let best = Isa::best();
            DeviceError::Unavailable(format!("this CPU lacks {isa}; use --cpu-isa {best}"))
        })?;
        let pool = Arc::new(Pool::new(threads.clamp(1, MAX_THREADS), cores)?);
        let integers = isa.integers();
        let kv_dtype = KvDtype::default();
        Ok(Self { pool, isa, vectors, integers, kv_dtype, packed: Arc::default() })
    }

    /// The cores that this process may use, given its affinity and its cgroup's CPU quota.
    pub fn available_threads() -> usize {
        std::thread::available_parallelism().map_or(1, NonZero::get)
    }

    /// Calls `task` with each chunk of `len` bytes and its index, on all the threads.
    pub fn for_chunks(&self, bytes: &mut [u8], len: usize, task: impl Fn(usize, &mut [u8]) + Sync) {
        self.pool.for_chunks(bytes, len, task);
    }

    fn isas(&self) -> Isas {
        Isas { vectors: self.vectors, integers: self.integers }
    }

    fn multiply(&self, product: Gemm<'_>, out: &mut Rows) {
        product.run(&self.pool, self.isas(), &mut self.packed.lock(), out);
    }

    /// Calls `task` with the index and the values of each of the first `len` rows of `out`.
    fn for_rows(&self, out: &mut Rows, len: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        let width = out.width;
        self.for_each_row(out.resize(len), width, task);
    }
}

impl HostDevice for Cpu {
    fn for_each_row(
        &self,
        values: &mut [f32],
        width: usize,
        task: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        self.pool.for_chunks(values, LIGHT_ROWS * width, |chunk, rows| {
            (chunk * LIGHT_ROWS..).zip(rows.chunks_mut(width)).for_each(|(i, row)| task(i, row));
        });
    }
}

impl Queue for Cpu {
    fn fork(&self) -> Result<Self, DeviceError> {
        Ok(self.clone())
    }

    fn bind_thread(&self) {
        self.pool.bind_thread();
    }

    fn progress(&self) -> impl Fn() -> u64 + Send + Sync + use<> {
        let pool = Arc::downgrade(&self.pool);
        move || pool.upgrade().map_or(0, |pool| pool.progress())
    }
}

impl Device for Cpu {
    type Matrix = Matrix;
    type Experts = Experts;
    type Routing = Routing;
    type Rows = Rows;
    type Kv = Kv;
    type Step = Step;
    type SampledTokens = Vec<Sampled>;

    fn kv_dtype(&self) -> KvDtype {
        self.kv_dtype
    }

    fn with_kv_dtype(self, kv_dtype: KvDtype) -> Self {
        Self { kv_dtype, ..self }
    }

    fn kind(&self) -> &str {
        "cpu"
    }

    fn describe(&self) -> String {
        let threads = self.pool.threads();
        format!("cpu ({}, {threads} thread{})", self.isa, if threads == 1 { "" } else { "s" })
    }

    fn page_bytes(&self, heads: Heads) -> usize {
        page_bytes(heads, self.kv_dtype)
    }

    fn matrix(&self, parts: &[HostMatrix<'_>]) -> Result<Matrix, DeviceError> {
        Matrix::stack(&self.pool, parts)
    }

    fn gated_matrix(&self, gate: HostMatrix, up: HostMatrix) -> Result<Matrix, DeviceError> {
        Matrix::gated(&self.pool, gate, up)
    }

    fn experts(&self, count: usize, weight: Weight) -> Result<Experts, DeviceError> {
        Experts::new(count, weight)
    }

    fn pack_expert(
        &self,
        experts: &mut Experts,
        index: usize,
        parts: &[HostMatrix<'_>],
    ) -> Result<(), DeviceError> {
        experts.pack(&self.pool, index, parts);
        Ok(())
    }

    fn routing(&self, _rows: usize, router: Router) -> Result<Routing, DeviceError> {
        Ok(Routing::new(router))
    }

    fn rows(&self, capacity: usize, width: usize) -> Result<Rows, DeviceError> {
        Rows::new(capacity, width)
    }

    fn upload(&self, values: &[f32], width: usize) -> Result<Rows, DeviceError> {
        Rows::from_values(values, width)
    }

    fn kv(&self, shape: KvShape) -> Result<Kv, DeviceError> {
        Kv::new(shape, self.kv_dtype)
    }

    fn states(&self, shape: KvShape) -> Result<Kv, DeviceError> {
        Kv::new(shape, KvDtype::Bf16)
    }

    fn step(&self, _rows: usize, _context: usize, shape: KvShape) -> Result<Step, DeviceError> {
        Ok(Step::new(shape.heads))
    }

    fn sampled_tokens(&self, slots: usize) -> Result<Vec<Sampled>, DeviceError> {
        Ok(vec![Sampled::default(); slots])
    }

    fn read_sampled(
        &self,
        sampled: &Vec<Sampled>,
        count: usize,
    ) -> Result<Vec<Sampled>, DeviceError> {
        Ok(sampled[..count].to_vec())
    }

    fn download(&self, rows: &Rows) -> Result<Vec<f32>, DeviceError> {
        Ok(rows.values().to_vec())
    }
}
