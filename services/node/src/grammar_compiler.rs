//! Compiles a request's grammar and builds its logits processor, before the worker thread sees it.

use std::sync::{Arc, OnceLock};

use tandem_checkpoint::Checkpoint;
use tandem_domain::{Constraint, Request, TokenId};
use tandem_engine::LogitsProcessor;
use tandem_text::{Grammars, TextAssets, Tokenizer};

use crate::heartbeat::Heartbeat;

/// A step's masks may take seconds together, which is no stall.
struct HeartbeatConstraint(Box<dyn Constraint>, Arc<Heartbeat>);

impl Constraint for HeartbeatConstraint {
    fn allowed(&mut self) -> Result<Vec<u32>, String> {
        self.1.beat();
        self.0.allowed()
    }

    fn push(&mut self, token: TokenId) -> Result<(), String> {
        self.1.beat();
        self.0.push(token)
    }

    fn pop(&mut self, count: usize) {
        self.0.pop(count);
    }
}

/// Makes each request's [`LogitsProcessor`].
pub struct GrammarCompiler {
    text: TextAssets,
    vocab: usize,
    end_tokens: Vec<TokenId>,
    /// Made for the first request that has a grammar.
    grammars: OnceLock<Result<Grammars, String>>,
    /// Beats as they are followed.
    pub(crate) heartbeat: Arc<Heartbeat>,
}

impl GrammarCompiler {
    /// For requests to this model.
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let text = checkpoint.text.clone();
        let end_tokens = checkpoint.end_tokens.clone();
        Self {
            text,
            vocab: checkpoint.vocab,
            end_tokens,
            grammars: OnceLock::new(),
            heartbeat: Arc::default(),
        }
    }

    /// The request's logits processor if it needs one, or what is wrong with its grammar. With a grammar or a
    /// long prompt it takes a while, so it belongs on a thread that may block.
    pub fn processor(&self, request: &Request) -> Result<Option<Box<LogitsProcessor>>, String> {
        let start = |grammar: &String| {
            let grammars = self.grammars.get_or_init(|| {
                let tokenizer = Tokenizer::new(&self.text).map_err(|error| error.to_string())?;
                Grammars::new(&tokenizer, self.vocab, &self.end_tokens)
                    .map_err(|error| error.to_string())
            });
            grammars.as_ref()?.start(grammar).map_err(|error| error.to_string())
        };
        let constraint = request.grammar.as_ref().map(start).transpose()?;
        let constraint = constraint
            .map(|inner| Box::new(HeartbeatConstraint(inner, Arc::clone(&self.heartbeat))) as _);
        let ends = request.ends(&self.end_tokens);
        Ok(LogitsProcessor::new(request, ends, self.vocab, constraint).map(Box::new))
    }
}
