//! Templates that write today's date.

use serde_json::json;

use crate::model::{Request, tokenizer};

const TEMPLATE: &str =
    "{% macro today() %}{{ strftime_now('%d %B %Y, %H') }}{% endmacro %}{{ today() }}";

#[test]
fn a_request_pins_the_date() {
    let tokenizer = tokenizer(TEMPLATE, &[]);
    let request = Request::new(&tokenizer, Vec::new());
    assert!(!request.prompt().text().contains("1999"));
    let request = request.with_variable("template_date", json!("1999-01-31"));
    assert_eq!(request.prompt().text(), "31 January 1999, 00");
    assert!(tokenizer.template_reads("template_date"));
    assert!(!crate::model::tokenizer("{{ messages }}", &[]).template_reads("template_date"));
}

#[test]
fn a_template_pins_the_date_for_requests_that_do_not() {
    let pin = "{%- set template_date = template_date or '1999-01-31' %}\n";
    let tokenizer = tokenizer(&format!("{pin}{TEMPLATE}"), &[]);
    let request = Request::new(&tokenizer, Vec::new());
    assert_eq!(request.prompt().text(), "31 January 1999, 00");
    let request = request.with_variable("template_date", json!("2000-02-29"));
    assert_eq!(request.prompt().text(), "29 February 2000, 00");
}

#[test]
fn a_value_that_is_no_date_is_refused() {
    let tokenizer = tokenizer(TEMPLATE, &[]);
    for value in [json!("1999-02-30"), json!("today"), json!(1999)] {
        let request = Request::new(&tokenizer, Vec::new()).with_variable("template_date", value);
        let message = tokenizer.render(&request.conversation).err().unwrap().to_string();
        assert!(message.contains("template_date has to be a date"), "{message}");
    }
}
