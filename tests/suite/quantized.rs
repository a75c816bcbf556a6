//! Published quantized formats against the tools that wrote them, and our own quantization.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};
use tandem_checkpoint::{Checkpoint, Converter, Loaded, Quantize, Wanted, quiet};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::Cpu;
use tandem_kernels::{Device as _, KvDtype, Ops, Partition, Reference, leaf_unit_of};
use tandem_node::invariance_check::{self, plain, tiny_requests};
use tandem_tests::cluster::{cpu, open, quantized};
use tandem_tests::fixtures::{Family, PUBLISHED, path};
use tandem_tests::tiny::{Tiny, edit_json};

/// Checks each module that a fixture lists against the checksum of what its tool decoded.
pub fn assert_decodes(checkpoint: &Checkpoint, listed: &Path) {
    let listed: BTreeMap<String, u32> =
        serde_json::from_slice(&std::fs::read(listed).unwrap()).unwrap();
    assert!(listed.len() >= 7);
    for (module, want) in listed {
        let bytes = checkpoint
            .decode(&module)
            .unwrap()
            .into_iter()
            .flat_map(|weight| (weight + 0.0).to_le_bytes());
        assert_eq!(
            crc32fast::hash(&Vec::from_iter(bytes)),
            want,
            "{module} of {}",
            checkpoint.name
        );
    }
}

/// The largest distance from transformers. The CPU has to give the reference's bits on the way.
pub fn error(checkpoint: &Checkpoint, family: &Family) -> f32 {
    fn answer<B: Ops>(
        backend: B,
        checkpoint: &Checkpoint,
        family: &Family,
    ) -> invariance_check::Bits {
        let loaded =
            LoadedModels::load(backend, checkpoint.clone(), Draft::None, &quiet()).unwrap();
        plain(&loaded, std::slice::from_ref(&family.request)).unwrap().remove(0)
    }
    let ours = answer(cpu(), checkpoint, family);
    assert!(ours == answer(Reference::default(), checkpoint, family), "{}", checkpoint.name);
    family.error(&ours)
}

#[tokio::test]
async fn each_published_format_decodes_to_exactly_what_its_tool_gives() {
    for name in PUBLISHED {
        let family = Family::in_folder(&format!("quantized/{name}"));
        let checkpoint = open(family.folder.path()).await.unwrap();
        assert_decodes(&checkpoint, &path(&format!("quantized/{name}/expected.json")));
        let error = error(&checkpoint, &family);
        let file = family.folder.path().join("model.safetensors");
        println!("{name}: largest error {error:.4}");
        assert!(error < Family::QUANTIZED_TOLERANCE, "{name}");
        assert!(
            checkpoint.weight_bytes as f64 <= 1.03 * file.metadata().unwrap().len() as f64,
            "{name}"
        );
    }
}

/// Holds each matrix's leaves to those columns of the whole. Returns the formats of those that have several.
fn check_leaves(checkpoint: &Checkpoint) -> BTreeSet<String> {
    let converter = &Converter::default();
    let rows = |loaded: &Loaded| {
        let host = loaded.host();
        Vec::from_iter(host.rows().map(|row| host.format.decode(row, host.inputs)))
    };
    let mut formats = BTreeSet::new();
    for wanted in checkpoint.groups().into_all().flatten().filter(|one| one.shape.len() == 2) {
        let whole = checkpoint.load(&wanted, converter).unwrap();
        let unit = leaf_unit_of(whole.host().format);
        if whole.host().order.is_some() || wanted.inputs() < 2 * unit {
            continue;
        }
        let whole_rows = rows(&whole);
        for columns in Partition::new(wanted.inputs(), unit, 2).parts() {
            let leaf = Wanted { columns: Some(columns.clone()), ..wanted.clone() };
            let expected = whole_rows.iter().map(|row| row[columns.clone()].to_vec());
            let leaf = rows(&checkpoint.load(&leaf, converter).unwrap());
            assert!(expected.eq(leaf), "{columns:?} of {} in {}", wanted.name, checkpoint.name);
        }
        formats.insert(whole.host().format.to_string());
    }
    formats
}

#[tokio::test]
async fn a_leaf_has_the_columns_of_its_whole_matrix_in_every_stored_format() {
    let formats = check_leaves(&open(&path("gguf/types.gguf")).await.unwrap());
    assert!(formats.len() >= 7, "{formats:?}");
    let has_leaves = |name: &&str| {
        !name.ends_with("ordered") && !name.starts_with("experts") && *name != "hybrid-gptq"
    };
    for name in PUBLISHED.into_iter().filter(has_leaves) {
        let family = Family::in_folder(&format!("quantized/{name}"));
        let formats = check_leaves(&open(family.folder.path()).await.unwrap());
        assert!(formats.iter().any(|format| format.contains(" per ")), "{name}: {formats:?}");
    }
}

#[tokio::test]
async fn a_scheme_that_is_not_supported_is_refused_by_name() {
    let group = |weights: Value| json!({"config_groups": {"group_0": {"weights": weights}}});
    for (name, changes, cause) in [
        ("awq", json!({"quant_method": "bitsandbytes"}), "bitsandbytes"),
        ("awq", json!({"version": "GEMV"}), "GEMV"),
        ("awq", json!({"group_size": 96}), "group_size = 96"),
        ("awq", json!({"group_size": 16}), "group_size = 16"),
        ("awq", json!({"quant_method": "gptq"}), "qweight is [64, 8]"),
        ("gptq", json!({"checkpoint_format": "marlin"}), "marlin"),
        ("gptq", json!({"bits": 3}), "bits = 3"),
        ("gptq", json!({"dynamic": {"+:.*mlp.*": {"bits": 8}}}), "other bits for some modules"),
        (
            "nvfp4-modelopt",
            json!({"quant_method": null, "producer": {"name": "modelopt"}, "quant_algo": "INT4_AWQ"}),
            "INT4_AWQ",
        ),
        ("gptq", json!({"bits": 8}), "qweight is [8, 64]"),
        ("int4-group", group(json!({"num_bits": 2})), "num_bits = 2"),
        (
            "int4-group",
            json!({"sparsity_config": {"format": "sparse-24-bitmask"}}),
            "sparse-24-bitmask",
        ),
        ("int4-group", json!({"transform_config": {"config_groups": {}}}), "transform_config"),
        ("nvfp4", json!({"format": "mxfp8-quantized"}), "mxfp8"),
        ("nvfp4-modelopt", json!({"quant_algo": "W4A8_AWQ"}), "W4A8_AWQ"),
    ] {
        let folder = Family::in_folder(&format!("quantized/{name}")).folder;
        let file = folder.path().join("config.json");
        let mut config = serde_json::from_slice::<Value>(&std::fs::read(&file).unwrap()).unwrap()["quantization_config"].take();
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        edit_json(&file, &json!({"quantization_config": config}));
        let message = open(folder.path()).await.err().expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn tensors_that_would_be_misread_are_refused() {
    let zeros = |shape: &[usize], dtype| Tensor::zeros(shape, dtype, &Device::Cpu).ok();
    for (name, leaf, tensor, cause) in [
        ("gptq", "g_idx", zeros(&[256], DType::I32), "groups of uneven sizes"),
        ("gptq", "qzeros", None, "no tensor model.layers.0.mlp.down_proj.qzeros"),
        ("gptq", "scales", zeros(&[7, 64], DType::F16), "the shape [7, 64]"),
        ("int4-group", "weight_scale", zeros(&[64, 16], DType::BF16), "BF16 [64, 16]"),
        ("int8-channel", "weight_scale", None, "I8 for"),
        ("nvfp4", "weight_scale", zeros(&[64, 16], DType::U8), "weight_scale is [64, 16]"),
        ("nvfp4-modelopt", "pre_quant_scale", zeros(&[256], DType::BF16), "no place for"),
    ] {
        let folder = Family::in_folder(&format!("quantized/{name}")).folder;
        let file = folder.path().join("model.safetensors");
        let leaf = format!("model.layers.0.mlp.down_proj.{leaf}");
        let bytes = std::fs::read(&file).unwrap();
        let kept = safetensors::SafeTensors::deserialize(&bytes)
            .unwrap()
            .tensors()
            .into_iter()
            .filter(|(name, _)| *name != leaf);
        let data = tensor.as_ref().map(|tensor| {
            (
                safetensors::View::dtype(tensor),
                tensor.dims().to_vec(),
                safetensors::View::data(tensor),
            )
        });
        let added = data.iter().map(|(dtype, shape, data)| {
            (
                leaf.clone(),
                safetensors::tensor::TensorView::new(*dtype, shape.clone(), data).unwrap(),
            )
        });
        safetensors::serialize_to_file(kept.chain(added), None, &file).unwrap();
        let message = open(folder.path()).await.err().expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn each_precision_is_a_revision_of_its_own_that_keeps_the_promise() {
    let model = Tiny { hidden_size: 70, is_tied: true, window: Some(40), ..Tiny::default() };
    let folders = [model.write(), model.draft().write()];
    let mut revisions = Vec::new();
    let mut sizes = Vec::new();
    for (weights, kv) in [
        (None, KvDtype::Bf16),
        (None, KvDtype::Int8),
        (Some(Quantize::Int8), KvDtype::Bf16),
        (Some(Quantize::Int5), KvDtype::Bf16),
        (Some(Quantize::Int4), KvDtype::Int8),
    ] {
        let target = quantized(folders[0].path(), weights).await;
        let draft = quantized(folders[1].path(), weights).await;
        let backend = Cpu::new(3, tandem_kernels::cpu::Isa::best()).unwrap().with_kv_dtype(kv);
        assert_eq!(invariance_check::check(&backend, &target, &draft).unwrap(), 36);
        let requests = &tiny_requests(&mut fastrand::Rng::with_seed(1))[..2];
        let want = plain(
            &LoadedModels::load(Reference(kv), target.clone(), Draft::None, &quiet()).unwrap(),
            requests,
        )
        .unwrap();
        sizes.push(target.weight_bytes);
        let loaded = LoadedModels::load(backend, target, Draft::None, &quiet()).unwrap();
        assert!(
            plain(&loaded, requests).unwrap() == want
                && !revisions.contains(&loaded.target.revision)
        );
        revisions.push(loaded.target.revision);
    }
    assert!(sizes[1..].is_sorted_by(|a, b| a > b), "{sizes:?}");
}

#[tokio::test]
async fn a_checkpoint_is_quantized_again_only_to_fewer_bits() {
    let family = Family::in_folder("quantized/gptq-int8");
    let module = "model.layers.0.mlp.up_proj";
    let mut decoded = Vec::new();
    for weights in [None, Some(Quantize::Int8), Some(Quantize::Int4)] {
        decoded.push(quantized(family.folder.path(), weights).await.decode(module).unwrap());
    }
    let squares = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>();
    let loss = squares(&mut decoded[0].iter().zip(&decoded[2]).map(|(a, b)| a - b))
        / squares(&mut decoded[0].iter().copied());
    assert!(decoded[0] == decoded[1] && (0.003..0.008).contains(&loss), "{loss}");
}
