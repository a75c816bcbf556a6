//! A new EAGLE-3 draft.

use serde_json::{Value, json};

use super::shape::{self, Blank, aux_hidden_layers};
use crate::parts::EMBEDDING;
use crate::{DEPTH, Result};

/// Adds its own tensors, and returns its config.
pub fn fill(blank: &mut Blank<'_>) -> Result<Value> {
    let spec = &blank.target.spec;
    let hidden_size = spec.hidden_size;
    let heads = shape::heads(spec);
    let aux_layers = aux_hidden_layers(spec);
    // Queries begin as their keys. So each row attends to itself, which is the only way for the
    // latest token to reach the residual stream.
    let keys = blank.random(heads.kv * heads.dim, 2 * hidden_size, 1.0);
    let queries = keys
        .chunks(heads.dim * 2 * hidden_size)
        .flat_map(|head| head.repeat(heads.query / heads.kv));
    blank.add_matrix("layers.0.self_attn.q_proj", 2 * hidden_size, &Vec::from_iter(queries));
    blank.add_matrix("layers.0.self_attn.k_proj", 2 * hidden_size, &keys);
    blank.add_random("layers.0.self_attn.v_proj", heads.kv * heads.dim, 2 * hidden_size, 1.0);
    blank.add_random("layers.0.self_attn.o_proj", hidden_size, heads.query * heads.dim, 2.0);
    blank.add_random("fc", hidden_size, aux_layers.len() * hidden_size, 1.0);
    for aux_layer in 0..aux_layers.len() {
        blank.add_vector(
            &format!("fc_norm.{aux_layer}.weight"),
            &blank.survey.weights(1 + aux_layer),
        );
    }
    blank.add_vector("layers.0.hidden_norm.weight", &vec![1.0; hidden_size]);
    blank.add_matrix("embed_tokens", hidden_size, &blank.target.decode_rows(EMBEDDING, None)?);

    let mut config = blank.config("eagle3", DEPTH, "llama", heads);
    config["architectures"] = json!(["Eagle3DraftModel"]);
    config["eagle_aux_hidden_state_layer_ids"] = json!(aux_layers);
    config["fc_norm"] = true.into();
    for switch in ["norm_before_fc", "norm_before_residual", "norm_output"] {
        config[switch] = false.into();
    }
    Ok(config)
}
