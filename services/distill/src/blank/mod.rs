//! A new draft before training, in the layout of the speculators package.

mod dspark;
mod eagle;
mod shape;
mod survey;

use serde_json::Value;
use tandem_checkpoint::Checkpoint;

pub use self::dspark::{BLOCK, MARKOV_RANK};
use self::shape::Blank;
pub use self::shape::{aux_hidden_layers, intermediate_size};
pub use self::survey::VOCAB_RANGE;
use crate::files::Stored;
use crate::{Folder, Result};

/// The kinds of draft that can be made anew.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftKind {
    /// It takes a pass for each draft token.
    Eagle3,
    /// It drafts a block in one pass.
    Dspark,
}

/// The config and the weights of a draft with logits for `vocab` tokens, or as many as the samples call for.
pub fn make(
    kind: DraftKind,
    target: &Checkpoint,
    folder: &Folder,
    vocab: Option<usize>,
) -> Result<(Value, Vec<Stored>)> {
    let mut blank = Blank::new(target, folder, vocab)?;
    let config = match kind {
        DraftKind::Eagle3 => eagle::fill(&mut blank)?,
        DraftKind::Dspark => dspark::fill(&mut blank)?,
    };
    Ok((config, blank.tensors))
}
