use crate::grammar::tests::allows;
use crate::{Demands, Structure};

fn check(source: &str, allowed: &[&str], refused: &[&str]) {
    let structure = Structure::Grammar(source.into());
    let demands = Demands { structure: Some(&structure), ..Demands::default() };
    allowed.iter().for_each(|text| assert!(allows(demands, text), "{text:?} in {source}"));
    refused.iter().for_each(|text| assert!(!allows(demands, text), "{text:?} in {source}"));
}

fn refusal(source: &str) -> String {
    let structure = Structure::Grammar(source.into());
    Demands { structure: Some(&structure), ..Demands::default() }.grammar().unwrap_err().to_string()
}

#[test]
fn gbnf_without_recursion_is_followed_exactly() {
    check(
        r#"# A longest-match lexer would allow none of these.
        root ::= word "ing" ( "-" digit-run{1,2} )? tail
        word ::= [a-z]+
        digit-run ::= [0-9] [0-9]
        tail ::=
            | "\x21" [^a-z\]-] . "é\"""#,
        &["singing", "sing-12", "sing-1234", "sing!A\né\""],
        &["ing", "sing-1", "sing-123456", "sing!]aé\"", "sing!-aé\""],
    );
}

#[test]
fn recursive_gbnf_nests() {
    check(
        r#"root ::= value
        value ::= name | "\"" [^"]* "\"" | "[" ws (value ("," ws value)*)? "]" | pair
        pair ::= "<" name ("," name)* "," "[" value "]>"
        name ::= [a-z] [a-z0-9]*
        ws ::= | " " ws"#,
        &["a1", "[]", "[  a, [\"]\",[]],b]", "<a,b,[c]>"],
        &["", "[a", "[a,]", "[]]", "1a", "<a>"],
    );
}

#[test]
fn lark_takes_its_terminals_imports_and_ignored_text() {
    let source = r#"
        %import common.SIGNED_INT -> INT
        %import common (WS_INLINE, CNAME)
        ?start: sum
        ?sum: atom
            | sum ("+" | "-") atom -> add // An alias.
        !atom.2: INT | "(" sum ")" | "max"i "(" sum ["," sum] ")" | "$" CNAME | CODE
        CODE: "A".."C" ~ 2..3 /\/[x-z]/i
        %ignore WS_INLINE
    "#;
    let allowed = ["1", " ( 1+ 2 ) - $a_1 ", "MAX(1, -2)+max((3))", "ABC/X"];
    let refused = ["", "1 2", "(1", "max(1,2,3)", "A/x", "A B/x", "1\n"];
    check(source, &allowed, &refused);
    check(&format!("\u{feff}{}", source.replace('\n', "\r\n")), &allowed, &refused);
    check("answer: 'a' other?\nother: 'b'", &["a", "ab"], &["b"]);
}

#[test]
fn a_question_mark_is_an_operator_unless_it_begins_one_of_larks_rules() {
    check("start: item \"!\"\n?item: \"(\" inner \")\"\n?inner: \"x\"", &["(x)!"], &["(x!", "(x)"]);
    check("root ::= \"a\" 2b ?\n2b ::= \"b\"", &["a", "ab"], &["b"]);
    check("root ::= \"a\" gap? \"b\"{2}\ngap ::= \" \"+", &["abb", "a  bb"], &["a b"]);
    check(r"start: /a(\d{2})?/", &["a", "a12"], &["a1"]);
}

#[test]
fn a_lexeme_leaves_separators_to_the_rules_that_follow_it() {
    check(
        r#"root ::= (term "\n")+
        term ::= number | "(" term ")"
        number ::= [0-9]+ [ \n]*"#,
        &["1\n(2 )\n3 \n\n"],
        &["1", "1 2\n"],
    );
    check(
        r#"root ::= "SELECT " columns gap "FROM " (name | "(" root ")")
        columns ::= column (gap "," gap column)*
        column ::= name (" AS " name)?
        name ::= [a-z]+
        gap ::= " "*"#,
        &["SELECT a FROM d", "SELECT a AS b , c  FROM (SELECT a FROM d)"],
        &["SELECT a, FROM d"],
    );
}

#[test]
fn a_faulty_grammar_is_refused_with_its_line_and_cause() {
    let deep = format!("start: {}\"a\"{}", "(".repeat(21), ")".repeat(21));
    let long = format!("start: {}", r"/\p{L}/ ".repeat(30_000));
    for (source, cause) in [
        ("", "has no rule"),
        ("SELECT", "a rule should begin"),
        ("root ::= a", "uses a, which it does not define"),
        ("root ::= \"a\"\nroot ::= \"b\"", "defines root twice"),
        ("root ::= \"a\" root", "no text completes"),
        ("root ::= \"a\"\nb ::= (\"b\"", "line 2 of the grammar, `)` is missing"),
        ("root ::= [a", "a class is not closed"),
        ("root ::= \"\\q\"", "an escape that is not known"),
        ("root ::= \"a\"{3,2}", "below its lower one"),
        ("start: /a(?=b)/", "look-around"),
        (r"start: /a\b/", "word boundary"),
        ("start: \"a\"\n%import other.A", "only terminals of `common`"),
        // llguidance's extensions, and a way out of the rule that holds the grammar.
        ("start: <[0]>", "`<` is not supported"),
        ("start[max_tokens=2]: /a*/", "a rule should begin"),
        ("start: %json {}", "%json is not supported"),
        ("start: \"a\" }", "`}` is not supported"),
        (&deep, "deeper than 20"),
        (&long, "too large"),
        (&format!("start: /{}/", "a?".repeat(101)), "optional parts"),
    ] {
        let message = refusal(source);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn rules_that_double_or_form_a_long_chain_stay_small() {
    let rules = |count: usize, body: fn(usize) -> String| {
        let rules = String::from_iter((0..count).map(|n| format!("r{n} ::= {}\n", body(n + 1))));
        format!("{rules}r{count} ::= \"a\"")
    };
    let doubling = rules(60, |n| format!("r{n} r{n}"));
    let structure = Structure::Grammar(doubling);
    let grammar = Demands { structure: Some(&structure), ..Demands::default() }.grammar();
    assert!(grammar.unwrap().unwrap().lark.len() < 100_000);
    check(&format!("root ::= {}", "\"a\"? ".repeat(150)), &["", "aaa"], &["b"]);
    check(&rules(500, |n| format!("\"b\" r{n} | \"c\"")), &["c", "bbbc"], &["b", "a"]);
}
