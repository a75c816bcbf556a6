//! The kernels' sources, and the constants that each is compiled with.

use tandem_domain::{BLOCK_TOKENS, MAX_TOP_LOGPROBS};

use super::limits::{HOPPER, MAX_SHARED_BYTES, SPLIT_KEYS};
use crate::{Dtype, KvDtype, LEAVES, MAX_EXPERTS, MAX_HEAD_DIM};

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../cuda/", $name)))),*] };
}

/// Each header's name and text.
pub const HEADERS: &[(&str, &str)] = sources![
    "ptx.cuh",
    "common.cuh",
    "math.cuh",
    "step.cuh",
    "gemm.cuh",
    "kv_tiles.cuh",
    "ptx_hopper.cuh",
    "wgmma.cuh",
    "attention.cuh",
    "routing.cuh",
    "quantized.cuh"
];

const SOURCES: &[(&str, &str)] = sources![
    "add_bias.cu",
    "add_scaled.cu",
    "attention.cu",
    "combine.cu",
    "gather_assignments.cu",
    "gemm_grouped.cu",
    "route.cu",
    "scale.cu",
    "sort_by_expert.cu",
    "attention_merge.cu",
    "embed.cu",
    "embed_quantized.cu",
    "gate.cu",
    "gather.cu",
    "gemm_quantized.cu",
    "gemm_skinny.cu",
    "gemm_tiled.cu",
    "gemm_wgmma.cu",
    "hash_pages.cu",
    "interleave_blocks.cu",
    "join_columns.cu",
    "slice_columns.cu",
    "sum_partials.cu",
    "scatter_states.cu",
    "mma_probe.cu",
    "move_pages.cu",
    "move_slots.cu",
    "convert.cu",
    "norm.cu",
    "norm_heads.cu",
    "copy_columns.cu",
    "read.cu",
    "gather_states.cu",
    "reorder.cu",
    "rope_store.cu",
    "sample.cu",
    "edit_logits.cu",
    "expand_vocab.cu",
    "store_int8.cu"
];

/// What a GEMM does with its sums.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Set,
    Add,
    Gate,
}

/// One kernel: a file with its constants.
#[derive(Clone, Debug)]
pub struct Program {
    /// The kernel's name, as profilers show it.
    pub name: String,
    pub(super) file: &'static str,
    pub(super) source: &'static str,
    defines: Vec<(String, usize)>,
    /// The most threads in a block.
    pub threads: u32,
    pub(super) shared_bytes: u32,
}

impl Program {
    pub(super) fn new(
        stem: &str,
        variant: &str,
        [threads, shared_bytes]: [usize; 2],
        defines: &[(&str, usize)],
    ) -> Self {
        let found = SOURCES.iter().find(|(file, _)| file.strip_suffix(".cu") == Some(stem));
        let &(file, source) = found.expect("a kernel has a source");
        // Only kernels that run on Hopper alone may take more than every GPU has.
        assert!(
            shared_bytes <= MAX_SHARED_BYTES || stem == "gemm_wgmma",
            "{stem}{variant} takes too much shared memory"
        );
        let threads = threads as u32;
        let shared_bytes = shared_bytes as u32;
        let name = format!("tandem_{stem}{variant}");
        let defines = defines.iter().map(|(name, value)| (name.to_string(), *value)).collect();
        Self { name, file, source, defines, threads, shared_bytes }
    }

    /// Those that do not depend on a model's shape or precision.
    pub(super) fn common() -> [Self; 18] {
        [
            ("embed", [256, 0]),
            ("gather", [256, 0]),
            ("convert", [256, 0]),
            ("norm", [1024, 256]),
            ("rope_store", [128, 0]),
            ("attention_merge", [128, 0]),
            ("sample", [1024, 2048]),
            ("edit_logits", [1024, 0]),
            ("add_bias", [256, 0]),
            ("gate", [256, 0]),
            ("norm_heads", [128, 0]),
            ("scatter_states", [256, 0]),
            ("gather_states", [256, 0]),
            ("copy_columns", [256, 0]),
            ("expand_vocab", [256, 0]),
            ("scale", [256, 0]),
            ("add_scaled", [256, 0]),
            ("move_slots", [128, 0]),
        ]
        .map(|(stem, block)| Self::new(stem, "", block, &[]))
    }

    /// Those that every mixture of experts needs, in the order in which a layer runs them.
    pub(super) fn routing() -> [Self; 3] {
        [
            Self::new("route", "", [128, 0], &[]),
            Self::new("sort_by_expert", "", [MAX_EXPERTS, 2 * MAX_EXPERTS * size_of::<u32>()], &[]),
            Self::new("combine", "", [256, 0], &[]),
        ]
    }

    pub(super) fn gather_assignments() -> Self {
        Self::new("gather_assignments", "", [256, 0], &[])
    }

    pub(super) fn slice_columns() -> Self {
        Self::new("slice_columns", "", [256, 0], &[])
    }

    pub(super) fn join_columns() -> Self {
        Self::new("join_columns", "", [256, 0], &[])
    }

    pub(super) fn sum_partials() -> Self {
        Self::new("sum_partials", "", [256, 0], &[("LEAVES", LEAVES)])
    }

    pub(super) fn move_pages() -> Self {
        Self::new("move_pages", "", [256, 0], &[])
    }

    pub(super) fn hash_pages() -> Self {
        Self::new("hash_pages", "", [256, 256], &[])
    }

    pub(super) fn read() -> Self {
        Self::new("read", "", [256, 0], &[])
    }

    pub(super) fn mma_probe() -> Self {
        Self::new("mma_probe", "", [32, 0], &[])
    }

    pub(super) fn store_int8() -> Self {
        Self::new("store_int8", "", [128, 0], &[])
    }

    pub(super) fn reorder() -> Self {
        Self::new("reorder", "", [256, 0], &[])
    }

    pub(super) fn interleave_blocks() -> Self {
        Self::new("interleave_blocks", "", [256, 0], &[])
    }

    /// Attention for heads of this size. `kv_tiles.cuh` has the layout of its shared memory.
    pub(super) fn attention(head_dim: usize, dtype: KvDtype, capability: u32) -> Self {
        let dim = head_dim.next_power_of_two().max(64);
        let is_int8 = dtype == KvDtype::Int8;
        // As many values and keys as the registers have room for, beside any scales.
        let mixed = dim.min(128);
        let keys = if dim << usize::from(is_int8) > 128 { 32 } else { 64 };
        let tile_values = keys * (dim + mixed);
        let raw_stages = if dim > 128 { 1 } else { 4 };
        // Two stages of keys and values, and 64 queries.
        let mut shared_bytes = (2 * tile_values + 64 * dim) * size_of::<u16>();
        if is_int8 {
            shared_bytes += 4 * keys * size_of::<f32>();
            shared_bytes += raw_stages * (tile_values + 128 * size_of::<u32>());
        }
        let defines = [
            ("DIM", dim),
            ("MIXED", mixed),
            ("KEYS", keys),
            ("INT8_KV", is_int8.into()),
            ("RAW_STAGES", raw_stages),
            ("WGMMA", (capability == HOPPER).into()),
        ];
        let variant = format!("_{dim}_{dtype:?}").to_lowercase();
        Self::new("attention", &variant, [128, shared_bytes], &defines)
    }

    /// NVRTC's options for a GPU of this compute capability, such as 90.
    pub(super) fn options(&self, capability: u32) -> Vec<String> {
        let shared = [
            ("BF16", Dtype::Bf16 as usize),
            ("F16", Dtype::F16 as usize),
            ("F32", Dtype::F32 as usize),
            ("SET", Ending::Set as usize),
            ("ADD", Ending::Add as usize),
            ("GATE", Ending::Gate as usize),
            ("BLOCK_TOKENS", BLOCK_TOKENS),
            ("MAX_EXPERTS", MAX_EXPERTS),
            ("MAX_HEAD_DIM", MAX_HEAD_DIM),
            ("MAX_TOP_LOGPROBS", MAX_TOP_LOGPROBS),
            ("SPLIT_KEYS", SPLIT_KEYS),
            ("SHARED_BYTES", self.shared_bytes as usize),
        ];
        let defines = shared
            .into_iter()
            .chain(self.defines.iter().map(|(name, n)| (&**name, *n)))
            .map(|(name, n)| format!("-D{name}={n}"));
        // A multiply-add that the compiler fused by itself could differ between two kernels.
        let fixed = ["--std=c++17", "--fmad=false", "--ptxas-options=-v"].map(String::from);
        // Only the suffix enables the instructions that are Hopper's alone.
        let suffix = if capability == HOPPER { "a" } else { "" };
        let named = [
            format!("--gpu-architecture=sm_{capability}{suffix}"),
            format!("-DKERNEL={}", self.name),
        ];
        fixed.into_iter().chain(named).chain(defines).collect()
    }
}
