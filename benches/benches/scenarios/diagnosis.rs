//! Injects causes into a real client, alone and in pairs, and scores what `diagnose()` says.

use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;
use testkit::{
    FakeResolver, Host, Network, Reply, RequestExt, Upstream, get, ms, read, secs, streaming,
};
use tokio::time::{Instant, sleep};
use tower::ServiceBuilder;
use tower_outbound::metrics::FindingKind::{self, *};
use tower_outbound::{Client, Timeout};

use crate::Targets;

const API: &str = "http://api.test";

const CAUSES: [FindingKind; 15] = [
    Unreachable,
    BadReplica,
    UpstreamFailing,
    Throttled,
    BreakerOpen,
    StreamsHoldSlots,
    UnreadResponses,
    StaleConnections,
    SlowDns,
    StreamLimit,
    RateHoldsBack,
    LocalWait,
    ConnectionsNotReused,
    SlowUpstream,
    LimitTooSmall,
];

/// One run's causes, and its load and settings.
#[derive(Clone, Debug)]
struct Run {
    causes: Vec<FindingKind>,
    seed: u64,
    rate: u32,
    work: Duration,
    limit: usize,
    /// The share of calls that a failing or throttling upstream refuses.
    share: f64,
    http2: bool,
}

impl Run {
    fn new(causes: Vec<FindingKind>, seed: u64) -> Self {
        let (mut rng, has) = (Rng::with_seed(seed), |cause| causes.contains(&cause));
        let (rate, work) = (
            rng.u32(30..120),
            if has(SlowUpstream) { ms(rng.u64(1200..4000)) } else { ms(rng.u64(40..150)) },
        );
        let needed = work.as_secs_f64() * f64::from(rate);
        let limit = if has(LimitTooSmall) {
            (needed * 0.5).max(1.0) as usize
        } else {
            (needed * 3.0) as usize + rng.usize(8..40)
        };
        let http2 = has(StreamLimit)
            || (rng.bool() && !has(StaleConnections) && !has(ConnectionsNotReused));
        Self { seed, rate, work, limit, share: 0.25 + 0.7 * rng.f64(), http2, causes }
    }

    fn has(&self, cause: FindingKind) -> bool {
        self.causes.contains(&cause)
    }

    fn replica(&self, index: usize) -> Upstream {
        let (run, state) =
            (self.clone(), Mutex::new((Rng::with_seed(self.seed + index as u64), Vec::new())));
        let streams = if self.has(StreamLimit) { 2 } else { 200 };
        Upstream::with_streams(streams, move |seen| {
            let (rng, open) = &mut *state.lock().unwrap();
            let reply = match seen.path() {
                "/stream" => {
                    let (sender, body) = streaming();
                    open.push(sender);
                    return Reply::ok().body(body);
                }
                "/large" => return Reply::ok().text(vec![0; 200_000]),
                _ if run.has(BadReplica) && index == 0 => Reply::status(502),
                _ if run.has(StaleConnections) && seen.index_on_connection == 5 => {
                    return Reply::close();
                }
                _ if run.has(UpstreamFailing) && rng.f64() < run.share => Reply::status(503),
                _ if run.has(Throttled) && rng.f64() < run.share => Reply::status(429),
                // A healthy upstream has the odd failure too.
                _ => Reply::status(if rng.u8(..200) == 0 { 503 } else { 200 }),
            };
            let reply = if run.has(ConnectionsNotReused) {
                reply.header("connection", "close")
            } else {
                reply
            };
            let slowdown = if run.has(StreamLimit) { 3.0 } else { 1.0 };
            reply.after(run.work.mul_f64(slowdown * (0.5 + rng.f64())))
        })
    }

    fn client(&self) -> Client {
        let network = Network::of(&[0, 1, 2].map(|index| self.replica(index)));
        let down = if self.seed.is_multiple_of(2) { Host::Refusing } else { Host::Dropping };
        (0..3).filter(|_| self.has(Unreachable)).for_each(|index| network.set(index, down.clone()));
        let (lookup, resolver) =
            (FakeResolver(ms(if self.has(SlowDns) { 600 } else { 3 })), network.resolver());
        let resolver =
            tower::service_fn(move |name: hyper_util::client::legacy::connect::dns::Name| {
                let answer = tower::ServiceExt::oneshot(resolver.clone(), name.clone());
                async move { tower::ServiceExt::oneshot(lookup, name).await.and(answer.await) }
            });
        let half = self.rate / 2;
        let mut builder = (Client::builder().timeout(secs(8)))
            .hyper(|it| it.http2_only(self.http2))
            .pool(|it| it.resolver(resolver))
            .limit(|it| {
                if self.has(StreamLimit) { it.total_sockets(1) } else { it }.limit(self.limit)
            })
            .breaker(|it| if self.has(BreakerOpen) { it.failure_ratio(0.5) } else { it })
            .rate(|it| {
                it.rate(if self.has(RateHoldsBack) { half } else { 10_000 }, secs(1)).burst(10)
            });
        if self.has(LocalWait) {
            builder = builder.attempt_layer(
                ServiceBuilder::new().buffer(1000).rate_limit(half.into(), secs(1)).into_inner(),
            );
        }
        builder.build_with_connector(network)
    }

    async fn play(&self) -> Vec<FindingKind> {
        fastrand::seed(self.seed);
        let (client, began) = (self.client(), Instant::now());
        client
            .breakers()
            .filter(|_| self.has(BreakerOpen))
            .iter()
            .for_each(|it| it.force_open(API).expect("it is on"));
        for _ in 0..if self.has(StreamsHoldSlots) { self.limit } else { 0 } {
            let call = client.send(get("http://api.test/stream").with(Timeout::head_only()));
            tokio::spawn(async move { read(call.await?).await });
        }
        while began.elapsed() < secs(20) {
            let is_left_unread = self.has(UnreadResponses) && fastrand::u8(..10) == 0;
            let call = client.send(get(if is_left_unread { "http://api.test/large" } else { API }));
            tokio::spawn(async move {
                let response = call.await?;
                sleep(secs(if is_left_unread { 60 } else { 0 })).await;
                read(response).await
            });
            sleep(Duration::from_secs_f64(-(1.0 - fastrand::f64()).ln() / f64::from(self.rate)))
                .await;
        }
        client.metrics().diagnose().iter().map(|finding| finding.kind).collect()
    }
}

/// Returns the percentage of right first findings, the harmful remedies, and the false alarms.
fn score(first_seed: u64, rounds: u64) -> (f64, usize, usize) {
    let (mut rng, mut runs) = (Rng::with_seed(first_seed), Vec::new());
    for cause in (0..rounds).flat_map(|_| CAUSES) {
        runs.extend([vec![cause], vec![cause, CAUSES[rng.usize(..CAUSES.len())]]]);
        runs.extend((rng.u8(..3) == 0).then(Vec::new));
    }
    let (mut faulty, mut right, mut harmful, mut false_alarms) = (0, 0, 0, 0);
    for run in runs.into_iter().zip(first_seed..).map(|(causes, seed)| Run::new(causes, seed)) {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
        let found = runtime.expect("a runtime").block_on(run.play());
        let is_right = found.first().map_or(run.causes.is_empty(), |first| run.has(*first));
        let is_harmful = [Unreachable, UpstreamFailing, Throttled].iter().any(|it| run.has(*it))
            && [LimitTooSmall, RateHoldsBack, StreamLimit].iter().any(|it| found.contains(it));
        if !is_right || is_harmful {
            println!("    {run:?}: {found:?}");
        }
        harmful += usize::from(is_harmful);
        if run.causes.is_empty() {
            false_alarms += usize::from(!is_right);
        } else {
            (faulty, right) = (faulty + 1, right + u32::from(is_right));
        }
    }
    (100.0 * f64::from(right) / f64::from(faulty), harmful, false_alarms)
}

pub(crate) fn run(targets: &mut Targets) {
    println!("\nDiagnosis: 15 causes, alone and in pairs, and healthy runs");
    // Thousands of real calls in each run take too long without optimisation.
    let sets: &[_] = if cfg!(debug_assertions) { &[(0, 1)] } else { &[(0, 4), (90_000, 10)] };
    for &(seed, rounds) in sets {
        let (right, harmful, false_alarms) = score(seed, rounds);
        println!(
            "seeds from {seed}, {} runs with a cause: {right:.1}% right, {harmful} harmful remedies, {false_alarms} false alarms",
            rounds * 30
        );
        targets.check(
            "95% right, no harmful remedy, no false alarm",
            right >= 95.0 && harmful + false_alarms == 0,
        );
    }
}
