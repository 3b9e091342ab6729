//! What the layer remembers about each route.

use std::sync::Arc;

use http::{Request, StatusCode};
use tower_outbound_core::internal::{
    Call, Found, PerRoute, RouteBy, RouteState, RouteTable, Sites,
};
use tower_outbound_core::{RequestBody, Route};

use crate::budget::Account;
use crate::config::Config;
use crate::hedge::Timing;

#[derive(Debug)]
pub(crate) struct Routes {
    configs: PerRoute<Arc<Config>>,
    route_by: RouteBy,
    table: RouteTable<RetryRoute>,
    pub(crate) sites: Sites,
}

pub(crate) struct RetryRoute {
    pub(crate) config: Arc<Config>,
    pub(crate) account: Account,
    pub(crate) timing: Timing,
    /// No setting makes a plain success anything but final.
    pub(crate) accepts_success: bool,
}

impl Routes {
    pub(crate) fn new(configs: &PerRoute<Config>, route_by: RouteBy) -> Self {
        Self {
            configs: configs.map(|config| Arc::new(config.clone())),
            route_by,
            table: RouteTable::default(),
            sites: Sites::default(),
        }
    }

    #[inline]
    pub(crate) fn route_for<'a>(
        &self,
        call: &'a Call,
        request: &Request<RequestBody>,
    ) -> Found<'a, RetryRoute> {
        match self.route_by.custom(request) {
            None => self.of_origin(call),
            Some(route) => Found::Own(self.get(&route)),
        }
    }

    #[inline]
    pub(crate) fn of_origin<'a>(&self, call: &'a Call) -> Found<'a, RetryRoute> {
        let find = || self.get(call.route());
        Found::new(call.site().retry(&self.table, find), find)
    }

    pub(crate) fn get(&self, route: &Route) -> Arc<RetryRoute> {
        self.table.get_or_insert(route, || {
            let config = self.configs.get(route).clone();
            let accepts_success = config.classifier.is_none()
                && config.response_buffer == 0
                && !config.statuses.iter().any(StatusCode::is_success);
            RetryRoute {
                accepts_success,
                account: Account::new(config.budget),
                timing: Timing::default(),
                config,
            }
        })
    }
}

impl RouteState for RetryRoute {
    /// A route that owes anything stays, or forgetting it would refill its budget.
    fn is_forgettable(&self) -> bool {
        !self.account.has_debts()
    }
}
