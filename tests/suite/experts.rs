//! Mixtures of experts whose rows are routed very unevenly, and checkpoints with a flaw in an expert.

use std::collections::BTreeMap;

use candle_core::{DType, Device, Tensor};
use serde_json::json;
use tandem_checkpoint::Quantize;
use tandem_domain::{Request, TokenId};
use tandem_engine::Draft;
use tandem_node::invariance_check::{Bits, plain};
use tandem_tests::cluster::{cpu, load_models, open, quantized};
use tandem_tests::fixtures::Family;
use tandem_tests::tiny::{Tiny, edit_json};
use tempfile::TempDir;

use crate::family_invariance::assert_keeps_the_promise;

type Tensors = BTreeMap<String, Tensor>;

const MODEL: Tiny = Tiny { layers: 2, intermediate_size: 40, ..Tiny::DEFAULT };

fn write(model: Tiny, tensors: Tensors) -> TempDir {
    let folder = model.write();
    let file = folder.path().join("model.safetensors");
    candle_core::safetensors::save(&tensors.into_iter().collect(), file).unwrap();
    folder
}

fn expert_of(name: &str) -> Option<usize> {
    name.split_once(".experts.")?.1.split('.').next()?.parse().ok()
}

/// The model's tensors, with routers that `router` makes of the random ones. Experts that are not `used`
/// are all NaN, so that reading one cannot go unnoticed.
fn routed_to(model: Tiny, used: &[usize], router: impl Fn(&Tensor) -> Tensor) -> Tensors {
    let mut tensors = model.tensors();
    for (name, tensor) in &mut tensors {
        if name.ends_with("block_sparse_moe.gate.weight") {
            *tensor = router(tensor);
        } else if expert_of(name).is_some_and(|expert| !used.contains(&expert)) {
            *tensor = (&*tensor * f64::NAN).unwrap();
        }
    }
    tensors
}

async fn assert_promise(folder: &TempDir) {
    let draft = quantized(folder.path(), Some(Quantize::Int4)).await;
    assert_keeps_the_promise(&open(folder.path()).await.unwrap(), &draft).await;
}

async fn scores(folder: &TempDir) -> Bits {
    let prompt = (0..200).map(|at| TokenId(2 + at * at % 97)).collect();
    let request = Request { scores_prompt: true, ..Request::new(prompt, 1) };
    plain(&load_models(cpu(), folder.path(), Draft::None).await, &[request]).unwrap().remove(0)
}

#[tokio::test]
async fn a_model_that_sends_every_row_to_one_expert_is_that_experts_dense_model() {
    let model = Tiny { experts: Some(8), ..MODEL };
    // Ties go to the first expert.
    let tensors = routed_to(model, &[0], |router| router.zeros_like().unwrap());
    let mut dense = MODEL.tensors();
    for layer in 0..MODEL.layers {
        for (ours, theirs) in [("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")] {
            let expert = format!("model.layers.{layer}.block_sparse_moe.experts.0.{theirs}.weight");
            dense.insert(
                format!("model.layers.{layer}.mlp.{ours}.weight"),
                tensors[&expert].clone(),
            );
        }
    }
    let folder = write(model, tensors);
    edit_json(&folder.path().join("config.json"), &json!({"num_experts_per_tok": 1}));
    let want = scores(&write(MODEL, dense)).await;
    let got = scores(&folder).await;
    assert_eq!(got.len(), 200);
    for (got, want) in got.into_iter().zip(want) {
        assert!((f32::from_bits(got.1) - f32::from_bits(want.1)).abs() < 0.01);
    }
    assert_promise(&folder).await;
}

#[tokio::test]
async fn a_model_that_leaves_most_experts_empty_reads_none_of_those() {
    let model = Tiny { experts: Some(64), ..MODEL };
    // Of two experts with opposite logits, one is always ahead of all whose logits are zero.
    let router = |random: &Tensor| {
        let row = |expert: usize| match expert {
            5 | 17 => random.get(expert).unwrap(),
            40 => random.get(5).unwrap().neg().unwrap(),
            63 => random.get(17).unwrap().neg().unwrap(),
            _ => random.get(0).unwrap().zeros_like().unwrap(),
        };
        Tensor::stack(&Vec::from_iter((0..64).map(row)), 0).unwrap()
    };
    assert_promise(&write(model, routed_to(model, &[5, 17, 40, 63], router))).await;
}

#[tokio::test]
async fn a_missing_or_misshapen_expert_is_refused_by_name() {
    let zeros = |shape: &[usize]| Tensor::zeros(shape, DType::F16, &Device::Cpu).ok();
    for (family, name, tensor, cause) in [
        ("qwen3_moe", "mlp.experts.4.up_proj.weight", None, "has no tensor"),
        ("mixtral", "block_sparse_moe.experts.3.w2.weight", None, "has no tensor"),
        ("qwen2_moe", "mlp.shared_expert_gate.weight", None, "has no tensor"),
        ("glm4_moe", "mlp.gate.e_score_correction_bias", None, "has no tensor"),
        ("gpt_oss", "self_attn.sinks", None, "has no tensor"),
        ("gpt_oss", "mlp.experts.down_proj", None, "has no tensor"),
        ("qwen3_moe", "mlp.experts.2.down_proj.weight", zeros(&[32, 7]), "[32, 7]"),
        ("qwen3_moe", "mlp.gate.weight", zeros(&[5, 32]), "[5, 32]"),
        ("qwen3_moe", "mlp.experts.6.up_proj.weight", zeros(&[8, 32]), "no place for"),
        ("granitemoe", "block_sparse_moe.input_linear.weight", zeros(&[3, 80, 32]), "[3, 80, 32]"),
        (
            "granitemoe",
            "block_sparse_moe.input_linear.weight_scale_inv",
            zeros(&[4, 2, 1]),
            "blocks of scales",
        ),
        ("gpt_oss", "mlp.experts.gate_up_proj", zeros(&[4, 80, 32]), "[4, 80, 32]"),
    ] {
        let folder = Family::read(family).folder;
        let file = folder.path().join("model.safetensors");
        let mut tensors = candle_core::safetensors::load(&file, &Device::Cpu).unwrap();
        let name = format!("model.layers.1.{name}");
        match tensor {
            Some(tensor) => drop(tensors.insert(name.clone(), tensor)),
            None => drop(tensors.remove(&name).expect(&name)),
        }
        candle_core::safetensors::save(&tensors, file).unwrap();
        let message = open(folder.path()).await.err().expect(&name).to_string();
        assert!(message.contains(&name) && message.contains(cause), "{message}");
    }
}

#[tokio::test]
async fn quantizing_leaves_the_routers_as_they_are() {
    let folder = Family::read("qwen2_moe").folder;
    let whole = open(folder.path()).await.unwrap();
    let small = quantized(folder.path(), Some(Quantize::Int4)).await;
    for (module, is_kept) in
        [("gate", true), ("shared_expert_gate", true), ("experts.1.up_proj", false)]
    {
        let module = format!("model.layers.0.mlp.{module}");
        assert_eq!(whole.decode(&module).unwrap() == small.decode(&module).unwrap(), is_kept);
    }
}
