//! Models with recurrent state: what the prefix cache, the pools and a handoff keep of it, and that none changes a bit.

use std::sync::Arc;

use fastrand::Rng;
use tandem_checkpoint::{Checkpoint, Quantize, quiet};
use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, GroupId, Request, Role, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::Device;
use tandem_kernels::cpu::Cpu;
use tandem_node::invariance_check::{Bits, Evidence, embellish, plain, tiny_requests};
use tandem_node::{Engine, GrammarCompiler, Settings, StepMode};
use tandem_scheduler::Output;
use tandem_tests::client::{bits, greedy, random_ids};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, open, quantized};
use tandem_tests::fixtures::Family;
use tandem_tests::overlap::{OVERLAPPED, assert_same_answers};
use tandem_tests::tiny::Tiny;
use tandem_tests::widths;

use crate::family_invariance::assert_keeps_the_promise;
use crate::invariance_check::disaggregated;

const SNAPSHOTS: GroupId = GroupId(1);
const ROOMY: Settings = Settings { blocks: Blocks(400), max_step_tokens: 100, ..SETTINGS };

async fn load(draft: Draft<&std::path::Path>) -> Arc<LoadedModels<Cpu>> {
    let folder = Family::read("qwen3_5-large").folder;
    load_models(cpu(), folder.path(), draft).await
}

/// A dense model with the fixtures' tokenizer. It is right only by chance, or where a bias leaves few tokens.
async fn dense_draft() -> (Family, Checkpoint) {
    let family = Family::read("granite-large");
    let draft = open(family.folder.path()).await.unwrap();
    (family, draft)
}

async fn assert_hybrid_keeps_the_promise(name: &str, quantize: Option<Quantize>) {
    let folder = Family::read(name).folder;
    let (_family, draft) = dense_draft().await;
    assert_keeps_the_promise(&quantized(folder.path(), quantize).await, &draft).await;
}

#[tokio::test]
async fn qwen3_5_keeps_the_promise() {
    assert_hybrid_keeps_the_promise("qwen3_5-large", None).await;
}

#[tokio::test]
async fn qwen3_5_moe_keeps_the_promise_in_eight_bits() {
    assert_hybrid_keeps_the_promise("qwen3_5_moe-large", Some(Quantize::Int8)).await;
}

#[tokio::test]
async fn qwen3_next_keeps_the_promise() {
    assert_hybrid_keeps_the_promise("qwen3_next-large", None).await;
}

/// Requests of every kind, with their answers on one plain rank.
fn requests_and_answers(target: &Checkpoint, rng: &mut Rng) -> (Vec<Request>, Vec<Bits>) {
    let mut requests = tiny_requests(rng);
    requests.iter_mut().step_by(3).for_each(|request| embellish(rng, request));
    requests.extend([5, 40].map(|tokens| repetitive(random_tokens(rng, tokens), 70)));
    let want = plain(&widths::load(vec![cpu()], target, None), &requests).unwrap();
    (requests, want)
}

#[tokio::test]
async fn steps_may_overlap_and_answers_be_cancelled() {
    let rng = &mut Rng::with_seed(3);
    let folder = Family::read("qwen3_next-large").folder;
    let target = open(folder.path()).await.unwrap();
    let (requests, want) = requests_and_answers(&target, rng);
    let loaded = LoadedModels::load(cpu(), target, Draft::Ngram, &quiet()).unwrap();
    let all_modes = [StepMode::Serial, StepMode::Placeholders, StepMode::MicroBatches];
    for (modes, max_step_tokens) in
        [(&OVERLAPPED[..1], 7), (&OVERLAPPED[1..], 50), (&all_modes, 200)]
    {
        let settings = Settings { blocks: Blocks(20), max_step_tokens, ..SETTINGS };
        let totals = assert_same_answers(&loaded, settings, modes, &requests, &want, rng);
        assert!(totals.overlapped_steps > 0 && totals.cached_tokens > 0, "{totals:?}");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn snapshots_go_from_any_width_to_any_other() {
    let folder = Family::read("qwen3_next-large").folder;
    let target = open(folder.path()).await.unwrap();
    let (requests, want) = requests_and_answers(&target, &mut Rng::with_seed(4));
    for pair in [[1, 6], [6, 2], [2, 1]] {
        let [from, to] = pair.map(|width| {
            let ranks = cpu().into_ranks(width).unwrap();
            LoadedModels::load_on_ranks(ranks, target.clone(), Draft::Ngram, &quiet()).unwrap()
        });
        let mut seen = Evidence::default();
        let got = disaggregated([(&from, SETTINGS), (&to, SETTINGS)], &requests, &mut seen).await;
        assert!(got == want && seen.has("KV crossed TCP"), "{pair:?}");
    }
}

fn random_tokens(rng: &mut Rng, count: usize) -> Vec<TokenId> {
    (0..count).map(|_| TokenId(rng.u32(2..100))).collect()
}

/// An answer that repeats itself, so that n-gram tokens are accepted.
fn repetitive(prompt: Vec<TokenId>, max_tokens: usize) -> Request {
    let logit_bias = [(TokenId(7), 30.0), (TokenId(8), 28.0)].into();
    Request { logit_bias, ignore_eos: true, ..Request::new(prompt, max_tokens) }
}

/// One node, which answers one request after another.
struct Turns {
    node: Engine<Cpu>,
    compiler: GrammarCompiler,
    plain: Arc<LoadedModels<Cpu>>,
}

impl Turns {
    async fn new(draft: Draft<&std::path::Path>) -> Self {
        let loaded = load(draft).await;
        let compiler = GrammarCompiler::new(&loaded.target.checkpoint);
        Self { node: ROOMY.engine(&loaded).unwrap(), compiler, plain: load(Draft::None).await }
    }

    /// Returns the prompt with its answer, and how many of the prompt's tokens were cached.
    fn ask(&mut self, request: Request) -> (Vec<TokenId>, usize) {
        let Self { node, compiler, .. } = self;
        let seq = SeqId(node.scheduler.totals().requests);
        node.generate(seq, request.clone(), compiler.processor(&request).unwrap(), false);
        while let Some(plan) = node.scheduler.schedule() {
            node.run(plan).unwrap();
        }
        let mut answer = Bits::new();
        let mut cached = 0;
        while let Some((_, Output::Tokens { tokens, stats, .. })) = node.scheduler.poll() {
            answer
                .extend(tokens.iter().map(|sampled| (sampled.token.0, sampled.logprob.to_bits())));
            cached = stats.cached_tokens;
        }
        assert_eq!(answer, plain(&self.plain, std::slice::from_ref(&request)).unwrap()[0]);
        let answer = answer.into_iter().map(|(id, _)| TokenId(id));
        (request.prompt.into_iter().chain(answer).collect(), cached)
    }
}

#[tokio::test]
async fn a_second_turn_computes_at_most_one_block_more_than_its_new_tokens() {
    let rng = &mut Rng::with_seed(1);
    for draft in [Draft::None, Draft::Ngram] {
        let drafts = draft == Draft::Ngram;
        let mut turns = Turns::new(draft).await;
        // Prompts and answers end at every place in a block.
        for extra in 0..2 * BLOCK_TOKENS {
            let prompt = random_tokens(rng, 120 + extra);
            let (history, cached) = turns.ask(repetitive(prompt.clone(), 20 + 2 * extra % 17));
            assert_eq!(cached, 0);
            // The template keeps the answer, or it leaves out the end of the generation prompt too.
            for old in [&history[..], &prompt[..prompt.len() - 1 - extra % 8]] {
                let new = vec![TokenId(101); rng.usize(1..30)];
                let (_, cached) = turns.ask(repetitive([old, &new].concat(), 1));
                assert!(old.len() - cached <= BLOCK_TOKENS, "{cached} of {} tokens", old.len());
            }
        }
        assert_eq!(turns.node.scheduler.totals().accepted_tokens > 100, drafts);
    }
}

#[tokio::test]
async fn a_snapshot_is_kept_where_two_prompts_have_parted() {
    let rng = &mut Rng::with_seed(2);
    let mut turns = Turns::new(Draft::None).await;
    let system = random_tokens(rng, 10 * BLOCK_TOKENS + 5);
    let cached = [(); 3].map(|()| {
        let prompt = [system.clone(), random_tokens(rng, 70)].concat();
        turns.ask(Request::new(prompt, 3)).1
    });
    assert_eq!(cached, [0, 0, 10 * BLOCK_TOKENS]);
}

#[tokio::test]
async fn a_prompt_that_is_cancelled_within_a_step_leaves_what_was_computed() {
    let mut turns = Turns::new(Draft::None).await;
    let request = Request::new(random_tokens(&mut Rng::with_seed(5), 350), 3);
    let node = &mut turns.node;
    node.generate(SeqId(0), request.clone(), None, false);
    let plan = node.scheduler.schedule().unwrap();
    node.run(plan).unwrap();
    let plan = node.scheduler.schedule().unwrap();
    node.submit(plan, &mut |_| {}).unwrap();
    node.scheduler.remove(SeqId(0));
    node.collect(&mut |_| {}).unwrap();
    assert_eq!(turns.ask(request).1, Blocks::filled_by(2 * ROOMY.max_step_tokens).tokens());
}

#[tokio::test]
async fn only_the_attention_layers_memory_grows_with_the_context() {
    let loaded = load(Draft::None).await;
    let held = |prompt_tokens, tokens| {
        let mut node = ROOMY.engine(&loaded).unwrap();
        let request =
            Request { ignore_eos: true, ..Request::new(vec![TokenId(5); prompt_tokens], tokens) };
        node.generate(SeqId(0), request, None, false);
        while node.scheduler.tokens(SeqId(0)).len() < tokens {
            let plan = node.scheduler.schedule().unwrap();
            node.run(plan).unwrap();
        }
        [GroupId::PRIMARY, SNAPSHOTS].map(|group| {
            let shape = node.executor.pools(group)[0].store.shape();
            let table = node.scheduler.block_table(SeqId(0), group).unwrap();
            let is_real = |block: &&BlockId| block.index() < shape.blocks.0;
            (shape.layers, table.blocks().iter().filter(is_real).count())
        })
    };
    // One snapshot is the prompt's. The one that moves on with the answer is in no table.
    assert_eq!(held(20, 64), [(1, 4), (2, 1)]);
    assert_eq!(held(20, 320), [(1, 20), (2, 1)]);
    assert_eq!(held(280, 320), [(1, 20), (2, 1)]);
}

#[tokio::test]
async fn a_handoff_moves_the_kv_and_the_last_snapshots() {
    let loaded = load(Draft::None).await;
    let spec = &loaded.target.checkpoint.spec;
    let page_bytes = loaded.backends[0].page_bytes(spec.heads());
    let snapshot_bytes = spec.recurrent_layers() * spec.delta_heads().unwrap().snapshot_bytes();
    let cluster = Cluster::of(&loaded, ROOMY, &[Role::Prefill, Role::Decode]).await;
    let local = Cluster::of(&loaded, ROOMY, &[Role::Decode]).await;
    for (tokens, snapshots) in [(10, 0), (17, 1), (140, 1), (500, 2), (512, 1), (513, 2)] {
        let request = greedy(random_ids(tokens, tokens as u64), 20);
        let want = bits(&local.client.generate(request.clone()).await.tokens);
        let first = cluster.client.generate(request.clone()).await;
        assert_eq!(bits(&first.tokens), want);
        let bytes = Blocks::covering(tokens - 1).0 * page_bytes + snapshots * snapshot_bytes;
        assert_eq!(first.finished.unwrap().figures.unwrap().kv_bytes, bytes as u64, "{tokens}");

        let again = cluster.client.generate(request).await;
        assert_eq!(bits(&again.tokens), want);
        let figures = again.finished.unwrap().figures.unwrap();
        assert_eq!(figures.cached_tokens as usize, Blocks::filled_by(tokens - 1).tokens());
        assert!(figures.kv_bytes <= page_bytes as u64);
    }
}

#[tokio::test]
async fn a_hybrid_is_refused_as_a_draft_model() {
    let folder = Family::read("qwen3_5").folder;
    let hybrid = open(folder.path()).await.unwrap();
    let target = open(Tiny::default().write().path()).await.unwrap();
    let refusal = LoadedModels::load(cpu(), target, Draft::Model(hybrid), &quiet()).err().unwrap();
    assert!(refusal.to_string().contains("gated delta-rule layers"), "{refusal}");
}
