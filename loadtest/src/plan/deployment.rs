//! A cluster as flags for `tandem`, and as values for the chart.

use serde::Serialize;
use serde_json::{Map, Value, json};
use tandem_checkpoint::Quantize;
use tandem_domain::Tier;
use tandem_kernels::KvDtype;
use tandem_sim::{Profile, Profiles, Setup};

use super::tiers::uses_tiers;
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

/// In whole GiB or else MiB, as both flags and the chart take them.
fn size(bytes: u64) -> String {
    match bytes {
        0 => "0".into(),
        _ if bytes.is_multiple_of(1 << 30) => format!("{}Gi", bytes >> 30),
        _ => format!("{}Mi", bytes.div_ceil(1 << 20)),
    }
}

/// A default host tier follows a node's memory, so its size is stated if the plan depends on it.
fn host_tier(trial: &Trial, profile: &Profile) -> Option<Setting> {
    let tiers = trial.setup.tiers;
    let is_stated = tiers.host_bytes.is_some() || uses_tiers(trial);
    is_stated.then(|| setting("kv-host", "kvHost", size(tiers.sizes(profile)[Tier::Host])))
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
    /// For the cluster of a `trial`, whose nodes have these `profiles`.
    pub(super) fn new(trial: &Trial, profiles: Profiles<'_>, models: &ModelFlags) -> Self {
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
        let disk_gibibytes = trial.setup.tiers.disk_bytes.div_ceil(1 << 30);
        let disk = (disk_gibibytes > 0).then(|| format!("{disk_gibibytes}Gi"));
        let pool = |profile: &Profile| {
            let mut settings = vec![
                setting("tensor-parallel", "tensorParallel", profile.ranks.count),
                setting("max-step-tokens", "maxStepTokens", max_step_tokens),
            ];
            settings.extend(host_tier(trial, profile));
            settings
        };
        let node_flags = |role: &str, profile| {
            let mut flags = vec![format!("--role {role}")];
            flags.extend(as_flags(&model).chain(as_flags(&pool(profile))));
            flags.extend(disk.iter().map(|size| format!("--kv-disk DIR --kv-disk-size {size}")));
            flags.extend(extra_args.iter().map(|arg| arg.replacen('=', " ", 1)));
            flags.join(" ")
        };
        let pool_values = |replicas: usize, profile: &Profile| {
            let mut values = Map::from_iter([("replicas".into(), replicas.into())]);
            if replicas > 0 {
                values.extend(as_values(&pool(profile)));
                values.extend(disk.iter().map(|size| ("kvDisk".into(), json!({"size": size}))));
                let gpus = if profile.is_cpu() { 0 } else { profile.ranks.count };
                values.insert("gpus".into(), gpus.into());
                values.extend(
                    (!extra_args.is_empty()).then(|| ("extraArgs".into(), json!(extra_args))),
                );
            }
            Value::Object(values)
        };
        let mut main = as_values(&model);
        main.insert("prefill".into(), pool_values(prefill_nodes, profiles.prefill));
        main.insert("decode".into(), pool_values(decode_nodes, profiles.decode));
        Self {
            router_flags: Vec::from_iter(as_flags(&router)).join(" "),
            prefill_flags: (prefill_nodes > 0).then(|| node_flags("prefill", profiles.prefill)),
            decode_flags: node_flags("decode", profiles.decode),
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
