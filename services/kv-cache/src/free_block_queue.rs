//! The order in which cached blocks are evicted. Every operation costs O(1).

use tandem_domain::{BlockId, Blocks};

/// A ring of block ids, from the one released first to the one released last.
pub struct FreeBlockQueue {
    /// For each block in the ring, those before and after it. The last entry is the ring's head.
    links: Vec<[u32; 2]>,
    len: usize,
}

impl FreeBlockQueue {
    pub fn new(size: Blocks) -> Self {
        Self { links: vec![[size.0 as u32; 2]; size.0 + 1], len: 0 }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// `id` is not in the ring.
    pub fn push(&mut self, id: BlockId) {
        let head = self.links.len() - 1;
        let newest = std::mem::replace(&mut self.links[head][0], id.0);
        self.links[newest as usize][1] = id.0;
        self.links[id.index()] = [newest, head as u32];
        self.len += 1;
    }

    /// Makes `id`, which is not in the ring, the next to be taken.
    pub fn push_oldest(&mut self, id: BlockId) {
        let head = self.links.len() - 1;
        let oldest = std::mem::replace(&mut self.links[head][1], id.0);
        self.links[oldest as usize][0] = id.0;
        self.links[id.index()] = [head as u32, oldest];
        self.len += 1;
    }

    /// `id` is in the ring.
    pub fn remove(&mut self, id: BlockId) {
        let [before, after] = self.links[id.index()];
        self.links[before as usize][1] = after;
        self.links[after as usize][0] = before;
        self.len -= 1;
    }

    pub fn oldest(&self) -> Option<BlockId> {
        (self.len > 0).then(|| BlockId(self.links[self.links.len() - 1][1]))
    }
}
