//! An upstream where 2% of calls take 20 times as long.

use std::time::Duration;

use benches::memory::Payload;
use http::Request;
use tower::{Layer, ServiceBuilder};
use tower_outbound::Client;
use tower_outbound::retry::Hedge;

use crate::Targets;
use crate::world::{DEADLINE, Outcome, Stage, Work, simulate};

const PERCENTILE: f64 = 96.0;

#[derive(Clone)]
struct Always;

impl tower::hedge::Policy<Request<Payload>> for Always {
    fn clone_request(&self, request: &Request<Payload>) -> Option<Request<Payload>> {
        Some(request.clone())
    }

    fn can_retry(&self, _: &Request<Payload>) -> bool {
        true
    }
}

fn ours(stage: Stage, hedging: bool) -> Outcome {
    let builder = Client::builder().timeout(DEADLINE).limit(|limit| limit.limit(stage.workers));
    let builder = builder
        .retry(|retry| if hedging { retry.hedge(Hedge::at_percentile(PERCENTILE)) } else { retry });
    simulate(Work::Tail, &[stage, stage], |upstream| builder.into_layer().layer(upstream)).remove(1)
}

fn tower(stage: Stage) -> Outcome {
    let client = |upstream| {
        let hedge = tower::hedge::Hedge::new::<Request<Payload>>(
            upstream,
            Always,
            32,
            PERCENTILE as f32 / 100.0,
            Duration::from_secs(5),
        );
        ServiceBuilder::new()
            .timeout(DEADLINE)
            .concurrency_limit(stage.workers)
            .buffer(1024)
            .service(hedge)
    };
    simulate(Work::Tail, &[stage, stage], client).remove(1)
}

pub(crate) fn run(targets: &mut Targets) {
    let calm = Stage { rate: 500.0, ..Stage::new(30.0, 50, 0.0) };
    let overloaded = Stage { rate: 1450.0, ..Stage::new(15.0, 10, 0.0) };
    println!(
        "\nHedging at p{PERCENTILE}\n{:<14}{:>8}{:>8}{:>16}{:>26}",
        "", "p50", "p99", "more requests", "answered at 2x load"
    );
    let row = |name: &str, calm: Outcome, overloaded: Outcome| {
        let [p50, p99] = [50, 99].map(|percentile| calm.latencies[calm.calls * percentile / 100]);
        let extra = 100.0 * (calm.requests as f64 / calm.calls as f64 - 1.0);
        println!(
            "{name:<14}{p50:>8?}{p99:>8?}{extra:>15.1}%{:>10} of {} sent",
            overloaded.latencies.len(),
            overloaded.requests
        );
        (p99, extra, overloaded.requests as f64)
    };
    let plain = row("no hedging", ours(calm, false), ours(overloaded, false));
    let hedged = row("ours", ours(calm, true), ours(overloaded, true));
    row("tower::hedge", tower(calm), tower(overloaded));
    targets.check(
        "p99 falls at least 5x for at most 5% more requests",
        hedged.0 * 5 <= plain.0 && hedged.1 <= 5.0,
    );
    let added = 100.0 * (hedged.2 / plain.2 - 1.0);
    targets.check(&format!("under overload it adds under 1% load ({added:+.2}%)"), added < 1.0);
}
