//! Whether an outcome is worth another attempt. Whether one is allowed is decided elsewhere.

use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, StatusCode};
use tower_outbound_core::Error;
use tower_outbound_core::internal::{Answer, Call};

use crate::config::Config;
use crate::eligibility::Eligibility;

static GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// How an attempt ended.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Outcome<'a> {
    /// The server answered.
    #[non_exhaustive]
    Response {
        /// The status of the response.
        status: StatusCode,
        /// Its headers, which for a trailers-only gRPC answer hold `grpc-status`.
        headers: &'a HeaderMap,
    },
    /// The attempt failed.
    Error(&'a Error),
}

impl fmt::Debug for Outcome<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Response { status, .. } => {
                f.debug_struct("Response").field("status", status).finish_non_exhaustive()
            }
            Self::Error(error) => f.debug_tuple("Error").field(error).finish(),
        }
    }
}

/// What a [classifier](crate::IdempotentRetryLayer::classify) makes of an outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Another attempt may end better.
    Transient,
    /// Return this outcome.
    Final,
    /// Leave it to the built-in rules.
    Default,
}

#[derive(Clone)]
pub(crate) struct Classifier(Arc<dyn Fn(Outcome<'_>) -> Verdict + Send + Sync>);

impl Classifier {
    pub(crate) fn new(classify: impl Fn(Outcome<'_>) -> Verdict + Send + Sync + 'static) -> Self {
        Self(Arc::new(classify))
    }
}

impl fmt::Debug for Classifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Classifier")
    }
}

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
                // The server is still running an earlier attempt with the same key.
                None => (status == StatusCode::CONFLICT
                    && call.is_retry
                    && call.eligibility == Eligibility::Keyed)
                    .then_some("key_in_use"),
            };
            (Outcome::Response { status, headers }, reason)
        }
        Err(error) if error.is_stale_connection() => {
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
