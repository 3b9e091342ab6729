//! Counts and latencies that can be added up, over time and over routes.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use http::Version;
use tower_outbound_core::kit::{Ending, Health, Moment, Outcome};
use tower_outbound_core::{CallReport, ErrorKind, Phase, StopReason};

use crate::labels::grpc_code;

pub(crate) type ByLabel = BTreeMap<&'static str, u64>;

pub(crate) fn bump(counts: &mut ByLabel, label: &'static str) {
    *counts.entry(label).or_default() += 1;
}

#[derive(Clone, Default)]
pub(crate) struct Counts {
    pub(crate) calls: u64,
    pub(crate) cancelled: u64,
    pub(crate) reused: u64,
    pub(crate) fresh: u64,
    pub(crate) http1: u64,
    pub(crate) http2: u64,
    /// Calls that went through the retry layer.
    pub(crate) retriable: u64,
    pub(crate) stale: u64,
    /// Timeouts of calls that spent most of their time waiting for the head.
    pub(crate) head_timeouts: u64,
    /// The same in [`Phase::Send`].
    pub(crate) send_timeouts: u64,
    /// Calls that the upstream failed, and that it told to slow down.
    pub(crate) upstream_failures: u64,
    pub(crate) throttled: u64,
    /// Attempts that were answered, or lost their connection.
    pub(crate) attempts: u64,
    /// Attempts that got a server's error, or lost their connection.
    pub(crate) failed_attempts: u64,
    pub(crate) throttled_attempts: u64,
    /// Calls that ended for lack of a connection.
    pub(crate) unconnected: u64,
    pub(crate) dials: u64,
    pub(crate) dial_failures: u64,
    pub(crate) errors: ByLabel,
    pub(crate) rejections: ByLabel,
    pub(crate) expiries: ByLabel,
    pub(crate) retries: ByLabel,
    pub(crate) refused_retries: ByLabel,
    pub(crate) closes: ByLabel,
}

impl Counts {
    pub(crate) fn add(&mut self, other: &Self) {
        macro_rules! add {
            ($($number:ident)*; $($map:ident)*) => {
                // Destructured, so that a new field cannot be forgotten.
                let Self { $($number,)* $($map,)* } = other;
                $(self.$number += $number;)*
                $($map.iter().for_each(|(label, count)| *self.$map.entry(label).or_default() += count);)*
            };
        }
        add!(
            calls cancelled reused fresh http1 http2 retriable stale head_timeouts send_timeouts dials dial_failures
            upstream_failures throttled attempts failed_attempts throttled_attempts unconnected;
            errors rejections expiries retries refused_retries closes
        );
    }
}

/// A distribution of durations, to within about 3%. Empty until first used.
#[derive(Clone, Default)]
pub(crate) struct Latency {
    histogram: Option<Box<Histogram<u32>>>,
    /// Most calls spend no time in the queue. These reach a histogram when added to another.
    zeros: u32,
}

impl Latency {
    #[inline]
    pub(crate) fn record(&mut self, time: Duration) {
        const DAY: u64 = 86_400_000_000;
        match time.as_secs().saturating_mul(1_000_000).saturating_add(time.subsec_micros().into()) {
            0 => self.zeros = self.zeros.saturating_add(1),
            micros => self.histogram().record(micros.min(DAY)).expect("it grows as needed"),
        }
    }

    #[inline]
    fn histogram(&mut self) -> &mut Histogram<u32> {
        self.histogram
            .get_or_insert_with(|| Box::new(Histogram::new(1).expect("a valid precision")))
    }

    pub(crate) fn add(&mut self, other: &Self) {
        if let Some(other) = &other.histogram {
            self.histogram().add(&**other).expect("it grows as needed");
        }
        if other.zeros > 0 {
            self.histogram().record_n(0, other.zeros).expect("it grows as needed");
        }
    }

    pub(crate) fn count(&self) -> u64 {
        self.histogram.as_ref().map_or(0, |histogram| histogram.len())
    }

    pub(crate) fn quantile(&self, quantile: f64) -> Duration {
        let middle = |it: &Histogram<u32>| it.median_equivalent(it.value_at_quantile(quantile));
        Duration::from_micros(self.histogram.as_deref().map_or(0, middle))
    }

    /// The sum of the durations that are at least `floor`.
    pub(crate) fn sum_from(&self, floor: Duration) -> Duration {
        let Some(histogram) = &self.histogram else { return Duration::ZERO };
        (histogram.iter_recorded())
            .map(|step| {
                (
                    Duration::from_micros(histogram.median_equivalent(step.value_iterated_to())),
                    step.count_at_value(),
                )
            })
            .filter(|(time, _)| *time >= floor)
            .map(|(time, count)| time.saturating_mul(count))
            .sum()
    }

    pub(crate) fn sum(&self) -> Duration {
        self.sum_from(Duration::ZERO)
    }
}

/// What happened within a stretch of time.
#[derive(Clone, Default)]
pub(crate) struct Tally {
    pub(crate) counts: Counts,
    pub(crate) total: Latency,
    phases: [Latency; Phase::ALL.len()],
    /// For each [`Phase::Wait`].
    waits: BTreeMap<Phase, Latency>,
    /// Of dials, whether or not a call waited for them.
    pub(crate) lookups: Latency,
    pub(crate) dial_times: Latency,
    pub(crate) server: Latency,
    pub(crate) peak_demand: u64,
    pub(crate) arrivals: u64,
    pub(crate) first_and_last_arrival: Option<(Moment, Moment)>,
}

impl Tally {
    pub(crate) fn phase(&self, phase: Phase) -> &Latency {
        static EMPTY: Latency = Latency { histogram: None, zeros: 0 };
        phase
            .index()
            .map_or_else(|| self.waits.get(&phase).unwrap_or(&EMPTY), |it| &self.phases[it])
    }

    #[inline]
    fn phase_mut(&mut self, phase: Phase) -> &mut Latency {
        match phase.index() {
            Some(index) => &mut self.phases[index],
            None => self.waits.entry(phase).or_default(),
        }
    }

    pub(crate) fn phases(&self) -> impl Iterator<Item = (Phase, &Latency)> {
        Phase::ALL.iter().chain(self.waits.keys()).map(|phase| (*phase, self.phase(*phase)))
    }

    /// Counts a call towards the rate of arrivals, unless it `began` longer ago than is `recent`.
    #[inline]
    pub(crate) fn arrive(&mut self, began: Moment, now: Moment, recent: Duration) {
        if now <= began + recent {
            self.arrivals += 1;
            let (first, last) = self.first_and_last_arrival.unwrap_or((began, began));
            self.first_and_last_arrival = Some((first.min(began), last.max(began)));
        }
    }

    #[inline]
    pub(crate) fn finish(
        &mut self,
        outcome: &Outcome,
        report: &CallReport,
        is_limited: bool,
        demand: u64,
    ) {
        self.peak_demand = self.peak_demand.max(demand);
        let counts = &mut self.counts;
        counts.calls += 1;
        counts.reused += u64::from(report.reused() == Some(true));
        counts.fresh += u64::from(report.reused() == Some(false));
        counts.http2 += u64::from(report.version() == Some(Version::HTTP_2));
        counts.http1 +=
            u64::from(report.version().is_some_and(|version| version < Version::HTTP_2));
        counts.retriable += u64::from(report.stop_reason().is_some());
        if let Some(stop) = report.stop_reason().filter(|stop| *stop != StopReason::Final) {
            bump(&mut counts.refused_retries, stop.as_str());
        }
        counts.attempts += report
            .history()
            .iter()
            .filter(|it| it.status.is_some() || it.error == Some(ErrorKind::Transport))
            .count() as u64;
        let health = outcome.health();
        if health != Health::Success || report.history().len() > 1 {
            counts.count_trouble(outcome, health, report);
        }
        match outcome.ending {
            Ending::Answered => {}
            Ending::Cancelled => counts.cancelled += 1,
            Ending::Failed(kind) => counts.fail(kind, report),
        }
        report.total().into_iter().for_each(|total| self.total.record(total));
        report.server_time().into_iter().for_each(|time| self.server.record(time));
        report.phases().for_each(|(phase, time)| self.phase_mut(phase).record(time));
        if is_limited && report.spent(Phase::Queue).is_none() {
            self.phase_mut(Phase::Queue).record(Duration::ZERO);
        }
    }

    /// Counts a dial, which failed if it has no `time`.
    pub(crate) fn dialled(&mut self, time: Option<Duration>) {
        self.counts.dials += 1;
        self.counts.dial_failures += u64::from(time.is_none());
        time.into_iter().for_each(|time| self.dial_times.record(time));
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.counts.add(&other.counts);
        self.total.add(&other.total);
        other.phases().for_each(|(phase, other)| self.phase_mut(phase).add(other));
        self.lookups.add(&other.lookups);
        self.dial_times.add(&other.dial_times);
        self.server.add(&other.server);
        self.peak_demand = self.peak_demand.max(other.peak_demand);
        self.arrivals += other.arrivals;
        let spans = self.first_and_last_arrival.into_iter().chain(other.first_and_last_arrival);
        self.first_and_last_arrival = spans.reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
    }
}

impl Counts {
    #[cold]
    fn count_trouble(&mut self, outcome: &Outcome, health: Health, report: &CallReport) {
        self.upstream_failures += u64::from(health.is_failure());
        self.throttled += u64::from(health == Health::Throttled);
        self.unconnected += u64::from(health.is_failure() && outcome.phase.is_connecting());
        // To its caller, a gRPC status is an error like any other.
        if outcome.ending == Ending::Answered
            && (health.is_failure() || health == Health::Throttled)
        {
            outcome
                .grpc_status
                .into_iter()
                .for_each(|code| bump(&mut self.errors, grpc_code(code)));
        }
        for attempt in report.history() {
            let health =
                attempt.status.map(|status| Health::of_response(status, attempt.grpc_status));
            let is_lost =
                matches!(attempt.error, Some(ErrorKind::Transport | ErrorKind::ResponseBody));
            self.failed_attempts += u64::from(is_lost || health.is_some_and(Health::is_failure));
            self.throttled_attempts += u64::from(health == Some(Health::Throttled));
        }
    }

    #[cold]
    fn fail(&mut self, kind: ErrorKind, report: &CallReport) {
        bump(&mut self.errors, kind.as_str());
        if kind.is_rejection() {
            bump(&mut self.rejections, kind.as_str());
        }
        if kind.is_timeout() {
            let phase = report.phase();
            bump(&mut self.expiries, phase.as_str());
            let mostly_there =
                report.spent(phase).map(|time| time.saturating_mul(2)) >= report.total();
            self.head_timeouts += u64::from(phase == Phase::Head && mostly_there);
            self.send_timeouts += u64::from(phase == Phase::Send && mostly_there);
        }
    }
}
