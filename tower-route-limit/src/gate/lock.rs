//! The lock around the slots, and the waking that happens outside it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::Waker;
use std::time::Duration;

use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{Alarm, AlarmGuard, Alarms, Call, Expiry, Moment, Outcome};

use super::slots::{Entry, Inspection, Slots, Ticket, Turn, Wakeups};
use crate::config::QueueConfig;

/// How long a woken waiter of an unfair line has to come, before the next is woken too.
const NUDGE_AFTER: Duration = Duration::from_millis(2);

/// Of all its waiters together, so that a long queue costs no more than a short one.
const RECOVERY_INTERVAL: Duration = Duration::from_millis(500);

/// The slots of one lane, or with a total those of all routes.
pub(crate) struct Gate {
    state: Mutex<State>,
    alarms: Arc<Alarms>,
}

struct State {
    slots: Slots,
    nudge: Option<AlarmGuard>,
    recovered: Option<Moment>,
}

impl Gate {
    pub(crate) fn new(total: Option<usize>, alarms: Arc<Alarms>) -> Arc<Self> {
        let state = State { slots: Slots::new(total), nudge: None, recovered: None };
        Arc::new(Self { state: Mutex::new(state), alarms })
    }

    pub(crate) fn add_line(&self, config: &QueueConfig) -> (usize, Arc<AtomicUsize>) {
        self.state.lock().slots.add_line(config)
    }

    pub(crate) fn remove_line(&self, line: usize) {
        self.state.lock().slots.remove_line(line);
    }

    pub(crate) fn inspect(&self, line: usize) -> Inspection {
        self.state.lock().slots.inspect(line)
    }

    pub(crate) fn adapted_lately(&self, line: usize) -> bool {
        self.state.lock().slots.adapted_lately(line)
    }

    #[inline]
    pub(crate) fn enter(&self, line: usize, call: &Call) -> Entry {
        self.state.lock().slots.enter(line, || Some(call.budget()?.head_by))
    }

    pub(crate) fn poll_turn(&self, ticket: Ticket, due: Option<Expiry>, waker: &Waker) -> Turn {
        self.state.lock().slots.poll_turn(ticket, due, waker)
    }

    pub(crate) fn is_waiting(&self, ticket: Ticket) -> bool {
        self.state.lock().slots.is_waiting(ticket)
    }

    #[inline]
    pub(crate) fn answered(&self, ticket: Ticket, call: &Call) -> (bool, usize) {
        self.state.lock().slots.answered(ticket, call)
    }

    pub(crate) fn responses(&self) -> Vec<(Call, u32)> {
        self.state.lock().slots.responses(false)
    }

    #[inline]
    pub(crate) fn leave(self: &Arc<Self>, ticket: Ticket, end: &Outcome) {
        drop(self.change(|slots, wakeups| slots.leave(ticket, end, wakeups)));
    }

    pub(crate) fn set_limit(self: &Arc<Self>, line: usize, limit: impl FnOnce() -> usize) {
        self.change(|slots, wakeups| slots.set_limit(line, limit(), wakeups));
    }

    pub(crate) fn set_total(self: &Arc<Self>, total: usize) {
        self.change(|slots, wakeups| slots.set_total(total, wakeups));
    }

    /// Does again what may have been lost with a runtime that has stopped: it nudges the queue, and
    /// returns every response for reading ahead.
    pub(crate) fn recover(self: &Arc<Self>, now: Moment) -> Vec<(Call, u32)> {
        let mut state = self.state.lock();
        if state.recovered.is_some_and(|at| now < at + RECOVERY_INTERVAL) {
            return Vec::new();
        }
        (state.recovered, state.nudge) = (Some(now), None);
        drop(state);
        self.change(|slots, wakeups| {
            slots.nudge(wakeups);
            slots.responses(true)
        })
    }

    #[inline]
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Slots, &mut Wakeups) -> T) -> T {
        let mut wakeups = Wakeups::default();
        let mut state = self.state.lock();
        let State { slots, nudge, .. } = &mut *state;
        let result = change(slots, &mut wakeups);
        if slots.has_unclaimed() && nudge.is_none() {
            *nudge = self.alarms.set(Moment::now() + NUDGE_AFTER, self.clone());
            // With no runtime to set a timer in, nobody may be left waiting on another.
            while nudge.is_none() && slots.has_unclaimed() {
                slots.nudge(&mut wakeups);
            }
        }
        drop(state);
        wakeups.wake();
        result
    }
}

impl Alarm for Gate {
    fn ring(self: Arc<Self>, _: Moment) {
        self.state.lock().nudge = None;
        self.change(Slots::nudge);
    }

    fn orphaned(&self) {
        self.state.lock().nudge = None;
    }
}
