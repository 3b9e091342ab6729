//! The first attempt, which for nearly every call is the only one.

use std::sync::Arc;

use http::Request;
use tower_outbound_core::RequestBody;
use tower_outbound_core::internal::{Answer, Call};

use crate::classify::{Context, retry_reason};
use crate::config::Config;
use crate::eligibility::{Eligibility, add_generated_key};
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
    /// A success needs no judging.
    accepts_success: bool,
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
    pub(crate) fn prepare(routes: &Routes, request: &mut Request<RequestBody>) -> Self {
        let call = Call::of(request);
        call.set_retrying();
        let route = routes.route_for(call, request);
        route.account.deposit();
        let config = &*route.config;
        let own = Eligibility::of(request, call.is_grpc(), config);
        let key_header = config.key_headers.first();
        let key_header = key_header
            .filter(|_| config.generate_keys && own == Eligibility::NotIdempotent)
            .cloned();
        let mut eligibility = if key_header.is_some() { Eligibility::Keyed } else { own };
        let once = config.attempts == 1
            || eligibility == Eligibility::Forbidden
            || (config.strict && !eligibility.is_eligible());
        let may_hedge = !once && config.hedge_for(eligibility).is_some();
        let needs_own_record = may_hedge || call.rules().is_some_and(|it| it.attempt.is_some());
        let (accepts_success, cap) =
            (route.accepts_success && !call.is_grpc(), config.replay_buffer);
        let route = route.into_own();
        if key_header.is_some_and(|name| !add_generated_key(request, name)) {
            eligibility = own;
        }
        let replay = if once { None } else { Replay::of(request, cap) };
        Self { route, eligibility, replay, needs_own_record, accepts_success }
    }

    /// Whether `answer` is the call's result, with no need to ask for a [`sequel`](Self::sequel).
    #[inline]
    pub(crate) fn accepts(&self, answer: &Answer) -> bool {
        self.accepts_success && answer.as_ref().is_ok_and(|response| response.status().is_success())
    }

    pub(crate) fn sequel(&self, routes: &Routes, answer: &Answer) -> Sequel {
        let call = Call::of_answer(answer);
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
        match retry_reason(answer, Context::new(call, self.eligibility, false), config) {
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
