//! One open connection: its handshake, the work of its task, and sending on it.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::future::{BoxFuture, Either};
use futures_util::stream::{FuturesUnordered, StreamExt};
use http::{Request, Response, Uri};
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::rt::{Read, Write};
use hyper_util::client::legacy::connect::{self, Connected};
use tower_outbound_connect::Protocol;
use tower_outbound_connect::internal::{Dial, Lease, Socket};
use tower_outbound_core::internal::Mutex;
use tower_outbound_core::kit::Timer;
use tower_outbound_core::{BoxError, ErrorKind, RequestBody};
use tower_service::Service;

use crate::config::Config;
use crate::protocol::Subtasks;

const IDLE_TIMEOUT: Duration = Duration::from_secs(50);

pub(crate) enum Sender {
    Http1(Mutex<http1::SendRequest<RequestBody>>),
    /// `None` once it has taken its last call.
    Http2(Mutex<Option<http2::SendRequest<RequestBody>>>),
}

/// The counts and flags change only under the lock of its origin, unless they say otherwise.
pub(crate) struct Connection {
    pub(crate) socket: Arc<Socket>,
    pub(crate) connected: Connected,
    pub(crate) replica: u64,
    sender: Sender,
    pub(crate) streams: AtomicUsize,
    pub(crate) max_streams: AtomicUsize,
    /// How many calls have checked it out.
    pub(crate) uses: AtomicU64,
    /// HTTP/1.1: the use that hyper is busy with, or 0. It changes under the sender's lock.
    pub(crate) busy_with: AtomicU64,
    /// HTTP/1.1: its call has ended, and hyper is about to give it back.
    pub(crate) is_returning: AtomicBool,
    pub(crate) is_closed: AtomicBool,
}

pub(crate) type SendResult = Result<Response<Incoming>, TrySendError<Request<RequestBody>>>;

impl Connection {
    #[inline]
    pub(crate) fn is_http2(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    #[inline]
    pub(crate) fn takes_calls(&self) -> bool {
        !self.is_closed.load(Relaxed) && self.socket.takes_calls()
    }

    /// `None` if the call has ended meanwhile, and was the last on an HTTP/2 connection.
    #[inline]
    pub(crate) fn send(
        &self,
        request: Request<RequestBody>,
        usage: u64,
    ) -> Option<impl Future<Output = SendResult> + use<>> {
        Some(match &self.sender {
            Sender::Http1(sender) => {
                let mut sender = sender.lock();
                self.busy_with.store(usage, SeqCst);
                Either::Left(sender.try_send_request(request))
            }
            Sender::Http2(sender) => {
                Either::Right(sender.lock().as_mut()?.try_send_request(request))
            }
        })
    }

    /// HTTP/2: once no call can come, lets hyper close it when its last stream or tunnel has ended.
    #[inline]
    pub(crate) fn let_go_if_done(&self) {
        if let Sender::Http2(sender) = &self.sender
            && self.is_closed.load(Relaxed)
            && self.streams.load(Relaxed) == 0
        {
            sender.lock().take();
        }
    }

    /// HTTP/1.1: whether hyper has just finished an exchange, and can take another.
    #[inline]
    pub(crate) fn has_come_free(&self) -> bool {
        let Sender::Http1(sender) = &self.sender else { return false };
        self.busy_with.load(SeqCst) != 0 && {
            let sender = sender.lock();
            sender.is_ready() && self.busy_with.swap(0, SeqCst) != 0
        }
    }
}

/// Does a connection's I/O.
pub(crate) trait Driver: Send {
    /// Ready once the socket is closed or upgraded.
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), hyper::Error>>;

    /// How many calls it may carry at once. `None` once it takes no more.
    fn max_streams(&self) -> Option<usize>;
}

impl Driver for BoxFuture<'static, hyper::Result<()>> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.as_mut().poll(cx)
    }

    fn max_streams(&self) -> Option<usize> {
        Some(1)
    }
}

/// Runs all of hyper's tasks for one connection. So no `GOAWAY` can arrive while a request is half
/// handed over, and one that fails a request proves that it was not processed.
struct Http2Driver<T: Read + Write + Unpin + Send + 'static> {
    dispatcher: Option<http2::Connection<T, RequestBody, Subtasks>>,
    result: hyper::Result<()>,
    new: Subtasks,
    running: FuturesUnordered<BoxFuture<'static, ()>>,
    most_streams: usize,
}

impl<T: Read + Write + Unpin + Send + 'static> Driver for Http2Driver<T> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        if let Some(Poll::Ready(result)) = self.dispatcher.as_mut().map(|it| Pin::new(it).poll(cx))
        {
            (self.dispatcher, self.result) = (None, result);
        }
        loop {
            self.running.extend(self.new.0.lock().drain(..));
            match self.running.poll_next_unpin(cx) {
                Poll::Ready(Some(())) => {}
                Poll::Ready(None) if self.dispatcher.is_none() => {
                    return Poll::Ready(std::mem::replace(&mut self.result, Ok(())));
                }
                _ => return Poll::Pending,
            }
        }
    }

    fn max_streams(&self) -> Option<usize> {
        Some(self.dispatcher.as_ref()?.current_max_send_streams().min(self.most_streams))
    }
}

pub(crate) struct Opened {
    pub(crate) connection: Arc<Connection>,
    pub(crate) driver: Box<dyn Driver>,
    /// Keeps the socket from being closed before its first call.
    pub(crate) reservation: Option<Lease>,
}

/// Dials a URI for a replica.
pub(crate) type Open =
    Box<dyn Fn(Arc<Dial>, Uri, u64) -> BoxFuture<'static, Result<Opened, BoxError>> + Send + Sync>;

pub(crate) fn opener<C>(connector: C, config: Arc<Config>) -> Open
where
    C: Service<Uri, Error: Into<BoxError>, Future: Send> + Clone + Send + Sync + 'static,
    C::Response: Read + Write + connect::Connection + Unpin + Send + 'static,
{
    Box::new(move |dial, uri, replica| {
        let (mut connector, config) = (connector.clone(), config.clone());
        Box::pin(async move {
            let connect = async {
                for layer in &config.layers {
                    layer.admit(&dial).await?;
                }
                poll_fn(|cx| connector.poll_ready(cx).map_err(Into::into)).await?;
                let io = connector.call(uri).await.map_err(Into::into)?;
                if dial.address().is_some() && !dial.has_used_address() {
                    let problem =
                        "a pool that picks addresses needs a `DialAddress` in its connector";
                    return Err(io::Error::new(io::ErrorKind::Unsupported, problem).into());
                }
                let socket = dial.socket();
                match config.hyper.idle_timeout {
                    Some(timeout) => {
                        timeout.into_iter().for_each(|it| socket.limit_lifetime(it, None))
                    }
                    None if socket.has_lifetime() => {}
                    None => socket.limit_lifetime(IDLE_TIMEOUT, None),
                }
                Ok(io)
            };
            let (io, reservation) = dial.run(connect).await?;
            let connected = connect::Connection::connected(&io);
            let (sender, driver) = handshake(io, &dial, &config).await?;
            let connection = Arc::new(Connection {
                socket: dial.socket().clone(),
                connected,
                replica,
                sender,
                streams: 0.into(),
                max_streams: driver.max_streams().unwrap_or(0).into(),
                uses: 0.into(),
                busy_with: 0.into(),
                is_returning: false.into(),
                is_closed: false.into(),
            });
            Ok(Opened { connection, driver, reservation })
        })
    })
}

async fn handshake<T>(
    io: T,
    dial: &Dial,
    config: &Config,
) -> Result<(Sender, Box<dyn Driver>), BoxError>
where
    T: Read + Write + Unpin + Send + 'static,
{
    if dial.socket().status().1 == Protocol::Http1 {
        let (sender, connection) = config.hyper.http1.handshake(io).await?;
        let driver: BoxFuture<'static, _> = Box::pin(connection.with_upgrades());
        return Ok((Sender::Http1(Mutex::new(sender)), Box::new(driver)));
    }
    let (new, expiry, mut timer) = (Subtasks::default(), dial.expiry(), Timer::default());
    let greet = async {
        let (sender, dispatcher) = config.hyper.http2(new.clone()).handshake(io).await?;
        let (running, most_streams) = (FuturesUnordered::new(), config.hyper.most_streams());
        let mut driver = Http2Driver {
            dispatcher: Some(dispatcher),
            result: Ok(()),
            new,
            running,
            most_streams,
        };
        // The server's SETTINGS say how many streams it allows.
        let settings = poll_fn(|cx| match driver.poll(cx) {
            Poll::Ready(Err(error)) => Poll::Ready(Err(BoxError::from(error))),
            Poll::Ready(Ok(())) => {
                Poll::Ready(Err("the server did not begin to speak HTTP/2".into()))
            }
            Poll::Pending if driver.max_streams() > Some(0) => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        });
        settings.await?;
        Ok((Sender::Http2(Mutex::new(Some(sender))), Box::new(driver) as Box<dyn Driver>))
    };
    let mut greet = std::pin::pin!(greet);
    poll_fn(|cx| {
        if let Poll::Ready(result) = greet.as_mut().poll(cx) {
            return Poll::Ready(result);
        }
        ready!(timer.poll_until(expiry.at, cx));
        let error = dial.error(ErrorKind::ConnectTimeout).with_timeout(expiry.length());
        Poll::Ready(Err(error.with_note("the server sent no HTTP/2 settings").into()))
    })
    .await
}
