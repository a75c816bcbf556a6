//! `tandem doctor`.

use std::process::Stdio;

use tandem_kernels::cuda::Driver;
use tandem_tests::process::{command, finish};
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::machine::{GPU, Machine};

/// The emulation is slow, and the command promises five minutes on real devices.
pub async fn doctor(mut command: tokio::process::Command) -> (Option<i32>, String) {
    let ends = tokio::time::timeout(5 * tandem_tests::client::HANG, command.output());
    let output = ends.await.expect("it hangs").unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
async fn it_checks_and_times_the_cpu_and_a_gpu() {
    let machine = Machine::new("80:1:4096");
    let (code, report) = doctor(machine.tandem(&["doctor", "--quick"])).await;
    println!("{report}");
    assert_eq!(code, Some(0));
    for (words, count) in [
        ("for CUDA 13.0", 1),
        ("NVRTC", 1),
        ("ok: the reference's bits", 1),
        ("ok: within tolerance in", 3),
        ("ok: the fastest with the plain kernel's bits", 1),
        ("ok: 36 answers", 2),
        ("shapes of a toy model", 1),
        ("step, bf16, 16 x 1 at 16", 2),
        ("step, bf16, int8 KV, 1 x 1 at 320", 2),
        ("attention, int8 KV", 6),
        ("read bandwidth", 2),
        ("% of cuBLASLt", 4),
        ("prefill / cuBLASLt", 1),
        ("decoding / bandwidth", 2),
        ("8 rows / 1 row", 2),
        ("int8 KV / bf16, worst up to 128 rows", 2),
        // Nine GEMMs, six steps of attention and four grouped GEMMs.
        ("each variant, in us", 19),
        ("sampling, greedy", 2),
        ("experts' gate and up, bf16, 48 rows", 2),
        ("routing, 1 row", 2),
        ("heads of a toy hybrid", 1),
        ("gated delta rule, 1 x 48 at 64", 2),
        ("passes the conformance suite", 1),
        ("All checks passed", 1),
        // A toy's figures are not held to the targets, and a report names no folder.
        ("target", 0),
        (" /tmp", 0),
    ] {
        assert_eq!(report.matches(words).count(), count, "{words}");
    }
}

#[tokio::test]
async fn it_fails_and_says_why_if_a_gpu_cannot_be_used() {
    for (machine, causes) in [
        (Machine::new(GPU).without("nvrtc"), &["FAILED: NVRTC (libnvrtc.so)"][..]),
        (Machine::new(GPU).without("cuda"), &["FAILED: no NVIDIA driver"]),
        (Machine::new("75:2:4096"), &["is too old", "FAILED: there is no cuda:1"]),
    ] {
        let doctor = machine.tandem(&["doctor", "--quick", "--device", "cuda:0,cuda:1"]);
        let (code, out, err) = finish(doctor).await;
        assert!(causes.iter().all(|cause| out.contains(cause)), "{out}{err}");
        assert!(code == Some(1) && !out.contains("bandwidth"), "{out}{err}");
    }
}

#[tokio::test]
async fn it_goes_on_after_a_wrong_kernel_and_a_bad_link() {
    let two = Machine::new(&[GPU; 2].join(",")).with("STAND_IN_BAD_PEERS", "1");
    let broken = two.with("STAND_IN_FIND", "word / 4 % 8").with("STAND_IN_REPLACE", "0");
    let (code, report) =
        doctor(broken.tandem(&["doctor", "--quick", "--device", "cuda:0,cuda:1"])).await;
    assert_eq!(code, Some(1));
    for words in [
        "FAILED: embedding of GEMMs of 1 rows",
        "(from tandem_embed)",
        "cuda:0  same request, same tokens",
        "cuda:1  sampling, greedy",
        "from cuda:0 to cuda:1 arrived damaged",
        "suite, with NCCL 2.27.3",
    ] {
        assert!(report.contains(words), "{words}: {report}");
    }
}

#[tokio::test]
async fn it_names_a_variant_that_faults() {
    let machine = Machine::new(GPU).with("STAND_IN_FAULT", "tandem_attention_wgmma_64_int8");
    let mut doctor = machine.tandem(&["doctor", "--quick", "--device", "cuda:0"]);
    let mut doctor = doctor.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(doctor.stdout.take().unwrap()).lines();
    let named = async {
        while !lines
            .next_line()
            .await
            .unwrap()
            .unwrap()
            .contains("FAILED: the variant wgmma of attention")
        {}
    };
    tokio::time::timeout(5 * tandem_tests::client::HANG, named).await.unwrap();
}

#[tokio::test]
async fn what_it_has_found_is_printed_before_a_hang() {
    let machine = Machine::new(GPU).with("STAND_IN_HANG", "tandem_gather_states");
    let wrong = machine.with("STAND_IN_FIND", "word / 4 % 8").with("STAND_IN_REPLACE", "0");
    let mut doctor = wrong.tandem(&["doctor", "--quick", "--device", "cuda:0"]);
    let mut doctor = doctor.stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(doctor.stdout.take().unwrap()).lines();
    let failure = async { while !lines.next_line().await.unwrap().unwrap().contains("FAILED") {} };
    tokio::time::timeout(5 * tandem_tests::client::HANG, failure).await.unwrap();
}

#[tokio::test]
async fn real_gpus_pass_it() {
    let Ok(driver) = Driver::start() else {
        // Straight to the terminal, past the harness, which hides what a passing test prints.
        let note = b"SKIPPED doctor::real_gpus_pass_it: this machine has no NVIDIA GPU\n";
        return std::io::Write::write_all(&mut std::io::stderr(), note).unwrap();
    };
    let gpus = Vec::from_iter(driver.gpus.iter().map(|gpu| gpu.name())).join(",");
    let mut real = command(env!("CARGO_BIN_EXE_tandem"), &["doctor", "--device", &gpus]);
    if std::env::var_os("CUDA_HOME").is_none() && driver.version.0 >= 13 {
        real.env("CUDA_HOME", crate::machine::toolkit());
    }
    let (code, report) = doctor(real).await;
    println!("{report}");
    assert_eq!(code, Some(0));
}
