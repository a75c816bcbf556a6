//! Tests of the `tandem` binary, as separate processes.

mod bad_input;
mod commands;
mod etcd;
mod hub;

use tandem_tests::client::HANG;
use tempfile::TempDir;
use tokio::process::Command;

fn tandem(args: &[&str]) -> Command {
    tandem_tests::process::command(env!("CARGO_BIN_EXE_tandem"), args)
}

fn path(folder: &TempDir) -> &str {
    folder.path().to_str().unwrap()
}

/// Runs a command to its end, and returns its exit code, standard output and standard error.
async fn finish(mut command: Command) -> (Option<i32>, String, String) {
    let output = tokio::time::timeout(HANG, command.output()).await.expect("it hangs").unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), out, err)
}

async fn succeed(command: Command) -> (String, String) {
    let (code, out, err) = finish(command).await;
    assert_eq!(code, Some(0), "{err}");
    (out, err)
}

/// The command has to fail with one line that names the cause and the remedy.
async fn refuse(command: Command, cause: &str, remedy: &str) {
    let (code, out, err) = finish(command).await;
    assert_eq!((code, &*out, err.lines().count()), (Some(1), "", 1), "{err}");
    assert!(err.starts_with("error: ") && err.contains(cause) && err.contains(remedy), "{err}");
}
