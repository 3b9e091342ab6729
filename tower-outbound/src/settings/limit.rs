use std::num::NonZeroUsize;

use serde::Deserialize;
use tower_outbound_core::InvalidSetting;
use tower_route_limit::{Adaptive, Fairness, Lane, RouteLimitLayer};

use super::value::{Positive, With, require};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct LimitSettings {
    calls: Option<NonZeroUsize>,
    fairness: Option<String>,
    max_queue: Option<usize>,
    queue_timeout: Option<Positive>,
    shed: Option<bool>,
    release_at_head: Option<bool>,
    read_ahead: Option<u32>,
    idle_timeout: Option<Positive>,
    max_age: Option<Positive>,
    total_calls: Option<NonZeroUsize>,
    total_sockets: Option<NonZeroUsize>,
    total_idle_sockets: Option<NonZeroUsize>,
    adaptive: Option<AdaptiveSettings>,
    lanes: Vec<LaneSettings>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct AdaptiveSettings {
    min: usize,
    max: usize,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct LaneSettings {
    name: String,
    calls: NonZeroUsize,
    path_prefix: String,
    max_queue: Option<usize>,
    queue_timeout: Option<Positive>,
}

fn fairness(text: &str) -> Result<Fairness, InvalidSetting> {
    match &*text.trim().to_ascii_lowercase() {
        "fair" => Ok(Fairness::Fair),
        "unfair" => Ok(Fairness::Unfair),
        _ => Err(InvalidSetting::new(
            "fairness",
            format!("{text:?} is neither \"fair\" nor \"unfair\""),
        )),
    }
}

impl LimitSettings {
    pub(super) fn require_no_totals(&self) -> Result<(), InvalidSetting> {
        let problem = "applies to all routes, so set it in the top `limit` table";
        require(self.total_calls.is_none(), "total_calls", problem)?;
        require(self.total_idle_sockets.is_none(), "total_idle_sockets", problem)?;
        require(self.total_sockets.is_none(), "total_sockets", problem)
    }

    pub(super) fn apply(&self, layer: RouteLimitLayer) -> Result<RouteLimitLayer, InvalidSetting> {
        let can_wait = self.max_queue != Some(0);
        require(
            can_wait || self.queue_timeout.is_none(),
            "queue_timeout",
            "means nothing with `max_queue = 0`",
        )?;
        let within_total = self.total_calls.is_none() || self.calls <= self.total_calls;
        require(within_total, "calls", "is greater than `total_calls`")?;

        let layer = layer
            .with(self.calls, |it, calls| it.limit(calls.get()))
            .try_with(self.fairness.as_deref(), |it, text| Ok(it.fairness(fairness(text)?)))?
            .with(self.max_queue, RouteLimitLayer::max_queue)
            .with(self.queue_timeout, |it, timeout| it.queue_timeout(timeout.0))
            .with(self.shed, RouteLimitLayer::shed)
            .with(self.release_at_head, RouteLimitLayer::release_at_head)
            .with(self.read_ahead, RouteLimitLayer::read_ahead)
            .with(self.idle_timeout, |it, timeout| it.idle_timeout(timeout.0))
            .with(self.max_age, |it, age| it.max_age(age.0))
            .with(self.total_calls, |it, calls| it.total_calls(calls.get()))
            .with(self.total_sockets, |it, sockets| it.total_sockets(sockets.get()))
            .with(self.total_idle_sockets, |it, sockets| it.total_idle_sockets(sockets.get()))
            .try_with(self.adaptive, |it, AdaptiveSettings { min, max }| {
                let adaptive = Adaptive::try_new(min, max)?;
                let starts_within =
                    self.calls.is_none_or(|calls| (min..=max).contains(&calls.get()));
                require(starts_within, "calls", "is outside the bounds of `adaptive`")?;
                Ok(it.adaptive(adaptive))
            })?;
        self.lanes.iter().try_fold(layer, |layer, lane| {
            layer.try_lane(
                Lane::path_prefix(&lane.name, lane.calls.get(), lane.path_prefix.trim())
                    .with(lane.max_queue, Lane::max_queue)
                    .with(lane.queue_timeout, |it, timeout| it.queue_timeout(timeout.0)),
            )
        })
    }
}
