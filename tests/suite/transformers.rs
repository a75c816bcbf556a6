//! A real model against fixtures from Hugging Face transformers.

use std::path::Path;

use serde::Deserialize;
use tandem_domain::{Blocks, Role};
use tandem_engine::Draft;
use tandem_node::Settings;
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::{Chat, GenerateRequest, Message};
use tandem_tests::REAL_MODEL;
use tandem_tests::client::{Client, greedy, ids};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, stack};

#[derive(Deserialize)]
struct Fixtures {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Turn {
    role: String,
    content: String,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    text: Option<String>,
    #[serde(default)]
    messages: Vec<Turn>,
    prompt_ids: Vec<u32>,
    continuation: Vec<u32>,
    top_ids: Vec<Vec<u32>>,
    fp32: Vec<Vec<f32>>,
    bf16: Vec<Vec<f32>>,
}

impl Case {
    fn prompt(&self) -> Prompt {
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

    /// Tandem's log-probabilities for the fixture's tokens, along the fixture's continuation.
    async fn measure(&self, client: &Client) -> Vec<Vec<f32>> {
        let mut rows = Vec::new();
        for (position, wanted) in self.top_ids.iter().enumerate() {
            let prompt = ids([&self.prompt_ids, &self.continuation[..position]].concat());
            let response =
                client.generate(GenerateRequest { top_logprobs: 20, ..greedy(prompt, 1) }).await;
            let find = |id: &u32| response.tokens[0].top.iter().find(|token| token.id == *id);
            rows.push(
                wanted
                    .iter()
                    .map(|id| find(id).expect("a likely token is missing").logprob)
                    .collect(),
            );
        }
        rows
    }
}

#[tokio::test]
async fn smollm2_is_as_close_to_fp32_as_transformers_own_bf16() {
    let Fixtures { cases } =
        serde_json::from_str(include_str!("../fixtures/smollm2-135m.json")).unwrap();
    assert!(cases.iter().any(|case| case.prompt_ids.len() > 2000));
    let stack = stack(cpu(), Path::new(REAL_MODEL), Draft::None).await;
    let settings =
        Settings { blocks: Blocks(200), max_step_tokens: 512, poison_kv: false, ..SETTINGS };
    let cluster = Cluster::of(&stack, settings, &[Role::Prefill, Role::Decode]).await;
    for case in cases {
        let request = GenerateRequest { return_prompt_token_ids: true, ..greedy(case.prompt(), 1) };
        let started = cluster.client.generate(request).await.started.unwrap();
        assert_eq!(started.prompt_token_ids, case.prompt_ids, "{}", case.name);

        let (ours, theirs) =
            (case.error(&case.measure(&cluster.client).await), case.error(&case.bf16));
        let (name, tokens) = (&case.name, case.prompt_ids.len());
        println!(
            "{name}, {tokens} tokens: (mean, max) error {ours:.4?}; transformers' bf16 {theirs:.4?}"
        );
        assert!(ours.0 <= theirs.0 && ours.1 <= theirs.1, "{name}");
    }
}
