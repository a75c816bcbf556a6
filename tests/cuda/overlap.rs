//! Two steps in flight on the emulated GPU, which runs no work before it is waited for.

use fastrand::Rng;
use tandem_checkpoint::quiet;
use tandem_domain::{Blocks, Request, SeqId, TokenId};
use tandem_engine::{Draft, LoadedModels};
use tandem_kernels::Queue;
use tandem_node::invariance_check::{embellish, plain, request};
use tandem_node::{Settings, StepMode};
use tandem_tests::cluster::{self, SETTINGS, load_models};
use tandem_tests::eagle;
use tandem_tests::overlap::{OVERLAPPED, assert_same_answers};
use tandem_tests::tiny::Tiny;

use crate::machine::{GPU, Machine, Trace, block_on, on, open};

const SMALL: Settings = Settings { blocks: Blocks(12), max_step_tokens: 16, ..SETTINGS };

#[test]
fn a_step_is_collected_without_a_wait_for_the_next() {
    on(
        || Machine::new(GPU),
        || {
            let model = Tiny::default().write();
            let loaded = block_on(load_models(open(0), model.path(), Draft::None));
            let mut engine = Settings { poison_kv: false, ..SMALL }.engine(&loaded).unwrap();
            let request = Request { ignore_eos: true, ..Request::new(vec![TokenId(5); 3], 6) };
            engine.generate(SeqId(0), request, None, false);
            let first = engine.schedule().unwrap();
            engine.submit(first, &mut |_| {}).unwrap();
            let mut trace = Trace::here();
            trace.calls();
            for _ in 1..6 {
                let plan = engine.schedule().expect("a GPU overlaps by default");
                engine.submit(plan, &mut |_| {}).unwrap();
                engine.collect(&mut |_| {}).unwrap();
                let calls = trace.calls();
                let names = calls.0.iter().map(|call| call.0.as_str());
                let is_listed = |name: &&str| {
                    ["Launch", "StreamSynchronize", "DtoH"].iter().any(|word| name.contains(word))
                };
                // The next step's layers, and then its sampling.
                assert_eq!(
                    Vec::from_iter(names.filter(is_listed)),
                    ["cuGraphLaunch", "cuGraphLaunch", "cuMemcpyDtoHAsync"]
                );
                // The two pieces of the step that was collected have ended, and no other.
                assert_eq!(calls.count("cuEventElapsedTime"), 2);
            }
        },
    );
}

#[test]
fn overlapped_steps_keep_the_bits_with_a_draft_on_its_own_stream_and_on_two_ranks() {
    on(
        || Machine::new(&[GPU; 2].join(",")),
        || {
            let model = Tiny::default();
            let folders = [model.write(), model.draft().write(), eagle::random(&model, &[0, 1, 2])];
            let [target, small, eagle] =
                folders.each_ref().map(|folder| block_on(cluster::open(folder.path())).unwrap());
            let gpus = [open(0), open(1)];
            let load = |width: usize, draft| {
                let ranks = gpus[..width].iter().map(|gpu| gpu.fork().unwrap()).collect();
                LoadedModels::load_on_ranks(ranks, target.clone(), draft, &quiet()).unwrap()
            };
            let rng = &mut Rng::with_seed(1);
            let mut requests = [2, 15, 20].map(|len| {
                let prompt = (0..len).map(|_| TokenId(rng.u32(2..90))).collect();
                request(rng, prompt, 12)
            });
            embellish(rng, &mut requests[0]);
            requests[1].grammar = Some("start: /[a-p]{9}/".into());
            requests[1].ignore_eos = false;
            let want = plain(&load(1, Draft::None), &requests).unwrap();
            let runs: [(_, _, &[StepMode]); 3] = [
                (1, Draft::Model(small), &OVERLAPPED[1..]),
                (1, Draft::Model(eagle), &OVERLAPPED),
                (2, Draft::Ngram, &OVERLAPPED),
            ];
            for (width, draft, modes) in runs {
                let loaded = load(width, draft);
                let totals = assert_same_answers(&loaded, SMALL, modes, &requests, &want, rng);
                assert!(totals.overlapped_steps > 0);
            }
        },
    );
}
