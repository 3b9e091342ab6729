//! The lock around the slot state machine, and the waking that happens outside it.

mod line;
mod list;
mod occupancy;
mod slots;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tower_outbound_core::internal::{
    Alarm, AlarmGuard, Call, ExchangeEnd, Moment, Mutex, set_alarm,
};

pub(crate) use occupancy::Occupancy;
pub(crate) use slots::{Entry, HOLDERS_INSPECTED, Inspection, Turn};
use slots::{Slots, Wakeups};

use crate::config::QueueConfig;

/// How long a woken waiter of an unfair line has to come, before the next is woken too.
const NUDGE_AFTER: Duration = Duration::from_millis(2);

/// The slots of one route, or with a total those of all routes.
pub(crate) struct Gate(Mutex<(Slots, Option<AlarmGuard>)>);

impl Gate {
    pub(crate) fn new(total: Option<usize>) -> Arc<Self> {
        Arc::new(Self(Mutex::new((Slots::new(total), None))))
    }

    pub(crate) fn add_line(&self, config: &QueueConfig) -> (usize, Arc<Occupancy>) {
        self.0.lock().0.add_line(config)
    }

    pub(crate) fn remove_line(&self, line: usize) {
        self.0.lock().0.remove_line(line);
    }

    pub(crate) fn inspect(&self, line: usize) -> Inspection {
        self.0.lock().0.inspect(line)
    }

    pub(crate) fn adapted_lately(&self, line: usize) -> bool {
        self.0.lock().0.adapted_lately(line)
    }

    #[inline]
    pub(crate) fn enter(&self, line: usize, call: &Call) -> Entry {
        self.0.lock().0.enter(line, call)
    }

    pub(crate) fn poll_turn(&self, ticket: usize, call: &Call, waker: &Waker) -> Turn {
        self.0.lock().0.poll_turn(ticket, call, waker)
    }

    pub(crate) fn leave(self: &Arc<Self>, ticket: usize, end: &ExchangeEnd) {
        self.change(|slots, wakeups| slots.leave(ticket, end, wakeups));
    }

    pub(crate) fn freed(self: &Arc<Self>, line: usize, call: &Call, end: &ExchangeEnd) {
        self.change(|slots, wakeups| slots.freed(line, call, end, wakeups));
    }

    pub(crate) fn set_limit(self: &Arc<Self>, line: usize, limit: impl FnOnce() -> usize) {
        self.change(|slots, wakeups| slots.set_limit(line, limit(), wakeups));
    }

    pub(crate) fn set_total(self: &Arc<Self>, total: usize) {
        self.change(|slots, wakeups| slots.set_total(total, wakeups));
    }

    /// What `change` returns is dropped only once the lock is free.
    #[inline]
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Slots, &mut Wakeups) -> T) {
        let mut wakeups = Wakeups::default();
        let mut guard = self.0.lock();
        let (slots, nudge) = &mut *guard;
        let leftover = change(slots, &mut wakeups);
        if slots.has_unclaimed() && nudge.is_none() {
            *nudge = set_alarm(Moment::now() + NUDGE_AFTER, self.clone());
            // With no runtime to set a timer in, nobody may be left waiting on another.
            while nudge.is_none() && slots.has_unclaimed() {
                slots.nudge(&mut wakeups);
            }
        }
        drop(guard);
        drop(leftover);
        wakeups.wake();
    }
}

impl Alarm for Gate {
    fn ring(self: Arc<Self>, _: Moment) {
        self.0.lock().1 = None;
        self.change(Slots::nudge);
    }

    fn orphaned(&self) {
        self.0.lock().1 = None;
    }
}
