//! The live figures of one route, fed by its calls and sockets.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};
use std::time::Duration;

use tower_outbound_connect::internal::{
    ReplicaFigures, ReplicaSource, Socket, SocketEvent, SocketObserver,
};
use tower_outbound_core::internal::{Mutex, MutexGuard};
use tower_outbound_core::kit::{Call, Figure, Moment, Outcome, RouteState};
use tower_outbound_core::{CallReport, Route};

use crate::export::{MethodLabel, RouteSeries};
use crate::figures::Figures;
use crate::stripe::Stripe;
use crate::striped::Striped;
use crate::tally::{Tally, bump};
use crate::view::{SocketGauges, View};

/// Gauges that seldom change are written at this interval, so that no recorder takes them for idle.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// What a route needs in order to be forgotten without its counts being lost.
pub(crate) struct Overflow {
    pub(crate) other: Arc<RouteStats>,
    pub(crate) routes: AtomicUsize,
    /// Only then is forgetting a route worth the loss of its own counters.
    pub(crate) needs_room: AtomicBool,
}

/// Where a call in flight is listed.
#[derive(Clone, Copy)]
pub(crate) struct CallKey {
    stripe: usize,
    index: usize,
}

pub(crate) struct RouteStats {
    route: Route,
    half_window: Duration,
    series: Option<Arc<RouteSeries>>,
    overflow: Option<Arc<Overflow>>,
    stripes: Striped<Stripe>,
    gauges: Box<Gauges>,
    replicas: Mutex<Vec<Weak<dyn ReplicaSource>>>,
}

/// What must be exact at every moment, and so cannot be split by thread.
#[derive(Default)]
#[repr(align(64))]
struct Gauges {
    live: AtomicU64,
    waiting: AtomicI64,
    sockets: Mutex<SocketGauges>,
    /// The layers' figures as last exported.
    exported: Mutex<Figures>,
    /// The same for the number of replicas in each state.
    exported_replicas: Mutex<Figures>,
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
            replicas: Mutex::default(),
        }
    }

    #[inline]
    pub(crate) fn route(&self) -> &Route {
        &self.route
    }

    #[inline]
    pub(crate) fn call_began(&self, call: &Call) -> CallKey {
        self.gauges.live.fetch_add(1, Relaxed);
        self.series.iter().for_each(|series| series.call_began());
        let stripe = self.stripes.own_index();
        CallKey { stripe, index: self.stripes.get(stripe).calls.insert(call.clone()) }
    }

    /// Counts `call`, unless it is not the one listed under `key`. Says whether it did.
    #[inline]
    pub(crate) fn call_ended(
        &self,
        key: CallKey,
        call: &Call,
        method: MethodLabel,
        outcome: &Outcome,
        report: &CallReport,
    ) -> bool {
        let (figures, now) = (call.figures(), outcome.now);
        let began = now - report.total().unwrap_or_default();
        let mut stripe = self.stripes.get(key.stripe);
        if stripe.calls.get(key.index) != Some(call) {
            return false;
        }
        stripe.forget(key.index);
        let (mut is_limited, mut has_changed) = (false, false);
        for figure in figures {
            is_limited |= figure.name == Figure::LIMIT;
            has_changed |= stripe.figures.note(figure, began) != 0.0;
        }
        let is_refresh_due = self.series.is_some() && stripe.refresh_at.is_none_or(|at| now >= at);
        if is_refresh_due {
            stripe.refresh_at = Some(now + REFRESH_INTERVAL);
        }
        let tally = stripe.tally_at(now, self.half_window);
        tally.arrive(began, now, self.half_window);
        // Demand peaks just before some call ends, or else now, which `view` sees.
        tally.finish(outcome, report, is_limited, self.gauges.live.fetch_sub(1, Relaxed));
        drop(stripe);
        if let Some(series) = &self.series {
            series.call_ended(method, outcome, report, is_limited);
            for figure in call.figures().filter(|_| has_changed || is_refresh_due) {
                // Whole numbers, since not every exporter adds up fractions.
                let change = self
                    .gauges
                    .exported
                    .lock()
                    .note(Figure { value: figure.value.round(), ..figure }, began);
                series.figure_changed(figure.name, change);
            }
            if is_refresh_due {
                self.export_replicas(series, now);
            }
        }
        true
    }

    /// Each replica, and whether the route counts as unreachable.
    fn replicas(&self) -> (Vec<ReplicaFigures>, bool) {
        let sources = self.replicas.lock().clone();
        let each = sources.iter().filter_map(|it| Some(it.upgrade()?.replicas()));
        each.fold((Vec::new(), false), |all, own| ([all.0, own.0].concat(), all.1 || own.1))
    }

    fn export_replicas(&self, series: &RouteSeries, now: Moment) {
        let (replicas, mut counts) =
            (self.replicas().0, self.gauges.exported_replicas.lock().sums());
        counts.values_mut().for_each(|count| *count = 0.0);
        replicas.iter().for_each(|replica| *counts.entry(replica.state).or_default() += 1.0);
        for (name, value) in counts {
            let change =
                self.gauges.exported_replicas.lock().note(Figure { name, part: 0, value }, now);
            series.replicas_changed(name, change);
        }
    }

    pub(crate) fn waiting_changed(&self, by: i64) {
        self.gauges.waiting.fetch_add(by, Relaxed);
        self.series.iter().for_each(|series| series.waiting_changed(by));
    }

    pub(crate) fn count_stale(&self) {
        self.count(|tally| tally.counts.stale += 1);
    }

    pub(crate) fn count_retry(&self, reason: &'static str) {
        self.count(|tally| bump(&mut tally.counts.retries, reason));
        self.series.iter().for_each(|series| series.retried(reason));
    }

    pub(crate) fn count_lookup(&self, time: Duration, failed: bool) {
        self.count(|tally| tally.lookups.record(time));
        self.series.iter().for_each(|series| series.looked_up(time, failed));
    }

    pub(crate) fn show_replicas(&self, source: Weak<dyn ReplicaSource>) {
        let mut sources = self.replicas.lock();
        sources.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&source));
        sources.push(source);
    }

    pub(crate) fn view(&self, now: Moment, sockets_known: bool) -> View {
        let (mut view, mut calls) = (View::new(self.route.clone()), Vec::new());
        for mut stripe in self.stripes.each() {
            stripe.recent(now, self.half_window).into_iter().for_each(|it| view.recent.add(it));
            stripe.add_counts_to(&mut view.counts);
            view.figures.merge(&stripe.figures);
            calls.extend(stripe.calls.iter().map(|(_, call)| call.clone()));
        }
        view.live = self.gauges.live.load(Relaxed);
        view.waiting = self.gauges.waiting.load(Relaxed).max(0) as u64;
        view.recent.peak_demand = view.recent.peak_demand.max(view.live);
        view.sockets = sockets_known.then(|| *self.gauges.sockets.lock());
        calls.iter().for_each(|call| view.look_at(call, now, self.half_window));
        (view.replicas, view.is_unreachable) = self.replicas();
        view
    }

    fn count(&self, count: impl FnOnce(&mut Tally)) {
        count(self.stripes.own().tally_at(Moment::now(), self.half_window));
    }
}

impl SocketObserver for RouteStats {
    fn event(&self, _: &Arc<Socket>, event: SocketEvent) {
        match event {
            SocketEvent::Moved { from, to } => self.gauges.sockets.lock().shift(from, to),
            SocketEvent::Opened { dial } => self.count(|tally| tally.dialled(Some(dial))),
            SocketEvent::Resolved { time, failed } => self.count_lookup(time, failed),
            SocketEvent::DialFailed => self.count(|tally| tally.dialled(None)),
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
            let exported = self.gauges.exported.lock().sums();
            exported.into_iter().for_each(|(name, value)| series.figure_changed(name, -value));
            let replicas = self.gauges.exported_replicas.lock().sums();
            replicas.into_iter().for_each(|(state, count)| series.replicas_changed(state, -count));
        }
        if let Some(overflow) = &self.overflow {
            self.stripes
                .each()
                .for_each(|stripe| stripe.add_counts_to(&mut overflow.other.stripes.own().older));
            overflow.routes.fetch_sub(1, Relaxed);
        }
    }
}
