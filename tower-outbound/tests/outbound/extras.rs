//! Users' layers, redirects, decompression and proxies in a `Client`.

#![cfg(all(feature = "decompression", feature = "redirects"))]

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use http::Request;
use hyper_util::client::proxy::matcher::Matcher;
use testkit::{Dialer, Reply, RequestExt, Upstream, closed_port, ms, secs, tls};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tower::util::MapRequestLayer;
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_outbound::{Client, Delivery, ErrorKind, RequestBody};

use crate::{API, over};

#[tokio::test(start_paused = true)]
async fn one_layer_sees_each_call_and_another_each_attempt() {
    let numbering = |name| {
        let count = Arc::new(AtomicUsize::new(0));
        MapRequestLayer::new(move |it: Request<RequestBody>| {
            it.header(name, &count.fetch_add(1, SeqCst).to_string())
        })
    };
    let upstream = Upstream::new(|_| Reply::status(503));
    over(Client::builder().layer(numbering("call")).attempt_layer(numbering("nonce")), &upstream)
        .get_url(API)
        .send()
        .await
        .unwrap();
    let seen = upstream.received();
    assert!(seen.iter().map(|it| (it.header("call").unwrap(), it.header("nonce").unwrap())).eq([
        ("0", "0"),
        ("0", "1"),
        ("0", "2")
    ]));
}

#[tokio::test]
async fn a_post_that_was_redirected_to_a_closed_port_is_never_called_unsent_or_repeated() {
    let (dead, _reserved) = closed_port();
    let upstream =
        Upstream::new(move |_| Reply::status(303).header("location", &dead)).listen().await;
    let quick = || Client::builder().retry(|it| it.backoff(ms(1), ms(1)));
    let builders = [
        quick().follow_redirects(5),
        quick().layer(FollowRedirectLayer::new()),
        quick().attempt_layer(FollowRedirectLayer::new()),
    ];
    for (index, builder) in builders.into_iter().enumerate() {
        let error = builder.build().post(upstream.url("/")).body("order").send().await.unwrap_err();
        assert!(error.delivery() > Delivery::Refused, "{index}: {error}");
        assert_eq!((error.kind(), upstream.count()), (ErrorKind::Connect, index + 1));
    }
}

#[tokio::test(start_paused = true)]
async fn redirects_share_one_deadline_keep_a_body_and_drop_credentials_across_hosts() {
    let upstream = Upstream::new(|seen| match seen.path() {
        "/" => Reply::status(307).header("location", "/same"),
        "/same" => Reply::status(308).header("location", "http://other.test/end"),
        "/loop" => Reply::status(302).header("location", "/loop").after(secs(1)),
        _ => Reply::ok(),
    });
    let client = over(Client::builder().base_url(API).follow_redirects(5), &upstream);
    assert_eq!(
        client
            .post("/")
            .bearer_auth("token")
            .body("order")
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap(),
        "ok"
    );
    let seen = upstream.received();
    assert!(
        seen.iter()
            .map(|it| (it.header("authorization").is_some(), &*it.body))
            .eq([true, true, false].map(|it| (it, &b"order"[..])))
    );
    assert_eq!(client.get_url("/loop").send().await.unwrap().status(), 302);
    let error = client.get_url("/loop").timeout(ms(2500)).send().await.unwrap_err();
    assert_eq!(
        (error.kind(), error.report().total(), upstream.count()),
        (ErrorKind::DeadlineExceeded, Some(ms(2500)), 3 + 6 + 3)
    );
}

#[tokio::test(start_paused = true)]
async fn the_size_cap_counts_decompressed_bytes() {
    let upstream = Upstream::new(|seen| {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&vec![b'a'; seen.path()[1..].parse().unwrap()]).unwrap();
        Reply::ok().header("content-encoding", "gzip").text(gzip.finish().unwrap())
    });
    let client =
        over(Client::builder().base_url(API).decompress().max_response_size(100_000), &upstream);
    assert_eq!(client.get_url("3").send().await.unwrap().text().await.unwrap(), "aaa");
    let error = client.get_url("1000000").send().await.unwrap().bytes().await.unwrap_err();
    assert_eq!(
        (error.kind(), client.metrics().snapshot().total.in_flight),
        (ErrorKind::ResponseTooLarge, 0)
    );
    assert!(upstream.received()[0].header("accept-encoding").unwrap().contains("gzip"));
}

#[tokio::test]
async fn a_proxy_gets_its_credentials_and_never_the_content_of_https() {
    let (secure, direct) = (
        Upstream::new(|_| Reply::ok()).tls(&["h2"]),
        Upstream::new(|_| Reply::ok()).listen().await,
    );
    let heads = Arc::new(Mutex::new(Vec::new()));
    let (log, target) = (heads.clone(), secure.clone());
    let proxy = Upstream::raw(move |_, mut io| {
        let (log, target) = (log.clone(), Dialer::new(&target));
        async move {
            let mut head = vec![0; 1024];
            let length = io.read(&mut head).await.unwrap();
            log.lock().unwrap().push(String::from_utf8_lossy(&head[..length]).to_lowercase());
            if !head.starts_with(b"CONNECT") {
                return io
                    .write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")
                    .await
                    .unwrap();
            }
            io.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
            let far = tower::ServiceExt::oneshot(target, Default::default()).await.unwrap();
            _ = tokio::io::copy_bidirectional(&mut io, &mut hyper_util::rt::TokioIo::new(far))
                .await;
        }
    });
    let proxy = proxy.listen().await;
    let proxies = Matcher::builder()
        .all(proxy.url("").replace("//", "//user:made-up@"))
        .no("127.0.0.1")
        .build_strict()
        .unwrap();
    let builder = Client::builder().proxy(proxies).tls_config(tls::client_config());
    let client = builder.pool(|it| it.resolver(testkit::Network::default().resolver())).build();
    for url in ["https://api.test/secret", "http://api.test/plain", &direct.url("/")] {
        assert_eq!(
            client.get_url(url).bearer_auth("token").send().await.unwrap().text().await.unwrap(),
            "ok"
        );
    }
    let heads = heads.lock().unwrap();
    assert!(
        heads[0].starts_with("connect api.test:443") && !heads[0].contains("token"),
        "{heads:?}"
    );
    assert!(heads[1].starts_with("get http://api.test/plain") && heads.len() == 2, "{heads:?}");
    assert!(heads.iter().all(|head| head.contains("proxy-authorization: basic")));
    assert!(
        [secure, direct].iter().all(|it| it.received()[0].header("proxy-authorization").is_none())
    );
}

#[tokio::test]
async fn a_socks_proxy_is_given_the_name_and_carries_the_call() {
    let upstream = Upstream::new(|_| Reply::ok());
    let target = upstream.clone();
    let proxy = Upstream::raw(move |_, mut io| {
        let target = Dialer::new(&target);
        async move {
            let mut request = [0; 15];
            io.read_exact(&mut request[..3]).await.unwrap();
            io.write_all(&[5, 0]).await.unwrap();
            io.read_exact(&mut request).await.unwrap();
            assert_eq!(&request[5..], b"api.test\0\x50");
            io.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).await.unwrap();
            let far = tower::ServiceExt::oneshot(target, Default::default()).await.unwrap();
            _ = tokio::io::copy_bidirectional(&mut io, &mut hyper_util::rt::TokioIo::new(far))
                .await;
        }
    });
    let proxy = proxy.listen().await;
    let proxies =
        Matcher::builder().all(format!("socks5h://{}", proxy.address())).build_strict().unwrap();
    let builder = Client::builder()
        .proxy(proxies)
        .pool(|it| it.resolver(testkit::Network::default().resolver()));
    assert_eq!(builder.build().get_url(API).send().await.unwrap().text().await.unwrap(), "ok");
    assert_eq!(upstream.received()[0].uri, "/");
}
