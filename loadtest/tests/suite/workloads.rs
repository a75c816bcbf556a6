//! Made workloads, arrivals, and what each format becomes.

use serde_json::json;
use tandem_loadtest::workload::{Description, Input, Session, Workload};

use crate::{file, flags, sessions};

fn text(session: &Session) -> String {
    session.turns[0].input.text()
}

fn mean_and_deviation(values: &[f64]) -> [f64; 2] {
    let mean = values.iter().sum::<f64>() / values.len() as f64;
    [
        mean,
        (values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / values.len() as f64)
            .sqrt(),
    ]
}

fn read(content: &str, line: &str) -> (Vec<Session>, Description) {
    let file = file(content);
    let line = format!("--workload {} {line}", file.path().display());
    (
        sessions(&line).unwrap(),
        Workload::open(flags(&line).workload, 1).unwrap().describe().unwrap(),
    )
}

#[test]
fn arrivals_and_lengths_have_the_mean_and_the_spread_asked_for() {
    for (arrival, spread) in [("constant", 0.0), ("poisson", 1.0), ("bursty", 3.0)] {
        let all = sessions(&format!(
            "--arrival {arrival} --rate 4 --requests 50000 --output-tokens 200~80"
        ))
        .unwrap();
        let pauses =
            Vec::from_iter(all.windows(2).map(|pair| pair[1].at.unwrap() - pair[0].at.unwrap()));
        let [mean, deviation] = mean_and_deviation(&pauses);
        assert!(
            (mean - 0.25).abs() < 0.01 && (deviation / mean - spread).abs() < 0.1,
            "{arrival}: {mean} {deviation}"
        );
        let [mean, deviation] = mean_and_deviation(&Vec::from_iter(
            all.iter().map(|session| f64::from(session.turns[0].output)),
        ));
        assert!((mean - 200.0).abs() < 2.0 && (deviation - 80.0).abs() < 2.0);
    }
}

#[test]
fn a_seed_repeats_a_workload_and_each_round_of_a_sweep_has_new_words() {
    let line = "--rate 2 --prompt-tokens 5-50";
    assert!(
        sessions(line).unwrap() == sessions(line).unwrap()
            && sessions(line).unwrap() != sessions(&format!("{line} --seed 1")).unwrap()
    );
    let workload = Workload::open(flags(line).workload, 9).unwrap();
    let [first, second] = [(2.0, 0), (4.0, 1)]
        .map(|(rate, round)| workload.sessions(Some(rate), round).last().unwrap().unwrap());
    assert_eq!(
        (first.at.unwrap() / second.at.unwrap(), text(&first).split(' ').count()),
        (2.0, text(&second).split(' ').count())
    );
    assert_ne!(text(&first), text(&second));
}

#[test]
fn prefixes_are_shared_turns_are_counted_and_both_bounds_hold() {
    let all =
        sessions("--prefix-tokens 30 --prefixes 3 --prompt-tokens 10 --turns 3 --requests 100")
            .unwrap();
    let distinct = |words| {
        std::collections::HashSet::<Vec<_>>::from_iter(
            all.iter().map(|s| text(s).split_whitespace().take(words).map(String::from).collect()),
        )
        .len()
    };
    assert_eq!((all.len(), all[33].turns.len(), distinct(30), distinct(40)), (34, 1, 3, 34));
    assert_eq!(sessions("--arrival constant --rate 2 --duration 1m").unwrap().len(), 121);
    assert_eq!(
        sessions("--arrival constant --rate 2 --duration 1m --requests 7").unwrap().len(),
        7
    );
}

#[test]
fn a_trace_keeps_its_timing_and_its_sharing_when_it_is_scaled() {
    let trace = r#"{"timestamp": 1000, "input_length": 1300, "output_length": 500, "hash_ids": [0, 1, 2]}
        {"timestamp": 3500, "input_length": 1030, "output_length": 3, "hash_ids": [0, 1, 7]}
        {"timestamp": 2000, "input_length": 600, "output_length": 40, "hash_ids": [0, 9]}"#;
    let (_, whole) = read(trace, "");
    assert_eq!(
        (
            &*whole.format,
            whole.requests,
            whole.input_tokens,
            whole.output_tokens,
            whole.duration_seconds
        ),
        ("mooncake", 3, 2930, 543, Some(2.5))
    );
    let (all, scaled) = read(trace, "--length-scale 0.1 --time-scale 4");
    assert_eq!(
        (
            Vec::from_iter(all.iter().map(|s| s.at.unwrap())),
            scaled.input_tokens,
            scaled.output_tokens
        ),
        (vec![0.0, 4.0, 10.0], 293, 55)
    );
    let shared = |a: usize| {
        text(&all[0])
            .split_whitespace()
            .zip(text(&all[a]).split_whitespace())
            .take_while(|(a, b)| a == b)
            .count()
    };
    assert_eq!([shared(1), shared(2)], [51, 102]);
    let (_, cut) = read(trace, "--max-prompt-tokens 700 --rate 2");
    assert_eq!((cut.input_tokens, cut.duration_seconds), (2000, Some(1.0)));
}

#[test]
fn prompts_conversations_and_batches() {
    let (all, prompts) = read(
        "{\"prompt\": \"Hello there!\", \"max_tokens\": 7}\n{\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}]}",
        "--requests 3",
    );
    assert_eq!(
        (&*prompts.format, prompts.input_tokens, prompts.output_tokens, &all[2]),
        ("jsonl", 7, 142, &Session { lap: 1, ..all[0].clone() })
    );

    let say = |from: &str, value: &str| json!({"from": from, "value": value});
    let first = [
        say("gpt", "cut off"),
        say("system", "Be kind"),
        say("human", "Why?"),
        say("gpt", "Because it is so"),
        say("human", "Oh"),
    ];
    let (all, chats) =
        read(&format!("{:#}", json!([{"conversations": first}, {"conversations": []}])), "");
    assert_eq!(
        (&*chats.format, chats.requests, chats.conversations, chats.input_tokens),
        ("sharegpt", 2, 1, 3 + 8)
    );
    assert_eq!(
        Vec::from_iter(all[0].turns.iter().map(|turn| (turn.output, turn.is_exact))),
        [(4, true), (128, false)]
    );

    let body = json!({"model": "gpt", "prompt": "Once", "max_tokens": 5, "stop": "."});
    let (all, batch) =
        read(&json!({"custom_id": "1", "url": "/v1/completions", "body": body}).to_string(), "");
    let turn = &all[0].turns[0];
    assert_eq!(
        (&*batch.format, &turn.input, turn.output, json!(turn.fields)),
        ("openai-batch", &Input::Text("Once".into()), 5, json!({"stop": "."}))
    );
}

#[test]
fn flags_that_contradict_each_other_are_refused() {
    for (line, cause) in [
        ("--arrival replay", "a --workload with times"),
        ("--arrival bursty", "needs a --rate"),
        ("--arrival concurrent --rate 2", "no --rate"),
        ("--time-scale 2", "--time-scale is for a replay"),
    ] {
        assert!(sessions(line).unwrap_err().0.contains(cause), "{line}");
    }
}

#[test]
fn a_rate_is_that_of_the_rows_that_a_replay_uses() {
    let trace = "time,input_len,output_len\n0,1,1\n1,1,1\n2,1,1\n3,1,1\n1000,1,1";
    for (line, want) in [
        ("--rate 10 --requests 3", vec![0.0, 0.1, 0.2]),
        ("--rate 2 --duration 1.2s", vec![0.0, 0.5, 1.0]),
        ("--time-scale 2 --duration 5s", vec![0.0, 2.0, 4.0]),
    ] {
        assert_eq!(Vec::from_iter(read(trace, line).0.iter().flat_map(|s| s.at)), want, "{line}");
    }
    assert!(sessions("--rate 1e6 --duration 1h").unwrap_err().0.contains("100 million"));
}

#[test]
fn a_row_for_training_is_sent_without_its_answer_and_with_its_settings() {
    let [question, answer] = [("user", "Hi"), ("assistant", "Hello there!")]
        .map(|(role, text)| json!({"role": role, "content": text}));
    let rows = format!(
        "{}\n{}",
        json!({"prompt": "a"}),
        json!({"messages": [question, answer], "Top_P": 0.5, "id": 1})
    );
    let turn = read(&rows, "").0.remove(1).turns.remove(0);
    assert_eq!(
        (turn.input, turn.output, json!(turn.fields)),
        (Input::Messages(vec![question]), 3, json!({"top_p": 0.5}))
    );
    let file = file(rows);
    let endless = flags(&format!("--duration 1s --workload {}", file.path().display())).workload;
    assert!(Workload::open(endless, 1).unwrap().describe().unwrap().fields.contains("top_p"));
}
