//! The gRPC codes of our errors.

pub(super) use tonic::transport::channel::ResponseFuture;
use tonic::{Code, Status};

use crate::{Error, ErrorKind};

/// The status that tonic should report for `error`. `None` leaves the choice to its cause.
pub(crate) fn grpc_status(error: &Error) -> Option<Status> {
    let code = match error.kind() {
        kind if kind.is_rejection() => Code::ResourceExhausted,
        ErrorKind::ResponseTooLarge => Code::ResourceExhausted,
        ErrorKind::Connect | ErrorKind::ConnectTimeout => Code::Unavailable,
        kind if kind.is_timeout() => Code::DeadlineExceeded,
        ErrorKind::Transport if error.is_transient() => Code::Unavailable,
        _ => return None,
    };
    let mut status = Status::new(code, error.to_string());
    if let Some(cause) = &error.0.cause {
        status.set_source(cause.clone());
    }
    Some(status)
}
