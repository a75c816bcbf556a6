//! The kernels' sources, and the constants that each is compiled with.

use tandem_domain::{BLOCK_TOKENS, MAX_TOP_LOGPROBS};

use super::limits::{HOPPER, MAX_SHARED_BYTES, SEGMENT_BYTES, SEGMENT_LOGITS, SPLIT_KEYS};
use super::role::{Role, Stages};
use crate::{Dtype, LEAVES, MAX_EXPERTS, MAX_HEAD_DIM};

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../cuda/", $name)))),*] };
}

/// Each header's name and text.
pub const HEADERS: &[(&str, &str)] = sources![
    "ptx.cuh",
    "common.cuh",
    "math.cuh",
    "step.cuh",
    "logit_segments.cuh",
    "ranked_logits.cuh",
    "gumbel_max.cuh",
    "gemm.cuh",
    "mma_pipeline.cuh",
    "key_panels.cuh",
    "kv_tiles.cuh",
    "ptx_hopper.cuh",
    "wgmma.cuh",
    "attention.cuh",
    "flash.cuh",
    "flash_mma.cuh",
    "latent.cuh",
    "routing.cuh",
    "recurrent.cuh",
    "delta_tile.cuh",
    "quantized.cuh"
];

const SOURCES: &[(&str, &str)] = sources![
    "add_bias.cu",
    "add_scaled.cu",
    "attention.cu",
    "attention_wgmma.cu",
    "combine.cu",
    "concat_heads.cu",
    "latent_attention.cu",
    "latent_store.cu",
    "split_queries.cu",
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
    "causal_conv.cu",
    "gated_delta_rule.cu",
    "gated_norm.cu",
    "sigmoid_gate.cu",
    "gemm_mma.cu",
    "gemm_tiled.cu",
    "gemm_wgmma.cu",
    "hash_pages.cu",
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
    "scan_logits.cu",
    "expand_vocab.cu"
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
    /// A block's shared memory.
    pub shared_bytes: u32,
    /// What it is for.
    pub role: Role,
    /// Its asynchronous stages, if it has any.
    pub stages: Stages,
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
            shared_bytes <= MAX_SHARED_BYTES || stem.ends_with("wgmma"),
            "{stem}{variant} takes too much shared memory"
        );
        let threads = threads as u32;
        let shared_bytes = shared_bytes as u32;
        let name = format!("tandem_{stem}{variant}");
        let defines = defines.iter().map(|(name, value)| (name.to_string(), *value)).collect();
        let stages = Stages::default();
        Self { name, file, source, defines, threads, shared_bytes, role: Role::Other, stages }
    }

    pub(super) fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// It streams through `count` stages of so many bytes each.
    pub(super) fn with_stages(self, count: usize, bytes: usize) -> Self {
        Self { stages: Stages { count, bytes }, ..self }
    }

    /// Those that do not depend on a model's shape or precision.
    pub(super) fn common() -> [Self; 18] {
        const HOT: [&str; 5] = ["norm", "rope_store", "attention_merge", "scan_logits", "sample"];
        let role = |stem| if HOT.contains(&stem) { Role::Rowwise } else { Role::Other };
        [
            ("embed", [256, 0]),
            ("gather", [256, 0]),
            ("convert", [256, 0]),
            ("norm", [1024, 256]),
            ("rope_store", [128, 4 * MAX_HEAD_DIM * size_of::<f32>()]),
            ("attention_merge", [128, 0]),
            ("sample", [768, 18 << 10]),
            ("scan_logits", [256, 0]),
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
        .map(|(stem, block)| Self::new(stem, "", block, &[]).with_role(role(stem)))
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

    pub(super) fn reorder() -> Self {
        Self::new("reorder", "", [256, 0], &[])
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
            ("SEGMENT_BYTES", SEGMENT_BYTES),
            ("SEGMENT_LOGITS", SEGMENT_LOGITS),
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
