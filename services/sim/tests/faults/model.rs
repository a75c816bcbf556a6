//! A model so small that a run takes milliseconds. Every token depends on every KV cell before it,
//! so one wrong cell gives a wrong answer.

use tandem_domain::{BLOCK_TOKENS, BlockId, Chunk, NoiseKey, Request, TokenId};

pub const LAYERS: usize = 2;
pub const END: TokenId = TokenId(0);

pub type Page = [u64; BLOCK_TOKENS];

fn mix(a: u64, b: u64) -> u64 {
    (a.rotate_left(23) ^ b).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// All cells so far, folded.
#[derive(Clone, Copy)]
pub struct State(u64);

impl State {
    fn take(&mut self, cell: u64) -> u64 {
        self.0 = mix(self.0, cell);
        cell
    }

    /// Returns the token's cell in each layer.
    fn read(&mut self, token: TokenId) -> [u64; LAYERS] {
        [(); LAYERS].map(|()| self.take(mix(self.0, token.0.into())))
    }

    pub fn sample(self, key: NoiseKey) -> TokenId {
        TokenId((mix(self.0, key.0) >> 32) as u32 % 61)
    }
}

/// The answer with no cache, batch, draft or fault.
pub fn reference(revision: u8, request: &Request) -> Vec<TokenId> {
    let mut state = State(revision.into());
    let mut answer = Vec::new();
    let key = NoiseKey::new(request.seed, request.choice, &request.prompt);
    request.prompt.iter().for_each(|token| _ = state.read(*token));
    while answer.len() < request.max_tokens && answer.last() != Some(&END) {
        answer.push(state.sample(key));
        state.read(state.sample(key));
    }
    answer
}

/// One model's pool.
pub struct Kv {
    revision: u8,
    pub pages: Vec<[Page; LAYERS]>,
}

impl Kv {
    pub fn new(revision: u8, blocks: usize) -> Self {
        Self { revision, pages: vec![Default::default(); blocks] }
    }

    fn cell(&mut self, blocks: &[BlockId], position: usize, layer: usize) -> &mut u64 {
        &mut self.pages[blocks[position / BLOCK_TOKENS].index()][layer][position % BLOCK_TOKENS]
    }

    /// Computes a chunk from the cells before it, and returns the state after it.
    pub fn compute(&mut self, chunk: &Chunk<'_>) -> State {
        let mut state = State(self.revision.into());
        for position in 0..chunk.start {
            (0..LAYERS).for_each(|layer| _ = state.take(*self.cell(chunk.blocks, position, layer)));
        }
        for (token, position) in chunk.tokens.iter().zip(chunk.start..) {
            self.write(&mut state, chunk.blocks, position, *token);
        }
        state
    }

    pub fn write(
        &mut self,
        state: &mut State,
        blocks: &[BlockId],
        position: usize,
        token: TokenId,
    ) {
        for (layer, cell) in state.read(token).into_iter().enumerate() {
            *self.cell(blocks, position, layer) = cell;
        }
    }
}
