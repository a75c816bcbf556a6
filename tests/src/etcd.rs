//! A real etcd on loopback.

use tandem_placement::Placement;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use crate::process::path;

/// Addresses with ports below the range that the system hands out, so that no other test is given them
/// before they are used.
pub fn free_addresses<const N: usize>() -> [String; N] {
    let ports = (20_000..30_000).cycle().skip(fastrand::usize(..10_000)).take(1000);
    let mut free = ports.filter(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok());
    [(); N].map(|()| format!("127.0.0.1:{}", free.next().unwrap()))
}

/// Starts it with a client URL and a peer URL, and waits until it answers.
pub async fn run_etcd([client, peer]: &[String; 2], data: &TempDir) -> Child {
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
