//! What the driver is asked to do in a step.

use std::time::Duration;

use tandem_checkpoint::{Checkpoint, Overrides, quiet};
use tandem_core::Executor;
use tandem_domain::{BlockId, Blocks, Chunk, DraftTree, GroupId, Sampler, Sampling};
use tandem_domain::{SeqId, TargetWork, TokenId};
use tandem_engine::{Draft, LoadedModels, ModelRunner};
use tandem_kernels::cuda::Cuda;
use tandem_kernels::{Device, DeviceError, Queue};
use tandem_tests::cluster::{self, load_models};
use tandem_tests::process::path;
use tandem_tests::runner;
use tandem_tests::tiny::Tiny;

use crate::machine::{Calls, GPU, Machine, Trace, block_on, break_gpu_here, on, open};

const SAMPLER: Sampler = Sampler { top_logprobs: 2, ..Sampler::GREEDY };
const TOKENS: [TokenId; 400] = [TokenId(7); 400];

fn runner() -> (ModelRunner<Cuda>, Vec<BlockId>) {
    let target = Tiny::default().write();
    let draft = Tiny::default().draft().write();
    let loaded = block_on(load_models(open(0), target.path(), Draft::Model(draft.path())));
    (ModelRunner::new(&loaded, 400, Blocks(32)).unwrap(), (0..32).map(BlockId).collect())
}

fn chunk(start: usize, len: usize, blocks: &[BlockId]) -> Chunk<'_> {
    Chunk::new(SeqId(0), start, &TOKENS[..len], blocks)
}

fn assert_nothing_is_made(calls: &Calls) {
    let makes = |name: &&String| {
        ["Alloc", "Create", "Instantiate", "Load", "Free"].iter().any(|w| name.contains(w))
    };
    assert_eq!(calls.0.iter().map(|call| &call.0).find(makes), None);
}

/// Where in the calls the host first waits for the device.
fn first_wait(calls: &Calls) -> usize {
    calls.0.iter().position(|call| call.0.contains("Synchronize")).unwrap()
}

#[test]
fn short_steps_are_replayed_and_drafting_waits_once() {
    on(
        || Machine::new(GPU),
        || {
            let (mut runner, blocks) = runner();
            let mut trace = Trace::here();
            let mut start = 0;
            trace.calls();
            // Any rows, draws and context: none was seen before.
            for (known, drafted) in [(200, 7), (1, 1), (2, 5), (61, 3), (1, 12)] {
                let chunk = chunk(start, known, &blocks);
                let before = runner.device_time();
                let verify = &runner::propose_chain(&mut runner, chunk, SAMPLER, drafted);
                let calls = trace.calls();
                assert_nothing_is_made(&calls);
                assert_eq!(
                    (calls.count("cuGraphLaunch"), calls.count("cuLaunchKernelEx")),
                    (2 * drafted, 0)
                );
                let last_start =
                    calls.0.iter().rposition(|call| call.0 == "cuGraphLaunch").unwrap();
                assert!(last_start < first_wait(&calls) && calls.count("cuMemcpyDtoHAsync") == 1);

                let work = [TargetWork::new(chunk, verify, Some(SAMPLER))];
                assert_eq!(runner::verify(&mut runner, &work).len(), 1 + drafted);
                let calls = trace.calls();
                assert_nothing_is_made(&calls);
                assert_eq!((calls.count("cuGraphLaunch"), calls.count("cuLaunchKernelEx")), (2, 0));
                assert!(calls.count("cuEventElapsedTime") == 2 && runner.device_time() > before);
                start += known;
            }
            // The device's clock stands still while only the host is busy.
            let before = runner.device_time();
            std::thread::sleep(Duration::from_millis(2));
            assert_eq!(runner.device_time(), before);
        },
    );
}

#[test]
fn a_trimmed_draft_allocates_nothing_in_its_steps_and_a_dropped_one_frees_its_memory() {
    on(
        || Machine::new(GPU),
        || {
            let target = Tiny::default().write();
            let draft = Tiny::default().draft().write();
            let overrides = Overrides { logits: Some(48), ..Overrides::default() };
            let draft =
                block_on(Checkpoint::open_with(path(&draft), &overrides, &quiet())).unwrap();
            let target = block_on(cluster::open(target.path())).unwrap();
            let gpu = open(0);
            let weights = draft.weight_bytes;
            let blocks = &[BlockId(0)];
            let loaded =
                LoadedModels::load(gpu.fork().unwrap(), target, Draft::Model(draft), &quiet())
                    .unwrap();
            let mut runner = ModelRunner::new(&loaded, 8, Blocks(1)).unwrap();
            let mut trace = Trace::here();
            let chunk = chunk(0, 3, blocks);
            drop(loaded);
            for has_draft in [true, false] {
                trace.calls();
                if has_draft {
                    let chain = runner::propose_chain(&mut runner, chunk, SAMPLER, 2);
                    assert!(chain.tokens().iter().all(|token| token.0 < 48));
                }
                runner::verify(
                    &mut runner,
                    &[TargetWork::new(chunk, DraftTree::empty(), Some(SAMPLER))],
                );
                let calls = trace.calls();
                let before = gpu.free_memory().unwrap().unwrap();
                assert_nothing_is_made(&calls);
                assert_eq!(calls.count("cuLaunchKernelEx"), 0);
                runner.drop_proposer().unwrap();
                assert_eq!(gpu.free_memory().unwrap().unwrap() >= before + weights, has_draft);
            }
        },
    );
}

#[test]
fn a_draft_longer_than_the_rings_of_buffers_and_events_is_still_right() {
    on(
        || Machine::new(GPU),
        || {
            let (mut runner, blocks) = runner();
            let sampler =
                Sampler { sampling: Sampling { temperature: 2.0, ..Sampling::GREEDY }, ..SAMPLER };
            let mut draft = |tokens: &[TokenId], propose| {
                let chunk = Chunk { tokens, ..chunk(0, 0, &blocks) };
                let tree = runner::propose_chain(&mut runner, chunk, sampler, propose);
                Vec::from_iter(
                    (0..tree.len()).map(|node| (tree.tokens()[node], tree.probability(node))),
                )
            };
            let at_once = draft(&TOKENS[..1], 64);
            let mut tokens = vec![TOKENS[0]];
            for part in at_once.chunks(8) {
                assert_eq!(draft(&tokens, 8), part);
                tokens.extend(part.iter().map(|(token, _)| token));
            }
        },
    );
}

#[test]
fn a_layer_is_exported_on_another_stream_while_the_next_is_on_the_device() {
    on(
        || Machine::new(GPU),
        || {
            let (mut runner, blocks) = runner();
            let mut trace = Trace::here();
            let kv = runner.pools(GroupId::PRIMARY)[0].store.clone();
            let read = |layer| {
                let mut pages = vec![0; 20 * kv.page_bytes()];
                kv.read(layer, &blocks[..20], &mut pages).map(|()| pages).unwrap()
            };
            trace.calls();
            let mut early = Vec::new();
            let mut launched = Vec::new();
            let work = [TargetWork::new(chunk(0, 320, &blocks), DraftTree::empty(), None)];
            let mut export = |_, layer| {
                launched.push(trace.calls().count("cuLaunchKernelEx"));
                let next = (layer < 2).then(|| read(layer + 1));
                early.push((read(layer), next));
                assert_nothing_is_made(&trace.calls());
            };
            runner::try_verify(&mut runner, &work, &mut export).unwrap();
            // A layer is nine launches. The next one's KV write was queued before each export.
            assert_eq!(launched, [4 + 9, 9, 0]);
            for (layer, (own, next)) in early.into_iter().enumerate() {
                assert!(own == read(layer), "layer {layer} was reported too early");
                assert!(
                    next.is_none_or(|next| next != read(layer + 1)),
                    "the export waited for more"
                );
            }
        },
    );
}

#[test]
fn after_a_fault_nothing_is_reported_read_or_sampled() {
    on(
        || Machine::new(GPU),
        || {
            let (mut runner, blocks) = runner();
            let kv = runner.pools(GroupId::PRIMARY)[0].store.clone();
            break_gpu_here(0);
            for sampler in [Some(SAMPLER), None] {
                let work = [TargetWork::new(chunk(0, 5, &blocks), DraftTree::empty(), sampler)];
                let error = runner::try_verify(&mut runner, &work, &mut |_, _| {
                    panic!("a layer was reported")
                })
                .unwrap_err();
                assert!(
                    matches!(&error, DeviceError::Fault { cause, .. } if cause.contains("ECC")),
                    "{error}"
                );
            }
            let mut page = vec![0; kv.page_bytes()];
            assert!(kv.read(0, &blocks[..1], &mut page).is_err() && runner.check().is_err());
            assert!(kv.write(0, &blocks[..1], &page).is_err());
        },
    );
}
