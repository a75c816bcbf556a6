//! The modules that a `quantization_config` says are not quantized.

use regex::Regex;
use serde_json::Value;

/// It serves to size a model from its config. Loading goes by the tensors.
pub struct Exclusions(Option<Regex>);

impl Exclusions {
    /// Leaves out the patterns that only Python can read, such as those that look ahead.
    pub fn read(json: &Value) -> Self {
        let lists = ["modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"];
        let listed = lists.iter().filter_map(|name| json[name].as_array()).flatten();
        let rules = json["dynamic"].as_object().into_iter().flat_map(|rules| rules.keys());
        let excluded = rules.map(String::as_str).filter(|rule| rule.starts_with("-:"));
        let entries = listed.filter_map(Value::as_str).chain(excluded);
        let patterns = Vec::from_iter(entries.filter_map(pattern));
        Self(if patterns.is_empty() { None } else { Regex::new(&patterns.join("|")).ok() })
    }

    /// Whether they cover a tensor, under its own name or the one that it has beside a vision tower.
    pub fn contains(&self, tensor: &str) -> bool {
        let module = tensor.trim_end_matches(".weight");
        self.0.as_ref().is_some_and(|all| {
            all.is_match(module)
                || all.is_match(&module.replacen("model.", "model.language_model.", 1))
        })
    }
}

/// An entry is a marked regular expression, or whole parts of a module's name with `*` for anything.
fn pattern(entry: &str) -> Option<String> {
    if let Some(regex) = entry.strip_prefix("re:").or(entry.strip_prefix("-:")) {
        return Some(format!("^(?:{regex})")).filter(|pattern| Regex::new(pattern).is_ok());
    }
    let parts = regex::escape(entry.trim_matches('.')).replace(r"\*", ".*");
    Some(format!(r"(?:^|\.){parts}(?:\.|$)"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_tools_way_to_name_a_module_covers_that_module_alone() {
        let modules = ["1.linear_attn.in_proj_z", "1.mlp.gate_proj", "11.self_attn.q_proj"];
        for (json, want) in [
            (json!({}), [false; 3]),
            (json!({"dynamic": {"-:.*attn.*": {}, ".*mlp.*": {}}}), [true, false, true]),
            (json!({"modules_to_not_convert": ["self_attn", "mlp.gate"]}), [false, false, true]),
            (json!({"modules_to_not_convert": ["model.layers.1."]}), [true, true, false]),
            (json!({"ignore": ["model.language_model.layers.1.linear*"]}), [true, false, false]),
            (json!({"ignore": ["re:(?!x)", "re:.*gate_proj$", "re:q_"]}), [false, true, false]),
        ] {
            let exclusions = Exclusions::read(&json);
            let covers = |module| exclusions.contains(&format!("model.layers.{module}.weight"));
            assert_eq!(modules.map(covers), want, "{json}");
        }
    }
}
