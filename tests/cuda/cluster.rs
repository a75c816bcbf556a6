//! The binary on one emulated GPU and on four.

use std::process::Stdio;
use std::time::{Duration, Instant};

use tandem_proto::v1::{GenerateRequest, GenerateResponse};
use tandem_tests::client::{Client, HANG, bits, random_ids, sampled};
use tandem_tests::eagle;
use tandem_tests::etcd::{free_addresses, run_etcd};
use tandem_tests::process::{Server, path, signal, succeed};
use tandem_tests::tiers::{self, REUSABLE, Round, wait_for_tier};
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;

use crate::machine::{GPU, Machine};

/// Small steps keep the emulated check at the start short, and cut prompts into chunks.
const SMALL: [&str; 2] = ["--max-step-tokens", "24"];

fn gpus(count: usize) -> Machine {
    Machine::new(&vec![GPU; count].join(","))
}

async fn up(machine: &Machine, model: &TempDir, flags: &[&str]) -> (Server, Client) {
    let up = ["up", "--model", path(model), "--grpc", "127.0.0.1:0"];
    let mut command = machine.tandem(&[&up[..], &SMALL, flags].concat());
    command.stderr(Stdio::piped());
    let server = Server::start(command).await;
    let client = Client::connect(&server.address).await;
    (server, client)
}

fn requests(first_seed: u64) -> Vec<GenerateRequest> {
    let lengths = [2, 16, 17, 40, 70, 33].into_iter();
    lengths.zip(first_seed..).map(|(len, seed)| sampled(random_ids(len, seed), 12, seed)).collect()
}

fn answers(responses: &[GenerateResponse]) -> Vec<Vec<(u32, u32)>> {
    responses.iter().map(|response| bits(&response.tokens)).collect()
}

fn kv_bytes(response: &GenerateResponse) -> u64 {
    response.finished.as_ref().unwrap().figures.unwrap().kv_bytes
}

/// One GPU and one node, with no draft.
async fn plainly(model: &TempDir, requests: &[GenerateRequest]) -> Vec<Vec<(u32, u32)>> {
    let machine = gpus(1);
    let (_server, client) = up(&machine, model, &["--prefill", "0", "--draft", "none"]).await;
    answers(&client.generate_all(requests).await)
}

#[tokio::test]
async fn generate_runs_on_one_gpu_and_compiles_its_kernels_once() {
    let machine = gpus(1);
    let model = Tiny::default().write();
    let generate = async |flags: &[&str]| {
        let ask = ["generate", "Hello", "--model", path(&model), "--max-tokens", "20"];
        let (out, err) = succeed(machine.tandem(&[&ask[..], &SMALL, flags].concat())).await;
        (out, err, std::fs::read(machine.folder.path().join("compiled")).unwrap().len())
    };
    let (answer, err, compiled) = generate(&[]).await;
    assert!(
        err.contains("auto chose cuda:0 (Stand-in, sm_90, 4.0 GiB), the only usable GPU"),
        "{err}"
    );
    let calls = machine.trace().calls();
    assert!(calls.count("cuGraphLaunch") > 0 && calls.count("cuMemcpyDtoDAsync") > 0);
    assert_eq!(calls.count("cuMemFree"), calls.count("cuMemAlloc"));

    // A file that was cut, one with a flipped bit and an empty one are compiled again, and no other.
    let cache = std::fs::read_dir(machine.folder.path().join("tandem/kernels")).unwrap();
    let files: Vec<_> =
        cache.map(|file| file.unwrap().path()).filter(|path| path.is_file()).collect();
    assert_eq!(files.len(), compiled);
    let damages: [fn(&mut Vec<u8>); 3] = [|b| b.truncate(40), |b| b[40] ^= 1, Vec::clear];
    for (file, damage) in files.iter().zip(damages) {
        let mut bytes = std::fs::read(file).unwrap();
        damage(&mut bytes);
        std::fs::write(file, bytes).unwrap();
    }
    let (again, _, now) = generate(&["--device", "cuda:0"]).await;
    assert_eq!((&again, now), (&answer, compiled + 3));

    let (again, err, _) = generate(&["--kernel-cache", files[0].to_str().unwrap()]).await;
    assert!(again == answer && err.matches("cannot keep kernels").count() == 1, "{err}");
}

#[tokio::test]
async fn up_drafts_with_a_models_mtp_layer_after_a_handoff_between_gpus() {
    let machine = gpus(2);
    let model = Tiny { layers: 1, ..Tiny::default() }.write();
    tandem_tests::mtp::add_layer(model.path());
    let requests = &requests(0)[2..4];
    let want = plainly(&model, requests).await;
    let (_server, client) = up(&machine, &model, &["--draft-tokens", "3"]).await;
    let responses = client.generate_all(requests).await;
    assert!(answers(&responses) == want && responses.iter().all(|r| kv_bytes(r) > 0));
    let nodes = client.wait_until_idle(2).await;
    assert!(nodes.iter().all(|node| node.draft == "mtp"), "{nodes:?}");
    assert!(nodes[0].totals.unwrap().drafted_tokens > 0, "{nodes:?}");
}

#[tokio::test]
async fn a_gpu_has_a_host_tier_by_default_and_its_files_load_at_another_width() {
    let machine = gpus(2);
    let model = Tiny { layers: 1, ..Tiny::default() }.write();
    let disk = tempfile::tempdir().unwrap();
    let flags = ["--prefill", "0", "--draft", "none", "--kv-disk", path(&disk), "--kv-memory"];
    // The pool holds one request.
    let (mut server, client) = up(&machine, &model, &[&flags[..], &["16KiB"]].concat()).await;
    let requests = tiers::requests(0..2);
    let cold = Round::of(&client, &requests).await;
    let again = Round::of(&client, &requests[..1]).await;
    assert!(again.bits == cold.bits[..1] && again.cached == [REUSABLE], "{:?}", again.cached);
    wait_for_tier(&client, "host", |tier| tier.loaded_tokens >= 80).await;
    signal(&server.child, "TERM").await;
    assert!(tokio::time::timeout(HANG, server.child.wait()).await.unwrap().unwrap().success());
    let calls = machine.trace().calls();
    assert_eq!(calls.count("cuMemFree"), calls.count("cuMemAlloc"));

    let wider = [&flags[..], &["16KiB", "--tensor-parallel", "2"]].concat();
    let (_server, client) = up(&machine, &model, &wider).await;
    let again = Round::of(&client, &requests[1..]).await;
    assert!(again.bits == cold.bits[1..] && again.cached == [REUSABLE], "{:?}", again.cached);
}

/// The stand-in for the driver aborts a process that runs its exit handlers while a GPU is open.
#[tokio::test]
async fn a_signal_while_a_model_loads_onto_a_gpu_ends_the_process_with_the_signals_status() {
    let model = Tiny::default().write();
    for (name, status) in [("TERM", 143), ("INT", 130)] {
        let machine = gpus(1);
        let mut command = machine.tandem(&["up", "--model", path(&model), "--grpc", "127.0.0.1:0"]);
        let child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut trace = machine.trace();
        let is_loading = async {
            while trace.calls().count("cuMemAlloc") == 0 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(HANG, is_loading).await.unwrap();
        signal(&child, name).await;
        let output = tokio::time::timeout(HANG, child.wait_with_output()).await.unwrap().unwrap();
        assert_eq!(output.status.code(), Some(status), "{output:?}");
    }
}

#[tokio::test]
async fn up_spreads_over_four_gpus_copies_kv_between_them_and_outlives_their_faults() {
    let machine = gpus(4);
    let model = Tiny::default().write();
    let draft = Tiny::default().draft().write();
    let want = plainly(&model, &[requests(0), requests(10), requests(20)].concat()).await;
    // A host tier's copies would hide a handoff that went through the host.
    let flags = ["--prefill", "2", "--decode", "2", "--draft", path(&draft), "--kv-host", "0"];
    let (server, client) = up(&machine, &model, &flags).await;
    let nodes = client.nodes().await;
    let mut devices: Vec<_> = nodes.iter().map(|node| (&node.device[..6], &node.id[..6])).collect();
    devices.sort_unstable();
    assert_eq!(
        devices,
        [("cuda:0", "prefil"), ("cuda:1", "prefil"), ("cuda:2", "decode"), ("cuda:3", "decode")]
    );
    // Five layers of 2 KiB pages, in nine tenths of what 4 GiB leave.
    let pool = nodes[0].target_kv.unwrap().free as f64 * 5.0 * 2048.0 / f64::from(1 << 30);
    assert!((3.2..3.6).contains(&pool), "{pool} GiB");

    let mut trace = machine.trace();
    trace.calls();
    let responses = client.generate_all(&requests(0)).await;
    assert!(answers(&responses) == want[..6] && responses.iter().all(|r| kv_bytes(r) > 0));
    let calls = trace.calls();
    assert_eq!(calls.gpus("cuMemcpyPeerAsync"), [2, 3]);
    // Nothing leaves a prefill node's GPU for the host.
    assert_eq!(calls.gpus("cuMemcpyDtoHAsync"), [2, 3]);
    assert_eq!(
        (calls.gpus("cuGraphLaunch").ends_with(&[2, 3]), calls.count("cuMemAlloc")),
        (true, 0)
    );

    // A prefill node's GPU fails halfway through a copy, and then a decode node's fails.
    for (fault, gpu, seed, want) in
        [("fault-in-copy", 0, 10, &want[6..12]), ("fault", 3, 20, &want[12..])]
    {
        std::fs::write(machine.folder.path().join(format!("{fault}-{gpu}")), "").unwrap();
        assert!(answers(&client.generate_all(&requests(seed)).await) == want);
        // The router may have passed the node over, by its measured speed. It tries it again after
        // enough requests, unless they are cached elsewhere, which the shortest never is.
        let name = format!("cuda:{gpu}");
        let start = Instant::now();
        while client.nodes().await.iter().any(|node| node.device.contains(&name)) {
            assert!(start.elapsed() < HANG, "{name} has not left");
            let burst = vec![requests(seed).remove(0); 16];
            let got = answers(&client.generate_all(&burst).await);
            assert!(got.iter().all(|answer| *answer == want[0]));
        }
    }
    assert_eq!(client.nodes().await.len(), 2);

    machine.break_gpu(2);
    assert!(client.try_generate(requests(30).remove(0)).await.is_err());
    let output =
        tokio::time::timeout(HANG, server.child.wait_with_output()).await.unwrap().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        (output.status.code(), log.matches("has left the cluster").count()),
        (Some(1), 2),
        "{log}"
    );
    assert!(
        log.lines().last().unwrap().contains("cuda:2 failed: uncorrectable ECC error"),
        "{log}"
    );
}

#[tokio::test]
async fn kv_goes_through_pinned_memory_and_tcp_where_device_copies_lose_data() {
    let machine = gpus(2).with("STAND_IN_BAD_PEERS", "1");
    let model = Tiny::default().write();
    let (_server, client) = up(&machine, &model, &["--device", "cuda:1,cuda:0"]).await;
    let mut trace = machine.trace();
    trace.calls();
    let responses = client.generate_all(&requests(0)).await;
    assert!(responses.iter().all(|response| kv_bytes(response) > 0));
    assert!(answers(&responses) == plainly(&model, &requests(0)).await);
    let calls = trace.calls();
    assert_eq!(
        (calls.count("cuMemcpyPeerAsync"), calls.gpus("cuMemcpyDtoHAsync")),
        (0, vec![0, 1])
    );
}

#[tokio::test]
async fn an_eagle_draft_gets_its_states_from_another_gpu_and_changes_no_token() {
    let model = Tiny::default().write();
    let draft = eagle::random(&Tiny::default(), &[1, 3]);
    let want = plainly(&model, &requests(0)).await;
    let mut draft_tokens = Vec::new();
    for way in [["--prefill", "0"], ["--transport", "auto"], ["--transport", "nccl"]] {
        let flags = ["--draft", path(&draft), "--draft-tokens", "3", "--draft-time-share", "1"];
        let machine = gpus(2);
        let (_server, client) = up(&machine, &model, &[&flags[..], &way].concat()).await;
        let responses = client.generate_all(&requests(0)).await;
        assert!(answers(&responses) == want);
        let node = client.wait_until_idle(6).await.remove(0);
        assert_eq!(node.draft, path(&draft));
        draft_tokens.push((node.totals.unwrap().drafted_tokens > 0, kv_bytes(&responses[2])));
    }
    // One block: three layers of KV, and the states of two.
    let block = 3 * 2048 + 2 * 4096;
    assert_eq!(draft_tokens, [(true, 0), (true, block), (true, block)]);
}

#[tokio::test]
async fn a_node_on_loopback_lets_nccl_open_its_ports_only_when_told_to() {
    let urls = free_addresses().map(|address| format!("http://{address}"));
    let data = TempDir::new().unwrap();
    let _etcd = run_etcd(&urls, &data).await;
    let model = Tiny { layers: 1, ..Tiny::default() }.write();
    let machine = gpus(1);
    let node = ["node", "--role", "decode", "--etcd", &urls[0], "--kv-memory", "1MiB"];
    for (flags, want) in [(&[][..], "moves KV by TCP"), (&["--insecure"], "moves KV by NCCL")] {
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut command =
            machine.tandem(&[&node[..], &["--model", path(&model)], &SMALL, flags].concat());
        command.env("TANDEM_LOG", "info").stderr(log.reopen().unwrap());
        let _node = Server::start(command).await;
        let log = std::fs::read_to_string(log.path()).unwrap();
        assert!(log.contains(want), "{log}");
    }
}

#[tokio::test]
async fn nccl_gives_the_same_tokens_and_leaks_no_block_whatever_stalls_or_is_cancelled() {
    let machine = gpus(2);
    let model = Tiny::default().write();
    // One token, whole blocks, and at the second asking all cached.
    let edges = [1, 33].map(|len| sampled(random_ids(len, 99), 4, 1));
    let all = [&requests(0), &edges[..], &requests(10)[3..5]].concat();
    let want = plainly(&model, &all).await;
    let (_server, client) = up(&machine, &model, &["--transport", "nccl"]).await;
    for _ in 0..2 {
        assert!(answers(&client.generate_all(&all[..8]).await) == want[..8]);
    }
    let nodes = client.wait_until_idle(16).await;
    let calls = machine.trace().calls();
    assert_eq!(nodes[1].links[0].transport, "nccl");
    assert_eq!((calls.gpus("ncclSend"), calls.gpus("ncclRecv")), (vec![0], vec![1]));

    let stall = machine.folder.path().join("nccl-stalls");
    std::fs::write(&stall, "").unwrap();
    let stalled = client.generate(all[8].clone()).await;
    assert!(kv_bytes(&stalled) == 0 && bits(&stalled.tokens) == want[8]);
    std::fs::remove_file(stall).unwrap();

    for seed in 0..40 {
        let call = client.generate(sampled(random_ids(90, 100 + seed), 200, 1));
        let _ = tokio::time::timeout(Duration::from_millis(2 * seed), call).await;
    }
    client.wait_until_idle(0).await;
    assert!(bits(&client.generate(all[9].clone()).await.tokens) == want[9]);
    assert_eq!(client.wait_until_idle(0).await.len(), 2);
}
