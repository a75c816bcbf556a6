//! Clients that stop sending or reading, on both fronts.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, FuturesUnordered, StreamExt};
use serde_json::json;
use tandem_proto::internal::DecodeRequest;
use tandem_proto::v1::{FinishReason, GenerateRequest};
use tandem_router::{Disaggregate, Fronts};
use tandem_tests::client::{Client, HANG, chat, greedy};
use tandem_tests::cluster::{Cluster, SETTINGS};
use tandem_tests::scripted::{END, Scripted, Steps, assets, step};
use tandem_tests::tiny::Tiny;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

const PATIENCE: Duration = Duration::from_secs(1);

async fn cluster(
    patience: Duration,
    script: impl Fn(DecodeRequest) -> Steps + Send + Sync + 'static,
) -> (Cluster, Scripted) {
    let change = |fronts| Fronts { idle_timeout: patience, body_timeout: patience, ..fronts };
    let text = assets(None).await;
    Scripted::join(Cluster::fronted(Disaggregate::Never.into(), change).await, text, script).await
}

fn at_once(_: DecodeRequest) -> Steps {
    stream::iter([Ok(step(&[END], FinishReason::End))]).boxed()
}

fn head(length: usize) -> String {
    format!("POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n")
}

async fn send(address: &str, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(address).await.unwrap();
    // The router may close a connection that it has refused.
    let _ = stream.write_all(bytes).await;
    stream
}

/// What the router sends until it closes the connection.
async fn until_closed(mut stream: TcpStream) -> String {
    let mut answer = Vec::new();
    let _ = timeout(HANG, stream.read_to_end(&mut answer)).await.expect("it stays open");
    String::from_utf8_lossy(&answer).into()
}

/// Sends a gRPC message, and never ends the request.
async fn unfinished_call(client: Client, message: GenerateRequest) -> Status {
    let mut grpc = tonic::client::Grpc::new(client.0);
    grpc.ready().await.unwrap();
    let request = tonic::Request::new(stream::iter([message]).chain(stream::pending()));
    let path = "/tandem.v1.Inference/Generate".parse().unwrap();
    let call = grpc.client_streaming(request, path, tonic_prost::ProstCodec::<_, ()>::default());
    timeout(HANG, call).await.expect("it stays open").unwrap_err()
}

#[tokio::test]
async fn a_connection_whose_client_has_stopped_is_closed() {
    let (cluster, _node) = cluster(PATIENCE, at_once).await;
    let http = &cluster.http.address;
    let grpc = &cluster.grpc;
    let preface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    let cases = [
        (http, String::new(), ""),
        (grpc, String::new(), ""),
        (grpc, preface.into(), ""),
        (http, "POST /v1/completions HTTP/1.1\r\nhost: loc".into(), ""),
        (http, "GET /live HTTP/1.1\r\nhost: localhost\r\n\r\n".into(), "HTTP/1.1 200"),
        (http, head(100) + "{\"prompt\"", "HTTP/1.1 408"),
        (http, head(17 << 20), "HTTP/1.1 413"),
        (http, format!("GET /live HTTP/1.1\r\nx: {}", "a".repeat(40_000)), "HTTP/1.1 431"),
    ];
    let closings = cases.iter().map(async |(address, sent, want)| {
        let answer = until_closed(send(address, sent.as_bytes()).await).await;
        assert!(answer.starts_with(want), "{answer}");
    });
    let call = unfinished_call(cluster.client.clone(), greedy(chat("hi"), 1));
    let (_, status) = tokio::join!(futures_util::future::join_all(closings), call);
    assert_eq!(status.code(), Code::DeadlineExceeded, "{status}");
}

#[tokio::test]
async fn a_client_that_trickles_its_head_or_its_body_is_cut_off() {
    let (cluster, _node) = cluster(PATIENCE / 4, at_once).await;
    let trickle = async |start: String| {
        let mut stream = send(&cluster.http.address, start.as_bytes()).await;
        while stream.write_all(b" ").await.is_ok() {
            sleep(PATIENCE / 20).await;
        }
    };
    let both =
        async { tokio::join!(trickle("GET /live HTTP/1.1\r\nx:".into()), trickle(head(1 << 20))) };
    timeout(HANG, both).await.expect("one stays open");
}

#[tokio::test]
async fn an_answer_may_take_longer_than_a_connection_may_be_idle() {
    let late = |request| {
        stream::once(sleep(4 * PATIENCE))
            .flat_map(move |()| at_once(DecodeRequest::clone(&request)))
            .boxed()
    };
    let (cluster, _node) = cluster(PATIENCE, late).await;
    let body = json!({"prompt": "hi"});
    let (answer, response) = tokio::join!(
        cluster.http.post("/v1/completions", &body),
        cluster.client.generate(greedy(chat("hi"), 5))
    );
    assert_eq!(answer["choices"][0]["finish_reason"], "stop");
    assert_eq!(response.finished.unwrap().reason(), FinishReason::End);
}

#[tokio::test]
async fn a_client_that_reads_nothing_loses_its_answer() {
    let (started, mut answers) = tokio::sync::mpsc::unbounded_channel();
    let endless = move |_| {
        let (held, dropped) = tokio::sync::oneshot::channel::<()>();
        started.send(dropped).unwrap();
        let held = Arc::new(held);
        let steps = stream::repeat(Ok(step(&[1000; 64], FinishReason::Unspecified)));
        steps.inspect(move |_| _ = &held).boxed()
    };
    let (cluster, _node) = cluster(PATIENCE, endless).await;
    let body =
        json!({"prompt": "hi", "stream": true, "logprobs": 0, "max_tokens": 100_000}).to_string();
    let _unread = send(&cluster.http.address, (head(body.len()) + &body).as_bytes()).await;
    let dropped = timeout(HANG, answers.recv()).await.unwrap().unwrap();
    timeout(HANG, dropped).await.expect("the node still works on it").unwrap_err();
}

/// Asks for thousands of responses on one connection, leaves no room for their bodies, and waits for its end.
async fn pile_up_responses(address: String) {
    let socket = TcpStream::connect(&address).await.unwrap();
    let handshake = h2::client::Builder::new().initial_window_size(0).handshake::<_, &[u8]>(socket);
    let (mut client, connection) = handshake.await.unwrap();
    let request = || axum::http::Request::get(format!("http://{address}/live")).body(()).unwrap();
    let mut unread = Vec::new();
    let ask = async {
        while unread.len() < 4000
            && std::future::poll_fn(|context| client.poll_ready(context)).await.is_ok()
        {
            unread.extend(client.send_request(request(), true));
        }
    };
    let _ = tokio::join!(connection, ask);
}

#[tokio::test]
async fn of_connections_that_pile_up_unread_responses_one_is_closed() {
    let (cluster, _node) = cluster(10 * HANG, at_once).await;
    let piles = (0..10).map(|_| pile_up_responses(cluster.http.address.clone()));
    let mut piles = tokio::task::JoinSet::from_iter(piles);
    timeout(HANG, piles.join_next()).await.expect("all stay open").unwrap().unwrap();
    // The node shares this thread, and on a busy machine may have missed its pings.
    cluster.router.wait_for_nodes(1).await;
    cluster.http.post("/v1/completions", &json!({"prompt": "hi"})).await;
}

#[tokio::test]
async fn a_burst_of_small_requests_on_one_connection_is_served() {
    let (cluster, _node) = cluster(10 * HANG, at_once).await;
    let socket = TcpStream::connect(&cluster.grpc).await.unwrap();
    let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let url = format!("http://{}/tandem.v1.Inference/ListModels", cluster.grpc);
    let mut calls = Vec::new();
    for _ in 0..5000 {
        client = timeout(HANG, client.ready()).await.expect("it takes no more calls").unwrap();
        let request = axum::http::Request::post(&url).header("content-type", "application/grpc");
        calls.push(client.send_request(request.body(()).unwrap(), false).unwrap());
    }
    // As tonic does, it sends the message and then the end. Nothing else runs until all are queued.
    for (_, body) in &mut calls {
        body.send_data(vec![0; 5].into(), false).unwrap();
        body.send_data(Default::default(), true).unwrap();
    }
    for (response, _) in calls {
        let response = timeout(HANG, response).await.unwrap().unwrap();
        assert_eq!(response.headers().get("grpc-status"), None);
    }
}

#[tokio::test]
async fn a_node_closes_a_connection_that_stops_within_its_opening() {
    let cluster = Cluster::plain(Tiny::default().write().path(), SETTINGS).await;
    let address = &cluster.nodes[0].member().address;
    let openings = ["", "P", "PRI * HTTP/2.0\r\n", "T"];
    let closings =
        openings.map(async |sent| until_closed(send(address, sent.as_bytes()).await).await);
    futures_util::future::join_all(closings).await;
}

#[tokio::test]
async fn unfinished_bodies_push_each_other_out_and_leave_room_for_other_requests() {
    // Twenty of these are more than the router holds, and none of them is timed out.
    const BYTES: usize = 9 << 20;
    let (cluster, _node) = cluster(10 * HANG, at_once).await;
    let body = head(BYTES + 1) + &" ".repeat(BYTES);
    let mut responses = FuturesUnordered::new();
    for _ in 0..20 {
        let mut stream = send(&cluster.http.address, body.as_bytes()).await;
        responses.push(async move {
            let mut start = [0; 12];
            stream.read_exact(&mut start).await.map(|_| start).unwrap()
        });
    }
    let refused = responses.by_ref().take(8).collect::<Vec<_>>();
    assert_eq!(timeout(HANG, refused).await.unwrap(), [*b"HTTP/1.1 429"; 8]);

    let large = GenerateRequest { cache_salt: "a".repeat(BYTES), ..greedy(chat("hi"), 1) };
    let calls =
        (0..14).map(|_| tokio::spawn(unfinished_call(cluster.client.clone(), large.clone())));
    let first = FuturesUnordered::from_iter(calls).next().await.unwrap().unwrap();
    assert_eq!(first.code(), Code::ResourceExhausted, "{first}");

    cluster.http.post("/v1/completions", &json!({"prompt": "hi"})).await;
    cluster.client.generate(greedy(chat("hi"), 1)).await;
}
