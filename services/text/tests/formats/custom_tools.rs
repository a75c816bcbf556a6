//! A custom tool's input, held to its grammar inside each family's calls.

use serde_json::{Value, json};
use tandem_text::{InputForm, Tokenizer, Tool};

use crate::model::{self, EOS, Request};
use crate::{glm, qwen_coder};

/// Quotes, backslashes and newlines, which JSON escapes, and a last line that could run into a closing tag.
const EDITS: &str = r#"
start: edit+ "say " /.+/
edit: ("+" | "-") /.*/ LF
%import common.LF
"#;
const NESTED: &str = r#"
start: "(" start* ")" | "\"" TEXT
TEXT: /[^()"]+/
"#;

/// Each loop ends where an escape may both continue it and follow it.
const LINES: &str = r#"
root ::= "{" (value [ \t]* "\n")* "}"
value ::= root | "\"" ([^"\\] | "\\" .)* "\""
"#;

/// White space that could take the newline before a closing tag, or the backslash of a quote.
const SUM: &str = "start: term (\"+\" term)*\nterm: INT | \"(\" start \")\"\n%import common (INT, WS)\n%ignore WS";
const INDENTED: &str = r#"root ::= "[" [ \t]{0,20} (root | "\"a\"") "]""#;

type Spelling = fn(&str) -> String;

/// Each family's tokenizer, and how it calls `f` with an input.
fn families() -> [(Tokenizer, Spelling); 3] {
    let tagged = "{{ tools | tojson }} in <tool_call>";
    let spellings: [(_, Spelling); 3] = [
        (tagged, |input| {
            let arguments = format!("{{\"input\": {}}}", json!(input));
            format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>")
        }),
        (glm::TEMPLATE, |input| {
            format!(
                "<tool_call>f\n<arg_key>input</arg_key>\n<arg_value>{input}</arg_value>\n</tool_call>"
            )
        }),
        (qwen_coder::TEMPLATE, |input| {
            format!(
                "<tool_call>\n<function=f>\n<parameter=input>\n{input}\n</parameter>\n</function>\n</tool_call>"
            )
        }),
    ];
    spellings.map(|(template, call)| (model::tokenizer(template, &[]), call))
}

fn request(tokenizer: &Tokenizer, form: Option<InputForm>) -> Request<'_> {
    Request::new(tokenizer, vec![Tool::custom("f".into(), None, form)])
}

fn input(arguments: &str) -> String {
    let arguments: Value = serde_json::from_str(arguments).expect(arguments);
    arguments["input"].as_str().unwrap().into()
}

#[test]
fn an_input_is_allowed_and_read_back_exactly_if_it_has_the_form() {
    let grammar = |source: &str| Some(InputForm::Grammar(source.into()));
    let cases: [(_, &[&str], &[&str]); 7] = [
        (None, &["", "12", "a \"b\"\n\\"], &[]),
        (Some(InputForm::Regex(r#"^"\d+"$"#.into())), &["\"12\""], &["12", "\"\""]),
        (grammar(EDITS), &["+a \"é\"\\\n-\nsay <b>"], &["say a", "+a\nsay ", "a\nsay a"]),
        (grammar(SUM), &["1", "(1+2)", "1 +\n2\n"], &["1 2"]),
        (grammar(INDENTED), &["[[ \t\"a\"]]"], &["[a]"]),
        (grammar(LINES), &["{\"a\n\\\"\" \t\n{}\n}"], &["{\"a\"}", "{\"a\\\"\n}"]),
        (grammar(NESTED), &["(()(\"a\n\"b))", "\"a<b"], &["(", "())", "\""]),
    ];
    for (tokenizer, call) in families() {
        for (form, allowed, refused) in &cases {
            let request = request(&tokenizer, form.clone());
            let grammar = request.constrained();
            assert!(grammar.allows("No need."));
            for text in *allowed {
                assert!(grammar.allows(&call(text)), "{}", call(text));
                assert_eq!(input(&request.read(&call(text)).calls[0][1]), *text);
            }
            refused.iter().for_each(|text| assert!(!grammar.allows(&call(text)), "{}", call(text)));
        }
    }
}

#[test]
fn whatever_the_grammar_allows_has_the_form() {
    let tags = ["</think>", "</arg_value>", "\n</parameter>", "\"}", EOS];
    let phrases = [&tags[..], &["\\n", "\n", "say ", "\\", "\"", "+", "<"]].concat();
    let form = regex::Regex::new(r"^([-+].*\n)+say .+$").unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    for (tokenizer, _) in families() {
        let request = request(&tokenizer, Some(InputForm::Grammar(EDITS.into())));
        let request = Request { is_required: true, is_parallel: false, ..request };
        assert!(request.prompt().text().contains("%import common.LF"));
        let grammar = request.constrained();
        for _ in 0..10 {
            let reply = grammar.random_reply(&phrases, &mut rng);
            assert!(form.is_match(&input(&reply.calls[0][1])), "{reply:?}");
        }
    }
}
