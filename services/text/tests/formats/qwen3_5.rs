//! Qwen3.5, which reasons before the calls of Qwen3-Coder.

use tandem_text::Tokenizer;

use crate::model::{self, EOS, Request, reply, tools};
use crate::qwen_coder;

const CALL: &str =
    "<tool_call>\n<function=tide>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>";
const READ: [&str; 2] = ["tide", r#"{"n": 1}"#];

fn tokenizer() -> Tokenizer {
    let opening = r"{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}";
    let template = qwen_coder::TEMPLATE.to_owned() + opening;
    let tags = ["<think>", "</think>", "<tool_call>", "</tool_call>"];
    model::tokenizer_with_unflagged(&template, &["<|user|>", "<|assistant|>"], &tags)
}

#[test]
fn required_calls_follow_the_reasoning_that_the_prompt_opens_unless_it_is_off() {
    let tokenizer = tokenizer();
    assert_eq!(tokenizer.thinking_switch(), Some("enable_thinking"));
    let request = Request { is_required: true, ..Request::new(&tokenizer, tools()) };
    let text = format!("Hm.\n</think>\n\n{CALL}\n{CALL}");
    assert_eq!(request.read(&text), reply("Hm.", "", &[READ, READ]));
    let grammar = request.constrained();
    assert!(grammar.allows(&text) && !grammar.allows(CALL) && !grammar.allows("Hm.</think>No."));

    let request = request.clone().with_variable("enable_thinking", false.into());
    assert_eq!(request.read(CALL), reply("", "", &[READ]));
    assert!(request.constrained().allows(CALL) && !request.constrained().allows(&text));
}

#[test]
fn a_call_in_reasoning_counts_only_if_it_ends_the_answer() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools());
    let unclosed = format!("Hm.\n\n{CALL}\n{CALL}{EOS}");
    assert_eq!(request.read(&unclosed), reply("Hm.", "", &[READ, READ]));
    let drafted = format!("Like {CALL}?");
    let text = format!("{drafted}\n</think>\n\n{CALL}{EOS}");
    assert_eq!(request.read(&text), reply(&drafted, "", &[READ]));
    let mention = "Is <tool_call> needed?";
    assert_eq!(request.read(&format!("{mention}{EOS}")), reply(mention, "", &[]));

    let single = Request { is_parallel: false, ..request.clone() };
    assert_eq!(single.read(&unclosed), reply("Hm.", "", &[READ]));
    // No grammar holds reasoning, so none lets an answer end in it.
    assert!(!request.with_strict_tools().constrained().allows(&format!("Hm.\n\n{CALL}")));
    let without_tools = Request::new(&tokenizer, Vec::new());
    assert!(without_tools.read(&unclosed).calls.is_empty());
}
