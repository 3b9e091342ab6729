//! Reading a transport's chain of errors.

use std::error::Error as StdError;
use std::io;

use super::legacy;
use crate::error::Nature;
use crate::{DialError, Error, ErrorKind};

type AnyError = dyn StdError + 'static;

/// What the last send ran into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Symptom {
    /// No connection, for a reason that may pass.
    Unreachable,
    /// No connection, for a reason that will stay: a bad certificate, an unsupported scheme.
    Unacceptable,
    /// The call waited on another call's HTTP/2 dial, which failed or was dropped.
    SharedDialLost,
    /// hyper gave the request up because its connection closed.
    Canceled,
    /// `REFUSED_STREAM`.
    StreamRefused,
    /// The server sent `GOAWAY`.
    GoneAway,
    /// The connection broke.
    Lost,
    /// The server reset the stream.
    Reset,
    /// One side broke the protocol.
    Malformed,
    /// The client cannot send such a request.
    Invalid,
    /// None of a transport's errors.
    Foreign,
}

/// The chain of causes. `io::Error::source` would skip the error that it wraps.
fn chain(error: &AnyError) -> impl Iterator<Item = &AnyError> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &AnyError),
        None => error.source(),
    })
}

fn is_connect(error: &AnyError) -> bool {
    #[cfg(feature = "tonic")]
    if error.is::<tonic::ConnectError>() {
        return true;
    }
    legacy::is_connect(error)
}

/// The timeout with which one of our connector layers ended a dial.
pub(super) fn dial_verdict(error: &AnyError) -> Option<&Error> {
    let mut below = chain(error).skip_while(|&error| !is_connect(error)).skip(1);
    below.find(|error| !error.is::<DialError>())?.downcast_ref()
}

impl Symptom {
    pub(super) fn of(error: &AnyError) -> Self {
        let mut symptom = Self::Foreign;
        for error in chain(error) {
            if is_connect(error) {
                return Self::of_connect(error);
            } else if legacy::is_invalid_request(error) {
                return Self::Invalid;
            } else if let Some(ours) = error.downcast_ref::<Error>() {
                // Judged already, and perhaps for another call.
                let dial_timed_out =
                    ours.kind() == ErrorKind::ConnectTimeout && symptom == Self::Foreign;
                return if dial_timed_out { Self::Unreachable } else { symptom };
            } else if let Some(hyper) = error.downcast_ref::<hyper::Error>() {
                // Below a user error lies the request body's own, which may be another call's.
                if hyper.is_user() {
                    return Self::Foreign;
                } else if hyper.is_canceled() {
                    return Self::Canceled;
                } else if hyper.is_incomplete_message() || hyper.is_closed() || hyper.is_timeout() {
                    return Self::Lost;
                }
                symptom = Self::Malformed;
            } else if let Some(h2) = error.downcast_ref::<h2::Error>() {
                return Self::of_h2(h2);
            } else if let Some(io) = error.downcast_ref::<io::Error>() {
                use io::ErrorKind::*;
                match io.kind() {
                    // Below an error of hyper's there was a connection, so a tunnel refused.
                    ConnectionRefused if symptom == Self::Foreign => return Self::Unreachable,
                    ConnectionRefused | ConnectionReset | ConnectionAborted | BrokenPipe
                    | UnexpectedEof | TimedOut | NotConnected | HostUnreachable
                    | NetworkUnreachable | NetworkDown => {
                        return Self::Lost;
                    }
                    _ => {}
                }
            }
        }
        symptom
    }

    /// A dial is worth repeating if the network failed it. TLS libraries report a rejected
    /// certificate as invalid data, or not as an I/O error at all.
    fn of_connect(error: &AnyError) -> Self {
        if chain(error).any(legacy::is_pool_error) {
            return Self::SharedDialLost;
        }
        use io::ErrorKind::*;
        let innermost = chain(error).filter_map(|error| error.downcast_ref::<io::Error>()).last();
        match innermost.map(io::Error::kind) {
            None | Some(InvalidData | InvalidInput | PermissionDenied | Unsupported) => {
                Self::Unacceptable
            }
            Some(_) => Self::Unreachable,
        }
    }

    fn of_h2(error: &h2::Error) -> Self {
        use h2::Reason;
        match error.reason() {
            _ if error.is_io() => Self::Lost,
            _ if error.is_remote() && error.is_go_away() => Self::GoneAway,
            Some(Reason::REFUSED_STREAM) if error.is_remote() => Self::StreamRefused,
            Some(Reason::NO_ERROR | Reason::INTERNAL_ERROR | Reason::CANCEL) => Self::Reset,
            _ => Self::Malformed,
        }
    }

    pub(super) fn is_connect(self) -> bool {
        matches!(self, Self::Unreachable | Self::Unacceptable | Self::SharedDialLost)
    }

    /// Whether this is how a connection fails that the far side closed while it lay in the pool.
    pub(super) fn suggests_stale_connection(self) -> bool {
        matches!(self, Self::Canceled | Self::GoneAway | Self::Lost)
    }

    pub(super) fn meaning(self) -> (ErrorKind, Nature) {
        match self {
            Self::Unreachable => (ErrorKind::Connect, Nature::Transient),
            Self::Unacceptable => (ErrorKind::Connect, Nature::Permanent),
            Self::SharedDialLost => (ErrorKind::Connect, Nature::SharedDialLost),
            Self::Canceled | Self::StreamRefused | Self::GoneAway | Self::Lost | Self::Reset => {
                (ErrorKind::Transport, Nature::Transient)
            }
            Self::Malformed => (ErrorKind::Transport, Nature::Permanent),
            Self::Invalid => (ErrorKind::InvalidRequest, Nature::Permanent),
            Self::Foreign => (ErrorKind::Other, Nature::Permanent),
        }
    }
}
