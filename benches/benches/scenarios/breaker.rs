//! 100 calls a second to a host that fails, with a failure ratio of 0.5.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use benches::memory::Payload;
use futures_util::future::ready;
use http::{Request, Response, StatusCode, Uri};
use tower::util::BoxCloneService;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_outbound::RequestBody;
use tower_resilience_circuitbreaker::CircuitBreakerLayer;
use tower_route_breaker::RouteBreakerLayer;

use crate::Targets;

/// Time is counted in ticks, of which each has one call by each caller.
const TICKS_A_SECOND: usize = 100;
const OUTAGE: Range<usize> = 100..1130;

type Upstream<B> = BoxCloneService<Request<B>, Response<Payload>, Infallible>;

/// What became of one call.
#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Rejected,
    Sent,
}

struct Scenario {
    ticks: usize,
    /// The second calls a healthy host, and the others the one that fails.
    callers: usize,
    /// Whether that host fails the calls of a tick.
    fails: fn(usize) -> bool,
}

impl Scenario {
    /// The fate of each caller's calls. The clock is paused unless `tick` is shorter than 10 ms.
    fn play<B: 'static, S: Service<Request<Payload>>>(
        &self,
        tick: Duration,
        client: impl FnOnce(Upstream<B>) -> S,
    ) -> Vec<Vec<Fate>> {
        let is_paused = tick >= Duration::from_millis(10);
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(is_paused)
            .build();
        let (now, fails) = (Arc::new(AtomicUsize::new(0)), self.fails);
        let clock = now.clone();
        let mut client = client(BoxCloneService::new(service_fn(move |request: Request<B>| {
            let mut response = Response::default();
            if request.uri().host() == Some("a.test") && fails(clock.load(Relaxed)) {
                *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
            }
            ready(Ok(response))
        })));
        let uris = ["http://a.test/", "http://b.test/", "http://a.test/"].map(Uri::from_static);
        runtime.expect("a runtime").block_on(async {
            fastrand::seed(1);
            let (mut ticks, mut fates) =
                (tokio::time::interval(tick), vec![Vec::new(); self.callers]);
            for tick in 0..self.ticks {
                ticks.tick().await;
                now.store(tick, Relaxed);
                for (uri, fates) in uris.iter().zip(&mut fates) {
                    let request = Request::get(uri).body(Payload::default()).expect("a request");
                    let is_sent = (&mut client).oneshot(request).await.is_ok();
                    fates.push(if is_sent { Fate::Sent } else { Fate::Rejected });
                }
            }
            fates
        })
    }

    fn ours(&self) -> Vec<Vec<Fate>> {
        self.play::<RequestBody, _>(Duration::from_millis(10), |upstream| {
            RouteBreakerLayer::new(0.5).layer(upstream)
        })
    }

    /// It times its open state on the real clock, so an outage plays there, ten times as fast.
    fn peer(&self, tick: Duration) -> Vec<Vec<Fate>> {
        let breaker = CircuitBreakerLayer::builder()
            .failure_rate_threshold(0.5)
            .wait_duration_in_open(tick * TICKS_A_SECOND as u32)
            .classify_response(|response: &Response<Payload>| response.status().is_server_error())
            .build();
        self.play::<Payload, _>(tick, |upstream| breaker.expect("valid settings").layer(upstream))
    }
}

fn share(fates: &[Fate], fate: Fate) -> f64 {
    100.0 * fates.iter().filter(|it| **it == fate).count() as f64 / fates.len() as f64
}

/// Prints and returns the four figures of one breaker.
fn row(name: &str, [alone, shared, flaky]: [Vec<Vec<Fate>>; 3]) -> [f64; 4] {
    let (during, after) = alone[0].split_at(OUTAGE.end);
    let opened = during.iter().position(|fate| *fate == Fate::Rejected).unwrap_or(OUTAGE.start);
    let closed = after.iter().rposition(|fate| *fate == Fate::Rejected).map_or(0, |last| last + 1);
    let row = [
        share(&during[opened..], Fate::Sent),
        closed as f64 / TICKS_A_SECOND as f64,
        share(&flaky[0], Fate::Rejected),
        share(&shared[1][OUTAGE], Fate::Rejected),
    ];
    println!("{name:<18}{}", row.map(|figure| format!("{figure:>22.2}")).concat());
    row
}

pub(crate) fn run(targets: &mut Targets) {
    let outage =
        |callers| Scenario { ticks: OUTAGE.end + 300, callers, fails: |at| OUTAGE.contains(&at) };
    let flaky =
        Scenario { ticks: 3600 * TICKS_A_SECOND, callers: 1, fails: |_| fastrand::f64() < 0.2 };
    let (fast, paused) = (Duration::from_millis(1), Duration::from_millis(10));

    println!("\nBreaker: an outage of 10.3 s, and an hour in which 20% of calls fail");
    let columns =
        ["% sent while open", "closes after, s", "% rejected in hour", "% other host loses"];
    println!("{:<18}{}", "", columns.map(|name| format!("{name:>22}")).concat());
    row("tower-resilience", [outage(1).peer(fast), outage(3).peer(fast), flaky.peer(paused)]);
    let [sent, closes, rejected, lost] =
        row("ours", [outage(1).ours(), outage(3).ours(), flaky.ours()]);
    targets.check("the upstream sees at most 5% of calls once it is open", sent <= 5.0);
    targets.check("it closes within 2 s of recovery", closes <= 2.0);
    targets.check("it never opens in an hour at 20% failures", rejected == 0.0);
    targets.check("other routes lose nothing", lost == 0.0);
}
