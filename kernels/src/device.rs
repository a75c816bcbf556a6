//! A device's memory: weights, activations and KV pools.

use tandem_domain::Sampled;

use crate::error::DeviceError;
use crate::heads::Heads;
use crate::{Dtype, HostMatrix, KvDtype, KvShape, KvStore, Queue, Router, Weight};

/// The memory of a device, with the [`Queue`] that orders its work. Buffers are allocated once, before
/// the first step. [`Ops`](crate::Ops) computes on them.
pub trait Device: Queue {
    /// A packed weight.
    type Matrix: Send + Sync;
    /// The packed weights of all of a layer's experts, which have one shape and format.
    type Experts: Send + Sync;
    /// Each row's experts and their weights, and each expert's rows.
    type Routing: Send;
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
    /// Allocates room for `count` experts with a weight of this shape each.
    fn experts(&self, count: usize, weight: Weight) -> Result<Self::Experts, DeviceError>;
    /// Packs the weight of one expert, so that the host never holds a whole layer's. `parts` is one
    /// matrix, or a gate and what it gates.
    fn pack_expert(
        &self,
        experts: &mut Self::Experts,
        index: usize,
        parts: &[HostMatrix<'_>],
    ) -> Result<(), DeviceError>;
    /// Allocates room for what `router` makes of up to `rows` rows.
    fn routing(&self, rows: usize, router: Router) -> Result<Self::Routing, DeviceError>;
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

    /// Waits for all queued work, and returns the first `count` slots.
    fn read_sampled(
        &self,
        sampled: &Self::SampledTokens,
        count: usize,
    ) -> Result<Vec<Sampled>, DeviceError>;
    /// Queues a copy of the first `count` slots to the host. The last such read has been finished, and nothing
    /// samples into these slots until this one is.
    fn start_read(&self, _sampled: &Self::SampledTokens, _count: usize) {}
    /// Returns the slots of the read that was [started](Self::start_read). It waits for the work before that
    /// read, and for none that was queued since.
    fn finish_read(
        &self,
        sampled: &Self::SampledTokens,
        count: usize,
    ) -> Result<Vec<Sampled>, DeviceError> {
        self.read_sampled(sampled, count)
    }
    /// Waits for all queued work, and returns the rows in use.
    fn download(&self, rows: &Self::Rows) -> Result<Vec<f32>, DeviceError>;
}
