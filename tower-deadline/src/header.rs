//! The headers that carry a budget from one hop to the next.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// The units of `grpc-timeout`, finest first, in nanoseconds.
const GRPC_UNITS: [(char, u64); 6] = [
    ('n', 1),
    ('u', 1_000),
    ('m', 1_000_000),
    ('S', 1_000_000_000),
    ('M', 60_000_000_000),
    ('H', 3_600_000_000_000),
];
const GRPC_MAX: u128 = 99_999_999;

/// A header that holds the time left in whole milliseconds, where zero means no limit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadlineHeader {
    outbound: HeaderName,
    inbound: HeaderName,
}

impl DeadlineHeader {
    /// Envoy's pair: `x-envoy-upstream-rq-timeout-ms` is written, and
    /// `x-envoy-expected-rq-timeout-ms` is read.
    pub fn envoy() -> Self {
        Self {
            outbound: HeaderName::from_static("x-envoy-upstream-rq-timeout-ms"),
            inbound: HeaderName::from_static("x-envoy-expected-rq-timeout-ms"),
        }
    }

    /// A header of your own, written and read under one name.
    pub fn named(name: HeaderName) -> Self {
        Self { outbound: name.clone(), inbound: name }
    }

    pub(crate) fn read(&self, headers: &HeaderMap) -> Option<Duration> {
        shortest(headers, &self.inbound, parse_millis)
    }
}

fn shortest(
    headers: &HeaderMap,
    name: &HeaderName,
    parse: fn(&str) -> Option<Duration>,
) -> Option<Duration> {
    let values = headers.get_all(name).iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).filter_map(|value| parse(value.trim())).min()
}

fn parse_millis(text: &str) -> Option<Duration> {
    Some(Duration::from_millis(text.parse().ok().filter(|millis| *millis > 0)?))
}

/// The units' letter case is part of their meaning: `m` and `M` differ by 60,000 times.
fn parse_grpc(text: &str) -> Option<Duration> {
    let (digits, nanos) =
        GRPC_UNITS.iter().find_map(|(unit, nanos)| Some((text.strip_suffix(*unit)?, nanos)))?;
    let well_formed = digits.len() <= 8 && digits.bytes().all(|digit| digit.is_ascii_digit());
    Duration::from_nanos(*nanos).checked_mul(digits.parse().ok().filter(|_| well_formed)?)
}

pub(crate) fn read_grpc(headers: &HeaderMap) -> Option<Duration> {
    shortest(headers, &GRPC_TIMEOUT, parse_grpc)
}

/// Rounds up, in the finest unit that fits. A timer that the header starts, in tonic's `Channel`
/// or in the server, then cannot fire before ours and report `Cancelled`.
fn format_grpc(left: Duration) -> HeaderValue {
    let counts =
        GRPC_UNITS.iter().map(|(unit, nanos)| (left.as_nanos().div_ceil((*nanos).into()), *unit));
    let (count, unit) =
        counts.into_iter().find(|(count, _)| *count <= GRPC_MAX).unwrap_or((GRPC_MAX, 'H'));
    HeaderValue::try_from(format!("{count}{unit}")).expect("digits and a letter")
}

/// Which headers a layer writes.
#[derive(Clone, Debug)]
pub(crate) struct Propagation {
    pub(crate) grpc: bool,
    pub(crate) header: Option<DeadlineHeader>,
}

impl Propagation {
    pub(crate) fn announce(&self, headers: &mut HeaderMap, left: Duration, grpc: bool) {
        if self.grpc && grpc && read_grpc(headers).is_none_or(|theirs| left < theirs) {
            _ = headers.try_insert(GRPC_TIMEOUT.clone(), format_grpc(left));
        }
        if let Some(DeadlineHeader { outbound: name, .. }) = &self.header
            && shortest(headers, name, parse_millis).is_none_or(|theirs| left < theirs)
        {
            let millis = u64::try_from(left.as_millis()).unwrap_or(u64::MAX).max(1);
            _ = headers.try_insert(name.clone(), millis.into());
        }
    }
}
