//! A simulated upstream, and callers that arrive whether or not it keeps up.

use std::cell::Cell;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use benches::memory::{Payload, gets};
use fastrand::Rng;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use tokio::time::{Instant, sleep_until};
use tower::{Service, ServiceExt};

pub(crate) const DEADLINE: Duration = Duration::from_millis(250);

/// How long the upstream works on a call. All but `Tail` have a mean of 50 ms.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Work {
    Uniform,
    LogNormal,
    TwoHumped,
    /// About 10 ms, and for 2% of calls 20 times that.
    Tail,
}

pub(crate) const WORKLOADS: [Work; 3] = [Work::Uniform, Work::LogNormal, Work::TwoHumped];

impl Work {
    pub(crate) fn draw(self, rng: &mut Rng) -> f64 {
        let normal =
            (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
        match self {
            Self::Uniform => 0.040 + 0.020 * rng.f64(),
            Self::LogNormal => 0.050 * (0.5 * normal - 0.125).exp(),
            Self::TwoHumped => {
                if rng.f64() < 0.8 {
                    0.020
                } else {
                    0.170
                }
            }
            Self::Tail => (0.008 + 0.004 * rng.f64()) * if rng.f64() < 0.02 { 20.0 } else { 1.0 },
        }
    }
}

/// One stretch of a run.
#[derive(Clone, Copy)]
pub(crate) struct Stage {
    pub(crate) seconds: f64,
    pub(crate) workers: usize,
    /// Calls a second.
    pub(crate) rate: f64,
    pub(crate) burst: usize,
    /// Multiplies the work.
    pub(crate) slowdown: f64,
}

impl Stage {
    /// `load` times what `workers` can do at 50 ms a call.
    pub(crate) fn new(seconds: f64, workers: usize, load: f64) -> Self {
        Self { seconds, workers, rate: load * workers as f64 / 0.050, burst: 1, slowdown: 1.0 }
    }
}

/// Workers behind a queue. Work is finished even if its caller has left.
#[derive(Clone)]
pub(crate) struct Upstream(Arc<Mutex<Workers>>);

struct Workers {
    work: Work,
    rng: Rng,
    slowdown: f64,
    free_at: BinaryHeap<Reverse<Instant>>,
    requests: usize,
}

thread_local! {
    /// The virtual latency of the call that has just ended, for a peer that reads the real clock.
    pub(crate) static LAST_LATENCY: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

impl Upstream {
    fn enter(&self, stage: &Stage) {
        let mut workers = self.0.lock().unwrap();
        workers.slowdown = stage.slowdown;
        let mut free_at = std::mem::take(&mut workers.free_at).into_vec();
        free_at.resize(stage.workers, Reverse(Instant::now()));
        workers.free_at = free_at.into();
    }
}

impl<B> Service<Request<B>> for Upstream {
    type Response = Response<Payload>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<B>) -> Self::Future {
        let (workers, now) = (&mut *self.0.lock().unwrap(), Instant::now());
        workers.requests += 1;
        // Whole milliseconds, which is all that tokio's timers resolve.
        let work = Duration::from_millis(
            (workers.work.draw(&mut workers.rng) * workers.slowdown * 1e3).round() as u64,
        );
        let done = workers.free_at.pop().map_or(now, |Reverse(free)| free.max(now)) + work;
        workers.free_at.push(Reverse(done));
        Box::pin(async move {
            sleep_until(done).await;
            LAST_LATENCY.set(done - now);
            Ok(Response::default())
        })
    }
}

/// What became of the calls that arrived in one stage.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) calls: usize,
    /// As many as arrived, or as the upstream could have served if that is fewer.
    pub(crate) attainable: f64,
    /// Of the calls answered within the deadline, sorted.
    pub(crate) latencies: Vec<Duration>,
    /// What the upstream received.
    pub(crate) requests: usize,
}

impl Outcome {
    pub(crate) fn share(&self) -> f64 {
        100.0 * self.latencies.len() as f64 / self.attainable
    }
}

/// Runs `stages` against the client that `client` puts around the upstream.
pub(crate) fn simulate<S>(
    work: Work,
    stages: &[Stage],
    client: impl FnOnce(Upstream) -> S,
) -> Vec<Outcome>
where
    S: Service<Request<Payload>, Future: Send> + Clone + Send + 'static,
{
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(async {
        fastrand::seed(3);
        let workers = Workers {
            work,
            rng: Rng::with_seed(1),
            slowdown: 1.0,
            free_at: BinaryHeap::new(),
            requests: 0,
        };
        let upstream = Upstream(Arc::new(Mutex::new(workers)));
        let (client, get, mut rng) = (client(upstream.clone()), gets(), Rng::with_seed(2));
        let mut running = Vec::new();
        for stage in stages {
            upstream.enter(stage);
            let (began, mut at, mut calls) = (Instant::now(), 0.0, Vec::new());
            while at < stage.seconds {
                calls.extend((0..stage.burst).map(|_| {
                    let (arrived, call) = (Instant::now(), client.clone().oneshot(get(0)));
                    tokio::spawn(async move { call.await.is_ok().then(|| arrived.elapsed()) })
                }));
                at -= (1.0 - rng.f64()).ln() * stage.burst as f64 / stage.rate;
                sleep_until(began + Duration::from_secs_f64(at)).await;
            }
            running.push((calls, std::mem::take(&mut upstream.0.lock().unwrap().requests)));
        }
        let mut outcomes = Vec::new();
        for (stage, (calls, requests)) in stages.iter().zip(running) {
            let capacity = stage.seconds * stage.workers as f64 / (0.050 * stage.slowdown);
            let mut outcome = Outcome {
                calls: calls.len(),
                attainable: capacity.min(calls.len() as f64),
                requests,
                ..Outcome::default()
            };
            for call in calls {
                outcome
                    .latencies
                    .extend(call.await.expect("no panic").filter(|latency| *latency <= DEADLINE));
            }
            outcome.latencies.sort();
            outcomes.push(outcome);
        }
        outcomes
    })
}
