//! The kernels' sources on the emulated GPU.

use candle_core::DType;
use tandem_checkpoint::Quantize;
use tandem_checkpoint::tiny::TinyMixer;
use tandem_domain::{Digest, Request, Sampling, TokenId};
use tandem_engine::Draft;
use tandem_kernels::cuda::TOLERANCE;
use tandem_kernels::{ARITHMETIC_VERSION, Device, KvDtype, conformance};
use tandem_node::invariance_check;
use tandem_tests::fixtures::{FAMILIES, Family, PUBLISHED, path};
use tandem_tests::tiny::Tiny;
use tandem_tests::{block_draft, cluster, eagle, mtp};

use crate::machine::{GPU, Machine, block_on, on, open};

#[test]
fn the_kernels_pass_the_conformance_suite() {
    on(|| Machine::new("86:3:4096"), || conformance::check(&open(0), TOLERANCE).unwrap());
}

#[test]
fn so_do_those_for_quantized_weights_and_kv() {
    on(|| Machine::new("86:3:4096"), || conformance::check_quantized(&open(0), TOLERANCE).unwrap());
}

/// If this fails, results on GPUs have changed, unless the emulation has: raise
/// `ARITHMETIC_VERSION` along with the digest.
#[test]
fn the_arithmetic_version_pins_these_bits() {
    on(
        || Machine::new(GPU),
        || {
            let digests = [
                conformance::outputs,
                conformance::quantized_outputs,
                conformance::expert_outputs,
                conformance::five_bit_outputs,
                conformance::logprobs_outputs,
                conformance::recurrent_outputs,
            ]
            .map(|outputs| outputs(&open(0)).unwrap())
            .map(|outputs| {
                Digest::of("golden", outputs.iter().map(|x| x.to_le_bytes())).to_string()
            });
            assert_eq!(
                (ARITHMETIC_VERSION, &*digests.join(" ")),
                (
                    2,
                    "a6807b49b593d92b01c26e4f2b1cdbb9 16aea403d6f26f796e848e6cd1ddd00a \
                     d3b57225b585f1fb77ff9956d2d96444 0a486b727d9a5e5c72dbbd43669be83f \
                     0349cb84f7599be21e6eb620427a95c1 7f5ce14189fbab226216092bd930ed55"
                )
            );
        },
    );
}

fn keeps_the_promise(model: Tiny) {
    keeps_it_in(model, None, KvDtype::Bf16);
}

fn keeps_it_in(model: Tiny, weights: Option<Quantize>, kv: KvDtype) {
    assert_eq!(answers_with_the_same_bits(model, weights, kv), 36);
}

fn answers_with_the_same_bits(model: Tiny, weights: Option<Quantize>, kv: KvDtype) -> usize {
    let folders = [model.write(), model.draft().write()];
    let [target, draft] =
        folders.each_ref().map(|f| block_on(cluster::quantized(f.path(), weights)));
    invariance_check::check(&open(0).with_kv_dtype(kv), &target, &draft).unwrap()
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn quantized_weights_and_kv_keep_the_promise() {
    on(
        || Machine::new(GPU),
        || keeps_it_in(Tiny { layers: 2, ..Tiny::default() }, Some(Quantize::Int4), KvDtype::Int8),
    );
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn experts_and_freed_windows_keep_the_promise() {
    let model =
        Tiny { intermediate_size: 40, experts: Some(6), window: Some(27), ..Tiny::default() };
    on(|| Machine::new(GPU), || keeps_the_promise(model));
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn a_hybrid_keeps_the_promise() {
    let model = Tiny { mixer: TinyMixer::Hybrid, ..Tiny::default() };
    on(
        || Machine::new(GPU),
        || assert!(answers_with_the_same_bits(model, None, KvDtype::Bf16) >= 36),
    );
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn every_published_format_matches_transformers() {
    on(
        || Machine::new(GPU),
        || {
            let folders = PUBLISHED.map(|name| Family::in_folder(&format!("quantized/{name}")));
            let folders =
                folders.into_iter().map(|family| (family.folder.path().to_owned(), family));
            let files = ["types", "qwen35"].map(|name| {
                let expected = Family::expecting(&format!("gguf/{name}.safetensors"));
                (path(&format!("gguf/{name}.gguf")), expected)
            });
            for (model, family) in folders.chain(files) {
                let gpu = block_on(cluster::load_models(open(0), &model, Draft::None));
                let error = family.error(
                    &invariance_check::plain(&gpu, std::slice::from_ref(&family.request)).unwrap()
                        [0],
                );
                println!("largest error {error:.4}");
                assert!(error < 2.0 * Family::TOLERANCE, "{model:?}: {error}");
            }
        },
    );
}

#[test]
fn the_same_request_gives_the_same_tokens() {
    on(|| Machine::new(GPU), || keeps_the_promise(Tiny::default()));
}

#[test]
fn so_it_does_in_half_precision_with_odd_sizes_and_every_switch_on_a_larger_gpu() {
    let model = Tiny {
        hidden_size: 37,
        intermediate_size: 65,
        heads: 3,
        kv_heads: 1,
        head_dim: 10,
        dtype: DType::F16,
        window: Some(27),
        ..Tiny::default()
    };
    on(|| Machine::new("120:6:4096"), || keeps_the_promise(model));
}

/// The promise compares a GPU with itself. This ties it to the CPU, through a whole model whose
/// output layer has another precision than the rest.
#[test]
fn log_probabilities_agree_with_the_cpus() {
    on(
        || Machine::new(GPU),
        || {
            let model = Tiny::default();
            let rng = &mut fastrand::Rng::with_seed(1);
            let folder = model.write();
            let mut tensors = model.tensors();
            let output = tensors.get_mut("lm_head.weight").unwrap();
            *output = output.to_dtype(DType::F32).unwrap();
            let file = folder.path().join("model.safetensors");
            candle_core::safetensors::save(&tensors.into_iter().collect(), file).unwrap();

            let requests = [1, 17, 130, 300].map(|len| {
                let prompt = (0..len).map(|_| TokenId(rng.u32(2..100))).collect();
                let request = invariance_check::request(rng, prompt, 1);
                Request { sampling: Sampling::GREEDY, top_logprobs: 20, ..request }
            });
            let gpu = block_on(cluster::load_models(open(0), folder.path(), Draft::None));
            let cpu = block_on(cluster::load_models(cluster::cpu(), folder.path(), Draft::None));
            assert_ne!(gpu.target.revision, cpu.target.revision);
            let got = invariance_check::plain(&gpu, &requests).unwrap();
            for (got, want) in got.iter().zip(invariance_check::plain(&cpu, &requests).unwrap()) {
                // Near ties may change places, so the ten likeliest are looked for among twenty.
                for (token, bits) in &want[1..=10] {
                    let found = got.iter().find(|other| other.0 == *token).unwrap().1;
                    let [found, want] = [found, *bits].map(f32::from_bits);
                    assert!((found - want).abs() < 0.05, "token {token}: {found}, not {want}");
                }
            }
        },
    );
}

#[test]
fn eagle_drafts_match_the_speculators_package() {
    on(
        || Machine::new(GPU),
        || {
            for name in eagle::DRAFTS {
                let target = eagle::target();
                let draft = path(&format!("eagle/{name}"));
                let gpu =
                    block_on(cluster::load_models(open(0), target.path(), Draft::Model(&draft)));
                let errors = eagle::errors(&gpu, &draft.join("expected.safetensors"));
                println!("{name}: largest error at each step {errors:.4?}");
                assert!(errors.iter().all(|e| *e < 2.0 * eagle::TOLERANCE), "{name}: {errors:?}");
            }
        },
    );
}

#[test]
fn mtp_layers_match_the_reference() {
    on(
        || Machine::new(GPU),
        || {
            for name in mtp::FIXTURES {
                let errors = block_on(mtp::errors(open(0), name));
                println!("{name}: largest error at each step {errors:.4?}");
                assert!(errors.iter().all(|e| *e < 2.0 * eagle::TOLERANCE), "{name}: {errors:?}");
            }
        },
    );
}

#[test]
fn block_drafts_match_the_speculators_package() {
    on(
        || Machine::new(GPU),
        || {
            for name in block_draft::DRAFTS {
                let target = eagle::target();
                let draft = path(&format!("block/{name}"));
                let gpu =
                    block_on(cluster::load_models(open(0), target.path(), Draft::Model(&draft)));
                let errors = block_draft::errors(&gpu, &draft.join("expected.safetensors"));
                println!("{name}: largest errors of logits and of confidence {errors:.4?}");
                assert!(errors.iter().all(|e| *e < 2.0 * eagle::TOLERANCE), "{name}: {errors:?}");
            }
        },
    );
}

#[test]
fn every_family_matches_transformers() {
    on(
        || Machine::new(GPU),
        || {
            for name in FAMILIES {
                let family = Family::read(name);
                let gpu =
                    block_on(cluster::load_models(open(0), family.folder.path(), Draft::None));
                let error = family.error(
                    &invariance_check::plain(&gpu, std::slice::from_ref(&family.request)).unwrap()
                        [0],
                );
                println!("{name}: largest error {error:.4}");
                // A GPU also rounds queries and attention's weights.
                assert!(error < 2.0 * Family::TOLERANCE, "{name}: {error}");
            }
        },
    );
}
