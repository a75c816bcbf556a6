//! A cluster as flags for `tandem`, and as values for the chart.

use serde::Serialize;
use serde_json::{Map, Value, json};
use tandem_checkpoint::Quantize;
use tandem_kernels::KvDtype;
use tandem_sim::{Profile, Setup};

use super::{Storage, Trial};

/// What the planner was told of the models, and what nodes therefore have to be told.
#[derive(Clone, Debug, Default)]
pub struct ModelFlags {
    /// As `--model`, if a node can load the model by that name.
    pub model: Option<String>,
    /// As `--draft`, if a node can load the draft by that name.
    pub draft: Option<String>,
    /// The target's precision.
    pub storage: Storage,
    /// Flags for the draft that the chart has no values for, each as `--flag=value`.
    pub draft_args: Vec<String>,
}

/// How to start a cluster.
#[derive(Clone, Debug, Serialize)]
pub struct Deployment {
    /// For `tandem router`.
    pub router_flags: String,
    /// For each prefill node's `tandem node`, if there are any.
    pub prefill_flags: Option<String>,
    /// For each decode node's `tandem node`.
    pub decode_flags: String,
    /// For the Helm chart.
    pub chart_values: Value,
}

/// One setting under both its names.
struct Setting {
    flag: &'static str,
    chart_key: &'static str,
    value: Value,
}

fn setting(flag: &'static str, chart_key: &'static str, value: impl Into<Value>) -> Setting {
    Setting { flag, chart_key, value: value.into() }
}

fn as_flags(settings: &[Setting]) -> impl Iterator<Item = String> {
    settings.iter().map(|Setting { flag, value, .. }| match value.as_str() {
        Some(text) => format!("--{flag} {}", shell_word(text)),
        None => format!("--{flag} {value}"),
    })
}

fn shell_word(text: &str) -> String {
    let is_plain = text.chars().all(|c| c.is_alphanumeric() || "/._-".contains(c));
    if is_plain { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

fn as_values(settings: &[Setting]) -> Map<String, Value> {
    settings.iter().map(|setting| (setting.chart_key.into(), setting.value.clone())).collect()
}

impl ModelFlags {
    fn settings(&self, drafts: bool) -> Vec<Setting> {
        // Without a name, a node would take the default model or draft, and not the planned one.
        let model = self.model.as_deref().unwrap_or("MODEL");
        let draft = if drafts { self.draft.as_deref().unwrap_or("DRAFT") } else { "none" };
        let quantize = self.storage.quantize.map(|quantize| match quantize {
            Quantize::Int8 => "int8",
            Quantize::Int5 => "int5",
            Quantize::Int4 => "int4",
        });
        let kv = (self.storage.kv == KvDtype::Int8).then_some("int8");
        let all = [
            setting("model", "model", model),
            setting("draft", "draft", draft),
            setting("quantize", "quantize", quantize),
            setting("kv-precision", "kvPrecision", kv),
        ];
        all.into_iter().filter(|setting| !setting.value.is_null()).collect()
    }
}

impl Deployment {
    /// For the cluster of a `trial`, whose decode nodes have this `profile`.
    pub(super) fn new(trial: &Trial, profile: &Profile, models: &ModelFlags) -> Self {
        let Setup { prefill_nodes, decode_nodes, draft_tokens, max_step_tokens, .. } = trial.setup;
        let mode = if prefill_nodes > 0 { "always" } else { "never" };
        let mut router = vec![setting("disaggregate", "disaggregate", mode)];
        let milliseconds = trial.gap_target.map(|gap| (gap * 1e6).round() / 1e3);
        router
            .extend(milliseconds.map(|gap| setting("gap-target", "gapTarget", format!("{gap}ms"))));
        let model = models.settings(draft_tokens > 0);
        let mut extra_args = Vec::new();
        if draft_tokens > 0 {
            extra_args.push(format!("--draft-tokens={draft_tokens}"));
            extra_args.extend_from_slice(&models.draft_args);
        }
        let pool = |width: usize| {
            [
                setting("tensor-parallel", "tensorParallel", width),
                setting("max-step-tokens", "maxStepTokens", max_step_tokens),
            ]
        };
        let node_flags = |role: &str, width| {
            let mut flags = vec![format!("--role {role}")];
            flags.extend(as_flags(&model).chain(as_flags(&pool(width))));
            flags.extend(extra_args.iter().map(|arg| arg.replacen('=', " ", 1)));
            flags.join(" ")
        };
        let pool_values = |replicas: usize, width| {
            let mut values = Map::from_iter([("replicas".into(), replicas.into())]);
            if replicas > 0 {
                values.extend(as_values(&pool(width)));
                values.insert("gpus".into(), json!(if profile.is_cpu() { 0 } else { width }));
                values.extend(
                    (!extra_args.is_empty()).then(|| ("extraArgs".into(), json!(extra_args))),
                );
            }
            Value::Object(values)
        };
        let widths = trial.tensor_parallel;
        let mut main = as_values(&model);
        main.insert("prefill".into(), pool_values(prefill_nodes, widths.prefill));
        main.insert("decode".into(), pool_values(decode_nodes, widths.decode));
        Self {
            router_flags: Vec::from_iter(as_flags(&router)).join(" "),
            prefill_flags: (prefill_nodes > 0).then(|| node_flags("prefill", widths.prefill)),
            decode_flags: node_flags("decode", widths.decode),
            chart_values: json!({"router": as_values(&router), "models": {"main": main}}),
        }
    }

    /// The chart's values as YAML.
    pub fn values_yaml(&self) -> String {
        yaml(&self.chart_values, 0)
    }
}

/// Each line begins with a line break. Scalars and lists are JSON, which YAML reads.
fn yaml(value: &Value, depth: usize) -> String {
    let Value::Object(fields) = value else { return format!(" {value}") };
    let line = |(key, value)| format!("\n{}{key}:{}", "  ".repeat(depth), yaml(value, depth + 1));
    fields.iter().map(line).collect()
}
