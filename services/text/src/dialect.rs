//! How a model marks its reasoning and its tool calls, as far as its template shows.

use crate::Turn;
use crate::harmony::tokens::CHANNEL;
use crate::section_syntax::{self, DEEPSEEK_V3, DEEPSEEK_V3_1, KIMI_K2, SectionSyntax};
use crate::xml_syntax::{self, XmlSyntax};

/// What Granite 3.3 writes around the content that follows its reasoning.
pub(crate) const RESPONSE_OPEN: &str = "<response>";
pub(crate) const RESPONSE_CLOSE: &str = "</response>";

/// Occurs in the templates of Granite alone.
const GRANITE_ROLE: &str = "<|start_of_role|>";

/// What a model writes before and after its reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThinkTags {
    pub(crate) open: &'static str,
    pub(crate) close: &'static str,
    /// The characters that may follow a tag, and belong to no text.
    pub(crate) gap: &'static str,
    /// Whether the model begins its answer with a newline, since the prompt ends in none.
    pub(crate) follows_newline: bool,
    /// Whether the content comes between [`RESPONSE_OPEN`] and [`RESPONSE_CLOSE`].
    pub(crate) wraps_response: bool,
}

impl ThinkTags {
    /// As Qwen, SmolLM3 and DeepSeek write them.
    pub const ANGLE: Self = Self {
        open: "<think>",
        close: "</think>",
        gap: "\n",
        follows_newline: false,
        wraps_response: false,
    };
    /// As Mistral does.
    pub const SQUARE: Self = Self { open: "[THINK]", close: "[/THINK]", ..Self::ANGLE };
    const GLM: Self = Self { follows_newline: true, ..Self::ANGLE };
    const GRANITE_3_2: Self = Self {
        open: "Here is my thought process:",
        close: "Here is my response:",
        gap: " \n",
        ..Self::ANGLE
    };
    const GRANITE_3_3: Self = Self { wraps_response: true, ..Self::ANGLE };
    /// Those that a vocabulary may have as tokens.
    const TOKENS: [Self; 2] = [Self::SQUARE, Self::ANGLE];

    pub(crate) fn is_tag(text: &str) -> bool {
        Self::TOKENS.iter().any(|tags| text == tags.open || text == tags.close)
    }

    fn of(template: &str) -> Option<Self> {
        let has = |text| template.contains(text);
        if has(GRANITE_ROLE) && has(Self::GRANITE_3_2.open) {
            return Some(Self::GRANITE_3_2);
        }
        match Self::TOKENS.into_iter().find(|tags| has(tags.open) || has(tags.close))? {
            Self::ANGLE if has(GRANITE_ROLE) && has(RESPONSE_OPEN) => Some(Self::GRANITE_3_3),
            Self::ANGLE if has(xml_syntax::GLM.key_open) => Some(Self::GLM),
            tags => Some(tags),
        }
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
    /// `<|tool_call|>[{"name": …, "arguments": …}]`. Granite also writes `<tool_call>`, or no mark.
    Granite,
    /// `<tool_call>name<arg_key>…</arg_key><arg_value>…</arg_value></tool_call>`.
    Glm,
    /// `<tool_call><function=name><parameter=…>…</parameter></function></tool_call>`.
    QwenCoder,
    /// `<｜tool▁call▁begin｜>function<｜tool▁sep｜>name`, the arguments in a code fence and
    /// `<｜tool▁call▁end｜>`, in a section. DeepSeek-R1 writes the same.
    DeepSeekV3,
    /// `<｜tool▁call▁begin｜>name<｜tool▁sep｜>{…}<｜tool▁call▁end｜>`, in a section.
    DeepSeekV31,
    /// `<|tool_call_begin|>functions.name:0<|tool_call_argument_begin|>{…}<|tool_call_end|>`, in a section.
    KimiK2,
    /// A message to `functions.name`, as gpt-oss writes it.
    Harmony,
}

impl ToolFormat {
    /// The format with a section that a template teaches. Models that were distilled from DeepSeek-R1 have
    /// its template without its tokens, and never learned its calls.
    pub(crate) fn of_section(template: &str, has_token: impl Fn(&str) -> bool) -> Option<Self> {
        let is_taught = |syntax: SectionSyntax| {
            template.contains(syntax.call_open) && syntax.tokens().into_iter().all(&has_token)
        };
        if is_taught(KIMI_K2) {
            Some(Self::KimiK2)
        } else if template.contains(section_syntax::JSON_FENCE) {
            is_taught(DEEPSEEK_V3).then_some(Self::DeepSeekV3)
        } else {
            is_taught(DEEPSEEK_V3_1).then_some(Self::DeepSeekV31)
        }
    }

    /// Any other format that a template teaches, if it is a known one.
    pub(crate) fn of(template: &str, has_harmony_tokens: bool) -> Option<Self> {
        let has = |text| template.contains(text);
        if has_harmony_tokens && has(CHANNEL) {
            Some(Self::Harmony)
        } else if has(GRANITE_ROLE) && has("<|tool_call|>") {
            Some(Self::Granite)
        } else if has("<tool_call>") && has(xml_syntax::GLM.key_open) {
            Some(Self::Glm)
        } else if has("<tool_call>")
            && has(xml_syntax::QWEN.name_open)
            && has(xml_syntax::QWEN.key_open)
        {
            Some(Self::QwenCoder)
        } else if has("[TOOL_CALLS]") {
            Some(if has("[ARGS]") { Self::MistralNamed } else { Self::MistralList })
        } else if has("<tool_call>") {
            Some(Self::Tagged)
        } else {
            (has("ipython") && has("parameters")).then_some(Self::Llama)
        }
    }

    /// The texts that announce a call, the usual one first. Harmony has a header instead.
    pub(crate) fn marks(self) -> &'static [&'static str] {
        match self {
            Self::Tagged | Self::Glm => &["<tool_call>"],
            // The model often leaves the first out.
            Self::QwenCoder => &["<tool_call>", xml_syntax::QWEN.name_open],
            Self::Llama => &["<|python_tag|>"],
            Self::MistralList | Self::MistralNamed => &["[TOOL_CALLS]"],
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
            // R1's template opens only a conversation's first section, and the model may follow it.
            Self::DeepSeekV3 | Self::DeepSeekV31 => {
                &[DEEPSEEK_V3.section_open, DEEPSEEK_V3.call_open]
            }
            Self::KimiK2 => &[KIMI_K2.section_open, KIMI_K2.call_open],
            Self::Harmony => &[],
        }
    }

    /// The tokens of its calls, if they come in a section.
    pub(crate) fn section(self) -> Option<&'static SectionSyntax> {
        match self {
            Self::DeepSeekV3 => Some(&DEEPSEEK_V3),
            Self::DeepSeekV31 => Some(&DEEPSEEK_V3_1),
            Self::KimiK2 => Some(&KIMI_K2),
            _ => None,
        }
    }

    /// Whether its models are known to make a call without closing their reasoning, as Qwen3.5 and Kimi do.
    pub(crate) fn calls_from_reasoning(self) -> bool {
        matches!(self, Self::QwenCoder | Self::KimiK2)
    }

    /// The tags of its calls, if their arguments are XML.
    pub(crate) fn xml(self) -> Option<&'static XmlSyntax> {
        match self {
            Self::Glm => Some(&xml_syntax::GLM),
            Self::QwenCoder => Some(&xml_syntax::QWEN),
            _ => None,
        }
    }

    /// How an answer begins that is a call with no mark, if the model writes such.
    pub(crate) fn bare_start(self) -> Option<char> {
        match self {
            Self::Llama => Some('{'),
            Self::Granite => Some('['),
            _ => None,
        }
    }

    /// An id for a call, from random bits. Mistral's templates take nine letters or digits.
    pub fn call_id(self, digest: tandem_domain::Digest) -> String {
        let digits = digest.to_string();
        match self {
            Self::MistralList | Self::MistralNamed => digits[..9].into(),
            _ => format!("call_{}", &digits[..24]),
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
    /// The prompt ends in its closing tag, so the answer may begin with the newline after that.
    Ended,
    /// Each of its messages names a channel, and one channel is for reasoning.
    Harmony(Turn),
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
            (Some(tags), _) if tags.follows_newline => Self::Ended,
            _ => Self::Never,
        }
    }
}

/// What a grammar lets follow the reasoning.
#[derive(Clone, Copy)]
pub(crate) enum Ending {
    Call,
    Structure,
    StructureOrCall,
    TextOrCall,
}
