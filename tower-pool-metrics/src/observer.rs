//! Follows one call, for its route's figures and its span.

use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use http::HeaderMap;
use tower_outbound_core::Phase;
use tower_outbound_core::kit::{Call, Event, Guard, Interest, Outcome};

use crate::export::MethodLabel;
use crate::route::{CallKey, RouteStats};
use crate::span::CallSpan;

/// So far below zero that late events cannot count.
const ENDED: i32 = i32::MIN / 2;

pub(crate) struct Observer {
    pub(crate) stats: Arc<RouteStats>,
    key: CallKey,
    method: MethodLabel,
    span: CallSpan,
    /// The call waits while this is above zero. Events from two threads may come in either order.
    waits: AtomicI32,
}

impl Observer {
    #[inline]
    pub(crate) fn new(
        stats: Arc<RouteStats>,
        call: &Call,
        method: MethodLabel,
        span: CallSpan,
    ) -> Self {
        Self { key: stats.call_began(call), stats, method, span, waits: AtomicI32::new(0) }
    }

    /// A call made on this one's behalf may have an observer of its own.
    fn is_nearest_to(&self, call: &Call) -> bool {
        call.guard::<Self>(|_| true).is_none_or(|it| std::ptr::eq(&*it, self))
    }

    fn count_wait(&self, change: i32) {
        let before = self.waits.fetch_add(change, Relaxed);
        if (before > 0) != (before + change > 0) {
            self.stats.waiting_changed(change.into());
        }
    }
}

impl Guard for Observer {
    fn release(&self, call: &Call, outcome: &Outcome) {
        let report = call.report();
        if self.stats.call_ended(self.key, call, self.method, outcome, &report) {
            if self.waits.swap(ENDED, Relaxed) > 0 {
                self.stats.waiting_changed(-1);
            }
            self.span.finish(outcome, &report);
        } else if matches!(outcome.phase, Phase::Queue | Phase::Wait(_)) {
            // A call made on this one's behalf has ended while it waited.
            self.count_wait(-1);
        }
    }

    fn event(&self, call: &Call, event: Event) {
        let is_nearest = || self.is_nearest_to(call);
        match event {
            Event::Waiting(waits) => self.count_wait(if waits { 1 } else { -1 }),
            Event::StaleConnection if is_nearest() => self.stats.count_stale(),
            Event::Retry { reason, backoff } if is_nearest() => {
                self.stats.count_retry(reason);
                self.span.retry(reason, backoff);
            }
            _ => {}
        }
    }

    fn sending(&self, attempt: &Call, headers: &mut HeaderMap) {
        if self.is_nearest_to(attempt) {
            self.span.attempt(attempt, headers);
        }
    }

    fn interest(&self) -> Interest {
        if self.span.is_recorded() {
            Interest::INHERIT | Interest::SENDS
        } else {
            Interest::INHERIT
        }
    }
}
