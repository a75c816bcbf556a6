//! Same request, same tokens, in each family that has experts, multipliers, sinks or layers without RoPE.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;
use tandem_checkpoint::tiny::{Tiny, TinyMixer};
use tandem_checkpoint::{Checkpoint, Quantize, quiet};
use tandem_domain::{Blocks, Request, Role, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::{Ops, Reference};
use tandem_node::Settings;
use tandem_node::invariance_check::{Evidence, check, plain, serve, tiny_requests};
use tandem_tests::client::bits;
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, open, quantized};
use tandem_tests::fixtures::Family;

use crate::failover::fused_port;
use crate::invariance_check::{assert_complete, disaggregated, message};

fn load<B: Ops>(backend: B, target: &Checkpoint, draft: Draft<Checkpoint>) -> Arc<LoadedModels<B>> {
    LoadedModels::load(backend, target.clone(), draft, &quiet()).unwrap()
}

/// Cuts the connection to a decode node in the middle of an answer, which then goes on at another.
async fn assert_fails_over(
    loaded: &Arc<LoadedModels<Cpu>>,
    request: &Request,
    want: &[(u32, u32)],
) {
    let fuse = Arc::new(AtomicUsize::new(usize::MAX));
    let mut cluster = Cluster::of(loaded, SETTINGS, &[Role::Prefill]).await;
    for _ in 0..2 {
        cluster.add(loaded, SETTINGS, Role::Decode, fused_port(&fuse).await).await;
    }
    let ask = async |bytes: usize| {
        cluster.router.wait_for_nodes(3).await;
        fuse.store(bytes, SeqCst);
        let answer = cluster.client.generate(message(request)).await;
        let sent = bytes.wrapping_sub(fuse.swap(usize::MAX, SeqCst));
        assert_eq!(bits(&answer.tokens), want);
        (sent, answer.finished.unwrap().resumptions)
    };
    let (sent, _) = ask(usize::MAX).await;
    // A break loses what was on its way too, which on a busy machine can be all.
    for _ in 0..20 {
        if ask(sent / 2).await.1 > 0 {
            return;
        }
    }
    panic!("no answer was cut midway");
}

/// Holds every way of serving `target` to the reference's bits. `draft` has to be right only at times.
pub async fn assert_keeps_the_promise(target: &Checkpoint, draft: &Checkpoint) {
    let rng = &mut Rng::with_seed(1);
    let mut requests = tiny_requests(rng);
    // N-gram tokens are accepted in an answer that repeats itself.
    let favourites = [(TokenId(7), 30.0), (TokenId(8), 28.0)].into();
    let sampling = tandem_domain::Defaults::default().sampling;
    requests[1] =
        Request { logit_bias: favourites, sampling, max_tokens: 30, ..requests[1].clone() };
    requests[0] =
        Request { ignore_eos: true, max_tokens: 90, top_logprobs: 3, ..requests[0].clone() };
    let want = plain(&load(Reference::default(), target, Draft::None), &requests).unwrap();

    let mut seen = Evidence::default();
    let mut nodes = Vec::new();
    let model = || Draft::Model(draft.clone());
    let runs = [(model(), 1, 50), (Draft::Ngram, 3, 7), (model(), 2, 200)];
    let isas = Isa::available();
    // Each run and each instruction set comes up, whichever there are more of.
    for index in 0..runs.len().max(isas.len()) {
        let (draft, threads, max_step_tokens) = runs[index % runs.len()].clone();
        let isa = isas[index % isas.len()];
        let loaded = load(Cpu::new(threads, isa).unwrap(), target, draft);
        let settings = Settings { blocks: Blocks(16), max_step_tokens, ..SETTINGS };
        let arrivals = Vec::from_iter(requests.iter().map(|_| rng.usize(..10)));
        let got = serve(&loaded, settings, &requests, &arrivals, &mut seen).unwrap();
        assert!(got == want, "{}, {settings:?}", loaded.describe());
        nodes.push((loaded, settings));
    }
    let pair = [2, 0].map(|index| (&nodes[index].0, nodes[index].1));
    assert!(disaggregated(pair, &requests, &mut seen).await == want, "disaggregated");
    assert_complete(&seen);
    assert_fails_over(&nodes[0].0, &requests[0], &want[0]).await;
}

/// The draft is the model itself at four bits.
async fn assert_family_keeps_the_promise(name: &str) {
    let folder = Family::read(&format!("{name}-large")).folder;
    let draft = quantized(folder.path(), Some(Quantize::Int4)).await;
    assert_keeps_the_promise(&open(folder.path()).await.unwrap(), &draft).await;
}

macro_rules! family_tests {
    ($($name:ident),*) => {$(
        #[tokio::test]
        async fn $name() {
            assert_family_keeps_the_promise(stringify!($name)).await;
        }
    )*};
}

family_tests!(granite, smollm3, granitemoe, mixtral, qwen2_moe, qwen3_moe, glm4_moe, gpt_oss);
family_tests!(deepseek_v3, kimi_k2);

#[tokio::test]
async fn quantized_experts() {
    let folder = Family::read("glm4_moe-large").folder;
    let int8 = quantized(folder.path(), Some(Quantize::Int8)).await;
    let int4 = quantized(folder.path(), Some(Quantize::Int4)).await;
    assert_keeps_the_promise(&int8, &int4).await;
    assert_keeps_the_promise(&int4, &int8).await;
}

#[tokio::test]
async fn the_gpu_kits_hybrid_and_latent_model_with_grammars_penalties_and_scored_prompts() {
    for mixer in [TinyMixer::Hybrid, TinyMixer::Latent] {
        let model = Tiny { mixer, ..Tiny::default() };
        let folders = [model.write(), model.draft().write()];
        let target = open(folders[0].path()).await.unwrap();
        let draft = open(folders[1].path()).await.unwrap();
        assert!(check(&cpu(), &target, &draft).unwrap() > 30, "{mixer:?}");
    }
}
