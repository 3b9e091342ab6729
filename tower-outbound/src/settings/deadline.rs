use serde::Deserialize;
use tower_deadline::{DeadlineHeader, DeadlineLayer};
use tower_outbound_core::InvalidSetting;

use super::value::{Header, Plain, Positive, With, require};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct DeadlineSettings {
    timeout: Option<Positive>,
    head_only: Option<Plain<bool>>,
    queue_timeout: Option<Positive>,
    dial_timeout: Option<Positive>,
    attempt_timeout: Option<Positive>,
    head_timeout: Option<Positive>,
    response_timeout: Option<Positive>,
    idle_timeout: Option<Positive>,
    propagate_grpc: Option<Plain<bool>>,
    propagate: Option<Header>,
}

impl DeadlineSettings {
    pub(super) fn apply(&self, layer: DeadlineLayer) -> Result<DeadlineLayer, InvalidSetting> {
        let caps = [
            ("queue_timeout", self.queue_timeout),
            ("attempt_timeout", self.attempt_timeout),
            ("head_timeout", self.head_timeout),
            ("response_timeout", self.response_timeout),
        ];
        for (name, cap) in caps {
            require(
                self.timeout.is_none() || cap <= self.timeout,
                name,
                "is longer than `timeout`, so it could never apply",
            )?;
        }
        let header = self.propagate.clone().map(|Header(name)| match name.as_str() {
            "envoy" => DeadlineHeader::envoy(),
            _ => DeadlineHeader::named(name),
        });
        Ok(layer
            .with(self.timeout, |it, timeout| it.timeout(timeout.0))
            .with(self.head_only, |it, value| it.head_only(value.0))
            .with(self.queue_timeout, |it, cap| it.queue_timeout(cap.0))
            .with(self.dial_timeout, |it, cap| it.dial_timeout(cap.0))
            .with(self.attempt_timeout, |it, cap| it.attempt_timeout(cap.0))
            .with(self.head_timeout, |it, cap| it.head_timeout(cap.0))
            .with(self.response_timeout, |it, cap| it.response_timeout(cap.0))
            .with(self.idle_timeout, |it, cap| it.idle_timeout(cap.0))
            .with(self.propagate_grpc, |it, value| it.propagate_grpc(value.0))
            .with(header, DeadlineLayer::propagate))
    }
}
