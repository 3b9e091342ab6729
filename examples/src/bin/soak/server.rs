//! A server that keeps a ledger of what it ran, and misbehaves.

use std::pin::pin;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use http::{Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use testkit::{BoxError, TestBody, Upstream, empty, full, ms, streaming};

use crate::ledger::{Ledger, Promise, payload};
use crate::wire::FaultyWire;

pub(crate) async fn start(ledger: Arc<Ledger>, seed: u64, alpn: Option<&str>) -> Upstream {
    let rng_of = move |connection: usize| Rng::with_seed(seed ^ ((connection as u64) << 32));
    let upstream = Upstream::raw(move |connection, io| {
        let (ledger, mut rng) = (ledger.clone(), rng_of(connection).fork());
        let lifetime = ms(rng.u64(20..2000));
        let rng = Mutex::new(rng);
        async move {
            let service = service_fn(move |request| {
                answer(ledger.clone(), rng.lock().unwrap().fork(), request)
            });
            let builder = auto::Builder::new(TokioExecutor::new());
            let mut connection = pin!(builder.serve_connection(TokioIo::new(io), service));
            // GOAWAY on HTTP/2, and a close between requests on HTTP/1.1.
            if tokio::time::timeout(lifetime, connection.as_mut()).await.is_err() {
                connection.as_mut().graceful_shutdown();
                _ = connection.await;
            }
        }
    });
    let upstream = alpn.into_iter().fold(upstream, |upstream, alpn| upstream.tls(&[alpn]));
    upstream
        .map_io(move |connection, io| Box::new(FaultyWire::new(io, rng_of(connection))))
        .listen()
        .await
}

async fn answer(
    ledger: Arc<Ledger>,
    mut rng: Rng,
    request: Request<Incoming>,
) -> Result<Response<TestBody>, BoxError> {
    let id: usize = request.uri().path()[1..].parse()?;
    let fault = rng.u16(..1000);
    if fault < 10 && request.version() == Version::HTTP_2 {
        return Err(h2::Error::from(h2::Reason::REFUSED_STREAM).into());
    }
    ledger.ran(id);
    let unavailable = || Response::builder().status(503).body(empty());
    let upload = async move {
        let body = request.into_body().collect().await?.to_bytes();
        ledger.check(Promise::Bodies, body == payload(id), || {
            format!("request {id} arrived changed")
        });
        Ok::<_, BoxError>(body)
    };
    if (10..20).contains(&fault) {
        tokio::spawn(upload);
        return Ok(unavailable()?);
    }
    let body = upload.await?;
    match fault {
        20..25 => return Err("dropped without an answer".into()),
        25..35 => return Ok(unavailable()?),
        35..37 => tokio::time::sleep(ms(rng.u64(..300))).await,
        _ => {}
    }
    if rng.bool() {
        return Ok(Response::new(full(body)));
    }
    let (sender, response) = streaming();
    body.chunks(rng.usize(100..9000)).for_each(|chunk| sender.data(body.slice_ref(chunk)));
    if (37..42).contains(&fault) {
        sender.fail(std::io::ErrorKind::Other.into());
    }
    Ok(Response::new(response))
}
