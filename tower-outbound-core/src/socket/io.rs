//! The wrapper around a connection's I/O object.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};

use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::client::legacy::connect::{Connected, Connection};

use super::{CloseReason, Protocol, Socket, SocketStatus};
use crate::time::Moment;
use crate::transport;

/// A connection made through one of our connector layers.
#[derive(Debug)]
pub struct SocketIo<T> {
    io: T,
    /// Held by the outermost connector layer only. Dropped after `io`, so that the socket is really
    /// closed by the time its place is given away.
    watch: Option<Watch>,
}

/// Closes the socket's books when dropped.
#[derive(Debug)]
pub(super) struct Watch {
    socket: Arc<Socket>,
    shut: bool,
    blocked: bool,
    /// Safe code cannot see how much a read returned, so a close that follows one is the peer's.
    peer_spoke_last: bool,
    registered: Option<Waker>,
}

impl Watch {
    pub(super) fn new(socket: Arc<Socket>) -> Self {
        Self { socket, shut: false, blocked: false, peer_spoke_last: false, registered: None }
    }

    /// Carries out a request to close. Only the connection's task gets here, and a call takes its
    /// lease before that task sees its request, so no request can be under way.
    #[inline]
    fn is_shut(&mut self) -> bool {
        if !self.shut && self.socket.is_retiring() {
            let mut state = self.socket.state.lock();
            state.shut = state.is_closable();
            self.shut = state.shut;
        }
        self.shut
    }

    /// The socket wakes its task only once it is retiring, so until then one registration lasts.
    #[inline]
    fn register(&mut self, waker: &Waker) {
        let is_known = self.registered.as_ref().is_some_and(|known| known.will_wake(waker));
        if !is_known || self.socket.is_retiring() {
            self.socket.task.register(waker);
            self.registered = Some(waker.clone());
        }
    }

    /// Fails a blocked write on a socket that is to close: its peer may never read again.
    #[inline]
    fn note_blocked(&mut self, blocked: bool) -> io::Result<()> {
        if std::mem::replace(&mut self.blocked, blocked) != blocked {
            self.socket.state.lock().blocked_since = blocked.then(Moment::now);
            if !blocked && self.socket.is_retiring() {
                self.socket.task.wake();
            }
        }
        if blocked && self.is_shut() { Err(io::ErrorKind::BrokenPipe.into()) } else { Ok(()) }
    }

    #[inline]
    fn before_write(&mut self, start: &[u8]) -> io::Result<()> {
        if self.shut {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let socket = &self.socket;
        if !socket.written.load(Relaxed) {
            socket.written.store(true, Relaxed);
            // Prior knowledge shows nowhere else until the first response.
            if start.starts_with(b"PRI * HTTP/2") {
                let mut state = socket.state.lock();
                let status = state.status;
                state.move_to(status, Protocol::Http2);
            }
        }
        // A request line with no lease comes from a caller that shares the pool but not our layers.
        if socket.leases.load(Relaxed) == 0 && is_request_line(start) {
            let mut state = socket.state.lock();
            state.foreign_use |=
                (state.status, state.protocol) == (SocketStatus::Idle, Protocol::Http1);
        }
        Ok(())
    }
}

fn is_request_line(start: &[u8]) -> bool {
    let line = start.split(|byte| *byte == b'\r').next().unwrap_or_default();
    line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0")
}

impl Drop for Watch {
    fn drop(&mut self) {
        let by_peer = self.peer_spoke_last && !self.socket.left_unread.load(Relaxed);
        self.socket.close(if by_peer { CloseReason::Peer } else { CloseReason::Pool });
    }
}

impl<T> SocketIo<T> {
    pub(super) fn new(io: T, watch: Option<Watch>) -> Self {
        Self { io, watch }
    }

    /// The wrapped connection.
    pub fn get_ref(&self) -> &T {
        &self.io
    }
}

impl<T: Connection> Connection for SocketIo<T> {
    fn connected(&self) -> Connected {
        match &self.watch {
            Some(watch) => transport::with_probe(self.io.connected(), watch.socket.clone()),
            None => self.io.connected(),
        }
    }
}

impl<T: Read + Unpin> Read for SocketIo<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { io, watch } = self.get_mut();
        let Some(watch) = watch else { return Pin::new(io).poll_read(cx, buf) };
        if watch.is_shut() {
            return Poll::Ready(Ok(()));
        }
        let read = Pin::new(io).poll_read(cx, buf);
        watch.peer_spoke_last = read.is_ready();
        if read.is_ready() {
            watch.socket.note_read();
        } else {
            watch.socket.left_unread.store(false, Relaxed);
            watch.register(cx.waker());
            if watch.is_shut() {
                return Poll::Ready(Ok(()));
            }
        }
        read
    }
}

impl<T: Write + Unpin> Write for SocketIo<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().write(buf, |io| io.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_mut()
            .write(bufs.first().map_or(&[], |buf| buf), |io| io.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().finish_writing(|io| io.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().finish_writing(|io| io.poll_shutdown(cx))
    }
}

impl<T: Unpin> SocketIo<T> {
    #[inline]
    fn write(
        &mut self,
        start: &[u8],
        poll: impl FnOnce(Pin<&mut T>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let Some(watch) = &mut self.watch else { return poll(Pin::new(&mut self.io)) };
        watch.before_write(start)?;
        let written = poll(Pin::new(&mut self.io));
        watch.note_blocked(written.is_pending())?;
        written
    }

    #[inline]
    fn finish_writing(
        &mut self,
        poll: impl FnOnce(Pin<&mut T>) -> Poll<io::Result<()>>,
    ) -> Poll<io::Result<()>> {
        let finished = poll(Pin::new(&mut self.io));
        if let Some(watch) = &mut self.watch {
            watch.note_blocked(finished.is_pending())?;
        }
        finished
    }
}
