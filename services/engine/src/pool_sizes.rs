//! Divides a target's KV memory between the layers that keep all tokens and those that keep a window.

use tandem_domain::Blocks;
use tandem_kv_cache::SlidingWindow;

/// The pool of windows has room for as many sequences of this length as would fit if no block were freed,
/// or rather for this part of them. The rest of the memory goes to longer sequences.
const SHORT_SEQUENCE_TOKENS: f64 = 1024.0;
const SHORT_SEQUENCE_SHARE: f64 = 0.9;

/// A size for each of the two pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split<T> {
    pub whole: T,
    pub windows: T,
}

/// Pools that together take no more memory than `blocks` in each would. A sequence that fits in the whole
/// one fits in the other.
pub fn split(blocks: Blocks, block_bytes: Split<usize>, window: SlidingWindow) -> Split<Blocks> {
    let kept_share = ((window.span() + Blocks(1)).tokens() as f64 / SHORT_SEQUENCE_TOKENS).min(1.0);
    let for_many = Blocks((blocks.0 as f64 * SHORT_SEQUENCE_SHARE * kept_share) as usize);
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
        assert_eq!(sizes(100, 12, 12, 128), [100, 100], "too small to divide");
    }
}
