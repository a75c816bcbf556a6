//! The draft tokens of one sequence in one step.

use crate::TokenId;

/// Draft tokens, each with its parent and its probability. A node is an index, and comes after its
/// parent. The parent `None` is the sequence's last token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DraftTree {
    tokens: Vec<TokenId>,
    parents: Vec<Option<usize>>,
    probabilities: Vec<f64>,
}

impl DraftTree {
    /// A tree in which each token follows the one before.
    pub fn chain(tokens: impl IntoIterator<Item = (TokenId, f64)>) -> Self {
        let mut tree = Self::default();
        for (token, probability) in tokens {
            tree.push(tree.last(), token, probability);
        }
        tree
    }

    /// Adds a token that has this `probability` once its parent is accepted.
    pub fn push(&mut self, parent: Option<usize>, token: TokenId, probability: f64) {
        assert!(parent.is_none_or(|parent| parent < self.len()));
        self.tokens.push(token);
        self.parents.push(parent);
        self.probabilities.push(probability);
    }

    /// Keeps the first `len` nodes.
    pub fn truncate(&mut self, len: usize) {
        self.tokens.truncate(len);
        self.parents.truncate(len);
        self.probabilities.truncate(len);
    }

    /// The number of nodes.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether it has no nodes.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// The node that was added last.
    pub fn last(&self) -> Option<usize> {
        self.len().checked_sub(1)
    }

    /// Each node's token.
    pub fn tokens(&self) -> &[TokenId] {
        &self.tokens
    }

    /// The probability of a node once its parent is accepted.
    pub fn probability(&self, node: usize) -> f64 {
        self.probabilities[node]
    }

    /// The probability that a node is accepted together with all its ancestors.
    pub fn path_probability(&self, node: Option<usize>) -> f64 {
        let path = std::iter::successors(node, |node| self.parents[*node]);
        path.map(|node| self.probabilities[node]).product()
    }

    /// The child of `parent` that has this token.
    pub fn child(&self, parent: Option<usize>, token: TokenId) -> Option<usize> {
        let mut later = parent.map_or(0, |parent| parent + 1)..self.len();
        later.find(|node| self.parents[*node] == parent && self.tokens[*node] == token)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_follows_parents_and_not_the_order_of_nodes() {
        let mut tree = DraftTree::chain([(TokenId(7), 0.5), (TokenId(8), 0.5)]);
        tree.push(None, TokenId(8), 0.25);
        tree.push(Some(2), TokenId(9), 0.5);
        assert_eq!(tree.child(None, TokenId(8)), Some(2));
        assert_eq!(tree.child(Some(0), TokenId(8)), Some(1));
        assert_eq!(tree.child(Some(1), TokenId(9)), None);
        let paths = [None, Some(1), Some(3)].map(|node| tree.path_probability(node));
        assert_eq!(paths, [1.0, 0.25, 0.125]);
    }
}
