//! The user's prompts as requests, and which of them are held out.

use std::collections::{HashSet, VecDeque};
use std::path::Path;

use anyhow::{anyhow, bail, ensure};
use clap::{Args, FromArgMatches};
use serde_json::Value;
use tandem_checkpoint::Checkpoint;
use tandem_domain::{Digest, Request, TokenId};
use tandem_loadtest::units::Length;
use tandem_loadtest::workload::{Arrival, Input, Options, Turn, Workload, content};
use tandem_text::{Conversation, Message, Tokenizer, Tool, ToolCall};

/// Different prompts that a file has to have.
const LEAST: usize = 32;
/// Of the first so many, every tenth is held out.
const SURVEYED: usize = 240;
/// A prompt has to leave room for so many tokens.
const SHORTEST_ANSWER: usize = 8;
/// A long file is read in at most so many strides.
const STRIDES: u64 = 64;

/// Reads all of a file, so that a bad row is found at the start. Returns it with its number of chats.
pub fn open(path: &Path, max_tokens: u32) -> anyhow::Result<(Workload, u64)> {
    let unset = Options::augment_args(clap::Command::new("distill")).try_get_matches_from([""])?;
    let options = Options {
        workload: Some(path.into()),
        output_tokens: Some(Length::Even(max_tokens, max_tokens)),
        arrival: Some(Arrival::Concurrent),
        ..Options::from_arg_matches(&unset)?
    };
    let workload = Workload::open(options, 0)?;
    let all = workload.describe()?;
    let path = path.display();
    ensure!(
        !all.has_random_text,
        "{path} has lengths in place of text; give --prompts real prompts"
    );
    ensure!(
        all.conversations >= LEAST as u64,
        "{path} has too few prompts: {}; give at least {LEAST}, and for a good draft a thousand or more",
        all.conversations
    );
    Ok((workload, all.conversations))
}

/// A conversation on its way.
pub struct Chat {
    so_far: Conversation,
    turns: VecDeque<Turn>,
}

impl Chat {
    pub fn is_over(&self) -> bool {
        self.turns.is_empty()
    }
}

pub struct Prompts {
    workload: Workload,
    /// Chats in the file.
    pub count: u64,
    tokenizer: Tokenizer,
    /// The most tokens that a prompt and its answer may have.
    context: usize,
    /// The most that any of those surveyed can come to.
    pub longest: usize,
    /// First turns.
    pub held_out: Vec<Request>,
}

impl Prompts {
    pub fn survey(
        workload: Workload,
        count: u64,
        target: &Checkpoint,
        context: usize,
    ) -> anyhow::Result<Self> {
        let tokenizer = Tokenizer::new(&target.text)?;
        let mut prompts =
            Self { workload, count, tokenizer, context, longest: 0, held_out: Vec::new() };
        let mut met = HashSet::new();
        let mut held_out = Vec::new();
        let mut longest = 0;
        let mut fault = None;
        for chat in prompts.chats() {
            match prompts.next(&mut chat?) {
                Ok(request) if met.insert(request.prompt.clone()) => {
                    longest = longest.max(request.prompt.len() + request.max_tokens);
                    held_out.extend(Some(request).filter(|_| met.len() % 10 == 1));
                }
                other => fault = fault.or(other.err()),
            }
            if met.len() == SURVEYED {
                break;
            }
        }
        if met.len() < LEAST {
            let why = fault
                .map_or("the others repeat those".into(), |fault| format!("for others, {fault}"));
            bail!(
                "too few prompts: {} of {count} can be used, and {LEAST} are needed; {why}",
                met.len()
            );
        }
        prompts.held_out = held_out;
        prompts.longest = longest;
        Ok(prompts)
    }

    /// Tells this file from others.
    pub fn identity(&self) -> String {
        let bytes = |request: &Request| {
            Vec::from_iter(request.prompt.iter().flat_map(|id| id.0.to_le_bytes()))
        };
        Digest::of(&self.count.to_string(), self.held_out.iter().map(bytes)).to_string()
    }

    /// All, in an order that spreads over the file early, since time may end before it does.
    pub fn chats(&self) -> impl Iterator<Item = anyhow::Result<Chat>> {
        let stride = (self.count / SURVEYED as u64).clamp(1, STRIDES) as usize;
        let part = move |first| self.workload.sessions(None, 0).skip(first).step_by(stride);
        let chat = |turns: Vec<Turn>| Chat { so_far: Conversation::default(), turns: turns.into() };
        (0..stride).flat_map(part).map(move |session| Ok(chat(session?.turns)))
    }

    pub fn is_held_out(&self, request: &Request) -> bool {
        self.held_out.iter().any(|held| held.prompt == request.prompt)
    }

    /// The greedy request for a chat's next turn, or why there can be none.
    pub fn next(&self, chat: &mut Chat) -> anyhow::Result<Request> {
        let Turn { input, output, fields, .. } =
            chat.turns.pop_front().ok_or(anyhow!("it is empty"))?;
        let prompt = match input {
            Input::Messages(messages) => {
                chat.so_far.messages.extend(messages.iter().map(message));
                chat.so_far.tools =
                    list(fields.get("tools").unwrap_or_default()).map(tool).collect();
                self.tokenizer.encode_chat(
                    &self.tokenizer.render(&chat.so_far)?,
                    false,
                    self.context,
                )?
            }
            input => self.tokenizer.encode(&input.text(), true, self.context)?,
        };
        let room = self.context.saturating_sub(prompt.len());
        ensure!(!prompt.is_empty(), "the prompt is empty");
        ensure!(
            room >= SHORTEST_ANSWER,
            "the prompt has {} tokens, which leaves no room for an answer within {}",
            prompt.len(),
            self.context
        );
        Ok(Request::new(prompt, room.min(output as usize)))
    }

    /// Adds the target's answer to a chat.
    pub fn hear(&self, chat: &mut Chat, answer: &[TokenId]) {
        let words =
            Vec::from_iter(answer.iter().copied().filter(|id| !self.tokenizer.is_special(*id)));
        let role = "assistant".into();
        let content = self.tokenizer.decode(&words);
        chat.so_far.messages.push(Message { role, content, ..Message::default() });
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn message(json: &Value) -> Message {
    let call = |call: &Value| {
        let name = text(&call["function"]["name"]);
        let given = &call["function"]["arguments"];
        let arguments = serde_json::from_str(&text(given)).unwrap_or_else(|_| given.clone());
        ToolCall { id: text(&call["id"]), name, arguments }
    };
    Message {
        role: if json["role"] == "developer" { "system".into() } else { text(&json["role"]) },
        content: content(json),
        name: text(&json["name"]),
        reasoning: text(&json["reasoning_content"]),
        tool_calls: list(&json["tool_calls"]).map(call).collect(),
        tool_call_id: text(&json["tool_call_id"]),
    }
}

fn tool(json: &Value) -> Tool {
    let function = &json["function"];
    Tool {
        name: text(&function["name"]),
        description: function["description"].as_str().map(String::from),
        parameters: function.get("parameters").cloned(),
        ..Tool::default()
    }
}
