//! Chat templates, rendered as transformers renders them.

use std::collections::BTreeMap;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::Map;

use crate::TextError;
use crate::python_json::{MAX_BYTES, Style};

const NAME: &str = "chat template";

/// Instructions that one rendering may take, so that no template can loop for ever.
const FUEL: u64 = 20_000_000;

pub(crate) struct Template {
    pub source: String,
    environment: Result<Environment<'static>, String>,
}

impl Template {
    pub fn new(source: &str, special_tokens: &BTreeMap<String, String>) -> Self {
        let environment = environment(source, special_tokens).map_err(|error| error.to_string());
        Self { source: source.into(), environment }
    }

    pub fn check(&self) -> Result<&Environment<'static>, String> {
        self.environment.as_ref().map_err(String::clone)
    }

    /// The variables reach the template as values, never as source.
    pub fn render(&self, variables: &Map<String, serde_json::Value>) -> Result<String, TextError> {
        let (environment, mut output) =
            (self.check().map_err(TextError::Template)?, Bounded(Vec::new()));
        let template = environment.get_template(NAME);
        match template.and_then(|t| t.render_captured_to(Serde(variables), &mut output)) {
            Ok(_) => Ok(String::from_utf8(output.0).expect("a template writes text")),
            Err(error) if error.kind() == ErrorKind::WriteFailure => {
                Err(TextError::Template(format!("it wrote more than {} MiB", MAX_BYTES >> 20)))
            }
            Err(error) if error.kind() == ErrorKind::OutOfFuel => {
                Err(TextError::Template(format!("it took more than {FUEL} steps")))
            }
            Err(error) => Err(TextError::Template(error.to_string())),
        }
    }
}

struct Bounded(Vec<u8>);

impl std::io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let fitting = bytes.len().min(MAX_BYTES - self.0.len());
        self.0.extend(&bytes[..fitting]);
        Ok(fitting)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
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
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    environment.add_template_owned(NAME, without_generation_tags(&source))?;
    Ok(environment)
}

/// `{% generation %}` marks the assistant's text for training. Like `with`, it is a scope that
/// writes nothing of its own.
fn without_generation_tags(source: &str) -> String {
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+', ' ']));
        match tag {
            Some("generation" | "endgeneration") => piece.replacen("generation", "with", 1),
            _ => piece.into(),
        }
    };
    Vec::from_iter(source.split("{%").map(rewrite)).join("{%")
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
    let indent = match arguments.get::<Option<Value>>("indent")? {
        Some(unit) if unit.as_str().is_some() => Some(unit.to_string()),
        Some(count) if !count.is_none() => Some(" ".repeat(u8::try_from(count)?.into())),
        _ => None,
    };
    let style = Style {
        indent,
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
        let variables = serde_json::json!({"messages": [{"role": "user", "content": content}]});
        Template::new(source, &BTreeMap::new()).render(variables.as_object().unwrap())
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
            (endless, "more than 20000000 steps"),
            ("{% for a in range(99) %}{{ 'x' * 999999 }}{% endfor %}", "more than 32 MiB"),
        ] {
            let message = render(source, "").unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}
