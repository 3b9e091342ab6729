//! From a layer's settings and a request's own, the time that one call has.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::Request;
use tower_outbound_connect::internal::DialTimeout;
use tower_outbound_connect::{ADAPTER, SOCKET_ADAPTER};
use tower_outbound_core::kit::{
    self, Action, Alarms, Budget, Call, Expiry, Moment, PerRoute, Policy, PolicyService,
};
use tower_outbound_core::transport::Adapter;
use tower_outbound_core::{ErrorKind, Phase, RequestBody, Route};

use crate::config::Config;
use crate::deadline::Deadline;
use crate::enforce::Enforcer;
use crate::header;
use crate::timeout::Timeout;

/// The service made by [`DeadlineLayer`](crate::DeadlineLayer).
///
/// It is always ready: the clock starts in `call`, and covers the inner service's readiness.
pub type DeadlineService<S> = PolicyService<Deadlines, S>;

/// The future of [`DeadlineService`].
pub type ResponseFuture<F> = kit::ResponseFuture<Deadlines, F>;

/// The policy of [`DeadlineService`].
#[derive(Debug)]
pub struct Deadlines {
    routes: PerRoute<Config>,
    /// Each for HTTP and for gRPC.
    default: [Arc<Enforcer>; 2],
    overrides: HashMap<Route, [Arc<Enforcer>; 2]>,
    has_connector: Arc<AtomicBool>,
}

impl Deadlines {
    pub(crate) fn new(routes: PerRoute<Config>, has_connector: Arc<AtomicBool>) -> Self {
        let alarms = Arc::<Alarms>::default();
        let enforcers = |config: &Config| {
            [false, true].map(|is_for_grpc| {
                Arc::new(Enforcer { config: config.clone(), alarms: alarms.clone(), is_for_grpc })
            })
        };
        let overrides =
            routes.keys().map(|route| (route.clone(), enforcers(&routes.get(route)))).collect();
        Self { default: enforcers(routes.default_settings()), overrides, routes, has_connector }
    }

    #[inline]
    fn enforcer(
        &self,
        call: &Call,
        request: &Request<RequestBody>,
        own: Option<&Timeout>,
    ) -> Arc<Enforcer> {
        let key = || self.routes.key_of(&call.route(request.uri()));
        let pair = (!self.overrides.is_empty())
            .then(key)
            .flatten()
            .map_or(&self.default, |key| &self.overrides[key]);
        let shared = &pair[usize::from(call.is_grpc())];
        match own {
            Some(own) if own.idle.is_some() || own.head_only != shared.config.head_only => {
                let mut config = shared.config.clone();
                (config.head_only, config.caps.idle) =
                    (own.head_only, own.idle.or(config.caps.idle));
                Arc::new(Enforcer { config, alarms: shared.alarms.clone(), ..**shared })
            }
            _ => shared.clone(),
        }
    }
}

/// Whether a `grpc-timeout` on `request` is the caller's own word, and not a forwarded header.
fn is_from_tonic(_request: &Request<RequestBody>) -> bool {
    #[cfg(feature = "tonic")]
    return _request.extensions().get::<tonic::GrpcMethod<'_>>().is_some();
    #[cfg(not(feature = "tonic"))]
    false
}

impl Policy for Deadlines {
    /// How often what lies below has been called or polled.
    type State = u8;

    fn before(self: &Arc<Self>, call: &Call, request: &mut Request<RequestBody>) -> Action<u8> {
        let (now, own) = (Moment::now(), request.extensions().get::<Timeout>());
        let enforcer = self.enforcer(call, request, own);
        let config = &enforcer.config;
        let in_header = call.is_grpc().then(|| header::read_grpc(request.headers())).flatten();
        let length =
            own.and_then(|own| own.length).or(in_header.filter(|_| is_from_tonic(request)));
        let due = Expiry::new(now, length.unwrap_or(config.length));

        let inherited =
            [Deadline::current(), request.extensions().get().copied()].into_iter().flatten();
        let limits = inherited.map(|deadline| deadline.budget(now, config.head_only));
        let limits = limits
            .chain(in_header.map(|it| Budget::whole(Expiry::new(now, it))))
            .chain(call.budget());
        let budget = limits
            .fold(Budget { head_by: due, end_by: (!config.head_only).then_some(due) }, Budget::min);
        if budget.head_by.at <= now {
            let error =
                call.error(ErrorKind::DeadlineExceeded).with_timeout(budget.head_by.length());
            return Action::reject(Phase::Ready, error);
        }
        call.set_budget(budget);
        call.wake_at(&enforcer.alarms, budget.head_by.at);
        config.caps.dial.into_iter().for_each(|cap| call.hold(Arc::new(DialTimeout(cap))));
        call.hold(enforcer);
        Action::go(0)
    }

    /// A call's first poll may be in a scope that its making was not in, as it is behind a `Buffer`.
    #[inline]
    fn enter<'a>(steps: &'a mut u8, call: &Call) -> impl Sized + use<'a> {
        *steps = steps.saturating_add(1);
        if *steps == 2
            && let Some(deadline) = Deadline::current()
            && let Some((budget, enforcer)) = call.budget().zip(call.guard::<Enforcer>(|_| true))
        {
            let scope = deadline.budget(Moment::now(), enforcer.config.head_only);
            if budget.min(scope) != budget {
                call.set_budget(budget.min(scope));
                enforcer.check_deadline(call);
            }
        }
    }

    fn adapter(&self) -> Option<&'static Adapter> {
        Some(if self.has_connector.load(Relaxed) { &SOCKET_ADAPTER } else { &ADAPTER })
    }
}
