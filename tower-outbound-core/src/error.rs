//! The one error type of every layer and body.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;

use crate::call::Call;
use crate::time::Brief;
use crate::{CallReport, Delivery, Phase, Route, StopReason};

pub(crate) type Cause = Arc<dyn StdError + Send + Sync>;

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
    /// A response body was silent for longer than its idle limit.
    IdleTimeout,
    /// The route was at its limit and its queue was full.
    QueueFull,
    /// The call waited for a slot or a socket for as long as the queue timeout allows.
    QueueTimeout,
    /// The call left the queue because it could no longer finish before its deadline.
    Shed,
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

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::DeadlineExceeded => ("deadline_exceeded", "deadline"),
            Self::AttemptTimeout => ("attempt_timeout", "attempt timeout"),
            Self::ConnectTimeout => ("connect_timeout", "dial timeout"),
            Self::IdleTimeout => ("idle_timeout", "idle timeout"),
            Self::QueueFull => ("queue_full", "queue full"),
            Self::QueueTimeout => ("queue_timeout", "queue timeout"),
            Self::Shed => ("shed", "shed with too little time left"),
            Self::Connect => ("connect", "connection failed"),
            Self::Transport => ("transport", "connection or stream lost"),
            Self::RequestBody => ("request_body", "request body failed"),
            Self::ResponseBody => ("response_body", "failure"),
            Self::ResponseTooLarge => ("response_too_large", "size limit exceeded"),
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

    /// Whether the route's limit turned the call away.
    pub fn is_rejection(self) -> bool {
        matches!(self, Self::QueueFull | Self::QueueTimeout | Self::Shed)
    }
}

/// A failed call: what went wrong, where, and whether the server may have acted on it.
///
/// It reads like `deadline of 2s exceeded waiting for a slot on https://api.test:443 (queue 2.0s,
/// 10 of 10 in use); the request was never sent`. The cause is in [`source`](StdError::source).
/// The message never holds a path, query, user info, header value or body.
///
/// With the `tonic` feature, the error of a gRPC call has a matching `tonic::Status` as its source,
/// which is how tonic picks the code. With the `axum` feature it converts into a response.
#[derive(Clone)]
pub struct Error(pub(crate) Box<Details>);

#[derive(Clone)]
pub(crate) struct Details {
    pub(crate) kind: ErrorKind,
    pub(crate) route: Route,
    pub(crate) report: CallReport,
    /// The length of the timeout that ran out.
    pub(crate) timeout: Option<Duration>,
    pub(crate) note: Option<String>,
    pub(crate) cause: Option<Cause>,
    pub(crate) nature: Nature,
    /// Present on the way up to the layers that passed the call on.
    pub(crate) call: Option<Call>,
    #[cfg(feature = "tonic")]
    pub(crate) status: Option<tonic::Status>,
}

/// Whether another attempt could end differently.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Nature {
    Permanent,
    Transient,
    /// The connection had died while it lay in the pool.
    StaleConnection,
    /// The call waited on another call's dial, which came to nothing.
    SharedDialLost,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, route: Route, report: CallReport) -> Self {
        use ErrorKind::*;
        let transient = matches!(kind, AttemptTimeout | ConnectTimeout | IdleTimeout);
        Self(Box::new(Details {
            kind,
            route,
            report,
            timeout: None,
            note: None,
            cause: None,
            call: None,
            nature: if transient { Nature::Transient } else { Nature::Permanent },
            #[cfg(feature = "tonic")]
            status: None,
        }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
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

    /// How many attempts were started.
    pub fn attempts(&self) -> u32 {
        self.0.report.attempts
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
        self.0.nature != Nature::Permanent
    }

    /// The status that a gateway answers with: 503 for a rejection, 504 for a timeout, else 502.
    pub fn gateway_status(&self) -> StatusCode {
        match self.kind() {
            kind if kind.is_rejection() => StatusCode::SERVICE_UNAVAILABLE,
            kind if kind.is_timeout() => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::BAD_GATEWAY,
        }
    }

    /// Whether the pool failed the call, in a way that says nothing about the upstream's health.
    #[doc(hidden)]
    pub fn is_pool_mishap(&self) -> bool {
        matches!(self.0.nature, Nature::StaleConnection | Nature::SharedDialLost)
    }

    #[doc(hidden)]
    pub fn is_stale_connection(&self) -> bool {
        self.0.nature == Nature::StaleConnection
    }

    /// The error of a request that could not even be built.
    #[doc(hidden)]
    pub fn unbuilt(cause: Cause) -> Self {
        let mut report = CallReport::new();
        (report.phase, report.delivery) = (Phase::Ready, Delivery::NeverSent);
        Self::new(ErrorKind::InvalidRequest, Route::named("(no host)"), report).with_cause(cause)
    }

    #[doc(hidden)]
    pub fn with_call(mut self, call: Option<Call>) -> Self {
        self.0.call = call;
        self
    }

    #[doc(hidden)]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.0.timeout = Some(timeout);
        self
    }

    #[doc(hidden)]
    pub fn with_note(mut self, note: impl Into<String>) -> Self {
        self.0.note = Some(note.into());
        self
    }

    #[doc(hidden)]
    pub fn with_route(mut self, route: Route) -> Self {
        self.0.route = route;
        self
    }

    #[doc(hidden)]
    pub fn with_cause(mut self, cause: Cause) -> Self {
        self.0.cause = Some(cause);
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { kind, route, report, timeout, note, .. } = &*self.0;
        f.write_str(kind.words().1)?;
        match timeout {
            // An inherited deadline has a length of odd nanoseconds.
            Some(timeout) if timeout.subsec_nanos() % 1_000_000 != 0 => {
                write!(f, " of {} exceeded", Brief(*timeout))?;
            }
            Some(timeout) => write!(f, " of {timeout:?} exceeded")?,
            None => {}
        }
        let activity =
            if *kind == ErrorKind::InvalidRequest { "for" } else { report.phase.activity() };
        write!(f, " {activity} {route}")?;

        let mut details: Vec<_> = (report.phases())
            .filter(|(_, time)| *time >= Duration::from_millis(1))
            .map(|(phase, time)| format!("{phase} {}", Brief(time)))
            .collect();
        details.extend((report.attempts > 1).then(|| format!("{} attempts", report.attempts)));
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
            .field("kind", &self.0.kind)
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
