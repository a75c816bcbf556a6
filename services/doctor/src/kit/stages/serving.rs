//! The main job: a router, a prefill node and a decode node with a draft answer over HTTP. One plain
//! node has to give the same bits, and transformers about the same log-probabilities.

use std::path::PathBuf;

use anyhow::{Context, anyhow, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tandem_checkpoint::tiny::{Tiny, VOCAB};

use crate::check::{Check, Figure, Record, Skipped};
use crate::correctness::save;
use crate::kit::process::{Process, run_python};
use crate::kit::protocol::{Job, Task};

const ANSWER_TOKENS: usize = 24;

pub fn checks(job: &Job) -> Vec<Check<'_>> {
    vec![
        Check::new("router, prefill node and decode node with a draft", |record| {
            disaggregated(job, record)
        }),
        Check::new("the same bits as one plain node", |_| equals_plain_node(job)),
        Check::new("close to transformers", |record| agrees_with_transformers(job, record)),
    ]
}

fn model(job: &Job) -> Tiny {
    let small = Tiny { embeddings: VOCAB, ..Tiny::default() };
    if job.rehearsal.is_some() {
        return small;
    }
    Tiny {
        layers: 6,
        hidden_size: 1024,
        intermediate_size: 2816,
        heads: 8,
        head_dim: 128,
        context: 2048,
        ..small
    }
}

/// Greedy and sampled chats. The model has a token for each letter, so the longest takes several steps
/// of prefill.
fn requests(job: &Job) -> Vec<Value> {
    let lengths: &[usize] =
        if job.rehearsal.is_some() { &[1, 20, 70] } else { &[1, 20, 70, 300, 700, 1500] };
    let request = |(seed, length): (usize, &usize)| {
        let mut rng = fastrand::Rng::with_seed(seed as u64);
        let content = String::from_iter((0..*length).map(|_| rng.alphanumeric()));
        json!({
            "messages": [{"role": "user", "content": content}],
            "temperature": seed % 2,
            "seed": seed,
            "max_tokens": ANSWER_TOKENS,
            "ignore_eos": true,
            "stream": true,
            "logprobs": true,
            "top_logprobs": 3,
            // With no filter and these temperatures, both modes have to agree with transformers.
            "logprobs_mode": if seed % 3 == 1 { "processed_logprobs" } else { "raw_logprobs" },
            "return_token_ids": true,
        })
    };
    lengths.iter().enumerate().map(request).collect()
}

/// What a stream brought.
#[derive(Default, Serialize, Deserialize)]
struct Answer {
    prompt_token_ids: Value,
    token_ids: Vec<Value>,
    /// For each token, its own and those of the likeliest.
    logprobs: Vec<Value>,
    chunks: usize,
    /// The `tandem` object of the last chunk.
    served: Value,
}

impl Answer {
    fn parse(stream: &str) -> anyhow::Result<Self> {
        let Some(events) = stream.strip_suffix("data: [DONE]\n\n") else {
            bail!("an answer failed: {}", stream.trim_end().lines().last().unwrap_or_default());
        };
        let mut answer = Self::default();
        for data in events.lines().filter_map(|line| line.strip_prefix("data: ")) {
            let choice = serde_json::from_str::<Value>(data)?["choices"][0].take();
            let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
            answer.token_ids.extend(items(&choice["token_ids"]));
            answer.logprobs.extend(items(&choice["logprobs"]["content"]));
            if answer.chunks == 0 {
                answer.prompt_token_ids = choice["prompt_token_ids"].clone();
            }
            answer.served = choice["tandem"].clone();
            answer.chunks += 1;
        }
        let counts = [answer.token_ids.len(), answer.logprobs.len()];
        ensure!(
            counts == [ANSWER_TOKENS; 2],
            "an answer has {counts:?} tokens and log-probabilities"
        );
        Ok(answer)
    }
}

/// Starts `tandem up` with these flags, and sends it the requests in groups of `at_once`.
fn serve(job: &Job, flags: &[&str], at_once: usize) -> anyhow::Result<Vec<Answer>> {
    let target = save(model(job))?;
    let mut up = job.tandem("up", &job.device())?;
    up.args(["--http=127.0.0.1:0", "--grpc=127.0.0.1:0", "--kv-memory=256MiB"]).args(flags);
    up.arg("--model").arg(target.path());
    if job.rehearsal.is_some() {
        up.args(["--max-step-tokens=24", "--stall-timeout=5m"]);
    }
    let mut server = Process::tandem("tandem up", up)?;
    let url = format!("http://{}/v1/chat/completions", server.word_after("Serving HTTP at ")?);

    let runtime = tokio::runtime::Handle::current();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).build()?;
    let mut answers = Vec::new();
    for group in requests(job).chunks(at_once) {
        let calls = Vec::from_iter(group.iter().map(|request| {
            let sent = client
                .post(&url)
                .header("content-type", "application/json")
                .body(request.to_string());
            runtime.spawn(async { sent.send().await?.text().await })
        }));
        for call in calls {
            answers.push(Answer::parse(&runtime.block_on(call)??)?);
        }
    }
    Ok(answers)
}

/// Where the first check leaves its answers, since the others may run in another process.
fn answers_file(job: &Job) -> PathBuf {
    job.scratch.join("answers.json")
}

fn disaggregated_answers(job: &Job) -> anyhow::Result<Vec<Answer>> {
    if let Task::Stage { only: Some(_), .. } = job.task {
        disaggregated(job, &mut drop)?;
    }
    let lacking = |_| Skipped("the stage's first check has left no answers to compare".into());
    Ok(serde_json::from_slice(&std::fs::read(answers_file(job)).map_err(lacking)?)?)
}

fn disaggregated(job: &Job, record: Record<'_>) -> anyhow::Result<String> {
    let draft = save(model(job).draft())?;
    let draft = format!("--draft={}", draft.path().display());
    let roles = ["--prefill=1", "--decode=1", "--disaggregate=always"];
    let drafting = [&draft, "--draft-tokens=3", "--draft-time-share=1"];
    let answers = serve(job, &[roles, drafting].concat(), usize::MAX)?;
    std::fs::write(answers_file(job), serde_json::to_vec(&answers)?)?;

    let total = |name: &str| answers.iter().filter_map(|answer| answer.served[name].as_f64()).sum();
    let chunks: usize = answers.iter().map(|answer| answer.chunks).sum();
    record(Figure::new("KV handed off", total("kv_bytes"), "bytes"));
    record(Figure::new("drafted", total("drafted_tokens"), "tokens"));
    record(Figure::new("accepted", total("accepted_tokens"), "tokens"));
    for (index, answer) in answers.iter().enumerate() {
        ensure!(
            answer.served["kv_bytes"].as_u64() > Some(0),
            "request {index} had no handoff: {}",
            answer.served
        );
    }
    ensure!(total("accepted_tokens") > 0.0, "no drafted token was accepted");
    let tokens = answers.len() * ANSWER_TOKENS;
    Ok(format!(
        "streamed {} answers at once, with {tokens} tokens in {chunks} chunks",
        answers.len()
    ))
}

fn equals_plain_node(job: &Job) -> anyhow::Result<String> {
    let answers = disaggregated_answers(job)?;
    let plain = serve(job, &["--prefill=0", "--decode=1", "--draft=none"], 1)?;
    for (index, (got, want)) in answers.iter().zip(&plain).enumerate() {
        for at in 0..ANSWER_TOKENS {
            let [got, want] =
                [got, want].map(|answer| json!([answer.token_ids[at], answer.logprobs[at]]));
            ensure!(
                got == want,
                "token {at} of request {index} is {got}, but one plain node gives {want}"
            );
        }
    }
    Ok(format!("all {} tokens and their log-probabilities", plain.len() * ANSWER_TOKENS))
}

/// Tandem has to be at least as close to transformers' fp32 as its own bf16 is, on average, and may be
/// twice as far at the worst token.
fn agrees_with_transformers(job: &Job, record: Record<'_>) -> anyhow::Result<String> {
    #[derive(Deserialize)]
    struct Logprobs {
        fp32: Vec<f64>,
        bf16: Vec<f64>,
        versions: String,
    }
    let answers = disaggregated_answers(job)?;
    let target = save(model(job))?;
    let input = json!({"model": target.path(), "answers": answers});
    let mut result = Err(anyhow!("the script printed no result"));
    let script = include_str!("transformers_logprobs.py");
    run_python(job, script, &input, |printed| result = Ok(printed))?;
    let theirs: Logprobs = serde_json::from_value(result?)?;

    let ours =
        answers.iter().flat_map(|answer| &answer.logprobs).map(|token| token["logprob"].as_f64());
    let ours = ours.collect::<Option<Vec<_>>>().context("a token has no log-probability")?;
    ensure!(ours.len() == theirs.fp32.len(), "transformers scored {} tokens", theirs.fp32.len());
    let mut errors = |name: &str, logprobs: &[f64]| {
        let errors = || logprobs.iter().zip(&theirs.fp32).map(|(got, want)| (got - want).abs());
        let mean = errors().sum::<f64>() / logprobs.len() as f64;
        let largest = errors().fold(0.0, f64::max);
        record(Figure::new(format!("{name}, mean error"), mean, "nats"));
        record(Figure::new(format!("{name}, largest error"), largest, "nats"));
        (mean, largest)
    };
    let (mean, largest) = errors("Tandem", &ours);
    let (bf16_mean, bf16_largest) = errors("transformers in bf16", &theirs.bf16);
    let found = format!(
        "{mean:.4} nats from fp32 on average and {largest:.4} at most, where bf16 is {bf16_mean:.4} and \
         {bf16_largest:.4} from it, with {}",
        theirs.versions
    );
    ensure!(mean <= bf16_mean && largest <= 2.0 * bf16_largest, found);
    Ok(found)
}
