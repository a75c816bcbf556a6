//! `config.json`, reduced to what the forward pass needs. A setting that would change the
//! arithmetic and that the forward pass lacks is refused, never ignored.

use serde_json::Value;
use tandem_kernels::{Backend, Heads, KvShape, MAX_HEAD_DIM};

use crate::{Eagle, ModelError, Rope};

/// Above any real dimension, and low enough that no product of two can overflow.
const MAX_DIMENSION: u64 = 1 << 24;

/// The shape of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Transformer layers.
    pub layers: usize,
    /// Values in the residual stream.
    pub hidden_size: usize,
    /// Values inside the feed-forward network.
    pub intermediate_size: usize,
    /// Attention heads.
    pub heads: Heads,
    /// Rows of the embedding table, which may be padded past the tokenizer.
    pub embeddings: usize,
    /// The most positions.
    pub context: usize,
    /// Added to the mean square in each norm.
    pub norm_eps: f32,
    /// The rotary frequencies.
    pub rope: Rope,
    /// Whether the embedding table also serves as the output layer.
    pub is_tied: bool,
    /// What the model has beyond a plain Llama.
    pub switches: Switches,
}

/// The parts of the forward pass in which families differ.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Switches {
    /// Queries, keys and values have biases.
    pub qkv_bias: bool,
    /// So has attention's output.
    pub attention_out_bias: bool,
    /// So have the three matrices of the feed-forward network.
    pub mlp_bias: bool,
    /// Each query and key head is normalised.
    pub head_norms: bool,
    /// The layers that attend only to so many of the latest tokens.
    pub window: Option<(usize, Sliding)>,
    /// It is a draft that reads its target's hidden states.
    pub eagle: Option<Eagle>,
}

/// Which layers have a window.
#[derive(Clone, Debug, PartialEq)]
pub enum Sliding {
    /// This one and all later ones.
    From(usize),
    /// Those marked.
    Listed(Vec<bool>),
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
}

/// What is wrong with a config.
pub enum Flaw {
    Unsupported(String),
    Inconsistent(String),
    /// Unsupported in a draft that reads hidden states.
    Draft(String),
    /// A version of our own format.
    Later(u64),
}

impl Flaw {
    pub fn of(self, model: &str) -> ModelError {
        match self {
            Self::Unsupported(what) => ModelError::Unsupported { model: model.into(), what },
            Self::Inconsistent(what) => ModelError::Inconsistent { model: model.into(), what },
            Self::Draft(what) => ModelError::UnsupportedDraft { model: model.into(), what },
            Self::Later(version) => ModelError::Later { model: model.into(), version },
        }
    }

    pub fn setting(json: &Value, name: &str) -> Self {
        Self::Unsupported(format!("{name} = {}", json[name]))
    }
}

/// A field that is null or absent takes the default, if it has one.
fn field<T>(
    json: &Value,
    name: &str,
    default: Option<T>,
    read: impl Fn(&Value) -> Option<T>,
    wanted: &str,
) -> Result<T, Flaw> {
    match &json[name] {
        Value::Null => default.ok_or_else(|| format!("config.json lacks {name}")),
        value => read(value).ok_or_else(|| format!("{name} is {value}, not {wanted}")),
    }
    .map_err(Flaw::Inconsistent)
}

pub(crate) fn size(json: &Value, name: &str, default: Option<usize>) -> Result<usize, Flaw> {
    let read =
        |v: &Value| v.as_u64().filter(|n| (1..=MAX_DIMENSION).contains(n)).map(|n| n as usize);
    field(json, name, default, read, "a whole number from 1 to 2^24")
}

pub(crate) fn positive(json: &Value, name: &str, default: Option<f64>) -> Result<f64, Flaw> {
    field(json, name, default, |v: &Value| v.as_f64().filter(|x| *x > 0.0), "a positive number")
}

pub(crate) fn flag(json: &Value, name: &str) -> Result<bool, Flaw> {
    field(json, name, Some(false), Value::as_bool, "true or false")
}

impl Config {
    /// Bytes for a block of tokens: its KV, and any states that it reads.
    pub fn block_bytes(&self, backend: &impl Backend) -> u64 {
        let kv = backend.page_bytes(self.heads) * self.layers;
        let states = |eagle: &Eagle| {
            eagle.aux_layer_count() * KvShape::state_page_bytes(eagle.target_hidden_size)
        };
        (kv + self.switches.eagle.as_ref().map_or(0, states)) as u64
    }

    /// Reads the config of the model called `model`. Defaults are those of transformers.
    pub fn parse(model: &str, json: &Value) -> Result<Self, ModelError> {
        let read = || crate::eagle::config(json)?.map_or_else(|| Self::read(json), Ok);
        read().map_err(|flaw| flaw.of(model))
    }

    pub(crate) fn read(json: &Value) -> Result<Self, Flaw> {
        let family = family(json)?;
        let size = |name, default| size(json, name, default);
        let hidden_size = size("hidden_size", None)?;
        let query = size("num_attention_heads", None)?;
        let kv = size("num_key_value_heads", Some(query))?;
        let dim = size(
            "head_dim",
            Some(if family == Family::Qwen3 { 128 } else { hidden_size / query }),
        )?;
        if query % kv != 0 {
            let what = format!("{query} attention heads cannot share {kv} key and value heads");
            return Err(Flaw::Inconsistent(what));
        }
        if dim % 2 != 0 || !(2..=MAX_HEAD_DIM).contains(&dim) {
            let what = format!("heads have size {dim}, not an even size up to {MAX_HEAD_DIM}");
            return Err(Flaw::Inconsistent(what));
        }
        let usual_context = match family {
            Family::Llama => 2048,
            Family::Mistral => 131_072,
            Family::Qwen2 | Family::Qwen3 => 32_768,
        };
        let context = size("max_position_embeddings", Some(usual_context))?;
        let rope = Rope::read(json, context)?;
        let layers = size("num_hidden_layers", None)?;
        Ok(Self {
            layers,
            hidden_size,
            intermediate_size: size("intermediate_size", None)?,
            heads: Heads { query, kv, dim },
            embeddings: size("vocab_size", None)?,
            context: rope.stretched_context().unwrap_or(0).clamp(context, MAX_DIMENSION as usize),
            norm_eps: positive(json, "rms_norm_eps", Some(1e-6))? as f32,
            rope,
            is_tied: flag(json, "tie_word_embeddings")?,
            switches: switches(json, family, layers)?,
        })
    }

    /// How many of the latest tokens a layer attends to, if not all.
    pub fn window(&self, layer: usize) -> Option<usize> {
        let (keys, layers) = self.switches.window.as_ref()?;
        match layers {
            Sliding::From(first) => layer >= *first,
            Sliding::Listed(marks) => marks[layer],
        }
        .then_some(*keys)
    }

    /// The fields as bytes, for the revision. The other switches show in the weights.
    pub(crate) fn identity(&self) -> Vec<u8> {
        let Self { layers, hidden_size, intermediate_size, heads, embeddings, context, .. } = *self;
        let sizes = [
            layers,
            hidden_size,
            intermediate_size,
            heads.query,
            heads.kv,
            heads.dim,
            embeddings,
            context,
        ];
        let windows = (0..layers).map(|layer| self.window(layer).unwrap_or(0));
        let numbers = [f64::from(self.norm_eps)].into_iter().chain(self.rope.identity());
        let eagle = self.switches.eagle.iter().flat_map(Eagle::identity);
        let sizes = sizes.into_iter().chain(windows).chain(eagle).map(|size| size as u64);
        sizes.chain(numbers.map(f64::to_bits)).flat_map(u64::to_le_bytes).collect()
    }
}

fn family(json: &Value) -> Result<Family, Flaw> {
    let architecture = json["architectures"].get(0).unwrap_or(&json["model_type"]);
    let family = match architecture.as_str() {
        Some("LlamaForCausalLM" | "llama") => Family::Llama,
        Some("MistralForCausalLM" | "mistral" | "MinistralForCausalLM" | "ministral") => {
            Family::Mistral
        }
        Some("Qwen2ForCausalLM" | "qwen2") => Family::Qwen2,
        Some("Qwen3ForCausalLM" | "qwen3") => Family::Qwen3,
        _ => return Err(Flaw::Unsupported(format!("the architecture {architecture}"))),
    };
    let plain: [(&str, Value); 3] = [
        ("hidden_act", "silu".into()),
        ("rope_interleaved", false.into()),
        ("dual_chunk_attention_config", Value::Null),
    ];
    let odd = plain.iter().find(|(name, plain)| !json[name].is_null() && json[name] != *plain);
    odd.map_or(Ok(family), |(name, _)| Err(Flaw::setting(json, name)))
}

/// Each family heeds only the fields that transformers reads for it.
fn switches(json: &Value, family: Family, layers: usize) -> Result<Switches, Flaw> {
    let is_qwen = matches!(family, Family::Qwen2 | Family::Qwen3);
    let attention_bias =
        matches!(family, Family::Llama | Family::Qwen3) && flag(json, "attention_bias")?;
    // An absent window is the usual one, and only a null one is none.
    let slides = (family == Family::Mistral || (is_qwen && flag(json, "use_sliding_window")?))
        && json.get("sliding_window") != Some(&Value::Null);
    let window = match slides {
        true => Some((size(json, "sliding_window", Some(4096))?, sliding(json, is_qwen, layers)?)),
        false => None,
    };
    Ok(Switches {
        qkv_bias: attention_bias || family == Family::Qwen2,
        attention_out_bias: attention_bias,
        mlp_bias: family == Family::Llama && flag(json, "mlp_bias")?,
        head_norms: family == Family::Qwen3,
        window,
        eagle: None,
    })
}

fn sliding(json: &Value, is_qwen: bool, layers: usize) -> Result<Sliding, Flaw> {
    let count = |value: &Value| value.as_u64().map(|first| first as usize);
    let first = match is_qwen {
        true => field(json, "max_window_layers", Some(28), count, "a whole number")?,
        false => 0,
    };
    let slides = |kind: &Value| match kind.as_str()? {
        "sliding_attention" => Some(true),
        "full_attention" => Some(false),
        _ => None,
    };
    let list = |value: &Value| {
        let kinds = value.as_array().filter(|kinds| kinds.len() == layers)?;
        kinds.iter().map(slides).collect::<Option<_>>().map(Sliding::Listed)
    };
    let wanted = "full_attention or sliding_attention for each layer";
    field(json, "layer_types", Some(Sliding::From(first)), list, wanted)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(changes: Value) -> Result<Config, ModelError> {
        let mut config = json!({
            "model_type": "llama", "hidden_size": 64, "num_attention_heads": 4,
            "num_hidden_layers": 2, "intermediate_size": 96, "vocab_size": 100,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        Config::parse("m", &config)
    }

    #[test]
    fn rope_theta_is_found_in_either_place_and_null_means_unset() {
        let nested = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}});
        assert_eq!(parse(nested).unwrap().rope, Rope::plain(5e5));
        let flat = json!({"rope_theta": 7, "rope_scaling": null, "head_dim": null, "partial_rotary_factor": 1});
        let config = parse(flat).unwrap();
        assert_eq!(
            (config.rope, config.heads),
            (Rope::plain(7.0), Heads { query: 4, kv: 4, dim: 16 })
        );
    }

    #[test]
    fn windows_and_contexts_are_read_as_published_configs_mean_them() {
        let windows = |changes| parse(changes).map(|c| [c.window(0), c.window(1)]).unwrap();
        assert_eq!(windows(json!({"model_type": "mistral"})), [Some(4096); 2]);
        assert_eq!(windows(json!({"model_type": "mistral", "sliding_window": null})), [None; 2]);
        let mut qwen = json!({"model_type": "qwen2", "sliding_window": 9, "max_window_layers": 1});
        assert_eq!(windows(qwen.clone()), [None; 2]);
        qwen["use_sliding_window"] = true.into();
        assert_eq!(windows(qwen), [None, Some(9)]);

        let yarn =
            json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32_768});
        let config = parse(json!({"max_position_embeddings": 32_768, "rope_scaling": yarn}));
        assert_eq!(config.unwrap().context, 131_072);
    }

    #[test]
    fn what_the_forward_pass_lacks_or_makes_no_sense_is_refused_by_name() {
        for (changes, cause) in [
            (json!({"architectures": ["GPT2LMHeadModel"]}), "GPT2LMHeadModel"),
            (json!({"rope_scaling": {"type": "dynamic"}}), "dynamic"),
            (json!({"rope_parameters": {"rope_type": "longrope"}}), "longrope"),
            (json!({"attention_bias": "yes"}), "attention_bias"),
            (json!({"rope_scaling": {"factor": 2}}), "RoPE scaling"),
            (
                json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}),
                "lacks low_freq_factor",
            ),
            (json!({"model_type": "mistral", "layer_types": ["full_attention"]}), "layer_types"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
            (json!({"num_attention_heads": 0}), "num_attention_heads"),
            (json!({"num_key_value_heads": 3}), "cannot share"),
            (json!({"hidden_size": null}), "lacks hidden_size"),
        ] {
            let message = parse(changes).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
