//! Rows of JSON: prompts, ShareGPT's conversations, OpenAI's batches and Mooncake's traces.

use serde_json::{Value, json};

use super::cells::{Meaning, Spelling, plain, time_unit};
use super::entry::Entry;
use super::options::TimeUnit;
use super::session::{content, estimated_tokens, hash};
use super::source::{Fault, Source};
use super::{Input, Segment, Session, Turn};

/// Prompt tokens that one of Mooncake's hash ids stands for.
const HASHED_TOKENS: u32 = 512;

/// What a row with `messages` may also set in its request.
const CHAT_FIELDS: [&str; 6] =
    ["temperature", "top_p", "stop", "tools", "tool_choice", "response_format"];

const ANSWERERS: [&str; 7] =
    ["gpt", "assistant", "chatgpt", "bing", "bard", "model", "functioncall"];

/// An object whose keys count whatever their case and punctuation. Null means unset.
struct Object(Vec<(String, Value)>);

impl Object {
    fn new(value: Value) -> Result<Self, String> {
        let Value::Object(fields) = value else {
            return Err("it has something else where an object belongs; correct it".into());
        };
        Ok(Self(
            fields
                .into_iter()
                .filter(|(_, value)| !value.is_null())
                .map(|(key, value)| (plain(&key), value))
                .collect(),
        ))
    }

    /// The value of the first of `keys` that it has.
    fn take(&mut self, keys: &[&str]) -> Option<Value> {
        let at = keys.iter().find_map(|wanted| self.0.iter().position(|(key, _)| key == wanted))?;
        Some(self.0.remove(at).1)
    }

    fn cell(&self, meaning: Meaning) -> Option<String> {
        self.0
            .iter()
            .find(|(key, _)| Meaning::of(key) == Some(meaning))
            .map(|(_, value)| cell(value))
    }
}

fn cell(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into())
}

pub fn next(source: &mut Source, spelling: &mut Spelling) -> Result<Option<Entry>, Fault> {
    // In JSON a point is a decimal mark.
    spelling.grouping = Some(',');
    while let Some((line, text)) = source.object()? {
        let value = serde_json::from_slice(&text).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.split(" at line ").next().unwrap_or_default();
            Fault(
                Some(line),
                format!("the row is not valid JSON in UTF-8 ({cause}); correct or remove it"),
            )
        })?;
        let (format, session) =
            read(value, line, spelling).map_err(|cause| Fault(Some(line), cause))?;
        // ShareGPT has conversations in which nobody asks anything.
        if !session.turns.is_empty() {
            return Ok(Some(Entry { line, format, session }));
        }
    }
    Ok(None)
}

fn read(
    value: Value,
    line: u64,
    spelling: &mut Spelling,
) -> Result<(&'static str, Session), String> {
    let mut row = Object::new(value)?;
    spelling.learn_unit(row.0.iter().find_map(|(key, _)| time_unit(key)?));
    spelling.learn_unit(row.0.iter().any(|(key, _)| key == "hashids").then_some(TimeUnit::Ms));
    let at = row.cell(Meaning::Time).map(|text| spelling.time(&text, TimeUnit::Ms)).transpose()?;
    let count = |text: Option<String>| {
        text.map(|text| spelling.count(&text).map(|count| count.max(1))).transpose()
    };
    let input = count(row.cell(Meaning::Input))?;
    let exact = count(row.cell(Meaning::Output))?;
    let most =
        count(row.take(&["maxcompletiontokens", "maxtokens", "maxnewtokens"]).as_ref().map(cell))?;
    let turn = |input| Turn::new(input, exact.or(most).unwrap_or(0), exact.is_some());
    let (format, turns) = if let Some(body) = row.take(&["body"]) {
        ("openai-batch", vec![batched(body, spelling)?])
    } else if let Some(entries) = row.take(&["conversations", "conversation"]) {
        ("sharegpt", conversation(entries)?)
    } else if let Some(list) = row.take(&["messages"]) {
        let mut list = messages(list)?;
        // Files for training end with the answer, which gives the length where nothing else does.
        let has_answer = list.len() > 1 && list[list.len() - 1]["role"] == "assistant";
        let answer = list.pop_if(|_| has_answer).filter(|_| exact.or(most).is_none());
        let asked = match answer {
            Some(answer) => {
                Turn::new(Input::Messages(list), estimated_tokens(&content(&answer)), true)
            }
            None => turn(Input::Messages(list)),
        };
        let fields = CHAT_FIELDS
            .iter()
            .filter_map(|name| Some((name.to_string(), row.take(&[&plain(name)])?)));
        ("jsonl", vec![Turn { fields: fields.collect(), ..asked }])
    } else if let Some(prompts) = row.take(&["prompt", "turns", "question", "text"]) {
        let prompts = if let Value::Array(prompts) = prompts { prompts } else { vec![prompts] };
        let asked = |prompt: Value| match prompt.as_str() {
            Some(text) if !text.is_empty() => {
                Ok(turn(Input::Messages(vec![json!({"role": "user", "content": text})])))
            }
            _ => Err("the prompt is empty, or is not text; correct it".to_owned()),
        };
        let turns = prompts.into_iter().map(asked).collect::<Result<Vec<_>, _>>()?;
        ("jsonl", if turns.is_empty() { vec![asked(Value::Null)?] } else { turns })
    } else if let (Some(input), Some(_)) = (input, exact.or(most)) {
        ("mooncake", vec![turn(Input::Made(hashed(row.take(&["hashids"]), input, line)?))])
    } else {
        return Err("the row has no prompt, messages, conversations or body, nor both input_length and output_length; add one".into());
    };
    Ok((format, Session { at, turns, lap: 0 }))
}

fn messages(list: Value) -> Result<Vec<Value>, String> {
    match list {
        Value::Array(list)
            if !list.is_empty() && list.iter().all(|message| message["role"].is_string()) =>
        {
            Ok(list)
        }
        _ => Err("messages has to be a list with a role in each; correct it".into()),
    }
}

/// Tokens that have no hash id are the row's own.
pub fn hashed(ids: Option<Value>, tokens: u32, line: u64) -> Result<Vec<Segment>, String> {
    let ids = ids.unwrap_or(json!([]));
    let ids = ids.as_array().ok_or("hash_ids has to be a list; correct it")?;
    let starts = (0..tokens).step_by(HASHED_TOKENS as usize);
    if ids.len() > starts.len() {
        return Err(format!(
            "{} hash_ids of {HASHED_TOKENS} tokens each are more than {tokens} tokens; correct them",
            ids.len()
        ));
    }
    let segment = |(index, start): (usize, u32)| {
        let id = ids.get(index).map_or_else(|| hash((line, index)), |id| hash(cell(id)));
        Segment { id, len: HASHED_TOKENS.min(tokens - start) }
    };
    Ok(starts.enumerate().map(segment).collect())
}

fn batched(body: Value, spelling: &Spelling) -> Result<Turn, String> {
    let Value::Object(mut fields) = body else {
        return Err("body has to be an object; correct it".into());
    };
    fields.retain(|key, value| {
        !value.is_null() && !["model", "stream", "stream_options"].contains(&key.as_str())
    });
    let input = match (fields.remove("messages"), fields.remove("prompt")) {
        (Some(list), _) => Input::Messages(messages(list)?),
        (None, Some(Value::String(text))) => Input::Text(text),
        _ => {
            return Err(
                "body has no messages, nor a prompt as text; only completions can be tested".into(),
            );
        }
    };
    if fields.remove("n").is_some_and(|n| n != 1) {
        return Err(
            "body asks for several answers, whose times cannot be told apart; set n to 1".into()
        );
    }
    let most = fields.remove("max_completion_tokens").or(fields.remove("max_tokens"));
    let most = most.map(|most| spelling.count(&cell(&most))).transpose()?;
    Ok(Turn { fields, ..Turn::new(input, most.unwrap_or(0), false) })
}

/// A turn for each question, whose answer is as long as the recorded one.
fn conversation(entries: Value) -> Result<Vec<Turn>, String> {
    let Value::Array(entries) = entries else {
        return Err("conversations has to be a list; correct it".into());
    };
    let mut turns = Vec::new();
    let mut waiting = Vec::<Value>::new();
    let has_question = |waiting: &[Value]| waiting.iter().any(|message| message["role"] == "user");
    for entry in entries {
        let mut entry = Object::new(entry)?;
        let speaker = entry.take(&["from", "role"]);
        let text = entry.take(&["value", "content"]);
        let (speaker, text) =
            speaker.zip(text).ok_or("an entry lacks from or value; correct it")?;
        let text = content(&json!({"content": text}));
        match &*plain(&cell(&speaker)) {
            "system" => waiting.push(json!({"role": "system", "content": text})),
            "human" | "user" | "tool" | "observation" => {
                waiting.push(json!({"role": "user", "content": text}))
            }
            other if !ANSWERERS.contains(&other) => {
                return Err(format!(
                    "the speaker {speaker} is not known; make it human, gpt or system"
                ));
            }
            _ if has_question(&waiting) => turns.push(Turn::new(
                Input::Messages(std::mem::take(&mut waiting)),
                estimated_tokens(&text),
                true,
            )),
            // An answer to no question, as where a long conversation was cut in two.
            _ => {}
        }
    }
    turns.extend(has_question(&waiting).then(|| Turn::new(Input::Messages(waiting), 0, false)));
    Ok(turns)
}
