//! Published comparisons of disaggregated with colocated serving: their setups and their figures.

use std::ops::RangeInclusive;

use fastrand::Rng;
use tandem_loadtest::plan::{Model, Widths};
use tandem_sim::{Device, Rule, Segment, Session};

use super::models;
use crate::cluster::traffic::Traffic;

/// One cluster of a comparison.
#[derive(Clone, Copy)]
pub struct Cluster {
    /// Prefill and decode nodes.
    pub nodes: [usize; 2],
    pub widths: Widths,
    pub step_tokens: usize,
    pub rule: Rule,
    pub published: f64,
}

pub struct Measurement {
    pub source: &'static str,
    pub device: Device,
    pub model: Model,
    /// 2 where the server multiplies in FP8, which data sheets rate at twice bfloat16.
    pub gemm_speedup: f64,
    pub link_gbits: f64,
    pub workload: Workload,
    pub figure: Figure,
    pub colocated: Cluster,
    /// The source's best comes first.
    pub disaggregated: Vec<Cluster>,
}

pub struct Workload {
    /// As `tandem loadtest` takes them.
    flags: &'static str,
    /// Gives a conversation what the flags cannot say.
    reshape: fn(&mut Session, &mut Rng),
    pub concurrency: Option<usize>,
    pub think_seconds: f64,
}

impl Workload {
    fn of(flags: &'static str) -> Self {
        Self { flags, reshape: |_, _| {}, concurrency: None, think_seconds: 0.0 }
    }

    pub fn traffic(&self, seed: u64) -> anyhow::Result<Traffic> {
        let mut traffic = Traffic::generated("", &format!("{} --seed {seed}", self.flags))?;
        let mut rng = Rng::with_seed(seed);
        traffic.sessions.iter_mut().for_each(|session| (self.reshape)(session, &mut rng));
        Ok(traffic)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Figure {
    /// Those with a first token within 1 s, and 99% of their gaps within 50 ms.
    GoodRequests,
    MeanLatencySeconds,
    RequestsPerSecond,
}

const SINGLE: Widths = Widths { prefill: 1, decode: 1 };
/// For sources that name RDMA or InfiniBand, and no rate.
const USUAL_LINK_GBITS: f64 = 400.0;

pub fn all() -> [Measurement; 4] {
    [llm_d(), pap_september(), pap_july(), mori_io()]
}

/// github.com/llm-d/llm-d, `guides/pd-disaggregation/README.md` at 00dd867. The colocated replicas are
/// behind a Kubernetes Service. The source sets no step size, so steps have vLLM's default on an H200.
fn llm_d() -> Measurement {
    let colocated = Cluster {
        nodes: [0, 16],
        widths: SINGLE,
        step_tokens: 8192,
        rule: Rule::Random,
        published: 6.7,
    };
    let widths = Widths { prefill: 1, decode: 4 };
    Measurement {
        source: "llm-d's guide",
        device: Device::H200,
        model: models::gpt_oss_120b(),
        gemm_speedup: 1.0,
        link_gbits: USUAL_LINK_GBITS,
        workload: Workload::of(
            "--rate 45 --arrival constant --requests 5400 --prompt-tokens 5000 --output-tokens 250",
        ),
        figure: Figure::MeanLatencySeconds,
        colocated,
        disaggregated: vec![Cluster {
            nodes: [8, 2],
            widths,
            rule: Rule::Cost,
            published: 3.5,
            ..colocated
        }],
    }
}

/// The sources' routers balance load and keep a conversation with its cache.
fn on_l20s(nodes: [usize; 2], published: f64) -> Cluster {
    Cluster { nodes, widths: SINGLE, step_tokens: 2048, rule: Rule::SessionAffinity, published }
}

fn resize_later_turns(session: &mut Session, tokens: RangeInclusive<u32>, rng: &mut Rng) {
    session.turns[1..].iter_mut().for_each(|turn| turn.input[0].len = rng.u32(tokens.clone()));
}

/// github.com/FeiGSSS/vllm-pdaf, `benchmarks/pap/experiments/e2e/PAP-20260907-ALIGNED-C30/ARCHITECTURE_COMPARISON.md`
/// at 6b45c54: Dynamo and vLLM. Lengths have the means and about the ranges of its data set's manifest.
fn pap_september() -> Measurement {
    let reshape = |session: &mut Session, rng: &mut Rng| {
        let shared = [Segment { id: 0, len: 4096 }, Segment { id: rng.u64(1..=20), len: 2048 }];
        session.turns[0].input.splice(..0, shared);
        resize_later_turns(session, 1640..=8975, rng);
    };
    let flags = "--requests 180 --turns 3 --prompt-tokens 2300-11900 --output-tokens 82~45";
    Measurement {
        source: "PAP's baselines of September",
        device: Device { name: "L20", operations: 119.5e12, ..Device::L40S },
        model: models::qwen3_8b(),
        gemm_speedup: 1.0,
        // PCIe 4, within one machine.
        link_gbits: 256.0,
        workload: Workload { reshape, concurrency: Some(30), ..Workload::of(flags) },
        figure: Figure::RequestsPerSecond,
        colocated: on_l20s([0, 8], 2.948),
        disaggregated: vec![
            on_l20s([6, 2], 2.680),
            on_l20s([4, 4], 2.034),
            on_l20s([7, 1], 1.824),
            on_l20s([2, 6], 0.699),
        ],
    }
}

/// The same machine in `benchmarks/pap/experiments/PAP-20260725-8GPU-CAPACITY-SCAN/report.md` at 55cdb90.
fn pap_july() -> Measurement {
    Measurement {
        source: "PAP's baselines of July",
        workload: Workload {
            flags: "--requests 640 --turns 5 --prompt-tokens 8021 --output-tokens 32~10",
            reshape: |session, rng| resize_later_turns(session, 1408..=1408, rng),
            concurrency: Some(24),
            // The mean of its 3, 3, 1 and 3 s.
            think_seconds: 2.5,
        },
        colocated: on_l20s([0, 8], 5.383),
        disaggregated: vec![on_l20s([6, 2], 3.785)],
        ..pap_september()
    }
}

/// The vLLM blog of 7 April 2026, `_posts/2026-04-07-moriio-kv-connector.md`, table 3: two instances of
/// width 4 against the MORI-IO connector's write mode. The table names the p99 of a request's gaps.
fn mori_io() -> Measurement {
    let widths = Widths { prefill: 4, decode: 4 };
    Measurement {
        source: "vLLM's blog on MORI-IO",
        // A GPU has a link of 64 GB/s to each other, and so three within a node of four.
        device: Device {
            name: "MI300X",
            memory: 192e9,
            bandwidth: 5300e9,
            operations: 1307e12,
            interconnect: 3.0 * 64e9,
            ..Device::H100
        },
        model: models::qwen3_235b_fp8(),
        gemm_speedup: 2.0,
        link_gbits: USUAL_LINK_GBITS,
        workload: Workload::of("--rate 8 --requests 100 --prompt-tokens 2000 --output-tokens 1000"),
        figure: Figure::GoodRequests,
        colocated: Cluster {
            nodes: [0, 2],
            widths,
            step_tokens: 8192,
            rule: Rule::RoundRobin,
            published: 30.0,
        },
        disaggregated: vec![Cluster {
            nodes: [1, 1],
            widths,
            step_tokens: 4096,
            rule: Rule::Cost,
            published: 73.0,
        }],
    }
}
