//! Contention, many routes, many waiters, rejections and snapshots.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use benches::memory::{OK, gets};
use benches::{Contestant, Race, peers, verdict, wanted};
use http::Uri;
use tower::{Layer, Service, ServiceExt};
use tower_outbound::limit::{Fairness, RouteLimitLayer};
use tower_outbound::{Client, OutboundLayer};

fn contended() {
    for threads in [1, 2] {
        let limit =
            |fairness| Contestant::of(RouteLimitLayer::new(8).fairness(fairness).layer(OK), gets());
        let peer = Contestant::of(peers::limit(8).layer(OK), gets());
        let race = Race::new(threads);
        let [peer, fair, unfair] =
            race.run([&peer, &limit(Fairness::Fair), &limit(Fairness::Unfair)], 256, 200, 11);
        println!("\n256 tasks at limit 8, on {threads} thread(s)");
        println!("  keyed semaphore {:>5.2} M calls/s", 256e3 / peer);
        for (name, fairness, time, target) in
            [("fair", Fairness::Fair, fair, 1.0), ("unfair", Fairness::Unfair, unfair, 2.0)]
        {
            let (ratio, worst) = (peer / time, worst_wait(&race, fairness));
            println!(
                "  {name:<15} {:>5.2} M calls/s {ratio:>6.2}x  worst wait {worst:>6.2} ms  target {target}x {}",
                256e3 / time,
                verdict(ratio >= target)
            );
        }
    }
}

fn worst_wait(race: &Race, fairness: Fairness) -> f64 {
    let (service, worst) =
        (RouteLimitLayer::new(8).fairness(fairness).layer(OK), Arc::new(AtomicU64::new(0)));
    let shared = worst.clone();
    let timed = tower::service_fn(move |request| {
        let (began, call, worst) =
            (Instant::now(), service.clone().oneshot(request), shared.clone());
        async move {
            call.await.inspect(|_| _ = worst.fetch_max(began.elapsed().as_micros() as u64, Relaxed))
        }
    });
    race.run([&Contestant::of(timed, gets())], 256, 1000, 1);
    worst.load(Relaxed) as f64 / 1e3
}

/// 10,000 URIs, over that many `hosts`. Their number is fixed so that only the routes differ.
fn uris(hosts: usize) -> Arc<[Uri]> {
    let uri = |index| format!("https://host-{}.example.test/v1/items/{index}", index % hosts);
    (0..10_000).map(|index| uri(index).parse().expect("a URI")).collect()
}

fn to_each(
    uris: Arc<[Uri]>,
) -> impl Fn(usize) -> http::Request<benches::memory::Payload> + Clone + Send {
    let get = gets();
    move |index| {
        let mut request = get(index);
        *request.uri_mut() = uris[index * 7919 % uris.len()].clone();
        request
    }
}

fn many_routes() {
    let race = Race::new(1);
    let mut held = Vec::new();
    // Each route is kept live by a response that stays unread.
    let mut with_live_routes = |live: usize, called: &Arc<[Uri]>| {
        let layer = Client::builder().timeout(testkit::secs(3600)).into_layer();
        let (service, request) = (layer.layer(OK), to_each(uris(live)));
        held.extend(
            (0..live).map(|index| race.runtime.block_on(service.clone().oneshot(request(index)))),
        );
        Contestant::of(service, to_each(called.clone()))
    };
    // Made first, so that both lie alike in memory.
    let (one_host, all_hosts) = (uris(1), uris(10_000));
    let contestants = [
        with_live_routes(1, &one_host),
        with_live_routes(10_000, &one_host),
        with_live_routes(10_000, &all_hosts),
    ];
    let [one, beside, across] = race.run(contestants.each_ref(), 1, 20_000, 21);
    println!("\nThe whole stack with 10,000 live routes, against one ({one:.0} ns a call)");
    for (name, time) in [("calling one of them", beside), ("calling each in turn", across)] {
        println!(
            "  {name:<22}{time:>6.0} ns {:>5.2}x  target 1.5x {}",
            time / one,
            verdict(time / one <= 1.5)
        );
    }
}

fn many_waiters() {
    let service =
        Client::builder().limit(|limit| limit.limit(1).max_queue(20_000)).into_layer().layer(OK);
    let (contestant, race) = (Contestant::of(service, gets()), Race::new(1));
    let mut rounds: Vec<_> = (0..5)
        .map(|_| {
            [(11, 10_000), (10_001, 11)]
                .map(|(tasks, calls)| race.run([&contestant], tasks, calls, 1)[0] / tasks as f64)
        })
        .collect();
    rounds.sort_by(|a, b| (a[1] / a[0]).total_cmp(&(b[1] / b[0])));
    let [few, many] = rounds[2];
    println!(
        "\n10,000 waiters against ten: {many:.0} ns and {few:.0} ns a call, {:.2}x  target 1.5x {}",
        many / few,
        verdict(many / few <= 1.5)
    );
}

fn rejections() {
    let race = Race::new(1);
    let service = Client::builder()
        .timeout(testkit::secs(3600))
        .limit(|limit| limit.limit(1).max_queue(0))
        .into_layer()
        .layer(OK);
    let _held = race.runtime.block_on(service.clone().oneshot(gets()(0)));
    let rejected = Contestant::new(move |calls| {
        let (mut service, get) = (service.clone(), gets());
        async move {
            for index in 0..calls {
                assert!(service.call(get(index)).await.is_err());
            }
        }
    });
    let [rejected, served] = race.run(
        [&rejected, &Contestant::of(OutboundLayer::new().layer(OK), gets())],
        1,
        20_000,
        11,
    );
    println!(
        "\nA call rejected by a full queue takes {rejected:.0} ns, and one that is served {served:.0} ns"
    );
}

fn snapshot() {
    let (race, layer) = (Race::new(1), OutboundLayer::new());
    race.run([&Contestant::of(layer.layer(OK), to_each(uris(1000)))], 1, 50_000, 1);
    let time = |work: &dyn Fn() -> usize| {
        let once = || {
            let began = Instant::now();
            std::hint::black_box(work());
            began.elapsed()
        };
        (0..9).map(|_| once()).min().unwrap_or_default()
    };
    let metrics = layer.metrics();
    println!(
        "\nWith 1,000 routes a snapshot takes {:.1?}, printed {:.1?}, and a diagnosis {:.1?}",
        time(&|| metrics.snapshot().routes.len()),
        time(&|| metrics.snapshot().to_string().len()),
        time(&|| metrics.diagnose().len()),
    );
}

fn main() {
    let sections: [(&str, fn()); 5] = [
        ("contended", contended),
        ("routes", many_routes),
        ("waiters", many_waiters),
        ("rejections", rejections),
        ("snapshot", snapshot),
    ];
    sections.into_iter().filter(|(name, _)| wanted(name)).for_each(|(_, run)| run());
}
