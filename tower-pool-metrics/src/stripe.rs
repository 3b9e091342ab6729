//! The part of a route's figures that one thread writes.

use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use slab::Slab;
use tokio::time::Instant;
use tower_outbound_core::internal::{Call, after};

use crate::span::CallSpan;
use crate::tally::{Counts, Tally};
use crate::view::Limits;

/// More threads than this share stripes.
pub(crate) const STRIPES: usize = 8;

/// Storage for more calls than this is given back once none is live.
const KEPT_CAPACITY: usize = 256;

/// The stripe of this thread.
#[inline]
pub(crate) fn own_index() -> usize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static INDEX: usize = THREADS.fetch_add(1, Relaxed) % STRIPES);
    INDEX.with(|index| *index)
}

pub(crate) struct Live {
    pub(crate) call: Call,
    pub(crate) method: &'static str,
    pub(crate) span: CallSpan,
}

pub(crate) struct Stripe {
    pub(crate) live: Slab<Live>,
    pub(crate) limits: Limits,
    half_window: Duration,
    /// Each covers half a window. What leaves `previous` is added to `older`.
    current: Tally,
    previous: Tally,
    pub(crate) older: Counts,
    current_ends: Option<Instant>,
}

impl Stripe {
    pub(crate) fn new(window: Duration) -> Self {
        Self {
            live: Slab::new(),
            limits: Limits::default(),
            half_window: window / 2,
            current: Tally::default(),
            previous: Tally::default(),
            older: Counts::default(),
            current_ends: None,
        }
    }

    #[inline]
    pub(crate) fn remove(&mut self, key: usize) -> Live {
        let live = self.live.remove(key);
        if self.live.is_empty() && self.live.capacity() > KEPT_CAPACITY {
            self.live = Slab::new();
        }
        live
    }

    /// Where to count what happens at `now`.
    #[inline]
    pub(crate) fn tally_at(&mut self, now: Instant) -> &mut Tally {
        if self.current_ends.is_none_or(|end| now >= end) {
            self.rotate(now);
        }
        &mut self.current
    }

    #[cold]
    fn rotate(&mut self, now: Instant) {
        let next_end =
            self.current_ends.map(|end| after(end, self.half_window)).filter(|end| now < *end);
        for _ in 0..if next_end.is_some() { 1 } else { 2 } {
            let leaving = mem::replace(&mut self.previous, mem::take(&mut self.current));
            self.older.add(&leaving.counts);
        }
        self.current_ends = Some(next_end.unwrap_or(after(now, self.half_window)));
    }

    pub(crate) fn recent(&mut self, now: Instant) -> [&Tally; 2] {
        self.tally_at(now);
        [&self.previous, &self.current]
    }

    pub(crate) fn add_counts_to(&self, sum: &mut Counts) {
        [&self.older, &self.previous.counts, &self.current.counts]
            .into_iter()
            .for_each(|counts| sum.add(counts));
    }
}
