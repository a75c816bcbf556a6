//! What a schema's grammar allows, byte by byte.

use serde_json::{Map, Value, json};
use tandem_domain::{Constraint, TokenId};

use crate::tokenizer::tests::tokenizer;
use crate::{Demands, Grammar, Grammars, Structure, TextError};

const END: u32 = 0;
/// The token of the byte 0.
const FIRST_BYTE: u32 = 3;

fn compile(schema: &Value, is_strict: bool) -> Result<Grammar, TextError> {
    let structure = Some(&Structure::Json(schema.clone(), is_strict));
    Ok(Demands { structure, ..Demands::default() }.grammar()?.unwrap())
}

fn grammars() -> Grammars {
    let tokenizer = tokenizer("");
    Grammars::new(&tokenizer, tokenizer.vocab(), &[TokenId(END)]).unwrap()
}

fn allowed(place: &mut dyn Constraint) -> Vec<u32> {
    let mask = place.allowed().unwrap();
    let tokens = [END].into_iter().chain(FIRST_BYTE..FIRST_BYTE + 256);
    tokens.filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

fn allows(place: &mut dyn Constraint, text: &str) -> bool {
    let mut tokens = text.bytes().map(|byte| FIRST_BYTE + u32::from(byte));
    tokens.all(|token| allowed(place).contains(&token) && place.push(TokenId(token)).is_ok())
        && allowed(place).contains(&END)
}

/// A schema, the keywords that are skipped, and the texts that are allowed and refused.
type Case = (Value, &'static str, &'static [&'static str], &'static [&'static str]);

fn check(cases: Vec<Case>) {
    let grammars = grammars();
    for (schema, skipped, good, bad) in cases {
        let grammar = compile(&schema, false).unwrap();
        assert_eq!(Vec::from_iter(grammar.unenforced).join(" "), skipped, "{schema}");
        assert_eq!(compile(&schema, true).is_ok(), skipped.is_empty(), "{schema}");
        for text in good.iter().chain(bad) {
            let is_allowed = allows(&mut *grammars.start(&grammar.lark).unwrap(), text);
            assert_eq!(is_allowed, good.contains(text), "{text} under {schema}");
        }
    }
}

fn string(pattern: &str) -> Value {
    json!({"type": "string", "pattern": pattern})
}

#[test]
fn strings() {
    check(vec![
        (json!({"minLength": 2, "maxLength": 2}), "", &[r#""é\n""#, "1"], &[r#""é""#, r#""abc""#]),
        (string("b+"), "", &[r#""abc""#], &[r#""ac""#]),
        (string(r#"^a"\\\d$|^x"#), "", &[r#""a\"\\1""#, r#""xy""#], &[r#""a\"\\١""#, r#""yx""#]),
        (string("^(?!-)(?=.*z)[a-z-]+$"), "", &[r#""a-z""#], &[r#""-z""#, r#""ab""#]),
        (string(r"^\b[a-z]+(?<!x)$"), "pattern", &[r#""ab""#], &[r#""a1""#]),
        (string(r"^a(\d+)?$"), "", &[r#""a""#, r#""a12""#], &[r#""ab""#]),
        (string(&format!("^{}$", "a?".repeat(101))), "pattern", &[r#""b""#], &["1"]),
        (string("(unclosed"), "pattern", &[r#""a""#], &["1"]),
        (json!({"format": "date"}), "", &[r#""2024-02-29""#], &[r#""2023-02-29""#]),
        (json!({"format": "regex"}), "format", &[r#""(""#], &[]),
        (json!({"enum": ["ab", "c", 1], "minLength": 2}), "", &[r#""ab""#, "1"], &[r#""c""#]),
    ]);
}

#[test]
fn numbers() {
    let integer = |more: Value| json!({"type": "integer", "allOf": [more]});
    check(vec![
        (
            integer(json!({"minimum": i64::MIN, "maximum": u64::MAX})),
            "",
            &["-5000000000"],
            &["1.5"],
        ),
        (json!({"type": "number", "maximum": f64::MAX}), "", &["1e30"], &["01"]),
        (integer(json!({"minimum": 1, "exclusiveMinimum": true})), "", &["2"], &["1"]),
        (integer(json!({"exclusiveMaximum": 9, "multipleOf": 3})), "", &["6"], &["9", "4"]),
        (json!({"type": "number", "minimum": 0.5, "maximum": 1}), "", &["0.75"], &["0.25", "2"]),
        (integer(json!({"minimum": 1e30})), "minimum", &["1"], &["true"]),
    ]);
}

#[test]
fn arrays_and_objects() {
    let pair = json!({"a": {"type": "integer"}, "b": {"type": "null"}});
    check(vec![
        (
            json!({"items": {"const": 1}, "minItems": 1, "maxItems": 2}),
            "",
            &["[1, 1]"],
            &["[]", "[2]", "[1,1,1]"],
        ),
        (
            json!({"items": [{"const": 1}], "additionalItems": false}),
            "",
            &["[1]", "[]"],
            &["[1,1]"],
        ),
        (
            json!({"items": {"type": "integer"}, "uniqueItems": true}),
            "uniqueItems",
            &["[1]"],
            &["[null]"],
        ),
        (
            json!({"properties": pair, "required": ["b"], "additionalProperties": {"const": 0}}),
            "",
            &[r#"{"b":null}"#, "{\n  \"a\": 1,\n  \"b\": null,\n  \"c\": 0\n}"],
            &[r#"{"a":1}"#, r#"{"b":null,"c":1}"#, r#"{"b":null,"b":0}"#, r#"{"b":null,}"#],
        ),
        (
            json!({"patternProperties": {"^a": {"type": "integer"}, "z$": {"minimum": 5}}, "additionalProperties": false}),
            "",
            &[r#"{"a":1,"az":5,"z":"x"}"#],
            &[r#"{"az":1}"#, r#"{"b":1}"#],
        ),
        (json!({"propertyNames": {"enum": ["a"]}}), "", &[r#"{"a":1}"#], &[r#"{"b":1}"#]),
        (
            json!({"properties": pair, "minProperties": 1, "maxProperties": 1}),
            "",
            &[r#"{"a":1}"#, r#"{"c":1}"#],
            &["{}", r#"{"a":1,"b":null}"#],
        ),
    ]);
}

#[test]
fn references_and_unions() {
    let tagged = |tag: &str, required: &str| json!({"type": "object", "properties": {"k": {"const": tag}}, "required": [required]});
    let tree = json!({"$defs": {"a/b": {"type": "array", "items": {"$ref": "#"}}}, "$ref": "#/$defs/a~1b"});
    let untyped = |tag: &str| json!({"properties": {"k": {"const": tag}}, "required": ["k"]});
    check(vec![
        (json!({"oneOf": [untyped("a"), untyped("b")]}), "", &[r#"{"k":"a"}"#], &[r#""a""#]),
        (json!({"not": {"type": ["null", "number"]}}), "", &["true"], &["null", "1.5"]),
        (tree, "", &["[[],[[]]]"], &["[1]"]),
        (json!({"$ref": "https://example.com/a.json"}), "$ref", &["1"], &[]),
        (json!({"oneOf": [tagged("a", "k"), tagged("b", "k")]}), "", &[r#"{"k":"b"}"#], &["{}"]),
        (json!({"oneOf": [tagged("a", "n"), tagged("b", "m")]}), "oneOf", &[r#"{"n":1}"#], &["{}"]),
        (json!({"type": "integer", "anyOf": [{"maximum": 1}, {"minimum": 9}]}), "", &["9"], &["5"]),
        (json!({"type": "integer", "not": {"const": 1}}), "not", &["2"], &["null"]),
    ]);
}

#[test]
fn limits_that_are_tiny_or_beyond_a_floats_digits() {
    let number = |more: Value| json!({"type": "number", "allOf": [more]});
    check(vec![
        (number(json!({"exclusiveMinimum": f64::MIN_POSITIVE})), "", &["0.001"], &["0", "-1"]),
        (number(json!({"maximum": 1e-300})), "", &["0", "-1"], &["0.001"]),
        (
            number(json!({"minimum": 0, "exclusiveMaximum": 1})),
            "",
            &["0", "0.9", "0.999"],
            &["1", "1.0"],
        ),
        (
            number(json!({"exclusiveMinimum": -2.5, "exclusiveMaximum": 100})),
            "",
            &["-2.4", "99", "99.5"],
            &["-2.5", "100"],
        ),
        (number(json!({"multipleOf": 1e-9, "minimum": 0})), "multipleOf", &["0.5"], &["-1"]),
        (
            json!({"type": "integer", "multipleOf": 86_400, "minimum": 1}),
            "",
            &["172800"],
            &["0", "86401"],
        ),
        (json!({"enum": [1e-10, 2], "multipleOf": 1}), "", &["2"], &["1e-10"]),
        (json!({"const": (1u64 << 53) + 1, "maximum": 1u64 << 53}), "enum", &[], &["1"]),
    ]);
}

#[test]
fn constants_are_held_to_the_rest_of_their_schema() {
    let objects = json!([{"a": 1}, {"a": "x"}, {"b": 1}]);
    check(vec![
        (
            json!({"enum": [[1], ["a"], [1, 2]], "items": {"type": "integer"}, "maxItems": 1}),
            "",
            &["[1]"],
            &[r#"["a"]"#, "[1,2]"],
        ),
        (
            json!({"enum": objects, "properties": {"a": {"type": "integer"}}, "required": ["a"]}),
            "",
            &[r#"{"a":1}"#],
            &[r#"{"a":"x"}"#, r#"{"b":1}"#],
        ),
        (
            json!({"enum": objects, "unevaluatedProperties": false}),
            "unevaluatedProperties",
            &[],
            &["{}"],
        ),
        (
            json!({"propertyNames": {"anyOf": [{"const": "a"}, {"const": "b"}]}}),
            "",
            &[r#"{"b":1}"#],
            &[r#"{"c":1}"#],
        ),
    ]);
}

#[test]
fn a_loose_schema_that_contradicts_itself_keeps_its_other_parts() {
    let with_a = |a: Value| json!({"properties": {"a": a, "b": {"const": 1}}, "required": ["a", "b"], "type": "object"});
    let unlisted = json!({"type": "object", "required": ["a"], "additionalProperties": false});
    check(vec![
        (
            with_a(json!({"type": "string", "enum": [1]})),
            "contradiction",
            &[r#"{"a":"x","b":1}"#],
            &[r#"{"a":1,"b":1}"#, r#"{"a":"x","b":2}"#],
        ),
        (unlisted, "contradiction", &[r#"{"a":1}"#], &[r#"{"a":1,"b":1}"#]),
        (with_a(json!({"$ref": "#"})), "contradiction", &["{}"], &["1"]),
    ]);
}

#[test]
fn work_that_a_schema_multiplies_runs_out_of_budget() {
    let options = vec![json!({}); 3000];
    for schema in [
        string(&".".repeat(20_000)),
        string(&format!("(?si){}", "[ -\u{10ffff}]".repeat(100))),
        json!({"type": "null", "required": vec!["a"; 3000], "anyOf": options}),
        json!({"const": "a".repeat(100_000), "anyOf": options}),
        json!({"pattern": "a".repeat(50_000), "anyOf": options}),
    ] {
        assert!(compile(&schema, false).unwrap().unenforced.contains("size"));
    }
}

#[test]
fn a_keyword_that_rules_nothing_out_is_never_refused() {
    for schema in [
        json!({"type": "object", "propertyNames": {"type": "string"}}),
        json!({"type": "array", "uniqueItems": false, "contains": {"const": 1}, "minContains": 0}),
        json!({"type": "array", "uniqueItems": true, "maxItems": 1}),
        json!({"type": "string", "uniqueItems": true, "multipleOf": 0.123456789}),
        json!({"type": "integer", "format": "int32", "x-order": 1, "default": 0, "pattern": "("}),
        json!({"if": {"const": 1}, "not": false, "dependentRequired": {"a": []}}),
        json!({"unevaluatedProperties": true, "unevaluatedItems": {}, "maxLength": i64::MAX}),
        json!({"type": "string", "not": {"type": "null"}}),
        json!({"type": "array", "contains": {}, "minItems": 1}),
        json!({"additionalProperties": false, "dependentRequired": {"a": ["b"]}}),
        json!({"$defs": {"unused": {"uniqueItems": true}}}),
    ] {
        assert!(compile(&schema, true).is_ok(), "{schema}");
    }
}

#[test]
fn a_schema_that_is_too_wide_is_refused_if_strict_and_otherwise_loosened() {
    let properties: Map<_, _> = (0..5000).map(|n| (format!("p{n}"), json!({"const": n}))).collect();
    let schema = json!({"type": "object", "properties": properties});
    assert!(compile(&schema, true).unwrap_err().to_string().contains("too large"));
    check(vec![(schema, "size", &[r#"{"p1":1,"p4999":4999}"#], &[r#"{"p1":2}"#])]);
}

/// Many of its parts contradict each other.
fn random_schema(rng: &mut fastrand::Rng, depth: usize) -> Value {
    let mut schema = Map::new();
    for _ in 0..rng.usize(1..4) {
        let count = json!(rng.usize(..4));
        let name = ["a", "ab", "b"][rng.usize(..3)];
        let pattern = ["^a$", "^a", "b", "^[ab]{1,2}$", "^(?!a)"][rng.usize(..5)];
        let kind = ["object", "object", "array", "string", "integer"][rng.usize(..5)];
        let choice = rng.usize(..if depth == 0 { 12 } else { 22 });
        let mut inner = || random_schema(rng, depth - 1);
        let (keyword, value) = match choice {
            0..=2 => ("type", json!(kind)),
            3 => ("required", json!([name])),
            4 => ("additionalProperties", json!(false)),
            5 => ("pattern", json!(pattern)),
            6 => ("enum", json!([name, count])),
            7 => ("propertyNames", json!({"pattern": pattern})),
            8 => (["minLength", "minItems", "minimum"][name.len()], count),
            9 => (["maxLength", "maxItems", "maximum"][rng.usize(..3)], count),
            10 => (["minProperties", "maxProperties", "minLength"][rng.usize(..3)], count),
            11 => ("items", json!({"$ref": "#"})),
            12..=14 => ("properties", json!({name: inner()})),
            15 | 16 => ("patternProperties", json!({pattern: inner()})),
            17 => ("items", inner()),
            18 => ("prefixItems", json!([inner(), false])),
            19 => ("additionalProperties", inner()),
            20 => ("allOf", json!([inner(), inner()])),
            _ => ("anyOf", json!([inner(), inner()])),
        };
        schema.insert(keyword.into(), value);
    }
    schema.into()
}

/// Takes allowed bytes at random until the text may end. It gives up on a long one.
fn walk(place: &mut dyn Constraint, rng: &mut fastrand::Rng, schema: &Value) -> Option<Value> {
    let mut text = Vec::new();
    while text.len() < 200 {
        let all = allowed(place);
        if all.contains(&END) {
            return Some(serde_json::from_slice(&text).unwrap_or_else(|_| panic!("{schema}")));
        }
        let liked = b"\"{}[],:ab1".map(|byte| FIRST_BYTE + u32::from(byte));
        let liked = Vec::from_iter(liked.into_iter().filter(|token| all.contains(token)));
        let token = rng.choice(liked).or_else(|| rng.choice(all));
        let token = token.unwrap_or_else(|| panic!("{schema} ends at {}", text.escape_ascii()));
        place.push(TokenId(token)).unwrap();
        text.push((token - FIRST_BYTE) as u8);
    }
    None
}

#[test]
fn no_walk_reaches_a_dead_end() {
    let rng = &mut fastrand::Rng::with_seed(1);
    let grammars = grammars();
    let mut finished = 0;
    for _ in 0..400 {
        let mut schema = random_schema(rng, 2);
        schema["type"] = json!(["object", "array"]);
        let grammar = compile(&schema, false).unwrap_or_else(|error| panic!("{error}: {schema}"));
        let mut answer = || walk(&mut *grammars.start(&grammar.lark).unwrap(), rng, &schema);
        finished += (0..4).filter_map(|_| answer()).count();
    }
    assert!(finished > 800, "{finished}");
}
