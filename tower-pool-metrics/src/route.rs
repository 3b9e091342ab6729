//! The live figures of one route, fed by its calls and sockets.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::Method;
use slab::Slab;
use tokio::time::Instant;
use tower_outbound_core::internal::{
    Call, CallEvent, CallObserver, Ending, Mutex, RouteState, SocketEvent, SocketObserver, after,
};
use tower_outbound_core::{CallReport, Route};

use crate::export::{RouteSeries, method_label};
use crate::registry::Overflow;
use crate::span::CallSpan;
use crate::tally::{Counts, Tally, bump};
use crate::view::{Limits, SocketGauges, View};

/// Storage for more calls than this is given back once none is live.
const KEPT_CAPACITY: usize = 256;

pub(crate) struct RouteStats {
    route: Route,
    half_window: Duration,
    series: Option<Arc<RouteSeries>>,
    overflow: Option<Arc<Overflow>>,
    figures: Mutex<Figures>,
}

#[derive(Default)]
struct Figures {
    live: Slab<Live>,
    waiting: u64,
    sockets: SocketGauges,
    limits: Limits,
    /// Each covers half a window. What leaves `previous` is added to `older`.
    current: Tally,
    previous: Tally,
    older: Counts,
    current_ends: Option<Instant>,
}

struct Live {
    call: Call,
    method: &'static str,
    span: CallSpan,
}

impl Figures {
    #[inline]
    fn tally_at(&mut self, now: Instant, half_window: Duration) -> &mut Tally {
        if self.current_ends.is_none_or(|end| now >= end) {
            self.rotate(now, half_window);
        }
        &mut self.current
    }

    #[cold]
    fn rotate(&mut self, now: Instant, half_window: Duration) {
        let next_end =
            self.current_ends.map(|end| after(end, half_window)).filter(|end| now < *end);
        for _ in 0..if next_end.is_some() { 1 } else { 2 } {
            let leaving = mem::replace(&mut self.previous, mem::take(&mut self.current));
            self.older.add(&leaving.counts);
        }
        self.current.peak_demand = self.live.len() as u64;
        self.current_ends = Some(next_end.unwrap_or(after(now, half_window)));
    }

    fn all_counts(&self) -> Counts {
        let mut counts = self.older.clone();
        counts.add(&self.previous.counts);
        counts.add(&self.current.counts);
        counts
    }
}

impl RouteStats {
    pub(crate) fn new(
        route: Route,
        window: Duration,
        series: Option<Arc<RouteSeries>>,
        overflow: Option<Arc<Overflow>>,
    ) -> Self {
        Self { route, half_window: window / 2, series, overflow, figures: Mutex::default() }
    }

    /// Follows `call` until it ends.
    #[inline]
    pub(crate) fn begin(self: Arc<Self>, call: &Call, method: &Method) -> CallSpan {
        let now = call.started().unwrap_or_else(Instant::now);
        let method = method_label(method);
        let span = CallSpan::new(&self.route, method);
        let live = Live { call: call.clone(), method, span: span.clone() };
        let mut figures = self.figures.lock();
        let key = figures.live.insert(live);
        let demand = figures.live.len();
        figures.tally_at(now, self.half_window).arrive(now, demand);
        drop(figures);
        if let Some(series) = &self.series {
            series.call_began();
        }
        call.observe(self, key);
        span
    }

    pub(crate) fn view(&self, now: Instant, sockets_known: bool) -> View {
        let mut figures = self.figures.lock();
        let mut recent = figures.tally_at(now, self.half_window).clone();
        recent.add(&figures.previous);
        let mut view = View {
            route: self.route.clone(),
            counts: figures.all_counts(),
            recent,
            live: figures.live.len() as u64,
            waiting: figures.waiting,
            limits: figures.limits.clone(),
            sockets: sockets_known.then_some(figures.sockets),
            unread_for: Vec::new(),
            running_for: Vec::new(),
        };
        // Calls report here with their own lock held, so they are looked at with ours free.
        let calls: Vec<_> = figures.live.iter().map(|(_, live)| live.call.clone()).collect();
        drop(figures);
        calls.iter().for_each(|call| view.look_at(call, now));
        view
    }
}

impl CallObserver for RouteStats {
    fn route(&self) -> &Route {
        &self.route
    }

    fn event(&self, key: usize, event: CallEvent) {
        let mut figures = self.figures.lock();
        let mut span = None;
        match event {
            CallEvent::Queued => figures.waiting += 1,
            CallEvent::Dequeued => figures.waiting -= 1,
            CallEvent::StaleConnection => {
                figures.tally_at(Instant::now(), self.half_window).counts.stale += 1
            }
            CallEvent::Retry { reason, backoff } => {
                bump(
                    &mut figures.tally_at(Instant::now(), self.half_window).counts.retries,
                    reason,
                );
                span = figures.live.get(key).map(|live| (live.span.clone(), reason, backoff));
            }
        }
        drop(figures);
        span.into_iter().for_each(|(span, reason, backoff)| span.retry(reason, backoff));
        self.series.iter().for_each(|series| series.call_event(event));
    }

    #[inline]
    fn finished(&self, key: usize, ending: Ending, report: &CallReport, now: Instant) {
        let mut figures = self.figures.lock();
        let live = figures.live.remove(key);
        if figures.live.is_empty() && figures.live.capacity() > KEPT_CAPACITY {
            figures.live = Slab::new();
        }
        figures.tally_at(now, self.half_window).finish(ending, report);
        let limit_change = figures.limits.note(report, live.call.started());
        drop(figures);
        live.span.finish(ending, report);
        if let Some(series) = &self.series {
            series.call_ended(live.method, ending, report);
            series.limit_changed(limit_change);
        }
    }
}

impl SocketObserver for RouteStats {
    fn event(&self, event: SocketEvent) {
        let mut figures = self.figures.lock();
        if let SocketEvent::Moved { from, to } = event {
            figures.sockets.shift(from, to);
        } else {
            let tally = figures.tally_at(Instant::now(), self.half_window);
            match event {
                SocketEvent::Opened { dial, dns, .. } => {
                    tally.counts.dials += 1;
                    tally.dial_times.record(dial);
                    dns.into_iter().for_each(|time| tally.lookups.record(time));
                }
                SocketEvent::DialFailed => {
                    tally.counts.dials += 1;
                    tally.counts.dial_failures += 1;
                }
                SocketEvent::Closed { reason, .. } => {
                    bump(&mut tally.counts.closes, reason.as_str())
                }
                SocketEvent::Moved { .. } => {}
            }
        }
        drop(figures);
        self.series.iter().for_each(|series| series.socket_event(event));
    }
}

impl RouteState for RouteStats {
    fn is_forgettable(&self) -> bool {
        self.overflow.as_ref().is_some_and(|overflow| overflow.needs_room.load(Relaxed)) && {
            let mut figures = self.figures.lock();
            figures.tally_at(Instant::now(), self.half_window).counts.calls
                + figures.previous.counts.calls
                == 0
        }
    }
}

impl Drop for RouteStats {
    fn drop(&mut self) {
        let figures = self.figures.lock();
        if let Some(series) = &self.series {
            series.limit_changed(-(figures.limits.sum() as i64));
        }
        if let Some(overflow) = &self.overflow {
            overflow.other.figures.lock().older.add(&figures.all_counts());
            overflow.routes.fetch_sub(1, Relaxed);
        }
    }
}
