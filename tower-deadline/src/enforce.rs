//! Ending a call or an attempt whose time is up, whether or not anybody polls it.

use std::sync::Arc;

use http::HeaderMap;
use tower_outbound_core::ErrorKind;
use tower_outbound_core::kit::{
    Alarms, Attempt, Budget, Call, Event, Expiry, Guard, Interest, Moment, Received,
};

use crate::config::{Caps, Config};

/// A guard that many calls share, since all that it needs to know of one is in that call.
#[derive(Debug)]
pub(crate) struct Enforcer {
    pub(crate) config: Config,
    pub(crate) alarms: Arc<Alarms>,
    pub(crate) is_for_grpc: bool,
}

impl Enforcer {
    /// Ends the call if it is due, or has it looked at again when it will be.
    pub(crate) fn check_deadline(&self, call: &Call) {
        let due =
            |budget: Budget| if call.is_answered() { budget.end_by } else { Some(budget.head_by) };
        let (Some(due), now) = (call.budget().and_then(due), Moment::now()) else { return };
        if now < due.at {
            return call.wake_at(&self.alarms, due.at);
        }
        let error = call.error(ErrorKind::DeadlineExceeded).with_timeout(due.length());
        call.expire(match self.explain_body(call, due, now) {
            Some(note) => error.with_note(note),
            None => error,
        });
    }

    fn explain_body(&self, call: &Call, due: Expiry, now: Moment) -> Option<&'static str> {
        let progress =
            Some(Attempt::latest(call).progress()).filter(|it| it.received == Received::Part)?;
        match progress.read_at {
            None => progress.unread_since.map(|_| "the response was never read"),
            Some(at) if now - at >= due.length() / 2 => None,
            Some(_) if self.config.head_only => {
                Some("the body was still arriving, under an inherited deadline")
            }
            Some(_) => Some(
                "the body was still arriving: for a long stream, use `head_only` with an idle timeout",
            ),
        }
    }

    fn check_caps(&self, call: &Call) {
        for attempt in Attempt::open(call) {
            match self.config.next_cap(&attempt.progress()) {
                Some((cap, kind)) if cap.at <= Moment::now() => {
                    attempt.abort(attempt.error(kind).with_timeout(cap.length()));
                }
                Some((cap, _)) => call.wake_at(&self.alarms, cap.at),
                None => {}
            }
        }
    }

    fn has_caps(&self) -> bool {
        self.config.caps != Caps::default()
    }
}

impl Guard for Enforcer {
    fn event(&self, call: &Call, event: Event) {
        if event == Event::Due {
            self.check_deadline(call);
        }
        if matches!(event, Event::Due | Event::Progress) && self.has_caps() {
            self.check_caps(call);
        }
    }

    /// Tells the server how long the attempt that starts now may take.
    fn sending(&self, attempt: &Call, headers: &mut HeaderMap) {
        let left =
            attempt.budget().and_then(|budget| budget.end_by).map(|end| end.at - Moment::now());
        let cap = self.config.caps.attempt.filter(|_| !self.config.head_only);
        if let Some(left) = left.into_iter().chain(cap).min() {
            self.config.propagation.announce(headers, left, attempt.is_grpc());
        }
    }

    fn interest(&self) -> Interest {
        let propagation = &self.config.propagation;
        let announces = propagation.header.is_some() || (propagation.grpc && self.is_for_grpc);
        let when = |wanted, interest| if wanted { interest } else { Interest::NONE };
        Interest::INHERIT
            | Interest::OUTLAST
            | when(announces, Interest::SENDS)
            | when(self.has_caps(), Interest::PROGRESS)
    }
}
