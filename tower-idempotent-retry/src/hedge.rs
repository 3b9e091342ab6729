//! Hedging: a second attempt beside a first that is slow.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use tower_outbound_core::internal::{
    Answer, Call, CallEvent, Forward, Leg, Moment, Mutex, RecentLatency, or_panic,
};
use tower_outbound_core::{Delivery, HttpService, InvalidSetting, Phase};

use crate::attempts::{Attempt, Attempts, time_left};
use crate::config::Config;
use crate::eligibility::Eligibility;
use crate::pushback::Pushback;

/// A percentile of fewer calls than this says little about the tail.
const MIN_SAMPLES: usize = 32;

/// When to start a second attempt beside a slow first one. The first good answer wins.
///
/// A hedge counts as an attempt, spends the retry budget, and takes a free slot or none.
///
/// ```
/// use tower_idempotent_retry::{Hedge, IdempotentRetryLayer};
///
/// let retry = IdempotentRetryLayer::new().hedge(Hedge::at_percentile(96.0));
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Hedge {
    delay: Delay,
    keyed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Delay {
    Fixed(Duration),
    Quantile(f64),
}

impl Hedge {
    /// Hedges a call that has had no answer for `delay`.
    pub fn after(delay: Duration) -> Self {
        Self { delay: Delay::Fixed(delay), keyed: false }
    }

    /// Hedges a call that has taken longer than `percentile` of its route's last 1,024. With 96,
    /// about 4% of calls are hedged.
    ///
    /// # Panics
    ///
    /// If `percentile` is not at least 50 and below 100.
    #[track_caller]
    pub fn at_percentile(percentile: f64) -> Self {
        or_panic(Self::try_at_percentile(percentile))
    }

    #[doc(hidden)]
    pub fn try_at_percentile(percentile: f64) -> Result<Self, InvalidSetting> {
        if !(50.0..100.0).contains(&percentile) {
            return Err(InvalidSetting::new(
                "hedge.percentile",
                "must be at least 50 and below 100",
            ));
        }
        Ok(Self { delay: Delay::Quantile(percentile / 100.0), keyed: false })
    }

    /// Hedges requests with an idempotency key too. The server must then cope with two requests
    /// that have one key at the same time.
    pub fn keyed(self, keyed: bool) -> Self {
        Self { keyed, ..self }
    }
}

impl Config {
    /// The hedge that a request of this kind may have.
    pub(crate) fn hedge_for(&self, eligibility: Eligibility) -> Option<Hedge> {
        self.hedge.filter(|hedge| {
            eligibility == Eligibility::Idempotent
                || (eligibility == Eligibility::Keyed && hedge.keyed)
        })
    }
}

/// How long a route's recent calls waited for their head.
#[derive(Default)]
pub(crate) struct Timing(Mutex<RecentLatency<1024>>);

type Judged = (Answer, Option<&'static str>);

impl<S: HttpService> Attempts<S> {
    /// Runs the first attempt, and a hedge if it is slow. Returns the answer and the reason, if it
    /// gives one, to retry.
    pub(crate) async fn race(&mut self, call: &Call, first: Attempt<S>) -> Judged {
        let began = Moment::now();
        let Attempt { call: first_call, future: first } = first;
        let queued = first_call.report().delivery() == Delivery::NeverSent;
        let hedge = self.route.config.hedge_for(self.eligibility).filter(|_| self.replay.is_some());
        let policy = hedge.map(|hedge| hedge.delay);
        let delay = match policy {
            // A call that had to queue shows that its route has no capacity to spare.
            _ if queued => None,
            Some(Delay::Fixed(delay)) => Some(delay),
            Some(Delay::Quantile(it)) => {
                self.route.timing.0.lock().quantile(it, Duration::MAX, MIN_SAMPLES)
            }
            None => None,
        };
        let mut first = pin!(first);
        let early = match delay {
            Some(delay) => {
                tokio::time::timeout_at((began + delay).into(), first.as_mut()).await.ok()
            }
            None => Some(first.as_mut().await),
        };
        let judged = match early {
            Some(answer) => self.judge(call, answer),
            None => match self.start_hedge(call, &first_call) {
                Some(second) => self.first_good(call, first, pin!(second)).await,
                None => {
                    let answer = first.await;
                    self.judge(call, answer)
                }
            },
        };
        if let (Some(Delay::Quantile(_)), (Ok(_), None), false) = (policy, &judged, queued) {
            self.route.timing.0.lock().record(began.elapsed());
        }
        judged
    }

    fn judge(&self, call: &Call, answer: Answer) -> Judged {
        let reason = self.retry_reason(call, &answer);
        (answer, reason)
    }

    fn start_hedge(&mut self, call: &Call, first: &Call) -> Option<Forward<S::Future>> {
        let replay = self.replay.as_ref().filter(|replay| replay.is_complete())?;
        let has_time = time_left(call, Moment::now()).is_none_or(|left| !left.is_zero());
        if !has_time || first.report().phase() == Phase::Queue || !self.route.account.withdraw() {
            return None;
        }
        let mut request = replay.request()?;
        let hedge = self.send(Leg::hedge(call, &mut request), call, request);
        // The limit, or an inner service that is not ready, has turned it away.
        if hedge.call.report().delivery() == Delivery::NeverSent {
            self.route.account.refund();
            return None;
        }
        self.count_hedge();
        call.count_hedge(&hedge.call);
        call.emit(CallEvent::Retry { reason: "hedge", backoff: Duration::ZERO });
        Some(hedge.future)
    }

    /// The first good answer. If both are bad, the later one. The caller drops the loser.
    async fn first_good(
        &mut self,
        call: &Call,
        mut first: Pin<&mut Forward<S::Future>>,
        mut second: Pin<&mut Forward<S::Future>>,
    ) -> Judged {
        let (answer, hedge_won) = poll_fn(|cx| match first.as_mut().poll(cx) {
            Poll::Ready(answer) => Poll::Ready((answer, false)),
            Poll::Pending => second.as_mut().poll(cx).map(|answer| (answer, true)),
        })
        .await;
        let judged = self.judge(call, answer);
        // A keyed hedge that meets its twin at the server gets a 409, which is a reason to retry.
        let (judged, hedge_won) = if matches!(judged, (Ok(_), None)) {
            (judged, hedge_won)
        } else {
            self.pushback = Pushback::of(&judged.0, call.is_grpc());
            drop(judged);
            let answer = if hedge_won { first.await } else { second.await };
            (self.judge(call, answer), !hedge_won)
        };
        if hedge_won {
            call.promote_hedge();
        }
        judged
    }
}
