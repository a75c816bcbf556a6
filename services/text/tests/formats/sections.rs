//! The sections of calls that DeepSeek-V3, DeepSeek-V3.1 and Kimi K2 write.

use serde_json::{Value, json};
use tandem_text::{InputForm, Structure, Tokenizer, Tool};

use crate::model::{EOS, Request, reply, tokenizer, tokenizer_with_unflagged, tool, tools};
use crate::{deepseek, kimi};

const TIDE: [&str; 2] = ["tide", r#"{"n": 1}"#];
const NOW: [&str; 2] = ["now", "{}"];

struct Family {
    tokenizer: Tokenizer,
    open: &'static str,
    /// With `NAME` and `ARGUMENTS` to fill in.
    call: &'static str,
    between: &'static str,
    close: &'static str,
}

impl Family {
    fn call(&self, [name, arguments]: [&str; 2]) -> String {
        self.call.replace("NAME", name).replace("ARGUMENTS", arguments)
    }

    fn section(&self, calls: &[[&str; 2]]) -> String {
        let calls = Vec::from_iter(calls.iter().map(|call| self.call(*call)));
        format!("{}{}{}", self.open, calls.join(self.between), self.close)
    }

    fn request(&self) -> Request<'_> {
        Request::new(&self.tokenizer, tools())
    }
}

fn families() -> [Family; 3] {
    let v3 = deepseek::template(deepseek::FENCED, "");
    let v3_1 = deepseek::template(deepseek::NAMED, "");
    [
        Family {
            tokenizer: tokenizer_with_unflagged(&v3, &[], &deepseek::TOKENS),
            open: "<｜tool▁calls▁begin｜>",
            call: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
            between: "\n",
            close: "<｜tool▁calls▁end｜>",
        },
        Family {
            // Some conversions flag the tokens as special.
            tokenizer: tokenizer(&v3_1, &deepseek::TOKENS),
            open: "<｜tool▁calls▁begin｜>",
            call: "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>",
            between: "",
            close: "<｜tool▁calls▁end｜>",
        },
        Family {
            tokenizer: tokenizer_with_unflagged(kimi::TEMPLATE, &[], &kimi::TOKENS),
            open: "<|tool_calls_section_begin|>",
            call: "<|tool_call_begin|>functions.NAME:12<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
            between: "",
            close: "<|tool_calls_section_end|>",
        },
    ]
}

#[test]
fn calls_are_read_between_the_text_around_their_section() {
    for family in families() {
        let quoting = json!({"s": family.section(&[NOW]) + "\"} `", "t": [{}]}).to_string();
        let calls = [TIDE, ["to_json", &quoting], ["function", "{\n  \"a\": 1\n}"]];
        let text = format!("So.\n\n{}\nDone.{EOS}", family.section(&calls));
        assert_eq!(family.request().read(&text), reply("", "So.Done.", &calls));
        let single = Request { is_parallel: false, ..family.request() };
        assert_eq!(single.read(&text), reply("", "So.", &[TIDE]));
    }
}

#[test]
fn white_space_may_be_added_and_the_sections_tokens_or_empty_arguments_left_out() {
    for family in families() {
        let request = family.request();
        let whole = family.section(&[TIDE, NOW]);
        let spaced = whole.replace('<', "\n <").replace('>', "> \n").trim_end().into();
        let bare = family.call(TIDE) + &family.call(NOW);
        for text in [spaced, bare, whole.replace("{}", ""), whole.replace("```json", "```")] {
            assert_eq!(request.read(&(text + EOS)), reply("", "", &[TIDE, NOW]));
        }
    }
}

#[test]
fn text_that_only_resembles_a_call_is_content() {
    for family in families() {
        for text in [
            format!("Write {} to call.", family.open),
            family.section(&[]),
            family.section(&[["two words", "{}"]]),
            family.section(&[["", "{}"]]),
            family.section(&[[&"a".repeat(300), "{}"]]),
            family.section(&[["tide", "[1]"]]),
        ] {
            assert_eq!(family.request().read(&format!("{text}{EOS}")), reply("", &text, &[]));
        }
    }
}

#[test]
fn a_malformed_call_has_incomplete_json_and_spares_the_next() {
    for family in families() {
        let reply = family.request().read(&family.section(&[["tide", r#"{"n": [1"#], NOW]));
        assert!(serde_json::from_str::<Value>(&reply.calls[0][1]).is_err(), "{reply:?}");
        assert!(reply.calls[1..] == [NOW] && reply.content.is_empty(), "{reply:?}");
    }
}

#[test]
fn a_call_that_is_cut_off_at_any_token_is_content_or_the_start_of_its_arguments() {
    for family in families() {
        let request = family.request();
        let calls = [TIDE, ["tide", r#"{"n": {"é": "}"}}"#]];
        let tokens = request.encode(&family.section(&calls));
        for cut in 0..tokens.len() {
            let text = family.tokenizer.decode(&tokens[..cut]);
            let reply = crate::model::Reply::of(&mut request.process(&tokens[..cut]));
            assert!(text.ends_with(&reply.content), "{text}: {reply:?}");
            assert!(!reply.calls.is_empty() || reply.content == text, "{text}: {reply:?}");
            for ([name, arguments], [want_name, want]) in reply.calls.iter().zip(calls) {
                assert!(
                    name == want_name && want.starts_with(arguments.trim_end_matches('\u{fffd}'))
                );
                assert_eq!(arguments == want, text.contains(want), "{text}: {reply:?}");
            }
        }
    }
}

#[test]
fn a_call_is_held_to_its_schema_when_required_or_strict() {
    for family in families() {
        for is_required in [true, false] {
            let request = Request { is_required, ..family.request() }.with_strict_tools();
            let grammar = request.constrained();
            assert!(grammar.allows(&family.section(&[TIDE, NOW])));
            for wrong in [["tide", r#"{"n": true}"#], ["tide", "{}"], ["ebb", "{}"]] {
                let section = family.section(&[wrong]);
                assert!(
                    !grammar.allows(&section) && !grammar.allows(&section[family.open.len()..])
                );
                assert!(!grammar.allows(&family.section(&[TIDE, wrong])));
            }
            assert_eq!(grammar.allows("No <need>."), !is_required);
            assert_eq!(grammar.allows(&format!("So. {}", family.section(&[NOW]))), !is_required);
        }
        let single = Request { is_required: true, is_parallel: false, ..family.request() };
        let grammar = single.constrained();
        assert!(grammar.allows(&family.section(&[TIDE])));
        assert!(!grammar.allows(&family.section(&[TIDE, NOW])));
    }
}

#[test]
fn an_answer_is_a_form_or_calls_and_a_custom_tools_input_has_its_own() {
    for family in families() {
        let custom = Tool::custom("run".into(), None, Some(InputForm::Regex("a+".into())));
        let structure = Some(Structure::Json(json!({"type": "integer"}), true));
        let request = Request { structure, ..Request::new(&family.tokenizer, vec![custom]) };
        let grammar = request.constrained();
        let run = ["run", r#"{"input": "aa"}"#];
        assert!(grammar.allows("12") && grammar.allows(&family.section(&[run])));
        assert!(!grammar.allows(&family.section(&[["run", r#"{"input": "b"}"#]])));
        assert_eq!(request.read(&family.section(&[run])), reply("", "", &[run]));
    }
}

#[test]
fn whatever_the_grammar_allows_is_read_as_arguments_that_satisfy_the_schema() {
    let schema = json!({"properties": {"s": {"type": "string"}}, "required": ["s"], "additionalProperties": false});
    let mut rng = fastrand::Rng::with_seed(1);
    for family in families() {
        let tools = vec![tool("f", schema.clone())];
        let request = Request { is_required: true, ..Request::new(&family.tokenizer, tools) };
        let grammar = request.constrained();
        let call = family.call(["f", r#"{"s": ""}"#]);
        let phrases = [family.open, family.close, &call, "\"", "\\", "}", "`", "\n", " ", "1", EOS];
        for _ in 0..15 {
            let reply = grammar.random_reply(&phrases, &mut rng);
            assert!(reply.content.is_empty() && !reply.calls.is_empty(), "{reply:?}");
            for [name, arguments] in &reply.calls {
                let arguments: Value = serde_json::from_str(arguments).unwrap();
                assert!(name == "f" && arguments["s"].is_string(), "{reply:?}");
            }
        }
    }
}
