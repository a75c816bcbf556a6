//! The GPU kit, rehearsed on the emulated GPU.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use serde_json::{Value, json};
use tandem_kernels::cuda::Program;
use tandem_tests::client::HANG;
use tandem_tests::process::{finish, path, refuse, signal, succeed};
use tempfile::TempDir;
use tokio::process::Command;

use crate::machine::{GPU, Machine, libraries};

fn rehearsal_with(emulator: &Path, machine: &Machine, flags: &[&str]) -> Command {
    let mut kit = machine.tandem(&["gpu-kit", "--rehearse", "--python", "no-such-python"]);
    kit.arg("--emulator").arg(emulator).args(flags);
    kit
}

/// `run --rehearse` with no `--out` yet, and with no Python. The kit has the emulator's own GPU, and
/// the variables of `machine` for it.
pub fn rehearsal(machine: &Machine, flags: &[&str]) -> Command {
    rehearsal_with(libraries(), machine, flags)
}

/// What a run of the kit has left.
pub struct Report {
    pub code: Option<i32>,
    pub printed: String,
    pub folder: TempDir,
    summary: Value,
}

fn read_summary(folder: &TempDir) -> Option<Value> {
    Some(serde_json::from_slice(&fs::read(folder.path().join("summary.json")).ok()?).unwrap())
}

impl Report {
    pub async fn of(kit: Command) -> Self {
        Self::added_to(TempDir::new().unwrap(), kit).await
    }

    async fn added_to(folder: TempDir, mut kit: Command) -> Self {
        kit.args(["--out", path(&folder)]);
        let output =
            tokio::time::timeout(15 * HANG, kit.output()).await.expect("it hangs").unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        let summary = read_summary(&folder).unwrap_or_else(|| panic!("{printed}"));
        Self { code: output.status.code(), printed, folder, summary }
    }

    fn stages(&self) -> &[Value] {
        self.summary["stages"].as_array().unwrap()
    }

    /// Each stage's name and status.
    fn statuses(&self) -> Value {
        Value::from_iter(self.stages().iter().map(|stage| json!([stage["name"], stage["status"]])))
    }

    fn checks(&self, stage: &str) -> &[Value] {
        self.stages().iter().find(|own| own["name"] == stage).unwrap()["checks"].as_array().unwrap()
    }

    fn with_status(&self, stage: &str, status: &str) -> Vec<&Value> {
        self.checks(stage).iter().filter(|check| check["status"] == status).collect()
    }

    fn lists(&self, list: &str, words: &[&str]) -> bool {
        let mut lines =
            self.summary[list].as_array().unwrap().iter().map(|line| line.as_str().unwrap());
        lines.any(|line| words.iter().all(|word| line.contains(word)))
    }

    fn assert_is_fit_to_send(&self) {
        let files = Vec::from_iter(
            fs::read_dir(self.folder.path()).unwrap().map(|file| file.unwrap().path()),
        );
        assert!(files.len() <= 8);
        let host = sysinfo::System::host_name().unwrap();
        for file in files {
            let bytes = fs::read(&file).unwrap();
            assert!(bytes.len() <= 16 << 20);
            let Ok(text) = String::from_utf8(bytes) else { continue };
            let mut words = text.split(|c: char| c.is_whitespace() || "\"':=(),".contains(c));
            let is_private = |word: &&str| {
                *word == host || word.starts_with('/') && Path::new(word).iter().count() > 2
            };
            assert_eq!(words.find(is_private), None, "{file:?}");
        }
    }
}

/// A quantized embedding of an odd size loses its last value.
fn with_wrong_kernel(machine: Machine) -> Machine {
    machine
        .with("STAND_IN_FIND", "if (input < inputs)")
        .with("STAND_IN_REPLACE", "if (input + 1 < inputs)")
}

#[tokio::test]
async fn a_wrong_kernel_a_hang_and_a_missing_nccl_are_named_and_cost_no_other_result() {
    let emulator = TempDir::new().unwrap();
    for name in ["cuda", "nvrtc", "cublasLt"] {
        symlink(libraries().join(name), emulator.path().join(name)).unwrap();
    }
    // This also hides a real NCCL.
    fs::create_dir(emulator.path().join("nccl")).unwrap();
    fs::write(emulator.path().join("nccl/libnccl.so.2"), "").unwrap();
    let machine = with_wrong_kernel(Machine::new(GPU)).with("STAND_IN_HANG", "tandem_mma_probe");
    let kit = rehearsal_with(emulator.path(), &machine, &["--time-limit", "tensor-cores=20s"]);
    let report = Report::of(kit).await;
    println!("{}", report.printed);
    assert_eq!(report.code, Some(1));
    let statuses = json!([
        ["kernels", "failed"],
        ["serving", "partial"],
        ["nccl", "partial"],
        ["timings", "partial"],
        ["sanitizer", "skipped"],
        ["tensor-cores", "timed_out"],
    ]);
    assert_eq!(report.statuses(), statuses);
    assert!(
        report.lists("problems", &["kernels: ", "the reference gives", "tandem_embed_quantized_"])
    );
    assert!(report.lists("problems", &["tensor-cores: ", "the rounding of mma", "killed", "20s"]));
    assert!(
        report.lists("could_not_run", &["nccl: ", "libnccl.so.2 was not found", "nvidia-nccl"])
    );
    assert!(report.lists("could_not_run", &["serving: close to transformers", "--python"]));
    assert!(report.lists("could_not_run", &["sanitizer: ncu", "its workload ran"]));
    report.assert_is_fit_to_send();

    // All else is whole.
    let wrong = report.with_status("kernels", "failed");
    let passed = report.with_status("kernels", "passed");
    assert_eq!(wrong.len() + passed.len(), report.checks("kernels").len());
    for check in &wrong {
        let kernels = check["mismatch"]["kernels"].to_string();
        assert!(kernels.contains("tandem_embed_quantized_"), "{check}");
    }
    let [serving, nccl, timings] =
        ["serving", "nccl", "timings"].map(|stage| report.with_status(stage, "passed"));
    assert_eq!([serving.len(), nccl.len(), timings.len()], [2, 1, 23]);
    assert!(serving[0]["message"].as_str().unwrap().starts_with("streamed 3 answers"));
    let figures =
        Vec::from_iter(timings.iter().flat_map(|check| check["figures"].as_array()).flatten());
    for name in [
        "read bandwidth",
        "prefill / cuBLASLt, 48 rows",
        "decoding / bandwidth, int4",
        "int4 / bf16, worst up to 128 rows",
        "int8 KV / bf16, worst up to 128 rows",
        "step, nvfp4, 16 x 1 at 16",
        "step, bf16, int8 KV, 1 x 1 at 320",
        "gated delta rule, 1 x 48 at 64",
    ] {
        let figure = figures.iter().find(|figure| figure["name"] == name).expect(name);
        assert!(figure["value"].as_f64() > Some(0.0), "{figure}");
    }
    for name in
        ["down, int4, 48 rows", "experts' down, bf16, 48 rows", "attention, int8 KV, 4 x 1 at 320"]
    {
        let figure = figures.iter().find(|figure| figure["name"] == name).expect(name);
        let variants = figure["variants"].as_array().expect(name);
        let is_timed = |variant: &Value| variant["microseconds"].as_f64() > Some(0.0);
        assert!(variants.len() > 1 && variants.iter().all(is_timed), "{figure}");
    }
    let profile = report.folder.path().join("profile.json");
    let plan = [
        "plan",
        "--profile",
        profile.to_str().unwrap(),
        "--prefill=0",
        "--decode=1",
        "--requests=5",
    ];
    succeed(machine.tandem(&[&plan[..], &["--prompt-tokens=20", "--output-tokens=5"]].concat()))
        .await;

    // A check has launched each kernel, but for the two that only measure.
    let launched = report
        .checks("kernels")
        .iter()
        .filter(|check| !check["name"].to_string().contains("same request"));
    let launched = launched.flat_map(|check| check["kernels"].as_array()).flatten();
    let launched = BTreeSet::from_iter(launched.map(|kernel| kernel.as_str().unwrap()));
    let mut unchecked = Program::all(90);
    unchecked.retain(|program| !launched.contains(&*program.name));
    assert_eq!(
        Vec::from_iter(unchecked.iter().map(|program| &program.name)),
        ["tandem_read", "tandem_mma_probe"]
    );

    // The first failure repeats by its command, and only with the wrong kernel.
    let [name, repeat] = ["name", "repeat"].map(|field| wrong[0][field].as_str().unwrap());
    let mismatch = &wrong[0]["mismatch"];
    assert!(
        repeat.starts_with("STAND_IN_GPUS=90:2:4096 ./run --rehearse --stage kernels --check ")
    );
    assert!(
        repeat.contains(&format!(" '{name}' "))
            && mismatch["shapes"] == name
            && mismatch["seed"] == 7
    );
    assert!(mismatch["index"].is_u64() && mismatch["got"] != mismatch["want"]);
    let only = ["--stage", "kernels", "--check", name];
    let mut in_its_folder = rehearsal(&machine, &only);
    in_its_folder.args(["--out", path(&report.folder)]);
    let (code, _, err) = finish(in_its_folder).await;
    assert!(code == Some(1) && err.contains("--check would replace all results"), "{err}");
    let repeated = Report::of(rehearsal(&machine, &only)).await;
    assert_eq!(repeated.checks("kernels")[0]["mismatch"], *mismatch);
    assert_eq!(Report::of(rehearsal(&Machine::new(GPU), &only)).await.code, Some(0));
}

#[tokio::test]
async fn a_kernel_that_faults_costs_only_the_checks_that_launch_it() {
    // The reads of the bandwidth's kernel go out of bounds, which ends the process's use of the GPU.
    let faulty = Machine::new(GPU)
        .with("STAND_IN_FIND", "i < count; i += threads")
        .with("STAND_IN_REPLACE", "i <= count; i += threads");
    let report = Report::of(rehearsal(&faulty, &["--stage", "timings"])).await;
    assert!(report.lists("problems", &["timings: read bandwidth", "CUDA_ERROR_ILLEGAL_ADDRESS"]));
    let passed = Vec::from_iter(
        report.with_status("timings", "passed").iter().map(|check| check["name"].clone()),
    );
    assert_eq!(
        passed,
        [
            "a profile for the planner",
            "kernels of one row",
            "routing of a toy model",
            "kernel variants"
        ],
        "{}",
        report.printed
    );
    assert!(report.with_status("timings", "not_run").is_empty());
}

#[tokio::test]
async fn a_check_that_hangs_can_be_repeated_too() {
    let machine = Machine::new(GPU).with("STAND_IN_HANG", "tandem_gather_states");
    let only = ["--stage=kernels", "--check=hidden states of 5 values", "--time-limit=kernels=20s"];
    let report = Report::of(rehearsal(&machine, &only)).await;
    let repeat = report.with_status("kernels", "timed_out")[0]["repeat"].as_str().unwrap();
    assert!(repeat.contains("--check 'hidden states of 5 values'"), "{repeat}");
}

#[tokio::test]
async fn kv_goes_by_nccl_between_two_processes_on_one_gpu_or_two_and_calls_share_a_folder() {
    for (gpus, way, stage, ranks) in
        [(1, "one GPU, over sockets", "partial", "skipped"), (2, "two GPUs", "passed", "passed")]
    {
        let machine = Machine::new(&vec![GPU; gpus].join(","));
        let first = Report::of(rehearsal(&machine, &["--stage", "tensor-cores"])).await;
        let both = Report::added_to(first.folder, rehearsal(&machine, &["--stage", "nccl"])).await;
        assert_eq!(
            both.statuses(),
            json!([["nccl", stage], ["tensor-cores", "passed"]]),
            "{}",
            both.printed
        );
        let checks = both.checks("nccl");
        assert_eq!(checks[0]["figures"][0]["name"], format!("handoff, nccl, {way}"));
        assert_eq!((both.code, &checks[2]["message"]), (Some(0), &json!("it chose tcp")));
        assert_eq!(
            [&checks[3]["name"], &checks[3]["status"]],
            ["tensor parallelism over NCCL", ranks]
        );
        let log = fs::read_to_string(both.folder.path().join("log.txt")).unwrap();
        assert!(log.contains("== tensor-cores") && log.contains("== nccl"));
    }
}

#[tokio::test]
async fn without_the_emulator_it_rehearses_on_the_cpu_whatever_the_users_settings() {
    let machine =
        Machine::new(GPU).with("TANDEM_API_KEY", "sesame").with("TANDEM_DRAFT_TIME_SHARE", "0");
    let kit = rehearsal_with(
        "no-such-folder".as_ref(),
        &machine,
        &["--stage", "serving,nccl,tensor-cores"],
    );
    let report = Report::of(kit).await;
    assert_eq!(
        (report.code, &report.summary["rehearsal"]),
        (Some(0), &json!("cpu")),
        "{}",
        report.printed
    );
    assert_eq!(
        report.statuses(),
        json!([["serving", "partial"], ["nccl", "partial"], ["tensor-cores", "skipped"]])
    );
    assert!(report.printed.contains("Could not run nccl: a handoff over NCCL: it needs a GPU"));
}

#[tokio::test]
async fn nvidias_tools_get_their_workloads_and_their_findings_reach_the_report() {
    let tools = TempDir::new().unwrap();
    let race =
        "Race reported between Write access at tandem_norm\\n========= RACECHECK SUMMARY: 1 hazard";
    let sanitizer = format!(
        "[ $2 = memcheck ] && echo '========= ERROR SUMMARY: 0 errors' || printf '========= {race}'"
    );
    for (name, script) in [("compute-sanitizer", &*sanitizer), ("ncu", "echo Duration of \"$@\"")] {
        fs::write(tools.path().join("script"), format!("#!/bin/sh\n{script}\n")).unwrap();
        // Another process writes the program, so that no child of this one has it open when it runs.
        let mut install = Command::new("install");
        install.args(["script", name]).current_dir(tools.path());
        succeed(install).await;
    }
    let search_path = format!("{}:{}", path(&tools), std::env::var("PATH").unwrap());
    let machine = Machine::new("90:2:81920").with("PATH", search_path);
    // A rehearsal's timings take the place of real ones, which the emulator is too slow for.
    let timed = rehearsal(&machine, &["--stage", "timings", "--check", "kernels of one row"]);
    let Report { folder, mut summary, .. } = Report::of(timed).await;
    summary["rehearsal"] = Value::Null;
    fs::write(folder.path().join("summary.json"), summary.to_string()).unwrap();

    let report =
        Report::added_to(folder, machine.tandem(&["gpu-kit", "--stage", "sanitizer"])).await;
    assert_eq!((report.code, report.with_status("sanitizer", "passed").len()), (Some(1), 2));
    assert!(
        report.lists("problems", &["racecheck", "1 hazard", "tandem_norm"]),
        "{}",
        report.printed
    );
    let profiled = fs::read_to_string(report.folder.path().join("ncu.txt")).unwrap();
    assert_eq!(profiled.matches("--clock-control none --kernel-name regex:^(tandem_").count(), 3);
    report.assert_is_fit_to_send();
}

async fn until(is_so: impl Fn() -> bool) {
    let wait = async {
        while !is_so() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(5 * HANG, wait).await.unwrap();
}

#[tokio::test]
async fn a_kit_that_is_killed_leaves_its_results_and_no_process() {
    let machine = Machine::new(GPU).with("STAND_IN_HANG", "tandem_sample");
    let [out, temporary] = [0, 1].map(|_| TempDir::new().unwrap());
    let mut kit = rehearsal(&machine, &["--stage", "serving,nccl", "--out", path(&out)]);
    let kit = kit.env("TMPDIR", temporary.path()).stdout(Stdio::null()).spawn().unwrap();
    // The worker and its `tandem up` have the temporary folder among their arguments.
    let processes = || {
        let lines = fs::read_dir("/proc")
            .unwrap()
            .flat_map(|entry| fs::read(entry?.path().join("cmdline")));
        lines.filter(|line| String::from_utf8_lossy(line).contains(path(&temporary))).count()
    };
    until(|| processes() >= 2).await;
    until(|| read_summary(&out).unwrap()["stages"][0]["checks"][0]["status"] == "running").await;
    let log = || fs::read_to_string(out.path().join("log.txt")).unwrap_or_default();
    until(|| log().contains("== serving: router")).await;
    signal(&kit, "KILL").await;
    until(|| processes() == 0).await;
    assert_eq!(read_summary(&out).unwrap()["stages"][1]["status"], "not_run");
}

#[tokio::test]
async fn a_machine_that_cannot_run_it_gets_one_line_with_the_remedy() {
    let out = TempDir::new().unwrap();
    let gpu = || Machine::new("90:2:81920");
    let kit = |machine: &Machine, out: &str| machine.tandem(&["gpu-kit", "--out", out]);
    for (machine, cause, remedy) in [
        (gpu().without("cuda"), "no NVIDIA driver", "install driver 525"),
        (gpu().with("STAND_IN_DRIVER", "11080"), "supports only CUDA 11.8", "install driver 525"),
        (gpu().without("nvrtc"), "NVRTC (libnvrtc.so)", "nvidia-cuda-nvrtc==13"),
        (
            Machine::new("90:2:2048"),
            "has 2.0 GiB of memory free, and the kit needs 5.0",
            "nvidia-smi",
        ),
    ] {
        refuse(kit(&machine, path(&out)), cause, remedy).await;
    }
    assert_eq!(fs::read_dir(out.path()).unwrap().count(), 0);
    refuse(kit(&gpu(), "/proc/report"), "cannot make /proc/report", "--out another path").await;
    refuse(kit(&gpu(), "/proc"), "cannot write /proc/summary.json", "--out another path").await;

    // No file of the user's is replaced, and no real report by that of a rehearsal.
    let log = out.path().join("log.txt");
    fs::write(&log, "mine").unwrap();
    refuse(kit(&gpu(), path(&out)), "has a log.txt", "an empty folder").await;
    assert_eq!(fs::read_to_string(log).unwrap(), "mine");
    fs::write(out.path().join("summary.json"), r#"{"format": "tandem-gpu-kit", "version": 2}"#)
        .unwrap();
    refuse(kit(&gpu(), path(&out)), "newer than this release", "an empty folder").await;
    let machine = gpu();
    let real = Report::of(machine.tandem(&["gpu-kit", "--stage", "tensor-cores"])).await;
    assert_eq!((real.code, &real.summary["rehearsal"]), (Some(0), &Value::Null));
    let again = rehearsal(&machine, &["--out", path(&real.folder)]);
    refuse(again, "the report of another device", "an empty folder").await;
}

#[tokio::test]
async fn it_finds_nvrtc_and_nccl_in_the_wheels_of_its_python() {
    let site = TempDir::new().unwrap();
    for (wheel, library) in [("cu13", "nvrtc"), ("nccl", "nccl")] {
        let folder = site.path().join("nvidia").join(wheel);
        fs::create_dir_all(&folder).unwrap();
        symlink(libraries().join(library), folder.join("lib")).unwrap();
    }
    let machine =
        Machine::new("90:2:81920").with("STAND_IN_NVRTC", "12.9").with("STAND_IN_NCCL", "29901");
    let machine =
        machine.with("LD_LIBRARY_PATH", libraries().join("cuda")).with("PYTHONPATH", site.path());
    let report = Report::of(machine.tandem(&["gpu-kit", "--stage", "tensor-cores"])).await;
    let facts = &report.summary["machine"];
    assert_eq!(
        (report.code, [&facts["NVRTC"], &facts["NCCL"]]),
        (Some(0), [&json!("12.9"), &json!("2.99.1")])
    );
}
