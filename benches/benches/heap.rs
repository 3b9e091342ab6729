//! Allocations and bytes. Apart from the timed benchmarks, since counting slows the allocator.

use benches::memory::{OK, gets};
use benches::rows::{Row, layers, other_inputs};
use benches::{Contestant, peers};
use futures_util::future::join_all;
use testkit::{Dialer, Reply, Upstream, get, is_pending, ms, read};
use tokio::runtime::Runtime;
use tower::{Layer, Service, ServiceExt};
use tower_outbound::Client;
use tower_outbound::limit::RouteLimitLayer;

fn allocations(runtime: &Runtime) {
    const CALLS: usize = 1000;
    let count = |contestant: &Contestant| {
        runtime.block_on(contestant.calls(CALLS));
        let warm = allocation_counter::measure(|| runtime.block_on(contestant.calls(CALLS)));
        (warm.count_total as f64 / CALLS as f64).round()
    };
    println!("\nAllocations added to one in-memory call\n{:<16}{:>6}{:>6}", "", "ours", "peer");
    for Row { name, bare, ours, peer, .. } in layers().into_iter().chain(other_inputs()) {
        let base = count(&bare);
        println!("{name:<16}{:>6}{:>6}", count(&ours) - base, count(&peer) - base);
    }
}

fn queued_memory(runtime: &Runtime) {
    const WAITERS: usize = 1023;
    let bytes_per_call = |name: &str, measure: &dyn Fn() -> i64| {
        let get = gets();
        let mut request = None;
        let own = allocation_counter::measure(|| request = Some(Box::new(get(0)))).bytes_current;
        let bytes = measure() / WAITERS as i64 - own;
        println!("  {name:<12}{bytes:>6} bytes");
    };
    macro_rules! queue_up {
        ($service:expr) => {
            &|| {
                let (mut service, get) = ($service, gets());
                // Once the route has a history, each waiter has a timer for its shedding.
                runtime.block_on(Contestant::of(service.clone(), gets()).calls(100));
                let _holder = runtime.block_on(async { service.call(get(0)).await });
                let mut waiters = Vec::with_capacity(WAITERS);
                let fill = async {
                    for index in 0..WAITERS {
                        let mut call = Box::pin(service.call(get(index)));
                        assert!(is_pending(&mut call).await);
                        waiters.push(call);
                    }
                };
                allocation_counter::measure(|| runtime.block_on(tokio::task::unconstrained(fill)))
                    .bytes_current
            }
        };
    }
    println!("\nMemory of a queued call, its future included, beyond its request");
    bytes_per_call("limit alone", queue_up!(RouteLimitLayer::new(1).layer(OK)));
    bytes_per_call(
        "whole stack",
        queue_up!(Client::builder().limit(|limit| limit.limit(1)).into_layer().layer(OK)),
    );
}

/// The server's memory is in both figures, so only their difference means anything.
fn idle_memory(runtime: &Runtime) {
    println!("\nMemory of `Client` beyond bare hyper-util's, with idle HTTP/1.1 sockets");
    for (name, size, hosts) in [
        ("a socket", 100, 1),
        ("a socket", 1000, 1),
        ("a route and its socket", 100, 100),
        ("a route and its socket", 1000, 1000),
    ] {
        let upstream = || Dialer::new(&Upstream::new(|_| Reply::ok().after(ms(20))));
        macro_rules! held_by {
            ($client:expr) => {{
                let client = $client;
                let call = async |index: usize| {
                    let response =
                        client.clone().oneshot(get(format!("http://{}.test", index % hosts))).await;
                    read(response.expect("a response")).await.expect("a body")
                };
                let all = || drop(runtime.block_on(join_all((0..size).map(call))));
                (allocation_counter::measure(all).bytes_current, client)
            }};
        }
        let builder = Client::builder().limit(|it| it.limit(size).total_idle_sockets(size));
        let (ours, bare) = (
            held_by!(builder.build_with_connector(upstream())),
            held_by!(testkit::hyper_client(upstream())),
        );
        println!("  {name:<24}at {size:<6}{:>7} bytes", (ours.0 - bare.0) / size as i64);
        drop((ours, bare));
        runtime.block_on(async { tokio::time::sleep(ms(200)).await });
    }
}

fn main() {
    peers::install_recorder();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
    allocations(&runtime);
    queued_memory(&runtime);
    idle_memory(&runtime);
}
