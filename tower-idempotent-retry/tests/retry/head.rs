//! A later attempt has the head of the first.

use http::{HeaderName, HeaderValue, Request, Version};
use testkit::{Reply, RequestExt, empty, mock, request};
use tower::{Layer, Service};
use tower_idempotent_retry::{Idempotency, IdempotentRetryLayer};

const URIS: [&str; 9] = [
    "http://api.test",
    "HTTPS://User:p%40ss@API.test:8443/a/b?c=d&e=%20#fragment",
    "http://[::1]:80/?",
    "http://api.test?query",
    "http://api.test/{\"é\"}",
    "unix+http://socket/path",
    "api.test:443",
    "/package.Service/Method",
    "*",
];

fn describe<B>(request: &Request<B>) -> impl PartialEq + use<B> {
    let headers = request.headers().iter();
    let headers: Vec<_> = headers
        .map(|(name, value)| (name.clone(), value.as_bytes().to_vec(), value.is_sensitive()))
        .collect();
    let line = (request.method().clone(), request.uri().to_string(), request.version());
    (line, headers, request.extensions().get::<u64>().copied())
}

#[tokio::test(start_paused = true)]
async fn every_part_of_a_head_is_sent_again_as_it_was() {
    let rng = &mut fastrand::Rng::with_seed(7);
    for (uri, _) in URIS.iter().cycle().zip(0..90) {
        let method =
            rng.choice(["GET", "DELETE", "PROPFIND", "a-method-with-a-long-name"]).unwrap();
        let mut original = request(method, uri, empty()).with(Idempotency::Safe).with(rng.u64(..));
        *original.version_mut() =
            rng.choice([Version::HTTP_10, Version::HTTP_11, Version::HTTP_2]).unwrap();
        for _ in 0..rng.usize(..50) {
            let long = "n".repeat(100);
            let name = rng.choice(["accept", "cookie", "X-Custom", "x-other", &long]).unwrap();
            let length = rng.choice([0, 1, 40, 70_000]).unwrap();
            let byte = rng.choice([b'\t', b' ', b'a', 0x80, 0xff]).unwrap();
            let mut value = HeaderValue::from_bytes(&vec![byte; length]).unwrap();
            value.set_sensitive(rng.bool());
            original.headers_mut().append(name.parse::<HeaderName>().unwrap(), value);
        }
        let (inner, mut exchanges) = mock();
        let call = tokio::spawn(IdempotentRetryLayer::new().layer(inner).call(original));
        let first = exchanges.next().await.reply(Reply::status(503));
        let second = exchanges.next().await.reply(Reply::ok());
        assert!(describe(&first) == describe(&second), "{method} {uri}");
        assert_eq!(call.await.unwrap().unwrap().status(), 200);
    }
}
