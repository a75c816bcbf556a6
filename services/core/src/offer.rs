//! The peer's side of a pull: an export of blocks that are all cached.

use tandem_domain::{GroupId, PerGroup};
use tandem_kv_cache::Handoff;
use tandem_scheduler::Output;

use crate::export::Export;
use crate::{Effect, ExportAction, Input};

pub struct Offer {
    /// The leading tokens that the receiver has already.
    receiver_cached: usize,
    /// Once the scheduler has pinned more than those.
    pub export: Option<Export>,
    /// From then until the receiver's grant.
    pinned: Option<Handoff>,
}

impl Offer {
    pub fn new(receiver_cached: usize) -> Self {
        Self { receiver_cached, export: None, pinned: None }
    }

    /// Takes an input, on a node whose transferable groups have so many `layers`.
    pub fn handle<P>(
        &mut self,
        input: Input,
        layers: &PerGroup<usize>,
        effects: &mut Vec<Effect<P>>,
    ) {
        match input {
            Input::Engine(Output::Offered(handoff)) => {
                let tokens = handoff.goal[GroupId::PRIMARY];
                if tokens <= self.receiver_cached {
                    return effects.push(Effect::Export(ExportAction::Finish { cached: tokens }));
                }
                effects.push(self.export.insert(Export::new(tokens + 1)).connect());
                self.pinned = Some(handoff);
            }
            Input::Granted(held) => {
                if let Some((export, handoff)) = self.export.as_mut().zip(self.pinned.take()) {
                    export.send_cached(handoff, &held, layers, effects);
                }
            }
            _ => {}
        }
    }
}
