//! The state of speculative decoding within one step.

use tandem_domain::{BlockId, DraftTree, LatencyModel, LaterRow, TokenId};

use crate::acceptance::Hints;

/// What is known of a draft token, or of the sequence's last token.
#[derive(Debug, Default)]
pub struct Node {
    /// The probability that it is accepted together with its ancestors. It is zero once a grammar rules it out.
    pub chance: f64,
    pub depth: usize,
    /// What the proposers said of the next position, once the node has its children.
    pub hints: Option<Hints>,
    /// Whether nothing may follow it, since the answer would end or the draft is at its deepest.
    pub is_last: bool,
    /// Whether a grammar has yet to see it.
    pub is_unchecked: bool,
    /// Whether n-grams were found to have no sure token after it.
    pub is_unsure: bool,
    /// Its node among those that the proposer reads.
    pub read: Option<usize>,
}

/// The proposer's work for one sequence in the round that was planned last. See [`DraftWork`](tandem_domain::DraftWork).
#[derive(Debug, Default)]
pub struct Round {
    /// How many of the sequence's tokens it reads.
    pub rows: usize,
    pub first_unread: usize,
    /// The nodes to expand, in the tree of candidates and in that of the tokens that are read.
    pub nodes: Vec<Option<usize>>,
    pub expand: Vec<Option<usize>>,
    pub later: Vec<LaterRow>,
    pub states: Vec<Option<BlockId>>,
}

impl Round {
    pub fn is_empty(&self) -> bool {
        self.rows == 0 && self.expand.is_empty()
    }
}

/// One sequence's drafting in one step.
#[derive(Debug, Default)]
pub struct Drafting {
    /// The candidates, each with its estimated acceptance rate.
    pub tree: DraftTree,
    /// The sequence's last token and then each candidate, if there is room to draft.
    nodes: Vec<Node>,
    /// The candidates that the target computes.
    pub verified: DraftTree,
    /// The most of those, and how deep they may go.
    pub room: usize,
    pub max_depth: usize,
    /// How many of the sequence's tokens the proposer has read, and the draft tokens that it has.
    pub read: usize,
    pub read_tree: DraftTree,
    /// See [`States::slots`](tandem_domain::States::slots).
    pub state_slots: Vec<usize>,
    /// Whether the proposer works for this sequence, if only to catch up.
    pub uses_proposer: bool,
    /// Whether the proposer has to draft for it, to find out if that has begun to pay.
    pub is_probed: bool,
    /// Whether the proposer may still draft for it.
    pub may_propose: bool,
    pub round: Round,
}

impl Drafting {
    /// Makes room for so many draft tokens, up to this depth.
    pub fn start(&mut self, room: usize, max_depth: usize) {
        self.max_depth = max_depth.min(room);
        if self.max_depth > 0 {
            self.room = room;
            self.nodes.push(Node::new(1.0, 0));
        }
    }

    pub fn node(&self, node: Option<usize>) -> &Node {
        &self.nodes[node.map_or(0, |node| node + 1)]
    }

    pub fn node_mut(&mut self, node: Option<usize>) -> &mut Node {
        &mut self.nodes[node.map_or(0, |node| node + 1)]
    }

    /// The last token and the candidates, parents first.
    pub fn all_nodes(&self) -> impl Iterator<Item = Option<usize>> + use<> {
        (0..self.nodes.len()).map(|index| index.checked_sub(1))
    }

    /// Whether a path of candidates already goes as far as it may.
    pub fn is_full_length(&self) -> bool {
        self.nodes.iter().any(|node| node.is_last)
    }

    /// Adds a candidate that has this `chance` once its parent is accepted.
    pub fn push(&mut self, parent: Option<usize>, token: TokenId, chance: f64) -> &mut Node {
        self.tree.push(parent, token, chance);
        let parent = self.node(parent);
        // At a fixed length, no draft token is too unlikely.
        let mut node = Node::new((parent.chance * chance).max(1e-6), parent.depth + 1);
        node.is_last = node.depth == self.max_depth;
        self.nodes.push(node);
        self.nodes.last_mut().expect("one was pushed")
    }

    /// Rules out a candidate and all that follows it.
    pub fn rule_out(&mut self, node: usize) {
        self.node_mut(Some(node)).chance = 0.0;
        for later in node + 1..self.tree.len() {
            if self.node(self.tree.parents()[later]).chance == 0.0 {
                self.node_mut(Some(later)).chance = 0.0;
            }
        }
    }

    /// A candidate and those of its ancestors that the proposer has not read, from the top down.
    pub fn unread(&self, node: Option<usize>) -> Vec<usize> {
        let mut path = self.tree.path(node);
        path.retain(|node| self.node(Some(*node)).read.is_none());
        path
    }

    /// Has the proposer read a node in this round, and propose tokens after it.
    pub fn expand(&mut self, node: Option<usize>) {
        for unread in self.unread(node) {
            let parent = self.node(self.tree.parents()[unread]).read;
            let read = self.read_tree.push(parent, self.tree.tokens()[unread], 1.0);
            self.node_mut(Some(unread)).read = Some(read);
        }
        self.round.nodes.push(node);
        self.round.expand.push(self.node(node).read);
    }

    /// Ends the round that was planned last, and returns it.
    pub fn take_round(&mut self) -> Round {
        let next = Round { first_unread: self.read_tree.len(), ..Round::default() };
        std::mem::replace(&mut self.round, next)
    }
}

impl Node {
    fn new(chance: f64, depth: usize) -> Self {
        Self { chance, depth, ..Self::default() }
    }

    /// Whether it could still get children.
    pub fn is_open(&self) -> bool {
        self.hints.is_none() && !self.is_last && self.chance > 0.0
    }
}

/// What the rounds of one step share.
pub struct Rounds {
    /// The target's costs, as this step takes them to be.
    pub target: LatencyModel,
    /// The seconds that a token is worth.
    pub token_value: f64,
    /// A draft token that is less likely than this cannot pay for its row.
    pub least_chance: f64,
    /// The most children of a node.
    pub branches: usize,
    /// The slots for the proposer's own states that have been given out.
    pub state_slots: usize,
    /// Rows that may still go to catching up.
    pub catch_up_rows: usize,
    /// The length of the longest sequence, with its draft tokens.
    pub longest: usize,
}
