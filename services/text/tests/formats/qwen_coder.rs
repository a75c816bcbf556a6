//! Qwen3-Coder.

use serde_json::{Value, json};
use tandem_text::Tokenizer;

use crate::glm::{satisfies_the_schema, tools, valid_arguments, with_all_required};
use crate::model::{self, EOS, Request, reply};

pub const TEMPLATE: &str = "\
{%- if tools %}Use <tool_call>, <function=name> and <parameter=key> for {{ tools | tojson }}{% endif %}
{%- for m in messages %}<|user|>{{ m.content }}{% endfor %}<|assistant|>";

fn tokenizer() -> Tokenizer {
    model::tokenizer(TEMPLATE, &["<|user|>", "<|assistant|>"])
}

fn call_with(key: &str, value: &str) -> String {
    format!(
        "<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
    )
}

/// Values whose newlines and tags are their own, and Python's word for null.
fn texts() -> impl Iterator<Item = (&'static str, &'static str, Value)> {
    let texts = ["\n", "\n\n  indented\n", "a\n</param\n</function>\n<parameter=b>"];
    let list = ("list", "[\"</parameter>\"]", json!(["</parameter>"]));
    texts.into_iter().map(|text| ("text", text, json!(text))).chain([
        list,
        ("note", "None", Value::Null),
        ("text", "None", json!("None")),
    ])
}

#[test]
fn the_schema_gives_each_value_its_type() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools());
    let python = [("flag", "True", json!(true))];
    for (key, text, want) in valid_arguments().into_iter().chain(texts()).chain(python) {
        let reply = request.read(&call_with(key, text));
        let arguments: Value = serde_json::from_str(&reply.calls[0][1]).unwrap();
        assert_eq!((arguments, &*reply.content), (json!({key: want}), ""));
    }
}

#[test]
fn calls_are_found_also_without_their_outer_tags_or_newlines() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools());
    let text = "Wait.\n\n<function=f><parameter=text>a</parameter><parameter=count>1</parameter>\
                </function>\n<tool_call>\n<function=now>\n</function>\n</tool_call>\n\
                <function=now>\n</function>\n</tool_call>";
    let calls = [["f", r#"{"text": "a", "count": 1}"#], ["now", "{}"], ["now", "{}"]];
    assert_eq!(request.read(text), reply("", "Wait.", &calls));
    let single = Request { is_parallel: false, ..request };
    assert_eq!(single.read(text), reply("", "Wait.", &calls[..1]));
}

#[test]
fn a_cut_off_or_malformed_call_is_content_or_incomplete_json() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools());
    for text in
        ["Write <function=f> to call.", "<tool_call>\n<function=f", "<tool_call>{}", "<function=>"]
    {
        assert_eq!(request.read(text), reply("", text, &[]));
    }
    let start = "<tool_call>\n<function=f>\n<parameter=text>\na";
    for (rest, arguments) in [
        ("\n</param", r#"{"text": "a\n</param"#),
        ("\n</parameter>\n", r#"{"text": "a""#),
        (&format!("\n</parameter>\n{EOS}"), r#"{"text": "a"}"#),
        ("\n</parameter>\n</function>\n</tool", r#"{"text": "a"}"#),
    ] {
        assert_eq!(request.read(&format!("{start}{rest}")), reply("", "", &[["f", arguments]]));
    }
}

#[test]
fn a_call_is_held_to_its_schema_when_required_or_strict() {
    let tokenizer = tokenizer();
    for is_required in [true, false] {
        let request = Request { is_required, ..Request::new(&tokenizer, tools()) };
        let request = request.with_strict_tools();
        let grammar = request.constrained();
        for (key, text, _) in valid_arguments().into_iter().chain(texts()) {
            assert!(grammar.allows(&call_with(key, text)), "{key}: {text}");
        }
        for (key, text) in [("count", "many"), ("unit", "m"), ("short", "abcd"), ("size", "3")] {
            let call = call_with(key, text);
            let bare = call.trim_start_matches("<tool_call>\n");
            assert!(!grammar.allows(&call) && !grammar.allows(bare), "{key}: {text}");
        }
        assert!(grammar.allows(&[call_with("unit", "ft"), call_with("count", "1")].join("\n")));
        assert_eq!(grammar.allows("No <need>."), !is_required);
    }
}

#[test]
fn whatever_the_grammar_allows_is_read_as_arguments_that_satisfy_the_schema() {
    let tokenizer = tokenizer();
    let request = Request { is_required: true, ..Request::new(&tokenizer, with_all_required()) };
    let grammar = request.constrained();
    let tags = ["\n</parameter>", "\n</function>", "\n</tool_call>", ">", "\n", EOS];
    let phrases = [&tags[..], &["\"", "\\", "[", "]", "}", "3", " ", "null", "true"]].concat();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..30 {
        let reply = grammar.random_reply(&phrases, &mut rng);
        assert!(reply.content.is_empty() && !reply.calls.is_empty(), "{reply:?}");
        assert!(
            reply.calls.iter().all(|[_, arguments]| satisfies_the_schema(arguments)),
            "{reply:?}"
        );
    }
}
