//! Reading a transport's chain of errors. What counts is where the failure was, never its message.

use std::error::Error as StdError;
use std::{fmt, io};

use h2::Reason;
use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::{self, pool};
use tower_outbound_core::kit::Transience;
use tower_outbound_core::transport::Meaning;
use tower_outbound_core::{BoxError, Delivery, Error, ErrorKind};
use tower_service::Service;

type AnyError = dyn StdError + 'static;

// hyper-util does not export these by name.
type ConnectError = <HttpConnector as Service<Uri>>::Error;
type TunnelError = <Tunnel<HttpConnector> as Service<Uri>>::Error;

/// The error of a [`Connector`](crate::Connector).
///
/// Its source is the inner connector's error, or our [`Error`] if time ran out.
#[derive(Debug)]
pub struct DialError(pub(crate) BoxError);

impl fmt::Display for DialError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("dial failed")
    }
}

impl StdError for DialError {
    fn source(&self) -> Option<&AnyError> {
        Some(&*self.0)
    }
}

/// A request for an `https` URI was about to go out on a bare TCP stream.
#[derive(Debug)]
pub(crate) struct NoTls;

impl fmt::Display for NoTls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the URI is https, and the connector has no TLS")
    }
}

impl StdError for NoTls {}

/// What the last send ran into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Symptom {
    /// No connection, for a reason that may pass.
    Unreachable,
    /// No connection, for a reason that will stay: a bad certificate or URL, proxy authentication.
    Unacceptable,
    /// The call waited on another call's HTTP/2 dial, which failed or was dropped.
    SharedDialLost,
    /// The connection would have carried `https` in clear text.
    NoTls,
    /// hyper gave the request up because its connection closed.
    Canceled,
    /// The server sent `GOAWAY`.
    GoneAway,
    /// The connection broke.
    Lost,
    /// The stream was reset, by the server if the flag is set.
    Reset(Reason, bool),
    /// The server broke the protocol.
    Malformed,
    /// The client cannot send such a request.
    Invalid,
    /// None of a transport's errors.
    Foreign,
}

fn is_connect(error: &AnyError) -> bool {
    #[cfg(feature = "tonic")]
    if error.is::<tonic::ConnectError>() {
        return true;
    }
    error.downcast_ref::<legacy::Error>().is_some_and(legacy::Error::is_connect)
}

/// The error with which one of our connector layers ended a dial.
pub(super) fn dial_verdict(error: &AnyError) -> Option<&Error> {
    let mut below = Error::chain(error).skip_while(|&error| !is_connect(error)).skip(1);
    below.find(|error| !error.is::<DialError>())?.downcast_ref()
}

impl Symptom {
    /// Reads `error`, which came from a request to `scheme`, if that is known.
    pub fn of(error: &AnyError, scheme: Option<&str>) -> Self {
        let mut symptom = Self::Foreign;
        for error in Error::chain(error) {
            if is_connect(error) {
                return Self::of_dial(error, scheme);
            } else if error.is::<legacy::Error>() && error.source().is_none() {
                // Only its refusals of a URI, method or version have no cause.
                return Self::Invalid;
            } else if error.is::<NoTls>() {
                return Self::NoTls;
            } else if error.is::<Error>() {
                // Judged already, and perhaps for another call.
                return symptom;
            } else if let Some(hyper) = error.downcast_ref::<hyper::Error>() {
                if hyper.is_canceled() {
                    return Self::Canceled;
                } else if hyper.is_parse() {
                    return Self::Malformed;
                } else if hyper.is_user() {
                    return Self::of_user_error(hyper);
                }
                symptom = Self::Lost;
            } else if let Some(h2) = error.downcast_ref::<h2::Error>() {
                return match (h2.reason(), h2.get_io()) {
                    (_, Some(io)) if io.kind() == io::ErrorKind::InvalidData => Self::Malformed,
                    (_, Some(_)) => Self::Lost,
                    _ if h2.is_remote() && h2.is_go_away() => Self::GoneAway,
                    (Some(reason), _) => Self::Reset(reason, h2.is_remote()),
                    (None, _) => Self::Malformed,
                };
            } else if let Some(io) = error.downcast_ref::<io::Error>() {
                use io::ErrorKind::*;
                match io.kind() {
                    // Below an error of hyper's there was a connection, so a tunnel refused.
                    ConnectionRefused if symptom == Self::Foreign => return Self::Unreachable,
                    ConnectionRefused | ConnectionReset | ConnectionAborted | BrokenPipe
                    | UnexpectedEof | TimedOut | NotConnected | HostUnreachable
                    | NetworkUnreachable | NetworkDown => return Self::Lost,
                    InvalidData | InvalidInput if symptom == Self::Lost => {
                        symptom = Self::Malformed
                    }
                    _ => {}
                }
            }
        }
        symptom
    }

    /// Below it lies the request body's own error, which may be another call's. Or else the
    /// connection's task is gone, of which hyper tells with a bare string.
    fn of_user_error(error: &hyper::Error) -> Self {
        let is_bare =
            |it: &AnyError| it.source().is_none() && !it.is::<io::Error>() && !it.is::<Error>();
        let is_gone = error.source().is_some_and(is_bare) && !error.is_body_write_aborted();
        if is_gone { Self::Lost } else { Self::Foreign }
    }

    /// A dial is worth repeating unless it is known not to be.
    pub fn of_dial(error: &AnyError, scheme: Option<&str>) -> Self {
        use io::ErrorKind::{InvalidData, InvalidInput, Other, PermissionDenied, Unsupported};
        let causes = || Error::chain(error);
        let innermost = causes().filter_map(|it| it.downcast_ref::<io::Error>()).last();
        let is_refusal = |error: &AnyError| {
            // `HttpConnector` refuses a URL with an error that has no cause.
            (error.is::<ConnectError>() && error.source().is_none())
                || matches!(error.downcast_ref(), Some(TunnelError::ProxyAuthRequired))
        };
        let is_http = scheme.is_none_or(|it| matches!(it, "http" | "https"));
        match innermost.map(io::Error::kind) {
            _ if causes().any(|it| it.is::<pool::Error>()) => Self::SharedDialLost,
            _ if causes().any(is_refusal) => Self::Unacceptable,
            // rustls reports a rejected certificate as invalid data.
            Some(InvalidData | InvalidInput | PermissionDenied | Unsupported) => Self::Unacceptable,
            // A connector that knew the scheme would have got as far as the system.
            None | Some(Other) if !is_http => Self::Unacceptable,
            _ => Self::Unreachable,
        }
    }

    pub(super) fn is_connect(self) -> bool {
        matches!(self, Self::Unreachable | Self::Unacceptable | Self::SharedDialLost)
    }

    /// Whether this is how a connection fails that the far side has closed.
    pub fn is_closed_connection(self) -> bool {
        matches!(self, Self::Canceled | Self::GoneAway | Self::Lost)
    }

    /// What it alone proves of the send that it ended.
    pub fn delivery(self, upload_polled: bool) -> Delivery {
        match self {
            _ if self.is_connect() && !upload_polled => Delivery::NeverSent,
            Self::Invalid => Delivery::NeverSent,
            Self::Reset(Reason::REFUSED_STREAM, true) => Delivery::Refused,
            // Between sending the head and first reading the body, hyper fails a request with any
            // GOAWAY, even one that covers its stream.
            Self::GoneAway if upload_polled => Delivery::Refused,
            _ => Delivery::PossiblyProcessed,
        }
    }

    /// Its kind, whether it may pass, and its code by gRPC's PROTOCOL-HTTP2.
    pub fn meaning(self) -> Meaning {
        use ErrorKind::{Connect, InvalidRequest, Other, Transport};
        use Transience::{DialAbandoned, Permanent, Transient};
        const CANCELLED: u8 = 1;
        const PERMISSION_DENIED: u8 = 7;
        const RESOURCE_EXHAUSTED: u8 = 8;
        const INTERNAL: u8 = 13;
        const UNAVAILABLE: u8 = 14;
        let (kind, transience, grpc_status) = match self {
            Self::Unreachable => (Connect, Transient, None),
            Self::Unacceptable | Self::NoTls => (Connect, Permanent, None),
            Self::SharedDialLost => (Connect, DialAbandoned, None),
            Self::Canceled | Self::GoneAway | Self::Lost => {
                (Transport, Transient, Some(UNAVAILABLE))
            }
            Self::Reset(reason, _) => match reason {
                Reason::REFUSED_STREAM => (Transport, Transient, Some(UNAVAILABLE)),
                Reason::CANCEL => (Transport, Transient, Some(CANCELLED)),
                Reason::ENHANCE_YOUR_CALM => (Transport, Transient, Some(RESOURCE_EXHAUSTED)),
                Reason::NO_ERROR | Reason::INTERNAL_ERROR => (Transport, Transient, Some(INTERNAL)),
                Reason::INADEQUATE_SECURITY => (Transport, Permanent, Some(PERMISSION_DENIED)),
                _ => (Transport, Permanent, Some(INTERNAL)),
            },
            Self::Malformed => (Transport, Permanent, Some(INTERNAL)),
            Self::Invalid => (InvalidRequest, Permanent, None),
            Self::Foreign => (Other, Permanent, None),
        };
        Meaning { kind, transience, grpc_status }
    }
}
