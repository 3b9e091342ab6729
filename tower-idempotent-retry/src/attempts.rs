//! The attempts of one call.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Request};
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::{
    Answer, Attempt, AttemptOptions, Buffered, Call, Event, Moment, Pushback, ResponseFuture,
    Transience, send_attempt,
};
use tower_outbound_core::transport::Adapter;
use tower_outbound_core::{Delivery, HttpService, Phase, RequestBody, StopReason};

use crate::classify::{Context, retry_reason};
use crate::decide::{Mishap, Situation, Step, Tally, decide};
use crate::eligibility::{Eligibility, add_generated_key};
use crate::replay::Replay;
use crate::routes::{RetryRoute, Routes};

/// An answer, and the reason that it gives to retry. A user's classifier is asked only once.
pub(crate) type Judged = (Answer, Option<&'static str>);

pub(crate) struct Attempts<S> {
    pub(crate) call: Call,
    pub(crate) route: Arc<RetryRoute>,
    pub(crate) eligibility: Eligibility,
    /// `None` if the request will never be sent again.
    pub(crate) replay: Option<Replay>,
    pub(crate) tally: Tally,
    /// From an answer that lost a race, and still binds the next attempt.
    pub(crate) pushback: Pushback,
    adapter: Option<&'static Adapter>,
    /// Cloned only for a further attempt.
    inner: Arc<Mutex<S>>,
}

impl<S: HttpService> Attempts<S> {
    /// Keeps what it takes to send `request` again.
    #[inline]
    pub(crate) fn new(
        routes: &Routes,
        inner: Arc<Mutex<S>>,
        request: &mut Request<RequestBody>,
    ) -> Self {
        let call = request.body().call().expect("set by the layer").clone();
        let route = routes.route_for(&call, request);
        route.account.deposit();
        let config = &*route.config;
        let mut eligibility = Eligibility::of(request, call.is_grpc(), config);
        if config.generate_keys
            && eligibility == Eligibility::NotIdempotent
            && add_generated_key(request, config)
        {
            eligibility = Eligibility::Keyed;
        }
        let once = config.attempts == 1
            || eligibility == Eligibility::Forbidden
            || (config.strict && !eligibility.is_eligible());
        let replay = if once { None } else { Replay::of(request, config.replay_buffer) };
        let (tally, pushback, adapter) =
            (Tally::default(), Pushback::None, request.body().adapter());
        Self { call, route, eligibility, replay, tally, pushback, adapter, inner }
    }

    #[inline]
    pub(crate) fn options(&self) -> AttemptOptions {
        let may_retry = self.replay.is_some();
        let repeatable = may_retry
            && self.eligibility.is_eligible()
            && self.tally.retries + 1 < self.route.config.attempts;
        AttemptOptions { may_retry, repeatable, ..AttemptOptions::default() }
    }

    #[inline]
    pub(crate) fn retry_reason(&self, answer: &Answer) -> Option<&'static str> {
        let is_retry = self.tally.retries > 0 || self.tally.has_resent;
        retry_reason(
            answer,
            Context::new(&self.call, self.eligibility, is_retry),
            &self.route.config,
        )
    }

    pub(crate) fn judge(&self, answer: Answer) -> Judged {
        let reason = self.retry_reason(&answer);
        (answer, reason)
    }

    /// Whether a good answer is read into memory before it counts.
    #[inline]
    pub(crate) fn buffers_response(&self) -> bool {
        self.route.config.response_buffer > 0 && self.eligibility.is_eligible() && !self.call.is_grpc()
            // A stream has no deadline after its head, so nothing would end the wait for it.
            && self.call.budget().is_none_or(|budget| budget.covers_body())
    }

    pub(crate) async fn continue_after(mut self, (mut answer, mut reason): Judged) -> Answer {
        let mut first_failure = None;
        loop {
            if let (Ok(response), None, true) = (&mut answer, reason, self.buffers_response())
                && let Buffered::Failed(error) =
                    response.body_mut().buffer(self.route.config.response_buffer).await
            {
                (answer, reason) = self.judge(Err(error));
            }
            let Some(why) = reason.filter(|_| !self.call.is_ended()) else { return answer };
            let now = Moment::now();
            let time_left = self.time_left(now);
            let (step, request) =
                match self.plan(&answer, time_left, now - *first_failure.get_or_insert(now)) {
                    Ok(plan) => plan,
                    Err(stop) => {
                        self.call.set_stop_reason(stop);
                        return answer;
                    }
                };
            let wait = if let Step::RetryAfter(wait) = step { wait } else { Duration::ZERO };
            self.call.emit(Event::Retry { reason: why, backoff: wait });
            if let Ok(mut response) = answer {
                // A small body is read to its end, so that its connection is reused. That overlaps
                // the backoff, and beyond it must leave the next attempt its time.
                let (bytes, time) = self.route.config.drain;
                let time = time_left.map_or(time, |left| time.min(wait.max(left / 4)));
                _ = tokio::time::timeout_at((now + time).into(), response.body_mut().buffer(bytes))
                    .await;
            }
            Attempt::latest(&self.call).enter(Phase::Backoff);
            if !wait.is_zero() {
                tokio::time::sleep_until((now + wait).into()).await;
            }
            let new_connection = step == Step::Resend(Mishap::StaleConnection);
            let (_, attempt) =
                self.send(request, AttemptOptions { new_connection, ..self.options() });
            answer = attempt.await;
            reason = self.retry_reason(&answer);
        }
    }

    fn mishap(&self, answer: &Answer) -> Option<Mishap> {
        let error = answer.as_ref().err()?;
        match error.transience() {
            Transience::StaleConnection => Some(Mishap::StaleConnection),
            Transience::DialAbandoned => Some(Mishap::AbandonedDial),
            _ => (self.call.is_grpc() && error.delivery() == Delivery::Refused)
                .then_some(Mishap::RefusedGrpcStream),
        }
    }

    /// Commits to another attempt, and returns its request.
    fn plan(
        &mut self,
        answer: &Answer,
        time_left: Option<Duration>,
        since_first_failure: Duration,
    ) -> Result<(Step, Request<RequestBody>), StopReason> {
        let (report, lost_race) =
            (self.call.report(), std::mem::replace(&mut self.pushback, Pushback::None));
        let situation = Situation {
            eligibility: self.eligibility,
            delivery: report.delivery(),
            mishap: self.mishap(answer),
            pushback: Pushback::of(answer, self.call.is_grpc()).max(lost_race),
            time_left,
            since_first_failure,
            last_attempt_took: report.history().last().map_or(Duration::ZERO, |it| it.time),
            jitter: fastrand::f64(),
        };
        let step = decide(&situation, self.tally, &self.route.config)?;
        let is_paid = matches!(step, Step::RetryAfter(_));
        if is_paid && !self.route.account.withdraw() {
            return Err(StopReason::BudgetExhausted);
        }
        // Last, since rewinding cuts off the upload of a response that we might have returned.
        let Some(request) = self.replay.as_ref().and_then(Replay::request) else {
            if is_paid {
                self.route.account.refund();
            }
            return Err(StopReason::NotReplayable);
        };
        let tally = &mut self.tally;
        match step {
            Step::Resend(Mishap::AbandonedDial) => tally.abandoned_dials += 1,
            Step::Resend(_) => tally.has_resent = true,
            Step::RetryAfter(_) => {
                let starts_over = matches!(situation.pushback, Pushback::Exactly(_));
                (tally.retries, tally.backoffs) =
                    (tally.retries + 1, if starts_over { 0 } else { tally.backoffs + 1 });
            }
        }
        Ok((step, request))
    }

    pub(crate) fn send(
        &self,
        mut request: Request<RequestBody>,
        options: AttemptOptions,
    ) -> (Attempt, ResponseFuture<(), S::Future>) {
        // A transparent resend is not an attempt in gRPC's eyes.
        let previous = self.tally.retries + u32::from(options.background);
        if self.call.is_grpc() && previous > 0 {
            _ = request
                .headers_mut()
                .try_insert("grpc-previous-rpc-attempts", HeaderValue::from(previous));
        }
        let (attempt, mut inner) =
            (Attempt::another(&self.call, options), self.inner.lock().clone());
        (attempt.clone(), send_attempt(attempt, self.adapter, &mut inner, request))
    }

    pub(crate) fn time_left(&self, now: Moment) -> Option<Duration> {
        Some(self.call.budget()?.head_by.at - now)
    }
}
