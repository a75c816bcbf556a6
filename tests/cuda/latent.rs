//! Latent attention on the emulated GPU.

use std::slice::from_ref;

use tandem_checkpoint::Quantize;
use tandem_domain::{Blocks, Digest, Request, TokenId};
use tandem_kernels::cuda::TOLERANCE;
use tandem_kernels::{ARITHMETIC_VERSION, LatentHeads, LatentOps, conformance};
use tandem_kernels::{Device, Dtype, KvDtype, LatentShape};
use tandem_node::{Settings, invariance_check};
use tandem_tests::cluster::quantized;
use tandem_tests::fixtures::Family;
use tandem_tests::widths::{Outcome, load};

use crate::machine::{GPU, Machine, block_on, on, open};

/// If this fails, results on GPUs have changed, unless the emulation has: raise `ARITHMETIC_VERSION` along with
/// the digest.
#[test]
fn the_arithmetic_version_pins_these_bits() {
    on(
        || Machine::new(GPU),
        || {
            let outputs = conformance::latent_outputs(&open(0)).unwrap();
            let digest = Digest::of("golden", outputs.iter().map(|x| x.to_le_bytes()));
            assert_eq!(
                (ARITHMETIC_VERSION, &*digest.to_string()),
                (2, "a2d63bf564143c38568253a9eb398996")
            );
        },
    );
}

#[test]
fn a_latent_that_no_kernel_takes_is_refused_by_name() {
    on(
        || Machine::new(GPU),
        || {
            let usual = LatentHeads::DEEPSEEK_V3;
            for heads in
                [LatentHeads { kv_lora_rank: 513, ..usual }, LatentHeads { rope_dim: 66, ..usual }]
            {
                let message = open(0).latent_plan(1, heads).err().unwrap().to_string();
                assert!(message.contains("kv_lora_rank of up to 512"), "{message}");
                assert!(message.contains(&heads.to_string()), "{message}");
            }
        },
    );
}

#[test]
fn block_fp8_matches_transformers() {
    on(
        || Machine::new(GPU),
        || {
            let family = Family::in_folder("quantized/deepseek_v3-fp8");
            let model = block_on(quantized(family.folder.path(), None));
            let gpu = load(vec![open(0)], &model, None);
            let error =
                family.error(&invariance_check::plain(&gpu, from_ref(&family.request)).unwrap()[0]);
            println!("largest error {error:.4}");
            assert!(error < 2.0 * Family::TOLERANCE, "{error}");
        },
    );
}

#[test]
fn ranks_give_the_bits_of_one_with_a_latent_draft_and_eight_bit_latents() {
    on(
        || Machine::new(&[GPU; 3].join(",")),
        || {
            let folder = Family::read("deepseek_v3-large").folder;
            let [target, draft] = [None, Some(Quantize::Int4)]
                .map(|weights| block_on(quantized(folder.path(), weights)));
            let prompt = (2..21).map(TokenId).collect();
            let request = Request { top_logprobs: 3, ignore_eos: true, ..Request::new(prompt, 4) };
            let outcome = |width| {
                let ranks = (0..width).map(|ordinal| open(ordinal).with_kv_dtype(KvDtype::Int8));
                let loaded = load(ranks.collect(), &target, Some(&draft));
                Outcome::of(&loaded, Settings::untimed(Blocks(6), 16, 2), from_ref(&request))
            };
            assert!(outcome(3) == outcome(1));
        },
    );
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn the_same_request_gives_the_same_tokens() {
    on(
        || Machine::new(GPU),
        || {
            let folder = Family::read("deepseek_v3-large").folder;
            let [target, draft] = [None, Some(Quantize::Int4)]
                .map(|weights| block_on(quantized(folder.path(), weights)));
            assert_eq!(invariance_check::check(&open(0), &target, &draft).unwrap(), 36);
        },
    );
}

#[test]
#[ignore = "slow on the emulated GPU: make test-full"]
fn the_check_of_attention_passes_with_all_of_deepseek_v3s_heads() {
    on(
        || Machine::new("90:132:81920"),
        || {
            let shape = LatentShape { heads: LatentHeads::DEEPSEEK_V3, dtype: Dtype::Bf16 };
            let [_, attention] = conformance::latent_checks(shape, KvDtype::Bf16);
            attention.run(&open(0), TOLERANCE).unwrap();
        },
    );
}
