//! What the Gateway API's endpoint picker reads from a router that has keys.
//!
//! The picker is not run. [`scrape`] follows its rules: a GET with no credential, any status but 200 is a
//! failure, the first series of each name counts, and a missing name is an error.

use std::time::{Duration, Instant};

use serde_json::json;
use tandem_tests::client::HANG;
use tandem_tests::http::Http;
use tandem_tests::process::Server;
use tandem_tests::tiny::Tiny;
use tempfile::TempDir;
use tokio::task::JoinHandle;

use crate::etcd::Site;
use crate::{path, tandem};

const KEY: &str = "sesame";

#[derive(Debug, PartialEq)]
struct Load {
    waiting: f64,
    running: f64,
    kv_usage: f64,
    block_size: u64,
    num_gpu_blocks: u64,
}

async fn get(router: &Server, route: &str, key: Option<&str>) -> (u16, String) {
    let mut request = Http::new(&router.http).request("GET", route);
    if let Some(key) = key {
        request = request.bearer_auth(key);
    }
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.text().await.unwrap())
}

fn first_series<'a>(page: &'a str, name: &str) -> &'a str {
    // The picker reads a series that is neither gauge nor counter as 0.
    assert!(page.contains(&format!("# TYPE {name} gauge\n")), "no gauge {name} in\n{page}");
    page.lines().find(|line| line.split([' ', '{']).next() == Some(name)).unwrap()
}

fn number_in_label(series: &str, label: &str) -> u64 {
    let (_, rest) = series.split_once(&format!("{label}=\"")).expect(series);
    rest.split('"').next().unwrap().parse().unwrap()
}

fn read_load(page: &str) -> Load {
    let value = |name| first_series(page, name).rsplit(' ').next().unwrap().parse().unwrap();
    let cache_config = first_series(page, "vllm:cache_config_info");
    Load {
        waiting: value("vllm:num_requests_waiting"),
        running: value("vllm:num_requests_running"),
        kv_usage: value("vllm:kv_cache_usage_perc"),
        block_size: number_in_label(cache_config, "block_size"),
        num_gpu_blocks: number_in_label(cache_config, "num_gpu_blocks"),
    }
}

async fn scrape(router: &Server) -> Load {
    let (status, page) = get(router, "/metrics/load", None).await;
    assert_eq!(status, 200, "{page}");
    read_load(&page)
}

async fn scrape_until(router: &Server, holds: impl Fn(&Load) -> bool) -> Load {
    let start = Instant::now();
    loop {
        let load = scrape(router).await;
        if holds(&load) {
            return load;
        }
        assert!(start.elapsed() < HANG, "the picker still reads {load:?}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

async fn router(site: &Site, flags: &[&str]) -> Server {
    let mut command = tandem(&["router", "--etcd", &site.urls[0], "--grpc", "127.0.0.1:0"]);
    command.args(["--api-key", KEY]).args(flags);
    Server::start(command).await
}

/// Computes one token a step, so that a long request lasts until it is cancelled.
async fn slow_node(site: &Site, model: &TempDir, name: &str) -> Server {
    let mut command = tandem(&["node", "--role", "decode", "--etcd", &site.urls[0]]);
    command.args(["--model", path(model), "--served-model-name", name, "--draft", "none"]);
    command.args(["--threads", "1", "--max-step-tokens", "1", "--kv-memory", "64MiB"]);
    Server::start(command).await
}

/// Aborting the task cancels the request.
fn send(router: &Server, model: &str, prompt_tokens: usize, max_tokens: usize) -> JoinHandle<()> {
    let prompt = vec![10; prompt_tokens];
    let body =
        json!({"model": model, "prompt": prompt, "max_tokens": max_tokens, "ignore_eos": true});
    let request = Http::new(&router.http).request("POST", "/v1/completions");
    let sent = request.bearer_auth(KEY).body(body.to_string()).send();
    tokio::spawn(async move { drop(sent.await) })
}

#[tokio::test]
async fn the_picker_reads_the_load_of_all_models_without_a_key() {
    let site = Site::start().await;
    let model = Tiny { context: 30_000, ..Tiny::default() }.write();
    let other_model = Tiny { context: 30_001, ..Tiny::default() }.write();
    let nodes =
        [slow_node(&site, &model, "alpha").await, slow_node(&site, &other_model, "beta").await];
    site.lists(&[&nodes[0], &nodes[1]]).await;
    let router = router(&site, &["--public-load-metrics"]).await;

    let one_model = read_load(&get(&router, "/metrics", Some(KEY)).await.1);
    assert!(one_model.num_gpu_blocks * one_model.block_size >= 30_000, "{one_model:?}");
    let idle = Load {
        waiting: 0.0,
        running: 0.0,
        kv_usage: 0.0,
        block_size: 16,
        num_gpu_blocks: 2 * one_model.num_gpu_blocks,
    };
    assert_eq!(scrape(&router).await, idle);

    let mut requests = vec![send(&router, "beta", 29_000, 1), send(&router, "beta", 29_000, 1)];
    let load = scrape_until(&router, |load| load.waiting == 2.0 && load.kv_usage > 0.0).await;
    assert!(load.running == 0.0 && load.kv_usage <= 1.0, "{load:?}");
    requests.push(send(&router, "alpha", 1, 29_000));
    scrape_until(&router, |load| load.waiting == 2.0 && load.running == 1.0).await;

    let (_, page) = get(&router, "/metrics/load", None).await;
    assert_eq!(page.lines().filter(|line| !line.starts_with('#')).count(), 4, "{page}");
    assert!(!page.contains("alpha") && !page.contains("beta"), "{page}");

    requests.iter().for_each(JoinHandle::abort);
    scrape_until(&router, |load| *load == idle).await;
}

#[tokio::test]
async fn load_metrics_need_a_key_unless_made_public_and_the_flag_opens_nothing_else() {
    let site = Site::start().await;
    let private = router(&site, &[]).await;
    assert_eq!(get(&private, "/metrics/load", None).await.0, 401);
    assert_eq!(get(&private, "/metrics/load", Some(KEY)).await.0, 200);

    let public = router(&site, &["--public-load-metrics"]).await;
    assert_eq!(scrape(&public).await.num_gpu_blocks, 0);
    for route in ["/metrics", "/metrics/", "/metrics/load/more", "/v1/models"] {
        assert_eq!(get(&public, route, None).await.0, 401, "{route}");
    }
}
