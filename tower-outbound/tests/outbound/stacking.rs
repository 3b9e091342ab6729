//! The four layers behave alike whether they lie directly on each other or have a user's in between.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use http::{Request, Response};
use testkit::{
    Dialer, Reply, RequestExt, Upstream, get, hyper_client, is_pending, ms, read, secs, settle,
};
use tokio::time::{Instant, sleep};
use tower::layer::util::Identity;
use tower::util::{BoxCloneService, MapErrLayer};
use tower::{Layer, Service, ServiceBuilder, ServiceExt};
use tower_outbound::deadline::{Deadline, DeadlineLayer, Timeout};
use tower_outbound::limit::RouteLimitLayer;
use tower_outbound::metrics::PoolMetrics;
use tower_outbound::retry::IdempotentRetryLayer;
use tower_outbound::{Delivery, Error, ErrorKind, Phase, RequestBody, ResponseBody, Route};

use crate::API;

struct Stack {
    service: BoxCloneService<Request<RequestBody>, Response<ResponseBody>, Error>,
    metrics: PoolMetrics,
    limit: RouteLimitLayer,
}

impl Stack {
    fn call(&mut self, path: &str) -> futures_util::future::BoxFuture<'static, Answer> {
        self.service.call(get(format!("{API}{path}")).map(RequestBody::new))
    }

    /// Calls in progress by the metrics, and slots in use or waited for by the limit.
    fn held(&self) -> (u64, usize) {
        let (total, usage) =
            (self.metrics.snapshot().total, self.limit.handle().usage(API).unwrap());
        (total.in_flight + total.waiting.unwrap_or(0), usage.in_use + usage.waiting)
    }
}

type Answer = Result<Response<ResponseBody>, Error>;

/// One stack for each choice of the three gaps that have another layer in them.
fn stacks(retry: IdempotentRetryLayer, limit: impl Fn() -> RouteLimitLayer) -> Vec<Stack> {
    macro_rules! stacks {
        ($([$($gap:expr),*])*) => { vec![$(stack!($($gap),*)),*] };
    }
    macro_rules! stack {
        ($first:expr, $second:expr, $third:expr) => {{
            let upstream = Upstream::new(|seen| match seen.path() {
                "/hang" => Reply::hang(),
                "/busy" => Reply::status(503).header("retry-after", "1"),
                "/flaky" if seen.index < 2 => Reply::status(503).text("busy"),
                "/slow" => Reply::ok().after(ms(100)),
                "/close" => Reply::close(),
                _ => Reply::ok(),
            });
            let (metrics, limit) = (PoolMetrics::new(), limit());
            let service = ServiceBuilder::new()
                .layer(metrics.layer())
                .layer($first)
                .layer(DeadlineLayer::new(secs(2)))
                .layer($second)
                .layer(retry.clone())
                .layer($third)
                .layer(limit.clone())
                .service(hyper_client(limit.connector_layer().layer(Dialer::new(&upstream))));
            Stack { service: service.boxed_clone(), metrics, limit }
        }};
    }
    let (no, yes) = (Identity::new, || MapErrLayer::new(|error: Error| error));
    stacks![
        [no(), no(), no()] [no(), no(), yes()] [no(), yes(), no()] [no(), yes(), yes()]
        [yes(), no(), no()] [yes(), no(), yes()] [yes(), yes(), no()] [yes(), yes(), yes()]
    ]
}

fn usual_stacks() -> Vec<Stack> {
    stacks(IdempotentRetryLayer::new(), || RouteLimitLayer::new(1))
}

#[tokio::test(start_paused = true)]
async fn a_retried_call_counts_once_and_its_error_tells_of_every_attempt() {
    for mut stack in usual_stacks() {
        let response = stack.call("/flaky").await.unwrap();
        assert_eq!(response.body().report().attempts(), 3);
        assert_eq!(read(response).await.unwrap(), "ok");
        let error = stack.call("/close").await.unwrap_err();
        assert_eq!(
            (error.kind(), error.delivery()),
            (ErrorKind::Transport, Delivery::PossiblyProcessed)
        );
        assert!(error.to_string().contains("no retry: attempts exhausted"), "{error}");
        assert_eq!((stack.metrics.snapshot().total.calls, stack.held()), (2, (0, 0)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_expires_on_time_whether_it_is_sent_or_queued() {
    for mut stack in usual_stacks() {
        let began = Instant::now();
        let sent = tokio::spawn(stack.call("/hang"));
        let queued = Deadline::after(ms(500)).scope(stack.call("/")).await.unwrap_err();
        assert_eq!((queued.kind(), queued.phase()), (ErrorKind::DeadlineExceeded, Phase::Queue));
        assert_eq!((began.elapsed(), queued.delivery()), (ms(500), Delivery::NeverSent));
        let sent = sent.await.unwrap().unwrap_err();
        assert_eq!((sent.kind(), sent.phase()), (ErrorKind::DeadlineExceeded, Phase::Head));
        assert_eq!((began.elapsed(), stack.held()), (secs(2), (0, 0)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_deadline_is_kept_behind_a_long_one() {
    for mut stack in usual_stacks() {
        let (began, _long) = (Instant::now(), stack.call("/hang"));
        let short =
            get("http://other.test/hang").with(Timeout::total(ms(30))).map(RequestBody::new);
        assert!(stack.service.call(short).await.unwrap_err().is_timeout());
        assert_eq!(began.elapsed(), ms(30));
    }
}

#[tokio::test(start_paused = true)]
async fn a_scope_that_is_first_seen_in_a_poll_counts_for_shedding() {
    for mut stack in usual_stacks() {
        for _ in 0..20 {
            read(stack.call("/slow").await.unwrap()).await.unwrap();
        }
        let _holder = stack.call("/hang");
        let error = Deadline::after(ms(500)).scope(stack.call("/")).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Shed);
    }
}

#[tokio::test(start_paused = true)]
async fn responses_can_be_joined_before_any_is_read() {
    for mut stack in usual_stacks() {
        let calls = [(); 5].map(|()| stack.call("/"));
        for response in futures_util::future::try_join_all(calls).await.unwrap() {
            assert_eq!(read(response).await.unwrap(), "ok");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_nobody_polls_ends_at_its_deadline() {
    for mut stack in usual_stacks() {
        let forgotten = stack.call("/");
        sleep(ms(1999)).await;
        assert_eq!(stack.held(), (1, 1));
        sleep(ms(2)).await;
        assert_eq!(stack.held(), (0, 0));
        assert_eq!(forgotten.await.unwrap_err().kind(), ErrorKind::DeadlineExceeded);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_dropped_while_sent_queued_or_backing_off_is_cancelled() {
    for mut stack in usual_stacks() {
        let mut backing_off = stack.call("/busy");
        assert!(tokio::time::timeout(ms(100), &mut backing_off).await.is_err());
        let mut calls = [stack.call("/hang"), stack.call("/"), backing_off];
        for call in &mut calls {
            assert!(is_pending(call).await);
        }
        settle().await;
        assert_eq!(stack.held(), (3, 2));
        drop(calls);
        assert_eq!((stack.held(), stack.metrics.snapshot().total.cancelled), ((0, 0), 3));
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_users_function_leaves_nothing_held() {
    let retry = IdempotentRetryLayer::new().classify(|_| panic!("in the classifier"));
    let limit = || {
        RouteLimitLayer::new(1).route_by(|request| {
            assert_ne!(request.uri().path(), "/panic");
            Route::from_uri(request.uri())
        })
    };
    for mut stack in stacks(retry, limit) {
        for path in ["/panic", "/"] {
            let call = AssertUnwindSafe(async { stack.call(path).await });
            assert!(call.catch_unwind().await.is_err());
            assert_eq!(stack.held(), (0, 0));
        }
        assert_eq!(stack.metrics.snapshot().total.cancelled, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_that_a_layer_wraps_in_its_own_keeps_its_meaning() {
    let with_source = |error: Error| tower::BoxError::from(std::io::Error::other(error));
    let as_text = |error: Error| tower::BoxError::from(error.to_string());
    for wrap in [with_source as fn(_) -> _, as_text] {
        let upstream =
            Upstream::new(|it| if it.path() == "/hang" { Reply::hang() } else { Reply::close() });
        let mut service = ServiceBuilder::new()
            .layer(IdempotentRetryLayer::new())
            .map_err(wrap)
            .layer(RouteLimitLayer::new(1).max_queue(0))
            .service(hyper_client(Dialer::new(&upstream)));
        let lost = service.call(get(API)).await.unwrap_err();
        assert_eq!((lost.kind(), lost.attempts()), (ErrorKind::Transport, 3));
        let _holder = service.call(get("http://api.test/hang"));
        let full = service.call(get(API)).await.unwrap_err();
        assert_eq!(
            (full.kind(), full.delivery(), full.gateway_status().as_u16()),
            (ErrorKind::QueueFull, Delivery::NeverSent, 503)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_rejection_after_an_attempt_that_may_have_run_is_no_503() {
    let (inner, mut exchanges) = testkit::mock();
    let limit = RouteLimitLayer::new(1).max_queue(0).layer(inner);
    let call = tokio::spawn(IdempotentRetryLayer::new().layer(limit.clone()).call(get(API)));
    exchanges.next().await.reply(Reply::status(504).header("retry-after", "1"));
    settle().await;
    let _holder = limit.clone().call(get(API));
    let error = call.await.unwrap().unwrap_err();
    assert_eq!((error.kind(), error.gateway_status().as_u16()), (ErrorKind::QueueFull, 502));
}
