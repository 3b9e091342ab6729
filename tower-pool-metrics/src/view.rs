//! A copy of one route's figures, from which snapshots and findings are made.

use std::time::Duration;

use tower_outbound_core::internal::{Call, Moment, SocketStatus};
use tower_outbound_core::{CallReport, Phase, Protocol, Route};

use crate::tally::{Counts, Tally};

/// How many sockets have each status, for HTTP/1.1 and for HTTP/2.
#[derive(Clone, Copy, Default)]
pub(crate) struct SocketGauges([[u64; 2]; SocketStatus::Closed as usize + 1]);

impl SocketGauges {
    pub(crate) fn shift(&mut self, from: (SocketStatus, Protocol), to: (SocketStatus, Protocol)) {
        // A socket starts as `Queued` without being counted there, and nobody reads that count.
        let before = &mut self.0[from.0 as usize][from.1 as usize];
        *before = before.wrapping_sub(1);
        let after = &mut self.0[to.0 as usize][to.1 as usize];
        *after = after.wrapping_add(1);
    }

    pub(crate) fn get(&self, status: SocketStatus, protocol: Protocol) -> u64 {
        self.0[status as usize][protocol as usize]
    }

    pub(crate) fn of_any_protocol(&self, status: SocketStatus) -> u64 {
        self.0[status as usize].iter().sum()
    }

    fn add(&mut self, other: &Self) {
        let pairs = self.0.iter_mut().flatten().zip(other.0.iter().flatten());
        pairs.for_each(|(own, other)| *own = own.wrapping_add(*other));
    }
}

/// The limit of each lane, as the latest call met it, and when that call began.
#[derive(Clone, Default)]
pub(crate) struct Limits(Vec<(u32, Option<Moment>)>);

impl Limits {
    /// Returns by how much the sum has changed.
    #[inline]
    pub(crate) fn note(&mut self, report: &CallReport, began: Option<Moment>) -> i64 {
        report.slot_limit().map_or(0, |met| self.set(met.lane.into(), met.limit, began))
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        other
            .0
            .iter()
            .enumerate()
            .for_each(|(lane, (limit, since))| _ = self.set(lane, *limit, *since));
    }

    #[inline]
    fn set(&mut self, lane: usize, limit: u32, began: Option<Moment>) -> i64 {
        if self.0.len() <= lane {
            self.0.resize(lane + 1, (0, None));
        }
        let (before, since) = self.0[lane];
        if since <= began {
            self.0[lane] = (limit, began);
        }
        i64::from(self.0[lane].0) - i64::from(before)
    }

    pub(crate) fn lanes(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn sum(&self) -> u64 {
        self.0.iter().map(|(limit, _)| u64::from(*limit)).sum()
    }
}

pub(crate) struct View {
    pub(crate) route: Route,
    /// Since the start.
    pub(crate) counts: Counts,
    pub(crate) recent: Tally,
    pub(crate) live: u64,
    pub(crate) waiting: u64,
    pub(crate) limits: Limits,
    pub(crate) sockets: Option<SocketGauges>,
    /// For each response that nobody is reading, since how long.
    pub(crate) unread_for: Vec<Duration>,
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
            limits: Limits::default(),
            sockets: None,
            unread_for: Vec::new(),
            running_for: Vec::new(),
        }
    }

    pub(crate) fn look_at(&mut self, call: &Call, now: Moment) {
        let report = call.report();
        self.limits.note(&report, call.started());
        if let Some(Some(since)) = call.unread_since() {
            self.unread_for.push(now - since);
        }
        if !matches!(report.phase(), Phase::Queue | Phase::Backoff) {
            let waited = report.spent(Phase::Queue).unwrap_or_default();
            self.running_for.extend(report.total().map(|total| total.saturating_sub(waited)));
        }
    }

    pub(crate) fn limit(&self) -> Option<u64> {
        (self.limits.lanes() > 0).then(|| self.limits.sum())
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
            total.limits.0.extend(&view.limits.0);
            total.unread_for.extend(&view.unread_for);
            view.sockets
                .iter()
                .for_each(|sockets| total.sockets.get_or_insert_default().add(sockets));
        }
        total.recent.peak_demand = views.iter().map(|view| view.recent.peak_demand).sum();
        total
    }
}
