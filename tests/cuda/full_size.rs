//! Real sizes on an emulated H100. Those that compute take minutes.

use std::path::Path;

use serde_json::json;
use tandem_checkpoint::{Outline, Rank, Sharding};
use tandem_domain::{BlockId, Blocks, Chunk, DraftTree, Sampled, Sampler, SeqId};
use tandem_domain::{TargetWork, TokenId};
use tandem_engine::{Draft, ModelRunner};
use tandem_kernels::conformance::check_shapes;
use tandem_kernels::cpu::own_scheme;
use tandem_kernels::cuda::TOLERANCE;
use tandem_kernels::quant::Code;
use tandem_kernels::{Device, ExpertsShape, Format, Heads, KvDtype, Router, Shapes, Weight};
use tandem_loadtest::plan;
use tandem_node::{Available, MemoryNeeds};
use tandem_tests::{REAL_MODEL, cluster, fixtures, runner};

use crate::machine::{Machine, block_on, on, open};

fn h100() -> Machine {
    Machine::new("90:132:81920")
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn smollm2_is_as_close_to_fp32_as_transformers_own_bf16() {
    on(h100, || {
        let loaded = block_on(cluster::load_models(open(0), Path::new(REAL_MODEL), Draft::None));
        let mut runner = ModelRunner::new(&loaded, 128, Blocks(8)).unwrap();
        let blocks: Vec<_> = (0..8).map(BlockId).collect();
        let cases = fixtures::cases().into_iter().filter(|case| case.prompt_ids.len() < 90);
        let check = |case: fixtures::Case| {
            let tokens = &Vec::from_iter(case.prompt_ids.iter().copied().map(TokenId));
            let known = case.continuation[..case.positions() - 1].iter().copied().map(TokenId);
            let verify = &DraftTree::chain(&Vec::from_iter(known));
            let chunk = Chunk::new(SeqId(0), 0, tokens, &blocks);
            let sampler = Sampler { top_logprobs: 20, ..Sampler::GREEDY };
            let work = [TargetWork::new(chunk, verify, Some(sampler))];
            let sampled = runner::verify(&mut runner, &work);
            let top =
                |pick: &Sampled| pick.top.iter().map(|(id, logprob)| (id.0, *logprob)).collect();
            case.assert_as_close_as_bf16(&Vec::from_iter(sampled.iter().map(top)));
        };
        assert_eq!(cases.map(check).count(), 3);
    });
}

/// A node that refused itself wrongly would be as useless as one that computed wrongly.
#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_check_at_the_start_passes_with_an_8b_models_heads_vocabulary_and_row_lengths() {
    on(h100, || {
        let int4 = [Code::U4, Code::U6].map(|code| Format::Quantized(own_scheme(code, false)));
        for ([format, of_logits], kv) in [([Format::BF16; 2], KvDtype::Bf16), (int4, KvDtype::Int8)]
        {
            let weights = vec![
                Weight::new(format, 4096, 1024),
                Weight::new(format, 14_336, 256),
                Weight { is_gated: true, ..Weight::new(format, 4096, 256) },
                Weight::new(of_logits, 4096, 64),
            ];
            let heads = Heads { query: 32, kv: 8, dim: 128 };
            let shapes = Shapes {
                weights,
                experts: Vec::new(),
                heads,
                delta_heads: None,
                latent: None,
                hidden_size: 4096,
                logits: 128_256,
                vocab: 128_256,
                rows: 512,
            };
            check_shapes(&open(0).with_kv_dtype(kv), &shapes, TOLERANCE).unwrap();
        }
    });
}

#[test]
#[ignore = "slow: `make test-full` runs it"]
fn the_check_at_the_start_passes_with_the_router_and_row_lengths_of_qwen3_30b_a3b() {
    on(h100, || {
        let router = Router::top_k(128, 8);
        for format in [Format::BF16, Format::Quantized(own_scheme(Code::U4, false))] {
            let gated = Weight { is_gated: true, ..Weight::new(format, 2048, 48) };
            let experts = [gated, Weight::new(format, 768, 80)];
            let shapes = Shapes {
                weights: Vec::new(),
                experts: experts.map(|weight| ExpertsShape { router, weight }).into(),
                heads: Heads { query: 1, kv: 1, dim: 16 },
                delta_heads: None,
                latent: None,
                hidden_size: 2048,
                logits: 16,
                vocab: 16,
                rows: 200,
            };
            check_shapes(&open(0), &shapes, TOLERANCE).unwrap();
        }
    });
}

#[test]
fn the_planner_gives_a_70b_the_kv_pool_that_its_node_would_take() {
    on(h100, || {
        let config = json!({
            "model_type": "llama", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28_672,
            "num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128_256,
        });
        let outline = Outline::from_config("70B", config).unwrap();
        let target = &plan::Model::new("70B", &outline, plan::Storage::default()).unwrap();
        let device = &tandem_sim::Device::H100;
        for (width, rows) in [(2, 512), (8, 512), (4, 4096)] {
            let rank = Rank { index: 0, sharding: Sharding::on_gpus(&outline.spec, width) };
            let needs = MemoryNeeds::beside_weights(&open(0), (&outline.spec, rank), None, 1, rows);
            let driver = 1 << 30;
            let weights = outline.weight_bytes(None).unwrap() / width as u64;
            let free = Available::Device(device.memory as u64 - driver - weights);
            let on_node = needs.pool(free, None).unwrap().tokens() as f64;
            let profile = plan::Stated { device, target, draft: None }.profile(width).unwrap();
            let planned = profile.pool_tokens(false, rows) as f64;
            assert!(
                (planned / on_node - 1.0).abs() < 0.03,
                "{planned}, {on_node} at width {width}"
            );
        }
    });
}
