//! The agent workload, and the share of reusable tokens that were cached.

use clap::Parser;
use serde_json::json;
use tandem_loadtest::client::Client;
use tandem_loadtest::plan::{self, Trial};
use tandem_loadtest::workload::{Description, Session, Workload};
use tandem_sim::{Control, Device, Load, Profile, Setup, Shard, Tiers};
use tokio_util::sync::CancellationToken;

use crate::figures::test;
use crate::server::{CACHED_TOKENS, Server};
use crate::{Flags, file, flags, sessions};

/// For each turn: the tokens of its prompt, the new ones among them, and those of its answer.
fn lengths(session: &Session) -> Vec<[u64; 3]> {
    let mut history = 0;
    Vec::from_iter(session.turns.iter().map(|turn| {
        let new = turn.input.tokens();
        let prompt = new + if turn.drops_history { 0 } else { history };
        history = prompt + u64::from(turn.output);
        [prompt, new, turn.output.into()]
    }))
}

fn percentile(values: impl Iterator<Item = f64>, percent: usize) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}

fn fitted(line: &str, context: u32) -> tandem_loadtest::Result<Description> {
    let mut workload = Workload::open(flags(line).workload, 100)?;
    workload.fit_context(context)?;
    workload.describe()
}

#[test]
fn by_default_agents_have_the_published_lengths_and_tools_with_heavy_tails() {
    let all = sessions("--agent --chats 200").unwrap();
    let turns = Vec::from_iter(all.iter().flat_map(lengths));
    let at = |part: usize, percent| percentile(turns.iter().map(|turn| turn[part] as f64), percent);
    let reusing = turns.iter().filter(|[prompt, new, _]| 10 * new <= *prompt).count();
    let figures = [at(0, 50), at(2, 50), reusing as f64 / turns.len() as f64];
    for (figure, published) in figures.into_iter().zip([195_000.0, 317.0, 0.96]) {
        assert!((figure / published - 1.0).abs() < 0.02, "{figures:?}");
    }
    let pause = |percent| {
        let turns = all.iter().flat_map(|session| &session.turns[1..]);
        percentile(turns.map(|turn| turn.pause), percent)
    };
    assert!(at(1, 99) > 10.0 * at(1, 50) && pause(50) < 2.0 && pause(99) > 40.0);
    assert!(
        all.iter()
            .all(|one| one.turns[0].input.segments()[0] == all[0].turns[0].input.segments()[0])
    );
    assert_eq!(sessions("--agent --chats 3").unwrap(), all[..3]);
    assert_ne!(sessions("--agent --chats 3 --seed 1").unwrap(), all[..3]);
}

#[test]
fn a_full_context_ends_a_conversation_or_is_compacted_if_turns_remain() {
    let line = "--agent --context-tokens 500 --prefix-tokens 100 --prompt-tokens 50 --tool-tokens 80 \
                --output-tokens 10 --summary-tokens 20 --think-time 1s-2s";
    let prompts = |line: &str| {
        let all = sessions(line).unwrap();
        assert!(all[0].turns[1..].iter().all(|turn| (1.0..2.0).contains(&turn.pause)));
        Vec::from_iter(lengths(&all[0]).iter().map(|turn| turn[0]))
    };
    assert_eq!(prompts(line), [150, 240, 330, 420]);
    let line = &format!("{line} --turns 6 --chats 1");
    assert_eq!(prompts(line), [150, 240, 330, 420, 120, 210]);
    let described = fitted(line, 500).unwrap();
    assert_eq!((described.input_tokens, described.longest_request), (1470, 430));
}

#[test]
fn default_lengths_shrink_with_the_models_context_and_what_cannot_fit_is_refused() {
    for (line, context) in [("", 8192), ("--length-scale 3", 8192), ("--turns 300", 131_072)] {
        let all = fitted(&format!("--agent --concurrency 20 {line}"), context).unwrap();
        let filled = all.longest_request as f64 / f64::from(context);
        assert!(
            all.conversations == 20 && all.requests > 1500 && (0.7..0.95).contains(&filled),
            "{all}"
        );
    }
    let refusal = |line| fitted(line, 8192).unwrap_err().0;
    assert!(refusal("--agent --context-tokens 9000").contains("the 8192 that the model takes"));
    assert!(refusal("--agent --prefix-tokens 8000").contains("first turn does not fit"));
    for line in
        ["--tool-tokens 5", "--agent --workload a", "--think-time 2s-1s", "--think-time 0s~1s"]
    {
        assert!(
            Flags::try_parse_from(["test"].into_iter().chain(line.split(' '))).is_err(),
            "{line}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_agent_sends_its_history_whole_until_it_compacts() {
    let server = Server::start();
    for front in &server.flags {
        let client = Client::connect(flags(front).server, &Description::default()).await;
        assert_eq!(client.unwrap().context, Some(4096));
    }
    let line = "--agent --chats 1 --turns 4 --context-tokens 120 --prefix-tokens 20 --prompt-tokens 5 \
                --tool-tokens 5 --output-tokens 8 --summary-tokens 20 --think-time 7s";
    let report = test(&format!("{} {line}", server.flags[0]), CancellationToken::new()).await;
    let bodies = server.bodies.lock();
    let chats = Vec::from_iter(bodies.iter().map(|body| body["messages"].as_array().unwrap()));
    assert_eq!(Vec::from_iter(chats.iter().map(|chat| chat.len())), [1, 3, 5, 1]);
    assert!(chats[2].starts_with(chats[1]) && chats[1].starts_with(chats[0]));
    assert_eq!(chats[1][1], json!({"role": "assistant", "content": "é!"}));

    // The server says that every prompt has 40 tokens. Half of the compacted one is the system prompt.
    let run = &report.runs[0];
    let reusable =
        Vec::from_iter(run.requests.iter().map(|record| record.reusable_tokens.unwrap()));
    assert_eq!(reusable, [0, 32, 32, 16]);
    assert_eq!(run.figures.reusable_cached_share, Some(f64::from(3 * CACHED_TOKENS) / 80.0));
    assert!(report.to_string().contains("reusable tokens cached"));
    assert_eq!((run.requests[3].due.round(), run.requests[3].chunks), (24.0, 1));
}

#[test]
fn reusable_tokens_are_those_that_a_pool_which_evicts_nothing_has() {
    let row = |(ids, tokens): (&[u32], u32)| {
        json!({"input_length": tokens, "output_length": 20, "hash_ids": ids}).to_string()
    };
    let rows: [(&[u32], u32); 5] =
        [(&[1, 2], 700), (&[1, 2, 3], 1500), (&[2, 1], 1024), (&[1, 4], 600), (&[1, 2], 700)];
    let trace = file(rows.map(row).join("\n"));
    let profile = Profile::stated(&Device::H100, &Shard::dense(1e9), None).unwrap();
    let setup = Setup {
        prefill_nodes: 0,
        decode_nodes: 1,
        draft_tokens: 0,
        is_adaptive: false,
        draft_time_share: 0.0,
        max_step_tokens: 512,
        acceptance: 0.0,
        link_bytes_per_second: 1.0,
        tiers: Tiers::NONE,
    };
    let agents = "--agent --context-tokens 2000 --turns 90 --chats 4 --prefixes 2".to_owned();
    for line in [agents, format!("--workload {}", trace.path().display())] {
        let flags = flags(&line);
        let sessions = &plan::sessions(&Workload::open(flags.workload, 1).unwrap()).unwrap();
        let load = Load { sessions, speed: 1.0, concurrency: Some(1), think: 0.0 };
        let trial =
            Trial::run_with(&profile, setup, Control::default(), load, flags.targets, false)
                .unwrap();
        for record in trial.records() {
            assert_eq!(record.reusable_tokens, record.cached_tokens, "{line}: {record:?}");
        }
        assert_eq!(trial.figures.reusable_cached_share, Some(1.0));
    }
}
