//! What the layer remembers about each route.

use std::sync::Arc;

use http::Request;
use tower_outbound_core::internal::{Mutex, RecentLatency};
use tower_outbound_core::kit::{Call, PerRoute, RouteBy, RouteState, RouteTable};
use tower_outbound_core::{RequestBody, Route};

use crate::budget::Account;
use crate::config::Config;

#[derive(Debug)]
pub(crate) struct Routes {
    configs: PerRoute<Config>,
    default: Arc<Config>,
    route_by: RouteBy,
    table: RouteTable<RetryRoute>,
}

pub(crate) struct RetryRoute {
    pub(crate) config: Arc<Config>,
    pub(crate) account: Account,
    /// How long its recent calls waited for their head, if they are hedged by a percentile.
    pub(crate) timing: Mutex<RecentLatency<1024>>,
}

impl Routes {
    pub(crate) fn new(configs: PerRoute<Config>, route_by: RouteBy) -> Self {
        let default = Arc::new(configs.default_settings().clone());
        Self { configs, default, route_by, table: RouteTable::default() }
    }

    #[inline]
    pub(crate) fn route_for(&self, call: &Call, request: &Request<RequestBody>) -> Arc<RetryRoute> {
        match self.route_by.custom(request) {
            Some(route) => self.get(&route),
            None => self.get(&call.route(request.uri())),
        }
    }

    #[inline]
    fn get(&self, route: &Route) -> Arc<RetryRoute> {
        self.table.get_or_insert(route, || {
            let own = self.configs.key_of(route).map(|_| Arc::new(self.configs.get(route)));
            let config = own.unwrap_or_else(|| self.default.clone());
            RetryRoute { account: Account::new(config.budget), timing: Mutex::default(), config }
        })
    }
}

impl RouteState for RetryRoute {
    /// A route that owes anything stays, or forgetting it would refill its budget.
    fn is_forgettable(&self) -> bool {
        !self.account.has_debts()
    }
}
