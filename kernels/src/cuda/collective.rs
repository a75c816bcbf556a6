//! The [`Collective`] operations as launches and calls of NCCL. As with other operations, their sizes
//! depend only on the rows covered.

use std::sync::Arc;

use super::Cuda;
use super::driver::Memory;
use super::launch::{Kernel, arguments};
use super::link::{Call, Link, sizes};
use super::matrix::Matrix;
use super::nccl::{Kind, NcclGroup};
use super::partial_sums::PartialSums;
use super::program::Program;
use super::rows::{Rows, covered, stride};
use crate::mailboxes::{Mailboxes, merge_into};
use crate::{Collective, Communicator, CommunicatorOf, DeviceError, Shard, ShardShape};

/// Where the shards of a gather arrive, each in room for the widest.
pub struct Staging {
    received: Arc<Memory>,
    /// The first column of each rank, and the end of the last.
    edges: Arc<Memory>,
    /// Whether all edges lie at multiples of 16 bytes.
    is_aligned: bool,
    slice: Arc<Kernel>,
    join: Arc<Kernel>,
}

/// The rows that a gather covers when `len` are in use.
fn covered_rows(shape: &ShardShape, len: usize) -> usize {
    (covered(len / shape.uses) * shape.uses).min(covered(shape.rows * shape.uses))
}

/// The bytes that each rank sends in a gather of so many rows.
fn part_bytes(shape: &ShardShape, rows: usize) -> usize {
    rows * stride(shape.columns.widest()) * shape.dtype.bytes()
}

impl Cuda {
    /// Queues a collective in which each rank sends this one so many `bytes`.
    pub(super) fn collective(
        &self,
        communicator: &Communicator<Link>,
        kind: Kind,
        send: &Arc<Memory>,
        receive: &Arc<Memory>,
        bytes: usize,
    ) {
        let stream_context = &mut *self.stream_context.lock();
        let Link::Host(mailboxes) = communicator.transport() else {
            let call = Call::new(communicator, kind, send, receive, bytes);
            return stream_context.record_collective(call, [send, receive]);
        };
        let [sent, received] = sizes(kind, bytes, communicator.width()).map(|bytes| bytes / 4);
        let words = bytes / 4;
        let fill =
            |mailbox: &mut [f32]| stream_context.read(send, bytemuck::cast_slice_mut(mailbox));
        let result = mailboxes.exchange(communicator, sent, fill, |of_ranks| {
            let mut values = vec![0.0; received];
            if kind == Kind::SumWords {
                merge_into(&mut values, 0, of_ranks);
                return values;
            }
            let first = if kind == Kind::AllToAll { communicator.rank() * words } else { 0 };
            for (to, from) in values.chunks_mut(words).zip(of_ranks) {
                to.copy_from_slice(&from[first..][..words]);
            }
            values
        });
        let written = result
            .and_then(|values| stream_context.write_bytes(receive, bytemuck::cast_slice(&values)));
        if let Err(error) = written {
            communicator.abort(error);
        }
    }
}

impl Collective for Cuda {
    type Transport = Link;
    type Staging = Staging;
    type PartialSums = PartialSums;

    const SUMS_PARTIALS: bool = true;

    /// NCCL's buffers on NVSwitch, where an all-to-all connects 32 channels to each peer.
    fn communicator_bytes(width: usize, sums_partials: bool) -> u64 {
        if width == 1 {
            return 0;
        }
        let peers = if sums_partials { width as u64 - 1 } else { 0 };
        (1 << 30) + peers * (448 << 20)
    }

    fn connect(
        ranks: &[Self],
        sums_partials: bool,
    ) -> Result<Vec<CommunicatorOf<Self>>, DeviceError> {
        let ordinals = Vec::from_iter(ranks.iter().map(|rank| rank.gpu().ordinal));
        let contexts = Vec::from_iter(ranks.iter().map(|rank| &rank.device.context));
        let link = match ordinals.iter().all(|ordinal| *ordinal == ordinals[0]) {
            true => Link::Host(Mailboxes::new(ranks.len())),
            false => Link::Nccl(NcclGroup::new(&contexts, &ordinals)?),
        };
        if let Link::Nccl(group) = &link {
            let all_to_all = sums_partials.then_some(Kind::AllToAll);
            let mut kinds = [Kind::AllGather, Kind::SumWords].into_iter().chain(all_to_all);
            kinds.try_for_each(|kind| group.warm_up(kind))?;
        }
        Ok(Communicator::group(ranks.len(), link))
    }

    fn shard(
        &self,
        communicator: &CommunicatorOf<Self>,
        shape: ShardShape,
    ) -> Result<Shard<Self>, DeviceError> {
        let ShardShape { columns, dtype, .. } = &shape;
        let [slice, join] = [Program::slice_columns(), Program::join_columns()];
        let slice = self.device.kernel(slice)?;
        let join = self.device.kernel(join)?;
        let stream_context = &mut *self.stream_context.lock();
        let capacity = shape.rows * shape.uses;
        let bytes = part_bytes(&shape, covered(capacity));
        let own = columns.part(communicator.rank()).len();
        let rows = Rows::in_memory(stream_context.zeroed(bytes)?, capacity, own, *dtype);
        let edges = columns.parts().map(|part| part.start).chain([columns.total()]);
        let edges = Vec::from_iter(edges.map(|edge| edge as u32));
        let staging = Staging {
            received: stream_context.zeroed(communicator.width() * bytes)?,
            edges: stream_context.zeroed(size_of_val(&*edges))?,
            is_aligned: edges
                .iter()
                .all(|edge| (*edge as usize * dtype.bytes()).is_multiple_of(16)),
            slice,
            join,
        };
        stream_context.write_bytes(&staging.edges, bytemuck::cast_slice(&edges))?;
        stream_context.wait(0)?;
        Ok(Shard { rows, shape, communicator: communicator.clone(), staging })
    }

    fn slice(&self, whole: &Rows, shard: &mut Shard<Self>) {
        assert_eq!(whole.width, shard.shape.columns.total());
        let columns = shard.own_columns();
        let rows = shard.rows.resize(whole.len, columns.len());
        let out = &shard.rows;
        let arguments = arguments![
            whole.fp32(),
            columns.start,
            whole.stride(),
            out.fp32(),
            out.width,
            out.stride()
        ];
        self.launch(&shard.staging.slice, rows, arguments);
    }

    fn all_gather(&self, shard: &Shard<Self>, whole: &mut Rows) {
        let Shard { rows: own, shape, communicator, staging } = shard;
        assert_eq!(whole.dtype, shape.dtype);
        whole.resize(own.len, shape.columns.total());
        let rows = covered_rows(shape, own.len);
        if rows == 0 {
            return;
        }
        let size = shape.dtype.bytes();
        let bytes = part_bytes(shape, rows);
        shard.count_gather(own.len, size);
        self.collective(communicator, Kind::AllGather, &own.memory, &staging.received, bytes);
        let arguments = arguments![
            &staging.received,
            bytes / 16,
            &staging.edges,
            communicator.width(),
            size,
            usize::from(staging.is_aligned),
            &whole.memory,
            whole.stride(),
        ];
        self.launch(&staging.join, rows * communicator.width(), arguments);
    }

    fn merge(&self, communicator: &CommunicatorOf<Self>, rows: &mut Rows) {
        if rows.len == 0 {
            return;
        }
        let width = communicator.width();
        communicator.count(2 * (width - 1) * rows.len * rows.width * size_of::<f32>() / width);
        let bytes = covered(rows.len) * rows.stride() * size_of::<f32>();
        self.collective(communicator, Kind::SumWords, rows.fp32(), rows.fp32(), bytes);
    }

    fn partial_sums(
        &self,
        communicator: Option<&CommunicatorOf<Self>>,
        rows: usize,
        width: usize,
    ) -> Result<PartialSums, DeviceError> {
        PartialSums::new(self, communicator, rows, width)
    }

    fn add_partial_sums(
        &self,
        x: &Rows,
        leaves: &[Matrix],
        partials: &PartialSums,
        out: &mut Rows,
    ) {
        self.defer(partials.add(self, x, leaves, out));
    }
}
