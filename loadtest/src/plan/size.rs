//! A typical model of a given size, for those who have no config.

use std::fmt;
use std::str::FromStr;

use serde_json::{Value, json};
use tandem_kernels::MAX_EXPERTS;

use crate::units::count;

const HEAD_DIM: f64 = 128.0;
const KV_HEADS: f64 = 8.0;
const CONTEXT: usize = 1 << 17;
const MOST_VOCAB: f64 = 131_072.0;
/// The most of the active parameters that the embedding table takes, and the output layer as many.
const TABLE_SHARE: f64 = 1.0 / 16.0;
const ACTIVE_EXPERTS: f64 = 8.0;
/// All parameters over the active ones. More could need more experts than a layer may have.
const MOST_SPARSITY: f64 = 256.0;

/// A model's parameters as its name gives them, such as 70B or 235B-A22B.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ModelSize {
    total: f64,
    /// Those that a token uses, which are fewer in a mixture of experts.
    active: f64,
}

impl FromStr for ModelSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_uppercase();
        let (total, active) = text.split_once("-A").unwrap_or((&text, &text));
        let (Ok(total), Ok(active)) = (count(total), count(active)) else {
            return Err("give a count such as 8B, or with active parameters, 235B-A22B");
        };
        if !(1e7..=1e14).contains(&total) || active < 1e7 {
            return Err("give from 10M to 100000B parameters");
        }
        if !(total / MOST_SPARSITY..=total).contains(&active) {
            return Err("give active parameters, after -A, from a 256th of all up to all");
        }
        Ok(Self { total, active })
    }
}

impl fmt::Display for ModelSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}B", self.total / 1e9)?;
        if self.active < self.total { write!(f, "-A{}B", self.active / 1e9) } else { Ok(()) }
    }
}

impl ModelSize {
    /// The `config.json` of a model with these parameters. It is about 128 times as wide as it is deep.
    pub(super) fn config(self) -> Value {
        let layers = (self.active / (12.0 * HEAD_DIM * HEAD_DIM)).cbrt().round();
        let heads = (layers / KV_HEADS).round().max(1.0) * KV_HEADS;
        // A small model has narrower heads, so that attention leaves parameters for the rest.
        let head_dim = if layers < KV_HEADS { HEAD_DIM / 4.0 } else { HEAD_DIM };
        let hidden = heads * head_dim;
        let vocab = (TABLE_SHARE * self.active / hidden).min(MOST_VOCAB).round();
        let attention = 2.0 * hidden * (heads + KV_HEADS) * head_dim;
        let outside_mlps = 2.0 * vocab * hidden + layers * attention;
        // The columns of all the MLPs in a layer, for a model of so many parameters.
        let columns = |parameters: f64| (parameters - outside_mlps) / (3.0 * layers * hidden);
        let whole = |value: f64| value.round().max(1.0) as u64;
        let mut config = json!({
            "model_type": "llama",
            "num_hidden_layers": whole(layers),
            "hidden_size": whole(hidden),
            "num_attention_heads": whole(heads),
            "num_key_value_heads": whole(KV_HEADS),
            "head_dim": whole(head_dim),
            "intermediate_size": whole(columns(self.active)),
            "vocab_size": whole(vocab),
            "max_position_embeddings": CONTEXT,
            "tie_word_embeddings": false,
        });
        if self.active < self.total {
            let sparsity = columns(self.total) / columns(self.active);
            let active = (MAX_EXPERTS as f64 / sparsity).floor().clamp(1.0, ACTIVE_EXPERTS);
            config["model_type"] = "mixtral".into();
            config["num_local_experts"] = whole(active * sparsity).into();
            config["num_experts_per_tok"] = whole(active).into();
            config["intermediate_size"] = whole(columns(self.active) / active).into();
        }
        config
    }
}
