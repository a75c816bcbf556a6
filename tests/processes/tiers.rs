//! The tiers of real processes: restarts, kills, full disks, privacy and bad input.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use serde_json::{Value, json};
use tandem_tests::client::{Client, HANG};
use tandem_tests::http::{Http, read};
use tandem_tests::process::{Server, finish, signal};
use tandem_tests::tiers::{REUSABLE, Round, files, node_folder, requests, wait_for_tier, walk};
use tandem_tests::tiny::Tiny;
use tempfile::{TempDir, tempdir};
use tokio::process::Command;

use crate::{path, refuse, succeed, tandem};

/// Computing a prompt takes far longer than loading it, so the node's own measurements choose the tier.
const MODEL: Tiny = Tiny { hidden_size: 256, intermediate_size: 2048, ..Tiny::DEFAULT };
/// With `ulimit -f`, in units of 512 bytes: half of a block's file.
const HALF_A_FILE: &str = "ulimit -f 8";
const UNSHARE: [&str; 3] = ["unshare", "--map-root-user", "--mount"];

struct Setup {
    model: TempDir,
    disk: TempDir,
}

impl Setup {
    fn new() -> Self {
        Self { model: MODEL.write(), disk: tempdir().unwrap() }
    }

    /// One decode node, whose pool holds two requests.
    fn up(&self, flags: &str) -> Command {
        let mut command = tandem(&["up", "--grpc", "127.0.0.1:0", "--model", path(&self.model)]);
        command.args("--draft none --threads 1 --kv-memory 90KiB".split(' '));
        command.args(flags.split_whitespace());
        command.env("TANDEM_PREFILL", "0").env("TANDEM_KV_DISK", path(&self.disk));
        command
    }
}

/// Runs a command from a shell that has run a `script` first. A `wrapper` starts that shell.
fn after(wrapper: &[&str], script: &str, command: &Command) -> Command {
    let command = command.as_std();
    let words = [wrapper, &["sh", "-c"]].concat();
    let mut shell = tandem_tests::process::command(words[0], &words[1..]);
    shell.arg(format!("{script} && exec \"$0\" \"$@\""));
    shell.arg(command.get_program()).args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

/// Not every machine lets a user mount a filesystem.
async fn can_run(mount: &str) -> bool {
    after(&UNSHARE, mount, &Command::new("true")).status().await.is_ok_and(|it| it.success())
}

async fn start(command: Command) -> (Server, Client) {
    let server = Server::start(command).await;
    let client = Client::connect(&server.address).await;
    (server, client)
}

/// Returns its log, if that was piped.
async fn terminate(server: Server) -> String {
    signal(&server.child, "TERM").await;
    let output =
        tokio::time::timeout(HANG, server.child.wait_with_output()).await.unwrap().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stderr).unwrap()
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().mode() & 0o7777
}

#[tokio::test]
async fn keys_and_salts_stay_private_in_the_tiers_and_across_a_restart() {
    let setup = Setup::new();
    std::fs::set_permissions(setup.disk.path(), PermissionsExt::from_mode(0o755)).unwrap();
    let flags = "--kv-host 8MiB --api-key sesame-one --api-key sesame-two";
    let ask = async |server: &Server, key: &str, salt: Option<&str>| {
        let prompt = "sesame ".repeat(14);
        let body = json!({"prompt": prompt, "max_tokens": 3, "seed": 1, "cache_salt": salt});
        let request = Http::new(&server.http).request("POST", "/v1/completions").bearer_auth(key);
        let answer = read(request.body(body.to_string()).send().await.unwrap()).await.1;
        let cached = &answer["usage"]["prompt_tokens_details"]["cached_tokens"];
        (answer["choices"][0]["text"].clone(), cached.as_u64().unwrap() as u32)
    };
    let metrics = async |server: &Server| {
        let request = Http::new(&server.http).request("GET", "/metrics").bearer_auth("sesame-one");
        request.send().await.unwrap().text().await.unwrap()
    };
    let loaded = |metrics: &str, tier: &str| {
        let is_it = |line: &&str| {
            line.starts_with("tandem_kv_tier_loaded_tokens_total{") && line.contains(tier)
        };
        metrics.lines().find(is_it).unwrap().rsplit(' ').next().unwrap().parse::<u32>().unwrap()
    };

    let server = Server::start(after(&[], "umask 0", &setup.up(flags))).await;
    let (text, _) = ask(&server, "sesame-one", None).await;
    let others = [("sesame-two", None), ("sesame-one", Some("sesame")), ("sesame-two", Some("a"))];
    for (key, salt) in others {
        assert_eq!(ask(&server, key, salt).await, (text.clone(), 0));
    }
    assert_eq!(ask(&server, "sesame-one", None).await, (text.clone(), REUSABLE));
    let page = metrics(&server).await;
    assert_eq!(loaded(&page, "\"host\""), REUSABLE);
    let manual = include_str!("../../docs/telemetry.md");
    let mut names = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next());
    assert_eq!(names.find(|name| name.contains("_tier_") && !manual.contains(name)), None);
    terminate(server).await;

    assert_eq!((mode(setup.disk.path()), files(setup.disk.path(), "kv").len()), (0o755, 4 * 6));
    for path in walk(&setup.disk.path().join("tandem-kv")) {
        assert_eq!(mode(&path), if path.is_dir() { 0o700 } else { 0o600 }, "{path:?}");
        let bytes =
            [path.to_str().unwrap().into(), std::fs::read(&path).unwrap_or_default()].concat();
        assert!(!bytes.windows(6).any(|window| window == b"sesame"), "{path:?}");
    }

    let server = Server::start(setup.up(&format!("{flags} --api-key sesame-three"))).await;
    assert_eq!(ask(&server, "sesame-one", Some("sesame")).await, (text.clone(), REUSABLE));
    for (key, salt) in
        [("sesame-three", None), ("sesame-two", Some("sesame")), ("sesame-one", Some("a"))]
    {
        assert_eq!(ask(&server, key, salt).await, (text.clone(), 0));
    }
    assert_eq!(loaded(&metrics(&server).await, "\"disk\""), REUSABLE);
}

#[tokio::test]
async fn a_kill_in_the_middle_of_a_write_leaves_nothing_wrong() {
    let setup = Setup::new();
    let requests = requests(0..4);
    let (mut server, client) = start(setup.up("")).await;
    let cold = Round::of(&client, &requests).await;
    let sender = client.clone();
    let traffic = tokio::spawn(async move {
        for request in tandem_tests::tiers::requests(4..2000) {
            let _ = sender.try_generate(request).await;
        }
    });
    // The process is frozen until it is caught with a file that it has not finished.
    let begun = Instant::now();
    loop {
        assert!(begun.elapsed() < HANG, "no write was caught");
        if !files(setup.disk.path(), "tmp").is_empty() {
            signal(&server.child, "STOP").await;
            if !files(setup.disk.path(), "tmp").is_empty() {
                break;
            }
            signal(&server.child, "CONT").await;
        }
        tokio::task::yield_now().await;
    }
    server.child.kill().await.unwrap();
    traffic.abort();

    let (_server, client) = start(setup.up("")).await;
    assert!(files(setup.disk.path(), "tmp").is_empty());
    let round = Round::of(&client, &requests).await;
    assert!(round.bits == cold.bits && round.cached[0] == REUSABLE, "{:?}", round.cached);
    let tier = wait_for_tier(&client, "disk", |tier| tier.loaded_tokens > 0).await;
    assert_eq!(tier.damaged_blocks, 0);
}

#[tokio::test]
async fn a_full_disk_fails_only_stores() {
    let setup = Setup::new();
    let requests = &requests(0..5);
    let mut plain = setup.up("");
    plain.env_remove("TANDEM_KV_DISK");
    let cold = Round::of(&start(plain).await.1, requests).await;

    let small = format!("mount -t tmpfs -o size=100k tmpfs {}", path(&setup.disk));
    let mut limits = vec![(&[][..], HALF_A_FILE, "too large")];
    if can_run(&small).await {
        limits.push((&UNSHARE, &small, "No space left"));
    }
    for (wrapper, script, cause) in limits {
        let mut command = after(wrapper, script, &setup.up("--kv-disk-size 1GiB"));
        command.env("TANDEM_LOG", "tandem_offload=warn").stderr(Stdio::piped());
        let (server, client) = start(command).await;
        for _ in 0..2 {
            assert!(Round::of(&client, requests).await.bits == cold.bits);
        }
        let tier = wait_for_tier(&client, "disk", |tier| tier.failed_stores > 1).await;
        assert_eq!(tier.damaged_blocks, 0);
        let log = terminate(server).await;
        assert!(log.matches("cannot store blocks").count() == 1 && log.contains(cause), "{log}");
        assert_eq!(walk(&node_folder(setup.disk.path(), 0)).len(), 1);
    }
}

#[tokio::test]
async fn nodes_share_the_sizes_and_a_decode_node_keeps_its_folder() {
    let setup = Setup::new();
    let requests = &requests(0..1);
    let (server, client) = start(setup.up("--prefill 1 --kv-host 8MiB --kv-disk-size 8MiB")).await;
    let cold = Round::of(&client, requests).await;
    let status = succeed(tandem(&["status", "--json", "--router", &server.address])).await.0;
    for node in serde_json::from_str::<Value>(&status).unwrap()["nodes"].as_array().unwrap() {
        let [host, disk] = [0, 1].map(|at| node["kv_tiers"][at]["size_bytes"].as_u64().unwrap());
        assert!(host == 4 << 20 && (3 << 20..4 << 20).contains(&disk), "{node}");
    }
    let table = succeed(tandem(&["status", "--router", &server.address])).await.0;
    assert!(table.contains("TOKENS LOADED") && table.contains("/ 4.0 MiB"), "{table}");
    terminate(server).await;
    let blocks = |node| files(&node_folder(setup.disk.path(), node), "kv").len();
    assert_eq!([blocks(0), blocks(1)], [7, 6]);

    let (_server, client) = start(setup.up("")).await;
    let round = Round::of(&client, requests).await;
    assert!(round.bits == cold.bits && round.cached == [REUSABLE]);
    assert!(!node_folder(setup.disk.path(), 1).exists());
}

#[tokio::test]
async fn tiers_that_cannot_work_are_refused_at_the_start() {
    let setup = Setup::new();
    let disk = path(&setup.disk);
    for flag in ["--kv-host", "--kv-disk-size"] {
        let (code, _, err) = finish(setup.up(&format!("{flag} 10KiB"))).await;
        assert!(code == Some(1) && err.contains(&format!("{flag} gives a node 10.0 KiB")), "{err}");
    }

    // These come before the model, which does not exist.
    let up = |flags: &[&str]| {
        tandem(&[&["up", "--grpc", "127.0.0.1:0", "--model", "/no/such/model"], flags].concat())
    };
    refuse(up(&["--kv-host", "1000TiB"]), "--kv-host 1000.0 TiB does not fit", "lower it").await;
    let under_file = format!("{}/config.json/kv", path(&setup.model));
    refuse(up(&["--kv-disk", &under_file]), "Not a directory", "name a folder").await;
    let linked = tempdir().unwrap();
    std::os::unix::fs::symlink(disk, linked.path().join("tandem-kv")).unwrap();
    refuse(up(&["--kv-disk", path(&linked)]), "cannot write to", "name a folder").await;
    let read_only = format!("mount -t tmpfs -o ro tmpfs {disk}");
    if can_run(&read_only).await {
        refuse(
            after(&UNSHARE, &read_only, &up(&["--kv-disk", disk])),
            "Read-only",
            "name a folder",
        )
        .await;
    }
    let planted = tempdir().unwrap();
    std::fs::create_dir(planted.path().join("tandem-kv")).unwrap();
    // Only root can give a folder away.
    if std::os::unix::fs::chown(planted.path().join("tandem-kv"), Some(65_534), None).is_ok() {
        refuse(up(&["--kv-disk", path(&planted)]), "belongs to another user", "name a folder")
            .await;
    }
    let (code, _, err) = finish(up(&["--kv-disk-size", "1GiB"])).await;
    assert!(code == Some(2) && err.contains("--kv-disk <DIR>"), "{err}");

    let _holder = Server::start(setup.up("")).await;
    refuse(up(&["--kv-disk", disk]), "another node holds", "a folder of its own").await;
}
