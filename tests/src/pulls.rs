//! Makes a node pull from a chosen peer.

use tandem_proto::internal::node_client::NodeClient;
use tandem_proto::internal::{DecodeRequest, Handling, Source, decode_event};
use tandem_proto::v1::Sampling;
use tonic::transport::Channel;

use crate::client::bits;

/// Calls a node as a router would that names a `peer` for the prompt. Returns the cached tokens and
/// the answer.
pub async fn decode_with_peer(
    channel: Channel,
    node: &str,
    prompt: &[u32],
    salt: u8,
    peer: Option<(&str, &str)>,
) -> (u32, Vec<(u32, u32)>) {
    let source = peer.map(|(node, address)| Source {
        node: node.into(),
        address: address.into(),
        tokens: None,
    });
    let greedy =
        Sampling { top_p: Some(1.0), repetition_penalty: Some(1.0), ..Sampling::default() };
    let message = DecodeRequest {
        node: node.into(),
        prompt: prompt.into(),
        max_tokens: 1,
        sampling: Some(greedy),
        handling: Some(Handling { salt: vec![salt; 32], source, ..Handling::default() }),
        ..DecodeRequest::default()
    };
    let mut client = NodeClient::new(channel);
    let mut events = client.decode(message).await.unwrap().into_inner();
    loop {
        if let Some(decode_event::Event::Tokens(step)) =
            events.message().await.unwrap().unwrap().event
        {
            return (step.figures.unwrap().cached_tokens, bits(&step.tokens));
        }
    }
}
