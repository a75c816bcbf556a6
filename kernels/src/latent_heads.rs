//! The heads of a layer of latent attention, and how a pool stores its latents.

use crate::Heads;

/// The two parts of a stored latent start at multiples of this, so that a GPU's copies never straddle them.
const STORED_UNIT: usize = 8;

/// The heads of a layer of latent attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub struct LatentHeads {
    /// Query heads.
    pub query: usize,
    /// Values in a token's compressed KV.
    pub kv_lora_rank: usize,
    /// Values of a query or a key that are not rotated.
    pub nope_dim: usize,
    /// Values that are, an even number. They follow the others.
    pub rope_dim: usize,
    /// Values in a head's output.
    pub value_dim: usize,
    /// Whether RoPE pairs neighbouring values, and not those of the two halves.
    pub is_interleaved: bool,
}

impl LatentHeads {
    /// Those of DeepSeek-V3.
    pub const DEEPSEEK_V3: Self = Self {
        query: 128,
        kv_lora_rank: 512,
        nope_dim: 128,
        rope_dim: 64,
        value_dim: 128,
        is_interleaved: true,
    };

    /// Values in one head's query, before it absorbs the key projection.
    pub fn query_dim(&self) -> usize {
        self.nope_dim + self.rope_dim
    }

    /// Values in a latent.
    pub fn latent_dim(&self) -> usize {
        self.kv_lora_rank + self.rope_dim
    }

    /// The heads of the [KV pool](crate::Device::kv) that holds the latents, so that they are moved, checked and poisoned
    /// as any KV is. There is one KV head, whose key and value are the two halves of a latent. With eight bits, the
    /// key's scale is that of the compressed KV, and the value's that of the rotated key.
    pub fn pool_heads(&self) -> Heads {
        let dim = (self.rope_at() + self.rope_dim).div_ceil(2).next_multiple_of(STORED_UNIT);
        Heads { query: self.query, kv: 1, dim }
    }

    /// The heads that a [step](crate::Device::step) over that pool is made for: multi-query attention whose values are the
    /// compressed KV, in whole rows of a GPU.
    pub fn step_heads(&self) -> Heads {
        Heads { query: self.query, kv: 1, dim: self.kv_lora_rank.next_multiple_of(64) }
    }

    /// Where the rotated key starts in a stored latent.
    pub(crate) fn rope_at(&self) -> usize {
        self.kv_lora_rank.next_multiple_of(STORED_UNIT)
    }

    /// Rotates `x` by a row of `angles`. `out` has the first value of each pair, and then the second.
    #[inline(always)]
    pub(crate) fn rotate(&self, x: &[f32], angles: &[f32], out: &mut [f32]) {
        let half = self.rope_dim / 2;
        for pair in 0..half {
            let first = if self.is_interleaved { 2 * pair } else { pair };
            let second = if self.is_interleaved { first + 1 } else { half + pair };
            (out[pair], out[half + pair]) =
                crate::math::rotate(x[first], x[second], angles[pair], angles[half + pair]);
        }
    }
}

impl std::fmt::Display for LatentHeads {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} heads over a latent of {} + {}", self.query, self.kv_lora_rank, self.rope_dim)
    }
}
