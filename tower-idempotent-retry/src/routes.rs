//! What the layer remembers about each route.

use std::sync::Arc;

use http::Request;
use tower_outbound_core::RequestBody;
use tower_outbound_core::internal::{Call, Handle, PerRoute, RouteBy, RouteState, RouteTable};

use crate::budget::Account;
use crate::config::Config;
use crate::hedge::Timing;

#[derive(Debug)]
pub(crate) struct Routes {
    configs: PerRoute<Arc<Config>>,
    route_by: RouteBy,
    table: RouteTable<RetryRoute>,
}

pub(crate) struct RetryRoute {
    pub(crate) config: Arc<Config>,
    pub(crate) account: Account,
    pub(crate) timing: Timing,
}

impl Routes {
    pub(crate) fn new(configs: &PerRoute<Config>, route_by: RouteBy) -> Self {
        Self {
            configs: configs.map(|config| Arc::new(config.clone())),
            route_by,
            table: RouteTable::default(),
        }
    }

    #[inline]
    pub(crate) fn route_for(
        &self,
        call: &Call,
        request: &Request<RequestBody>,
    ) -> Arc<Handle<RetryRoute>> {
        let custom = self.route_by.custom(request);
        let route = custom.as_ref().unwrap_or(call.route());
        let make = || {
            let config = self.configs.get(route).clone();
            RetryRoute { account: Account::new(config.budget), timing: Timing::default(), config }
        };
        self.table.handle(route, || self.table.get_or_insert(route, make))
    }
}

impl RouteState for RetryRoute {
    /// A route that owes anything stays, or forgetting it would refill its budget.
    fn is_forgettable(&self) -> bool {
        !self.account.has_debts()
    }
}
