use std::any::TypeId;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use hyper::rt::{Read, ReadBuf, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

use super::monitor::{Closing, Monitor, count_write};
use crate::adapter::with_probe;
use crate::socket::Socket;

/// A connection made through one of our connector layers.
#[derive(Debug)]
pub struct SocketIo<T> {
    io: T,
    /// Dropped after `io`, so that the socket is really closed by the time its place is given away.
    role: Role,
    is_proxied: bool,
}

#[derive(Debug)]
pub(crate) enum Role {
    /// The outermost wrapper of a socket.
    Monitor(Box<Monitor>),
    /// It lies below TLS, where it sees which bytes really leave.
    Counter(Arc<Socket>),
    None,
}

/// Whether `T` is known to be a TCP stream without TLS.
pub fn is_plain<T: 'static>() -> bool {
    type Tcp = TokioIo<TcpStream>;
    let plain = [
        TypeId::of::<Tcp>(),
        TypeId::of::<SocketIo<Tcp>>(),
        TypeId::of::<SocketIo<SocketIo<Tcp>>>(),
    ];
    plain.contains(&TypeId::of::<T>())
}

impl<T> SocketIo<T> {
    pub(crate) fn new(io: T, role: Role) -> Self {
        Self { io, role, is_proxied: false }
    }

    /// Marks it as a connection to a forward proxy.
    #[doc(hidden)]
    #[must_use]
    pub fn proxied(self) -> Self {
        Self { is_proxied: true, ..self }
    }

    /// The wrapped connection.
    pub fn get_ref(&self) -> &T {
        &self.io
    }
}

impl<T: Connection> Connection for SocketIo<T> {
    fn connected(&self) -> Connected {
        match &self.role {
            Role::Monitor(it) if it.is_inferred => {
                with_probe(self.io.connected(), it.socket.clone())
            }
            _ if self.is_proxied => self.io.connected().proxy(true),
            _ => self.io.connected(),
        }
    }
}

impl<T: Read + Write + Unpin> Read for SocketIo<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { io, role, .. } = self.get_mut();
        let Role::Monitor(monitor) = role else { return Pin::new(io).poll_read(cx, buf) };
        let was_retiring = monitor.socket.is_retiring();
        if !monitor.is_closing(cx) {
            let read = Pin::new(&mut *io).poll_read(cx, buf);
            monitor.peer_spoke_last = read.is_ready();
            if read.is_ready() {
                monitor.socket.note_read();
                return read;
            }
            monitor.socket.left_unread.store(false, Relaxed);
            monitor.park(cx);
            if monitor.socket.is_retiring() && !was_retiring {
                cx.waker().wake_by_ref();
            }
            return Poll::Pending;
        }
        poll_close(io, monitor, cx).map(Ok)
    }
}

/// Ready once hyper may be told that the connection has ended.
#[cold]
fn poll_close<T: Read + Write + Unpin>(
    io: &mut T,
    monitor: &mut Monitor,
    cx: &mut Context<'_>,
) -> Poll<()> {
    while let Some(Closing::Linger { is_shut_down, until }) = monitor.closing {
        if monitor.poll_linger_end(until, cx).is_ready() {
            break;
        } else if !is_shut_down {
            _ = ready!(Pin::new(&mut *io).poll_shutdown(cx));
            monitor.closing = Some(Closing::Linger { is_shut_down: true, until });
        }
        let mut space = [0; 1024];
        let mut discarded = ReadBuf::new(&mut space);
        let read = ready!(Pin::new(&mut *io).poll_read(cx, discarded.unfilled()));
        if read.is_err() || discarded.filled().is_empty() {
            break;
        }
    }
    monitor.closing = Some(Closing::Now);
    Poll::Ready(())
}

impl<T: Write + Unpin> Write for SocketIo<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().write(Some(buf), cx, |io, cx| io.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let start = bufs.first().map_or(&[][..], |buf| buf);
        self.get_mut().write(Some(start), cx, |io, cx| io.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().write(None, cx, |io, cx| io.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().write(None, cx, |io, cx| io.poll_shutdown(cx))
    }
}

impl<T: Unpin> SocketIo<T> {
    #[inline]
    fn write<R>(
        &mut self,
        start: Option<&[u8]>,
        cx: &mut Context<'_>,
        poll: impl FnOnce(Pin<&mut T>, &mut Context<'_>) -> Poll<io::Result<R>>,
    ) -> Poll<io::Result<R>> {
        let io = Pin::new(&mut self.io);
        match &mut self.role {
            Role::Monitor(monitor) => monitor.write(start, cx, |cx| poll(io, cx)),
            Role::Counter(socket) if start.is_some() => count_write(socket, false, || poll(io, cx)),
            _ => poll(io, cx),
        }
    }
}
