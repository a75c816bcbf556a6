//! Checkpoints with a layer for multi-token prediction (MTP), and what the reference makes of some.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{Device, Tensor};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tandem_checkpoint::{Checkpoint, Overrides, Quantize};
use tandem_kernels::Ops;
use tempfile::TempDir;

use crate::cluster::open;
use crate::tiny::Tiny;
use crate::{eagle, fixtures, widths};

/// The checkpoints under `tests/fixtures/mtp`.
pub const FIXTURES: [&str; 5] = ["deepseek_v3", "glm4_moe", "qwen3_5", "qwen3_5_moe", "qwen3_next"];

/// The file that [`add_layer`] writes.
pub const LAYER_FILE: &str = "model_mtp.safetensors";

const NORMS: [&str; 3] = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"];

/// A copy of one of the [`FIXTURES`], with a tokenizer.
pub fn fixture(name: &str) -> TempDir {
    let folder = Tiny::default().write();
    for file in ["config.json", "model.safetensors"] {
        let stored = fixtures::path(&format!("mtp/{name}/{file}"));
        std::fs::copy(stored, folder.path().join(file)).unwrap();
    }
    folder
}

/// The MTP layer of a target that has one.
pub fn draft(target: &Checkpoint, quantize: Option<Quantize>) -> Checkpoint {
    target.mtp_draft(&Overrides { quantize, ..Overrides::default() }).unwrap().unwrap()
}

/// For each of three drafted steps, the largest distance of a fixture's logits from the reference's.
pub async fn errors<B: Ops>(backend: B, name: &str) -> [f32; 3] {
    let folder = fixture(name);
    let target = open(folder.path()).await.unwrap();
    let loaded = widths::load(vec![backend], &target, Some(&draft(&target, None)));
    eagle::errors(&loaded, &fixtures::path(&format!("mtp/{name}/expected.safetensors")))
}

/// Gives a checkpoint of one file a copy of its last layer as its MTP layer, in whatever format that is stored.
/// It is right at times, since its input is mostly the embedding.
pub fn add_layer(folder: &Path) {
    let weight = |output, input, hidden_size| match input == output {
        true => 0.4,
        false if input >= hidden_size => ((7 * output + input) % 5) as f32 * 0.01 - 0.02,
        false => 0.0,
    };
    add_layer_with(folder, weight);
}

/// As [`add_layer`], with each weight of the projection given by its output, its input and the hidden size.
/// The layer has a file of its own, which only an index names.
pub fn add_layer_with(folder: &Path, weight: impl Fn(usize, usize, usize) -> f32) {
    let config: Value =
        serde_json::from_slice(&std::fs::read(folder.join("config.json")).unwrap()).unwrap();
    let hidden_size = config["hidden_size"].as_u64().unwrap() as usize;
    let last = format!("model.layers.{}.", config["num_hidden_layers"].as_u64().unwrap() - 1);
    let inputs = 2 * hidden_size;
    let values = (0..hidden_size * inputs).map(|at| weight(at / inputs, at % inputs, hidden_size));
    let projection = Tensor::from_vec(values.collect(), (hidden_size, inputs), &Device::Cpu);
    let ones = Tensor::new(vec![1.0f32; hidden_size], &Device::Cpu).unwrap();
    let mut own = HashMap::from(NORMS.map(|name| (format!("mtp.{name}.weight"), ones.clone())));
    own.insert("mtp.fc.weight".into(), projection.unwrap());
    let own = safetensors::serialize(own, None).unwrap();

    let stored = std::fs::read(folder.join("model.safetensors")).unwrap();
    let mut layer = SafeTensors::deserialize(&own).unwrap().tensors();
    let mut index = json!({});
    for (name, tensor) in SafeTensors::deserialize(&stored).unwrap().tensors() {
        index[&name] = "model.safetensors".into();
        layer.extend(name.strip_prefix(&last).map(|rest| (format!("mtp.layers.0.{rest}"), tensor)));
    }
    layer.iter().for_each(|(name, _)| index[name] = LAYER_FILE.into());
    safetensors::serialize_to_file(layer, None, &folder.join(LAYER_FILE)).unwrap();
    let index = json!({"weight_map": index}).to_string();
    std::fs::write(folder.join("model.safetensors.index.json"), index).unwrap();
}

/// Changes the tensors in a file.
pub fn edit_tensors(file: &Path, edit: impl FnOnce(&mut HashMap<String, Tensor>)) {
    let mut tensors = candle_core::safetensors::load(file, &Device::Cpu).unwrap();
    edit(&mut tensors);
    candle_core::safetensors::save(&tensors, file).unwrap();
}

/// The sizes of GLM-4.5-Air.
pub fn glm_4_5_air() -> Value {
    json!({
        "model_type": "glm4_moe", "num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10_944,
        "num_attention_heads": 96, "head_dim": 128, "vocab_size": 151_552,
    })
}
