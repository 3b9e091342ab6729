//! A user's own judgement of outcomes.

use std::fmt;
use std::sync::Arc;

use http::{HeaderMap, StatusCode};
use tower_outbound_core::Error;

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
pub(crate) struct Classifier(pub(crate) Arc<dyn Fn(Outcome<'_>) -> Verdict + Send + Sync>);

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
