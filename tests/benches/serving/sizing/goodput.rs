//! Goodput for each GPU: the best disaggregated cluster against the best colocated one of as many GPUs.

use std::path::{Path, PathBuf};

use tandem_loadtest::plan::{FixedWidths, Model, NodeChoices, Stated};
use tandem_loadtest::record::Targets;
use tandem_sim::{Control, Device, Disaggregate, Load};

use super::highest_rate::{Best, Point, Setting};
use super::panels::{self, Panel};
use super::{Options, models};
use crate::cluster::disaggregation::{TTFT, usual};
use crate::cluster::traffic::{NO_TARGETS, Traffic, serve, setup};
use crate::report::{Report, Target};

/// The sizes of colocated steps without `--gap-target`.
const FIXED_STEPS: [usize; 10] = [64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096];
/// The sizes of all other steps. Widths and splits are compared at the first.
const LARGE_STEPS: [usize; 2] = [2048, 8192];
const CURVES: [&str; 3] = ["disaggregated, auto", "best colocated", "disaggregated, always"];

pub struct Subject {
    pub name: &'static str,
    model: fn() -> Model,
    gpus: usize,
    /// The limits on gaps in milliseconds, from the loosest.
    limits: [f64; 4],
}

pub const SUBJECTS: [Subject; 3] = [
    Subject { name: "8B", model: models::llama_8b, gpus: 8, limits: [50.0, 25.0, 15.0, 8.0] },
    Subject { name: "70B", model: models::llama_70b, gpus: 16, limits: [100.0, 50.0, 25.0, 15.0] },
    Subject {
        name: "235B-A22B",
        model: models::qwen3_235b_fp8,
        gpus: 16,
        limits: [100.0, 50.0, 25.0, 15.0],
    },
];

/// Every way to use all the `gpus` with prefill nodes.
fn disaggregated_clusters(choices: &NodeChoices, gpus: usize) -> Vec<Setting> {
    let mut settings = Vec::new();
    for widths in choices.pairs() {
        for decode in 1..gpus / widths.decode {
            let left = gpus - decode * widths.decode;
            if left.is_multiple_of(widths.prefill) {
                settings.push(Setting {
                    nodes: [left / widths.prefill, decode],
                    widths,
                    mode: Disaggregate::Always,
                    step_tokens: LARGE_STEPS[0],
                    has_gap_target: true,
                    has_ttft_target: true,
                });
            }
        }
    }
    // The best often have one decode node. Trying those first makes the others fail early.
    settings.sort_by_key(|setting| (setting.nodes[1], setting.widths.decode.abs_diff(gpus / 4)));
    settings
}

/// Every width, with chunks fitted to the gap target and with each fixed size.
fn colocated_clusters(choices: &NodeChoices, gpus: usize) -> Vec<Setting> {
    let mut settings = Vec::new();
    for widths in choices.pairs().filter(|widths| widths.prefill == widths.decode) {
        let fitted = Setting {
            nodes: [0, gpus / widths.decode],
            widths,
            mode: Disaggregate::Never,
            step_tokens: LARGE_STEPS[0],
            has_gap_target: true,
            has_ttft_target: true,
        };
        settings.push(fitted);
        settings.extend(FIXED_STEPS.map(|step_tokens| Setting {
            step_tokens,
            has_gap_target: false,
            ..fitted
        }));
    }
    settings
}

/// The same cluster with its own and each large step size, and with and without each target.
fn other_flags(setting: Setting) -> Vec<Setting> {
    let mut settings = Vec::new();
    for step_tokens in
        std::collections::BTreeSet::from([setting.step_tokens, LARGE_STEPS[0], LARGE_STEPS[1]])
    {
        for has_gap_target in [true, false] {
            let with = |has_ttft_target| Setting {
                step_tokens,
                has_gap_target,
                has_ttft_target,
                ..setting
            };
            settings.extend([true, false].map(with));
        }
    }
    settings
}

/// The limit on the first token, from requests that come one at a time to the narrowest node that holds a full context.
fn ttft_limit(choices: &NodeChoices, traffic: &Traffic) -> f64 {
    let profile = choices.profiles(choices.narrowest_for_context()).decode;
    let cluster = (setup([0, 1], LARGE_STEPS[0]), Control::default());
    let alone = serve(profile, cluster, Load { concurrency: Some(1), ..traffic.at(1.0) });
    TTFT * usual(alone.records())[0]
}

/// The best of each kind of cluster at one point.
#[derive(Clone, Copy)]
struct Contenders {
    colocated: Best,
    always: Best,
}

/// Returns the rate of `auto` on the cluster that is best for `always`. It has both targets, which it decides by.
fn check_auto(point: &Point<'_>, always: Best, report: &mut Report) -> f64 {
    let never = Setting {
        mode: Disaggregate::Never,
        has_gap_target: true,
        has_ttft_target: true,
        ..always.setting
    };
    let better_mode = point.improve(always, [never]).rate;
    let auto = point.rate(Setting { mode: Disaggregate::Auto, ..never }, better_mode);
    if better_mode > 0.0 {
        report.line("auto / the better fixed mode", [auto / better_mode], Target::AtLeast(0.95));
    }
    auto
}

fn panel(
    subject: &Subject,
    device: &Device,
    traffic: &Traffic,
    report: &mut Report,
) -> anyhow::Result<Panel> {
    let target = &(subject.model)();
    let choices =
        &NodeChoices::stated(Stated { device, target, draft: None }, FixedWidths::default())?;
    let gpus = subject.gpus;
    let ttft = ttft_limit(choices, traffic);
    println!(
        "Simulated, {} on {gpus} × {}, {}: requests/s a GPU, with a first token within {ttft:.2} s",
        target.name(),
        device.name,
        traffic.name
    );
    let colocated = colocated_clusters(choices, gpus);
    let disaggregated = disaggregated_clusters(choices, gpus);
    let guess = |setting| Best { setting, rate: gpus as f64 };
    let mut best = Contenders { colocated: guess(colocated[0]), always: guess(disaggregated[0]) };
    let mut curves = CURVES.map(|name| (name.to_string(), Vec::new()));
    for limit in subject.limits {
        let targets = Targets { ttft: Some(ttft), gap: Some(limit / 1e3), ..NO_TARGETS };
        let point = Point { choices, traffic, targets };
        let search = |settings: &[Setting], similar| {
            let found = point.best(settings, similar);
            point.improve(found, other_flags(found.setting))
        };
        best = Contenders {
            colocated: search(&colocated, best.colocated),
            always: search(&disaggregated, best.always),
        };
        let each = |rate: f64| rate / gpus as f64;
        let Contenders { colocated, always } = best;
        println!("  gaps within {limit} ms");
        println!("    colocated {:.4}: {}", each(colocated.rate), colocated.setting);
        println!("    always    {:.4}: {}", each(always.rate), always.setting);
        let auto = check_auto(&point, always, report);
        println!(
            "    auto      {:.4}; over colocated, always gives {:.2} and auto {:.2}",
            each(auto),
            always.rate / colocated.rate,
            auto / colocated.rate
        );
        for ((_, points), rate) in curves.iter_mut().zip([auto, colocated.rate, always.rate]) {
            points.push((limit, each(rate)));
        }
    }
    Ok(Panel {
        title: format!("{} on {gpus} GPUs, {}", subject.name, traffic.name),
        curves: curves.into(),
    })
}

pub fn run(
    options: &Options,
    traces: &[PathBuf],
    plots: Option<&Path>,
    report: &mut Report,
) -> anyhow::Result<()> {
    let device = &options.device(Device::H200);
    let is_wanted = |subject: &&Subject| {
        options.sizes.is_empty() || options.sizes.iter().any(|size| size == subject.name)
    };
    let mut rows = Vec::new();
    // A trace may give many requests the same time, and no lower speed would part those.
    for traffic in Traffic::all(traces, &["--arrival=poisson", "--rate=1"])? {
        let row = SUBJECTS
            .iter()
            .filter(is_wanted)
            .map(|subject| panel(subject, device, &traffic, report));
        rows.push(row.collect::<anyhow::Result<Vec<_>>>()?);
    }
    let title = format!("Simulated, not measured: goodput for each {}", device.name);
    plots.map_or(Ok(()), |folder| {
        panels::write(&folder.join("goodput-simulated.svg"), &title, &rows)
    })
}
