//! One stream with all that feeds it: recorded launches, graphs, a clock and page-locked buffers.
//! All of it is allocated at the start.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Context, Event, Memory, Pinned, Stream};
use super::graph::{Graph, Work};
use super::launch::{Argument, Kernel, Launch};
use super::link::Call;
use crate::DeviceError;

/// Pieces, and copies to the device, that may be unfinished before the host waits for the oldest.
/// A drafted token takes two pieces and one copy.
const PIECES: usize = 64;
const BUFFERS: usize = 32;

/// The most bytes in one copy.
pub const BUFFER_BYTES: usize = 512 << 10;

/// A copy to the host that later work does not delay.
struct Readback {
    buffer: Pinned,
    end: Event,
    /// How many pieces had been started before it, and how much memory they held.
    pieces: usize,
    held: usize,
}

pub struct StreamContext {
    /// First, so that dropping a stream context waits for the stream before it frees anything.
    pub stream: Stream,
    recorded: Vec<Work>,
    /// What recorded launches use.
    named: Vec<Arc<Memory>>,
    /// What unfinished work uses.
    held: Vec<Arc<Memory>>,
    graphs: Vec<Graph>,
    /// The start and end of each piece, in a ring.
    clocks: Vec<[Event; 2]>,
    started: usize,
    finished: usize,
    pub time: Duration,
    /// A ring of buffers, each with the end of its last copy.
    buffers: Pinned,
    copied: Vec<Event>,
    copies: usize,
    /// The copies that are known to be done.
    settled: usize,
    readback: Option<Readback>,
}

impl StreamContext {
    pub fn new(context: &Arc<Context>) -> Result<Self, DeviceError> {
        Self::on(Stream::new(context)?)
    }

    pub fn on(stream: Stream) -> Result<Self, DeviceError> {
        let context = &Arc::clone(&stream.context);
        let clock = |_| Ok([Event::new(context, true)?, Event::new(context, true)?]);
        Ok(Self {
            stream,
            recorded: Vec::new(),
            named: Vec::new(),
            held: Vec::new(),
            graphs: Vec::new(),
            clocks: (0..PIECES).map(clock).collect::<Result<_, DeviceError>>()?,
            started: 0,
            finished: 0,
            time: Duration::ZERO,
            buffers: Pinned::new(context, BUFFERS * BUFFER_BYTES)?,
            copied: (0..BUFFERS).map(|_| Event::new(context, false)).collect::<Result<_, _>>()?,
            copies: 0,
            settled: 0,
            readback: None,
        })
    }

    /// Adds a launch of `[blocks, threads]` to the current piece, unless it has no blocks.
    pub fn record(&mut self, kernel: &Kernel, grid: [usize; 2], arguments: &[Argument<'_>]) {
        if grid[0] == 0 {
            return;
        }
        let mut launch = Launch::new(kernel, grid, arguments);
        // NCCL may end a collective with work that is no kernel, and only a kernel can have an early dependent.
        launch.starts_early &= !matches!(self.recorded.last(), Some(Work::Collective(_)));
        self.recorded.push(Work::Launch(launch));
        for argument in arguments {
            match argument {
                Argument::Memory(memory, _) => self.named.push(Arc::clone(memory)),
                Argument::TensorMaps(maps) => {
                    self.named.extend(maps.iter().map(|map| Arc::clone(&map.memory)))
                }
                Argument::Word(_) => {}
            }
        }
    }

    /// Adds a collective, which uses this memory, to the current piece.
    pub fn record_collective(&mut self, call: Call, memory: [&Arc<Memory>; 2]) {
        self.recorded.push(Work::Collective(call));
        self.named.extend(memory.map(Arc::clone));
    }

    /// Makes a graph of the current piece.
    pub fn build_graph(&mut self) -> Result<(), DeviceError> {
        let work = self.recorded.drain(..).collect();
        let memory = self.named.drain(..).collect();
        self.graphs.push(Graph::new(&self.stream, work, memory)?);
        Ok(())
    }

    pub fn forget_graphs(&mut self) -> Result<(), DeviceError> {
        self.wait(0)?;
        self.graphs.clear();
        Ok(())
    }

    /// Starts the current piece. It is replayed only if a graph has the very same launches, so a
    /// graph is never stale.
    pub fn submit(&mut self) -> Result<(), DeviceError> {
        if self.recorded.is_empty() {
            return Ok(());
        }
        let started = self.timed(|stream_context| {
            match stream_context.graphs.iter().find(|graph| graph.work == stream_context.recorded) {
                Some(graph) => graph.start(&stream_context.stream),
                None => stream_context
                    .recorded
                    .iter()
                    .try_for_each(|work| work.start(&stream_context.stream)),
            }
        });
        self.recorded.clear();
        self.held.append(&mut self.named);
        started
    }

    /// Makes a piece of what `start` puts on the stream.
    pub fn timed(
        &mut self,
        start: impl FnOnce(&Self) -> Result<(), DeviceError>,
    ) -> Result<(), DeviceError> {
        self.retire(PIECES - 1)?;
        let [before, after] = &self.clocks[self.started % PIECES];
        before.record(&self.stream)?;
        start(self)?;
        after.record(&self.stream)?;
        self.started += 1;
        Ok(())
    }

    fn retire(&mut self, unfinished: usize) -> Result<(), DeviceError> {
        if self.started - self.finished <= unfinished {
            return Ok(());
        }
        let last = self.started - unfinished - 1;
        self.clocks[last % PIECES][1].wait()?;
        while self.finished <= last {
            let [before, after] = &self.clocks[self.finished % PIECES];
            self.time += after.since(before)?;
            self.finished += 1;
        }
        Ok(())
    }

    /// Submits, and waits until at most `unfinished` pieces are left; with none, for copies too.
    pub fn wait(&mut self, unfinished: usize) -> Result<(), DeviceError> {
        self.submit()?;
        if unfinished == 0 {
            self.stream.wait()?;
            self.settled = self.copies;
            self.held.clear();
            self.readback.iter_mut().for_each(|readback| readback.held = 0);
        }
        self.retire(unfinished)?;
        self.stream.context.health()
    }

    /// The offset of a buffer that no copy uses.
    fn next_buffer(&mut self) -> Result<usize, DeviceError> {
        if self.copies - self.settled == BUFFERS {
            self.copied[self.copies % BUFFERS].wait()?;
            self.settled += 1;
        }
        Ok(self.copies % BUFFERS * BUFFER_BYTES)
    }

    /// Queues a copy to some `bytes` of `to`. `fill` writes each buffer's worth of them, given its
    /// offset among them.
    pub fn write(
        &mut self,
        to: &Arc<Memory>,
        bytes: Range<usize>,
        mut fill: impl FnMut(usize, &mut [u8]),
    ) -> Result<(), DeviceError> {
        self.submit()?;
        self.held.push(Arc::clone(to));
        for offset in (0..bytes.len()).step_by(BUFFER_BYTES) {
            let buffer = self.next_buffer()?;
            let len = BUFFER_BYTES.min(bytes.len() - offset);
            fill(offset, &mut self.buffers.bytes()[buffer..][..len]);
            self.stream.upload((to, bytes.start + offset), (&self.buffers, buffer), len)?;
            self.copied[self.copies % BUFFERS].record(&self.stream)?;
            self.copies += 1;
        }
        Ok(())
    }

    /// Queues a copy of a slice to the start of `to`.
    pub fn write_bytes(&mut self, to: &Arc<Memory>, from: &[u8]) -> Result<(), DeviceError> {
        self.write_bytes_at(to, 0, from)
    }

    /// Queues a copy of a slice to `to`, from byte `start` on.
    pub fn write_bytes_at(
        &mut self,
        to: &Arc<Memory>,
        start: usize,
        from: &[u8],
    ) -> Result<(), DeviceError> {
        self.write(to, start..start + from.len(), |at, buffer| {
            buffer.copy_from_slice(&from[at..][..buffer.len()]);
        })
    }

    /// Waits for all work, and copies the first bytes of `from`.
    pub fn read(&mut self, from: &Memory, into: &mut [u8]) -> Result<(), DeviceError> {
        self.submit()?;
        // The stream is done with earlier copies from these buffers before it starts this one.
        for (index, part) in into.chunks_mut(BUFFERS * BUFFER_BYTES).enumerate() {
            let offset = index * BUFFERS * BUFFER_BYTES;
            self.stream.download((&self.buffers, 0), (from, offset), part.len())?;
            self.stream.wait()?;
            part.copy_from_slice(&self.buffers.bytes()[..part.len()]);
        }
        self.wait(0)
    }

    /// Makes room for [reads](Self::start_read) of so many bytes, while none is unfinished.
    pub fn reserve_readback(&mut self, bytes: usize) -> Result<(), DeviceError> {
        if self.readback.as_mut().is_some_and(|readback| readback.buffer.bytes().len() >= bytes) {
            return Ok(());
        }
        self.stream.wait()?;
        let context = &self.stream.context;
        let buffer = Pinned::new(context, bytes)?;
        let end = Event::new(context, false)?;
        self.readback = Some(Readback { buffer, end, pieces: 0, held: 0 });
        Ok(())
    }

    /// Submits, and queues a copy of the first `len` bytes of `from`.
    pub fn start_read(&mut self, from: &Arc<Memory>, len: usize) -> Result<(), DeviceError> {
        self.submit()?;
        self.held.push(Arc::clone(from));
        let readback = self.readback.as_mut().expect("room was reserved");
        readback.pieces = self.started;
        readback.held = self.held.len();
        if len > 0 {
            self.stream.download((&readback.buffer, 0), (from, 0), len)?;
        }
        readback.end.record(&self.stream)
    }

    /// Waits for the copy that was started last, and for no later work.
    pub fn finish_read(&mut self, into: &mut [u8]) -> Result<(), DeviceError> {
        let readback = self.readback.as_mut().expect("room was reserved");
        readback.end.wait()?;
        into.copy_from_slice(&readback.buffer.bytes()[..into.len()]);
        self.held.drain(..std::mem::take(&mut readback.held));
        let later_pieces = self.started - readback.pieces;
        self.retire(later_pieces)?;
        self.stream.context.health()
    }

    /// Memory that is zero for every stream.
    pub fn zeroed(&mut self, bytes: usize) -> Result<Arc<Memory>, DeviceError> {
        let memory = Memory::new(&self.stream.context, bytes)?;
        if bytes > 0 {
            self.stream.fill((&memory, 0), bytes, 0)?;
            self.stream.wait()?;
        }
        Ok(memory)
    }
}
