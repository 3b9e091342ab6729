//! How the limit and the metrics layer attach to a socket.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;

use super::{Dial, Socket};
use crate::Error;
use crate::call::Call;
use crate::time::Moment;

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
    /// hyper dropped it: an unread response, its own idle timeout, a full or dropped pool.
    Pool,
    /// It was idle for the idle timeout, or nearly for the server's `Keep-Alive: timeout`.
    Idle,
    /// It reached the maximum age.
    MaxAge,
    /// It made room for another under a socket cap.
    Evicted,
    /// Its HTTP/1.1 exchange was cancelled or expired part-way.
    Abandoned,
    /// An HTTP/2 call expired on it, and nothing at all had arrived since that call began.
    Silent,
    /// Another idle socket of its route turned out to be dead.
    Stale,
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
    Opened { dial: Duration, dns: Option<Duration> },
    /// Its dial failed or hit its cap.
    DialFailed,
    /// It closed, having been open.
    Closed { reason: CloseReason, lifetime: Duration },
}

/// Counts sockets. Called with the socket locked, so it must not touch one.
pub trait SocketObserver: Send + Sync {
    /// Reports an event.
    fn event(&self, event: SocketEvent);
}

/// Decides how long one socket may stay. Called with nothing locked.
pub trait SocketKeeper: Send + Sync {
    /// The dial succeeded.
    fn opened(&self, now: Moment);
    /// `call` took the socket, which was unused until then.
    fn taken(&self, call: &Call);
    /// A response head arrived.
    fn answered(&self, headers: &HeaderMap);
    /// A call is done with the socket. Another may have it already.
    fn released(&self, now: Moment);
    /// The socket failed a call in the way of one that died in the pool.
    fn proved_stale(&self, socket: &Socket);
    /// The socket closed, never opened, or was upgraded.
    fn gone(&self);
}

/// A dial's wait for permission.
pub type Admission = Pin<Box<dyn Future<Output = Result<(), Error>> + Send>>;

/// What a connector layer does with each dial.
pub trait DialHook: Send + Sync {
    /// Attaches to `dial`, and may make it wait.
    fn admit(self: Arc<Self>, dial: &Arc<Dial>) -> Option<Admission>;
}
