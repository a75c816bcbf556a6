//! Same request, same tokens: every way of serving a request against the plainest way.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use candle_core::DType;
use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, ModelKind, Request, Role, Sampled, Sampling, SeqId, TokenId};
use tandem_engine::{Draft, Stack};
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_kernels::{Backend, Reference};
use tandem_node::{Settings, Stepper};
use tandem_proto::v1::{self, GenerateRequest};
use tandem_scheduler::Output;
use tandem_tests::REAL_MODEL;
use tandem_tests::client::{bits, ids};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, port, stack};
use tandem_tests::tiny::{Tiny, VOCAB};

/// The ids and the bits of the log-probabilities of an answer's tokens and their rivals.
type Bits = Vec<(u32, u32)>;

/// What was seen to happen in runs whose answers were compared.
#[derive(Default)]
struct Evidence(BTreeSet<String>);

impl Evidence {
    fn note(&mut self, happened: bool, what: &str) {
        self.0.extend(happened.then(|| what.to_owned()));
    }

    fn assert_complete(&self) {
        let events = [
            "a prompt and an answer shared a step",
            "a prompt was cut into chunks",
            "dead slots were poisoned",
            "the prefix cache hit",
            "a sequence was preempted",
            "a draft model's token stood",
            "a draft model's token fell",
            "a looked-up token stood",
            "a looked-up token fell",
            "KV crossed TCP",
            "a decode node drafted after an import",
            "1 thread)",
            "3 threads)",
        ];
        let sets = Isa::available().into_iter().map(|isa| format!("({isa},"));
        for wanted in events.map(String::from).into_iter().chain(sets) {
            assert!(self.0.iter().any(|seen| seen.contains(&wanted)), "never seen: {wanted}");
        }
        println!("seen: {:#?}", self.0);
    }
}

/// Steps a node by hand, so that a seed fixes every batch. Request `i` arrives at step `arrivals[i]`.
fn serve<B: Backend>(
    stack: &Arc<Stack<B>>,
    settings: Settings,
    (requests, arrivals): (&[Request], &[usize]),
    seen: &mut Evidence,
) -> Vec<Bits> {
    let mut node = Stepper::new(stack, settings).unwrap();
    let (mut answers, mut finished) = (vec![Bits::new(); requests.len()], 0);
    for step in 0.. {
        for (index, request) in requests.iter().enumerate().filter(|(i, _)| arrivals[*i] == step) {
            node.scheduler.generate(SeqId(index as u64), request.clone(), false);
        }
        if let Some(plan) = node.scheduler.plan() {
            let none = vec![Vec::new(); requests.len()];
            let work = node.scheduler.target_work(&plan, &none);
            let decodes =
                work.iter().any(|w| w.chunk.start >= requests[w.chunk.seq.0 as usize].prompt.len());
            seen.note(
                decodes && work.iter().any(|w| w.chunk.tokens.len() > 1),
                "a prompt and an answer shared a step",
            );
            seen.note(work.iter().any(|w| w.sampler.is_none()), "a prompt was cut into chunks");
            let has_tail = node.scheduler.dead_slots(ModelKind::Target).any(|(_, slot)| slot > 0);
            seen.note(settings.poison_kv && has_tail, "dead slots were poisoned");
            node.run(plan, |_, _, _, _| {}).unwrap();
        }
        while let Some((seq, output)) = node.scheduler.poll() {
            let Output::Tokens { tokens, finish, .. } = output else { panic!("{output:?}") };
            let all = tokens
                .into_iter()
                .flat_map(|Sampled { token, logprob, top }| [vec![(token, logprob)], top].concat());
            answers[seq.0 as usize]
                .extend(all.map(|(token, logprob)| (token.0, logprob.to_bits())));
            finished += usize::from(finish.is_some());
        }
        if finished == requests.len() {
            break;
        }
        assert!(step < 100_000, "the node is stuck");
    }
    let totals = node.scheduler.totals();
    let drafter = if stack.draft.model().is_some() { "a draft model's" } else { "a looked-up" };
    seen.note(totals.accepted_tokens > 0, &format!("{drafter} token stood"));
    seen.note(totals.accepted_tokens < totals.drafted_tokens, &format!("{drafter} token fell"));
    seen.note(totals.cached_tokens > 0, "the prefix cache hit");
    seen.note(totals.preemptions > 0, "a sequence was preempted");
    seen.note(true, &stack.backend.describe());
    answers
}

/// Each request alone on a fresh node, in one chunk, with no draft.
fn plain<B: Backend>(stack: &Arc<Stack<B>>, requests: &[Request]) -> Vec<Bits> {
    let settings = Settings { max_step_tokens: 512, poison_kv: false, ..SETTINGS };
    let alone = |request| serve(stack, settings, (request, &[0]), &mut Evidence::default());
    requests.chunks(1).flat_map(alone).collect()
}

/// All requests at once through a router, a prefill node and a decode node.
async fn disaggregated(
    nodes: [(&Arc<Stack<Cpu>>, Settings); 2],
    requests: &[Request],
    seen: &mut Evidence,
) -> Vec<Bits> {
    let mut cluster = Cluster::empty().await;
    for ((stack, settings), role) in nodes.into_iter().zip([Role::Prefill, Role::Decode]) {
        cluster.add(stack, settings, role, port().await).await;
    }
    let message = |request: &Request| {
        let Sampling { temperature, top_k, top_p, min_p } = request.sampling;
        let [temperature, top_p, min_p] = [temperature, top_p, min_p].map(Some);
        GenerateRequest {
            prompt: Some(ids(request.prompt.iter().map(|token| token.0))),
            max_tokens: Some(request.max_tokens as u32),
            sampling: Some(v1::Sampling { temperature, top_k: Some(top_k), top_p, min_p }),
            seed: Some(request.seed),
            top_logprobs: request.top_logprobs as u32,
            ignore_eos: request.ignore_eos,
            ..Default::default()
        }
    };
    let responses =
        cluster.client.generate_all(&requests.iter().map(message).collect::<Vec<_>>()).await;
    for figures in responses.iter().map(|r| r.finished.as_ref().unwrap().figures.unwrap()) {
        seen.note(figures.kv_bytes > 0, "KV crossed TCP");
        seen.note(
            figures.kv_bytes > 0 && figures.accepted_tokens > 0,
            "a decode node drafted after an import",
        );
    }
    cluster.client.wait_until_idle(requests.len() as u64).await;
    responses.iter().map(|response| bits(&response.tokens)).collect()
}

fn request(rng: &mut Rng, prompt: Vec<TokenId>, max_tokens: usize) -> Request {
    let sampling = Sampling {
        temperature: [0.0, 0.7, 1.3][rng.usize(..3)],
        top_k: [0, 8][rng.usize(..2)],
        top_p: [1.0, 0.9][rng.usize(..2)],
        min_p: [0.0, 0.05][rng.usize(..2)],
    };
    Request {
        prompt,
        max_tokens,
        sampling,
        seed: rng.u64(..),
        top_logprobs: rng.usize(..4),
        ignore_eos: rng.bool(),
    }
}

/// Prompts that share prefixes and repeat themselves, with lengths at the edges of blocks and of
/// attention's splits.
fn tiny_requests(rng: &mut Rng) -> Vec<Request> {
    let stem: Vec<_> = (0..23).map(|_| TokenId(rng.u32(2..VOCAB as u32))).collect();
    let mut one = |_| {
        let len =
            [1, 2, 16, 17, 32, 33, 127, 129, rng.usize(1..150), rng.usize(1..150)][rng.usize(..10)];
        let mut prompt: Vec<_> = stem.iter().copied().cycle().take(len).collect();
        prompt[rng.usize(len / 2..len)] = TokenId(rng.u32(2..VOCAB as u32));
        let max_tokens = rng.usize(1..60);
        request(rng, prompt, max_tokens)
    };
    (0..8).map(&mut one).collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn small_generated_models_give_the_references_bits_however_they_are_served() {
    let (mut seen, isas) = (Evidence::default(), Isa::available());
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let model = Tiny {
            seed,
            width: rng.usize(24..70),
            kv_heads: [1, 2, 4][rng.usize(..3)],
            head_dim: [8, 16, 40][rng.usize(..3)],
            is_tied: seed % 3 == 2,
            dtype: [DType::BF16, DType::BF16, DType::F16, DType::F32][seed as usize % 4],
            ..Tiny::default()
        };
        let short_draft = Tiny { context: [100, 512, 512][rng.usize(..3)], ..model.draft() };
        let (target, draft, requests) = (model.write(), short_draft.write(), tiny_requests(rng));
        let want = plain(&stack(Reference, target.path(), Draft::None).await, &requests);

        let mut nodes = Vec::new();
        for isa in isas.iter().cycle().take(4) {
            let draft = [Draft::None, Draft::Lookup]
                .get(rng.usize(..5))
                .cloned()
                .unwrap_or(Draft::Model(draft.path()));
            let stack =
                stack(Cpu::new(rng.usize(1..=3), *isa).unwrap(), target.path(), draft).await;
            let settings = Settings {
                blocks: Blocks(rng.usize(14..24)),
                max_step_tokens: [1, 7, 16, 50, 200][rng.usize(..5)],
                draft_tokens: rng.usize(1..8),
                poison_kv: true,
            };
            let arrivals: Vec<_> = requests.iter().map(|_| rng.usize(..30)).collect();
            let got = serve(&stack, settings, (&requests, &arrivals), &mut seen);
            assert!(got == want, "seed {seed}, {}, {settings:?}", stack.backend.describe());
            nodes.push((stack, settings));
        }
        rng.shuffle(&mut nodes);
        let pair = [0, 1].map(|i| (&nodes[i].0, nodes[i].1));
        assert!(
            disaggregated(pair, &requests, &mut seen).await == want,
            "seed {seed}, disaggregated"
        );
    }
    seen.assert_complete();
}

/// The kernels have golden bits of their own. These also pin the rotary angles, the order of the
/// forward pass and the noise's key. If this fails, raise `ARITHMETIC_VERSION` with the digest.
#[tokio::test]
async fn the_arithmetic_version_pins_whole_answers() {
    let (folder, requests) = (Tiny::default().write(), tiny_requests(&mut Rng::with_seed(1)));
    let answers = plain(&stack(cpu(), folder.path(), Draft::None).await, &requests).concat();
    let words = answers.into_iter().flat_map(|(id, bits)| [id, bits]).map(u32::to_le_bytes);
    let digest = tandem_domain::Digest::of("golden", words).to_string();
    assert_eq!(
        (tandem_kernels::ARITHMETIC_VERSION, &*digest),
        (1, "ff98d4cf75d15a6240aa62725f4043fa")
    );
}

/// The real model with its last layer cut off: a draft that is sometimes right.
async fn shortened_real_model() -> tempfile::TempDir {
    let whole = tandem_tests::cluster::open(Path::new(REAL_MODEL)).await.unwrap();
    let folder = tempfile::TempDir::new().unwrap();
    for name in ["config.json", "tokenizer.json"] {
        std::fs::write(folder.path().join(name), std::fs::read(whole.folder.join(name)).unwrap())
            .unwrap();
    }
    let mut tensors = candle_core::safetensors::load(
        whole.folder.join("model.safetensors"),
        &candle_core::Device::Cpu,
    )
    .unwrap();
    tensors.retain(|name, _| !name.starts_with("model.layers.29."));
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors")).unwrap();
    tandem_tests::tiny::edit_json(
        &folder.path().join("config.json"),
        &serde_json::json!({"num_hidden_layers": 29}),
    );
    folder
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn the_real_model_gives_the_same_bits_however_it_is_served() {
    let (target, draft) = (Path::new(REAL_MODEL), shortened_real_model().await);
    let plainest = stack(cpu(), target, Draft::None).await;
    let tokenizer = tandem_text::Tokenizer::new(&plainest.target.checkpoint.text).unwrap();
    let stem = "The ferry leaves at nine. The ferry leaves at ten. The bus leaves at nine. The bus";
    let rng = &mut Rng::with_seed(1);
    let mut requests = [" leaves at", " is late, so the ferry", " and the ferry both leave", ""]
        .map(|end| {
            let prompt = tokenizer.encode_text(&format!("{stem}{end}"), 99).unwrap();
            Request { ignore_eos: true, ..request(rng, prompt, 20) }
        });
    requests[0].sampling = Sampling::GREEDY;
    let want = plain(&plainest, &requests);

    let (mut seen, mut nodes) = (Evidence::default(), Vec::new());
    // Two runs at least, so that both kinds of draft and two thread counts come up.
    for (index, isa) in [Isa::best()].into_iter().chain(Isa::available()).enumerate() {
        let draft = if index < 1 { Draft::Model(draft.path()) } else { Draft::Lookup };
        let stack = stack(Cpu::new([3, 1, 2][index.min(2)], isa).unwrap(), target, draft).await;
        let settings = Settings { blocks: Blocks(4), max_step_tokens: 11 + index, ..SETTINGS };
        assert!(serve(&stack, settings, (&requests, &[0, 0, 1, 5]), &mut seen) == want, "{isa}");
        nodes.push((stack, settings));
        nodes.truncate(1);
    }
    assert!(disaggregated([(&nodes[0].0, nodes[0].1); 2], &requests, &mut seen).await == want);
    seen.assert_complete();
}

#[tokio::test]
async fn poison_in_a_live_slot_does_not_go_unnoticed() {
    let folder = Tiny::default().write();
    let mut node = Stepper::new(&stack(cpu(), folder.path(), Draft::None).await, SETTINGS).unwrap();
    let request =
        Request { ignore_eos: true, ..request(&mut Rng::with_seed(1), vec![TokenId(5); 9], 5) };
    node.scheduler.generate(SeqId(0), request, false);
    let outputs = [(); 2].map(|()| {
        let plan = node.scheduler.plan().unwrap();
        node.run(plan, |_, _, _, _| {}).unwrap();
        node.engine.kv(ModelKind::Target).unwrap().poison(BlockId(0), 8);
        node.scheduler.poll().unwrap().1
    });
    assert!(matches!(outputs, [Output::Tokens { .. }, Output::Failed]));
}
