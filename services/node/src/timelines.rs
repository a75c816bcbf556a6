//! The stages of each traced sequence, as spans. They hang directly from the router's, so that a node that
//! dies leaves no span without its parent.

use std::collections::HashMap;

use tandem_domain::{NodeId, SeqId};
use tandem_telemetry::{Kind, Span};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// It waits for blocks, for rows or for the other node.
    Queue,
    /// It has blocks, and a prefill node writes to them.
    Receive,
    Prefill,
    Decode,
}

pub struct Timeline {
    parent: Span,
    node: NodeId,
    current: Option<(Stage, Span)>,
}

impl Timeline {
    /// One that is in the queue from now on, if anybody will see it.
    pub fn begin(parent: &Span, node: &NodeId) -> Option<Box<Self>> {
        let mut timeline = parent.is_sampled().then(|| {
            Box::new(Self { parent: parent.clone(), node: node.clone(), current: None })
        })?;
        timeline.enter(Stage::Queue);
        Some(timeline)
    }

    fn enter(&mut self, stage: Stage) {
        if self.current.as_ref().is_some_and(|(current, _)| *current == stage) {
            return;
        }
        self.current = None;
        let name = match stage {
            Stage::Queue => "queue",
            Stage::Receive => "receive",
            Stage::Prefill => "prefill",
            Stage::Decode => "decode",
        };
        let span = self.parent.child(name, Kind::Server);
        span.text("tandem.node", &self.node.0);
        self.current = Some((stage, span));
    }
}

#[derive(Default)]
pub struct Timelines(HashMap<SeqId, Box<Timeline>>);

impl Timelines {
    pub fn insert(&mut self, seq: SeqId, timeline: Box<Timeline>) {
        self.0.insert(seq, timeline);
    }

    /// The `stage` is asked for only if the sequence is traced.
    pub fn enter(&mut self, seq: SeqId, stage: impl FnOnce() -> Stage) {
        if let Some(timeline) = self.0.get_mut(&seq) {
            timeline.enter(stage());
        }
    }

    pub fn end(&mut self, seq: SeqId) {
        self.0.remove(&seq);
    }
}
