//! The live figures of one route, fed by its calls and sockets.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use http::Method;
use tower_outbound_core::internal::{
    Call, CallEvent, CallObserver, Ending, Handle, Moment, Mutex, MutexGuard, RouteState,
    SocketEvent, SocketObserver, StripeKey, Striped, remove_and_shrink,
};
use tower_outbound_core::{CallReport, Route};

use crate::export::{RouteSeries, method_label};
use crate::registry::Overflow;
use crate::span::CallSpan;
use crate::stripe::{Live, Stripe};
use crate::tally::bump;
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
    live: AtomicUsize,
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

    /// Follows `call` until it ends.
    #[inline]
    pub(crate) fn begin(stats: Arc<Handle<Self>>, call: &Call, method: &Method) -> CallSpan {
        let now = call.started().unwrap_or_else(Moment::now);
        let method = method_label(method);
        let span = CallSpan::new(&stats.route, method);
        let (demand, index) = (stats.gauges.live.fetch_add(1, Relaxed) + 1, StripeKey::own());
        let mut stripe = stats.stripes.lock(index);
        let key = stripe.live.insert(Live { call: call.clone(), method, span: span.clone() });
        stripe.tally_at(now, stats.half_window).arrive(now, demand);
        drop(stripe);
        if let Some(series) = &stats.series {
            series.call_began();
        }
        call.observe(stats, index.with_entry(key).0);
        span
    }

    pub(crate) fn view(&self, now: Moment, sockets_known: bool) -> View {
        let (mut view, mut calls) = (View::new(self.route.clone()), Vec::new());
        for mut stripe in self.stripes.each() {
            stripe
                .recent(now, self.half_window)
                .into_iter()
                .for_each(|tally| view.recent.add(tally));
            stripe.add_counts_to(&mut view.counts);
            view.limits.merge(&stripe.limits);
            calls.extend(stripe.live.iter().map(|(_, live)| live.call.clone()));
        }
        (view.live, view.waiting) = (calls.len() as u64, self.gauges.waiting.load(Relaxed));
        view.recent.peak_demand = view.recent.peak_demand.max(view.live);
        view.sockets = sockets_known.then(|| *self.gauges.sockets.lock());
        // Calls report here with their own lock held, so they are looked at with ours free.
        calls.iter().for_each(|call| view.look_at(call, now));
        view
    }
}

impl CallObserver for RouteStats {
    fn route(&self) -> &Route {
        &self.route
    }

    fn event(&self, key: usize, event: CallEvent) {
        match event {
            CallEvent::Queued => _ = self.gauges.waiting.fetch_add(1, Relaxed),
            CallEvent::Dequeued => _ = self.gauges.waiting.fetch_sub(1, Relaxed),
            CallEvent::StaleConnection => {
                self.stripes
                    .lock(StripeKey(key))
                    .tally_at(Moment::now(), self.half_window)
                    .counts
                    .stale += 1
            }
            CallEvent::Retry { reason, backoff } => {
                let mut stripe = self.stripes.lock(StripeKey(key));
                bump(&mut stripe.tally_at(Moment::now(), self.half_window).counts.retries, reason);
                let span = stripe.live.get(StripeKey(key).entry()).map(|live| live.span.clone());
                drop(stripe);
                span.into_iter().for_each(|span| span.retry(reason, backoff));
            }
        }
        self.series.iter().for_each(|series| series.call_event(event));
    }

    #[inline]
    fn finished(&self, key: usize, ending: Ending, report: &CallReport, now: Moment) {
        let demand = self.gauges.live.fetch_sub(1, Relaxed);
        let mut stripe = self.stripes.lock(StripeKey(key));
        let live = remove_and_shrink(&mut stripe.live, StripeKey(key).entry());
        // A call often ends on another thread than it began on.
        if !StripeKey(key).is_own() {
            drop(stripe);
            stripe = self.stripes.lock(StripeKey::own());
        }
        stripe.tally_at(now, self.half_window).finish(ending, report, demand);
        let limit_changed = stripe.limits.note(report, live.call.started()) != 0;
        drop(stripe);
        live.span.finish(ending, report);
        if let Some(series) = &self.series {
            series.call_ended(live.method, ending, report);
            if limit_changed {
                series.limit_changed(self.gauges.exported.lock().note(report, live.call.started()));
            }
        }
    }
}

impl SocketObserver for RouteStats {
    fn event(&self, event: SocketEvent) {
        let stripe = || self.stripes.lock(StripeKey::own());
        match event {
            SocketEvent::Moved { from, to } => self.gauges.sockets.lock().shift(from, to),
            SocketEvent::Opened { dial, dns } => {
                stripe().tally_at(Moment::now(), self.half_window).dialled(Some(dial), dns)
            }
            SocketEvent::DialFailed => {
                stripe().tally_at(Moment::now(), self.half_window).dialled(None, None)
            }
            SocketEvent::Closed { reason, .. } => bump(
                &mut stripe().tally_at(Moment::now(), self.half_window).counts.closes,
                reason.as_str(),
            ),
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
            self.stripes.each().for_each(|stripe| {
                stripe.add_counts_to(&mut overflow.other.stripes.lock(StripeKey::own()).older)
            });
            overflow.routes.fetch_sub(1, Relaxed);
        }
    }
}
