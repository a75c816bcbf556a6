//! OpenAI's Responses API. Nothing is stored, so each request holds its whole conversation.

mod custom_input;
mod input;
mod output;
mod tools;

use serde_json::{Value, json};
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::{Chat, GenerateRequest, Structure};

pub use self::output::Output;
use self::output::Wanted;
use self::tools::Tools;
use super::blocks::BlockOptions;
use super::error::Names;
use super::fields::Fields;
use super::{forms, parameters};
use crate::error::RouterError;

/// The parameters that a response repeats.
const ECHOED: [&str; 10] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
];
/// A longer one is not repeated, since it would be held for as long as the request runs.
const MAX_ECHOED_BYTES: usize = 256 << 10;
const LOGPROBS: &str = "message.output_text.logprobs";

pub fn read(fields: &mut Fields) -> Result<(GenerateRequest, BlockOptions, Output), RouterError> {
    refuse_stored_state(fields)?;
    let echoed = ECHOED.into_iter().filter_map(|name| Some((name, fields.peek(name)?.to_string())));
    let echoed = echoed.filter(|(_, json)| json.len() <= MAX_ECHOED_BYTES).collect();
    let mut names = Names {
        prompt: "input",
        messages: "input",
        top_logprobs: "top_logprobs",
        reasoning_effort: "reasoning.effort",
        ..Names::default()
    };
    let text = fields.object("text", text_format)?.flatten().map(|form| ("text.format", form));
    let mut request = parameters::read_single(fields, text, &mut names)?;
    if let Some(most) = parameters::length(fields, "max_output_tokens")? {
        request.max_tokens = Some(most);
        names.max_tokens = "max_output_tokens";
    }
    let included: Vec<String> = fields.take("include")?.unwrap_or_default();
    let top_logprobs = fields.take("top_logprobs")?;
    request.top_logprobs = top_logprobs.unwrap_or(0);
    let logprobs = request.top_logprobs > 0 || included.iter().any(|part| part == LOGPROBS);

    let mut tools = Tools::default();
    tools.read(fields)?;
    let messages = input::read(fields, &mut tools)?;
    let reasoning = fields.object("reasoning", |reasoning| {
        let summary = reasoning.take::<String>("summary")?.or(reasoning.take("generate_summary")?);
        Ok((reasoning.take("effort")?, summary.is_some()))
    });
    let (effort, summary) = reasoning?.unwrap_or_default();
    let Tools { offered, declared } = tools;
    let chat = Chat {
        messages,
        tools: offered,
        parallel_tool_calls: fields.take("parallel_tool_calls")?,
        reasoning_effort: effort.unwrap_or_default(),
        ..tools::choice(fields)?
    };
    request.prompt = Some(Prompt::Chat(parameters::template_options(fields, chat)?));
    fields.skip(&["client_metadata", "stream_options"]);
    if fields.peek("truncation") == Some(&json!("disabled")) {
        fields.skip(&["truncation"]);
    }
    let options = BlockOptions {
        streams: fields.take("stream")?.unwrap_or(false),
        has_ids: request.return_prompt_token_ids,
        names,
    };
    Ok((request, options, Output::new(echoed, declared, Wanted { logprobs, summary })))
}

fn refuse_stored_state(fields: &mut Fields) -> Result<(), RouterError> {
    fields.refuse(
        &["previous_response_id", "conversation"],
        "Tandem stores nothing, so send the earlier input and output items in input",
    )?;
    fields.refuse(&["prompt"], "Tandem stores no prompts, so send instructions")?;
    fields.only("background", &Value::Bool(false), "set stream to follow a long response")
}

fn text_format(text: &mut Fields) -> Result<Option<Structure>, RouterError> {
    let format = text.object("format", |format| forms::typed(format, forms::named_schema));
    Ok(format?.flatten())
}
