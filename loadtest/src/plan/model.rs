//! What a rank holds of a model, worked out from its config.

use tandem_checkpoint::{MTP, ModelError, ModelSpec, Outline, Purpose, Quantize, Rank, Sharding};
use tandem_domain::BLOCK_TOKENS;
use tandem_kernels::cuda::{self, Cuda};
use tandem_kernels::{Collective, KvDtype, KvShape, LatentHeads};
use tandem_model::Transformer;
use tandem_sim::{Buffers, Matrices, Recurrent, Shard, Windows};

use super::ModelSize;
use super::collectives::{self, Combining};
use crate::{Error, Result};

/// An estimate of what the driver and a context keep of a GPU's memory.
const DRIVER_BYTES: u64 = 1 << 30;
/// Checkpoints with one tokenizer pad their vocabularies by less than this factor.
const MOST_PADDING: f64 = 1.02;

/// How a model is stored on its nodes.
#[derive(Clone, Copy, Debug)]
pub struct Storage {
    /// As `--quantize`.
    pub quantize: Option<Quantize>,
    /// As `--kv-precision`.
    pub kv: KvDtype,
}

impl Default for Storage {
    fn default() -> Self {
        Self { quantize: None, kv: KvDtype::Bf16 }
    }
}

/// A model's tensors, by how passes use them.
#[derive(Clone, Copy, Default)]
struct Tensors {
    /// The matrices that every row uses, and that ranks split.
    dense: Matrices,
    /// Routers, norms and biases, which every rank has whole.
    replicated: Matrices,
    /// All routed experts.
    routed: Matrices,
    output: Matrices,
    /// The target's output layer, in a draft that reads it too.
    shared_output: Matrices,
    /// An embedding table that gives no logits.
    embedding: Matrices,
}

/// A model as the planner knows it, without its weights.
#[derive(Clone)]
pub struct Model {
    name: String,
    spec: ModelSpec,
    tensors: Tensors,
    /// The KV of one token in all layers.
    pub kv_bytes_per_token: u64,
    /// How its ranks combine their parts. It starts as Tandem's way.
    pub combining: Combining,
}

/// A model's recurrent state, if it has any, where each sequence adds so many seconds to a pass.
pub fn recurrent(spec: &ModelSpec, per_sequence: f64) -> Option<Recurrent> {
    spec.recurrent_bytes(Rank::ONLY).map(|bytes| Recurrent {
        snapshot_bytes: bytes.snapshot as u64,
        blocks_for_each_log: bytes.blocks_for_each_log,
        bytes_per_token: (bytes.for_each_block() / BLOCK_TOKENS) as u64,
        per_sequence,
    })
}

fn unusable(error: ModelError) -> Error {
    Error(error.to_string())
}

fn scaled(matrices: Matrices, factor: f64) -> Matrices {
    Matrices { values: factor * matrices.values, bytes: factor * matrices.bytes }
}

fn sum(a: Matrices, b: Matrices) -> Matrices {
    Matrices { values: a.values + b.values, bytes: a.bytes + b.bytes }
}

impl Model {
    /// The model of this `outline`, which people call by `name`.
    pub fn new(name: &str, outline: &Outline, storage: Storage) -> Result<Self> {
        let mut tensors = Tensors::default();
        let counted = outline.for_each_tensor(storage.quantize, |wanted, bytes| {
            let kind = match wanted.purpose {
                Purpose::Expert => &mut tensors.routed,
                Purpose::Logits => &mut tensors.output,
                Purpose::Other if wanted.name.contains("embed_tokens") => &mut tensors.embedding,
                // Latent attention's projections to a low rank serve all heads.
                Purpose::Other if wanted.name.contains("_a_proj") => &mut tensors.replicated,
                Purpose::Other | Purpose::Absorbed if wanted.shape.len() == 2 => &mut tensors.dense,
                _ => &mut tensors.replicated,
            };
            let values = wanted.rows() as f64 * wanted.inputs() as f64;
            *kind = sum(*kind, Matrices { values, bytes: bytes as f64 });
        });
        counted.map_err(unusable)?;
        let spec = outline.spec.clone();
        let block_bytes = spec.kv_layers() * cuda::page_bytes(spec.heads(), storage.kv);
        let kv_bytes_per_token = (block_bytes / BLOCK_TOKENS) as u64;
        let combining = Combining::Tandem;
        Ok(Self { name: name.into(), spec, tensors, kv_bytes_per_token, combining })
    }

    /// The MTP layer of this target, which has that `outline`, as its draft.
    pub fn mtp_draft(&self, outline: &Outline, storage: Storage) -> Result<Self> {
        let layer = outline.mtp_draft().map_err(unusable)?;
        let layer = layer.ok_or_else(|| unusable(ModelError::NoMtpLayer(self.name.clone())))?;
        let mut draft = Self::new(MTP, &layer, storage)?;
        draft.tensors.shared_output = self.tensors.output;
        Ok(draft)
    }

    /// The model that the content of a `config.json` describes.
    pub fn from_config(name: &str, config: serde_json::Value, storage: Storage) -> Result<Self> {
        Self::new(name, &Outline::from_config(name, config).map_err(unusable)?, storage)
    }

    /// A typical model of this size.
    pub fn typical(size: ModelSize, storage: Storage) -> Result<Self> {
        Self::from_config(&format!("a typical {size} model"), size.config(), storage)
    }

    /// What people call it.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether so many ranks can split it as a target.
    pub fn allows(&self, ranks: usize) -> bool {
        Sharding::on_gpus(&self.spec, ranks).divides_evenly(&self.spec)
    }

    /// Whether so many ranks can split it as a draft, whose parts may be uneven.
    pub fn allows_as_draft(&self, ranks: usize) -> bool {
        Sharding::gathered(ranks).divides(&self.spec, self.spec.vocab_size)
    }

    /// Refuses it as a target, or with a `draft`, where their configs show that a node would.
    pub fn check_target(&self, draft: Option<&Self>) -> Result<()> {
        if self.spec.speculator.is_some() {
            return Err(unusable(ModelError::OnlyDraft(self.name.clone())));
        }
        let Some(draft) = draft.filter(|draft| draft.spec.speculator.is_none()) else {
            return Ok(());
        };
        if draft.spec.delta_heads().is_some() {
            return Err(unusable(ModelError::RecurrentDraft(draft.name.clone())));
        }
        let ratio = draft.spec.vocab_size as f64 / self.spec.vocab_size as f64;
        if ratio.max(ratio.recip()) > MOST_PADDING {
            let [draft, target] = [draft, self].map(|model| model.name.clone());
            return Err(unusable(ModelError::DraftVocabulary { draft, target }));
        }
        Ok(())
    }

    /// Refuses it as a draft if the simulator has no model of its steps.
    pub fn check_draft(&self) -> Result<()> {
        match self.spec.block() {
            Some(_) => Err(Error(format!(
                "{} is a block draft, which the planner cannot simulate; plan with --draft none",
                self.name
            ))),
            None => Ok(()),
        }
    }

    fn buffers(&self, ranks: usize) -> Buffers {
        let sharding = Sharding::on_gpus(&self.spec, ranks);
        let communicator = Cuda::communicator_bytes(ranks, sharding.sums_partials());
        let rank = Rank { sharding, index: 0 };
        let row = Transformer::<Cuda>::row_bytes(&self.spec, rank);
        let least_state = self.spec.recurrent_bytes(rank).map_or(0, |bytes| bytes.least());
        // The sampler has a copy of the logits.
        let logits = self.spec.vocab_size * size_of::<f32>();
        Buffers {
            process_bytes: (DRIVER_BYTES + communicator + least_state as u64) as f64,
            step_token_bytes: (row + logits) as f64,
        }
    }

    /// The largest part that one of so many ranks has. The model must allow that many.
    pub fn shard(&self, ranks: usize) -> Shard {
        let Self { spec, tensors, .. } = self;
        let heads = spec.heads();
        let rank_heads = Sharding::gathered(ranks).ranks().map(|rank| rank.heads(heads));
        let most_heads = rank_heads.max_by_key(|own| (own.kv, own.query)).expect("there is a rank");
        // An absorbed head scores a whole latent, and mixes its compressed KV.
        let absorbed_size = |own: LatentHeads| (own.latent_dim() + own.kv_lora_rank) / 2;
        let head_size = spec.latent().map_or(heads.dim, |latent| absorbed_size(latent.heads));
        let share = 1.0 / ranks as f64;
        let dense = sum(scaled(tensors.dense, share), tensors.replicated);
        let by_rank = tensors.routed.bytes + tensors.output.bytes + tensors.embedding.bytes;
        let experts = spec.expert_load();
        let active_share = experts.map_or(0.0, |load| load.active as f64 / load.experts as f64);
        let layers = spec.freed_layers().into_iter().filter(|is_freed| *is_freed).count();
        // Ranks divide the hidden states that an MTP layer reads, also where each has a copy of its KV.
        let state_page =
            if spec.is_mtp() { KvShape::state_page_bytes(spec.hidden_size) } else { 0 };
        let state_bytes = (state_page / BLOCK_TOKENS) as u64;
        let kv_bytes_per_token = self.kv_bytes_per_token + state_bytes;
        let of_states = state_bytes as f64 / kv_bytes_per_token as f64;
        let heads_share = most_heads.kv as f64 / heads.kv as f64;
        Shard {
            model: self.name.clone(),
            ranks,
            context: spec.context,
            layers: spec.layers.len(),
            weight_bytes: dense.bytes + share * by_rank,
            buffers: self.buffers(ranks),
            dense,
            routed: scaled(tensors.routed, share * active_share),
            output: scaled(sum(tensors.output, tensors.shared_output), share),
            experts,
            gemm_speedup: 1.0,
            query_size: (most_heads.query * head_size * spec.kv_layers()) as f64
                / spec.layers.len() as f64,
            kv_bytes_per_token,
            kv_share: (1.0 - of_states) * heads_share + of_states * share,
            windows: spec.freed_window().map(|tokens| Windows { layers, tokens }),
            recurrent: recurrent(spec, 0.0),
            exchanges: collectives::exchanges(spec, ranks, self.combining),
        }
    }
}
