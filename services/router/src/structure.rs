//! Checks the form that a request gives to an answer or to a tool's input.

use tandem_proto::v1;
use tandem_proto::v1::structure::Form;
use tandem_text::Structure;

use crate::error::RouterError;
use crate::limits::{check_schema_size, parse_schema};

/// The bytes that count toward the limits on schemas.
pub fn size(form: &Form) -> usize {
    match form {
        Form::JsonSchema(text) | Form::Regex(text) | Form::Grammar(text) => text.len(),
        Form::Choice(choices) => choices.values.iter().map(|value| value.len() + 1).sum(),
    }
}

/// Errors name the parameter `param`.
pub fn read(structure: v1::Structure, param: &str) -> Result<Option<Structure>, RouterError> {
    let Some(form) = structure.form else { return Ok(None) };
    check_schema_size(size(&form), param)?;
    Ok(Some(match form {
        Form::JsonSchema(text) => Structure::Json(parse_schema(&text, param)?, !structure.lenient),
        Form::Regex(pattern) => Structure::Regex(pattern),
        Form::Choice(choices) => Structure::Choice(choices.values),
        Form::Grammar(source) => Structure::Grammar(source),
    }))
}
