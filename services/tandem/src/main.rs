//! The `tandem` command: arguments, wiring and what is printed.
//!
//! Internal to Tandem, apart from the command line itself.

mod args;
mod claim;
mod client;
mod devices;
mod doctor;
mod generate;
mod load;
mod loadtest;
mod metrics;
mod output;
mod plan;
mod policy;
mod progress;
mod serve;
mod status;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::time::Duration;

use args::Command;
use tracing_subscriber::EnvFilter;

fn main() -> ExitCode {
    let command = args::parse();
    // A command that prints a result keeps routine news out of it.
    let is_server = matches!(command, Command::Up(_) | Command::Router(_) | Command::Node(_));
    let default = if is_server { "tandem=info" } else { "tandem=warn" };
    let subscriber = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("TANDEM_LOG").unwrap_or_else(|_| default.into()))
        .with_target(false)
        .with_ansi(std::io::stderr().is_terminal())
        .with_writer(std::io::stderr)
        .finish();
    // `init` would also pass on what libraries write to `log`, and the tokenizer writes prompts there.
    tracing::subscriber::set_global_default(subscriber).expect("it is the first");

    match run(command) {
        Ok(code) => code,
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<ExitCode> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Up(args) => serve::up(args).await,
            Command::Router(args) => serve::router(args).await,
            Command::Node(args) => serve::node(args).await,
            Command::Generate(args) => generate::run(args).await,
            Command::Status(args) => status::run(args).await,
            Command::Policy(args) => policy::run(args).await,
            Command::Doctor(args) => doctor::run(args).await,
            Command::Loadtest(args) => return loadtest::run(*args).await,
            Command::Plan(args) => return plan::run(&args),
        }
        .map(|()| ExitCode::SUCCESS)
    });
    runtime.shutdown_background();
    tandem_kernels::cuda::wait_until_closed(Duration::from_secs(5));
    outcome
}

/// Whoever read the output, `head` for example, has had enough.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|e| e.kind() == std::io::ErrorKind::BrokenPipe)
}
