//! The part of a route's figures that one thread writes.

use std::mem;
use std::time::Duration;

use slab::Slab;
use tower_outbound_core::internal::remove_and_shrink;
use tower_outbound_core::kit::{Call, Moment};

use crate::figures::Figures;
use crate::tally::{Counts, Tally};

#[derive(Default)]
pub(crate) struct Stripe {
    /// The calls in flight that began on this thread.
    pub(crate) calls: Slab<Call>,
    pub(crate) figures: Figures,
    pub(crate) refresh_at: Option<Moment>,
    /// Each covers half a window. What leaves `previous` is added to `older`.
    current: Tally,
    previous: Tally,
    pub(crate) older: Counts,
    current_ends: Option<Moment>,
}

impl Stripe {
    #[inline]
    pub(crate) fn forget(&mut self, index: usize) {
        remove_and_shrink(&mut self.calls, index);
    }

    /// Where to count what happens at `now`.
    #[inline]
    pub(crate) fn tally_at(&mut self, now: Moment, half_window: Duration) -> &mut Tally {
        if self.current_ends.is_none_or(|end| now >= end) {
            self.rotate(now, half_window);
        }
        &mut self.current
    }

    #[cold]
    fn rotate(&mut self, now: Moment, half_window: Duration) {
        let next_end = self.current_ends.map(|end| end + half_window).filter(|end| now < *end);
        for _ in 0..if next_end.is_some() { 1 } else { 2 } {
            let leaving = mem::replace(&mut self.previous, mem::take(&mut self.current));
            self.older.add(&leaving.counts);
        }
        self.current_ends = Some(next_end.unwrap_or(now + half_window));
    }

    pub(crate) fn recent(&mut self, now: Moment, half_window: Duration) -> [&Tally; 2] {
        self.tally_at(now, half_window);
        [&self.previous, &self.current]
    }

    pub(crate) fn add_counts_to(&self, sum: &mut Counts) {
        [&self.older, &self.previous.counts, &self.current.counts]
            .into_iter()
            .for_each(|counts| sum.add(counts));
    }
}
