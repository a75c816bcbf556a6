//! The settings that `generation_config.json` suggests.

use serde_json::Value;
use tandem_domain::{Defaults, Penalties, Sampling};

/// Reads the file's content, or null. The error says which setting is unusable.
pub fn read(json: &Value) -> Result<Defaults, String> {
    let number = |name: &str, default: f32| match &json[name] {
        Value::Null => Ok(default),
        value => value.as_f64().map(|x| x as f32).ok_or_else(|| format!("{name} is {value}")),
    };
    let temperature = if json["do_sample"] == false { 0.0 } else { number("temperature", 1.0)? };
    let sampling = Sampling {
        temperature,
        // Zero and minus one both keep all tokens.
        top_k: number("top_k", 0.0)? as u32,
        top_p: number("top_p", 1.0)?,
        min_p: number("min_p", 0.0)?,
    };
    let repetition = number("repetition_penalty", 1.0)?;
    let penalties = Penalties { repetition, ..Penalties::NONE };
    sampling.check().and(penalties.check()).map_err(|error| error.to_string())?;
    let max_tokens = Some(number("max_new_tokens", 0.0)? as u32 as usize).filter(|most| *most > 0);
    Ok(Defaults { sampling, repetition_penalty: repetition, max_tokens })
}

/// The settings as bytes, for the revision.
pub fn identity(defaults: &Defaults) -> Vec<u8> {
    let Sampling { temperature, top_k, top_p, min_p } = defaults.sampling;
    let numbers = [temperature, top_p, min_p, defaults.repetition_penalty].map(f32::to_bits);
    let counts = [top_k, defaults.max_tokens.unwrap_or(0) as u32];
    numbers.into_iter().chain(counts).flat_map(u32::to_le_bytes).collect()
}
