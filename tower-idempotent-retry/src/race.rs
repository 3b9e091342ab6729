//! Hedging: a second attempt beside a first that is slow.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use tower_outbound_core::HttpService;
use tower_outbound_core::kit::{
    Answer, Attempt, AttemptOptions, Event, Moment, Pushback, ResponseFuture,
};

use crate::attempts::{Attempts, Judged};
use crate::eligibility::Eligibility;
use crate::hedge::Delay;

/// A percentile of fewer calls than this says little about the tail.
const MIN_SAMPLES: usize = 32;

impl<S: HttpService> Attempts<S> {
    /// When this call is hedged, if it may be.
    #[inline]
    pub(crate) fn hedge_delay(&self) -> Option<Delay> {
        let hedge = self.route.config.hedge.filter(|_| self.replay.is_some())?;
        let is_keyed = self.eligibility == Eligibility::Keyed;
        (self.eligibility == Eligibility::Idempotent || (is_keyed && hedge.keyed))
            .then_some(hedge.delay)
    }

    /// Runs the first attempt, a hedge if it is slow, and any retries.
    pub(crate) fn race(
        mut self,
        policy: Delay,
        first: ResponseFuture<(), S::Future>,
    ) -> impl Future<Output = Answer> + use<S> {
        let (began, attempt) = (Moment::now(), Attempt::latest(&self.call));
        // A call that had to queue shows that its route has no capacity to spare.
        let has_queued = attempt.progress().phase.is_local();
        async move {
            let delay = match policy {
                _ if has_queued => None,
                Delay::Fixed(delay) => Some(delay),
                Delay::Quantile(it) => {
                    self.route.timing.lock().quantile(it, Duration::MAX, MIN_SAMPLES)
                }
            };
            let judged =
                self.first_or_hedge(attempt, first, delay.map(|delay| began + delay)).await;
            if let (Delay::Quantile(_), (Ok(_), None), false) = (policy, &judged, has_queued) {
                self.route.timing.lock().record(began.elapsed());
            }
            self.continue_after(judged).await
        }
    }

    async fn first_or_hedge(
        &mut self,
        attempt: Attempt,
        first: ResponseFuture<(), S::Future>,
        hedge_at: Option<Moment>,
    ) -> Judged {
        let mut first = pin!(first);
        if let Some(at) = hedge_at {
            if let Ok(answer) = tokio::time::timeout_at(at.into(), first.as_mut()).await {
                return self.judge(answer);
            }
            if let Some((hedge, second)) = self.start_hedge(&attempt) {
                let (judged, hedge_won) = self.first_good(first, pin!(second)).await;
                attempt.set_background(hedge_won);
                hedge.set_background(!hedge_won);
                return judged;
            }
        }
        let answer = first.await;
        self.judge(answer)
    }

    fn start_hedge(&mut self, first: &Attempt) -> Option<(Attempt, ResponseFuture<(), S::Future>)> {
        let replay = self.replay.as_ref().filter(|replay| replay.is_complete())?;
        let has_time = self.time_left(Moment::now()).is_none_or(|left| !left.is_zero());
        if !has_time || first.progress().phase.is_local() || !self.route.account.withdraw() {
            return None;
        }
        let hedge =
            self.send(replay.request()?, AttemptOptions { background: true, ..self.options() });
        // A hedge takes a free slot or none.
        if hedge.0.progress().phase.is_local() {
            self.route.account.refund();
            return None;
        }
        self.tally.retries += 1;
        self.call.emit(Event::Retry { reason: "hedge", backoff: Duration::ZERO });
        Some(hedge)
    }

    /// The first good answer, or if both are bad the later one, and whether it is the hedge's.
    async fn first_good(
        &mut self,
        mut first: Pin<&mut ResponseFuture<(), S::Future>>,
        mut second: Pin<&mut ResponseFuture<(), S::Future>>,
    ) -> (Judged, bool) {
        let (answer, hedge_won) = poll_fn(|cx| match first.as_mut().poll(cx) {
            Poll::Ready(answer) => Poll::Ready((answer, false)),
            Poll::Pending => second.as_mut().poll(cx).map(|answer| (answer, true)),
        })
        .await;
        // A keyed hedge that meets its twin at the server gets a 409, which is a reason to retry.
        match self.judge(answer) {
            judged @ (Ok(_), None) => return (judged, hedge_won),
            (answer, _) => self.pushback = Pushback::of(&answer, self.call.is_grpc()),
        }
        let answer = if hedge_won { first.await } else { second.await };
        (self.judge(answer), !hedge_won)
    }
}
