//! A model that says what a test tells it to, for clients whose prompts no small model can follow.
//!
//! A real node with random weights computes each prompt, so the cached tokens are real. The text has
//! to satisfy the request's grammar.

use std::sync::{Arc, Mutex};

use futures_util::stream::{self, StreamExt};
use futures_util::{FutureExt, TryFutureExt};
use tandem_domain::{Blocks, TokenId};
use tandem_node::Settings;
use tandem_proto::internal::{DecodeRequest, Tokens};
use tandem_proto::v1::FinishReason;
use tandem_text::{Grammars, TextAssets, Tokenizer};
use tonic::Status;

use crate::client::{Client, greedy, ids};
use crate::cluster::{Cluster, SETTINGS};
use crate::scripted::{END, Scripted, assets, step};
use crate::tiny::Tiny;

/// One request that the model has answered.
#[derive(Clone, Debug)]
pub struct Turn {
    /// As text.
    pub prompt: String,
    /// The prompt's tokens.
    pub tokens: u32,
    /// Those that the node had cached.
    pub cached: u32,
}

/// A router with such a model, named "scripted".
pub struct StandIn {
    /// Its router.
    pub cluster: Cluster,
    model: Arc<Model>,
    _nodes: (Scripted, Cluster),
}

struct Model {
    tokenizer: Tokenizer,
    grammars: Grammars,
    real: Client,
    script: fn(&str) -> String,
    turns: Mutex<Vec<Turn>>,
}

async fn real_node(text: &TextAssets, vocab: usize) -> Cluster {
    let folder = Tiny { layers: 1, embeddings: vocab, context: 1 << 15, ..Tiny::default() }.write();
    std::fs::write(folder.path().join("tokenizer.json"), &text.tokenizer).unwrap();
    Cluster::plain(folder.path(), Settings { blocks: Blocks(4096), ..SETTINGS }).await
}

impl StandIn {
    /// Joins `cluster`, and answers each prompt with what `script` makes of its text.
    pub async fn join(cluster: Cluster, template: String, script: fn(&str) -> String) -> Self {
        let text = assets(Some(template)).await;
        let tokenizer = Tokenizer::new(&text).unwrap();
        let real = real_node(&text, tokenizer.vocab()).await;
        let grammars = Grammars::new(&tokenizer, tokenizer.vocab(), &[TokenId(END)]).unwrap();
        let turns = Mutex::default();
        let model =
            Arc::new(Model { tokenizer, grammars, real: real.client.clone(), script, turns });
        let shared = Arc::clone(&model);
        let answer = move |request| {
            let steps = Arc::clone(&shared).answer(request).boxed();
            steps.map_ok(|steps| stream::iter(steps).map(Ok)).try_flatten_stream().boxed()
        };
        let (cluster, node) = Scripted::join(cluster, text, answer).await;
        Self { cluster, model, _nodes: (node, real) }
    }

    /// The requests so far.
    pub fn turns(&self) -> Vec<Turn> {
        self.model.turns.lock().unwrap().clone()
    }
}

impl Model {
    /// In steps of three tokens.
    async fn answer(self: Arc<Self>, request: DecodeRequest) -> Result<Vec<Tokens>, Status> {
        let computed = self.real.generate(greedy(ids(request.prompt.clone()), 1)).await;
        let figures = computed.finished.unwrap().figures;
        let prompt = Vec::from_iter(request.prompt.iter().copied().map(TokenId));
        let prompt = self.tokenizer.decode(&prompt);
        let text = (self.script)(&prompt);
        let tokens = request.prompt.len() as u32;
        self.turns.lock().unwrap().push(Turn {
            prompt,
            tokens,
            cached: figures.unwrap().cached_tokens,
        });

        let mut answer = self.tokenizer.encode(&text, false, 9999).unwrap();
        if let Some(grammar) = &request.grammar {
            let mut place = self.grammars.start(grammar).unwrap();
            let fits = answer.iter().all(|token| place.push(*token).is_ok());
            if !fits || place.allowed().unwrap()[0] >> END & 1 == 0 {
                return Err(Status::invalid_argument(format!("the grammar refuses {text:?}")));
            }
        }
        answer.push(TokenId(END));
        let is_cut = answer.len() > request.max_tokens as usize;
        answer.truncate(request.max_tokens as usize);
        let rest = Vec::from_iter(answer[request.output_token_ids.len()..].iter().map(|id| id.0));
        let unfinished = |ids| Tokens { figures, ..step(ids, FinishReason::Unspecified) };
        let mut steps = Vec::from_iter(rest.chunks(3).map(unfinished));
        steps.last_mut().unwrap().set_finish(if is_cut {
            FinishReason::Length
        } else {
            FinishReason::End
        });
        Ok(steps)
    }
}
