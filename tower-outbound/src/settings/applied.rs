//! What a client remembers of its settings, so that it can take new ones while it runs.

use std::collections::BTreeMap;

use tower_outbound_core::{InvalidSetting, Route};

use super::file::{RouteSettings, Settings, table_of};
use super::limit::LimitChange;
use super::value::{given, require, within};
use crate::{ClientBuilder, OutboundLayer};

const NEEDS_NEW_CLIENT: &str = "cannot change while the client runs";

#[derive(Clone, Default)]
pub(crate) struct Applied {
    /// A reload replaces the last.
    all: Vec<Settings>,
    /// The layers as they were before that.
    base: Option<OutboundLayer>,
    changed_since: Vec<&'static str>,
}

impl ClientBuilder {
    /// Applies `settings` on top of those made so far. Fails if one cannot work or two contradict
    /// each other, and names it.
    pub fn settings(mut self, settings: &Settings) -> Result<Self, InvalidSetting> {
        (self.applied.base, self.applied.changed_since) = (Some(self.layers.clone()), Vec::new());
        self.applied.all.push(settings.clone());
        self.layers = settings.apply(self.layers)?;
        _ = self.applied.with_lanes(self.layers.clone())?;
        Ok(match settings.apply_to_pool(self.pool.clone())? {
            Some(pool) => self.pool(|_| pool),
            None => self,
        })
    }
}

/// One table of each route that has it.
fn of_routes<'a, T: Default + PartialEq>(
    routes: &[(Route, &'a RouteSettings)],
    table: fn(&RouteSettings) -> &T,
) -> BTreeMap<String, &'a T> {
    routes.iter().filter_map(|(route, own)| Some((route.to_string(), given(table(own))?))).collect()
}

impl Applied {
    pub(crate) fn changed_in_code(&mut self, table: &'static str) {
        self.changed_since.extend(self.base.is_some().then_some(table));
    }

    pub(crate) fn with_lanes(
        &self,
        layers: OutboundLayer,
    ) -> Result<OutboundLayer, InvalidSetting> {
        Settings::add_lanes(&self.all, layers)
    }

    /// The layers that replace `current`. A layer whose keys have not changed keeps its state. The
    /// limits are changed in place, and only once nothing can fail any more.
    pub(crate) fn reload(
        &mut self,
        current: &OutboundLayer,
        new: &Settings,
    ) -> Result<OutboundLayer, InvalidSetting> {
        let base = self.base.clone().unwrap_or_else(|| current.clone());
        let (old, earlier) = self
            .all
            .split_last()
            .map_or_else(Default::default, |(old, earlier)| (old.clone(), earlier));
        let (old_routes, new_routes) = (old.routes()?, new.routes()?);
        macro_rules! is_same {
            ($table:ident) => {
                of_routes(&old_routes, |it| &it.$table) == of_routes(&new_routes, |it| &it.$table)
            };
        }
        require(old.pool == new.pool, "pool", NEEDS_NEW_CLIENT)?;
        require(old.metrics == new.metrics, "metrics", NEEDS_NEW_CLIENT)?;
        require(is_same!(addresses), "addresses", NEEDS_NEW_CLIENT)?;
        require(is_same!(expect_http2), "expect_http2", NEEDS_NEW_CLIENT)?;

        // The limit and the metrics of these are only made to check their keys.
        let (fresh, mut layers) = (OutboundLayer::new(), current.clone());
        let made = new.apply(OutboundLayer {
            metrics: fresh.metrics,
            limit: fresh.limit,
            ..base.clone()
        })?;
        macro_rules! replace {
            ($table:ident, $($layer:ident).+) => {
                if old.$table != new.$table || !is_same!($table) {
                    let problem = "was also set in code after `settings`, which a reload would undo";
                    require(!self.changed_since.contains(&stringify!($table)), stringify!($table), problem)?;
                    layers.$($layer).+ = made.$($layer).+;
                }
            };
        }
        replace!(deadline, own.deadline);
        replace!(retry, own.retry);
        replace!(rate, own.rate);
        replace!(breaker, breaker);
        let all = [earlier, std::slice::from_ref(new)].concat();
        let layers = Settings::add_lanes(&all, layers)?;

        let mut changes = old.limit.changes_to(&new.limit, None).map_err(within("limit"))?;
        for (route, _) in old_routes.iter().chain(&new_routes) {
            let own = |routes: &[(Route, &RouteSettings)]| {
                routes
                    .iter()
                    .find(|(other, _)| other == route)
                    .and_then(|(_, own)| given(&own.limit))
                    .cloned()
            };
            let invalid = |it: InvalidSetting| it.within("limit").within(&table_of(route));
            let (before, after) = match (own(&old_routes), own(&new_routes)) {
                (None, None) => continue,
                (None, Some(_)) if route.is_wildcard() => {
                    return Err(invalid(InvalidSetting::new("calls", NEEDS_NEW_CLIENT)));
                }
                (None, Some(after)) => (Default::default(), after),
                (Some(before), after) => (
                    before.with_calls_of(&old.limit),
                    after.unwrap_or_default().with_calls_of(&new.limit),
                ),
            };
            changes.extend(before.changes_to(&after, Some(route)).map_err(invalid)?);
        }
        let limits = layers.limits();
        changes.into_iter().try_for_each(|change| match change {
            LimitChange::Calls(None, calls) => limits.set_limit(calls),
            LimitChange::Calls(Some(route), calls) => limits.set_route_limit(route, calls),
            LimitChange::Lane(name, calls) => limits.set_lane_limit(&name, calls),
            LimitChange::Total(calls) => limits.set_total_calls(calls),
        })?;
        (self.all, self.base) = (all, Some(base));
        Ok(layers)
    }
}
