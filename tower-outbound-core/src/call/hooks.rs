//! How the limit and the metrics layer attach to a call.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use http::StatusCode;

use super::{Budget, Call, Duties, Stage, State};
use crate::site::Binding;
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
    /// When the response head arrived.
    pub head_at: Option<Moment>,
    /// The time that the call had.
    pub budget: Option<Budget>,
    /// The status of the response.
    pub status: Option<StatusCode>,
}

impl ExchangeEnd {
    /// From leaving the queue to the response head.
    pub fn to_head(&self) -> Option<Duration> {
        Some(self.head_at? - self.sent_at?)
    }
}

/// A queue that has given a call a place, and later a slot.
pub trait SlotOwner: Any + Send + Sync {
    /// Takes back a place or slot.
    fn release(&self, ticket: Option<u32>, end: &ExchangeEnd);

    /// Learns of a call that has a slot and no ticket, and may [give it one](Call::give_ticket).
    fn meet(&self, call: &Call);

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
pub trait CallObserver: Any + Send + Sync {
    /// The route under which it counts its calls.
    fn route(&self) -> &Route;

    /// The address of those counts, which tells them from another layer's.
    fn address(&self) -> usize;

    /// Reports an event of a call. It must not touch the call, which may be locked.
    fn event(&self, event: CallEvent);

    /// Reports, once, that a call has ended. `note` is what was given to [`Call::observe`].
    fn finished(&self, note: u8, ending: Ending, report: &CallReport, began: Moment, now: Moment);
}

/// A layer's state, or `None` for the one that the call's site holds.
pub(super) struct Hook<D: ?Sized>(Option<Arc<D>>);

impl<D: ?Sized> Hook<D> {
    #[inline]
    pub(super) fn get<'a>(&'a self, in_site: &'a Binding<D>) -> &'a Arc<D> {
        self.0.as_ref().unwrap_or_else(|| in_site.state())
    }
}

impl Call {
    /// Reports this call to `own`, or else to the observer that its site holds.
    #[inline]
    pub fn observe(&mut self, own: Option<Arc<dyn CallObserver>>, note: u8) {
        self.edit().observer = Some((Hook(own), note));
    }

    /// The observer of this call or of the one that it serves.
    pub(super) fn nearest_observer<'a>(
        &'a self,
        state: &'a State,
    ) -> Option<&'a Arc<dyn CallObserver>> {
        let own = state.observer.as_ref().map(|(hook, _)| hook.get(&self.0.site.observer));
        own.or_else(|| self.0.inherited.as_ref()?.observer.as_ref())
    }

    /// The [address](CallObserver::address) of this record's own observer, until the call ends.
    pub fn observer_address(&self) -> Option<usize> {
        Some(self.0.state.lock().observer.as_ref()?.0.get(&self.0.site.observer).address())
    }

    /// The route under which the call is counted.
    pub fn observed_route(&self) -> Option<Route> {
        Some(self.nearest_observer(&self.0.state.lock())?.route().clone())
    }

    /// Tells the observer, if there is one.
    pub fn emit(&self, event: CallEvent) {
        self.emit_locked(&self.0.state.lock(), event);
    }

    pub(super) fn emit_locked(&self, state: &State, event: CallEvent) {
        if let Some(observer) = self.nearest_observer(state) {
            observer.event(event);
        }
    }

    /// Notes what the server says it spent on the call.
    pub fn set_server_time(&self, time: Duration) {
        self.0.state.lock().report.server = Some(time);
    }

    /// Keeps a slot until the exchange ends: in `own`, or else in the queue that its site holds.
    /// That does not know of the call, which is listed so that it can be [introduced](Self::introduce_all).
    #[inline]
    pub fn hold_slot(&mut self, own: Option<Arc<dyn SlotOwner>>, limit: SlotLimit) {
        self.set_duties(self.duties() | Duties::ENLIST);
        let too_late = self.edit().keep_slot(own, None, limit);
        if let Some(slot) = too_late {
            slot.release(self);
        }
    }

    /// The same with a ticket, which is for a place in the queue if the call is `queued`. It waits
    /// there until [`resume`](Self::resume).
    pub fn hold_ticket(
        &self,
        own: Option<Arc<dyn SlotOwner>>,
        ticket: u32,
        limit: SlotLimit,
        queued: bool,
    ) {
        let mut state = self.0.state.lock();
        if queued {
            state.sent_at = None;
        }
        if let Some(too_late) = state.keep_slot(own, Some(ticket), limit) {
            drop(state);
            too_late.release(self);
        } else if queued {
            self.hold_back(&mut state, Phase::Queue);
        }
    }

    /// Tells a call that waits that it has a slot, and how much of its response to read ahead.
    #[inline]
    pub fn grant(&self, read_ahead: u32) {
        self.0.read_ahead.store(read_ahead, Relaxed);
        self.0.granted.store(true, Release);
    }

    /// Whether it has been told so.
    #[inline]
    pub fn is_granted(&self) -> bool {
        self.0.granted.load(Acquire)
    }

    pub(super) fn introduce(&self) {
        let state = self.0.state.lock();
        let Some((hook, None)) = &state.slot else { return };
        let owner = hook.get(&self.0.site.slot_owner).clone();
        drop(state);
        owner.meet(self);
    }

    /// Gives a ticket to a call that has a slot without one. `false` if it no longer does.
    pub fn give_ticket(&self, ticket: u32) -> bool {
        let Some((_, unknown @ None)) = &mut self.0.state.lock().slot else { return false };
        *unknown = Some(ticket);
        true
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
        slot.into_iter().for_each(|slot| slot.release(self));
    }

    /// The queue in which this call, or the one that it serves, has its slot.
    pub fn slot_owner(&self) -> Option<Arc<dyn SlotOwner>> {
        self.nearest_slot_owner(&self.0.state.lock()).cloned()
    }

    pub(super) fn nearest_slot_owner<'a>(
        &'a self,
        state: &'a State,
    ) -> Option<&'a Arc<dyn SlotOwner>> {
        let own = state.slot.as_ref().map(|(hook, _)| hook.get(&self.0.site.slot_owner));
        own.or_else(|| self.0.inherited.as_ref()?.slot_owner.as_ref())
    }
}

/// A slot on its way back to its owner.
pub(super) struct HeldSlot(Hook<dyn SlotOwner>, Option<u32>, ExchangeEnd);

impl HeldSlot {
    #[inline]
    pub(super) fn release(&self, call: &Call) {
        self.0.get(&call.0.site.slot_owner).release(self.1, &self.2);
    }
}

impl State {
    /// Returns the slot if the call expired on its way here, in a buffer between two layers.
    #[inline]
    fn keep_slot(
        &mut self,
        own: Option<Arc<dyn SlotOwner>>,
        ticket: Option<u32>,
        limit: SlotLimit,
    ) -> Option<HeldSlot> {
        self.report.limit = Some(limit);
        self.slot = Some((Hook(own), ticket));
        if self.response == Stage::Closed {
            return self.take_slot(Ending::Cancelled, None);
        }
        if self.since.is_some() {
            self.report.charge(Phase::Queue, 0);
        }
        None
    }

    #[inline]
    pub(super) fn take_slot(&mut self, ending: Ending, now: Option<Moment>) -> Option<HeldSlot> {
        let (hook, ticket) = self.slot.take()?;
        let Self { sent_at, head_at, budget, .. } = *self;
        let status = self.report.status;
        Some(HeldSlot(hook, ticket, ExchangeEnd { ending, now, sent_at, head_at, budget, status }))
    }
}
