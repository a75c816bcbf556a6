//! The CPU backend. Operations run before they return, on a pool of threads.

mod attention;
mod cores;
mod gemm;
mod kv;
mod layout;
mod matrix;
mod panels;
mod plain;
mod pool;
pub mod probe;
mod quantize;
mod quantized;
mod rowwise;
mod sample;
mod simd;
mod step;
mod tile;

use std::num::NonZero;
use std::sync::Arc;

use parking_lot::Mutex;
use tandem_domain::Sampled;

use self::gemm::Gemm;
use self::kv::Kv;
use self::matrix::Matrix;
use self::pool::{Disjoint, Pool};
pub use self::quantize::own_scheme;
pub use self::simd::Isa;
use self::simd::{Dots, Isas, Vectors, vectorised};
use self::step::Step;
use crate::SlotList;
use crate::host::Rows;
use crate::{Batch, Device, DeviceError, Heads, HostMatrix, KvDtype, KvShape, Ops, Queue};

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
        let vectors = isa.vectors().ok_or_else(|| {
            let best = Isa::best();
            DeviceError::Unavailable(format!("this CPU lacks {isa}; use --cpu-isa {best}"))
        })?;
        let pool = Arc::new(Pool::new(threads.clamp(1, MAX_THREADS))?);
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

    fn multiply(&self, product: Gemm<'_>, out: &mut Rows) {
        let isas = Isas { vectors: self.vectors, integers: self.integers };
        product.run(&self.pool, isas, &mut self.packed.lock(), out);
    }

    /// Calls `task` with the index and the values of each of the first `len` rows of `out`.
    fn for_rows(&self, out: &mut Rows, len: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        let width = out.width;
        self.pool.for_chunks(out.resize(len), LIGHT_ROWS * width, |chunk, rows| {
            (chunk * LIGHT_ROWS..).zip(rows.chunks_mut(width)).for_each(|(i, row)| task(i, row));
        });
    }
}

impl Queue for Cpu {
    fn fork(&self) -> Result<Self, DeviceError> {
        Ok(self.clone())
    }

    fn progress(&self) -> impl Fn() -> u64 + Send + Sync + use<> {
        let pool = Arc::downgrade(&self.pool);
        move || pool.upgrade().map_or(0, |pool| pool.progress())
    }
}

impl Device for Cpu {
    type Matrix = Matrix;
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
        kv::page_bytes(heads, self.kv_dtype)
    }

    fn matrix(&self, parts: &[HostMatrix<'_>]) -> Result<Matrix, DeviceError> {
        Matrix::stack(&self.pool, parts)
    }

    fn gated_matrix(&self, gate: HostMatrix, up: HostMatrix) -> Result<Matrix, DeviceError> {
        Matrix::gated(&self.pool, [gate, up])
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

impl Ops for Cpu {
    fn stage(&self, batch: &Batch, step: &mut Step) {
        step.plan(batch);
    }

    fn embed(&self, table: &Matrix, step: &Step, sampled: &Vec<Sampled>, out: &mut Rows) {
        let feeds = step.batch.feeds();
        self.for_rows(out, feeds.len(), |row, out| {
            table.unpack_row(feeds[row].token(sampled), out)
        });
    }

    fn rms_norm(&self, x: &Rows, weight: &Rows, eps: f32, out: &mut Rows) {
        assert_eq!([weight.width, out.width], [x.width; 2]);
        self.for_rows(out, x.len, |row, out| {
            vectorised!(self.vectors, |simd| rowwise::rms_norm(
                x.row(row),
                weight.row(0),
                eps,
                out
            ));
        });
    }

    fn gemm(&self, x: &Rows, weight: &Matrix, out: &mut Rows) {
        self.multiply(Gemm { x, weight, accumulate: false }, out);
    }

    fn add_gemm(&self, x: &Rows, weight: &Matrix, out: &mut Rows) {
        assert_eq!(x.len, out.len);
        self.multiply(Gemm { x, weight, accumulate: true }, out);
    }

    fn add_bias(&self, bias: &Rows, x: &mut Rows) {
        assert_eq!(bias.width, x.width);
        self.for_rows(x, x.len, |_, row| {
            row.iter_mut().zip(bias.row(0)).for_each(|(x, bias)| *x += bias);
        });
    }

    fn gate(&self, x: &Rows, out: &mut Rows) {
        assert_eq!(x.width, 2 * out.width);
        self.for_rows(out, x.len, |row, out| {
            vectorised!(self.vectors, |simd| rowwise::gate(x.row(row), out));
        });
    }

    fn norm_heads(&self, qkv: &mut Rows, heads: Heads, weights: &Rows, eps: f32) {
        assert_eq!((qkv.width, weights.width), (heads.qkv_width(), heads.dim));
        self.for_rows(qkv, qkv.len, |_, row| {
            let (queries, keys) = row[..heads.value_at(0)].split_at_mut(heads.key_at(0));
            vectorised!(self.vectors, |simd| {
                rowwise::norm_each(queries, weights.row(0), eps);
                rowwise::norm_each(keys, weights.row(1), eps);
            });
        });
    }

    fn rope_and_store(&self, qkv: &mut Rows, angles: &Rows, step: &Step, kv: &Kv, layer: usize) {
        let width = step.heads.qkv_width();
        assert_eq!((qkv.width, angles.width), (width, step.heads.dim));
        let qkv = Disjoint::new(qkv.resize(qkv.len));
        self.pool.for_each(step.writes.len(), |index| {
            let write = &step.writes[index];
            // SAFETY: each row belongs to one write.
            let rows = unsafe { qkv.get(write.rows.start * width..write.rows.end * width) };
            let page = &mut *kv.page_mut(layer, write.block);
            vectorised!(self.vectors, |simd| {
                kv::rope_and_store(rows, write.position, angles, step.heads, kv.dtype, page);
            });
        });
    }

    fn attend(
        &self,
        qkv: &Rows,
        step: &Step,
        kv: &Kv,
        layer: usize,
        window: Option<usize>,
        out: &mut Rows,
    ) {
        let Step { heads, batch, reads, .. } = step;
        let window = window.unwrap_or(usize::MAX);
        assert_eq!((qkv.width, out.width), (heads.qkv_width(), heads.query * heads.dim));
        let guards: Vec<_> = batch.blocks().iter().map(|block| kv.page(layer, *block)).collect();
        let pages: Vec<_> = guards.iter().map(|page| &**page).collect();
        let out = &Disjoint::new(out.resize(qkv.len));
        self.pool.for_each(reads.len(), |index| {
            let read = &reads[index];
            let span = &batch.spans()[read.span];
            let kv_head = read.kv_head;
            let queries = read.queries.clone();
            let next = reads.get(index + 1).unwrap_or(read);
            let next = (&pages[batch.spans()[next.span].table.clone()], next.kv_head);
            let pages = &pages[span.table.clone()];
            let task = attention::Task {
                heads: *heads,
                kv_head,
                queries,
                span,
                window,
                pages,
                next,
                qkv,
                out,
            };
            match kv.dtype {
                KvDtype::Bf16 => vectorised!(self.vectors, |simd| task.run::<_, u16>(simd)),
                KvDtype::Int8 => vectorised!(self.vectors, |simd| task.run::<_, i8>(simd)),
            }
        });
    }

    fn gather(&self, x: &Rows, step: &Step, out: &mut Rows) {
        out.gather(x, &step.batch);
    }

    fn scatter_states(&self, x: &Rows, step: &Step, states: &Kv, layer: usize) {
        for (row, state_slot) in step.batch.state_slots(SlotList::Kept).iter().enumerate() {
            state_slot.inspect(|state_slot| states.scatter_states(layer, *state_slot, x.row(row)));
        }
    }

    fn gather_states(
        &self,
        states: &Kv,
        layer: usize,
        step: &Step,
        list: SlotList,
        out: &mut Rows,
    ) {
        for (row, out) in out.resize_rows(step.batch.feeds().len()).enumerate() {
            match step.batch.state_slots(list).get(row) {
                Some(Some(state_slot)) => states.gather_states(layer, *state_slot, out),
                _ => out.fill(0.0),
            }
        }
    }

    fn copy_columns(&self, x: &Rows, column: usize, out: &mut Rows) {
        out.copy_columns(x, column);
    }

    fn expand_vocab(&self, x: &Rows, columns: &Rows, out: &mut Rows) {
        self.for_rows(out, x.len, |row, out| x.expand_vocab(row, columns, out));
    }

    fn sample(&self, logits: &Rows, vocab: usize, step: &Step, sampled: &mut Vec<Sampled>) {
        let requests = step.batch.sample_requests();
        let words = step.batch.words();
        let sampled = Mutex::new(sampled);
        self.pool.for_each(requests.len(), |row| {
            let logits = logits.row(row);
            let request = &requests[row];
            let pick =
                vectorised!(self.vectors, |simd| sample::sample(logits, vocab, request, words));
            sampled.lock()[request.slot] = pick;
        });
    }
}
