//! The kernels' sources, and the constants that each is compiled with.

use tandem_domain::{BLOCK_TOKENS, MAX_TOP_LOGPROBS};

use super::step::SPLIT_KEYS;
use super::tiling::TILINGS;
use crate::{Dtype, KvDtype, MAX_HEAD_DIM, conformance};

/// The shared memory that a block can have on every GPU from Ampere on.
pub const MAX_SHARED_BYTES: usize = 99 << 10;

macro_rules! sources {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../cuda/", $name)))),*] };
}

/// Each header's name and text.
pub const HEADERS: &[(&str, &str)] = sources![
    "ptx.cuh",
    "common.cuh",
    "math.cuh",
    "step.cuh",
    "product.cuh",
    "attention.cuh",
    "quantized.cuh"
];

const SOURCES: &[(&str, &str)] = sources![
    "add_bias.cu",
    "attention.cu",
    "attention_merge.cu",
    "embed.cu",
    "embed_quantized.cu",
    "gate.cu",
    "gather.cu",
    "hash_pages.cu",
    "keep.cu",
    "mma_probe.cu",
    "move_pages.cu",
    "narrow.cu",
    "norm.cu",
    "norm_heads.cu",
    "paste.cu",
    "product_quantized.cu",
    "product_thin.cu",
    "product_wide.cu",
    "read.cu",
    "recall.cu",
    "reorder.cu",
    "rope_store.cu",
    "sample.cu",
    "shape.cu",
    "spread.cu",
    "store_narrow.cu"
];

/// What a product does with its sums.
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
        assert!(shared_bytes <= MAX_SHARED_BYTES);
        let found = SOURCES.iter().find(|(file, _)| file.strip_suffix(".cu") == Some(stem));
        let &(file, source) = found.expect("a kernel has a source");
        let (threads, shared_bytes) = (threads as u32, shared_bytes as u32);
        let name = format!("tandem_{stem}{variant}");
        let defines = defines.iter().map(|(name, value)| (name.to_string(), *value)).collect();
        Self { name, file, source, defines, threads, shared_bytes }
    }

    /// Those that do not depend on a model's shape or precision.
    pub(super) fn common() -> [Self; 15] {
        [
            ("embed", [256, 0]),
            ("gather", [256, 0]),
            ("narrow", [256, 0]),
            ("norm", [1024, 256]),
            ("rope_store", [128, 0]),
            ("attention_merge", [128, 0]),
            ("sample", [1024, 2048]),
            ("shape", [1024, 0]),
            ("add_bias", [256, 0]),
            ("gate", [256, 0]),
            ("norm_heads", [128, 0]),
            ("keep", [256, 0]),
            ("recall", [256, 0]),
            ("paste", [256, 0]),
            ("spread", [256, 0]),
        ]
        .map(|(stem, block)| Self::new(stem, "", block, &[]))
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

    pub(super) fn store_narrow() -> Self {
        Self::new("store_narrow", "", [128, 0], &[])
    }

    pub(super) fn reorder() -> Self {
        Self::new("reorder", "", [256, 0], &[])
    }

    /// Attention for heads of this size.
    pub(super) fn attention(head_dim: usize, dtype: KvDtype) -> Self {
        let dim = head_dim.next_power_of_two().max(64);
        let narrow = usize::from(dtype == KvDtype::Int8);
        // As many as the registers have room for, beside any scales.
        let (mixed, keys) = (dim.min(128), if dim << narrow > 128 { 32 } else { 64 });
        // Two stages of keys and values, and 64 queries.
        let shared_bytes = (2 * keys * (dim + mixed) + 64 * dim) * size_of::<u16>();
        let shared_bytes = shared_bytes + narrow * 4 * keys * size_of::<f32>();
        let defines = [("DIM", dim), ("MIXED", mixed), ("KEYS", keys), ("NARROW", narrow)];
        Self::new(
            "attention",
            &format!("_{dim}_{dtype:?}").to_lowercase(),
            [128, shared_bytes],
            &defines,
        )
    }

    /// Every kernel that any model can need, with quantized weights in each kind of scheme.
    pub fn all() -> Vec<Self> {
        let dtypes = [Dtype::Bf16, Dtype::F16, Dtype::F32];
        let products = dtypes.into_iter().flat_map(|d| TILINGS.map(|tiling| tiling.program(d)));
        let attention = [64, 128, MAX_HEAD_DIM]
            .map(|dim| [KvDtype::Bf16, KvDtype::Int8].map(|dtype| Self::attention(dim, dtype)));
        Self::common()
            .into_iter()
            .chain(attention.concat())
            .chain(conformance::schemes().into_iter().flat_map(super::quantized::programs))
            .chain(products)
            .chain([
                Self::move_pages(),
                Self::hash_pages(),
                Self::read(),
                Self::mma_probe(),
                Self::reorder(),
                Self::store_narrow(),
            ])
            .collect()
    }

    /// NVRTC's options for a GPU of this compute capability, such as 90.
    pub(super) fn options(&self, capability: u32) -> Vec<String> {
        let shared = [
            ("BF16", Dtype::Bf16 as usize),
            ("F16", Dtype::F16 as usize),
            ("F32", Dtype::F32 as usize),
            ("ADD", Ending::Add as usize),
            ("GATE", Ending::Gate as usize),
            ("BLOCK_TOKENS", BLOCK_TOKENS),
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
        let named =
            [format!("--gpu-architecture=sm_{capability}"), format!("-DKERNEL={}", self.name)];
        fixed.into_iter().chain(named).chain(defines).collect()
    }
}
