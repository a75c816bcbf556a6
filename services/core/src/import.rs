//! A decode node's side of a handoff.

use std::time::Duration;

use tandem_domain::PerGroup;
use tandem_kv_cache::Handoff;
use tandem_scheduler::Imported;

use crate::{Command, Effect, ImportAction};

/// How far an answer's import has come. Times are the driver's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Import {
    /// A prefill node should connect.
    Expected,
    /// One has, and waits for blocks.
    Requested,
    /// It may write to the blocks.
    Open { since: Duration },
    /// It may be writing still, until the driver confirms the revocation.
    Revoking { since: Duration },
    /// Nobody else writes to the blocks, or ever will.
    Over,
}

impl Import {
    /// The scheduler has reserved the blocks.
    pub fn reserved<P>(&mut self, now: Duration, handoff: Handoff, effects: &mut Vec<Effect<P>>) {
        if *self == Self::Requested {
            *self = Self::Open { since: now };
            effects.push(Effect::Import(ImportAction::Grant(handoff)));
        }
    }

    /// Takes no more KV. Until the import is [over](Self::Over), its blocks must not change hands.
    pub fn end<P>(&mut self, effects: &mut Vec<Effect<P>>) {
        match *self {
            Self::Expected | Self::Requested => {
                if std::mem::replace(self, Self::Over) == Self::Requested {
                    effects.push(Effect::Import(ImportAction::Refuse));
                }
                effects.push(Effect::Engine(Command::EndImport(Imported::default())));
            }
            Self::Open { since } => {
                *self = Self::Revoking { since };
                effects.push(Effect::Import(ImportAction::Revoke));
            }
            Self::Revoking { .. } | Self::Over => {}
        }
    }

    /// The driver has stopped the writes, after so many `tokens` and `bytes`.
    pub fn revoked<P>(
        &mut self,
        now: Duration,
        tokens: PerGroup<usize>,
        bytes: u64,
        effects: &mut Vec<Effect<P>>,
    ) {
        if let Self::Revoking { since } = *self {
            *self = Self::Over;
            effects.push(Effect::Engine(Command::EndImport(Imported {
                tokens,
                bytes,
                time: now - since,
            })));
        }
    }
}
