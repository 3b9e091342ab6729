use std::sync::Arc;

use tower_outbound_core::{IntoRoute, InvalidSetting};

use crate::circuit::BreakerState;
use crate::policy::{Breaker, Breakers};

/// Reads and overrides the breakers of a [`RouteBreakerLayer`](crate::RouteBreakerLayer) while it
/// is in use.
///
/// Each method takes one route, or one key of `route_by`. It refuses a wildcard, and a route whose
/// breaker is off.
#[derive(Clone, Debug)]
pub struct BreakerHandle(pub(crate) Arc<Breakers>);

impl BreakerHandle {
    /// What the breaker of `route` does with calls now.
    pub fn state(&self, route: impl IntoRoute) -> Result<BreakerState, InvalidSetting> {
        Ok(self.breaker(route)?.lock().state())
    }

    /// Rejects every call to `route`, with no trials, until [`reset`](Self::reset).
    pub fn force_open(&self, route: impl IntoRoute) -> Result<(), InvalidSetting> {
        self.breaker(route).map(|breaker| breaker.lock().force(true))
    }

    /// Lets every call to `route` through, however many fail, until [`reset`](Self::reset).
    pub fn force_closed(&self, route: impl IntoRoute) -> Result<(), InvalidSetting> {
        self.breaker(route).map(|breaker| breaker.lock().force(false))
    }

    /// Closes the breaker of `route`, and has it count failures from nothing.
    pub fn reset(&self, route: impl IntoRoute) -> Result<(), InvalidSetting> {
        self.breaker(route).map(|breaker| breaker.lock().reset())
    }

    /// How many routes have a breaker in memory.
    pub fn route_count(&self) -> usize {
        self.0.table.count()
    }

    fn breaker(&self, route: impl IntoRoute) -> Result<Arc<Breaker>, InvalidSetting> {
        let route = route.into_route()?;
        if route.is_wildcard() {
            let problem = format!("each host below `{route}` has a breaker of its own; name one");
            return Err(InvalidSetting::new("route", problem));
        }
        if !self.0.covers(&route) {
            return Err(InvalidSetting::new("route", "it has no `failure_ratio`, so no breaker"));
        }
        Ok(self.0.table.get_or_insert(&route, Breaker::default))
    }
}
