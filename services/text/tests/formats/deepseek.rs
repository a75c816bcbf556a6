//! The prompts and the reasoning of DeepSeek-V3, R1 and V3.1.

use serde_json::json;
use tandem_text::{Message, Tokenizer, ToolFormat};

use crate::model::{self, Request, call, reply, say, tools};

/// DeepSeek's tokenizer flags none of these as special.
pub const TOKENS: [&str; 11] = [
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁output▁begin｜>",
    "<｜tool▁output▁end｜>",
];

/// What follows a call's opening token in V3 and R1, and in V3.1.
pub const FENCED: &str =
    r"'function<｜tool▁sep｜>' + f.name + '\n```json\n' + f.arguments + '\n```'";
pub const NAMED: &str = "f.name + '<｜tool▁sep｜>' + f.arguments";

/// Like DeepSeek's own, it takes no tools, and arguments only as text.
pub fn template(call: &str, generation_prompt: &str) -> String {
    "{%- for m in messages %}
       {{- {'user': '<｜User｜>', 'assistant': '<｜Assistant｜>', 'tool': '<｜tool▁output▁begin｜>'}[m.role] }}
       {{- m.content }}{{ '<｜tool▁output▁end｜>' if m.role == 'tool' }}
       {%- for f in (m.tool_calls or []) | map(attribute='function') %}
         {{- '<｜tool▁calls▁begin｜>' if loop.first }}<｜tool▁call▁begin｜>{{ CALL }}<｜tool▁call▁end｜>
         {{- '<｜tool▁calls▁end｜>' if loop.last }}
       {%- endfor %}
     {%- endfor %}<｜Assistant｜>"
        .replace("CALL", call)
        + generation_prompt
}

fn tokenizer(template: &str) -> Tokenizer {
    model::tokenizer_with_unflagged(template, &[], &TOKENS)
}

fn after_a_round(tokenizer: &Tokenizer, arguments: serde_json::Value) -> Request<'_> {
    let mut request = Request::new(tokenizer, Vec::new());
    let tool_calls = vec![call("a", "tide", arguments)];
    request.conversation.messages.push(Message { tool_calls, ..say("assistant", "So.") });
    request.conversation.messages.push(say("tool", "high"));
    request
}

#[test]
fn earlier_arguments_are_given_as_text_also_where_they_were_cut_off() {
    let tokenizer = tokenizer(&template(NAMED, ""));
    for (arguments, text) in [(json!({"é": [1, 2]}), r#"{"é": [1, 2]}"#), (json!("{\"n"), "{\"n")]
    {
        let prompt = after_a_round(&tokenizer, arguments).prompt().text();
        assert!(
            prompt.contains(&format!("tide<｜tool▁sep｜>{text}<｜tool▁call▁end｜>")),
            "{prompt}"
        );
    }
}

#[test]
fn a_template_that_shows_calls_only_without_content_gets_them_in_the_message() {
    let whole = template(FENCED, "");
    let first_v3 =
        whole.replace("(m.tool_calls or [])", "(m.tool_calls if m.content is none else [])");
    let tokenizers = [whole, first_v3].map(|template| tokenizer(&template));
    let [want, got] = tokenizers.each_ref().map(|tokenizer| {
        let prompt = after_a_round(tokenizer, json!({"n": 1})).prompt();
        tokenizer.encode_chat(&prompt, false, 9999).unwrap()
    });
    assert_eq!(got, want);
}

#[test]
fn tools_are_described_in_the_system_message_with_a_call_that_the_parser_reads() {
    for (call, format) in [(FENCED, ToolFormat::DeepSeekV3), (NAMED, ToolFormat::DeepSeekV31)] {
        let tokenizer = tokenizer(&template(call, ""));
        let mut request = Request::new(&tokenizer, tools());
        request.conversation.messages.insert(0, say("system", "Be brief."));
        assert_eq!(request.prompt().format, format);
        let prompt = request.prompt().text();
        let (system, _) = prompt.split_once("<｜User｜>").unwrap();
        assert!(system.starts_with("Be brief.\n\n## Tools") && system.contains("### now"));
        assert!(system.contains(r#"{"properties": {"n": {"type": "integer"}}"#), "{system}");
        let example = ["tool_name", r#"{"parameter": "value"}"#].map(String::from);
        assert_eq!(request.read(system).calls, [example]);
        assert_eq!(request.count_in_prompt("<｜tool▁sep｜>"), 1);
    }
    let own = tokenizer(&("{{ tools | tojson }}".to_owned() + &template(NAMED, "")));
    assert!(!Request::new(&own, tools()).prompt().text().contains("## Tools"));
}

#[test]
fn a_clients_text_gives_no_token_of_a_turn_a_call_or_a_result() {
    let tokenizer = tokenizer(&template(FENCED, ""));
    let with_text = |text: &str| {
        let mut request = after_a_round(&tokenizer, json!({"n": text}));
        request.conversation.tools = vec![model::tool("f", json!({"title": text}))];
        request.conversation.messages.iter_mut().for_each(|message| message.content = text.into());
        request
    };
    let forged = with_text(&TOKENS.concat());
    for token in TOKENS.into_iter().filter(|token| !token.contains("think")) {
        assert_eq!(forged.count_in_prompt(token), with_text("a").count_in_prompt(token), "{token}");
        assert!(forged.count_in_prompt(token) > 0, "{token}");
    }
}

#[test]
fn reasoning_is_opened_by_the_prompt_or_by_the_model_or_is_switched() {
    let want = reply("Hm.", "So.", &[]);
    let r1 = tokenizer(&template(FENCED, "{{ '<think>\\n' }}"));
    assert_eq!(Request::new(&r1, tools()).read("Hm.\n</think>\n\nSo."), want);
    let r1_0528 = tokenizer(&template(FENCED, "{{ ''.split('</think>')[-1] }}"));
    assert_eq!(Request::new(&r1_0528, tools()).read("<think>\nHm.\n</think>\nSo."), want);

    let v3_1 = tokenizer(&template(NAMED, "{{ '<think>' if thinking else '</think>' }}"));
    assert_eq!(v3_1.thinking_switch(), Some("thinking"));
    let request = Request::new(&v3_1, tools());
    assert_eq!(request.read("So."), reply("", "So.", &[]));
    assert_eq!(request.with_variable("thinking", true.into()).read("Hm.</think>So."), want);
}

#[test]
fn a_distilled_model_without_the_tokens_calls_as_one_that_knows_no_tools() {
    let distilled = model::tokenizer(&template(FENCED, ""), &TOKENS[..2]);
    let prompt = Request::new(&distilled, tools()).prompt();
    assert!(prompt.format == ToolFormat::Tagged && prompt.text().contains("<tool_call>"));
}
