use serde::Deserialize;
use tower_outbound_core::InvalidSetting;
use tower_route_breaker::RouteBreakerLayer;

use super::value::{Plain, Positive, With};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct BreakerSettings {
    failure_ratio: Option<Plain<f64>>,
    window: Option<Positive>,
    min_calls: Option<Plain<u32>>,
    trial_interval: Option<Positive>,
    trials: Option<Plain<u32>>,
    slow_call: Option<Positive>,
    off: Plain<bool>,
}

impl BreakerSettings {
    pub(super) fn apply(
        &self,
        layer: RouteBreakerLayer,
    ) -> Result<RouteBreakerLayer, InvalidSetting> {
        let layer = layer
            .try_with(self.failure_ratio, |it, ratio| it.try_failure_ratio(ratio.0))?
            .try_with(self.window, |it, window| it.try_window(window.0))?
            .try_with(self.min_calls, |it, calls| it.try_min_calls(calls.0))?
            .try_with(self.trial_interval, |it, interval| it.try_trial_interval(interval.0))?
            .try_with(self.trials, |it, trials| it.try_trials(trials.0))?
            .try_with(self.slow_call, |it, limit| it.try_slow_call(limit.0))?;
        Ok(if self.off.0 { layer.off() } else { layer })
    }
}
