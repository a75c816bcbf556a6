//! Every figure against its known value.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tandem_loadtest::client::Client;
use tandem_loadtest::figures::Spread;
use tandem_loadtest::report::Report;
use tandem_loadtest::run::Test;
use tandem_loadtest::workload::Workload;
use tokio_util::sync::CancellationToken;

use crate::server::Server;
use crate::{file, flags};

/// Runs a test with a timeout of 100 s, which `stop` can end.
pub async fn test(line: &str, stop: CancellationToken) -> Report {
    let flags = flags(line);
    let workload = Workload::open(flags.workload, 1).unwrap();
    let targets = flags.targets;
    let description = workload.describe().unwrap();
    let client = Arc::new(Client::connect(flags.server, &description).await.unwrap());
    let server = client.server.clone();
    let model = client.model.clone();
    let test =
        Test { client, workload: &workload, targets, timeout: 100.0, stop, progress: &|_| {} };
    let (run, outcome) = test.run(workload.rate(), 0).await;
    outcome.unwrap();
    let runs = vec![run];
    let (label, created) = Default::default();
    Report {
        label,
        is_simulated: false,
        created,
        server,
        model,
        workload: description,
        targets,
        is_sweep: false,
        runs,
    }
}

/// The same for scripts, each with the second at which it is due.
pub async fn scripted(line: &str, scripts: &[(u32, &str)], stop: CancellationToken) -> Report {
    let rows = scripts
        .iter()
        .map(|(at, script)| format!("{}\n", json!({"timestamp": 1000 * at, "prompt": script})));
    let file = file(String::from_iter(rows));
    test(&format!("{line} --workload {}", file.path().display()), stop).await
}

/// To a histogram's precision, and the few ticks that a message takes.
#[track_caller]
fn assert_near<const N: usize>(got: [f64; N], want: [f64; N]) {
    let is_near = |(got, want): (&f64, f64)| (got - want).abs() <= 0.002 * want + 0.02;
    assert!(got.iter().zip(want).all(is_near), "{got:?} is not {want:?}");
}

/// The count, mean, median, 90th percentile and maximum.
fn all(spread: &Option<Spread>) -> [f64; 5] {
    let Spread { count, mean, p50, p90, max, .. } = *spread.as_ref().unwrap();
    [count as f64, mean, p50, p90, max]
}

#[tokio::test(start_paused = true)]
async fn delays_bursts_and_failures() {
    let scripts = [
        (0, "1:1 2:1 2:1"),
        (1, "2:3 4:2"),
        (2, "9:1 1:1"),
        (3, "3:1 8:4"),
        (4, "1:1 4:1 4:1"),
        (5, "refuse"),
        (6, "4:1 fail"),
        (7, "cut"),
        (8, "garble"),
        (10, "200:1"),
    ];
    let kinds = [
        ["HTTP 429", "bad response", "cut off", "error in stream", "timeout"],
        ["cut off", "gRPC DataLoss", "gRPC ResourceExhausted", "gRPC Unavailable", "timeout"],
    ];
    let server = Server::start();
    for (front, kinds) in server.flags.iter().zip(kinds) {
        let line =
            format!("{front} --ttft-target 5s --tpot-target 3s --gap-target 6s --attainment 20%");
        let report = scripted(&line, &scripts, CancellationToken::new()).await;
        let f = &report.runs[0].figures;
        assert_eq!((f.requests, f.succeeded, f.good, f.attainment), (10, 5, 2, 0.2));
        assert!(
            f.failures
                .iter()
                .map(|(kind, all)| (&**kind, all.count))
                .eq(kinds.map(|kind| (kind, 1))),
            "{:?}",
            f.failures
        );
        assert!(f.misses.values().eq(&[1; 3]), "{:?}", f.misses);
        assert_near(
            [f.seconds, f.goodput * 14.0, f.throughput * 14.0, f.output_tokens_per_second * 14.0],
            [14.0, 2.0, 5.0, 18.0],
        );
        assert_near(all(&f.ttft), [6.0, 20.0 / 6.0, 2.0, 9.0, 9.0]);
        assert_near(all(&f.ttst), [5.0, 6.2, 5.0, 11.0, 11.0]);
        assert_near(all(&f.tpot), [5.0, 2.0, 2.0, 4.0, 4.0]);
        assert_near(all(&f.gap), [7.0, 25.0 / 7.0, 4.0, 8.0, 8.0]);
        assert_near(all(&f.latency), [5.0, 8.2, 9.0, 11.0, 11.0]);
        assert_near(all(&f.transfer), [5.0, 1.5, 1.5, 1.5, 1.5]);
        let ratios = [f.tokens_per_chunk, f.cached_share, f.accept_length, f.draft_share];
        assert_near(ratios.map(|ratio| 100.0 * ratio.unwrap()), [150.0, 25.0, 250.0, 25.0]);
        assert!(report.to_string().contains("4 of those never got a token"));
        assert!(report.best().is_some() && report.warnings().is_empty(), "{report}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stall_shows_in_every_request_that_was_due_during_it() {
    let server = Server::start();
    let scripts =
        [(0, "1:1 10:1"), (5, "stall 1:1"), (15, "1:1"), (25, "1:1"), (35, "1:1"), (50, "1:1")];
    for front in &server.flags {
        let report = scripted(
            &format!("{front} --ttft-target 2s --gap-target 20s"),
            &scripts,
            CancellationToken::new(),
        )
        .await;
        let run = &report.runs[0];
        assert_near(
            std::array::from_fn(|index| run.requests[index].ttft().unwrap()),
            [1.0, 40.0, 30.0, 20.0, 10.0, 1.0],
        );
        assert_near(all(&run.figures.gap), [1.0, 44.0, 44.0, 44.0, 44.0]);
        assert_eq!(run.figures.good, 1);
        assert!(
            report.answer().starts_with("Misses")
                && report.answer().ends_with("The limit is time to first token.")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_falls_behind_counts_from_when_a_request_was_due_and_says_so() {
    let server = Server::start();
    tokio::spawn(async {
        tokio::time::sleep(Duration::from_secs(5)).await;
        tokio::time::advance(Duration::from_secs(25)).await;
    });
    let report =
        scripted(&server.flags[0], &[(0, "1:1"), (10, "1:1")], CancellationToken::new()).await;
    let late = &report.runs[0].requests[1];
    assert_near([late.due, late.sent, late.ttft().unwrap()], [10.0, 30.0, 21.0]);
    assert!(report.warnings()[0].starts_with("The client was a bottleneck"));
}

#[tokio::test(start_paused = true)]
async fn fixed_concurrency_sends_one_for_each_that_ends_until_its_time_is_up() {
    let server = Server::start();
    let prompts = file(r#"{"prompt": "10:1"} {"prompt": "3:1"}"#);
    let line = format!(
        "{} --concurrency 2 --duration 14s --workload {}",
        server.flags[0],
        prompts.path().display()
    );
    let requests = test(&line, CancellationToken::new()).await.runs.remove(0).requests;
    assert_near(
        Vec::from_iter(requests.iter().map(|record| record.due)).try_into().unwrap(),
        [0.0, 0.0, 3.0, 10.0, 13.0, 13.0],
    );
}

#[tokio::test(start_paused = true)]
async fn a_later_turn_is_due_after_the_pause_and_carries_the_servers_own_answer() {
    let server = Server::start();
    let chat = file(r#"{"turns": ["1:1 1:1", "fail", "1:1"]}"#);
    let line = format!("{} --think-time 7s --workload {}", server.flags[0], chat.path().display());
    let requests = test(&line, CancellationToken::new()).await.runs.remove(0).requests;
    assert_near([requests.len() as f64, requests[1].due], [3.0, 9.0]);
    assert_eq!(requests[2].failure.as_ref().unwrap().kind, "not sent");
    assert_eq!(
        server.bodies.lock()[1]["messages"][1],
        json!({"role": "assistant", "content": "éé"})
    );
}

#[tokio::test(start_paused = true)]
async fn a_plain_server_gets_only_openais_fields_and_short_answers_are_noticed() {
    let server = Server::start();
    let prompts = file(r#"{"prompt": "1:1 4:4", "output_length": 9}"#);
    let report = test(
        &format!("{} --plain-api --workload {}", server.flags[0], prompts.path().display()),
        CancellationToken::new(),
    )
    .await;
    let body = server.bodies.lock().remove(0);
    assert!(
        body.get("ignore_eos").is_none()
            && body.get("cache_salt").is_none()
            && body["stream_options"] == json!({"include_usage": true})
    );
    assert_near(all(&report.runs[0].figures.tpot), [1.0; 5]);
    assert!(report.runs[0].figures.ttst.is_none(), "the chunks did not say what they held");
    assert!(report.warnings()[0].starts_with("1 answers were shorter"));
    assert!(
        test(&server.flags[0], CancellationToken::new()).await.warnings()[0]
            .contains("random words")
    );
}

#[tokio::test(start_paused = true)]
async fn a_test_that_is_stopped_keeps_what_it_has() {
    let server = Server::start();
    let stop = CancellationToken::new();
    let stopper = stop.clone();
    tokio::spawn(async move {
        tokio::time::sleep(Duration::from_secs(5)).await;
        stopper.cancel();
    });
    let report = scripted(&server.flags[0], &[(0, "1:1"), (1, "1:1 50:1"), (9, "1:1")], stop).await;
    let figures = &report.runs[0].figures;
    assert_eq!((figures.requests, figures.good, figures.failures["interrupted"].count), (2, 1, 1));
    assert!(report.best().is_none() && report.answer().starts_with("Stopped early"));
}

#[tokio::test(start_paused = true)]
async fn errors_that_servers_send_with_status_200_are_failures() {
    let server = Server::start();
    let scripts = [(0, "1:1 abort"), (0, "1:1 complain"), (0, "bare")];
    let report = scripted(&server.flags[0], &scripts, CancellationToken::new()).await;
    let failures = report.runs[0].requests.iter().flat_map(|record| &record.failure);
    assert_eq!(
        Vec::from_iter(failures.map(|failure| format!("{}: {}", failure.kind, failure.message))),
        [
            "error in stream: finish_reason is abort",
            "error in stream: no slot",
            "no stream: no model"
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn fixed_concurrency_does_not_spin_on_refusals_and_repeated_prompts_are_noticed() {
    let server = Server::start();
    let prompts = file(r#"{"prompt": "refuse"}"#);
    let line =
        format!("{} --duration 950ms --workload {}", server.flags[0], prompts.path().display());
    let report = test(&line, CancellationToken::new()).await;
    assert_eq!(report.runs[0].requests.len(), 10);
    assert!(report.warnings()[0].contains("more than once"));
}

#[tokio::test(start_paused = true)]
async fn a_file_that_vanishes_ends_the_test_with_what_there_is() {
    let server = Server::start();
    let prompts = file(r#"{"prompt": "3:1"}"#);
    let flags =
        flags(&format!("{} --requests 9 --workload {}", server.flags[0], prompts.path().display()));
    let workload = Workload::open(flags.workload, 1).unwrap();
    let client =
        Arc::new(Client::connect(flags.server, &workload.describe().unwrap()).await.unwrap());
    let targets = flags.targets;
    let stop = CancellationToken::new();
    let progress = &|_| drop(std::fs::remove_file(prompts.path()));
    let (run, outcome) =
        Test { client, workload: &workload, targets, timeout: 100.0, stop, progress }
            .run(None, 0)
            .await;
    assert!(outcome.unwrap_err().0.contains("cannot be read"));
    assert!(run.was_interrupted && run.figures.succeeded == 2, "{run:?}");
}

/// As a router that drains does, the server lets each answer end and then closes its connection.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_connection_that_closes_in_good_order_fails_no_request_and_repeats_none() {
    let server = Server::with(
        tonic::transport::Server::builder().max_connection_age(Duration::from_millis(1)),
    );
    let rows = file(format!("{}\n", json!({"prompt": "0:1 0:1 0:1"})).repeat(400));
    let line = format!("{} --workload {} --concurrency 4", server.flags[1], rows.path().display());
    let report = test(&line, CancellationToken::new()).await;
    let figures = &report.runs[0].figures;
    assert_eq!(figures.succeeded, 400, "{:?}", figures.failures);
    assert_eq!(server.bodies.lock().len(), 400);
}
