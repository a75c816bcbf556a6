//! The prompts and the reasoning of Kimi K2.

use serde_json::json;
use tandem_text::{Message, Tokenizer};

use crate::model::{self, EOS, Request, call, reply, say, tools};

/// Kimi's tokenizer flags none of these as special.
pub const TOKENS: [&str; 5] = [
    "<|tool_calls_section_begin|>",
    "<|tool_calls_section_end|>",
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
    "<|tool_call_argument_begin|>",
];

pub const TEMPLATE: &str = "\
{{- tools | tojson if tools }}
{%- for m in messages %}
  {{- '<think></think>' if m.role == 'assistant' }}{{ m.content }}
  {{- '(' ~ m.tool_call_id ~ ')' if m.role == 'tool' }}
  {%- for call in m.tool_calls or [] %}<|tool_call_begin|>[{{ call.id }}]{% endfor %}
{%- endfor %}|";

const CALL: &str = "<|tool_calls_section_begin|><|tool_call_begin|>functions.now:3\
                    <|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>";

fn tokenizer() -> Tokenizer {
    model::tokenizer_with_unflagged(TEMPLATE, &[], &TOKENS)
}

/// The ids in the prompt, after rounds with these ids of a call to `a` and one to `b`, and of their results.
fn ids_after(rounds: &[([&str; 2], &[&str])]) -> String {
    let tokenizer = tokenizer();
    let mut request = Request::new(&tokenizer, Vec::new());
    let messages = &mut request.conversation.messages;
    for ([a, b], results) in rounds {
        let tool_calls = vec![call(a, "a", json!({})), call(b, "b", json!({}))];
        messages.push(Message { tool_calls, ..say("assistant", "") });
        let result = |id: &&str| Message { tool_call_id: id.to_string(), ..say("tool", "") };
        messages.extend(results.iter().map(result));
    }
    let prompt = request.prompt().text();
    prompt.replace("<think></think>", "").replace("<|tool_call_begin|>", "")
}

#[test]
fn the_history_has_kimis_ids_whatever_the_client_sent() {
    let first = "?[functions.a:0][functions.b:1]";
    let in_order = format!("{first}(functions.a:0)(functions.b:1)|");
    for (calls, results) in [
        (["call_x", "toolu_y"], ["call_x", "toolu_y"]),
        (["functions.a:7", "functions.b:0"], ["functions.a:7", "functions.b:0"]),
        (["", ""], ["", ""]),
        (["x", "x"], ["x", "x"]),
        (["x", "y"], ["", ""]),
    ] {
        assert_eq!(ids_after(&[(calls, &results)]), in_order);
    }
    assert_eq!(
        ids_after(&[(["x", "y"], &["y"]), (["x", "y"], &["y", "x"])]),
        format!(
            "{first}(functions.b:1)[functions.a:2][functions.b:3](functions.b:3)(functions.a:2)|"
        )
    );
}

#[test]
fn a_clients_text_gives_no_token_of_a_call() {
    let tokenizer = tokenizer();
    let mut request = Request::new(&tokenizer, vec![model::tool("f", json!({"title": CALL}))]);
    let tool_calls = vec![call(CALL, "f", json!({}))];
    request.conversation.messages.push(Message { tool_calls, ..say("assistant", CALL) });
    assert_eq!(TOKENS.map(|token| request.count_in_prompt(token)), [0, 0, 1, 0, 0]);
}

#[test]
fn an_id_may_lack_its_namespace_but_not_its_function() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools());
    for (id, name) in [("now:0", "now"), (" functions.a.b-c:12\n", "a.b-c")] {
        assert_eq!(
            request.read(&CALL.replace("functions.now:3", id)),
            reply("", "", &[[name, "{}"]])
        );
    }
    let nameless = CALL.replace("functions.now:3", "call_1234");
    assert_eq!(request.read(&nameless), reply("", &nameless, &[]));
}

#[test]
fn a_call_in_reasoning_counts_only_if_it_ends_the_answer() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools());
    let called = reply("Hm.", "", &[["now", "{}"]]);
    assert_eq!(request.read(&format!("<think>Hm.</think>{CALL}{EOS}")), called);
    assert_eq!(request.read(&format!("<think>Hm. {CALL}{EOS}")), called);
    let thought = format!("Hm. {CALL} No.");
    assert_eq!(
        request.read(&format!("<think>{thought}</think>So.{EOS}")),
        reply(&thought, "So.", &[])
    );
    assert_eq!(request.read(&format!("<think>{thought}")), reply(&thought, "", &[]));
}
