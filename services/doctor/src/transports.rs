//! Runs the transports' conformance suite on whatever this machine has.

use std::sync::Arc;

use tandem_domain::Blocks;
use tandem_kernels::cuda::{Cuda, DmaBuf};
use tandem_kernels::{Device, Heads, KvShape, KvStore, Ops};
use tandem_launch::devices;
use tandem_transfer::conformance::{Failure, Suite};
use tandem_transfer::{Choice, TransferError, Transport, Transports, nccl_version};

use crate::Doctor;
use crate::machine::dotted;
use crate::section::Section;

/// Returns the number of problems.
pub fn check(args: &Doctor, gpus: &[Cuda]) -> anyhow::Result<usize> {
    let mut section = Section::start("Moving KV", "");
    if gpus.len() > 1 {
        for to in gpus.iter() {
            let label = format!("copies to {}", to.gpu().name());
            match gpus.iter().try_for_each(|from| to.link(from)) {
                Ok(()) => {
                    section.line(&label, "ok: a test copy from each other GPU arrived intact")
                }
                Err(error) => section.problem(&label, error),
            }
        }
    }
    for gpu in gpus {
        check_dma_buf(&mut section, gpu);
    }
    match gpus {
        [] => run(
            &mut section,
            args,
            [&devices::cpu(&args.hardware)?; 2],
            &[Choice::Tcp, Choice::Rdma],
        ),
        [only] => {
            run(&mut section, args, [only; 2], &[Choice::Tcp, Choice::Rdma]);
            section
                .line("nccl", "not tried: it needs two GPUs, or two processes as in the GPU kit");
        }
        [from, to, ..] => {
            run(&mut section, args, [from, to], &[Choice::Tcp, Choice::Rdma, Choice::Nccl])
        }
    }
    Ok(section.finish()?)
}

/// It needs no card. RDMA has other ways, so a GPU without it has no problem.
fn check_dma_buf(section: &mut Section, gpu: &Cuda) {
    const LABEL: &str = "DMA-BUF, for GPUDirect RDMA";
    // Some MiB, which end within a host page.
    let heads = Heads { query: 1, kv: 1, dim: 16 };
    match gpu
        .kv(KvShape { layers: 1, heads, blocks: Blocks(4097) })
        .map(|pool| DmaBuf::export(&pool))
    {
        Ok(Ok(_)) => section.line(LABEL, format!("ok: {} exports a KV pool", gpu.gpu().name())),
        Ok(Err(why)) => section.line(LABEL, why),
        Err(error) => section.problem(LABEL, error),
    }
}

fn run<B: Ops>(section: &mut Section, args: &Doctor, ends: [&B; 2], choices: &[Choice]) {
    let [from, to] = ends.map(|end| |shape| Ok(Arc::new(end.kv(shape)?) as Arc<dyn KvStore>));
    for (choice, transport) in
        choices.iter().filter_map(|choice| Some((*choice, choice.required()?)))
    {
        let transports = &Transports { choice, ..(&args.transport).into() };
        let suite = Suite { transports, pools: [&[&from], &[&to]], transport };
        let label = transport.to_string();
        let is_named = args.transport.transport == choice;
        let release = nccl_version().ok().filter(|_| transport == Transport::Nccl);
        let release = release.map(|n| format!(", with NCCL {}", dotted(n as usize)));
        let checked = async {
            suite.check().await?;
            suite.cards().await
        };
        match tokio::runtime::Handle::current().block_on(checked) {
            Ok(cards) => {
                let with = cards.map(|cards| format!(", on {cards}")).or(release);
                section.line(
                    &label,
                    format!("ok: passes the conformance suite{}", with.unwrap_or_default()),
                );
            }
            Err(Failure::Unavailable(why @ (TransferError::Rdma(_) | TransferError::Nccl(_))))
                if !is_named =>
            {
                section.line(&label, format!("not tried: {why}"));
            }
            Err(failure) => section.problem(&label, failure),
        }
    }
}
