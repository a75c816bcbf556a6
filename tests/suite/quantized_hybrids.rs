//! Hybrids from quantized files, whose tensors hold several projections or have their heads in another order.

use std::collections::BTreeSet;

use tandem_checkpoint::{Converter, Outline, Quantize, Wanted, quiet};
use tandem_engine::{Draft, LoadedModels};
use tandem_tests::cluster::{cpu, open, quantized};
use tandem_tests::fixtures::{Family, path};

use crate::quantized::assert_decodes;

const OUT_PROJ: &str = "model.layers.0.linear_attn.out_proj";

#[tokio::test]
async fn a_gguf_files_tiled_heads_are_regrouped_and_keep_their_values() {
    let checkpoint = open(&path("gguf/qwen35.gguf")).await.unwrap();
    assert_decodes(&checkpoint, &path("gguf/qwen35.json"));
    let mut all = checkpoint.groups().into_all().flatten();
    let wanted = all.find(|wanted| wanted.name.starts_with(OUT_PROJ)).unwrap();
    let loaded = checkpoint.load(&wanted, &Converter::default()).unwrap();
    assert!(loaded.host().order.is_some(), "the fixture's blocks span several heads");
}

#[tokio::test]
async fn tiled_inputs_that_are_quantized_at_load_stay_with_their_heads() {
    let file = path("gguf/qwen35moe.gguf");
    let stored = open(&file).await.unwrap().decode(OUT_PROJ).unwrap();
    let rounded = quantized(&file, Some(Quantize::Int8)).await.decode(OUT_PROJ).unwrap();
    assert!(stored != rounded && stored.iter().zip(rounded).all(|(a, b)| (a - b).abs() < 0.01));
}

#[tokio::test]
async fn a_tensor_with_several_projections_is_listed_once_and_decoded_whole() {
    for name in ["families/qwen3_next-large", "quantized/hybrid-fp8"] {
        let family = Family::in_folder(name);
        let checkpoint = open(family.folder.path()).await.unwrap();
        let mut seen = BTreeSet::new();
        let mut total = 0;
        for (tensor, shape) in checkpoint.tensor_shapes() {
            let values = checkpoint.decode_rows(&tensor, None).unwrap().len();
            assert_eq!(values, shape.iter().product::<usize>(), "{tensor}");
            assert!(seen.insert(tensor));
            total += values;
        }
        assert_eq!(total as f64, checkpoint.spec.parameters().total, "{name}");
    }
}

#[tokio::test]
async fn a_config_gives_the_size_of_weights_of_which_some_are_not_quantized() {
    for name in ["hybrid-fp8", "hybrid-gptq"] {
        let folder = Family::in_folder(&format!("quantized/{name}")).folder;
        let checkpoint = open(folder.path()).await.unwrap();
        let outline = Outline::from_file(&folder.path().join("config.json")).unwrap();
        let mut shared_experts = 0;
        let check = |wanted: &Wanted, bytes| {
            if wanted.name.contains(".shared_expert.") {
                assert_eq!(bytes as usize, 2 * wanted.rows() * wanted.inputs(), "{}", wanted.name);
                shared_experts += 1;
            }
        };
        outline.for_each_tensor(None, check).unwrap();
        let ratio = outline.weight_bytes(None).unwrap() as f64 / checkpoint.weight_bytes as f64;
        assert!(shared_experts == 6 && (0.98..1.06).contains(&ratio), "{name}: {ratio}");
    }
}

#[tokio::test]
async fn a_gguf_file_that_would_be_misread_is_refused_with_the_cause() {
    let whole = std::fs::read(path("gguf/qwen35.gguf")).unwrap();
    let find = |bytes: &[u8]| whole.windows(bytes.len()).position(|own| own == bytes).unwrap();
    let value_of = |key: &str| find(key.as_bytes()) + key.len() + size_of::<u32>();
    // The first head's A_log is -6, and the converter took its exponential in half precision.
    let first_rate = -1300.0f32 / (1 << 19) as f32;
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("model.gguf");
    for (at, byte, cause) in [
        (value_of("ssm.group_count"), 2, "attn_qkv_gate.weight is [768, 64]"),
        (value_of("ssm.group_count"), 3, "cannot share 3 key heads"),
        (value_of("nextn_predict_layers"), 9, "nextn_predict_layers = 9"),
        (find(&first_rate.to_le_bytes()) + 3, 0x3b, "is not negative"),
    ] {
        let mut damaged = whole.clone();
        damaged[at] = byte;
        std::fs::write(&file, damaged).unwrap();
        let message = match open(&file).await {
            Ok(model) => {
                LoadedModels::load(cpu(), model, Draft::None, &quiet()).err().unwrap().to_string()
            }
            Err(error) => error.to_string(),
        };
        assert!(message.contains(cause), "{message}");
    }
}
