//! Ordinary requests amid slow clients and the largest bodies.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use prost::bytes::Bytes;
use tandem_proto::v1::generate_request::Prompt;
use tandem_tests::client::{Client, chat, sampled};
use tandem_tests::http::Http;
use tandem_tests::process::Server;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::inputs::{self, CHAT};
use super::slow::{self, Slow};
use crate::report::{Report, Target};
use crate::site::megabytes;

const SLOW_CLIENTS: usize = 500;
/// Longer than any client may be idle.
const DURATION: Duration = Duration::from_secs(90);
/// After a slow client is cut off, it comes back within this time.
const RETURN: Duration = Duration::from_secs(20);
const GIB_IN_MEGABYTES: f64 = (1u64 << 30) as f64 / 1e6;

fn add_slow_clients(crowd: &mut JoinSet<()>, router: &Server) {
    let filler = slow::filler();
    for (slow, seed) in Slow::MIX.into_iter().cycle().take(SLOW_CLIENTS).zip(0..) {
        let http = router.http.clone();
        let grpc = router.address.clone();
        let filler = filler.clone();
        crowd.spawn(async move {
            let mut rng = fastrand::Rng::with_seed(seed);
            loop {
                let _ = slow.hold(&http, &grpc, filler.clone()).await;
                sleep(RETURN.mul_f64(rng.f64())).await;
            }
        });
    }
}

/// One client for each kind of large request. Returns the count of those that were not turned away for load.
async fn add_large_requests(crowd: &mut JoinSet<()>, router: &Server) -> Arc<AtomicU32> {
    let answered = Arc::new(AtomicU32::new(0));
    for input in &inputs::ALL {
        let body = Bytes::from((input.body)(input.largest).to_string());
        let http = Http::new(&router.http);
        let answered = Arc::clone(&answered);
        crowd.spawn(async move {
            loop {
                let response = http.request("POST", input.path).body(body.clone()).send().await;
                let is_answered = response.is_ok_and(|response| response.status() != 429);
                answered.fetch_add(is_answered.into(), Ordering::Relaxed);
                sleep(Duration::from_secs(1)).await;
            }
        });
    }
    let client = Client::connect(&router.address).await;
    let request = sampled(Prompt::Text(inputs::words(16_700_000)), 1, 0);
    crowd.spawn(async move {
        loop {
            let _ = client.try_generate(request.clone()).await;
            sleep(Duration::from_secs(1)).await;
        }
    });
    answered
}

/// On a new connection each time, in turn over either front, and some with a schema.
async fn is_served(router: &Server, number: usize) -> bool {
    let text = inputs::words(4000);
    if number.is_multiple_of(2) {
        let client = Client::connect(&router.address).await;
        return client.try_generate(sampled(chat(&text), 16, 0)).await.is_ok();
    }
    let mut body = inputs::hello();
    body["messages"][0]["content"] = text.into();
    if number.is_multiple_of(5) {
        body["response_format"] = serde_json::json!({"type": "json_object"});
    }
    let request = Http::new(&router.http).request("POST", CHAT).body(body.to_string());
    request.send().await.is_ok_and(|response| response.status() == 200)
}

pub async fn run(cgroup: Option<&Path>, report: &mut Report) -> anyhow::Result<()> {
    println!(
        "A router with {SLOW_CLIENTS} slow clients and the largest requests, for {DURATION:?}"
    );
    rlimit::increase_nofile_limit(u64::MAX)?;
    let (site, _node) = super::site().await?;
    let router = site.serve("0,1", super::ROUTER).await;
    if let Some(cgroup) = cgroup {
        std::fs::write(cgroup.join("cgroup.procs"), router.child.id().unwrap_or(0).to_string())?;
    }
    let mut crowd = JoinSet::new();
    let answered = add_large_requests(&mut crowd, &router).await;
    add_slow_clients(&mut crowd, &router);

    let mut times = Vec::new();
    let mut failures = 0;
    let start = Instant::now();
    while start.elapsed() < DURATION {
        let asked = Instant::now();
        failures += u32::from(!is_served(&router, times.len()).await);
        times.push(asked.elapsed().as_secs_f64() * 1e3);
        sleep(Duration::from_millis(50)).await;
    }
    let peak = megabytes(&router.child, "VmHWM")?;
    report.line("ordinary requests", [times.len() as f64], Target::None);
    report.line("of which failed", [failures.into()], Target::AtMost(0.0));
    report.line("their milliseconds", times, Target::None);
    report.line(
        "largest requests answered",
        [answered.load(Ordering::Relaxed).into()],
        Target::AtLeast(1.0),
    );
    report.line("the router's peak memory, in GiB", [peak / GIB_IN_MEGABYTES], Target::AtMost(1.0));
    Ok(())
}
