//! A copy of one route's figures, from which snapshots and findings are made.

use std::time::Duration;

use tower_outbound_connect::Protocol;
use tower_outbound_connect::internal::{ReplicaFigures, SocketStatus};
use tower_outbound_core::kit::{Attempt, Call, Figure, Moment};
use tower_outbound_core::{Phase, Route};

use crate::figures::Figures;
use crate::tally::{Counts, Latency, Tally};

/// How many sockets have each status, for HTTP/1.1 and for HTTP/2. Signed, since events may cross.
#[derive(Clone, Copy, Default)]
pub(crate) struct SocketGauges([[i64; 2]; SocketStatus::Closed as usize + 1]);

impl SocketGauges {
    pub(crate) fn shift(&mut self, from: (SocketStatus, Protocol), to: (SocketStatus, Protocol)) {
        self.0[from.0 as usize][from.1 as usize] -= 1;
        self.0[to.0 as usize][to.1 as usize] += 1;
    }

    pub(crate) fn get(&self, status: SocketStatus, protocol: Protocol) -> u64 {
        self.0[status as usize][protocol as usize].max(0) as u64
    }

    pub(crate) fn of_any_protocol(&self, status: SocketStatus) -> u64 {
        self.get(status, Protocol::Http1) + self.get(status, Protocol::Http2)
    }

    fn add(&mut self, other: &Self) {
        let pairs = self.0.iter_mut().flatten().zip(other.0.iter().flatten());
        pairs.for_each(|(own, other)| *own += other);
    }
}

pub(crate) struct View {
    pub(crate) route: Route,
    /// Since the start.
    pub(crate) counts: Counts,
    pub(crate) recent: Tally,
    pub(crate) live: u64,
    pub(crate) waiting: u64,
    pub(crate) figures: Figures,
    pub(crate) replicas: Vec<ReplicaFigures>,
    pub(crate) is_unreachable: bool,
    pub(crate) sockets: Option<SocketGauges>,
    /// For each response that nobody is reading, since how long.
    pub(crate) unread_for: Vec<Duration>,
    /// For each response that is a stream, since how long.
    pub(crate) streaming_for: Vec<Duration>,
    /// For each call past the queue, since how long.
    pub(crate) running_for: Vec<Duration>,
}

impl View {
    pub(crate) fn new(route: Route) -> Self {
        Self {
            route,
            counts: Counts::default(),
            recent: Tally::default(),
            live: 0,
            waiting: 0,
            figures: Figures::default(),
            replicas: Vec::new(),
            is_unreachable: false,
            sockets: None,
            unread_for: Vec::new(),
            streaming_for: Vec::new(),
            running_for: Vec::new(),
        }
    }

    pub(crate) fn look_at(&mut self, call: &Call, now: Moment, recent: Duration) {
        let report = call.report();
        let began = now - report.total().unwrap_or_default();
        self.recent.arrive(began, now, recent);
        call.figures().for_each(|figure| _ = self.figures.note(figure, began));
        if call.is_answered() {
            let attempt = Attempt::latest(call);
            let unread_since = attempt.progress().unread_since;
            self.unread_for.extend(unread_since.map(|since| now - since));
            let has_no_end = attempt.budget().is_some_and(|budget| budget.end_by.is_none());
            self.streaming_for
                .extend(report.spent(Phase::Body).filter(|_| has_no_end || unread_since.is_none()));
        }
        if !matches!(report.phase(), Phase::Queue | Phase::Wait(_) | Phase::Backoff) {
            let waited = report.spent(Phase::Queue).unwrap_or_default();
            self.running_for.extend(report.total().map(|total| total.saturating_sub(waited)));
        }
    }

    /// Whether calls are seen to get their connection. Time in [`Phase::Send`] then lies before that.
    pub(crate) fn shows_connections(&self) -> bool {
        self.sockets.is_some() && self.recent.phase(Phase::Head).count() > 0
    }

    /// The wait for the head, and the calls that expired in it.
    pub(crate) fn head(&self) -> (Latency, u64) {
        let (mut head, counts) = (self.recent.phase(Phase::Head).clone(), &self.recent.counts);
        if self.shows_connections() {
            return (head, counts.head_timeouts);
        }
        head.add(self.recent.phase(Phase::Send));
        (head, counts.head_timeouts + counts.send_timeouts)
    }

    pub(crate) fn limit(&self) -> Option<u64> {
        self.figures.get(Figure::LIMIT).map(|limit| limit as u64)
    }

    pub(crate) fn has_seen_traffic(&self) -> bool {
        let dialling =
            self.sockets.map_or(0, |sockets| sockets.of_any_protocol(SocketStatus::Dialling));
        self.counts.calls + self.counts.dials + self.live + dialling > 0
    }

    pub(crate) fn sum(views: &[Self]) -> Self {
        let mut total = Self::new(Route::named("total"));
        for view in views {
            total.counts.add(&view.counts);
            total.recent.add(&view.recent);
            total.live += view.live;
            total.waiting += view.waiting;
            total.figures.add(&view.figures);
            total.unread_for.extend(&view.unread_for);
            view.sockets
                .iter()
                .for_each(|sockets| total.sockets.get_or_insert_default().add(sockets));
        }
        total.recent.peak_demand = views.iter().map(|view| view.recent.peak_demand).sum();
        total
    }
}
