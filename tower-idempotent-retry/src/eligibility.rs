//! Whether a request may be sent again.

use http::header::{IF_MATCH, IF_NONE_MATCH, IF_UNMODIFIED_SINCE};
use http::{HeaderName, HeaderValue, Method, Request};
use tower_outbound_core::{InvalidSetting, RequestBody};

use crate::config::Config;

/// A request extension that overrides what the method and headers say.
///
/// ```
/// use tower_idempotent_retry::Idempotency;
///
/// let search = http::Request::post("https://api.test/search").extension(Idempotency::Safe).body(());
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idempotency {
    /// Running the request twice does no harm.
    Safe,
    /// Never send the request again, even with proof that it was not processed.
    NeverRetry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Eligibility {
    Idempotent,
    Keyed,
    /// Repeating it would fail its own precondition, and report a write that worked as failed.
    ConditionalWrite,
    NotIdempotent,
    Forbidden,
}

impl Eligibility {
    #[inline]
    pub(crate) fn of(request: &Request<RequestBody>, grpc: bool, config: &Config) -> Self {
        match request.extensions().get::<Idempotency>() {
            Some(Idempotency::Safe) => Self::Idempotent,
            Some(Idempotency::NeverRetry) => Self::Forbidden,
            None if matches!(*request.method(), Method::GET | Method::HEAD) => Self::Idempotent,
            None => Self::of_other_method(request, grpc, config),
        }
    }

    fn of_other_method(request: &Request<RequestBody>, grpc: bool, config: &Config) -> Self {
        let (method, headers) = (request.method(), request.headers());
        let is_key = |value: &HeaderValue| !matches!(value.as_bytes().trim_ascii(), b"" | b"\"\"");
        let is_listed = |listed: &String| match listed.strip_suffix('*') {
            Some(service) => request.uri().path().starts_with(service),
            None => request.uri().path() == listed,
        };
        // Going through a request's few names is quicker than hashing each name that is sought.
        let is_keyed =
            |name: &HeaderName| config.key_headers.contains(name) && is_key(&headers[name]);
        let is_condition = |name: &HeaderName| {
            *name == IF_MATCH || *name == IF_NONE_MATCH || *name == IF_UNMODIFIED_SINCE
        };
        if method.is_safe() || (grpc && config.grpc_methods.iter().any(is_listed)) {
            Self::Idempotent
        } else if headers.keys().any(is_keyed) {
            Self::Keyed
        } else if !method.is_idempotent() {
            Self::NotIdempotent
        } else if headers.keys().any(is_condition) {
            Self::ConditionalWrite
        } else {
            Self::Idempotent
        }
    }

    /// Whether the request may go out again when the server may have acted on it.
    pub(crate) fn is_eligible(self) -> bool {
        matches!(self, Self::Idempotent | Self::Keyed)
    }
}

/// Gives an unkeyed write a key of our own, the same for all its attempts. `false` if it has no room.
#[cold]
pub(crate) fn add_generated_key(request: &mut Request<RequestBody>, config: &Config) -> bool {
    let (id, quote) = (uuid::Uuid::new_v4(), if config.quote_keys { "\"" } else { "" });
    let key = HeaderValue::try_from(format!("{quote}{id}{quote}")).expect("a UUID is ASCII");
    config
        .key_headers
        .first()
        .is_some_and(|name| request.headers_mut().try_insert(name, key).is_ok())
}

/// The request path of the gRPC method that a user wrote.
pub(crate) fn grpc_path(method: &str) -> Result<String, InvalidSetting> {
    match method.trim().trim_start_matches('/').split_once('/') {
        Some((service, name)) if !service.is_empty() && !name.is_empty() && !name.contains('/') => {
            Ok(format!("/{service}/{name}"))
        }
        _ => {
            let problem = format!("{method:?} is not of the form package.Service/Method");
            Err(InvalidSetting::new("grpc_methods", problem))
        }
    }
}
