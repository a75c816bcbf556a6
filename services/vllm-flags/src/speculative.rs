//! From `--speculative-config` to `--draft` and `--draft-tokens`.

use serde_json::Value;

use crate::flags::{Flags, json_or_text, take_object};
use crate::{Error, Launch};

const FLAG: &str = "--speculative-config";

const NGRAM_METHODS: [&str; 3] = ["ngram", "ngram_gpu", "suffix"];
/// Tandem tells these apart by the draft's own config.
const MODEL_METHODS: [&str; 4] = ["draft_model", "eagle3", "dflash", "dspark"];
/// Drafts that Tandem cannot run.
const OTHER_METHODS: [&str; 4] = ["eagle", "medusa", "mlp_speculator", "dfly"];

/// The keys that only tune vLLM's drafting.
const SKIPPED_KEYS: &str = "
    attention_backend code_revision disable_by_batch_size disable_padded_drafter_batch
    draft_decode_context_parallel_size draft_enable_eplb draft_lm_head_quantization draft_load_config
    draft_sample_method draft_temperature_scale draft_tensor_parallel_size dspark_draft_topk
    enable_adaptive_verification enforce_eager index_share_for_mtp_iteration kv_cache_dtype
    max_model_len moe_backend num_speculative_tokens_per_batch_size parallel_drafting
    prefill_context_kv_only prefill_skip_draft_verification prompt_lookup_max prompt_lookup_min
    quantization revision speculative_token_tree speculator_options suffix_decoding_corpus_tokens
    suffix_decoding_max_cached_requests suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth
    suffix_decoding_min_token_prob use_local_argmax_reduction xpress_topc";

pub fn apply(flags: &mut Flags<'_>, launch: &mut Launch) -> Result<(), Error> {
    let mut config = take_object(flags, "speculative-config")?;
    for (flag, key) in [("spec-method", "method"), ("spec-model", "model")] {
        config.extend(flags.take(flag).map(|text| (key.into(), text.into())));
    }
    let tokens = flags.take("spec-tokens");
    config.extend(tokens.map(|text| ("num_speculative_tokens".into(), json_or_text(&text))));
    config.retain(|_, value| !value.is_null());
    if config.is_empty() {
        return Ok(());
    }

    for (key, value) in &config {
        let setting = format!("{FLAG}.{key}");
        match key.as_str() {
            "method" | "model" if value.is_string() => {}
            "method" | "model" => return Err(Error::invalid(&setting, "takes a string")),
            "num_speculative_tokens" => {}
            "rejection_sample_method" if value != "standard" && value != "block" => {
                let reason = "Tandem accepts only the tokens that the model itself would give";
                return Err(Error::unsupported(&format!("{setting} {value}"), reason));
            }
            _ if key == "rejection_sample_method"
                || SKIPPED_KEYS.split_whitespace().any(|skipped| skipped == key) =>
            {
                launch.skip(&setting, "the --draft flags tune drafting");
            }
            _ => {
                let reason = "Tandem reads method, model and num_speculative_tokens";
                return Err(Error::unsupported(&setting, reason));
            }
        }
    }

    let method = config.get("method").and_then(Value::as_str);
    let model = config.get("model").and_then(Value::as_str);
    let draft = match (method, model) {
        (None, Some("ngram" | "[ngram]")) => Some("lookup"),
        (Some(method), _) if NGRAM_METHODS.contains(&method) => Some("lookup"),
        (Some(method), None) if method.ends_with("mtp") => Some("mtp"),
        // That model may hold a layer that the target lacks, so the target's own is not demanded.
        (Some(method), Some(_)) if method.ends_with("mtp") => {
            let reason = "Tandem drafts with the served model's own MTP layer, if it has one";
            launch.skip(&format!("{FLAG}.model"), reason);
            None
        }
        (Some(method), _) if OTHER_METHODS.contains(&method) => {
            let reason = "Tandem has no such draft; without --draft it uses its default one, for the same tokens";
            launch.skip(&format!("{FLAG} with method {method}"), reason);
            return Ok(());
        }
        (Some(method), _) if !MODEL_METHODS.contains(&method) => {
            let reason = "use ngram, suffix, mtp, draft_model, eagle3, dflash or dspark";
            return Err(Error::unsupported(&format!("{FLAG}.method {method}"), reason));
        }
        (_, Some(model)) => Some(model),
        (_, None) => return Err(Error::invalid(FLAG, "needs a model, or the method ngram or mtp")),
    };
    draft.inspect(|draft| launch.map(FLAG, "draft", draft));
    if let Some(tokens) = config.get("num_speculative_tokens") {
        let setting = format!("{FLAG}.num_speculative_tokens");
        let tokens =
            tokens.as_u64().ok_or_else(|| Error::invalid(&setting, "takes a whole number"))?;
        launch.map(&setting, "draft-tokens", &tokens.to_string());
    }
    Ok(())
}
