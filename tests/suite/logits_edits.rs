//! Penalties, biases, least lengths, stop tokens, `n` and prompt log-probabilities, each against its
//! definition, on a cluster that accepts long runs.

use std::collections::HashMap;

use serde_json::json;
use tandem_proto::v1::generate_request::Prompt;
use tandem_proto::v1::{
    Batch, BatchItem, FinishReason, GenerateRequest, GenerateResponse, Sampling, TokenIds,
    batch_item,
};
use tandem_tests::client::{bits, chat, greedy, ids, random_ids, sampled};
use tandem_tests::cluster::{Cluster, SETTINGS};
use tandem_tests::tiny::Tiny;

async fn cluster() -> Cluster {
    Cluster::drafting(Tiny::default().write().path(), SETTINGS).await
}

fn tokens(answer: &GenerateResponse) -> Vec<u32> {
    answer.tokens.iter().map(|token| token.id).collect()
}

#[tokio::test]
async fn each_token_is_the_best_after_its_own_penalties_and_biases() {
    // So few tokens that every logit is listed.
    let folder = Tiny { embeddings: 20, ..Tiny::default() }.write();
    let cluster = Cluster::drafting(folder.path(), SETTINGS).await;
    let prompt = [5, 6, 7, 5];
    let bias = HashMap::from([(3, 1.5), (4, -100.0)]);
    let ask = async |presence_penalty, frequency_penalty, repetition| {
        let sampling = Sampling {
            temperature: Some(0.0),
            presence_penalty,
            frequency_penalty,
            repetition_penalty: Some(repetition),
            ..Default::default()
        };
        let request = GenerateRequest {
            sampling: Some(sampling),
            logit_bias: bias.clone(),
            top_logprobs: 20,
            ..greedy(ids(prompt), 120)
        };
        cluster.client.generate(request).await
    };
    let answer = ask(0.7, 0.3, 1.0).await;
    let mut counts = [0.0f32; 20];
    for token in &answer.tokens {
        let score = |rival: &tandem_proto::v1::Token| {
            let count = counts[rival.id as usize];
            rival.logprob + bias.get(&rival.id).unwrap_or(&0.0) - 0.7 * count.min(1.0) - 0.3 * count
        };
        assert!(token.top.iter().all(|rival| score(rival) < score(token) + 1e-4));
        assert_eq!(
            token.top.iter().find(|rival| rival.id == token.id).unwrap().logprob,
            token.logprob
        );
        counts[token.id as usize] += 1.0;
    }
    assert!(answer.finished.unwrap().figures.unwrap().accept_length > 2.0);

    // With so heavy a penalty, a token comes again only if no fresh one has a positive logit.
    let [plain, penalised] =
        [tokens(&ask(0.0, 0.0, 1.0).await), tokens(&ask(0.0, 0.0, 100.0).await)];
    let repeats = |answer: &[u32]| {
        (0..6).filter(|i| prompt.iter().chain(&answer[..*i]).any(|t| *t == answer[*i])).count()
    };
    assert!(repeats(&penalised) == 0 && repeats(&plain) > 0, "{plain:?} {penalised:?}");
}

#[tokio::test]
async fn an_answer_has_its_least_length_and_ends_at_a_stop_token_within_a_run() {
    let cluster = cluster().await;
    for min_tokens in 0..9 {
        let eager = GenerateRequest {
            logit_bias: [(1, 100.0)].into(),
            ignore_eos: false,
            min_tokens,
            ..sampled(chat("hi"), 50, 1)
        };
        let answer = cluster.client.generate(eager).await;
        assert_eq!(tokens(&answer).iter().position(|id| *id == 1), Some(min_tokens as usize));
    }
    let request = sampled(chat("hi"), 40, 2);
    let full = cluster.client.generate(request.clone()).await;
    for token in full.tokens.iter().filter(|token| token.id > 4).take(10) {
        let end = tokens(&full).iter().position(|id| *id == token.id).unwrap();
        let cut = cluster
            .client
            .generate(GenerateRequest { stop_token_ids: vec![token.id], ..request.clone() })
            .await;
        assert_eq!(
            (&cut.tokens[..], cut.finished.unwrap().reason()),
            (&full.tokens[..=end], FinishReason::End)
        );
        assert_eq!(cut.text, full.text.split(&token.text).next().unwrap());

        let late = GenerateRequest {
            stop: vec![token.text.clone()],
            min_tokens: end as u32 + 1,
            ..request.clone()
        };
        assert!(cluster.client.generate(late).await.tokens.len() > end + 1);
    }
}

#[tokio::test]
async fn an_accepted_run_stops_at_the_end_of_the_context() {
    let cluster = cluster().await;
    for prompt in 505..512 {
        let request = GenerateRequest { max_tokens: None, ..greedy(random_ids(prompt, 1), 0) };
        assert_eq!(cluster.client.generate(request).await.tokens.len(), 512 - prompt);
    }
}

#[tokio::test]
async fn the_answers_to_one_prompt_differ_repeat_and_share_its_prefill() {
    let cluster = cluster().await;
    let one = sampled(random_ids(161, 1), 20, 7);
    let four = cluster.client.generate(GenerateRequest { n: Some(4), ..one.clone() }).await;
    let nodes = cluster.client.wait_until_idle(5).await;
    let totals = [0, 1].map(|node| nodes[node].totals.unwrap());
    assert_eq!(
        (totals[1].requests, totals[1].computed_tokens, totals[0].cached_tokens),
        (1, 160, 3 * 160)
    );

    assert_eq!(bits(&cluster.client.generate(one.clone()).await.tokens), bits(&four.tokens));
    let two = cluster.client.generate(GenerateRequest { n: Some(2), ..one }).await;
    assert_eq!(two.others[0].tokens, four.others[0].tokens);
    let distinct: std::collections::HashSet<_> =
        four.others.iter().chain([&four]).map(tokens).collect();
    assert_eq!(distinct.len(), 4);
}

#[tokio::test]
async fn each_prompt_of_a_batch_is_answered_as_if_it_had_come_alone() {
    let cluster = cluster().await;
    let prompts = Vec::from_iter((0..70).map(|index| TokenIds { ids: vec![5 + index, 9] }));
    let item =
        |ids: &TokenIds| BatchItem { prompt: Some(batch_item::Prompt::TokenIds(ids.clone())) };
    let ask = |prompt| GenerateRequest { n: Some(2), ..sampled(prompt, 3, 1) };
    let all = cluster
        .client
        .generate(ask(Prompt::Batch(Batch { prompts: prompts.iter().map(item).collect() })))
        .await;
    assert_eq!(all.others.len(), 139);
    for index in [1, 33, 69] {
        let alone = cluster.client.generate(ask(Prompt::TokenIds(prompts[index].clone()))).await;
        assert_eq!(
            [&alone.tokens, &alone.others[0].tokens],
            [&all.others[2 * index - 1].tokens, &all.others[2 * index].tokens]
        );
    }
}

#[tokio::test]
async fn a_scored_prompt_has_the_bits_that_generating_it_gave_cached_or_not() {
    let cluster = cluster().await;
    let generated = cluster
        .client
        .generate(GenerateRequest { top_logprobs: 3, ..sampled(ids([5]), 511, 1) })
        .await;
    for (len, max_tokens) in [(1, 0), (2, 1), (65, 3), (512, 0), (512, 0)] {
        let prompt = ids([5].into_iter().chain(tokens(&generated)).take(len));
        let request = GenerateRequest {
            prompt_logprobs: true,
            top_logprobs: 3,
            n: Some(2),
            ..greedy(prompt, max_tokens)
        };
        let scored = cluster.client.generate(request).await;
        for answer in [&scored, &scored.others[0]] {
            assert_eq!(
                (answer.prompt_logprobs[0].id, answer.tokens.len()),
                (5, max_tokens as usize)
            );
            assert_eq!(bits(&answer.prompt_logprobs[1..]), bits(&generated.tokens[..len - 1]));
        }
    }
}

#[tokio::test]
async fn unset_settings_come_from_the_generation_config() {
    let folder = Tiny::default().write();
    let plain = cluster().await;
    let config = json!({"temperature": 0.7, "top_k": 5, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.4, "max_new_tokens": 60});
    std::fs::write(folder.path().join("generation_config.json"), config.to_string()).unwrap();
    let suggesting = Cluster::plain(folder.path(), SETTINGS).await;
    let with = |temperature, top_k, top_p, min_p, repetition| GenerateRequest {
        sampling: Some(Sampling {
            temperature: Some(temperature),
            top_k: Some(top_k),
            top_p: Some(top_p),
            min_p: Some(min_p),
            repetition_penalty: Some(repetition),
            ..Default::default()
        }),
        ..sampled(chat("hi"), 60, 1)
    };
    let unset = GenerateRequest { max_tokens: None, ..sampled(chat("hi"), 0, 1) };
    let answers = suggesting.client.generate_all(&[unset, with(1.0, 0, 1.0, 0.0, 1.0)]).await;
    let want = plain
        .client
        .generate_all(&[with(0.7, 5, 0.9, 0.01, 1.4), sampled(chat("hi"), 60, 1)])
        .await;
    assert!(
        answers[0].tokens == want[0].tokens
            && answers[1].tokens == want[1].tokens
            && want[0].tokens != want[1].tokens
    );
}
