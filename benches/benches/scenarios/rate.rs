//! An API with a quota, which answers in 15 ms. Every client has our retries and a 30 s deadline.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use benches::memory::Payload;
use futures_util::future::{BoxFuture, join_all};
use http::{Method, Request, Response, StatusCode};
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneService;
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_outbound::deadline::DeadlineLayer;
use tower_outbound::retry::IdempotentRetryLayer;
use tower_outbound::{Error, HttpService};
use tower_resilience_ratelimiter::RateLimiterLayer;
use tower_route_rate::RouteRateLayer;

use crate::Targets;

const SECOND: Duration = Duration::from_secs(1);
const DEADLINE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
enum Quota {
    /// Calls a second, with room for one second's.
    TokenBucket(u32),
    FixedWindow(u32),
    /// Everything is refused with `Retry-After: 3` for the first 3 s.
    Pause,
}

#[derive(Clone)]
struct Api(Arc<Mutex<Meter>>);

struct Meter {
    quota: Quota,
    began: Instant,
    latest: Duration,
    used: f64,
    requests: usize,
    refused: usize,
}

impl<B> Service<Request<B>> for Api {
    type Response = Response<Payload>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<B>) -> Self::Future {
        let meter = &mut *self.0.lock().unwrap();
        let now = meter.began.elapsed();
        let (allowed, regained) = match meter.quota {
            Quota::TokenBucket(calls) => (calls, (now - meter.latest).as_secs_f64()),
            Quota::FixedWindow(calls) => (calls, (now.as_secs() - meter.latest.as_secs()) as f64),
            Quota::Pause => (if now < 3 * SECOND { 0 } else { u32::MAX }, 0.0),
        };
        meter.used = (meter.used - regained * f64::from(allowed)).max(0.0);
        (meter.latest, meter.requests) = (now, meter.requests + 1);
        let mut response = Response::default();
        if meter.used + 1.0 <= allowed.into() {
            meter.used += 1.0;
        } else {
            meter.refused += 1;
            *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
            if matches!(meter.quota, Quota::Pause) {
                response.headers_mut().insert("retry-after", 3.into());
            }
        }
        Box::pin(async move {
            sleep(Duration::from_millis(15)).await;
            Ok(response)
        })
    }
}

#[derive(Clone, Copy)]
enum Limiter {
    None,
    /// tower-resilience's, which has to be told a rate.
    Peer(u32),
    Stated(u32),
    Adaptive,
}

type Client = BoxCloneService<Request<Payload>, StatusCode, Error>;

impl Limiter {
    fn around(self, api: Api) -> Client {
        fn stack(inner: impl HttpService) -> Client {
            let retry = IdempotentRetryLayer::new().layer(inner);
            let client = DeadlineLayer::new(DEADLINE).layer(retry);
            let builder = ServiceBuilder::new().map_response(|it: Response<_>| it.status());
            BoxCloneService::new(builder.service(client))
        }
        match self {
            Self::None => stack(api),
            Self::Peer(calls) => {
                let peer = RateLimiterLayer::per_second(calls as usize).timeout_duration(DEADLINE);
                stack(peer.build().expect("valid settings").layer(api))
            }
            Self::Stated(calls) => stack(RouteRateLayer::new(calls, SECOND).layer(api)),
            Self::Adaptive => stack(RouteRateLayer::default().adaptive(true).layer(api)),
        }
    }
}

/// Callers that start `apart`, and each make `calls`, one after another.
struct Load {
    method: Method,
    callers: u32,
    apart: Duration,
    calls: usize,
}

struct Figures {
    /// Percentages of calls, and of requests.
    succeeded: f64,
    refused_share: f64,
    refused: usize,
    seconds: f64,
    served_a_second: f64,
}

/// Plays one row of the table, and prints it.
fn row(name: &str, quota: Quota, limiter: Limiter, load: &Load) -> Figures {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    let figures = runtime.expect("a runtime").block_on(async {
        fastrand::seed(3);
        let (began, latest) = (Instant::now(), Duration::ZERO);
        let meter = Meter { quota, began, latest, used: 0.0, requests: 0, refused: 0 };
        let api = Api(Arc::new(Mutex::new(meter)));
        let client = limiter.around(api.clone());
        let caller = async |index| {
            sleep(load.apart * index).await;
            let mut served = 0;
            for _ in 0..load.calls {
                let request = Request::builder().method(&load.method).uri("http://api.test/");
                let call = client.clone().oneshot(request.body(Payload::default()).unwrap());
                served += usize::from(call.await.is_ok_and(|status| status.is_success()));
            }
            served
        };
        let served = join_all((0..load.callers).map(caller)).await.iter().sum::<usize>() as f64;
        let (meter, seconds) = (api.0.lock().unwrap(), began.elapsed().as_secs_f64());
        Figures {
            succeeded: 100.0 * served / (load.callers as usize * load.calls) as f64,
            refused_share: 100.0 * meter.refused as f64 / meter.requests as f64,
            refused: meter.refused,
            seconds,
            served_a_second: served / seconds,
        }
    });
    let Figures { succeeded, refused_share, refused, seconds, served_a_second } = figures;
    println!(
        "{name:<30}{:<18}{succeeded:>12.1}{refused:>8}{refused_share:>8.1}{seconds:>10.1}{served_a_second:>12.1}",
        format!("{quota:?}"),
    );
    figures
}

fn heading(title: &str) {
    println!("\nRate: {title}");
    println!(
        "{:<48}{:>12}{:>8}{:>8}{:>10}{:>12}",
        "", "% succeed", "429s", "% 429", "seconds", "served/s"
    );
}

pub(crate) fn run(targets: &mut Targets) {
    heading("100 POSTs at once, with the quota stated");
    let posts = Load { method: Method::POST, callers: 100, apart: Duration::ZERO, calls: 1 };
    let met = [Quota::TokenBucket(10), Quota::FixedWindow(10)].map(|quota| {
        row("no limiter", quota, Limiter::None, &posts);
        row("tower-resilience", quota, Limiter::Peer(10), &posts);
        let ours = row("ours", quota, Limiter::Stated(10), &posts);
        ours.succeeded == 100.0 && ours.refused == 0 && ours.seconds < 10.5
    });
    targets.check("all succeed in under 10.5 s, with no 429", met == [true; 2]);

    heading("50 callers make 4,000 GETs, with the quota hidden");
    let gets = Load { method: Method::GET, callers: 50, apart: Duration::ZERO, calls: 80 };
    let mut met = [true; 3];
    for calls in [5, 20, 100] {
        for quota in [Quota::TokenBucket(calls), Quota::FixedWindow(calls)] {
            row("tower-resilience, guessing 20", quota, Limiter::Peer(20), &gets);
            let ours = row("ours, adaptive", quota, Limiter::Adaptive, &gets);
            met[0] &= ours.succeeded >= 99.0;
            met[1] &= ours.refused_share < 10.0;
            met[2] &= ours.served_a_second >= 0.8 * f64::from(calls);
        }
    }
    targets.check("at least 99% of GETs succeed", met[0]);
    targets.check("under 10% of requests are refused", met[1]);
    targets.check("at least 80% of the quota is used", met[2]);

    heading("400 GETs arrive during a `Retry-After: 3`");
    let gets = Load { method: Method::GET, callers: 400, apart: 3 * SECOND / 400, calls: 1 };
    row("no limiter", Quota::Pause, Limiter::None, &gets);
    row("tower-resilience, 200", Quota::Pause, Limiter::Peer(200), &gets);
    let met = [("ours, 200", Limiter::Stated(200)), ("ours, adaptive", Limiter::Adaptive)]
        .map(|(name, limiter)| row(name, Quota::Pause, limiter, &gets))
        .iter()
        .all(|ours| ours.refused < 40 && ours.succeeded == 100.0);
    targets.check("fewer than 40 are sent in the pause, and none fails", met);
}
