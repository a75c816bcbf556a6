//! [`Collective`] for ranks that share the host's memory.

use std::convert::Infallible;

use crate::host::Rows;
use crate::mailboxes::{Mailboxes, merge_into};
use crate::{Collective, Communicator, CommunicatorOf, Device, DeviceError, Shard, ShardShape};

/// A backend whose rows are in the host's memory, which gives it its [`Collective`].
pub trait HostDevice: Device<Rows = Rows> {
    /// Calls `task` with the index and the values of each row of `width` values.
    fn for_each_row(
        &self,
        values: &mut [f32],
        width: usize,
        task: impl Fn(usize, &mut [f32]) + Sync,
    );
}

/// Publishes this rank's rows, and lends those of all ranks to `read`.
fn exchange<B: HostDevice>(
    backend: &B,
    communicator: &Communicator<Mailboxes>,
    own: &Rows,
    read: impl FnOnce(&[&[f32]]),
) {
    let fill = |mailbox: &mut [f32]| {
        backend.for_each_row(mailbox, own.width, |row, to| to.copy_from_slice(own.row(row)));
        Ok(())
    };
    // The communicator keeps the failure for its next check.
    let _ = communicator.transport().exchange(communicator, own.values().len(), fill, read);
}

impl<B: HostDevice> Collective for B {
    type Transport = Mailboxes;
    type Staging = ();
    type PartialSums = Infallible;

    const SUMS_PARTIALS: bool = false;
    const COMMUNICATOR_BYTES: u64 = 0;

    fn connect(ranks: &[Self]) -> Result<Vec<CommunicatorOf<Self>>, DeviceError> {
        Ok(Communicator::group(ranks.len(), Mailboxes::new(ranks.len())))
    }

    fn shard(
        &self,
        communicator: &CommunicatorOf<Self>,
        shape: ShardShape,
    ) -> Result<Shard<Self>, DeviceError> {
        let rows =
            Rows::new(shape.rows * shape.uses, shape.columns.part(communicator.rank()).len())?;
        Ok(Shard { rows, shape, communicator: communicator.clone(), staging: () })
    }

    fn slice(&self, whole: &Rows, shard: &mut Shard<Self>) {
        assert_eq!(whole.width, shard.shape.columns.total());
        let columns = shard.own_columns();
        self.for_each_row(shard.rows.resize(whole.len), columns.len(), |row, to| {
            to.copy_from_slice(&whole.row(row)[columns.clone()]);
        });
    }

    fn all_gather(&self, shard: &Shard<Self>, whole: &mut Rows) {
        let columns = &shard.shape.columns;
        assert_eq!(whole.width, columns.total());
        shard.count_gather(shard.rows.len, size_of::<f32>());
        let values = whole.resize(shard.rows.len);
        exchange(self, &shard.communicator, &shard.rows, |of_ranks| {
            self.for_each_row(values, columns.total(), |row, to| {
                for (part, from) in columns.parts().zip(of_ranks) {
                    let len = part.len();
                    to[part].copy_from_slice(&from[row * len..][..len]);
                }
            });
        });
    }

    fn merge(&self, communicator: &CommunicatorOf<Self>, rows: &mut Rows) {
        communicator.count((communicator.width() - 1) * size_of_val(rows.values()));
        let width = rows.width;
        let mut merged = vec![0.0; rows.values().len()];
        exchange(self, communicator, rows, |of_ranks| {
            self.for_each_row(&mut merged, width, |row, to| merge_into(to, row * width, of_ranks));
        });
        rows.resize(rows.len).copy_from_slice(&merged);
    }

    fn partial_sums(
        &self,
        _communicator: Option<&CommunicatorOf<Self>>,
        _rows: usize,
        _width: usize,
    ) -> Result<Infallible, DeviceError> {
        Err(DeviceError::Unavailable(format!("{} has no tree of partial sums", self.describe())))
    }

    fn add_partial_sums(&self, _: &Rows, _: &[Self::Matrix], partials: &Infallible, _: &mut Rows) {
        match *partials {}
    }
}
