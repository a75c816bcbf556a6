//! From vLLM's flags to those of `tandem up`. Each step takes its flags out, and the rest are skipped or refused.

use serde_json::Value;

use crate::catalog::Treatment;
use crate::flags::{Flag, Flags, json_or_text, size, take_object};
use crate::names::{Arity, Names};
use crate::{Environment, Error, Launch, speculative};

const DEFAULT_HOST: &str = "127.0.0.1";
const DEFAULT_PORT: &str = "8000";
/// Memory is set aside for logits of each token of a step: over 1 MB each with Qwen's vocabulary. The 32,768
/// tokens of many launch lines would leave none for KV.
const MAX_STEP_TOKENS: u64 = 2048;

/// vLLM's flags whose values Tandem's take as they are.
const RENAMED: [(&str, &str); 3] =
    [("revision", "hub-revision"), ("ssl-certfile", "tls-cert"), ("ssl-keyfile", "tls-key")];
/// Flags whose values the Hub's client reads from these variables.
const HUB_VARIABLES: [(&str, &str); 2] =
    [("download-dir", "HF_HUB_CACHE"), ("hf-token", "HF_TOKEN")];

/// Methods that only name the format of a quantized checkpoint.
const CHECKPOINT_FORMATS: &str = "
    auto_awq auto_gptq awq awq_marlin compressed-tensors gguf gpt_oss_mxfp4 gptq gptq_marlin modelopt
    modelopt_fp4 moe_wna16";
/// Methods with which vLLM also quantizes a plain checkpoint while it loads.
const ONLINE_METHODS: [&str; 2] = ["fp8", "mxfp4"];

pub fn apply(
    mut flags: Flags<'_>,
    names: &Names<'_>,
    environment: &Environment,
    launch: &mut Launch,
) -> Result<(), Error> {
    let flags = &mut flags;
    if flags.get("model").is_none() && !environment.contains_key("TANDEM_MODEL") {
        return Err(Error::NoModel);
    }
    check_tokenizer(flags)?;
    config_overrides(flags, launch)?;
    generation_config(flags, launch)?;
    // These come before the steps that give way to them.
    pass_through(flags, environment, launch)?;
    for (name, own) in RENAMED {
        flags.take(name).inspect(|value| launch.map(&format!("--{name}"), own, value));
    }
    for (name, variable) in HUB_VARIABLES {
        let value = flags.take(name).filter(|value| !value.is_empty());
        launch.variables.extend(value.map(|value| (variable, value)));
    }
    addresses(flags, environment, launch)?;
    allowed_origins(flags, launch)?;
    parallelism(flags, environment, launch)?;
    limits(flags, launch)?;
    if let Some(flag) = flags.remove("async-scheduling") {
        launch.map(&flag.written, "overlap-schedule", if flag.is_on { "auto" } else { "off" });
    }
    precision(flags, launch)?;
    speculative::apply(flags, launch)?;
    structured_outputs(flags, names, launch)?;
    flags.0.iter().try_for_each(|flag| skip_or_refuse(flag, launch))
}

fn take_number(flags: &mut Flags<'_>, name: &str) -> Result<Option<u64>, Error> {
    let problem = "takes a whole number, such as 8, 32k (32,000) or 32K (32,768)";
    let number =
        |text: String| size(&text).ok_or_else(|| Error::invalid(&format!("--{name}"), problem));
    flags.take(name).map(number).transpose()
}

fn take_port(flags: &mut Flags<'_>, name: &str) -> Result<Option<String>, Error> {
    let wrong = || Error::invalid(&format!("--{name}"), "takes a number from 0 to 65535");
    let port = |text: String| text.parse::<u16>().map(|port| port.to_string()).map_err(|_| wrong());
    flags.take(name).map(port).transpose()
}

fn pass_through(
    flags: &mut Flags<'_>,
    environment: &Environment,
    launch: &mut Launch,
) -> Result<(), Error> {
    let passes = |flag: &mut Flag<'_>| {
        let is_list = ["api-key", "served-model-name"].contains(&flag.definition.name);
        is_list || flag.definition.treatment.is_none()
    };
    for flag in flags.0.extract_if(.., passes) {
        let name = flag.definition.name;
        let variable = format!("TANDEM_{}", name.to_uppercase().replace('-', "_"));
        if flag.definition.arity != Arity::Switch {
            flag.values.iter().for_each(|value| launch.push(name, value));
        } else if flag.is_on {
            launch.args.push(format!("--{name}"));
        } else if environment.contains_key(&variable) {
            return Err(Error::invalid(
                &flag.written,
                &format!("cannot undo {variable}; unset that"),
            ));
        }
    }
    Ok(())
}

fn check_tokenizer(flags: &mut Flags<'_>) -> Result<(), Error> {
    for (name, of_model) in [("tokenizer", "model"), ("tokenizer-revision", "revision")] {
        let given = flags.take(name);
        if given.is_some() && given.as_deref() != flags.get(of_model).map(Flag::value) {
            let reason = "Tandem uses the model's own tokenizer; leave it out";
            return Err(Error::unsupported(&format!("--{name}"), reason));
        }
    }
    Ok(())
}

fn config_overrides(flags: &mut Flags<'_>, launch: &mut Launch) -> Result<(), Error> {
    let mut overrides = take_object(flags, "hf-overrides")?;
    for name in ["rope-scaling", "rope-theta"] {
        overrides
            .extend(flags.take(name).map(|text| (name.replace('-', "_"), json_or_text(&text))));
    }
    if !overrides.is_empty() {
        launch.push("hf-overrides", &Value::from(overrides).to_string());
    }
    Ok(())
}

fn generation_config(flags: &mut Flags<'_>, launch: &mut Launch) -> Result<(), Error> {
    let mut overrides = take_object(flags, "override-generation-config")?;
    if overrides.contains_key("max_new_tokens") {
        let reason = "it is the default, and a request may ask for more";
        launch.skip("max_new_tokens as a limit", reason);
    }
    match flags.take("generation-config").as_deref() {
        None | Some("auto") => {}
        Some("vllm") => {
            for key in
                ["temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens"]
            {
                overrides.entry(key).or_insert(Value::Null);
            }
        }
        Some(_) => {
            let reason = "give auto or vllm, and the settings in --override-generation-config";
            return Err(Error::unsupported("--generation-config with a folder", reason));
        }
    }
    if !overrides.is_empty() {
        launch.push("override-generation-config", &Value::from(overrides).to_string());
    }
    Ok(())
}

fn addresses(
    flags: &mut Flags<'_>,
    environment: &Environment,
    launch: &mut Launch,
) -> Result<(), Error> {
    let usual = environment.get("TANDEM_HTTP").and_then(|address| address.rsplit_once(':'));
    let (usual_host, usual_port) = usual.unwrap_or((DEFAULT_HOST, DEFAULT_PORT));
    let host = flags.take("host");
    let port = take_port(flags, "port")?;
    let is_given = host.is_some() || port.is_some();
    // `tandem up` puts an IPv6 address in brackets.
    let host = host.as_deref().unwrap_or(usual_host);
    let port = port.as_deref().unwrap_or(usual_port);
    if is_given {
        launch.map("--host and --port", "http", &format!("{host}:{port}"));
    }
    if let Some(grpc_port) = take_port(flags, "grpc-port")? {
        launch.map("--grpc-port", "grpc", &format!("{host}:{grpc_port}"));
    } else if port != DEFAULT_PORT
        && !launch.has("grpc")
        && !environment.contains_key("TANDEM_GRPC")
    {
        // Servers that differ only in --port have to run side by side.
        launch.push("grpc", &format!("{DEFAULT_HOST}:0"));
    }
    Ok(())
}

fn allowed_origins(flags: &mut Flags<'_>, launch: &mut Launch) -> Result<(), Error> {
    let Some(text) = flags.take("allowed-origins") else { return Ok(()) };
    let problem = r#"takes a JSON list, such as ["https://chat.example.com"]"#;
    let wrong = || Error::invalid("--allowed-origins", problem);
    for origin in json_or_text(&text).as_array().ok_or_else(wrong)? {
        launch.push("allowed-origin", origin.as_str().ok_or_else(wrong)?);
    }
    Ok(())
}

/// The line takes as many GPUs as it does in vLLM.
fn parallelism(
    flags: &mut Flags<'_>,
    environment: &Environment,
    launch: &mut Launch,
) -> Result<(), Error> {
    let mut width = take_number(flags, "tensor-parallel-size")?;
    let mut replicas = take_number(flags, "data-parallel-size")?;
    if let Some(flag) = flags.remove("enable-expert-parallel") {
        launch.skip(&flag.written, "tensor parallelism divides the experts too");
        // vLLM then divides the experts among all these GPUs, and a replica may not fit on fewer.
        if let Some(replicas) = replicas.take_if(|_| flag.is_on) {
            width = Some(width.unwrap_or(1).saturating_mul(replicas));
        }
    }
    if let Some(width) = width {
        launch.map("--tensor-parallel-size", "tensor-parallel", &width.to_string());
    }
    if let Some(replicas) = replicas {
        launch.map("--data-parallel-size", "decode", &replicas.to_string());
    }
    // A prefill node would take further GPUs, or half of the KV memory.
    if !launch.has("prefill") && !environment.contains_key("TANDEM_PREFILL") {
        launch.push("prefill", "0");
    }
    Ok(())
}

fn limits(flags: &mut Flags<'_>, launch: &mut Launch) -> Result<(), Error> {
    // Tandem always serves as much of the context as fits.
    let is_auto =
        |flag: &Flag<'_>| flag.value() == "-1" || flag.value().eq_ignore_ascii_case("auto");
    if flags.get("max-model-len").is_some_and(is_auto) {
        flags.remove("max-model-len");
    }
    if let Some(tokens) = take_number(flags, "max-model-len")? {
        launch.push("max-model-len", &tokens.to_string());
    }
    if let Some(tokens) = take_number(flags, "max-num-batched-tokens")? {
        if tokens > MAX_STEP_TOKENS {
            let setting = format!("--max-num-batched-tokens beyond {MAX_STEP_TOKENS}");
            launch.skip(
                &setting,
                "longer steps take much memory here; --max-step-tokens sets any length",
            );
        }
        let tokens = tokens.min(MAX_STEP_TOKENS).to_string();
        launch.map("--max-num-batched-tokens", "max-step-tokens", &tokens);
    }
    if let Some(bytes) = take_number(flags, "kv-cache-memory-bytes")? {
        launch.map("--kv-cache-memory-bytes", "kv-memory", &bytes.to_string());
    }
    if let Some(gib) = flags.take("kv-offloading-size") {
        let size = gib.parse::<f64>().ok().filter(|gib| gib.is_finite() && *gib >= 0.0);
        let wrong = || Error::invalid("--kv-offloading-size", "takes a number of GiB");
        launch.map("--kv-offloading-size", "kv-host", &format!("{}GiB", size.ok_or_else(wrong)?));
    }
    if let Some(seconds) = take_number(flags, "shutdown-timeout")? {
        launch.map("--shutdown-timeout", "drain-timeout", &format!("{seconds}s"));
    }
    Ok(())
}

fn precision(flags: &mut Flags<'_>, launch: &mut Launch) -> Result<(), Error> {
    const KV: &str = "--kv-cache-dtype";
    match flags.take("kv-cache-dtype").as_deref() {
        None | Some("auto") => {}
        Some("bfloat16") => launch.map(KV, "kv-precision", "bf16"),
        Some("int8_per_token_head") => launch.map(KV, "kv-precision", "int8"),
        Some(_) if launch.has("kv-precision") => launch.skip(KV, "--kv-precision is given too"),
        Some(other) => {
            let reason = "add --kv-precision int8 for a KV cache of 8 bits, or --kv-precision bf16";
            return Err(Error::unsupported(&format!("{KV} {other}"), reason));
        }
    }
    match flags.take("quantization") {
        None => {}
        Some(_) if launch.has("quantize") => {
            launch.skip("--quantization", "--quantize is given too")
        }
        Some(method) if ONLINE_METHODS.contains(&method.as_str()) => {
            launch.expected_quantization = Some(method);
        }
        Some(method) if CHECKPOINT_FORMATS.split_whitespace().any(|format| format == method) => {
            launch.skip("--quantization", "the checkpoint's config names its format");
        }
        Some(method) => {
            let reason = "use --quantize int8 or int4, or a checkpoint of docs/quantization.md";
            return Err(Error::unsupported(&format!("--quantization {method}"), reason));
        }
    }
    Ok(())
}

fn structured_outputs(
    flags: &mut Flags<'_>,
    names: &Names<'_>,
    launch: &mut Launch,
) -> Result<(), Error> {
    const SWITCHES: [&str; 3] =
        ["disable_additional_properties", "disable_any_whitespace", "enable_in_reasoning"];
    for (key, value) in take_object(flags, "structured-outputs-config")? {
        let setting = format!("--structured-outputs-config.{key}");
        if let ("reasoning_parser", Some(parser)) = (key.as_str(), value.as_str()) {
            let mut as_flag = Flags::default();
            as_flag.add("--reasoning-parser", vec![parser.into()], names)?;
            skip_or_refuse(&as_flag.0[0], launch)?;
        } else if key == "backend" || (value == false && SWITCHES.contains(&key.as_str())) {
            launch.skip(&setting, "structured output always uses llguidance");
        } else {
            return Err(Error::unsupported(&setting, "structured output has no such setting here"));
        }
    }
    Ok(())
}

fn skip_or_refuse(flag: &Flag<'_>, launch: &mut Launch) -> Result<(), Error> {
    let harmless = flag.definition.harmless;
    match flag.definition.treatment {
        Some(Treatment::Skipped(reason)) => launch.skip(&flag.written, reason),
        Some(Treatment::Refused(_)) if !flag.is_on => {
            launch.skip(&flag.written, "it is always off")
        }
        Some(Treatment::Refused(reason)) if harmless.is_empty() => {
            return Err(Error::unsupported(&flag.written, reason));
        }
        Some(Treatment::Refused(reason)) => {
            let setting = format!("{} {}", flag.written, flag.value());
            if !harmless.split('|').any(|value| value == flag.value()) {
                return Err(Error::unsupported(&setting, reason));
            }
            launch.skip(
                &setting,
                "Tandem does that anyway, or follows the checkpoint and its template",
            );
        }
        Some(Treatment::Mapped) | None => unreachable!("a step takes {}", flag.written),
    }
    Ok(())
}
