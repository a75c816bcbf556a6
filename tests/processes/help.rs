//! What the command line offers a newcomer.

use std::process::Stdio;

use serde_json::Value;
use tandem_tests::client::HANG;
use tandem_tests::process::{Server, finish};
use tandem_tests::tiny::Tiny;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::{path, succeed, tandem};

#[tokio::test]
async fn a_mistyped_flag_or_variable_is_reported_with_the_nearest_right_one() {
    let (code, _, err) = finish(tandem(&["up", "--kv-memroy", "1GiB"])).await;
    assert!(code == Some(2) && err.contains("'--kv-memory'"), "{err}");
    let with = |args: &[&str], name: &str| {
        let mut command = tandem(args);
        command.env(name, "sesame");
        finish(command)
    };
    let (code, _, err) = with(&["router"], "TANDEM_ETDC").await;
    assert!(
        code == Some(2) && err.contains("set TANDEM_ETCD ") && !err.contains("sesame"),
        "{err}"
    );
    assert_eq!(with(&["up", "--help"], "TANDEM_ETDC").await.0, Some(0));
    let (code, _, err) = with(&["completions", "zsh"], "TANDEM_THREAD_COUNT").await;
    assert!(code == Some(0) && err.contains("nearest is TANDEM_THREADS"), "{err}");
}

#[tokio::test]
async fn no_log_filter_hides_why_a_server_ends_and_a_wrong_one_is_reported() {
    for (filter, is_wrong) in [("off", false), ("", false), ("warning", true), ("a=loud", true)] {
        let mut up = tandem(&["up", "--log-format", "json", "--model", "/no/such/model"]);
        up.args(["--http", "127.0.0.1:0", "--grpc", "127.0.0.1:0"]).env("TANDEM_LOG", filter);
        let (code, _, err) = finish(up).await;
        let last: Value = serde_json::from_str(err.lines().last().unwrap()).unwrap();
        assert!(code == Some(1) && last["level"] == "ERROR", "{err}");
        assert!(last["message"].as_str().unwrap().contains("/no/such/model"), "{err}");
        assert_eq!(err.contains("TANDEM_LOG is"), is_wrong, "{err}");
    }
}

#[tokio::test]
async fn every_example_in_the_help_is_a_command_line_that_parses() {
    let (top, _) = succeed(tandem(&["--help"])).await;
    let listed =
        top.split("Commands:\n").nth(1).unwrap().lines().take_while(|line| !line.is_empty());
    let commands = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for command in commands.filter(|name| !["", "help"].contains(name)) {
        let (help, _) = succeed(tandem(&[command, "--help"])).await;
        let examples =
            Vec::from_iter(help.lines().filter_map(|line| line.strip_prefix("  tandem ")));
        assert!(!examples.is_empty(), "{command} has no example");
        for example in examples {
            // Flags are checked in their order, so help comes only after all the others have passed.
            let line = example.split(['&', '>']).next().unwrap();
            let script = format!("exec \"$0\" {line} --help");
            succeed(tandem_tests::process::command(
                "sh",
                &["-c", &script, env!("CARGO_BIN_EXE_tandem")],
            ))
            .await;
        }
    }
}

#[tokio::test]
async fn bash_completes_a_flag() {
    let script = r#"source <("$0" completions bash); COMP_WORDS=(tandem node --kv-m); COMP_CWORD=2
        _tandem tandem --kv-m node; echo "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    bash.args(["-c", script, env!("CARGO_BIN_EXE_tandem")]);
    assert_eq!(succeed(bash).await.0, "--kv-memory\n");
}

#[tokio::test]
async fn a_watch_outlasts_its_router() {
    let model = Tiny::default().write();
    let [grpc] = tandem_tests::etcd::free_addresses();
    let start = || Server::start(tandem(&["up", "--model", path(&model), "--grpc", &grpc]));
    let mut up = start().await;
    let mut watch = tandem(&["status", "--router", &grpc, "--json", "--watch", "20ms"]);
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut see = async |pointer| loop {
        let line = tokio::time::timeout(HANG, lines.next_line()).await.unwrap().unwrap().unwrap();
        if let Some(found) = serde_json::from_str::<Value>(&line).unwrap().pointer(pointer) {
            break found.clone();
        }
    };
    let first = see("/nodes/1/id").await;
    up.child.kill().await.unwrap();
    see("/error").await;
    let _up = start().await;
    assert_ne!(see("/nodes/1/id").await, first);
}
