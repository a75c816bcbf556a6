//! The pages that a step's recurrences start from and store, shared among tasks.

use std::ops::Range;

use parking_lot::{MappedRwLockReadGuard, MappedRwLockWriteGuard};

use crate::cpu::kv::{Kv, Line};
use crate::cpu::pool::Disjoint;
use crate::recurrence_plan::RecurrencePlan;

/// The locks of one recurrence's pages.
pub struct Locks<'a> {
    /// Unless it is the stored page.
    initial: Option<MappedRwLockReadGuard<'a, [Line]>>,
    stored: Option<MappedRwLockWriteGuard<'a, [Line]>>,
    is_in_place: bool,
}

pub fn lock<'a>(pool: &'a Kv, layer: usize, plans: &[RecurrencePlan]) -> Vec<Locks<'a>> {
    let lock_one = |plan: &RecurrencePlan| {
        let initial = plan.recurrence.initial;
        let stored = plan.recurrence.stored.map(|(_, block)| block);
        let is_in_place = initial.is_some() && initial == stored;
        Locks {
            initial: initial.filter(|_| !is_in_place).map(|block| pool.page(layer, block)),
            stored: stored.map(|block| pool.page_mut(layer, block)),
            is_in_place,
        }
    };
    plans.iter().map(lock_one).collect()
}

/// One recurrence's pages, as fp32 values.
pub struct Snapshots<'a> {
    initial: Option<&'a [f32]>,
    stored: Disjoint<'a, f32>,
    is_in_place: bool,
}

impl<'a> Snapshots<'a> {
    pub fn new(locks: &'a mut Locks<'_>) -> Self {
        let initial = locks.initial.as_deref().map(bytemuck::cast_slice);
        let stored = locks.stored.as_deref_mut().map(bytemuck::cast_slice_mut);
        let stored = Disjoint::new(stored.unwrap_or_default());
        Self { initial, stored, is_in_place: locks.is_in_place }
    }

    /// Values of the initial snapshot, if there is one.
    ///
    /// # Safety
    /// No slice from [`stored`](Self::stored) that overlaps `range` may be in use.
    #[inline(always)]
    pub unsafe fn initial(&self, range: Range<usize>) -> Option<&[f32]> {
        if self.is_in_place {
            // SAFETY: the caller vouches that nothing writes the range.
            return Some(unsafe { self.stored.read(range) });
        }
        self.initial.map(|page| &page[range])
    }

    /// Values of the snapshot that is stored.
    ///
    /// # Safety
    /// No other slice of either snapshot that overlaps `range` may be in use.
    #[inline(always)]
    #[allow(clippy::mut_from_ref, reason = "the caller vouches for exclusive use")]
    pub unsafe fn stored(&self, range: Range<usize>) -> &mut [f32] {
        // SAFETY: the caller has the range alone.
        unsafe { self.stored.get(range) }
    }
}
