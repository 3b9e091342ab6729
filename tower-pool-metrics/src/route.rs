//! The live figures of one route, fed by its calls and sockets.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tower_outbound_core::internal::{
    Call, CallEvent, CallObserver, Ending, Moment, Mutex, MutexGuard, RouteState, SocketEvent,
    SocketObserver,
};
use tower_outbound_core::{CallReport, Route};

use crate::export::{MethodLabel, RouteSeries};
use crate::registry::Overflow;
use crate::span::CallSpan;
use crate::stripe::Stripe;
use crate::striped::Striped;
use crate::tally::{Tally, bump};
use crate::view::{Limits, SocketGauges, View};

pub(crate) struct RouteStats {
    route: Route,
    half_window: Duration,
    series: Option<Arc<RouteSeries>>,
    overflow: Option<Arc<Overflow>>,
    stripes: Striped<Stripe>,
    gauges: Box<Gauges>,
}

/// What must be exact at every moment, and so cannot be split by thread.
#[derive(Default)]
#[repr(align(64))]
struct Gauges {
    live: AtomicU64,
    waiting: AtomicU64,
    sockets: Mutex<SocketGauges>,
    /// The limits as last exported.
    exported: Mutex<Limits>,
}

impl RouteStats {
    pub(crate) fn new(
        route: Route,
        window: Duration,
        series: Option<Arc<RouteSeries>>,
        overflow: Option<Arc<Overflow>>,
    ) -> Self {
        Self {
            route,
            half_window: window / 2,
            series,
            overflow,
            stripes: Striped::default(),
            gauges: Box::default(),
        }
    }

    #[inline]
    pub(crate) fn call_began(&self) {
        self.gauges.live.fetch_add(1, Relaxed);
        self.series.iter().for_each(|series| series.call_began());
    }

    /// `calls` are those in progress.
    pub(crate) fn view(&self, calls: &[Call], now: Moment, sockets_known: bool) -> View {
        let mut view = View::new(self.route.clone());
        for mut stripe in self.stripes.each() {
            stripe
                .recent(now, self.half_window)
                .into_iter()
                .for_each(|tally| view.recent.add(tally));
            stripe.add_counts_to(&mut view.counts);
            view.limits.merge(&stripe.limits);
        }
        view.live = self.gauges.live.load(Relaxed);
        view.waiting = self.gauges.waiting.load(Relaxed);
        view.recent.peak_demand = view.recent.peak_demand.max(view.live);
        view.sockets = sockets_known.then(|| *self.gauges.sockets.lock());
        for call in calls {
            view.look_at(call, now);
            call.started()
                .into_iter()
                .for_each(|began| view.recent.arrive(began, now, self.half_window));
        }
        view
    }

    pub(crate) fn count_event(&self, event: CallEvent) {
        match event {
            CallEvent::Queued => _ = self.gauges.waiting.fetch_add(1, Relaxed),
            CallEvent::Dequeued => _ = self.gauges.waiting.fetch_sub(1, Relaxed),
            CallEvent::StaleConnection => self.count(|tally| tally.counts.stale += 1),
            CallEvent::Retry { reason, .. } => {
                self.count(|tally| bump(&mut tally.counts.retries, reason));
            }
        }
        self.series.iter().for_each(|series| series.call_event(event));
    }

    #[inline]
    pub(crate) fn count_finished(
        &self,
        method: u8,
        ending: Ending,
        report: &CallReport,
        began: Moment,
        now: Moment,
    ) {
        // Demand peaks just before some call ends, or else now, which `view` sees.
        let demand = self.gauges.live.fetch_sub(1, Relaxed);
        let mut stripe = self.stripes.own();
        let tally = stripe.tally_at(now, self.half_window);
        tally.arrive(began, now, self.half_window);
        tally.finish(ending, report, demand);
        let limit_changed = stripe.limits.note(report, Some(began)) != 0;
        drop(stripe);
        if let Some(series) = &self.series {
            series.call_ended(MethodLabel(method), ending, report);
            if limit_changed {
                series.limit_changed(self.gauges.exported.lock().note(report, Some(began)));
            }
        }
    }

    fn count(&self, count: impl FnOnce(&mut Tally)) {
        count(self.stripes.own().tally_at(Moment::now(), self.half_window));
    }
}

impl CallObserver for RouteStats {
    fn route(&self) -> &Route {
        &self.route
    }

    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    fn event(&self, event: CallEvent) {
        self.count_event(event);
        CallSpan::none().event(event);
    }

    fn finished(&self, note: u8, ending: Ending, report: &CallReport, began: Moment, now: Moment) {
        self.count_finished(note, ending, report, began, now);
        CallSpan::none().finish(ending, report);
    }
}

impl SocketObserver for RouteStats {
    fn event(&self, event: SocketEvent) {
        match event {
            SocketEvent::Moved { from, to } => self.gauges.sockets.lock().shift(from, to),
            SocketEvent::Opened { dial, dns } => self.count(|tally| tally.dialled(Some(dial), dns)),
            SocketEvent::DialFailed => self.count(|tally| tally.dialled(None, None)),
            SocketEvent::Closed { reason, .. } => {
                self.count(|tally| bump(&mut tally.counts.closes, reason.as_str()));
            }
        }
        self.series.iter().for_each(|series| series.socket_event(event));
    }
}

impl RouteState for RouteStats {
    fn is_forgettable(&self) -> bool {
        let is_quiet = |mut stripe: MutexGuard<'_, Stripe>| {
            stripe
                .recent(Moment::now(), self.half_window)
                .iter()
                .all(|tally| tally.counts.calls == 0)
        };
        self.overflow.as_ref().is_some_and(|overflow| overflow.needs_room.load(Relaxed))
            && self.stripes.each().all(is_quiet)
    }
}

impl Drop for RouteStats {
    fn drop(&mut self) {
        if let Some(series) = &self.series {
            series.limit_changed(-(self.gauges.exported.lock().sum() as i64));
        }
        if let Some(overflow) = &self.overflow {
            self.stripes
                .each()
                .for_each(|stripe| stripe.add_counts_to(&mut overflow.other.stripes.own().older));
            overflow.routes.fetch_sub(1, Relaxed);
        }
    }
}
