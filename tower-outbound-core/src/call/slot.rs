//! How the limit layer attaches to a call.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use http::StatusCode;

use super::{Budget, Call, Duties, Ending, Stage, State};
use crate::site::Hook;
use crate::time::Moment;
use crate::{Delivery, Phase};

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

impl Call {
    /// Keeps a slot until the exchange ends: in `own`, or else in the queue that its site holds.
    /// That does not know of the call, which is listed so that it can be [introduced](Self::introduce_all).
    #[inline]
    pub fn hold_slot(&mut self, own: Option<Arc<dyn SlotOwner>>, limit: SlotLimit) {
        self.set_duties(self.duties() | Duties::ENLIST);
        let too_late = self.edit(|state| state.keep_slot(own, None, limit));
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
