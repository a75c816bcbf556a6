//! Same request, same tokens, whatever tree of draft tokens is verified.

use std::sync::Arc;

use fastrand::Rng;
use tandem_checkpoint::quiet;
use tandem_domain::{Blocks, MAX_BRANCHES, Request, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::{Device, KvDtype};
use tandem_node::invariance_check::{EMBELLISHED_EVENTS, Evidence};
use tandem_node::invariance_check::{embellish, plain, serve, tiny_requests};
use tandem_node::{DraftLength, Settings};
use tandem_tests::cluster::{SETTINGS, cpu, load_models, open};
use tandem_tests::eagle;
use tandem_tests::tiny::Tiny;

const SIDE_BRANCH: &str = "a token on a tree's side branch was accepted";

/// The drafts are random models, so the trees' shapes and their accepted paths are random too.
#[tokio::test]
async fn random_trees_keep_the_bits_with_grammars_windows_experts_ranks_and_preemption() {
    let mut seen = Evidence::default();
    for seed in 0..16 {
        let rng = &mut Rng::with_seed(seed);
        let has = |bit: u32| seed >> bit & 1 == 1;
        let model = Tiny {
            seed,
            window: has(0).then(|| rng.usize(1..40)),
            experts: has(1).then(|| rng.usize(2..9)),
            ..Tiny::default()
        };
        let width = if has(2) { 2 } else { 1 };
        let kv = if seed % 3 == 0 { KvDtype::Int8 } else { KvDtype::Bf16 };
        let isas = Isa::available();
        let isa = isas[rng.usize(..isas.len())];
        let folders = [
            model.write(),
            model.draft().write(),
            eagle::random(&Tiny { experts: None, window: None, ..model }, &[0, 1, 2]),
        ];
        let target = open(folders[0].path()).await.unwrap();
        let draft = open(folders[if seed % 5 == 4 { 2 } else { 1 }].path()).await.unwrap();
        let load = |width, draft| {
            let ranks = (0..width).map(|_| Cpu::new(1, isa).unwrap().with_kv_dtype(kv)).collect();
            LoadedModels::load_on_ranks(ranks, target.clone(), draft, &quiet()).unwrap()
        };
        let mut requests = tiny_requests(rng);
        for request in requests.iter_mut().filter(|_| has(3)) {
            embellish(rng, request);
            request.grammar.get_or_insert("start: /([a-f]{2}[0-9] ){3,20}!/".into());
            request.ignore_eos = false;
        }
        let want = plain(&load(1, Draft::None), &requests).unwrap();

        for draft in [Draft::Model(draft), Draft::Ngram] {
            let settings = Settings {
                blocks: Blocks(rng.usize(14..20)),
                max_step_tokens: [16, 50, 200][rng.usize(..3)],
                draft_length: DraftLength::Fixed(rng.usize(4..40)),
                draft_branches: rng.usize(2..=MAX_BRANCHES),
                draft_history: 1 << 16,
                ..SETTINGS
            };
            let arrivals = Vec::from_iter(requests.iter().map(|_| rng.usize(..20)));
            let loaded = load(width, draft);
            // Every mix of features has to see a side branch accepted.
            let mut own = Evidence::default();
            let has_model = loaded.draft.model().is_some();
            let got = serve(&loaded, settings, &requests, &arrivals, &mut own).unwrap();
            assert!(got == want, "seed {seed}, {settings:?}");
            assert!(own.has(SIDE_BRANCH) || !has_model, "seed {seed}");
            seen.extend(own);
        }
    }
    assert_eq!(seen.missing(EMBELLISHED_EVENTS), None);
}

/// For each cache group and layer, the pages of an answer's first blocks. Also the tokens that were moved.
fn first_pages(loaded: &Arc<LoadedModels<Cpu>>, draft_branches: usize) -> (Vec<Vec<u8>>, u64) {
    const BLOCKS: usize = 12;
    let settings = Settings { draft_length: DraftLength::Fixed(24), draft_branches, ..SETTINGS };
    let mut node = settings.engine(loaded).unwrap();
    let seq = SeqId(0);
    let mut request = Request::new(vec![TokenId(5), TokenId(9)], 250);
    request.ignore_eos = true;
    request.sampling.temperature = 4.0;
    node.scheduler.generate(seq, request, false);
    while node.scheduler.totals().generated_tokens < (Blocks(BLOCKS).tokens() + 26) as u64 {
        let plan = node.scheduler.schedule().unwrap();
        node.run(plan).unwrap();
    }
    let mut layers = Vec::new();
    for group in node.scheduler.groups().ids() {
        let blocks = &node.scheduler.block_table(seq, group).unwrap().blocks()[..BLOCKS];
        let store = &node.executor.pools(group)[0].store;
        for layer in 0..store.shape().layers {
            let mut pages = vec![0; BLOCKS * store.page_bytes()];
            store.read(layer, blocks, &mut pages).unwrap();
            layers.push(pages);
        }
    }
    (layers, node.scheduler.totals().displaced_tokens)
}

/// A sibling's data in their place would change no token, and only lower the acceptance rate.
#[tokio::test]
async fn a_tree_leaves_the_drafts_kv_and_the_hidden_states_as_a_chain_does() {
    let model = Tiny::default();
    let target = model.write();
    for draft in [model.draft().write(), eagle::random(&model, &[0, 1, 2])] {
        let loaded = load_models(cpu(), target.path(), Draft::Model(draft.path())).await;
        let (want, _) = first_pages(&loaded, 1);
        let (got, moved) = first_pages(&loaded, MAX_BRANCHES);
        assert!(moved > 4 && got == want, "{moved} tokens moved");
    }
}
