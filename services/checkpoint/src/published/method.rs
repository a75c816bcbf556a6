//! `quantization_config`: what the tensors cannot say, and what has to be refused.

use serde_json::{Value, json};

use crate::config::Flaw;

/// Who packed the weights, where that matters.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    /// The tensors say all.
    Evident,
    Awq,
    /// The first version stores each zero point less one.
    Gptq {
        bits: usize,
        is_first_version: bool,
    },
}

/// Refuses a setting that is neither absent nor one of `known`, whatever its case.
fn allow(json: &Value, name: &str, known: Value) -> Result<(), Flaw> {
    let value =
        json[name].as_str().map_or_else(|| json[name].clone(), |text| text.to_lowercase().into());
    let is_known = value.is_null() || known.as_array().is_some_and(|known| known.contains(&value));
    if is_known {
        Ok(())
    } else {
        Err(Flaw::Unsupported(format!("quantization with {name} = {}", json[name])))
    }
}

/// Spans are worked out from the shapes of scales, which is sound for powers of two alone.
fn allow_spans(json: &Value) -> Result<(), Flaw> {
    for name in ["group_size", "q_group_size", "weight_block_size", "block_structure"] {
        let spans = json[name].as_array().map_or(std::slice::from_ref(&json[name]), Vec::as_slice);
        if !spans.iter().all(|span| {
            span.is_null() || span == -1 || span.as_u64().is_some_and(u64::is_power_of_two)
        }) {
            return allow(json, name, json!([]));
        }
    }
    Ok(())
}

/// Integer codes have a scale for at least 32 weights.
fn allow_integer_groups(json: &Value) -> Result<(), Flaw> {
    match json["group_size"].as_u64() {
        Some(..32) => allow(json, "group_size", json!([])),
        _ => Ok(()),
    }
}

/// The method that a `quantization_config` names, in lower case.
pub fn method_name(json: &Value) -> Option<String> {
    // Older releases of ModelOpt name only themselves.
    json["quant_method"].as_str().or(json["producer"]["name"].as_str()).map(str::to_lowercase)
}

impl Method {
    /// Reads the `quantization_config`, which may be null.
    pub fn read(json: &Value) -> Result<Self, Flaw> {
        allow_spans(json)?;
        match method_name(json).as_deref() {
            None if json.is_null() => Ok(Self::Evident),
            Some("fp8") => allow(json, "fmt", json!(["e4m3"])).map(|()| Self::Evident),
            Some("modelopt") => allow(json, "quant_algo", json!(["fp8", "nvfp4", "w4a16_nvfp4"]))
                .map(|()| Self::Evident),
            Some("mxfp4") => Ok(Self::Evident),
            Some("compressed-tensors") => compressed(json).map(|()| Self::Evident),
            Some("awq") => {
                allow_integer_groups(json)?;
                allow(json, "version", json!(["gemm"]))?;
                allow(json, "format", json!(["gemm"]))?;
                allow(json, "zero_point", json!([true]))?;
                allow(json, "bits", json!([4])).map(|()| Self::Awq)
            }
            Some("gptq") => {
                let format = if json["checkpoint_format"].is_null() {
                    "format"
                } else {
                    "checkpoint_format"
                };
                allow(json, format, json!(["gptq", "gptq_v2"]))?;
                allow_integer_groups(json)?;
                allow(json, "is_marlin_format", json!([false]))?;
                allow(json, "bits", json!([4, 8]))?;
                allow(json, "adapter", json!([]))?;
                allow(json, "rotation", json!([]))?;
                for rule in json["dynamic"].as_object().into_iter().flat_map(|rules| rules.values())
                {
                    allow_spans(rule)?;
                    if !rule["bits"].is_null() && rule["bits"] != json["bits"] {
                        return Err(Flaw::Unsupported(
                            "GPTQ with other bits for some modules (dynamic)".into(),
                        ));
                    }
                }
                let is_first_version =
                    !json[format].as_str().is_some_and(|name| name.ends_with('2'));
                Ok(Self::Gptq { bits: if json["bits"] == 8 { 8 } else { 4 }, is_first_version })
            }
            _ => Err(Flaw::Unsupported(format!("the quantization {}", json["quant_method"]))),
        }
    }
}

fn compressed(json: &Value) -> Result<(), Flaw> {
    let formats = json!([
        "dense",
        "float-quantized",
        "int-quantized",
        "naive-quantized",
        "pack-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mixed-precision"
    ]);
    allow(json, "format", formats.clone())?;
    allow(json, "transform_config", json!([{}]))?;
    allow(&json["sparsity_config"], "format", json!(["dense"]))?;
    for group in json["config_groups"].as_object().into_iter().flat_map(|groups| groups.values()) {
        allow(group, "format", formats.clone())?;
        allow(&group["weights"], "num_bits", json!([4, 8]))?;
        allow_spans(&group["weights"])?;
        if group["weights"]["type"] == "int" {
            allow_integer_groups(&group["weights"])?;
        }
    }
    Ok(())
}
