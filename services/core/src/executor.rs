//! What the engine core needs of whatever runs the models.

use std::time::Duration;

use tandem_domain::{
    BlockId, DraftPath, DraftWork, GroupId, Proposal, SeqId, TargetOutput, TargetWork, TokenId,
};
use tandem_scheduler::CacheWrites;

/// Called with a cache group and one of its layers, as soon as the chunks of a pass can be read there.
pub type LayerHook<'a> = &'a mut dyn FnMut(GroupId, usize);

/// Runs forward passes, and holds the data of the cache groups.
///
/// Each of the target's passes is submitted, sampled and collected, in that order. One more may be submitted before
/// a pass is collected, and is sampled only after that. The proposer never works for a sequence that is in flight.
pub trait Executor {
    /// Why the device could not do its work.
    type Error: std::fmt::Display;
    /// Changes one sequence's logits. It is made before the sequence reaches the engine.
    type LogitsProcessor;

    /// Runs a round of the proposer to its end, since the next round is planned from its result.
    fn propose(
        &mut self,
        work: &[DraftWork<'_>],
        on_layer: LayerHook<'_>,
    ) -> Result<Vec<Proposal>, Self::Error>;

    /// Starts the layers of the target's pass. A device with a queue is still at work when this returns.
    fn submit(
        &mut self,
        work: &[TargetWork<'_>],
        on_layer: LayerHook<'_>,
    ) -> Result<(), Self::Error>;

    /// Starts the sampling of the pass that was submitted last, with the logits processors as they are now.
    fn sample(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Waits for the oldest pass in flight. For each sequence it returns the prompt's tokens that were scored, and
    /// if there is a sampler, the token sampled after its chunk and after each draft token.
    fn collect(&mut self, on_layer: LayerHook<'_>) -> Result<Vec<TargetOutput>, Self::Error>;

    /// Makes these writes in order, and waits for them, since transfers are not ordered against queued work.
    fn write_cache(&mut self, writes: &CacheWrites) -> Result<(), Self::Error>;

    /// How long the finished passes have had the device in all.
    fn device_time(&self) -> Duration;

    /// Whether the device could run one step while the host plans the next.
    fn can_overlap(&self) -> bool {
        false
    }

    /// The time on the host, from any fixed moment.
    fn now(&self) -> Duration {
        self.device_time()
    }

    /// Fails if the device has had a fault.
    fn check(&self) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Frees the proposer's weights and buffers.
    fn drop_proposer(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Fills a block with zeros.
    fn clear_block(&mut self, group: GroupId, block: BlockId) -> Result<(), Self::Error>;

    /// Spoils a block from `slot` on, so that a read of those slots cannot go unnoticed.
    fn poison(&mut self, group: GroupId, block: BlockId, slot: usize) -> Result<(), Self::Error>;

    /// Gives a sequence its logits processor, or with `None` takes it away.
    fn set_processor(&mut self, _seq: SeqId, _processor: Option<Self::LogitsProcessor>) {}

    /// Takes all tokens of a step's sequences, once in that step and before anything is sampled for it.
    fn update_tokens(&mut self, _sequences: &[(SeqId, &[TokenId])]) {}

    /// Whether each of the `paths` is allowed by its sequence's grammar.
    fn are_viable(&mut self, paths: &[DraftPath]) -> Vec<bool> {
        vec![true; paths.len()]
    }
}
