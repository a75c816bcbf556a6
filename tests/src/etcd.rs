//! A real etcd on loopback.

use std::path::PathBuf;

use tandem_placement::{EtcdAccess, Placement};
use tandem_security::client_tls;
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
pub async fn run_etcd(urls: &[String; 2], data: &TempDir) -> Child {
    run_etcd_with(urls, data, None).await
}

/// Starts etcd, with mutual TLS if a CA, a certificate and its key are given.
pub async fn run_etcd_with(
    [client, peer]: &[String; 2],
    data: &TempDir,
    tls: Option<&[PathBuf; 3]>,
) -> Child {
    let mut etcd = Command::new("etcd");
    let tls = tls.map(|[ca, cert, key]| {
        etcd.arg("--client-cert-auth").arg("--trusted-ca-file").arg(ca);
        etcd.arg("--cert-file").arg(cert).arg("--key-file").arg(key);
        client_tls(Some(ca), Some((cert, key))).unwrap()
    });
    etcd.args(["--data-dir", path(data), "--initial-cluster", &format!("default={peer}")])
        .args(["--listen-client-urls", client, "--advertise-client-urls", client])
        .args(["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer])
        .env("ETCD_UNSUPPORTED_ARCH", if cfg!(target_arch = "aarch64") { "arm64" } else { "" });
    let log = tempfile::NamedTempFile::new().unwrap();
    let child = etcd.stderr(log.reopen().unwrap()).kill_on_drop(true).spawn();
    let child = child.expect("etcd is not on PATH; `make test` provides it");
    let access = EtcdAccess { tls, user: None };
    for _ in 0..10 {
        if Placement::etcd_with(std::slice::from_ref(client), "default", access.clone())
            .await
            .is_ok()
        {
            return child;
        }
    }
    panic!("etcd did not start: {}", std::fs::read_to_string(log.path()).unwrap());
}
