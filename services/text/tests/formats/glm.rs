//! GLM-4.5.

use serde_json::{Value, json};
use tandem_text::{Structure, Tokenizer, Tool};

use crate::model::{self, EOS, Request, reply, tool};

pub const TEMPLATE: &str = "\
{%- if tools %}Use <tool_call>, <arg_key> and <arg_value> for {{ tools | tojson }}{% endif %}
{%- for m in messages %}<|user|>{{ m.content }}{% endfor -%}
<|assistant|>{{ '\\n<think></think>' if enable_thinking is false }}";

fn tokenizer() -> Tokenizer {
    model::tokenizer(TEMPLATE, &["<|user|>", "<|assistant|>"])
}

pub fn tools() -> Vec<Tool> {
    let properties = json!({
        "text": {"type": "string"},
        "count": {"$ref": "#/$defs/count"},
        "flag": {"type": "boolean"},
        "list": {"type": "array", "items": {"type": "string"}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"enum": ["1", "ft"]},
        "code": {"type": "string", "pattern": "^[a-z/]{2}\\d$"},
        "short": {"type": "string", "minLength": 2, "maxLength": 3},
        "size": {"type": ["string", "integer"], "minimum": 5},
    });
    let schema = json!({"properties": properties, "$defs": {"count": {"type": "integer"}}});
    vec![tool("f", schema), Tool { name: "now".into(), ..Tool::default() }]
}

fn call_with(key: &str, value: &str) -> String {
    format!("<tool_call>f\n<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n</tool_call>")
}

/// A key, a value's text and that value, all of which satisfy the schema.
pub fn valid_arguments() -> Vec<(&'static str, &'static str, Value)> {
    vec![
        ("text", "007", json!("007")),
        ("text", "", json!("")),
        ("text", " \"é\"\\\n<</arg></tool_call>", json!(" \"é\"\\\n<</arg></tool_call>")),
        ("count", "7", json!(7)),
        ("flag", "true", json!(true)),
        ("list", "[\"a\", \"</arg_value>\"]", json!(["a", "</arg_value>"])),
        ("note", "null", json!(null)),
        ("note", "12", json!("12")),
        ("note", "\"quoted\"", json!("\"quoted\"")),
        ("unit", "1", json!("1")),
        ("code", "a/1", json!("a/1")),
        ("short", "é\"", json!("é\"")),
        ("size", "6", json!(6)),
        ("size", " \"a", json!(" \"a")),
        ("size", "large", json!("large")),
        ("size", "\"3\"", json!("3")),
        ("other", "{\"a\": 1}", json!({"a": 1})),
        ("other", "words", json!("words")),
    ]
}

#[test]
fn the_schema_gives_each_value_its_type() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools());
    let invalid = [("flag", "True", json!(true)), ("count", "many", json!("many"))];
    for (key, text, want) in valid_arguments().into_iter().chain(invalid) {
        let reply = request.read(&call_with(key, text));
        let arguments: Value = serde_json::from_str(&reply.calls[0][1]).unwrap();
        assert_eq!(arguments, json!({key: want}));
    }
}

#[test]
fn reasoning_content_and_several_calls_are_sorted() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools());
    let text = "\n<think>Hm.</think>\nWait.\n<tool_call>f<arg_key>text</arg_key><arg_value>a</arg_value>\
                <arg_key>count</arg_key><arg_value>1</arg_value></tool_call>\n<tool_call>now\n</tool_call>";
    let calls = [["f", r#"{"text": "a", "count": 1}"#], ["now", "{}"]];
    assert_eq!(request.read(text), reply("Hm.", "Wait.", &calls));
    let single = Request { is_parallel: false, ..request.clone() };
    assert_eq!(single.read(text), reply("Hm.", "Wait.", &calls[..1]));
    let request = request.with_variable("enable_thinking", false.into());
    assert_eq!(request.read("\nYes.\n"), reply("", "Yes.\n", &[]));
}

#[test]
fn a_cut_off_or_malformed_call_is_content_or_incomplete_json() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools());
    for text in ["Write <tool_call> to call.", "<tool_call>f\n<arg_k", "<tool_call>{}</tool_call>"]
    {
        assert_eq!(request.read(text), reply("", text, &[]));
    }
    let start = "<tool_call>f\n<arg_key>count</arg_key><arg_value>1";
    for (rest, content, arguments) in [
        ("", "", r#"{"count": 1"#),
        ("</arg_value>", "", r#"{"count": 1"#),
        ("</arg_value><arg_key>te", "", r#"{"count": 1, "te"#),
        ("</arg_value><arg_key>text</arg_key><arg_value>a</", "", r#"{"count": 1, "text": "a</"#),
        ("</arg_value>\ntext=a", "text=a", r#"{"count": 1"#),
        (&format!("</arg_value>\n{EOS}"), "", r#"{"count": 1}"#),
    ] {
        assert_eq!(
            request.read(&format!("{start}{rest}")),
            reply("", content, &[["f", arguments]])
        );
    }
    assert_eq!(
        request.read(&format!("{start}</arg_value><tool_call>now</tool_call>")),
        reply("", "", &[["f", r#"{"count": 1}"#], ["now", "{}"]]),
    );
}

#[test]
fn a_value_that_leaves_a_quote_open_is_a_string_and_takes_no_later_text() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools());
    for (value, gap) in [("\"x", "\n"), ("\"x", ""), ("{\"p\": \"x}", "\n"), ("[\"", "")] {
        let open = format!("<arg_key>other</arg_key>{gap}<arg_value>{value}</arg_value>{gap}");
        let count = format!("<arg_key>count</arg_key>{gap}<arg_value>1</arg_value>{gap}");
        for arguments in [format!("{open}{count}"), format!("{count}{open}")] {
            let call = format!("<tool_call>f{gap}{arguments}</tool_call>");
            let reply = request.read(&format!("{call}{gap}<tool_call>now</tool_call>Done.{EOS}"));
            let arguments: Value = serde_json::from_str(&reply.calls[0][1]).unwrap();
            assert_eq!(arguments, json!({"other": value, "count": 1}));
            assert_eq!((&*reply.calls[1][0], &*reply.content), ("now", "Done."));
        }
    }
}

#[test]
fn a_required_call_is_held_to_its_schema() {
    let tokenizer = tokenizer();
    let request = Request { is_required: true, ..Request::new(&tokenizer, tools()) };
    let request = request.with_strict_tools();
    let grammar = request.constrained();
    for (key, text, _) in valid_arguments() {
        assert!(grammar.allows(&call_with(key, text)), "{key}: {text}");
    }
    for (key, text) in [
        ("count", "many"),
        ("flag", "1"),
        ("list", "[1]"),
        ("unit", "m"),
        ("code", "abc"),
        ("short", "a"),
        ("short", "abcd"),
        ("size", "3"),
        ("text", "a</arg_value>b"),
    ] {
        assert!(!grammar.allows(&call_with(key, text)), "{key}: {text}");
    }
    let two =
        format!("\n<think>Hm.</think>\n{}\n<tool_call>now\n</tool_call>", call_with("unit", "ft"));
    assert!(grammar.allows(&two));
    assert!(!grammar.allows("\n<think>Hm.</think>\nNo."));
}

#[test]
fn a_string_with_a_high_limit_on_its_length_can_be_closed() {
    let tokenizer = tokenizer();
    for types in [json!("string"), json!(["string", "integer", "null"])] {
        let schema = json!({"properties": {"a": {"type": types, "maxLength": 5000}}});
        let request = Request::new(&tokenizer, vec![tool("f", schema)]).with_strict_tools();
        let grammar = request.constrained();
        assert!(grammar.allows(&call_with("a", "<b>a</b>")));
        assert!(grammar.allows(&call_with("a", "\"a\"")));
    }
}

/// `f`, with all its parameters required.
pub fn with_all_required() -> Vec<Tool> {
    let mut tools = tools();
    tools.truncate(1);
    let schema = tools[0].parameters.as_mut().unwrap();
    schema["required"] =
        Value::from_iter(schema["properties"].as_object().unwrap().keys().cloned());
    tools
}

/// For the tool of [`with_all_required`].
pub fn satisfies_the_schema(arguments: &str) -> bool {
    let value: Value = serde_json::from_str(arguments).expect(arguments);
    let length = |key: &str| value[key].as_str().unwrap().chars().count();
    value["text"].is_string()
        && value["count"].is_number()
        && value["flag"].is_boolean()
        && value["list"].as_array().unwrap().iter().all(Value::is_string)
        && (value["note"].is_string() || value["note"].is_null())
        && (value["unit"] == "1" || value["unit"] == "ft")
        && length("code") == 3
        && (2..=3).contains(&length("short"))
        && (value["size"].is_string() || value["size"].as_f64() >= Some(5.0))
}

#[test]
fn whatever_the_grammar_allows_is_read_as_arguments_that_satisfy_the_schema() {
    let tokenizer = tokenizer();
    let request = Request { is_required: true, ..Request::new(&tokenizer, with_all_required()) };
    let grammar = request.constrained();
    let tags = ["</think>", "</arg_key>", "</arg_value>", "</tool_call>", EOS];
    let phrases = [&tags[..], &["\"", "\\", "[", "]", "}", "3", " ", "null", "true"]].concat();
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..30 {
        let reply = grammar.random_reply(&phrases, &mut rng);
        assert!(reply.content.is_empty() && !reply.calls.is_empty(), "{reply:?}");
        for [_, arguments] in &reply.calls {
            assert!(satisfies_the_schema(arguments), "{arguments}");
        }
    }
}

#[test]
fn a_strict_tool_leaves_prose_free_and_a_structure_follows_the_reasoning() {
    let tokenizer = tokenizer();
    let request = Request::new(&tokenizer, tools()).with_strict_tools();
    let grammar = request.constrained();
    assert!(grammar.allows("\n<think><tool_call></think>\nNo <need>."));
    assert!(grammar.allows(&format!("\n<think></think>\nSo:\n{}", call_with("count", "1"))));
    assert!(!grammar.allows(&format!("\n<think></think>\nSo:\n{}", call_with("count", "a"))));

    let structure = Some(Structure::Json(json!({"type": "integer"}), true));
    let request = Request { structure, ..request };
    assert!(request.constrained().allows("\n<think>Hm.</think>\n12"));
    let request = request.with_variable("enable_thinking", false.into());
    assert!(request.constrained().allows("\n12"));
    assert_eq!(request.read("\n12"), reply("", "12", &[]));
}

#[test]
fn a_strict_schema_that_cannot_be_enforced_in_xml_is_refused() {
    let tokenizer = tokenizer();
    let closing_tag = json!({"properties": {"a": {"const": "</arg_value>"}}, "required": ["a"]});
    for (schema, cause) in [(json!({"const": {}}), "has const"), (closing_tag, "satisfies")] {
        let request = Request::new(&tokenizer, vec![tool("f", schema)]).with_strict_tools();
        let message = request.demands().grammar().unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}
