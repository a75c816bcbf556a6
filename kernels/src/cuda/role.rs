//! What a kernel is for. `make kernel-report` holds its machine code to the limits of its role.

use crate::Format;

/// A kernel's part in a step.
#[derive(Clone, Copy, Debug)]
pub enum Role {
    /// A dense GEMM, with the weights as operand a of its matrix instructions.
    Gemm {
        /// That of the weights.
        format: Format,
        /// Of one block.
        rows: usize,
    },
    /// The GEMM of a mixture of experts.
    GroupedGemm {
        /// That of the weights.
        format: Format,
        /// Of one block.
        rows: usize,
    },
    /// Attention over a KV pool.
    Attention {
        /// The largest that it takes.
        head_dim: usize,
    },
    /// Attention over a pool of latents.
    LatentAttention {
        /// The largest that it takes.
        kv_lora_rank: usize,
    },
    /// The gated delta rule, at the published size of its heads.
    DeltaRule,
    /// Part of every step, with no weights or KV to stream: a norm, RoPE, sampling.
    Rowwise,
    /// Not worth a report. The report refuses such a kernel if it loops over matrix instructions.
    Other,
}

/// The ring in shared memory through which a block streams its operands.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stages {
    /// All but one of them are in flight while the block computes.
    pub count: usize,
    /// Of one stage.
    pub bytes: usize,
}
