//! EAGLE-3 drafts: random ones for tiny models, and what the speculators package makes of others.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{Device, Tensor};
use serde_json::json;
use tandem_domain::{BLOCK_TOKENS, BlockId, Blocks, Chunk, DraftWork, Sampler};
use tandem_domain::{DraftTree, SeqId, StateUpdate, States, TargetWork, TokenId};
use tandem_engine::{LoadedModels, ModelRunner};
use tandem_kernels::{Ops, UNLIKELY};
use tempfile::TempDir;

use crate::fixtures::path;
use crate::runner;
use crate::tiny::{Tiny, VOCAB};

/// The drafts under `tests/fixtures/eagle`.
pub const DRAFTS: [&str; 4] = ["usual", "norms-apart", "norms-together", "original"];

/// The distance of logits that states and KV in bfloat16 account for.
pub const TOLERANCE: f32 = 0.05;

/// A copy of their target, with a tokenizer.
pub fn target() -> TempDir {
    let folder = Tiny::default().write();
    for name in ["config.json", "model.safetensors"] {
        std::fs::copy(path("eagle/target").join(name), folder.path().join(name)).unwrap();
    }
    folder
}

/// A random draft in the original layout, which reads these `aux_hidden_layers` of `model` and
/// lacks every fourth token. Its logits are flat, so that it is right mostly where the noise
/// decides.
pub fn random(model: &Tiny, aux_hidden_layers: &[usize]) -> TempDir {
    let own = Tiny { layers: 1, seed: 77, is_tied: false, ..*model };
    let theirs = model.hidden_size;
    let folder = own.write();
    let mut tensors = HashMap::new();
    let wide = |times| Tiny { hidden_size: times * theirs, ..own }.tensors();
    for (name, tensor) in own.tensors() {
        let is_wide = ["q_proj.weight", "k_proj.weight", "v_proj.weight"]
            .iter()
            .any(|end| name.ends_with(end));
        let tensor = if is_wide { wide(2)[&name].clone() } else { tensor };
        tensors.insert(name.replace("model.layers.0", "midlayer").replace("model.", ""), tensor);
    }
    tensors.remove("embed_tokens.weight");
    let fusion =
        Tiny { hidden_size: aux_hidden_layers.len() * theirs, intermediate_size: theirs, ..own }
            .tensors();
    let offsets = Vec::from_iter((0..VOCAB as i64 * 3 / 4).map(|column| column / 3));
    let head = tensors["lm_head.weight"].narrow(0, 0, offsets.len()).unwrap() * 0.1;
    tensors.extend([
        ("fc.weight".into(), fusion["model.layers.0.mlp.up_proj.weight"].clone()),
        ("midlayer.hidden_norm.weight".into(), tensors["norm.weight"].clone()),
        ("lm_head.weight".into(), head.unwrap()),
        ("d2t".into(), Tensor::new(&offsets[..], &Device::Cpu).unwrap()),
    ]);
    candle_core::safetensors::save(&tensors, folder.path().join("model.safetensors")).unwrap();
    let settings = json!({"draft_vocab_size": offsets.len(), "eagle_aux_hidden_state_layer_ids": aux_hidden_layers});
    crate::tiny::edit_json(&folder.path().join("config.json"), &settings);
    folder
}

const SAMPLER: Sampler = Sampler::GREEDY;

/// An engine whose target has read a text.
struct Reader<B: Ops> {
    runner: ModelRunner<B>,
    blocks: Vec<BlockId>,
}

impl<B: Ops> Reader<B> {
    fn new(loaded: &LoadedModels<B>, text: &[TokenId]) -> Self {
        let blocks = Vec::from_iter((0..4).rev().map(BlockId));
        let mut runner = ModelRunner::new(loaded, 64, Blocks(blocks.len())).unwrap();
        let chunk = Chunk::new(SeqId(0), 0, text, &blocks);
        // Only a hybrid heeds this.
        let whole_blocks = Blocks::filled_by(text.len()).tokens();
        let state = Some(&StateUpdate {
            stored: Some((whole_blocks, BlockId(0))),
            logged: (0..text.len() - whole_blocks).collect(),
            ..StateUpdate::default()
        });
        runner::verify(
            &mut runner,
            &[TargetWork { state, ..TargetWork::new(chunk, DraftTree::empty(), None) }],
        );
        Self { runner, blocks }
    }

    /// Has the draft read the `known` tokens from `start` on, or else the last of the `drafted` ones after them.
    /// Returns the chain of so many tokens that it then proposes.
    fn draft(
        &mut self,
        start: usize,
        known: &[TokenId],
        drafted: &[TokenId],
        depth: usize,
    ) -> Vec<TokenId> {
        let skipped = if drafted.is_empty() { 0 } else { known.len() };
        let chunk = Chunk::new(SeqId(0), start + skipped, &known[skipped..], &self.blocks);
        let before = (chunk.start - 1..chunk.end() - 1)
            .map(|position| Some(self.blocks[position / BLOCK_TOKENS]));
        let last = drafted.len().checked_sub(1);
        let work = DraftWork {
            chunk,
            read: &DraftTree::chain(drafted),
            first_unread: last.unwrap_or(0),
            expand: &[last],
            later: &runner::chain_rows(depth),
            branches: 1,
            sampler: SAMPLER,
            states: States { blocks: &Vec::from_iter(before), slots: &[3, 9, 5] },
        };
        runner::propose(&mut self.runner, &[work]).iter().map(|tree| tree.tokens()[0]).collect()
    }
}

/// For each of three drafted steps, the largest distance of the draft's logits from those that
/// `make_eagle.py` or `make_mtp.py` wrote to `expected`.
pub fn errors<B: Ops>(loaded: &LoadedModels<B>, expected: &Path) -> [f32; 3] {
    let expected = candle_core::safetensors::load(expected, &Device::Cpu).unwrap();
    let [ids, tokens] = ["ids", "tokens"].map(|name| expected[name].to_vec1::<i64>().unwrap());
    let text = Vec::from_iter(ids.into_iter().map(|id| TokenId(id as u32)));
    let logits = expected["logits"].to_vec3::<f32>().unwrap();
    let mut errors = [0.0f32; 3];
    let mut reader = Reader::new(loaded, &text);
    let mut read = 1;
    for row in [0, 1, 14, 15, 16, 30, 36] {
        // Draft tokens that are made in one round are those that are made one by one.
        let known = &text[read..row + 2];
        let at_once = reader.draft(read, known, &[], 3);
        for step in 0..3 {
            assert_eq!(reader.draft(read, known, &at_once[..step], 1), [at_once[step]]);
        }
        for (step, error) in errors.iter_mut().enumerate() {
            reader.draft(read, known, &text[row + 2..row + 2 + step], 1);
            let mut ours = reader.runner.draft_logits().unwrap();
            for (token, theirs) in tokens.iter().zip(&logits[step][row]) {
                let ours = std::mem::replace(&mut ours[*token as usize], UNLIKELY);
                *error = std::cmp::max_by(*error, (ours - theirs).abs(), f32::total_cmp);
            }
            assert!(ours.iter().all(|logit| *logit == UNLIKELY), "a trimmed token has a logit");
        }
        read = row + 2;
    }
    errors
}
