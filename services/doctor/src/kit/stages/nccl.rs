//! Handoffs between two processes, as `tandem doctor --link-to` makes them: every piece is checked
//! where it lands.

use std::process::Command;

use anyhow::{Context, ensure};
use tandem_kernels::{conformance, cuda};
use tandem_launch::devices::{self, Devices};
use tandem_launch::flags::{DeviceArg, Hardware};
use tandem_transfer::nccl_version;

use super::needs_gpu;
use crate::check::{Check, Figure, Record, Skipped};
use crate::correctness::same_bits_on_ranks;
use crate::kit::process::Process;
use crate::kit::protocol::Job;

/// With these and a `NCCL_HOSTID` of its own for each, NCCL takes two ranks on one GPU for ranks on two
/// machines.
const OVER_SOCKETS: [(&str, &str); 3] =
    [("NCCL_P2P_DISABLE", "1"), ("NCCL_SHM_DISABLE", "1"), ("NCCL_NET", "Socket")];

pub fn checks(job: &Job) -> Vec<Check<'_>> {
    vec![
        Check::new("a handoff over NCCL", |record| over_nccl(job, record)),
        Check::new("a handoff over TCP", |record| {
            let transport = hand_off(ends(job, "tcp", 1)?, "tcp", record)?;
            ensure!(transport == "tcp", "the KV went by {transport}");
            Ok("it arrived intact".into())
        }),
        Check::new("--transport auto between two processes on one GPU", |record| {
            require_nccl(job)?;
            let transport = hand_off(ends(job, "auto", 1)?, "auto", record)?;
            ensure!(transport != "nccl", "it chose NCCL, which refuses two ranks on one GPU");
            Ok(format!("it chose {transport}"))
        }),
        Check::new("tensor parallelism over NCCL", |_| tensor_parallel(job)),
    ]
}

fn require_nccl(job: &Job) -> Result<(), Skipped> {
    if job.gpus.is_empty() {
        return Err(needs_gpu());
    }
    nccl_version().map(drop).map_err(Skipped)
}

/// The collectives and then a model, on two GPUs.
fn tensor_parallel(job: &Job) -> anyhow::Result<String> {
    require_nccl(job)?;
    let why = "it needs two GPUs; the kernels stage runs two ranks on one";
    let ordinals = job.gpus.get(..2).ok_or_else(|| Skipped(why.into()))?;
    let device = ordinals.iter().copied().map(DeviceArg::Cuda).collect();
    let (Devices::Gpus(gpus), _) = devices::open(&Hardware { device, ..job.hardware() }, 2)? else {
        return Err(needs_gpu().into());
    };
    conformance::check_ranks(&gpus, cuda::TOLERANCE)?;
    same_bits_on_ranks(&gpus)
}

fn over_nccl(job: &Job, record: Record<'_>) -> anyhow::Result<String> {
    require_nccl(job)?;
    let has_two_gpus = job.gpus.len() > 1;
    let mut ends = ends(job, "nccl", 2)?;
    for (end, host) in ends.iter_mut().zip(["sender", "receiver"]) {
        // NCCL flushes its log line by line only if that is a named file.
        end.env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_FILE", "/dev/stderr");
        if !has_two_gpus {
            end.envs(OVER_SOCKETS).env("NCCL_HOSTID", host);
        }
    }
    let name = if has_two_gpus { "nccl, two GPUs" } else { "nccl, one GPU, over sockets" };
    let transport = hand_off(ends, name, record)?;
    ensure!(transport == "nccl", "the KV went by {transport}");
    Ok(format!("it arrived intact by {name}"))
}

/// The commands of the sender and the receiver, on up to `most_gpus` GPUs.
fn ends(job: &Job, transport: &str, most_gpus: usize) -> anyhow::Result<[Command; 2]> {
    let second =
        job.gpus.get(most_gpus - 1).map_or(job.device(), |ordinal| format!("cuda:{ordinal}"));
    let mut ends = [job.tandem("doctor", &job.device())?, job.tandem("doctor", &second)?];
    for end in &mut ends {
        end.args(["--transport", transport]).args(job.rehearsal.map(|_| "--quick"));
        end.env("NCCL_SOCKET_IFNAME", "lo").env_remove("NCCL_HOSTID");
    }
    Ok(ends)
}

/// Returns what carried the KV.
fn hand_off(ends: [Command; 2], name: &str, record: Record<'_>) -> anyhow::Result<String> {
    let [mut send, mut receive] = ends;
    receive.args(["--link-listen", "127.0.0.1:0"]);
    let mut receiver = Process::tandem("the receiver", receive)?;
    send.args(["--link-to", &receiver.word_after("--link-to` at ")?]);
    let mut sender = Process::tandem("the sender", send)?;
    let transport = sender.word_after(" of KV by ")?;
    let rate = sender
        .lines
        .last()
        .and_then(|line| line.split_once(" GB/s")?.0.rsplit(' ').next()?.parse().ok());
    record(Figure::new(
        format!("handoff, {name}"),
        rate.context("the sender printed no rate")?,
        "GB/s",
    ));
    sender.finish()?;
    receiver.finish()?;
    Ok(transport.trim_end_matches(',').into())
}
