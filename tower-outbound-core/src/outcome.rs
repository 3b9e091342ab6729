//! How a call or an attempt ended, and what that says about the upstream.

use std::time::Duration;

use http::{StatusCode, Version};

use crate::phase::{ErrorKind, Phase};
use crate::time::{Budget, Moment};

/// How a call or an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// A response arrived, and was read or dropped.
    Answered,
    /// It failed or expired.
    Failed(ErrorKind),
    /// Its future was dropped.
    Cancelled,
}

impl Ending {
    /// Whether a clock ended it.
    pub fn is_timeout(self) -> bool {
        matches!(self, Self::Failed(kind) if kind.is_timeout())
    }
}

/// How much of a response has come from the transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Received {
    /// Not even its head.
    #[default]
    Nothing,
    /// Its head, and not yet the end of its body.
    Part,
    /// All of it.
    All,
}

/// What an outcome says about the upstream, for HTTP and gRPC alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// It did what was asked.
    Success,
    /// It turned down a mistake of the caller's, such as a 404 or `NOT_FOUND`.
    CallerError,
    /// It asked for fewer calls: 429 or `RESOURCE_EXHAUSTED`.
    Throttled,
    /// It failed at the request: 500 and the like, `UNKNOWN`, `INTERNAL` or `DATA_LOSS`.
    ServerError,
    /// It could not serve: a transport error, a timeout, 502 to 504, `UNAVAILABLE` or
    /// `DEADLINE_EXCEEDED`.
    Unavailable,
    /// Nothing: the call was cancelled, or ended inside this process.
    Unknown,
}

impl Health {
    /// Of a response with `status` and, if it is gRPC, `grpc_status`.
    pub fn of_response(status: StatusCode, grpc_status: Option<u8>) -> Self {
        match (grpc_status, status.as_u16()) {
            (Some(0), _) | (None, ..400) => Self::Success,
            (Some(8), _) | (None, 429) => Self::Throttled,
            (Some(4 | 14), _) | (None, 502..=504) => Self::Unavailable,
            (Some(2 | 13 | 15 | 17..), _) | (None, 500 | 506..) => Self::ServerError,
            _ => Self::CallerError,
        }
    }

    /// Whether the upstream failed.
    pub fn is_failure(self) -> bool {
        matches!(self, Self::ServerError | Self::Unavailable)
    }
}

/// What a [`Guard`](crate::kit::Guard) learns when it is released. The details are those of the
/// latest attempt below its layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// How it ended.
    pub ending: Ending,
    /// When it ended.
    pub now: Moment,
    /// What it was doing.
    pub phase: Phase,
    /// When the request was done waiting in this process.
    pub sent_at: Option<Moment>,
    /// How long it had waited there.
    pub local_wait: Duration,
    /// When the response head arrived.
    pub head_at: Option<Moment>,
    /// The time that the call had.
    pub budget: Option<Budget>,
    /// The status of the response.
    pub status: Option<StatusCode>,
    /// Its `grpc-status`, from the head or the trailers.
    pub grpc_status: Option<u8>,
    /// Its protocol.
    pub version: Option<Version>,
    /// How much of it had come.
    pub received: Received,
    /// Whether the rest was lying unread, with the caller not waiting for it.
    pub unread: bool,
    /// Whether there was a request body.
    pub had_upload: bool,
    /// Whether that was still on its way.
    pub upload_cut: bool,
    /// Whether the transport held some of it that it had not been able to write.
    pub upload_stuck: bool,
}

impl Outcome {
    /// From the end of the local waits to the response head.
    pub fn to_head(&self) -> Option<Duration> {
        Some(self.head_at? - self.sent_at?)
    }

    /// Whether most of its time was gone before it had left this process.
    fn was_mostly_local(&self) -> bool {
        self.sent_at.is_some_and(|sent_at| self.local_wait > self.now - sent_at)
    }

    /// What it says about the upstream.
    pub fn health(&self) -> Health {
        use ErrorKind::{DeadlineExceeded, InvalidRequest, RequestBody, ResponseTooLarge};
        match (self.ending, self.status) {
            (Ending::Answered | Ending::Failed(ResponseTooLarge), Some(status)) => {
                Health::of_response(status, self.grpc_status)
            }
            // The caller let the time run out, so the head speaks for the upstream.
            (ending, Some(status)) if ending.is_timeout() && self.unread => {
                Health::of_response(status, self.grpc_status)
            }
            (Ending::Failed(DeadlineExceeded), _) if self.was_mostly_local() => Health::Unknown,
            (Ending::Failed(InvalidRequest | RequestBody), _) => Health::Unknown,
            (Ending::Failed(kind), _) if !kind.is_rejection() && !self.phase.is_local() => {
                Health::Unavailable
            }
            _ => Health::Unknown,
        }
    }
}

/// A layer's state as one call met it, such as its limit. The metrics show each route's latest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Figure {
    /// A short, fixed name.
    pub name: &'static str,
    /// Tells apart the values of a route that add up to the figure. Usually 0.
    pub part: u8,
    /// The value.
    pub value: f64,
}

impl Figure {
    /// The name under which a layer notes how many calls it allows at once.
    pub const LIMIT: &str = "limit";
}
