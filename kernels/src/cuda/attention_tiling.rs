//! The attention kernels, and how a step's work is shared out among their blocks. No choice here changes a bit.

use super::limits::HOPPER;
use super::program::Program;
use super::role::Role;
use crate::KvDtype;

/// An attention kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttentionTiling {
    /// `attention.cu`, the plain one.
    Mma,
    /// `attention_wgmma.cu`.
    Wgmma,
}

/// The size of a kernel's heads: a whole number of panels.
fn padded_dim(head_dim: usize) -> usize {
    head_dim.next_power_of_two().max(64)
}

impl AttentionTiling {
    /// Those for heads of this size, on a GPU of this compute capability. The plain one is first.
    pub fn all(head_dim: usize, capability: u32) -> &'static [Self] {
        match capability == HOPPER && padded_dim(head_dim) <= 128 {
            true => &[Self::Mma, Self::Wgmma],
            false => &[Self::Mma],
        }
    }

    /// The most queries in a task.
    pub fn task_queries(self) -> usize {
        match self {
            Self::Mma => 64,
            Self::Wgmma => 128,
        }
    }

    /// The blocks that a multiprocessor runs at once.
    pub fn resident_blocks(self) -> usize {
        match self {
            Self::Mma => 2,
            Self::Wgmma => 1,
        }
    }

    /// `kv_tiles.cuh` has the layout of the stages.
    pub fn program(self, head_dim: usize, dtype: KvDtype) -> Program {
        let dim = padded_dim(head_dim);
        let is_int8 = dtype == KvDtype::Int8;
        // As many values and keys as the registers have room for.
        let mixed = dim.min(128);
        let keys = if dim > 128 { 32 } else { 64 };
        let stage_bytes = keys * (dim + mixed) * size_of::<u16>();
        let raw_stage_bytes = keys * (dim + mixed) + 128 * size_of::<u32>();
        let (stem, threads, stages, raw_stages) = match (self, is_int8) {
            (Self::Mma, false) => ("attention", 128, 2, 1),
            (Self::Mma, true) => ("attention", 128, 1, 2),
            (Self::Wgmma, false) => ("attention_wgmma", 384, 6, 1),
            (Self::Wgmma, true) => ("attention_wgmma", 384, 4, 4),
        };
        let other_bytes = match self {
            Self::Mma => self.task_queries() * dim * size_of::<u16>(),
            Self::Wgmma => 2 * stages * size_of::<u64>(),
        };
        let shared_bytes = stages * stage_bytes
            + usize::from(is_int8)
                * (raw_stages * raw_stage_bytes + stages * keys * size_of::<f32>())
            + other_bytes;
        let defines = [
            ("DIM", dim),
            ("MIXED", mixed),
            ("KEYS", keys),
            ("INT8_KV", is_int8.into()),
            ("STAGES", stages),
            ("RAW_STAGES", raw_stages),
        ];
        let (streamed_stages, streamed_bytes) =
            if is_int8 { (raw_stages + 1, raw_stage_bytes) } else { (stages, stage_bytes) };
        let variant = format!("_{dim}_{dtype:?}").to_lowercase();
        Program::new(stem, &variant, [threads, shared_bytes], &defines)
            .with_role(Role::Attention { head_dim: dim })
            .with_stages(streamed_stages, streamed_bytes)
    }
}
