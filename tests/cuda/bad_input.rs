//! Each reason that a GPU cannot be used gets one line with its remedy, and `auto` explains itself.

use tandem_tests::fixtures::Family;
use tandem_tests::process::{path, refuse, succeed};
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;

use crate::machine::{GPU, Machine};

fn generate(machine: &Machine, model: &TempDir, flags: &[&str]) -> tokio::process::Command {
    let ask =
        ["generate", "Hi", "--model", path(model), "--max-tokens", "2", "--max-step-tokens", "4"];
    machine.tandem(&[&ask, flags].concat())
}

#[tokio::test]
async fn a_named_gpu_that_cannot_work_is_refused_and_auto_takes_the_cpu_and_says_why() {
    let model = Tiny::default().write();
    let gpu = || Machine::new(GPU);
    for (machine, cause, remedy) in [
        (gpu().without("cuda"), "no NVIDIA driver", "install driver 525"),
        (gpu().with("STAND_IN_DRIVER", "11080"), "supports only CUDA 11.8", "install driver 525"),
        (Machine::new(""), "shows no GPU", "CUDA_VISIBLE_DEVICES"),
        (gpu().without("nvrtc"), "NVRTC (libnvrtc.so)", "nvidia-cuda-nvrtc==13"),
        (gpu().with("STAND_IN_NVRTC", "11.8"), "NVRTC 11.8 is too old", "CUDA 13 toolkit"),
        (gpu().with("STAND_IN_DRIVER", "12040"), "too new for a CUDA 12.4", "nvrtc-cu12"),
        (Machine::new("75:2:4096"), "sm_75, 4.0 GiB) is too old", "from Ampere on"),
        (Machine::new("130:2:4096"), "NVRTC 13.0 is too old for cuda:0", "toolkit"),
    ] {
        refuse(generate(&machine, &model, &["--device", "cuda:0"]), cause, remedy).await;
        let (_, err) = succeed(generate(&machine, &model, &[])).await;
        assert!(err.contains("--device auto chose cpu") && err.contains(cause), "{err}");
    }
}

#[tokio::test]
async fn auto_takes_the_usable_gpu_with_the_most_free_memory() {
    let machine = Machine::new("75:2:9000,80:2:2048,86:2:4096");
    let model = Tiny::default().write();
    let (_, err) = succeed(generate(&machine, &model, &[])).await;
    assert!(
        err.contains("chose cuda:2 (Stand-in, sm_86, 4.0 GiB), which has the most free memory"),
        "{err}"
    );
    assert!(err.contains("passes over a GPU: cuda:0"), "{err}");
}

#[tokio::test]
async fn too_little_device_memory() {
    let model = Tiny::default().write();
    for (gpu, flags, cause) in [
        ("90:2:16", &[][..], "cuda:0 ran out of memory"),
        ("90:2:128", &[], "too little memory on cuda:0"),
        (GPU, &["--kv-memory", "3GiB"], "too little memory on cuda:0"),
    ] {
        refuse(generate(&Machine::new(gpu), &model, flags), cause, "lower --kv-memory").await;
    }
}

#[tokio::test]
async fn a_list_of_devices_that_cannot_be_used_together() {
    let machine = Machine::new("90:2:4096,90:2:4096,80:2:4096");
    let model = Tiny::default().write();
    for (devices, cause, remedy) in [
        ("cuda:3", "there is no cuda:3", "cuda:0, cuda:1, cuda:2"),
        ("cuda:0,cpu", "lists auto or cpu beside another", "GPUs only"),
        ("cuda:1,cuda:1", "cuda:1 twice", "once"),
        ("cuda:0,cuda:2", "would give different tokens", "one architecture"),
        ("cuda:0,cuda:1,cuda:2", "3 GPUs where 2 can be used", "--decode"),
    ] {
        let up = ["up", "--model", path(&model), "--grpc", "127.0.0.1:0", "--device", devices];
        refuse(machine.tandem(&up), cause, remedy).await;
    }
}

#[tokio::test]
async fn a_node_whose_kernels_disagree_with_the_reference_does_not_serve() {
    let plain = Tiny::default().write();
    let act_order = Family::in_folder("quantized/gptq-ordered").folder;
    for (model, find, replace, kernel) in [
        (&plain, "-(b[n] * sine[n])", "b[n] * sine[n]", "tandem_rope_store"),
        (&plain, "stored << 16", "stored << 15", "tandem_gather_states"),
        (&act_order, "stride + order[i]]", "stride + i]", "tandem_reorder"),
    ] {
        let broken =
            Machine::new(GPU).with("STAND_IN_FIND", find).with("STAND_IN_REPLACE", replace);
        let up = ["up", "--model", path(model), "--grpc=127.0.0.1:0", "--device=cuda:0"];
        let mut up = broken.tandem(&up);
        up.arg("--max-step-tokens=4").env("TANDEM_LOG", "error");
        refuse(up, kernel, "tandem doctor").await;
    }
}

#[tokio::test]
async fn nccl_that_cannot_work_is_an_error_at_the_start() {
    let model = Tiny::default().write();
    let two = || Machine::new(&[GPU; 2].join(","));
    for (machine, flags, cause, remedy) in [
        (
            two().without("nccl"),
            ["--prefill", "0"],
            "libnccl.so.2 was not found",
            "nvidia-nccl-cu13",
        ),
        (
            two().with("STAND_IN_NCCL", "21805"),
            ["--prefill", "0"],
            "version 21805",
            "2.22 or later",
        ),
        (two(), ["--device", "cuda:0"], "on one device", "more GPUs"),
        (two(), ["--device=cpu", "--prefill=0"], "it needs a GPU", "--device cuda:N"),
    ] {
        let up = [
            "up",
            "--model",
            path(&model),
            "--grpc=127.0.0.1:0",
            "--max-step-tokens=4",
            "--transport=nccl",
        ];
        let mut up = machine.tandem(&[&up[..], &flags].concat());
        up.env("TANDEM_LOG", "error");
        refuse(up, cause, remedy).await;
    }
}
