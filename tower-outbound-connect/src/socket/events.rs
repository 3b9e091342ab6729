//! What sockets do, and what happens to them.

use std::time::Duration;

/// The protocol of a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Protocol {
    /// HTTP/1.0 or HTTP/1.1.
    Http1,
    /// HTTP/2.
    Http2,
}

/// Why a socket closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum CloseReason {
    /// The far side closed or reset it, or answered with `Connection: close`.
    Peer,
    /// Its pool dropped it: an unread response, its own idle timeout, a full or dropped pool.
    Pool,
    /// It was idle for the idle timeout, or nearly for the server's `Keep-Alive: timeout`.
    Idle,
    /// It reached the maximum age.
    MaxAge,
    /// It made room for another under a socket cap.
    Evicted,
    /// Its HTTP/1.1 exchange was cut short, or an HTTP/2 upload is stuck on it.
    Abandoned,
    /// An HTTP/2 call expired on it, and nothing at all had arrived since that call began.
    Silent,
    /// Another idle socket of its route turned out to be dead.
    Stale,
    /// It answered 421, or 502 to 504 twice in a row, so another may reach a better backend.
    Failing,
}

impl CloseReason {
    /// A short name, as used in labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Peer => "peer",
            Self::Pool => "pool",
            Self::Idle => "idle",
            Self::MaxAge => "max_age",
            Self::Evicted => "evicted",
            Self::Abandoned => "abandoned",
            Self::Silent => "silent",
            Self::Stale => "stale",
            Self::Failing => "failing",
        }
    }
}

/// What a socket is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SocketStatus {
    /// Its dial has not begun.
    Queued,
    /// DNS, TCP or TLS is under way.
    Dialling,
    /// Open, and no call is using it.
    Idle,
    /// Open, and in use.
    Active,
    /// Open, and no request layer says which of the two.
    Untracked,
    /// It belongs to the user of an upgrade or tunnel.
    Upgraded,
    /// It takes no more calls, and no longer counts against a cap.
    Detached,
    /// Closed, or never opened.
    Closed,
}

/// Something that happened to a socket.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields are named for what they hold")]
pub enum SocketEvent {
    /// Its status or protocol changed.
    Moved { from: (SocketStatus, Protocol), to: (SocketStatus, Protocol) },
    /// Its dial succeeded.
    Opened { dial: Duration },
    /// The lookup for its dial ended.
    Resolved { time: Duration, failed: bool },
    /// Its dial failed or hit its cap.
    DialFailed,
    /// It closed, having been open.
    Closed { reason: CloseReason, lifetime: Duration },
}
