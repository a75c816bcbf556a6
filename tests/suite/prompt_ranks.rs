//! The rank of each scored prompt token.

use std::collections::BTreeSet;

use tandem_node::Settings;
use tandem_proto::v1::{GenerateRequest, Token};
use tandem_tests::client::{greedy, ids};
use tandem_tests::cluster::{Cluster, SETTINGS};
use tandem_tests::tiny::Tiny;

fn ranks(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.rank).collect()
}

#[tokio::test]
async fn a_prompt_tokens_rank_is_its_place_among_all_raw_logprobs() {
    // So few tokens that every log-probability is listed.
    let folder = Tiny { embeddings: 20, ..Tiny::default() }.write();
    let plain = Cluster::plain(folder.path(), SETTINGS).await;
    let scored =
        GenerateRequest { prompt_logprobs: true, ..greedy(ids((0..90).map(|at| at * 7 % 20)), 3) };
    let listed =
        plain.client.generate(GenerateRequest { top_logprobs: 20, ..scored.clone() }).await;
    let place = |token: &Token| token.top.iter().position(|listed| listed.id == token.id);
    let want =
        listed.prompt_logprobs.iter().map(|token| place(token).map_or(0, |at| at as u32 + 1));
    let want = Vec::from_iter(want);
    assert!(want[0] == 0 && BTreeSet::from_iter(&want).len() > 10, "{want:?}");
    assert_eq!(ranks(&listed.prompt_logprobs), want);
    assert_eq!(ranks(&listed.tokens), [0; 3]);

    // It needs no list, and neither a bias nor the size of a chunk changes it.
    let chunked =
        Cluster::drafting(folder.path(), Settings { max_step_tokens: 7, ..SETTINGS }).await;
    let biased = GenerateRequest { logit_bias: [(3, 50.0)].into(), ..scored };
    assert_eq!(ranks(&chunked.client.generate(biased).await.prompt_logprobs), want);
}
