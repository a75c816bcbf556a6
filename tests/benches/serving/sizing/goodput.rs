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
/// Draws of the arrival times. Settings are chosen on the first. The best of many tries is partly luck, so their
/// rates are the means over the others.
const SEEDS: u64 = 5;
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
                    has_auto_roles: false,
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
            has_auto_roles: false,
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

/// The best cluster of each kind at one limit on gaps.
struct Outcome {
    limit: f64,
    colocated: Best,
    always: Best,
    /// The higher rate of `always` and `never` on the cluster of `always`.
    better_mode: f64,
    /// The rate of `auto` on that cluster. It has both targets, since it decides by them.
    auto: f64,
}

/// One model on one trace.
struct Comparison {
    ttft: f64,
    outcomes: Vec<Outcome>,
}

/// The mean rates of the chosen settings over the `points`.
fn measure(limit: f64, points: &[Point], colocated: Best, always: Best) -> Outcome {
    let with_mode =
        |mode| Setting { mode, has_gap_target: true, has_ttft_target: true, ..always.setting };
    let mut means = [0.0; 4];
    for point in points {
        let fixed = Best { rate: point.rate(always.setting, always.rate), ..always };
        let rates = [
            point.rate(colocated.setting, colocated.rate),
            fixed.rate,
            point.improve(fixed, [with_mode(Disaggregate::Never)]).rate,
            point.rate(with_mode(Disaggregate::Auto), always.rate),
        ];
        for (mean, rate) in means.iter_mut().zip(rates) {
            *mean += rate / points.len() as f64;
        }
    }
    let [colocated_rate, always_rate, better_mode, auto] = means;
    let colocated = Best { rate: colocated_rate, ..colocated };
    let always = Best { rate: always_rate, ..always };
    Outcome { limit, colocated, always, better_mode, auto }
}

/// `draws` is one trace with each of the seeds.
fn compare(subject: &Subject, device: &Device, draws: &[&Traffic]) -> Comparison {
    let stated = Stated { device, target: &(subject.model)(), draft: None };
    let choices = &NodeChoices::stated(stated, FixedWidths::default()).expect("the model fits");
    let ttft = ttft_limit(choices, draws[0]);
    let all_colocated = colocated_clusters(choices, subject.gpus);
    let all_disaggregated = disaggregated_clusters(choices, subject.gpus);
    let guess = |setting| Best { setting, rate: subject.gpus as f64 };
    let mut colocated = guess(all_colocated[0]);
    let mut always = guess(all_disaggregated[0]);
    let mut outcomes = Vec::new();
    for limit in subject.limits {
        let targets = Targets { ttft: Some(ttft), gap: Some(limit / 1e3), ..NO_TARGETS };
        let points =
            Vec::from_iter(draws.iter().map(|traffic| Point { choices, traffic, targets }));
        let search = |settings: &[Setting], similar| {
            let found = points[0].best(settings, similar);
            points[0].improve(found, other_flags(found.setting))
        };
        colocated = search(&all_colocated, colocated);
        always = search(&all_disaggregated, always);
        outcomes.push(measure(limit, &points[1..], colocated, always));
    }
    Comparison { ttft, outcomes }
}

fn show(subject: &Subject, trace: &str, comparison: &Comparison, report: &mut Report) -> Panel {
    let title = format!("{} on {} GPUs, {trace}", subject.name, subject.gpus);
    println!("{title}, with a first token within {:.2} s", comparison.ttft);
    let each = |rate: f64| rate / subject.gpus as f64;
    let mut curves = CURVES.map(|name| (name.to_string(), Vec::new()));
    for Outcome { limit, colocated, always, better_mode, auto } in &comparison.outcomes {
        let gain = |rate: f64| rate / colocated.rate;
        println!("  gaps within {limit} ms");
        println!("    colocated {:.4}: {}", each(colocated.rate), colocated.setting);
        println!(
            "    always    {:.4}, {:.2} times that: {}",
            each(always.rate),
            gain(always.rate),
            always.setting
        );
        println!("    auto      {:.4}, {:.2} times that", each(*auto), gain(*auto));
        if *better_mode > 0.0 {
            report.line(
                "auto / the better fixed mode",
                [auto / better_mode],
                Target::AtLeast(0.95),
            );
        }
        for ((_, points), rate) in curves.iter_mut().zip([*auto, colocated.rate, always.rate]) {
            points.push((*limit, each(rate)));
        }
    }
    Panel { title, curves: curves.into() }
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
    let subjects = Vec::from_iter(SUBJECTS.iter().filter(is_wanted));
    let title = format!("Simulated, not measured: good requests a second for each {}", device.name);
    println!("{title}");
    let mut rows = Vec::new();
    // A trace may give many requests the same time, and no lower speed would part those.
    let open =
        |seed| Traffic::all(traces, &["--arrival=poisson", "--rate=1", &format!("--seed={seed}")]);
    let by_seed = (0..SEEDS).map(open).collect::<anyhow::Result<Vec<_>>>()?;
    for (trace, traffic) in by_seed[0].iter().enumerate() {
        let draws = &Vec::from_iter(by_seed.iter().map(|traffics| &traffics[trace]));
        std::thread::scope(|scope| {
            let runs = Vec::from_iter(
                subjects.iter().map(|subject| scope.spawn(|| compare(subject, device, draws))),
            );
            let comparisons = runs.into_iter().map(|run| run.join().expect("it has run"));
            let panels = subjects
                .iter()
                .zip(comparisons)
                .map(|(subject, comparison)| show(subject, &traffic.name, &comparison, report));
            rows.push(Vec::from_iter(panels));
        });
    }
    plots.map_or(Ok(()), |folder| {
        panels::write(&folder.join("goodput-simulated.svg"), &title, &rows)
    })
}
