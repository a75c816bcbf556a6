//! Checks and tokenizes a request, once.

use std::sync::Arc;

use tandem_domain::{Request, Sampling, TokenId};
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::{GenerateRequest, Started};
use tandem_routing::Serving;
use tandem_text::{Detokenizer, Message, StopMatcher, Tokenizer};
use tonic::Status;

use crate::answer::Answer;

/// A request that an idle decode node of its revision would serve.
pub struct Valid {
    pub request: Request,
    /// The first event, which also names the revision.
    pub started: Started,
    pub answer: Answer,
}

fn invalid(error: impl ToString) -> Status {
    Status::invalid_argument(error.to_string())
}

/// Takes time in proportion to the prompt, so it belongs off the runtime's own threads.
pub fn validate(
    message: GenerateRequest,
    serving: Serving,
    tokenizer: Arc<Tokenizer>,
) -> Result<Valid, Status> {
    let stops = StopMatcher::new(message.stop).map_err(invalid)?;
    let is_chat = matches!(message.prompt, Some(Prompt::Chat(_)));
    let prompt = tokenize(message.prompt, &tokenizer, serving.info.limits.context)?;
    let asked = message.sampling.unwrap_or_default();
    let request = Request {
        max_tokens: message.max_tokens.map_or(serving.default_answer(prompt.len()), |n| n as usize),
        sampling: Sampling {
            temperature: asked.temperature.unwrap_or(1.0),
            top_k: asked.top_k.unwrap_or(0),
            top_p: asked.top_p.unwrap_or(1.0),
            min_p: asked.min_p.unwrap_or(0.0),
        },
        // A drawn seed survives JSON and JavaScript, whose numbers have 53 bits.
        seed: message.seed.unwrap_or_else(|| fastrand::u64(..1 << 53)),
        top_logprobs: message.top_logprobs as usize,
        ignore_eos: message.ignore_eos,
        prompt,
    };
    request.check(&serving.info.limits).map_err(invalid)?;

    let continued = if is_chat { &[][..] } else { &request.prompt };
    let detokenizer = Detokenizer::continuing(&tokenizer, continued).map_err(invalid)?;
    let echoed = if message.return_prompt_token_ids { &request.prompt[..] } else { &[] };
    let started = Started {
        model: serving.info.model,
        system_fingerprint: serving.info.revision,
        seed: request.seed,
        prompt_tokens: request.prompt.len() as u32,
        prompt_token_ids: echoed.iter().map(|token| token.0).collect(),
    };
    Ok(Valid { request, started, answer: Answer::new(tokenizer, detokenizer, stops) })
}

fn tokenize(
    prompt: Option<Prompt>,
    tokenizer: &Tokenizer,
    context: usize,
) -> Result<Vec<TokenId>, Status> {
    match prompt {
        None => Err(invalid("the request has no prompt; set text, chat or token_ids")),
        Some(Prompt::TokenIds(tokens)) => Ok(tokens.ids.into_iter().map(TokenId).collect()),
        Some(Prompt::Text(text)) => tokenizer.encode_text(&text, context).map_err(invalid),
        Some(Prompt::Chat(chat)) => {
            if chat.messages.is_empty()
                || chat.messages.iter().any(|message| message.role.is_empty())
            {
                return Err(invalid("chat needs at least one message, and a role for each"));
            }
            let turns =
                chat.messages.into_iter().map(|m| Message { role: m.role, content: m.content });
            tokenizer.encode_chat(&turns.collect::<Vec<_>>(), context).map_err(invalid)
        }
    }
}
