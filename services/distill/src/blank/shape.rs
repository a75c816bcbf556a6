//! What new drafts of every kind have in common.

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::{Value, json};
use tandem_checkpoint::{Checkpoint, ModelSpec};
use tandem_kernels::Heads;

use super::survey::Survey;
use crate::files::Stored;
use crate::parts::{FINAL_NORM, head_name, vocabulary};
use crate::{Folder, Result};

const SHORTEST_WINDOW: usize = 256;
pub const ROPE_THETA: f32 = 10_000.0;

/// The target's layers whose inputs a new draft reads. Late ones are easier to learn from than the usual
/// ones, and the last one's output has to be kept anyway.
pub fn aux_hidden_layers(target: &ModelSpec) -> Vec<usize> {
    let layers = target.layers.len();
    BTreeSet::from([layers / 2, layers.saturating_sub(3), layers]).into_iter().collect()
}

/// The target's, unless those are latent. A draft then has multi-query attention with heads of their rotated size.
pub fn heads(target: &ModelSpec) -> Heads {
    let dim = target.latent().map_or(target.heads().dim, |latent| latent.heads.rope_dim);
    Heads { dim, ..target.heads() }
}

/// Half of the target's: the time that this saves is worth more than the room.
pub fn intermediate_size(target: &ModelSpec) -> usize {
    (target.active_intermediate_size() / 2).next_multiple_of(32)
}

/// A draft of one layer, while its tensors are made.
pub struct Blank<'a> {
    pub target: &'a Checkpoint,
    pub survey: Survey,
    /// The token of each logit.
    pub tokens: Vec<u32>,
    pub tensors: Vec<Stored>,
    rng: Rng,
}

impl<'a> Blank<'a> {
    /// With its vocabulary, its MLP, and the target's output layer.
    pub fn new(target: &'a Checkpoint, folder: &Folder, vocab: Option<usize>) -> Result<Self> {
        let hidden_size = target.spec.hidden_size;
        let inner = intermediate_size(&target.spec);
        let survey = Survey::new(target, aux_hidden_layers(&target.spec).len(), folder)?;
        let tokens = survey.tokens(vocab);
        let tensors = vocabulary(&tokens, target.spec.vocab_size).into();
        let head = target.decode_rows(head_name(target), Some(&tokens))?;
        let mut blank = Self { target, survey, tokens, tensors, rng: Rng::with_seed(0) };
        blank.add_matrix("lm_head", hidden_size, &head);
        blank.add_random("layers.0.mlp.gate_proj", inner, hidden_size, 1.0);
        blank.add_random("layers.0.mlp.up_proj", inner, hidden_size, 1.0);
        blank.add_random("layers.0.mlp.down_proj", hidden_size, inner, 1.0);
        blank.add_vector("layers.0.input_layernorm.weight", &blank.survey.weights(0));
        blank.add_vector("layers.0.post_attention_layernorm.weight", &vec![1.0; hidden_size]);
        // At its full size, the norm makes the first draft tokens so sure that training has to undo them.
        let divisor = 2.0 * target.spec.logits_divisor();
        let final_norm =
            Vec::from_iter(target.decode_norm(FINAL_NORM)?.iter().map(|x| x / divisor));
        blank.add_vector("norm.weight", &final_norm);
        Ok(blank)
    }

    /// A matrix whose outputs are `gain` times as large as its inputs.
    pub fn random(&mut self, outputs: usize, inputs: usize, gain: f32) -> Vec<f32> {
        let spread = gain * (12.0 / inputs as f32).sqrt();
        (0..outputs * inputs).map(|_| (self.rng.f32() - 0.5) * spread).collect()
    }

    pub fn add_random(&mut self, module: &str, outputs: usize, inputs: usize, gain: f32) {
        let values = self.random(outputs, inputs, gain);
        self.add_matrix(module, inputs, &values);
    }

    pub fn add_matrix(&mut self, module: &str, inputs: usize, values: &[f32]) {
        self.tensors.push(Stored::bf16(
            &format!("{module}.weight"),
            &[values.len() / inputs, inputs],
            values,
        ));
    }

    pub fn add_vector(&mut self, name: &str, values: &[f32]) {
        self.tensors.push(Stored::bf16(name, &[values.len()], values));
    }

    /// The config of a speculator of this `algorithm` that drafts so many `tokens`, with a layer of a `family`.
    pub fn config(&self, algorithm: &str, tokens: usize, family: &str, heads: Heads) -> Value {
        let Checkpoint { spec, name, settings, .. } = self.target;
        let architectures = &settings["architectures"];
        json!({
            "speculators_model_type": algorithm,
            "speculators_config": {
                "algorithm": algorithm,
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": tokens}],
                "verifier": {
                    "name_or_path": name,
                    "architectures": if architectures.is_array() { architectures.clone() } else { json!([]) },
                },
            },
            "dtype": "bfloat16",
            "draft_vocab_size": self.tokens.len(),
            "transformer_layer_config": {
                "model_type": family,
                "num_hidden_layers": 1,
                "hidden_size": spec.hidden_size,
                "intermediate_size": intermediate_size(spec),
                "num_attention_heads": heads.query,
                "num_key_value_heads": heads.kv,
                "head_dim": heads.dim,
                "hidden_act": "silu",
                "vocab_size": spec.vocab_size,
                "max_position_embeddings": spec.context,
                "rms_norm_eps": spec.norm_eps.to_string().parse::<f64>().ok(),
                "rope_parameters": {"rope_type": "default", "rope_theta": ROPE_THETA},
                // This keeps it to the distances that it was trained on.
                "sliding_window": self.survey.longest.max(SHORTEST_WINDOW),
                "layer_types": ["sliding_attention"],
                "tie_word_embeddings": false,
            },
        })
    }
}
