//! Divides a target's KV memory between the layers that keep all tokens and those that keep a window.

use tandem_domain::Blocks;

use crate::SlidingWindow;

/// Sequences of this length or more may fill the memory. Shorter ones fill the pool of windows first.
const SHORT_SEQUENCE_TOKENS: f64 = 1024.0;
/// The pool of windows has room for at least so many sequences of any length, if the memory has.
const LEAST_SEQUENCES: usize = 64;
/// The most of their memory that layers with a window keep. The rest goes to longer sequences.
const MOST_KEPT: f64 = 0.9;

/// A size for each of the two pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split<T> {
    /// For the layers that keep all tokens.
    pub whole: T,
    /// For the layers that keep a window.
    pub windows: T,
}

/// Pools that together take no more memory than `blocks` in each would. A sequence that fits in the whole
/// one fits in the other.
pub fn split(blocks: Blocks, block_bytes: Split<usize>, window: SlidingWindow) -> Split<Blocks> {
    let each = window.span() + Blocks(1);
    let most = blocks.0 as f64 * MOST_KEPT;
    let for_short = most * each.tokens() as f64 / SHORT_SEQUENCE_TOKENS;
    let for_least = window.most_blocks().0 + LEAST_SEQUENCES * each.0;
    let for_many = Blocks(for_short.max(for_least as f64).min(most) as usize);
    // With room for two, a reservation or a prompt need not wait for the only answer to end.
    let for_two = window.most_blocks() + window.most_blocks();
    let windows = for_many.max(for_two).min(blocks);
    let gained = (blocks - windows).0 * block_bytes.windows / block_bytes.whole;
    Split { whole: blocks + Blocks(gained), windows }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_that_windows_save_goes_to_longer_sequences() {
        let sizes = |blocks, whole, windows, tokens| {
            let window = SlidingWindow { tokens, step_tokens: 512 };
            let Split { whole, windows } = split(Blocks(blocks), Split { whole, windows }, window);
            [whole.0, windows.0]
        };
        assert_eq!(sizes(10_000, 12, 12, 128), [18_594, 1406], "gpt-oss");
        assert_eq!(sizes(10_000, 1, 31, 4096), [41_000, 9000], "Mistral 7B");
        assert_eq!(sizes(2000, 12, 12, 128), [3299, 701], "room for 64 windows and a prompt");
        assert_eq!(sizes(500, 12, 12, 128), [550, 450], "too small for so many");
        assert_eq!(sizes(100, 12, 12, 128), [100, 100], "too small to divide");
    }
}
