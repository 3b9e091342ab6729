//! What goes on the wire is what the caller meant.

use http::Version;
use testkit::{Reply, RequestExt, TestBody, Upstream, empty, full, get, request, settle};
use tower_outbound::{Client, Delivery, ErrorKind};

use crate::{API, both_pools, every_setup};

fn streamed(parts: &[&'static str]) -> TestBody {
    let (sender, body) = testkit::streaming();
    parts.iter().for_each(|part| sender.data(*part));
    body
}

#[tokio::test(start_paused = true)]
async fn user_info_stays_out_of_the_authority() {
    for setup in every_setup() {
        let upstream = Upstream::new(|_| Reply::ok());
        let client = setup.over(Client::builder(), &upstream);
        client.fetch("http://someone:made-up@api.test:81/a?b").await.unwrap();
        let seen = &upstream.received()[0];
        let authority = seen.uri.authority().map(|it| it.as_str()).or(seen.header("host"));
        assert_eq!((authority, seen.uri.query()), (Some("api.test:81"), Some("b")), "{setup:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_method_sends_every_shape_of_body() {
    for setup in every_setup() {
        let upstream = Upstream::new(|_| Reply::ok());
        let client = setup.over(Client::builder(), &upstream);
        for method in ["GET", "HEAD", "DELETE", "OPTIONS", "QUERY", "POST", "PUT", "PURGE"] {
            for request in [
                request(method, API, full("one two")),
                request(method, API, streamed(&["one ", "", "two"])),
                request(method, API, streamed(&["one ", "two"])).header("content-length", "7"),
            ] {
                client.send(request).await.unwrap();
                let seen = upstream.received().pop().unwrap();
                assert!(seen.complete && seen.body == b"one two", "{setup:?}: {seen:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_cannot_go_out_as_it_is_is_refused() {
    let http10 = || {
        let mut request = request("POST", API, streamed(&["order"]));
        *request.version_mut() = Version::HTTP_10;
        request
    };
    for setup in every_setup() {
        let upstream = Upstream::new(|_| Reply::ok());
        let client = setup.over(Client::builder(), &upstream);
        for (request, cause) in [
            (request("POST", API, full("order")).header("content-length", "3"), "content-length"),
            (request("POST", API, empty()).header("content-length", "3"), "content-length"),
            (request("POST", API, full("order")).header("content-length", "x"), "content-length"),
            (request("CONNECT", "api.test:443", full("order")), "CONNECT"),
            (http10(), "HTTP/1.0"),
            (get("http://api.test:99999/"), "port"),
        ] {
            let error = client.send(request).await.unwrap_err();
            assert_eq!(
                (error.kind(), error.delivery()),
                (ErrorKind::InvalidRequest, Delivery::NeverSent)
            );
            assert!(error.to_string().contains(cause), "{error}");
        }
        assert_eq!(upstream.count(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_belies_its_length_never_looks_complete() {
    for setup in every_setup() {
        for length in ["0", "3", "4", "9"] {
            let upstream = Upstream::new(|_| Reply::ok());
            let post = request("POST", API, streamed(&["one ", "two"]));
            let client = setup.over(Client::builder(), &upstream);
            let error = client.send(post.header("content-length", length)).await.unwrap_err();
            settle().await;
            assert!(error.to_string().contains("content-length"), "{setup:?} {length}: {error}");
            assert!(upstream.received().iter().all(|seen| !seen.complete), "{setup:?} {length}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn announced_trailers_arrive_after_a_body_of_known_length() {
    use http_body_util::BodyExt;
    for setup in both_pools(false) {
        let upstream = Upstream::new(|_| Reply::ok());
        let trailers = http::HeaderMap::from_iter([("sum".parse().unwrap(), 7.into())]);
        let body = full("order").with_trailers(async { Some(Ok(trailers)) }).boxed();
        let client = setup.over(Client::builder(), &upstream);
        client.send(request("PUT", API, body).header("trailer", "sum")).await.unwrap();
        assert_eq!(upstream.received()[0].trailers.as_ref().unwrap()["sum"], "7");
    }
}

#[cfg(feature = "rustls")]
mod tls {
    use std::sync::{Arc, Mutex};

    use hyper_util::client::legacy::connect::HttpConnector;
    use hyper_util::client::legacy::connect::proxy::Tunnel;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    /// A proxy that tunnels to `target`, and what it could read in the tunnel.
    async fn proxy(target: &Upstream) -> (Upstream, Arc<Mutex<Vec<u8>>>) {
        let (address, seen) = (target.address(), Arc::<Mutex<Vec<u8>>>::default());
        let log = seen.clone();
        let proxy = Upstream::raw(move |_, mut io| {
            let log = log.clone();
            async move {
                let mut buffer = [0; 4096];
                _ = io.read(&mut buffer).await;
                _ = io.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await;
                let length = io.read(&mut buffer).await.unwrap_or(0);
                log.lock().unwrap().extend(&buffer[..length]);
                let mut target = tokio::net::TcpStream::connect(address).await.unwrap();
                _ = target.write_all(&buffer[..length]).await;
                _ = tokio::io::copy_bidirectional(&mut io, &mut target).await;
            }
        });
        (proxy.listen().await, seen)
    }

    #[tokio::test]
    async fn https_through_a_plain_connector_is_encrypted_or_fails() {
        let upstream = Upstream::new(|_| Reply::ok()).tls(&["h2"]).listen().await;
        let (proxy, seen) = proxy(&upstream).await;
        let tunnel = || Tunnel::new(proxy.url("").parse().unwrap(), HttpConnector::new());
        let secret = || get("https://api.test").header("authorization", "Bearer made-up");

        let trusting = Client::builder().tls_config(testkit::tls::client_config());
        let response = trusting.build_with_connector(tunnel()).send(secret()).await;
        assert_eq!(response.unwrap().version(), Version::HTTP_2);
        for setup in both_pools(false) {
            let error = setup.build(Client::builder(), tunnel()).send(secret()).await.unwrap_err();
            assert_eq!((error.delivery(), error.attempts()), (Delivery::NeverSent, 1), "{error}");
        }
        assert!(!String::from_utf8_lossy(&seen.lock().unwrap()).contains("made-up"));
    }

    #[test]
    fn a_setting_that_a_bare_layer_cannot_apply_is_refused_by_name() {
        let tls = Client::builder().tls_config(testkit::tls::client_config());
        let hyper = Client::builder().hyper(|it| it.http2_only(true));
        for (builder, name) in [(tls, "`tls_config`"), (hyper, "`hyper`")] {
            let build = std::panic::AssertUnwindSafe(|| builder.into_layer());
            let message = std::panic::catch_unwind(build).unwrap_err();
            assert!(message.downcast::<String>().unwrap().contains(name));
        }
    }
}
