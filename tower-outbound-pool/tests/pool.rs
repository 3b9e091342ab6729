//! The pool alone, beside hyper-util's client on the same input.

use std::future::ready;
use std::io::IoSlice;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_util::future::try_join_all;
use http::{Request, Uri, Version};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector, HttpInfo};
use hyper_util::rt::TokioIo;
use testkit::frames::Frames;
use testkit::{
    Dialer, DialerIo, Network, Reply, RequestExt, TestBody, Upstream, empty, get, ms, post, read,
    request, secs, settle,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_outbound_pool::{Delivery, Error, ErrorKind, Pool, capture_connection};

const API: &str = "http://api.test";

fn pool(upstream: &Upstream, http2: bool) -> Pool {
    Pool::builder().hyper(|it| it.http2_only(http2)).build(Dialer::new(upstream))
}

async fn fetch(pool: &Pool, url: &str) -> Result<String, Error> {
    read(pool.clone().oneshot(get(url)).await?).await
}

/// A connection that says whether it goes to a forward proxy.
struct Proxied(DialerIo, bool);

impl Connection for Proxied {
    fn connected(&self) -> Connected {
        Connected::new().proxy(self.1)
    }
}

impl Read for Proxied {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: ReadBufCursor<'_>,
    ) -> Poll<std::io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl Write for Proxied {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<std::io::Result<usize>> {
        Pin::new(&mut self.0).poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

fn marked(version: Version, mut request: Request<TestBody>) -> Request<TestBody> {
    *request.version_mut() = version;
    request
}

#[tokio::test(start_paused = true)]
async fn it_writes_what_hyper_util_writes_and_refuses_what_that_refuses() {
    let requests: [fn() -> Request<TestBody>; 14] = [
        || get("http://api.test"),
        || get("http://api.test?q=1"),
        || get("http://API.test:80/a/b?c#d"),
        || get("http://api.test.:8080/"),
        || get("https://api.test:443/"),
        || get("http://[::1]:81/"),
        || get(API).header("host", "other.test"),
        || post(API, "order"),
        || request("CONNECT", "api.test:443", empty()),
        || request("CONNECT", "http://api.test:8080/path", empty()),
        || marked(Version::HTTP_10, get(API)),
        || marked(Version::HTTP_10, request("CONNECT", "api.test:443", empty())),
        || marked(Version::HTTP_3, get(API)),
        || get("/relative"),
    ];
    for (is_proxied, request) in
        [false, true].into_iter().flat_map(|it| requests.map(|request| (it, request)))
    {
        let written = Arc::new(Mutex::new(Vec::new()));
        let log = written.clone();
        let upstream = Upstream::raw(move |_, mut io| {
            let log = log.clone();
            async move {
                let mut bytes = vec![0; 1024];
                sleep(ms(1)).await;
                let length = io.read(&mut bytes).await.unwrap();
                log.lock().unwrap().push(String::from_utf8_lossy(&bytes[..length]).into_owned());
                _ = io.write_all(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n").await;
            }
        });
        let connector = Dialer::new(&upstream).map_response(move |io| Proxied(io, is_proxied));
        let ours = Pool::new(connector.clone()).oneshot(request()).await;
        let theirs = testkit::hyper_client(connector).request(request()).await;
        let written = written.lock().unwrap();
        assert_eq!(
            (ours.is_ok(), written.first()),
            (theirs.is_ok(), written.get(1)),
            "{:?}",
            request()
        );
        ours.err().into_iter().for_each(|error| {
            assert_eq!(
                (error.kind(), error.delivery()),
                (ErrorKind::InvalidRequest, Delivery::NeverSent)
            )
        });
    }
}

#[tokio::test(start_paused = true)]
async fn over_http2_a_host_header_becomes_the_authority() {
    let upstream = Upstream::new(|_| Reply::ok());
    pool(&upstream, true).oneshot(get(API).header("host", "other.test")).await.unwrap();
    assert_eq!(upstream.received()[0].uri, "http://other.test/");
}

#[tokio::test(start_paused = true)]
async fn the_most_recently_used_socket_is_taken_first_so_that_the_others_expire() {
    let upstream = Upstream::new(|_| Reply::ok().after(ms(5)));
    let pool = pool(&upstream, false);
    try_join_all((0..10).map(|_| fetch(&pool, API))).await.unwrap();
    for _ in 0..60 {
        fetch(&pool, "http://API.test:80/").await.unwrap();
        sleep(secs(1)).await;
    }
    assert_eq!((upstream.sockets().total(), upstream.sockets().now()), (10, 1));
    drop(pool);
    settle().await;
    assert_eq!(upstream.sockets().now(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_in_turn_share_one_socket_and_see_its_extras() {
    let upstream = Upstream::new(|_| Reply::ok()).listen().await;
    let pool = Pool::new(HttpConnector::new());
    for _ in 0..500 {
        let response = pool.clone().oneshot(get(upstream.url("/"))).await.unwrap();
        assert_eq!(
            response.extensions().get::<HttpInfo>().unwrap().remote_addr(),
            upstream.address()
        );
        read(response).await.unwrap();
    }
    assert_eq!(upstream.sockets().total(), 1);
    let error = fetch(&pool, &upstream.url("/").replace("http", "https")).await.unwrap_err();
    assert!(error.to_string().contains("no TLS") && upstream.sockets().total() == 1, "{error}");
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_or_tunnel_outlives_the_pool_and_its_idle_timeout() {
    for (request, answer) in [
        (
            get(API).header("connection", "upgrade").header("upgrade", "echo"),
            "101 Switching\r\nupgrade: echo",
        ),
        (request("CONNECT", "api.test:443", empty()), "200 OK"),
    ] {
        let upstream = Upstream::raw(move |_, mut io| async move {
            _ = io.read(&mut [0; 1024]).await;
            _ = io.write_all(format!("HTTP/1.1 {answer}\r\n\r\n").as_bytes()).await;
            let (mut from, mut to) = tokio::io::split(io);
            _ = tokio::io::copy(&mut from, &mut to).await;
        });
        let response = pool(&upstream, false).oneshot(request).await.unwrap();
        let mut io = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
        sleep(secs(600)).await;
        io.write_u32(7).await.unwrap();
        assert_eq!(io.read_u32().await.unwrap(), 7);
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_outlives_the_pool() {
    for http2 in [false, true] {
        let (sender, body) = testkit::streaming();
        let upstream = Upstream::body_once(body);
        let response = pool(&upstream, http2).oneshot(get(API)).await.unwrap();
        sleep(secs(100)).await;
        sender.data("late");
        drop(sender);
        assert_eq!(read(response).await.unwrap(), "late");
        settle().await;
        assert_eq!(upstream.sockets().now(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_poisoned_connection_is_not_used_again() {
    for http2 in [false, true] {
        let (upstream, mut request) = (Upstream::new(|_| Reply::ok()), get(API));
        let (pool, mut capture) = (pool(&upstream, http2), capture_connection(&mut request));
        let (response, connection) =
            tokio::join!(pool.clone().oneshot(request), capture.wait_for_connection_metadata());
        connection.unwrap().poison();
        assert_eq!(read(response.unwrap()).await.unwrap(), "ok");
        fetch(&pool, API).await.unwrap();
        settle().await;
        assert_eq!((upstream.sockets().total(), upstream.sockets().now()), (2, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn the_idle_settings_of_hyper_utils_builder_apply() {
    for (max_idle, left) in [(0, 0), (2, 2)] {
        let upstream = Upstream::new(|_| Reply::ok().after(ms(5)));
        let builder = Pool::builder()
            .hyper(|it| it.pool_max_idle_per_host(max_idle).pool_idle_timeout(secs(2)));
        let pool = builder.build(Dialer::new(&upstream));
        try_join_all((0..5).map(|_| fetch(&pool, API))).await.unwrap();
        settle().await;
        assert_eq!(upstream.sockets().now(), left);
        sleep(secs(3)).await;
        assert_eq!(upstream.sockets().now(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn goaway_refuses_the_streams_above_it_and_later_calls_take_another_connection() {
    let upstream = Upstream::raw(|connection, io| async move {
        let mut frames = Frames::accept(io).await;
        if connection == 0 {
            let (first, _) = (frames.next_request().await.unwrap(), frames.next_request().await);
            frames.go_away(first, 0).await;
            sleep(secs(1)).await;
            return;
        }
        frames.serve(|| ()).await;
    });
    let pool = pool(&upstream, true);
    let [covered, above] = [(); 2].map(|()| tokio::spawn(pool.clone().oneshot(post(API, ""))));
    assert_eq!(above.await.unwrap().unwrap_err().delivery(), Delivery::Refused);
    assert_eq!(pool.clone().oneshot(post(API, "order")).await.unwrap().status(), 200);
    assert_eq!(covered.await.unwrap().unwrap_err().delivery(), Delivery::PossiblyProcessed);
}

#[tokio::test(start_paused = true)]
async fn addresses_that_the_connector_would_ignore_are_refused() {
    let network = Network::of(&[Upstream::new(|_| Reply::ok())]);
    let error =
        fetch(&Pool::builder().resolver(network.resolver()).build(network), API).await.unwrap_err();
    assert!(format!("{error:?}").contains("DialAddress") && !error.is_transient());
    let failing = tower::service_fn(|_: Uri| ready(Err::<DialerIo, _>("no way")));
    assert!(Pool::new(failing).warm(Uri::from_static(API), 2).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_meets_an_unread_goaway_does_not_stop_the_uploads_on_its_connection() {
    let (accepted, mut connections) = tokio::sync::mpsc::unbounded_channel();
    let upstream = Upstream::raw(move |_, io| {
        let accepted = accepted.clone();
        async move { drop(accepted.send(Frames::accept(io).await)) }
    });
    let (pool, (sender, body)) = (pool(&upstream, true), testkit::streaming());
    let upload = tokio::spawn(pool.clone().oneshot(request("PUT", API, body)));
    let mut frames = connections.recv().await.unwrap();
    settle().await;
    // Neither line lets the connection's task run before the request is with it.
    frames.go_away(1, 0).await;
    assert!(pool.clone().oneshot(get(API)).await.unwrap_err().delivery().is_unprocessed());
    drop(sender);
    tokio::spawn(frames.serve(|| ()));
    assert_eq!(upload.await.unwrap().unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn an_http2_connection_closes_after_its_tunnel() {
    let upstream = Upstream::raw(|_, io| async move {
        let mut connection = h2::server::handshake(io).await.unwrap();
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            let mut to = respond.send_response(http::Response::new(()), false).unwrap();
            tokio::spawn(async move {
                let mut from = request.into_body();
                while let Some(Ok(data)) = from.data().await {
                    _ = to.send_data(data, false);
                }
                _ = to.send_data(Default::default(), true);
            });
        }
    });
    let pool = pool(&upstream, true);
    let response = pool.clone().oneshot(request("CONNECT", "api.test:80", empty())).await.unwrap();
    let mut io = TokioIo::new(hyper::upgrade::on(response).await.unwrap());
    sleep(secs(100)).await;
    io.write_u32(7).await.unwrap();
    assert_eq!(io.read_u32().await.unwrap(), 7);
    drop(io);
    assert!(pool.shutdown(secs(1)).await && upstream.sockets().now() == 0);
}
