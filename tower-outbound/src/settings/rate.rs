use std::num::NonZeroU32;
use std::time::Duration;

use serde::Deserialize;
use tower_outbound_core::InvalidSetting;
use tower_route_rate::RouteRateLayer;

use super::value::{Plain, Positive, Time, With, require};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RateSettings {
    calls: Option<Plain<NonZeroU32>>,
    per: Option<Positive>,
    burst: Option<Plain<u32>>,
    adaptive: Option<Plain<bool>>,
    max_queue: Option<Plain<usize>>,
    max_pause: Option<Time>,
    off: Plain<bool>,
}

impl RateSettings {
    pub(super) fn apply(&self, layer: RouteRateLayer) -> Result<RouteRateLayer, InvalidSetting> {
        require(self.per.is_none() || self.calls.is_some(), "per", "needs `calls` beside it")?;
        let per = self.per.map_or(Duration::from_secs(1), |per| per.0);
        let layer = layer
            .try_with(self.calls, |it, calls| it.try_rate(calls.0.get(), per))?
            .try_with(self.burst, |it, burst| it.try_burst(burst.0))?
            .with(self.adaptive, |it, adaptive| it.adaptive(adaptive.0))
            .with(self.max_queue, |it, calls| it.max_queue(calls.0))
            .with(self.max_pause, |it, pause| it.max_pause(pause.0));
        Ok(if self.off.0 { layer.off() } else { layer })
    }
}
