//! What a draft may cost, and what becomes of one that is cut down or broken.

use std::path::Path;

use candle_core::Device;
use fastrand::Rng;
use tandem_checkpoint::{Checkpoint, Overrides, Quantize, Rank, quiet};
use tandem_domain::{Blocks, Request, Role, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_node::invariance_check::{Evidence, embellish, plain, serve, tiny_requests};
use tandem_node::{DraftLength, GrammarCompiler, Settings};
use tandem_tests::client::{bits, random_ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, open};
use tandem_tests::margins::{ACCEPTANCE, Margins, cold_start, profiles};
use tandem_tests::tiny::Tiny;

/// On a simulated clock, so nothing here is timed. The benchmark tries every number of streams.
#[test]
fn the_adaptive_draft_keeps_up_with_no_draft_and_with_the_best_fixed_length() {
    for profile in profiles() {
        let all = [1, 2, 3, 4, 6, 9, 16, 32, 64, 256]
            .map(|streams| (streams, Margins::of(&profile, streams)));
        for (streams, margins) in &all {
            let is_kept = margins.adaptive >= 0.97
                && (0.97..1.02).contains(&margins.useless)
                && margins.over_fixed() >= 0.95;
            assert!(is_kept, "{} with {streams} streams: {margins:?}", profile.device);
        }
        let experts = profile.target.experts.map(|load| load.experts);
        if experts.is_some() {
            assert!(all.iter().any(|(_, margins)| margins.adaptive > 1.15), "{}", profile.device);
            assert!(all.iter().any(|(_, margins)| margins.fixed[4] < 0.9), "{}", profile.device);
        }
        let least_idle_gain = match experts {
            None => 1.5,
            // A draft token's row costs a good part of a whole step.
            Some(..=32) => 1.05,
            // Nearly every draft token's row wakes new experts, so one stream gains next to nothing.
            Some(_) => continue,
        };
        let idle = &all[0].1;
        let busy = &all[all.len() - 1].1;
        assert!(
            idle.adaptive > least_idle_gain && busy.fixed[4] < 0.9,
            "{}: {idle:?} {busy:?}",
            profile.device
        );
    }
}

#[test]
fn a_node_that_knows_no_costs_yet_loses_little_on_its_first_answers_to_learn_them() {
    for profile in profiles() {
        for streams in [1, 4, 16, 64] {
            let rates = [ACCEPTANCE, 0.0].map(|rate| cold_start(&profile, streams, rate));
            let is_kept = rates.iter().all(|rate| *rate > 0.85);
            assert!(is_kept, "{} with {streams} streams: {rates:?}", profile.device);
        }
    }
}

#[tokio::test]
async fn a_quantized_draft_with_a_trimmed_vocabulary_proposes_and_changes_nothing() {
    for (seed, quantize) in [(1, Quantize::Int8), (2, Quantize::Int4)] {
        let model = Tiny { is_tied: seed == 1, ..Tiny::default() };
        let rng = &mut Rng::with_seed(seed);
        let target = model.write();
        let draft = model.draft().write();
        let mut requests = tiny_requests(rng);
        requests.iter_mut().step_by(2).for_each(|request| embellish(rng, request));
        let want = plain(&load_models(cpu(), target.path(), Draft::None).await, &requests).unwrap();

        let overrides =
            Overrides { quantize: Some(quantize), logits: Some(48), ..Overrides::default() };
        let draft = Checkpoint::open_with(draft.path().to_str().unwrap(), &overrides, &quiet())
            .await
            .unwrap();
        assert_eq!(draft.shapes(Rank::ONLY, 1).unwrap().logits, 48);
        let loaded = LoadedModels::load(
            cpu(),
            open(target.path()).await.unwrap(),
            Draft::Model(draft),
            &quiet(),
        )
        .unwrap();
        let mut seen = Evidence::default();
        for draft_length in [DraftLength::Fixed(3), DraftLength::Auto] {
            let settings = Settings { draft_length, blocks: Blocks(20), ..SETTINGS };
            assert!(serve(&loaded, settings, &requests, &[0; 8], &mut seen).unwrap() == want);
        }
        assert!(
            seen.has("a draft model's token was accepted")
                && seen.has("a draft token was rejected under a grammar"),
            "{seen:?}"
        );

        // A request that rules out all the draft's tokens is no fault of the draft.
        let mut node = SETTINGS.engine(&loaded).unwrap();
        let stop_tokens = (0..48).map(TokenId).collect();
        let request = Request::new(requests[1].prompt.clone(), 8);
        let request = Request { stop_tokens, min_tokens: 8, ..request };
        let processor = GrammarCompiler::new(&loaded.target.checkpoint).processor(&request);
        node.generate(SeqId(0), request, processor.unwrap(), false);
        while let Some(plan) = node.scheduler.schedule() {
            node.run(plan).unwrap();
        }
        let totals = node.scheduler.totals();
        assert_eq!((totals.generated_tokens, totals.draft_failures), (8, 0));
    }
}

fn spoil(folder: &Path) {
    let file = folder.join("model.safetensors");
    let mut tensors = candle_core::safetensors::load(&file, &Device::Cpu).unwrap();
    let norm = tensors.get_mut("model.norm.weight").unwrap();
    *norm = norm.affine(f64::NAN, 0.0).unwrap();
    candle_core::safetensors::save(&tensors, file).unwrap();
}

#[tokio::test]
async fn a_draft_that_fails_is_switched_off_and_requests_go_on() {
    let target = Tiny::default().write();
    let draft = Tiny::default().draft().write();
    spoil(draft.path());
    let loaded = load_models(cpu(), target.path(), Draft::Model(draft.path())).await;
    let broken = Cluster::of(&loaded, SETTINGS, &[Role::Prefill, Role::Decode]).await;
    let plain = Cluster::plain(target.path(), SETTINGS).await;
    for seed in 0..5 {
        let request = sampled(random_ids(40, seed), 30, seed);
        let got = broken.client.generate(request.clone()).await;
        let want = plain.client.generate(request).await;
        assert_eq!(bits(&got.tokens), bits(&want.tokens));
    }
    // Both nodes count each request.
    let nodes = broken.client.wait_until_idle(10).await;
    assert!(nodes[0].id.starts_with("decode") && nodes[0].draft == "lookup", "{nodes:?}");
}
