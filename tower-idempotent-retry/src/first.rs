//! The first attempt, which for nearly every call is the only one.

use std::sync::Arc;

use http::Request;
use tower_outbound_core::RequestBody;
use tower_outbound_core::internal::{Answer, Call, call_of};

use crate::classify::{Context, retry_reason};
use crate::config::Config;
use crate::eligibility::Eligibility;
use crate::replay::Replay;
use crate::routes::{RetryRoute, Routes};

/// What is kept while the first attempt runs, in case another follows.
pub(crate) struct First {
    /// `None` if the call's site holds it.
    pub(crate) route: Option<Arc<RetryRoute>>,
    pub(crate) eligibility: Eligibility,
    /// `None` if the request will never be sent again.
    pub(crate) replay: Option<Replay>,
    /// It shares the call's record, unless it could expire or lose a race alone.
    pub(crate) needs_own_record: bool,
    /// Judging its answer runs a user's code, which may panic.
    pub(crate) has_classifier: bool,
}

/// What becomes of the first answer.
pub(crate) enum Sequel {
    /// It is the call's result.
    None,
    /// It is good so far, and its body is read into memory before it counts.
    Buffer,
    Retry(&'static str),
}

impl First {
    pub(crate) fn prepare(
        routes: &Routes,
        call: &Call,
        request: &mut Request<RequestBody>,
    ) -> Self {
        call.set_retrying();
        let route = routes.route_for(call, request);
        route.account.deposit();
        let config = &*route.config;
        let mut eligibility = Eligibility::of(request, call.is_grpc(), config);
        if config.generate_keys {
            eligibility = eligibility.with_generated_key(request, config);
        }
        let once = config.attempts == 1
            || eligibility == Eligibility::Forbidden
            || (config.strict && !eligibility.is_eligible());
        let may_hedge = !once && config.hedge.is_some_and(|hedge| hedge.allows(eligibility));
        Self {
            eligibility,
            needs_own_record: may_hedge || call.rules().is_some_and(|it| it.attempt.is_some()),
            has_classifier: config.classifier.is_some(),
            replay: (!once).then(|| Replay::of(request, config.replay_buffer)),
            route: route.into_own(),
        }
    }

    pub(crate) fn sequel(&self, routes: &Routes, answer: &Answer) -> Sequel {
        let call = call_of(answer);
        if call.is_over() {
            return Sequel::None;
        }
        let of_origin;
        let config = match &self.route {
            Some(route) => &route.config,
            None => {
                of_origin = routes.of_origin(call);
                &of_origin.config
            }
        };
        let context =
            Context { grpc: call.is_grpc(), eligibility: self.eligibility, is_retry: false };
        match retry_reason(answer, context, config) {
            Some(reason) => Sequel::Retry(reason),
            None if buffers_response(call, self.eligibility, config) => Sequel::Buffer,
            None => Sequel::None,
        }
    }
}

#[inline]
pub(crate) fn buffers_response(call: &Call, eligibility: Eligibility, config: &Config) -> bool {
    config.response_buffer > 0 && eligibility.is_eligible() && !call.is_grpc()
        // A stream has no deadline after its head, so nothing would end the wait for it.
        && call.budget().is_none_or(|budget| budget.covers_body())
}
