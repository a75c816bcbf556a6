//! GGUF files, read as the checkpoint that they were converted from.

mod blocks;
mod header;
mod tokenizer;

use std::path::Path;

use serde_json::{Value, json};
use tandem_kernels::{Dtype, Format};

pub use self::blocks::{Blocks, unpermute};
use self::header::Listed;
use crate::config::Flaw;
use crate::contents::Contents;
use crate::files::{self, Entries, Entry};
use crate::source::{Source, damaged};
use crate::tensors::Dialect;
use crate::{ModelError, families};

/// What each rotary frequency is divided by, which is how Llama 3's stretching is stored.
const DIVISORS: &str = "rope_freqs.weight";

const MODULES: [(&str, &str); 14] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

/// A tensor's name in transformers, if it has a place in the forward pass.
fn usual_name(name: &str) -> Option<String> {
    let usual = |among: &[(&str, &'static str)], module| {
        among.iter().find(|(own, _)| *own == module).map(|(_, usual)| *usual)
    };
    match Vec::from_iter(name.split('.'))[..] {
        ["blk", layer, module, leaf] => {
            Some(format!("model.layers.{layer}.{}.{leaf}", usual(&MODULES[3..], module)?))
        }
        _ if name == DIVISORS => Some(name.into()),
        [module, "weight"] => Some(format!("{}.weight", usual(&MODULES[..3], module)?)),
        _ => None,
    }
}

/// Adds one file's tensors, and returns its metadata.
fn read_file(model: &str, path: &Path, entries: &mut Entries) -> Result<Value, ModelError> {
    let file = files::map(path, None)?;
    let header = header::read(&file).map_err(|cause| damaged(path, cause))?;
    let metadata = Value::Object(header.metadata);
    if !metadata["general.architecture"].is_null() {
        architecture(&metadata).map_err(|flaw| flaw.of(model))?;
    }
    let mut next = None;
    for Listed { name, shape, kind, offset } in header.tensors {
        let kind = blocks::type_name(kind);
        let unsupported = |what| Flaw::Unsupported(what).of(model);
        let [weights, bytes] =
            blocks::block_size(&kind).ok_or_else(|| unsupported(format!("{kind} for {name:?}")))?;
        let usual = usual_name(&name).ok_or_else(|| unsupported(format!("the tensor {name:?}")))?;
        let count = shape.iter().try_fold(1usize, |count, len| count.checked_mul(*len));
        let count = count.filter(|_| shape.last().is_some_and(|inputs| inputs % weights == 0));
        let end = count.and_then(|count| (count / weights).checked_mul(bytes)?.checked_add(offset));
        let end = end.filter(|end| *end <= file.len()).ok_or_else(|| {
            damaged(path, format!("it does not hold {name:?} as {kind} {shape:?}"))
        })?;
        if next.replace(end.next_multiple_of(header.alignment)).is_some_and(|next| next != offset) {
            return Err(damaged(path, format!("{name:?} is not where the tensor before it ends")));
        }
        if entries
            .insert(usual, Entry { path: path.into(), bytes: offset..end, kind, shape })
            .is_some()
        {
            return Err(damaged(path, format!("it has {name:?} twice")));
        }
    }
    Ok(metadata)
}

/// `file` is the only one, or the first of several whose names end as `-00001-of-00003.gguf` does.
pub async fn read(model: &str, source: &Source, file: &str) -> Result<Contents, ModelError> {
    let path = source.require(file).await?;
    let mut entries = Entries::new();
    let blame = |flaw: Flaw| flaw.of(model);
    let metadata = read_file(model, &path, &mut entries)?;
    let count = metadata["split.count"].as_u64().unwrap_or(1);
    for number in 2..=count {
        let stem = file.strip_suffix(&format!("-00001-of-{count:05}.gguf"));
        let stem = stem.ok_or_else(|| {
            blame(Flaw::Inconsistent(format!(
                "it is one of {count} files, but is not named as the first"
            )))
        })?;
        read_file(
            model,
            &source.require(&format!("{stem}-{number:05}-of-{count:05}.gguf")).await?,
            &mut entries,
        )?;
    }
    let mut spec =
        config_json(&metadata, &entries).and_then(|json| families::read(&json)).map_err(blame)?;
    if let Some(entry) = entries.remove(DIVISORS) {
        if entry.kind != "F32" || entry.shape != [spec.heads().dim / 2] {
            return Err(blame(Flaw::Inconsistent(format!(
                "{DIVISORS} is {} {:?}",
                entry.kind, entry.shape
            ))));
        }
        spec.rope.divisors = Format::Plain(Dtype::F32).decode(&entry.map()?, spec.heads().dim / 2);
    }
    let (text, ends) = tokenizer::read(&metadata).map_err(blame)?;
    let sampling = |name: &str| &metadata[format!("general.sampling.{name}")];
    let generation = json!({
        "eos_token_id": ends, "temperature": sampling("temp"), "top_k": sampling("top_k"), "top_p": sampling("top_p"),
        "min_p": sampling("min_p"), "repetition_penalty": sampling("penalty_repeat"),
    });
    let dialect =
        Dialect::Gguf((metadata["general.architecture"] == "llama").then_some(spec.heads().dim));
    Ok(Contents {
        spec,
        text,
        text_path: path,
        settings: [Value::Null, generation],
        dialect,
        entries: Some(entries),
    })
}

fn architecture(metadata: &Value) -> Result<&str, Flaw> {
    let name = &metadata["general.architecture"];
    let known = name.as_str().filter(|name| ["llama", "qwen2", "qwen3"].contains(name));
    known.ok_or_else(|| Flaw::Unsupported(format!("the architecture {name}")))
}

/// What `config.json` would say.
fn config_json(metadata: &Value, entries: &Entries) -> Result<Value, Flaw> {
    let family = architecture(metadata)?;
    let get = |name: &str| &metadata[format!("{family}.{name}")];
    let has = |name: &str| entries.contains_key(name);
    let needed = ["block_count", "embedding_length", "feed_forward_length", "attention.head_count"];
    if let Some(name) = needed.into_iter().find(|name| get(name).is_null()) {
        return Err(Flaw::Inconsistent(format!("it lacks {family}.{name}")));
    }
    let usual_dim = get(needed[1])
        .as_u64()
        .zip(get(needed[3]).as_u64())
        .and_then(|(hidden_size, heads)| hidden_size.checked_div(heads));
    let dim = json!(get("attention.key_length").as_u64().or(usual_dim));
    let plain = [
        ("rope.dimension_count", &dim),
        ("attention.value_length", &dim),
        ("expert_count", &json!(0)),
        ("rope.scaling.attn_factor", &json!(1.0)),
        ("rope.scaling.yarn_log_multiplier", &json!(0.0)),
        ("attention.causal", &json!(true)),
    ];
    if let Some((name, _)) =
        plain.iter().find(|(name, plain)| !get(name).is_null() && get(name) != *plain)
    {
        return Err(Flaw::Unsupported(format!("{family}.{name} = {}", get(name))));
    }
    // The second is the older name, and zero means none.
    let factor = ["rope.scaling.factor", "rope.scale_linear"]
        .map(get)
        .into_iter()
        .find(|factor| !factor.is_null());
    let kind = get("rope.scaling.type");
    let factor = factor.filter(|factor| factor.as_f64() != Some(0.0));
    // The converter writes this key for `attention_factor`, which is above 1, and also for
    // `attn_factor`, which is not, and which transformers does not read.
    let attention_factor =
        get("rope.scaling.yarn_attn_factor").as_f64().filter(|factor| *factor > 1.0);
    let scaling = json!({
        "rope_type": kind.as_str().unwrap_or("linear"), "factor": factor,
        "original_max_position_embeddings": get("rope.scaling.original_context_length"),
        "attention_factor": attention_factor,
        "truncate": get("rope.scaling.yarn_truncate"),
        "beta_fast": get("rope.scaling.yarn_beta_fast"), "beta_slow": get("rope.scaling.yarn_beta_slow"),
    });
    Ok(json!({
        "model_type": family, "num_hidden_layers": get(needed[0]), "hidden_size": get(needed[1]),
        "intermediate_size": get(needed[2]), "num_attention_heads": get(needed[3]),
        "num_key_value_heads": get("attention.head_count_kv"), "head_dim": dim,
        "vocab_size": entries.get("model.embed_tokens.weight").and_then(|table| table.shape.first()).unwrap_or(&1),
        "max_position_embeddings": get("context_length"), "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_theta": get("rope.freq_base"), "rope_scaling": (kind != "none" && factor.is_some()).then_some(scaling),
        "tie_word_embeddings": !has("lm_head.weight"),
        "attention_bias": has("model.layers.0.self_attn.o_proj.bias"), "mlp_bias": has("model.layers.0.mlp.up_proj.bias"),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yarns_attention_factor_is_read_only_where_transformers_would_have_read_it() {
        for (stored, want) in [(0.878, Value::Null), (1.0, Value::Null), (1.5, json!(1.5))] {
            let metadata = json!({
                "general.architecture": "qwen3", "qwen3.block_count": 1, "qwen3.embedding_length": 8,
                "qwen3.feed_forward_length": 8, "qwen3.attention.head_count": 1,
                "qwen3.rope.scaling.type": "yarn", "qwen3.rope.scaling.factor": 4.0,
                "qwen3.rope.scaling.yarn_attn_factor": stored,
            });
            let config = config_json(&metadata, &Entries::new()).ok().unwrap();
            assert_eq!(config["rope_scaling"]["attention_factor"], want);
        }
    }

    #[test]
    fn linear_scaling_is_read_under_both_of_its_names() {
        for (name, value, factor) in [
            ("scaling.factor", 4.0, json!(4.0)),
            ("scale_linear", 4.0, json!(4.0)),
            ("scaling.factor", 0.0, Value::Null),
        ] {
            let metadata = json!({
                "general.architecture": "llama", "llama.block_count": 1, "llama.embedding_length": 8,
                "llama.feed_forward_length": 8, "llama.attention.head_count": 1,
                format!("llama.rope.{name}"): value,
            });
            let config = config_json(&metadata, &Entries::new()).ok().unwrap();
            assert_eq!(config["rope_scaling"]["factor"], factor);
        }
    }
}
