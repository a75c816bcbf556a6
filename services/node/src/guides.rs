//! What a node makes of a request before its worker sees it.

use std::sync::OnceLock;

use tandem_domain::{Request, TokenId};
use tandem_engine::Shaper;
use tandem_model::Checkpoint;
use tandem_text::{Grammars, TextAssets, Tokenizer};

/// Makes each request's [`Shaper`].
pub struct Guides {
    text: TextAssets,
    vocab: usize,
    end_tokens: Vec<TokenId>,
    /// Made for the first request that has a grammar.
    grammars: OnceLock<Result<Grammars, String>>,
}

impl Guides {
    /// For requests to this model.
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let (text, end_tokens) = (checkpoint.text.clone(), checkpoint.end_tokens.clone());
        Self { text, vocab: checkpoint.vocab, end_tokens, grammars: OnceLock::new() }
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
        Ok(Shaper::new(request, (request.ends(&self.end_tokens), self.vocab), constraint))
    }
}
