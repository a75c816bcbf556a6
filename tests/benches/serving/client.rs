//! The load-testing client on one core, and its memory over a million rows.

use std::io::{BufWriter, Write};
use std::time::{Duration, Instant};

use tandem_tests::client::Client;
use tandem_tests::scripted::{Scripted, assets};

use crate::report::{Report, Target};
use crate::router::paced;
use crate::site::{Site, figure};

const STREAMS: u32 = 5000;
const PAUSE: Duration = Duration::from_millis(200);
const ROWS: usize = 1_000_000;

pub async fn run(report: &mut Report) -> anyhow::Result<()> {
    println!("The load-testing client on one core, with streams of a token every {PAUSE:?}");
    let site = Site::start().await?;
    let _node = Scripted::start(&site.placement().await?, assets(None).await, |request| {
        paced(request.max_tokens, PAUSE)
    })
    .await;
    let router = site.serve("1", "router --grpc 127.0.0.1:0").await;
    Client::connect(&router.address)
        .await
        .wait_until("the node has joined", |nodes| nodes.len() == 1)
        .await;
    for (front, flag) in [
        ("HTTP", format!("--url {}", router.http)),
        ("gRPC", format!("--router {}", router.address)),
    ] {
        // The last begins after 10 s, and the first ends after 20.
        let load = format!(
            "--arrival constant --rate 500 --requests {STREAMS} --prompt-tokens 32 --output-tokens 100"
        );
        let result = site.json("0", &format!("loadtest {flag} {load}")).await?;
        let run = &result["runs"][0];
        let all = || run["requests"].as_array().into_iter().flatten();
        let is_open = |request: &&serde_json::Value| {
            (figure(request, "/first_token")..figure(request, "/end")).contains(&15.0)
                && request["failure"].is_null()
        };
        report.line(
            &format!("{front}: streams open at once, then whole"),
            [all().filter(is_open).count() as f64],
            Target::AtLeast(STREAMS.into()),
        );
        report.line(
            "  p99 gap / the server's pause",
            [figure(run, "/figures/gap/p99") / PAUSE.as_secs_f64()],
            Target::AtMost(1.1),
        );
        report.line(
            "  p99 lateness of a request, ms",
            [1e3 * figure(run, "/figures/send_lag/p99")],
            Target::AtMost(10.0),
        );
    }

    let mut peaks = Vec::new();
    for prompt_bytes in [10, 1000] {
        let mut file =
            BufWriter::new(std::fs::File::create(site.folder.path().join("rows.jsonl"))?);
        let prompt = "word ".repeat(prompt_bytes / 5);
        (0..ROWS).try_for_each(|row| {
            writeln!(file, r#"{{"timestamp": {row}, "prompt": "{prompt}"}}"#)
        })?;
        file.flush()?;
        let (peak, seconds) =
            peak_memory(site.tandem("0", "loadtest --workload rows.jsonl --dry-run")).await?;
        report.line(
            &format!("a million prompts of {prompt_bytes} bytes: MB"),
            [peak],
            Target::None,
        );
        report.line("  seconds", [seconds], Target::None);
        peaks.push(peak);
    }
    report.line(
        "memory with long prompts / with short",
        [peaks[1] / peaks[0]],
        Target::AtMost(1.1),
    );
    Ok(())
}

/// A command's largest resident memory in MB, and its seconds.
async fn peak_memory(mut command: tokio::process::Command) -> anyhow::Result<(f64, f64)> {
    let start = Instant::now();
    let mut child = command.stdout(std::process::Stdio::null()).spawn()?;
    let mut peak = 0.0;
    while child.try_wait()?.is_none() {
        peak = crate::site::megabytes(&child, "VmHWM").unwrap_or(peak);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    anyhow::ensure!(child.wait().await?.success(), "the file was not read");
    Ok((peak, start.elapsed().as_secs_f64()))
}
