//! Block drafts against what the speculators package makes of them.

use std::path::Path;
use std::sync::Arc;

use candle_core::Device;
use tandem_domain::{BlockId, Blocks, MAX_TOP_LOGPROBS, Sampler, TokenId};
use tandem_engine::LoadedModels;
use tandem_kernels::{Batch, Feed, Ops, Slot, SlotList};
use tandem_model::{Capacity, KvBlocks, Link, Model, Transformer};

/// The drafts under `tests/fixtures/block`, which are for [the EAGLE-3 drafts' target](crate::eagle::target).
pub const DRAFTS: [&str; 4] =
    ["dflash", "dflash-whole-vocabulary", "dspark", "dspark-after-anchor"];

const TABLE: [BlockId; 3] = [BlockId(2), BlockId(0), BlockId(1)];
const CAPACITY: Capacity = Capacity { rows: 64, blocks: KvBlocks::whole(Blocks(TABLE.len())) };
const SAMPLER: Sampler = Sampler { top_logprobs: MAX_TOP_LOGPROBS, ..Sampler::GREEDY };

/// The rows of a text's first tokens, with their hidden states in a `list`.
fn with_states(text: &[TokenId], list: SlotList) -> Batch {
    let mut batch = Batch::default();
    batch.push(0, text.iter().copied().map(Feed::Token), &TABLE);
    let slots = Vec::from_iter((0..text.len()).map(|place| batch.slot(&batch.spans()[0], place)));
    batch.add_slots(list, slots.into_iter().map(Some::<Slot>));
    batch
}

/// The largest distances from what `make_block_drafts.py` wrote to `expected`: of the log-probabilities of each
/// position's likeliest tokens, and of the logits of confidence.
pub fn errors<B: Ops>(loaded: &LoadedModels<B>, expected: &Path) -> [f32; 2] {
    let expected = candle_core::safetensors::load(expected, &Device::Cpu).unwrap();
    let [ids, anchors, tokens] =
        ["ids", "anchors", "tokens"].map(|name| expected[name].to_vec1::<i64>().unwrap());
    let text = Vec::from_iter(ids.into_iter().map(|id| TokenId(id as u32)));
    let logits = expected["logits"].to_vec3::<f32>().unwrap();
    let confidence = expected.get("confidence").map(|logits| logits.to_vec3::<f32>().unwrap());

    let backend = &loaded.backends[0].fork().unwrap();
    let sampled = &mut backend.sampled_tokens(CAPACITY.rows).unwrap();
    let mut transformer = |model: &Model<B>, link| {
        let weights = Arc::clone(&model.weights[0]);
        Transformer::of_rank(
            backend,
            None,
            weights,
            model.checkpoint.vocab,
            link,
            CAPACITY,
            sampled,
        )
        .unwrap()
    };
    let model = loaded.draft.model().unwrap();
    let block = model.checkpoint.spec.block().unwrap();
    let mut target = transformer(&loaded.target, Link::Keeps(&loaded.aux_hidden_layers));
    let mut draft = transformer(model, Link::Reads(Arc::clone(target.states().unwrap())));
    target.forward(backend, &with_states(&text, SlotList::Kept), sampled, |_| Ok(())).unwrap();

    let mut errors = [0.0f32; 2];
    let mut note = |kind: usize, error: f32| {
        errors[kind] = std::cmp::max_by(errors[kind], error.abs(), f32::total_cmp)
    };
    for (index, anchor) in anchors.into_iter().map(|anchor| anchor as usize).enumerate() {
        draft
            .forward(backend, &with_states(&text[..anchor], SlotList::Target), sampled, |_| Ok(()))
            .unwrap();
        let mut feeds = vec![Feed::Token(TokenId(block.mask_token)); block.size];
        feeds[0] = Feed::Token(text[anchor]);
        let mut batch = Batch::default();
        batch.push(anchor, feeds, &TABLE);
        batch.set_block();
        for (request, token) in
            batch.sample(SAMPLER, 0..block.tokens()).iter_mut().zip(&text[anchor + 1..])
        {
            request.given = Some(*token);
        }
        draft.forward(backend, &batch, sampled, |_| Ok(())).unwrap();
        assert_eq!(logits[index].len(), block.tokens());
        for (ours, theirs) in
            backend.read_sampled(sampled, block.tokens()).unwrap().iter().zip(&logits[index])
        {
            let total = theirs.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            for (token, logprob) in &ours.top[..tokens.len().min(MAX_TOP_LOGPROBS)] {
                let column = tokens.iter().position(|id| *id == i64::from(token.0));
                note(0, logprob - (theirs[column.expect("a trimmed token has a logit")] - total));
            }
        }
        assert_eq!(draft.confidence().is_some(), confidence.is_some());
        if let Some((ours, theirs)) = draft.confidence().zip(confidence.as_ref()) {
            let ours = backend.download(ours).unwrap();
            theirs[index]
                .iter()
                .enumerate()
                .for_each(|(row, theirs)| note(1, ours[row] - theirs[0]));
        }
    }
    errors
}
