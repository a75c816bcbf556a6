//! What the planner works out from a model's config, against sums done by hand.

use serde_json::{Value, json};
use tandem_checkpoint::Quantize;
use tandem_kernels::KvDtype;
use tandem_loadtest::plan::{
    Combining, FixedWidths, Model, ModelSize, NodeChoices, Stated, Storage,
};
use tandem_sim::{Device, Roofline, Windows};

fn llama_70b(storage: Storage) -> Model {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28_672,
        "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128_256,
    });
    Model::from_config("70B", config, storage).unwrap()
}

/// gpt-oss-20b, with some `changes`.
fn with_experts(changes: &Value) -> Model {
    let mut config = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880, "intermediate_size": 2880,
        "num_attention_heads": 64, "num_local_experts": 32, "vocab_size": 201_088,
        "quantization_config": {"quant_method": "mxfp4"},
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    Model::from_config("experts", config, Storage::default()).unwrap()
}

#[track_caller]
fn assert_near(value: f64, expected: f64) {
    assert!((value / expected - 1.0).abs() < 0.02, "{value} is not near {expected}");
}

#[test]
fn a_rank_holds_its_share_of_the_weights_and_the_kv_at_each_precision() {
    let shard = llama_70b(Storage::default()).shard(8);
    assert_near(shard.weight_bytes, 70.55e9 * 2.0 / 8.0);
    assert_eq!((shard.kv_bytes_per_token, shard.kv_share), (80 * 2 * 8 * 256, 0.125));
    let small = llama_70b(Storage { quantize: Some(Quantize::Int4), kv: KvDtype::Int8 }).shard(2);
    assert_near(small.weight_bytes, 70.55e9 * 4.5 / 8.0 / 2.0);
    assert_eq!(small.kv_bytes_per_token, 80 * 2 * 8 * 130);
}

#[test]
fn an_mtp_layer_reads_the_targets_output_layer_and_holds_no_copy() {
    let config = json!({
        "model_type": "glm4_moe", "num_hidden_layers": 46, "hidden_size": 4096, "intermediate_size": 10_944,
        "num_attention_heads": 96, "num_key_value_heads": 2, "head_dim": 128, "vocab_size": 151_552,
    });
    let outline = tandem_checkpoint::Outline::from_config("air", config).unwrap();
    let target = Model::new("air", &outline, Storage::default()).unwrap();
    let draft = target.mtp_draft(&outline, Storage::default()).unwrap();
    let shard = draft.shard(1);
    let inputs_of_rows = 129.0 * 3.0 * 1408.0 + (2.0 * 96.0 + 2.0 * 2.0) * 128.0 + 2.0 * 4096.0;
    assert_near(shard.weight_bytes, inputs_of_rows * 4096.0 * 2.0);
    assert_near(shard.output.bytes, 151_552.0 * 4096.0 * 2.0);
    assert_eq!(shard.kv_bytes_per_token, 2 * 2 * 256 + 2 * 4096);
    assert_near(draft.shard(8).kv_share, (2.0 * 256.0 + 1024.0) / shard.kv_bytes_per_token as f64);
}

#[test]
fn every_rank_holds_all_latents_and_the_projections_to_them() {
    let config = json!({
        "model_type": "deepseek_v3", "num_hidden_layers": 61, "hidden_size": 7168, "intermediate_size": 18_432,
        "num_attention_heads": 128, "vocab_size": 129_280,
    });
    let model = Model::from_config("latent", config, Storage::default()).unwrap();
    let [whole, shard] = [1, 8].map(|ranks| model.shard(ranks));
    assert_eq!((shard.kv_bytes_per_token, shard.kv_share), (61 * 576 * 2, 1.0));
    assert_eq!(shard.query_size, 16.0 * (576.0 + 512.0) / 2.0);
    // The routers are whole on each rank too.
    let whole_on_each = 7168.0 * (61.0 * (1536.0 + 576.0) + 58.0 * 256.0);
    assert_near(8.0 * shard.dense.values - whole.dense.values, 7.0 * whole_on_each);
}

#[test]
fn more_ranks_than_kv_heads_hold_no_more_tokens_for_each_byte() {
    let target = &with_experts(&json!({"num_key_value_heads": 4}));
    let profile = Stated { device: &Device::H100, target, draft: None }.profile(8).unwrap();
    assert_eq!(profile.ranks.kv_copies, 2);
    let shard = target.shard(8);
    let spare = Device::H100.memory - shard.model_bytes() - shard.buffers.process_bytes;
    assert_near(profile.kv_memory[0] as f64, 4.0 * 0.9 * spare);
}

#[test]
fn a_row_reads_its_own_experts_and_many_rows_read_all_in_their_own_format() {
    let shard = &with_experts(&json!({})).shard(1);
    assert_eq!(shard.windows, Some(Windows { layers: 12, tokens: 128 }));
    let all_experts = 24.0 * 32.0 * 3.0 * 2880.0 * 2880.0 * 4.25 / 8.0;
    assert_near(shard.routed.bytes, all_experts / 8.0);
    let roofline = Roofline { device: &Device::H100, shard };
    let added = roofline.pass_seconds(100) - roofline.pass_seconds(1);
    assert_near(added, all_experts * 7.0 / 8.0 / (0.8 * 3350e9));
}

#[test]
fn collectives_move_the_bytes_of_their_way_of_combining() {
    let mut model = llama_70b(Storage::default());
    assert_eq!(model.shard(1).exchanges.large.collectives, 0);
    // Collectives and bytes a row in each layer, for a small pass and then for a large one.
    for (combining, expected) in [
        (Combining::Gather, [(4, 121_856), (4, 121_856)]),
        (Combining::Tandem, [(2, 229_376), (4, 57_344)]),
        (Combining::AllReduce, [(2, 57_344), (2, 57_344)]),
    ] {
        model.combining = combining;
        let exchanges = model.shard(8).exchanges;
        for (exchange, (collectives, bytes)) in
            [exchanges.small, exchanges.large].iter().zip(expected)
        {
            assert_eq!(exchange.collectives, 80 * collectives + 2);
            assert_near(exchange.bytes_per_row, 80.0 * f64::from(bytes));
        }
    }
}

#[test]
fn a_typical_model_has_the_parameters_of_its_name() {
    for (name, total, active) in [
        ("10M", 1e7, 1e7),
        ("135M", 135e6, 135e6),
        ("70b", 70e9, 70e9),
        ("235B-A22B", 235e9, 22e9),
        ("1000B-a12B", 1000e9, 12e9),
    ] {
        let shard = Model::typical(name.parse().unwrap(), Storage::default()).unwrap().shard(1);
        assert_near(shard.weight_bytes, 2.0 * total);
        // The embedding table is as large as the output layer.
        assert_near(shard.dense.values + shard.routed.values + 2.0 * shard.output.values, active);
    }
    for wrong in ["22B-A235B", "235B-A", "235B-22B", "big", "8"] {
        assert!(wrong.parse::<ModelSize>().is_err(), "{wrong}");
    }
}

#[test]
fn a_width_that_does_not_work_is_refused_with_those_that_do() {
    let target = &llama_70b(Storage::default());
    let refusal = |memory, tensor_parallel| {
        let device = &Device { memory, ..Device::H100 };
        let fixed = FixedWidths { tensor_parallel, ..FixedWidths::default() };
        NodeChoices::stated(Stated { device, target, draft: None }, fixed).unwrap_err().0
    };
    for (message, cause, remedy) in [
        (refusal(80e9, Some(3)), "width of 3 does not divide", "work: 2, 4, 8"),
        (refusal(48e9, Some(2)), "weights take 70.6 GB and buffers", "work: 4, 8"),
        (refusal(16e9, None), "do not fit on 8 ×", "--quantize"),
    ] {
        assert!(message.contains(cause) && message.contains(remedy), "{message}");
    }
}

#[test]
fn a_draft_with_another_vocabulary_is_refused_but_not_one_that_is_padded_otherwise() {
    let target = with_experts(&json!({}));
    let with_draft =
        |vocab| target.check_target(Some(&with_experts(&json!({"vocab_size": vocab}))));
    assert!(with_draft(201_216).is_ok());
    assert!(with_draft(151_936).unwrap_err().0.contains("another vocabulary"));
}
