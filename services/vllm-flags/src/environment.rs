//! The `VLLM_` variables.

use std::collections::BTreeMap;

use crate::{Error, Launch};

/// The process's variables.
pub type Environment = BTreeMap<String, String>;

const API_KEY: &str = "VLLM_API_KEY";

/// Variables that change the model or its answers, unless they are empty, 0 or false.
const REFUSED: [(&str, &str); 7] = [
    ("VLLM_ALLOW_RUNTIME_LORA_UPDATING", NO_LORA),
    ("VLLM_LORA_RESOLVER_CACHE_DIR", NO_LORA),
    ("VLLM_LORA_RESOLVER_HF_REPO_LIST", NO_LORA),
    ("VLLM_MODEL_REDIRECT_PATH", "unset it, and give the model's folder as MODEL"),
    ("VLLM_USE_MODELSCOPE", "unset it, download the model, and give its folder as MODEL"),
    ("VLLM_SYSTEM_START_DATE", "unset it, and give --default-chat-template-kwargs a template_date"),
    ("VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS", "unset it, and change the --chat-template"),
];
const NO_LORA: &str = "unset it, since Tandem has no LoRA";

pub fn apply(environment: &Environment, launch: &mut Launch) -> Result<(), Error> {
    let is_vllms = |name: &str| name.starts_with("VLLM_") && !is_service_link(name, environment);
    for (name, value) in environment.iter().filter(|(name, _)| is_vllms(name)) {
        if name == API_KEY {
            if environment.contains_key("TANDEM_API_KEY") {
                launch.skip(name, "TANDEM_API_KEY is set too");
            } else if value.is_empty() {
                launch.skip(name, "it is empty");
            } else {
                launch.map(name, "api-key", value);
            }
            continue;
        }
        // A lost key must not go unnoticed.
        if strsim::damerau_levenshtein(name, API_KEY) <= 2 {
            return Err(Error::invalid(name, "is no variable of vLLM's; set VLLM_API_KEY instead"));
        }
        let is_off = ["", "0", "false"].contains(&value.trim().to_lowercase().as_str());
        match REFUSED.iter().find(|(refused, _)| refused == name) {
            Some((_, reason)) if !is_off => return Err(Error::unsupported(name, reason)),
            _ if name == "VLLM_CPU_KVCACHE_SPACE" => {
                launch.skip(name, "--kv-cache-memory-bytes sizes the KV cache");
            }
            _ => launch.skip(name, "of vLLM's variables, Tandem reads only VLLM_API_KEY"),
        }
    }
    Ok(())
}

/// Whether Kubernetes has set it for a Service, as it sets `VLLM_PORT=tcp://…` for one named `vllm`.
fn is_service_link(name: &str, environment: &Environment) -> bool {
    let services = environment.keys().filter_map(|other| other.strip_suffix("_SERVICE_HOST"));
    let mut rests = services.filter_map(|service| name.strip_prefix(service));
    rests.any(|rest| rest == "_PORT" || rest.starts_with("_PORT_") || rest.starts_with("_SERVICE_"))
}
