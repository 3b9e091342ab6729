//! The one error type of every layer and body.

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use http::StatusCode;

use crate::phase::{Delivery, ErrorKind, Phase, StopReason};
use crate::report::CallReport;
use crate::route::Route;
use crate::time::Brief;

/// Any error that can cross threads.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// A failed call: what went wrong, where, and whether the server may have acted on it.
///
/// It reads like `deadline of 2s exceeded waiting for a slot on https://api.test:443 (queue 2.0s,
/// 10 of 10 in use); the request was never sent`. The cause is in [`source`](StdError::source).
/// The message never holds a path, query, user info, header value or body.
///
/// With the `tonic` feature, the error of a call that tonic made has a matching `tonic::Status` as
/// its source, which is how tonic picks the code. With the `axum` feature it converts into a response.
#[derive(Clone)]
pub struct Error(pub(crate) Box<Details>);

#[derive(Clone)]
pub(crate) struct Details {
    pub(crate) meaning: Meaning,
    route: Route,
    pub(crate) report: CallReport,
    /// The length of the timeout that ran out.
    timeout: Option<Duration>,
    retry_after: Option<Duration>,
    pub(crate) note: Option<String>,
    cause: Option<Arc<dyn StdError + Send + Sync>>,
    #[cfg(feature = "tonic")]
    status: Option<tonic::Status>,
}

/// Whether another attempt could end differently, as far as the place of the failure tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Transience {
    /// It would fail in the same way.
    Permanent,
    /// The cause may pass.
    Transient,
    /// The connection had died while it lay idle.
    StaleConnection,
    /// The call waited on the dial of another call, which gave it up.
    DialAbandoned,
}

/// What a transport's error means.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Meaning {
    /// What went wrong.
    pub kind: ErrorKind,
    /// Whether it may pass.
    pub transience: Transience,
    /// The code for a gRPC caller, where the kind does not decide it.
    pub grpc_status: Option<u8>,
}

impl From<ErrorKind> for Meaning {
    fn from(kind: ErrorKind) -> Self {
        use ErrorKind::{AttemptTimeout, ConnectTimeout, IdleTimeout};
        let transience = match kind {
            AttemptTimeout | ConnectTimeout | IdleTimeout => Transience::Transient,
            _ => Transience::Permanent,
        };
        Self { kind, transience, grpc_status: None }
    }
}

impl Error {
    pub(crate) fn new(meaning: Meaning, route: Route, report: CallReport) -> Self {
        Self(Box::new(Details {
            meaning,
            route,
            report,
            timeout: None,
            retry_after: None,
            note: None,
            cause: None,
            #[cfg(feature = "tonic")]
            status: None,
        }))
    }

    /// An error in `phase` that belongs to no call, such as that of a request that could not be
    /// built. A call's own come from [`Call::error`](crate::kit::Call::error).
    pub fn unsent(meaning: impl Into<Meaning>, route: Route, phase: Phase) -> Self {
        Self::new(meaning.into(), route, CallReport::unsent(phase))
    }

    /// `error` and its causes. Unlike `source`, this does not skip what an `io::Error` wraps.
    pub fn chain<'a>(
        error: &'a (dyn StdError + 'static),
    ) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
        std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
            Some(io) => io.get_ref().map(|inner| inner as _),
            None => error.source(),
        })
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.meaning.kind
    }

    /// Whether a clock ran out: the deadline, or the cap of one phase.
    pub fn is_timeout(&self) -> bool {
        self.kind().is_timeout()
    }

    /// Where the call was going.
    pub fn route(&self) -> &Route {
        &self.0.route
    }

    /// What the call was doing.
    pub fn phase(&self) -> Phase {
        self.0.report.phase
    }

    /// How far the request got, over all attempts.
    pub fn delivery(&self) -> Delivery {
        self.0.report.delivery
    }

    /// The status of the response, if there was one.
    pub fn status(&self) -> Option<StatusCode> {
        self.0.report.status
    }

    /// How many attempts were started.
    pub fn attempts(&self) -> u32 {
        self.0.report.attempts()
    }

    /// Timings, attempts and the rest of what happened to the call.
    pub fn report(&self) -> &CallReport {
        &self.0.report
    }

    /// Whether the failure is of a kind that passes, such as a refused or reset connection.
    ///
    /// This says nothing about whether sending the request again is safe; see
    /// [`delivery`](Self::delivery).
    pub fn is_transient(&self) -> bool {
        self.transience() != Transience::Permanent
    }

    /// The same, in more detail.
    pub fn transience(&self) -> Transience {
        self.0.meaning.transience
    }

    /// How long the layer that turned the call away expects to go on doing so.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after
    }

    /// The status that a gateway answers with: 504 for a timeout, else 502. A rejection is 503,
    /// which invites another try, only if no attempt can have run.
    pub fn gateway_status(&self) -> StatusCode {
        match self.kind() {
            kind if kind.is_rejection() && self.delivery().is_unprocessed() => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            kind if kind.is_timeout() => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::BAD_GATEWAY,
        }
    }

    /// With the length of the timeout that ran out.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = Some(timeout);
        self
    }

    /// With a [`retry_after`](Self::retry_after).
    #[must_use]
    pub fn with_retry_after(mut self, wait: Duration) -> Self {
        self.0.retry_after = Some(wait);
        self
    }

    /// With a few more words for the message. They must hold nothing of the request.
    #[must_use]
    pub fn with_note(mut self, note: impl Into<String>) -> Self {
        self.0.note = Some(note.into());
        self
    }

    /// With another route, for a layer that has routes of its own.
    #[must_use]
    pub fn with_route(mut self, route: Route) -> Self {
        self.0.route = route;
        self
    }

    /// With another [`transience`](Self::transience).
    #[must_use]
    pub fn with_transience(mut self, transience: Transience) -> Self {
        self.0.meaning.transience = transience;
        self
    }

    /// With a source.
    #[must_use]
    pub fn with_cause(mut self, cause: impl Into<BoxError>) -> Self {
        self.0.cause = Some(cause.into().into());
        self
    }

    /// Puts the status that tonic should report into the chain, unless the cause is to decide.
    #[cfg(feature = "tonic")]
    pub(crate) fn add_grpc_status(&mut self) {
        use tonic::{Code, Status};
        let code = match (self.kind(), self.0.meaning.grpc_status) {
            (_, Some(code)) => Code::from_i32(code.into()),
            (kind, _) if kind.is_rejection() => Code::ResourceExhausted,
            (ErrorKind::ResponseTooLarge, _) => Code::ResourceExhausted,
            (ErrorKind::Connect | ErrorKind::ConnectTimeout, _) => Code::Unavailable,
            (kind, _) if kind.is_timeout() => Code::DeadlineExceeded,
            (ErrorKind::InvalidRequest, _) => Code::Internal,
            _ => return,
        };
        let mut status = Status::new(code, self.to_string());
        if let Some(cause) = &self.0.cause {
            status.set_source(cause.clone());
        }
        self.0.status = Some(status);
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { route, report, timeout, note, .. } = &*self.0;
        f.write_str(&self.kind().words().1.replace('_', " "))?;
        match timeout {
            // An inherited deadline has a length of odd nanoseconds.
            Some(timeout) if timeout.subsec_nanos() % 1_000_000 != 0 => {
                write!(f, " of {} exceeded", Brief(*timeout))?;
            }
            Some(timeout) => write!(f, " of {timeout:?} exceeded")?,
            None => {}
        }
        match self.kind() {
            ErrorKind::InvalidRequest | ErrorKind::Rejected(_) => write!(f, " for {route}")?,
            ErrorKind::Status | ErrorKind::Decode => {
                report.status.iter().try_for_each(|status| match self.kind() {
                    ErrorKind::Status => write!(f, " {status}"),
                    _ => write!(f, " with status {}", status.as_u16()),
                })?;
                write!(f, " from {route}")?;
            }
            _ => write!(f, " {} {route}", report.phase.activity())?,
        }

        let mut details: Vec<_> = (report.phases())
            .filter(|(_, time)| *time >= Duration::from_millis(1))
            .map(|(phase, time)| format!("{phase} {}", Brief(time)))
            .collect();
        let uploading = report.phase == Phase::Upload;
        details.extend(uploading.then(|| format!("{} bytes sent", report.uploaded)));
        details.extend((self.attempts() > 1).then(|| format!("{} attempts", self.attempts())));
        if let Some(stop) = report.stop.filter(|stop| *stop != StopReason::Final) {
            details.push(format!("no retry: {}", stop.as_str().replace('_', " ")));
        }
        details.extend(note.clone());
        if !details.is_empty() {
            write!(f, " ({})", details.join(", "))?;
        }
        write!(f, "; {}", report.delivery)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.kind())
            .field("message", &self.to_string())
            .field("source", &self.0.cause)
            .finish()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        #[cfg(feature = "tonic")]
        if let Some(status) = &self.0.status {
            return Some(status);
        }
        self.0.cause.as_deref().map(|cause| cause as _)
    }
}

/// Answers with [`Error::gateway_status`] and its reason phrase. The error itself goes into the
/// response's extensions, for logging.
#[cfg(feature = "axum")]
impl axum_core::response::IntoResponse for Error {
    fn into_response(self) -> axum_core::response::Response {
        let status = self.gateway_status();
        let mut response = (status, status.canonical_reason().unwrap_or_default()).into_response();
        response.extensions_mut().insert(self);
        response
    }
}
