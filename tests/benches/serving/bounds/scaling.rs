//! A request's time and memory at its usual size and at ten times that.

use std::time::Instant;

use anyhow::ensure;
use tandem_tests::http::Http;

use super::inputs::{self, CHAT, Input};
use crate::report::{Report, Target};
use crate::site::{Site, megabytes};

const TIMES: usize = 10;
/// Costs that grow with the input give ten, and the rest is for noise. With its square they give a hundred.
const LINEAR: Target = Target::AtMost(12.0);
/// About this much of a request's memory comes from freed heap that is still resident, and so does not
/// show. It is where a line through the larger sizes' figures starts.
const UNSEEN_MEGABYTES: f64 = 1.4;

struct Cost {
    milliseconds: f64,
    megabytes: f64,
}

/// On a new router, so that no cache helps and the peak of its memory is this request's.
async fn cost(site: &Site, input: &Input, size: usize) -> anyhow::Result<Cost> {
    let router = site.serve("0", super::ROUTER).await;
    let http = Http::new(&router.http);
    let mut first = inputs::hello();
    first["guided_regex"] = "a".into();
    http.post(CHAT, &first).await;
    let body = (input.body)(size).to_string();
    // This resets the peak.
    std::fs::write(format!("/proc/{}/clear_refs", router.child.id().unwrap_or(0)), "5")?;
    let before = megabytes(&router.child, "VmRSS")?;
    let start = Instant::now();
    let response = http.send(input.path, body).await;
    let status = response.status();
    let answer = response.text().await?;
    let milliseconds = start.elapsed().as_secs_f64() * 1e3;
    let is_in_full = status == 200 && !answer.contains(".size\"");
    ensure!(is_in_full || size == input.largest, "{}: {answer}", input.name);
    let growth = megabytes(&router.child, "VmHWM")? - before;
    Ok(Cost { milliseconds, megabytes: growth + UNSEEN_MEGABYTES })
}

pub async fn run(rounds: u32, report: &mut Report) -> anyhow::Result<()> {
    let (site, _node) = super::site().await?;
    for input in &inputs::ALL {
        println!(
            "A router's cost for {}: {} against {}",
            input.name,
            TIMES * input.usual,
            input.usual
        );
        let mut usual = Vec::new();
        let mut large = Vec::new();
        for _ in 0..rounds {
            usual.push(cost(&site, input, input.usual).await?);
            large.push(cost(&site, input, TIMES * input.usual).await?);
        }
        let pairs = || large.iter().zip(&usual);
        report.line("milliseconds", large.iter().map(|cost| cost.milliseconds), Target::None);
        report.line("megabytes", large.iter().map(|cost| cost.megabytes), Target::None);
        report.line(
            "time, as a ratio",
            pairs().map(|(a, b)| a.milliseconds / b.milliseconds),
            LINEAR,
        );
        report.line("memory, as a ratio", pairs().map(|(a, b)| a.megabytes / b.megabytes), LINEAR);
        let largest = cost(&site, input, input.largest).await?;
        report.line(
            &format!("milliseconds at {}", input.largest),
            [largest.milliseconds],
            Target::None,
        );
        report.line("megabytes there", [largest.megabytes], Target::None);
    }
    Ok(())
}
