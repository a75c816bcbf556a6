//! What a handoff does with a KV pool: it reads, writes, copies and checksums pages.

use fastrand::Rng;
use tandem_domain::{BlockId, Blocks};

use super::compare::{Precision, Recorder};
use super::inputs::Outputs;
use crate::{DeviceError, Heads, KvShape, KvStore, Ops};

const LAYER: usize = 1;

/// How many bytes of each block differ from its page in `pages`. Backends differ in the size of a
/// page, so the bytes themselves cannot be compared with the reference's.
fn wrong_bytes(
    kv: &dyn KvStore,
    blocks: &[BlockId],
    pages: &[u8],
) -> Result<Vec<f32>, DeviceError> {
    let mut page = vec![0; kv.page_bytes()];
    let count = |(block, wanted): (&BlockId, &[u8])| {
        kv.read(LAYER, &[*block], &mut page)?;
        Ok(page.iter().zip(wanted).filter(|(got, want)| got != want).count() as f32)
    };
    blocks.iter().zip(pages.chunks(kv.page_bytes())).map(count).collect()
}

pub fn run<B: Ops>(backend: &B, rng: &mut Rng, heads: Heads) -> Outputs {
    let mut recorder = Recorder::new(backend);
    let shape = KvShape { layers: LAYER + 1, heads, blocks: Blocks(5) };
    let [source, copy] = [backend.kv(shape)?, backend.kv(shape)?];
    let [source_blocks, copy_blocks] = [[3, 0, 4], [1, 4, 2]].map(|ids| ids.map(BlockId));
    let mut pages = vec![0; source_blocks.len() * source.page_bytes()];
    rng.fill(&mut pages);

    source.write(LAYER, &source_blocks, &pages)?;
    let wrong = wrong_bytes(&source, &source_blocks, &pages)?;
    let written = recorder.values("wrong bytes after a write", Precision::Exact, wrong);
    copy.copy(LAYER, &copy_blocks, (&source, &source_blocks))?;
    let wrong = wrong_bytes(&copy, &copy_blocks, &pages)?;
    let copied = recorder.values("wrong bytes after a copy", Precision::Exact, wrong);

    let checksum = source.checksum(LAYER, &source_blocks)?;
    let mut matches = vec![f32::from(copy.checksum(LAYER, &copy_blocks)? == checksum)];
    // A flipped bit in each 32-bit word of the last 16 bytes, which a GPU reads at once.
    for byte in (pages.len() - 16..pages.len()).step_by(4) {
        pages[byte] ^= 1;
        copy.write(LAYER, &copy_blocks, &pages)?;
        matches.push(f32::from(copy.checksum(LAYER, &copy_blocks)? == checksum));
        pages[byte] ^= 1;
    }
    Ok(vec![written, copied, recorder.values("matching checksums", Precision::Exact, matches)])
}
