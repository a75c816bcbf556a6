//! Measures the link between two machines, as a handoff uses it.

use std::io::Write;
use std::sync::Arc;

use anyhow::anyhow;
use bytesize::ByteSize;
use tandem_domain::{Blocks, PerGroup};
use tandem_kernels::{Heads, KvShape, Ops};
use tandem_launch::devices::{self, Devices};
use tandem_launch::listen::bind;
use tandem_transfer::Pool;
use tandem_transfer::probe::{End, RECEIVER};

use crate::Doctor;

const ROUNDS: usize = 5;

/// The KV of 2,048 tokens of an 8B model, or with `--quick` of 32.
fn end<B: Ops>(backend: &B, args: &Doctor) -> anyhow::Result<End> {
    let heads = Heads { query: 32, kv: 8, dim: 128 };
    let blocks = if args.quick { 4 } else { 256 };
    let store = Arc::new(backend.kv(KvShape { layers: 32, heads, blocks: Blocks(blocks) })?);
    let target = Pool::whole(backend.kind(), store);
    let seed = if args.link_listen.is_some() { RECEIVER } else { 0 };
    Ok(End::new(PerGroup(vec![target]), &(&args.transport).into(), seed)?)
}

pub async fn run(args: &Doctor) -> anyhow::Result<()> {
    let end = match devices::open(&args.hardware, 1)?.0 {
        Devices::Cpu(cpu) => end(&cpu, args)?,
        Devices::Gpus(gpus) => end(&gpus[0], args)?,
    };
    let mut out = std::io::stdout();
    if let Some(address) = &args.link_listen {
        let (listener, address) = bind(address, "--link-listen").await?;
        writeln!(out, "Waiting for `tandem doctor --link-to` at {address}")?;
        for _ in 0..ROUNDS {
            end.receive(&listener).await?;
        }
        return Ok(writeln!(out, "All {ROUNDS} transfers arrived intact.")?);
    }
    let address = args.link_to.as_deref().unwrap_or_default();
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push(end.send(address).await.map_err(|error| {
            anyhow!(
                "{error}; run `tandem doctor --link-listen {address}` there, with the same flags"
            )
        })?);
    }
    rounds.sort_by_key(|(_, time)| *time);
    let [fastest, median, slowest] = [0, ROUNDS / 2, ROUNDS - 1]
        .map(|round| end.bytes() as f64 / rounds[round].1.as_secs_f64() / 1e9);
    let bytes = ByteSize(end.bytes() as u64);
    let (transport, time) = rounds[ROUNDS / 2];
    let milliseconds = time.as_secs_f64() * 1e3;
    Ok(writeln!(
        out,
        "{bytes} of KV by {transport}, checksums included: {median:.2} GB/s \
         ({slowest:.2} to {fastest:.2} in {ROUNDS} transfers), {milliseconds:.1} ms each"
    )?)
}
