//! The tokens of the families that write their tool calls as one section: DeepSeek and Kimi K2.

use crate::conversation::is_function_name;

/// What DeepSeek's templates write around the results of calls.
const RESULT_TOKENS: [&str; 4] = [
    "<｜tool▁outputs▁begin｜>",
    "<｜tool▁outputs▁end｜>",
    "<｜tool▁output▁begin｜>",
    "<｜tool▁output▁end｜>",
];

pub(crate) const JSON_FENCE: &str = "```json";
const KIMI_NAMESPACE: &str = "functions.";

/// What stands between a call's opening token and its arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Head {
    /// `function`, the separator and the name. The arguments are in a Markdown code fence.
    Fenced,
    /// The name and the separator.
    Named,
    /// The id `functions.NAME:INDEX` and the separator.
    Indexed,
}

/// A section is its opening token, calls between their own two tokens, and its closing token.
#[derive(Debug)]
pub(crate) struct SectionSyntax {
    pub section_open: &'static str,
    pub section_close: &'static str,
    pub call_open: &'static str,
    pub call_close: &'static str,
    pub separator: &'static str,
    pub head: Head,
}

pub(crate) const DEEPSEEK_V3: SectionSyntax = SectionSyntax {
    section_open: "<｜tool▁calls▁begin｜>",
    section_close: "<｜tool▁calls▁end｜>",
    call_open: "<｜tool▁call▁begin｜>",
    call_close: "<｜tool▁call▁end｜>",
    separator: "<｜tool▁sep｜>",
    head: Head::Fenced,
};

pub(crate) const DEEPSEEK_V3_1: SectionSyntax = SectionSyntax { head: Head::Named, ..DEEPSEEK_V3 };

pub(crate) const KIMI_K2: SectionSyntax = SectionSyntax {
    section_open: "<|tool_calls_section_begin|>",
    section_close: "<|tool_calls_section_end|>",
    call_open: "<|tool_call_begin|>",
    call_close: "<|tool_call_end|>",
    separator: "<|tool_call_argument_begin|>",
    head: Head::Indexed,
};

/// Whether `token` is one of those that delimit calls or their results, in any of these families.
pub(crate) fn is_delimiter(token: &str) -> bool {
    [DEEPSEEK_V3, KIMI_K2].iter().any(|syntax| syntax.tokens().contains(&token))
        || RESULT_TOKENS.contains(&token)
}

/// The id of a call to `name` that has `index` calls before it in the conversation.
pub(crate) fn indexed_id(name: &str, index: &str) -> String {
    format!("{KIMI_NAMESPACE}{name}:{index}")
}

impl SectionSyntax {
    pub fn tokens(&self) -> [&'static str; 5] {
        [self.section_open, self.section_close, self.call_open, self.call_close, self.separator]
    }

    /// The head of a call to `name`, which only Kimi gives its `id`.
    pub fn write_head(&self, name: &str, id: &str, separator: &str) -> String {
        match self.head {
            Head::Fenced => format!("function{separator}{name}\n{JSON_FENCE}\n"),
            Head::Named => format!("{name}{separator}"),
            Head::Indexed => format!("{id}{separator}"),
        }
    }

    /// What stands between a call's arguments and its closing token.
    pub fn tail(&self) -> &'static str {
        if self.head == Head::Fenced { "\n```" } else { "" }
    }

    pub fn between_calls(&self) -> &'static str {
        if self.head == Head::Fenced { "\n" } else { "" }
    }

    /// The function that a head names. Models vary the white space, and leave out the fence or `functions.`.
    pub fn read_head<'a>(&self, head: &'a str) -> Option<&'a str> {
        let (before, after) = head.split_once(self.separator)?;
        let before = before.trim();
        let after = after.trim();
        let name = match self.head {
            Head::Fenced => after.strip_suffix(JSON_FENCE).unwrap_or(after).trim_end_matches('`'),
            Head::Named | Head::Indexed if !after.is_empty() => return None,
            Head::Named => before,
            Head::Indexed => {
                let (name, _index) = before.rsplit_once(':')?;
                name.strip_prefix(KIMI_NAMESPACE).unwrap_or(name)
            }
        };
        Some(name.trim_end()).filter(|name| is_function_name(name))
    }
}
