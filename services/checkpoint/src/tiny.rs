//! Small random checkpoints, written as transformers would write them, for checks that need no
//! download.

use std::collections::{BTreeMap, HashMap};
use std::io;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tandem_domain::Digest;
use tempfile::TempDir;

use crate::config::with_defaults;

/// Tokens in the tokenizer: `<s>`, `</s>`, a newline, the two bytes of `é`, and printable ASCII.
pub const VOCAB: usize = 100;

/// What mixes the tokens of a tiny model. Only one with plain attention may have a window or experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TinyMixer {
    /// Grouped-query attention.
    Attention,
    /// A Qwen3.5, in which every other layer has the gated delta rule, from the first on.
    Hybrid,
    /// A DeepSeek-V3 with no experts.
    Latent,
}

/// A tensor's module, its shape, and how much it scales a vector by.
type Part = (&'static str, Vec<usize>, f32);

const CONV_SIZE: usize = 4;

/// The recipe of a checkpoint. A tensor's values follow from the seed and its name, so a model
/// with fewer layers or other padding is a fair draft for one with more.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "named as in the model's config")]
pub struct Tiny {
    pub seed: u64,
    pub layers: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub embeddings: usize,
    pub context: usize,
    pub is_tied: bool,
    pub dtype: DType,
    pub shards: usize,
    /// A Qwen3 with biases, YaRN and this window in all layers but the first, in place of a Llama.
    pub window: Option<usize>,
    /// A Mixtral with so many experts, of which a token uses two. Its window is in all layers.
    pub experts: Option<usize>,
    pub mixer: TinyMixer,
}

impl Default for Tiny {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Tiny {
    /// The usual recipe.
    pub const DEFAULT: Self = Self {
        seed: 1,
        layers: 3,
        hidden_size: 48,
        intermediate_size: 100,
        heads: 4,
        kv_heads: 2,
        head_dim: 16,
        embeddings: VOCAB + 4,
        context: 512,
        is_tied: false,
        dtype: DType::BF16,
        shards: 1,
        window: None,
        experts: None,
        mixer: TinyMixer::Attention,
    };

    /// A draft that is often right about this model.
    pub fn draft(self) -> Self {
        let mixer = if self.mixer == TinyMixer::Hybrid { TinyMixer::Attention } else { self.mixer };
        Self { layers: self.layers - 1, embeddings: VOCAB + 28, mixer, ..self }
    }

    /// All tensors by name.
    pub fn tensors(&self) -> BTreeMap<String, Tensor> {
        let Self { hidden_size, embeddings, .. } = *self;
        // Each tensor's shape, and how much it scales a vector by.
        let mut specs = vec![
            ("model.embed_tokens".to_owned(), vec![embeddings, hidden_size], 3.0),
            ("model.norm".to_owned(), vec![hidden_size], 1.0),
        ];
        specs.extend(
            (!self.is_tied).then(|| ("lm_head".to_owned(), vec![embeddings, hidden_size], 3.0)),
        );
        for layer in 0..self.layers {
            let norms = ["input_layernorm", "post_attention_layernorm"]
                .map(|name| (name, vec![hidden_size], 1.0));
            let parts = norms.into_iter().chain(self.mixer_parts(layer));
            let parts = parts.map(|(name, shape, gain)| (name.to_owned(), shape, gain));
            specs.extend(
                parts.chain(self.ffn()).map(|(name, shape, gain)| {
                    (format!("model.layers.{layer}.{name}"), shape, gain)
                }),
            );
        }
        let mut tensors = BTreeMap::new();
        for (name, shape, gain) in specs {
            if let (Some((layer, matrix)), true) = (name.split_once("self_attn."), self.is_qwen3())
            {
                let bias = format!("{name}.bias");
                tensors.insert(bias.clone(), self.random(&bias, vec![shape[0]], 0.0));
                if let "q_proj" | "k_proj" = matrix {
                    let norm = format!("{layer}self_attn.{}_norm.weight", &matrix[..1]);
                    tensors.insert(norm.clone(), self.random(&norm, vec![self.head_dim], 1.3));
                }
            }
            let adds_one = self.mixer == TinyMixer::Hybrid
                && name.ends_with("norm")
                && !name.contains("linear_attn");
            let tensor = self.random(&name, shape, if adds_one { gain - 1.0 } else { gain });
            let leaf =
                if name.ends_with("A_log") || name.ends_with("dt_bias") { "" } else { ".weight" };
            tensors.insert(format!("{name}{leaf}"), tensor);
        }
        tensors
    }

    fn is_recurrent(&self, layer: usize) -> bool {
        self.mixer == TinyMixer::Hybrid && layer.is_multiple_of(2)
    }

    /// The delta rule has a key head for each KV head, and a value head for each query head. A latent has
    /// the size of two heads, and half a head is rotated.
    fn mixer_parts(&self, layer: usize) -> Vec<Part> {
        let Self { hidden_size, heads, head_dim, .. } = *self;
        let queries = heads * head_dim;
        let keys = self.kv_heads * head_dim;
        if self.is_recurrent(layer) {
            let channels = 2 * keys + queries;
            return vec![
                ("linear_attn.in_proj_qkv", vec![channels, hidden_size], 1.0),
                ("linear_attn.in_proj_z", vec![queries, hidden_size], 1.0),
                ("linear_attn.in_proj_b", vec![heads, hidden_size], 1.0),
                ("linear_attn.in_proj_a", vec![heads, hidden_size], 1.0),
                ("linear_attn.conv1d", vec![channels, 1, CONV_SIZE], 1.0),
                ("linear_attn.A_log", vec![heads], -3.0),
                ("linear_attn.dt_bias", vec![heads], 0.0),
                ("linear_attn.norm", vec![head_dim], 1.0),
                ("linear_attn.out_proj", vec![hidden_size, queries], 0.3),
            ];
        }
        let mut parts = vec![("self_attn.o_proj", vec![hidden_size, queries], 0.4)];
        if self.mixer == TinyMixer::Latent {
            let latent = 2 * head_dim;
            parts.extend([
                ("self_attn.q_proj", vec![heads * (head_dim + head_dim / 2), hidden_size], 1.5),
                ("self_attn.kv_a_proj_with_mqa", vec![latent + head_dim / 2, hidden_size], 1.5),
                ("self_attn.kv_a_layernorm", vec![latent], 1.0),
                ("self_attn.kv_b_proj", vec![2 * queries, latent], 1.0),
            ]);
            return parts;
        }
        let is_gated = self.mixer == TinyMixer::Hybrid;
        parts.extend([
            ("self_attn.q_proj", vec![queries << u8::from(is_gated), hidden_size], 1.5),
            ("self_attn.k_proj", vec![keys, hidden_size], 1.5),
            ("self_attn.v_proj", vec![keys, hidden_size], 1.0),
        ]);
        if is_gated {
            parts.extend(
                ["self_attn.q_norm", "self_attn.k_norm"].map(|name| (name, vec![head_dim], 1.3)),
            );
        }
        parts
    }

    fn is_qwen3(&self) -> bool {
        self.window.is_some() && self.experts.is_none()
    }

    /// The name, shape and gain of each matrix in a layer's feed-forward network.
    fn ffn(&self) -> Vec<(String, Vec<usize>, f32)> {
        let Self { hidden_size, intermediate_size, .. } = *self;
        let mlp = |module: &str, [gate, up, down]: [&str; 3]| {
            [
                (format!("{module}.{gate}"), vec![intermediate_size, hidden_size], 1.0),
                (format!("{module}.{up}"), vec![intermediate_size, hidden_size], 1.0),
                (format!("{module}.{down}"), vec![hidden_size, intermediate_size], 0.3),
            ]
        };
        let Some(experts) = self.experts else {
            return mlp("mlp", ["gate_proj", "up_proj", "down_proj"]).into();
        };
        let expert = |index| mlp(&format!("block_sparse_moe.experts.{index}"), ["w1", "w3", "w2"]);
        let router = ("block_sparse_moe.gate".to_owned(), vec![experts, hidden_size], 2.0);
        (0..experts).flat_map(expert).chain([router]).collect()
    }

    fn random(&self, name: &str, shape: Vec<usize>, gain: f32) -> Tensor {
        let digest = Digest::of(name, [self.seed.to_le_bytes()]);
        let mut rng = fastrand::Rng::with_seed(u64::from_le_bytes(
            *digest.0.first_chunk().expect("a digest is long"),
        ));
        let (mean, spread) = match shape[..] {
            [_, .., inputs] => (0.0, gain * (12.0 / inputs as f32).sqrt()),
            _ => (gain, 0.5),
        };
        let values = (0..shape.iter().product()).map(|_: usize| mean + (rng.f32() - 0.5) * spread);
        Tensor::from_vec(values.collect(), shape, &Device::Cpu)
            .and_then(|tensor| tensor.to_dtype(self.dtype))
            .expect("the values fill the shape")
    }

    /// As [`save`](Self::save), for tests: a failure is a panic.
    pub fn write(&self) -> TempDir {
        self.save().expect("the temporary folder is writable")
    }

    /// Writes the checkpoint to a folder that lasts as long as the result.
    pub fn save(&self) -> io::Result<TempDir> {
        let folder = TempDir::new()?;
        let save =
            |name: &str, json: Value| std::fs::write(folder.path().join(name), format!("{json:#}"));
        save("config.json", self.config())?;
        save("tokenizer.json", tokenizer())?;
        let template = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:";
        save(
            "tokenizer_config.json",
            json!({"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}),
        )?;

        let file = |shard: usize| match self.shards {
            1 => "model.safetensors".to_owned(),
            shards => format!("model-{:05}-of-{shards:05}.safetensors", shard % shards + 1),
        };
        let mut files = BTreeMap::<_, HashMap<_, _>>::new();
        let mut index = json!({});
        for (number, (name, tensor)) in self.tensors().into_iter().enumerate() {
            index[&name] = file(number).into();
            files.entry(file(number)).or_default().insert(name, tensor);
        }
        for (name, tensors) in files {
            candle_core::safetensors::save(&tensors, folder.path().join(name))
                .map_err(io::Error::other)?;
        }
        if self.shards > 1 {
            save("model.safetensors.index.json", json!({"weight_map": index}))?;
        }
        Ok(folder)
    }

    fn config(&self) -> Value {
        let mut config = json!({
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "vocab_size": self.embeddings,
            "max_position_embeddings": self.context,
            "tie_word_embeddings": self.is_tied,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5000.0,
            "eos_token_id": 1,
        });
        if let Some(experts) = self.experts {
            config["architectures"] = json!(["MixtralForCausalLM"]);
            config["model_type"] = json!("mixtral");
            config["num_local_experts"] = json!(experts);
            config["num_experts_per_tok"] = json!(2);
            config["sliding_window"] = json!(self.window);
        } else if let Some(window) = self.window {
            let yarn = json!({"type": "yarn", "original_max_position_embeddings": 64});
            for (name, value) in [
                ("architectures", json!(["Qwen3ForCausalLM"])),
                ("model_type", json!("qwen3")),
                ("attention_bias", json!(true)),
                ("use_sliding_window", json!(true)),
                ("sliding_window", json!(window)),
                ("max_window_layers", json!(1)),
                ("rope_scaling", yarn),
            ] {
                config[name] = value;
            }
        }
        with_defaults(&self.mixer_config(), config)
    }

    /// The settings that make it another family than its plain attention would.
    fn mixer_config(&self) -> Value {
        let Self { layers, heads, kv_heads, head_dim, .. } = *self;
        let kind =
            |layer| if self.is_recurrent(layer) { "linear_attention" } else { "full_attention" };
        match self.mixer {
            TinyMixer::Attention => Value::Null,
            TinyMixer::Hybrid => json!({
                "architectures": ["Qwen3_5ForCausalLM"], "model_type": "qwen3_5_text",
                "layer_types": Vec::from_iter((0..layers).map(kind)), "linear_conv_kernel_dim": CONV_SIZE,
                "linear_num_key_heads": kv_heads, "linear_num_value_heads": heads,
                "linear_key_head_dim": head_dim, "linear_value_head_dim": head_dim,
            }),
            TinyMixer::Latent => json!({
                "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3",
                "num_key_value_heads": heads, "head_dim": null, "first_k_dense_replace": layers,
                "q_lora_rank": null, "kv_lora_rank": 2 * head_dim, "qk_rope_head_dim": head_dim / 2,
                "qk_nope_head_dim": head_dim, "v_head_dim": head_dim, "num_nextn_predict_layers": 0,
            }),
        }
    }
}

fn tokenizer() -> Value {
    let named = ["<s>", "</s>", "\n", "<0xC3>", "<0xA9>"].map(String::from);
    let tokens = named.into_iter().chain((' '..='~').map(String::from));
    let vocab: serde_json::Map<_, _> =
        tokens.zip(0..).map(|(token, id)| (token, json!(id))).collect();
    let special = |id: u32, content: &str| {
        json!({"id": id, "content": content, "special": true, "single_word": false,
            "lstrip": false, "rstrip": false, "normalized": false})
    };
    json!({
        "added_tokens": [special(0, "<s>"), special(1, "</s>")],
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
    })
}
