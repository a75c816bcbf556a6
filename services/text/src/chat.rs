//! A conversation, as the variables of a chat template.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use tandem_domain::Digest;
use tokenizers::AddedToken;

use crate::dialect::ThinkTags;
use crate::markers::Markers;
use crate::template::{Style, Template};
use crate::{TextAssets, TextError, Thinking, ToolFormat};

/// Stands at the end of a message that is to be continued, to find that place in the prompt.
const CONTINUE_HERE: &str = "TANDEM_CONTINUES_HERE ";

/// One turn of a conversation.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What they say.
    pub content: String,
    /// What they are called, if anything.
    pub name: String,
    /// What the assistant thought first.
    pub reasoning: String,
    /// What it asked of tools.
    pub tool_calls: Vec<ToolCall>,
    /// The call that a tool answers.
    pub tool_call_id: String,
}

/// A call that the assistant made.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: Value,
}

/// A function that the model may call.
#[derive(Clone, Debug, Default)]
pub struct Tool {
    /// Its name.
    pub name: String,
    /// What it does.
    pub description: Option<String>,
    /// The JSON schema of its arguments.
    pub parameters: Option<Value>,
    /// Whether every call has to satisfy that schema.
    pub is_strict: bool,
}

/// Where a prompt leaves the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Turn {
    /// At the start of the assistant's turn.
    #[default]
    New,
    /// Inside the last message.
    Continued,
    /// After the last message.
    Closed,
}

/// All that a template is given.
#[derive(Clone, Debug, Default)]
pub struct Conversation {
    /// The turns so far.
    pub messages: Vec<Message>,
    /// What the model may call.
    pub tools: Vec<Tool>,
    /// Further variables. They cannot replace the messages or the tools.
    pub variables: Map<String, Value>,
    /// What comes next.
    pub turn: Turn,
}

/// A conversation as text, and how to read the answer to it.
pub struct Prompt {
    /// With a marker before each of the template's special tokens.
    pub(crate) marked: String,
    markers: Arc<Markers>,
    /// Whether reasoning comes first.
    pub thinking: Thinking,
    /// How tools are called.
    pub format: ToolFormat,
}

impl Prompt {
    /// With all its special tokens.
    pub fn text(&self) -> String {
        self.markers.remove(&self.marked)
    }
}

pub(crate) struct Chat {
    pub markers: Arc<Markers>,
    template: Template,
    for_tools: Option<Template>,
    /// Whether the template shows a system message.
    has_system: bool,
    /// Whether it takes several calls in one message. Llama's do not.
    takes_parallel: bool,
    /// How the model calls tools, unless its template knows none.
    format: Option<ToolFormat>,
}

/// The added tokens that only a template may write: the special ones, and those between plain turns,
/// which some tokenizers do not flag as special.
fn control_tokens(assets: &TextAssets, added: &[AddedToken]) -> Option<Vec<String>> {
    let template = Template::unmarked(assets.chat_template.as_ref()?, &assets.special_tokens);
    let render = |roles: &[&str]| {
        let turns = roles.iter().map(|role| json!({"role": role, "content": "a"}));
        template.render(&Map::from_iter([("messages".into(), turns.collect())])).unwrap_or_default()
    };
    let turns = render(&["system", "user"]) + &render(&["user", "assistant", "user"]);
    let separates_turns = |text: &str| {
        text.starts_with(['<', '[']) && turns.contains(text) && !ThinkTags::is_tag(text)
    };
    let control = added.iter().filter(|token| token.special || separates_turns(&token.content));
    Some(control.map(|token| token.content.clone()).collect())
}

impl Chat {
    pub fn new(assets: &TextAssets, added: &[AddedToken]) -> Option<Self> {
        let markers = Arc::new(Markers::new(control_tokens(assets, added)?));
        let build = |source: &String| Template::new(source, &assets.special_tokens, &markers);
        let template = build(assets.chat_template.as_ref()?);
        let for_tools = assets.tool_template.as_ref().map(build);
        let probe = |template: &Template, roles: &[&str], tools: Value| {
            let turns =
                roles.iter().map(|role| json!({"role": role, "content": format!("{role} speaks")}));
            template
                .render(&Map::from_iter([
                    ("messages".into(), turns.collect()),
                    ("tools".into(), tools),
                ]))
                .ok()
        };
        let has_system = probe(&template, &["system", "user"], Value::Null)
            .is_some_and(|text| text.contains("system speaks"));

        let tooled = for_tools.as_ref().unwrap_or(&template);
        let parameters = Some(json!({"type": "object", "properties": {}}));
        let tool =
            Tool { name: "f".into(), description: Some("f".into()), parameters, is_strict: false };
        let shows_tools = probe(tooled, &["user"], json!([tool_value(&tool)]))
            != probe(tooled, &["user"], Value::Null);
        // Bare JSON is the likeliest way for a model whose template names no known one.
        let format = ToolFormat::of(&tooled.source).or(shows_tools.then_some(ToolFormat::Llama));
        let renders = |calls: usize| {
            let call = ToolCall { id: "a".repeat(9), name: "f".into(), arguments: json!({}) };
            let turns = [("user", 0), ("assistant", calls)].map(|(role, calls)| Message {
                role: role.into(),
                tool_calls: vec![call.clone(); calls],
                ..Message::default()
            });
            let turns = turns.map(|turn| message_value(turn, ToolFormat::Tagged));
            tooled.render(&Map::from_iter([("messages".into(), turns.into())])).is_ok()
        };
        let takes_parallel = renders(2) || !renders(1);
        Some(Self { markers, template, for_tools, has_system, takes_parallel, format })
    }

    pub fn mentions(&self, word: &str) -> bool {
        self.template.source.contains(word)
    }

    pub fn render(&self, conversation: &Conversation) -> Result<Prompt, TextError> {
        let rendered = self.render_as_given(conversation);
        let mut calls = conversation.messages.iter().flat_map(|message| &message.tool_calls);
        if rendered.is_ok() || calls.all(|call| call.arguments.is_object()) {
            return rendered;
        }
        // A call that was cut off comes back with every later turn, and some templates take only objects.
        let mut conversation = conversation.clone();
        let calls = conversation.messages.iter_mut().flat_map(|message| &mut message.tool_calls);
        for call in calls.filter(|call| !call.arguments.is_object()) {
            call.arguments = json!({"arguments": call.arguments});
        }
        self.render_as_given(&conversation)
    }

    fn render_as_given(&self, conversation: &Conversation) -> Result<Prompt, TextError> {
        let Conversation { tools, turn, .. } = conversation;
        let has_calls = conversation.messages.iter().any(|message| !message.tool_calls.is_empty());
        let for_tools = self.for_tools.as_ref().filter(|_| has_calls || !tools.is_empty());
        let template = for_tools.unwrap_or(&self.template);
        let format = self.format.unwrap_or(ToolFormat::Tagged);

        let mut messages = conversation.messages.clone();
        for message in messages.iter_mut().filter(|message| message.role == "developer") {
            if !["'developer'", "\"developer\""].iter().any(|role| template.source.contains(role)) {
                message.role = "system".into();
            }
        }
        let mut tools = Vec::from_iter(tools.iter().map(tool_value));
        let has_results = messages.iter().any(|message| message.role == "tool");
        if self.format.is_none() && (has_calls || has_results || !tools.is_empty()) {
            messages =
                spell_out(messages, &std::mem::take(&mut tools), self.has_system, &self.markers);
        }
        if !self.takes_parallel {
            messages = messages.into_iter().flat_map(one_call_each).collect();
        }
        if let (Turn::Continued, Some(last)) = (turn, messages.last_mut()) {
            last.content += CONTINUE_HERE;
        }

        let mut variables = conversation.variables.clone();
        variables.entry("documents").or_insert(Value::Null);
        variables.insert(
            "messages".into(),
            messages.into_iter().map(|m| message_value(m, format)).collect(),
        );
        variables.insert("tools".into(), Some(tools).filter(|tools| !tools.is_empty()).into());
        variables.insert("add_generation_prompt".into(), (*turn == Turn::New).into());
        let mut text = template.render(&variables)?;
        let thinking = match turn {
            Turn::Continued => {
                cut_at_continuation(&mut text)?;
                Thinking::within(
                    &template.source,
                    conversation.messages.last().map_or("", |last| &last.content),
                )
            }
            Turn::New | Turn::Closed => Thinking::after(&template.source, &text),
        };
        Ok(Prompt { marked: text, markers: Arc::clone(&self.markers), thinking, format })
    }
}

fn cut_at_continuation(text: &mut String) -> Result<(), TextError> {
    let lost = || TextError::Template("it leaves out the message that is to be continued".into());
    let at = text.rfind(CONTINUE_HERE.trim()).ok_or_else(lost)?;
    // A template that trims the marker would have trimmed the message.
    let is_trimmed = !text[at..].starts_with(CONTINUE_HERE);
    text.truncate(if is_trimmed { text[..at].trim_end().len() } else { at });
    Ok(())
}

fn one_call_each(mut message: Message) -> impl Iterator<Item = Message> {
    let later = message.tool_calls.split_off(message.tool_calls.len().min(1));
    let alone =
        |call| Message { role: "assistant".into(), tool_calls: vec![call], ..Message::default() };
    [message].into_iter().chain(later.into_iter().map(alone))
}

fn tool_value(tool: &Tool) -> Value {
    let mut function = Map::from_iter([("name".into(), tool.name.clone().into())]);
    function.extend(tool.description.clone().map(|text| ("description".into(), text.into())));
    function.extend(tool.parameters.clone().map(|schema| ("parameters".into(), schema)));
    json!({"type": "function", "function": function})
}

/// Templates test for keys, so a field that is empty is left out.
fn message_value(message: Message, format: ToolFormat) -> Value {
    // A conversation may have begun with another model, whose ids Mistral's templates refuse.
    let usable = |id: String| {
        let is_picky = matches!(format, ToolFormat::MistralList | ToolFormat::MistralNamed);
        if is_picky && !matches!(id.len(), 0 | 9) {
            format.call_id(Digest::of("call", [id]))
        } else {
            id
        }
    };
    let Message { role, content, name, reasoning, tool_calls, tool_call_id } = message;
    let mut value = json!({"role": role, "content": content});
    for (key, text) in [
        ("name", name),
        ("reasoning_content", reasoning.clone()),
        ("thinking", reasoning),
        ("tool_call_id", usable(tool_call_id)),
    ] {
        if !text.is_empty() {
            value[key] = text.into();
        }
    }
    let call = |ToolCall { id, name, arguments }| json!({"id": usable(id), "type": "function", "function": {"name": name, "arguments": arguments}});
    if !tool_calls.is_empty() {
        value["tool_calls"] = tool_calls.into_iter().map(call).collect();
    }
    value
}

/// Writes tools, calls and results into the messages' text, for a template that knows none of them.
fn spell_out(
    messages: Vec<Message>,
    tools: &[Value],
    has_system: bool,
    markers: &Markers,
) -> Vec<Message> {
    let tags =
        |name| [format!("<{name}>"), format!("</{name}>")].map(|tag| markers.mark(&tag, &[]));
    let [open_call, close_call] = tags("tool_call");
    let [open_response, close_response] = tags("tool_response");
    let [open_tools, close_tools] = tags("tools");
    let style = Style::default();
    let mut plain = Vec::<Message>::new();
    let mut follows_result = false;
    for mut message in messages {
        for ToolCall { name, arguments, .. } in std::mem::take(&mut message.tool_calls) {
            let call = style.dumps(&json!({"name": name, "arguments": arguments}));
            let gap = if message.content.is_empty() { "" } else { "\n" };
            message.content += &format!("{gap}{open_call}\n{call}\n{close_call}");
        }
        let is_result = message.role == "tool";
        if is_result {
            message.role = "user".into();
            message.content = format!("{open_response}\n{}\n{close_response}", message.content);
        }
        match plain.last_mut().filter(|_| is_result && follows_result) {
            Some(last) => last.content += &format!("\n{}", message.content),
            None => plain.push(message),
        }
        follows_result = is_result;
    }
    if tools.is_empty() {
        return plain;
    }
    let listed = Vec::from_iter(tools.iter().map(|tool| style.dumps(tool))).join("\n");
    let guide = format!(
        "You can call these functions:\n{open_tools}\n{listed}\n{close_tools}\n\nWhere one of them is needed, \
         reply with a call in this form:\n{open_call}\n{{\"name\": \"function_name\", \"arguments\": \
         {{\"parameter\": \"value\"}}}}\n{close_call}\nOtherwise reply in plain words."
    );
    match plain.first_mut() {
        Some(first) if first.role == "system" => first.content += &format!("\n\n{guide}"),
        Some(first) if !has_system => first.content.insert_str(0, &format!("{guide}\n\n")),
        _ => {
            plain.insert(0, Message { role: "system".into(), content: guide, ..Message::default() })
        }
    }
    plain
}
