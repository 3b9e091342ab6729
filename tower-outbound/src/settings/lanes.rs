//! Lanes, which can have deadline, retry and rate keys of their own.

use std::num::NonZeroUsize;
use std::sync::Arc;

use serde::Deserialize;
use tower_outbound_core::kit::PerRoute;
use tower_outbound_core::{InvalidSetting, Route};
use tower_route_limit::Lane;

use super::deadline::DeadlineSettings;
use super::rate::RateSettings;
use super::retry::RetrySettings;
use super::value::{Plain, Positive, With, given, within};
use crate::OutboundLayer;
use crate::by_lane::Prefixes;
use crate::layer::LaneLayers;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LaneSettings {
    pub(super) name: String,
    pub(super) calls: Plain<NonZeroUsize>,
    path_prefix: String,
    max_queue: Option<Plain<usize>>,
    queue_timeout: Option<Positive>,
    #[serde(default)]
    deadline: DeadlineSettings,
    #[serde(default)]
    retry: RetrySettings,
    #[serde(default)]
    rate: RateSettings,
}

/// The tables that the top of the file, a route and a lane all have.
#[derive(Clone, Copy)]
pub(super) struct Tables<'a>(
    pub(super) &'a DeadlineSettings,
    pub(super) &'a RetrySettings,
    pub(super) &'a RateSettings,
);

impl Tables<'_> {
    fn is_empty(self) -> bool {
        given(self.0).is_none() && given(self.1).is_none() && given(self.2).is_none()
    }

    /// Applies them to `route`, or else to the defaults.
    pub(super) fn apply(
        self,
        layers: LaneLayers,
        route: Option<&Route>,
    ) -> Result<LaneLayers, InvalidSetting> {
        let problem = "is safe only for an upstream that honours keys, so set it under `routes`";
        super::value::require(
            route.is_some() || !self.1.generates_keys(),
            "retry.generate_keys",
            problem,
        )?;
        macro_rules! apply {
            ($layer:expr, $table:expr) => {
                match route {
                    Some(route) => $layer.try_route(route.clone(), |own| $table.apply(own)),
                    None => $table.apply($layer),
                }
            };
        }
        let LaneLayers { deadline, retry, rate } = layers;
        Ok(LaneLayers {
            deadline: deadline
                .try_with(given(self.0), |it, table| apply!(it, table))
                .map_err(within("deadline"))?,
            retry: retry
                .try_with(given(self.1), |it, table| apply!(it, table))
                .map_err(within("retry"))?,
            rate: (rate.try_with(given(self.2), |it, table| {
                apply!(it.unwrap_or_default(), table).map(Some)
            }))
            .map_err(within("rate"))?,
        })
    }
}

impl LaneSettings {
    fn tables(&self) -> Tables<'_> {
        Tables(&self.deadline, &self.retry, &self.rate)
    }

    /// What the limit layer knows of it, but for its size.
    pub(super) fn shape(&self) -> impl PartialEq + '_ {
        (&self.name, &self.path_prefix, self.max_queue, self.queue_timeout)
    }

    pub(super) fn lane(&self) -> Lane {
        Lane::path_prefix(&self.name, self.calls.0.get(), self.path_prefix.trim())
            .with(self.max_queue, |it, waiters| it.max_queue(waiters.0))
            .with(self.queue_timeout, |it, timeout| it.queue_timeout(timeout.0))
    }
}

/// Gives each lane its layers, if any has keys of its own. A lane with no route is on all routes.
pub(super) fn add(
    mut layers: OutboundLayer,
    lanes: &[(Option<Route>, &LaneSettings)],
) -> Result<OutboundLayer, InvalidSetting> {
    (layers.lanes, layers.prefixes) = (Vec::new(), None);
    if lanes.iter().all(|(_, lane)| lane.tables().is_empty()) {
        return Ok(layers);
    }
    let mut prefixes = PerRoute::<Prefixes>::default();
    for (index, (route, lane)) in lanes.iter().enumerate() {
        let own = lane.tables().apply(layers.own.clone(), route.as_ref());
        layers.lanes.push(own.map_err(within(&format!("limit.lanes.{:?}", lane.name)))?);
        let prefix: Arc<str> =
            format!("/{}", lane.path_prefix.trim().trim_start_matches('/')).into();
        let add = move |prefixes: &mut Prefixes| prefixes.push((prefix.clone(), index));
        match route {
            None => prefixes.change(add),
            Some(route) => {
                let mut own = prefixes.for_route(route);
                own.change(add);
                prefixes.set_route(route.clone(), own)?;
            }
        }
    }
    layers.prefixes = Some(Arc::new(prefixes.resolve(|it| it)));
    Ok(layers)
}
