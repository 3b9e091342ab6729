//! The attempts of one call, from the first answer that may not be the last.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Request};
use tower_outbound_core::internal::{Answer, Call, CallEvent, Fill, Forward, Leg, Moment, Next};
use tower_outbound_core::{HttpService, RequestBody, ResponseBody, StopReason};

use crate::classify::{Context, retry_reason};
use crate::decide::{Situation, Step, Tally, decide};
use crate::eligibility::Eligibility;
use crate::first::{First, buffers_response};
use crate::pushback::Pushback;
use crate::replay::Replay;
use crate::routes::RetryRoute;
use crate::service::Means;

/// An attempt in a record of its own.
pub(crate) struct Attempt<S: HttpService> {
    pub(crate) call: Call,
    pub(crate) future: Forward<S::Future>,
}

impl<S: HttpService> Attempt<S> {
    pub(crate) fn send(leg: Leg, inner: &mut Next<S>, request: Request<RequestBody>) -> Self {
        Self { call: Call::of(&request).clone(), future: leg.forward(inner, request) }
    }
}

pub(crate) struct Attempts<S> {
    pub(crate) route: Arc<RetryRoute>,
    pub(crate) eligibility: Eligibility,
    /// `None` if the request will never be sent again.
    pub(crate) replay: Option<Replay>,
    tally: Tally,
    /// From an answer that lost a race, and still binds the next attempt.
    pub(crate) pushback: Pushback,
    means: Arc<Means<S>>,
}

impl<S: HttpService> Attempts<S> {
    pub(crate) fn new(first: First, call: &Call, means: Arc<Means<S>>) -> Self {
        Self {
            route: first.route.unwrap_or_else(|| means.routes.get(call.route())),
            eligibility: first.eligibility,
            replay: first.replay,
            tally: Tally::default(),
            pushback: Pushback::None,
            means,
        }
    }

    pub(crate) fn retry_reason(&self, call: &Call, answer: &Answer) -> Option<&'static str> {
        let is_retry = self.tally.retries + self.tally.free_resends > 0;
        retry_reason(answer, Context::new(call, self.eligibility, is_retry), &self.route.config)
    }

    pub(crate) async fn begin_with(mut self, call: Call, first: Attempt<S>) -> Answer {
        let (answer, reason) = self.race(&call, first).await;
        self.continue_after(call, answer, reason).await
    }

    /// `reason` is the verdict on `answer`, so that a user's classifier is asked only once.
    pub(crate) async fn continue_after(
        mut self,
        call: Call,
        mut answer: Answer,
        mut reason: Option<&'static str>,
    ) -> Answer {
        loop {
            if let (Ok(response), None) = (&mut answer, reason)
                && buffers_response(&call, self.eligibility, &self.route.config)
                && let Fill::Failed(error) =
                    response.body_mut().fill(self.route.config.response_buffer).await
            {
                answer = Err(error);
                reason = self.retry_reason(&call, &answer);
            }
            let Some(why) = reason else { return answer };
            let now = Moment::now();
            let time_left = time_left(&call, now);
            let (wait, mut request) = match self.plan(&call, &answer, time_left) {
                Ok(plan) => plan,
                Err(stop) => {
                    call.stop_retrying(stop);
                    return answer;
                }
            };
            call.emit(CallEvent::Retry { reason: why, backoff: wait });
            if let Ok(response) = answer {
                // The drain overlaps the backoff, and beyond it must leave the next attempt its time.
                let (bytes, time) = self.route.config.drain;
                let time = time_left.map_or(time, |left| time.min(wait.max(left / 4)));
                drain(response.into_body(), bytes, now + time).await;
            }
            call.back_off();
            if !wait.is_zero() {
                tokio::time::sleep_until((now + wait).into()).await;
            }
            let attempt = self.send(Leg::attempt(&call, &mut request), &call, request);
            answer = attempt.future.await;
            reason = self.retry_reason(&call, &answer);
        }
    }

    /// Commits to another attempt, and returns the wait before it and its request.
    fn plan(
        &mut self,
        call: &Call,
        answer: &Answer,
        time_left: Option<Duration>,
    ) -> Result<(Duration, Request<RequestBody>), StopReason> {
        if call.is_over() {
            return Err(StopReason::Deadline);
        }
        let situation = Situation {
            eligibility: self.eligibility,
            delivery: call.report().delivery(),
            pool_mishap: answer.as_ref().is_err_and(|error| error.is_pool_mishap()),
            pushback: Pushback::of(answer, call.is_grpc())
                .max(std::mem::replace(&mut self.pushback, Pushback::None)),
            time_left,
            jitter: fastrand::f64(),
        };
        let next = decide(&situation, self.tally, &self.route.config)?;
        let paid = next != Step::Resend;
        if paid && !self.route.account.withdraw() {
            return Err(StopReason::BudgetExhausted);
        }
        // Last, since rewinding cuts off the upload of a response that we might have returned.
        let Some(request) = self.replay.as_ref().and_then(Replay::request) else {
            if paid {
                self.route.account.refund();
            }
            return Err(StopReason::NotReplayable);
        };
        Ok(match next {
            Step::Resend => {
                self.tally.free_resends += 1;
                (Duration::ZERO, request)
            }
            Step::RetryAfter(wait) => {
                self.tally.retries += 1;
                (wait, request)
            }
        })
    }

    pub(crate) fn send(
        &self,
        leg: Leg,
        call: &Call,
        mut request: Request<RequestBody>,
    ) -> Attempt<S> {
        // A transparent resend is not an attempt in gRPC's eyes.
        let previous = self.tally.retries + u32::from(Call::of(&request).is_hedge());
        if call.is_grpc() && previous > 0 {
            _ = request
                .headers_mut()
                .try_insert("grpc-previous-rpc-attempts", HeaderValue::from(previous));
        }
        Attempt::send(leg, &mut self.means.spare.get(), request)
    }

    pub(crate) fn count_hedge(&mut self) {
        self.tally.retries += 1;
    }
}

/// Reads a small discarded body to its end, so that its connection is reused.
async fn drain(mut body: ResponseBody, bytes: usize, until: Moment) {
    _ = tokio::time::timeout_at(until.into(), body.fill(bytes)).await;
}

pub(crate) fn time_left(call: &Call, now: Moment) -> Option<Duration> {
    Some(call.head_due()?.at - now)
}
