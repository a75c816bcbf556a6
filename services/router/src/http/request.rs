//! From the body of a completion to a `tandem.v1` request.

use std::collections::HashMap;

use serde_json::{Map, Value, json};
use tandem_proto::v1::batch_item;
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::structure::Form;
use tandem_proto::v1::{Batch, BatchItem, Choices, GenerateRequest, Sampling, Structure, TokenIds};

use super::chat;
use super::error::Names;
use super::fields::Fields;
use crate::directory::Directory;
use crate::error::RouterError;

/// What `/v1/completions` generates unless it is told.
const COMPLETION_TOKENS: u32 = 16;

/// Labels and hints that change no answer.
const IDLE: [&str; 10] = [
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prediction",
    "request_id",
    "cache_prompt",
];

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
    pub has_ids: bool,
    pub names: Names,
}

pub fn read(
    fields: &mut Fields,
    api: Api,
    directory: &Directory,
) -> Result<(GenerateRequest, Options), RouterError> {
    let mut names = Names::default();
    let mut request = common(fields)?;
    let has_logprobs = match api {
        Api::Chat => chat_only(fields, &mut request, &mut names, directory)?,
        Api::Completions => completions_only(fields, &mut request)?,
    };
    let strict =
        fields.peek("response_format").and_then(|format| format.pointer("/json_schema/strict"));
    let lenient = strict != Some(&Value::Bool(true));
    if let Some((name, form)) = structure(fields)? {
        names.structure = name;
        request.structure = Some(Structure { form: Some(form), lenient });
    }
    refuse_what_is_not_offered(fields, request.n.unwrap_or(1))?;
    let usage = fields.object("stream_options", |options| {
        options.skip(&["include_obfuscation"]);
        Ok([options.take("include_usage")?, options.take("continuous_usage_stats")?])
    });
    let [has_usage, is_running] = usage?.unwrap_or_default().map(|flag| flag == Some(true));
    let options = Options {
        api,
        streams: fields.take("stream")?.unwrap_or(false),
        has_usage,
        has_running_usage: has_usage && is_running,
        has_logprobs,
        has_ids: request.return_prompt_token_ids,
        names,
    };
    Ok((request, options))
}

fn common(fields: &mut Fields) -> Result<GenerateRequest, RouterError> {
    fields.skip(&IDLE);
    let top_k = match fields.take::<i64>("top_k")? {
        Some(..-1) => {
            return Err(fields
                .fault("top_k", "is negative; set it to 1 or more, or to 0 or -1 for all tokens"));
        }
        top_k => top_k.map(|count| count.clamp(0, u32::MAX.into()) as u32),
    };
    let seed = match fields.peek("seed").is_some_and(Value::is_u64) {
        true => fields.take("seed")?,
        // As in vLLM and llama.cpp, -1 asks for a new one.
        false => fields.take::<i64>("seed")?.filter(|seed| *seed != -1).map(i64::cast_unsigned),
    };
    let mut stop: Vec<String> = match fields.peek("stop").is_some_and(Value::is_string) {
        true => vec![fields.require("stop")?],
        false => fields.take("stop")?.unwrap_or_default(),
    };
    // An empty field of a form arrives as an empty string.
    stop.retain(|text| !text.is_empty());
    Ok(GenerateRequest {
        model: fields.take("model")?.unwrap_or_default(),
        max_tokens: length(fields, "max_tokens")?,
        min_tokens: fields.take("min_tokens")?.unwrap_or(0),
        n: fields.take("n")?,
        sampling: Some(Sampling {
            temperature: fields.take("temperature")?,
            top_k,
            // OpenAI takes a `top_p` of zero, for the likeliest token.
            top_p: fields.take("top_p")?.map(|p: f32| if p == 0.0 { f32::MIN_POSITIVE } else { p }),
            min_p: fields.take("min_p")?,
            repetition_penalty: fields.take("repetition_penalty")?,
            presence_penalty: fields.take("presence_penalty")?.unwrap_or(0.0),
            frequency_penalty: fields.take("frequency_penalty")?.unwrap_or(0.0),
        }),
        logit_bias: logit_bias(fields)?,
        cache_salt: fields.take("cache_salt")?.unwrap_or_default(),
        priority: fields
            .take::<i64>("priority")?
            .unwrap_or(0)
            .clamp(i32::MIN.into(), i32::MAX.into()) as i32,
        seed,
        stop,
        stop_token_ids: fields.take("stop_token_ids")?.unwrap_or_default(),
        ignore_eos: fields.take("ignore_eos")?.unwrap_or(false),
        include_stop_text: fields.take("include_stop_str_in_output")?.unwrap_or(false),
        keep_special_tokens: fields.take("skip_special_tokens")? == Some(false),
        add_special_tokens: fields.take("add_special_tokens")?,
        return_prompt_token_ids: fields.take("return_token_ids")?.unwrap_or(false),
        ..Default::default()
    })
}

/// As in llama.cpp, -1 sets no limit.
fn length(fields: &mut Fields, name: &'static str) -> Result<Option<u32>, RouterError> {
    let value = fields.value(name).filter(|value| *value != -1);
    value.map(|value| fields.convert(name, value)).transpose()
}

fn logit_bias(fields: &mut Fields) -> Result<HashMap<u32, f32>, RouterError> {
    let biases: Map<_, _> = fields.take("logit_bias")?.unwrap_or_default();
    let entries = biases.iter().map(|(id, bias)| Some((id.parse().ok()?, bias.as_f64()? as f32)));
    entries
        .collect::<Option<_>>()
        .ok_or_else(|| fields.fault("logit_bias", "has to map token ids to numbers"))
}

/// Returns whether log-probabilities are wanted.
fn chat_only(
    fields: &mut Fields,
    request: &mut GenerateRequest,
    names: &mut Names,
    directory: &Directory,
) -> Result<bool, RouterError> {
    names.prompt = "messages";
    names.top_logprobs = "top_logprobs";
    request.prompt = Some(Prompt::Chat(chat::read(fields, &request.model, directory)?));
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

fn refuse_what_is_not_offered(fields: &mut Fields, n: u32) -> Result<(), RouterError> {
    if fields.peek("best_of") == Some(&json!(1)) {
        fields.skip(&["best_of"]);
    }
    fields.only("best_of", &json!(n), "ask for n answers with logprobs, and choose among them")?;
    fields.refuse(
        &["guided_grammar", "grammar", "json_schema"],
        "use response_format or guided_regex",
    )?;
    fields.refuse(&["allowed_token_ids"], "use logit_bias or guided_choice")?;
    [
        ("use_beam_search", json!(false)),
        ("length_penalty", json!(1)),
        ("bad_words", json!([])),
        ("return_tokens_as_token_ids", json!(false)),
    ]
    .iter()
    .try_for_each(|(name, neutral)| fields.only(name, neutral, "remove it"))
}

/// The one field that gives the answer a form, under OpenAI's name or either of vLLM's.
fn structure(fields: &mut Fields) -> Result<Option<(&'static str, Form)>, RouterError> {
    let mut forms = guided(fields, ["guided_json", "guided_regex", "guided_choice"])?;
    let nested = fields.object("structured_outputs", |inner| {
        inner.refuse(&["grammar", "structural_tag"], "use json, regex or choice")?;
        let mut forms = guided(inner, ["json", "regex", "choice"])?;
        forms.extend((inner.take("json_object")? == Some(true)).then(|| ("", any_object())));
        Ok(forms)
    });
    forms.extend(nested?.into_iter().flatten().map(|(_, form)| ("structured_outputs", form)));
    forms.extend(
        fields
            .object("response_format", response_format)?
            .flatten()
            .map(|form| ("response_format", form)),
    );
    match forms.get(1) {
        Some((name, _)) => Err(fields.fault(name, "is a second form for the answer; ask for one")),
        None => Ok(forms.pop()),
    }
}

fn any_object() -> Form {
    Form::JsonSchema(json!({"type": "object"}).to_string())
}

fn guided(
    fields: &mut Fields,
    [json, regex, choice]: [&'static str; 3],
) -> Result<Vec<(&'static str, Form)>, RouterError> {
    let forms = [
        (json, fields.value(json).map(chat::json_text).map(Form::JsonSchema)),
        (regex, fields.take(regex)?.map(Form::Regex)),
        (choice, fields.take(choice)?.map(|values| Form::Choice(Choices { values }))),
    ];
    Ok(forms.into_iter().filter_map(|(name, form)| Some((name, form?))).collect())
}

fn response_format(format: &mut Fields) -> Result<Option<Form>, RouterError> {
    match &*format.require::<String>("type")? {
        "text" => Ok(None),
        "json_object" => Ok(Some(any_object())),
        "json_schema" => format.require_object("json_schema", |named| {
            named.skip(&["name", "description"]);
            named.take::<bool>("strict")?;
            Ok(Some(Form::JsonSchema(named.require::<Value>("schema")?.to_string())))
        }),
        _ => Err(format.fault("type", "has to be text, json_object or json_schema")),
    }
}
