//! An upstream whose capacity steps from 50 to 10 to 80 workers, at twice its load.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_outbound::Client;
use tower_outbound::limit::Adaptive;
use tower_resilience_adaptive::{AdaptiveLimiterLayer, Aimd, ConcurrencyAlgorithm, Vegas};

use crate::Targets;
use crate::world::{DEADLINE, LAST_LATENCY, Outcome, Stage, WORKLOADS, Work, simulate};

fn steps() -> [Stage; 3] {
    [50, 10, 80].map(|workers| Stage::new(30.0, workers, 2.0))
}

fn ours(work: Work, limit: usize, adaptive: bool) -> Vec<Outcome> {
    let builder = Client::builder()
        .timeout(DEADLINE)
        .limit(|it| if adaptive { it.adaptive(Adaptive::default()) } else { it });
    simulate(work, &steps(), |upstream| {
        builder.limit(|it| it.limit(limit)).into_layer().layer(upstream)
    })
}

/// tower-resilience times calls on the real clock, so its algorithm is told the virtual latency.
struct InVirtualTime<A>(A);

impl<A: ConcurrencyAlgorithm> ConcurrencyAlgorithm for InVirtualTime<A> {
    fn record_success(&self, _: Duration) {
        self.0.record_success(LAST_LATENCY.get());
    }

    fn record_failure(&self) {
        self.0.record_failure();
    }

    fn record_dropped(&self) {
        self.0.record_dropped();
    }

    fn limit(&self) -> usize {
        self.0.limit()
    }

    fn min_limit(&self) -> usize {
        self.0.min_limit()
    }

    fn max_limit(&self) -> usize {
        self.0.max_limit()
    }
}

/// It has no queue that sheds, so it rejects when full, which serves it better than waiting.
fn resilience(work: Work, algorithm: impl ConcurrencyAlgorithm + 'static) -> Vec<Outcome> {
    let limiter = AdaptiveLimiterLayer::new(InVirtualTime(algorithm));
    simulate(work, &steps(), |upstream| {
        ServiceBuilder::new().load_shed().layer(limiter).timeout(DEADLINE).service(upstream)
    })
}

/// The lowest that the limit gets, from 100, before an upstream with workers to spare.
fn lowest_limit_when_healthy(work: Work, rate: f64) -> usize {
    let layer = Client::builder().limit(|limit| limit.adaptive(Adaptive::default())).into_layer();
    let (limits, lowest) = (layer.limits(), Arc::new(AtomicUsize::new(usize::MAX)));
    let seen = lowest.clone();
    let watch = move |request: http::Request<_>| {
        seen.fetch_min(
            limits.usage(tower_outbound::Route::from_uri(request.uri())).expect("a route").limit,
            Relaxed,
        );
        request
    };
    simulate(work, &[Stage { rate, ..Stage::new(120.0, 2000, 0.0) }], |upstream| {
        layer.layer(upstream).map_request(watch)
    });
    lowest.load(Relaxed)
}

pub(crate) fn run(targets: &mut Targets) {
    println!("\nAdaptive limit: % of attainable calls answered in time");
    println!("{:<35}{:>11}{:>11}{:>11}{:>9}", "", "50 workers", "10 workers", "80 workers", "all");
    let table = |name: &str, client: &dyn Fn(Work) -> Vec<Outcome>| {
        WORKLOADS.map(|work| {
            let outcomes = client(work);
            let answered: usize = outcomes.iter().map(|outcome| outcome.latencies.len()).sum();
            let all = 100.0 * answered as f64
                / outcomes.iter().map(|outcome| outcome.attainable).sum::<f64>();
            let stages: String =
                outcomes.iter().map(|outcome| format!("{:>11.1}", outcome.share())).collect();
            println!("{name:<24}{:<11}{stages}{all:>9.1}", format!("{work:?}"));
            all
        })
    };
    for limit in [10, 50, 80] {
        table(&format!("fixed at {limit}"), &|work| ours(work, limit, false));
    }
    table("tower-resilience AIMD", &|work| {
        resilience(work, Aimd::builder().build().expect("its defaults"))
    });
    table("tower-resilience Vegas", &|work| {
        resilience(work, Vegas::builder().build().expect("its defaults"))
    });
    let shares = table("ours, starting at 100", &|work| ours(work, 100, true));
    targets.check("at least 85% with no tuning", shares.iter().all(|share| *share >= 85.0));
    let healthy = WORKLOADS
        .into_iter()
        .chain([Work::Tail])
        .flat_map(|work| [100.0, 1500.0].map(|rate| lowest_limit_when_healthy(work, rate)));
    let lowest = healthy.min().unwrap_or_default();
    targets.check(
        &format!("it does not shrink on a healthy upstream with mixed latencies (lowest {lowest})"),
        lowest >= 100,
    );
}
