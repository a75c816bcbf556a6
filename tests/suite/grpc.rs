//! What gRPC clients rely on beyond the messages: deadlines, health and the details of errors.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::inference_client::InferenceClient;
use tandem_proto::v1::{Chat, GenerateRequest, Message};
use tandem_tests::client::{HANG, chat, greedy};
use tandem_tests::cluster::Cluster;
use tandem_tests::scripted::{Scripted, assets};
use tonic::{Code, Response};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

#[tokio::test]
async fn a_message_of_another_type_is_the_clients_fault() {
    let cluster = Cluster::empty().await;
    let mut grpc = tonic::client::Grpc::new(cluster.client.0.clone());
    grpc.ready().await.unwrap();
    let path = "/tandem.v1.Inference/Generate".parse().unwrap();
    let codec = tonic_prost::ProstCodec::<u32, ()>::default();
    let status = grpc.unary(tonic::Request::new(7), path, codec).await.unwrap_err();
    assert!(
        status.code() == Code::InvalidArgument && status.message().contains("tandem.proto"),
        "{status}"
    );
}

#[tokio::test]
async fn a_stream_ends_at_its_deadline_and_lets_go_of_its_node() {
    let held = Arc::new(());
    let weak = Arc::downgrade(&held);
    let script = move |_| {
        let held = weak.upgrade();
        stream::pending().inspect(move |_| _ = &held).boxed()
    };
    let (cluster, _node) = Scripted::cluster(assets(None).await, script).await;
    let mut client = InferenceClient::new(cluster.client.0.clone());
    let mut patience = Duration::from_millis(200);
    // This client enforces a deadline only until the stream opens, so the rest is the router's doing.
    let mut stream = loop {
        let mut request = tonic::Request::new(greedy(chat("hi"), 5));
        request.set_timeout(patience);
        if let Ok(mut stream) = client.generate_stream(request).await.map(Response::into_inner)
            && stream.message().await.is_ok()
        {
            break stream;
        }
        patience *= 2;
        assert!(patience < HANG);
    };
    let ended = tokio::time::timeout(2 * HANG, stream.message()).await.unwrap();
    assert_eq!(ended.unwrap_err().code(), Code::DeadlineExceeded);
    let released = async {
        while Arc::strong_count(&held) > 1 {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(HANG, released).await.unwrap();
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
