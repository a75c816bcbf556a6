//! Downloads from a stand-in for the Hub that sends error pages, 429s and cut files.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sha2::{Digest, Sha256};
use tandem_tests::cluster::port;
use tandem_tests::fixtures;
use tandem_tests::process::finish;
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use crate::hub::generate;
use crate::{path, refuse, succeed};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const MODEL: &str = "acme/open";
const SHARD: &str = "model-00002-of-00003.safetensors";
const PAGE: &[u8] = b"<html><body>Try again later</body></html>";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    /// An error page, with this status.
    Page(u16),
    /// A 429 that asks to wait for so many seconds.
    Limit(u32),
    /// The connection ends halfway through the body.
    Cut,
    /// Half of the body, and no length to tell by.
    Short,
    /// One wrong bit.
    Flip,
}

#[derive(Clone)]
struct Call {
    is_download: bool,
    file: String,
    from: usize,
    at: Instant,
}

type Plan = Box<dyn FnMut(&Call) -> Option<Fault> + Send>;

struct Hub {
    folder: PathBuf,
    address: String,
    plan: Mutex<Plan>,
    calls: Mutex<Vec<Call>>,
}

impl Hub {
    async fn start(folder: &Path) -> Arc<Self> {
        let (listener, address) = port().await;
        let plan = Mutex::new(Box::new(|_: &Call| None) as Plan);
        let hub = Arc::new(Self { folder: folder.into(), address, plan, calls: Mutex::default() });
        let served = Arc::clone(&hub);
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(Arc::clone(&served).answer(stream));
            }
        });
        hub
    }

    fn plan(&self, plan: impl FnMut(&Call) -> Option<Fault> + Send + 'static) {
        *self.plan.lock().unwrap() = Box::new(plan);
        self.calls.lock().unwrap().clear();
    }

    fn downloads(&self, file: &str) -> Vec<Call> {
        let calls = self.calls.lock().unwrap();
        calls.iter().filter(|call| call.is_download && call.file == file).cloned().collect()
    }

    async fn answer(self: Arc<Self>, stream: TcpStream) -> std::io::Result<()> {
        let mut stream = BufReader::new(stream);
        let mut head = String::new();
        while stream.read_line(&mut head).await? > 2 {}
        let range = head.split_once("range: bytes=").and_then(|(_, rest)| rest.split_once('-'));
        let call = Call {
            is_download: head.starts_with("GET"),
            file: head.split(' ').nth(1).unwrap().splitn(6, '/').last().unwrap().into(),
            from: range.map_or(0, |(from, _)| from.parse().unwrap()),
            at: Instant::now(),
        };
        self.calls.lock().unwrap().push(call.clone());
        let fault = (self.plan.lock().unwrap())(&call);
        let (head, body) = self.response(&call, fault);
        stream.write_all(format!("HTTP/1.1 {head}connection: close\r\n\r\n").as_bytes()).await?;
        stream.write_all(if call.is_download { &body } else { &[] }).await
    }

    fn response(&self, call: &Call, fault: Option<Fault>) -> (String, Vec<u8>) {
        let commit = format!("x-repo-commit: {COMMIT}\r\n");
        let whole = match (fault, std::fs::read(self.folder.join(&call.file))) {
            (Some(Fault::Page(status)), _) => {
                return (format!("{status} -\r\ncontent-type: text/html\r\n"), PAGE.into());
            }
            (Some(Fault::Limit(wait)), _) => {
                return (format!("429 -\r\nretry-after: {wait}\r\n"), PAGE.into());
            }
            (_, Err(_)) => return (format!("404 -\r\n{commit}"), Vec::new()),
            (_, Ok(whole)) => whole,
        };
        // As on the Hub, only a large file has its SHA-256 for a tag, and is offered over Xet.
        let hash =
            String::from_iter(Sha256::digest(&whole).iter().map(|byte| format!("{byte:02x}")));
        let tags = match call.file.ends_with(".safetensors") {
            true => format!("etag: \"{hash}\"\r\nx-xet-hash: {hash}\r\n"),
            false => format!("etag: \"{}\"\r\n", &hash[..40]),
        };
        let mut body = whole[call.from..].to_vec();
        let half = body.len() / 2;
        let mut length = format!("content-length: {}\r\n", body.len());
        match fault.filter(|_| call.is_download) {
            Some(Fault::Cut) => body.truncate(half),
            Some(Fault::Short) => {
                body.truncate(half);
                length.clear();
            }
            Some(Fault::Flip) => body[half] ^= 1,
            _ => {}
        }
        let status = if call.from > 0 { 206 } else { 200 };
        (format!("{status} -\r\n{commit}{tags}{length}"), body)
    }

    fn generate(&self, model: &str, home: &TempDir) -> tokio::process::Command {
        let mut command = generate(model, &self.address, home);
        command.env("HF_HUB_DISABLE_XET", "1");
        command
    }
}

/// A model in three shards, and its answer.
async fn sharded() -> (TempDir, Arc<Hub>, String) {
    let model = Tiny { shards: 3, ..Tiny::default() }.write();
    std::fs::write(model.path().join("chat_template.jinja"), "Q: {{ messages[0].content }}")
        .unwrap();
    let hub = Hub::start(model.path()).await;
    let (answer, _) = succeed(hub.generate(path(&model), &model)).await;
    (model, hub, answer)
}

fn snapshot(home: &TempDir) -> PathBuf {
    home.path().join("hub/models--acme--open/snapshots").join(COMMIT)
}

/// Every file in the cache has to be the Hub's. Returns how many there are.
fn count_whole_files(hub: &Hub, home: &TempDir) -> usize {
    let files = std::fs::read_dir(snapshot(home)).into_iter().flatten().map(Result::unwrap);
    let check = |file: &std::fs::DirEntry| {
        let want = std::fs::read(hub.folder.join(file.file_name())).unwrap();
        assert!(std::fs::read(file.path()).unwrap() == want, "{file:?} is damaged");
    };
    files.inspect(check).count()
}

#[tokio::test]
async fn passing_faults_end_in_a_whole_model() {
    let (_model, hub, want) = sharded().await;
    for seed in 0..3 {
        let home = TempDir::new().unwrap();
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut spoiled = std::collections::HashSet::new();
        hub.plan(move |call| {
            let mut faults = vec![Fault::Page(200), Fault::Page(503), Fault::Limit(0)];
            match call.is_download {
                true => faults.extend([Fault::Cut, Fault::Short]),
                false => faults.push(Fault::Page(404)),
            }
            // The first call of each kind for each file.
            spoiled.insert((call.is_download, call.file.clone())).then(|| rng.choice(faults))?
        });
        assert_eq!(succeed(hub.generate(MODEL, &home)).await.0, want);
        assert_eq!(count_whole_files(&hub, &home), 8);
        // With Xet turned off, nothing but files is asked for.
        assert!(hub.calls.lock().unwrap().iter().all(|call| call.file != COMMIT));
    }
}

#[tokio::test]
async fn a_lasting_fault_ends_in_an_error_and_the_next_start_mends_it() {
    let cases = [
        (SHARD, Fault::Page(200), "error page"),
        (SHARD, Fault::Flip, "wrong checksum"),
        (SHARD, Fault::Limit(9999), "asks to wait 9999 s"),
        ("config.json", Fault::Page(502), "502"),
        ("tokenizer.json", Fault::Short, "cut off"),
        ("chat_template.jinja", Fault::Page(200), "error page"),
    ];
    let trials = cases.map(async |(file, fault, cause)| {
        let (_model, hub, want) = sharded().await;
        let home = TempDir::new().unwrap();
        hub.plan(move |call| (call.is_download && call.file == file).then_some(fault));
        let (code, _, error) = finish(hub.generate(MODEL, &home)).await;
        assert!(code == Some(1) && error.contains(file) && error.contains(cause), "{error}");
        assert!(count_whole_files(&hub, &home) < 8);
        hub.plan(|_| None);
        assert_eq!(succeed(hub.generate(MODEL, &home)).await.0, want);
        assert_eq!(count_whole_files(&hub, &home), 8);
    });
    futures_util::future::join_all(trials).await;
}

#[tokio::test]
async fn a_download_waits_as_it_is_told_and_goes_on_where_it_was_cut() {
    let (_model, hub, want) = sharded().await;
    let home = TempDir::new().unwrap();
    let mut faults = [Fault::Limit(2), Fault::Cut].into_iter();
    hub.plan(move |call| (call.is_download && call.file == SHARD).then(|| faults.next())?);
    assert_eq!(succeed(hub.generate(MODEL, &home)).await.0, want);
    let [limited, cut, resumed] = &hub.downloads(SHARD)[..] else { panic!("not three calls") };
    assert!(cut.at - limited.at >= Duration::from_secs(2) && resumed.from > 0);
}

#[tokio::test]
async fn a_cache_with_error_pages_or_without_a_shard_is_not_taken_for_whole() {
    let (_model, hub, want) = sharded().await;
    let home = TempDir::new().unwrap();
    succeed(hub.generate(MODEL, &home)).await;
    let file = |name| snapshot(&home).join(name);
    std::fs::write(file("chat_template.jinja"), PAGE).unwrap();
    std::fs::write(file("tokenizer_config.json"), r#"{"error": "Rate limit reached"}"#).unwrap();
    std::fs::write(file(SHARD), PAGE).unwrap();
    assert_eq!(succeed(hub.generate(MODEL, &home)).await.0, want);
    assert_eq!(count_whole_files(&hub, &home), 8);

    // A slow Hub is waited for only by a model that is not whole.
    std::fs::remove_file(file(SHARD).canonicalize().unwrap()).unwrap();
    let mut offline = hub.generate(MODEL, &home);
    offline.env("HF_HUB_OFFLINE", "1");
    refuse(offline, SHARD, "HF_HUB_OFFLINE").await;
    let mut faults = [Fault::Page(503)].into_iter();
    hub.plan(move |call| (call.file == SHARD).then(|| faults.next())?);
    assert_eq!(succeed(hub.generate(MODEL, &home)).await.0, want);
}

#[tokio::test]
async fn a_file_in_a_subfolder_is_repaired_from_there() {
    let hub = Hub::start(&fixtures::path("")).await;
    let home = TempDir::new().unwrap();
    let file = "gguf/tokenizer-spm.gguf";
    let model = format!("{MODEL}/{file}");
    let (want, _) = succeed(hub.generate(&model, &home)).await;
    std::fs::write(snapshot(&home).join(file), PAGE).unwrap();
    assert_eq!(succeed(hub.generate(&model, &home)).await.0, want);
    assert_eq!(hub.downloads(file).len(), 2);
}

#[tokio::test]
async fn a_file_comes_over_http_where_xet_fails() {
    let (_model, hub, want) = sharded().await;
    let home = TempDir::new().unwrap();
    let (answer, warnings) = succeed(generate(MODEL, &hub.address, &home)).await;
    assert!(answer == want && warnings.contains("Xet failed"), "{warnings}");
}
