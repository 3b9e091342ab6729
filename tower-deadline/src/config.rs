use std::time::Duration;

use tower_outbound_core::ErrorKind;
use tower_outbound_core::kit::{Expiry, Progress, Received};

use crate::header::Propagation;

/// The settings of one route.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) length: Duration,
    pub(crate) head_only: bool,
    pub(crate) caps: Caps,
    pub(crate) propagation: Propagation,
}

/// Limits on single phases.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Caps {
    pub(crate) queue: Option<Duration>,
    pub(crate) dial: Option<Duration>,
    pub(crate) attempt: Option<Duration>,
    pub(crate) head: Option<Duration>,
    pub(crate) response: Option<Duration>,
    pub(crate) idle: Option<Duration>,
}

impl Config {
    pub(crate) fn new(length: Duration) -> Self {
        let propagation = Propagation { grpc: true, header: None };
        Self { length, head_only: false, caps: Caps::default(), propagation }
    }

    /// The first cap that an attempt will hit if it stays as it is.
    pub(crate) fn next_cap(&self, now: &Progress) -> Option<(Expiry, ErrorKind)> {
        let caps = self.caps;
        let is_capped = now.received == Received::Nothing || !self.head_only;
        let running = [
            (caps.queue, now.queued_since, ErrorKind::QueueTimeout),
            (caps.dial, now.connecting_since, ErrorKind::ConnectTimeout),
            (caps.attempt, now.sent_since.filter(|_| is_capped), ErrorKind::AttemptTimeout),
            (caps.head, now.exchanging_since, ErrorKind::AttemptTimeout),
            (caps.response, now.awaiting_head_since, ErrorKind::AttemptTimeout),
            (caps.idle, now.reader_waiting_since, ErrorKind::IdleTimeout),
            (caps.idle, now.upload_stalled_since, ErrorKind::IdleTimeout),
        ];
        running
            .into_iter()
            .filter_map(|(cap, since, kind)| Some((Expiry::new(since?, cap?), kind)))
            .min()
    }
}
