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
