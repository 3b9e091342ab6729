//! How the limit and the metrics layer attach to a call.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;

use super::{Call, Stage, State};
use crate::table::Handle;
use crate::time::Moment;
use crate::{CallReport, Delivery, ErrorKind, Phase, Route};

/// How a call or an exchange ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// A response arrived, and was read or dropped.
    Answered,
    /// It failed or expired.
    Failed(ErrorKind),
    /// Its future was dropped.
    Cancelled,
}

impl Ending {
    /// Whether a clock ended it.
    pub fn is_timeout(self) -> bool {
        matches!(self, Self::Failed(kind) if kind.is_timeout())
    }
}

/// What a slot's owner learns when the slot comes back. Times are absent for an untimed call.
#[derive(Debug)]
pub struct ExchangeEnd {
    /// How it ended.
    pub ending: Ending,
    /// When it ended.
    pub now: Option<Moment>,
    /// When the request left the queue.
    pub sent_at: Option<Moment>,
    /// From `sent_at` to the response head.
    pub to_head: Option<Duration>,
    /// The status of the response.
    pub status: Option<StatusCode>,
}

/// A queue that has given a call a place, and later a slot.
pub trait SlotOwner: Any + Send + Sync {
    /// Takes back the place or slot `key`.
    fn release(&self, key: usize, end: &ExchangeEnd);

    /// Says who holds the slots, for the error of a call that expired in the queue.
    fn describe(&self) -> String;
}

/// The limit that a call met.
#[derive(Clone, Copy, Debug)]
pub struct SlotLimit {
    /// Zero, or the number of the lane.
    pub lane: u8,
    /// The limit of that lane at the time.
    pub limit: u32,
}

/// Something that happened in the course of a call.
#[derive(Clone, Copy, Debug)]
pub enum CallEvent {
    /// It began to wait for a slot or socket.
    Queued,
    /// It stopped waiting.
    Dequeued,
    /// An attempt failed on a connection that had died in the pool.
    StaleConnection,
    /// Another attempt follows.
    Retry {
        /// A short, fixed name for the cause.
        reason: &'static str,
        /// The wait before it.
        backoff: Duration,
    },
}

/// Watches calls.
pub trait CallObserver: Send + Sync {
    /// The route under which it counts its calls.
    fn route(&self) -> &Route;

    /// Reports an event of the call `key`. It must not touch the call, which may be locked.
    fn event(&self, key: usize, event: CallEvent);

    /// Reports, once, that the call `key` has ended.
    fn finished(&self, key: usize, ending: Ending, report: &CallReport, now: Moment);
}

impl<T: SlotOwner> SlotOwner for Handle<T> {
    #[inline]
    fn release(&self, key: usize, end: &ExchangeEnd) {
        self.0.release(key, end);
    }

    fn describe(&self) -> String {
        self.0.describe()
    }
}

impl<T: CallObserver> CallObserver for Handle<T> {
    fn route(&self) -> &Route {
        self.0.route()
    }

    fn event(&self, key: usize, event: CallEvent) {
        self.0.event(key, event);
    }

    #[inline]
    fn finished(&self, key: usize, ending: Ending, report: &CallReport, now: Moment) {
        self.0.finished(key, ending, report, now);
    }
}

impl Call {
    /// Reports this call to `observer` under `key`.
    #[inline]
    pub fn observe(&self, observer: Arc<dyn CallObserver>, key: usize) {
        self.0.state.lock().observer = Some((observer, key));
    }

    /// The observer of this call or of the one that it serves.
    pub(super) fn nearest_observer<'a>(&'a self, state: &'a State) -> Option<&'a super::Observer> {
        state.observer.as_ref().or_else(|| self.0.inherited.as_ref()?.observer.as_ref())
    }

    /// The route under which the call is counted.
    pub fn observed_route(&self) -> Option<Route> {
        Some(self.nearest_observer(&self.0.state.lock())?.0.route().clone())
    }

    /// Tells the observer, if there is one.
    pub fn emit(&self, event: CallEvent) {
        self.emit_locked(&self.0.state.lock(), event);
    }

    pub(super) fn emit_locked(&self, state: &State, event: CallEvent) {
        if let Some((observer, key)) = self.nearest_observer(state) {
            observer.event(*key, event);
        }
    }

    /// Notes what the server says it spent on the call.
    pub fn set_server_time(&self, time: Duration) {
        self.0.state.lock().report.server = Some(time);
    }

    /// Keeps the place `key` in `owner` until the exchange ends.
    ///
    /// With `queued`, the call waits there until [`resume`](Self::resume).
    #[inline]
    pub fn hold_slot(&self, owner: Arc<dyn SlotOwner>, key: usize, limit: SlotLimit, queued: bool) {
        let mut state = self.0.state.lock();
        state.report.limit = Some(limit);
        state.slot = Some((owner, key));
        if state.response == Stage::Closed {
            // The call expired in a buffer between two layers.
            let slot = state.take_slot(Ending::Cancelled, None);
            drop(state);
            slot.into_iter().for_each(HeldSlot::release);
        } else if queued {
            self.hold_back(&mut state, Phase::Queue);
        } else if state.since.is_some() {
            state.report.charge(Phase::Queue, Duration::ZERO);
        }
    }

    /// Notes that the limit turned the call away without a wait.
    pub fn turn_away(&self, limit: SlotLimit) {
        let mut state = self.0.state.lock();
        state.report.limit = Some(limit);
        state.report.phase = Phase::Queue;
        state.report.delivery = Delivery::NeverSent;
    }

    /// Gives the slot back before the exchange has ended.
    pub fn release_slot(&self) {
        let slot = self.0.state.lock().take_slot(Ending::Answered, self.now());
        slot.into_iter().for_each(HeldSlot::release);
    }

    /// The queue in which this call, or the one that it serves, has its slot.
    pub fn slot_owner(&self) -> Option<Arc<dyn SlotOwner>> {
        let own = self.0.state.lock().slot.as_ref().map(|(owner, _)| owner.clone());
        own.or_else(|| self.0.inherited.as_ref()?.slot_owner.clone())
    }
}

/// A slot on its way back to its owner.
pub(super) struct HeldSlot(Arc<dyn SlotOwner>, usize, ExchangeEnd);

impl HeldSlot {
    #[inline]
    pub(super) fn release(self) {
        self.0.release(self.1, &self.2);
    }
}

impl State {
    #[inline]
    pub(super) fn take_slot(&mut self, ending: Ending, now: Option<Moment>) -> Option<HeldSlot> {
        let (owner, key) = self.slot.take()?;
        let (sent_at, to_head, status) = (self.sent_at, self.to_head, self.report.status);
        Some(HeldSlot(owner, key, ExchangeEnd { ending, now, sent_at, to_head, status }))
    }
}
