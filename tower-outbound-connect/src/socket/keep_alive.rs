//! The `Keep-Alive` response header.

use std::time::Duration;

use http::{HeaderMap, HeaderName};

static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

/// How long a socket may lie idle and still be safe to send on: just under the server's timeout,
/// which began before the response had reached us.
pub(super) fn safe_idle_time(headers: &HeaderMap) -> Option<Duration> {
    let timeout = (headers.get_all(&KEEP_ALIVE).iter())
        .filter_map(|value| value.to_str().ok())
        .flat_map(|value| value.split([',', ';']))
        .filter_map(|parameter| parameter.split_once('='))
        .find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    let timeout =
        Duration::try_from_secs_f64(timeout.1.trim().trim_matches('"').parse().ok()?).ok()?;
    let margin = (timeout / 4).min(Duration::from_secs(1));
    Some((timeout - margin).max(Duration::from_millis(10)))
}
