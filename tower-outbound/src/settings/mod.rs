//! Settings from a file.

mod deadline;
mod limit;
mod retry;
mod value;

use std::collections::{BTreeMap, HashSet};

use serde::Deserialize;
use tower_outbound_core::{InvalidSetting, Route};

use crate::{ClientBuilder, OutboundLayer};
use deadline::DeadlineSettings;
use limit::LimitSettings;
use retry::RetrySettings;
use value::{Positive, With, require};

/// The settings of a client, as serde reads them from any format. Every key is optional.
///
/// ```
/// let settings: tower_outbound::Settings = toml::from_str(r#"
///     deadline.timeout = "2s"
///     limit.calls = 20
///
///     [routes."https://reports.test"]
///     deadline.timeout = "1min"
///     retry.attempts = 1
/// "#)?;
/// let client = tower_outbound::Client::builder().settings(&settings)?.build();
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// The keys are named after the layers' methods; `docs/settings.md` in the repository lists them.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    deadline: DeadlineSettings,
    limit: LimitSettings,
    retry: RetrySettings,
    metrics: MetricsSettings,
    routes: BTreeMap<String, RouteSettings>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct RouteSettings {
    deadline: DeadlineSettings,
    limit: LimitSettings,
    retry: RetrySettings,
    expect_http2: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct MetricsSettings {
    window: Option<Positive>,
    max_routes: Option<usize>,
    max_labelled_routes: Option<usize>,
    slow_threshold: Option<Positive>,
}

impl ClientBuilder {
    /// Applies `settings` on top of those made so far. Fails if one cannot work or two contradict
    /// each other, and names it.
    pub fn settings(mut self, settings: &Settings) -> Result<Self, InvalidSetting> {
        self.layers = settings.apply(self.layers)?;
        Ok(self)
    }
}

fn within(table: &str) -> impl Fn(InvalidSetting) -> InvalidSetting {
    move |invalid| invalid.within(table)
}

/// A table, unless it is empty.
fn given<T: Default + PartialEq>(table: &T) -> Option<&T> {
    Some(table).filter(|table| **table != T::default())
}

impl Settings {
    fn apply(&self, layers: OutboundLayer) -> Result<OutboundLayer, InvalidSetting> {
        let only_per_route =
            "is safe only for an upstream that honours keys, so set it under `routes`";
        require(!self.retry.generates_keys(), "retry.generate_keys", only_per_route)?;
        let metrics = &self.metrics;
        let mut layers = OutboundLayer {
            deadline: self.deadline.apply(layers.deadline).map_err(within("deadline"))?,
            limit: self.limit.apply(layers.limit).map_err(within("limit"))?,
            retry: self.retry.apply(layers.retry).map_err(within("retry"))?,
            metrics: (layers.metrics)
                .with(metrics.window, |it, window| it.window(window.0))
                .with(metrics.max_routes, |it, routes| it.max_routes(routes))
                .with(metrics.max_labelled_routes, |it, routes| it.max_labelled_routes(routes))
                .with(metrics.slow_threshold, |it, threshold| it.slow_threshold(threshold.0)),
        };
        let mut seen = HashSet::new();
        for (name, own) in &self.routes {
            let route: Route = name.parse()?;
            let table = format!("routes.\"{route}\"");
            require(seen.insert(route.clone()), &table, "is given twice, in different spellings")?;
            layers = own.apply(layers, route).map_err(within(&table))?;
        }
        Ok(layers)
    }
}

impl RouteSettings {
    fn apply(&self, layers: OutboundLayer, route: Route) -> Result<OutboundLayer, InvalidSetting> {
        self.limit.require_no_totals().map_err(within("limit"))?;
        let at = || route.clone();
        let limit = (layers.limit)
            .try_with(given(&self.limit), |all, own| all.try_route(at(), |it| own.apply(it)));
        let deadline = (layers.deadline)
            .try_with(given(&self.deadline), |all, own| all.try_route(at(), |it| own.apply(it)));
        let retry = (layers.retry)
            .try_with(given(&self.retry), |all, own| all.try_route(at(), |it| own.apply(it)));
        Ok(OutboundLayer {
            deadline: deadline.map_err(within("deadline"))?,
            limit: limit.map_err(within("limit"))?,
            retry: retry.map_err(within("retry"))?,
            metrics: layers
                .metrics
                .with(self.expect_http2.then(at), |it, route| it.expect_http2(route)),
        })
    }
}
