//! The offloader's side of the tiers' protocol, on pools that the host cannot reach in place.

use std::io::{self, IoSlice, IoSliceMut};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tandem_domain::{BlockHash, BlockId, Blocks, Digest, GroupId, KeyId, PerGroup, Tier};
use tandem_kernels::{DeviceError, Heads, KvShape, KvShard, KvStore};
use tandem_kv_cache::tiers::LoadOutcome::{self, Arrived, Damaged, Skipped};
use tandem_kv_cache::tiers::{BlockLoad, CopyId, DISK_BYTES_IN_FLIGHT, Source, StoredBlock};
use tandem_kv_cache::tiers::{TierAction, TierEvent, TierLoad, TierStore};
use tandem_offload::{Disk, Files, GroupPool, Offloader, Report, TierContents, Tiers};
use tempfile::{TempDir, tempdir};

const LAYERS: usize = 2;
const BLOCKS: usize = 4;
const HANG: Duration = Duration::from_secs(120);

struct MockPool {
    heads: Range<usize>,
    head_bytes: usize,
    /// As `[block][layer]`.
    pages: Mutex<Vec<Vec<u8>>>,
    is_broken: AtomicBool,
}

impl MockPool {
    fn new(heads: Range<usize>, head_bytes: usize) -> Arc<Self> {
        let pages = Mutex::new(vec![vec![0; heads.len() * head_bytes]; BLOCKS * LAYERS]);
        Arc::new(Self { heads, head_bytes, pages, is_broken: false.into() })
    }

    /// Its part of the block that a `seed` stands for.
    fn pages_of(&self, seed: u64) -> Vec<Vec<u8>> {
        let page = |layer: usize| {
            let mut page = vec![0; self.page_bytes()];
            for (bytes, head) in page.chunks_mut(self.head_bytes).zip(self.heads.clone()) {
                fastrand::Rng::with_seed(seed << 16 | (layer << 8 | head) as u64).fill(bytes);
            }
            page
        };
        (0..LAYERS).map(page).collect()
    }

    fn fill(&self, block: usize, seed: u64) {
        self.pages.lock()[block * LAYERS..][..LAYERS].clone_from_slice(&self.pages_of(seed));
    }

    fn holds(&self, block: usize, seed: u64) -> bool {
        self.pages.lock()[block * LAYERS..][..LAYERS] == self.pages_of(seed)
    }

    fn check(&self) -> Result<(), DeviceError> {
        match self.is_broken.load(Ordering::SeqCst) {
            true => Err(DeviceError::Unavailable("it is broken".into())),
            false => Ok(()),
        }
    }
}

impl KvStore for MockPool {
    fn shape(&self) -> KvShape {
        let heads = Heads { query: self.heads.len(), kv: self.heads.len(), dim: 1 };
        KvShape { layers: LAYERS, heads, blocks: Blocks(BLOCKS) }
    }

    fn page_bytes(&self) -> usize {
        self.heads.len() * self.head_bytes
    }

    fn read(&self, layer: usize, blocks: &[BlockId], into: &mut [u8]) -> Result<(), DeviceError> {
        for (block, into) in blocks.iter().zip(into.chunks_mut(self.page_bytes())) {
            into.copy_from_slice(&self.pages.lock()[block.index() * LAYERS + layer]);
        }
        self.check()
    }

    fn write(&self, layer: usize, blocks: &[BlockId], from: &[u8]) -> Result<(), DeviceError> {
        for (block, from) in blocks.iter().zip(from.chunks(self.page_bytes())) {
            self.pages.lock()[block.index() * LAYERS + layer].copy_from_slice(from);
        }
        self.check()
    }

    fn poison(&self, _block: BlockId, _slot: usize) -> Result<(), DeviceError> {
        unreachable!("the tiers poison nothing")
    }
}

/// A disk whose reads and writes hang while its gate is locked.
struct Gated {
    files: Arc<dyn Files>,
    gate: Arc<RwLock<()>>,
}

impl Files for Gated {
    fn read(&self, name: &str, into: &mut [IoSliceMut<'_>]) -> io::Result<()> {
        drop(self.gate.read());
        self.files.read(name, into)
    }

    fn write(&self, name: &str, from: &mut [IoSlice<'_>]) -> io::Result<()> {
        drop(self.gate.read());
        self.files.write(name, from)
    }

    fn remove(&self, name: &str) {
        self.files.remove(name);
    }
}

struct Harness {
    offloader: Offloader,
    contents: Vec<TierContents>,
    reports: mpsc::Receiver<Report>,
    gate: Arc<RwLock<()>>,
}

fn block(group: usize, seed: u64) -> StoredBlock {
    StoredBlock {
        hash: BlockHash(Digest::of("test", [seed.to_le_bytes()])),
        group: GroupId(group),
        place: seed as u32,
        parent: !seed,
        key: KeyId(seed << 40),
    }
}

impl Harness {
    fn start(groups: &[Vec<Arc<MockPool>>], host_bytes: u64, folder: Option<&TempDir>) -> Self {
        let gate = Arc::default();
        let disk = folder.map(|folder| {
            let mut disk = Disk::open(folder.path(), Some(1 << 30), 1).unwrap().remove(0);
            disk.files = Arc::new(Gated { files: disk.files, gate: Arc::clone(&gate) });
            disk
        });
        let shard =
            |pool: &Arc<MockPool>| KvShard { store: pool.clone(), first_head: pool.heads.start };
        let pools = groups.iter().map(|ranks| GroupPool {
            revision: Digest::of("test", [ranks[0].head_bytes.to_le_bytes()]),
            shards: ranks.iter().map(shard).collect(),
        });
        let (sender, reports) = mpsc::channel();
        let report = move |report| _ = sender.send(report);
        let (offloader, contents) =
            Offloader::start(Tiers { host_bytes, disk }, PerGroup::from_iter(pools), report)
                .unwrap();
        Self { offloader, contents, reports, gate }
    }

    fn event(&self) -> TierEvent {
        match self.reports.recv_timeout(HANG).unwrap() {
            Report::Event(event) => event,
            other => panic!("{other:?}"),
        }
    }

    /// Returns once the pool has been read.
    fn start_store(&self, tier: Tier, blocks: Vec<(StoredBlock, Source)>) {
        self.offloader.submit(TierAction::Store(TierStore { id: CopyId(0), tier, blocks }));
        assert_eq!(self.event(), TierEvent::Read(CopyId(0)));
    }

    fn stored(&self) -> Vec<bool> {
        let TierEvent::Stored { is_stored, .. } = self.event() else {
            panic!("no store has ended")
        };
        is_stored
    }

    fn store(&self, tier: Tier, block: StoredBlock, source: Source) {
        self.start_store(tier, vec![(block, source)]);
        assert_eq!(self.stored(), [true]);
    }

    /// Loads blocks into those of their pools from 1 on.
    fn start_load(&self, blocks: &[(StoredBlock, Tier)]) {
        let load = |(&(block, from), into)| BlockLoad { block, from, into: BlockId(into) };
        let blocks = blocks.iter().zip(1..).map(load).collect();
        self.offloader.submit(TierAction::Load(TierLoad {
            id: CopyId(0),
            blocks,
            patience: Duration::MAX,
        }));
    }

    fn loaded(&self) -> Vec<LoadOutcome> {
        let TierEvent::Loaded { outcomes, .. } = self.event() else { panic!("no load has ended") };
        outcomes
    }

    fn load(&self, blocks: &[(StoredBlock, Tier)]) -> Vec<LoadOutcome> {
        self.start_load(blocks);
        self.loaded()
    }
}

const FIRST: Source = Source::Pool(BlockId(0));

#[test]
fn a_full_host_tier_gives_the_room_of_small_blocks_to_large_ones_and_back() {
    let pools = [100, 9_000, 70_001].map(|head_bytes| MockPool::new(0..2, head_bytes));
    let harness = Harness::start(&pools.clone().map(|pool| vec![pool]), 1 << 20, None);
    let size = &harness.contents[0].size;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut held = Vec::<StoredBlock>::new();
    for seed in 0..300 {
        let new = block(seed as usize / 50 % 3, seed);
        let bytes = |block: &StoredBlock| size.block_bytes[block.group];
        while held.iter().map(bytes).sum::<u64>() + bytes(&new) > size.bytes {
            let old = held.swap_remove(rng.usize(..held.len()));
            harness.offloader.submit(TierAction::Evict(Tier::Host, vec![old]));
        }
        pools[new.group.0].fill(0, seed);
        harness.store(Tier::Host, new, FIRST);
        held.push(new);
        let any = held[rng.usize(..held.len())];
        assert_eq!(harness.load(&[(any, Tier::Host)]), [Arrived]);
        assert!(pools[any.group.0].holds(1, any.place.into()));
    }
    assert_eq!(harness.load(&[(block(0, 0), Tier::Host)]), [Damaged], "it was evicted");
    // Whatever it is asked, it takes no more memory.
    harness.start_store(Tier::Host, Vec::from_iter((300..304).map(|seed| (block(2, seed), FIRST))));
    assert_eq!(harness.stored(), [false; 4]);
}

#[test]
fn a_restart_finds_the_blocks_in_their_order_under_other_ranks_and_group_ids() {
    let folder = tempdir().unwrap();
    let ranks =
        vec![MockPool::new(0..2, 5000), MockPool::new(1..3, 5000), MockPool::new(2..3, 5000)];
    let harness = Harness::start(std::slice::from_ref(&ranks), 1 << 20, Some(&folder));
    for seed in 0..3 {
        ranks.iter().for_each(|rank| rank.fill(0, seed));
        harness.store(Tier::Host, block(0, seed), FIRST);
        harness.store(Tier::Disk, block(0, seed), Source::Host);
    }
    drop(harness);

    let ranks = vec![MockPool::new(0..1, 5000), MockPool::new(0..3, 5000)];
    let other = vec![MockPool::new(0..1, 64), MockPool::new(1..2, 64)];
    let harness = Harness::start(&[other, ranks.clone()], 0, Some(&folder));
    let blocks = [0, 1, 2].map(|seed| block(1, seed));
    assert_eq!(harness.contents[0].found, blocks);
    assert_eq!(harness.load(&blocks.map(|block| (block, Tier::Disk))), [Arrived; 3]);
    assert!(ranks.iter().all(|rank| (0..3).all(|seed| rank.holds(1 + seed, seed as u64))));
}

#[test]
fn a_load_ends_in_time_while_the_disk_hangs_and_writes_nothing_afterwards() {
    let folder = tempdir().unwrap();
    let pool = MockPool::new(0..1, 5000);
    let harness = Harness::start(&[vec![pool.clone()]], 1 << 20, Some(&folder));
    let [in_host, on_disk] = [(block(0, 1), Tier::Host), (block(0, 2), Tier::Disk)];
    for (block, tier) in [in_host, on_disk] {
        pool.fill(0, block.place.into());
        harness.store(tier, block, FIRST);
    }
    let hang = harness.gate.write();
    // More than there are threads to read them.
    for id in (1..=20).map(CopyId) {
        let blocks = vec![BlockLoad { block: on_disk.0, from: Tier::Disk, into: BlockId(0) }];
        let patience = Duration::from_millis(50);
        harness.offloader.submit(TierAction::Load(TierLoad { id, blocks, patience }));
    }
    (1..=20).for_each(|_| assert_eq!(harness.loaded(), [Skipped]));
    pool.fill(0, 3);
    harness.start_store(Tier::Disk, vec![(block(0, 3), FIRST)]);
    assert_eq!(harness.load(&[in_host]), [Arrived], "neither reads nor writes hold it up");

    drop(hang);
    assert_eq!(harness.stored(), [true]);
    assert_eq!(harness.load(&[in_host, on_disk]), [Arrived; 2]);
    assert!(pool.holds(1, 1) && pool.holds(2, 2));
    assert!(pool.holds(0, 3), "a load that had ended wrote its block");
}

#[test]
fn a_disk_that_hangs_pins_no_block_and_keeps_no_device_open() {
    const BLOCK_BYTES: u64 = 8 << 20;
    let folder = tempdir().unwrap();
    let pool = MockPool::new(0..1, BLOCK_BYTES as usize / LAYERS);
    let harness = Harness::start(&[vec![pool.clone()]], 0, Some(&folder));
    let gate = Arc::clone(&harness.gate);
    let hang = gate.write();
    let most_in_flight = DISK_BYTES_IN_FLIGHT / BLOCK_BYTES + 1;
    for seed in 0..most_in_flight {
        harness.start_store(Tier::Disk, vec![(block(0, seed), FIRST)]);
    }
    let Harness { offloader, reports, .. } = harness;
    drop(offloader);
    assert_eq!(Arc::strong_count(&pool), 1);
    drop(hang);
    let is_stored = |report: &Report| matches!(report, Report::Event(TierEvent::Stored { is_stored, .. }) if is_stored[0]);
    assert_eq!(reports.iter().filter(is_stored).count() as u64, most_in_flight);
}

#[test]
fn a_failed_copy_has_the_device_checked_and_a_released_pool_is_left_alone() {
    let pool = MockPool::new(0..1, 64);
    let harness = Harness::start(&[vec![pool.clone()]], 1 << 20, None);
    let stored = [(block(0, 0), Tier::Host)];
    harness.store(Tier::Host, stored[0].0, FIRST);
    pool.is_broken.store(true, Ordering::SeqCst);
    let has_failed = || matches!(harness.reports.recv_timeout(HANG), Ok(Report::DeviceFailed));
    harness.start_load(&stored);
    assert!(has_failed() && harness.loaded() == [Skipped]);
    let store = TierStore { id: CopyId(2), tier: Tier::Host, blocks: vec![(block(0, 1), FIRST)] };
    harness.offloader.submit(TierAction::Store(store));
    assert!(has_failed() && harness.event() == TierEvent::Read(CopyId(2)));
    assert_eq!(harness.stored(), [false]);

    harness.offloader.release_pool(GroupId(0));
    assert_eq!((harness.load(&stored), Arc::strong_count(&pool)), (vec![Skipped], 1));
    assert_eq!(harness.load(&[]), []);
}
