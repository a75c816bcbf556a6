//! Divides memory between weights, buffers and KV pools, before anything is loaded.

use bytesize::ByteSize;
use tandem_checkpoint::{Checkpoint, ModelError, ModelSpec, Rank};
use tandem_domain::{BLOCK_TOKENS, Blocks};
use tandem_kernels::Ops;
use tandem_model::Transformer;
use tandem_placement::Memory;

/// Unless told otherwise, the pools take this part of what the weights leave of the host's memory.
const DEFAULT_POOL_DIVISOR: u64 = 4;
/// And a pool then holds at most this many full contexts.
const DEFAULT_POOL_CONTEXTS: usize = 64;
/// Of a device's own memory they take all but this part, since nothing else has a use for it.
const DEVICE_MARGIN_DIVISOR: u64 = 10;
/// Keeps the bookkeeping of a pool small, however small its blocks.
const MAX_BLOCKS: usize = 1 << 22;

/// The nodes do not fit.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum MemoryError {
    #[error(
        "too little memory on {device}: weights take {weights}, step buffers {buffers} and KV {kv}, but only \
         {available} is available; lower --kv-memory or --max-step-tokens, choose a smaller \
         model, divide it among more GPUs with --tensor-parallel, or free some memory"
    )]
    TooLittle {
        device: String,
        weights: ByteSize,
        buffers: ByteSize,
        kv: ByteSize,
        available: ByteSize,
    },
    #[error(
        "--gpu-memory-utilization allows {limit} of {device}, but weights, step buffers and one KV \
         block take {least}; raise it"
    )]
    OverLimit { device: String, limit: ByteSize, least: ByteSize },
    #[error(
        "--kv-memory {given} cannot hold one block of {BLOCK_TOKENS} tokens; raise it to at least {block}"
    )]
    PoolTooSmall { given: ByteSize, block: ByteSize },
}

/// Free bytes, and whose they are.
#[derive(Clone, Copy, Debug)]
pub enum Available {
    /// The host's, which other programs want too.
    Host(u64),
    /// A device's own.
    Device(u64),
}

impl Available {
    /// No more than `bytes` of them.
    pub fn at_most(self, bytes: u64) -> Self {
        match self {
            Self::Host(free) => Self::Host(free.min(bytes)),
            Self::Device(free) => Self::Device(free.min(bytes)),
        }
    }
}

/// Bytes for the target and for the draft, which a claim states apart.
#[derive(Clone, Copy, Debug, Default)]
struct Bytes {
    target: u64,
    draft: u64,
}

impl Bytes {
    fn combine(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self { target: combine(self.target, other.target), draft: combine(self.draft, other.draft) }
    }
}

/// What some nodes that share their weights need of each of their devices, in bytes.
#[derive(Clone, Debug)]
pub struct MemoryNeeds {
    device: String,
    nodes: u64,
    weights: Bytes,
    /// For each node.
    buffers: Bytes,
    /// For one block.
    block: Bytes,
    context: usize,
}

impl MemoryNeeds {
    /// For `nodes` nodes with a rank on each of the `backends`, and steps of up to `rows` rows.
    pub fn new<B: Ops>(
        backends: &[B],
        target: &Checkpoint,
        draft: Option<&Checkpoint>,
        nodes: usize,
        rows: usize,
    ) -> Result<Self, ModelError> {
        let width = backends.len();
        let target_sharding = target.target_sharding(width, B::SUMS_PARTIALS)?;
        let draft_sharding = draft.map(|draft| draft.draft_sharding(width)).transpose()?;
        let mut of_ranks = Vec::new();
        for (backend, rank) in backends.iter().zip(target_sharding.ranks()) {
            let draft = draft.zip(draft_sharding.map(|sharding| Rank { sharding, ..rank }));
            let weights = Bytes {
                target: target.rank_weight_bytes(rank)?,
                draft: draft.map_or(Ok(0), |(draft, rank)| draft.rank_weight_bytes(rank))?,
            };
            let draft = draft.map(|(draft, rank)| (&draft.spec, rank));
            let needs = Self::beside_weights(backend, (&target.spec, rank), draft, nodes, rows);
            of_ranks.push(Self { weights, ..needs });
        }
        // Ranks on a CPU share its memory. On GPUs, each claims what the largest needs.
        let combine = if backends[0].identity().is_some() { u64::max } else { u64::saturating_add };
        let needs = of_ranks.into_iter().reduce(|all, rank| Self {
            weights: all.weights.combine(rank.weights, combine),
            buffers: all.buffers.combine(rank.buffers, combine),
            block: all.block.combine(rank.block, combine),
            ..all
        });
        Ok(needs.expect("there is a rank"))
    }

    /// What one rank of such nodes needs apart from the weights. Each model comes with that rank's place in it.
    pub fn beside_weights<B: Ops>(
        backend: &B,
        target: (&ModelSpec, Rank),
        draft: Option<(&ModelSpec, Rank)>,
        nodes: usize,
        rows: usize,
    ) -> Self {
        let each = |bytes: &dyn Fn((&ModelSpec, Rank)) -> u64| Bytes {
            target: bytes(target),
            draft: draft.map_or(0, bytes),
        };
        let (spec, rank) = target;
        let mut buffers = each(&|(spec, rank)| Transformer::bytes(backend, spec, rank, rows));
        buffers.target += B::communicator_bytes(rank.sharding.width, rank.sharding.sums_partials());
        Self {
            device: backend.describe(),
            nodes: nodes as u64,
            weights: Bytes::default(),
            buffers,
            block: each(&|(spec, rank)| rank.block_bytes(spec, backend)),
            context: spec.context,
        }
    }

    /// With so many more `bytes` for all the nodes together.
    pub fn with_buffers(mut self, bytes: u64) -> Self {
        self.buffers.target += bytes.div_ceil(self.nodes.max(1));
        self
    }

    /// Bytes in a node's pools of `blocks`.
    pub fn kv_bytes(&self, blocks: Blocks) -> u64 {
        (self.block.target + self.block.draft) * blocks.0 as u64
    }

    /// The needs that are left once the weights are loaded and so no longer part of what is available.
    pub fn loaded(self) -> Self {
        Self { weights: Bytes::default(), ..self }
    }

    /// What a node with pools of `blocks` claims. The first of them claims the weights for all.
    pub fn claim(&self, blocks: Blocks, is_first: bool) -> Memory {
        let weights = if is_first { self.weights } else { Bytes::default() };
        Memory {
            target: self.buffers.target + weights.target,
            target_kv: self.block.target * blocks.0 as u64,
            draft: self.buffers.draft + weights.draft,
            draft_kv: self.block.draft * blocks.0 as u64,
        }
    }

    /// The blocks in each of a node's pools, given what is `free` and each node's
    /// `--kv-memory`, if set.
    pub fn pool(&self, free: Available, kv_memory: Option<u64>) -> Result<Blocks, MemoryError> {
        let (Available::Host(available) | Available::Device(available)) = free;
        let [weights, buffers, block] =
            [self.weights, self.buffers, self.block].map(|bytes| bytes.target + bytes.draft);
        let buffers = buffers * self.nodes;
        let spare = available.saturating_sub(weights + buffers) / self.nodes;
        let kv = kv_memory.unwrap_or_else(|| {
            if let Available::Device(_) = free {
                return (spare - spare / DEVICE_MARGIN_DIVISOR).max(block);
            }
            let context = Blocks::covering(self.context).0 as u64 * block;
            // One full context is worth more than a quarter, but not all that there is.
            let share = (spare / DEFAULT_POOL_DIVISOR).max(context.min(spare / 2));
            share.min(context.saturating_mul(DEFAULT_POOL_CONTEXTS as u64)).max(block)
        });
        if kv > spare {
            let sizes = [weights, buffers, kv.saturating_mul(self.nodes), available];
            let [weights, buffers, kv, available] = sizes.map(ByteSize);
            let device = self.device.clone();
            return Err(MemoryError::TooLittle { device, weights, buffers, kv, available });
        }
        if kv < block {
            let block = ByteSize(block.next_power_of_two());
            return Err(MemoryError::PoolTooSmall { given: ByteSize(kv), block });
        }
        Ok(Blocks(((kv / block) as usize).min(MAX_BLOCKS)))
    }

    /// The most blocks in each pool with which all the nodes together take no more than `limit`.
    pub fn pool_within(&self, limit: u64) -> Result<Blocks, MemoryError> {
        let [weights, buffers, block] =
            [self.weights, self.buffers, self.block].map(|bytes| bytes.target + bytes.draft);
        let fixed = weights + buffers * self.nodes;
        let least = fixed + block * self.nodes;
        if limit < least {
            let [limit, least] = [limit, least].map(ByteSize);
            return Err(MemoryError::OverLimit { device: self.device.clone(), limit, least });
        }
        Ok(Blocks(((limit - fixed) / self.nodes / block) as usize))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pools_are_sized_from_what_the_weights_leave() {
        let device = String::new();
        let [weights, buffers, block] = [100, 5, 1].map(|draft| Bytes { target: 9 * draft, draft });
        let needs = MemoryNeeds { device, nodes: 2, weights, buffers, block, context: 160 };
        let claims = [true, false].map(|is_first| needs.claim(Blocks(20), is_first));
        assert_eq!(claims[0], Memory { target: 945, target_kv: 180, draft: 105, draft_kv: 20 });
        assert_eq!(claims[0].total() + claims[1].total(), 1500);
        let pool = |available, kv_memory| {
            needs.pool(Available::Host(available), kv_memory).map(|blocks| blocks.0)
        };
        assert_eq!(needs.pool(Available::Device(9100), None), Ok(Blocks(360)), "nine tenths");
        assert_eq!(pool(9100, None), Ok(100), "a quarter");
        assert_eq!(pool(1500, None), Ok(10), "one context");
        assert_eq!(pool(1 << 40, None), Ok(640), "64 contexts");
        assert_eq!(pool(1500, Some(200)), Ok(20));
        assert!(matches!(pool(1500, Some(201)), Err(MemoryError::TooLittle { .. })));
        assert!(matches!(pool(900, None), Err(MemoryError::TooLittle { .. })));
        assert!(matches!(pool(1500, Some(9)), Err(MemoryError::PoolTooSmall { .. })));
        assert_eq!(needs.pool_within(1519), Ok(Blocks(20)));
        assert!(matches!(needs.pool_within(1119), Err(MemoryError::OverLimit { .. })));
    }
}
