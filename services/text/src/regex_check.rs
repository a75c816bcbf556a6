//! Refuses a client's pattern, with the cause, if it cannot be compiled or would take too long.

use regex_syntax::ast::ErrorKind;

use crate::schema::has_long_optional_run;

pub fn check_regex(pattern: &str) -> Result<(), String> {
    check_syntax(pattern)?;
    let hir = regex_syntax::parse(&llguidance::regex_to_lark(pattern, "dw"));
    match hir.is_ok_and(|hir| has_long_optional_run(&hir)) {
        true => {
            Err("the pattern has too many optional parts in a row; write it with a count".into())
        }
        false => Ok(()),
    }
}

fn check_syntax(pattern: &str) -> Result<(), String> {
    let fault = |pattern: &str| regex_syntax::ast::parse::Parser::new().parse(pattern).err();
    let Some(error) = fault(pattern) else { return Ok(()) };
    // Python reads `[\w-.]` as three members, and so does the parser once `\w` is written out.
    let is_class_in_range = *error.kind() == ErrorKind::ClassRangeLiteral;
    if is_class_in_range && fault(&llguidance::regex_to_lark(pattern, "dw")).is_none() {
        return Ok(());
    }
    let column = error.span().start.column;
    Err(match error.kind() {
        ErrorKind::UnsupportedLookAround | ErrorKind::UnsupportedBackreference => format!(
            "the pattern has a look-around or a back-reference at character {column}; write it without"
        ),
        _ => format!("the pattern is no regular expression from character {column} on; correct it"),
    })
}
