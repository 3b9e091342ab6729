//! One lane of one route: taking a slot, waiting for one, and explaining a refusal.

use std::fmt::Write;
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::Poll;
use std::time::Duration;

use slab::Slab;
use tower_outbound_core::internal::{
    Brief, Call, ExchangeEnd, Handle, Moment, RouteState, SlotLimit, SlotOwner, StripeKey, Striped,
    Timer, remove_and_shrink,
};
use tower_outbound_core::{Error, ErrorKind, Route};

use crate::Usage;
use crate::config::QueueConfig;
use crate::gate::{Entry, Gate, HOLDERS_INSPECTED, Occupancy, Turn};
use crate::sockets::Ledger;

pub(crate) struct Queue {
    pub(crate) route: Route,
    lane: (u8, Option<Arc<str>>),
    pub(crate) config: QueueConfig,
    gate: Arc<Gate>,
    line: usize,
    occupancy: Arc<Occupancy>,
    /// Calls that found a free slot and no queue, and so never went through the gate.
    walk_ins: Striped<WalkIns>,
    /// A copy of what the ledger knows, for reading without its lock.
    pub(crate) sockets: AtomicUsize,
    pub(crate) speaks_http2: AtomicBool,
    /// Tells this layer's queues from those of another limit layer in the same stack.
    pub(crate) ledger_address: usize,
}

#[derive(Default)]
struct WalkIns {
    calls: Slab<Call>,
    left: u32,
}

/// Marks the key of a walk-in, as against the ticket of a call that went through the gate.
const WALK_IN: usize = 1 << (usize::BITS - 1);

/// On a quiet route, one call in this many is timed for the shedder.
const SAMPLE_EVERY: u32 = 16;

pub(crate) enum Admission {
    Granted,
    Queued(Arc<Handle<Queue>>, usize),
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
            walk_ins: Striped::default(),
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

    #[inline]
    pub(crate) fn admit(queue: Arc<Handle<Self>>, call: &Call) -> Admission {
        if queue.config.adaptive.is_some() {
            call.start_clock();
        }
        let entry = queue.walk_in(call).unwrap_or_else(|| queue.gate.enter(queue.line, call));
        let limit =
            SlotLimit { lane: queue.lane.0, limit: queue.limit().try_into().unwrap_or(u32::MAX) };
        match entry {
            Entry::Holding(ticket) => {
                call.hold_slot(queue, ticket, limit, false);
                Admission::Granted
            }
            Entry::Waiting { ticket, is_first } => {
                if is_first {
                    queue
                        .walk_ins(usize::MAX)
                        .iter()
                        .for_each(|it| it.read_ahead(queue.config.read_ahead));
                }
                call.hold_slot(queue.clone(), ticket, limit, true);
                Admission::Queued(queue, ticket)
            }
            Entry::Refused(kind) => {
                call.turn_away(limit);
                Admission::Refused(queue.error(call, kind))
            }
        }
    }

    #[inline]
    fn walk_in(&self, call: &Call) -> Option<Entry> {
        if !self.occupancy.try_take() {
            return None;
        }
        let stripe = StripeKey::own();
        let key = stripe.with_entry(self.walk_ins.lock(stripe).calls.insert(call.clone()));
        // A first waiter that came in between has missed this call.
        if self.occupancy.is_guarded() {
            call.read_ahead(self.config.read_ahead);
        }
        Some(Entry::Holding(key.0 | WALK_IN))
    }

    fn walk_ins(&self, most_per_thread: usize) -> Vec<Call> {
        let mut calls = Vec::new();
        for stripe in self.walk_ins.each() {
            calls.extend(stripe.calls.iter().take(most_per_thread).map(|(_, call)| call.clone()));
        }
        calls
    }

    /// How long `call` may wait, for a slot and a socket together.
    pub(crate) fn patience(&self, call: &Call) -> Option<Duration> {
        self.config
            .queue_timeout
            .into_iter()
            .chain(call.rules().and_then(|rules| rules.queue))
            .min()
    }

    /// Waits until `ticket` holds a slot. The call's record gives the ticket back in every case.
    pub(crate) async fn wait(
        &self,
        ticket: usize,
        call: &Call,
        timeout: Option<Moment>,
    ) -> Result<(), Error> {
        let mut timer = Timer::default();
        let mut now = None;
        poll_fn(|cx| {
            loop {
                let shed_at = match self.gate.poll_turn(ticket, call, cx.waker()) {
                    Turn::Granted => return Poll::Ready(Ok(())),
                    Turn::Withdrawn => return Poll::Ready(Err(call.ended_error())),
                    Turn::Waiting { shed_at } => shed_at,
                };
                let timeout = timeout.map(|at| (at, ErrorKind::QueueTimeout));
                let ends = timeout.into_iter().chain(shed_at.map(|at| (at, ErrorKind::Shed)));
                let Some((at, kind)) = ends.min() else { return Poll::Pending };
                if now.is_some_and(|now| at <= now) {
                    return Poll::Ready(Err(self.error(call, kind)));
                }
                std::task::ready!(timer.poll_until(at, cx));
                // Ask once more: a slot may be free by now, or the estimate may have moved.
                now = Some(Moment::now().max(at));
            }
        })
        .await
    }

    pub(crate) fn timeout_from_now(&self, call: &Call) -> Option<Moment> {
        self.patience(call).map(|patience| Moment::now() + patience)
    }

    #[cold]
    fn error(&self, call: &Call, kind: ErrorKind) -> Error {
        let error = call.error(kind).with_route(self.route.clone()).with_note(self.describe());
        match self.patience(call) {
            Some(patience) if kind == ErrorKind::QueueTimeout => error.with_timeout(patience),
            _ => error,
        }
    }
}

impl SlotOwner for Queue {
    #[inline]
    fn release(&self, ticket: usize, end: &ExchangeEnd) {
        if ticket & WALK_IN == 0 {
            return self.gate.leave(ticket, end);
        }
        let key = StripeKey(ticket & !WALK_IN);
        let mut stripe = self.walk_ins.lock(key);
        let call = remove_and_shrink(&mut stripe.calls, key.entry());
        stripe.left = (stripe.left + 1) % SAMPLE_EVERY;
        let sampled = stripe.left == 0 && end.now.is_some();
        drop(stripe);
        if self.occupancy.give_back() || sampled {
            self.gate.freed(self.line, &call, end);
        }
    }

    fn describe(&self) -> String {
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
        let holders = [self.walk_ins(HOLDERS_INSPECTED), seen.oldest_holders].concat();
        if let Some(since) = holders.iter().find_map(Call::unread_since) {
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
