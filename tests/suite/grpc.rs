//! What gRPC clients rely on beyond the messages: deadlines, health and the details of errors.

use std::time::Duration;

use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::inference_client::InferenceClient;
use tandem_proto::v1::{Chat, GenerateRequest, Message};
use tandem_tests::client::{HANG, chat, greedy, random_ids};
use tandem_tests::cluster::Cluster;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

#[tokio::test]
async fn a_stream_ends_at_its_deadline_and_frees_its_blocks() {
    let cluster = Cluster::slow().await;
    let mut request = tonic::Request::new(greedy(random_ids(20, 1), 29_000));
    request.set_timeout(Duration::from_secs(1));
    // This client enforces a deadline only until the stream opens, so the rest is the router's doing.
    let mut client = InferenceClient::new(cluster.client.0.clone());
    let mut stream = client.generate_stream(request).await.unwrap().into_inner();
    let status = loop {
        match stream.message().await {
            Ok(event) => assert!(event.is_some()),
            Err(status) => break status,
        }
    };
    assert_eq!(status.code(), Code::DeadlineExceeded);
    assert!(cluster.client.wait_until_idle(1).await[0].totals.unwrap().generated_tokens < 29_000);
}

#[tokio::test]
async fn health_is_serving_while_there_is_a_decode_node() {
    let mut cluster = Cluster::slow().await;
    let ask = HealthCheckRequest { service: "tandem.v1.Inference".into() };
    let mut changes =
        HealthClient::new(cluster.client.0.clone()).watch(ask).await.unwrap().into_inner();
    for want in [ServingStatus::Serving, ServingStatus::NotServing] {
        let reached = async { while changes.message().await.unwrap().unwrap().status() != want {} };
        tokio::time::timeout(HANG, reached).await.unwrap();
        cluster.nodes.pop().unwrap().stop().await;
    }
}

#[tokio::test]
async fn a_refusal_names_its_field_and_sizes_are_bounded() {
    let cluster = Cluster::slow().await;
    let crowd = Chat { messages: vec![Message::default(); 300_000], ..Default::default() };
    for (request, code, param) in [
        (
            GenerateRequest { n: Some(129), ..greedy(chat("hi"), 1) },
            Code::InvalidArgument,
            Some("n"),
        ),
        (
            GenerateRequest { model: "é".repeat(99_999), ..greedy(chat("hi"), 1) },
            Code::NotFound,
            Some("model"),
        ),
        (greedy(Prompt::Chat(crowd), 1), Code::OutOfRange, None),
        (greedy(Prompt::Text("a".repeat(17 << 20)), 1), Code::OutOfRange, None),
    ] {
        let status = cluster.client.try_generate(request).await.unwrap_err();
        assert_eq!(
            (status.code(), status.metadata().get("tandem-param").map(|p| p.to_str().unwrap())),
            (code, param),
            "{status}"
        );
    }
}
