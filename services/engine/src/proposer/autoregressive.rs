//! Drafts a tree with one pass for each level.

use std::ops::Range;

use tandem_domain::{DraftPath, DraftTree, DraftWork, Proposal, Sampled, TokenId};
use tandem_kernels::{Batch, DeviceError, Feed, Ops};

use super::candidates;
use crate::step_context::StepContext;
use crate::{LogitsProcessor, grammar_masks};

/// A model that drafts token by token.
pub struct Autoregressive {
    /// It samples among the ids below this.
    pub vocab: usize,
    /// How far a sequence's rows trail its tokens.
    pub shift: usize,
    /// Adds what the model reads beside a sequence's rows.
    pub add_inputs: fn(&mut Batch, &DraftWork<'_>, &Rows<'_>),
}

/// One sequence's rows in one pass.
pub struct Rows<'a> {
    /// How many are the chunk's.
    pub chunk: usize,
    /// The draft tokens that follow those, as nodes of a tree with these `parents`.
    pub nodes: Range<usize>,
    pub parents: &'a [Option<usize>],
    /// The expansions among all of them.
    pub expansions: Range<usize>,
}

/// One sequence's part in a round.
struct Entry<'a> {
    work: &'a DraftWork<'a>,
    /// Its first expansion samples into this slot, and the others follow.
    first_slot: usize,
    /// Those of the nodes that are read, and then of the later rows.
    parents: Vec<Option<usize>>,
    /// What its expansions have sampled, as far as the host has seen it.
    seen: Vec<Sampled>,
}

impl<'a> Entry<'a> {
    fn new(work: &'a DraftWork<'a>, first_slot: usize) -> Self {
        let later = work.later.iter().map(|row| work.node(row.parent));
        let parents = work.read.parents().iter().copied().chain(later).collect();
        Self { work, first_slot, parents, seen: Vec::new() }
    }

    fn rows(&self, pass: usize) -> Rows<'_> {
        let DraftWork { chunk, read, first_unread, expand, later, .. } = *self.work;
        let parents = &self.parents;
        if pass == 0 {
            let nodes = first_unread..read.len();
            return Rows { chunk: chunk.tokens.len(), nodes, parents, expansions: 0..expand.len() };
        }
        let first = later.partition_point(|row| row.pass < pass);
        let end = later.partition_point(|row| row.pass <= pass);
        let nodes = read.len() + first..read.len() + end;
        Rows { chunk: 0, nodes, parents, expansions: expand.len() + first..expand.len() + end }
    }

    fn feed(&self, node: usize) -> Feed {
        let Some(later) = node.checked_sub(self.work.read.len()) else {
            return Feed::Token(self.work.read.tokens()[node]);
        };
        let row = self.work.later[later];
        Feed::Sampled { slot: self.first_slot + row.parent, rank: row.rank }
    }

    /// The number of draft tokens up to a node.
    fn depth(&self, node: Option<usize>) -> usize {
        std::iter::successors(node, |node| self.parents[*node]).count()
    }

    /// The draft tokens up to a node, as far as the host knows them.
    fn known_path(&self, node: Option<usize>) -> Vec<TokenId> {
        let path = Vec::from_iter(std::iter::successors(node, |node| self.parents[*node]));
        let token = |node: &usize| match self.feed(*node) {
            Feed::Token(token) => Some(token),
            Feed::Sampled { slot, rank } => {
                Some(self.seen.get(slot - self.first_slot)?.candidate(rank))
            }
        };
        path.iter().rev().map_while(token).collect()
    }

    /// The known path to each row that a pass expands.
    fn paths(&self, pass: usize) -> impl Iterator<Item = DraftPath> {
        let seq = self.work.chunk.seq;
        let nodes = self.rows(pass).expansions.map(|expansion| self.work.node(expansion));
        nodes.map(move |node| DraftPath { seq, tokens: self.known_path(node) })
    }

    fn proposal(&self, sampled: &[Sampled], is_edited: bool) -> Proposal {
        let tree = |(expansion, sampled)| {
            let position = self.work.chunk.end() + self.depth(self.work.node(expansion));
            let mut tree = DraftTree::default();
            for (token, probability) in
                candidates::probabilities(sampled, self.work, position, is_edited)?
            {
                tree.push(None, token, probability);
            }
            Ok(tree)
        };
        sampled.iter().enumerate().map(tree).collect()
    }
}

impl Autoregressive {
    /// Runs a round. `on_layer` is called with each layer once it has stored the chunks' KV.
    ///
    /// Each later pass is fed tokens that the one before sampled. That needs no return to the host,
    /// unless a grammar has to see them. Penalties do without, at the cost of a few wrong draft tokens.
    pub fn propose<B: Ops>(
        &self,
        context: &mut StepContext<B>,
        work: &[DraftWork<'_>],
        mut on_layer: impl FnMut(usize),
    ) -> Result<Vec<Proposal>, DeviceError> {
        let counts = work.iter().map(DraftWork::expansions);
        let first_slots =
            counts.clone().scan(0, |next, count| Some(std::mem::replace(next, *next + count)));
        let mut entries =
            Vec::from_iter(work.iter().zip(first_slots).map(|(work, slot)| Entry::new(work, slot)));
        let has_grammar = |work: &&DraftWork| {
            context.processors.get(&work.chunk.seq).is_some_and(LogitsProcessor::has_grammar)
        };
        let last_pass = |work: &DraftWork| work.later.last().map_or(0, |row| row.pass);
        let last_grammar_pass = work.iter().filter(has_grammar).map(last_pass).fold(0, usize::max);
        self.make_batch(context, &entries, 0);
        let unreported = context.ranks.draft(&context.batch, &mut on_layer)?;
        for pass in 1..=work.iter().map(last_pass).fold(0, usize::max) {
            if pass <= last_grammar_pass {
                for (entry, mut sampled) in
                    entries.iter_mut().zip(context.ranks.read_drafted(counts.clone())?)
                {
                    sampled.truncate(entry.rows(pass).expansions.start);
                    entry.seen = sampled;
                }
            }
            let paths = Vec::from_iter(
                entries
                    .iter()
                    .filter(|_| pass <= last_grammar_pass)
                    .flat_map(|entry| entry.paths(pass)),
            );
            // The batch then finds their masks ready.
            grammar_masks::are_viable(&mut context.processors, &paths);
            self.make_batch(context, &entries, pass);
            context.ranks.draft(&context.batch, |_| {})?;
        }
        let sampled = context.ranks.read_drafted(counts)?;
        unreported.for_each(on_layer);
        let proposal = |(entry, sampled): (&Entry, Vec<Sampled>)| {
            entry.proposal(&sampled, context.processors.contains_key(&entry.work.chunk.seq))
        };
        Ok(entries.iter().zip(sampled).map(proposal).collect())
    }

    fn make_batch<B: Ops>(&self, context: &mut StepContext<B>, entries: &[Entry<'_>], pass: usize) {
        let StepContext { batch, processors, .. } = context;
        batch.clear();
        for entry in entries {
            let work = entry.work;
            let rows = entry.rows(pass);
            if rows.chunk == 0 && rows.nodes.is_empty() {
                continue;
            }
            let own = work.chunk.tokens[..rows.chunk].iter().copied().map(Feed::Token);
            let feeds = own.chain(rows.nodes.clone().map(|node| entry.feed(node)));
            let start = work.chunk.end() - rows.chunk + rows.nodes.start;
            let first_node_row = batch.feeds().len() + rows.chunk;
            batch.push(start - self.shift, feeds, work.chunk.blocks);
            batch.set_tree(&entry.parents[..rows.nodes.end]);
            (self.add_inputs)(batch, work, &rows);

            let processor =
                processors.get_mut(&work.chunk.seq).filter(|_| !rows.expansions.is_empty());
            let mut processor =
                processor.map(|processor| (processor.shared_edits(batch), processor));
            for expansion in rows.expansions {
                let node = work.node(expansion);
                let depth = entry.depth(node);
                let edits = processor.as_mut().map(|(shared, processor)| {
                    processor.edits_for_row(
                        batch,
                        *shared,
                        &entry.known_path(node),
                        depth,
                        self.vocab,
                    )
                });
                let row = node.map_or_else(
                    || first_node_row - 1,
                    |node| first_node_row + node - rows.nodes.start,
                );
                let slot = entry.first_slot + expansion;
                let request = candidates::request(batch, work, row, slot, work.chunk.end() + depth);
                request.logits_edits = edits.unwrap_or(request.logits_edits);
            }
        }
    }
}
