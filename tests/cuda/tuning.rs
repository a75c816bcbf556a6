//! Kernel variants are checked and timed at a node's start, in a process of their own.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use tandem_tests::client::{Client, bits, random_ids, sampled};
use tandem_tests::process::{Server, path};
use tandem_tests::tiny::Tiny;
use tempfile::{NamedTempFile, TempDir};

use crate::machine::{GPU, Machine};

type Kernels = BTreeSet<String>;

/// What a node did between its start and its second answer.
struct Served {
    answers: Vec<Vec<(u32, u32)>>,
    warnings: String,
    /// The kernels that the node's own process launched.
    own: Kernels,
    /// Those that its tuning processes launched.
    tuned: Kernels,
    tuning_processes: usize,
}

async fn serve(machine: &Machine, model: &TempDir, variables: &[(&str, &str)]) -> Served {
    let [log, launches] = [(); 2].map(|()| NamedTempFile::new().unwrap());
    let flags = ["--grpc=127.0.0.1:0", "--prefill=0", "--draft=none", "--max-step-tokens=24"];
    let mut up = machine.tandem(&[&["up", "--model", path(model)][..], &flags].concat());
    up.envs(variables.iter().copied()).env("STAND_IN_LAUNCHES", launches.path());
    up.env("TANDEM_LOG", "warn").stderr(log.reopen().unwrap());
    let server = Server::start(up).await;
    let requests = [3, 40].map(|len| sampled(random_ids(len, 1), 4, 1));
    let responses = Client::connect(&server.address).await.generate_all(&requests).await;

    let node = server.child.id().unwrap().to_string();
    let launches = fs::read_to_string(launches.path()).unwrap();
    let launches = launches.lines().filter_map(|line| line.split_once(' '));
    let (own, tuned): (Vec<_>, Vec<_>) = launches.partition(|(process, _)| *process == node);
    let kernels = |launches: &[(&str, &str)]| launches.iter().map(|own| own.1.into()).collect();
    Served {
        answers: responses.iter().map(|response| bits(&response.tokens)).collect(),
        warnings: fs::read_to_string(log.path()).unwrap(),
        own: kernels(&own),
        tuned: kernels(&tuned),
        tuning_processes: BTreeSet::from_iter(tuned.iter().map(|launch| launch.0)).len(),
    }
}

fn small(experts: Option<usize>) -> TempDir {
    Tiny { layers: 1, intermediate_size: 40, experts, ..Tiny::default() }.write()
}

fn with(kernels: &Kernels, word: &str) -> Vec<String> {
    kernels.iter().filter(|kernel| kernel.contains(word)).cloned().collect()
}

fn results_file(machine: &Machine) -> PathBuf {
    let files = fs::read_dir(machine.folder.path().join("tandem/kernels/tuning")).unwrap();
    let mut files = Vec::from_iter(files.map(|file| file.unwrap().path()));
    files.retain(|file| file.extension().is_none());
    assert_eq!(files.len(), 1, "{files:?}");
    files.remove(0)
}

#[tokio::test]
async fn variants_that_round_otherwise_fault_crash_or_hang_are_named_and_change_no_token() {
    let model = small(Some(4));
    // If no other process can open the GPU, no variant runs anywhere.
    let machine = Machine::new(GPU);
    let plain = serve(&machine, &model, &[("STAND_IN_EXCLUSIVE", "1")]).await;
    let said = &plain.warnings;
    assert!(said.contains("serves with the plain kernels") && said.contains("be opened"), "{said}");
    assert!(plain.tuned.is_empty() && with(&plain.own, "wgmma").is_empty(), "{:?}", plain.own);
    let mut gemms = with(&plain.own, "tandem_gemm_");
    gemms.retain(|kernel| kernel.ends_with("_bf16"));
    assert_eq!(gemms.len(), 2, "one dense and one grouped: {gemms:?}");

    // That was not cached. By the GPU's clock, each kernel with wgmma now beats each without.
    let healthy = serve(&machine, &model, &[("STAND_IN_FASTEST", "wgmma")]).await;
    assert!(
        healthy.answers == plain.answers && healthy.warnings.is_empty(),
        "{}",
        healthy.warnings
    );
    assert_eq!(with(&healthy.own, "attention_wgmma").len(), 1);
    let variants = &healthy.tuned - &plain.own;
    let [gemms, grouped, attention] =
        ["gemm_wgmma", "gemm_grouped", "attention_wgmma"].map(|word| with(&variants, word));
    assert!(gemms.iter().any(|gemm| healthy.own.contains(gemm)), "{:?}", healthy.own);

    // Each of the four would be the fastest.
    let broken = [&gemms[0], &gemms[1], &grouped[0], &attention[0]];
    let fastest = broken.map(String::as_str).join(",");
    let faults = [
        ("STAND_IN_MISROUND", &**broken[0]),
        ("STAND_IN_HANG", broken[1]),
        ("STAND_IN_CRASH", broken[2]),
        ("STAND_IN_FAULT", broken[3]),
        ("STAND_IN_FASTEST", &fastest),
    ];
    let machine = Machine::new(GPU);
    let causes = [
        ["of the GEMM in bf16 is rejected", "its bits differ from the plain kernel's"],
        ["of the GEMM in bf16 is rejected", "it hung"],
        ["of the grouped GEMM is rejected", "SIGABRT"],
        ["the variant wgmma of attention is rejected", "CUDA_ERROR_ILLEGAL_ADDRESS"],
    ];
    // The one that hangs is tried twice. The second start finds the rejections in the cache.
    for tuning_processes in [6, 0] {
        let served = serve(&machine, &model, &faults).await;
        let said = &served.warnings;
        assert!(served.answers == plain.answers);
        assert_eq!(
            (served.tuning_processes, said.lines().count()),
            (tuning_processes, 4),
            "{said}"
        );
        for words in causes {
            assert!(said.lines().any(|line| words.iter().all(|w| line.contains(w))), "{said}");
        }
        assert!(broken.iter().all(|kernel| !served.own.contains(*kernel)), "{:?}", served.own);
    }
}

#[tokio::test]
async fn the_fastest_by_the_gpus_clock_serves_and_is_timed_once_for_nodes_that_start_together() {
    let model = small(None);
    let machine = Machine::new("80:2:4096");
    let first = serve(&machine, &model, &[]).await;
    // No rule of thumb would choose the variant with the largest blocks that was timed.
    let block_rows = |kernel: &String| {
        let after = kernel.split_once('x').unwrap().1;
        after.split('_').next().unwrap().parse::<usize>().unwrap()
    };
    let fastest = with(&first.tuned, "tandem_gemm_").into_iter().max_by_key(block_rows).unwrap();
    let clock = [("STAND_IN_FASTEST", &*fastest)];

    // A damaged file counts as absent, even if it can still be parsed.
    let file = results_file(&machine);
    let whole = fs::read_to_string(&file).unwrap();
    assert!(whole.starts_with("tandem-tuning 1 "));
    fs::write(&file, whole.replacen("\"variant\":\"", "\"variant\":\"1", 1)).unwrap();
    let (one, other) =
        tokio::join!(serve(&machine, &model, &clock), serve(&machine, &model, &clock));
    assert_eq!(one.tuning_processes + other.tuning_processes, 1);
    for node in [one, other] {
        assert!(node.own.contains(&fastest), "{fastest}: {:?}", node.own);
        assert!(node.answers == first.answers && node.warnings.is_empty(), "{}", node.warnings);
    }

    // Another driver is timed anew.
    let updated = serve(&machine, &model, &[("STAND_IN_DRIVER", "13010")]).await;
    assert_eq!(updated.tuning_processes, 1);
}
