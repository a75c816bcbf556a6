//! EAGLE-3 drafts: their arithmetic, their targets, and the states that they need.

use std::path::Path;

use fastrand::Rng;
use serde_json::{Value, json};
use tandem_checkpoint::{Origin, Quantize, quiet};
use tandem_domain::{Blocks, Role};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::Reference;
use tandem_model::Model;
use tandem_node::invariance_check::{Evidence, embellish, plain, serve, tiny_requests};
use tandem_node::{DraftLength, Settings};
use tandem_tests::client::{bits, random_ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, open, port, quantized};
use tandem_tests::eagle::{self, DRAFTS, TOLERANCE};
use tandem_tests::fixtures::path;
use tandem_tests::tiny::{Tiny, edit_json};

#[tokio::test]
async fn three_drafted_steps_give_the_logits_of_the_speculators_package() {
    let target = eagle::target();
    for name in DRAFTS {
        let folder = path(&format!("eagle/{name}"));
        let draft = Draft::Model(&*folder);
        let expected = folder.join("expected.safetensors");
        let errors =
            eagle::errors(&*load_models(cpu(), target.path(), draft.clone()).await, &expected);
        println!("{name}: largest error at each step {errors:.4?}");
        assert!(errors.iter().all(|error| *error < TOLERANCE), "{name}: {errors:?}");
        let reference = load_models(Reference::default(), target.path(), draft).await;
        assert_eq!(eagle::errors(&reference, &expected), errors);
    }
}

#[tokio::test]
async fn the_same_request_gives_the_same_tokens() {
    let mut seen = Evidence::default();
    for seed in 0..8 {
        let rng = &mut Rng::with_seed(seed);
        let model = Tiny { seed, window: (seed % 4 == 1).then_some(40), ..Tiny::default() };
        let draft = eagle::random(&model, [&[0, 1, 2][..], &[3, 1]][seed as usize % 2]);
        let target = model.write();
        let mut requests = tiny_requests(rng);
        requests.iter_mut().step_by(2).for_each(|request| embellish(rng, request));
        let want = plain(&load_models(cpu(), target.path(), Draft::None).await, &requests).unwrap();
        let draft = quantized(draft.path(), (seed % 3 == 0).then_some(Quantize::Int8)).await;
        let loaded = LoadedModels::load(
            cpu(),
            open(target.path()).await.unwrap(),
            Draft::Model(draft),
            &quiet(),
        );
        for _ in 0..3 {
            let settings = Settings {
                blocks: Blocks(rng.usize(14..24)),
                max_step_tokens: [1, 7, 16, 50, 200][rng.usize(..5)],
                draft_length: [DraftLength::Auto, DraftLength::Fixed(rng.usize(1..8))]
                    [rng.usize(..2)],
                draft_share: [0.0, 0.05, 0.35, 1.0, 1.0][rng.usize(..5)],
                ..SETTINGS
            };
            let arrivals = Vec::from_iter(requests.iter().map(|_| rng.usize(..30)));
            let got = serve(loaded.as_ref().unwrap(), settings, &requests, &arrivals, &mut seen);
            assert!(got.unwrap() == want, "seed {seed}, {settings:?}");
        }
    }
    for event in [
        "model's token was accepted",
        "model's token was rejected",
        "cache hit",
        "preempted",
        "poisoned",
    ] {
        assert!(seen.has(event), "{event}");
    }
}

#[tokio::test]
async fn states_move_with_the_kv_only_to_a_draft_that_reads_the_same_layers() {
    // Three layers of KV, and the states of two, for four blocks.
    let model = Tiny::default();
    let kv = 4 * 3 * 2048;
    let states = 4 * 2 * 4096;
    let target = model.write();
    let ours = eagle::random(&model, &[1, 2]);
    let other = eagle::random(&model, &[0, 2]);
    let small = model.draft().write();
    let request = sampled(random_ids(65, 1), 40, 1);
    let want = Cluster::plain(target.path(), SETTINGS).await.client.generate(request.clone()).await;
    let decode = load_models(cpu(), target.path(), Draft::Model(ours.path())).await;
    let drafts = [(&ours, states), (&other, 0), (&small, 0)];
    let drafts = drafts.map(|(draft, bytes)| (Draft::Model(draft.path()), bytes));
    for (draft, bytes) in drafts.into_iter().chain([(Draft::Ngram, 0)]) {
        let prefill = load_models(cpu(), target.path(), draft).await;
        for (decode, prefill) in [(&decode, &prefill), (&prefill, &decode)] {
            let mut cluster = Cluster::of(decode, SETTINGS, &[Role::Decode]).await;
            cluster.add(prefill, SETTINGS, Role::Prefill, port().await).await;
            let response = cluster.client.generate(request.clone()).await;
            assert_eq!(bits(&response.tokens), bits(&want.tokens));
            assert_eq!(response.finished.unwrap().figures.unwrap().kv_bytes, kv + bytes);
            // A draft that had read a poisoned slot would have been switched off.
            let node = &cluster.client.wait_until_idle(2).await[0];
            assert_eq!(node.draft_fingerprint.is_empty(), decode.draft.model().is_none());
        }
    }
}

pub async fn refusal(target: &Path, draft: &Path) -> String {
    let paired = async { open(draft).await?.paired_with(&open(target).await?) };
    paired.await.err().expect("it is refused").to_string()
}

#[tokio::test]
async fn a_draft_for_another_target_is_refused_with_the_mismatch() {
    let model = Tiny::default();
    let draft = eagle::random(&model, &[0, 3]);
    for (other, cause) in [
        (Tiny { hidden_size: 40, ..model }, "states of size 48, not 40"),
        (Tiny { embeddings: 90, ..model }, "vocabulary has 104 tokens, not 90"),
        (Tiny { layers: 2, ..model }, "layers [0, 3], and the target has 2"),
    ] {
        let refusal = refusal(other.write().path(), draft.path()).await;
        assert!(refusal.contains(cause) && refusal.contains("tandem distill"), "{refusal}");
    }
    let alone = Model::load(&cpu(), open(draft.path()).await.unwrap(), &quiet());
    assert!(alone.err().unwrap().to_string().contains("cannot answer by itself"));
}

/// Drafts that users have trained hold this. It must never change; a new version gets another.
#[tokio::test]
async fn version_1_of_a_drafts_origin_is_read_and_a_later_one_is_refused() {
    let origin: Value =
        serde_json::from_str(include_str!("../fixtures/eagle/origin-1.json")).unwrap();
    let model = Tiny::default();
    let other = Tiny { seed: 2, ..Tiny::default() }.write();
    let folder = model.write();
    for quantize in [None, Some(Quantize::Int4)] {
        let target = quantized(folder.path(), quantize).await;
        for draft in [eagle::random(&model, &[1]), model.draft().write()] {
            let config = draft.path().join("config.json");
            edit_json(&config, &origin);
            let paired = open(draft.path()).await.unwrap().paired_with(&target);
            assert!(paired.is_ok(), "{}", Origin::of(&target).unwrap().to_json());
            let cause = refusal(other.path(), draft.path()).await;
            assert!(cause.contains("trained for tiny, which has other weights"), "{cause}");
            edit_json(&config, &json!({"tandem": {"version": 2}}));
            assert!(refusal(folder.path(), draft.path()).await.contains("later release"));
        }
    }
}

#[tokio::test]
async fn a_damaged_or_unknown_draft_is_refused_by_name() {
    let model = Tiny::default();
    let target = Tiny::default().write();
    for (changes, cause) in [
        (json!({"speculators_model_type": "peagle"}), "peagle"),
        (json!({"draft_vocab_size": 74}), "d2t does not lead from 74 logits"),
        (json!({"eagle_aux_hidden_state_layer_ids": [1, 2]}), "fc.weight"),
        (json!({"eagle_aux_hidden_state_layer_ids": [-1]}), "not a list of layers"),
        (json!({"fc_norm": true}), "fc_norm.0.weight"),
    ] {
        let draft = eagle::random(&model, &[1]);
        edit_json(&draft.path().join("config.json"), &changes);
        let refusal = refusal(target.path(), draft.path()).await;
        assert!(refusal.contains(cause), "{refusal}");
    }
    let folder = tempfile::tempdir().unwrap();
    let rng = &mut Rng::with_seed(1);
    std::fs::copy(path("eagle/original/config.json"), folder.path().join("config.json")).unwrap();
    let whole = std::fs::read(path("eagle/original/pytorch_model.bin")).unwrap();
    for _ in 0..50 {
        std::fs::write(folder.path().join("pytorch_model.bin"), &whole[..rng.usize(..whole.len())])
            .unwrap();
        let refusal = refusal(target.path(), folder.path()).await;
        assert!(refusal.contains("pytorch_model.bin"), "{refusal}");
    }
}
