//! A request in tokens, and the checks that it has to pass.

use crate::TokenId;

/// The most alternatives that a request may ask for at each position.
pub const MAX_TOP_LOGPROBS: usize = 20;

/// A fault in a request. Sending it again unchanged cannot help.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum RequestError {
    #[error("{name} is {value}; set it to {allowed}")]
    OutOfRange { name: &'static str, value: String, allowed: &'static str },
    #[error("the prompt is empty; send at least one token")]
    EmptyPrompt,
    #[error("the prompt has token id {token}, which the model lacks; use ids below {vocab}")]
    UnknownToken { token: u32, vocab: usize },
    #[error(
        "This model's maximum context length is {context} tokens, but the request needs {} \
         ({prompt} in the prompt and {answer} in the answer); shorten the prompt or lower \
         max_tokens", .prompt + .answer
    )]
    Context { context: usize, prompt: usize, answer: usize },
    #[error(
        "the KV pool holds {pool} tokens, but the request needs {} ({prompt} in the prompt and \
         {answer} in the answer); shorten the prompt, lower max_tokens or start the nodes with \
         more --kv-memory", .prompt + .answer
    )]
    Pool { pool: usize, prompt: usize, answer: usize },
}

fn require(
    holds: bool,
    name: &'static str,
    value: impl ToString,
    allowed: &'static str,
) -> Result<(), RequestError> {
    holds.then_some(()).ok_or_else(|| RequestError::OutOfRange {
        name,
        value: value.to_string(),
        allowed,
    })
}

/// How logits become a distribution. Temperature applies first, then top-k, top-p and min-p.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Divides the logits. Zero takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens. Zero keeps all.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens that hold this share of what top-k left.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the likeliest.
    pub min_p: f32,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

    /// Checks that each setting is in its range.
    pub fn check(&self) -> Result<(), RequestError> {
        let Self { temperature, top_p, min_p, .. } = *self;
        let is_usable = temperature.is_finite() && temperature >= 0.0;
        require(is_usable, "temperature", temperature, "a finite number of 0 or more")?;
        require(top_p > 0.0 && top_p <= 1.0, "top_p", top_p, "more than 0 and at most 1")?;
        require((0.0..=1.0).contains(&min_p), "min_p", min_p, "a number from 0 to 1")
    }
}

/// What a node can serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Token ids are below this.
    pub vocab: usize,
    /// The most tokens, prompt and answer together, that the model takes.
    pub context: usize,
    /// The tokens that the whole KV pool holds.
    pub pool_tokens: usize,
}

impl Limits {
    /// Checks that `prompt` and an answer of `answer` tokens could finish on an idle node.
    pub fn check(&self, prompt: &[TokenId], answer: usize) -> Result<(), RequestError> {
        if prompt.is_empty() {
            return Err(RequestError::EmptyPrompt);
        }
        if let Some(token) = prompt.iter().find(|token| token.0 as usize >= self.vocab) {
            return Err(RequestError::UnknownToken { token: token.0, vocab: self.vocab });
        }
        let prompt = prompt.len();
        if prompt + answer > self.context {
            return Err(RequestError::Context { context: self.context, prompt, answer });
        }
        if prompt + answer > self.pool_tokens {
            return Err(RequestError::Pool { pool: self.pool_tokens, prompt, answer });
        }
        Ok(())
    }
}

/// All that decides an answer's tokens.
#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// The prompt.
    pub prompt: Vec<TokenId>,
    /// The most tokens to generate.
    pub max_tokens: usize,
    /// Temperature and truncation.
    pub sampling: Sampling,
    /// Selects the noise.
    pub seed: u64,
    /// How many of the likeliest tokens to report at each position.
    pub top_logprobs: usize,
    /// Whether to go on past the model's end tokens.
    pub ignore_eos: bool,
}

impl Request {
    /// Checks every field against its range and against `limits`.
    pub fn check(&self, limits: &Limits) -> Result<(), RequestError> {
        self.sampling.check()?;
        require(self.max_tokens > 0, "max_tokens", self.max_tokens, "1 or more")?;
        let top = self.top_logprobs;
        require(top <= MAX_TOP_LOGPROBS, "top_logprobs", top, "20 or less")?;
        limits.check(&self.prompt, self.max_tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_may_fill_the_context_or_the_pool_but_not_pass_them() {
        let prompt = [TokenId(9); 30];
        let limits = Limits { vocab: 10, context: 64, pool_tokens: 128 };
        assert_eq!(limits.check(&prompt, 34), Ok(()));
        assert!(matches!(limits.check(&prompt, 35), Err(RequestError::Context { .. })));
        let limits = Limits { pool_tokens: 48, ..limits };
        assert_eq!(limits.check(&prompt, 18), Ok(()));
        assert!(matches!(limits.check(&prompt, 19), Err(RequestError::Pool { .. })));
    }

    #[test]
    fn settings_that_are_not_numbers_are_refused_by_name() {
        let nan = f32::NAN;
        for (name, sampling) in [
            ("temperature", Sampling { temperature: nan, ..Sampling::GREEDY }),
            ("top_p", Sampling { top_p: nan, ..Sampling::GREEDY }),
            ("min_p", Sampling { min_p: nan, ..Sampling::GREEDY }),
        ] {
            assert!(sampling.check().unwrap_err().to_string().starts_with(name));
        }
    }
}
