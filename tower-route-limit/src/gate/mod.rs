//! The lock around the slot state machine, and the waking that happens outside it.

mod line;
mod list;
mod occupancy;
mod slots;

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tower_outbound_core::internal::{
    Alarm, AlarmGuard, Call, ExchangeEnd, Expiry, Moment, Mutex, set_alarm,
};

pub(crate) use occupancy::Occupancy;
pub(crate) use slots::{Entry, Inspection, Turn};
use slots::{Slots, Wakeups};

use crate::config::QueueConfig;

/// How long a woken waiter of an unfair line has to come, before the next is woken too.
const NUDGE_AFTER: Duration = Duration::from_millis(2);

/// Looking for the calls that walked in touches every thread's list of calls. So a waiter gives them
/// this long to leave first, and an error message looks at most this often.
pub(crate) const LOOK_AFTER: Duration = Duration::from_millis(2);

/// The slots of one route, or with a total those of all routes.
pub(crate) struct Gate(Mutex<State>);

struct State {
    slots: Slots,
    nudge: Option<AlarmGuard>,
    /// When walk-ins were last looked for, for the sake of an error message.
    looked: Option<Moment>,
}

impl Gate {
    pub(crate) fn new(total: Option<usize>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { slots: Slots::new(total), nudge: None, looked: None })))
    }

    pub(crate) fn add_line(&self, config: &QueueConfig) -> (usize, Arc<Occupancy>) {
        self.0.lock().slots.add_line(config)
    }

    pub(crate) fn remove_line(&self, line: usize) {
        self.0.lock().slots.remove_line(line);
    }

    pub(crate) fn inspect(&self, line: usize) -> Inspection {
        self.0.lock().slots.inspect(line)
    }

    pub(crate) fn adapted_lately(&self, line: usize) -> bool {
        self.0.lock().slots.adapted_lately(line)
    }

    pub(crate) fn enter(&self, line: usize, call: &Call, due: Option<Expiry>) -> Entry {
        self.0.lock().slots.enter(line, call, due)
    }

    /// Any thread of any runtime may come here, so this asks nothing of the call that needs a timer.
    pub(crate) fn meet(&self, line: usize, call: &Call) {
        self.0.lock().slots.meet(line, call);
    }

    /// Makes the holders of all slots known, but not for every call of a flood that is turned away.
    pub(crate) fn look_for_walk_ins(&self) {
        let mut state = self.0.lock();
        if state.slots.has_walk_ins() && state.looked.is_none_or(|at| at.elapsed() >= LOOK_AFTER) {
            state.looked = Some(Moment::now());
            drop(state);
            Call::introduce_all();
        }
    }

    pub(crate) fn poll_turn(
        &self,
        ticket: u32,
        call: &Call,
        due: Option<Expiry>,
        waker: &Waker,
    ) -> Turn {
        self.0.lock().slots.poll_turn(ticket as usize, call, due, waker)
    }

    pub(crate) fn leave(self: &Arc<Self>, ticket: u32, end: &ExchangeEnd) {
        self.change(|slots, wakeups| slots.leave(ticket as usize, end, wakeups));
    }

    pub(crate) fn freed(self: &Arc<Self>, line: usize, end: &ExchangeEnd) {
        self.change(|slots, wakeups| slots.freed(line, end, wakeups));
    }

    pub(crate) fn set_limit(self: &Arc<Self>, line: usize, limit: impl FnOnce() -> usize) {
        self.change(|slots, wakeups| slots.set_limit(line, limit(), wakeups));
    }

    pub(crate) fn set_total(self: &Arc<Self>, total: usize) {
        self.change(|slots, wakeups| slots.set_total(total, wakeups));
    }

    /// Finds the calls that walked in ahead of the waiters, and has their responses read ahead.
    pub(crate) fn ask_walk_ins_to_read_ahead(&self) {
        Call::introduce_all();
        self.0.lock().slots.ask_holders_to_read_ahead();
    }

    /// What `change` returns is dropped only once the lock is free.
    #[inline]
    fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Slots, &mut Wakeups) -> T) {
        let mut wakeups = Wakeups::default();
        let mut state = self.0.lock();
        let State { slots, nudge, .. } = &mut *state;
        let leftover = change(slots, &mut wakeups);
        if slots.has_unclaimed() && nudge.is_none() {
            *nudge = set_alarm(Moment::now() + NUDGE_AFTER, self.clone());
            // With no runtime to set a timer in, nobody may be left waiting on another.
            while nudge.is_none() && slots.has_unclaimed() {
                slots.nudge(&mut wakeups);
            }
        }
        drop(state);
        drop(leftover);
        wakeups.wake();
    }
}

impl Alarm for Gate {
    fn ring(self: Arc<Self>, _: Moment) {
        self.0.lock().nudge = None;
        self.change(Slots::nudge);
    }

    fn orphaned(&self) {
        self.0.lock().nudge = None;
    }
}
