//! Requests that overflow a small pool, and what tests look at in the tiers below it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tandem_proto::v1::{GenerateRequest, GenerateResponse, KvTier};

use crate::client::{Client, bits, random_ids, sampled};

/// The tokens of each of the [`requests`] that a cache can give.
pub const REUSABLE: u32 = 96;

/// One request for each seed. With its answer, each fills seven blocks.
pub fn requests(seeds: std::ops::Range<u64>) -> Vec<GenerateRequest> {
    let request = |seed| sampled(random_ids(REUSABLE as usize + 8, seed), 12, seed);
    seeds.map(|seed| GenerateRequest { top_logprobs: 3, ..request(seed) }).collect()
}

/// Some answers, and how they came about.
#[derive(Debug, Default)]
pub struct Round {
    /// The tokens and log-probabilities of each.
    pub bits: Vec<Vec<(u32, u32)>>,
    /// The prompt tokens that were not computed for each.
    pub cached: Vec<u32>,
}

impl Round {
    /// Notes an answer.
    pub fn push(&mut self, response: &GenerateResponse) {
        self.bits.push(bits(&response.tokens));
        self.cached.push(response.finished.as_ref().unwrap().figures.unwrap().cached_tokens);
    }

    /// Sends the requests one after another.
    pub async fn of(client: &Client, requests: &[GenerateRequest]) -> Self {
        let mut round = Self::default();
        for request in requests {
            round.push(&client.generate(request.clone()).await);
        }
        round
    }
}

/// The first node's tier of this name, once `holds` is true of it.
pub async fn wait_for_tier(client: &Client, name: &str, holds: impl Fn(&KvTier) -> bool) -> KvTier {
    let find = |tiers: &[KvTier]| tiers.iter().find(|it| it.name == name && holds(it)).cloned();
    let what = format!("the {name} tier is as expected");
    let nodes = client.wait_until(&what, |nodes| find(&nodes[0].kv_tiers).is_some()).await;
    find(&nodes[0].kv_tiers).unwrap()
}

/// Where a node keeps its files under a `--kv-disk`.
pub fn node_folder(disk: &Path, node: usize) -> PathBuf {
    disk.join(format!("tandem-kv/node-{node}"))
}

/// A path and all that is under it, in the order of names. It follows no link.
pub fn walk(path: &Path) -> Vec<PathBuf> {
    let mut paths = vec![path.to_owned()];
    if path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
        paths.extend(std::fs::read_dir(path).unwrap().flat_map(|it| walk(&it.unwrap().path())));
    }
    paths.sort();
    paths
}

/// The paths under a folder that have this extension: `kv` for blocks, `tmp` for those being written.
pub fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = walk(folder).into_iter();
    paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

/// What Tandem takes of the filesystem under a `--kv-disk`, as `du` counts it.
pub fn allocated_bytes(disk: &Path) -> u64 {
    let paths = walk(&disk.join("tandem-kv"));
    paths.iter().flat_map(|path| path.symlink_metadata()).map(|it| it.blocks() * 512).sum()
}
