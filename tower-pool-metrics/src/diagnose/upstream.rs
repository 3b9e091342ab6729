//! Findings about the upstream.

use tower_outbound_connect::internal::ReplicaFigures;
use tower_outbound_core::internal::Brief;
use tower_outbound_core::{Phase, StopReason};

use super::{NOTICEABLE, Verdict, count};
use crate::registry::Config;
use crate::view::View;

/// Whether `part` is at least three, and one in `share` of `whole`.
fn is_many(part: u64, whole: u64, share: u64) -> bool {
    part >= 3 && part * share >= whole
}

/// Whether more calls would make things worse.
pub(super) fn is_in_trouble(view: &View) -> bool {
    let counts = &view.recent.counts;
    is_many(counts.upstream_failures, view.recent.phase(Phase::Head).count().min(counts.calls), 10)
        || [unreachable, failing, throttled, breaker_open].iter().any(|rule| rule(view).is_some())
}

pub(super) fn unreachable(view: &View) -> Verdict {
    let counts = &view.recent.counts;
    // Calls that expire in a lookup that would have worked show a slow resolver.
    let lost = counts.unconnected.saturating_sub(count(&counts.expiries, Phase::Dns.as_str()));
    let is_declared = view.is_unreachable && counts.calls + view.live > 0;
    let connected = view.recent.phase(Phase::Head).count() + view.recent.phase(Phase::Body).count();
    (is_declared || is_many(lost, lost + connected / 2, 4)).then(|| {
        (
            format!(
                "{lost} of {} calls got no connection, and {} of {} dials failed",
                counts.calls, counts.dial_failures, counts.dials
            ),
            "check that it is up, and then its name, the network path and its certificate".into(),
        )
    })
}

pub(super) fn bad_replica(view: &View) -> Verdict {
    let healthy =
        || view.replicas.iter().filter(|it| it.state == "healthy" && it.calls > it.failures);
    healthy().next().filter(|_| view.recent.counts.calls > 0)?;
    let usual_beside = |address| {
        let mut others: Vec<_> =
            healthy().filter(|it| it.address != address).filter_map(|it| it.latency).collect();
        others.sort();
        others.get(others.len() / 2).copied()
    };
    // While all of them fail often, one may be ejected by chance.
    let share = |it: &ReplicaFigures| it.failures as f64 / it.calls.max(1) as f64;
    let usual = healthy().map(share).fold(0.0, f64::max);
    let stands_out =
        |it: &&ReplicaFigures| usual < 0.1 || share(it) > 3.0 * usual || it.state == "unreachable";
    let bad =
        view.replicas.iter().filter(stands_out).filter_map(|it| match (it.state, it.latency) {
            ("ejected" | "trial" | "unreachable", _) => Some(format!(
                "{} is {} and has failed {} of {} calls",
                it.address,
                it.state.replace("trial", "on trial"),
                it.failures,
                it.calls
            )),
            ("healthy", Some(latency)) => {
                let others = usual_beside(it.address)
                    .filter(|others| latency >= (8 * *others).max(NOTICEABLE))?;
                Some(format!(
                    "{} takes {}, and the others {}",
                    it.address,
                    Brief(latency),
                    Brief(others)
                ))
            }
            _ => None,
        });
    let evidence = Some(bad.collect::<Vec<_>>().join("; ")).filter(|it| !it.is_empty())?;
    Some((evidence, "calls go to the others meanwhile: repair or remove it".into()))
}

pub(super) fn failing(view: &View) -> Verdict {
    let counts = &view.recent.counts;
    let failed = counts.failed_attempts.saturating_sub(counts.stale);
    let sent = counts.attempts;
    is_many(failed, sent, 10).then(|| {
        (
            format!("{failed} of {sent} attempts got a server error or lost their connection"),
            "look at the upstream's logs; more retries or a higher limit would only add to its load".into(),
        )
    })
}

pub(super) fn throttled(view: &View) -> Verdict {
    let counts = &view.recent.counts;
    is_many(counts.throttled_attempts, counts.attempts, 20).then(|| {
        (
            format!(
                "{} of {} attempts got 429 or RESOURCE_EXHAUSTED",
                counts.throttled_attempts, counts.attempts
            ),
            "set a rate for the route that is within its quota, or an adaptive one".into(),
        )
    })
}

pub(super) fn breaker_open(view: &View) -> Verdict {
    let counts = &view.recent.counts;
    let refused = count(&counts.rejections, "breaker_open");
    (refused > 0).then(|| {
        (
            format!("it has turned away {refused} of {} calls", counts.calls),
            "it closes by itself once a trial call succeeds, unless it was forced open: fix the upstream".into(),
        )
    })
}

pub(super) fn budget_exhausted(view: &View) -> Verdict {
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

pub(super) fn slow_upstream(view: &View, config: &Config) -> Verdict {
    let ((head, timeouts), counts) = (view.head(), &view.recent.counts);
    let timing_out = timeouts >= 2 && timeouts * 10 >= counts.calls;
    (timing_out || head.quantile(0.75) >= config.slow_threshold).then(|| {
        let mut evidence = format!(
            "the wait for the head is {} at the median and {} at p99, and {} of {} calls expired in it",
            Brief(head.quantile(0.5)),
            Brief(head.quantile(0.99)),
            timeouts,
            counts.calls,
        );
        if view.recent.server.count() > 0 {
            evidence += &format!("; the server reports {} of it", Brief(view.recent.server.quantile(0.5)));
        }
        let place = if view.shows_connections() { "" } else { " in the services below these layers," };
        (evidence, format!("the time goes{place} in the upstream or on the way to it: look there, or allow a longer deadline"))
    })
}
