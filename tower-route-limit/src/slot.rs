//! One call's slot, or its place in the queue for one.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, ready};

use tower_outbound_core::kit::{Attempt, Call, Event, Guard, Moment, Outcome, Timer};
use tower_outbound_core::{Error, ErrorKind};

use crate::gate::{Ticket, Turn};
use crate::read_ahead;
use crate::route::{Queue, RouteLimits};

/// The guard that gives it back.
pub struct Slot {
    pub(crate) route: Arc<RouteLimits>,
    pub(crate) lane: usize,
    pub(crate) ticket: Ticket,
}

pub(crate) fn refusal(route: &RouteLimits, lane: usize, call: &Call, kind: ErrorKind) -> Error {
    call.error(kind).with_route(route.route.clone()).with_note(route.queues[lane].describe())
}

impl Slot {
    #[inline]
    pub(crate) fn queue(&self) -> &Queue {
        &self.route.queues[self.lane]
    }

    /// Gives the slot back before the call has ended.
    pub(crate) fn free(&self, call: &Call) {
        self.queue().gate.leave(self.ticket, &call.outcome());
    }

    /// Waits until the ticket holds a slot.
    pub(crate) fn wait(self: Arc<Self>, call: Call) -> impl Future<Output = Result<(), Error>> {
        let (mut timer, mut recover_at) = (Timer::default(), None);
        poll_fn(move |cx| {
            let (gate, mut now) = (&self.queue().gate, None);
            loop {
                let due = call.budget().map(|budget| budget.head_by);
                let Turn::Waiting { shed_at, unread } =
                    gate.poll_turn(self.ticket, due, cx.waker())
                else {
                    return Poll::Ready(Ok(()));
                };
                if shed_at.is_some_and(|at| Some(at) <= now) {
                    return Poll::Ready(Err(refusal(
                        &self.route,
                        self.lane,
                        &call,
                        ErrorKind::Shed,
                    )));
                }
                read_ahead::start_all(unread);
                if !Timer::is_available() {
                    return Poll::Pending;
                }
                let next =
                    *recover_at.get_or_insert_with(|| Moment::now() + read_ahead::RENEW_AFTER);
                let at = shed_at.map_or(next, |at| at.min(next));
                ready!(timer.poll_until(at, cx));
                // Ask once more: a slot may be free by now, or the estimate may have moved.
                let woken = *now.insert(Moment::now().max(at));
                if recover_at.take_if(|at| *at <= woken).is_some() {
                    read_ahead::start_all(gate.recover(woken));
                }
            }
        })
    }

    /// The queue timeout covers the wait for a slot and that for a socket together.
    fn enforce_timeout(&self, call: &Call) {
        let Some(timeout) = self.queue().config.queue_timeout else { return };
        for attempt in Attempt::open(call) {
            match attempt.progress().queued_since.map(|since| since + timeout) {
                Some(at) if at <= Moment::now() => {
                    let error = attempt.error(ErrorKind::QueueTimeout).with_timeout(timeout);
                    attempt.abort(error.with_route(self.route.route.clone()));
                }
                Some(at) => call.wake_at(&self.route.common.alarms, at),
                None => {}
            }
        }
    }
}

impl Guard for Slot {
    #[inline]
    fn release(&self, _: &Call, outcome: &Outcome) {
        self.queue().gate.leave(self.ticket, outcome);
    }

    fn event(&self, call: &Call, event: Event) {
        match event {
            Event::Waiting(true) | Event::Due => self.enforce_timeout(call),
            // An HTTP/2 upload that goes on occupies no socket.
            Event::ResponseDropped if call.outcome().version == Some(http::Version::HTTP_2) => {
                self.free(call);
            }
            _ => {}
        }
    }

    fn explain(&self) -> Option<String> {
        let (open, cap) = (self.route.sockets.load(Relaxed), self.route.socket_cap());
        if self.queue().gate.is_waiting(self.ticket) {
            Some(self.queue().describe())
        } else {
            self.route
                .common
                .dials_wait
                .load(Relaxed)
                .then(|| format!("no free socket, {open} of {cap} open"))
        }
    }
}

impl std::fmt::Debug for Slot {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Slot").field("route", &self.route.route).finish_non_exhaustive()
    }
}
