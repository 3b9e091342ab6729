//! The client's own CPU time for real calls over loopback, beside its peers.
//!
//! The server is a child process, so the process's CPU clock leaves it out. With `CALLS=<name>` in
//! the environment, only that contestant runs, once: that is for a profiler.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Command, Stdio};

use benches::memory::Payload;
use benches::{Contestant, Race, server, verdict, wanted};
use bytes::Bytes;
use http::{Method, Request, Uri};
use hyper_util::client::legacy::connect::HttpConnector;
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;
use testkit::grpc::{Echo, EchoClient, note};
use testkit::secs;
use tower::Layer;
use tower_outbound::{Client, ClientBuilder, OutboundLayer};

const HEADERS: [(&str, &str); 3] =
    [("accept", "application/json"), ("authorization", "Bearer made-up"), ("user-agent", "bench")];

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    http2: bool,
    threads: usize,
    callers: usize,
    /// For each caller in each round.
    calls: usize,
    path: &'static str,
    upload: usize,
}

const SMALL: Load = Load {
    name: "",
    http2: false,
    threads: 1,
    callers: 32,
    calls: 100,
    path: "/items/7",
    upload: 0,
};

fn connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    connector
}

fn requests(url: &str, load: Load) -> impl Fn(usize) -> Request<Payload> + Clone + Send + 'static {
    let (url, body) = (format!("{url}{}", load.path), Bytes::from(vec![7; load.upload]));
    let method = if body.is_empty() { Method::GET } else { Method::PUT };
    move |_| {
        let request = Request::builder().method(method.clone()).uri(&url);
        let request =
            HEADERS.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        request.body(Payload::new(body.clone())).expect("a valid request")
    }
}

fn ours(builder: ClientBuilder, url: &str, load: Load) -> Contestant {
    let builder =
        builder.hyper(|it| it.http2_only(load.http2)).limit(|it| it.limit(load.callers.max(100)));
    Contestant::of(builder.build(), requests(url, load))
}

fn reqwest_with_retry(url: &str, load: Load) -> Contestant {
    let builder = reqwest::Client::builder().no_proxy().timeout(secs(30));
    let client = if load.http2 { builder.http2_prior_knowledge() } else { builder }
        .build()
        .expect("a client");
    let retry = RetryTransientMiddleware::new_with_policy(
        ExponentialBackoff::builder().build_with_max_retries(2),
    );
    let client = reqwest_middleware::ClientBuilder::new(client).with(retry).build();
    let (url, body) = (format!("{url}{}", load.path), Bytes::from(vec![7; load.upload]));
    Contestant::new(move |calls| {
        let (client, url, body) = (client.clone(), url.clone(), body.clone());
        async move {
            for _ in 0..calls {
                let request = if body.is_empty() {
                    client.get(&url)
                } else {
                    client.put(&url).body(body.clone())
                };
                let request = HEADERS
                    .iter()
                    .fold(request, |request, (name, value)| request.header(*name, *value));
                let mut response = request.send().await.expect("a response");
                while response.chunk().await.expect("a body").is_some() {}
            }
        }
    })
}

fn http(url: &str, load: Load, targets: Option<(f64, f64)>) {
    let race = Race::of_cpu(load.threads);
    let (builder, layers) = (
        testkit::hyper_builder().http2_only(load.http2).clone(),
        Client::builder().limit(|it| it.limit(load.callers.max(100))).into_layer(),
    );
    let contestants = [
        ("bare", Contestant::of(builder.build::<_, Payload>(connector()), requests(url, load))),
        ("reqwest", reqwest_with_retry(url, load)),
        ("client", ours(Client::builder(), url, load)),
        (
            "layers",
            Contestant::of(
                OutboundLayer::layer(&layers, builder.build(layers.connector(connector()))),
                requests(url, load),
            ),
        ),
    ];
    if let Ok(name) = std::env::var("CALLS") {
        let (_, only) = contestants.iter().find(|(known, _)| *known == name).expect("a contestant");
        let callers = (0..load.callers).map(|_| race.runtime.spawn(only.calls(10 * load.calls)));
        race.runtime.block_on(futures_util::future::try_join_all(callers)).expect("no panic");
        std::process::exit(0);
    }
    let [bare, reqwest, client, layers] =
        race.run(contestants.each_ref().map(|(_, it)| it), load.callers, load.calls, 21);
    let verdicts = targets.map(|(of_bare, of_reqwest)| {
        let verdicts =
            [(client / bare, of_bare), (client / reqwest, of_reqwest), (layers / bare, 1.3)];
        verdicts.map(|(ratio, target)| format!("  {target} {}", verdict(ratio <= target))).concat()
    });
    let micros = bare / load.callers as f64 / 1e3;
    println!(
        "{:<34}{micros:>9.1}{:>9.2}{:>12.2}{:>9.2}{}",
        load.name,
        client / bare,
        client / reqwest,
        layers / bare,
        verdicts.unwrap_or_default()
    );
}

fn grpc(url: &str) {
    let race = Race::of_cpu(1);
    let _context = race.runtime.enter();
    macro_rules! unary {
        ($client:expr) => {{
            let client = $client;
            Contestant::new(move |calls| {
                let mut client = client.clone();
                async move {
                    for _ in 0..calls {
                        client.get(tonic::Request::new(note("hello"))).await.expect("an echo");
                    }
                }
            })
        }};
    }
    let channel =
        tonic::transport::Endpoint::try_from(url.to_owned()).expect("a URL").connect_lazy();
    let over_client = EchoClient::with_origin(Client::new(), url.parse::<Uri>().expect("a URI"));
    let [bare, client] =
        race.run([&unary!(EchoClient::new(channel)), &unary!(over_client)], 32, 100, 21);
    println!(
        "tonic unary over Client: {:.2} of a bare Channel  0.9 {}",
        client / bare,
        verdict(client / bare <= 0.9)
    );
}

/// What a setting adds to `Client::new()`.
fn settings(urls: &[String]) {
    let address = |url: &String| url["http://".len()..].parse::<SocketAddr>().expect("an address");
    let replicas = Client::builder().pool(|it| it.addresses(&*urls[0], urls.iter().map(address)));
    let contended = Client::builder().limit(|it| it.route(&*urls[0], |route| route.limit(8)));
    benches::peers::install_recorder();
    let exported = Client::builder().metrics(|it| it.export_metrics());
    let contestants =
        [Client::builder(), replicas, contended, exported].map(|it| ours(it, &urls[0], SMALL));
    let [plain, replicas, contended, exported] =
        Race::of_cpu(1).run(contestants.each_ref(), 32, 100, 21);
    let [replicas, contended, exported] = [replicas, contended, exported].map(|it| it / plain);
    println!(
        "of Client::new(): five replicas {replicas:.2}, a limit of 8 {contended:.2}, the `metrics` exporter {exported:.2}"
    );
}

/// Prints five URLs for HTTP and one for gRPC, and serves until its input is closed.
fn serve() {
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .expect("a runtime");
    runtime.block_on(async {
        for _ in 0..5 {
            println!("{}", server::start().await);
        }
        println!("{}", Echo::plain().listen());
    });
    _ = std::io::stdin().read(&mut [0]);
}

fn main() {
    if std::env::args().any(|argument| argument == "--serve") {
        return serve();
    }
    let mut command = Command::new(std::env::current_exe().expect("its own path"));
    let mut server = command
        .arg("--serve")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("a server");
    let lines = BufReader::new(server.stdout.take().expect("piped")).lines();
    let urls: Vec<_> = lines.take(6).map(|line| line.expect("a URL")).collect();

    println!(
        "{:<34}{:>9}{:>9}{:>12}{:>9}",
        "CPU time a call", "bare, µs", "Client", "of reqwest", "layers"
    );
    let large = Load { callers: 1, calls: 1, ..SMALL };
    for (section, load, targets) in [
        ("http1", Load { name: "HTTP/1.1, 1 thread", ..SMALL }, Some((1.0, 0.6))),
        ("http1", Load { name: "HTTP/1.1, 2 threads", threads: 2, ..SMALL }, Some((1.0, 0.5))),
        ("http2", Load { name: "HTTP/2, 1 thread", http2: true, ..SMALL }, Some((1.1, 0.65))),
        (
            "http2",
            Load { name: "HTTP/2, 2 threads", http2: true, threads: 2, ..SMALL },
            Some((1.1, 0.65)),
        ),
        ("more", Load { name: "HTTP/1.1, 1 caller", callers: 1, calls: 1000, ..SMALL }, None),
        (
            "more",
            Load { name: "HTTP/2, 1 caller", http2: true, callers: 1, calls: 1000, ..SMALL },
            None,
        ),
        (
            "more",
            Load { name: "HTTP/2, 1,000 callers", http2: true, callers: 1000, calls: 4, ..SMALL },
            None,
        ),
        ("more", Load { name: "HTTP/1.1, PUT of 1 KiB", upload: 1024, ..SMALL }, None),
        ("more", Load { name: "HTTP/1.1, 64 MiB up", upload: server::LARGE, ..large }, None),
        ("more", Load { name: "HTTP/1.1, 64 MiB down", path: "/large", ..large }, None),
        (
            "more",
            Load { name: "HTTP/2, 64 MiB up", http2: true, upload: server::LARGE, ..large },
            None,
        ),
        ("more", Load { name: "HTTP/2, 64 MiB down", http2: true, path: "/large", ..large }, None),
    ] {
        if wanted(section) {
            http(&urls[0], load, targets);
        }
    }
    if wanted("tonic") {
        grpc(&urls[5]);
    }
    if wanted("settings") {
        settings(&urls[..5]);
    }
    drop(server.stdin.take());
    server.wait().expect("it ends");
}
