//! Findings about lookups and connections.

use tower_outbound_core::Phase;
use tower_outbound_core::internal::Brief;

use super::{NOTICEABLE, Verdict, count};
use crate::registry::Config;
use crate::view::View;

pub(super) fn stale_connections(view: &View) -> Verdict {
    let counts = &view.recent.counts;
    (counts.stale >= 2 && counts.stale * 100 >= counts.calls).then(|| {
        (
            format!("{} attempts in {} calls failed on a pooled connection that was already dead", counts.stale, counts.calls),
            "set the limit layer's `idle_timeout` below that of the server and of anything in between".into(),
        )
    })
}

pub(super) fn slow_dns(view: &View) -> Verdict {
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

pub(super) fn http2_fallback(view: &View, config: &Config) -> Verdict {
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

pub(super) fn no_reuse(view: &View) -> Verdict {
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
