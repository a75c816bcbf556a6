//! How a model marks its reasoning and its tool calls, as far as its template shows.

pub(crate) const THOUGHT: [&str; 2] = ["<think>", "</think>"];

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ToolFormat {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`, as Qwen does.
    Tagged,
    /// `{"name": …, "parameters": …}` as the whole answer, perhaps behind `<|python_tag|>`.
    Llama,
    /// `[TOOL_CALLS] [{"name": …, "arguments": …}]`.
    MistralList,
    /// `[TOOL_CALLS]name[ARGS]{…}`.
    MistralNamed,
}

impl ToolFormat {
    /// The format that a template teaches, if it is a known one.
    pub(crate) fn of(template: &str) -> Option<Self> {
        let has = |text| template.contains(text);
        if has("[TOOL_CALLS]") {
            Some(if has("[ARGS]") { Self::MistralNamed } else { Self::MistralList })
        } else if has("<tool_call>") {
            Some(Self::Tagged)
        } else {
            (has("ipython") && has("parameters")).then_some(Self::Llama)
        }
    }

    /// What announces a call.
    pub(crate) fn mark(self) -> &'static str {
        match self {
            Self::Tagged => "<tool_call>",
            Self::Llama => "<|python_tag|>",
            Self::MistralList | Self::MistralNamed => "[TOOL_CALLS]",
        }
    }

    /// An id for a call, from random bits. Mistral's templates take nine letters or digits.
    pub fn call_id(self, digest: tandem_domain::Digest) -> String {
        let digits = digest.to_string();
        match self {
            Self::MistralList | Self::MistralNamed => digits[..9].into(),
            Self::Tagged | Self::Llama => format!("call_{}", &digits[..24]),
        }
    }
}

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Thinking {
    /// It does not.
    #[default]
    Never,
    /// It does if it begins with `<think>`.
    Maybe,
    /// The prompt ends inside it.
    Begun,
}

impl Thinking {
    /// For the answer that continues `message`.
    pub(crate) fn within(template: &str, message: &str) -> Self {
        let [open, close] = THOUGHT;
        let is_open = message.trim_start().starts_with(open) && !message.contains(close);
        if is_open && template.contains(close) { Self::Begun } else { Self::Never }
    }

    /// For the answer to `prompt`, which `template` wrote.
    pub(crate) fn after(template: &str, prompt: &str) -> Self {
        let [open, close] = THOUGHT;
        match prompt.trim_end() {
            _ if !template.contains(open) && !template.contains(close) => Self::Never,
            end if end.ends_with(open) => Self::Begun,
            end if end.ends_with(close) => Self::Never,
            _ => Self::Maybe,
        }
    }
}
