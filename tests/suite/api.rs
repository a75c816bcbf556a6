//! `tandem.v1` as a client sees it.

use tandem_domain::{Blocks, Role};
use tandem_engine::Draft;
use tandem_node::Settings;
use tandem_proto::v1::generate_event::Event;
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::{Chat, FinishReason, GenerateRequest, Sampling};
use tandem_tests::client::{bits, chat, greedy, ids, random_ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS, cpu, load_models, port};
use tandem_tests::tiny::Tiny;
use tonic::Code;

async fn cluster(settings: Settings) -> Cluster {
    Cluster::drafting(Tiny::default().write().path(), settings).await
}

#[tokio::test]
async fn chat_text_and_ids_of_one_prompt_give_one_answer_streamed_or_whole() {
    let cluster = cluster(SETTINGS).await;
    let request = GenerateRequest {
        return_prompt_token_ids: true,
        top_logprobs: 2,
        ..sampled(chat("café"), 200, 3)
    };
    let whole = cluster.client.generate(request.clone()).await;
    let started = whole.started.clone().unwrap();
    for prompt in
        [Prompt::Text("<s>user: café\nassistant:".into()), ids(started.prompt_token_ids.clone())]
    {
        let same = cluster
            .client
            .generate(GenerateRequest { prompt: Some(prompt), ..request.clone() })
            .await;
        assert_eq!(bits(&same.tokens), bits(&whole.tokens));
    }

    let mut stream = cluster.client.stream(request).await;
    let mut events = Vec::new();
    while let Some(event) = stream.message().await.unwrap() {
        events.extend(event.event);
    }
    let [Event::Started(first), deltas @ .., Event::Finished(last)] = &events[..] else {
        panic!("{events:?}")
    };
    assert_eq!(
        (first, last.reason(), last.completion_tokens),
        (&started, FinishReason::Length, 200)
    );
    let mut text = String::new();
    let mut tokens = Vec::new();
    for event in deltas {
        let Event::Delta(delta) = event else { panic!("{event:?}") };
        text += &delta.text;
        tokens.extend(delta.tokens.clone());
    }
    assert_eq!((text, tokens), (whole.text, whole.tokens));
}

#[tokio::test]
async fn a_drawn_seed_is_reported_and_repeats_the_answer() {
    let cluster = cluster(SETTINGS).await;
    let request = GenerateRequest { seed: None, ..sampled(chat("hi"), 40, 0) };
    let answers = cluster.client.generate_all(&[request.clone(), request.clone()]).await;
    assert_ne!(answers[0].tokens, answers[1].tokens);
    let seed = Some(answers[0].started.as_ref().unwrap().seed);
    assert_eq!(
        cluster.client.generate(GenerateRequest { seed, ..request }).await.tokens,
        answers[0].tokens
    );
}

#[tokio::test]
async fn an_accepted_run_stops_at_a_stop_string_an_end_token_or_the_limit() {
    let cluster = cluster(SETTINGS).await;
    let request = sampled(chat("hi"), 400, 5);
    let full = cluster.client.generate(request.clone()).await;
    let is_plain = |window: &[tandem_proto::v1::Token]| window.iter().all(|token| token.id > 4);
    for (at, window) in full.tokens.windows(4).enumerate().filter(|(_, w)| is_plain(w)).take(12) {
        let stop: String = window.iter().map(|token| &*token.text).collect();
        let cut = cluster
            .client
            .generate(GenerateRequest { stop: vec![stop.clone()], ..request.clone() })
            .await;
        assert_eq!(
            (&*cut.text, &cut.tokens[..]),
            (full.text.split(&stop).next().unwrap(), &full.tokens[..at + 4])
        );
        let finished = cut.finished.unwrap();
        assert_eq!((finished.reason(), finished.stop), (FinishReason::Stop, stop));

        let short = GenerateRequest { max_tokens: Some(at as u32 + 1), ..request.clone() };
        assert_eq!(cluster.client.generate(short).await.tokens, full.tokens[..=at]);
    }
    let end = full.tokens.iter().position(|token| token.id == 1).expect("the end token comes up");
    let ended = cluster.client.generate(GenerateRequest { ignore_eos: false, ..request }).await;
    assert_eq!(
        (ended.finished.unwrap().reason(), &ended.tokens[..]),
        (FinishReason::End, &full.tokens[..=end])
    );
    assert!(!ended.text.contains("</s>"));
    cluster.client.wait_until_idle(2 * 26).await;
}

#[tokio::test]
async fn without_a_limit_an_answer_may_fill_the_context_or_the_pool() {
    for (blocks, room) in [(64, 512), (5, 80)] {
        let cluster = cluster(Settings { blocks: Blocks(blocks), ..SETTINGS }).await;
        let request = GenerateRequest { max_tokens: None, ..greedy(random_ids(50, 1), 0) };
        assert_eq!(cluster.client.generate(request).await.tokens.len(), room - 50);
    }
}

#[tokio::test]
async fn a_bad_request_is_refused_with_its_cause_and_remedy() {
    let cluster = cluster(Settings { blocks: Blocks(8), ..SETTINGS }).await;
    let good = || greedy(chat("hi"), 5);
    let with = |sampling| GenerateRequest { sampling: Some(sampling), ..good() };
    for (request, cause, remedy) in [
        (greedy(random_ids(500, 1), 13), "maximum context length is 128", "lower max_tokens"),
        (greedy(chat("hi"), u32::MAX), "maximum context length is 128", "lower max_tokens"),
        (greedy(Prompt::Text("a".repeat(10 << 20)), 1), "maximum context length is 128", "shorten"),
        (greedy(random_ids(100, 1), 29), "what the KV pool holds", "--kv-memory"),
        (greedy(ids([5, 100]), 1), "token id 100", "below 100"),
        (greedy(ids([]), 1), "empty", "at least one token"),
        (greedy(Prompt::Chat(Chat::default()), 1), "chat", "at least one message"),
        (GenerateRequest::default(), "no prompt", "text, chat or token_ids"),
        (greedy(chat("hi"), 0), "max_tokens is 0", "1 or more"),
        (GenerateRequest { top_logprobs: 21, ..good() }, "top_logprobs is 21", "20 or less"),
        (GenerateRequest { stop: vec![String::new()], ..good() }, "stop", "1 to 1024 bytes"),
        (
            with(Sampling { temperature: Some(-1.0), ..Default::default() }),
            "temperature is -1",
            "0 or more",
        ),
        (with(Sampling { top_p: Some(0.0), ..Default::default() }), "top_p is 0", "more than 0"),
    ] {
        let status = cluster.client.try_generate(request).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument, "{status}");
        assert!(status.message().contains(cause) && status.message().contains(remedy), "{status}");
    }
    let unknown =
        cluster.client.try_generate(GenerateRequest { model: "gpt".into(), ..good() }).await;
    assert_eq!(unknown.unwrap_err().code(), Code::NotFound);
    assert_eq!(cluster.client.generate(greedy(random_ids(100, 1), 28)).await.tokens.len(), 28);
    assert_eq!(
        Cluster::empty().await.client.try_generate(good()).await.unwrap_err().code(),
        Code::Unavailable
    );
}

#[tokio::test]
async fn a_client_that_leaves_frees_its_blocks_on_every_node() {
    let cluster = Cluster::slow().await;
    let client = &cluster.client;

    let prefilling = client.stream(greedy(random_ids(29_000, 1), 5)).await;
    let queued = client.stream(greedy(random_ids(29_000, 2), 5)).await;
    client
        .wait_until("both nodes hold blocks, and KV is moving", |nodes| {
            nodes.iter().all(|n| n.draft_kv.unwrap().used > 0 && n.totals.unwrap().requests == 2)
                && nodes[1].totals.unwrap().kv_bytes > 0
        })
        .await;
    drop((queued, prefilling));
    let nodes = client.wait_until_idle(4).await;
    assert!(nodes[1].totals.unwrap().computed_tokens < 28_999, "the prefill ran on");

    tokio::select! {
        _ = client.generate(greedy(random_ids(20, 3), 29_000)) => panic!("it ended too soon"),
        _ = client.wait_until("it decodes", |nodes| nodes[0].totals.unwrap().generated_tokens > 0) => {}
    }
    let nodes = client.wait_until_idle(6).await;
    assert!(nodes[0].totals.unwrap().generated_tokens < 29_000, "generation ran on");
}

#[tokio::test]
async fn a_stream_whose_revision_has_no_node_left_ends_with_an_error() {
    let mut cluster = Cluster::slow().await;
    let mut stream = cluster.client.stream(greedy(random_ids(20, 1), 29_000)).await;
    while !matches!(stream.message().await.unwrap().unwrap().event, Some(Event::Delta(_))) {}
    let other = Tiny { context: 30_000, seed: 99, ..Tiny::default() }.write();
    let other = load_models(cpu(), other.path(), Draft::None).await;
    let settings = Settings { blocks: Blocks(2000), ..SETTINGS };
    cluster.add(&other, settings, Role::Decode, port().await).await;
    cluster.nodes.remove(1).stop().await;
    let status = loop {
        match stream.message().await {
            Ok(event) => assert!(matches!(event.unwrap().event, Some(Event::Delta(_)))),
            Err(status) => break status,
        }
    };
    assert_eq!(status.code(), Code::Unavailable);
    let nodes = cluster.client.wait_until("the node is dropped", |nodes| nodes.len() == 2).await;
    assert_eq!(nodes[0].totals.unwrap().requests, 0);
}
