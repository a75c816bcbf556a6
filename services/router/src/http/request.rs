//! From the body of a completion to a `tandem.v1` request.

use serde_json::{Value, json};
use tandem_domain::MAX_TOP_LOGPROBS;
use tandem_proto::v1::batch_item;
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::{Batch, BatchItem, GenerateRequest, TokenIds};

use super::chat;
use super::error::Names;
use super::fields::Fields;
use super::parameters::{self, length};
use crate::error::RouterError;

/// What `/v1/completions` generates unless it is told.
const COMPLETION_TOKENS: u32 = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
}

/// How the answer is to be written.
#[derive(Clone, Copy)]
pub struct Options {
    pub api: Api,
    pub streams: bool,
    /// Whether a stream ends with its usage, and whether every chunk has the usage so far.
    pub has_usage: bool,
    pub has_running_usage: bool,
    pub has_logprobs: bool,
    pub top_logprobs: usize,
    /// Whether `logprobs` begins with the prompt's tokens.
    pub echoes_logprobs: bool,
    /// The top logprobs in the member `prompt_logprobs`, if that is wanted.
    pub prompt_logprobs: Option<usize>,
    pub has_ids: bool,
    pub names: Names,
}

pub fn read(fields: &mut Fields, api: Api) -> Result<(GenerateRequest, Options), RouterError> {
    let mut names = Names::default();
    let mut request = parameters::read(fields, None, &mut names)?;
    let has_logprobs = match api {
        Api::Chat => chat_only(fields, &mut request, &mut names)?,
        Api::Completions => completions_only(fields, &mut request)?,
    };
    let streams = fields.take("stream")?.unwrap_or(false);
    let usage = fields.object("stream_options", |options| {
        options.skip(&["include_obfuscation"]);
        Ok([options.take("include_usage")?, options.take("continuous_usage_stats")?])
    });
    let [has_usage, is_running] = usage?.unwrap_or_default().map(|flag| flag == Some(true));
    let options = Options {
        api,
        streams,
        has_usage,
        has_running_usage: has_usage && is_running,
        has_logprobs,
        top_logprobs: request.top_logprobs as usize,
        echoes_logprobs: request.prompt_logprobs,
        prompt_logprobs: prompt_logprobs(fields, streams)?,
        has_ids: request.return_prompt_token_ids,
        names,
    };
    if let Some(count) = options.prompt_logprobs {
        request.prompt_logprobs = true;
        request.top_logprobs = request.top_logprobs.max(count as u32);
    }
    Ok((request, options))
}

/// vLLM's count of top logprobs for each token of the prompt.
fn prompt_logprobs(fields: &mut Fields, streams: bool) -> Result<Option<usize>, RouterError> {
    const NAME: &str = "prompt_logprobs";
    match fields.take::<i64>(NAME)?.map(usize::try_from) {
        None => Ok(None),
        Some(Ok(0..=MAX_TOP_LOGPROBS)) if streams => {
            Err(fields.fault(NAME, "cannot be streamed; set stream to false"))
        }
        Some(Ok(count @ 0..=MAX_TOP_LOGPROBS)) => Ok(Some(count)),
        Some(_) => Err(fields.fault(NAME, &format!("has to be from 0 to {MAX_TOP_LOGPROBS}"))),
    }
}

/// Returns whether log-probabilities are wanted.
fn chat_only(
    fields: &mut Fields,
    request: &mut GenerateRequest,
    names: &mut Names,
) -> Result<bool, RouterError> {
    names.prompt = "messages";
    names.top_logprobs = "top_logprobs";
    request.prompt = Some(Prompt::Chat(chat::read(fields)?));
    if let Some(most) = length(fields, "max_completion_tokens")? {
        request.max_tokens = Some(most);
        names.max_tokens = "max_completion_tokens";
    }
    let has_logprobs = fields.take("logprobs")?.unwrap_or(false);
    request.top_logprobs = fields.take("top_logprobs")?.unwrap_or(0);
    if request.top_logprobs > 0 && !has_logprobs {
        return Err(fields.fault("top_logprobs", "needs logprobs; set that to true"));
    }
    fields.only("echo", &json!(false), "use /v1/completions")?;
    fields.only("modalities", &json!(["text"]), "remove it")?;
    Ok(has_logprobs)
}

/// Returns whether log-probabilities are wanted.
fn completions_only(
    fields: &mut Fields,
    request: &mut GenerateRequest,
) -> Result<bool, RouterError> {
    // Not by `require`, which would copy it.
    let prompt = fields.value("prompt").ok_or_else(|| fields.missing("prompt"))?;
    let prompts = match prompt {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => items,
        single => vec![single],
    };
    let item = |prompt| {
        let prompt = match prompt {
            Value::String(text) => batch_item::Prompt::Text(text),
            ids => {
                batch_item::Prompt::TokenIds(TokenIds { ids: serde_json::from_value(ids).ok()? })
            }
        };
        Some(BatchItem { prompt: Some(prompt) })
    };
    let wrong =
        || fields.fault("prompt", "has to be a string, a list of token ids, or a list of either");
    request.prompt = Some(Prompt::Batch(Batch {
        prompts: prompts.into_iter().map(item).collect::<Option<_>>().ok_or_else(wrong)?,
    }));
    let most = length(fields, "max_completion_tokens")?.or(request.max_tokens);
    request.max_tokens = Some(most.unwrap_or(COMPLETION_TOKENS.max(request.min_tokens)));
    // In this API it is a count, but clients that know the other send a flag.
    let logprobs = match fields.peek("logprobs").is_some_and(Value::is_boolean) {
        true => fields.require::<bool>("logprobs")?.then_some(0),
        false => fields.take("logprobs")?,
    };
    request.top_logprobs = logprobs.unwrap_or(0);
    request.echo = fields.take("echo")?.unwrap_or(false);
    request.prompt_logprobs = request.echo && logprobs.is_some();
    fields.only("suffix", &json!(""), "put the model's own infill tokens in the prompt")?;
    Ok(logprobs.is_some())
}
