//! Same request, same tokens, while the host plans one step ahead of the device.

use std::sync::Arc;

use fastrand::Rng;
use tandem_checkpoint::{Checkpoint, quiet};
use tandem_domain::{Blocks, Request, Role, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::Cpu;
use tandem_node::invariance_check::{embellish, plain, request, tiny_requests};
use tandem_node::{DraftLength, Engine, Overlap, Settings, StepMode};
use tandem_scheduler::Totals;
use tandem_tests::block_draft::DRAFTS;
use tandem_tests::client::{bits, random_ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, open};
use tandem_tests::overlap::{OVERLAPPED, assert_same_answers};
use tandem_tests::tiny::Tiny;
use tandem_tests::{eagle, fixtures};

const ALL_MODES: [StepMode; 3] = [StepMode::Serial, StepMode::Placeholders, StepMode::MicroBatches];

fn load(width: usize, target: &Checkpoint, draft: Draft<Checkpoint>) -> Arc<LoadedModels<Cpu>> {
    let ranks = (0..width).map(|_| cpu()).collect();
    LoadedModels::load_on_ranks(ranks, target.clone(), draft, &quiet()).unwrap()
}

#[tokio::test]
async fn every_mode_keeps_the_bits_with_drafts_grammars_windows_ranks_preemption_and_cancels() {
    let mut runs = Vec::new();
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let model = Tiny {
            seed,
            window: rng.bool().then(|| rng.usize(1..40)),
            experts: (seed % 4 == 3).then_some(4),
            ..Tiny::default()
        };
        let folders = [
            model.write(),
            model.draft().write(),
            eagle::random(&Tiny { experts: None, window: None, ..model }, &[0, 1, 2]),
        ];
        let target = open(folders[0].path()).await.unwrap();
        let draft = match seed as usize % 3 {
            0 => Draft::Ngram,
            kind => Draft::Model(open(folders[kind].path()).await.unwrap()),
        };
        let mut requests = tiny_requests(rng);
        requests.iter_mut().skip(2).for_each(|request| embellish(rng, request));
        // Together these outgrow the smallest pool, so that some are preempted.
        requests.extend(
            (2..6).map(|token| Request {
                ignore_eos: true,
                ..request(rng, vec![TokenId(token)], 90)
            }),
        );
        let want = plain(&load(1, &target, Draft::None), &requests).unwrap();
        let loaded = load(if seed < 6 { 1 } else { 2 }, &target, draft);
        for modes in [&OVERLAPPED[..1], &OVERLAPPED[1..], &ALL_MODES] {
            let settings = Settings {
                blocks: Blocks([16, 24, 80][rng.usize(..3)]),
                max_step_tokens: [7, 50, 200][rng.usize(..3)],
                draft_length: [DraftLength::Fixed(8), DraftLength::Fixed(3), DraftLength::Auto]
                    [rng.usize(..3)],
                draft_history: 1 << 16,
                ..SETTINGS
            };
            let totals = assert_same_answers(&loaded, settings, modes, &requests, &want, rng);
            assert!(totals.overlapped_steps > 0, "seed {seed}");
            runs.push((modes, totals));
        }
    }
    let has_seen = |mode, count: fn(&Totals) -> u64| {
        runs.iter().any(|(modes, totals)| *modes == [mode] && count(totals) > 0)
    };
    for mode in OVERLAPPED {
        assert!(has_seen(mode, |totals| totals.preemptions));
        assert!(has_seen(mode, |totals| totals.cached_tokens));
        assert!(has_seen(mode, |totals| totals.discarded_rows));
    }
    assert!(has_seen(StepMode::MicroBatches, |totals| totals.displaced_tokens));
    assert!(!has_seen(StepMode::Placeholders, |totals| totals.drafted_tokens));
}

#[tokio::test]
async fn block_drafts_keep_the_bits_in_micro_batches() {
    let folder = eagle::target();
    let target = open(folder.path()).await.unwrap();
    let rng = &mut Rng::with_seed(0);
    let requests = [1, 2, 16, 33, 64].map(|len| {
        let prompt = (0..len).map(|_| TokenId(rng.u32(2..20))).collect();
        Request { ignore_eos: true, ..request(rng, prompt, 40) }
    });
    let want = plain(&load(1, &target, Draft::None), &requests).unwrap();
    for name in DRAFTS {
        let draft = open(&fixtures::path(&format!("block/{name}"))).await.unwrap();
        let loaded = load(1, &target, Draft::Model(draft));
        let settings = Settings { max_step_tokens: 200, ..SETTINGS };
        let totals = assert_same_answers(&loaded, settings, &OVERLAPPED, &requests, &want, rng);
        assert!(totals.overlapped_steps > 0 && totals.accepted_tokens > 0, "{name}");
    }
}

/// So many that their masks are computed on several threads.
#[tokio::test]
async fn many_grammars_at_once_keep_the_bits() {
    let model = Tiny::default();
    let folders = [model.write(), model.draft().write()];
    let rng = &mut Rng::with_seed(0);
    let requests = Vec::from_iter((2..26).map(|token| Request {
        grammar: Some("start: /([a-f]{2}[0-9] ){8,20}!/".into()),
        ignore_eos: false,
        ..request(rng, vec![TokenId(token)], 60)
    }));
    let want = plain(&load_models(cpu(), folders[0].path(), Draft::None).await, &requests).unwrap();
    let loaded = load_models(cpu(), folders[0].path(), Draft::Model(folders[1].path())).await;
    let settings = Settings { blocks: Blocks(200), max_step_tokens: 200, ..SETTINGS };
    for mode in ALL_MODES {
        assert_same_answers(&loaded, settings, &[mode], &requests, &want, rng);
    }
}

#[tokio::test]
async fn nodes_that_overlap_take_handoffs_and_share_a_device() {
    let model = Tiny { window: Some(20), ..Tiny::default() }.write();
    let requests = Vec::from_iter((0..12).map(|seed| sampled(random_ids(40, seed), 60, seed)));
    let answers = async |overlap| {
        let loaded = load_models(cpu(), model.path(), Draft::Model(model.path())).await;
        let settings = Settings { overlap, ..SETTINGS };
        let roles = [Role::Prefill, Role::Decode, Role::Decode];
        let cluster = Cluster::of(&loaded, settings, &roles).await;
        let responses = cluster.client.generate_all(&requests).await;
        let nodes = cluster.client.wait_until_idle(requests.len() as u64).await;
        assert!(nodes.iter().any(|node| node.totals.unwrap().kv_bytes > 0));
        Vec::from_iter(responses.iter().map(|response| bits(&response.tokens)))
    };
    let want = answers(Overlap::OFF).await;
    for mode in OVERLAPPED {
        assert!(answers(Overlap::Always(mode)).await == want, "{mode:?}");
    }
}

/// Serves one request, and returns an `s` for each submission and a `c` for each collection.
fn events(engine: &mut Engine<Cpu>, seq: u64, request: Request) -> String {
    engine.generate(SeqId(seq), request, None, false);
    let mut events = String::new();
    loop {
        match engine.schedule() {
            Some(plan) => {
                engine.submit(plan, &mut |_| {}).unwrap();
                events.push('s');
            }
            None if !engine.is_busy() => return events,
            None => {}
        }
        if engine.must_collect() {
            engine.collect(&mut |_| {}).unwrap();
            events.push('c');
        }
    }
}

#[tokio::test]
async fn a_step_is_submitted_before_the_last_is_collected_and_only_a_stop_token_wastes_one() {
    let model = Tiny::default().write();
    let loaded = load_models(cpu(), model.path(), Draft::None).await;
    let mut request = Request { ignore_eos: true, ..Request::new(vec![TokenId(5); 3], 4) };
    let first = TokenId(plain(&loaded, &[request.clone()]).unwrap()[0][0].0);
    let engine = &mut SETTINGS.engine(&loaded).unwrap();
    assert_eq!(events(engine, 0, request.clone()), "scscscsc", "a CPU is its own host");
    engine.overlap = Overlap::Always(StepMode::Placeholders);
    assert_eq!(events(engine, 1, request.clone()), "sscscscc");
    assert_eq!(engine.scheduler.totals().discarded_rows, 0);
    request.stop_tokens = vec![first];
    assert_eq!(events(engine, 2, request), "sscc");
    assert_eq!(engine.scheduler.totals().discarded_rows, 1);
}
