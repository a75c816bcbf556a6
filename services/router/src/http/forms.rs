//! The parameters that give an answer a form, under OpenAI's names and vLLM's.

use serde_json::{Value, json};
use tandem_proto::v1::structure::Form;
use tandem_proto::v1::{Choices, Structure};

use super::fields::{Fields, json_text};
use crate::error::RouterError;

/// A form, with the parameter that gave it.
pub type Named = (&'static str, Structure);

/// The one form that a request has, which may be the one that its API has read as its `own`.
pub fn read(fields: &mut Fields, own: Option<Named>) -> Result<Option<Named>, RouterError> {
    let mut forms =
        guided(fields, ["guided_json", "guided_regex", "guided_choice", "guided_grammar"])?;
    fields.refuse(&["json_schema"], "use response_format")?;
    // This is llama.cpp's name.
    let grammar = fields.take::<String>("grammar")?.filter(|source| !source.is_empty());
    forms.extend(grammar.map(|source| ("grammar", lenient(Form::Grammar(source)))));
    let nested = fields.object("structured_outputs", |inner| {
        inner.refuse(&["structural_tag"], "use json, regex, choice or grammar")?;
        let mut forms = guided(inner, ["json", "regex", "choice", "grammar"])?;
        forms.extend((inner.take("json_object")? == Some(true)).then(|| ("", any_object())));
        Ok(forms)
    });
    forms.extend(nested?.into_iter().flatten().map(|(_, form)| ("structured_outputs", form)));
    let format = fields.object("response_format", |format| {
        typed(format, |format| format.require_object("json_schema", named_schema))
    });
    forms.extend(format?.flatten().map(|form| ("response_format", form)));
    forms.extend(own);
    match forms.get(1) {
        Some((name, _)) => Err(fields.fault(name, "is a second form for the answer; ask for one")),
        None => Ok(forms.pop()),
    }
}

fn lenient(form: Form) -> Structure {
    Structure { form: Some(form), lenient: true }
}

fn any_object() -> Structure {
    lenient(Form::JsonSchema(json!({"type": "object"}).to_string()))
}

fn guided(
    fields: &mut Fields,
    [json, regex, choice, grammar]: [&'static str; 4],
) -> Result<Vec<Named>, RouterError> {
    let source = fields.take::<String>(grammar)?.filter(|source| !source.is_empty());
    let forms = [
        (json, fields.value(json).map(json_text).map(Form::JsonSchema)),
        (regex, fields.take(regex)?.map(Form::Regex)),
        (choice, fields.take(choice)?.map(|values| Form::Choice(Choices { values }))),
        (grammar, source.map(Form::Grammar)),
    ];
    Ok(forms.into_iter().filter_map(|(name, form)| Some((name, lenient(form?)))).collect())
}

/// One of OpenAI's formats, whose APIs differ in where a `schema` stands.
pub fn typed(
    format: &mut Fields,
    schema: impl FnOnce(&mut Fields) -> Result<Structure, RouterError>,
) -> Result<Option<Structure>, RouterError> {
    match &*format.require::<String>("type")? {
        "text" => Ok(None),
        "json_object" => Ok(Some(any_object())),
        "json_schema" => schema(format).map(Some),
        _ => Err(format.fault("type", "has to be text, json_object or json_schema")),
    }
}

pub fn named_schema(fields: &mut Fields) -> Result<Structure, RouterError> {
    fields.skip(&["name", "description"]);
    Ok(Structure {
        lenient: fields.take("strict")? != Some(true),
        form: Some(Form::JsonSchema(fields.require::<Value>("schema")?.to_string())),
    })
}
