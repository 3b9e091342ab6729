//! A line's limit and the slots in use, which calls can take and give back without the gate's lock.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use tower_outbound_core::internal::AtomicUsize;

/// While set, slots are taken only under the gate's lock, and whoever frees one must go there.
const GUARDED: usize = 1;
const SLOT: usize = 2;

/// On a quiet route, one call in this many is timed for the shedder.
const SAMPLE_EVERY: u32 = 16;

#[repr(align(64))]
pub(crate) struct Occupancy {
    word: AtomicUsize,
    limit: AtomicUsize,
    /// Threads may lose each other's counts, which only thins the sample.
    since_sample: AtomicU32,
}

impl Occupancy {
    pub(super) fn new(limit: usize, guarded: bool) -> Self {
        Self {
            word: AtomicUsize::new(usize::from(guarded)),
            limit: AtomicUsize::new(limit),
            since_sample: AtomicU32::new(0),
        }
    }

    #[inline]
    pub(crate) fn limit(&self) -> usize {
        self.limit.load(SeqCst)
    }

    pub(super) fn set_limit(&self, limit: usize) {
        self.limit.store(limit, SeqCst);
    }

    pub(super) fn in_use(&self) -> usize {
        self.word.load(SeqCst) / SLOT
    }

    #[inline]
    fn is_guarded(&self) -> bool {
        self.word.load(SeqCst) & GUARDED != 0
    }

    /// Takes a slot, if one is free and nobody may be waiting for it.
    #[inline]
    pub(crate) fn try_take(&self) -> bool {
        let take =
            |word| (word & GUARDED == 0 && word / SLOT < self.limit()).then_some(word + SLOT);
        self.word.fetch_update(SeqCst, SeqCst, take).is_ok()
    }

    /// Frees a slot. Returns whether the gate should hear of it: calls may wait, or soon will.
    #[inline]
    pub(crate) fn give_back(&self) -> bool {
        let word = self.word.fetch_sub(SLOT, SeqCst);
        word & GUARDED != 0 || word / SLOT > self.limit() / 2
    }

    #[inline]
    pub(crate) fn is_sample_due(&self) -> bool {
        let count = (self.since_sample.load(Relaxed) + 1) % SAMPLE_EVERY;
        self.since_sample.store(count, Relaxed);
        count == 0
    }

    /// For the holder of the gate's lock, as are `unguard` and `take`.
    pub(super) fn guard(&self) {
        if !self.is_guarded() {
            self.word.fetch_or(GUARDED, SeqCst);
        }
    }

    pub(super) fn unguard(&self) {
        if self.is_guarded() {
            self.word.fetch_and(!GUARDED, SeqCst);
        }
    }

    /// While guarded the count can only fall, so a slot that was seen free still is.
    pub(super) fn take(&self) {
        self.word.fetch_add(SLOT, SeqCst);
    }
}
