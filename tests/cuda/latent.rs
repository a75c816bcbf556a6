//! Latent attention on the emulated GPU.

use tandem_domain::Digest;
use tandem_kernels::cuda::TOLERANCE;
use tandem_kernels::{ARITHMETIC_VERSION, LatentHeads, LatentOps, conformance};

use crate::machine::{GPU, Machine, on, open};

/// If this fails, results on GPUs have changed, unless the emulation has: raise `ARITHMETIC_VERSION` along with
/// the digest.
#[test]
fn the_arithmetic_version_pins_these_bits() {
    on(
        || Machine::new(GPU),
        || {
            let outputs = conformance::latent_outputs(&open(0)).unwrap();
            let digest = Digest::of("golden", outputs.iter().map(|x| x.to_le_bytes()));
            assert_eq!((ARITHMETIC_VERSION, &*digest.to_string()), (2, "GOLD"));
        },
    );
}

#[test]
fn tmp_checks() {
    on(
        || Machine::new(GPU),
        || {
            let gpu = open(0);
            for check in [conformance::checks(), conformance::quantized_checks(false)].concat() {
                if check.to_string().starts_with("latent") {
                    let t = std::time::Instant::now();
                    let r = check.run(&gpu, TOLERANCE).map_err(|e| e.to_string());
                    println!("{check} {r:?} {:?}", t.elapsed());
                }
            }
        },
    );
}

#[test]
fn a_latent_that_no_kernel_takes_is_refused_by_name() {
    on(
        || Machine::new(GPU),
        || {
            let usual = LatentHeads::DEEPSEEK_V3;
            for heads in [LatentHeads { kv_lora_rank: 513, ..usual }, LatentHeads { rope_dim: 66, ..usual }] {
                let message = open(0).latent_plan(1, heads).err().unwrap().to_string();
                assert!(message.contains("kv_lora_rank of up to 512"), "{message}");
                assert!(message.contains(&heads.to_string()), "{message}");
            }
        },
    );
}
