//! The draft tokens of one sequence in one step.

use crate::TokenId;

/// The most nodes in a tree that a pass computes, unless the tree is a chain.
pub const MAX_TREE_NODES: usize = 96;

/// The most children of one node.
pub const MAX_BRANCHES: usize = 4;

/// Draft tokens, each with its parent and its probability. A node is an index, and comes after its
/// parent. The parent `None` is the token before the tree.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DraftTree {
    tokens: Vec<TokenId>,
    parents: Vec<Option<usize>>,
    probabilities: Vec<f64>,
}

impl DraftTree {
    /// The tree with no nodes.
    pub fn empty() -> &'static Self {
        static EMPTY: DraftTree =
            DraftTree { tokens: Vec::new(), parents: Vec::new(), probabilities: Vec::new() };
        &EMPTY
    }

    /// A tree in which each token follows the one before for certain.
    pub fn chain(tokens: &[TokenId]) -> Self {
        let mut tree = Self::default();
        tokens.iter().fold(None, |parent, token| Some(tree.push(parent, *token, 1.0)));
        tree
    }

    /// Adds a token that has this `probability` once its parent is accepted, and returns its node.
    pub fn push(&mut self, parent: Option<usize>, token: TokenId, probability: f64) -> usize {
        assert!(parent.is_none_or(|parent| parent < self.len()));
        self.tokens.push(token);
        self.parents.push(parent);
        self.probabilities.push(probability);
        self.len() - 1
    }

    /// The number of nodes.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether it has no nodes.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Each node's token.
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    /// Each node's parent.
    pub fn parents(&self) -> &[Option<usize>] {
        &self.parents
    }

    /// The probability of a node once its parent is accepted.
    pub fn probability(&self, node: usize) -> f64 {
        self.probabilities[node]
    }

    /// A node's ancestors from the top down, and then the node.
    pub fn path(&self, node: Option<usize>) -> Vec<usize> {
        let mut path = Vec::from_iter(std::iter::successors(node, |node| self.parents[*node]));
        path.reverse();
        path
    }

    /// The tokens on the [path](Self::path) to a node.
    pub fn path_tokens(&self, node: Option<usize>) -> Vec<TokenId> {
        self.path(node).into_iter().map(|node| self.tokens[node]).collect()
    }

    /// The children of `parent`, in the order in which they were added.
    pub fn children(&self, parent: Option<usize>) -> impl DoubleEndedIterator<Item = usize> {
        let later = parent.map_or(0, |parent| parent + 1)..self.len();
        later.filter(move |node| self.parents[*node] == parent)
    }

    /// The first child of `parent` that has this token.
    pub fn child(&self, parent: Option<usize>, token: TokenId) -> Option<usize> {
        self.children(parent).find(|node| self.tokens[*node] == token)
    }

    /// The path that has these tokens, as far as there is one.
    pub fn follow(&self, tokens: &[TokenId]) -> impl Iterator<Item = usize> {
        let mut node = None;
        tokens.iter().map_while(move |token| {
            node = self.child(node, *token);
            node
        })
    }

    /// The nodes that are wanted together with all their ancestors, depth first. The path of first children
    /// then leads the tree, where its KV need not move.
    pub fn subtree(&self, is_wanted: impl Fn(usize) -> bool) -> Self {
        let mut subtree = Self::default();
        let mut stack = Vec::from_iter(self.children(None).rev().map(|node| (node, None)));
        while let Some((node, parent)) = stack.pop() {
            if is_wanted(node) {
                let own = Some(subtree.push(parent, self.tokens[node], self.probabilities[node]));
                stack.extend(self.children(Some(node)).rev().map(|child| (child, own)));
            }
        }
        subtree
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_follows_parents_and_not_the_order_of_nodes() {
        let mut tree = DraftTree::chain(&[TokenId(7), TokenId(8)]);
        tree.push(None, TokenId(8), 0.25);
        tree.push(Some(2), TokenId(9), 0.5);
        assert_eq!(tree.child(Some(0), TokenId(8)), Some(1));
        assert_eq!(tree.child(Some(1), TokenId(9)), None);
        assert_eq!(tree.path(Some(3)), [2, 3]);
        assert_eq!(Vec::from_iter(tree.follow(&[8, 9, 7].map(TokenId))), [2, 3]);
    }

    #[test]
    fn a_subtree_is_depth_first_and_has_no_orphans() {
        let mut tree = DraftTree::default();
        for (token, parent) in [None, None, None, Some(1), Some(0), Some(2)].into_iter().enumerate()
        {
            tree.push(parent, TokenId(token as u32), 1.0);
        }
        let subtree = tree.subtree(|node| node != 2);
        assert_eq!(subtree.tokens(), [0, 4, 1, 3].map(TokenId));
        assert_eq!(subtree.parents(), [None, Some(0), None, Some(2)]);
    }
}
