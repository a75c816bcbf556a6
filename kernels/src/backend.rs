//! What a device has to offer.

use tandem_domain::Sampled;

use crate::{Batch, Dtype, HostMatrix, KvDtype, KvShape, KvStore, Queue, SlotList};

/// A device could not do its work.
#[derive(Clone, Debug, thiserror::Error)]
pub enum DeviceError {
    /// An allocation failed.
    #[error(
        "{device} ran out of memory while allocating {bytes} bytes; lower --kv-memory or \
         --max-step-tokens, or choose a smaller model"
    )]
    OutOfMemory {
        /// Whose memory.
        device: String,
        /// The size asked for.
        bytes: usize,
    },
    /// The device cannot be used as asked.
    #[error("{0}")]
    Unavailable(String),
    /// The device failed. Nothing that it holds can be trusted, and every later call fails too.
    #[error("{device} failed: {cause}; restart the node, and run `tandem doctor` if it recurs")]
    Fault {
        /// Which device.
        device: String,
        /// What its driver said.
        cause: String,
    },
}

/// The attention heads of a layer. A row of projections holds all queries, then keys, then values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Heads {
    /// Query heads, a multiple of `kv`.
    pub query: usize,
    /// Key and value heads.
    pub kv: usize,
    /// Values in one head: even, and at most [`crate::MAX_HEAD_DIM`].
    pub dim: usize,
}

impl std::fmt::Display for Heads {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} query and {} KV heads of {}", self.query, self.kv, self.dim)
    }
}

impl Heads {
    /// Values in a row of queries, keys and values.
    pub fn qkv_width(&self) -> usize {
        (self.query + 2 * self.kv) * self.dim
    }

    /// Where in such a row the key of `head` starts.
    pub fn key_at(&self, head: usize) -> usize {
        (self.query + head) * self.dim
    }

    /// Where in such a row the value of `head` starts.
    pub fn value_at(&self, head: usize) -> usize {
        (self.query + self.kv + head) * self.dim
    }

    /// What scores are multiplied by.
    pub fn scale(&self) -> f32 {
        1.0 / (self.dim as f32).sqrt()
    }
}

/// A device that runs forward passes.
///
/// Buffers live on the device and are allocated once. Operations are queued in order and may
/// return before they have run; a fault surfaces at the next call that waits. An operation sets
/// how many rows of its output are in use. Mismatched shapes are a bug in the caller, and panic.
pub trait Backend: Queue {
    /// A packed weight.
    type Matrix: Send + Sync;
    /// Rows of values, in fp32 unless allocated as [`operands`](Self::operands).
    type Rows: Send + Sync;
    /// A paged KV pool.
    type Kv: KvStore;
    /// A [`Batch`] on the device, with whatever the backend plans once for all layers.
    type Step: Send;
    /// Numbered slots for sampled tokens.
    type SampledTokens: Send;

    /// Whether GEMMs quantize their inputs to eight bits, and so gain by rotated weights. Other
    /// backends take none.
    const ROTATES: bool = true;

    /// The precision of the KV pools that it makes.
    fn kv_dtype(&self) -> KvDtype;
    /// The same device with another KV precision, which its forks inherit.
    fn with_kv_dtype(self, dtype: KvDtype) -> Self;
    /// Names the arithmetic and the KV layout. Devices of one kind give the same bits.
    fn kind(&self) -> &str;
    /// Describes the device to people.
    fn describe(&self) -> String;
    /// Bytes in one KV page.
    fn page_bytes(&self, heads: Heads) -> usize;
    /// If the device has memory of its own: a name that no other has anywhere, and all its bytes.
    fn identity(&self) -> Option<(String, u64)> {
        None
    }
    /// Free bytes, if the device has memory of its own.
    fn free_memory(&self) -> Result<Option<u64>, DeviceError> {
        Ok(None)
    }
    /// Bytes that steps need beside their rows and their pool, where that is more than a trifle.
    fn step_bytes(&self, _rows: usize, _context: usize, _heads: Heads, _vocab: usize) -> u64 {
        0
    }

    /// Packs `parts`, of one row length, into a weight with all their outputs. Where the format
    /// changes, the outputs before are even in number.
    fn matrix(&self, parts: &[HostMatrix<'_>]) -> Result<Self::Matrix, DeviceError>;
    /// Packs a weight whose product with `x` is `silu(gate x) * (up x)`. The two are alike.
    fn gated_matrix(
        &self,
        gate: HostMatrix<'_>,
        up: HostMatrix<'_>,
    ) -> Result<Self::Matrix, DeviceError>;
    /// Allocates room for `capacity` rows of `width` values.
    fn rows(&self, capacity: usize, width: usize) -> Result<Self::Rows, DeviceError>;
    /// Allocates rows that only GEMMs with weights of this precision read. A backend may
    /// keep them in that precision. A norm, attention or a gated GEMM can write them.
    fn operands(
        &self,
        capacity: usize,
        width: usize,
        _dtype: Dtype,
    ) -> Result<Self::Rows, DeviceError> {
        self.rows(capacity, width)
    }
    /// Copies rows of `width` values to the device.
    fn upload(&self, values: &[f32], width: usize) -> Result<Self::Rows, DeviceError>;
    /// Allocates a KV pool.
    fn kv(&self, shape: KvShape) -> Result<Self::Kv, DeviceError>;
    /// Allocates a pool [of states](KvShape::of_states).
    fn states(&self, shape: KvShape) -> Result<Self::Kv, DeviceError>;
    /// Allocates room for batches of up to `rows` rows over a pool of this shape, whose sequences
    /// have up to `context` tokens.
    fn step(&self, rows: usize, context: usize, shape: KvShape) -> Result<Self::Step, DeviceError>;
    /// Allocates `slots` slots for sampled tokens.
    fn sampled_tokens(&self, slots: usize) -> Result<Self::SampledTokens, DeviceError>;

    /// Makes `batch` the content of `step`.
    fn stage(&self, batch: &Batch, step: &mut Self::Step);
    /// Looks up the embedding of each row's token.
    fn embed(
        &self,
        table: &Self::Matrix,
        step: &Self::Step,
        sampled: &Self::SampledTokens,
        out: &mut Self::Rows,
    );
    /// Scales each row to a root mean square of one, then by `weight`.
    fn rms_norm(&self, x: &Self::Rows, weight: &Self::Rows, eps: f32, out: &mut Self::Rows);
    /// Sets `out` to the product of each row of `x` with `weight`.
    fn gemm(&self, x: &Self::Rows, weight: &Self::Matrix, out: &mut Self::Rows);
    /// Adds that product to `out`. The weight is not gated.
    fn add_gemm(&self, x: &Self::Rows, weight: &Self::Matrix, out: &mut Self::Rows);
    /// Adds the one row of `bias` to each row.
    fn add_bias(&self, bias: &Self::Rows, x: &mut Self::Rows);
    /// Sets `out` to `silu(first half of x) * second half`, for weights whose biases come between
    /// their GEMM and their gating.
    fn gate(&self, x: &Self::Rows, out: &mut Self::Rows);
    /// Normalises each query and key head in place, as [`rms_norm`](Self::rms_norm) does a row.
    /// `weights` has a row for the queries and one for the keys.
    fn norm_heads(&self, qkv: &mut Self::Rows, heads: Heads, weights: &Self::Rows, eps: f32);
    /// Rotates queries and keys in place, and writes keys and values to the pool. Row `p` of
    /// `angles` holds the cosines of position `p`, then the sines.
    fn rope_and_store(
        &self,
        qkv: &mut Self::Rows,
        angles: &Self::Rows,
        step: &Self::Step,
        kv: &Self::Kv,
        layer: usize,
    );
    /// Attends each row's queries to the stored keys and values up to its own position; with a
    /// `window`, to the last that many of them.
    fn attend(
        &self,
        qkv: &Self::Rows,
        step: &Self::Step,
        kv: &Self::Kv,
        layer: usize,
        window: Option<usize>,
        out: &mut Self::Rows,
    );
    /// Copies the row of each of the step's draws.
    fn gather(&self, x: &Self::Rows, step: &Self::Step, out: &mut Self::Rows);
    /// Rounds each row that has a [kept](SlotList::Kept) slot to bfloat16, into a layer of `states`.
    fn scatter_states(&self, x: &Self::Rows, step: &Self::Step, states: &Self::Kv, layer: usize);
    /// Sets each of the step's rows to its slot of `list` in a layer of `states`, or else to zeros.
    fn gather_states(
        &self,
        states: &Self::Kv,
        layer: usize,
        step: &Self::Step,
        list: SlotList,
        out: &mut Self::Rows,
    );
    /// Copies each row into that of `out`, from `column` on.
    fn copy_columns(&self, x: &Self::Rows, column: usize, out: &mut Self::Rows);
    /// Sets each column of `out` to the column of `x` that the one row of `columns` names for it,
    /// or to [`UNLIKELY`](crate::UNLIKELY) where that is negative.
    fn expand_vocab(&self, x: &Self::Rows, columns: &Self::Rows, out: &mut Self::Rows);
    /// Makes each draw from its row of `logits`, among the ids below `vocab`, into its slot.
    fn sample(
        &self,
        logits: &Self::Rows,
        vocab: usize,
        step: &Self::Step,
        sampled: &mut Self::SampledTokens,
    );

    /// Waits for all queued work, and returns the first `count` slots.
    fn read_sampled(
        &self,
        sampled: &Self::SampledTokens,
        count: usize,
    ) -> Result<Vec<Sampled>, DeviceError>;
    /// Waits for all queued work, and returns the rows in use.
    fn download(&self, rows: &Self::Rows) -> Result<Vec<f32>, DeviceError>;
}
