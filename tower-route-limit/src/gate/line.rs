//! One lane of one route, as its gate sees it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use tower_outbound_core::ErrorKind;
use tower_outbound_core::kit::{Ending, Expiry, Moment, Outcome};

use super::list::List;
use crate::adaptive::Controller;
use crate::config::{Fairness, QueueConfig};
use crate::shed::Shedder;

pub(super) struct Line {
    /// Changed only under the gate's lock, and read without it for the socket cap.
    pub(super) limit: Arc<AtomicUsize>,
    configured_limit: usize,
    pub(super) in_use: usize,
    pub(super) waiters: List,
    pub(super) max_queue: usize,
    pub(super) fairness: Fairness,
    pub(super) read_ahead: u32,
    pub(super) has_turn: bool,
    /// Waiters that were woken in this `round` and have not come yet.
    pub(super) woken: usize,
    pub(super) round: u32,
    pub(super) shedder: Option<Shedder>,
    pub(super) adaptive: Option<Box<Controller>>,
}

impl Line {
    pub(super) fn new(config: &QueueConfig) -> Self {
        let adaptive =
            config.adaptive.map(|bounds| Box::new(Controller::new(bounds, config.limit)));
        let limit = adaptive.as_ref().map_or(config.limit, |controller| controller.limit());
        Self {
            limit: Arc::new(limit.into()),
            configured_limit: config.limit,
            in_use: 0,
            waiters: List::EMPTY,
            max_queue: config.max_queue,
            fairness: config.fairness,
            read_ahead: config.read_ahead,
            has_turn: false,
            woken: 0,
            round: 0,
            shedder: config.shed.then(Shedder::default),
            adaptive,
        }
    }

    #[inline]
    pub(super) fn free(&self) -> usize {
        self.limit.load(Relaxed).saturating_sub(self.in_use)
    }

    /// Whether the waiter `key`, or a newcomer, may take a slot.
    #[inline]
    pub(super) fn has_room_for(&self, key: Option<usize>) -> bool {
        self.free() > 0 && (self.fairness == Fairness::Unfair || self.waiters.first() == key)
    }

    pub(super) fn configure_limit(&mut self, limit: usize) {
        if std::mem::replace(&mut self.configured_limit, limit) != limit {
            self.limit.store(self.adaptive.as_mut().map_or(limit, |it| it.restart(limit)), Relaxed);
        }
    }

    pub(super) fn shed_at(&mut self, due: Option<Expiry>) -> Option<Moment> {
        self.shedder.as_mut()?.give_up_at(due?)
    }

    /// Takes in how a call ended that `has_waited`, or `had_slot`, or both.
    #[inline]
    pub(super) fn learn(&mut self, end: &Outcome, has_waited: bool, had_slot: bool) {
        if let (Some(shedder), Some(budget)) = (&mut self.shedder, &end.budget) {
            use ErrorKind::{DeadlineExceeded, Shed};
            if has_waited && matches!(end.ending, Ending::Failed(DeadlineExceeded | Shed)) {
                shedder.lost(budget.head_by.length());
            }
            if had_slot {
                shedder.record(end, budget);
            }
            if had_slot && self.waiters.len() > 0 {
                shedder.still_saturated(end.now);
            }
        }
        let adaptive = self.adaptive.as_mut().filter(|_| had_slot);
        if let Some(limit) = adaptive.and_then(|it| it.record(end, self.in_use)) {
            self.limit.store(limit, Relaxed);
        }
    }
}
