//! DFlash and DSpark drafts: their arithmetic, the promise, and what is refused.

use std::sync::Arc;

use fastrand::Rng;
use serde_json::json;
use tandem_checkpoint::{Checkpoint, Quantize, quiet};
use tandem_domain::{Blocks, Penalties, Request, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::Reference;
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_node::invariance_check::{Evidence, plain, request, serve};
use tandem_node::{DraftLength, Settings};
use tandem_tests::block_draft::{DRAFTS, errors};
use tandem_tests::cluster::{SETTINGS, cpu, load_models, open, quantized};
use tandem_tests::eagle::{self, TOLERANCE};
use tandem_tests::fixtures::path;
use tandem_tests::tiny::{Tiny, edit_json};

use crate::eagle::refusal;

#[tokio::test]
async fn a_block_gives_the_logits_and_the_confidence_of_the_speculators_package() {
    let target = eagle::target();
    for name in DRAFTS {
        let folder = path(&format!("block/{name}"));
        let expected = folder.join("expected.safetensors");
        let draft = Draft::Model(&*folder);
        let found = errors(&*load_models(cpu(), target.path(), draft.clone()).await, &expected);
        println!("{name}: largest errors of log-probabilities and confidence {found:.4?}");
        assert!(found.iter().all(|error| *error < TOLERANCE), "{name}: {found:?}");
        let reference = load_models(Reference::default(), target.path(), draft).await;
        assert_eq!(errors(&reference, &expected), found);
    }
}

fn on_ranks(width: usize, target: &Checkpoint, draft: &Checkpoint) -> Arc<LoadedModels<Cpu>> {
    let ranks = (0..width).map(|_| Cpu::new(1, Isa::best()).unwrap()).collect();
    let draft = Draft::Model(draft.clone());
    LoadedModels::load_on_ranks(ranks, target.clone(), draft, &quiet()).unwrap()
}

/// Requests to the fixtures' target, whose vocabulary has 20 tokens.
fn requests(rng: &mut Rng) -> Vec<Request> {
    let stem = Vec::from_iter((0..90).map(|_| TokenId(rng.u32(2..20))));
    let one = |index: usize| {
        let prompt = stem[..[1, 2, 16, 33, 64, 90][index]].into();
        let max_tokens = rng.usize(30..60);
        let frequency = if index.is_multiple_of(2) { 0.3 } else { 0.0 };
        let penalties = Penalties { frequency, ..Penalties::NONE };
        Request { ignore_eos: true, penalties, ..request(rng, prompt, max_tokens) }
    };
    (0..6).map(one).collect()
}

#[tokio::test]
async fn the_same_request_gives_the_same_tokens_on_one_rank_and_on_two() {
    let folder = eagle::target();
    let target = open(folder.path()).await.unwrap();
    for (name, seed) in DRAFTS.into_iter().zip(0..) {
        let mut seen = Evidence::default();
        let rng = &mut Rng::with_seed(seed);
        let requests = requests(rng);
        let want = plain(&load_models(cpu(), folder.path(), Draft::None).await, &requests).unwrap();
        let draft =
            quantized(&path(&format!("block/{name}")), (seed % 2 == 0).then_some(Quantize::Int5))
                .await;
        for (width, max_step_tokens, draft_length) in [
            (1, 50, DraftLength::Fixed(9)),
            (2, 200, DraftLength::Fixed(6)),
            (1, 7, DraftLength::Auto),
            (1, 2, DraftLength::Fixed(2)),
        ] {
            let loaded = on_ranks(width, &target, &draft);
            let settings =
                Settings { blocks: Blocks(14), max_step_tokens, draft_length, ..SETTINGS };
            let arrivals = Vec::from_iter(requests.iter().map(|_| rng.usize(..10)));
            let got = serve(&loaded, settings, &requests, &arrivals, &mut seen).unwrap();
            assert!(got == want, "{name}, {width} ranks, {settings:?}");
        }
        for event in [
            "side branch",
            "model's token was rejected",
            "cache hit",
            "preempted",
            "under penalties",
        ] {
            assert!(seen.has(event), "{name}: {event}");
        }
    }
}

#[tokio::test]
async fn two_ranks_draft_what_one_does() {
    let folder = eagle::target();
    let target = open(folder.path()).await.unwrap();
    for name in DRAFTS {
        let draft = open(&path(&format!("block/{name}"))).await.unwrap();
        let accepted = [1, 2].map(|width| {
            let loaded = on_ranks(width, &target, &draft);
            let mut node = SETTINGS.engine(&loaded).unwrap();
            for (request, seq) in requests(&mut Rng::with_seed(1)).into_iter().zip(0..) {
                node.generate(
                    SeqId(seq),
                    Request { penalties: Penalties::NONE, ..request },
                    None,
                    false,
                );
            }
            let mut accepted = Vec::new();
            while let Some(plan) = node.scheduler.schedule() {
                node.run(plan).unwrap();
                accepted.push(node.scheduler.totals().accepted_tokens);
            }
            accepted
        });
        assert!(
            accepted[0] == accepted[1] && accepted[0].last() > Some(&10),
            "{name}: {accepted:?}"
        );
    }
}

#[tokio::test]
async fn a_block_draft_that_does_not_fit_is_refused_with_the_mismatch() {
    let target = eagle::target();
    let copy = || {
        let folder = tempfile::tempdir().unwrap();
        for name in ["config.json", "model.safetensors"] {
            std::fs::copy(path("block/dspark").join(name), folder.path().join(name)).unwrap();
        }
        folder
    };
    for (changes, cause) in [
        (
            json!({"aux_hidden_state_layer_ids": [1, 9, 4]}),
            "layers [1, 9, 4], and the target has 8",
        ),
        (json!({"aux_hidden_state_layer_ids": [1, 4]}), "fc.weight"),
        (json!({"aux_hidden_state_layer_ids": null}), "not a list of layers"),
        (json!({"mask_token_id": null}), "mask_token_id"),
        (json!({"mask_token_id": 20}), "mask_token_id is 20"),
        (json!({"block_size": 1}), "block_size is 1"),
        (json!({"block_size": 33}), "block_size is 33"),
        (json!({"markov_rank": 7}), "markov_w1"),
        (json!({"markov_head_type": "rnn"}), "markov_head_type"),
        (json!({"enable_confidence_head": false}), "confidence_head.proj"),
        (json!({"speculators_model_type": "dflash"}), "no place for the tensor"),
    ] {
        let draft = copy();
        edit_json(&draft.path().join("config.json"), &changes);
        let refusal = refusal(target.path(), draft.path()).await;
        assert!(refusal.contains(cause), "{refusal}");
    }
    let other = Tiny::default().write();
    let refusal = refusal(other.path(), copy().path()).await;
    assert!(refusal.contains("states of size 24, not 48"), "{refusal}");
}
