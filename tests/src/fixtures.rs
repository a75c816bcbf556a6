//! What Hugging Face transformers makes of some prompts to the real model, and where the other
//! fixtures are.

use serde::Deserialize;
use tandem_domain::{Request, TokenId};
use tandem_proto::v1::Chat;
use tandem_proto::v1::generate_request::Prompt;

/// Reads the fixtures.
pub fn cases() -> Vec<Case> {
    let json = include_str!("../fixtures/smollm2-135m.json");
    serde_json::from_str::<Fixtures>(json).unwrap().cases
}

#[derive(Deserialize)]
struct Fixtures {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Turn {
    role: String,
    content: String,
}

/// A prompt, and the likeliest tokens at each position of its continuation.
#[derive(Deserialize)]
#[allow(missing_docs, reason = "named as in the file")]
pub struct Case {
    pub name: String,
    text: Option<String>,
    #[serde(default)]
    messages: Vec<Turn>,
    pub prompt_ids: Vec<u32>,
    pub continuation: Vec<u32>,
    top_ids: Vec<Vec<u32>>,
    fp32: Vec<Vec<f32>>,
    bf16: Vec<Vec<f32>>,
}

impl Case {
    /// The prompt as a client sends it.
    pub fn prompt(&self) -> Prompt {
        let message = |turn: &Turn| crate::client::message(&turn.role, &turn.content);
        let chat =
            Chat { messages: self.messages.iter().map(message).collect(), ..Default::default() };
        self.text.clone().map_or(Prompt::Chat(chat), Prompt::Text)
    }

    /// The mean and the largest distance from fp32.
    fn error(&self, logprobs: &[Vec<f32>]) -> (f32, f32) {
        let pairs = logprobs.iter().flatten().zip(self.fp32.iter().flatten());
        let errors: Vec<f32> = pairs.map(|(a, b)| (a - b).abs()).collect();
        (errors.iter().sum::<f32>() / errors.len() as f32, errors.into_iter().fold(0.0, f32::max))
    }

    /// How many positions were recorded.
    pub fn positions(&self) -> usize {
        self.top_ids.len()
    }

    /// Checks our likeliest tokens and their log-probabilities at each position.
    pub fn assert_as_close_as_bf16(&self, likeliest: &[Vec<(u32, f32)>]) {
        assert_eq!(likeliest.len(), self.positions());
        let row = |(wanted, ours): (&Vec<u32>, &Vec<(u32, f32)>)| {
            let find = |id: &u32| ours.iter().find(|token| token.0 == *id);
            wanted.iter().map(|id| find(id).expect("a likely token is missing").1).collect()
        };
        let ours = self.error(&Vec::from_iter(self.top_ids.iter().zip(likeliest).map(row)));
        let theirs = self.error(&self.bf16);
        let name = &self.name;
        let tokens = self.prompt_ids.len();
        println!(
            "{name}, {tokens} tokens: (mean, max) error {ours:.4?}; transformers' bf16 {theirs:.4?}"
        );
        assert!(ours.0 <= theirs.0 && ours.1 <= theirs.1, "{name}");
    }
}

/// A file or folder under `tests/fixtures`.
pub fn path(name: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures").join(name)
}

/// The source of one of the templates that are written in the manner of a family.
pub fn template(name: &str) -> String {
    std::fs::read_to_string(path(&format!("templates/{name}.jinja"))).unwrap()
}

/// The families of which transformers has saved a small checkpoint.
pub const FAMILIES: [&str; 18] = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "granite",
    "smollm3",
    "granitemoe",
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_moe-fused",
    "glm4_moe",
    "gpt_oss",
    "deepseek_v3",
    "kimi_k2",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_next",
];

/// The quantized formats in which their own tools have saved one.
pub const PUBLISHED: [&str; 24] = [
    "awq",
    "experts-awq",
    "experts-fp8-block",
    "experts-gptq",
    "experts-gptq-ordered",
    "experts-int4-group",
    "experts-mxfp4",
    "experts-nvfp4",
    "fp8-block",
    "fp8-channel",
    "fp8-inverse",
    "fp8-tensor",
    "gptq",
    "gptq-int8",
    "gptq-ordered",
    "hybrid-fp8",
    "hybrid-gptq",
    "int4-asymmetric",
    "int4-group",
    "int4-ordered",
    "int8-channel",
    "int8-packed",
    "nvfp4",
    "nvfp4-modelopt",
];

/// Gives a folder a tiny model's tokenizer with at least so many tokens, since an embedding without one has no logit.
pub fn write_tokenizer(folder: &std::path::Path, tokens: usize) {
    let tiny = crate::tiny::Tiny::default().write();
    let file = std::fs::read(tiny.path().join("tokenizer.json")).unwrap();
    let mut json: serde_json::Value = serde_json::from_slice(&file).unwrap();
    for id in crate::tiny::VOCAB..tokens {
        json["model"]["vocab"][format!("token{id}")] = id.into();
    }
    std::fs::write(folder.join("tokenizer.json"), json.to_string()).unwrap();
}

/// Such a checkpoint, with a random prompt and what transformers makes of it.
pub struct Family {
    /// A copy, with a tokenizer.
    pub folder: tempfile::TempDir,
    /// It scores the prompt, and lists every token at every position.
    pub request: Request,
    logprobs: Vec<Vec<f32>>,
}

impl Family {
    /// The distance, in nats, that KV in bfloat16 accounts for.
    pub const TOLERANCE: f32 = 0.05;

    /// The tolerance with a GEMM's inputs in eight bits.
    pub const QUANTIZED_TOLERANCE: f32 = 0.2;

    /// Reads one of [`FAMILIES`], or with `-large` after its name one of other sizes, with a tiny model's tokens.
    pub fn read(name: &str) -> Self {
        Self::in_folder(&format!("families/{name}"))
    }

    /// Reads any folder of fixtures that is laid out as theirs are.
    pub fn in_folder(name: &str) -> Self {
        let family = Self::expecting(&format!("{name}/expected.safetensors"));
        for file in std::fs::read_dir(path(name)).unwrap().map(Result::unwrap) {
            std::fs::copy(file.path(), family.folder.path().join(file.file_name())).unwrap();
        }
        family
    }

    /// Reads only the prompt and what is expected of it.
    pub fn expecting(file: &str) -> Self {
        let folder = crate::tiny::Tiny::default().write();
        let expected =
            candle_core::safetensors::load(path(file), &candle_core::Device::Cpu).unwrap();
        let prompt =
            expected["ids"].to_vec1::<i64>().unwrap().into_iter().map(|id| TokenId(id as u32));
        let request =
            Request { scores_prompt: true, top_logprobs: 20, ..Request::new(prompt.collect(), 1) };
        let logprobs = expected["logprobs"].to_vec2().unwrap();
        write_tokenizer(folder.path(), logprobs[0].len());
        Self { folder, request, logprobs }
    }

    /// The largest distance of the answer to `request` from transformers.
    pub fn error(&self, answer: &[(u32, u32)]) -> f32 {
        assert_eq!(answer.len(), self.logprobs.len() * 21);
        let positions = answer.chunks(21).zip(&self.logprobs);
        let errors = positions.flat_map(|(ours, theirs)| {
            ours.iter().map(|(id, bits)| (f32::from_bits(*bits) - theirs[*id as usize]).abs())
        });
        errors.max_by(f32::total_cmp).unwrap()
    }
}
