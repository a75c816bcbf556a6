//! How a model marks its reasoning and its tool calls, as far as its template shows.

/// What a model writes before and after its reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThinkTags {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
}

impl ThinkTags {
    /// As Qwen and DeepSeek write them.
    pub const ANGLE: Self = Self { open: "<think>", close: "</think>" };
    /// As Mistral does.
    pub const SQUARE: Self = Self { open: "[THINK]", close: "[/THINK]" };
    const ALL: [Self; 2] = [Self::SQUARE, Self::ANGLE];

    pub(crate) fn is_tag(text: &str) -> bool {
        Self::ALL.iter().any(|tags| text == tags.open || text == tags.close)
    }

    fn of(template: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|tags| template.contains(tags.open) || template.contains(tags.close))
    }
}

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
    /// It does if it begins with the opening tag.
    Maybe(ThinkTags),
    /// The prompt ends inside it.
    Begun(ThinkTags),
}

impl Thinking {
    /// For the answer that continues `message`.
    pub(crate) fn within(template: &str, message: &str) -> Self {
        let is_open = |tags: &ThinkTags| {
            message.trim_start().starts_with(tags.open) && !message.contains(tags.close)
        };
        ThinkTags::of(template).filter(is_open).map_or(Self::Never, Self::Begun)
    }

    /// For the answer to `prompt`, which `template` wrote.
    pub(crate) fn after(template: &str, prompt: &str) -> Self {
        match (ThinkTags::of(template), prompt.trim_end()) {
            (Some(tags), end) if end.ends_with(tags.open) => Self::Begun(tags),
            (Some(tags), end) if !end.ends_with(tags.close) => Self::Maybe(tags),
            _ => Self::Never,
        }
    }
}
