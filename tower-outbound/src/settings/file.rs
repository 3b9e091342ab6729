//! The whole file, and applying it to the layers.

use std::collections::{BTreeMap, HashSet};
use std::net::SocketAddr;

use serde::Deserialize;
use tower_outbound_core::{InvalidSetting, Route};
use tower_outbound_pool::PoolBuilder;

use super::breaker::BreakerSettings;
use super::deadline::DeadlineSettings;
use super::lanes::{self, Tables};
use super::limit::LimitSettings;
use super::pool::PoolSettings;
use super::rate::RateSettings;
use super::retry::RetrySettings;
use super::value::{Plain, Positive, With, given, require, within};
use crate::OutboundLayer;

/// The settings of a client, as serde reads them from any format. Every key is optional.
///
/// ```
/// let settings: tower_outbound::Settings = toml::from_str(r#"
///     deadline.timeout = "2s"
///     limit.calls = 20
///
///     [routes."https://*.reports.test"]
///     deadline.timeout = "1min"
///     rate = { calls = 7, per = "1s" }
/// "#)?;
/// let client = tower_outbound::Client::builder().settings(&settings)?.build();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The tables are `deadline`, `limit`, `retry`, `breaker`, `rate`, `pool` and `metrics`. Their keys
/// are named after the layers' methods, but for `limit.calls`, `rate.calls` and `rate.per`. A table
/// under `routes` takes the first five, `addresses` and `expect_http2`. Each of `limit.lanes` has a
/// `name`, `calls` and `path_prefix`, and can have `deadline`, `retry` and `rate` tables.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub(super) deadline: DeadlineSettings,
    pub(super) limit: LimitSettings,
    pub(super) retry: RetrySettings,
    pub(super) breaker: BreakerSettings,
    pub(super) rate: RateSettings,
    pub(super) pool: PoolSettings,
    pub(super) metrics: MetricsSettings,
    routes: BTreeMap<String, RouteSettings>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RouteSettings {
    pub(super) deadline: DeadlineSettings,
    pub(super) limit: LimitSettings,
    pub(super) retry: RetrySettings,
    pub(super) breaker: BreakerSettings,
    pub(super) rate: RateSettings,
    pub(super) addresses: Option<Vec<SocketAddr>>,
    pub(super) expect_http2: Plain<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct MetricsSettings {
    window: Option<Positive>,
    max_routes: Option<Plain<usize>>,
    max_labelled_routes: Option<Plain<usize>>,
    slow_threshold: Option<Positive>,
}

pub(super) fn table_of(route: &Route) -> String {
    format!("routes.\"{route}\"")
}

impl Settings {
    pub(super) fn routes(&self) -> Result<Vec<(Route, &RouteSettings)>, InvalidSetting> {
        let mut seen = HashSet::new();
        let routes = self.routes.iter().map(|(name, own)| {
            let route: Route = name.parse()?;
            require(
                seen.insert(route.clone()),
                &table_of(&route),
                "is given twice, in different spellings",
            )?;
            Ok((route, own))
        });
        routes.collect()
    }

    pub(super) fn apply(&self, mut layers: OutboundLayer) -> Result<OutboundLayer, InvalidSetting> {
        let metrics = &self.metrics;
        layers.own = Tables(&self.deadline, &self.retry, &self.rate).apply(layers.own, None)?;
        layers.limit = self.limit.apply(layers.limit).map_err(within("limit"))?;
        let breaker = layers.breaker.try_with(given(&self.breaker), |it, table| {
            table.apply(it.unwrap_or_default()).map(Some)
        });
        layers.breaker = breaker.map_err(within("breaker"))?;
        layers.metrics = (layers.metrics)
            .with(metrics.window, |it, window| it.window(window.0))
            .with(metrics.max_routes, |it, routes| it.max_routes(routes.0))
            .with(metrics.max_labelled_routes, |it, routes| it.max_labelled_routes(routes.0))
            .with(metrics.slow_threshold, |it, threshold| it.slow_threshold(threshold.0));
        for (route, own) in self.routes()? {
            layers = own.apply(layers, &route).map_err(within(&table_of(&route)))?;
        }
        Ok(layers)
    }

    /// `None` if it has no setting for the pool.
    pub(super) fn apply_to_pool(
        &self,
        pool: PoolBuilder,
    ) -> Result<Option<PoolBuilder>, InvalidSetting> {
        let (mut pool, mut is_set) = (self.pool.apply(pool), given(&self.pool).is_some());
        for (route, addresses) in self
            .routes()?
            .into_iter()
            .filter_map(|(route, own)| Some((route, own.addresses.clone()?)))
        {
            (pool, is_set) = (
                pool.try_addresses(route.clone(), addresses).map_err(within(&table_of(&route)))?,
                true,
            );
        }
        Ok(is_set.then_some(pool))
    }

    pub(super) fn add_lanes(
        all: &[Self],
        layers: OutboundLayer,
    ) -> Result<OutboundLayer, InvalidSetting> {
        let mut found = Vec::new();
        for settings in all {
            found.extend(settings.limit.lanes.iter().map(|lane| (None, lane)));
            for (route, own) in settings.routes()? {
                found.extend(own.limit.lanes.iter().map(|lane| (Some(route.clone()), lane)));
            }
        }
        lanes::add(layers, &found)
    }
}

impl RouteSettings {
    fn apply(
        &self,
        mut layers: OutboundLayer,
        route: &Route,
    ) -> Result<OutboundLayer, InvalidSetting> {
        self.limit.require_no_totals().map_err(within("limit"))?;
        layers.own =
            Tables(&self.deadline, &self.retry, &self.rate).apply(layers.own, Some(route))?;
        let limit = layers.limit.try_with(given(&self.limit), |all, own| {
            all.try_route(route.clone(), |it| own.apply(it))
        });
        layers.limit = limit.map_err(within("limit"))?;
        let breaker = layers.breaker.try_with(given(&self.breaker), |all, own| {
            all.unwrap_or_default().try_route(route.clone(), |it| own.apply(it)).map(Some)
        });
        layers.breaker = breaker.map_err(within("breaker"))?;
        if self.expect_http2.0 {
            require(!route.is_wildcard(), "expect_http2", "needs a route with one host")?;
            layers.metrics = layers.metrics.try_expect_http2(route.clone())?;
        }
        Ok(layers)
    }
}
