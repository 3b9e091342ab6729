//! What a server says about when to come back.

use std::num::IntErrorKind;
use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::{DATE, RETRY_AFTER};

use crate::policy::Answer;

/// What a server says about when to come back, ordered from the most lenient to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pushback {
    /// Nothing, or nothing readable.
    None,
    /// `Retry-After`
    AtLeast(Duration),
    /// `grpc-retry-pushback-ms`
    Exactly(Duration),
    /// A `grpc-retry-pushback-ms` that is negative or unreadable, which means not to retry.
    Never,
}

impl Pushback {
    /// Reads the headers of `answer`, whatever its status. `grpc` says whether the call is gRPC.
    pub fn of(answer: &Answer, grpc: bool) -> Self {
        let Ok(headers) = answer.as_ref().map(http::Response::headers) else { return Self::None };
        if let Some(value) = headers.get("grpc-retry-pushback-ms").filter(|_| grpc) {
            let millis = value.to_str().ok().and_then(|text| text.trim().parse().ok());
            return millis
                .map_or(Self::Never, |millis| Self::Exactly(Duration::from_millis(millis)));
        }
        let values = headers.get_all(RETRY_AFTER).iter().filter_map(|value| value.to_str().ok());
        values
            .filter_map(|text| retry_after(text.trim(), headers))
            .max()
            .map_or(Self::None, Self::AtLeast)
    }
}

fn retry_after(text: &str, headers: &HeaderMap) -> Option<Duration> {
    match text.parse::<u64>() {
        Ok(seconds) => return Some(Duration::from_secs(seconds)),
        Err(error) if *error.kind() == IntErrorKind::PosOverflow => return Some(Duration::MAX),
        Err(_) => {}
    }
    // Some servers send fractions, and ignoring one would mean coming back too early.
    if text.contains('.')
        && let Ok(seconds) = text.parse()
    {
        return Duration::try_from_secs_f64(seconds).ok();
    }
    let at = httpdate::parse_http_date(text).ok()?;
    // The date is on the server's clock, which may not be ours.
    let server_now = headers
        .get(DATE)
        .and_then(|date| httpdate::parse_http_date(date.to_str().ok()?.trim()).ok());
    Some(at.duration_since(server_now.unwrap_or_else(SystemTime::now)).unwrap_or_default())
}
