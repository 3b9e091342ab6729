//! The `Server-Timing` response header.

use std::time::Duration;

use http::{HeaderMap, HeaderName};

static SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");

/// Splits at each `separator` outside a quoted string.
fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let (mut quoted, mut escaped) = (false, false);
    let is_separator = move |c| {
        let literal = std::mem::take(&mut escaped);
        escaped = quoted && c == '\\' && !literal;
        quoted ^= c == '"' && !literal;
        c == separator && !quoted
    };
    text.split(is_separator).map(str::trim)
}

fn metric(text: &str) -> Option<(bool, Duration)> {
    let mut parts = split(text, ';');
    let is_total = parts.next()?.eq_ignore_ascii_case("total");
    let mut parameters = parts.filter_map(|parameter| parameter.split_once('='));
    let (_, millis) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("dur"))?;
    let millis: f64 = millis.trim().trim_matches('"').parse().ok()?;
    Some((is_total, Duration::try_from_secs_f64(millis / 1000.0).ok()?))
}

/// The metric called `total`, or else the longest: metrics may overlap, so they cannot be added.
#[inline]
pub(crate) fn server_time(headers: &HeaderMap) -> Option<Duration> {
    let values = headers
        .get_all(&SERVER_TIMING)
        .iter()
        .filter_map(|value| std::str::from_utf8(value.as_bytes()).ok());
    values.flat_map(|value| split(value, ',')).filter_map(metric).max().map(|(_, time)| time)
}
