//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind, Value, context};
use serde::Serialize;

use crate::TextError;
use crate::python_json::Style;

const NAME: &str = "chat template";

/// Instructions that one rendering may take, so that no template can loop for ever.
const FUEL: u64 = 20_000_000;

/// One turn of a conversation. Its fields reach the template as values, never as source.
#[derive(Clone, Debug, Serialize)]
pub struct Message {
    /// Who speaks: `system`, `user` or `assistant`.
    pub role: String,
    /// What they say.
    pub content: String,
}

pub(crate) struct ChatTemplate(Result<Environment<'static>, String>);

impl ChatTemplate {
    pub fn new(source: &str, special_tokens: &BTreeMap<String, String>) -> Self {
        Self(environment(source, special_tokens).map_err(|error| error.to_string()))
    }

    pub fn render(&self, messages: &[Message]) -> Result<String, TextError> {
        let environment = self.0.as_ref().map_err(|error| TextError::Template(error.clone()))?;
        let context = context! {
            messages => Value::from(Serde(messages)),
            add_generation_prompt => true,
            tools => (),
            documents => (),
        };
        let rendered = environment.get_template(NAME).and_then(|t| t.render(context));
        rendered.map_err(|error| TextError::Template(error.to_string()))
    }
}

fn environment(
    source: &str,
    special_tokens: &BTreeMap<String, String>,
) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_function("strftime_now", strftime_now);
    environment.add_filter("tojson", to_json);
    for (name, text) in special_tokens {
        environment.add_global(name.clone(), text.clone());
    }
    // Jinja reads every kind of line end as a newline.
    environment.add_template_owned(NAME, source.replace("\r\n", "\n").replace('\r', "\n"))?;
    Ok(environment)
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid("bad time format"))?;
    Ok(text)
}

fn to_json(value: Value, arguments: Kwargs) -> Result<String, Error> {
    let separators = match arguments.get::<Option<Vec<String>>>("separators")?.as_deref() {
        None => None,
        Some([comma, colon]) => Some((comma.clone(), colon.clone())),
        Some(_) => return Err(invalid("separators takes two strings")),
    };
    let style = Style {
        indent: arguments.get::<Option<u8>>("indent")?.map(usize::from),
        separators,
        sort_keys: arguments.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
        ensure_ascii: arguments.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false),
    };
    arguments.assert_all_used()?;
    Ok(style.dumps(&serde_json::to_value(&value).map_err(invalid)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render(source: &str, content: &str) -> Result<String, TextError> {
        let chat = [Message { role: "user".into(), content: content.into() }];
        ChatTemplate::new(source, &BTreeMap::new()).render(&chat)
    }

    #[test]
    fn python_habits_render_as_in_python() {
        for (source, want) in [
            ("{{ messages[0].content.strip().split('<')[0] }}", "é"),
            ("  {% if tools is none %}\r\nx\r\n  {% endif %}\r\n", "x\n"),
            ("{{ messages | tojson }}", r#"[{"role": "user", "content": " é<b> "}]"#),
            (
                "{{ {'b': [], 'a': [1]} | tojson(indent=1) }}",
                "{\n \"b\": [],\n \"a\": [\n  1\n ]\n}",
            ),
            (
                "{{ {'b': 'é', 'a': 1} | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}",
                r#"{"a":1,"b":"\u00e9"}"#,
            ),
            ("{{ strftime_now('%Y') | length }}", "4"),
        ] {
            assert_eq!(render(source, " é<b> ").unwrap(), want, "{source}");
        }
    }

    #[test]
    fn a_users_text_is_never_template_code() {
        let text = "{{ 7 * 7 }} {% raw %} <&>";
        assert_eq!(render("{{ messages[0].content }}", text).unwrap(), text);
    }

    #[test]
    fn a_template_that_refuses_is_broken_or_never_ends_says_so() {
        let endless =
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
        for (source, cause) in [
            ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
            ("{% if %}", "syntax error"),
            (endless, "fuel"),
        ] {
            let message = render(source, "").unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
