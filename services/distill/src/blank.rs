//! A new EAGLE-3 draft before training, in the layout of the speculators package.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use serde_json::{Value, json};
use tandem_checkpoint::{Checkpoint, ModelSpec};

use crate::files::Stored;
use crate::ops::dot;
use crate::parts::{EMBEDDING, FINAL_NORM, HEAD, head_name, vocabulary};
use crate::{DEPTH, Folder, Result, Set};

/// The share of the answers' tokens that a vocabulary is sized to hold.
const COVERAGE: f64 = 0.99;
pub const VOCAB_RANGE: (usize, usize) = (4096, 16_384);
/// States are measured in so many samples.
const MEASURED: u64 = 32;
const SHORTEST_WINDOW: usize = 256;

/// The target's layers whose inputs a new draft reads. Late ones are easier to learn from than the usual
/// ones, and the last one's output has to be kept anyway.
pub fn aux_hidden_layers(target: &ModelSpec) -> Vec<usize> {
    let layers = target.layers.len();
    BTreeSet::from([layers / 2, layers.saturating_sub(3), layers]).into_iter().collect()
}

/// Half of the target's: the time that this saves is worth more than the room.
pub fn intermediate_size(target: &ModelSpec) -> usize {
    (target.active_intermediate_size() / 2).next_multiple_of(32)
}

/// What the training samples are like.
struct Survey {
    /// How often each token is in a prompt, and in an answer.
    counts: Vec<[u64; 2]>,
    /// For the embeddings and then each auxiliary layer, how much of the rows' squared length each place holds.
    shares: Vec<Vec<f32>>,
    longest: usize,
}

impl Survey {
    fn new(target: &Checkpoint, folder: &Folder) -> Result<Self> {
        let hidden_size = target.spec.hidden_size;
        let aux_hidden_layers = aux_hidden_layers(&target.spec).len();
        let mut counts = vec![[0; 2]; target.vocab];
        let mut longest = 0;
        let mut shares = vec![vec![0.0; hidden_size]; 1 + aux_hidden_layers];
        let mut tokens = Vec::new();
        let mut add = |aux_layer: usize, rows: &[f32]| {
            for row in rows.chunks(hidden_size) {
                let square = dot(row, row).max(f32::MIN_POSITIVE);
                shares[aux_layer].iter_mut().zip(row).for_each(|(sum, x)| *sum += x * x / square);
            }
        };
        for number in 0..folder.count(Set::Training) {
            let sample = folder.sample(Set::Training, number)?;
            for (at, token) in sample.tokens.iter().enumerate() {
                counts[*token as usize][usize::from(at >= sample.prompt)] += 1;
            }
            longest = longest.max(sample.tokens.len());
            if number < MEASURED {
                (0..aux_hidden_layers)
                    .for_each(|aux_layer| add(1 + aux_layer, &sample.states[aux_layer]));
                tokens.extend(sample.tokens);
            }
        }
        tokens.sort_unstable();
        tokens.dedup();
        add(0, &target.decode_rows(EMBEDDING, Some(&tokens))?);
        Ok(Self { counts, shares, longest })
    }

    /// The most frequent, in the order of their ids. Among those that it never met, a tokenizer's
    /// lower ids are the more frequent.
    fn tokens(&self, size: Option<usize>) -> Vec<u32> {
        let mut ranked = Vec::from_iter(0..self.counts.len() as u32);
        let answered = |id: &u32| self.counts[*id as usize][1];
        ranked.sort_by_key(|id| Reverse((answered(id), self.counts[*id as usize][0])));
        let mut left = (ranked.iter().map(answered).sum::<u64>() as f64 * COVERAGE) as u64;
        let covering = ranked.iter().position(|id| {
            left = left.saturating_sub(answered(id));
            left == 0
        });
        let enough =
            covering.unwrap_or(0).next_multiple_of(1024).clamp(VOCAB_RANGE.0, VOCAB_RANGE.1);
        ranked.truncate(size.unwrap_or(enough));
        ranked.sort_unstable();
        ranked
    }

    /// Norm weights that even out the few places in which a model keeps very large values.
    fn weights(&self, aux_layer: usize) -> Vec<f32> {
        let mean = self.shares[aux_layer].iter().sum::<f32>() / self.shares[aux_layer].len() as f32;
        self.shares[aux_layer].iter().map(|share| (mean / share).sqrt().min(8.0)).collect()
    }
}

/// The config and the weights of a draft with logits for `vocab` tokens, or as many as the samples call for.
pub fn make(
    target: &Checkpoint,
    folder: &Folder,
    vocab: Option<usize>,
) -> Result<(Value, Vec<Stored>)> {
    let survey = Survey::new(target, folder)?;
    let hidden_size = target.spec.hidden_size;
    let heads = target.spec.heads();
    let embeddings = target.spec.vocab_size;
    let tokens = survey.tokens(vocab);
    let inner = intermediate_size(&target.spec);
    let queries = heads.query * heads.dim;
    let keys = heads.kv * heads.dim;
    let aux_hidden_layers = survey.shares.len() - 1;
    let mut rng = fastrand::Rng::with_seed(0);
    let mut random = |outputs: usize, inputs: usize, gain: f32| {
        let spread = gain * (12.0 / inputs as f32).sqrt();
        Vec::from_iter((0..outputs * inputs).map(|_| (rng.f32() - 0.5) * spread))
    };
    // Queries begin as their keys. So each row attends to itself, which is the only way for the
    // latest token to reach the residual stream.
    let k = random(keys, 2 * hidden_size, 1.0);
    let q = k
        .chunks(heads.dim * 2 * hidden_size)
        .flat_map(|head| head.repeat(heads.query / heads.kv))
        .collect();
    // At its full size, the norm makes the first draft tokens so sure that training has to undo them.
    let divisor = 2.0 * target.spec.logits_divisor();
    let final_norm = target.decode_rows(FINAL_NORM, None)?.iter().map(|x| x / divisor).collect();
    let head = target.decode_rows(head_name(target), Some(&tokens))?;
    let matrices = [
        (
            "fc",
            aux_hidden_layers * hidden_size,
            random(hidden_size, aux_hidden_layers * hidden_size, 1.0),
        ),
        ("layers.0.self_attn.q_proj", 2 * hidden_size, q),
        ("layers.0.self_attn.k_proj", 2 * hidden_size, k),
        ("layers.0.self_attn.v_proj", 2 * hidden_size, random(keys, 2 * hidden_size, 1.0)),
        ("layers.0.self_attn.o_proj", queries, random(hidden_size, queries, 2.0)),
        ("layers.0.mlp.gate_proj", hidden_size, random(inner, hidden_size, 1.0)),
        ("layers.0.mlp.up_proj", hidden_size, random(inner, hidden_size, 1.0)),
        ("layers.0.mlp.down_proj", inner, random(hidden_size, inner, 1.0)),
    ];
    let matrix = |(name, inputs, values): (&str, usize, Vec<f32>)| {
        Stored::bf16(&format!("{name}.weight"), &[values.len() / inputs, inputs], &values)
    };
    let norm = |name: &str, values: Vec<f32>| {
        Stored::bf16(&format!("{name}.weight"), &[hidden_size], &values)
    };
    let mut all = Vec::from(matrices.map(matrix));
    all.extend(
        (0..aux_hidden_layers)
            .map(|aux_layer| norm(&format!("fc_norm.{aux_layer}"), survey.weights(1 + aux_layer))),
    );
    all.extend([
        norm("layers.0.input_layernorm", survey.weights(0)),
        norm("layers.0.hidden_norm", vec![1.0; hidden_size]),
        norm("layers.0.post_attention_layernorm", vec![1.0; hidden_size]),
        norm("norm", final_norm),
        Stored::bf16(
            "embed_tokens.weight",
            &[embeddings, hidden_size],
            &target.decode_rows(EMBEDDING, None)?,
        ),
        Stored::bf16(HEAD, &[tokens.len(), hidden_size], &head),
    ]);
    all.extend(vocabulary(&tokens, embeddings));
    Ok((config(target, tokens.len(), survey.longest.max(SHORTEST_WINDOW)), all))
}

/// The `window` keeps it to the distances that it was trained on.
fn config(target: &Checkpoint, logits: usize, window: usize) -> Value {
    let hidden_size = target.spec.hidden_size;
    let heads = target.spec.heads();
    let embeddings = target.spec.vocab_size;
    let context = target.spec.context;
    let norm_eps = target.spec.norm_eps;
    let architectures = &target.settings["architectures"];
    json!({
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": DEPTH}],
            "verifier": {
                "name_or_path": target.name,
                "architectures": if architectures.is_array() { architectures.clone() } else { json!([]) },
            },
        },
        "dtype": "bfloat16",
        "draft_vocab_size": logits,
        "eagle_aux_hidden_state_layer_ids": aux_hidden_layers(&target.spec),
        "fc_norm": true,
        "norm_before_fc": false,
        "norm_before_residual": false,
        "norm_output": false,
        "transformer_layer_config": {
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size(&target.spec),
            "num_attention_heads": heads.query,
            "num_key_value_heads": heads.kv,
            "head_dim": heads.dim,
            "hidden_act": "silu",
            "vocab_size": embeddings,
            "max_position_embeddings": context,
            "rms_norm_eps": norm_eps.to_string().parse::<f64>().ok(),
            "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
            "sliding_window": window,
            "layer_types": ["sliding_attention"],
            "tie_word_embeddings": false,
        },
    })
}
