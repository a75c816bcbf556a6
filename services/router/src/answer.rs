//! Turns a node's tokens into what the client sees.

use std::sync::Arc;

use tandem_domain::TokenId;
use tandem_proto::internal::Tokens;
use tandem_proto::v1::{Delta, FinishReason, Finished};
use tandem_text::{Detokenizer, StopMatcher, TextError, Tokenizer};

pub struct Answer {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    stops: StopMatcher,
    /// Tokens passed on so far.
    pub len: u32,
}

impl Answer {
    pub fn new(tokenizer: Arc<Tokenizer>, detokenizer: Detokenizer, stops: StopMatcher) -> Self {
        Self { tokenizer, detokenizer, stops, len: 0 }
    }

    /// Takes the tokens of one step, one at a time, so that the answer ends at the same token
    /// however they were grouped. Returns them with their text, and the end if this is it.
    pub fn extend(&mut self, step: Tokens) -> Result<(Delta, Option<Finished>), TextError> {
        let (mut reason, mut stop, mut delta) = (step.finish(), None, Delta::default());
        for mut token in step.tokens {
            token.text = self.tokenizer.token_text(TokenId(token.id))?;
            for rival in &mut token.top {
                rival.text = self.tokenizer.token_text(TokenId(rival.id))?;
            }
            let text = self.detokenizer.push(&self.tokenizer, TokenId(token.id))?;
            self.len += 1;
            delta.tokens.push(token);
            stop = self.show(&text, &mut delta);
            if stop.is_some() {
                break;
            }
        }
        if stop.is_none() && reason != FinishReason::Unspecified {
            let rest = self.detokenizer.finish(&self.tokenizer)?;
            stop = self.show(&rest, &mut delta);
            delta.text += &self.stops.finish();
        }
        if stop.is_some() {
            reason = FinishReason::Stop;
        }
        let finished = (reason != FinishReason::Unspecified).then(|| Finished {
            reason: reason.into(),
            stop: stop.unwrap_or_default(),
            completion_tokens: self.len,
            figures: step.figures,
            ..Default::default()
        });
        Ok((delta, finished))
    }

    /// Adds to `delta` what is safe to show, and returns the stop string that `text` completes.
    fn show(&mut self, text: &str, delta: &mut Delta) -> Option<String> {
        let (safe, stop) = self.stops.push(text);
        delta.text += &safe;
        stop.map(String::from)
    }
}
