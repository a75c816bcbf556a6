//! Same request, same tokens: every way of serving a request against the plainest way.

use std::path::Path;
use std::sync::Arc;

use candle_core::DType;
use fastrand::Rng;
use tandem_domain::{BlockId, Blocks, Failure, GroupId, Request, Role, Sampling, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::Reference;
use tandem_kernels::cpu::{Cpu, Isa};
use tandem_node::invariance_check::{
    Bits, EMBELLISHED_EVENTS, Evidence, embellish, plain, request,
};
use tandem_node::invariance_check::{serve, tiny_requests};
use tandem_node::{DraftLength, Settings};
use tandem_proto::v1::structure::Form;
use tandem_proto::v1::{self, GenerateRequest};
use tandem_scheduler::Output;
use tandem_tests::REAL_MODEL;
use tandem_tests::client::{bits, ids};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, port};
use tandem_tests::tiny::Tiny;

pub fn assert_complete(seen: &Evidence) {
    let own =
        ["KV crossed TCP", "a decode node drafted after an import", "1 thread)", "3 threads)"];
    let sets = Isa::available().into_iter().map(|isa| format!("({isa},"));
    let wanted: Vec<_> = own.map(String::from).into_iter().chain(sets).collect();
    assert_eq!(seen.missing(wanted.iter().map(String::as_str)), None);
    println!("seen: {seen:#?}");
}

pub fn message(request: &Request) -> GenerateRequest {
    let Sampling { temperature, top_k, top_p, min_p } = request.sampling;
    let penalties = request.penalties;
    let logprobs_mode = match request.logprobs_mode {
        tandem_domain::LogprobsMode::Raw => v1::LogprobsMode::Raw,
        tandem_domain::LogprobsMode::Processed => v1::LogprobsMode::Processed,
    };
    let form = |grammar: &String| Form::Regex(grammar.split('/').nth(1).unwrap().into());
    GenerateRequest {
        prompt: Some(ids(request.prompt.iter().map(|token| token.0))),
        max_tokens: Some(request.max_tokens as u32),
        min_tokens: request.min_tokens as u32,
        sampling: Some(v1::Sampling {
            temperature: Some(temperature),
            top_k: Some(top_k),
            top_p: Some(top_p),
            min_p: Some(min_p),
            repetition_penalty: Some(penalties.repetition),
            presence_penalty: penalties.presence,
            frequency_penalty: penalties.frequency,
        }),
        logit_bias: request.logit_bias.iter().map(|(token, bias)| (token.0, *bias)).collect(),
        structure: Some(v1::Structure { form: request.grammar.as_ref().map(form), lenient: false }),
        seed: Some(request.seed),
        n: Some(request.choice + 1),
        top_logprobs: request.top_logprobs as u32,
        logprobs_mode: logprobs_mode.into(),
        prompt_logprobs: request.scores_prompt,
        ignore_eos: request.ignore_eos,
        stop_token_ids: request.stop_tokens.iter().map(|token| token.0).collect(),
        ..Default::default()
    }
}

/// All requests at once through a router, a prefill node and a decode node.
pub async fn disaggregated(
    nodes: [(&Arc<LoadedModels<Cpu>>, Settings); 2],
    requests: &[Request],
    seen: &mut Evidence,
) -> Vec<Bits> {
    let mut cluster = Cluster::empty().await;
    for ((loaded, settings), role) in nodes.into_iter().zip([Role::Prefill, Role::Decode]) {
        cluster.add(loaded, settings, role, port().await).await;
    }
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
    let wanted = responses.iter().map(|first| first.others.last().unwrap_or(first));
    wanted
        .map(|answer| {
            [bits(answer.prompt_logprobs.get(1..).unwrap_or(&[])), bits(&answer.tokens)].concat()
        })
        .collect()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn small_generated_models_give_the_references_bits_however_they_are_served() {
    let mut seen = Evidence::default();
    let isas = Isa::available();
    for seed in 0..12 {
        let rng = &mut Rng::with_seed(seed);
        let model = Tiny {
            seed,
            hidden_size: rng.usize(24..70),
            kv_heads: [1, 2, 4][rng.usize(..3)],
            head_dim: [8, 16, 40][rng.usize(..3)],
            is_tied: seed % 3 == 2,
            dtype: [DType::BF16, DType::BF16, DType::F16, DType::F32][seed as usize % 4],
            window: (seed % 2 == 1).then(|| rng.usize(1..140)),
            experts: (seed >= 8).then(|| rng.usize(2..9)),
            ..Tiny::default()
        };
        let short_draft = Tiny { context: [100, 512, 512][rng.usize(..3)], ..model.draft() };
        let target = model.write();
        let draft = short_draft.write();
        let mut requests = tiny_requests(rng);
        requests.iter_mut().step_by(2).for_each(|request| embellish(rng, request));
        let want =
            plain(&load_models(Reference::default(), target.path(), Draft::None).await, &requests)
                .unwrap();

        let mut nodes = Vec::new();
        for isa in isas.iter().cycle().take(4) {
            let draft = [Draft::None, Draft::Ngram]
                .get(rng.usize(..5))
                .cloned()
                .unwrap_or(Draft::Model(draft.path()));
            let loaded =
                load_models(Cpu::new(rng.usize(1..=3), *isa).unwrap(), target.path(), draft).await;
            let settings = Settings {
                blocks: Blocks(rng.usize(14..24)),
                max_step_tokens: [1, 7, 16, 50, 200][rng.usize(..5)],
                draft_length: [DraftLength::Auto, DraftLength::Fixed(rng.usize(1..8))]
                    [rng.usize(..2)],
                draft_share: [0.0, 0.001, 0.05, 0.35, 1.0, 1.0][rng.usize(..6)],
                ..SETTINGS
            };
            let arrivals: Vec<_> = requests.iter().map(|_| rng.usize(..30)).collect();
            let got = serve(&loaded, settings, &requests, &arrivals, &mut seen).unwrap();
            assert!(got == want, "seed {seed}, {}, {settings:?}", loaded.describe());
            nodes.push((loaded, settings));
        }
        rng.shuffle(&mut nodes);
        let pair = [0, 1].map(|i| (&nodes[i].0, nodes[i].1));
        assert!(
            disaggregated(pair, &requests, &mut seen).await == want,
            "seed {seed}, disaggregated"
        );
    }
    assert_complete(&seen);
    assert_eq!(seen.missing(EMBELLISHED_EVENTS), None);
}

/// The kernels have golden bits of their own. These also pin the rotary angles, the order of the
/// forward pass and the noise's key. If this fails, raise `ARITHMETIC_VERSION` with the digest.
#[tokio::test]
async fn the_arithmetic_version_pins_whole_answers() {
    let folder = Tiny::default().write();
    let requests = tiny_requests(&mut Rng::with_seed(1));
    let answers =
        plain(&load_models(cpu(), folder.path(), Draft::None).await, &requests).unwrap().concat();
    let words = answers.into_iter().flat_map(|(id, bits)| [id, bits]).map(u32::to_le_bytes);
    let digest = tandem_domain::Digest::of("golden", words).to_string();
    assert_eq!(
        (tandem_kernels::ARITHMETIC_VERSION, &*digest),
        (2, "ff98d4cf75d15a6240aa62725f4043fa")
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
    let target = Path::new(REAL_MODEL);
    let draft = shortened_real_model().await;
    let plainest = load_models(cpu(), target, Draft::None).await;
    let tokenizer = tandem_text::Tokenizer::new(&plainest.target.checkpoint.text).unwrap();
    let stem = "The ferry leaves at nine. The ferry leaves at ten. The bus leaves at nine. The bus";
    let rng = &mut Rng::with_seed(1);
    let mut requests = [" leaves at", " is late, so the ferry", " and the ferry both leave", ""]
        .map(|end| {
            let prompt = tokenizer.encode(&format!("{stem}{end}"), true, 99).unwrap();
            Request { ignore_eos: true, ..request(rng, prompt, 20) }
        });
    requests[0].sampling = Sampling::GREEDY;
    let want = plain(&plainest, &requests).unwrap();

    let mut seen = Evidence::default();
    let mut nodes = Vec::new();
    // Two runs at least, so that both kinds of draft and two thread counts come up.
    for (index, isa) in [Isa::best()].into_iter().chain(Isa::available()).enumerate() {
        let draft = if index < 1 { Draft::Model(draft.path()) } else { Draft::Ngram };
        let loaded =
            load_models(Cpu::new([3, 1, 2][index.min(2)], isa).unwrap(), target, draft).await;
        let settings = Settings { blocks: Blocks(4), max_step_tokens: 11 + index, ..SETTINGS };
        assert!(
            serve(&loaded, settings, &requests, &[0, 0, 1, 5], &mut seen).unwrap() == want,
            "{isa}"
        );
        nodes.push((loaded, settings));
        nodes.truncate(1);
    }
    assert!(disaggregated([(&nodes[0].0, nodes[0].1); 2], &requests, &mut seen).await == want);
    assert_complete(&seen);
}

#[tokio::test]
async fn poison_in_a_live_slot_does_not_go_unnoticed() {
    let folder = Tiny::default().write();
    let mut node = SETTINGS.engine(&*load_models(cpu(), folder.path(), Draft::None).await).unwrap();
    let request =
        Request { ignore_eos: true, ..request(&mut Rng::with_seed(1), vec![TokenId(5); 9], 5) };
    node.scheduler.generate(SeqId(0), request, false);
    let outputs = [(); 2].map(|()| {
        let plan = node.scheduler.schedule().unwrap();
        node.run(plan).unwrap();
        node.executor.pools(GroupId::PRIMARY)[0].store.poison(BlockId(0), 8).unwrap();
        node.scheduler.poll().unwrap().1
    });
    assert!(matches!(outputs, [Output::Tokens { .. }, Output::Failed(Failure::NonFiniteLogits)]));
}
