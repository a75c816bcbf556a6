//! Shows that a handoff sends nothing that was in the prefill node's pool before its request.

use std::sync::Arc;

use tandem_domain::{BlockId, Blocks, Role};
use tandem_engine::LoadedModels;
use tandem_kernels::{KvStore, Ops};
use tandem_node::{Node, Settings};
use tandem_transfer::Transports;

use crate::client::{greedy, random_ids};
use crate::cluster::{Cluster, port};

const SETTINGS: Settings = Settings::untimed(Blocks(12), 24, 2);
/// All but a prompt's last token move: into a block's first slot, its last but one, and its last.
const PROMPT_TOKENS: [usize; 3] = [2, 32, 33];

fn stores(node: &Node) -> impl Iterator<Item = &dyn KvStore> {
    node.transfer_engine().stores()
}

fn all_blocks(store: &dyn KvStore) -> Vec<BlockId> {
    (0..store.shape().blocks.0).map(|block| BlockId(block as _)).collect()
}

fn fill(node: &Node, byte: u8) {
    for store in stores(node) {
        let blocks = all_blocks(store);
        let pages = vec![byte; blocks.len() * store.page_bytes()];
        (0..store.shape().layers).for_each(|layer| store.write(layer, &blocks, &pages).unwrap());
    }
}

fn dump(node: &Node) -> Vec<u8> {
    let mut bytes = Vec::new();
    for store in stores(node) {
        let blocks = all_blocks(store);
        let mut pages = vec![0; blocks.len() * store.page_bytes()];
        for layer in 0..store.shape().layers {
            store.read(layer, &blocks, &mut pages).unwrap();
            bytes.extend(&pages);
        }
    }
    bytes
}

/// Hands the same prompts off from pools that were filled with two different bytes. What is sent lands
/// in the decode node's pool, so the two of those have to be equal. Both stacks need a draft model.
pub async fn assert_none_arrives<B: Ops>(
    prefill: &Arc<LoadedModels<B>>,
    decode: &Arc<LoadedModels<B>>,
    transports: &Transports,
    transport: &str,
) {
    let mut sent = Vec::new();
    let mut arrived = Vec::new();
    for canary in [0x11, 0x22] {
        let mut cluster = Cluster::empty().await;
        cluster.transports = transports.clone();
        cluster.add(prefill, SETTINGS, Role::Prefill, port().await).await;
        cluster.add(decode, SETTINGS, Role::Decode, port().await).await;
        fill(&cluster.nodes[0], canary);
        fill(&cluster.nodes[1], 0);
        let mut pools = Vec::new();
        for (tokens, served) in PROMPT_TOKENS.into_iter().zip(1..) {
            let response = cluster.client.generate(greedy(random_ids(tokens, served), 1)).await;
            assert!(response.finished.unwrap().figures.unwrap().kv_bytes > 0);
            let nodes = cluster.client.wait_until_idle(2 * served).await;
            assert_eq!(nodes[1].links[0].transport, transport);
            pools.extend(dump(&cluster.nodes[1]));
        }
        arrived.push(pools);
        sent.push(dump(&cluster.nodes[0]));
    }
    assert!(sent[0] != sent[1], "the canaries were never in the prefill node's pool");
    let leaked = arrived[0].iter().zip(&arrived[1]).filter(|(one, other)| one != other).count();
    assert_eq!(leaked, 0, "bytes of the canary have arrived");
}
