//! SmolLM3 and Qwen3, which share `<think>` and `<tool_call>`.

use serde_json::json;
use tandem_text::Message;

use crate::model::{Request, call, reply, say, tokenizer, tool, tools};

/// As SmolLM3's own, it prints tools as Python does, and shows no message's calls.
const SMOL: &str = "\
{%- for tool in (tools or [])[:] %}<tool_call> takes {{ tool.function | string }}{% endfor %}
{%- for m in messages %}|{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}
{{- '<think>\\n\\n</think>\\n' if enable_thinking is false }}";

const CALL: &str = "<tool_call>\n{\"name\": \"tide\", \"arguments\": {\"n\": 1}}\n</tool_call>";

#[test]
fn a_template_that_shows_no_calls_gets_them_in_the_message() {
    let tokenizer = tokenizer(SMOL, &[]);
    let mut request = Request::new(&tokenizer, Vec::new());
    let tool_calls = vec![call("a", "tide", json!({"n": 1}))];
    request.conversation.messages.push(Message { tool_calls, ..say("assistant", "Wait.") });
    request.conversation.messages.push(say("tool", "high"));
    assert_eq!(request.prompt().text(), format!("|?|Wait.\n{CALL}|high"));
}

#[test]
fn a_tool_is_printed_as_python_prints_a_dict() {
    let tokenizer = tokenizer(SMOL, &[]);
    let schema = json!({"title": "it's\n\"é\"", "enum": [null, true, 2.0, "l'eau"]});
    let want = r#"{'name': 'f', 'parameters': {'title': 'it\'s\n"é"', 'enum': [None, True, 2.0, "l'eau"]}}"#;
    let text = Request::new(&tokenizer, vec![tool("f", schema)]).prompt().text();
    assert_eq!(text, format!("<tool_call> takes {want}|?"));
}

#[test]
fn reasoning_is_opened_by_the_model_or_by_the_prompt_or_is_off() {
    let want = reply("Hm.", "", &[["tide", "{\"n\": 1}"]]);
    let smol = tokenizer(SMOL, &[]);
    let request = Request::new(&smol, tools());
    assert_eq!(request.read(&format!("<think>\nHm.\n</think>\n{CALL}")), want);
    let request = request.with_variable("enable_thinking", false.into());
    assert_eq!(request.read("<think>"), reply("", "<think>", &[]));

    let opening = tokenizer("<tool_call>{{ messages[0].content }}{{ '<think>\\n' }}", &[]);
    let request = Request { is_required: true, ..Request::new(&opening, tools()) };
    let text = format!("Hm.\n</think>\n\n{CALL}");
    assert_eq!(request.read(&text), want);
    assert!(request.constrained().allows(&text) && !request.constrained().allows(CALL));
}

#[test]
fn only_a_variable_that_changes_the_prompt_is_a_switch() {
    for (template, want) in [
        ("{{ '<think></think>' if enable_thinking is false }}", Some("enable_thinking")),
        ("{{ 'Think first.' if thinking }}", Some("thinking")),
        ("Draft your thinking. {{ messages[0].thinking }}", None),
    ] {
        assert_eq!(crate::model::tokenizer(template, &[]).thinking_switch(), want);
    }
}
