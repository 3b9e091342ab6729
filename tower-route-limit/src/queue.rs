//! One lane of one route: taking a slot or a place, and explaining a refusal.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use tower_outbound_core::internal::{Brief, Call, ExchangeEnd, RouteState, SlotLimit, SlotOwner};
use tower_outbound_core::{Error, ErrorKind, Route};

use crate::Usage;
use crate::config::QueueConfig;
use crate::gate::{Entry, Gate, Occupancy};
use crate::sockets::Ledger;

pub(crate) struct Queue {
    pub(crate) route: Route,
    lane: (u8, Option<Arc<str>>),
    pub(crate) config: QueueConfig,
    pub(crate) gate: Arc<Gate>,
    line: usize,
    occupancy: Arc<Occupancy>,
    /// A copy of what the ledger knows, for reading without its lock.
    pub(crate) sockets: AtomicUsize,
    pub(crate) speaks_http2: AtomicBool,
    /// Tells this layer's queues from those of another limit layer in the same stack.
    pub(crate) ledger_address: usize,
}

/// Why a call has no slot yet.
pub(crate) enum Denial {
    Queued(Option<Arc<Queue>>, u32),
    Refused(Error),
}

impl Queue {
    pub(crate) fn new(
        route: Route,
        lane: (u8, Option<Arc<str>>),
        config: QueueConfig,
        gate: Arc<Gate>,
        ledger: &Ledger,
    ) -> Self {
        let (line, occupancy) = gate.add_line(&config);
        Self {
            route,
            lane,
            config,
            gate,
            line,
            occupancy,
            sockets: AtomicUsize::new(0),
            speaks_http2: AtomicBool::new(false),
            ledger_address: std::ptr::from_ref(ledger).addr(),
        }
    }

    pub(crate) fn limit(&self) -> usize {
        self.occupancy.limit()
    }

    /// `limit` is read under the gate's lock, so that of two changes the later one holds.
    pub(crate) fn reconfigure(&self, limit: impl FnOnce() -> usize) {
        self.gate.set_limit(self.line, limit);
    }

    pub(crate) fn usage(&self) -> Usage {
        Usage { sockets: self.sockets.load(Relaxed), ..self.gate.inspect(self.line).usage }
    }

    /// Takes a slot without going through the gate, if one is free and there is no queue.
    #[inline]
    pub(crate) fn walk_in(&self) -> Option<SlotLimit> {
        self.occupancy.try_take().then(|| self.slot_limit())
    }

    #[inline]
    fn slot_limit(&self) -> SlotLimit {
        SlotLimit { lane: self.lane.0, limit: self.limit().try_into().unwrap_or(u32::MAX) }
    }

    /// `own` is this queue, unless the call's site holds it.
    pub(crate) fn enter_gate(&self, call: &Call, own: Option<Arc<Self>>) -> Option<Denial> {
        if self.config.adaptive.is_some() {
            call.start_clock();
        }
        let owner = own.clone().map(|queue| queue as _);
        match self.gate.enter(self.line, call, call.head_due()) {
            Entry::Holding(ticket) => {
                call.hold_ticket(owner, ticket, self.slot_limit(), false);
                None
            }
            Entry::Waiting(ticket) => {
                call.hold_ticket(owner, ticket, self.slot_limit(), true);
                Some(Denial::Queued(own, ticket))
            }
            Entry::Refused(kind) => {
                call.turn_away(self.slot_limit());
                Some(Denial::Refused(self.error(call, kind)))
            }
        }
    }

    /// How long `call` may wait, for a slot and a socket together.
    pub(crate) fn patience(&self, call: &Call) -> Option<Duration> {
        self.config
            .queue_timeout
            .into_iter()
            .chain(call.rules().and_then(|rules| rules.queue))
            .min()
    }

    #[cold]
    pub(crate) fn error(&self, call: &Call, kind: ErrorKind) -> Error {
        let error = call.error(kind).with_route(self.route.clone()).with_note(self.describe());
        match self.patience(call) {
            Some(patience) if kind == ErrorKind::QueueTimeout => error.with_timeout(patience),
            _ => error,
        }
    }
}

impl SlotOwner for Queue {
    fn release(&self, ticket: Option<u32>, end: &ExchangeEnd) {
        match ticket {
            Some(ticket) => self.gate.leave(ticket, end),
            None => {
                let is_busy = self.occupancy.give_back();
                if is_busy || (end.budget.is_some() && self.occupancy.is_sample_due()) {
                    self.gate.freed(self.line, end);
                }
            }
        }
    }

    fn meet(&self, call: &Call) {
        self.gate.meet(self.line, call);
    }

    fn describe(&self) -> String {
        self.gate.look_for_walk_ins();
        let seen = self.gate.inspect(self.line);
        let mut text = format!("{} of {} in use", seen.usage.in_use, seen.usage.limit);
        if let Some(lane) = &self.lane.1 {
            _ = write!(text, " in lane {lane}");
        }
        if let Some(total) = seen.full_total {
            _ = write!(text, ", the total of {total} reached");
        }
        if seen.usage.waiting > 1 {
            _ = write!(text, ", {} waiting", seen.usage.waiting);
        }
        if let Some(since) = seen.oldest_holders.iter().find_map(Call::unread_since) {
            text.push_str(", an unread response holds a slot");
            if let Some(since) = since {
                _ = write!(text, " for {}", Brief(since.elapsed()));
            }
        }
        text
    }
}

impl RouteState for Queue {
    fn is_forgettable(&self) -> bool {
        self.config.adaptive.is_none() || !self.gate.adapted_lately(self.line)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.gate.remove_line(self.line);
    }
}
