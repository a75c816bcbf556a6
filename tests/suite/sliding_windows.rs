//! Layers with a sliding window keep only that window: in the pool, in the prefix cache and in a handoff.

use std::sync::Arc;

use serde_json::json;
use tandem_domain::{BlockId, Blocks, GroupId, Request, Role, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::Device;
use tandem_kernels::cpu::Cpu;
use tandem_node::{Engine, Settings};
use tandem_tests::client::{bits, greedy, random_ids};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models};
use tandem_tests::fixtures::Family;
use tandem_tests::tiny::edit_json;

const WINDOW: usize = 128;
const TOKENS: usize = 16 * WINDOW;
const ROOMY: Settings =
    Settings { blocks: Blocks(400), max_step_tokens: 512, poison_kv: false, ..SETTINGS };

/// As in gpt-oss, every other layer has a window of 128 tokens.
async fn gpt_oss() -> Arc<LoadedModels<Cpu>> {
    let folder = Family::read("gpt_oss-large").folder;
    let config = folder.path().join("config.json");
    let weights = folder.path().join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&weights, &candle_core::Device::Cpu).unwrap();
    tensors.retain(|name, _| {
        !name.starts_with("model.layers.2.") && !name.starts_with("model.layers.3.")
    });
    candle_core::safetensors::save(&tensors, weights).unwrap();
    let changes = json!({
        "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": WINDOW, "max_position_embeddings": 4 * TOKENS,
    });
    edit_json(&config, &changes);
    load_models(cpu(), folder.path(), Draft::None).await
}

/// The pages that sequences hold. Each of the two groups has one layer.
fn held_pages(node: &Engine<Cpu>) -> usize {
    let held = |group: GroupId| {
        let blocks = (0..node.executor.pools(group)[0].store.shape().blocks.0 as u32).map(BlockId);
        blocks.filter(|block| !node.scheduler.holders(group, *block).is_empty()).count()
    };
    node.scheduler.groups().ids().map(held).sum()
}

#[tokio::test]
async fn at_sixteen_windows_a_sequence_holds_little_more_than_half_of_full_kv() {
    let loaded = gpt_oss().await;
    let full_pages = 2 * Blocks::covering(TOKENS).0;
    // Most of the tokens come from the prompt, and then from the answer.
    for prompt_tokens in [TOKENS - 20, 20] {
        let mut node = ROOMY.engine(&loaded).unwrap();
        let prompt = vec![TokenId(5); prompt_tokens];
        let request = Request { ignore_eos: true, ..Request::new(prompt, TOKENS) };
        node.generate(SeqId(0), request, None, false);
        while node.scheduler.tokens(SeqId(0)).len() < TOKENS {
            let plan = node.scheduler.schedule().unwrap();
            node.run(plan).unwrap();
        }
        let share = held_pages(&node) as f64 / full_pages as f64;
        println!("after a prompt of {prompt_tokens} tokens: {share:.3} of full KV");
        assert!((0.53..=0.55).contains(&share), "{share}");
    }
}

#[tokio::test]
async fn a_handoff_sends_only_the_window_and_the_prefix_cache_needs_no_more() {
    let loaded = gpt_oss().await;
    let page_bytes = loaded.backends[0].page_bytes(loaded.target.checkpoint.spec.heads());
    let full_bytes = 2 * Blocks::covering(TOKENS).0 * page_bytes;
    let cluster = Cluster::of(&loaded, ROOMY, &[Role::Prefill, Role::Decode]).await;
    let local = Cluster::of(&loaded, ROOMY, &[Role::Decode]).await;
    let request = greedy(random_ids(TOKENS + 1, 1), 20);
    let want = bits(&local.client.generate(request.clone()).await.tokens);

    let first = cluster.client.generate(request.clone()).await;
    assert_eq!(bits(&first.tokens), want);
    let share = first.finished.unwrap().figures.unwrap().kv_bytes as f64 / full_bytes as f64;
    println!("a handoff sends {share:.3} of full KV");
    assert!((0.53..=0.55).contains(&share), "{share}");

    for cluster in [cluster, local] {
        let again = cluster.client.generate(request.clone()).await;
        assert_eq!(bits(&again.tokens), want);
        let finished = again.finished.unwrap();
        assert_eq!(
            (finished.figures.unwrap().cached_tokens, finished.figures.unwrap().kv_bytes),
            (TOKENS as u32, 0)
        );
    }
}

#[tokio::test]
async fn the_memory_that_windows_save_holds_a_longer_request() {
    let loaded = gpt_oss().await;
    let large = Settings { blocks: Blocks(10_000), ..ROOMY };
    let blocks = large.engine(&loaded).unwrap().scheduler.load().kv.size();
    assert!(blocks > Blocks(18_000), "{blocks:?}");
    let cluster = Cluster::of(&loaded, ROOMY, &[Role::Decode]).await;
    let answer =
        cluster.client.generate(greedy(random_ids(ROOMY.blocks.tokens() + 100, 1), 3)).await;
    assert_eq!(answer.tokens.len(), 3);
}
