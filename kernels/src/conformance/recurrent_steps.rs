//! Ways in which a scheduler can take one text through a recurrent layer.

use tandem_domain::{BlockId, Blocks, TokenId};

use crate::{Batch, Feed, Recurrence};

/// The length of the text.
pub const TOKENS: usize = 48;

/// No script logs more rows.
pub const LOG_ENTRIES: usize = 64;

/// Each node's parent.
type Tree = &'static [Option<usize>];

/// It has two roots, and a late child of an early node.
const BUSHY: Tree =
    &[None, Some(0), Some(1), Some(0), None, Some(4), Some(3), Some(5), Some(7), Some(8)];
/// Its first two nodes are ancestors of all the others.
const FORKED: Tree = &[None, Some(0), Some(1), Some(1), Some(3), Some(2)];

/// What one sequence does in one step.
#[derive(Clone, Copy)]
pub struct Advance {
    /// Its rows before the tree.
    rows: usize,
    tree: Tree,
    /// The node that ends the path of the text's tokens. The other nodes are rejected.
    accepted: Option<usize>,
    /// After how many tokens of the text it stores a snapshot.
    stored: Option<usize>,
    /// Whether that replaces the snapshot that it starts from.
    is_in_place: bool,
}

impl Advance {
    pub const fn chain(rows: usize) -> Self {
        Self { rows, tree: &[], accepted: None, stored: None, is_in_place: false }
    }

    const fn then(self, tree: Tree, accepted: usize) -> Self {
        Self { tree, accepted: Some(accepted), ..self }
    }

    pub const fn storing(self, position: usize) -> Self {
        Self { stored: Some(position), ..self }
    }

    const fn storing_in_place(self, position: usize) -> Self {
        Self { is_in_place: true, ..self.storing(position) }
    }
}

/// Each goes through the whole text, and ends with a step without rows that stores the last state.
pub const SCRIPTS: [[Advance; 8]; 3] = [
    // Prefill and decode, with snapshots among the rows, among the replayed entries and after the last row.
    [
        Advance::chain(20).storing(16),
        Advance::chain(1),
        Advance::chain(1).then(BUSHY, 9),
        Advance::chain(1).then(BUSHY, 6).storing_in_place(24),
        Advance::chain(1).storing_in_place(32),
        Advance::chain(1),
        Advance::chain(15),
        Advance::chain(0).storing(TOKENS),
    ],
    // No snapshot for as long as the log allows, and a tree that grows from a replayed entry.
    [
        Advance::chain(1),
        Advance::chain(1),
        Advance::chain(0).then(BUSHY, 2),
        Advance::chain(27),
        Advance::chain(1).then(FORKED, 5).storing(32),
        Advance::chain(10).storing(38),
        Advance::chain(1).storing(47),
        Advance::chain(0).storing_in_place(TOKENS),
    ],
    // A tree that grows from nothing, and snapshots that take in fewer tokens than the convolution spans, or none.
    [
        Advance::chain(0).then(BUSHY, 9),
        Advance::chain(2).storing(3),
        Advance::chain(0).storing_in_place(4),
        Advance::chain(1).storing(4),
        Advance::chain(3).then(FORKED, 4).storing_in_place(11),
        Advance::chain(30).storing(33),
        Advance::chain(3),
        Advance::chain(0).storing(TOKENS),
    ],
];

/// Where one sequence's state is.
pub struct Sequence {
    /// Those that its snapshots go to in turn.
    pub blocks: [BlockId; 2],
    pub snapshot: Option<BlockId>,
    /// The tokens that the snapshot has taken in.
    snapshot_tokens: usize,
    /// The entries of the tokens since then.
    entries: Vec<usize>,
}

impl Sequence {
    /// The `index`th of a pool.
    pub fn new(index: usize) -> Self {
        let blocks = [2 * index + 1, 2 * index].map(|block| BlockId(block as u32));
        Self { blocks, snapshot: None, snapshot_tokens: 0, entries: Vec::new() }
    }

    /// Adds its next step to `batch`. Returns each row's position in the text, unless the row is rejected.
    pub fn push(
        &mut self,
        advance: Advance,
        batch: &mut Batch,
        free_entries: &mut Vec<usize>,
    ) -> Vec<Option<usize>> {
        let start = self.snapshot_tokens + self.entries.len();
        let positions = positions(start, advance);
        let first_row = batch.feeds().len();
        if !positions.is_empty() {
            let table = vec![BlockId(0); Blocks::covering(start + positions.len()).0];
            batch.push(start, positions.iter().map(|_| Feed::Token(TokenId(0))), &table);
            batch.set_tree(advance.tree);
        }
        let other = self.blocks[usize::from(self.snapshot == Some(self.blocks[0]))];
        let block = self.snapshot.filter(|_| advance.is_in_place).unwrap_or(other);
        let stored_tokens = advance.stored.map(|position| position - self.snapshot_tokens);
        let stored_rows = advance.stored.map_or(0, |position| position.saturating_sub(start));
        let logged = free_entries.split_off(free_entries.len() - (positions.len() - stored_rows));
        batch.push_recurrence(Recurrence {
            rows: first_row..first_row + positions.len(),
            initial: self.snapshot,
            replayed: self.entries.clone(),
            stored: stored_tokens.map(|tokens| (tokens, block)),
            logged: logged.clone(),
        });

        if let Some(tokens) = stored_tokens {
            self.entries.drain(..tokens - stored_rows);
            self.snapshot = Some(block);
            self.snapshot_tokens += tokens;
        }
        let logged = logged.into_iter().zip(&positions[stored_rows..]);
        self.entries.extend(logged.filter_map(|(entry, position)| position.and(Some(entry))));
        positions
    }
}

fn positions(start: usize, advance: Advance) -> Vec<Option<usize>> {
    let tree_start = start + advance.rows;
    let path = Vec::from_iter(std::iter::successors(advance.accepted, |node| advance.tree[*node]));
    let depth = |node: usize| path.iter().rev().position(|own| *own == node);
    let nodes = (0..advance.tree.len()).map(|node| Some(tree_start + depth(node)?));
    (start..tree_start).map(Some).chain(nodes).collect()
}
