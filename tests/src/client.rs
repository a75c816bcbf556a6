//! A `tandem.v1` client, with helpers for asking and for waiting.

use std::time::{Duration, Instant};

use tandem_proto::v1::cluster_client::ClusterClient;
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::inference_client::InferenceClient;
use tandem_proto::v1::{Chat, GenerateEvent, GenerateRequest, GenerateResponse, Message};
use tandem_proto::v1::{NodeStatus, Sampling, StatusRequest, Token, TokenIds};
use tonic::transport::{Channel, Endpoint};
use tonic::{Status, Streaming};

/// Waits this long count as a hang. It is no speed target.
pub const HANG: Duration = Duration::from_secs(120);

/// A connection to a router.
#[derive(Clone)]
pub struct Client(pub Channel);

impl Client {
    /// Connects to `HOST:PORT`.
    pub async fn connect(address: &str) -> Self {
        Self(Endpoint::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap())
    }

    /// Asks for a whole answer.
    pub async fn try_generate(&self, request: GenerateRequest) -> Result<GenerateResponse, Status> {
        let mut client = InferenceClient::new(self.0.clone());
        let call = tokio::time::timeout(HANG, client.generate(request));
        Ok(call.await.expect("the request hangs")?.into_inner())
    }

    /// Asks for a whole answer, which has to come.
    pub async fn generate(&self, request: GenerateRequest) -> GenerateResponse {
        self.try_generate(request).await.unwrap()
    }

    /// Sends all requests at once.
    pub async fn generate_all(&self, requests: &[GenerateRequest]) -> Vec<GenerateResponse> {
        let start = |request: &GenerateRequest| {
            let client = self.clone();
            let request = request.clone();
            tokio::spawn(async move { client.generate(request).await })
        };
        let mut responses = Vec::new();
        for call in requests.iter().map(start).collect::<Vec<_>>() {
            responses.push(call.await.unwrap());
        }
        responses
    }

    /// Opens a stream.
    pub async fn stream(&self, request: GenerateRequest) -> Streaming<GenerateEvent> {
        InferenceClient::new(self.0.clone()).generate_stream(request).await.unwrap().into_inner()
    }

    /// The nodes, decode nodes first.
    pub async fn nodes(&self) -> Vec<NodeStatus> {
        ClusterClient::new(self.0.clone())
            .status(StatusRequest {})
            .await
            .unwrap()
            .into_inner()
            .nodes
    }

    /// Returns the nodes once `holds` is true of them.
    pub async fn wait_until(
        &self,
        what: &str,
        holds: impl Fn(&[NodeStatus]) -> bool,
    ) -> Vec<NodeStatus> {
        let start = Instant::now();
        loop {
            let nodes = self.nodes().await;
            if holds(&nodes) {
                return nodes;
            }
            assert!(start.elapsed() < HANG, "still waiting until {what}: {nodes:#?}");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Returns the nodes once they have taken `requests` in all and hold nothing for any.
    pub async fn wait_until_idle(&self, requests: u64) -> Vec<NodeStatus> {
        let is_idle = |node: &NodeStatus| {
            let used = node.target_kv.unwrap().used + node.draft_kv.unwrap().used;
            (node.running, node.waiting, used) == (0, 0, 0)
        };
        self.wait_until("every node is idle", |nodes| {
            let taken: u64 = nodes.iter().map(|node| node.totals.unwrap().requests).sum();
            taken >= requests && nodes.iter().all(is_idle)
        })
        .await
    }
}

/// A greedy request for exactly `max_tokens` tokens.
pub fn greedy(prompt: Prompt, max_tokens: u32) -> GenerateRequest {
    GenerateRequest {
        prompt: Some(prompt),
        max_tokens: Some(max_tokens),
        sampling: Some(Sampling { temperature: Some(0.0), ..Default::default() }),
        ignore_eos: true,
        ..Default::default()
    }
}

/// As [`greedy`], but sampled with `seed`.
pub fn sampled(prompt: Prompt, max_tokens: u32, seed: u64) -> GenerateRequest {
    GenerateRequest { sampling: None, seed: Some(seed), ..greedy(prompt, max_tokens) }
}

/// A prompt of token ids.
pub fn ids(ids: impl IntoIterator<Item = u32>) -> Prompt {
    Prompt::TokenIds(TokenIds { ids: ids.into_iter().collect() })
}

/// `len` seeded token ids of a tiny model.
pub fn random_ids(len: usize, seed: u64) -> Prompt {
    let mut rng = fastrand::Rng::with_seed(seed);
    ids((0..len).map(|_| rng.u32(2..crate::tiny::VOCAB as u32)))
}

/// A prompt of one message from the user.
pub fn chat(content: &str) -> Prompt {
    Prompt::Chat(Chat { messages: vec![message("user", content)], ..Default::default() })
}

/// A message with nothing but text.
pub fn message(role: &str, content: &str) -> Message {
    Message { role: role.into(), content: content.into(), ..Default::default() }
}

/// The ids and the exact log-probabilities of tokens and their rivals.
pub fn bits(tokens: &[Token]) -> Vec<(u32, u32)> {
    let all = tokens.iter().flat_map(|token| [token].into_iter().chain(&token.top));
    all.map(|token| (token.id, token.logprob.to_bits())).collect()
}
