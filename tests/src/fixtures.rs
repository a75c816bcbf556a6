//! What Hugging Face transformers makes of some prompts to the real model.

use serde::Deserialize;
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::{Chat, Message};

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
        let message =
            |turn: &Turn| Message { role: turn.role.clone(), content: turn.content.clone() };
        let chat = Chat { messages: self.messages.iter().map(message).collect() };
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
        let (theirs, name, tokens) = (self.error(&self.bf16), &self.name, self.prompt_ids.len());
        println!(
            "{name}, {tokens} tokens: (mean, max) error {ours:.4?}; transformers' bf16 {theirs:.4?}"
        );
        assert!(ours.0 <= theirs.0 && ours.1 <= theirs.1, "{name}");
    }
}
