//! The values that snapshots, exports and spans share.

use http::StatusCode;
use tower_outbound_core::Route;
use tower_outbound_core::kit::{Ending, Outcome};

const GRPC_CODES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

pub(crate) fn grpc_code(code: u8) -> &'static str {
    GRPC_CODES.get(usize::from(code)).unwrap_or(&"UNKNOWN")
}

/// OpenTelemetry's `server.address`, in which an IPv6 address has no brackets.
pub(crate) fn address_of(route: &Route) -> &str {
    route.host().map_or(route.as_str(), |host| host.trim_matches(['[', ']']))
}

/// OpenTelemetry's `error.type`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ErrorType {
    Named(&'static str),
    Status(StatusCode),
}

impl ErrorType {
    /// A call that its caller has cancelled is no error.
    #[inline]
    pub(crate) fn of(outcome: &Outcome) -> Option<Self> {
        match (outcome.ending, outcome.grpc_status) {
            (Ending::Failed(kind), _) => Some(Self::Named(kind.as_str())),
            (Ending::Cancelled, _) => None,
            (Ending::Answered, Some(code @ 1..)) => Some(Self::Named(grpc_code(code))),
            (Ending::Answered, _) => {
                outcome.status.filter(|it| it.as_u16() >= 400).map(Self::Status)
            }
        }
    }

    pub(crate) fn as_str(&self) -> &str {
        match self {
            Self::Named(name) => name,
            Self::Status(status) => status.as_str(),
        }
    }
}
