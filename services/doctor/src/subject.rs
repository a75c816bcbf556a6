//! The model whose shapes are checked and timed, and the precisions of its weights.

use tandem_checkpoint::{LayerSpec, ModelSpec, Rope};
use tandem_kernels::cpu::own_scheme;
use tandem_kernels::quant::{Code, Number, Part, Scheme, WHOLE_ROW};
use tandem_kernels::{DeltaHeads, Dtype, LatentHeads, LatentShape, conformance};
use tandem_kernels::{ExpertsShape, Format, Heads, KvDtype, Ops, Router, Shapes, Weight};

/// A precision of weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Bf16,
    /// As `--quantize int8` makes them.
    Int8,
    /// As `--quantize int4` makes them.
    Int4,
    /// As published, with a scale for each output.
    Fp8,
    /// As published.
    Nvfp4,
}

impl Precision {
    pub const QUANTIZED: [Self; 4] = [Self::Int4, Self::Int8, Self::Fp8, Self::Nvfp4];

    /// The format of a layer's matrices.
    pub fn format<B: Ops>(self) -> Format {
        Format::Quantized(match self {
            Self::Bf16 => return Format::BF16,
            Self::Int8 => own_scheme(Code::U8, B::ROTATES),
            Self::Int4 => own_scheme(Code::U4, false),
            Self::Fp8 => Scheme::new(Code::E4m3, Number::F32, WHOLE_ROW),
            Self::Nvfp4 => Scheme::new(Code::E2m1, Number::E4m3, 16).with(
                Part::Divisor,
                Number::F32,
                WHOLE_ROW,
            ),
        })
    }

    /// The format of the output layer.
    pub fn logits_format<B: Ops>(self) -> Format {
        match self {
            Self::Int8 => self.format::<B>(),
            Self::Int4 => Format::Quantized(own_scheme(Code::U6, false)),
            Self::Bf16 | Self::Fp8 | Self::Nvfp4 => Format::BF16,
        }
    }
}

impl std::fmt::Display for Precision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub fn kv_name(dtype: KvDtype) -> String {
    format!("{} KV", format!("{dtype:?}").to_lowercase())
}

/// A step in which each sequence has as many rows, and ends at the same position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StepShape {
    pub sequences: usize,
    pub rows_each: usize,
    /// Tokens before and in the step.
    pub context: usize,
}

impl StepShape {
    /// Up to so many rows of a sequence are a draft's, and each samples. More are a prompt's.
    const MOST_VERIFIED: usize = 8;

    pub fn new(sequences: usize, rows_each: usize, context: usize) -> Self {
        Self { sequences, rows_each, context }
    }

    pub fn rows(self) -> usize {
        self.sequences * self.rows_each
    }

    pub fn is_prefill(self) -> bool {
        self.rows_each > Self::MOST_VERIFIED
    }

    /// The rows of each sequence that sample.
    pub fn sampled_each(self) -> usize {
        if self.is_prefill() { 1 } else { self.rows_each }
    }
}

impl std::fmt::Display for StepShape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} x {} at {}", self.sequences, self.rows_each, self.context)
    }
}

/// The shape of a layer of experts.
#[derive(Clone, Copy)]
pub struct MoeShape {
    pub name: &'static str,
    pub router: Router,
    pub hidden_size: usize,
    pub intermediate_size: usize,
}

impl MoeShape {
    /// The gated projection of its experts, and the one down.
    pub fn projections(&self, format: Format) -> [ExpertsShape; 2] {
        let Self { router, hidden_size, intermediate_size, .. } = *self;
        let gated =
            Weight { is_gated: true, ..Weight::new(format, hidden_size, intermediate_size) };
        let down = Weight::new(format, intermediate_size, hidden_size);
        [gated, down].map(|weight| ExpertsShape { router, weight })
    }
}

/// The heads of a model that has both gated delta-rule layers and attention.
#[derive(Clone)]
pub struct HybridShape {
    pub name: &'static str,
    pub delta_heads: DeltaHeads,
    pub attention_heads: Heads,
    /// At which the delta rule is timed.
    pub steps: Vec<StepShape>,
}

impl HybridShape {
    /// The conformance checks of both kinds of layer.
    pub fn checks(&self) -> Vec<conformance::Check> {
        let mut checks = conformance::head_checks(self.attention_heads, KvDtype::Bf16);
        checks.push(conformance::recurrent_check(self.delta_heads));
        checks
    }
}

/// A model's shape, and the sizes at which it is timed.
#[derive(Clone)]
pub struct ModelShape {
    pub name: &'static str,
    pub spec: ModelSpec,
    /// The experts that are checked and timed beside it.
    pub moe: MoeShape,
    /// The hybrid's layers that are checked and timed beside it.
    pub hybrid: HybridShape,
    /// Rows in a step of prefill.
    pub prefill_rows: usize,
    /// Bytes that no cache holds.
    pub uncached_bytes: usize,
    /// At which each GEMM is timed.
    pub gemm_rows: Vec<usize>,
    /// At which attention is timed.
    pub attention: Vec<StepShape>,
    /// Timed at each precision. The first decodes one row, and the second verifies eight.
    pub steps: Vec<StepShape>,
    /// Timed at each precision of KV.
    pub long_steps: Vec<StepShape>,
}

impl ModelShape {
    /// Memory that timing the large shapes takes, with two layers.
    pub const LARGE_BYTES: u64 = 5 << 30;

    /// The shape of Llama 3.1 8B.
    pub fn llama_8b() -> Self {
        let spec = ModelSpec {
            layers: vec![LayerSpec::plain(Heads { query: 32, kv: 8, dim: 128 }, 14_336); 32],
            hidden_size: 4096,
            vocab_size: 128_256,
            context: 131_072,
            norm_eps: 1e-5,
            rope: Rope::plain(500_000.0),
            is_tied: false,
            norms_add_one: false,
            multipliers: None,
            mtp_layers: None,
            speculator: None,
        };
        let shape = StepShape::new;
        let decoding =
            [2, 4, 8, 16, 32, 64, 128, 256, 512].map(|sequences| shape(sequences, 1, 64));
        let prefill = [shape(1, 512, 512), shape(1, 2048, 2048)];
        Self {
            name: "an 8B model",
            spec,
            moe: MoeShape {
                name: "Qwen3-30B-A3B",
                router: Router::top_k(128, 8),
                hidden_size: 2048,
                intermediate_size: 768,
            },
            hybrid: HybridShape {
                name: "Qwen3.5-35B-A3B",
                delta_heads: DeltaHeads {
                    key: 16,
                    value: 32,
                    key_dim: 128,
                    value_dim: 128,
                    conv_size: 4,
                },
                attention_heads: Heads { query: 16, kv: 2, dim: 256 },
                steps: vec![
                    shape(1, 1, 1024),
                    shape(1, 8, 1024),
                    shape(32, 1, 1024),
                    shape(1, 512, 1024),
                ],
            },
            prefill_rows: 512,
            uncached_bytes: 256 << 20,
            gemm_rows: vec![1, 8, 16, 32, 64, 128, 256, 512, 2048],
            attention: vec![shape(1, 1, 4096), shape(16, 1, 4096), shape(1, 512, 4096)],
            steps: [&[shape(1, 1, 64), shape(1, 8, 64)][..], &decoding, &prefill].concat(),
            long_steps: vec![
                shape(1, 1, 8192),
                shape(1, 1, 32_768),
                shape(1, 8, 32_768),
                shape(1, 512, 32_768),
                shape(16, 1, 8192),
                shape(1, 1, 131_072),
            ],
        }
    }

    /// The same model, without the steps that would take a CPU many seconds each.
    pub fn llama_8b_on_cpu() -> Self {
        let mut subject = Self::llama_8b();
        subject.steps.retain(|step| step.sequences <= 32 && step.rows() <= subject.prefill_rows);
        subject.long_steps.truncate(2);
        subject.gemm_rows = vec![1, 8, 64, 512];
        subject
    }

    pub fn toy() -> Self {
        let spec = ModelSpec {
            layers: vec![LayerSpec::plain(Heads { query: 2, kv: 1, dim: 32 }, 96); 2],
            hidden_size: 64,
            vocab_size: 200,
            context: 320,
            ..Self::llama_8b().spec
        };
        let shape = StepShape::new;
        Self {
            name: "a toy model",
            spec,
            moe: MoeShape {
                name: "a toy model",
                router: Router::top_k(4, 2),
                hidden_size: 64,
                intermediate_size: 32,
            },
            hybrid: HybridShape {
                name: "a toy hybrid",
                delta_heads: DeltaHeads {
                    key: 1,
                    value: 2,
                    key_dim: 16,
                    value_dim: 16,
                    conv_size: 4,
                },
                attention_heads: Heads { query: 2, kv: 1, dim: 32 },
                steps: vec![shape(1, 1, 64), shape(1, 48, 64)],
            },
            prefill_rows: 48,
            uncached_bytes: 16 << 10,
            gemm_rows: vec![1, 48],
            attention: vec![shape(1, 1, 320), shape(4, 1, 320), shape(1, 48, 320)],
            steps: vec![shape(1, 1, 16), shape(1, 8, 16), shape(16, 1, 16), shape(1, 48, 48)],
            long_steps: vec![shape(1, 1, 320)],
        }
    }

    pub fn is_large(&self) -> bool {
        self.spec.hidden_size >= 4096
    }

    /// Beside the large model, the checks of latent attention on one of DeepSeek-V3's eight ranks.
    pub fn latent_checks(&self, kv_dtype: KvDtype) -> Vec<conformance::Check> {
        let heads = LatentHeads { query: 16, ..LatentHeads::DEEPSEEK_V3 };
        let checks =
            conformance::latent_checks(LatentShape { heads, dtype: Dtype::Bf16 }, kv_dtype);
        if self.is_large() { checks.into() } else { Vec::new() }
    }

    /// A draft for it. For the large model, that has the shape of Llama 3.2 1B.
    pub fn draft(&self) -> ModelSpec {
        let hidden_size = self.spec.hidden_size;
        let heads = self.spec.heads();
        let layer = LayerSpec::plain(Heads { dim: heads.dim / 2, ..heads }, 2 * hidden_size);
        ModelSpec {
            layers: vec![layer; self.spec.layers.len() / 2],
            hidden_size: hidden_size / 2,
            is_tied: true,
            ..self.spec.clone()
        }
    }

    pub fn shapes<B: Ops>(&self, precision: Precision) -> Shapes {
        let experts = self.moe.projections(precision.format::<B>()).into();
        Shapes { experts, rows: self.prefill_rows, ..self.dense_shapes::<B>(precision) }
    }

    /// Without the experts, and for the longest step that is timed.
    pub fn dense_shapes<B: Ops>(&self, precision: Precision) -> Shapes {
        let weights = self.weights::<B>(precision).map(|(_, weight)| weight).into();
        Shapes { weights, ..self.attention_shapes() }
    }

    /// Without any weight, and for the longest step that is timed.
    pub fn attention_shapes(&self) -> Shapes {
        Shapes {
            weights: Vec::new(),
            experts: Vec::new(),
            heads: self.spec.heads(),
            delta_heads: None,
            latent: None,
            hidden_size: self.spec.hidden_size,
            logits: self.spec.vocab_size,
            vocab: self.spec.vocab_size,
            rows: self.gemm_rows.iter().copied().fold(self.prefill_rows, usize::max),
        }
    }

    /// A layer's matrices, then the output layer.
    pub fn weights<B: Ops>(&self, precision: Precision) -> [(&'static str, Weight); 5] {
        let hidden_size = self.spec.hidden_size;
        let intermediate_size = self.spec.active_intermediate_size();
        let heads = self.spec.heads();
        let embeddings = self.spec.vocab_size;
        let weight = |inputs, outputs| Weight::new(precision.format::<B>(), inputs, outputs);
        [
            ("qkv", weight(hidden_size, heads.qkv_width())),
            ("attention out", weight(heads.query * heads.dim, hidden_size)),
            ("gate and up", Weight { is_gated: true, ..weight(hidden_size, intermediate_size) }),
            ("down", weight(intermediate_size, hidden_size)),
            ("logits", Weight::new(precision.logits_format::<B>(), hidden_size, embeddings)),
        ]
    }
}

/// The values of a weight, with both halves of a gated one.
pub fn parameters(weight: Weight) -> usize {
    (weight.outputs * weight.inputs) << u8::from(weight.is_gated)
}

/// The bytes of a weight on a device.
pub fn packed_bytes(weight: Weight) -> usize {
    (weight.outputs * weight.format.packed_bytes(weight.inputs)) << u8::from(weight.is_gated)
}
