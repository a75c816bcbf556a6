//! Multi-head latent attention, in its absorbed form.

use tandem_checkpoint::LatentSpec;
use tandem_kernels::{DeviceError, Dtype, HostMatrix, LatentCache, LatentHeads, Ops, Weight};

use crate::kv_pools::KvPool;
use crate::layers::{Linear, RmsNorm};
use crate::parallel::{Allocator, ProjectionInputs};
use crate::pass::Pass;

/// That of both norms. As in transformers, `rms_norm_eps` does not reach them.
pub const COMPRESSION_EPS: f32 = 1e-6;

pub struct LatentAttention<B: Ops> {
    /// Its layer in the model.
    pub layer: usize,
    pub scale: f32,
    pub compressed_queries: Option<Compression<B>>,
    pub queries: Linear<B>,
    pub compressed_kv: Compression<B>,
    pub head_weights: HeadWeights<B>,
}

/// A projection to a low rank, and the norm that follows it.
pub struct Compression<B: Ops> {
    pub linear: Linear<B>,
    pub norm: RmsNorm<B>,
}

/// The two weights of each of this rank's heads.
pub struct HeadWeights<B: Ops> {
    /// The transposed key projections, which take a query to the space of the compressed KV.
    keys: B::Experts,
    values: B::Experts,
}

impl<B: Ops> HeadWeights<B> {
    /// `expansion` is not quantized. It has each head's key projection, and then its value projection.
    pub fn pack(
        backend: &B,
        heads: LatentHeads,
        expansion: HostMatrix<'_>,
    ) -> Result<Self, DeviceError> {
        let LatentHeads { query, kv_lora_rank, nope_dim, value_dim, .. } = heads;
        let format = expansion.format;
        let mut keys = backend.experts(query, Weight::new(format, nope_dim, kv_lora_rank))?;
        let mut values = backend.experts(query, Weight::new(format, kv_lora_rank, value_dim))?;
        let row_bytes = format.row_bytes(kv_lora_rank);
        for (head, rows) in expansion.bytes.chunks((nope_dim + value_dim) * row_bytes).enumerate() {
            let (key, value) = rows.split_at(nope_dim * row_bytes);
            let key = transposed(key, row_bytes, format.row_bytes(1));
            backend.pack_expert(&mut keys, head, &[HostMatrix::new(format, nope_dim, &key)])?;
            backend.pack_expert(
                &mut values,
                head,
                &[HostMatrix::new(format, kv_lora_rank, value)],
            )?;
        }
        Ok(Self { keys, values })
    }
}

fn transposed(rows: &[u8], row_bytes: usize, value_bytes: usize) -> Vec<u8> {
    let mut columns = Vec::with_capacity(rows.len());
    for at in (0..row_bytes).step_by(value_bytes) {
        rows.chunks(row_bytes).for_each(|row| columns.extend(&row[at..at + value_bytes]));
    }
    columns
}

impl<B: Ops> LatentAttention<B> {
    /// Returns the input of the output projection, if that is wanted.
    pub fn forward<'a>(
        &self,
        pass: &mut Pass<'_, B>,
        buffers: &'a mut LatentBuffers<B>,
        x: &B::Rows,
    ) -> Result<Option<&'a B::Rows>, DeviceError> {
        let Pass { backend, pools, angles, .. } = *pass;
        let (KvPool { kv, step }, layer) = pools.of_layer(self.layer);
        let cache = &LatentCache { step, kv: &**kv, layer };
        let LatentBuffers { plan, projected, compressed_queries, queries, head_rows, attended } =
            buffers;
        let Compression { linear, norm } = &self.compressed_kv;
        linear.forward(backend, x, projected);
        backend.store_latents(projected, &norm.weight, norm.eps, angles, cache, plan);
        if !pass.end_write(self.layer)? {
            return Ok(None);
        }

        let mut query_inputs = x;
        if let (Some(weights), Some([raw, normed])) = (&self.compressed_queries, compressed_queries)
        {
            weights.linear.forward(backend, x, raw);
            query_inputs = weights.norm.forward(backend, raw, normed);
        }
        self.queries.forward(backend, query_inputs, queries);
        let HeadRows { unrotated, rotated, absorbed, mixed, values } = head_rows;
        backend.split_queries(queries, angles, step, plan, unrotated, rotated);
        backend.head_gemm(unrotated, &self.head_weights.keys, plan, absorbed);
        backend.attend_latents(absorbed, rotated, self.scale, cache, plan, mixed);
        backend.head_gemm(mixed, &self.head_weights.values, plan, values);
        Ok(Some(attended.compute(backend, |out| backend.concat_heads(values, plan, out))))
    }
}

/// The activations of all layers with latent attention.
pub struct LatentBuffers<B: Ops> {
    plan: B::LatentPlan,
    /// Each row's latent, before its norm and its rotation.
    projected: B::Rows,
    /// Before their norm, and after it.
    compressed_queries: Option<[B::Rows; 2]>,
    queries: B::Rows,
    head_rows: HeadRows<B>,
    attended: ProjectionInputs<B>,
}

/// Those with a row for each head of each row.
struct HeadRows<B: Ops> {
    unrotated: B::Rows,
    rotated: B::Rows,
    absorbed: B::Rows,
    /// Weighted sums of the compressed KV.
    mixed: B::Rows,
    values: B::Rows,
}

impl<B: Ops> LatentBuffers<B> {
    /// The inputs of GEMMs are kept in the precision `operands`.
    pub fn new(
        allocator: &Allocator<'_, B>,
        spec: LatentSpec,
        operands: Dtype,
    ) -> Result<Self, DeviceError> {
        let Allocator { backend, rank, rows, .. } = *allocator;
        let own = rank.latent_heads(spec.heads);
        let head_rows = rows * own.query;
        let compressed = |size| {
            Ok::<_, DeviceError>([allocator.rows(size)?, backend.operands(rows, size, operands)?])
        };
        let attended = rank.sharding.query_heads(spec.heads.pool_heads()).scaled(own.value_dim);
        Ok(Self {
            plan: backend.latent_plan(rows, own)?,
            projected: allocator.rows(own.latent_dim())?,
            compressed_queries: spec.q_lora_rank.map(compressed).transpose()?,
            queries: allocator.rows(own.query * own.query_dim())?,
            head_rows: HeadRows {
                unrotated: backend.operands(head_rows, own.nope_dim, operands)?,
                rotated: backend.rows(head_rows, own.rope_dim)?,
                absorbed: backend.rows(head_rows, own.kv_lora_rank)?,
                mixed: backend.operands(head_rows, own.kv_lora_rank, operands)?,
                values: backend.rows(head_rows, own.value_dim)?,
            },
            attended: allocator.projection_inputs(attended, 1, operands)?,
        })
    }

    /// Values in all the buffers for one row, on a rank that has the `own` heads.
    pub fn row_values(spec: LatentSpec, own: LatentHeads) -> usize {
        // A backend copies the inputs of the heads' GEMMs as well.
        let of_head = 2 * own.query_dim() + 3 * own.kv_lora_rank + own.value_dim;
        let compressed = own.latent_dim() + 2 * spec.q_lora_rank.unwrap_or(0);
        compressed + own.query * of_head + spec.heads.query * own.value_dim
    }
}
