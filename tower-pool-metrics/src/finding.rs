use std::fmt;

/// One thing that is wrong on a route, with its evidence and its remedy.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Finding {
    /// What is wrong.
    pub kind: FindingKind,
    /// Where.
    pub route: String,
    /// The figures that show it.
    pub evidence: String,
    /// What to do about it.
    pub remedy: String,
}

/// What is wrong. Causes sort before the symptoms that they bring about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum FindingKind {
    /// No connection can be made.
    Unreachable,
    /// One of the route's addresses fails, is slow or cannot be reached, while others work.
    BadReplica,
    /// The upstream answers with errors of its own, or drops connections.
    UpstreamFailing,
    /// The upstream asks for fewer calls.
    Throttled,
    /// The breaker turns calls away.
    BreakerOpen,
    /// Long-lived responses hold the slots.
    StreamsHoldSlots,
    /// Responses that nobody reads hold slots and sockets.
    UnreadResponses,
    /// Calls fail on pooled connections that the far side has closed.
    StaleConnections,
    /// Looking up the host takes long.
    SlowDns,
    /// HTTP/2 was expected, and HTTP/1.1 was negotiated.
    Http2Fallback,
    /// So many calls fail that retries have used up their budget.
    RetryBudgetExhausted,
    /// Calls wait because the server allows few HTTP/2 streams, and no further socket may be opened.
    StreamLimit,
    /// The rate limit makes calls wait or fail.
    RateHoldsBack,
    /// Calls wait in another layer of this process.
    LocalWait,
    /// Slow calls hold the slots while fast ones wait.
    SlowCallsStarveFast,
    /// Most calls pay for a connection of their own.
    ConnectionsNotReused,
    /// The upstream takes long to answer.
    SlowUpstream,
    /// More calls want a slot than the limit allows.
    LimitTooSmall,
}

impl fmt::Display for FindingKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Unreachable => "the upstream is unreachable",
            Self::BadReplica => "a replica is bad",
            Self::UpstreamFailing => "the upstream is failing",
            Self::Throttled => "the upstream is throttling calls",
            Self::BreakerOpen => "the breaker is open",
            Self::StreamsHoldSlots => "streams hold the slots",
            Self::StreamLimit => "calls wait at the server's limit on streams",
            Self::RateHoldsBack => "the rate limit holds calls back",
            Self::LocalWait => "calls wait in a layer of ours",
            Self::UnreadResponses => "responses are held unread",
            Self::StaleConnections => "idle connections go stale",
            Self::SlowDns => "DNS is slow",
            Self::Http2Fallback => "HTTP/2 was expected but HTTP/1.1 is in use",
            Self::RetryBudgetExhausted => "retries have used up their budget",
            Self::SlowCallsStarveFast => "slow calls starve fast ones",
            Self::ConnectionsNotReused => "connections are not being reused",
            Self::SlowUpstream => "the upstream is slow",
            Self::LimitTooSmall => "the limit is too small",
        })
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, route, evidence, remedy } = self;
        write!(f, "{route}: {kind}\n  evidence: {evidence}\n  remedy:   {remedy}")
    }
}
