//! Time and heap at the usual size and at ten times it. Exits with a failure if the heap passes
//! its cap, or if ten times the size takes more than fifty times as long. Ten times the
//! memory misses the caches more, and quadratic growth would be a hundred.

use std::convert::Infallible;
use std::process::ExitCode;
use std::time::Instant;

use benches::memory::{OK, gets};
use benches::verdict;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use hyper_util::rt::TokioIo;
use testkit::{Dialer, Upstream, drain, secs};
use tower::{Layer, Service};
use tower_outbound::{Client, HttpBody};

const MIB: usize = 1 << 20;

fn builder() -> tower_outbound::ClientBuilder {
    Client::builder().timeout(secs(600))
}

async fn waiters(count: usize) {
    let (mut service, get) =
        (builder().limit(|it| it.limit(10).max_queue(count)).into_layer().layer(OK), gets());
    let calls: Vec<_> = (0..count)
        .map(|index| service.call(get(index)))
        .map(|call| tokio::spawn(async { call.await.is_ok() }))
        .collect();
    for call in calls {
        assert!(call.await.expect("no panic"));
    }
}

async fn routes(count: usize) {
    let mut service = builder().into_layer().layer(OK);
    for index in 0..count {
        service.call(testkit::get(format!("http://{index}.test"))).await.expect("a response");
    }
}

/// Each frame is allocated anew, so one that is kept shows in the heap.
fn frames(count: usize, size: usize) -> impl HttpBody<Data = Bytes, Error = Infallible> {
    StreamBody::new(
        stream::iter(0..count).map(move |_| Ok(Frame::data(Bytes::from(vec![1; size])))),
    )
}

/// Sends and receives `count` frames of `size` bytes over HTTP/1.1.
async fn stream_both_ways(count: usize, size: usize) {
    let upstream = Upstream::raw(move |_, io| async move {
        let service =
            hyper::service::service_fn(async |request: Request<hyper::body::Incoming>| {
                assert_eq!(drain(request.into_body()).await?, count * size);
                Ok::<_, hyper::Error>(Response::new(frames(count, size)))
            });
        _ = hyper::server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(io), service)
            .await;
    });
    let client = builder().build_with_connector(Dialer::new(&upstream.listen().await));
    let response = client
        .send(Request::put("http://api.test").body(frames(count, size)).expect("a request"))
        .await;
    assert_eq!(
        drain(response.expect("a response").into_body()).await.expect("a body"),
        count * size
    );
}

fn row(name: &str, size: usize, cap: impl Fn(usize) -> usize, work: impl AsyncFn(usize)) -> bool {
    let [small, large] = [size, size * 10].map(|size| {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        let began = Instant::now();
        let heap = allocation_counter::measure(|| runtime.block_on(work(size))).bytes_max as usize;
        let (time, mib) = (began.elapsed(), heap as f64 / MIB as f64);
        println!("{size:>9} {name:<24}{time:>9.0?}{mib:>8.1} MiB of {}", cap(size).div_ceil(MIB));
        (time, heap <= cap(size))
    });
    let met = small.1 && large.1 && large.0 <= small.0 * 50;
    println!("{:>9} {:.1} times as long: {}", "", large.0.div_duration_f64(small.0), verdict(met));
    met
}

fn main() -> ExitCode {
    println!("\nGrowth: time and peak heap");
    let rows = [
        row("waiters", 10_000, |count| count * 4096, waiters),
        row("routes in turn", 100_000, |_| 16 * MIB, routes),
        row("MB each way", 100, |_| 16 * MIB, async |mb| stream_both_ways(mb * 20, 50_000).await),
        row(
            "one-byte frames",
            100_000,
            |_| 16 * MIB,
            async |count| stream_both_ways(count, 1).await,
        ),
    ];
    if rows.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}
