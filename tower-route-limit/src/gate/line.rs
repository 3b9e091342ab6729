//! One lane of one route, as its gate sees it.

use std::sync::Arc;

use tower_outbound_core::internal::{ExchangeEnd, Expiry, Moment};

use super::list::List;
use super::occupancy::Occupancy;
use crate::Fairness;
use crate::adaptive::Controller;
use crate::config::QueueConfig;
use crate::shed::Shedder;

pub(super) struct Line {
    pub(super) occupancy: Arc<Occupancy>,
    /// A total or an adaptive limit has to see every call.
    always_guarded: bool,
    configured_limit: usize,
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
    pub(super) fn new(config: &QueueConfig, has_total: bool) -> Self {
        let adaptive =
            config.adaptive.map(|bounds| Box::new(Controller::new(bounds, config.limit)));
        let limit = adaptive.as_ref().map_or(config.limit, |controller| controller.limit());
        let always_guarded = has_total || adaptive.is_some();
        Self {
            occupancy: Arc::new(Occupancy::new(limit, always_guarded)),
            always_guarded,
            configured_limit: config.limit,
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

    pub(super) fn free(&self) -> usize {
        self.occupancy.limit().saturating_sub(self.occupancy.in_use())
    }

    /// Whether the waiter `key`, or a newcomer, may take a slot. A fair line can have both a free
    /// slot and waiters, for the moment until the call that freed it gets the lock.
    pub(super) fn has_room_for(&self, key: Option<usize>) -> bool {
        self.free() > 0 && (self.fairness == Fairness::Unfair || self.waiters.first() == key)
    }

    pub(super) fn unguard_if_calm(&self) {
        if !self.always_guarded && self.waiters.len() == 0 {
            self.occupancy.unguard();
        }
    }

    pub(super) fn configure_limit(&mut self, limit: usize) {
        if std::mem::replace(&mut self.configured_limit, limit) != limit {
            self.occupancy.set_limit(self.adaptive.as_mut().map_or(limit, |it| it.restart(limit)));
        }
    }

    pub(super) fn shed_at(&mut self, due: Option<Expiry>) -> Option<Moment> {
        self.shedder.as_mut()?.give_up_at(due?)
    }

    /// Takes in how long an exchange took, and how it ended.
    pub(super) fn learn(&mut self, end: &ExchangeEnd) {
        if let (Some(shedder), Some(budget), Some(now)) = (&mut self.shedder, &end.budget, end.now)
        {
            shedder.record(end, budget);
            if self.waiters.len() > 0 {
                shedder.still_saturated(now);
            }
        }
        if let Some(limit) =
            self.adaptive.as_mut().and_then(|it| it.record(end, self.occupancy.in_use()))
        {
            self.occupancy.set_limit(limit);
        }
    }
}
