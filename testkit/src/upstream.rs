use std::fmt;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, Request, Response, Uri, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::reply::Upload;
use crate::{Gauge, Reply, TestBody, tls};

/// A connection, over loopback or in memory.
pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

/// One request, as the server saw it.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are named for what they hold")]
pub struct Received {
    /// How many requests came before it.
    pub index: usize,
    /// How many connections were accepted before its own.
    pub connection: usize,
    /// How many requests came before it on its connection.
    pub index_on_connection: usize,
    pub at: Instant,
    pub method: Method,
    pub uri: Uri,
    pub version: Version,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    pub trailers: Option<HeaderMap>,
    /// Whether the body reached a clean end.
    pub complete: bool,
}

impl Received {
    /// The path of its URI.
    pub fn path(&self) -> &str {
        self.uri.path()
    }

    /// The value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

type Script = dyn Fn(&Received) -> Reply + Send + Sync;
type Serve = dyn Fn(usize, Box<dyn Io>) -> BoxFuture<'static, ()> + Send + Sync;

/// A server that follows a script and counts what it receives. It stops when the last clone drops.
#[derive(Clone)]
pub struct Upstream {
    server: Server,
    log: Log,
    scheme: &'static str,
    address: Option<SocketAddr>,
    /// Changed to close every connection, and dropped to stop the server.
    restarts: Arc<watch::Sender<()>>,
}

#[derive(Clone)]
struct Server {
    serve: Arc<Serve>,
    sockets: Gauge,
    restarts: watch::Receiver<()>,
}

#[derive(Clone, Default)]
struct Log {
    requests: Arc<Mutex<Vec<Received>>>,
    calls: Gauge,
}

impl Server {
    fn accept(&self, io: Box<dyn Io>) {
        let (counted, mut restarts) = (self.sockets.enter(), self.restarts.clone());
        restarts.mark_unchanged();
        let serving = (self.serve)(self.sockets.total() - 1, io);
        tokio::spawn(async move {
            tokio::select! {
                () = serving => {}
                _ = restarts.changed() => {}
            }
            drop(counted);
        });
    }
}

impl Upstream {
    /// Speaks HTTP/1.1 and HTTP/2, in memory until told to [`listen`](Self::listen).
    pub fn new(script: impl Fn(&Received) -> Reply + Send + Sync + 'static) -> Self {
        Self::with_streams(200, script)
    }

    /// The same, with a limit on the streams of an HTTP/2 connection.
    pub fn with_streams(
        streams: u32,
        script: impl Fn(&Received) -> Reply + Send + Sync + 'static,
    ) -> Self {
        let (script, log): (Arc<Script>, _) = (Arc::new(script), Log::default());
        let shared_log = log.clone();
        let upstream = Self::raw(move |connection, io| {
            let (script, log, served) = (script.clone(), shared_log.clone(), Gauge::default());
            let service = service_fn(move |request| {
                drop(served.enter());
                log.clone().answer(script.clone(), (connection, served.total() - 1), request)
            });
            async move {
                let mut builder = auto::Builder::new(TokioExecutor::new());
                builder.http2().max_concurrent_streams(streams);
                _ = builder.serve_connection(TokioIo::new(io), service).await;
            }
        });
        Self { log, ..upstream }
    }

    /// Answers the first request with `body`, and the others with `later`.
    pub fn body_then(body: TestBody, later: fn() -> Reply) -> Self {
        let body = Mutex::new(Some(body));
        Self::new(move |_| {
            body.lock().unwrap().take().map_or_else(later, |body| Reply::ok().body(body))
        })
    }

    /// Answers one request with `body`, and panics at a second.
    pub fn body_once(body: TestBody) -> Self {
        Self::body_then(body, || panic!("only one request was expected"))
    }

    /// Hands each connection, with its number, to `serve`.
    pub fn raw<F>(serve: impl Fn(usize, Box<dyn Io>) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (sender, restarts) = watch::channel(());
        let serve = Arc::new(move |connection, io| serve(connection, io).boxed());
        let server = Server { serve, sockets: Gauge::default(), restarts };
        Self {
            server,
            log: Log::default(),
            scheme: "http",
            address: None,
            restarts: Arc::new(sender),
        }
    }

    /// Behind TLS, with the certificate of [`tls`], accepting the protocols `alpn`.
    pub fn tls(mut self, alpn: &[&str]) -> Self {
        let (acceptor, serve) = (tls::acceptor(alpn), self.server.serve);
        self.server.serve = Arc::new(move |connection, io| {
            let (handshake, serve) = (acceptor.accept(io), serve.clone());
            Box::pin(async move {
                if let Ok(io) = handshake.await {
                    serve(connection, Box::new(io)).await;
                }
            })
        });
        Self { scheme: "https", ..self }
    }

    /// Passes each connection through `wrap`, below any TLS set up so far.
    pub fn map_io(
        mut self,
        wrap: impl Fn(usize, Box<dyn Io>) -> Box<dyn Io> + Send + Sync + 'static,
    ) -> Self {
        let serve = self.server.serve;
        self.server.serve = Arc::new(move |connection, io| serve(connection, wrap(connection, io)));
        self
    }

    /// Accepts connections on a free loopback port.
    pub async fn listen(self) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a free port");
        let address = listener.local_addr().ok();
        let (server, mut stopped) = (self.server.clone(), self.restarts.subscribe());
        tokio::spawn(async move {
            loop {
                tokio::select! {
                    Ok((socket, _)) = listener.accept() => {
                        _ = socket.set_nodelay(true);
                        server.accept(Box::new(socket));
                    }
                    changed = stopped.changed() => if changed.is_err() { break },
                }
            }
        });
        Self { address, ..self }
    }

    pub(crate) async fn connect(&self) -> std::io::Result<Box<dyn Io>> {
        if let Some(address) = self.address {
            let socket = tokio::net::TcpStream::connect(address).await?;
            socket.set_nodelay(true)?;
            return Ok(Box::new(socket));
        }
        let (client, server) = tokio::io::duplex(64 * 1024);
        self.server.accept(Box::new(server));
        Ok(Box::new(client))
    }

    /// Closes every connection, and goes on accepting new ones.
    pub fn restart(&self) {
        self.restarts.send_replace(());
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address.expect("the upstream is in memory")
    }

    /// The URL of `path`. In memory the host is `api.test`.
    pub fn url(&self, path: &str) -> String {
        let host = self.address.map_or("api.test".into(), |address| address.to_string());
        format!("{}://{host}{path}", self.scheme)
    }

    /// Every request so far, in order of arrival.
    pub fn received(&self) -> Vec<Received> {
        self.log.requests.lock().unwrap().clone()
    }

    /// How many requests have arrived.
    pub fn count(&self) -> usize {
        self.log.requests.lock().unwrap().len()
    }

    /// Requests that have not been answered yet.
    pub fn calls(&self) -> &Gauge {
        &self.log.calls
    }

    /// Accepted connections.
    pub fn sockets(&self) -> &Gauge {
        &self.server.sockets
    }
}

impl Log {
    async fn answer(
        self,
        script: Arc<Script>,
        (connection, index_on_connection): (usize, usize),
        request: Request<Incoming>,
    ) -> Result<Response<TestBody>, &'static str> {
        let _in_progress = self.calls.enter();
        let (head, body) = request.into_parts();
        let received = {
            let mut requests = self.requests.lock().unwrap();
            let received = Received {
                index: requests.len(),
                connection,
                index_on_connection,
                at: Instant::now(),
                method: head.method,
                uri: head.uri,
                version: head.version,
                headers: head.headers,
                body: Vec::new(),
                trailers: None,
                complete: false,
            };
            requests.push(received.clone());
            received
        };
        let reply = script(&received);
        match reply.upload {
            Upload::ReadFirst => self.read(received.index, body).await,
            Upload::ReadMeanwhile => drop(tokio::spawn(self.read(received.index, body))),
            Upload::NeverRead => {
                drop(tokio::spawn(std::future::pending::<()>().map(|()| drop(body))))
            }
        }
        match reply.delay {
            None => std::future::pending().await,
            Some(delay) if delay.is_zero() => {}
            Some(delay) => tokio::time::sleep(delay).await,
        }
        reply.response.ok_or("closed by the script")
    }

    async fn read(self, index: usize, mut body: Incoming) {
        while let Some(frame) = body.frame().await {
            let received = &mut self.requests.lock().unwrap()[index];
            match frame.map(|frame| frame.into_data()) {
                Ok(Ok(data)) => received.body.extend_from_slice(&data),
                Ok(Err(frame)) => received.trailers = frame.into_trailers().ok(),
                Err(_) => return,
            }
        }
        self.requests.lock().unwrap()[index].complete = true;
    }
}

impl fmt::Debug for Upstream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Upstream").field(&self.url("")).finish()
    }
}

/// A loopback port that refuses connections for as long as the returned socket lives.
pub fn closed_port() -> (String, tokio::net::TcpSocket) {
    let socket = tokio::net::TcpSocket::new_v4().expect("a socket");
    socket.bind(([127, 0, 0, 1], 0).into()).expect("a free port");
    (format!("http://{}", socket.local_addr().expect("a bound socket")), socket)
}
