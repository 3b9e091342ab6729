//! From one route's recent figures to findings. Each rule is a plain function.

use std::time::Duration;

use tower_outbound_core::internal::Brief;
use tower_outbound_core::kit::Figure;
use tower_outbound_core::{Phase, StopReason};

use crate::export::OTHER;
use crate::registry::Config;
use crate::tally::ByLabel;
use crate::view::View;
use crate::{Finding, FindingKind};

/// Delays below this are not worth a finding.
const NOTICEABLE: Duration = Duration::from_millis(100);

/// A call this many times as long as a quick one is of another kind.
const SLOW_FACTOR: u32 = 10;

/// Evidence and remedy.
type Verdict = Option<(String, String)>;

pub(crate) fn route(view: &View, config: &Config) -> impl Iterator<Item = Finding> {
    // These rules compare a route with itself, which means nothing for a sum of routes.
    let own = |verdict: Verdict| verdict.filter(|_| view.route.as_str() != OTHER);
    let verdicts = [
        (FindingKind::UnreadResponses, unread_responses(view)),
        (FindingKind::StaleConnections, stale_connections(view)),
        (FindingKind::SlowDns, slow_dns(view)),
        (FindingKind::Http2Fallback, own(http2_fallback(view, config))),
        (FindingKind::RetryBudgetExhausted, budget_exhausted(view)),
        (FindingKind::SlowCallsStarveFast, own(starvation(view))),
        (FindingKind::ConnectionsNotReused, own(no_reuse(view))),
        (FindingKind::SlowUpstream, slow_upstream(view, config)),
        (FindingKind::LimitTooSmall, own(limit_too_small(view))),
    ];
    verdicts.into_iter().filter_map(|(kind, verdict)| {
        let (evidence, remedy) = verdict?;
        Some(Finding { kind, route: view.route.to_string(), evidence, remedy })
    })
}

fn count(counts: &ByLabel, label: &str) -> u64 {
    counts.get(label).copied().unwrap_or(0)
}

/// Calls that failed because they never got a slot.
fn lost_in_queue(view: &View) -> u64 {
    let counts = &view.recent.counts;
    count(&counts.expiries, Phase::Queue.as_str())
        + count(&counts.rejections, "queue_full")
        + count(&counts.rejections, "shed")
}

fn queue_hurts(view: &View) -> bool {
    let queue = view.recent.phase(Phase::Queue);
    lost_in_queue(view) > 0
        || (queue.quantile(0.9) >= NOTICEABLE && queue.sum() * 4 >= view.recent.total.sum())
}

fn unread_responses(view: &View) -> Verdict {
    let patience =
        if view.waiting > 0 || queue_hurts(view) { NOTICEABLE } else { Duration::from_secs(1) };
    let ages = || view.unread_for.iter().filter(|age| **age >= patience);
    let (held, oldest) = (ages().count(), Brief(*ages().max()?));
    Some((
        format!("{held} unread, the oldest for {oldest}, with {} in the queue", view.waiting),
        "read each response body to its end, or drop it, before doing other work".into(),
    ))
}

fn stale_connections(view: &View) -> Verdict {
    let counts = &view.recent.counts;
    (counts.stale >= 2 && counts.stale * 100 >= counts.calls).then(|| {
        (
            format!("{} attempts in {} calls failed on a pooled connection that was already dead", counts.stale, counts.calls),
            "set the limit layer's `idle_timeout` below that of the server and of anything in between".into(),
        )
    })
}

fn slow_dns(view: &View) -> Verdict {
    let (lookups, expired) =
        (&view.recent.lookups, count(&view.recent.counts.expiries, Phase::Dns.as_str()));
    // Lookups that never finished show only as time that calls spent in them.
    let typical = lookups.quantile(0.5).max(view.recent.phase(Phase::Dns).quantile(0.5));
    (typical >= NOTICEABLE).then(|| {
        (
            format!("a lookup takes {} at the median, and {expired} calls expired in one", Brief(typical)),
            "use a caching resolver, check the search domains (`ndots`), or keep sockets idle for longer".into(),
        )
    })
}

fn http2_fallback(view: &View, config: &Config) -> Verdict {
    let recent = &view.recent.counts;
    let expected = config.expect_http2.contains(&view.route) || view.counts.http2 > 0;
    (expected && recent.http1 > recent.http2).then(|| {
        (
            format!(
                "{} of {} responses came over HTTP/1.1",
                recent.http1,
                recent.http1 + recent.http2
            ),
            "offer `h2` in ALPN, and check that the server and any proxy before it accept it"
                .into(),
        )
    })
}

fn budget_exhausted(view: &View) -> Verdict {
    let counts = &view.recent.counts;
    let refused = count(&counts.refused_retries, StopReason::BudgetExhausted.as_str());
    (refused > 0).then(|| {
        let made: u64 = counts.retries.values().sum();
        (
            format!("{made} retries were made and {refused} refused, in {} calls", counts.calls),
            "the upstream is failing: fix that, since a larger budget would only add to its load"
                .into(),
        )
    })
}

fn starvation(view: &View) -> Verdict {
    if view.figures.parts(Figure::LIMIT).count() != 1 || !queue_hurts(view) {
        return None;
    }
    let head = view.recent.head();
    let fast = head.quantile(0.25);
    let slow = (fast * SLOW_FACTOR).max(NOTICEABLE);
    let running_slowly = || view.running_for.iter().filter(|time| **time >= slow);
    let slow_time = head.sum_from(slow) + running_slowly().sum();
    let all_time = head.sum() + view.running_for.iter().sum();
    let longest = head.quantile(1.0).max(running_slowly().max().copied().unwrap_or_default());
    (head.count() >= 3 && !slow_time.is_zero() && slow_time * 2 > all_time).then(|| {
        let share = slow_time.div_duration_f64(all_time) * 100.0;
        (
            format!(
                "quick calls take {}, but calls of up to {} had {share:.0}% of the slots' time",
                Brief(fast),
                Brief(longest)
            ),
            "give the slow endpoints a `Lane` of their own".into(),
        )
    })
}

fn no_reuse(view: &View) -> Verdict {
    let counts = &view.recent.counts;
    let closed: u64 = counts.closes.values().sum();
    let (reason, _) = counts.closes.iter().max_by_key(|(_, count)| **count)?;
    // A cold start opens many connections too, but keeps them. Sparse calls outlive any of them.
    let churn = closed - count(&counts.closes, "idle") - count(&counts.closes, "abandoned");
    (counts.fresh >= 10 && counts.fresh > counts.reused && churn * 2 >= counts.fresh).then(|| {
        let remedy = match *reason {
            "peer" => "the server closes them: turn on its keep-alive",
            "evicted" => "raise `total_sockets`, and spell the host the same way in every URI",
            "max_age" => "raise `max_age`",
            _ => "read response bodies to their end, and build the client once and clone it",
        };
        let calls = counts.fresh + counts.reused;
        (
            format!(
                "{} of {calls} calls dialled, and {closed} sockets closed, mostly as `{reason}`",
                counts.fresh
            ),
            remedy.into(),
        )
    })
}

fn slow_upstream(view: &View, config: &Config) -> Verdict {
    let (head, counts) = (view.recent.head(), &view.recent.counts);
    let timing_out = counts.head_timeouts >= 2 && counts.head_timeouts * 10 >= counts.calls;
    (timing_out || head.quantile(0.75) >= config.slow_threshold).then(|| {
        let mut evidence = format!(
            "the wait for the head is {} at the median and {} at p99, and {} of {} calls expired in it",
            Brief(head.quantile(0.5)),
            Brief(head.quantile(0.99)),
            counts.head_timeouts,
            counts.calls,
        );
        if view.recent.server.count() > 0 {
            evidence += &format!("; the server reports {} of it", Brief(view.recent.server.quantile(0.5)));
        }
        (evidence, "the time goes in the upstream or on the way to it: look there, or allow a longer deadline".into())
    })
}

fn limit_too_small(view: &View) -> Verdict {
    let (limit, recent) = (view.limit().filter(|_| queue_hurts(view))?, &view.recent);
    let lost = lost_in_queue(view);
    // Little's law. Callers that wait for their turn hide their true rate, but not their number.
    let head = recent.head();
    let per_call =
        (head.sum() + recent.phase(Phase::Body).sum()).as_secs_f64() / head.count().max(1) as f64;
    let span =
        recent.first_and_last_arrival.map_or(0.0, |(first, last)| (last - first).as_secs_f64());
    let by_rate = (1.2 * per_call * recent.arrivals as f64 / span).ceil() as u64;
    let needed = if lost > 0 && by_rate > limit {
        by_rate.min(recent.peak_demand.max(limit + lost))
    } else {
        recent.peak_demand
    };
    let evidence = format!(
        "the limit is {limit} and peak demand {}; the wait for a slot is {} at p90, and {lost} calls never got one",
        recent.peak_demand,
        Brief(recent.phase(Phase::Queue).quantile(0.9)),
    );
    Some((
        evidence,
        format!("raise the limit to {}, if the upstream can take that", needed.max(limit + 1)),
    ))
}
