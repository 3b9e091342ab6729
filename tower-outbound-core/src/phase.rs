//! The words in which errors, reports and labels describe a call.

use std::fmt;

/// What a call is doing, or was doing when it ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Phase {
    /// Waiting for a slot or a socket under the route's limit.
    Queue,
    /// Waiting for the inner service to be ready.
    Ready,
    /// Waiting for a connection, in any step of a dial that is not timed apart.
    Connect,
    /// Resolving the host. Needs a `TimedResolver`.
    Dns,
    /// The TCP handshake. Needs a `TimedTcp`.
    Tcp,
    /// The TLS handshake. Needs a `TimedTcp` below the TLS connector.
    Tls,
    /// Connecting or waiting for the head, in a transport that does not show which.
    Send,
    /// Sending the request body, on a connection.
    Upload,
    /// Waiting for the response head, on a connection.
    Head,
    /// Receiving the response body.
    Body,
    /// Waiting before another attempt.
    Backoff,
    /// Waiting in a layer, under the label that it chose.
    Wait(&'static str),
}

impl Phase {
    /// Every phase but [`Wait`](Self::Wait), in the order in which a call meets them.
    pub const ALL: &[Self] = &[
        Self::Queue,
        Self::Ready,
        Self::Connect,
        Self::Dns,
        Self::Tcp,
        Self::Tls,
        Self::Send,
        Self::Upload,
        Self::Head,
        Self::Body,
        Self::Backoff,
    ];

    /// A short name, as used in labels.
    pub fn as_str(self) -> &'static str {
        self.words().0
    }

    /// Completes "deadline exceeded …", and takes a route after it.
    pub(crate) fn activity(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Queue => ("queue", "waiting for a slot on"),
            Self::Ready => ("ready", "waiting for the inner service to accept a call to"),
            Self::Connect => ("connect", "waiting for a connection to"),
            Self::Dns => ("dns", "during the DNS lookup for"),
            Self::Tcp => ("tcp", "during the TCP handshake with"),
            Self::Tls => ("tls", "during the TLS handshake with"),
            Self::Send => ("send", "waiting for a connection or a response from"),
            Self::Upload => ("upload", "sending the request body to"),
            Self::Head => ("head", "waiting for the response head from"),
            Self::Body => ("body", "reading the response body from"),
            Self::Backoff => ("backoff", "backing off before another attempt on"),
            Self::Wait(label) => (label, "waiting for its turn on"),
        }
    }

    /// Its place in [`ALL`](Self::ALL), unless it is a [`Wait`](Self::Wait).
    #[inline]
    pub fn index(self) -> Option<usize> {
        Some(match self {
            Self::Queue => 0,
            Self::Ready => 1,
            Self::Connect => 2,
            Self::Dns => 3,
            Self::Tcp => 4,
            Self::Tls => 5,
            Self::Send => 6,
            Self::Upload => 7,
            Self::Head => 8,
            Self::Body => 9,
            Self::Backoff => 10,
            Self::Wait(_) => return None,
        })
    }

    /// Whether the call waits inside this process, so that the upstream has no part in the delay.
    #[inline]
    pub fn is_local(self) -> bool {
        matches!(self, Self::Queue | Self::Ready | Self::Wait(_))
    }

    /// Whether it is a step of a dial.
    pub fn is_connecting(self) -> bool {
        matches!(self, Self::Connect | Self::Dns | Self::Tcp | Self::Tls)
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// How far a request got, over all attempts of its call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Delivery {
    /// It is proven that no byte of it left this process.
    NeverSent,
    /// The server said that it did not process it (`REFUSED_STREAM`, or `GOAWAY` below its stream).
    Refused,
    /// The server may have acted on it. This is the answer whenever there is no proof.
    PossiblyProcessed,
    /// The server sent a response head.
    Answered,
}

impl Delivery {
    /// Whether it is proven that the server did not act on the request.
    pub fn is_unprocessed(self) -> bool {
        self <= Self::Refused
    }

    /// An unknown last outcome matters more to the caller than an earlier answer.
    pub(crate) fn followed_by(self, latest: Self) -> Self {
        if latest.is_unprocessed() { self.max(latest) } else { latest }
    }
}

impl fmt::Display for Delivery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NeverSent => "the request was never sent",
            Self::Refused => "the server refused the request unprocessed",
            Self::PossiblyProcessed => "the request was possibly processed",
            Self::Answered => "the request was answered",
        })
    }
}

/// Why no further attempt was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum StopReason {
    /// The outcome was a success, or a failure that another attempt would not mend.
    Final,
    /// The request is neither idempotent nor keyed, and may have been processed.
    NotIdempotent,
    /// The request is a conditional write that may have been applied.
    ConditionalWrite,
    /// The caller forbade retries.
    Forbidden,
    /// The request body was larger than the replay buffer, or failed.
    NotReplayable,
    /// Every attempt was used.
    AttemptsExhausted,
    /// The route's retry budget was empty.
    BudgetExhausted,
    /// The deadline left no time for another attempt.
    Deadline,
    /// The server asked for a longer wait than is obeyed, or for no retry.
    ServerPushback,
}

impl StopReason {
    /// A short name, as used in labels.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Final => "final",
            Self::NotIdempotent => "not_idempotent",
            Self::ConditionalWrite => "conditional_write",
            Self::Forbidden => "forbidden",
            Self::NotReplayable => "not_replayable",
            Self::AttemptsExhausted => "attempts_exhausted",
            Self::BudgetExhausted => "budget_exhausted",
            Self::Deadline => "deadline",
            Self::ServerPushback => "server_pushback",
        }
    }
}

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The deadline of the whole call passed.
    DeadlineExceeded,
    /// One attempt hit its own cap, or the cap on the wait for the head.
    AttemptTimeout,
    /// A dial hit its cap.
    ConnectTimeout,
    /// A response body was silent, or an upload stalled, for longer than the idle limit.
    IdleTimeout,
    /// The route was at its limit and its queue was full.
    QueueFull,
    /// The call waited for a slot or a socket for as long as the queue timeout allows.
    QueueTimeout,
    /// The call left the queue because it could no longer finish before its deadline.
    Shed,
    /// A layer turned the call away, under the label that it chose.
    Rejected(&'static str),
    /// No connection could be made.
    Connect,
    /// The connection or stream failed before a response head arrived.
    Transport,
    /// The caller's request body failed, or its upload was abandoned.
    RequestBody,
    /// The response body failed.
    ResponseBody,
    /// The response body was larger than the caller allowed.
    ResponseTooLarge,
    /// The status was 400 or more, and the caller asked for that to be an error.
    Status,
    /// The response body was not what the caller asked for, such as JSON of some type.
    Decode,
    /// The request cannot be sent as it is: its URI has no host, say.
    InvalidRequest,
    /// The inner service failed in some other way.
    Other,
}

impl ErrorKind {
    /// A short name, as used in labels.
    pub fn as_str(self) -> &'static str {
        self.words().0
    }

    pub(crate) fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::DeadlineExceeded => ("deadline_exceeded", "deadline"),
            Self::AttemptTimeout => ("attempt_timeout", "attempt timeout"),
            Self::ConnectTimeout => ("connect_timeout", "dial timeout"),
            Self::IdleTimeout => ("idle_timeout", "idle timeout"),
            Self::QueueFull => ("queue_full", "queue full"),
            Self::QueueTimeout => ("queue_timeout", "queue timeout"),
            Self::Shed => ("shed", "shed with too little time left"),
            Self::Rejected(label) => (label, label),
            Self::Connect => ("connect", "connection failed"),
            Self::Transport => ("transport", "connection or stream lost"),
            Self::RequestBody => ("request_body", "request body failed"),
            Self::ResponseBody => ("response_body", "failure"),
            Self::ResponseTooLarge => ("response_too_large", "size limit exceeded"),
            Self::Status => ("status", "status"),
            Self::Decode => ("decode", "unexpected body"),
            Self::InvalidRequest => ("invalid_request", "invalid request"),
            Self::Other => ("other", "inner service failed"),
        }
    }

    /// Whether a clock ran out: the deadline, or the cap of one phase.
    pub fn is_timeout(self) -> bool {
        use ErrorKind::*;
        matches!(
            self,
            DeadlineExceeded | AttemptTimeout | ConnectTimeout | IdleTimeout | QueueTimeout
        )
    }

    /// Whether a layer turned the call away.
    pub fn is_rejection(self) -> bool {
        matches!(self, Self::QueueFull | Self::QueueTimeout | Self::Shed | Self::Rejected(_))
    }
}
