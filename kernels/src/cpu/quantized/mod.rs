//! Quantized weights packed for the GEMM.
//!
//! Panels and planes are those of plain weights. Each plane has eight inputs of every block, in
//! quads: a lane is the codes of four inputs for one output. Codes of up to six bits keep their low
//! four there, two quads to a word, and each further bit in a stream of its own, eight quads to a
//! word. E4M3 codes lie input by input. A last stream has the factors of all lanes side by side.

mod gemm;
mod tile;

use super::layout::{PANEL, PLANES, Source};
use super::pool::{Disjoint, Pool};
use crate::DeviceError;
use crate::host::Buffer;
use crate::quant::{BLOCK, Code, Part, Scheme};

/// A word for each lane.
const LINE: usize = 4 * PANEL;

/// The most blocks that all tiles of a band visit while they stay in the nearest cache.
const SLAB: usize = 16;

/// The streams after the planes.
const HIGH: usize = PLANES;
const FACTORS: usize = PLANES + 1;

/// Bytes that a panel has for one block in each plane, and in the stream of high bits.
const fn block_bytes(code: Code) -> (usize, usize) {
    if code.bits() == 8 { (2 * LINE, 0) } else { (LINE, (code.bits() - 4) * LINE) }
}

/// Outputs of one scheme.
pub struct Quantized {
    scheme: Scheme,
    inputs: usize,
    /// For each stream, where it starts and the bytes that a panel has in it.
    streams: [(usize, usize); FACTORS + 1],
    /// Where each part starts among a row's factors.
    starts: [usize; 6],
    /// Blocks in each of its slabs, which are nearly equal.
    slab: usize,
    bytes: Buffer<u8>,
}

impl Quantized {
    /// Room for so many panels.
    pub(super) fn new(scheme: Scheme, inputs: usize, panels: usize) -> Result<Self, DeviceError> {
        let has = |part| scheme.factor(part).is_some();
        assert!(!scheme.has_offset() || scheme.run() == BLOCK);
        assert!(!(has(Part::Zero) && has(Part::Minimum)));
        let mut end = 0usize;
        let blocks = inputs.div_ceil(BLOCK);
        let (plane, high) = block_bytes(scheme.code);
        let streams = std::array::from_fn(|stream| {
            let share = match stream {
                HIGH => blocks * high,
                FACTORS => PANEL * scheme.factor_bytes(inputs),
                _ => blocks * plane,
            };
            // Streams start at different places in a page, so that they do not compete for cache sets.
            let start = end.next_multiple_of(4096) + stream * 640;
            end = start + panels * share;
            (start, share)
        });
        let slab = blocks.div_ceil(blocks.div_ceil(SLAB));
        let starts = scheme.columns(inputs).map(|column| column.start);
        Ok(Self { scheme, inputs, streams, starts, slab, bytes: Buffer::huge(end)? })
    }

    fn fill_panels(&mut self, pool: &Pool, first: usize, source: &Source<'_>) {
        let Self { scheme, inputs, streams, .. } = *self;
        let all = Disjoint::new(&mut self.bytes);
        pool.for_each(source.panels(), |panel| {
            let at = first + panel;
            // SAFETY: each panel has its own stretch of each stream, and one task.
            let mut to = streams.map(|(start, share)| unsafe {
                all.get(start + at * share..start + (at + 1) * share)
            });
            let rows = source.panel(panel);
            scheme.interleave(&rows, inputs, to[FACTORS]);
            for block in 0..inputs.div_ceil(BLOCK) {
                for (lane, row) in rows.iter().enumerate().filter(|(_, row)| !row.is_empty()) {
                    pack_block(scheme.code, &row[block * BLOCK..][..BLOCK], block, lane, &mut to);
                }
            }
        });
    }

    /// A panel's part of each stream.
    #[inline(always)]
    fn panel(&self, panel: usize) -> [&[u8]; FACTORS + 1] {
        let bytes: &[u8] = &self.bytes;
        std::array::from_fn(|stream| {
            let (start, share) = self.streams[stream];
            &bytes[start + panel * share..][..share]
        })
    }

    fn unpack(&self, output: usize, into: &mut [f32]) {
        let Self { scheme, inputs, .. } = self;
        let lane = output % PANEL;
        let streams = self.panel(output / PANEL);
        let (plane, high) = block_bytes(scheme.code);
        let code = |input: usize| {
            let block = input / BLOCK;
            let quad = input % BLOCK / 4;
            let byte = 4 * lane + input % 4;
            let low = &streams[quad / 2][block * plane..];
            match scheme.code {
                Code::E4m3 => low[input % 8 * PANEL + lane],
                Code::U8 => low[quad % 2 * LINE + byte],
                _ => (0..high / LINE).fold(low[byte] >> (quad % 2 * 4) & 15, |code, bit| {
                    code | (streams[HIGH][block * high + bit * LINE + byte] >> quad & 1)
                        << (4 + bit)
                }),
            }
        };
        let mut row = Vec::from_iter((0..inputs.next_multiple_of(BLOCK)).map(code));
        for (at, size) in scheme.numbers(*inputs) {
            row.extend(&streams[FACTORS][at * PANEL + lane * size..][..size]);
        }
        into.copy_from_slice(&scheme.decode(&row, *inputs));
    }
}

fn pack_block(code: Code, codes: &[u8], block: usize, lane: usize, to: &mut [&mut [u8]]) {
    let (plane, high) = block_bytes(code);
    if code == Code::E4m3 {
        for (input, code) in codes.iter().enumerate() {
            to[input / 8][block * plane + input % 8 * PANEL + lane] = *code;
        }
        return;
    }
    let quads: [u32; 8] = bytemuck::pod_read_unaligned(codes);
    let mut put = |stream: usize, at: usize, word: u32| {
        to[stream][at + 4 * lane..][..4].copy_from_slice(&word.to_le_bytes());
    };
    for (stream, [first, second]) in quads.as_chunks().0.iter().enumerate() {
        if code == Code::U8 {
            put(stream, block * plane, *first);
            put(stream, block * plane + LINE, *second);
        } else {
            put(stream, block * plane, first & 0x0f0f_0f0f | (second & 0x0f0f_0f0f) << 4);
        }
    }
    for bit in 0..high / LINE {
        let bits =
            quads.iter().enumerate().map(|(quad, word)| (word >> (4 + bit) & 0x0101_0101) << quad);
        put(HIGH, block * high + bit * LINE, bits.sum());
    }
}
