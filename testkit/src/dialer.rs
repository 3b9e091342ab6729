use std::fmt;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use tower::Service;

use crate::wait::Counted;
use crate::{Gauge, Io, Upstream};

/// A connector with a slow handshake that takes every host to one [`Upstream`].
#[derive(Clone, Debug)]
pub struct Dialer {
    target: Arc<Mutex<(Upstream, Duration)>>,
    sockets: Gauge,
}

impl Dialer {
    /// Connects to `upstream` at once.
    pub fn new(upstream: &Upstream) -> Self {
        Self::slow(upstream, Duration::ZERO)
    }

    /// Connects to `upstream`, and then takes `handshake`, as TLS would.
    pub fn slow(upstream: &Upstream, handshake: Duration) -> Self {
        Self {
            target: Arc::new(Mutex::new((upstream.clone(), handshake))),
            sockets: Gauge::default(),
        }
    }

    pub(crate) fn counted_by(self, sockets: &Gauge) -> Self {
        Self { sockets: sockets.clone(), ..self }
    }

    /// Sends later dials to `upstream`, as a change in DNS would.
    pub fn redirect(&self, upstream: &Upstream) {
        self.target.lock().unwrap().0 = upstream.clone();
    }

    /// Changes the handshake of later dials.
    pub fn set_handshake(&self, handshake: Duration) {
        self.target.lock().unwrap().1 = handshake;
    }

    /// Dialling and open sockets. Unlike the server's count, it never lags behind a close.
    pub fn sockets(&self) -> &Gauge {
        &self.sockets
    }
}

impl Service<Uri> for Dialer {
    type Response = DialerIo;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<DialerIo>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let (upstream, handshake) = self.target.lock().unwrap().clone();
        let counted = self.sockets.enter();
        Box::pin(async move {
            let io = upstream.connect().await?;
            // Like every real connector, it is never ready at the first poll.
            if handshake.is_zero() {
                tokio::task::yield_now().await;
            } else {
                tokio::time::sleep(handshake).await;
            }
            Ok(DialerIo { io: TokioIo::new(io), _counted: counted })
        })
    }
}

/// A connection made by a [`Dialer`].
pub struct DialerIo {
    io: TokioIo<Box<dyn Io>>,
    _counted: Counted,
}

impl fmt::Debug for DialerIo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("DialerIo")
    }
}

impl Connection for DialerIo {
    fn connected(&self) -> Connected {
        Connected::new().extra("dialled by testkit")
    }
}

impl Read for DialerIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl Write for DialerIo {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
