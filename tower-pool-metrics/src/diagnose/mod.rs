//! From one route's recent figures to findings. Each rule is a plain function.

mod connections;
mod upstream;
mod waits;

use std::time::Duration;

use crate::export::OTHER;
use crate::registry::Config;
use crate::tally::ByLabel;
use crate::view::View;
use crate::{Finding, FindingKind};

/// Delays below this are not worth a finding.
const NOTICEABLE: Duration = Duration::from_millis(100);

/// Evidence and remedy.
type Verdict = Option<(String, String)>;

pub(crate) fn route(view: &View, config: &Config) -> impl Iterator<Item = Finding> {
    use FindingKind::*;
    // These rules compare a route with itself, which means nothing for a sum of routes.
    let own = |verdict: Verdict| verdict.filter(|_| view.route.as_str() != OTHER);
    let is_in_trouble = upstream::is_in_trouble(view);
    let adds_load = |verdict: Verdict| verdict.filter(|_| !is_in_trouble);
    let holding_slots = [
        (StreamsHoldSlots, own(waits::streams_hold_slots(view))),
        (UnreadResponses, waits::unread_responses(view)),
        (StreamLimit, adds_load(own(waits::stream_limit(view)))),
        (RateHoldsBack, adds_load(waits::rate_holds_back(view))),
        (LocalWait, waits::local_wait(view)),
    ];
    // More slots would only wait in the same place.
    let is_explained = holding_slots.iter().any(|(_, verdict)| verdict.is_some());
    let others = [
        (Unreachable, upstream::unreachable(view)),
        (BadReplica, upstream::bad_replica(view)),
        (UpstreamFailing, upstream::failing(view)),
        (Throttled, upstream::throttled(view)),
        (BreakerOpen, upstream::breaker_open(view)),
        (StaleConnections, connections::stale_connections(view)),
        (SlowDns, connections::slow_dns(view)),
        (Http2Fallback, own(connections::http2_fallback(view, config))),
        (RetryBudgetExhausted, upstream::budget_exhausted(view)),
        (SlowCallsStarveFast, own(waits::starvation(view))),
        (ConnectionsNotReused, own(connections::no_reuse(view))),
        (SlowUpstream, upstream::slow_upstream(view, config)),
        (LimitTooSmall, adds_load(own(waits::limit_too_small(view))).filter(|_| !is_explained)),
    ];
    holding_slots.into_iter().chain(others).filter_map(|(kind, verdict)| {
        let (evidence, remedy) = verdict?;
        Some(Finding { kind, route: view.route.to_string(), evidence, remedy })
    })
}

fn count(counts: &ByLabel, label: &str) -> u64 {
    counts.get(label).copied().unwrap_or(0)
}
