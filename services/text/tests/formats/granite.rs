//! Granite 3.0 to 3.3.

use serde_json::json;
use tandem_text::{Message, Structure, Tokenizer};

use crate::model::{self, Request, call, reply, say, tools};

/// As Granite's own, it shows no message's calls.
const TEMPLATE: &str = "\
{%- if tools %}Call with <|tool_call|>. {% endif %}
{%- if 'citations' in controls %}Cite {{ documents[0].text }}. {% endif %}
{%- for m in messages %}<|start_of_role|>{{ m.role }}<|end_of_role|>{{ m.content }}{% endfor %}";

const CALLS: &str =
    r#"[{"name": "tide", "arguments": {"n": 1}}, {"name": "now", "arguments": {}}]"#;

fn tokenizer(more_source: &str) -> Tokenizer {
    let specials = ["<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"];
    model::tokenizer(&format!("{TEMPLATE}{more_source}"), &specials)
}

#[test]
fn a_list_of_calls_follows_either_mark_or_is_the_whole_answer() {
    let tokenizer = tokenizer("");
    let request = Request::new(&tokenizer, tools());
    let strict = request.clone().with_strict_tools();
    let grammar = strict.constrained();
    for mark in ["<|tool_call|>", "<tool_call>", ""] {
        let text = format!("{mark}{CALLS}");
        assert_eq!(request.read(&text), reply("", "", &[["tide", r#"{"n": 1}"#], ["now", "{}"]]));
        assert!(grammar.allows(&text) && !grammar.allows(&text.replace('1', "true")), "{mark}");
    }
    for text in ["[1] is a note", "[]", r#"[{"name": "Ada", "arguments": {}}]"#, r#"[{"a": 1}]"#] {
        assert_eq!(request.read(text), reply("", text, &[]));
    }
    assert!(grammar.allows("[1] is a note"));
}

#[test]
fn a_required_call_is_marked_and_a_structure_is_never_a_call() {
    let tokenizer = tokenizer("");
    let request = Request { is_required: true, ..Request::new(&tokenizer, tools()) };
    assert!(request.constrained().allows(&format!("<|tool_call|>{CALLS}")));
    assert!(!request.constrained().allows("No."));
    let structure = Some(Structure::Json(json!({"type": "array"}), true));
    let request = Request { structure, is_required: false, ..request };
    assert_eq!(request.read(CALLS), reply("", CALLS, &[]));
}

#[test]
fn earlier_calls_are_written_into_the_message() {
    let tool_calls = vec![call("a", "tide", json!({"n": 1})), call("b", "now", json!({}))];
    let messages =
        vec![Message { tool_calls, ..say("assistant", "") }, say("tool", "<|tool_call|>")];
    for (more_source, role) in [("", "tool"), ("{% set x = 'tool_response' %}", "tool_response")] {
        let tokenizer = tokenizer(more_source);
        let mut request = Request::new(&tokenizer, Vec::new());
        request.conversation.messages = messages.clone();
        let want = format!(
            "<|start_of_role|>assistant<|end_of_role|><|tool_call|>{CALLS}\
             <|start_of_role|>{role}<|end_of_role|><|tool_call|>"
        );
        assert_eq!(request.prompt().text(), want);
        assert_eq!(request.count_in_prompt("<|tool_call|>"), 1);
    }
}

#[test]
fn documents_and_controls_reach_the_template() {
    let tokenizer = tokenizer("");
    let request = Request::new(&tokenizer, Vec::new())
        .with_variable("documents", json!([{"text": "the almanac"}]))
        .with_variable("controls", json!({"citations": true}));
    assert!(request.prompt().text().starts_with("Cite the almanac. "));
}

#[test]
fn phrases_mark_the_reasoning_of_3_2() {
    let tokenizer = tokenizer("{# Here is my thought process: #}");
    let mut request = Request::new(&tokenizer, Vec::new());
    let text = "Here is my thought process:\nHere, hm.\n\nHere is my response: 12";
    assert_eq!(request.read(text), reply("Here, hm.", "12", &[]));
    assert_eq!(request.read("Here is my cat."), reply("", "Here is my cat.", &[]));
    request.structure = Some(Structure::Json(json!({"type": "integer"}), true));
    assert!(request.constrained().allows(text));
}

#[test]
fn the_response_tags_of_3_3_are_no_part_of_the_content() {
    let tokenizer = tokenizer("{# <think></think><response></response> #}");
    for tools in [Vec::new(), tools()] {
        let request = Request::new(&tokenizer, tools);
        let text = "<think>Hm.</think><response>1 < 2</response>";
        assert_eq!(request.read(text), reply("Hm.", "1 < 2", &[]));
        for content in ["Use <response>a </response>\nhere.", "<response></response>"] {
            let text = format!("<think>Hm.</think><response>{content}\n</response>\n");
            assert_eq!(request.read(&text), reply("Hm.", content, &[]));
        }
        assert_eq!(request.read("<think>Hm.</think><r>"), reply("Hm.", "<r>", &[]));
        assert_eq!(request.read("<response>"), reply("", "<response>", &[]));
    }
}

#[test]
fn a_call_may_follow_the_response_tags() {
    let tokenizer = tokenizer("{# <think></think><response></response> #}");
    let text = format!("<think>Hm.</think><response>Wait.</response>\n<|tool_call|>{CALLS}");
    let calls = [["tide", r#"{"n": 1}"#], ["now", "{}"]];
    assert_eq!(Request::new(&tokenizer, tools()).read(&text), reply("Hm.", "Wait.", &calls));
}
