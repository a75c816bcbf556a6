//! What a node makes of a request before its worker sees it.

use std::sync::{Arc, OnceLock};

use tandem_domain::{Constraint, Request, TokenId};
use tandem_engine::Shaper;
use tandem_model::Checkpoint;
use tandem_text::{Grammars, TextAssets, Tokenizer};

use crate::health::Pulse;

/// A step's masks may take seconds together, which is no stall.
struct Beating(Box<dyn Constraint>, Arc<Pulse>);

impl Constraint for Beating {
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

/// Makes each request's [`Shaper`].
pub struct Guides {
    text: TextAssets,
    vocab: usize,
    end_tokens: Vec<TokenId>,
    /// Made for the first request that has a grammar.
    grammars: OnceLock<Result<Grammars, String>>,
    /// Beats as they are followed.
    pub(crate) pulse: Arc<Pulse>,
}

impl Guides {
    /// For requests to this model.
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let (text, end_tokens) = (checkpoint.text.clone(), checkpoint.end_tokens.clone());
        Self {
            text,
            vocab: checkpoint.vocab,
            end_tokens,
            grammars: OnceLock::new(),
            pulse: Arc::default(),
        }
    }

    /// The request's shaper if it needs one, or what is wrong with its grammar. With a grammar or a
    /// long prompt it takes a while, so it belongs on a thread that may block.
    pub fn shaper(&self, request: &Request) -> Result<Option<Shaper>, String> {
        let start = |grammar: &String| {
            let grammars = self.grammars.get_or_init(|| {
                let tokenizer = Tokenizer::new(&self.text).map_err(|error| error.to_string())?;
                Grammars::new(&tokenizer, self.vocab, &self.end_tokens)
                    .map_err(|error| error.to_string())
            });
            grammars.as_ref()?.start(grammar).map_err(|error| error.to_string())
        };
        let constraint = request.grammar.as_ref().map(start).transpose()?;
        let constraint =
            constraint.map(|inner| Box::new(Beating(inner, Arc::clone(&self.pulse))) as _);
        Ok(Shaper::new(request, (request.ends(&self.end_tokens), self.vocab), constraint))
    }
}
