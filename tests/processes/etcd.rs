//! Routers and nodes as separate processes that find each other through a real etcd.

use std::collections::BTreeSet;
use std::time::Duration;

use serde_json::{Value, json};
use tandem_placement::{Claim, Placement, View};
use tandem_proto::v1::{GenerateRequest, GenerateResponse};
use tandem_tests::client::{Client, HANG, bits, random_ids, sampled};
use tandem_tests::etcd::{free_addresses, run_etcd};
use tandem_tests::http::Http;
use tandem_tests::process::{Server, signal};
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

use crate::{path, succeed, tandem};

/// An etcd with an empty store, and the models that its cluster serves.
pub struct Site {
    pub etcd: Child,
    pub urls: [String; 2],
    data: TempDir,
    pub models: [TempDir; 2],
}

impl Site {
    pub async fn start() -> Self {
        let urls = free_addresses().map(|address| format!("http://{address}"));
        let data = TempDir::new().unwrap();
        let models = [Tiny::default().write(), Tiny::default().draft().write()];
        Self { etcd: run_etcd(&urls, &data).await, urls, data, models }
    }

    pub async fn router(&self, cluster: &str) -> (Server, Client) {
        let args =
            ["router", "--etcd", &self.urls[0], "--cluster", cluster, "--grpc", "127.0.0.1:0"];
        let server = Server::start(tandem(&args)).await;
        let client = Client::connect(&server.address).await;
        (server, client)
    }

    async fn node(&self, role: &str) -> Server {
        self.node_with(role, &[]).await
    }

    pub async fn node_with(&self, role: &str, flags: &[&str]) -> Server {
        Server::start(self.node_command(role, flags)).await
    }

    pub fn node_command(&self, role: &str, flags: &[&str]) -> Command {
        let mut node = tandem(&["node", "--role", role, "--etcd", &self.urls[0], "--threads", "1"]);
        node.args(["--model", path(&self.models[0]), "--draft", path(&self.models[1])]);
        node.args(flags);
        node
    }

    /// Waits until etcd lists exactly these nodes.
    pub async fn lists(&self, nodes: &[&Server]) {
        let want: BTreeSet<_> = nodes.iter().map(|node| &node.address).collect();
        let mut members =
            Placement::etcd(&self.urls[..1], "default").await.unwrap().watch_members();
        let is_right = |view: &View| want == view.members.values().map(|m| &m.address).collect();
        tokio::time::timeout(HANG, members.wait_for(is_right)).await.unwrap().unwrap();
    }
}

pub fn requests(salt: u64) -> Vec<GenerateRequest> {
    (0..24).map(|i| sampled(random_ids(20 + 9 * i as usize, salt + i), 60, i)).collect()
}

pub fn answers(responses: &[GenerateResponse]) -> Vec<Vec<(u32, u32)>> {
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

    let ours = requests(0);
    let theirs = requests(100);
    let second = Client::connect(&router.address).await;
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
    let frozen = site.node("prefill").await;
    let mut stopped = site.node("prefill").await;
    let mut killed = site.node("decode").await;
    let survivor = site.node("decode").await;
    client.wait_until("four nodes have joined", |nodes| nodes.len() == 4).await;
    let want = answers(&client.generate_all(&requests(0)).await);

    signal(&stopped.child, "TERM").await;
    assert!(tokio::time::timeout(HANG, stopped.child.wait()).await.unwrap().unwrap().success());
    signal(&frozen.child, "STOP").await;
    killed.child.kill().await.unwrap();
    assert_eq!(answers(&client.generate_all(&requests(0)).await), want);
    client.wait_until("one node is left", |nodes| nodes.len() == 1).await;
    client.wait_until_idle(24).await;
    site.lists(&[&survivor]).await;

    signal(&frozen.child, "CONT").await;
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
    site.etcd = run_etcd(&site.urls, &site.data).await;
    let prefill = site.node("prefill").await;
    site.lists(&[&decode, &prefill]).await;
    client.wait_until("the new node has joined", |nodes| nodes.len() == 2).await;
    assert_eq!(answers(&client.generate_all(&requests(0)).await), want);
}

#[tokio::test]
async fn status_and_metrics_name_the_transport_of_each_pair() {
    let site = Site::start().await;
    let [http] = free_addresses();
    let (router, client) = site.router("default").await;
    let _prefill = site
        .node_with(
            "prefill",
            &["--http", &http, "--tcp-connections", "2", "--draft-time-share", "1"],
        )
        .await;
    let _decode = site.node_with("decode", &["--transport", "tcp"]).await;
    client.wait_until("both have joined", |nodes| nodes.len() == 2).await;
    client.generate(sampled(random_ids(33, 1), 2, 1)).await;
    let nodes = client.wait_until_idle(2).await;
    let decode = &nodes[0].id;
    let prefill = &nodes[1].id;

    let (table, _) = succeed(tandem(&["status", "--router", &router.address])).await;
    assert!(table.contains(&format!("{prefill} to {decode}: 20.0 KiB by tcp")), "{table}");
    let own = format!("model=\"{}\",node_id=\"{prefill}\",role=\"prefill\"", nodes[1].model);
    for (route, want) in [
        ("health", "200 OK".into()),
        (
            "metrics",
            format!("tandem_kv_transport{{{own},peer=\"{decode}\",transport=\"tcp\"}} 1\n"),
        ),
        ("metrics", format!("tandem_kv_sent_bytes_total{{{own},peer=\"{decode}\"}} 20480\n")),
    ] {
        let mut stream = tokio::net::TcpStream::connect(&http).await.unwrap();
        stream.write_all(format!("GET /{route} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        assert!(answer.contains(&want), "{answer}");
    }
}

#[tokio::test]
async fn one_router_serves_several_models_each_with_its_own_names_context_and_template() {
    let site = Site::start().await;
    let (router, client) = site.router("default").await;
    let template = site.data.path().join("mine.jinja");
    std::fs::write(&template, "\u{feff}Q: {{ messages[0].content }}\r\nA:\r\n").unwrap();
    let mut second = tandem(&[
        "node",
        "--role",
        "decode",
        "--etcd",
        &site.urls[0],
        "--model",
        path(&site.models[1]),
    ]);
    second
        .args(["--served-model-name", "b,c", "--max-model-len", "99", "--chat-template"])
        .arg(&template);
    let _nodes = [
        site.node_with("decode", &["--served-model-name", "a"]).await,
        Server::start(second).await,
    ];
    let nodes = client.wait_until("both have joined", |nodes| nodes.len() == 2).await;

    let http = Http::new(&router.http);
    let listed = http.get("/v1/models").await.1["data"].take();
    let listed = Value::from_iter(
        listed.as_array().unwrap().iter().map(|m| json!([m["id"], m["max_model_len"]])),
    );
    assert_eq!(listed, json!([["a", 512], ["b", 99], ["c", 99]]));
    let ask = |model: &str| json!({"model": model, "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": true});
    for (asked, name, prompt, context) in [("a", "a", 20, 512), ("c", "b", 8, 99)] {
        let answer = http.post("/v1/chat/completions", &ask(asked)).await;
        let node = nodes.iter().find(|node| node.model == name).unwrap();
        let got = [
            &answer["model"],
            &answer["choices"][0]["tandem"]["decode_node"],
            &answer["usage"]["prompt_tokens"],
            &answer["usage"]["total_tokens"],
        ];
        assert_eq!(json!(got), json!([name, node.id, prompt, context]));
    }
    let (status, refusal) = http.try_post("/v1/chat/completions", &ask("")).await;
    assert!(status == 400 && refusal["error"]["message"].as_str().unwrap().ends_with("a, b, c"));
}

#[tokio::test]
async fn a_starting_node_learns_its_room_though_etcd_misses_a_call() {
    let site = Site::start().await;
    let placement = Placement::etcd(&site.urls[..1], "default").await.unwrap();
    signal(&site.etcd, "STOP").await;
    let thaw = async {
        placement.read().await.expect_err("etcd is frozen");
        signal(&site.etcd, "CONT").await;
    };
    let claim = Claim { device: "device".into(), capacity: 1000, ..Claim::default() };
    let (room, ()) = tokio::join!(placement.room(&claim), thaw);
    assert_eq!(room.unwrap(), 1000);
}
