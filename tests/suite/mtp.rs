//! A target's own layer for multi-token prediction as its draft.

use candle_core::{DType, Device, Tensor};
use tandem_checkpoint::{Checkpoint, Overrides, Quantize};
use tandem_domain::{Request, Role, TokenId};
use tandem_kernels::Reference;
use tandem_kernels::cpu::Cpu;
use tandem_node::invariance_check::plain;
use tandem_tests::client::{bits, ids, sampled};
use tandem_tests::cluster::{CHAINS, Cluster, SETTINGS, cpu, open, port, quantized};
use tandem_tests::eagle::TOLERANCE;
use tandem_tests::fixtures::{Family, path};
use tandem_tests::mtp::{self, FIXTURES, edit_tensors};
use tandem_tests::tiny::Tiny;
use tandem_tests::widths::{Outcome, load};
use tempfile::TempDir;

use crate::family_invariance::assert_keeps_the_promise;

fn ranks(width: usize) -> Vec<Cpu> {
    (0..width).map(|_| cpu()).collect()
}

/// Holds a short answer with the draft to that without, and the draft's logits to those of one rank.
fn assert_same_bits(target: &Checkpoint, draft: &Checkpoint, widths: &[usize]) {
    let prompt = (0..37).map(|index| TokenId(2 + index % 17)).collect();
    let requests = [Request { top_logprobs: 3, ignore_eos: true, ..Request::new(prompt, 20) }];
    let outcome =
        |width| Outcome::of(&load(ranks(width), target, Some(draft)), SETTINGS, &requests);
    let alone = load(ranks(1), target, None);
    let want = outcome(1);
    assert_eq!(want.revisions[0], alone.target.revision);
    assert!(want.answers == plain(&alone, &requests).unwrap());
    for width in widths {
        assert!(outcome(*width) == want, "{} at width {width}", target.name);
    }
}

#[tokio::test]
async fn three_drafted_steps_give_the_logits_of_the_reference() {
    for name in FIXTURES {
        let errors = mtp::errors(cpu(), name).await;
        println!("{name}: largest error at each step {errors:.4?}");
        assert!(errors.iter().all(|error| *error < TOLERANCE), "{name}: {errors:?}");
        assert_eq!(mtp::errors(Reference::default(), name).await, errors);
    }
}

#[tokio::test]
async fn the_same_request_gives_the_same_tokens_in_trees_handoffs_and_failovers() {
    for name in FIXTURES {
        let folder = mtp::fixture(name);
        let target = open(folder.path()).await.unwrap();
        assert_keeps_the_promise(&target, &mtp::draft(&target, Some(Quantize::Int5))).await;
    }
}

#[tokio::test]
async fn every_width_gives_the_same_bits_with_all_logits_or_some() {
    for name in FIXTURES {
        let folder = mtp::fixture(name);
        for (quantize, logits) in [(None, None), (Some(Quantize::Int8), Some(64))] {
            let target = quantized(folder.path(), quantize).await;
            let draft = target.mtp_draft(&Overrides { quantize, logits, ..Overrides::default() });
            assert_same_bits(&target, &draft.unwrap().unwrap(), &[2, 4]);
        }
    }
}

#[tokio::test]
async fn a_layer_is_read_in_its_own_format_and_from_a_gguf_file() {
    for name in ["deepseek_v3-fp8", "experts-fp8-block", "experts-awq", "gptq-ordered", "nvfp4"] {
        let folder = Family::in_folder(&format!("quantized/{name}")).folder;
        mtp::add_layer(folder.path());
        let target = open(folder.path()).await.unwrap();
        let draft = mtp::draft(&target, None);
        let module = |layer| format!("model.layers.{layer}.self_attn.o_proj");
        let copied = target.decode(&module(target.spec.layers.len() - 1)).unwrap();
        assert_eq!(draft.decode(&module(0)).unwrap(), copied, "{name}");
        assert_same_bits(&target, &draft, &[]);
    }
    for name in ["glm4moe", "qwen35"] {
        let target = open(&path(&format!("gguf/{name}.gguf"))).await.unwrap();
        assert_same_bits(&target, &mtp::draft(&target, Some(Quantize::Int5)), &[]);
    }
}

const CYCLE: usize = 90;

/// The token that a [counting] model gives after this one.
fn successor(token: usize) -> usize {
    5 + (token + 2) % CYCLE
}

/// A model whose layers do nothing and whose embeddings are one-hot, so that each token decides the next.
/// Its MTP layer ignores the embedding, and so is right only if it is given the right state.
fn counting() -> TempDir {
    let size = Tiny::DEFAULT.embeddings;
    let folder = Tiny { hidden_size: size, layers: 1, ..Tiny::DEFAULT }.write();
    let follows = |next, token| f32::from(u8::from(next == successor(token)));
    edit_tensors(&folder.path().join("model.safetensors"), |tensors| {
        for (name, tensor) in tensors.iter_mut() {
            if name.contains("o_proj") || name.contains("down_proj") {
                *tensor = tensor.zeros_like().unwrap();
            }
        }
        let head = (0..size * size).map(|at| 9.0 * follows(at / size, at % size)).collect();
        let head = Tensor::from_vec(head, (size, size), &Device::Cpu);
        let embeddings = Tensor::eye(size, DType::F32, &Device::Cpu);
        tensors.insert("lm_head.weight".into(), head.unwrap());
        tensors.insert("model.embed_tokens.weight".into(), embeddings.unwrap());
    });
    mtp::add_layer_with(folder.path(), |output, input, hidden_size| {
        input.checked_sub(hidden_size).map_or(0.0, |token| follows(output, token))
    });
    folder
}

#[tokio::test]
async fn a_layer_that_is_right_has_every_token_accepted_after_a_handoff_between_widths() {
    let folder = counting();
    let target = open(folder.path()).await.unwrap();
    let draft = mtp::draft(&target, None);
    let text = std::iter::successors(Some(5), |token| Some(successor(*token)));
    // The answer ends before the text repeats, so n-grams have no part in it.
    let mut request = sampled(ids(text.take(33).map(|token| token as u32)), 40, 1);
    request.ignore_eos = true;
    let want = Cluster::plain(folder.path(), CHAINS).await.client.generate(request.clone()).await;
    for [prefill, decode] in [[1, 1], [2, 1], [1, 2]] {
        let [prefill, decode] =
            [prefill, decode].map(|width| load(ranks(width), &target, Some(&draft)));
        let mut cluster = Cluster::of(&decode, CHAINS, &[Role::Decode]).await;
        cluster.add(&prefill, CHAINS, Role::Prefill, port().await).await;
        let response = cluster.client.generate(request.clone()).await;
        assert_eq!(bits(&response.tokens), bits(&want.tokens));
        let figures = response.finished.unwrap().figures.unwrap();
        assert!(figures.kv_bytes > 0 && figures.drafted_tokens >= 31, "{figures:?}");
        assert_eq!(figures.accepted_tokens, figures.drafted_tokens);
    }
}

#[tokio::test]
async fn the_layer_changes_no_fingerprint_and_holds_no_copy_of_the_targets_tables() {
    let folder = mtp::fixture("glm4_moe");
    let target = open(folder.path()).await.unwrap();
    let loaded = load(ranks(1), &target, Some(&mtp::draft(&target, None)));
    let shapes = loaded.draft.model().unwrap().checkpoint.tensor_shapes();
    assert!(shapes.iter().all(|(_, shape)| shape[0] != target.spec.vocab_size), "{shapes:?}");

    let layer = format!("model.layers.{}.", target.spec.layers.len());
    let file = folder.path().join("model.safetensors");
    edit_tensors(&file, |tensors| tensors.retain(|name, _| !name.starts_with(&layer)));
    let bare = open(folder.path()).await.unwrap();
    assert!(bare.mtp_draft(&Overrides::default()).unwrap().is_none());
    assert_eq!(load(ranks(1), &bare, None).target.revision, loaded.target.revision);
}

#[tokio::test]
async fn a_faulty_layer_leaves_the_target_alone_and_is_refused_by_its_stored_names() {
    let glm = mtp::fixture("glm4_moe");
    let tiny = Tiny::default().write();
    mtp::add_layer(tiny.path());
    for (folder, file, module) in [
        (&glm, "model.safetensors", "model.layers.2.self_attn.o_proj"),
        (&glm, "model.safetensors", "model.layers.2.shared_head.norm"),
        (&tiny, mtp::LAYER_FILE, "mtp.fc"),
        (&tiny, mtp::LAYER_FILE, "mtp.layers.0.mlp.up_proj"),
    ] {
        let file = folder.path().join(file);
        let whole = std::fs::read(&file).unwrap();
        edit_tensors(&file, |tensors| drop(tensors.remove(&format!("{module}.weight")).unwrap()));
        let target = open(folder.path()).await.unwrap();
        let refusal = target.mtp_draft(&Overrides::default()).err().unwrap().to_string();
        assert!(refusal.starts_with("the MTP layer of"), "{refusal}");
        assert!(refusal.contains(&format!("no tensor {module}.weight")), "{refusal}");
        std::fs::write(&file, whole).unwrap();
    }
}
