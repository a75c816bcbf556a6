//! What a trained draft does on nodes. Wrong states cannot change an answer, but show in how often such a
//! draft is right.

use std::sync::Arc;

use tandem_domain::{Blocks, Request, Role, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::cpu::Cpu;
use tandem_node::{Engine, Output, Settings};
use tandem_proto::v1::GenerateRequest;
use tandem_tests::client::{bits, chat, greedy, ids};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, port};

use super::{Workshop, numbers, prompt};
use crate::{succeed, tandem};

/// Chains are what training measures, and their tokens do not depend on what a node has learnt.
const ROOMY: Settings = Settings { blocks: Blocks(128), draft_branches: 1, ..SETTINGS };

async fn drafting(workshop: &Workshop) -> Arc<LoadedModels<Cpu>> {
    load_models(cpu(), workshop.model.path(), Draft::Model(&workshop.out())).await
}

fn request(number: u64) -> GenerateRequest {
    greedy(chat(&prompt(number).repeat(5)), 40)
}

/// The engine and the trainer have a forward pass each, and have to agree.
pub async fn accepts_as_in_training(workshop: &Workshop, prompts: u64, held_out: f64) {
    let cluster = Cluster::of(&drafting(workshop).await, ROOMY, &[Role::Decode]).await;
    let mut drafted = 0.0;
    let mut steps = 0.0;
    for number in (0..prompts).step_by(10) {
        let request = GenerateRequest { ignore_eos: false, ..greedy(chat(&prompt(number)), 40) };
        let response = cluster.client.generate(request).await;
        let tokens = response.tokens.len() as f64;
        // The first token comes from the prompt.
        drafted += tokens - 1.0;
        steps += tokens / response.finished.unwrap().figures.unwrap().accept_length - 1.0;
    }
    assert!((drafted / steps / held_out - 1.0).abs() < 0.05, "{drafted} / {steps}, not {held_out}");
}

/// The tokens that each step gives.
fn steps(node: &mut Engine<Cpu>, request: Request) -> Vec<Vec<TokenId>> {
    let seq = SeqId(node.scheduler.totals().requests);
    let mut steps = Vec::new();
    node.generate(seq, request, None, false);
    while let Some(plan) = node.scheduler.schedule() {
        node.run(plan).unwrap();
        while let Some((_, Output::Tokens { tokens, .. })) = node.scheduler.poll() {
            steps.push(tokens.iter().map(|sampled| sampled.token).collect());
        }
    }
    node.executor.release_device();
    steps
}

pub async fn drafts_alike_after_a_handoff_a_cache_hit_and_a_failover(workshop: &Workshop) {
    let loaded = drafting(workshop).await;
    let mut accepted = 0;
    let tokenizer = tandem_text::Tokenizer::new(&loaded.target.checkpoint.text).unwrap();
    let fresh = || ROOMY.engine(&loaded).unwrap();
    let cluster = Cluster::of(&loaded, ROOMY, &[Role::Prefill, Role::Decode]).await;
    for number in 0..8 {
        let text = format!("<s>user: {}\nassistant:", prompt(number).repeat(5));
        let asked = Request {
            ignore_eos: true,
            ..Request::new(tokenizer.encode(&text, false, 512).unwrap(), 40)
        };
        let mut node = fresh();
        let want = steps(&mut node, asked.clone());
        assert_eq!(steps(&mut node, asked.clone()), want);
        assert!(node.scheduler.totals().cached_tokens >= 32);

        let cut = want.len() / 2;
        let mut output_token_ids = want[..cut].concat();
        output_token_ids.pop();
        let resumed = steps(&mut fresh(), Request { output_token_ids, ..asked.clone() });
        assert_eq!(resumed[1..], want[cut..]);

        // With whole blocks cached, as after a handoff, a node computes only the prompt's last token.
        let whole = Request { prompt: asked.prompt[..33].into(), ..asked };
        let cached = steps(&mut node, whole.clone());
        let handed = greedy(ids(whole.prompt.iter().map(|token| token.0)), 40);
        let figures = cluster.client.generate(handed).await.finished.unwrap().figures.unwrap();
        assert!(figures.kv_bytes > 0);
        assert_eq!(figures.accepted_tokens as usize, 40 - cached.len());
        accepted += figures.accepted_tokens;
    }
    assert!(accepted > 40, "{accepted}");
}

pub async fn rolls_out_node_by_node(workshop: &Workshop) {
    let model = workshop.model.path();
    let requests = Vec::from_iter((0..24).map(request));
    let old = load_models(cpu(), model, Draft::Ngram).await;
    let new = drafting(workshop).await;
    let mut cluster = Cluster::of(&old, ROOMY, &[Role::Decode, Role::Prefill]).await;
    let ask = async |cluster: &Cluster, salt: usize| {
        let salted = |request: &GenerateRequest| GenerateRequest {
            cache_salt: salt.to_string(),
            ..request.clone()
        };
        let responses =
            cluster.client.generate_all(&Vec::from_iter(requests.iter().map(salted))).await;
        Vec::from_iter(responses.iter().map(|response| bits(&response.tokens)))
    };
    let want = ask(&cluster, 0).await;
    for (round, role) in [(1, Role::Decode), (3, Role::Prefill)] {
        cluster.add(&new, ROOMY, role, port().await).await;
        assert!(ask(&cluster, round).await == want);
        if role == Role::Decode {
            cluster.client.wait_until_idle(0).await;
            let (status, _) = succeed(tandem(&["status", "--router", &cluster.grpc])).await;
            let table = status.split_once("Drafts of ").unwrap_or_else(|| panic!("{status}")).1;
            let [ours, theirs] = [")  ", "\nlookup"].map(|row| numbers::<3>(table, row));
            assert!(ours[2] > theirs[2] && theirs[2] >= 1.0, "{status}");
        }
        cluster.nodes.remove(0).stop().await;
        cluster.client.wait_until("it has left", |nodes| nodes.len() == 2).await;
        assert!(ask(&cluster, round + 1).await == want);
    }
}
