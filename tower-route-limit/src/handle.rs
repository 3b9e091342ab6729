use std::sync::Arc;

use tower_outbound_core::kit::nonzero;
use tower_outbound_core::{IntoRoute, InvalidSetting};

use crate::config::Usage;
use crate::routes::Routes;

/// Reads and changes the limits of a [`RouteLimitLayer`](crate::RouteLimitLayer) at run time.
///
/// Raising a limit admits waiting calls at once. Lowering it cuts no call: the route drains to the
/// new limit, and its spare sockets close.
#[derive(Clone, Debug)]
pub struct LimitHandle {
    routes: Arc<Routes>,
}

impl LimitHandle {
    pub(crate) fn new(routes: Arc<Routes>) -> Self {
        Self { routes }
    }

    /// Sets the limit of every route that has no settings or limit of its own.
    pub fn set_limit(&self, limit: usize) -> Result<(), InvalidSetting> {
        let limit = nonzero("limit", limit)?;
        self.routes.change_limits(|limits| limits.default = Some(limit));
        Ok(())
    }

    /// Sets the limit of one route.
    pub fn set_route_limit(
        &self,
        route: impl IntoRoute,
        limit: usize,
    ) -> Result<(), InvalidSetting> {
        let (route, limit) = (route.into_route()?, nonzero("limit", limit)?);
        self.routes.change_limits(|limits| _ = limits.routes.insert(route, limit));
        Ok(())
    }

    /// Sets the limit of the lane called `name`, on every route that has it.
    pub fn set_lane_limit(&self, name: &str, limit: usize) -> Result<(), InvalidSetting> {
        let limit = nonzero("lane limit", limit)?;
        let unknown = || InvalidSetting::new("lane", format!("there is no lane {name:?}"));
        let name = self.routes.lane_named(name).ok_or_else(unknown)?;
        self.routes.change_limits(|limits| _ = limits.lanes.insert(name, limit));
        Ok(())
    }

    /// Changes the total that was set with [`total_calls`](crate::RouteLimitLayer::total_calls).
    pub fn set_total_calls(&self, limit: usize) -> Result<(), InvalidSetting> {
        let unset = || {
            InvalidSetting::new("total_calls", "can change only if the layer was built with one")
        };
        self.routes
            .shared_gate
            .as_ref()
            .ok_or_else(unset)?
            .set_total(nonzero("total_calls", limit)?);
        Ok(())
    }

    /// How full `route` is.
    pub fn usage(&self, route: impl IntoRoute) -> Result<Usage, InvalidSetting> {
        Ok(self.routes.usage(&route.into_route()?))
    }

    /// How many routes the layer remembers. Idle ones are forgotten once there are a few hundred.
    pub fn route_count(&self) -> usize {
        self.routes.count()
    }
}
