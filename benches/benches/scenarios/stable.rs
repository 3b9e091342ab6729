//! Queues that are stable and meet their deadlines, where nothing should be shed.

use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use benches::memory::{Payload, gets};
use futures_util::future::join_all;
use http::{Request, Response};
use testkit::{ms, secs};
use tokio::time::sleep;
use tower::{Layer, ServiceExt};
use tower_outbound::{Client, RequestBody, Timeout};

use crate::Targets;

/// Workers that each make one call after another, which the upstream works on for `work` ms.
struct Callers {
    workers: usize,
    calls: usize,
    work: Range<u64>,
    deadline: Duration,
}

/// How many calls of the first group fail.
fn failures(groups: &[Callers]) -> usize {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(async {
        fastrand::seed(1);
        let client = Client::builder().into_layer().layer(tower::service_fn(
            async |request: Request<RequestBody>| {
                sleep(*request.extensions().get::<Duration>().expect("set by the caller")).await;
                Ok::<_, Infallible>(Response::<Payload>::default())
            },
        ));
        let worker = async |group: &Callers| {
            let mut failed = 0;
            for _ in 0..group.calls {
                let mut request = gets()(0);
                request.extensions_mut().insert(ms(fastrand::u64(group.work.clone())));
                request.extensions_mut().insert(Timeout::total(group.deadline));
                if client.clone().oneshot(request).await.is_err() {
                    failed += 1;
                    sleep(ms(5)).await;
                }
            }
            failed
        };
        let groups = groups.iter().map(|group| join_all((0..group.workers).map(|_| worker(group))));
        join_all(groups).await[0].iter().sum()
    })
}

pub(crate) fn run(targets: &mut Targets) {
    let closed = |workers, calls, work| Callers { workers, calls, work, deadline: secs(30) };
    let hasty = Callers { workers: 20, calls: 1000, work: 1..5, deadline: ms(10) };
    println!("\nStable queues at a limit of 100: calls with a 30 s deadline that fail");
    let mut lost = 0;
    for (name, groups) in [
        ("1,000 workers, 1.5 s a call", vec![closed(1000, 20, 1500..1501)]),
        ("200 workers, 5 to 15 s a call", vec![closed(200, 20, 5000..15_000)]),
        ("300 workers beside 10 ms deadlines", vec![closed(300, 30, 50..150), hasty]),
    ] {
        let failed = failures(&groups);
        println!("{name:<40}{failed:>6}");
        lost += failed;
    }
    targets.check("none fails", lost == 0);
}
