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

/// Runs a fallible `apply` inside a layer's `route` method, which takes an infallible one.
fn for_route<L: Clone, T: Default + PartialEq>(
    layer: L,
    table: &T,
    route: impl FnOnce(L, &mut dyn FnMut(L) -> L) -> L,
    apply: impl Fn(&T, L) -> Result<L, InvalidSetting>,
) -> Result<L, InvalidSetting> {
    // Without an override, the route goes on following changes to the defaults.
    if *table == T::default() {
        return Ok(layer);
    }
    let mut checked = Ok(());
    let layer = route(layer, &mut |own| {
        apply(table, own.clone()).unwrap_or_else(|invalid| {
            checked = Err(invalid);
            own
        })
    });
    checked.map(|()| layer)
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
        let limit = for_route(
            layers.limit,
            &self.limit,
            |all, own| all.route(at(), own),
            LimitSettings::apply,
        );
        let deadline = for_route(
            layers.deadline,
            &self.deadline,
            |all, own| all.route(at(), own),
            DeadlineSettings::apply,
        );
        let retry = for_route(
            layers.retry,
            &self.retry,
            |all, own| all.route(at(), own),
            RetrySettings::apply,
        );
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
