//! A call's wait for its slot.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use tower_outbound_core::internal::{Call, Moment, Timer};
use tower_outbound_core::{Error, ErrorKind};

use crate::gate::{LOOK_AFTER, Turn};
use crate::queue::Queue;

pub(crate) struct Waiter {
    ticket: u32,
    timeout: Option<Moment>,
    /// When to look for the calls that walked in ahead. Each waiter has its own timer for that, since
    /// the runtime of another may not be running.
    look_at: Option<Moment>,
    timer: Timer,
}

impl Waiter {
    pub(crate) fn new(queue: &Queue, call: &Call, ticket: u32) -> Self {
        let timeout = queue.patience(call).map(|patience| Moment::now() + patience);
        Self { ticket, timeout, look_at: None, timer: Timer::default() }
    }

    /// Waits until the ticket holds a slot. The call's record gives the ticket back in every case.
    pub(crate) fn wait(
        mut self,
        queue: &Queue,
        call: &Call,
    ) -> impl Future<Output = Result<(), Error>> {
        poll_fn(move |cx| self.poll(queue, call, cx))
    }

    fn poll(
        &mut self,
        queue: &Queue,
        call: &Call,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let mut now = None;
        while !call.is_granted() {
            let (shed_at, has_unasked) =
                match queue.gate.poll_turn(self.ticket, call, call.head_due(), cx.waker()) {
                    Turn::Granted => break,
                    Turn::Withdrawn => return Poll::Ready(Err(call.ended_error())),
                    Turn::Waiting { shed_at, has_unasked } => (shed_at, has_unasked),
                };
            let timeout = self.timeout.map(|at| (at, ErrorKind::QueueTimeout));
            let end = timeout.into_iter().chain(shed_at.map(|at| (at, ErrorKind::Shed))).min();
            if let Some((_, kind)) = end.filter(|(at, _)| Some(*at) <= now) {
                return Poll::Ready(Err(queue.error(call, kind)));
            }
            if has_unasked {
                self.look_when_due(queue, now);
            } else {
                self.look_at = None;
            }
            let Some(at) = end.map(|(at, _)| at).into_iter().chain(self.look_at).min() else {
                return Poll::Pending;
            };
            ready!(self.timer.poll_until(at, cx));
            // Ask once more: a slot may be free by now, or the estimate may have moved.
            now = Some(Moment::now().max(at));
        }
        Poll::Ready(Ok(()))
    }

    fn look_when_due(&mut self, queue: &Queue, now: Option<Moment>) {
        if self.look_at.is_some_and(|at| Some(at) > now) {
            return;
        }
        let can_wait = Timer::is_available();
        if self.look_at.is_some() || !can_wait {
            queue.gate.ask_walk_ins_to_read_ahead();
        }
        // Also after a look, since a call that had only just walked in may not have been listed.
        self.look_at = can_wait.then(|| Moment::now() + LOOK_AFTER);
    }
}
