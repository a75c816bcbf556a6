//! Routers and nodes as separate processes that find each other through a real etcd.

use std::collections::BTreeSet;
use std::time::Duration;

use tandem_placement::{Members, Placement};
use tandem_proto::v1::{GenerateRequest, GenerateResponse};
use tandem_tests::client::{Client, HANG, bits, random_ids, sampled};
use tandem_tests::process::Server;
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::{path, succeed, tandem};

/// An etcd with an empty store, and the models that its cluster serves.
struct Site {
    etcd: Child,
    urls: [String; 2],
    data: TempDir,
    models: [TempDir; 2],
}

/// With ports below the range that the system hands out, so that no other test is given them
/// before they are used.
fn free_addresses<const N: usize>() -> [String; N] {
    let ports = (20_000..30_000).cycle().skip(fastrand::usize(..10_000)).take(1000);
    let mut free = ports.filter(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok());
    [(); N].map(|()| format!("127.0.0.1:{}", free.next().unwrap()))
}

impl Site {
    async fn start() -> Self {
        let urls = free_addresses().map(|address| format!("http://{address}"));
        let data = TempDir::new().unwrap();
        let models = [Tiny::default().write(), Tiny::default().draft().write()];
        Self { etcd: Self::run_etcd(&urls, &data).await, urls, data, models }
    }

    async fn run_etcd([client, peer]: &[String; 2], data: &TempDir) -> Child {
        let mut etcd = Command::new("etcd");
        etcd.args(["--data-dir", path(data), "--initial-cluster", &format!("default={peer}")])
            .args(["--listen-client-urls", client, "--advertise-client-urls", client])
            .args(["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer])
            .env("ETCD_UNSUPPORTED_ARCH", if cfg!(target_arch = "aarch64") { "arm64" } else { "" });
        let log = tempfile::NamedTempFile::new().unwrap();
        let child = etcd.stderr(log.reopen().unwrap()).kill_on_drop(true).spawn();
        let child = child.expect("etcd is not on PATH; `make test` provides it");
        for _ in 0..10 {
            if Placement::etcd(std::slice::from_ref(client), "default").await.is_ok() {
                return child;
            }
        }
        panic!("etcd did not start: {}", std::fs::read_to_string(log.path()).unwrap());
    }

    async fn router(&self, cluster: &str) -> (Server, Client) {
        let args =
            ["router", "--etcd", &self.urls[0], "--cluster", cluster, "--grpc", "127.0.0.1:0"];
        let server = Server::start(tandem(&args)).await;
        let client = Client::connect(&server.address).await;
        (server, client)
    }

    async fn node(&self, role: &str) -> Server {
        self.node_with(role, &[]).await
    }

    async fn node_with(&self, role: &str, flags: &[&str]) -> Server {
        let mut node = tandem(&["node", "--role", role, "--etcd", &self.urls[0], "--threads", "1"]);
        node.args(["--model", path(&self.models[0]), "--draft", path(&self.models[1])]);
        node.args(flags);
        Server::start(node).await
    }

    /// Waits until etcd lists exactly these nodes.
    async fn lists(&self, nodes: &[&Server]) {
        let want: BTreeSet<_> = nodes.iter().map(|node| &node.address).collect();
        let mut members = Placement::etcd(&self.urls[..1], "default").await.unwrap().watch();
        let is_right = |members: &Members| want == members.values().map(|m| &m.address).collect();
        tokio::time::timeout(HANG, members.wait_for(is_right)).await.unwrap().unwrap();
    }
}

fn requests(salt: u64) -> Vec<GenerateRequest> {
    (0..24).map(|i| sampled(random_ids(20 + 9 * i as usize, salt + i), 60, i)).collect()
}

fn answers(responses: &[GenerateResponse]) -> Vec<Vec<(u32, u32)>> {
    responses.iter().map(|response| bits(&response.tokens)).collect()
}

/// The addresses of the nodes that served `responses`.
async fn served_by(client: &Client, responses: &[GenerateResponse]) -> BTreeSet<String> {
    let ends = responses.iter().map(|response| response.finished.as_ref().unwrap());
    let ids: BTreeSet<_> = ends.flat_map(|end| [&end.prefill_node, &end.decode_node]).collect();
    client
        .nodes()
        .await
        .into_iter()
        .filter(|node| ids.contains(&node.id))
        .map(|node| node.address)
        .collect()
}

async fn signal(server: &Server, name: &str) {
    let mut kill = Command::new("sh");
    kill.args(["-c", &format!("kill -{name} {}", server.child.id().unwrap())]);
    succeed(kill).await;
}

#[tokio::test]
async fn two_prefill_and_two_decode_nodes_serve_concurrent_clients_and_later_nodes_get_work() {
    let site = Site::start().await;
    let (router, client) = site.router("default").await;
    let (_other_router, other_cluster) = site.router("other").await;
    let mut nodes = Vec::new();
    for role in ["prefill", "prefill", "decode", "decode"] {
        nodes.push(site.node(role).await);
    }
    client.wait_until("four nodes have joined", |nodes| nodes.len() == 4).await;
    let addresses =
        |nodes: &[Server]| BTreeSet::from_iter(nodes.iter().map(|node| node.address.clone()));

    let (ours, theirs, second) =
        (requests(0), requests(100), Client::connect(&router.address).await);
    let (ours, theirs) = tokio::join!(client.generate_all(&ours), second.generate_all(&theirs));
    let responses = [ours, theirs].concat();
    assert_eq!(served_by(&client, &responses).await, addresses(&nodes));
    assert!(responses.iter().all(|r| r.finished.as_ref().unwrap().figures.unwrap().kv_bytes > 0));
    client.wait_until_idle(2 * 48).await;

    let up = ["up", "--prefill", "0", "--draft", "none", "--grpc", "127.0.0.1:0", "--model"];
    let plain = Server::start(tandem(&[&up[..], &[path(&site.models[0])]].concat())).await;
    let plain = Client::connect(&plain.address).await;
    for (request, got) in [requests(0), requests(100)].concat().into_iter().zip(answers(&responses))
    {
        assert_eq!(got, bits(&plain.generate(request).await.tokens));
    }

    nodes.extend([site.node("prefill").await, site.node("decode").await]);
    client.wait_until("six nodes have joined", |nodes| nodes.len() == 6).await;
    let responses = client.generate_all(&requests(200)).await;
    assert!(served_by(&client, &responses).await.is_superset(&addresses(&nodes[4..])));
    assert!(other_cluster.nodes().await.is_empty());
}

#[tokio::test]
async fn nodes_that_stop_die_or_freeze_are_dropped_and_requests_go_on() {
    let site = Site::start().await;
    let (_router, client) = site.router("default").await;
    let (frozen, mut stopped) = (site.node("prefill").await, site.node("prefill").await);
    let (mut killed, survivor) = (site.node("decode").await, site.node("decode").await);
    client.wait_until("four nodes have joined", |nodes| nodes.len() == 4).await;
    let want = answers(&client.generate_all(&requests(0)).await);

    signal(&stopped, "TERM").await;
    assert!(tokio::time::timeout(HANG, stopped.child.wait()).await.unwrap().unwrap().success());
    signal(&frozen, "STOP").await;
    killed.child.kill().await.unwrap();
    assert_eq!(answers(&client.generate_all(&requests(0)).await), want);
    client.wait_until("one node is left", |nodes| nodes.len() == 1).await;
    client.wait_until_idle(24).await;
    site.lists(&[&survivor]).await;

    signal(&frozen, "CONT").await;
    site.lists(&[&survivor, &frozen]).await;
    client.wait_until("the thawed node is back", |nodes| nodes.len() == 2).await;
    client.wait_until_idle(24).await;
}

#[tokio::test]
async fn serving_goes_on_without_etcd_and_an_emptied_etcd_is_filled_again() {
    let mut site = Site::start().await;
    let decode = site.node("decode").await;
    let (_router, client) = site.router("default").await;
    client.wait_until("the node has joined", |nodes| nodes.len() == 1).await;

    site.etcd.kill().await.unwrap();
    tokio::time::sleep(Duration::from_secs(1)).await;
    let want = answers(&client.generate_all(&requests(0)).await);

    site.data = TempDir::new().unwrap();
    site.etcd = Site::run_etcd(&site.urls, &site.data).await;
    let prefill = site.node("prefill").await;
    site.lists(&[&decode, &prefill]).await;
    client.wait_until("the new node has joined", |nodes| nodes.len() == 2).await;
    assert_eq!(answers(&client.generate_all(&requests(0)).await), want);
}

#[tokio::test]
async fn status_and_metrics_name_the_transport_of_each_pair() {
    let (site, [http]) = (Site::start().await, free_addresses());
    let (router, client) = site.router("default").await;
    let _prefill = site.node_with("prefill", &["--http", &http, "--tcp-connections", "2"]).await;
    let _decode = site.node_with("decode", &["--transport", "tcp"]).await;
    client.wait_until("both have joined", |nodes| nodes.len() == 2).await;
    client.generate(sampled(random_ids(33, 1), 2, 1)).await;
    let nodes = client.wait_until_idle(2).await;
    let (decode, prefill) = (&nodes[0].id, &nodes[1].id);

    let (table, _) = succeed(tandem(&["status", "--router", &router.address])).await;
    assert!(table.contains(&format!("{prefill} to {decode}: 20.0 KiB by tcp")), "{table}");
    for (route, want) in [
        ("health", "200 OK".into()),
        ("metrics", format!("tandem_kv_transport{{peer=\"{decode}\",transport=\"tcp\"}} 1\n")),
        ("metrics", format!("tandem_kv_sent_bytes_total{{peer=\"{decode}\"}} 20480\n")),
    ] {
        let mut stream = tokio::net::TcpStream::connect(&http).await.unwrap();
        stream.write_all(format!("GET /{route} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        assert!(answer.contains(&want), "{answer}");
    }
}
