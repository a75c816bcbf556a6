//! A new DSpark draft.

use serde_json::{Value, json};
use tandem_kernels::Heads;

use super::shape::{self, Blank, ROPE_THETA, aux_hidden_layers};
use crate::Result;
use crate::ops::{rows, values};
use crate::parts::EMBEDDING;

/// Rows in a block, each of which gives a draft token.
pub const BLOCK: usize = 6;
pub const MARKOV_RANK: usize = 256;
/// How far back each head looks at first, in turn. The target's latest state lies one before the anchor.
const OFFSETS: [f32; 3] = [1.0, 0.0, 1.0];
/// The weights of the norms of queries and keys, which bound how sharp attention can be.
const SHARPNESS: f32 = 2.0;

/// Adds its own tensors, and returns its config.
pub fn fill(blank: &mut Blank<'_>) -> Result<Value> {
    let spec = &blank.target.spec;
    let hidden_size = spec.hidden_size;
    // All that it learns of the target's states passes through the values, so heads share none.
    let heads = Heads { kv: spec.heads().query, ..shape::heads(spec) };
    let aux_layers = aux_hidden_layers(spec);
    add_attention(blank, heads);
    let scales =
        Vec::from_iter((1..=aux_layers.len()).flat_map(|aux_layer| blank.survey.scales(aux_layer)));
    let mut fusion = blank.random(hidden_size, scales.len(), 1.0);
    fusion.iter_mut().zip(scales.iter().cycle()).for_each(|(weight, scale)| *weight *= scale);
    blank.add_matrix("fc", scales.len(), &fusion);
    blank.add_vector("hidden_norm.weight", &vec![1.0; hidden_size]);

    // The Markov head's table stays a projection of the target's, in which similar tokens lie close.
    let rank = MARKOV_RANK.min(hidden_size);
    let table = rows(blank.target.decode_rows(EMBEDDING, None)?, hidden_size)?;
    let table = table.matmul(&rows(blank.random(hidden_size, rank, 1.0), rank)?)?;
    let table = table.broadcast_sub(&table.mean_keepdim(0)?)?;
    let table = table.broadcast_div(&table.sqr()?.mean_keepdim(1)?.sqrt()?.maximum(1e-12)?)?;
    blank.add_matrix("markov_head.markov_w1", rank, &values(&table)?);
    blank.add_random("markov_head.markov_w2", blank.tokens.len(), rank, 0.0);
    blank.add_random("confidence_head.proj", 1, hidden_size + rank, 0.0);
    blank.add_vector("confidence_head.proj.bias", &[0.0]);

    let mut config = blank.config("dspark", BLOCK, "qwen3", heads);
    config["architectures"] = json!(["DSparkDraftModel"]);
    config["aux_hidden_state_layer_ids"] = json!(aux_layers);
    config["block_size"] = BLOCK.into();
    config["mask_token_id"] = (blank.target.vocab - 1).into();
    config["markov_rank"] = rank.into();
    config["markov_head_type"] = "vanilla".into();
    config["sliding_window_non_causal"] = false.into();
    for switch in ["sample_from_anchor", "enable_confidence_head", "confidence_head_with_markov"] {
        config[switch] = true.into();
    }
    for switch in ["attention_bias", "use_sliding_window"] {
        config["transformer_layer_config"][switch] = true.into();
    }
    Ok(config)
}

/// A short run would not find the latest state by itself. So biases in the fastest rotating pairs make each head
/// attend to one distance from the start.
fn add_attention(blank: &mut Blank<'_>, heads: Heads) {
    let hidden_size = blank.target.spec.hidden_size;
    let width = heads.query * heads.dim;
    let half = heads.dim / 2;
    let pairs = half.div_ceil(3);
    // Together they have a mean square of a quarter over the head.
    let size = (heads.dim as f32 / pairs as f32).sqrt() / 2.0;
    let turned_back = |offset: f32| {
        let mut head = vec![0.0; heads.dim];
        for pair in 0..pairs {
            let (sin, cos) = (-offset * ROPE_THETA.powf(-(pair as f32) / half as f32)).sin_cos();
            head[pair] = size * cos;
            head[half + pair] = size * sin;
        }
        head
    };
    let queries = OFFSETS.into_iter().cycle().take(heads.query).flat_map(turned_back);
    blank.add_vector("layers.0.self_attn.q_proj.bias", &Vec::from_iter(queries));
    blank.add_vector("layers.0.self_attn.k_proj.bias", &turned_back(0.0).repeat(heads.kv));
    blank.add_vector("layers.0.self_attn.v_proj.bias", &vec![0.0; width]);
    blank.add_vector("layers.0.self_attn.o_proj.bias", &vec![0.0; hidden_size]);
    blank.add_random("layers.0.self_attn.q_proj", width, hidden_size, 0.3);
    blank.add_random("layers.0.self_attn.k_proj", width, hidden_size, 0.3);
    blank.add_random("layers.0.self_attn.v_proj", width, hidden_size, 1.0);
    blank.add_random("layers.0.self_attn.o_proj", hidden_size, width, 2.0);
    for norm in ["q_norm", "k_norm"] {
        blank.add_vector(&format!("layers.0.self_attn.{norm}.weight"), &vec![SHARPNESS; heads.dim]);
    }
}
