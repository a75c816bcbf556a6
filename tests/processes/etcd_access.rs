//! An etcd that has users, and one that has lost its leader.

use std::process::Stdio;
use std::time::Instant;

use etcd_client::Permission;
use tandem_placement::Placement;
use tandem_tests::client::{Client, HANG, greedy, random_ids};
use tandem_tests::etcd::{free_addresses, run_etcd};
use tandem_tests::process::Server;
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;
use tokio::process::Command;

use crate::{path, refuse, tandem};

#[tokio::test]
async fn a_cluster_works_as_one_of_etcds_users_also_after_its_tokens_have_lapsed() {
    let urls = free_addresses().map(|address| format!("http://{address}"));
    let data = TempDir::new().unwrap();
    let mut etcd = run_etcd(&urls, &data).await;
    let mut admin = etcd_client::Client::connect(&urls[..1], None).await.unwrap();
    for name in ["root", "tandem"] {
        admin.role_add(name).await.unwrap();
        admin.user_add(name, "sesame", None).await.unwrap();
        admin.user_grant_role(name, name).await.unwrap();
    }
    let own_keys = Permission::read_write("/tandem/default/").with_prefix();
    admin.role_grant_permission("tandem", own_keys).await.unwrap();
    admin.auth_enable().await.unwrap();

    let command = |args: &[&str], password: Option<&str>| {
        let mut command = tandem(&[args, &["--etcd", &urls[0], "--etcd-wait", "1m"]].concat());
        if let Some(password) = password {
            command.args(["--etcd-user", "tandem"]).env("TANDEM_ETCD_PASSWORD", password);
        }
        command
    };
    let router = ["router", "--grpc", "127.0.0.1:0"];
    let elsewhere = [&router[..], &["--cluster", "other"]].concat();
    for (args, password) in
        [(&router[..], None), (&router, Some("wrong")), (&elsewhere, Some("sesame"))]
    {
        refuse(command(args, password), "refuses access", "--etcd-user").await;
    }
    let model = Tiny::default().write();
    let node = |role| command(&["node", "--role", role, "--model", path(&model)], Some("sesame"));
    let router = Server::start(command(&router, Some("sesame"))).await;
    let _decode = Server::start(node("decode")).await;
    let client = Client::connect(&router.address).await;
    client.wait_until("the first has joined", |nodes| nodes.len() == 1).await;

    // A restart ends every token.
    etcd.kill().await.unwrap();
    let _etcd = member("default", &urls, &format!("default={}", urls[1]), &data).spawn().unwrap();
    let _prefill = Server::start(node("prefill")).await;
    client.wait_until("the second has joined", |nodes| nodes.len() == 2).await;
    let response = client.generate(greedy(random_ids(40, 1), 2)).await;
    assert!(!response.finished.unwrap().prefill_node.is_empty());
}

fn member(name: &str, [client, peer]: &[String; 2], cluster: &str, data: &TempDir) -> Command {
    let mut etcd = Command::new("etcd");
    etcd.args(["--name", name, "--data-dir", path(data), "--initial-cluster", cluster])
        .args(["--listen-client-urls", client, "--advertise-client-urls", client])
        .args(["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer])
        .env("ETCD_UNSUPPORTED_ARCH", if cfg!(target_arch = "aarch64") { "arm64" } else { "" });
    etcd.stderr(Stdio::null()).kill_on_drop(true);
    etcd
}

#[tokio::test]
async fn a_watch_on_a_member_without_a_leader_counts_as_lost() {
    let [a, b, c, d] = free_addresses().map(|address| format!("http://{address}"));
    let cluster = format!("ours={b},other={d}");
    let data = [(); 2].map(|()| TempDir::new().unwrap());
    let _ours = member("ours", &[a.clone(), b], &cluster, &data[0]).spawn().unwrap();
    let mut other = member("other", &[c, d], &cluster, &data[1]).spawn().unwrap();
    let start = Instant::now();
    let placement = loop {
        match Placement::etcd(std::slice::from_ref(&a), "default").await {
            Ok(placement) => break placement,
            Err(error) => assert!(start.elapsed() < HANG, "{error}"),
        }
    };
    let mut members = placement.watch_members();
    members.changed().await.unwrap();
    assert!(placement.is_in_touch());
    other.kill().await.unwrap();
    while placement.is_in_touch() {
        assert!(start.elapsed() < HANG, "the watch stays open and silent");
        tokio::time::sleep(HANG / 1000).await;
    }
}
