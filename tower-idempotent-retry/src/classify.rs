//! Whether an outcome is worth another attempt. Whether one is allowed is decided elsewhere.

use http::{HeaderName, StatusCode};
use tower_outbound_core::kit::{Answer, Call, Transience};

use crate::classifier::{Outcome, Verdict};
use crate::config::Config;
use crate::eligibility::Eligibility;

static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// What is known of a call when one of its attempts is classified.
#[derive(Clone, Copy)]
pub(crate) struct Context {
    grpc: bool,
    eligibility: Eligibility,
    is_retry: bool,
}

impl Context {
    pub(crate) fn new(call: &Call, eligibility: Eligibility, is_retry: bool) -> Self {
        Self { grpc: call.is_grpc(), eligibility, is_retry }
    }
}

/// The reason for another attempt, as a label, if `answer` gives one.
#[inline]
pub(crate) fn retry_reason(
    answer: &Answer,
    call: Context,
    config: &Config,
) -> Option<&'static str> {
    let (outcome, built_in) = match answer {
        Ok(response) => {
            let (status, headers) = (response.status(), response.headers());
            let grpc_status = call.grpc.then(|| headers.get(&GRPC_STATUS)).flatten();
            // Response headers commit a gRPC call, so only a trailers-only answer can be retried.
            if call.grpc && grpc_status.is_none() && status == StatusCode::OK {
                return None;
            }
            let reason = match grpc_status {
                Some(code) => (code.as_bytes().trim_ascii() == b"14").then_some("grpc_unavailable"),
                None if config.statuses.contains(&status) => Some("status"),
                // Its connection is retired, so the next attempt takes another.
                None if status == StatusCode::MISDIRECTED_REQUEST => Some("misdirected"),
                // The server is still running an earlier attempt with the same key.
                None => (status == StatusCode::CONFLICT
                    && call.is_retry
                    && call.eligibility == Eligibility::Keyed)
                    .then_some("key_in_use"),
            };
            (Outcome::Response { status, headers }, reason)
        }
        Err(error) if error.transience() == Transience::StaleConnection => {
            (Outcome::Error(error), Some("stale_connection"))
        }
        Err(error) => (Outcome::Error(error), error.is_transient().then(|| error.kind().as_str())),
    };
    match config.classifier.as_ref().map_or(Verdict::Default, |classifier| classifier.0(outcome)) {
        Verdict::Transient => built_in.or(Some("classifier")),
        Verdict::Final => None,
        Verdict::Default => built_in,
    }
}
