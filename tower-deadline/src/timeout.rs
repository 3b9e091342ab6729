use std::time::Duration;

/// A request extension that replaces the layer's default for one call, longer or shorter.
///
/// It never outlasts an inherited [`Deadline`](crate::Deadline).
///
/// ```
/// # use std::time::Duration;
/// use tower_deadline::Timeout;
///
/// let mut report = http::Request::new(());
/// report.extensions_mut().insert(Timeout::total(Duration::from_secs(120)));
///
/// let mut events = http::Request::new(());
/// events.extensions_mut().insert(Timeout::head_only().idle(Duration::from_secs(15)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Timeout {
    pub(crate) length: Option<Duration>,
    pub(crate) head_only: bool,
    pub(crate) idle: Option<Duration>,
}

impl Timeout {
    /// The whole call, body included, has `length`.
    pub fn total(length: Duration) -> Self {
        Self { length: Some(length), head_only: false, idle: None }
    }

    /// The layer's deadline ends at the response head, and the body may take as long as it likes.
    pub fn head_only() -> Self {
        Self { length: None, head_only: true, idle: None }
    }

    /// Like [`head_only`](Self::head_only), with `length` for the head.
    pub fn head_within(length: Duration) -> Self {
        Self { length: Some(length), ..Self::head_only() }
    }

    /// Fails the call if its reader waits this long for a frame, or its upload for the peer.
    pub fn idle(self, limit: Duration) -> Self {
        Self { idle: Some(limit), ..self }
    }
}
