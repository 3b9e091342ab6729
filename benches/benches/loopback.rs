//! What users really call, over loopback, against the same transport without our layers.

use std::convert::Infallible;

use benches::memory::{Payload, requests};
use benches::{Contestant, Race, peer_stack, peers, verdict, wanted};
use bytes::Bytes;
use futures_util::stream;
use http::{Method, Request, Response, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;
use testkit::grpc::{Echo, EchoClient, note};
use tower::Layer;
use tower_outbound::{Client, OutboundLayer};

const LARGE: usize = 64 << 20;
const TASKS: usize = 16;

/// A server that reads each request and keeps nothing.
async fn serve() -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a free port");
    let url = format!("http://{}", listener.local_addr().expect("a bound socket"));
    let large = Bytes::from(vec![7; LARGE]);
    let service = hyper::service::service_fn(move |request: Request<hyper::body::Incoming>| {
        let body = if request.uri().path() == "/large" {
            large.clone()
        } else {
            Bytes::from_static(b"{\"ok\":true}")
        };
        async move {
            _ = testkit::drain(request.into_body()).await;
            Ok::<_, Infallible>(Response::new(Payload::new(body)))
        }
    });
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            _ = socket.set_nodelay(true);
            let service = service.clone();
            tokio::spawn(async move {
                auto::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(socket), service)
                    .await
            });
        }
    });
    url
}

fn connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector
}

fn report(name: &str, base: f64, time: f64, target: Option<f64>) {
    let share = 100.0 * base / time;
    let target = target.map(|target| format!("target {target}% {}", verdict(share >= target)));
    println!("  {name:<26}{share:>6.1}%  {}", target.unwrap_or_default());
}

fn hyper_clients(race: &Race, url: &str, http2: bool) {
    let builder = || testkit::hyper_builder().http2_only(http2).clone();
    let uri = |path: &str| Uri::try_from(format!("{url}{path}")).expect("a URI");
    let bare = builder().build::<_, Payload>(connector());
    let layers = OutboundLayer::new();
    let ours = layers.layer(builder().build(layers.connector(connector())));
    let client = Client::builder().hyper(|hyper| hyper.http2_only(http2)).build();
    let send = tower::service_fn(move |request| client.send(request));
    let protocol = if http2 { "HTTP/2" } else { "HTTP/1.1" };

    let get = requests(Method::GET, uri("/"), 4, 0);
    let contestants = [
        Contestant::of(bare.clone(), get.clone()),
        Contestant::of(ours.clone(), get.clone()),
        Contestant::of(send, get.clone()),
        Contestant::of(peer_stack!(builder().build::<_, Payload>(connector())), get),
    ];
    let [base, stack, send, peer] = race.run(contestants.each_ref(), TASKS, 200, 61);
    println!(
        "\n{protocol}, as a share of bare hyper-util's {:.0} calls a second",
        TASKS as f64 * 1e9 / base
    );
    report("layers and connector layers", base, stack, Some(95.0));
    report("Client::send", base, send, None);
    report("the peer stack", base, peer, None);

    for (name, request) in [
        ("64 MiB upload", requests(Method::PUT, uri("/"), 4, LARGE)),
        ("64 MiB download", requests(Method::GET, uri("/large"), 4, 0)),
    ] {
        let contestants =
            [Contestant::of(bare.clone(), request.clone()), Contestant::of(ours.clone(), request)];
        let [base, time] = race.run(contestants.each_ref(), 1, 1, 200);
        report(name, base, time, Some(98.0));
    }
}

fn grpc(race: &Race) {
    let url = Echo::plain().listen();
    let channel =
        || tonic::transport::Endpoint::try_from(url.clone()).expect("a URL").connect_lazy();
    macro_rules! both {
        ($client:expr) => {{
            let (unary, streaming) = ($client, $client);
            let unary = Contestant::new(move |calls| {
                let mut client = unary.clone();
                async move {
                    for _ in 0..calls {
                        // With a timeout on both sides, since ours always sends one to the server.
                        let mut request = tonic::Request::new(note("hello"));
                        request.set_timeout(testkit::secs(30));
                        client.get(request).await.expect("an echo");
                    }
                }
            });
            let streaming = Contestant::new(move |messages| {
                let mut client = streaming.clone();
                async move {
                    let notes = stream::iter((0..messages).map(|_| note("hello")));
                    let mut echoes = client.chat(notes).await.expect("a stream").into_inner();
                    while echoes.message().await.expect("an echo").is_some() {}
                }
            });
            [unary, streaming]
        }};
    }
    let bare = both!(EchoClient::new(channel()));
    let wrapped = both!(EchoClient::new(OutboundLayer::new().channel(channel())));
    let client = both!(EchoClient::with_origin(Client::new(), url.parse().expect("a URI")));
    for (index, name, calls) in [(0, "unary", 100), (1, "streaming", 5000)] {
        let [base, wrapped, client] =
            race.run([&bare[index], &wrapped[index], &client[index]], TASKS, calls, 41);
        println!(
            "\ntonic {name}, as a share of a bare Channel's {:.0} messages a second",
            TASKS as f64 * 1e9 / base
        );
        report("over a Channel", base, wrapped, None);
        report("over Client", base, client, None);
    }
}

fn reqwest(race: &Race, url: &str) {
    let url = reqwest::Url::parse(url).expect("a URL");
    let builder = || reqwest::Client::builder().no_proxy();
    macro_rules! calling {
        ($client:ident, $url:ident => $send:expr) => {{
            let $url = url.clone();
            Contestant::new(move |calls| {
                let ($client, $url) = ($client.clone(), $url.clone());
                async move {
                    for _ in 0..calls {
                        $send.await.expect("a response").bytes().await.expect("a body");
                    }
                }
            })
        }};
    }
    let bare = builder().build().expect("a client");
    let ours = Client::builder().build_reqwest(builder()).expect("a client");
    let policy = ExponentialBackoff::builder().build_with_max_retries(2);
    let peer = reqwest_middleware::ClientBuilder::new(builder().build().expect("a client"));
    let peer = peer.with(RetryTransientMiddleware::new_with_policy(policy)).build();
    let contestants = [
        calling!(bare, url => bare.get(url.clone()).send()),
        calling!(ours, url => ours.send(ours.get(url.clone()))),
        calling!(peer, url => peer.get(url.clone()).send()),
    ];
    let [base, ours, peer] = race.run(contestants.each_ref(), TASKS, 200, 61);
    println!("\nreqwest, as a share of its bare {:.0} calls a second", TASKS as f64 * 1e9 / base);
    report("our adapter, four layers", base, ours, None);
    report("reqwest-retry alone", base, peer, None);
}

fn main() {
    peers::install_recorder();
    let race = Race::new(2);
    let url = race.runtime.block_on(serve());
    let _context = race.runtime.enter();
    if wanted("http1") {
        hyper_clients(&race, &url, false);
    }
    if wanted("http2") {
        hyper_clients(&race, &url, true);
    }
    if wanted("tonic") {
        grpc(&race);
    }
    if wanted("reqwest") {
        reqwest(&race, &url);
    }
}
